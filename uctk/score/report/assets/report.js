"use strict";
const $ = (id) => document.getElementById(id);
const PAGE = 40, AUDIT = 30;
const STATUS = { review: "▲ review", empty: "○ empty", error: "✕ error", ok: "● ok" };
const DECISION = { accept: "✓ accepted", reject: "✗ rejected" };

const facts = JSON.parse($("facts").textContent);
const rows = JSON.parse($("records").textContent).map((values, rank) => {
  const row = { rank };
  facts.fields.forEach((field, i) => { row[field] = values[i]; });
  // A decision is about one mask. If the input is scored again and the mask changes, it lapses.
  row.key = JSON.stringify([row.path, row.frame, row.name, row.area_px]);
  return row;
});

// The audit sample is the accepted rows with the lowest hash, so it is the same on every visit.
function hash(text) {
  let value = 2166136261;
  for (let i = 0; i < text.length; i++) value = Math.imul(value ^ text.charCodeAt(i), 16777619);
  return Math.imul(value ^ (value >>> 15), 2246822507) >>> 0;
}
const withStatus = (status) => rows.filter((row) => row.status === status);
const tabs = {
  "All": rows,
  "▲ Review": withStatus("review"),
  "○ Empty": withStatus("empty"),
  "✕ Errors": withStatus("error"),
  "● OK": withStatus("ok"),
  "Audit sample": withStatus("ok").map((row) => [hash(row.key), row]).sort((a, b) => a[0] - b[0]).slice(0, AUDIT).map((pair) => pair[1]),
};

const collator = new Intl.Collator(undefined, { numeric: true });
const by = (field, sign) => (a, b) => (a[field] === null) - (b[field] === null) || sign * (a[field] - b[field]);
const orders = { "Worst first": by("rank", 1), "Best first": by("rank", -1), "Path": (a, b) => collator.compare(a.path, b.path) || a.frame - b.frame };
for (const [label, field, sign] of [
  ["Highest segment entropy", "segment_entropy", -1], ["Lowest predicted Dice", "predicted_dice", 1],
  ["Highest OOD score", "ood_score", -1], ["Lowest true Dice", "dice", 1], ["Largest area", "area_px", -1],
]) if (rows.some((row) => row[field] !== null)) orders[label] = by(field, sign);

// Each decision has a key of its own, so that two open tabs do not overwrite each other.
const prefix = `uctk:${location.pathname}:${facts.model}:`;
const decisions = new Map();
let unsaved = false, tab = "All", shown = rows, current = 0, drawnPage = -1;
try {
  for (const key of Object.keys(localStorage)) if (key.startsWith(prefix)) decisions.set(key.slice(prefix.length), localStorage[key]);
} catch { /* Storage is switched off. Leaving with unsaved decisions still asks first. */ }

function describe(row) {
  const parts = [], fixed = (value, digits = 2) => value.toFixed(digits);
  if (row.segment_entropy !== null) parts.push(`entropy ${fixed(row.segment_entropy, 3)}`);
  if (row.predicted_dice !== null) {
    const range = row.predicted_dice_low === null ? "" : ` (${fixed(row.predicted_dice_low)}–${fixed(row.predicted_dice_high)})`;
    parts.push(`predicted Dice ${fixed(row.predicted_dice)}${range}`);
  }
  if (row.dice !== null) parts.push(`true Dice ${fixed(row.dice)}`);
  if (row.area_mm2) parts.push(`${fixed(row.area_mm2, 1)} mm²`);
  if (row.volume_mm3) parts.push(`${fixed(row.volume_mm3 / 1000, 1)} ml`);
  return parts.join(" · ");
}

function card(index) {
  const row = shown[index], node = $("card").content.firstElementChild.cloneNode(true);
  const part = (name) => node.querySelector(`.${name}`);
  node.dataset.index = index;
  if (row.url === null) part("picture").remove();
  else {
    const volume = row.volume_mm3 !== null;
    part("scan").src = `previews/${row.url}.jpg`;
    part("entropy").src = volume ? `previews/${row.url}.entropy.png` : `entropy/${row.url}.png`;
    part("mask").src = volume ? `previews/${row.url}.mask.png` : `masks/${row.url}.png`;
    part("mask").style.filter = `url(#contour-${facts.classes.indexOf(row.name)})`;
  }
  part("status").textContent = STATUS[row.status] + (facts.classes.length > 1 ? ` · ${row.name}` : "");
  part("status").classList.add(row.status);
  part("path").textContent = row.path + (row.frame === null ? "" : ` · frame ${row.frame}`);
  part("numbers").textContent = describe(row);
  part("reason").textContent = row.reason;
  return node;
}

function draw() {
  current = Math.max(0, Math.min(current, shown.length - 1));
  const page = Math.floor(current / PAGE), start = page * PAGE, end = Math.min(start + PAGE, shown.length);
  if (page !== drawnPage) $("cards").replaceChildren(...Array.from({ length: end - start }, (_, i) => card(start + i)));
  drawnPage = page;
  if ($("viewer").open && $("viewer").firstChild?.dataset.index !== String(current)) {
    $("viewer").replaceChildren(card(current));
    $("viewer").firstChild.focus();
  }
  for (const node of document.querySelectorAll("article")) {
    const decision = decisions.get(shown[node.dataset.index]?.key), label = node.querySelector(".decision");
    node.classList.toggle("current", Number(node.dataset.index) === current);
    label.textContent = DECISION[decision] ?? "";
    label.className = `decision ${decision ?? ""}`;
  }
  $("page").textContent = shown.length ? `${start + 1}–${end} of ${shown.length}` : "Nothing matches";
  $("previous").disabled = start === 0;
  $("next").disabled = end === shown.length;
  $("tally").textContent = `${rows.filter((row) => decisions.has(row.key)).length} decided${unsaved ? ", not yet saved" : ""}`;
}

function select() {
  const text = $("search").value.toLowerCase(), name = $("class").value, decided = $("decided").value;
  shown = tabs[tab].filter((row) =>
    (!text || row.path.toLowerCase().includes(text) || row.reason.toLowerCase().includes(text)) &&
    (!name || row.name === name) && (!decided || (decisions.get(row.key) ?? "none") === decided),
  ).sort(orders[$("sort").value]);
  for (const button of $("tabs").children) button.setAttribute("aria-pressed", button.value === tab);
  current = 0;
  drawnPage = -1;
  draw();
}

function move(index) {
  current = index;
  draw();
  const node = $("cards").querySelector(".current");
  node?.scrollIntoView({ block: "nearest" });
  if (!$("viewer").open) node?.focus({ preventScroll: true });
}

function decide(decision) {
  if (!shown.length) return;
  const key = shown[current].key;
  decision ? decisions.set(key, decision) : decisions.delete(key);
  unsaved = true;
  try {
    decision ? localStorage.setItem(prefix + key, decision) : localStorage.removeItem(prefix + key);
  } catch { /* as above */ }
  move(current + (decision ? 1 : 0));
}

function toggleViewer() {
  $("viewer").replaceChildren();
  $("viewer").open || !shown.length ? $("viewer").close() : $("viewer").showModal();
  move(current);
}

function save() {
  const quoted = (value) => `"${String(value ?? "").replaceAll('"', '""')}"`;
  const lines = rows.filter((row) => decisions.has(row.key)).map((row) =>
    [decisions.get(row.key), row.csv_path ?? row.path, row.frame, facts.csv_classes[facts.classes.indexOf(row.name)], row.status].map(quoted).join(","));
  const text = ["decision,path,frame,class,status", ...lines, ""].join("\r\n");
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([/^[\0-\x7f]*$/.test(text) ? "" : "\ufeff", text], { type: "text/csv" }));
  link.download = "decisions.csv";
  link.click();
  unsaved = false;
  draw();
}

for (const [label, own] of Object.entries(tabs)) {
  const button = $("tabs").appendChild(document.createElement("button"));
  button.append(Object.assign(document.createElement("b"), { textContent: own.length }), label);
  button.value = label;
  button.onclick = () => { tab = label; select(); button.blur(); };
}
$("sort").append(...Object.keys(orders).map((label) => new Option(label)));
$("class").append(...facts.classes.map((name) => new Option(name)));
$("class").hidden = facts.classes.length < 2;
$("search").oninput = select;
for (const id of ["sort", "class", "decided"]) $(id).onchange = () => { select(); $(id).blur(); };
for (const id of ["contours", "heat"]) $(id).onchange = () => document.body.classList.toggle(id, $(id).checked);
$("previous").onclick = () => move((drawnPage - 1) * PAGE);
$("next").onclick = () => move((drawnPage + 1) * PAGE);
$("save").onclick = save;
document.onclick = ({ target }) => {
  const node = target.closest("article");
  if (!node) return;
  current = Number(node.dataset.index);
  if (target.dataset.decision) decide(target.dataset.decision);
  else if (target.closest(".picture")) toggleViewer();
  else draw();
};
const flip = (id) => { $(id).checked = !$(id).checked; $(id).onchange(); };
const keys = {
  arrowright: () => move(current + 1), arrowleft: () => move(current - 1), enter: toggleViewer, s: save,
  a: () => decide("accept"), r: () => decide("reject"), u: () => decide(null), c: () => flip("contours"), e: () => flip("heat"),
};
document.onkeydown = (event) => {
  const key = event.key.toLowerCase();
  const busy = event.target.matches("input[type=search], select") || (key === "enter" && event.target.matches("button, summary"));
  if (!keys[key] || busy || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  keys[key]();
};
window.onbeforeunload = (event) => { if (unsaved) event.preventDefault(); };
select();
