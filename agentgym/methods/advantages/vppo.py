from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt

from agentgym.methods.turn_scores import JUDGED, check_judged, move_scores, moves, sampled_tokens
from agentgym.seams import Episode, FloatArray, Needs, Share, Tree, Turn


@dataclass(frozen=True)
class VPPO:
    """VPPO spares the part of a failure that came before its first error.

        u = 1 in a success, alpha in the good prefix of a failure, and otherwise 0
        A = u - the group's mean of each episode's mean u

    The first error is the first turn with a score below `threshold`. The good prefix is the sampled tokens before it,
    without the last few. That cut keeps the agent from splitting its steps to earn more. Only success is read, and no
    other reward.

    Source: arXiv 2601.18984.

    Provenance: third-party notes.

    Checked against: cases worked out from the formula.

    Where we differ: the paper mostly cuts the prompt's length, which for an agent is often more than all its actions.
    Our default is its other choice, a tenth. A failure in which no error is found has no good prefix, which is our
    rule.

    Args:
        score: The name of the turn score.
        threshold: A turn with a lower score is an error.
        alpha: What a token of a good prefix is worth.
        cut: How many tokens leave the prefix: a "tenth" of the sampled ones, as many as the "prompt" has, or a number.
        floor: Whether A is at least 0 in a good prefix, as the paper has it for models that follow instructions.
    """

    score: str = JUDGED
    threshold: float = 0.8
    alpha: Share = 0.5
    cut: Literal["tenth", "prompt"] | NonNegativeInt = "tenth"
    floor: bool = True

    @property
    def needs(self) -> Needs:
        return Needs(groups=True, by_turn=True, check_recipe=partial(check_judged, self.score))

    def __call__(self, trees: Sequence[Tree]) -> list[list[list[FloatArray]]]:
        return [self._of_group(tree.episodes) for tree in trees]

    def _of_group(self, episodes: Sequence[Episode]) -> list[list[FloatArray]]:
        prefixes = [self._good_prefix(episode) for episode in episodes]
        worths = [episode.success + self.alpha * good for episode, good in zip(episodes, prefixes, strict=True)]
        means = [worth.mean() if len(worth) else each.success for each, worth in zip(episodes, worths, strict=True)]
        baseline = float(np.mean(means))
        advantages = []
        for episode, good, worth in zip(episodes, prefixes, worths, strict=True):
            values = worth - baseline
            if self.floor:
                values[good] = np.maximum(values[good], 0)
            by_turn = np.split(values, np.cumsum(_lengths(episode), dtype=np.int64))[:-1]
            advantages.append(list(map(_on_tokens, episode.turns, by_turn)))
        return advantages

    def _good_prefix(self, episode: Episode) -> NDArray[np.bool_]:
        """For each sampled token, whether it is in the good prefix."""
        lengths = _lengths(episode)
        good = np.zeros(sum(lengths), dtype=np.bool_)
        errors = np.flatnonzero(move_scores(episode, self.score) < self.threshold)
        if not episode.success and len(errors):
            first_error = episode.turns.index(moves(episode)[errors[0]])
            end = sum(lengths[:first_error]) - self._cut_tokens(episode)
            good[: max(end, 0)] = True
        return good

    def _cut_tokens(self, episode: Episode) -> int:
        if isinstance(self.cut, int):
            return self.cut
        assert episode.prompt is not None
        return episode.prompt.length if self.cut == "prompt" else sum(_lengths(episode)) // 10


def _lengths(episode: Episode) -> list[int]:
    return list(map(sampled_tokens, episode.turns))


def _on_tokens(turn: Turn, values: FloatArray) -> FloatArray:
    """The values of a turn's sampled tokens, after zeros for those that were written for the model."""
    return np.concatenate([np.zeros(len(turn.action.tokens) - len(values)), values])
