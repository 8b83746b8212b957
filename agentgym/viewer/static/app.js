// Which run is listed and which episode is wanted, kept in step with the address and with the run's files.

const POLL_MILLISECONDS = 2000;
const runs = new RunSet(afterTick);
const list = new EpisodeList(choose, afterFilter);
const openTree = new OpenTree(chooseInOpenTree);

// The run whose episodes the list shows.
let listed = null;
// The key of the episode to show. It may still be loading, or not be in the run at all.
let wanted = null;
// The name of a run that the address asks for and that is not here.
let absentRun = null;
// A point of a curve to filter by, once the listed run has been read.
let pendingPoint = null;
// Whether a search is under way whose first match should be opened.
let opensFirstMatch = false;
// Ends the wait for the next poll.
let wake = () => {};

const feedsInSight = () => [...runs.ticked().map((run) => run.metrics), ...(listed ? [listed.episodes] : [])];
const isSearching = () => listed !== null && search.isBehind(listed.episodes);
const overview = () => drawOverview(runs.ticked(), pickStep);
const treeId = (tree) => JSON.stringify([listed.name, listed.episodes.epoch, tree.place]);

function afterTick() {
  overview();
  wake();
}

function pickStep(candidates, metric, step) {
  absentRun = null;
  if (candidates.includes(listed)) list.showPoint({ metric, step });
  else listRun(candidates[0], { point: { metric, step } });
}

function listRun(run, { point = null, episode = null } = {}) {
  listed = run;
  pendingPoint = point;
  wanted = episode;
  $("run").value = run.name;
  document.title = `${run.name} · agentgym`;
  openTree.close("");
  put($("findings"));
  showEpisodes();
  remember();
  wake();
}

function followAddress() {
  const fallback = runs.ticked()[0] ?? runs.all()[0];
  if (!fallback) return;
  const { run, episode, filters } = readAddress();
  absentRun = run && !runs.get(run) ? run : null;
  list.fillFilters(filters);
  listRun(runs.get(run) ?? fallback, { episode });
}

// A link to an absent run stays in the address, since that run may yet appear.
function remember() {
  if (listed && !absentRun) writeAddress(listed.name, wanted);
}

function afterFilter() {
  remember();
  opensFirstMatch = isSearching();
  if (opensFirstMatch) wake();
}

async function searchOn(run) {
  await search.advance(run.episodes);
  if (run !== listed) return;
  showEpisodes();
  if (opensFirstMatch && list.shown.length) {
    list.refilter();
    opensFirstMatch = false;
  }
}

function showEpisodes() {
  list.load(listed.episodes);
  if (pendingPoint && listed.episodes.whole) {
    list.showPoint(pendingPoint);
    pendingPoint = null;
  }
  const row = wanted && list.rowWithKey(wanted);
  if (absentRun) openTree.close(`The link names the run "${absentRun}", which is not here. Choose from the list.`);
  else if (row) choose(row, { reveal: !openTree.layout });
  else if (wanted) showAbsentEpisode();
  else if (list.shown.length) choose(list.shown[0]);
  else if (!listed.episodes.whole || isSearching()) openTree.close("");
  else openTree.close(list.all.length ? "No episode of this run matches the filters." : "Nothing to show yet.");
}

// An episode that a resumed run has cut back stays on screen until it is written again.
function showAbsentEpisode() {
  list.mark(null, false);
  if (openTree.key === wanted || !listed.episodes.whole) return;
  openTree.close("The link names an episode that is not here. Choose one from the list.");
}

// `reveal` is false when the list has only been read again, and the reader has asked for nothing.
async function choose(row, { reveal = true, draft = null, turn = null } = {}) {
  const run = listed;
  const id = treeId(row.tree);
  const key = keyOf(row);
  const isSameTree = openTree.id === id;
  const isStale = () => listed !== run || wanted !== key;
  wanted = key;
  absentRun = null;
  list.mark(row, reveal);
  if (isSameTree && openTree.key === key && !reveal) return;
  let { layout } = openTree;
  if (!isSameTree) {
    try {
      const tree = await source.tree(run.name, run.episodes.epoch, row.tree.place);
      for (const node of tree.nodes) node.run = run.name; // its pictures are fetched later, even once it is pinned
      layout = layOut(tree);
    } catch (error) {
      if (!isStale()) openTree.close(error.message);
      return;
    }
    if (isStale()) return;
  }
  if (reveal) turn ??= firstMatchingTurn(layout.tree, row.index, $("phrase").value);
  turn ??= isSameTree || openTree.key === key ? openTree.reading.turn : 0;
  openTree.show({ id, layout, row, draft, turn });
  remember();
}

// There is no such row if the run has just rewritten its files.
function chooseInOpenTree(index, options) {
  const { place } = openTree.summary;
  const row = list.all.find((row) => row.tree.place === place && row.index === index);
  if (row && treeId(row.tree) === openTree.id) choose(row, options);
}

async function toggleFindings() {
  if ($("findings").hasChildNodes()) return put($("findings"));
  const run = listed;
  const waiting = html("p", { class: "muted" }, "Reading the run…");
  put($("findings"), waiting);
  const failed = (error) => ({ findings: [], causes: {}, problem: error.message });
  const explanation = await source.findings(run.name).catch(failed);
  if (waiting.isConnected) drawFindings(explanation, openExample);
}

function openExample({ env, task, step, sample }) {
  const tree = { step, phase: step ? "train" : "eval", env, task, repeat: 0 };
  const row = list.rowWithKey(keyOf({ tree, index: sample }));
  if (row) choose(row);
  else openTree.close("That episode is not in this list.");
}

// The list then shows the task's other episodes, in this run or in another.
function pinTranscript() {
  if (!openTree.layout) return;
  const { env, task } = openTree.summary;
  openTree.pin(listed.name);
  list.setFilters({ task: `"${task}"`, env: list.mixed ? env : "" });
}

function showProblems() {
  const problems = feedsInSight().flatMap((feed) => feed.problems.map((problem) => `${feed.run}: ${problem}`));
  const { of, items } = listed?.episodes ?? {};
  if (of > items?.length)
    problems.push(
      `This file holds every curve, and a random ${items.length} of ${listed.name}'s ${counted(of, "tree")}.`,
    );
  if ($("problems").textContent !== problems.join("\n")) put($("problems"), problems.join("\n"));
  $("problems").hidden = !problems.length;
}

function afterRunsChange() {
  const isStillListed = listed && runs.get(listed.name) === listed;
  if (!isStillListed || runs.get(absentRun)) followAddress();
  else $("run").value = listed.name;
}

async function updateSeries(run) {
  const changed = await run.metrics.update();
  if (changed) run.series = seriesOf(run.metrics.items);
  return changed;
}

// True if the server has more to send at once.
async function refresh() {
  const runsChanged = runs.update(await source.runs());
  if (runsChanged) afterRunsChange();
  const run = listed;
  const seriesChanged = await Promise.all(runs.ticked().map(updateSeries));
  if (runsChanged || seriesChanged.includes(true)) overview();
  if (run && (await run.episodes.update()) && run === listed) showEpisodes();
  if (run && search.isBehind(run.episodes)) await searchOn(run);
  showProblems();
  return feedsInSight().some((feed) => !feed.whole) || isSearching();
}

async function follow() {
  for (;;) {
    let more = false;
    try {
      more = await refresh();
      put($("status"), !source.live ? "Saved copy" : more ? "Reading…" : "Following the files");
    } catch (error) {
      const message = error instanceof TypeError ? "The viewer's server does not answer" : error.message;
      put($("status"), html("span", { class: "failure" }, message));
    }
    if (more) continue;
    await new Promise((resolve) => {
      wake = resolve;
      if (source.live && !document.hidden) setTimeout(resolve, POLL_MILLISECONDS);
    });
  }
}

$("save").hidden = !source.live;
$("save").onclick = () => savePage([listed, ...runs.ticked()], addressOf(listed.name, wanted));
$("run").onchange = () => {
  absentRun = null;
  listRun(runs.get($("run").value));
};
$("explain").onclick = toggleFindings;
$("pin").onclick = pinTranscript;
$("unpin").onclick = () => ($("pinned").hidden = true);
$("overview").ontoggle = overview;
for (const id of ["metric-search", "all-metrics", "group-seeds", "smoothing"]) $(id).oninput = overview;
addEventListener("hashchange", followAddress);
addEventListener("resize", overview);
document.addEventListener("visibilitychange", () => wake());
follow();
