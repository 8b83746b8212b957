import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from agentgym.methods.baselines import is_flat
from agentgym.seams import ConfigError, Needs, RecipeInfo, Share, Tree


@dataclass(frozen=True)
class StarPOS:
    """StarPO-S keeps the groups whose rewards have the largest standard deviation.

    The number of groups to keep is rounded down, and a tie goes to the earlier group.

    Source: arXiv 2504.20073.

    Provenance: the authors' code.

    Checked against: the authors' code.

    Where we differ: the preset uses GRPO, and not their critic.

    Args:
        keep_ratio: The share of the step's groups to keep.
    """

    keep_ratio: Share = 0.25

    @property
    def needs(self) -> Needs:
        return Needs(check_recipe=self._check_recipe)

    def __call__(self, trees: Sequence[Tree]) -> list[bool]:
        groups = [[episode.reward for episode in tree.episodes] for tree in trees]
        spreads = [0.0 if is_flat(rewards) else float(np.std(rewards, ddof=1)) for rewards in groups]
        ranking = sorted(range(len(trees)), key=lambda index: -spreads[index])
        kept = set(ranking[: self._quota(len(trees))])
        return [index in kept for index in range(len(trees))]

    def _quota(self, trees: int) -> int:
        return math.floor(self.keep_ratio * trees + 1e-9)  # 0.29 * 100 is just under 29

    def _check_recipe(self, recipe: RecipeInfo) -> None:
        for other in recipe.plugins["filters"]:
            if other.needs.drops_equal_groups:
                raise ConfigError(
                    f"filters.{other.name} samples until the step is full, and StarPO-S always drops a share of it. "
                    "Keep one."
                )
        if not self._quota(recipe.tasks_per_step):
            raise ConfigError(
                f"StarPO-S keeps a share of {self.keep_ratio} of {recipe.tasks_per_step} tasks, "
                "which rounds to none. Raise tasks_per_step or keep_ratio."
            )
