import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import NonNegativeFloat

from agentgym.methods.baselines import Single, is_flat
from agentgym.methods.steps import returns, what_was_seen
from agentgym.seams import Episode, FloatArray, Needs, Share, Tree


@dataclass(frozen=True)
class GiGPO:
    """GiGPO compares episodes, and also the turns that were taken from the same observation.

        A = z(R) + step_weight * z(G among the turns from the same observation)

    G is the discounted return from the turn on. A malformed action costs `invalid_penalty` in both terms.

    Source: arXiv 2505.10978.

    Provenance: the authors' code.

    Checked against: the authors' code.

    Where we differ: the preset's penalty is 0.01, since our wins earn 1 and theirs earn 10. A pool of equal values
    gives 0 even to a penalised turn.

    Args:
        gamma: The discount from one turn to the next.
        step_weight: The weight of the comparison between turns.
        mode: "mean_norm" subtracts the mean, and does not divide by the deviation.
        episode_stats: Whether an episode counts in its group's statistics once for each turn, or once.
        invalid_penalty: What a malformed action costs.
        similarity_threshold: Observations at least this alike count as the same. By default they must be equal.
        eps: Added to the standard deviations.
        single: What a group of one gets. "zero" gives 0, and "reward" gives about R, as the authors do.
    """

    gamma: Share = 0.95
    step_weight: NonNegativeFloat = 1.0
    mode: Literal["mean_std_norm", "mean_norm"] = "mean_std_norm"
    episode_stats: Literal["per_step", "per_trajectory"] = "per_step"
    invalid_penalty: NonNegativeFloat = 0.1
    similarity_threshold: Share | None = None
    eps: NonNegativeFloat = 1e-6
    single: Single = "zero"

    @property
    def needs(self) -> Needs:
        return Needs(groups=self.single == "zero", by_turn=True)

    def __call__(self, trees: Sequence[Tree]) -> list[list[FloatArray]]:
        return [self._group(tree.episodes) for tree in trees]

    def _group(self, episodes: Sequence[Episode]) -> list[FloatArray]:
        """The arrays here have an entry for each turn of each episode, one episode after another."""
        lengths = np.array([len(episode.turns) for episode in episodes])
        if len(episodes) == 1 and self.single == "zero":
            return [np.zeros(lengths[0])]
        starts = lengths.cumsum() - lengths
        malformed = np.array([turn.malformed for episode in episodes for turn in episode.turns], dtype=float)
        penalties = self.invalid_penalty * malformed

        totals = np.repeat([episode.reward for episode in episodes], lengths) - penalties
        pool = totals if self.episode_stats == "per_step" else totals[starts[lengths > 0]]
        if len(pool) == 1 and self.single == "reward":
            advantages = totals / (1 + self.eps if self.mode == "mean_std_norm" else 1)
        else:
            advantages = self._against(totals, pool)

        to_go = np.concatenate([returns(episode, self.gamma) for episode in episodes]) - penalties
        observations = [seen for episode in episodes for seen in what_was_seen(episode)[:-1]]
        moves = np.flatnonzero([not turn.summary for episode in episodes for turn in episode.turns])
        for cluster in self._by_observation([observations[move] for move in moves]):
            turns = moves[cluster]  # a summary is no choice of move, so it has only the episode's term
            advantages[turns] += self.step_weight * self._against(to_go[turns], to_go[turns])
        return np.split(advantages, starts[1:])

    def _against(self, values: FloatArray, pool: FloatArray) -> FloatArray:
        if self.mode == "mean_norm" and len(pool):
            return values - float(pool[0] if is_flat(pool) else pool.mean())
        if is_flat(pool):
            return np.zeros_like(values)  # a penalised turn need not be in the pool, and would be divided by eps alone
        return (values - float(pool.mean())) / float(pool.std(ddof=1) + self.eps)

    def _by_observation(self, observations: Sequence[str]) -> list[list[int]]:
        """The indices in clusters. Each joins the first cluster whose first member it resembles."""
        clusters: dict[str, list[int]] = {}
        for index, seen in enumerate(observations):
            if (least := self.similarity_threshold) is not None:
                alike = (first for first in clusters if difflib.SequenceMatcher(None, seen, first).ratio() >= least)
                seen = next(alike, seen)
            clusters.setdefault(seen, []).append(index)
        return list(clusters.values())
