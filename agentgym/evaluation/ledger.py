"""What an evaluation has finished, written so that a kill at any moment loses no episode and repeats none.

A task's tree is written once, when its last episode ends. Until then the others wait in `unfinished.jsonl`.
An episode's line in `episodes.jsonl` is written first, and counts only if the episode is in one of those two places.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

from agentgym.base.errors import ConfigError, describe
from agentgym.base.files import append_lines, replace_text
from agentgym.chat.formats import compact
from agentgym.core.run_folder import FORMAT, RunFolder
from agentgym.core.tree import Episode, Node, Tree
from agentgym.core.tree_files import append_trees, read_trees, tree_line


class EpisodeLine(TypedDict):
    """A line of `episodes.jsonl`."""

    format: int
    env: str
    task: str
    sample: int
    success: bool | None
    reward: float | None
    turns: int
    input_tokens: int | None
    output_tokens: int | None
    ending: str
    error: str | None
    cached_tokens: NotRequired[int]
    cut_replies: NotRequired[dict[str, int]]
    dropped_fields: NotRequired[list[str]]
    seat: NotRequired[str]
    scores: NotRequired[dict[str, float]]
    drafts: NotRequired[int]


class _TaskKey(NamedTuple):
    name: str
    task: str


def name_of(tree: Tree) -> str:
    """The result that a tree counts for. What follows a slash is the part of a mix."""
    return tree.env.partition("/")[0]


def _key_of(tree: Tree) -> _TaskKey:
    return _TaskKey(name_of(tree), tree.task)


def episode_line(tree: Tree, episode: Episode) -> EpisodeLine:
    scored = episode.error is None
    usage = replace(episode, turns=(*episode.turns, *episode.drafts)).usage  # what was not played was still paid for
    line: EpisodeLine = {
        "format": FORMAT,
        "env": tree.env,
        "task": tree.task,
        "sample": episode.subtree,
        "success": episode.success if scored else None,
        "reward": episode.reward if scored else None,
        "turns": len(episode.turns),
        "input_tokens": usage.input_tokens if usage else None,
        "output_tokens": usage.output_tokens if usage else None,
        "ending": episode.ending,
        "error": episode.error,
    }
    actions = [turn.action for turn in episode.turns]
    if cached := sum(action.cached_tokens for action in actions):
        line["cached_tokens"] = cached
    if cut := Counter(str(action.stop_reason) for action in actions if action.stop_reason not in (None, "stop")):
        line["cut_replies"] = dict(cut)
    if dropped := {name for action in actions for name in action.dropped_fields}:
        line["dropped_fields"] = sorted(dropped)
    if episode.seat is not None:
        line["seat"] = episode.seat
    if episode.scores:
        line["scores"] = dict(episode.scores)
    if episode.drafts:
        line["drafts"] = len(episode.drafts)
    return line


def was_played_in_compact_format(path: Path) -> bool:
    """Whether a stored evaluation showed a local model its tools in the compact format."""
    files = [*path.glob("trees/*.jsonl"), *path.glob("unfinished.jsonl")]
    prompts = (episode.prompt for file in files for tree in read_trees(file) for episode in tree.episodes)
    return any(prompt and prompt.tokens and compact.INSTRUCTION in prompt.text for prompt in prompts)


class Ledger:
    """Opening one makes the episodes that were errors due again. `total` is the number of episodes at the end."""

    def __init__(self, folder: RunFolder, total: int) -> None:
        self.total = total
        self._progress_file = folder.path / "progress.json"
        self._folder = folder
        self._lines_file = folder.path / "episodes.jsonl"
        self._unfinished_file = folder.path / "unfinished.jsonl"
        self._lines: dict[tuple[_TaskKey, int], EpisodeLine] = {}
        self._done: set[_TaskKey] = set()
        self._unfinished: dict[_TaskKey, dict[int, Episode]] = defaultdict(dict)
        """The episodes that are over, by sample, of each task that still has others due."""
        self._failed_tries: dict[tuple[_TaskKey, int], int] = {}
        if folder.resumed:
            self._reopen()

    def __len__(self) -> int:
        """The episodes that are over."""
        return len(self._lines)

    def is_done(self, name: str, task: str) -> bool:
        return _TaskKey(name, task) in self._done

    def due(self, name: str, task: str, samples: int) -> list[int]:
        """The samples of a task that are still to be played."""
        return [sample for sample in range(samples) if (_TaskKey(name, task), sample) not in self._lines]

    def lines(self, name: str) -> list[EpisodeLine]:
        return [self._lines[key, sample] for key, sample in sorted(self._lines) if key.name == name]

    def played(self, name: str) -> dict[tuple[str, int], Tree]:
        """Each episode that is over as a tree by itself, by its task and its sample."""
        if not self.lines(name):
            return {}
        waiting = read_trees(self._unfinished_file) if self._unfinished_file.exists() else []
        return {
            (tree.task, episode.subtree): replace(tree, episodes=(episode,))
            for tree in [*waiting, *read_trees(self._folder.path)]
            for episode in tree.scored
            if name_of(tree) == name
        }

    def record(self, alone: Tree, samples: int) -> None:
        """Write an episode that has ended, given as a tree by itself. The task's last one completes its tree."""
        key = _key_of(alone)
        [episode] = alone.episodes
        sample = episode.subtree
        episode = replace(episode, retries=episode.retries + self._failed_tries.get((key, sample), 0))
        line = self._lines[key, sample] = episode_line(alone, episode)
        if not self._progress_file.exists():
            replace_text(self._progress_file, json.dumps({"format": FORMAT, "total": self.total}) + "\n")
        append_lines(self._lines_file, [json.dumps(line) + "\n"])
        self._unfinished[key][sample] = episode
        if len(self._unfinished[key]) < samples:
            append_trees(self._unfinished_file, [replace(alone, episodes=(episode,))])
            return
        by_sample = self._unfinished.pop(key)
        episodes = _under_shared_prompts(by_sample[sample] for sample in range(samples))
        self._folder.write_trees(0, "eval", [replace(alone, episodes=tuple(episodes))])

    def finish(self, results: Sequence[Mapping[str, Any]], averages: Mapping[str, Any]) -> None:
        self._folder.write_summary(results, averages)
        self._unfinished_file.unlink(missing_ok=True)
        self._progress_file.unlink(missing_ok=True)

    def _reopen(self) -> None:
        """Each file is replaced whole, in an order that leaves every scored episode in one of them."""
        path = self._folder.path
        written = _read_lines(self._lines_file)
        stored = list(read_trees(path))
        whole = [tree for tree in stored if tree.scored == tree.episodes]
        self._done = set(map(_key_of, whole))
        waiting = list(read_trees(self._unfinished_file)) if self._unfinished_file.exists() else []
        latest = {
            (_key_of(tree), episode.subtree): replace(tree, episodes=(episode,))
            for tree in [*waiting, *stored]
            for episode in tree.episodes
        }
        for (key, sample), alone in latest.items():
            [episode] = alone.episodes
            if episode.error is not None:
                self._failed_tries[key, sample] = episode.retries + 1
                continue
            line = self._lines[key, sample] = episode_line(alone, episode)
            line.update(written.get((key, sample), line))  # an earlier release's line lacks the newer keys
            if key not in self._done:
                self._unfinished[key][sample] = episode
        unfinished = [alone for (key, _), alone in latest.items() if key not in self._done]
        replace_text(self._unfinished_file, "".join(map(tree_line, unfinished)))
        if len(whole) < len(stored):
            (path / "summary.json").unlink(missing_ok=True)
            replace_text(path / "trees" / "000000-eval.jsonl", "".join(map(tree_line, whole)))
        replace_text(self._lines_file, "".join(json.dumps(line) + "\n" for line in self._lines.values()))


def _read_lines(path: Path) -> dict[tuple[_TaskKey, int], EpisodeLine]:
    lines = {}
    for number, text in enumerate(path.read_bytes().splitlines() if path.exists() else (), 1):
        try:
            if text.strip():
                line = json.loads(text)
                lines[_TaskKey(line["env"].partition("/")[0], line["task"]), line["sample"]] = line
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ConfigError(f"{path}, line {number}: not an episode ({describe(error)}). Remove the line.") from None
    return lines


def _under_shared_prompts(episodes: Iterable[Episode]) -> list[Episode]:
    """Episodes that were read back have each their own copy of the root, which a tree holds once."""
    roots: list[Node] = []
    joined = []
    for episode in episodes:
        if (own := episode.prompt) is not None:
            root = next((root for root in roots if _what_it_shows(root) == _what_it_shows(own)), own)
            if root is own:
                roots.append(own)
            else:
                episode = _moved(episode, root)
        joined.append(episode)
    return joined


def _what_it_shows(root: Node) -> object:
    return root.text, root.tokens, [message.images for message in root.messages]


def _moved(episode: Episode, root: Node) -> Episode:
    moved: dict[Node | None, Node] = {episode.prompt: root}
    for node in Tree("", "", (episode,)).nodes():
        if node not in moved:
            moved[node] = replace(node, parent=moved.get(node.parent))
    turns = [
        replace(turn, action=moved[turn.action], observation=turn.observation and moved[turn.observation])
        for turn in episode.turns
    ]
    return replace(episode, prompt=root, turns=tuple(turns))
