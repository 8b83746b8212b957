// The chosen path as a conversation, with its rewards and the log-prob of each sampled token.

const SPEAKERS = { system: "system", user: "env", tool: "tool", assistant: "agent", person: "user" };
const DARKEST_LOGPROB = -5;

const fact = (name, value) => html("span", {}, `${name} `, html("b", {}, value));
const rewardFacts = (rewards) => Object.entries(rewards).map(([name, value]) => fact(name, signed(value)));
const scoreFacts = (scores) => Object.entries(scores).map(([name, value]) => fact(`score ${name}`, number(value)));
const textBlock = (...parts) => html("div", { class: "text" }, parts);
const said = (role, ...parts) =>
  html(
    "div",
    { class: classes("said", role === "assistant" && role) },
    html("div", { class: "who" }, SPEAKERS[role] ?? role),
    html("div", {}, parts),
  );
const folded = (title, ...parts) => html("details", {}, html("summary", {}, title), parts);

function verdictOf(episode) {
  const outcome = outcomeOf(episode);
  if (outcome === "error") return `${MARKS.error} error: ${episode.error}`;
  const how = episode.ending === "terminated" ? "" : ` (${episode.ending.replace("_", " ")})`;
  return `${MARKS[outcome]} ${outcome}${how}, reward ${number(episode.reward)}`;
}

function messageBody(message, node) {
  return [
    (message.warning || message.error) &&
      html("div", { class: "note" }, message.warning || `The call failed: ${message.error}`),
    (message.reasoning || message.content || message.calls || message.parts || !message.warning) &&
      textBlock(
        message.reasoning && html("div", { class: "reasoning" }, message.reasoning),
        message.parts
          ? partsWithPictures(message.parts, node)
          : [message.content, ...(message.calls ?? [])].filter(Boolean).join("\n"),
      ),
  ];
}

function messageBlocks(messages, node, episode) {
  const speaker = (message) => (message.role === "user" && episode.user ? "person" : message.role);
  return messages.map((message) => said(speaker(message), messageBody(message, node)));
}
const rawBlock = (node) => textBlock(Array.isArray(node.text) ? rawWithPictures(node) : node.text);
const nodeBlocks = (node, episode) =>
  $("raw").checked ? said("raw", rawBlock(node)) : messageBlocks(node.messages, node, episode);

function promptBlocks(node, episode) {
  if ($("raw").checked) return nodeBlocks(node, episode);
  const earlier = node.messages.slice(0, -1);
  return [
    earlier.length > 0 &&
      folded(
        `System prompt and context (${counted(earlier.length, "message")})`,
        messageBlocks(earlier, node, episode),
      ),
    node.tools.length > 0 && folded(counted(node.tools.length, "tool"), textBlock(JSON.stringify(node.tools, null, 2))),
    messageBlocks(node.messages.slice(-1), node, episode),
  ];
}

function doubtColour(logprob) {
  const share = Math.sqrt(clamp(logprob === null ? 1 : logprob / DARKEST_LOGPROB, 0, 1));
  return `color-mix(in oklab, var(--doubt) ${Math.round(100 * share)}%, transparent)`;
}

// One span a token, except that tokens which end inside a character share a span with the one that completes it.
function tokenSpans(action, credit) {
  const spans = [];
  let first = 0;
  action.logprobs.forEach((_, index) => {
    if (action.pieces && !action.pieces[index] && index < action.logprobs.length - 1) return;
    const [from, text] = [first, action.pieces?.[index]],
      logprobs = action.logprobs.slice(from, index + 1);
    const tip = () => [
      text && html("b", {}, JSON.stringify(text)),
      logprobs.map((logprob, offset) =>
        html(
          "div",
          {},
          `log-prob ${number(logprob)} · probability ${percent(logprob === null ? null : Math.exp(logprob))}`,
          Array.isArray(credit) && ` · advantage ${signed(credit[from + offset])}`,
          html("span", { class: "muted" }, ` · id ${action.ids[from + offset]}`),
        ),
      ),
    ];
    const background = doubtColour(logprobs.includes(null) ? null : sum(logprobs));
    spans.push(
      html("span", { class: classes("token", index < action.reused && "reused"), style: { background }, tip }, text),
    );
    first = index + 1;
  });
  return spans;
}

function actionBlock(action, credit) {
  const scored = action.logprobs.length > 0,
    spelt = scored && action.pieces,
    asWritten = scored || $("raw").checked;
  const calls = $("raw").checked ? action.messages.flatMap((message) => message.calls ?? []) : [];
  return said(
    "assistant",
    spelt
      ? textBlock(tokenSpans(action, credit))
      : asWritten
        ? textBlock(action.text)
        : action.messages.map((message) => messageBody(message, action)),
    scored && !spelt && html("div", { class: "strip" }, tokenSpans(action, credit)),
    html(
      "div",
      { class: "facts" },
      action.count > 0 && html("span", {}, counted(action.count, "token")),
      scored && html("span", {}, `log-prob ${number(action.logprobs.includes(null) ? null : sum(action.logprobs))}`),
      action.version !== null && html("span", {}, `policy version ${action.version}`),
      action.reused > 0 && html("span", {}, `first ${action.reused} from the action it branches from`),
      action.stop === "length" && html("span", { class: "error" }, "cut off at the token limit"),
      calls.map((call) => html("span", {}, `read as ${shorten(call, 120)}`)),
    ),
  );
}

function contextOf(tree, action) {
  const nodes = [];
  for (let node = tree.nodes[action.parent]; node; node = tree.nodes[node.parent]) nodes.push(node);
  return nodes.reverse();
}

function turnBlock(layout, box, episode) {
  const { tree } = layout,
    { turn, action } = box,
    reply = tree.nodes[turn.observation];
  const credit = box.draft ? null : episode.advantages?.[box.depth - 1],
    advantage = turnAdvantage(credit);
  const why = turn.summary
    ? "The agent was asked for notes. It saw this:"
    : "The context was rewritten. The agent saw this instead:";
  const rewritten = box.rewritten && folded(`↻ ${why}`);
  const seenInstead = () => contextOf(tree, action).map((node) => nodeBlocks(node, episode));
  // A long episode that rewrites at every turn would otherwise build each context before any is looked at.
  if (rewritten) rewritten.addEventListener("toggle", () => fill(rewritten, {}, seenInstead()), { once: true });
  box.block = html(
    "div",
    { class: "turn" },
    html(
      "div",
      { class: "facts" },
      html("b", {}, box.draft ? "Draft, not trained on" : `Turn ${box.depth}`),
      turn.summary && html("span", {}, "notes for its own context"),
      advantage !== null && fact(Array.isArray(credit) ? "mean advantage" : "advantage", signed(advantage)),
      rewardFacts(turn.rewards),
      scoreFacts(turn.scores),
      sum(turn.seconds) >= 0.05 &&
        html("span", {}, `${turn.seconds[0].toFixed(1)} s agent, ${turn.seconds[1].toFixed(1)} s env`),
    ),
    rewritten,
    actionBlock(action, credit),
    turn.unseen && folded("Out of the agent's sight", textBlock(turn.unseen)),
    reply && nodeBlocks(reply, episode),
  );
  return box.block;
}

function playersBlock(tree, episode) {
  if (!episode.seat && !episode.user) return null;
  const others = tree.episodes.filter((other) => episode.seat && other !== episode && other.game === episode.game);
  const sideOf = (other) => {
    const actions = other.turns.map((index) => tree.nodes[tree.turns[index].action]);
    const nodes = actions.flatMap((action) => [tree.nodes[action.parent], action]);
    return folded(`The same game from seat ${other.seat}`, nodes.map((node) => nodeBlocks(node, other)));
  };
  return [
    html(
      "div",
      { class: "facts" },
      episode.user && fact("user", episode.user),
      episode.seat && fact("seat", episode.seat),
      episode.player && fact("played by", episode.player),
      Object.entries(episode.payoffs).map(([seat, payoff]) => fact(`payoff of ${seat}`, signed(payoff))),
    ),
    others.map(sideOf),
  ];
}

function drawTranscript(layout, tip, index) {
  const { tree } = layout,
    episode = tree.episodes[index],
    [root, ...turns] = pathTo(tip),
    outcome = outcomeOf(episode);
  const whole = tip.ends.includes(index),
    sampled = turns.filter((box) => box.action.logprobs.length);
  put(
    $("verdict"),
    whole ? html("span", { class: outcome }, verdictOf(episode)) : html("span", { class: "muted" }, "draft"),
  );
  $("verdict").title = $("verdict").textContent;
  put(
    $("transcript"),
    whole &&
      episode.error !== null &&
      html("div", { class: "note" }, `A fault of the infrastructure, so this has no score: ${episode.error}`),
    playersBlock(tree, episode),
    root.last !== null && promptBlocks(tree.nodes[root.last], episode),
    turns.map((box) => turnBlock(layout, box, episode)),
    whole &&
      html(
        "div",
        { class: "turn facts" },
        html("b", {}, "End"),
        html("span", {}, episode.ending.replace("_", " ")),
        rewardFacts(episode.outcome_rewards),
        episode.error === null && fact("total reward", number(episode.reward)),
        scoreFacts(episode.scores),
        episode.retries > 0 && fact("retries", episode.retries),
        episode.guided && html("span", {}, "played with guidance that its prompt omits"),
        episode.replayed &&
          html("span", {}, "replayed from the memory", episode.replayed === "baseline" && ", only to compare with"),
      ),
  );
  put(
    $("token-legend"),
    sampled.length > 0
      ? html(
          "span",
          { class: "scale" },
          "Token log-prob: 0",
          html("span", { class: "ramp doubt" }),
          `${number(DARKEST_LOGPROB)} or less`,
        )
      : html("span", { class: "scale" }, "This path has no log-probs"),
    sampled.some((box) => !box.action.pieces) &&
      html("span", { class: "scale" }, "The tokenizer is not at hand, so each token is a cell"),
  );
}
