// The list of episodes. Only the rows in sight are elements.

const ROW_HEIGHT = 26;
const MOST_ROWS = 500_000; // browsers cap an element's height
const MOST_OPTIONS = 200;
const PHASE_ORDER = { warm: 0, train: 1, eval: 2 };
const FILTERS = ["env", "outcome", "error", "phase", "step", "task", "phrase"];
const collator = new Intl.Collator("en", { numeric: true });
const COLUMNS = {
  Step: (a, b) => a.tree.step - b.tree.step || (PHASE_ORDER[a.tree.phase] ?? 0) - (PHASE_ORDER[b.tree.phase] ?? 0),
  Task: (a, b) => collator.compare(a.tree.env, b.tree.env) || collator.compare(a.tree.task, b.tree.task),
  Outcome: (a, b) => collator.compare(a.outcome, b.outcome),
  Reward: (a, b) => (a.reward ?? -Number.MAX_VALUE) - (b.reward ?? -Number.MAX_VALUE),
  Turns: (a, b) => a.turns - b.turns,
};

// Names an episode in a way that outlasts a reload, or a run that rewrites its files.
const keyOf = ({ tree, index }) => JSON.stringify([tree.step, tree.phase, tree.env, tree.task, tree.repeat, index]);

// A name in quotes is one task. Without them, it is any part of a name.
function taskMatcher(text) {
  const exact = text.match(/^"(.*)"$/)?.[1];
  const part = text.toLowerCase();
  return exact === undefined ? (task) => task.toLowerCase().includes(part) : (task) => task === exact;
}

class EpisodeList {
  all = [];
  shown = [];
  chosen = null;
  order = { column: "Step", sign: -1 };

  constructor(choose, onFilter) {
    this.choose = choose;
    this.onFilter = onFilter;
    for (const id of FILTERS) $(id).addEventListener("input", () => this.refilter());
    $("clear").onclick = () => this.setFilters({});
    $("list").onscroll = () => this.drawRows();
    $("list").onkeydown = (event) => {
      const move = { ArrowDown: 1, ArrowUp: -1, PageDown: 15, PageUp: -15, Home: -Infinity, End: Infinity }[event.key];
      if (!move || !this.shown.length) return;
      event.preventDefault();
      choose(this.shown[clamp(this.shown.indexOf(this.chosen) + move, 0, this.shown.length - 1)]);
    };
    new ResizeObserver(() => this.drawRows()).observe($("list"));
  }

  load(feed) {
    const seen = new Map(),
      scrolled = $("list").scrollTop,
      topmost = this.shown[Math.floor(scrolled / ROW_HEIGHT)];
    this.feed = feed;
    this.all = feed.items.flatMap((item, place) => {
      const name = JSON.stringify([item.step, item.phase, item.env, item.task]);
      seen.set(name, (seen.get(name) ?? -1) + 1);
      const tree = { ...item, place, repeat: item.repeat ?? seen.get(name) };
      return item.episodes.map(([outcome, reward, turns, ending, error, guided, replayed], index) => ({
        tree,
        index,
        outcome,
        reward,
        turns,
        ending,
        error,
        guided,
        replayed,
      }));
    });
    const limited = (row) => row.outcome !== "error" && row.ending !== "terminated";
    this.offer("env", "Environment", (row) => [row.tree.env]);
    this.offer("outcome", "Outcome", (row) => [row.outcome, limited(row) && row.ending]);
    this.offer("error", "Error", (row) => [row.error]);
    this.offer("phase", "Phase", (row) => [row.tree.phase]);
    this.mixed = new Set(feed.items.map((item) => item.env)).size > 1;
    this.filter();
    if (!scrolled || !topmost) return;
    // New episodes must not move the rows that someone has scrolled to.
    const key = keyOf(topmost),
      place = this.shown.findIndex((row) => row.tree.task === topmost.tree.task && keyOf(row) === key);
    if (place >= 0) $("list").scrollTop = place * ROW_HEIGHT + (scrolled % ROW_HEIGHT);
  }

  rowWithKey(key) {
    return this.all.find((row) => keyOf(row) === key);
  }

  offer(id, anything, valuesOf) {
    const select = $(id),
      kept = select.value,
      counts = new Map();
    for (const row of this.all)
      for (const value of valuesOf(row)) if (value) counts.set(value, (counts.get(value) ?? 0) + 1);
    const values = [...counts.keys()].sort((a, b) => counts.get(b) - counts.get(a)).slice(0, MOST_OPTIONS);
    if (kept && !values.includes(kept)) values.push(kept);
    if (id !== "error") values.sort(collator.compare);
    const options = [
      ["", anything],
      ...values.map((value) => [value, id === "outcome" ? value.replace("_", " ") : value]),
    ];
    const offered = JSON.stringify(options);
    if (select.offered === offered) return; // new options would close a menu that is open
    select.offered = offered;
    put(
      select,
      options.map(([value, label]) => new Option(shorten(label, 90), value)),
    );
    select.value = kept;
    select.disabled = !values.length;
  }

  // A menu can hold only a value that it offers, and the run may not have this one.
  fillFilters(values) {
    for (const id of FILTERS) {
      const value = values[id] ?? "";
      const { options } = $(id);
      if (options && ![...options].some((option) => option.value === value)) $(id).add(new Option(value, value));
      $(id).value = value;
    }
  }

  setFilters(values) {
    this.fillFilters(values);
    this.refilter();
  }

  // A step that trained on stored episodes keeps them under the phase "warm". The warm start's are all at step 0.
  showPoint({ metric, step }) {
    const has = (phase) => this.all.some(({ tree }) => tree.step === step && tree.phase === phase);
    if (metric.startsWith("warm_start/")) this.setFilters({ phase: "warm", step: "0" });
    else if (metric.startsWith("eval/")) this.setFilters({ phase: "eval", step });
    else this.setFilters({ phase: has("warm") && !has("train") ? "warm" : "train", step });
  }

  refilter() {
    this.filter();
    $("list").scrollTop = 0;
    if (this.shown.length) this.choose(this.shown.includes(this.chosen) ? this.chosen : this.shown[0]);
    this.onFilter();
  }

  filter() {
    const [env, outcome, error, phase, step, task, phrase] = FILTERS.map((id) => $(id).value);
    const found = this.feed ? search.foundIn(this.feed) : [];
    const { column, sign } = this.order;
    const isWantedTask = taskMatcher(task.trim());
    this.shown = this.all
      .filter(
        (row) =>
          (!env || row.tree.env === env) &&
          (!outcome || row.outcome === outcome || row.ending === outcome) &&
          (!error || row.error === error) &&
          (!phase || row.tree.phase === phase) &&
          (!step || row.tree.step === +step) &&
          (!phrase || found[row.tree.place]?.includes(row.index)) &&
          isWantedTask(row.tree.task),
      )
      .sort((a, b) => sign * COLUMNS[column](a, b));
    $("clear").hidden = !FILTERS.some((id) => $(id).value);
    put(
      $("columns"),
      Object.keys(COLUMNS).map((name) =>
        html(
          "button",
          { class: "link", onclick: () => this.sortBy(name) },
          name,
          name === column && (sign > 0 ? " ▴" : " ▾"),
        ),
      ),
    );
    putLine($("count"), this.describe());
    this.drawRows();
  }

  sortBy(column) {
    this.order = { column, sign: column === this.order.column ? -this.order.sign : column === "Task" ? 1 : -1 };
    this.filter();
    $("list").scrollTop = 0;
  }

  describe() {
    // Neither help nor an earlier success must pass for skill.
    const scored = this.shown.filter((row) => row.outcome !== "error" && !row.guided && !row.replayed);
    const replayed = this.shown.filter((row) => row.replayed).length;
    const errors = this.shown.filter((row) => row.outcome === "error").length;
    const part = this.shown.length < this.all.length ? `${this.shown.length.toLocaleString("en")} of ` : "";
    return [
      part + counted(this.all.length, "episode") + (this.feed.whole ? "" : " so far"),
      search.isBehind(this.feed) && "searching…",
      scored.length && `${percent(mean(scored.map((row) => +(row.outcome === "success"))))} success`,
      errors && counted(errors, "error"),
      replayed && `${replayed.toLocaleString("en")} replayed`,
      this.shown.length > MOST_ROWS && "filter to see them all",
    ]
      .filter(Boolean)
      .join(" · ");
  }

  mark(row, reveal) {
    this.chosen = row;
    const list = $("list"),
      top = this.shown.indexOf(row) * ROW_HEIGHT;
    if (reveal && top >= 0) list.scrollTop = clamp(list.scrollTop, top + ROW_HEIGHT - list.clientHeight, top);
    this.drawRows();
  }

  drawRows() {
    const list = $("list"),
      count = Math.min(this.shown.length, MOST_ROWS);
    $("rows").style.height = count ? `${count * ROW_HEIGHT}px` : "";
    const first = Math.max(0, Math.floor(list.scrollTop / ROW_HEIGHT) - 5);
    const rows = this.shown.slice(first, Math.min(count, first + Math.ceil(list.clientHeight / ROW_HEIGHT) + 10));
    const nothing = this.all.length ? "No episode matches." : this.feed?.whole ? "No episodes yet." : "Reading…";
    put($("rows"), count ? rows.map((row, offset) => this.row(row, first + offset)) : empty(nothing));
  }

  row(row, place) {
    const { tree } = row,
      ending = row.ending.replace("_", " ");
    const limited = row.outcome === "failure" && row.ending !== "terminated";
    return html(
      "div",
      {
        class: classes("row", place > 0 && this.shown[place - 1].tree !== tree && "first"),
        role: "option",
        "aria-selected": String(row === this.chosen),
        title: [
          `${tree.env}, task ${tree.task}`,
          row.guided && "Played with guidance",
          row.replayed && "Replayed from the memory",
          row.error,
        ]
          .filter(Boolean)
          .join("\n"),
        style: { top: `${place * ROW_HEIGHT}px` },
        onclick: () => this.choose(row),
      },
      html("span", {}, tree.step, " ", html("span", { class: "muted" }, tree.phase)),
      html("span", {}, tree.task, this.mixed && html("span", { class: "muted" }, ` ${tree.env.split("/").pop()}`)),
      html("span", { class: row.outcome }, `${MARKS[row.outcome]} ${limited ? ending : row.outcome}`),
      html("span", {}, number(row.reward)),
      html("span", {}, row.turns),
    );
  }
}
