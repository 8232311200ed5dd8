// The tabs, the filters and the cards. A clip is one card, which opens on its first row in the order.
const PAGE = 40;
const TABS = { "": "All", review: "To review", empty: "Nothing found", error: "Errors", ok: "OK" };
const collator = new Intl.Collator(undefined, { numeric: true });

const ORDERS = {
  "Worst first": (found) => found,
  "Best first": (found) => found.reverse(),
  "By name": (found) => found.sort((a, b) => collator.compare(a.path, b.path) || a.frame - b.frame),
};
for (const [label, field, sign] of [
  ["Most doubt", "segment_entropy", -1], ["Lowest predicted Dice", "predicted_dice", 1],
  ["Least familiar (OOD)", "ood_score", -1], ["Lowest true Dice", "dice", 1], ["Largest", "area_px", -1],
]) {
  const compare = (a, b) => (a[field] === null) - (b[field] === null) || sign * (a[field] - b[field]);
  if (rows.some((row) => row[field])) ORDERS[label] = (found) => found.sort(compare);
}

class Card {
  constructor(row, index) {
    this.node = $("card").content.firstElementChild.cloneNode(true);
    this.picture = new Picture(this.node.querySelector(".picture"), true);
    this.player = new Player(this.picture, this.node.querySelector(".card-player"), row, () => this.draw());
    this.node.card = this;
    this.node.onclick = (event) => this.click(event, index);
    this.node.querySelector(".verdicts").hidden = !row.hasMask;
    if (this.player.node) for (const button of this.node.querySelectorAll(".accept, .reject")) button.append(" all");
  }

  click({ target, detail }, index) {
    list.point(index);
    if (detail > 1) return;
    if (target.dataset.verdict !== undefined) this.decide(target.dataset.verdict || null);
    else if (target.closest(".picture")) browsing.open(this.player.shot);
  }

  async decide(verdict) {
    if (verdict && !this.picture.images) return false;
    return this.player.node ? this.player.decideRest(verdict) : decide([this.player.shot], verdict);
  }

  // Most of its picture, that is.
  get isInView() {
    const picture = this.picture.node.getBoundingClientRect();
    const room = $("scroller").getBoundingClientRect();
    return Math.min(picture.bottom, room.bottom) - Math.max(picture.top, room.top) >= 0.8 * Math.min(picture.height, room.height);
  }

  draw() {
    describe(this.node.querySelector(".about"), this.player.shot);
    this.node.querySelector("[data-verdict='']").hidden = this.player.undecided.length === this.player.shots.length;
    this.player.draw();
  }
}

const list = {
  tab: "",
  counted: [], // The rows that the progress is about: the filters' choice, decided or not.
  faces: [], // The row that each card opens on.
  cards: [],
  start: 0,
  current: 0,
  currentSince: 0,
  isChosen: false, // Whether the reviewer went to the current card, rather than the page.

  loader: new IntersectionObserver((entries, loader) => {
    for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
      loader.unobserve(target);
      target.card.player.start();
    }
  }, { root: $("scroller"), rootMargin: "400px" }),

  setUp() {
    for (const [status, label] of Object.entries(TABS)) {
      const button = $("tabs").appendChild(Object.assign(document.createElement("button"), { value: status }));
      button.append(label, document.createElement("b"));
      button.hidden = status !== "" && !rows.some((row) => row.status === status);
      button.onclick = () => {
        this.tab = status;
        this.select();
      };
    }
    $("sort").append(...Object.keys(ORDERS).map((label) => new Option(label)));
    $("class").append(...facts.classes.map((name) => new Option(name, name)));
    $("class").hidden = facts.classes.length < 2 || served?.is_run === false;
    $("search").oninput = () => this.select();
    for (const id of ["sort", "class", "decided"]) {
      $(id).onchange = () => {
        this.select();
        $(id).blur();
      };
    }
    $("previous").onclick = () => this.turnTo(this.start - PAGE);
    $("next").onclick = () => this.turnTo(this.start + PAGE);
    this.select();
    const first = this.nextUndecided(-1);
    if (first > 0) this.goTo(first, false);
  },

  select() {
    const words = searchable($("search").value).split(/\s+/).filter(Boolean);
    const className = $("class").value;
    const wanted = $("decided").value;
    const isInTab = (row, tab) => !tab || row.status === tab;
    const isAsDecided = (row) => !wanted || (row.hasMask && (decisions.get(row.key)?.verdict ?? "none") === wanted);
    const searched = rows.filter((row) => (!className || row.class_name === className) && matches(row, words));
    const filtered = searched.filter(isAsDecided);
    for (const button of $("tabs").children) {
      button.lastChild.textContent = count(filtered.filter((row) => isInTab(row, button.value)).length);
      button.ariaPressed = button.value === this.tab;
    }
    this.counted = searched.filter((row) => row.hasMask && isInTab(row, this.tab));
    const clipsSeen = new Set();
    const isFirstOfCard = (row) => !row.clip || (!clipsSeen.has(row.clip) && clipsSeen.add(row.clip));
    this.faces = ORDERS[$("sort").value](filtered.filter((row) => isInTab(row, this.tab))).filter(isFirstOfCard);
    this.turnTo(0);
  },

  fill(start) {
    this.start = start;
    this.loader.disconnect();
    for (const card of this.cards) card.player.pause();
    this.cards = this.faces.slice(start, start + PAGE).map((row, offset) => new Card(row, start + offset));
    $("cards").replaceChildren(...this.cards.map((card) => card.node));
    for (const card of this.cards) this.loader.observe(card.node);
    const end = start + this.cards.length;
    $("page").textContent = this.faces.length ? `${count(start + 1)}–${count(end)} of ${count(this.faces.length)}` : "";
    $("previous").disabled = start === 0;
    $("next").disabled = end === this.faces.length;
    this.draw();
  },

  turnTo(start) {
    this.fill(start);
    $("scroller").scrollTop = 0;
    this.point(start, false);
  },

  get card() {
    return this.cards[this.current - this.start];
  },

  point(index, isChosen = true) {
    if (index !== this.current || !isChosen) this.currentSince = performance.now();
    this.current = index;
    this.isChosen = isChosen;
    for (const card of this.cards) card.node.classList.toggle("current", card === this.card);
  },

  goTo(index, isChosen = true) {
    const within = Math.max(0, Math.min(index, this.faces.length - 1));
    if (within < this.start || within >= this.start + PAGE) this.fill(within - (within % PAGE));
    this.point(within, isChosen);
    this.card?.node.scrollIntoView({ block: "nearest" });
    this.card?.node.focus({ preventScroll: true });
  },

  isOpen: (face) => face.hasMask && !(face.clip ?? [face]).every(isDecided),

  // After the last card come those that were passed over. Gives -1 if all are decided.
  nextUndecided(after) {
    const later = this.faces.findIndex((face, index) => index > after && this.isOpen(face));
    return later >= 0 ? later : this.faces.findIndex(this.isOpen);
  },

  indexOf: (row) => list.faces.findIndex((face) => face === row || (row.clip && face.clip === row.clip)),

  // A key acts only on a card that is in view, and changes only a decision that the reviewer went back to.
  async decideByKey(verdict) {
    const { card } = this;
    if (!card) return;
    if (!card.isInView) {
      const visible = this.cards.findIndex((other) => other.isInView);
      if (visible >= 0) this.point(this.start + visible, false);
      else this.goTo(this.current, false);
      tell("Nothing was decided, since the marked card was out of view. Keys now act on the card with the white frame.");
    } else if (!card.player.shot.row.hasMask) {
      tell("This input could not be scored, so there is no mask to judge.");
    } else if (!card.player.undecided.length && !this.isChosen) {
      tell("This one is decided. To change that, click it or go to it with the arrow keys.");
    } else if (performance.now() - this.currentSince >= GLANCE_MS && (card.picture.isSeen || card.player.node || !verdict)) {
      if (await card.decide(verdict) && verdict && card === this.card) this.advance();
    }
  },

  advance() {
    const next = this.nextUndecided(this.current);
    if (next < 0) tell("That was the last one. Everything in this list is decided.");
    this.goTo(next < 0 ? this.current : next, false);
  },

  draw() {
    for (const card of this.cards) card.draw();
    const total = this.counted.length;
    const decided = this.counted.filter(isDecided).length;
    Object.assign($("tally").firstChild, { max: total || 1, value: decided });
    $("tally").lastChild.textContent = `${count(decided)} of ${count(total)} decided${store.isUnsaved() ? ", not yet saved in a table" : ""}`;
    const ending = decided === total ? "Everything in it is decided." : `${count(total - decided)} left to decide.`;
    $("end").textContent = this.faces.length ? `End of the list. ${ending}` : "Nothing matches.";
    $("end").hidden = this.start + PAGE < this.faces.length;
  },
};
