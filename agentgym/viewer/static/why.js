// What `agentgym explain` finds in a run, and the curve that `agentgym blame` stored with a tree.

function drawFindings({ findings, causes, problem }, openExample) {
  const nameOf = ({ step, task, sample }) => `${step ? `step ${step}, ` : ""}task ${task}, sample ${sample}`;
  const link = (example) => html("button", { class: "link", onclick: () => openExample(example) }, nameOf(example));
  const entry = ({ code, detail, remedy, examples }) =>
    html("p", {}, html("b", {}, code), ` ${detail} ${remedy}`, examples.map(link));
  const counts = Object.entries(causes).map(([cause, count]) => `${cause} (${count})`);
  put(
    $("findings"),
    findings.length ? findings.map(entry) : html("p", {}, problem ?? "Nothing was found to be wrong."),
    counts.length > 0 && html("p", { class: "muted" }, `Failures by cause: ${counts.join(", ")}`),
  );
}

function drawBlame(blame, openTurn) {
  if (!blame) return put($("blame"));
  const [left, top, bottom] = [44, 8, 18];
  const [width, height] = [$("tree").clientWidth - 24, 128];
  const x = (turn) => left + ((turn - 0.5) / blame.values.length) * (width - left);
  const y = (chance) => height - bottom - chance * (height - top - bottom);
  const tried = blame.values.filter((entry) => entry.value !== null);
  const point = ({ turn, value, ci95: [low, high], successes, samples }) =>
    svg(
      "g",
      {
        class: classes("chance", turn === blame.turn && "decisive"),
        tip: () => `From before turn ${turn}, ${successes} of ${samples} won (${percent(low)} to ${percent(high)})`,
        onclick: () => openTurn(turn),
      },
      svg("line", { x1: x(turn), x2: x(turn), y1: y(low), y2: y(high) }),
      svg("circle", { cx: x(turn), cy: y(value), r: 5 }),
    );
  const level = (chance) => [
    svg("line", { class: "grid", x1: left, x2: width, y1: y(chance), y2: y(chance) }),
    svg("text", { x: left - 6, y: y(chance) + 4, "text-anchor": "end" }, `${100 * chance}%`),
  ];
  const turnNumber = (turn) => svg("text", { x: x(turn), y: height - 3, "text-anchor": "middle" }, turn);
  const verdict = blame.turn
    ? `Lost at turn ${blame.turn}. This can win: ${blame.winning_action}`
    : "No turn stands out.";
  put(
    $("blame"),
    html(
      "figure",
      {},
      html("figcaption", {}, "Chance of success from before each turn, with its 95% interval"),
      svg("svg", {}, [0, 0.5, 1].map(level), ticks(1, blame.values.length, 10, 1).map(turnNumber), tried.map(point)),
    ),
    html("b", {}, shorten(verdict, 200)),
  );
}
