from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import fmean

from pydantic import PositiveInt

from agentgym.methods.advantages.second_stage import warn_if_refined
from agentgym.methods.steps import what_was_seen
from agentgym.seams import ConfigError, Episode, Needs, Nested, Tree


@dataclass(frozen=True)
class SALT:
    """SALT gives a step that several episodes have in common the mean of those episodes' advantages.

    Two steps are the same if their actions, their observations and the `history` steps before them are.

    Source: arXiv 2510.20022.

    Provenance: third-party notes.

    Checked against: cases worked out from a reimplementation.

    Where we differ: reasoning is not compared.

    Args:
        history: How many earlier steps must match too.
        base: An advantage that gives each episode one number, by name or as a table with options.
    """

    history: PositiveInt = 3
    base: Nested = "grpo"

    def __post_init__(self) -> None:
        warn_if_refined(self.base)
        if self.base.needs.by_turn:
            raise ConfigError(
                f"advantage.base: SALT needs one number for each episode, which {self.base.name} does not give. "
                "Leave base at its default, or name an advantage that does."
            )

    @property
    def needs(self) -> Needs:
        return Needs(groups=self.base.needs.groups, by_turn=True)

    def __call__(self, trees: Sequence[Tree]) -> list[list[list[float] | None]]:
        return [self._merged(tree, values) for tree, values in zip(trees, self.base.call(trees), strict=True)]

    def _merged(self, tree: Tree, values: Sequence[float | None]) -> list[list[float] | None]:
        episodes = list(zip(map(self._steps, tree.episodes), values, strict=True))
        by_step: dict[Hashable, list[float]] = defaultdict(list)
        for steps, value in episodes:
            if value is not None:
                for step in steps:
                    by_step[step].append(value)
        return [None if value is None else [fmean(by_step[step]) for step in steps] for steps, value in episodes]

    def _steps(self, episode: Episode) -> list[Hashable]:
        """For each turn, its action and observation together with those of the turns before it."""
        actions = [turn.action.messages[0].text for turn in episode.turns]
        pairs = list(zip(actions, what_was_seen(episode)[1:], strict=True))
        return [tuple(pairs[max(turn - self.history, 0) : turn + 1]) for turn in range(len(pairs))]
