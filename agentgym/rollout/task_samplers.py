"""Task samplers: which tasks a training step plays."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from agentgym.core.seeds import derive_seed
from agentgym.core.tasks import Task


class TaskSampler(Protocol):
    """One that also has `observe(trees)` is shown each step's results, as a curriculum needs."""

    def __call__(self, tasks: Sequence[Task], count: int, step: int, seed: int) -> Sequence[Task]: ...


def shuffled(tasks: Sequence[Task], count: int, step: int, seed: int) -> list[Task]:
    """Every task once an epoch, in a new order each epoch. A function of the step alone, counted from 1."""
    places = [divmod(position, len(tasks)) for position in range((step - 1) * count, step * count)]
    orders = {
        epoch: np.random.default_rng(derive_seed(seed, "epoch", epoch)).permutation(len(tasks))
        for epoch in {epoch for epoch, _ in places}
    }
    return [tasks[int(orders[epoch][index])] for epoch, index in places]


TASK_SAMPLERS = {"shuffled": shuffled}
