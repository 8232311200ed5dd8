// Steps and plays through a card's shots, over a plot of their doubt. A still image is one shot.
const FRAME_MS = 70;
const LOADED_AHEAD = 4;
const VERDICT_COLOURS = { accept: "#4db8ff", corrected: "#4db8ff", reject: "#f2a531", fix: "#f2a531" };
const seenShots = new Set();
const shotName = ({ row, slice }) => `${row.key}${slice}`;

class Player {
  constructor(picture, holder, row, onStep, isAlone = false) {
    this.picture = picture;
    this.onStep = onStep;
    this.shots = shotsOf(row, isAlone);
    this.index = this.shots.length > 1 && row.slices ? row.preview_slice ?? 0 : this.shots.findIndex((shot) => shot.row === row);
    this.doubts = this.shots.map((shot) => (shot.slice === null ? shot.row.segment_entropy : null));
    this.playing = null;
    holder.replaceChildren();
    if (this.shots.length > 1) this.addControls(holder);
  }

  addControls(holder) {
    this.node = holder.appendChild($("player").content.firstElementChild.cloneNode(true));
    this.slider = this.node.querySelector("input");
    this.slider.max = this.shots.length - 1;
    this.slider.oninput = () => this.step(Number(this.slider.value));
    this.node.querySelector(".play").onclick = () => this.toggle();
  }

  get shot() {
    return this.shots[this.index];
  }

  get undecided() {
    return this.shots.filter((shot) => !verdictOf(shot));
  }

  async start() {
    const showing = this.show(this.index);
    if (this.node && this.shot.slice !== null && !this.picture.isBlind) {
      this.doubts = await askJson("entropy-by-slice", shotParameters(this.shot)).catch(() => this.doubts);
      this.draw();
    }
    return showing;
  }

  async show(index) {
    this.index = Math.max(0, Math.min(index, this.shots.length - 1));
    const { shot } = this;
    const isShown = await this.picture.show(shot);
    if (isShown) seenShots.add(shotName(shot));
    if (shot === this.shot) this.onStep();
    return isShown;
  }

  step(index) {
    this.pause();
    const showing = this.show(index);
    this.loadAhead();
    return showing;
  }

  loadAhead() {
    for (const shot of this.shots.slice(this.index + 1, this.index + 1 + LOADED_AHEAD)) this.picture.load(shot);
  }

  // Once through, from the start or from where it was paused.
  async play(from = this.wasPaused && this.index < this.shots.length - 1 ? this.index : 0) {
    const playing = Symbol();
    this.playing = playing;
    this.wasPaused = true;
    for (let index = from; index < this.shots.length && this.playing === playing; index++) {
      const showing = this.show(index);
      this.loadAhead();
      await Promise.all([showing, new Promise((resolve) => setTimeout(resolve, FRAME_MS))]);
    }
    if (this.playing === playing) this.pause();
  }

  pause() {
    this.playing = null;
    this.draw();
  }

  toggle() {
    if (this.playing) this.pause();
    else if (this.node) this.play();
  }

  // Decides all that is undecided, or all if nothing is. Nothing is accepted unseen.
  async decideRest(verdict) {
    const shots = verdict && this.undecided.length ? this.undecided : this.shots;
    const unseen = shots.find((shot) => !seenShots.has(shotName(shot)));
    if (verdict === "accept" && unseen) {
      tell(`Watch it through first. Then you can accept all its ${unitOf(unseen.row)}s.`);
      if (!this.playing) this.play(this.shots.indexOf(unseen));
      return false;
    }
    this.pause();
    return decide(shots, verdict);
  }

  draw() {
    if (this.picture.isOutdated(this.shot) && !this.playing && !editor.isOpen && this.picture.shownAt !== null) this.show(this.index);
    if (!this.node) return;
    const button = this.node.querySelector(".play");
    button.textContent = this.playing ? "❚❚" : "▶";
    button.ariaLabel = this.playing ? "Pause" : "Play";
    this.node.querySelector(".counter").textContent = `${this.shots.length} ${unitOf(this.shot.row)}s`;
    this.slider.value = this.index;
    this.plot(this.node.querySelector("canvas"));
  }

  plot(canvas) {
    const STRIP = 5;
    const width = canvas.width = canvas.clientWidth;
    const height = canvas.height = canvas.clientHeight;
    const pen = canvas.getContext("2d");
    const step = width / this.shots.length;
    const highest = this.doubts.reduce((most, doubt) => Math.max(most, doubt), 0.25);
    this.shots.forEach((shot, index) => {
      const bar = this.picture.isBlind ? 0 : (this.doubts[index] / highest) * (height - STRIP - 3);
      pen.fillStyle = "#8593a5";
      pen.fillRect(index * step, height - STRIP - 1 - bar, step > 4 ? step - 1 : step, bar);
      pen.fillStyle = VERDICT_COLOURS[verdictOf(shot)] ?? "#28303b";
      pen.fillRect(index * step, height - STRIP, step, STRIP);
    });
    pen.fillStyle = "white";
    pen.fillRect((this.index + 0.5) * step - 1, 0, 2, height);
  }
}
