import logging
from dataclasses import dataclass

import numpy as np

from agentgym.methods.turn_scores import JUDGED, check_judged, move_scores, on_turns
from agentgym.seams import Episode, FloatArray, Needs, RecipeInfo, RunContext, Tree

_log = logging.getLogger("agentgym")


@dataclass(frozen=True)
class ClipDelta:
    """Clip and Delta turn a judge's scores into turn rewards that an agent cannot pile up by taking more turns.

        c_k = min(s_k - eta, 0)
        r_k = c_k - c_(k+1) for k < K - 1,   r_(K-1) = c_(K-1),   r_K = 0

    s_k is the score of turn k of K. The turn reward "clip_delta" is alpha * r_k. The rewards from turn k on add up to
    alpha * c_k, so the advantage must work by turn, as `gae` and `rebn` do.

    Source: arXiv 2410.15115.

    Provenance: third-party notes.

    Checked against: cases worked out from the formula.

    Where we differ: a step of reasoning is a turn. The defaults of eta and alpha are ours.

    Args:
        score: The name of the turn score.
        eta: The score from which a turn costs nothing.
        alpha: The factor on the turn rewards.
        clip: Whether to clip. Otherwise c is s.
        delta: Whether to take differences. Otherwise r is c.
    """

    score: str = JUDGED
    eta: float = 0.5
    alpha: float = 1.0
    clip: bool = True
    delta: bool = True

    @property
    def needs(self) -> Needs:
        return Needs(check_recipe=self._check_recipe)

    def __call__(self, tree: Tree, run: RunContext) -> Tree:
        return tree.with_rewards("clip_delta", [self._rewards(episode) for episode in tree.episodes], self.alpha)

    def _rewards(self, episode: Episode) -> FloatArray:
        values = move_scores(episode, self.score)
        if self.clip:
            values = np.minimum(values - self.eta, 0)
        if self.delta:
            values[-1:] = 0
            values[:-1] = values[:-1] - values[1:]
        return on_turns(episode, values)

    def _check_recipe(self, recipe: RecipeInfo) -> None:
        check_judged(self.score, recipe)
        [advantage] = recipe.plugins["advantage"]
        if self.delta and not advantage.needs.by_turn:
            _log.warning(
                "The rewards of clip_delta add up to the first turn's score, and %s does not say that it works by "
                "turn. Use gae or rebn.",
                advantage.name,
            )
