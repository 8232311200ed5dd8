// Decisions and pictures through `uctk review`.
const SYNC_MS = 1500;

async function ask(route, parameters = {}, body = undefined) {
  let response;
  try {
    const options = body === undefined ? {} : { method: "POST", body };
    response = await fetch(`${route}?${new URLSearchParams(parameters)}`, options);
  } catch {
    response = null;
  }
  if (!response || response.status === 403) {
    throw new Error("the server has stopped. Start `uctk review` again, and open the address that it prints. All that this page shows is saved.");
  }
  if (!response.ok) throw new Error(response.status === 409 ? await response.text() : `the server answered ${response.status}.`);
  return response;
}

const askJson = async (...request) => (await ask(...request)).json();
const shotParameters = ({ row, slice }) => ({ row: row.key, slice: slice ?? 0 });

const store = {
  line: 0,
  isUnsaved: () => false,

  take(news) {
    for (const [line, key, decision] of news.decisions) {
      if (line > this.line) decisions.set(JSON.stringify(key), { ...decision, line });
    }
    const isNews = news.line > this.line;
    this.line = Math.max(this.line, news.line);
    return isNews;
  },

  async sync() {
    return this.take(await askJson("decisions", { after: this.line }));
  },

  async start() {
    await this.sync();
    setInterval(async () => {
      // A server that is gone is reported with the next decision.
      if (!document.hidden && await this.sync().catch(() => false)) showDecisions();
    }, SYNC_MS);
  },

  async decide(shots, verdict) {
    const deciding = { targets: shots.map(({ row, slice }) => [row.key, slice]), verdict, reviewer: reviewerName() };
    this.take(await askJson("decisions", { after: this.line }, JSON.stringify(deciding)));
  },

  async restore(changes) {
    const lines = changes.map(({ row, before }) => [row.key, before?.line ?? 0]);
    this.take(await askJson("restore", { after: this.line }, JSON.stringify(lines)));
  },

  async correct(shot, labels) {
    const parameters = { ...shotParameters(shot), reviewer: reviewerName(), after: this.line };
    this.take(await askJson("correction", parameters, labels));
  },

  async loadTable(file) {
    const parameters = { saved: Math.floor(file.lastModified / 1000), reviewer: reviewerName() };
    const intake = await askJson("table", parameters, file);
    await this.sync();
    return { ...intake, taken: intake.taken.length };
  },

  markSaved() {},

  addresses(shot, isSmall) {
    const address = (route, more) => `${route}?${new URLSearchParams({ ...shotParameters(shot), ...more })}`;
    const correction = correctionOf(shot);
    return {
      scan: address("scan", isSmall ? { small: 1 } : {}),
      entropy: served.is_run ? address("entropy") : null,
      truth: shot.row.dice === null ? null : address("truth"),
      original: correction && !isSmall ? address("mask") : null,
      mask: address("mask", { correction }),
    };
  },

  async whyMissing(address) {
    const [route, parameters] = address.split("?");
    return ask(route, parameters).then(() => "The picture cannot be shown.", (error) => `It cannot be shown: ${error.message}`);
  },
};
