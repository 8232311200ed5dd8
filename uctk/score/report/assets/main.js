// Keys and buttons.
function showDecisions() {
  if (viewer.mode) viewer.draw();
  else list.draw();
}

function showLayer(name, isShown = document.body.classList.contains(`hide-${name}`)) {
  document.body.classList.toggle(`hide-${name}`, !isShown);
  for (const box of document.querySelectorAll(`[data-layer=${name}]`)) box.checked = isShown;
}

function judge(verdict, isWhole) {
  if (viewer.mode) viewer.decide(verdict, isWhole);
  else list.decideByKey(verdict);
}

function move(step) {
  if (!viewer.mode) list.goTo(list.current + step);
  else if (viewer.mode === browsing) browsing.goTo(browsing.index + step);
}

async function undoAndShow() {
  const shot = await undo();
  if (!shot) return;
  if (viewer.mode) viewer.mode.undone(shot);
  else if (list.indexOf(shot.row) >= 0) list.goTo(list.indexOf(shot.row));
  tell(viewer.mode === audit ? "Undone." : `Undone: ${shot.row.path}`);
}

const currentPlayer = () => (viewer.mode ? viewer.player : list.card?.player);

const actions = {
  accept: () => judge("accept"),
  reject: () => judge("reject"),
  fix: () => judge("fix"),
  clear: () => viewer.mode === audit || judge(null),
  acceptAll: () => judge("accept", true),
  rejectAll: () => judge("reject", true),
  undo: undoAndShow,
  correct: () => editor.open(),
  back: () => move(-1),
  forward: () => move(1),
  zoomIn: () => viewer.zoom.zoomBy(1.5),
  zoomOut: () => viewer.zoom.zoomBy(1 / 1.5),
  fit: () => viewer.zoom.fit(),
  truePixels: () => viewer.zoom.zoomBy(1 / viewer.zoom.scale),
};

const LOOKING_KEYS = {
  "+": actions.zoomIn, "=": actions.zoomIn, "-": actions.zoomOut, 0: actions.fit, 1: actions.truePixels,
};
const LIST_KEYS = {
  a: actions.accept, r: actions.reject, f: actions.fix, x: actions.clear, u: actions.undo, s: saveTable,
  c: () => showLayer("mask"), e: () => showLayer("entropy"), t: () => showLayer("truth"),
  arrowleft: actions.back, arrowright: actions.forward,
  " ": () => currentPlayer()?.toggle(),
  enter: () => list.card && browsing.open(list.card.player.shot),
};
const VIEWER_KEYS = {
  ...LIST_KEYS, ...LOOKING_KEYS,
  a: ({ shiftKey }) => judge("accept", shiftKey), r: ({ shiftKey }) => judge("reject", shiftKey), d: actions.correct,
  arrowup: () => viewer.player.step(viewer.player.index - 1), arrowdown: () => viewer.player.step(viewer.player.index + 1),
  enter: () => viewer.mode === audit || viewer.close(), escape: () => viewer.close(),
};
const EDITOR_KEYS = {
  ...LOOKING_KEYS,
  b: () => editor.choose("brush"), e: () => editor.choose("eraser"), f: () => editor.choose("fill"),
  d: () => editor.choose("drop"), m: () => editor.choose("move"), u: () => editor.undo(),
  "[": () => editor.resize(0.8), "]": () => editor.resize(1.25),
  enter: () => editor.save(), escape: () => editor.escape(),
};
const REPEATING_KEYS = ["arrowleft", "arrowright", "arrowup", "arrowdown", "+", "=", "-", "[", "]"];

document.onkeydown = (event) => {
  const isUndo = (event.ctrlKey || event.metaKey) && event.key === "z";
  const key = isUndo ? "u" : event.key.toLowerCase();
  const viewerKeys = editor.isOpen ? EDITOR_KEYS : VIEWER_KEYS;
  const action = (viewer.mode ? viewerKeys : LIST_KEYS)[key];
  const isTyping = event.target.matches("input:not([type=checkbox], [type=range]), select");
  const isPressing = ["enter", " "].includes(key) && event.target.matches("button, summary, [type=checkbox]");
  const isShortcut = !isUndo && (event.ctrlKey || event.metaKey || event.altKey);
  if (isPressing && event.repeat) event.preventDefault();
  if (!action || isTyping || isPressing || isShortcut || document.querySelector(".sheet[open]")) return;
  event.preventDefault();
  if (!event.repeat || REPEATING_KEYS.includes(key)) action(event);
};

// The second click of a double click would land on the next mask.
const DECIDING_ACTIONS = ["accept", "reject", "fix", "acceptAll", "rejectAll", "undo"];
document.addEventListener("click", ({ target, detail }) => {
  const control = target.closest("button, [type=checkbox]");
  const action = control?.dataset.action;
  if (action && !(detail > 1 && DECIDING_ACTIONS.includes(action))) actions[action]();
  if (control?.matches(".dismiss")) control.closest("dialog").close();
  if (detail > 0 && !control?.closest(".sheet")) control?.blur(); // Enter and Space stay the page's own keys.
});

function rememberReviewer() {
  const NAME = "uctk:reviewer";
  $("reviewer").value = served?.reviewer ?? "";
  $("reviewer").onkeydown = ({ key }) => key === "Enter" && $("reviewer").blur();
  try {
    const storage = served ? sessionStorage : localStorage;
    $("reviewer").value = storage.getItem(NAME) ?? $("reviewer").value;
    $("reviewer").oninput = () => storage.setItem(NAME, $("reviewer").value);
  } catch {
    // Storage is off, so the name is typed again after a reload.
  }
}

async function start() {
  rememberReviewer();
  viewer.setUp();
  editor.setUp();
  audit.setUp();
  for (const box of document.querySelectorAll("[data-layer]")) {
    box.checked = true;
    box.onchange = () => showLayer(box.dataset.layer, box.checked);
  }
  $("save").onclick = saveTable;
  $("load")?.addEventListener("click", () => $("file").click());
  $("file").onchange = async () => {
    await loadTable($("file").files[0]);
    $("file").value = "";
  };
  $("help-button").onclick = () => $("help").showModal();
  $("message").onclick = () => tell("");
  window.onbeforeunload = (event) => {
    if (store.isUnsaved() || (editor.isOpen && editor.history.length)) event.preventDefault();
  };
  await store.start().catch((error) => tell(`The decisions cannot be read: ${error.message}`, true));
  list.setUp();
}

start();
