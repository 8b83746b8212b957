from dataclasses import dataclass
from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor

from agentgym.methods.whole_episodes import episode_means, episode_sums
from agentgym.seams import Batch, HeadNeeds, Needs, Share


@dataclass(frozen=True)
class FlowRL:
    """FlowRL makes each episode as likely as its reward calls for, in place of seeking only the best.

        residual = log(Z) + mean(log(p)) - beta * A - mean(log(p at the start of the stage))
        loss = the mean over episodes of w * residual^2

    The means are over an episode's sampled tokens. w is the product of its ratios r, kept within `clip` of 1, and has
    no gradient. log(Z) comes from a head on the prompt, whose gradient reaches the model. The loss trains even where A
    is 0.

    Source: arXiv 2509.15207.

    Provenance: the authors' code.

    Checked against: the authors' code.

    Where we differ: their code clips w and then uses the unclipped one, which has no bound on long episodes. We clip
    by default. Our head reads the state at the end of the prompt, and theirs the mean over the prompt. Ours has no
    dropout, starts at 0, and has a learning rate of its own.

    Args:
        beta: How much likelier a better episode should be.
        clip: How far w may be from 1, or false for no bound, as in the authors' code.
        hidden_layers: The head's layers before its last.
        head_learning_rate: The learning rate of the head.
    """

    beta: PositiveFloat = 15.0
    clip: Literal[False] | Share = 0.2
    hidden_layers: NonNegativeInt = 2
    head_learning_rate: NonNegativeFloat = 1e-4

    @property
    def needs(self) -> Needs:
        head = HeadNeeds(learning_rate=self.head_learning_rate, hidden_layers=self.hidden_layers)
        return Needs(head=head, reference=True, aggregation="seq-mean-token-mean")

    def __call__(self, batch: Batch) -> Tensor:
        assert batch.values is not None
        assert batch.ref_logp is not None
        is_first = batch.mask.cumsum(-1) == 1
        log_z = episode_sums(batch, batch.values[..., 0].where(is_first, 0))
        residual = log_z + episode_means(batch, batch.logp - batch.ref_logp - self.beta * batch.advantages)
        weight = episode_sums(batch, batch.log_ratio).detach().exp()
        if self.clip is not False:
            weight = weight.clamp(1 - self.clip, 1 + self.clip)
        return (weight * residual**2)[:, None].expand_as(batch.logp)
