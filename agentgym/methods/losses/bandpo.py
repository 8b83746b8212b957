import math
from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from agentgym.methods.losses.ratios import DualClip, clipped
from agentgym.seams import Batch, Needs, with_needs


@with_needs(Needs(zero_at_zero_advantage=True))
def bandpo(
    batch: Batch,
    *,
    divergence: Literal["kl", "tv", "chi2"] = "kl",
    delta: PositiveFloat = 0.05,
    relax: bool = False,
    upper_max: Annotated[float, Field(ge=1)] = 10.0,
    dual_clip: DualClip = 3.0,
) -> Tensor:
    """BandPO is PPO's clip, with a range for each token that depends on its old probability.

        loss = max(-A * r, -A * clip(r, low, high))

    `low` and `high` are the ratios at which p has a divergence of `delta` from q.

    Source: arXiv 2603.04918.

    Provenance: the authors' code.

    Checked against: the authors' code, for the bounds.

    Args:
        divergence: Which divergence between two outcomes sets the range.
        delta: The divergence at the range's ends.
        relax: Whether to widen every range to at least 0.8 to 1.28.
        upper_max: The highest that a range may reach.
        dual_clip: The largest ratio that counts where A is negative, or false for no bound.
    """
    low, high = _band(batch.old_logp.cpu().double().exp(), divergence, delta)  # MPS has no float64
    if relax:
        low = low.clamp(max=0.8)
        high = high.clamp(min=1.28)
    return clipped(batch.advantages, batch.ratio, low, high.clamp(max=upper_max), dual_clip)


def _band(old: Tensor, divergence: str, delta: float) -> tuple[Tensor, Tensor]:
    """The smallest and largest ratio whose two-outcome divergence from the old probability is at most `delta`."""
    ceiling = 1 / old
    if divergence == "kl":
        low = _kl_edge(old, torch.zeros_like(old), delta)
        high = _kl_edge(old, ceiling, delta)
    else:
        reach = delta / old if divergence == "tv" else (delta * (1 - old) / old).sqrt()
        low = (1 - reach).clamp(min=0)
        high = (1 + reach).clamp(max=ceiling)
    rare = old < 1e-6
    certain = old > 1 - 1e-6
    floor = {"kl": math.exp(-delta), "tv": max(1 - delta, 0), "chi2": 1.0}[divergence]
    low = low.masked_fill(rare, 0).masked_fill(certain, floor)
    high = torch.where(rare, ceiling, high).masked_fill(certain, 1)
    return low, high


def _kl_edge(old: Tensor, outside: Tensor, delta: float) -> Tensor:
    """Bisects between a ratio of 1 and one that is outside the band."""
    inside = torch.ones_like(old)
    for _ in range(44):  # from a width of 1e6 down to 1e-7
        middle = (inside + outside) / 2
        fits = -old * middle.log() + (1 - old) * ((1 - old) / (1 - middle * old)).log() <= delta
        inside = torch.where(fits, middle, inside)
        outside = torch.where(fits, outside, middle)
    return inside
