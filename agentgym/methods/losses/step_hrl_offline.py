from dataclasses import dataclass

import torch
from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor

from agentgym.methods.scaffolds.step_hrl import ROLE, ROLES
from agentgym.seams import Batch, ConfigError, HeadNeeds, Needs, Share


@dataclass(frozen=True)
class StepHRLOffline:
    """STEP-HRL's second stage learns a critic for each role from stored episodes, and weighs each reply by it.

        critic = (Q - reward - gamma * old V(next))^2 + w * (V - old Q)^2
        policy = -sg(Q - V) * the log-probability of the reply

    w is `expectile` where V is below old Q, and 1 - `expectile` elsewhere. V is read before a reply and Q at its end,
    by a head for each role on detached hidden states. "Next" is the same role's next turn, and old V is 0 after its
    last. The loss is the sum over an episode's turns, averaged over episodes. The turns must have roles, from the
    scaffold `step_hrl` or the reward `step_hrl_roles`.

    Source: the repository TonyStark042/STEP-HRL.

    Provenance: the authors' code.

    Checked against: cases worked out from a description of that code.

    Where we differ: their w pulls V down, the reverse of implicit Q-learning, and `expectile=0.05` does the same. They
    read the target's Q before the reply, and we read it at the end. Their targets are moving averages, and ours are the
    heads from before the training step. Our heads are linear. Each role's reward is what the environment paid until
    its next turn, which is our choice, as is the heads' learning rate.

    Args:
        gamma: The discount from one turn of a role to its next.
        expectile: How far V leans towards the better replies.
        critic_steps: The steps at the start in which only the critic learns.
        head_learning_rate: The learning rate of the heads.
    """

    gamma: Share = 0.99
    expectile: Share = 0.95
    critic_steps: NonNegativeInt = 100
    head_learning_rate: NonNegativeFloat = 1e-4

    @property
    def needs(self) -> Needs:
        head = HeadNeeds(outputs=2 * len(ROLES), learning_rate=self.head_learning_rate, detach=True)
        return Needs(head=head, old_policy=True)

    def __call__(self, batch: Batch) -> Tensor:
        loss = 0 * batch.logp.sum()
        for row, episode in enumerate(batch.episodes):
            if any(ROLE not in turn.notes for turn in episode.turns):
                raise ConfigError(
                    'The loss "step_hrl_offline" needs turns with roles. Set rewards.step_hrl_roles.failures=true.'
                )
            for role in ROLES:
                loss = loss + self._of_role(batch, row, role)
        return loss / max(batch.totals.episodes, 1)

    def _of_role(self, batch: Batch, row: int, role: str) -> Tensor | float:
        assert batch.values is not None
        assert batch.old_values is not None
        episode = batch.episodes[row]
        places = {
            number: (batch.mask[row] & (batch.turns[row] == number)).nonzero()[:, 0]
            for number, turn in enumerate(episode.turns)
            if turn.notes[ROLE] == role
        }
        places = {number: own for number, own in places.items() if len(own)}
        if not places:
            return 0.0
        firsts = torch.stack([own[0] for own in places.values()])
        lasts = torch.stack([own[-1] for own in places.values()])
        of_v = 2 * ROLES.index(role)
        of_q = of_v + 1
        v = batch.values[row, firsts, of_v]
        q = batch.values[row, lasts, of_q]
        old_v = batch.old_values[row, firsts, of_v]
        old_q = batch.old_values[row, lasts, of_q]

        ends = [*list(places)[1:], None]
        paid = [sum(turn.reward for turn in episode.turns[start:end]) for start, end in zip(places, ends, strict=True)]
        paid[-1] += episode.outcome
        target = q.new_tensor(paid) + self.gamma * torch.cat([old_v[1:], old_v.new_zeros(1)])
        weight = torch.full_like(v, self.expectile).where(v < old_q, 1 - self.expectile)
        loss = (q - target) ** 2 + weight * (v - old_q) ** 2
        if batch.step > self.critic_steps:
            logp = torch.stack([batch.logp[row, own].sum() for own in places.values()])
            loss = loss - (q - v).detach() * logp
        return loss.sum()
