// The tree that is open and the path chosen through it, drawn in the tree's panel and the transcript's.

class OpenTree {
  // Null while nothing is open.
  layout = null;
  // Names the tree as it was read: its run, the run's epoch, and its place in the list.
  id = null;
  // What the list knows of the tree.
  summary = null;
  // The chosen episode's index in the tree, and its key, which outlasts a resume.
  episode = null;
  key = null;
  // The last box of the chosen path.
  tip = null;
  reading = new Reading();

  // `chooseEpisode(index, { draft, turn })` is called when the reader picks a path of this tree.
  constructor(chooseEpisode) {
    this.chooseEpisode = chooseEpisode;
    $("tree").onkeydown = (event) => this.move(event);
    for (const id of ["wide", "raw"]) $(id).onchange = () => this.redrawTranscript();
    new ResizeObserver(() => this.redrawTree()).observe($("tree"));
  }

  show({ id, layout, row, draft, turn }) {
    const key = keyOf(row);
    if (id !== this.id && key !== this.key) $("tree").scrollTo(0, 0);
    Object.assign(this, { id, layout, key, summary: row.tree, episode: row.index });
    this.tip = draft ?? this.lastBoxOf(row.index);
    const { env, task, step, episodes } = row.tree;
    putLine($("tree-title"), [env, `task ${task}`, `step ${step}`, counted(episodes.length, "episode")].join(" · "));
    drawTranscript(layout, this.tip, this.episode);
    this.drawTreePanel();
    this.reading.goTo(turn, pathTo(this.tip));
  }

  close(message) {
    Object.assign(this, { id: null, layout: null, key: null, summary: null, episode: null, tip: null });
    this.reading.path = [];
    put($("tree"), empty(message));
    $("transcript").dataset.message = message; // shown there while the tree's panel is hidden
    for (const id of ["tree-title", "blame", "legend", "verdict", "transcript", "token-legend"]) put($(id));
  }

  lastBoxOf(episode) {
    return this.layout.leaves.find((leaf) => leaf.episode === episode).box;
  }

  drawTreePanel() {
    drawBlame(this.layout.tree.blame, (turn) => this.openBlamedTurn(turn));
    drawTree(this.layout, this.tip, this.episode, (box, episode) => this.pickBox(box, episode));
  }

  redrawTree() {
    if (!this.layout) return;
    this.drawTreePanel();
    this.reading.mark();
  }

  redrawTranscript() {
    if (!this.layout) return;
    drawTranscript(this.layout, this.tip, this.episode);
    this.reading.goTo(this.reading.turn);
  }

  // Left and right go along the path, and up and down go to the neighbouring episode at the same turn.
  move(event) {
    const turns = { ArrowRight: 1, ArrowLeft: -1, Home: -Infinity, End: Infinity }[event.key];
    const rows = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!this.layout || !(turns || rows) || isShortcut(event)) return;
    event.preventDefault();
    if (turns) return this.reading.goTo(this.reading.turn + turns);
    const { leaves } = this.layout;
    const leaf = leaves[leaves.findIndex((leaf) => leaf.episode === this.episode) + rows];
    if (leaf) this.pickBox(leaf.box, leaf.episode);
  }

  // A reward names its episode, and keeps the turn. A shared turn keeps the episode if that passes through it.
  pickBox(box, episode) {
    const index = episode ?? (box.episodes.includes(this.episode) ? this.episode : box.episodes[0]);
    const turn = episode === undefined ? box.depth : this.reading.turn;
    const leadsOnlyToDrafts = !box.ends.length && box.children.every((child) => child.draft);
    let draft = null;
    if (box.draft) draft = box;
    else if (leadsOnlyToDrafts) draft = box.children[0];
    this.chooseEpisode(index, { draft, turn });
  }

  // The episode that failed is the first of its tree. Its summaries are not counted as turns.
  openBlamedTurn(turn) {
    const moves = pathTo(this.lastBoxOf(0)).filter((box) => box.turn && !box.turn.summary);
    this.chooseEpisode(0, { turn: moves[turn - 1].depth });
  }

  // Moves the transcript to the pinned panel, and draws it afresh in its own.
  pin(runName) {
    const { scrollTop } = $("transcript");
    const { step, task } = this.summary;
    putLine($("pinned-title"), [runName, `step ${step}`, $("verdict").textContent, `task ${task}`].join(" · "));
    put($("pinned-transcript"), [...$("transcript").children]);
    $("pinned").hidden = false;
    $("pinned-transcript").scrollTop = scrollTop;
    this.redrawTranscript();
  }
}
