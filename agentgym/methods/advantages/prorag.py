from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from pydantic import NonNegativeFloat

from agentgym.methods.baselines import is_flat, normalise
from agentgym.methods.turn_scores import JUDGED, check_judged, move_scores, moves, on_turns, sampled_tokens
from agentgym.seams import Episode, FloatArray, Needs, Tree, Turn


@dataclass(frozen=True)
class ProRAG:
    """ProRAG adds each turn's standardised score to the episode's standardised reward.

        A = z(R) + step_weight * (s - m) / sqrt(v + 1e-8)

    s is the turn's score plus a term for its form. m and v are the mean and the population variance of s over all the
    group's sampled tokens, so a long turn counts for more.

    Source: arXiv 2601.21912.

    Provenance: the authors' code.

    Checked against: vectors from the authors' code.

    Where we differ: a turn is well formed unless it ran out of tokens, or the environment answered that it could not
    carry it out. So a last turn that gets no answer is not checked for its tags. The preset takes a reward model as
    `models.judge`. The preset `reward-model` can train one, but their search for pairs of steps is not here.

    Args:
        score: The name of the turn score.
        step_weight: The weight of the turn's term.
        well_formed: Added to the score of a turn that is well formed.
        malformed: Added to the score of any other turn.
        eps: Added to the standard deviation of the rewards.
    """

    score: str = JUDGED
    step_weight: NonNegativeFloat = 0.5
    well_formed: float = 1.0
    malformed: float = -2.0
    eps: NonNegativeFloat = 1e-4

    @property
    def needs(self) -> Needs:
        return Needs(groups=True, by_turn=True, check_recipe=partial(check_judged, self.score))

    def __call__(self, trees: Sequence[Tree]) -> list[list[FloatArray]]:
        return [self._of_group(tree.episodes) for tree in trees]

    def _of_group(self, episodes: Sequence[Episode]) -> list[FloatArray]:
        scores = [self._scores(episode) for episode in episodes]
        lengths = [sampled_tokens(turn) for episode in episodes for turn in moves(episode)]
        by_token = np.concatenate(scores).repeat(lengths)
        if is_flat(by_token):
            steps = [np.zeros_like(own) for own in scores]
        else:
            steps = [(own - by_token.mean()) / np.sqrt(by_token.var() + 1e-8) for own in scores]
        outcomes = normalise([episode.reward for episode in episodes], self.eps)
        return [
            outcome + self.step_weight * on_turns(episode, own)
            for episode, outcome, own in zip(episodes, outcomes, steps, strict=True)
        ]

    def _scores(self, episode: Episode) -> FloatArray:
        forms = [self.well_formed if _is_well_formed(turn) else self.malformed for turn in moves(episode)]
        return move_scores(episode, self.score) + np.array(forms, dtype=np.float64)


def _is_well_formed(turn: Turn) -> bool:
    return not turn.malformed and turn.action.stop_reason != "length"
