// The viewer on the masks that the audit draws, with all that could sway the reviewer hidden.
const FORECAST_EVERY = 10;
const KEPT_FOR_THIS_TAB = 2; // The server gives these to no other tab.

const audit = {
  tab: Math.random().toString(36).slice(2),
  progress: null,
  upcoming: [],
  table: null, // On disk: the rows of a loaded audit.csv.
  isBusy: false,
  hasWorked: false,

  setUp() {
    if (!$("audit-button")) return;
    $("audit-button").onclick = () => (served ? this.advance() : this.offer(""));
    $("audit-dialog").onclose = () => viewer.mode === this || this.leave();
    if (!served) return;
    $("audit-form").onsubmit = (event) => {
      event.preventDefault();
      this.begin();
    };
    addEventListener("pagehide", () => this.hasWorked && navigator.sendBeacon(`audit/leave?tab=${this.tab}`));
  },

  offer(result) {
    $("audit-result").textContent = result;
    $("audit-intro").hidden = Boolean(result);
    if (served) $("begin").textContent = this.progress ? "Carry on" : "Begin";
    if (this.progress) {
      $("risk").value = Number((this.progress.risk * 100).toPrecision(6));
      $("budget").value = Math.min(this.progress.budget + 50, $("budget").max);
    }
    $("audit-dialog").showModal();
    if (viewer.mode) viewer.close();
  },

  async begin() {
    const settings = { risk: Number(($("risk").value / 100).toPrecision(6)), budget: Number($("budget").value) };
    tell("Checking the files…");
    if (!await saving(() => ask("audit", {}, JSON.stringify(settings)))) return;
    await this.advance();
  },

  openTable(table) {
    this.table = table;
    this.advance();
  },

  async askForRows() {
    if (!served) {
      this.upcoming = this.table.filter((row) => !isDecided(row));
      return;
    }
    this.progress = await askJson("audit/step", { tab: this.tab }, "");
    this.hasWorked ||= this.progress !== null;
    const upcoming = (this.progress?.next ?? []).map((key) => rowsByKey.get(JSON.stringify(key)));
    if (upcoming.includes(undefined)) throw new Error("the results have changed. Reload this page.");
    this.upcoming = upcoming;
  },

  // Once the mask is on show: the progress, and the pictures that come next.
  async catchUp() {
    await this.askForRows();
    if (viewer.mode !== this) return;
    viewer.draw();
    viewer.loadAhead(this.upcoming.slice(1, 4));
    this.updateForecast();
  },

  async advance() {
    this.isBusy = true;
    try {
      let row = viewer.mode === this && this.upcoming.slice(0, KEPT_FOR_THIS_TAB).find((kept) => !isDecided(kept));
      if (!row) {
        await this.askForRows();
        [row] = this.upcoming;
      }
      if (!row) {
        this.offer(await this.result());
        return;
      }
      if (viewer.mode !== this) {
        viewer.open(this);
        $("audit-dialog").close();
        this.forecastAt = null;
      }
      await viewer.show(shotOf(row), []);
      await this.catchUp();
    } catch (error) {
      viewer.picture.shownAt = null; // The mask on show may be decided already.
      tell(`The audit cannot go on: ${error.message}`, true);
    } finally {
      this.isBusy = false;
    }
  },

  async result() {
    if (!served) return "These masks are judged. Save a table, and give it to uctk audit.";
    if (!this.progress) return "";
    await ask("publish", {}, "");
    return ["The audit is over.", this.progress.statement, this.progress.empty?.statement, await this.forecast()].filter(Boolean).join("\n");
  },

  async forecast() {
    const forecast = await askJson("audit/forecast").catch(() => null);
    if (!forecast) return "";
    const gain = forecast.more_masks ? `about ${count(forecast.more_masks)} masks` : "next to nothing";
    return `${forecast.more_decisions} more decisions would add ${gain}.`;
  },

  async updateForecast() {
    const step = this.progress && `${Math.floor(this.progress.decisions / FORECAST_EVERY)} ${this.progress.certified}`;
    if (step === null || step === this.forecastAt) return;
    this.forecastAt = step;
    $("forecast").textContent = await this.forecast();
    if (!$("forecast").textContent) this.forecastAt = null; // There is none during the survey.
  },

  mayDecide: () => true,

  undone(shot) {
    viewer.show(shot, []);
    this.catchUp().catch(() => {}); // A server that is gone is reported with the next decision.
  },

  draw({ row }) {
    const { progress } = this;
    const done = progress ? progress.decisions : this.table.filter(isDecided).length;
    const total = progress ? progress.budget : this.table.length;
    const subject = facts.classes.length > 1 ? ` for “${row.class_name}”` : "";
    $("position").textContent = `Audit: ${count(done)} of ${progress ? "at most " : ""}${count(total)}`;
    Object.assign($("audit-panel").firstElementChild, { max: total, value: done });
    $("question").textContent = row.area_px
      ? `Would you use this outline${subject} as it is?`
      : `The model drew nothing${subject}. Accept if there is nothing to outline.`;
    $("proved").hidden = !progress;
    $("statement").textContent = progress?.statement ?? "";
    $("misses").textContent = progress?.empty?.judged ? progress.empty.statement : "";
  },

  // The audit changes the statuses, so the list is loaded again.
  async leave() {
    if (!this.hasWorked) {
      list.draw();
      return;
    }
    tell("Writing the tables…");
    try {
      await ask("publish", {}, "");
      location.reload();
    } catch (error) {
      list.draw();
      tell(`The decisions are saved, but the tables were not written: ${error.message}`, true);
    }
  },

  closed() {
    if (!$("audit-dialog").open) this.leave();
  },
};
