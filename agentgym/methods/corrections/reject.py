import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveFloat

from agentgym.methods.corrections.ratios import check_band
from agentgym.seams import ConfigError, FloatArray


@dataclass(frozen=True)
class Reject:
    """Rejection sampling takes tokens or whole episodes out of the losses, by an estimate of the divergence.

        k1 = -log(w)             kept from log(lower) to log(upper)
        k2 = log(w)^2 / 2        kept up to upper
        k3 = w - 1 - log(w)      kept up to upper

    Here w is the trainer's probability over the sampler's.

    Provenance: a framework's code.

    Checked against: verl.

    Args:
        over: Whether each token is judged by itself, or its episode by the sum, mean or maximum.
        estimator: Which estimate to use.
        lower: The lower bound on 1 / w, for "k1".
        upper: The upper bound on 1 / w for "k1", and on the estimate itself for the others.
    """

    over: Literal["token", "seq_sum", "seq_mean", "seq_max"] = "token"
    estimator: Literal["k1", "k2", "k3"] = "k1"
    lower: PositiveFloat = 0.5
    upper: PositiveFloat = 2.0

    def __post_init__(self) -> None:
        if self.estimator != "k1":
            return
        check_band(self.lower, self.upper)
        if self.over == "seq_max":
            raise ConfigError('k1 has a sign, so its maximum bounds one side only. Use "k2" or "k3" with "seq_max".')

    def __call__(self, gaps: Sequence[FloatArray]) -> list[NDArray[np.bool_]]:
        return [self._kept(gap.clip(-20, 20)) for gap in gaps]

    def _kept(self, gap: FloatArray) -> NDArray[np.bool_]:
        values: FloatArray = {"k1": -gap, "k2": gap**2 / 2, "k3": np.expm1(gap) - gap}[self.estimator]
        if self.over != "token" and len(values):
            whole = {"seq_sum": values.sum(), "seq_mean": values.mean(), "seq_max": values.max()}[self.over]
            values = np.full_like(values, whole)
        if self.estimator == "k1":
            return (math.log(self.lower) <= values) & (values <= math.log(self.upper))
        return values <= self.upper
