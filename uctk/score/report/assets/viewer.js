// One card at full size. Its mode, `browsing` or `audit`, says which card comes next.
const viewer = {
  node: $("viewer"),
  picture: new Picture($("stage"), false),
  mode: null,
  player: null,

  setUp() {
    this.zoom = new Zoom($("stage"), () => this.drawZoom());
    this.picture.onShown = ({ mask }) => this.zoom.setSize(mask.naturalWidth, mask.naturalHeight);
    $("close").onclick = () => this.close();
    this.node.oncancel = (event) => event.preventDefault(); // Esc is one of the page's own keys.
    this.node.onclose = () => this.node.open || this.close();
  },

  open(mode) {
    this.mode = mode;
    this.picture.isBlind = mode === audit;
    this.node.classList.toggle("auditing", mode === audit);
    for (const layer of Object.values(this.picture.layers)) layer.replaceChildren();
    for (const card of list.cards) card.player.pause();
    if (!this.node.open) this.node.showModal();
    this.node.focus();
    tell("");
  },

  close() {
    const { mode } = this;
    if (editor.isOpen) editor.close();
    this.player?.pause();
    this.player = null;
    this.mode = null;
    this.node.close();
    tell("");
    mode?.closed();
  },

  // `upcoming` are the rows whose pictures to load meanwhile.
  async show({ row, slice }, upcoming) {
    this.player?.pause();
    const player = new Player(this.picture, $("viewer-player"), row, () => this.draw(), this.mode === audit);
    this.player = player;
    if (slice !== null) player.index = slice;
    this.zoom.isFitted = true;
    await player.start();
    if (player !== this.player) return;
    player.loadAhead();
    this.loadAhead(upcoming);
  },

  loadAhead(upcoming) {
    for (const next of upcoming.filter((other) => other.hasMask)) {
      this.picture.load(shotOf(next, next.slices && served ? next.preview_slice ?? 0 : null));
    }
  },

  // An audit asks about a volume as a whole.
  async decide(verdict, isWhole = false) {
    const { player, mode } = this;
    if (!player?.shot.row.hasMask || mode.isBusy) return;
    if (player.node && (isWhole || mode === audit)) {
      if ((player.playing || this.picture.isSeen) && await player.decideRest(verdict)) this.advance(player);
    } else if (player.playing) {
      player.pause();
    } else if (verdict && !mode.mayDecide(player.shot)) {
      tell("This one is decided. To change that, choose Undecide first.");
    } else if ((this.picture.isSeen || !verdict) && await decide([player.shot], verdict) && verdict) {
      this.advance(player);
    }
  },

  advance(player) {
    if (player !== this.player) return;
    const later = player.shots.findIndex((shot, index) => index > player.index && !verdictOf(shot));
    const next = later >= 0 ? later : player.shots.findIndex((shot) => !verdictOf(shot));
    if (next >= 0 && this.mode !== audit) player.step(next);
    else this.mode.advance();
  },

  drawZoom() {
    const { images } = this.picture;
    const isReduced = images && images.scan.naturalWidth < images.mask.naturalWidth;
    $("zoom").textContent = `${Math.round(this.zoom.scale * 100)}%${isReduced ? ", of a reduced preview" : ""}`;
  },

  draw() {
    const { player } = this;
    if (!player) return;
    const { shot } = player;
    const button = (action) => this.node.querySelector(`[data-action=${action}]`);
    if (this.mode === audit) $("about").replaceChildren();
    else describe($("about"), shot);
    for (const action of ["accept", "reject", "fix", "correct"]) button(action)?.toggleAttribute("disabled", !this.picture.images);
    button("clear").disabled = !verdictOf(shot);
    $("original-switch").hidden = facts.is_comparison || !this.picture.images?.original;
    $("whole").hidden = !player.node || this.mode === audit;
    const left = player.undecided.length;
    const which = left && left < player.shots.length ? `other ${left}` : `all ${player.shots.length}`;
    button("acceptAll").textContent = `Accept ${which}`;
    button("rejectAll").textContent = `Reject ${which}`;
    this.mode.draw(shot);
    player.draw();
  },
};

// The viewer on the cards of the list.
const browsing = {
  index: 0,
  isAtEnd: false,

  open(shot) {
    viewer.open(this);
    this.goTo(list.current, shot);
  },

  goTo(index, shot = null) {
    this.index = Math.max(0, Math.min(index, list.faces.length - 1));
    this.isAtEnd = false;
    const next = list.nextUndecided(this.index);
    const upcoming = [next, list.nextUndecided(next), this.index + 1, this.index - 1].map((place) => list.faces[place]);
    viewer.show(shot ?? shotOf(list.faces[this.index]), upcoming.filter(Boolean));
  },

  // At the end the last card stays, and a further key must not change what was just decided.
  mayDecide(shot) {
    return !this.isAtEnd || !verdictOf(shot);
  },

  advance() {
    const next = list.nextUndecided(this.index);
    if (next >= 0) {
      const face = list.faces[next];
      this.goTo(next, shotOf(isDecided(face) ? face.clip.find((frame) => !isDecided(frame)) : face));
    } else {
      this.isAtEnd = true;
      tell("That was the last one. Everything in this list is decided.");
    }
  },

  undone(shot) {
    const index = list.indexOf(shot.row);
    if (index >= 0) this.goTo(index, shot);
  },

  draw() {
    $("position").textContent = `${count(this.index + 1)} of ${count(list.faces.length)}`;
  },

  closed() {
    list.draw();
    list.goTo(this.index, false);
  },
};
