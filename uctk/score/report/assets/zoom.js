// Zoom and pan by wheel, drag and pinch. A scale of 1 shows each pixel of the scan as one of the page.
const MOST_ZOOM = 32;
const MAGNIFIED = 3; // From here on, pixels are drawn as squares.

class Zoom {
  constructor(node, onChange) {
    this.node = node;
    this.onChange = onChange;
    this.size = [1, 1];
    this.pointers = new Map();
    this.tool = null; // What one pointer does in place of panning: `start`, `move` and `cancel`.
    this.isFitted = true;
    node.onwheel = (event) => {
      event.preventDefault();
      this.zoomBy(2 ** (-Math.sign(event.deltaY) * Math.min(Math.abs(event.deltaY), 100) / 300), this.place(event));
    };
    node.onpointerdown = (event) => this.press(event);
    node.onpointermove = (event) => this.drag(event);
    node.onpointerup = node.onpointercancel = (event) => this.pointers.delete(event.pointerId);
    node.oncontextmenu = (event) => event.preventDefault();
    new ResizeObserver(() => (this.isFitted ? this.fit() : this.apply())).observe(node);
  }

  get room() {
    return [this.node.clientWidth, this.node.clientHeight];
  }

  get fitScale() {
    return Math.min(this.room[0] / this.size[0], this.room[1] / this.size[1]);
  }

  place({ clientX, clientY }) {
    const box = this.node.getBoundingClientRect();
    return [clientX - box.left, clientY - box.top];
  }

  pixelAt(place) {
    return place.map((value, axis) => (value - this.offset[axis]) / this.scale);
  }

  setSize(width, height) {
    const isOther = width !== this.size[0] || height !== this.size[1];
    this.size = [width, height];
    if (isOther || this.isFitted) this.fit();
  }

  fit() {
    this.isFitted = true;
    this.scale = this.fitScale;
    this.offset = [0, 0];
    this.apply();
  }

  zoomBy(factor, about = this.room.map((side) => side / 2)) {
    const pixel = this.pixelAt(about);
    this.isFitted = false;
    this.scale = Math.max(Math.min(1, this.fitScale), Math.min(this.scale * factor, Math.max(MOST_ZOOM, this.fitScale)));
    this.offset = about.map((value, axis) => value - pixel[axis] * this.scale);
    this.apply();
  }

  apply() {
    this.offset = this.room.map((side, axis) => {
      const spare = side - this.size[axis] * this.scale;
      return spare >= 0 ? Math.round(spare / 2) : Math.max(spare, Math.min(0, this.offset[axis]));
    });
    const { style } = this.node;
    style.setProperty("--width", `${this.size[0]}px`);
    style.setProperty("--height", `${this.size[1]}px`);
    style.setProperty("--view", `translate(${this.offset[0]}px, ${this.offset[1]}px) scale(${this.scale})`);
    this.node.classList.toggle("magnified", this.scale >= MAGNIFIED && !this.isFitted);
    this.onChange();
  }

  press(event) {
    this.node.setPointerCapture(event.pointerId);
    this.pointers.set(event.pointerId, this.place(event));
    if (this.isDrawing && this.pointers.size > 1) this.tool?.cancel(); // That was the first finger of a pinch.
    this.isDrawing = this.tool !== null && this.pointers.size === 1 && event.button === 0;
    if (this.isDrawing) this.tool.start(this.pixelAt(this.place(event)));
  }

  drag(event) {
    const from = this.pointers.get(event.pointerId);
    if (!from) return;
    const to = this.place(event);
    this.pointers.set(event.pointerId, to);
    if (this.isDrawing) {
      this.tool?.move(this.pixelAt(to));
      return;
    }
    this.offset = this.offset.map((value, axis) => value + (to[axis] - from[axis]) / this.pointers.size);
    const other = [...this.pointers].find(([id]) => id !== event.pointerId)?.[1];
    const distance = (place) => Math.max(1, Math.hypot(place[0] - other[0], place[1] - other[1]));
    if (other) this.zoomBy(distance(to) / distance(from), to.map((value, axis) => (value + other[axis]) / 2));
    else this.apply();
  }
}
