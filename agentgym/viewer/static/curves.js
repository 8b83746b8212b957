// Learning curves with the runs overlaid, and the results of evaluations.

// Okabe and Ito's colours, which stay apart in colour blindness. Further runs repeat them with dashes.
const RUN_COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#8c8c8c"];
const RUN_DASHES = ["", "6 3", "2 3"];
const MAIN_METRICS = ["eval/success_rate", "success_rate", "reward", "entropy", "turns", "loss", "warm_start/loss"];
const MAIN_CHARTS = 5;

const runColour = (run) => RUN_COLOURS[run.place % RUN_COLOURS.length];
const runKey = (run) => html("span", { class: "key", style: { background: runColour(run) } });

// Each metric's [step, value] pairs. Where a step was written twice, the later line counts.
function seriesOf(lines) {
  const byName = new Map();
  for (const { step, ...values } of lines) {
    for (const [name, value] of Object.entries(values)) {
      if (!byName.has(name)) byName.set(name, new Map());
      byName.get(name).set(step, value);
    }
  }
  return new Map([...byName].map(([name, points]) => [name, [...points].sort((a, b) => a[0] - b[0])]));
}

function smoothed(points, weight) {
  let total = 0,
    mass = 0;
  return points.map(([step, value]) => [step, (total = total * weight + value) / (mass = mass * weight + 1)]);
}

function ticks(low, high, most, least = 0) {
  const rough = (high - low) / most,
    power = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(least, [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999) * power);
  const first = Math.ceil(low / gap - 1e-9),
    count = Math.floor(high / gap + 1e-9) - first + 1;
  return Array.from({ length: clamp(count || 0, 0, 20) }, (_, index) => +((first + index) * gap).toPrecision(12));
}

const tickLabel = (value) =>
  Math.abs(value) >= 1e4
    ? value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 4 })
    : value && Math.abs(value) < 1e-3
      ? number(value)
      : String(+value.toPrecision(5)).replace("-", "−");

function extent(points, axis) {
  const values = points.map((point) => point[axis]);
  return [-largest(values.map((value) => -value)), largest(values)];
}

// Runs that differ only in their seed become one line, at the steps that they all have.
function groupSeeds(lines) {
  const groups = Map.groupBy(lines, ({ run }) => ($("group-seeds").checked && run.experiment) || run);
  return [...groups.values()].map((group) => {
    const runs = group.map((line) => line.run);
    if (group.length === 1) return { ...group[0], runs, label: runs[0].name, edges: [] };
    const byStep = [...Map.groupBy(group.flatMap((line) => line.points), ([step]) => step).values()];
    const shared = byStep.filter((points) => points.length === group.length);
    const edge = (side) => shared.map((points) => [points[0][0], extent(points, 1)[side]]);
    return {
      run: runs[0],
      runs,
      label: `${runs[0].name}, mean of ${runs.length} seeds`,
      points: shared.map((points) => [points[0][0], mean(points.map(([, value]) => value))]),
      edges: [edge(0), edge(1)],
    };
  });
}

function drawChart(plot, name, lines, pickStep) {
  const width = plot.clientWidth,
    height = plot.clientHeight,
    [left, right, top, bottom] = [44, 10, 8, 18];
  const points = lines.flatMap((line) => line.points);
  if (!points.length) return;
  let [first, last] = extent(points, 0),
    [low, high] = extent([...points, ...lines.flatMap((line) => line.edges.flat())], 1);
  if (first === last) [first, last] = [Math.max(0, first - 1), last + 1];
  if (name.includes("success_rate") && low >= 0 && high <= 1) [low, high] = [0, 1];
  else {
    const margin = high - low > Math.abs(high) * 1e-9 ? (high - low) * 0.08 : Math.abs(high) * 0.1 || 1;
    [low, high] = [low - margin, high + margin];
  }
  const x = (step) => left + ((step - first) / (last - first)) * (width - left - right);
  const y = (value) => height - bottom - ((value - low) / (high - low)) * (height - top - bottom);
  const path = (line) => `M${line.map(([step, value]) => `${x(step).toFixed(1)},${y(value).toFixed(1)}`).join("L")}`;
  const weight = +$("smoothing").value;
  const levels = ticks(low, high, 4).length > 1 ? ticks(low, high, 4) : ticks(low, high, 7); // one gives no scale
  const cursor = svg("line", { class: "cursor", y1: top, y2: height - bottom, visibility: "hidden" });
  put(
    plot,
    levels.map((value) => [
      svg("line", { class: "grid", x1: left, x2: width - right, y1: y(value), y2: y(value) }),
      svg("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, tickLabel(value)),
    ]),
    ticks(first, last, 5, 1).map((step) =>
      svg("text", { x: x(step), y: height - 3, "text-anchor": "middle" }, tickLabel(step)),
    ),
    lines.map(({ run, points, edges }) => {
      if (!points.length) return null;
      const stroke = runColour(run),
        shown = smoothed(points, weight);
      const [lowest, highest] = edges.map((edge) => smoothed(edge, weight));
      const dashes = RUN_DASHES[Math.floor(run.place / RUN_COLOURS.length) % RUN_DASHES.length];
      return [
        lowest && svg("path", { class: "band", d: path([...lowest, ...highest.reverse()]), fill: stroke }),
        weight > 0 && svg("path", { class: "curve faint", d: path(points), stroke }),
        svg("path", { class: "curve", d: path(shown), stroke, "stroke-dasharray": dashes }),
        shown.length <= 20 && shown.map(([s, v]) => svg("circle", { cx: x(s), cy: y(v), r: 2.5, fill: stroke })),
      ];
    }),
    cursor,
  );
  function stepAt(event) {
    const away = (point) => Math.abs(x(point[0]) - (event.clientX - plot.getBoundingClientRect().left));
    return points.reduce((best, point) => (away(point) < away(best) ? point : best))[0];
  }
  function showCursor(step) {
    fill(cursor, { x1: x(step), x2: x(step), visibility: "visible" }, []);
  }
  function pick(step) {
    const there = lines.filter((line) => line.points.some((point) => point[0] === step));
    pickStep(
      there.flatMap((line) => line.runs),
      name,
      step,
    );
  }
  plot.tip = (event) => {
    const step = stepAt(event);
    showCursor(step);
    const rows = lines.map(({ run, label, points }) => {
      const point = points.find((point) => point[0] === step);
      return point && html("div", {}, runKey(run), `${label}  `, html("b", {}, number(point[1])));
    });
    return [html("div", { class: "muted" }, `Step ${step}. Click for its episodes.`), rows];
  };
  plot.onmouseleave = () => cursor.setAttribute("visibility", "hidden");
  plot.onclick = (event) => pick(stepAt(event));
  plot.onkeydown = (event) => {
    const steps = [...new Set(points.map((point) => point[0]))].sort((a, b) => a - b);
    const move = { ArrowRight: 1, ArrowLeft: -1, Home: -Infinity, End: Infinity }[event.key];
    if (!move || isShortcut(event)) return;
    event.preventDefault();
    const listedStep = $("step").value === "" ? -1 : +$("step").value;
    const ahead = move > 0 ? steps : steps.toReversed();
    const next = ahead.find((step) => Math.sign(step - listedStep) === Math.sign(move));
    const step = Number.isFinite(move) && next !== undefined ? next : ahead.at(-1);
    showCursor(step);
    pick(step);
  };
}

function resultsTable(runs) {
  const envOf = (result) => result.name ?? result.env;
  const all = runs.flatMap((run) => run.results.map((result) => ({ run, result })));
  const byEnv = Map.groupBy(all, ({ result }) => envOf(result));
  const rows = [...byEnv.values()].flatMap((group) =>
    group.map(({ run, result }) => {
      const [low, high] = result.ci95 ?? [],
        rate = result.success_rate,
        background = runColour(run);
      const bar =
        typeof rate === "number" &&
        html(
          "div",
          { class: "interval" },
          html("i", { style: { background, left: `${100 * low}%`, width: `${100 * (high - low)}%` } }),
          html("b", { style: { background, left: `${100 * rate}%` } }),
        );
      const cells = [
        envOf(result),
        [runKey(run), run.name],
        html("b", {}, percent(rate)),
        `${percent(low)} to ${percent(high)}`,
        bar,
        result.tasks,
        result.episodes,
        result.errors,
        number(result.reward),
        number(result.turns),
      ];
      return html(
        "tr",
        {},
        cells.map((cell) => html("td", {}, cell)),
      );
    }),
  );
  const heads = [
    "Environment",
    "Evaluation",
    "Success",
    "95% interval",
    "",
    "Tasks",
    "Episodes",
    "Errors",
    "Reward",
    "Turns",
  ];
  return (
    rows.length > 0 &&
    html(
      "table",
      {},
      html(
        "tr",
        {},
        heads.map((head) => html("th", {}, head)),
      ),
      rows,
    )
  );
}

function drawOverview(runs, pickStep) {
  const known = new Set(runs.flatMap((run) => [...run.series.keys()]));
  const search = $("metric-search").value.trim().toLowerCase();
  const main = MAIN_METRICS.filter((name) => known.has(name));
  const fitting = clamp(Math.floor(($("charts").clientWidth + 18) / 268), 3, MAIN_CHARTS);
  const names =
    search || $("all-metrics").checked || !main.length
      ? [...new Set([...main, ...[...known].sort()])].filter((name) => name.toLowerCase().includes(search))
      : main.slice(0, fitting);
  const plots = names.map((name) => svg("svg", { role: "img", tabindex: 0, "aria-label": `${name} by step` }));
  const focused = document.activeElement.closest("figure")?.firstChild.textContent;
  const table = resultsTable(runs),
    scrolled = $("overview-body").scrollTop;
  $("curve-controls").hidden = !known.size;
  put(
    $("charts"),
    names.map((name, index) => html("figure", {}, html("figcaption", {}, name), plots[index])),
  );
  plots[names.indexOf(focused)]?.focus({ preventScroll: true });
  const nothing = !runs.length
    ? "Tick a run above."
    : known.size
      ? "No metric has that name."
      : "No curves or results yet.";
  put($("results"), table || (!names.length && empty(nothing)));
  $("overview-body").scrollTop = scrolled;
  if (!$("overview").open) return;
  names.forEach((name, index) => {
    const lines = runs.filter((run) => run.series.has(name)).map((run) => ({ run, points: run.series.get(name) }));
    drawChart(plots[index], name, groupSeeds(lines), pickStep);
  });
}
