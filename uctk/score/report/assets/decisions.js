// The decisions as they are stored, and taking them back. `store` keeps them: the server, or the browser.
const decisions = new Map();
const undoStack = [];
let isSaving = false;

function verdictOf({ row, slice }) {
  const decision = decisions.get(row.key);
  const isBySlice = slice !== null && Object.keys(decision?.slices ?? {}).length > 0;
  return (isBySlice ? decision.slices[slice] : decision?.verdict) ?? null;
}

const correctionOf = ({ row, slice }) => decisions.get(row.key)?.corrections?.[slice ?? 0] ?? 0;
const isDecided = (row) => Boolean(decisions.get(row.key)?.verdict);
const reviewerName = () => $("reviewer").value.trim() || served?.reviewer || "";

// The page shows nothing of a decision until `save` has succeeded. Gives whether it has.
async function saving(save) {
  if (isSaving) return false;
  isSaving = true;
  try {
    await save();
    tell("");
    return true;
  } catch (error) {
    tell(`Not saved: ${error.message}`, true);
    return false;
  } finally {
    isSaving = false;
    showDecisions();
  }
}

function undoable(shots, save) {
  return saving(async () => {
    const touched = [...new Set(shots.map((shot) => shot.row))];
    const before = touched.map((row) => decisions.get(row.key));
    await save();
    const changes = touched.map((row, index) => ({ row, before: before[index], after: decisions.get(row.key) }));
    undoStack.push({ shot: shots[0], changes });
  });
}

const decide = (shots, verdict) => undoable(shots, () => store.decide(shots, verdict));

// Takes back the last decision that was made in this tab, and gives its shot.
async function undo() {
  const last = undoStack.at(-1);
  if (!last) {
    tell("There is nothing to undo.");
    return null;
  }
  const isUndone = await saving(async () => {
    await store.sync();
    const isOurs = ({ row, after }) => decisions.get(row.key)?.time === after?.time;
    const ours = last.changes.filter(isOurs);
    if (ours.length) await store.restore(ours);
    undoStack.pop();
    if (!ours.length) throw new Error("it has been decided again in another tab, so it stays as it is.");
  });
  return isUndone ? last.shot : null;
}
