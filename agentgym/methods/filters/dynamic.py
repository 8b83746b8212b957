from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import PositiveInt

from agentgym.methods.baselines import is_flat
from agentgym.seams import ConfigError, Needs, RecipeInfo, Tree


@dataclass(frozen=True)
class Dynamic:
    """DAPO's dynamic sampling drops groups whose episodes are all alike, and plays new tasks until the step is full.

    Source: arXiv 2503.14476.

    Provenance: the authors' code.

    Checked against: cases worked out from the paper.

    Where we differ: after the last round we train on what we have, where DAPO stops.

    Args:
        by: What the episodes of a group must differ in.
        rounds: The most sets of tasks that one step plays.
    """

    by: Literal["success", "outcome", "reward"] = "success"
    rounds: PositiveInt = 10

    @property
    def needs(self) -> Needs:
        return Needs(rounds=self.rounds, drops_equal_groups=True, check_recipe=_check_recipe)

    def __call__(self, trees: Sequence[Tree]) -> list[bool]:
        return [not is_flat([getattr(episode, self.by) for episode in tree.episodes]) for tree in trees]


def _check_recipe(recipe: RecipeInfo) -> None:
    if recipe.group_size == 1:
        raise ConfigError(
            "filters.dynamic keeps tasks whose episodes differ, and each task has one. Raise sampler.samples."
        )
