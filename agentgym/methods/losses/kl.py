from dataclasses import dataclass
from typing import Literal

from pydantic import NonNegativeFloat
from torch import Tensor

from agentgym.seams import Batch, Needs


@dataclass(frozen=True)
class KL:
    """A penalty on the divergence from the starting weights, estimated on the sampled tokens.

        x = log(p) - log(p at the start)
        k1 = x
        k2 = x^2 / 2
        k3 = min(exp(-x) + x - 1, 10)

    k1 has no gradient in expectation. "k3+" has the value of k3 and the gradient of k2. The penalty costs a copy of
    the weights that are trained.

    Provenance: a framework's code.

    Checked against: verl.

    Args:
        weight: The factor on the penalty.
        estimator: Which estimate to use.
    """

    weight: NonNegativeFloat = 0.001
    estimator: Literal["k1", "k2", "k3", "k3+"] = "k3"

    @property
    def needs(self) -> Needs:
        return Needs(reference=self.weight > 0, teaches=False)

    def __call__(self, batch: Batch) -> Tensor:
        if batch.ref_logp is None:
            return batch.logp.new_zeros(())
        k1 = batch.logp - batch.ref_logp
        k2 = k1**2 / 2
        bounded = k1.clamp(-20, 20)
        k3 = ((-bounded).exp() + bounded - 1).clamp(max=10)
        estimates = {"k1": k1, "k2": k2, "k3": k3, "k3+": k3.detach() + (k2 - k2.detach())}
        return self.weight * batch.aggregate(estimates[self.estimator])
