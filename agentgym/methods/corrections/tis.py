from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import PositiveFloat

from agentgym.methods.corrections.ratios import Level, check_policy_loss, importance_weights
from agentgym.seams import FloatArray, Needs


@dataclass(frozen=True)
class TIS:
    """Truncated importance sampling multiplies the policy loss by a capped ratio.

        weight = min(w, upper)

    Here w is the trainer's probability over the sampler's.

    Provenance: a framework's code.

    Checked against: verl.

    Args:
        level: Whether w is each token's own, or the product over its episode.
        upper: The cap.
        normalize: Whether to divide the weights by their mean over the step.
    """

    level: Level = "token"
    upper: PositiveFloat = 2.0
    normalize: bool = False

    @property
    def needs(self) -> Needs:
        return Needs(importance_weights=True, by_episode=not self.normalize, check_recipe=check_policy_loss)

    def __call__(self, gaps: Sequence[FloatArray]) -> list[FloatArray]:
        return importance_weights(gaps, self.level, lambda ratios: np.minimum(ratios, self.upper), self.normalize)
