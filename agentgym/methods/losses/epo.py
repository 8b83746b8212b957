import math
from dataclasses import dataclass

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from agentgym.seams import Batch, ConfigError, Needs


@dataclass
class EPO:
    """EPO is an entropy bonus, less a penalty outside a band round that turn's past mean entropy.

        loss = -weight * (H - smoothing * w * P)

    P is `penalty` where H is outside `low` to `high` times the past mean. The factor w falls over
    `total_iterations` steps.

    Source: arXiv 2509.22576.

    Provenance: the authors' code.

    Checked against: the authors' code.

    Where we differ: their P is a constant, which moves the logged loss and has no gradient. `hinge` is our own
    addition, and turns entropy back towards the band while `hinge * smoothing * w` is above 1. P applies in every
    micro-batch.

    Args:
        weight: The factor on the whole loss.
        smoothing: The factor on the penalty.
        low: The band's lower end, as a multiple of the past mean.
        high: The band's upper end, as a multiple of the past mean.
        penalty: The constant penalty outside the band.
        hinge: Adds this times the distance from the band to the penalty.
        total_iterations: The training steps over which w falls.
    """

    weight: NonNegativeFloat = 0.001
    smoothing: NonNegativeFloat = 1.0
    low: NonNegativeFloat = 0.0
    high: NonNegativeFloat = 2.0
    penalty: NonNegativeFloat = 0.1
    hinge: NonNegativeFloat = 0.0
    total_iterations: PositiveInt = 150

    def __post_init__(self) -> None:
        if self.low >= self.high:
            raise ConfigError(f"EPO's band from {self.low} to {self.high} is empty. Set low below high.")
        self.state: dict[str, list[float]] = {}  # by turn: the sum of the steps' means, and their number

    @property
    def needs(self) -> Needs:
        return Needs(entropy=True, old_policy=True, begin=self.begin, state=True, teaches=False)

    def begin(self, step: Batch) -> None:
        for turn in step.turns[step.mask].unique().tolist():
            total, count = self.state.get(str(turn), (0.0, 0))
            mean = step.old_entropy[step.mask & (step.turns == turn)].mean().item()
            self.state[str(turn)] = [total + mean, count + 1]

    def __call__(self, batch: Batch) -> Tensor:
        entropy = batch.entropy
        past = [self.state.get(str(turn), (0.0, 1)) for turn in range(int(batch.turns.max()) + 1)]
        usual = entropy.new_tensor([total / count for total, count in past])[batch.turns]
        low = self.low * usual
        high = self.high * usual
        outside = ((entropy <= low) | (entropy >= high)).to(entropy.dtype)
        distance = torch.relu(low - entropy) + torch.relu(entropy - high)
        penalty = self.penalty * outside + self.hinge * distance
        return -self.weight * batch.aggregate(entropy - self.smoothing * self._schedule(batch.step - 1) * penalty)

    def _schedule(self, iteration: int) -> float:
        last = self.total_iterations
        middle = last // 2
        if iteration <= middle:
            return 1 - 0.2 * (1 - math.exp(-2 * iteration / max(middle, 1)))
        return 0.8 * math.exp(-3 * (min(iteration, last) - middle) / (last - middle))
