// The runs that the page knows: a tick box for each in the header, and the menu that chooses the listed one.

const TICKED_AT_FIRST = 8;

class RunSet {
  byName = new Map();
  described = "";

  constructor(onTick) {
    this.onTick = onTick;
  }

  get = (name) => this.byName.get(name);
  all = () => [...this.byName.values()];
  ticked = () => this.all().filter((run) => run.ticked);

  // Takes what the server says about each run, and returns whether any of it is new.
  update(found) {
    const described = JSON.stringify(found);
    if (described === this.described) return false;
    this.described = described;
    const names = found.map((about) => about.name);
    const gone = [...this.byName.keys()].filter((name) => !names.includes(name));
    const added = names.filter((name) => !this.byName.has(name));
    const ticked = this.byName.size ? added : added.slice(-TICKED_AT_FIRST);
    for (const name of gone) this.byName.delete(name);
    for (const name of added) this.add(name, ticked.includes(name));
    for (const about of found) this.describe(Object.assign(this.get(about.name), about));
    // New elements would close a menu that is open and take the keyboard's focus, so progress alone makes none.
    if (gone.length || added.length) {
      put($("runs"), this.all().map((run) => run.label));
      put($("run"), names.map((name) => new Option(name, name)));
    }
    return true;
  }

  // `place` gives the run its colour, which it keeps when other runs come and go.
  add(name, ticked) {
    const used = new Set(this.all().map((run) => run.place));
    let place = 0;
    while (used.has(place)) place++;
    const feeds = { metrics: new Feed("metrics", name), episodes: new Feed("episodes", name) };
    const run = { ...feeds, series: new Map(), place, ticked };
    const box = html("input", { type: "checkbox", autocomplete: "off", style: { accentColor: runColour(run) } });
    box.checked = ticked;
    box.onchange = () => {
      run.ticked = box.checked;
      this.onTick();
    };
    run.label = html("label", {}, box, name, html("span", { class: "muted" }));
    this.byName.set(name, run);
  }

  describe({ label, kind, model, methods, progress }) {
    label.title = [kind, model, ...methods].filter(Boolean).join(" · ");
    const details = [this.byName.size <= 3 && model, progress && `${progress[0]} of ${progress[1]} episodes`];
    put(label.lastChild, details.filter(Boolean).join(" · "));
  }
}
