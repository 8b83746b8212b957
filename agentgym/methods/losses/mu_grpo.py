import math
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat
from torch import Tensor

from agentgym.methods.losses.ratios import clipped
from agentgym.seams import Batch, Needs, with_needs


@with_needs(Needs(zero_at_zero_advantage=True))
def mu_grpo(
    batch: Batch,
    *,
    eps_low: NonNegativeFloat = 1.0,
    eps_high: NonNegativeFloat = 4.0,
    trigger: Annotated[float, Field(gt=0, lt=1)] = 1e-4,
    reach: Literal["suffix", "episode"] = "suffix",
) -> Tensor:
    """Mu-GRPO makes many updates on stale episodes, and stops blaming what follows a token that the policy has dropped.

        loss = max(-A * r, -A * clip(r, 1 - eps_low, 1 + eps_high))

    The first token with A < 0 and r < `trigger` sets off a veto, which makes the loss 0 on later tokens with A < 0.
    The preset has four large steps, each of which plays with frozen weights and then trains through its episodes once.
    A gap between the sampler and the trainer can set off the veto by itself. With a correction such as `tis`, r is
    taken against the trainer's own log-probs, and it cannot.

    Source: arXiv 2605.17570.

    Provenance: the abstract, with constants of ours. The trigger is from third-party notes.

    Checked against: cases worked out from the specification.

    Where we differ: the clip range and the preset's sizes are ours. A step's episodes are held in memory, and a run
    resumes only from the end of a step.

    Args:
        eps_low: How far the ratio may fall below 1.
        eps_high: How far the ratio may rise above 1.
        trigger: The ratio below which a token sets off the veto.
        reach: What the veto removes: the "suffix" after that token, as the abstract says, or the whole "episode".
    """
    is_blamed = batch.advantages < 0
    triggers = (is_blamed & (batch.log_ratio < math.log(trigger))).long()
    counts = triggers.cumsum(-1) - triggers if reach == "suffix" else triggers.sum(-1, keepdim=True)
    is_vetoed = is_blamed & (counts > 0)
    return clipped(batch.advantages, batch.ratio, 1 - eps_low, 1 + eps_high).where(~is_vetoed, 0)
