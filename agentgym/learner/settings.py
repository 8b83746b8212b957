"""How an update is made. Needs no torch, so that mistakes are caught before anything loads."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from agentgym.base.settings import Settings
from agentgym.base.validation import Share
from agentgym.core.batch import Aggregation


class UpdateSettings(Settings):
    """The optimiser, and how a step's episodes are divided up for it."""

    learning_rate: NonNegativeFloat = 1e-6
    """The learning rate at its highest."""
    warmup_steps: NonNegativeInt = 0
    """The steps over which the learning rate rises in a straight line to its full value."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls after the warm-up, over the rest of `steps`."""
    decay_to: Share = 0.0
    """The share of the full learning rate that it falls towards."""
    optimizer: Literal["adamw", "sgd", "adafactor", "muon"] = "adamw"
    """One of torch's optimisers. Adafactor keeps almost no state, and its steps are relative to the size of each
    weight. Muon trains the layers' matrices, and leaves the other weights to AdamW."""
    beta1: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """The decay of the mean gradient, which is the momentum of SGD and Muon. Adafactor has none."""
    beta2: Annotated[float, Field(ge=0, lt=1)] = 0.999
    """The decay of AdamW's mean squared gradient."""
    weight_decay: NonNegativeFloat = 0.0
    """The optimiser's weight decay."""
    reset_optimizer: bool = False
    """Whether the optimiser forgets its moments at the start of every training step."""
    max_grad_norm: PositiveFloat = 1.0
    """A gradient with a larger norm is scaled down to this."""
    aggregation: Aggregation = "token-mean"
    """How the losses of the sampled tokens become one number."""
    horizon: PositiveInt | None = None
    """The divisor of the aggregation "seq-mean-token-sum-norm". By default it is `rollout.max_turn_tokens`."""
    mask_truncated: bool = False
    """Whether replies that hit their token limit are left out of the policy loss."""
    micro_batch_tokens: PositiveInt = 2048
    """The most tokens in one forward and backward pass. A longer episode is cut into pieces, with the same gradient."""
    logit_chunk: PositiveInt = 256
    """The most positions whose logits exist at one time."""
    packing: bool = True
    """Whether episodes share the work on their common tokens. The gradient is the same either way."""
    gradient_checkpointing: bool = False
    """Whether to keep only the input of each layer, and compute the layer again for the gradient."""
    epochs: PositiveInt = 1
    """The number of passes over a step's episodes."""
    minibatches: PositiveInt = 1
    """The number of optimiser steps in each pass."""
