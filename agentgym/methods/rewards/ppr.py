from dataclasses import dataclass
from functools import partial

from agentgym.methods.turn_scores import JUDGED, check_judged, move_scores, on_turns
from agentgym.seams import Episode, FloatArray, Needs, RunContext, Tree


@dataclass(frozen=True)
class PPR:
    """PPR shifts each turn's score by the outcome, so that no turn of a failure earns and none of a success costs.

        r_k = s_k + O - 1

    s_k is the score of turn k, from 0 to 1, and O is 1 for a success and otherwise 0. This is the turn reward "ppr" of
    each turn but the last, which has the outcome. A success gains from every further turn, so watch the metric `turns`.

    Source: the repository Zhuohao-Li/ppr.

    Provenance: the authors' code.

    Checked against: cases worked out from the formula.

    Where we differ: their judge is a model that was tuned for it. The preset prompts any model with the principles,
    in our words. The environment's own rewards stand in place of O on the last turn.

    Args:
        score: The name of the turn score.
    """

    score: str = JUDGED

    @property
    def needs(self) -> Needs:
        return Needs(check_recipe=partial(check_judged, self.score))

    def __call__(self, tree: Tree, run: RunContext) -> Tree:
        return tree.with_rewards("ppr", [self._rewards(episode) for episode in tree.episodes])

    def _rewards(self, episode: Episode) -> FloatArray:
        rewards = move_scores(episode, self.score) + float(episode.success) - 1
        rewards[-1:] = 0
        return on_turns(episode, rewards)
