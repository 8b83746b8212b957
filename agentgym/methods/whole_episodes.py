"""What the losses share that have one number for each episode. Nothing here imports torch."""

from typing import TYPE_CHECKING

from agentgym.seams import Batch

if TYPE_CHECKING:
    from torch import Tensor


def episode_sums(batch: Batch, values: "Tensor") -> "Tensor":
    """Each episode's sum over its sampled tokens."""
    return values.where(batch.mask, 0).sum(-1)


def episode_means(batch: Batch, values: "Tensor") -> "Tensor":
    """Each episode's mean over its sampled tokens, or 0 if it has none."""
    return episode_sums(batch, values) / batch.mask.sum(-1).clamp_min(1)


def mean_over_episodes(batch: Batch, losses: "Tensor") -> "Tensor":
    """This batch's share of the mean of a loss over the step's episodes that have a sampled token."""
    return losses.where(batch.mask.any(-1), 0).sum() / max(batch.totals.episodes_with_actions, 1)


def successes(batch: Batch) -> "Tensor":
    """For each episode, whether it succeeded."""
    return batch.mask.new_tensor([episode.success for episode in batch.episodes])


def success_cross_entropy(batch: Batch, logits: "Tensor") -> "Tensor":
    """Each episode's binary cross-entropy between the sigmoid of its logit and its success."""
    against = (-logits).where(successes(batch), logits)
    return against.logaddexp(against.new_zeros(()))
