"""The stage between scoring and the update, which decides what is trained on and with what advantage."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from agentgym.base.errors import ConfigError
from agentgym.core.parts import rejoined, seat_groups
from agentgym.core.tree import Credit, Episode, Tree, Turn
from agentgym.seams import Advantage, Filter


@dataclass(frozen=True)
class CreditAssignment:
    """Applies the filters, and then the advantage. Each seat of a game is a group, and errors are hidden."""

    advantage: Advantage
    filters: Sequence[Filter] = ()
    rounds: int = 1
    """How many sets of trees a step may use in all, to replace those that the filters drop."""
    wanted: int = 0
    """The number of trees that makes a step full."""

    def __call__(self, trees: Sequence[Tree], replacements: Iterable[Sequence[Tree]] = ()) -> list[Tree]:
        """Every tree, with `advantages` on each episode that is to be trained on.

        Args:
            replacements: Further sets of trees. One is taken only while the step is not full.
        """
        trees = list(trees)
        groups = seat_groups(trees)
        wanted = self.wanted + len(groups) - len(trees)  # each further seat is one more group to fill
        chosen = self._select(groups)
        allowed = itertools.islice(replacements, self.rounds - 1)
        while len(chosen) < wanted and (more := next(allowed, None)) is not None:
            trees += more
            groups += seat_groups(more)
            chosen = self._select(groups)[:wanted]
        return rejoined(trees, self._estimate(groups, chosen))

    def _select(self, trees: Sequence[Tree]) -> list[int]:
        """The indices of the trees that pass every filter."""
        chosen = [index for index, tree in enumerate(trees) if any(map(_is_compared, tree.episodes))]
        for keep in self.filters:
            verdicts = _one_each(keep(_groups(trees, chosen)), len(chosen), "A filter", "trees")
            chosen = [index for index, kept in zip(chosen, verdicts, strict=True) if kept]
        return chosen

    def _estimate(self, trees: Sequence[Tree], chosen: Sequence[int]) -> list[Tree]:
        groups = _groups(trees, chosen)
        estimates = (
            _one_each(self.advantage(groups), len(groups), "The advantage", "trees, which is a list by episode")
            if groups
            else []
        )
        credited = list(trees)
        for index, group, estimate in zip(chosen, groups, estimates, strict=True):
            values = iter(_one_each(estimate, len(group.episodes), "The advantage", f"episodes of task {group.task}"))
            episodes = [
                replace(episode, advantages=_by_turn(episode, next(values))) if _is_compared(episode) else episode
                for episode in trees[index].episodes
            ]
            credited[index] = replace(trees[index], episodes=tuple(episodes))
        return credited


def _is_compared(episode: Episode) -> bool:
    return episode.error is None and episode.set_aside != "unused"


def _groups(trees: Sequence[Tree], chosen: Sequence[int]) -> list[Tree]:
    return [replace(trees[index], episodes=tuple(filter(_is_compared, trees[index].episodes))) for index in chosen]


def _one_each(values: Any, count: int, source: str, things: str) -> list[Any]:
    if not hasattr(values, "__len__") or len(values) != count:
        raise ConfigError(f"{source} must return one entry for each of {count} {things}, and returned {values!r:.80}.")
    return list(values)


def _by_turn(episode: Episode, estimate: Any) -> tuple[Credit, ...] | None:
    if estimate is None or episode.replayed == "baseline" or episode.set_aside:
        return None
    if np.isscalar(estimate):
        estimate = [estimate] * len(episode.turns)
    values = _one_each(estimate, len(episode.turns), "The advantage", "turns of an episode")
    credits = [_turn_credit(turn, value) for turn, value in zip(episode.turns, values, strict=True)]
    if not all(np.isfinite(credit).all() for credit in credits):
        raise ConfigError(f"The advantage returned {credits!r:.80}. Guard its divisions, as for equal rewards.")
    return tuple(credits)


def _turn_credit(turn: Turn, value: Any) -> Credit:
    if np.isscalar(value):
        return float(value)  # type: ignore[arg-type]
    return tuple(map(float, _one_each(value, len(turn.action.tokens), "The advantage", "tokens of a turn")))
