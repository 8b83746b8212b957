"""This is apart from the sampler `lope`, since a sampler is also loaded where torch is not."""

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from agentgym.methods.losses.ratios import DualClip, clipped
from agentgym.seams import Batch, ConfigError, Needs, RecipeInfo, with_needs


def _check_recipe(recipe: RecipeInfo) -> None:
    if recipe.plugins["corrections"]:
        raise ConfigError(
            "lope_shaping needs the log-probs of the perturbed prompt, which a correction replaces with the trainer's. "
            "Remove the corrections, and set staleness=0."
        )


@with_needs(Needs(zero_at_zero_advantage=True, check_recipe=_check_recipe))
def lope_shaping(
    batch: Batch,
    *,
    gamma: PositiveFloat = 0.1,
    eps_low: NonNegativeFloat = 0.2,
    eps_high: NonNegativeFloat = 0.3,
    dual_clip: DualClip = 3.0,
) -> Tensor:
    """LoPE's loss keeps a gradient on tokens that the plain prompt makes far less likely than the perturbed one did.

        loss = -A * r / (r + gamma)

    That holds for the episodes that the sampler `lope` found with a perturbation. All others get the loss `clip`.

    Source: the repository shrango/LoPE.

    Provenance: the authors' code.

    Checked against: the authors' code.

    Args:
        gamma: The ratio at which a perturbed token's gradient is largest.
        eps_low: How far another token's ratio may fall below 1.
        eps_high: How far it may rise above 1.
        dual_clip: The largest ratio that counts where A is negative, or false for no bound.
    """
    is_perturbed = batch.mask.new_tensor(["perturbation" in episode.notes for episode in batch.episodes])
    ratio = batch.ratio
    shaped = -batch.advantages * ratio / (ratio + gamma)
    ordinary = clipped(batch.advantages, ratio, 1 - eps_low, 1 + eps_high, dual_clip)
    return torch.where(is_perturbed[:, None], shaped, ordinary)
