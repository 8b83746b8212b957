// The episodes of the listed run whose transcript has the phrase. A large run is searched in parts.

// The same rules as the server's.
function messageMatches(message, phrase) {
  const wanted = phrase.trim().toLowerCase();
  const [, kind, name] = wanted.match(/^(tool|error):\s*(.*)$/) ?? [];
  if (kind === "tool") return message.calls?.some((call) => call.toLowerCase().startsWith(`${name}(`));
  if (kind === "error") return message.error?.startsWith(name);
  return [messageText(message), message.reasoning ?? ""].some((text) => text.toLowerCase().includes(wanted));
}

// The prompt is turn 0. Null if there is no phrase, or no turn has it.
function firstMatchingTurn(tree, index, phrase) {
  if (!phrase) return null;
  const messagesOf = (node) => tree.nodes[node]?.messages ?? [];
  const messagesOfTurn = ({ action, observation }) => [...messagesOf(action), ...messagesOf(observation)];
  const { prompt, turns } = tree.episodes[index];
  const byTurn = [messagesOf(prompt).slice(-1), ...turns.map((turn) => messagesOfTurn(tree.turns[turn]))];
  const turn = byTurn.findIndex((messages) => messages.some((message) => messageMatches(message, phrase)));
  return turn < 0 ? null : turn;
}

// A saved page has no server to search for it.
const matchingEpisodes = (tree, phrase) =>
  [...tree.episodes.keys()].filter((index) => firstMatchingTurn(tree, index, phrase) !== null);

class Search {
  asked = "";
  // For each tree that has been searched, the episodes that match.
  found = [];

  question = (feed) => JSON.stringify([feed.run, feed.epoch, $("phrase").value]);
  foundIn = (feed) => (this.asked === this.question(feed) ? this.found : []);
  isBehind = (feed) => $("phrase").value !== "" && this.foundIn(feed).length < feed.items.length;

  async advance(feed) {
    const asked = this.question(feed);
    const found = this.foundIn(feed);
    const more = await source.search(feed.run, feed.epoch, found.length, $("phrase").value);
    Object.assign(this, { asked, found: found.concat(more) });
  }
}

const search = new Search();
