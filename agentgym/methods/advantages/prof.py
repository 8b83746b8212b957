import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from agentgym.methods.baselines import normalise
from agentgym.methods.turn_scores import JUDGED, check_judged, move_scores, moves
from agentgym.seams import ConfigError, Episode, Needs, RecipeInfo, Tree, derive_seed


@dataclass(frozen=True)
class PROF:
    """PROF trains only on the episodes whose turn scores agree with their outcome.

        rank = mean(s), less `penalty` if the episode has one turn or more than `many_turns`
        A = z(R), over the kept episodes

    s is a turn's score. It keeps the successes of the highest rank and the failures of the lowest, as near half of each
    as the group allows. The scores never enter the reward, so the agent gains nothing by pleasing the judge.

    Source: arXiv 2509.03403.

    Provenance: third-party notes.

    Checked against: cases worked out from the formula.

    Where we differ: the defaults of `penalty` and `many_turns` are ours.

    Args:
        score: The name of the turn score.
        keep: How many episodes of a group are trained on.
        failures: Which failures are kept. "random" is PROF-POS.
        penalty: How much lower an episode of one turn, or of very many, is ranked.
        many_turns: The most turns that an episode can have without the penalty.
        eps: Added to the standard deviation.
    """

    score: str = JUDGED
    keep: Annotated[int, Field(ge=2)] = 4
    failures: Literal["lowest", "random"] = "lowest"
    penalty: NonNegativeFloat = 1.0
    many_turns: PositiveInt = 30
    eps: NonNegativeFloat = 1e-6

    @property
    def needs(self) -> Needs:
        return Needs(groups=True, check_recipe=self._check_recipe)

    def __call__(self, trees: Sequence[Tree]) -> list[list[float | None]]:
        return [self._of_group(tree) for tree in trees]

    def _of_group(self, tree: Tree) -> list[float | None]:
        ranked = sorted(filter(moves, tree.episodes), key=self._rank)
        successes = [episode for episode in reversed(ranked) if episode.success]
        failures = [episode for episode in ranked if not episode.success]
        if self.failures == "random":
            random.Random(derive_seed("prof", tree.step, tree.task, tree.seed)).shuffle(failures)
        kept = successes[: max(self.keep // 2, self.keep - len(failures))]
        kept += failures[: self.keep - len(kept)]
        advantages = dict(zip(kept, normalise([episode.reward for episode in kept], self.eps), strict=True))
        return [advantages.get(episode) for episode in tree.episodes]

    def _rank(self, episode: Episode) -> float:
        scores = move_scores(episode, self.score)
        has_odd_length = not 1 < len(scores) <= self.many_turns
        return float(scores.mean()) - self.penalty * has_odd_length

    def _check_recipe(self, recipe: RecipeInfo) -> None:
        check_judged(self.score, recipe)
        if recipe.group_size is not None and recipe.group_size <= self.keep:
            raise ConfigError(
                f"PROF keeps {self.keep} episodes of a group, and a group has only {recipe.group_size}, so the judge "
                "would change nothing. Raise sampler.samples, or lower advantage.keep."
            )
