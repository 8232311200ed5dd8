// Correcting the viewer's mask. The labels are kept here, and the canvas only shows them.
const UNDO_BYTES = 200e6;

const editor = {
  isOpen: false,
  tip: Object.assign(document.createElement("div"), { id: "brush-tip", hidden: true }),

  setUp() {
    $("stage").append(this.tip);
    $("stage").addEventListener("pointermove", (event) => this.drawTip(viewer.zoom.place(event)));
    $("stage").addEventListener("pointerleave", () => { this.tip.hidden = true; });
    for (const button of document.querySelectorAll("[data-tool]")) button.onclick = () => this.choose(button.dataset.tool);
    $("brush-class").append(...facts.classes.map((name, index) => new Option(name, index + 1)));
    $("brush-class").onchange = () => viewer.node.focus();
    $("undo-stroke").onclick = () => this.undo();
    $("save-correction").onclick = () => this.save();
    $("cancel-correction").onclick = () => this.close();
  },

  async open() {
    const { player, picture } = viewer;
    player.pause();
    if (!served || picture.shownAt === null) return;
    const { shot } = player;
    try {
      const response = await ask("labels", { ...shotParameters(shot), correction: correctionOf(shot) });
      this.labels = new Uint8Array(await response.arrayBuffer());
    } catch (error) {
      tell(`It cannot be corrected: ${error.message}`, true);
      return;
    }
    if (viewer.player?.shot !== shot) return;
    this.shot = shot;
    this.isOpen = true;
    this.history = [];
    [this.width, this.height] = viewer.zoom.size;
    this.canvas = Object.assign(document.createElement("canvas"), { width: this.width, height: this.height });
    picture.layers.mask.replaceChildren(this.canvas);
    picture.layers.mask.style.filter = "url(#mask-0)";
    showLayer("mask", true);
    const label = facts.classes.indexOf(shot.row.class_name) + 1;
    $("brush-class").value = label || this.labels.find(Boolean) || 1;
    $("brush-class").hidden = label > 0 || facts.classes.length === 1;
    viewer.node.classList.add("editing");
    viewer.node.focus();
    this.choose("brush");
    this.paint();
  },

  close() {
    this.isOpen = false;
    this.tip.hidden = true;
    viewer.zoom.tool = null;
    viewer.node.classList.remove("editing");
    viewer.node.focus();
    viewer.player.show(viewer.player.index);
  },

  // Esc alone throws no work away.
  escape() {
    if (this.history.length) tell("Save the correction, or choose Cancel to throw it away.");
    else this.close();
  },

  async save() {
    const { shot, labels } = this;
    if (!this.history.length) {
      tell("Nothing has been drawn yet.");
    } else if (await undoable([shot], () => store.correct(shot, labels))) {
      this.close();
      if (viewer.mode === audit && isDecided(shot.row)) audit.advance();
    }
  },

  choose(name) {
    this.toolName = name;
    for (const button of document.querySelectorAll("[data-tool]")) button.ariaPressed = button.dataset.tool === name;
    viewer.zoom.tool = name === "move" ? null : this;
  },

  resize(factor) {
    $("brush-size").value = Math[factor > 1 ? "ceil" : "floor"]($("brush-size").value * factor);
    this.tip.style.width = this.tip.style.height = `${$("brush-size").value}px`;
  },

  get isBrush() {
    return this.toolName === "brush" || this.toolName === "eraser";
  },

  drawTip([left, top]) {
    this.tip.hidden = !this.isOpen || !this.isBrush;
    const size = `${$("brush-size").value}px`;
    Object.assign(this.tip.style, { left: `${left}px`, top: `${top}px`, width: size, height: size });
  },

  start(pixel) {
    this.history.push(this.labels.slice());
    if (this.history.length > Math.max(2, UNDO_BYTES / this.labels.length)) this.history.splice(1, 1);
    this.last = pixel;
    if (this.isBrush) this.move(pixel);
    else this.flood(...pixel.map(Math.floor));
  },

  // Sets each pixel whose centre is within the brush's radius of the line from the last place.
  move(pixel) {
    if (!this.isBrush) return;
    const radius = Math.max(0.71, $("brush-size").value / 2 / viewer.zoom.scale);
    const label = this.toolName === "brush" ? Number($("brush-class").value) : 0;
    const [fromX, fromY] = this.last;
    const alongX = pixel[0] - fromX;
    const alongY = pixel[1] - fromY;
    const left = Math.max(0, Math.floor(Math.min(fromX, pixel[0]) - radius));
    const top = Math.max(0, Math.floor(Math.min(fromY, pixel[1]) - radius));
    const right = Math.min(this.width, Math.ceil(Math.max(fromX, pixel[0]) + radius));
    const bottom = Math.min(this.height, Math.ceil(Math.max(fromY, pixel[1]) + radius));
    for (let y = top; y < bottom; y++) {
      for (let x = left; x < right; x++) {
        const offX = x + 0.5 - fromX;
        const offY = y + 0.5 - fromY;
        const share = Math.max(0, Math.min(1, (offX * alongX + offY * alongY) / (alongX ** 2 + alongY ** 2 || 1)));
        if (Math.hypot(offX - share * alongX, offY - share * alongY) <= radius) this.labels[y * this.width + x] = label;
      }
    }
    this.last = pixel;
    if (left < right && top < bottom) this.paint(left, top, right, bottom);
  },

  cancel() {
    this.undo();
  },

  // A part's pixels touch by their corners too, so the background inside a ring touches only by its sides.
  region(start) {
    const { labels, width, height } = this;
    const steps = [[1, 0], [-1, 0], [0, 1], [0, -1], ...(labels[start] ? [[1, 1], [1, -1], [-1, 1], [-1, -1]] : [])];
    const isInside = new Uint8Array(labels.length);
    const pixels = [start];
    const edges = new Set();
    isInside[start] = 1;
    for (const pixel of pixels) {
      for (const [stepX, stepY] of steps) {
        const x = (pixel % width) + stepX;
        const y = Math.floor(pixel / width) + stepY;
        const next = y * width + x;
        if (x < 0 || y < 0 || x >= width || y >= height) edges.add(`${stepX},${stepY}`);
        else if (!isInside[next] && labels[next] === labels[start]) {
          isInside[next] = 1;
          pixels.push(next);
        }
      }
    }
    return { pixels, isSurroundings: edges.size > 2 };
  },

  flood(x, y) {
    const start = y * this.width + x;
    const isDrop = this.toolName === "drop";
    const isOnTarget = x >= 0 && y >= 0 && x < this.width && y < this.height && Boolean(this.labels[start]) === isDrop;
    const region = isOnTarget ? this.region(start) : null;
    if (!region || (!isDrop && region.isSurroundings)) {
      this.history.pop();
      viewer.zoom.isDrawing = false;
      tell(isDrop ? "Click inside the part to drop." : "Click inside a closed ring.");
      return;
    }
    const label = isDrop ? 0 : Number($("brush-class").value);
    for (const pixel of region.pixels) this.labels[pixel] = label;
    this.paint();
  },

  undo() {
    if (!this.history.length) return;
    this.labels = this.history.pop();
    this.paint();
  },

  // As a mask file would have it, for the same filters.
  paint(left = 0, top = 0, right = this.width, bottom = this.height) {
    const patch = new ImageData(right - left, bottom - top);
    const gain = facts.classes.length === 1 ? 255 : 1;
    for (let y = top, at = 0; y < bottom; y++) {
      for (let x = left; x < right; x++, at += 4) {
        patch.data[at] = this.labels[y * this.width + x] * gain;
        patch.data[at + 3] = 255;
      }
    }
    this.canvas.getContext("2d").putImageData(patch, left, top);
  },
};
