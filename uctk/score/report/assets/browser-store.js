// Decisions and pictures of report.html on disk. Each decision has an entry of its own in the browser's
// storage, so that tabs never overwrite each other. Where storage is off, they last until the tab is closed.
const STORAGE_PREFIX = "uctk:decision:";

const store = {
  entries: new Map(),

  stored() {
    try {
      return Object.entries(localStorage);
    } catch {
      return [];
    }
  },

  // `over` is what the folder said when the entry was made. If it says otherwise now, that is newer.
  show(row) {
    const entry = this.entries.get(row.key);
    const decision = entry && entry.over === (row.published?.verdict ?? null) ? entry : row.published;
    if (decision) decisions.set(row.key, decision);
    else decisions.delete(row.key);
  },

  write(row, decision, isSaved) {
    const { verdict = null, reviewer = "", time } = decision ?? {};
    const entry = { verdict, reviewer, time, over: row.published?.verdict ?? null, isSaved };
    this.entries.set(row.key, entry);
    try {
      localStorage.setItem(STORAGE_PREFIX + row.key, JSON.stringify(entry));
    } catch {
      setTimeout(() => tell("This browser cannot keep decisions. Save a table before you close the page.", true));
    }
    this.show(row);
  },

  read(name, text) {
    const row = name?.startsWith(STORAGE_PREFIX) && text && rowsByKey.get(name.slice(STORAGE_PREFIX.length));
    if (!row) return;
    this.entries.set(row.key, JSON.parse(text));
    this.show(row);
  },

  // The first release knew a mask by its area, which tells nothing of an empty one.
  takeOverReleased() {
    const prefix = `uctk:${location.pathname}:${facts.model}:`;
    const released = new Map(this.stored().filter(([name]) => name.startsWith(prefix)));
    for (const row of released.size ? rows : []) {
      const verdict = released.get(prefix + JSON.stringify([row.path, row.frame, row.class_name, row.area_px]));
      if (verdict && row.area_px && !this.entries.has(row.key)) this.write(row, { verdict }, false);
    }
  },

  async sync() {
    for (const [name, text] of this.stored()) this.read(name, text);
  },

  async start() {
    for (const row of rows) if (row.published) this.show(row);
    await this.sync();
    this.takeOverReleased();
    addEventListener("storage", ({ key, newValue }) => {
      this.read(key, newValue);
      showDecisions();
    });
  },

  isUnsaved() {
    return [...this.entries].some(([key, entry]) => decisions.get(key) === entry && entry.verdict && !entry.isSaved);
  },

  markSaved() {
    for (const [key, entry] of this.entries) {
      if (decisions.get(key) === entry && !entry.isSaved) this.write(rowsByKey.get(key), entry, true);
    }
  },

  async decide(shots, verdict) {
    const decision = { verdict, reviewer: reviewerName(), time: new Date().toISOString() };
    for (const { row } of shots) this.write(row, decision, false);
  },

  async restore(changes) {
    for (const { row, before } of changes) this.write(row, before, false);
  },

  async loadTable(file) {
    const { lines, leftOut } = await readTable(file);
    const decided = lines.filter((line) => line.verdict);
    if (!decided.length && lines.length) audit.openTable(lines.map((line) => line.row));
    let taken = 0;
    for (const { row, ...decision } of decided) {
      const known = decisions.get(row.key);
      if (known?.verdict === decision.verdict || known?.time >= decision.time) continue;
      this.write(row, decision, true);
      taken += 1;
    }
    return { taken, left_out: leftOut, isQueue: !decided.length && lines.length > 0 };
  },

  addresses({ row }) {
    const preview = `previews/${row.preview}`;
    const scan = `${preview}.jpg`;
    const truth = row.dice === null ? null : `${preview}.truth.png`;
    if (facts.is_comparison) return { scan, truth, entropy: null, original: `${preview}.other.png`, mask: `${preview}.mask.png` };
    return {
      scan,
      entropy: isVolume(row) ? `${preview}.entropy.png` : row.entropy ?? `entropy/${row.preview}.png`,
      truth,
      original: null,
      mask: isVolume(row) ? `${preview}.mask.png` : row.mask ?? `masks/${row.preview}.png`,
    };
  },

  async whyMissing() {
    return "The picture is missing. Keep report.html beside its previews and masks folders.";
  },
};
