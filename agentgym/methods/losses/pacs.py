from dataclasses import dataclass

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from agentgym.methods.whole_episodes import episode_sums, mean_over_episodes, success_cross_entropy, successes
from agentgym.seams import Batch, ConfigError, Needs, RecipeInfo


@dataclass(frozen=True)
class PACS:
    """PACS trains the policy as a classifier, whose score for an episode is how much likelier it has become.

        s = beta * the sum of log(r) over an episode's sampled tokens
        x = s - mean(s of the group's others)
        loss = weight * the mean over episodes of w * the cross-entropy between sigmoid(x) and success

    w is the size of the group over twice the number of its episodes with the same result, or 1 if all are alike. In
    a step's first update the loss is log(2), and its gradient is not 0.

    Source: arXiv 2509.02522.

    Provenance: the authors' code.

    Checked against: the authors' code, with padding masked.

    Where we differ: their code sums over padding too. An episode that errors have left alone in its group adds nothing.

    Args:
        weight: The factor on the loss.
        beta: The factor on the scores.
        balance: With false, every w is 1.
    """

    weight: NonNegativeFloat = 1.0
    beta: PositiveFloat = 1.0
    balance: bool = True

    @property
    def needs(self) -> Needs:
        return Needs(whole_groups=True, teaches=self.weight > 0, check_recipe=_check_recipe)

    def __call__(self, batch: Batch) -> Tensor:
        scores = self.beta * episode_sums(batch, batch.log_ratio)
        members = _members(batch).to(scores)
        size = members.sum(-1)
        logits = scores - (members @ scores - scores) / (size - 1).clamp_min(1)
        weights = (size > 1).to(scores)
        if self.balance:
            succeeded = successes(batch)
            alike = (members * (succeeded[:, None] == succeeded)).sum(-1)
            weights = weights * torch.where(alike < size, size / (2 * alike.clamp_min(1)), 1)
        return self.weight * mean_over_episodes(batch, weights * success_cross_entropy(batch, logits))


def _members(batch: Batch) -> Tensor:
    """For each episode, the episodes of its group that have a sampled token, as [episodes, episodes]."""
    group_of = {row: number for number, rows in enumerate(batch.groups) for row in rows}
    numbers = batch.turns.new_tensor([group_of[row] for row in range(len(batch.episodes))])
    return (numbers[:, None] == numbers) & batch.mask.any(-1)


def _check_recipe(recipe: RecipeInfo) -> None:
    if recipe.group_size == 1:
        raise ConfigError('The loss "pacs" compares a task\'s episodes, and each task has one. Raise sampler.samples.')
