from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import PositiveFloat

from agentgym.methods.corrections.ratios import Level, check_band, check_policy_loss, importance_weights
from agentgym.seams import ConfigError, FloatArray, Needs, RecipeInfo


@dataclass(frozen=True)
class MIS:
    """Masked importance sampling multiplies the policy loss by the ratio inside a band, and by 0 outside it.

        weight = w if lower <= w <= upper, and otherwise 0

    Here w is the trainer's probability over the sampler's.

    Provenance: a framework's code.

    Checked against: verl.

    Args:
        level: Whether w is each token's own, or the product over its episode.
        lower: The band's lower end.
        upper: The band's upper end.
        normalize: Whether to divide the weights by their mean over the step.
    """

    level: Level = "token"
    lower: PositiveFloat = 0.5
    upper: PositiveFloat = 2.0
    normalize: bool = False

    def __post_init__(self) -> None:
        check_band(self.lower, self.upper)

    @property
    def needs(self) -> Needs:
        return Needs(importance_weights=True, check_recipe=_check_recipe)

    def __call__(self, gaps: Sequence[FloatArray]) -> list[FloatArray]:
        return importance_weights(gaps, self.level, self._masked, self.normalize)

    def _masked(self, ratios: FloatArray) -> FloatArray:
        return ratios * ((self.lower <= ratios) & (ratios <= self.upper))


def _check_recipe(recipe: RecipeInfo) -> None:
    check_policy_loss(recipe)
    for other in recipe.plugins["corrections"]:
        if other.needs.importance_weights and not isinstance(other.call, MIS):
            raise ConfigError(
                f"{other.name} and mis both multiply by the ratio, so together they would apply it twice. Keep one."
            )
