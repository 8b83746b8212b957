// Where the data comes from: the server, or the elements of a saved page.

const dataUrl = (blob) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });

function servedSource() {
  const token = new URLSearchParams(location.search).get("token");
  async function get(path, query = {}) {
    const headers = token ? { Authorization: `Bearer ${token}` } : {};
    const reply = await fetch(`${path}?${new URLSearchParams(query)}`, { headers });
    if (!reply.ok) throw new Error(await reply.text());
    return reply;
  }
  const json = async (path, query) => (await get(`api/${path}`, query)).json();
  return {
    live: true,
    runs: () => json("runs"),
    since: (what, run, feed) => json(what, { run, epoch: feed.epoch, n: feed.items.length }),
    tree: (run, epoch, n) => json("tree", { run, epoch, n }),
    search: (run, epoch, n, phrase) => json("search", { run, epoch, n, phrase }),
    findings: (run) => json("findings", { run }),
    image: async (run, name) => dataUrl(await (await get("api/image", { run, name })).blob()),
    page: async (runs) =>
      (
        await get(
          "saved.html",
          runs.map((run) => ["run", run]),
        )
      ).blob(),
  };
}

function savedSource({ runs }) {
  const place = (name) => runs.findIndex((run) => run.about.name === name);
  const treeOf = (run, { index }) => JSON.parse($(`tree-${place(run)}-${index}`).textContent);
  return {
    live: false,
    runs: async () => runs.map((run) => run.about),
    since: async (what, run) => runs[place(run)][what],
    findings: async (run) => runs[place(run)].findings,
    async image(run, name) {
      if (!$(`image-${name}`)) throw new Error("This file had no room for it.");
      return JSON.parse($(`image-${name}`).textContent);
    },
    async search(run, epoch, n, phrase) {
      return runs[place(run)].episodes.items.slice(n).map((item) => {
        const tree = treeOf(run, item);
        return tree.problem ? [] : matchingEpisodes(tree, phrase);
      });
    },
    async tree(run, epoch, n) {
      const tree = treeOf(run, runs[place(run)].episodes.items[n]);
      if (tree.problem) throw new Error(tree.problem);
      return tree;
    },
  };
}

const source = $("saved") ? savedSource(JSON.parse($("saved").textContent)) : servedSource();

// A copy of one of the server's growing lists. The server starts it again if the run rewrites a file.
class Feed {
  epoch = "";
  items = [];
  problems = [];
  whole = false;

  constructor(what, run) {
    Object.assign(this, { what, run });
  }

  async update() {
    const part = await source.since(this.what, this.run, this);
    const changed = part.epoch !== this.epoch || part.whole !== this.whole || part.items.length > 0;
    this.items = this.items.slice(0, part.start).concat(part.items);
    Object.assign(this, { epoch: part.epoch, whole: part.whole, problems: part.problems, of: part.of });
    return changed;
  }
}
