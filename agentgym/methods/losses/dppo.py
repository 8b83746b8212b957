from typing import Literal

import torch
from pydantic import PositiveFloat
from torch import Tensor

from agentgym.seams import Batch, Needs, with_needs


@with_needs(Needs(zero_at_zero_advantage=True))
def dppo(
    batch: Batch,
    *,
    divergence: Literal["tv", "kl"] = "tv",
    delta: PositiveFloat | None = None,
    delta_negative: PositiveFloat | None = None,
    ratio_cap: PositiveFloat = 20.0,
) -> Tensor:
    """DPPO bounds how far a token's probability moves, which a ratio overstates for rare tokens.

        loss = -sg(min(r, ratio_cap)) * A * log(p)

    The loss is 0 once p has moved by `delta` in the direction that A favours.

    Source: arXiv 2602.04879.

    Provenance: a framework's code.

    Checked against: verl.

    Where we differ: there is no top-k form.

    Args:
        divergence: How the move is measured: by total variation, or by the KL divergence of two outcomes.
        delta: The largest move. By default it is 0.15 for "tv" and 0.05 for "kl".
        delta_negative: The largest move where A is not positive. By default it is `delta`.
        ratio_cap: The largest weight.
    """
    logp = batch.logp.detach()
    new = logp.exp()
    old = batch.old_logp.exp()
    if divergence == "tv":
        moved = (new - old).abs()
    else:
        moved = old * (batch.old_logp - logp) + (1 - old) * ((1 - old + 1e-8) / (1 - new + 1e-8)).log()
    delta = delta or {"tv": 0.15, "kl": 0.05}[divergence]
    risen_enough = (moved > delta) & (new > old)
    fallen_enough = (moved > (delta_negative or delta)) & (new < old)
    dropped = torch.where(batch.advantages > 0, risen_enough, fallen_enough)
    return -batch.advantages * batch.logp * batch.ratio.detach().clamp(max=ratio_cap) * ~dropped
