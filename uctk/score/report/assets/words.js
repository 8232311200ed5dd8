// What the page says.
const STATUS_WORDS = { review: "▲ To review", empty: "○ Nothing found", error: "✕ Error", ok: "● OK" };
const VERDICT_WORDS = { accept: "✓ Accepted", reject: "✗ Rejected", fix: "✎ To fix", corrected: "✓ Corrected" };
const PLAIN_REASONS = [
  ["out of distribution", "This image is unlike those that the model knows."],
  ["nothing was found", "The model may have missed something."],
  ["predicted Dice", "The outline may be poor."],
  ["entropy", "The model is unsure of this outline."],
];
const count = (number) => number.toLocaleString("en");
const sentence = (text) => text && `${text[0].toUpperCase()}${text.slice(1).replace(/\.$/, "")}.`;
const unitOf = (row) => (isVolume(row) ? "slice" : "frame");

function plainReason(row) {
  if (!row.hasMask) return sentence(row.reason);
  if (row.reason === facts.certified) return "";
  const known = PLAIN_REASONS.filter(([term]) => row.reason.includes(term));
  return known.map(([, words]) => words).join(" ") || sentence(row.reason);
}

function measurements(row) {
  const parts = [];
  if (row.segment_entropy !== null) parts.push(`doubt ${row.segment_entropy.toFixed(3)}`);
  if (row.predicted_dice !== null) {
    const range = row.predicted_dice_low === null ? "" : ` (${row.predicted_dice_low.toFixed(2)}–${row.predicted_dice_high.toFixed(2)})`;
    parts.push(`predicted Dice ${row.predicted_dice.toFixed(2)}${range}`);
  }
  if (row.dice !== null) parts.push(`true Dice ${row.dice.toFixed(2)}`);
  if (row.area_mm2) parts.push(`${row.area_mm2.toFixed(1)} mm²`);
  if (row.volume_mm3) parts.push(`${(row.volume_mm3 / 1000).toFixed(1)} ml`);
  return parts.join(" · ");
}

// Frames and slices count from 0, as in the tables.
function placeOf({ row, slice }) {
  if (row.frame !== null) return ` · frame ${row.frame}`;
  if (!isVolume(row)) return "";
  return row.slices ? ` · slice ${slice ?? row.preview_slice} of 0–${row.slices - 1}` : " · its most doubtful slice";
}

function describe(node, shot) {
  const { row } = shot;
  if (!node.firstChild) node.append($("about-template").content.cloneNode(true));
  const write = (name, text, kind = "") => {
    const part = node.querySelector(`.${name}`);
    part.textContent = text;
    if (part.tagName === "B") part.className = `${name} ${kind}`;
  };
  const status = row.reason === facts.certified ? "● Certified" : STATUS_WORDS[row.status];
  const verdict = verdictOf(shot);
  const decision = decisions.get(row.key);
  const when = decision?.time ? `, ${new Date(decision.time).toLocaleString()}` : "";
  const signature = verdict && decision.reviewer ? `Decided by ${decision.reviewer}${when}.` : "";
  const technical = sentence(row.reason) === plainReason(row) ? "" : sentence(row.reason);
  write("status", facts.classes.length > 1 && row.class_name ? `${status} · ${row.class_name}` : status, row.status);
  write("decision", VERDICT_WORDS[verdict] ?? "", verdict ?? "");
  write("path", row.path + placeOf(shot));
  write("reason", plainReason(row));
  write("numbers", measurements(row));
  write("detail", `${technical} ${signature}`);
}

let messageTimer;

// A failure stays until the next message, a saved decision or a click on it.
function tell(text, isFailure = false) {
  clearTimeout(messageTimer);
  const node = $("message");
  ([...document.querySelectorAll("dialog[open]")].at(-1) ?? document.body).append(node);
  node.textContent = text;
  node.hidden = !text;
  node.className = isFailure ? "failure" : "";
  if (!isFailure) messageTimer = setTimeout(() => { node.hidden = true; }, 4000);
}
