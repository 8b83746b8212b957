import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from agentgym.seams import Batch, Needs, with_needs


@with_needs(Needs(applies_weights=True, zero_at_zero_advantage=True))
def vespo(
    batch: Batch,
    *,
    k_pos: NonNegativeFloat = 2.0,
    lambda_pos: NonNegativeFloat = 3.0,
    k_neg: NonNegativeFloat = 3.0,
    lambda_neg: NonNegativeFloat = 2.0,
) -> Tensor:
    """VESPO weighs an episode by a smooth bump of its whole ratio, which is 1 on policy.

        loss = -sg(W^k * exp(lambda * (1 - W))) * A * log(p)

    Here W is the product of r over the episode's sampled tokens.

    Source: arXiv 2602.10693.

    Provenance: the authors' code.

    Checked against: the authors' code.

    Where we differ: each token's own A picks k and lambda.

    Args:
        k_pos: k where A is not negative.
        lambda_pos: lambda where A is not negative.
        k_neg: k where A is negative.
        lambda_neg: lambda where A is negative.
    """
    logs = batch.log_ratio.detach().clamp(-20, 20) + batch.weights.clamp_min(1e-8).log()
    ratio = torch.where(batch.mask, logs, 0).sum(-1, keepdim=True).clamp(-20, 20).exp()

    def bump(power: float, decay: float) -> Tensor:
        return (power * ratio.clamp_min(1e-8).log() + decay * (1 - ratio)).exp()

    weight = torch.where(batch.advantages >= 0, bump(k_pos, lambda_pos), bump(k_neg, lambda_neg))
    return -weight * batch.advantages * batch.logp
