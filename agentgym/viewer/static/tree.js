// Draws a laid-out tree, from the prompt on the left to each episode's outcome on the right.

const TREE = { margin: 12, top: 2, numbers: 24, root: 58, leaf: 72, box: 22, character: 6.65 };
const COLUMN = { least: 60, readable: 100, scrolled: 150, most: 230, padding: 30 };

function advantageColour(value, scale, neutral = "--neutral") {
  if (value === null) return neutral === "--neutral" ? "var(--panel)" : `var(${neutral})`;
  const share = scale ? Math.round((100 * Math.abs(value)) / scale) : 0;
  return `color-mix(in oklab, var(${value < 0 ? "--negative" : "--positive"}) ${share}%, var(${neutral}))`;
}

const messageText = (message) =>
  [message.warning, message.content, ...(message.calls ?? [])].filter(Boolean).join("\n");
const nodeText = (node) => node.messages.map(messageText).join("\n") || node.text;

function boxLabel(box) {
  const { action } = box;
  const text = box.source && action.pieces ? `…${action.pieces.slice(action.reused).join("")}` : action.label;
  return (box.rewritten ? "↻ " : "") + text.slice(0, 400).replace(/\s+/g, " ").trim();
}

function boxTip({ tree, credited }, box) {
  if (!box.turn)
    return box.last === null ? "The episode did not start." : shorten(nodeText(tree.nodes[box.last]).slice(-500), 500);
  const facts = [
    box.draft ? "Draft, not trained on" : `Turn ${box.depth}`,
    box.episodes.length > 1 && `shared by ${box.episodes.length} episodes`,
    box.value !== null && `${credited ? "advantage" : "reward against the mean"} ${signed(box.value)}`,
    box.action.reused && `branches after ${counted(box.action.reused, "token")}`,
    box.rewritten && "in a rewritten context",
  ];
  const reply = tree.nodes[box.turn.observation];
  return [
    html("div", { class: "muted" }, facts.filter(Boolean).join(" · ")),
    html("b", {}, shorten(nodeText(box.action), 300)),
    reply && html("div", {}, shorten(nodeText(reply), 300)),
  ];
}

// The tree fits its panel if the labels can still be read then. Otherwise it scrolls sideways.
function columnWidth(boxes, fitted) {
  const longest = largest(boxes.map((box) => (box.turn ? boxLabel(box).length : 0)));
  const needed = Math.max(COLUMN.least, longest * TREE.character + COLUMN.padding);
  const isReadable = fitted >= Math.min(needed, COLUMN.readable);
  return isReadable ? Math.min(fitted, COLUMN.most) : Math.min(needed, COLUMN.scrolled);
}

function drawTree(layout, tip, chosenEpisode, pick) {
  const { tree, boxes, leaves, scale } = layout,
    panel = $("tree");
  const on = new Set(pathTo(tip)),
    start = TREE.margin + TREE.root;
  const fitted = (panel.clientWidth - start - TREE.leaf - TREE.margin - 18) / (layout.depth || 1);
  const column = columnWidth(boxes, fitted);
  const gap = clamp(column * 0.16, 12, 28),
    pitch = clamp((panel.clientHeight - TREE.numbers - TREE.top - 8) / layout.rows, 27, 42);
  const left = (box) => (box.turn ? start + (box.depth - 1) * column + gap + box.indent * (column - gap) : TREE.margin);
  const right = (box) => start + box.depth * column;
  const middle = (row) => TREE.top + (row + 0.5) * pitch;

  // Down from (x, y) and then to the right. Siblings share the upright part.
  function elbow(from, x, y, toX, toY) {
    const radius = Math.min(6, toX - x);
    return toY === y
      ? `M${from},${y}H${toX}`
      : `M${from},${y}H${x}V${toY - radius}q0,${radius} ${radius},${radius}H${toX}`;
  }
  function edge(box) {
    const x = box.source ? Math.max(left(box) - 7, left(box.source) + 2) : right(box.parent) + gap / 2;
    const from = box.source ?? box.parent;
    return svg("path", {
      class: classes("edge", on.has(box) && "on", (box.draft || box.rewritten) && "dashed"),
      d: elbow(box.source ? x : right(from), x, middle(from.row), left(box), middle(box.row)),
      style: { stroke: advantageColour(box.value, scale, "--edge") },
    });
  }
  function drawBox(box) {
    const [x, y, width] = [left(box), middle(box.row), right(box) - left(box)];
    const room = Math.floor((width - 10) / TREE.character);
    const label = !box.turn ? "prompt" : room >= 4 ? shorten(boxLabel(box), room) : box.rewritten && "↻";
    const name = classes("box", on.has(box) && "on", box.draft && "draft", box.source && "midway");
    box.shape = svg(
      "g",
      { class: name, tip: () => boxTip(layout, box), onclick: () => pick(box) },
      svg("rect", {
        x,
        y: y - TREE.box / 2,
        width,
        height: TREE.box,
        rx: 5,
        style: { fill: advantageColour(box.value, scale) },
      }),
      // An inner svg clips letters that are wider than was reckoned.
      svg("svg", { x, y: y - 10, width: width - 2, height: 20 }, svg("text", { x: room >= 4 ? 6 : 2, y: 14 }, label)),
    );
    return box.shape;
  }
  function drawLeaf({ box, episode: index, row }) {
    const episode = tree.episodes[index],
      outcome = outcomeOf(episode),
      x = right(box) + gap;
    const rounded = Math.abs(episode.reward) >= 0.005 ? +episode.reward.toFixed(2) : episode.reward;
    const chosen = index === chosenEpisode && box === tip;
    return svg(
      "g",
      {
        class: classes("leaf", outcome, chosen && "on"),
        tip: () => shorten(verdictOf(episode), 400),
        onclick: () => pick(box, index),
      },
      svg("rect", { x, y: middle(row) - TREE.box / 2, width: TREE.leaf - 6, height: TREE.box, rx: 11 }),
      svg(
        "text",
        { x: x + 5, y: middle(row) + 4 },
        `${MARKS[outcome]} ${outcome === "error" ? "error" : number(rounded)}`,
      ),
    );
  }
  const leafEdge = ({ box, row }) =>
    svg("path", {
      class: "edge",
      d: elbow(right(box), right(box) + gap / 2, middle(box.row), right(box) + gap, middle(row)),
    });
  const numbers = Array.from({ length: layout.depth }, (_, turn) =>
    svg("text", { class: "turn-number", x: start + turn * column + gap + 1, y: 17 }, column > 70 && "turn ", turn + 1),
  );
  // Lower edges first, so that each stretch of a shared upright has the colour of the branch that it leads to.
  const linked = boxes.filter((box) => box.parent).sort((a, b) => on.has(a) - on.has(b) || b.row - a.row);
  const size = { width: start + layout.depth * column + gap + TREE.leaf, height: TREE.top + layout.rows * pitch + 4 };
  const { scrollLeft, scrollTop } = panel;
  put(
    panel,
    svg("svg", { id: "turn-numbers", width: size.width, height: TREE.numbers }, numbers),
    svg("svg", size, leaves.map(leafEdge), linked.map(edge), boxes.map(drawBox), leaves.map(drawLeaf)),
  );
  const y = middle(tip.row);
  panel.scrollTo(scrollLeft, clamp(scrollTop, y + pitch + TREE.numbers - panel.clientHeight, y - pitch));
  drawLegend(layout);
}

function drawLegend({ boxes, credited, scale }) {
  const key = (shown, ...parts) => shown && html("span", { class: "scale" }, parts);
  const name = credited ? "Advantage" : "Reward against the task's mean";
  put(
    $("legend"),
    key(scale > 0, `${name}: `, signed(-scale), html("span", { class: "ramp" }), signed(scale)),
    key(!scale, credited ? "Every advantage is 0" : "No advantages are stored, and no reward differs"),
    key(
      boxes.some((box) => box.draft),
      "Dashed box: draft",
    ),
    key(
      boxes.some((box) => box.source),
      "Indented: branches inside an action",
    ),
    key(
      boxes.some((box) => box.rewritten),
      "↻ Context rewritten",
    ),
  );
}
