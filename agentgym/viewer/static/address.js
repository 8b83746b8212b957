// The part of the page's address that names the run, the episode and the filters.

// A page that was saved with the button starts where its reader was.
function readAddress() {
  const address = new URLSearchParams(location.hash.slice(1) || $("start")?.content);
  return {
    run: address.get("run"),
    episode: address.get("episode"),
    filters: Object.fromEntries(FILTERS.map((id) => [id, address.get(id)])),
  };
}

function addressOf(run, episode) {
  const parts = [["run", run], ["episode", episode], ...FILTERS.map((id) => [id, $(id).value])];
  return String(new URLSearchParams(parts.filter(([, value]) => value)));
}

function writeAddress(run, episode) {
  if (location.protocol === "about:") return; // in a notebook, the page has no address of its own
  history.replaceState(null, "", `#${addressOf(run, episode)}`);
}
