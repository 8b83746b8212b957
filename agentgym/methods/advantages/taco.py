import math
from dataclasses import dataclass

import numpy as np
from pydantic import PositiveFloat

from agentgym.methods.advantages.second_stage import SecondStage
from agentgym.seams import FloatArray, Needs, Share, Tokens


@dataclass(frozen=True)
class TACO(SecondStage):
    """TACO takes credit away from tokens that were far less likely than their entropy explains.

        risk = max(0, log(alpha) - log(p) - H)
        A = base * (1 - strength * (1 - exp(-risk)))

    Where `base` is not positive, it stays as it is.

    Source: the repository xiuyilou/TACO.

    Provenance: the authors' code.

    Checked against: the authors' code.

    Args:
        base: Another advantage, by name or as a table with options.
        alpha: A token is at risk if its probability is below `alpha * exp(-H)`.
        strength: The largest share of its credit that a token can lose.
    """

    alpha: PositiveFloat = 0.01
    strength: Share = 0.9

    @property
    def needs(self) -> Needs:
        return Needs(groups=self.base.needs.groups, refine=self.refine)

    def refine(self, tokens: Tokens) -> FloatArray:
        risk = np.maximum(-tokens.logp - tokens.entropy + math.log(self.alpha), 0)
        kept = 1 + self.strength * np.expm1(-risk)
        return tokens.advantages * np.where(tokens.advantages > 0, kept, 1)
