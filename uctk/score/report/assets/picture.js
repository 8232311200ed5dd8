// A scan with its overlays.
const LAYERS = ["scan", "entropy", "truth", "original", "mask"];
const SWAYING_LAYERS = ["entropy", "truth"];
const GLANCE_MS = 200; // No mask is judged faster, but a bouncing key or a double tap is.
const MOST_CACHED = 24;

function loadImage(address) {
  const image = new Image();
  image.alt = "";
  return new Promise((resolve) => {
    image.onload = () => resolve(image);
    image.onerror = () => resolve(null);
    image.src = address;
  });
}

class Picture {
  constructor(node, isSmall) {
    this.node = node;
    this.isSmall = isSmall;
    this.isBlind = false;
    this.cache = new Map();
    this.wanted = null;
    this.shownAt = null;
    this.layers = Object.fromEntries(LAYERS.map((name) => [name, this.add(`layer ${name}`)]));
    this.missing = this.add("missing");
    this.missing.hidden = true;
  }

  add(className) {
    return this.node.appendChild(Object.assign(document.createElement("div"), { className }));
  }

  addresses(shot) {
    const addresses = store.addresses(shot, this.isSmall);
    if (this.isBlind) for (const name of SWAYING_LAYERS) addresses[name] = null;
    return addresses;
  }

  // Gives the promise of each layer's image, which is null if there is none.
  load(shot) {
    const addresses = this.addresses(shot);
    const name = JSON.stringify(addresses);
    const loading = this.cache.get(name) ?? Promise.all(LAYERS.map((layer) => addresses[layer] && loadImage(addresses[layer])));
    this.cache.delete(name);
    this.cache.set(name, loading);
    if (this.cache.size > MOST_CACHED) this.cache.delete(this.cache.keys().next().value);
    return loading;
  }

  // All layers change at once, so that an outline never lies on another scan. Gives whether it is shown.
  async show(shot) {
    const addresses = this.addresses(shot);
    this.wanted = addresses;
    this.shownAt = null;
    const loaded = shot.row.hasMask ? await this.load(shot) : [];
    if (this.wanted !== addresses) return false;
    const images = Object.fromEntries(LAYERS.map((layer, index) => [layer, loaded[index]]));
    const isWhole = Boolean(images.scan && images.mask);
    const label = facts.classes.indexOf(shot.row.class_name) + 1;
    for (const name of LAYERS) this.layers[name].replaceChildren(...(isWhole && images[name] ? [images[name]] : []));
    for (const name of ["truth", "original", "mask"]) {
      this.layers[name].style.filter = isWhole && images[name] ? `url(#${name}-${label})` : "";
    }
    this.missing.hidden = isWhole;
    this.images = isWhole ? images : null;
    if (isWhole) {
      this.shownAt = performance.now();
      this.onShown?.(images);
    } else {
      this.cache.delete(JSON.stringify(addresses));
      this.missing.textContent = shot.row.hasMask ? await store.whyMissing(images.scan ? addresses.mask : addresses.scan) : "No picture";
    }
    return isWhole;
  }

  isOutdated(shot) {
    return this.wanted !== null && this.wanted.mask !== this.addresses(shot).mask;
  }

  get isSeen() {
    return this.shownAt !== null && performance.now() - this.shownAt >= GLANCE_MS;
  }
}
