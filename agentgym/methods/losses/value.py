from dataclasses import dataclass

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from agentgym.seams import Batch, ConfigError, HeadNeeds, ModelOption, Needs, RecipeInfo


@dataclass(frozen=True)
class Value:
    """PPO's critic learns to predict the return from the state before each sampled token.

        loss = weight * max((V - return)^2, (clip(V, old V - clip, old V + clip) - return)^2) / 2

    The returns come from the advantage `gae`.

    Source: arXiv 1707.06347.

    Provenance: a framework's code.

    Checked against: verl.

    Where we differ: their critic is always a second model, and by default ours is a head on the policy.

    Args:
        weight: The factor on the loss.
        clip: How far a value may move from where it was before the training step.
        model: A second model to be the critic. It must have the policy's tokenizer.
        head_learning_rate: The learning rate of the head.
        detach: Whether only the head learns, so that the loss does not change the model under it.
    """

    weight: NonNegativeFloat = 1.0
    clip: PositiveFloat = 0.5
    model: ModelOption = None
    head_learning_rate: NonNegativeFloat = 1e-4
    detach: bool = False

    @property
    def needs(self) -> Needs:
        head = HeadNeeds(learning_rate=self.head_learning_rate, detach=self.detach)
        return Needs(head=head, trains=self.model, old_policy=True, teaches=False, check_recipe=_check_recipe)

    def __call__(self, batch: Batch) -> Tensor:
        if batch.returns is None:
            raise ConfigError(_NO_RETURNS)
        assert batch.values is not None
        assert batch.old_values is not None
        values = batch.values[..., 0]
        old = batch.old_values[..., 0]
        clipped = values.clamp(old - self.clip, old + self.clip)
        errors = torch.maximum((values - batch.returns) ** 2, (clipped - batch.returns) ** 2)
        return self.weight * batch.aggregate(errors / 2)


_NO_RETURNS = 'The loss "value" needs returns to learn from, which this advantage does not give. Set advantage=gae.'


def _check_recipe(recipe: RecipeInfo) -> None:
    if not any(advantage.needs.refine_step for advantage in recipe.plugins["advantage"]):
        raise ConfigError(_NO_RETURNS)
