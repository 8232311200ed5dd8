// The rows, and the cards that they make. A shot is one picture: a row and, in a volume, a slice.
const $ = (id) => document.getElementById(id);
const facts = JSON.parse($("facts").textContent);
const served = facts.served;
const STATUSES = ["review", "empty", "error", "ok"];

function readRow(values) {
  const row = {};
  facts.fields.forEach((field, index) => { row[field] = values[index] ?? null; });
  // A decision is about this very mask of this very image.
  row.key = JSON.stringify([row.path, row.frame, row.class_name, row.mask_hash, row.image_hash]);
  row.hasMask = row.status !== "error";
  row.doubt = row.priority ?? (row.predicted_dice === null ? row.segment_entropy ?? 0 : 1 - row.predicted_dice);
  if (row.rule_status !== null && row.hasMask) takeOutDecision(row);
  return row;
}

// A decided row stays in the tab that the model gave it, so that deciding moves no card.
function takeOutDecision(row) {
  for (const [verdict, words] of Object.entries(facts.decided_by)) {
    if (row.reason.startsWith(words)) {
      row.published = { verdict, reviewer: row.reason.slice(words.length) };
      row.status = row.rule_status;
      row.reason = "";
    }
  }
}

const rows = JSON.parse($("records").textContent).flat().map(readRow);
if (!facts.is_comparison) rows.sort((a, b) => STATUSES.indexOf(a.status) - STATUSES.indexOf(b.status) || b.doubt - a.doubt);
const rowsByKey = new Map(rows.map((row) => [row.key, row]));

const clips = new Map();
for (const row of rows) {
  if (row.frame === null || !row.hasMask) continue;
  const name = JSON.stringify([row.path, row.class_name]);
  if (!clips.has(name)) clips.set(name, []);
  row.clip = clips.get(name);
  row.clip.push(row);
}
for (const clip of clips.values()) clip.sort((a, b) => a.frame - b.frame);

const isVolume = (row) => row.slices !== null || row.volume_mm3 !== null;
const shotOf = (row, slice = null) => ({ row, slice });

// On disk there is a picture of only one slice of a volume.
function shotsOf(row, alone = false) {
  if (row.slices && served) return Array.from({ length: row.slices }, (_, slice) => shotOf(row, slice));
  return row.clip && !alone ? row.clip.map((frame) => shotOf(frame)) : [shotOf(row)];
}

const searchable = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase().replaceAll("\\", "/");

function matches(row, words) {
  if (!words.length) return true;
  const synonym = row.reason.includes("out of distribution") ? "ood" : "";
  row.text ??= searchable([row.path, row.reason, plainReason(row), synonym].join(" "));
  return words.every((word) => row.text.includes(word));
}
