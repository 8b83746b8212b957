"""Counts the signs of trouble in episodes, and keeps a few examples of each."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypedDict

from agentgym.core.messages import text_and_images
from agentgym.core.tree import Episode, Tree, Turn

REPEATS_IN_A_LOOP = 4
_EXAMPLES = 3
_CAUSE_OF_ENDING = {
    "token_limit": "the context was full",
    "turn_limit": "it reached rollout.max_turns",
    "time_limit": "it ran out of time",
    "image_limit": "it reached rollout.max_images",
    "content_filter": "a reply was filtered",
    "truncated": "it reached the environment's limit",
}


class Example(TypedDict):
    """An episode that shows a finding. It is an ordinary dict."""

    env: str
    """The environment's name in the run."""
    task: str
    """The task's id."""
    step: int
    """The training step, or 0 in an evaluation."""
    sample: int
    """The episode's place in its tree, from 0."""


@dataclass
class Counts:
    """Turns that episodes share are counted once. Replayed episodes are left out."""

    signs: Counter[str] = field(default_factory=Counter)
    calls: Counter[str] = field(default_factory=Counter)
    """This and the next two are by tool."""
    failed_calls: Counter[str] = field(default_factory=Counter)
    malformed_calls: Counter[str] = field(default_factory=Counter)
    causes: Counter[str] = field(default_factory=Counter)
    """The episodes that did not succeed, by their cause in words."""
    examples: dict[str, list[Example]] = field(default_factory=dict)
    """By sign, or by "tool NAME"."""
    last_errors: dict[str, str] = field(default_factory=dict)
    """What each tool last answered a failed call with."""

    @classmethod
    def of(cls, trees: Iterable[Tree]) -> "Counts":
        counts = cls()
        for tree in trees:
            counts.add(tree)
        return counts

    @classmethod
    def joined(cls, parts: Iterable["Counts"]) -> "Counts":
        """The latest part's examples come first."""
        whole = cls()
        for part in parts:
            for name in ("signs", "calls", "failed_calls", "malformed_calls", "causes", "last_errors"):
                getattr(whole, name).update(getattr(part, name))
            for sign, examples in part.examples.items():
                whole.examples[sign] = [*examples, *whole.examples.get(sign, ())][:_EXAMPLES]
        return whole

    def share(self, sign: str, of: str) -> float:
        return self.signs[sign] / max(self.signs[of], 1)

    def add(self, tree: Tree, first_sample: int = 0) -> None:
        """Count a tree, whose episodes are numbered from `first_sample`."""
        seen: set[Turn] = set()
        for sample, episode in enumerate(tree.episodes, first_sample):
            example = Example(env=tree.env, task=tree.task, step=tree.step, sample=sample)
            if episode.error is not None:
                self.causes["an error of the infrastructure"] += 1
            elif not episode.replayed:
                self._add_episode(episode, example)
                for turn in episode.turns:
                    if turn not in seen and not turn.summary:
                        self._add_turn(turn, episode.success, example)
                seen.update(episode.turns)
        for group in tree.by_seat():
            self._add_group(group)

    def _note(self, sign: str, example: Example) -> None:
        self.signs[sign] += 1
        examples = self.examples.setdefault(sign, [])
        if len(examples) < _EXAMPLES and example not in examples:
            examples.append(example)

    def _add_group(self, group: Tree) -> None:
        if len(group.scored) < 2:
            return
        self.signs["groups"] += 1
        if len({round(episode.reward, 9) for episode in group.scored}) == 1:
            self._note("equal groups", Example(env=group.env, task=group.task, step=group.step, sample=0))

    def _add_episode(self, episode: Episode, example: Example) -> None:
        self.signs["episodes"] += 1
        if episode.success:
            self.signs["successes"] += 1
            return
        if episode.ending == "token_limit":
            self._note("overflows", example)
        is_loop = _loops(episode)
        if is_loop:
            self._note("loops", example)
        self.causes[_cause(episode, is_loop)] += 1

    def _add_turn(self, turn: Turn, in_a_success: bool, example: Example) -> None:
        self.signs["replies"] += 1
        if turn.action.stop_reason == "length" and not in_a_success:
            self._note("cut replies", example)
        if turn.malformed:
            self._note("malformed replies", example)
        results = turn.observation.messages if turn.observation else ()
        names = {call.id: call.name or "(unreadable)" for call in turn.action.messages[0].tool_calls}
        for result in results:
            name = names.get(result.call_id or "", "(text)")
            if result.error in ("raised", "timeout"):
                self.failed_calls[name] += 1
                self._note(f"tool {name}", example)
            elif result.error:
                self.malformed_calls[name] += 1
            if result.error:
                self.last_errors[name] = result.content
            if result.error in (None, "raised", "timeout"):
                self.calls[name] += 1


def _loops(episode: Episode) -> bool:
    """Whether one action drew the same observation again and again."""
    exchanges = Counter(
        (turn.action.messages[0].text, text_and_images(turn.observation.messages))
        for turn in episode.turns
        if turn.observation
    )
    return max(exchanges.values(), default=0) >= REPEATS_IN_A_LOOP


def _cause(episode: Episode, is_loop: bool) -> str:
    """The first cause that applies, from the most particular."""
    last = episode.turns[-1] if episode.turns else None
    if is_loop:
        return "it repeated one action"
    if last and last.action.stop_reason == "length":
        return "its last reply was cut short"
    if last and last.malformed:
        return "its last reply could not be carried out"
    return _CAUSE_OF_ENDING.get(episode.ending, "it finished with a wrong result")
