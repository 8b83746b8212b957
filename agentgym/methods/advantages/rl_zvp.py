from dataclasses import dataclass

from pydantic import NonNegativeFloat

from agentgym.methods.advantages.second_stage import SecondStage
from agentgym.methods.baselines import is_flat
from agentgym.seams import ConfigError, FloatArray, Needs, RecipeInfo, Tokens


@dataclass(frozen=True)
class RLZVP(SecondStage):
    """RL-ZVP learns from groups whose rewards are all equal, by each token's entropy.

        A = alpha * H               if R > 0
        A = -alpha * (max(H) - H)   otherwise

    In every other group, the advantage is that of `base`.

    Source: arXiv 2509.21880.

    Provenance: the paper.

    Checked against: cases worked out from the paper.

    Args:
        base: Another advantage, by name or as a table with options.
        alpha: The scale of the advantages in a group of equal rewards.
    """

    alpha: NonNegativeFloat = 0.1

    @property
    def needs(self) -> Needs:
        return Needs(groups=self.base.needs.groups, refine=self.refine, check_recipe=_check_recipe)

    def refine(self, tokens: Tokens) -> FloatArray:
        rewards = [episode.reward for episode in tokens.group]
        if len(rewards) < 2 or not is_flat(rewards):
            return tokens.advantages
        if tokens.episode.reward > 0:
            return self.alpha * tokens.entropy
        return self.alpha * (tokens.entropy - float(tokens.entropy.max()))


def _check_recipe(recipe: RecipeInfo) -> None:
    for other in recipe.plugins["filters"]:
        if other.needs.drops_equal_groups:
            raise ConfigError(
                f"RL-ZVP learns from the groups with equal rewards, which filters.{other.name} removes. Keep one."
            )
