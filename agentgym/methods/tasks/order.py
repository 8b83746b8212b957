"""The order of tasks: through epochs, and between the parts of a mix. Each is a function of the step alone."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

import numpy as np

from agentgym.core.parts import PartTask, by_part
from agentgym.seams import ConfigError, Task, derive_fraction, derive_seed


def in_epochs(tasks: Sequence[Task], positions: Sequence[int], seed: int) -> list[Task]:
    """The tasks at some positions of an endless sequence, which has every task once in each epoch."""
    places = [divmod(position, len(tasks)) for position in positions]
    orders = {
        epoch: np.random.default_rng(derive_seed(seed, "epoch", epoch)).permutation(len(tasks))
        for epoch in {epoch for epoch, _ in places}
    }
    return [tasks[int(orders[epoch][index])] for epoch, index in places]


def distinct(tasks: Sequence[Task]) -> list[Task]:
    """Each task once, in their order."""
    return list({task.id: task for task in tasks}.values())


def repeated(tasks: Sequence[Task], count: int) -> list[Task]:
    """The first `count` tasks, starting again if there are too few."""
    return list(itertools.islice(itertools.cycle(tasks), count))


def at_most(tasks: Sequence[Task], count: int, seed: int) -> list[Task]:
    """Up to `count` different tasks, drawn at random from those that are trained on."""
    parts = weighted_parts(tasks)
    allowed = [task for part in parts.values() for task in part] if parts else tasks
    return in_epochs(allowed, range(min(count, len(allowed))), seed)


def weighted_parts(tasks: Sequence[Task]) -> dict[str, list[PartTask]]:
    """The tasks of each part that has a weight. It is empty unless the tasks are those of a mix."""
    parts = by_part(tasks)
    weighted = {name: group for name, group in parts.items() if group[0].weight}
    if parts and not weighted:
        raise ConfigError("No part with a weight above 0 has tasks to train on. Change a weight or a heldout.")
    return weighted


def by_weight(
    parts: Mapping[str, Sequence[Task]], weights: Mapping[str, float], count: int, step: int, seed: int
) -> list[Task]:
    """A step's tasks, when the parts take turns by weight and each goes through epochs of its own."""
    draws = list(itertools.islice(_turns(weights, (step - 1) * count, seed), count))
    queues = {}
    for name in weights:
        positions = [position for part, position in draws if part == name]
        queues[name] = iter(in_epochs(parts[name], positions, derive_seed(seed, name)))
    return [next(queues[name]) for name, _ in draws]


def _turns(weights: Mapping[str, float], first: int, seed: int) -> Iterator[tuple[str, int]]:
    """Whose turn each position is from `first` on, and how many turns that part has had before.

    Each part ticks like a clock at the rate of its weight. So every step has the parts in close to their
    proportions, and a position is found without going through all those before it.
    """
    rates = {name: Fraction(weight) for name, weight in weights.items() if weight}
    phases = {name: Fraction(derive_fraction(seed, "phase", name)) for name in rates}
    earlier = max(first - len(rates), 0) / sum(rates.values(), Fraction())  # a time with at most `first` ticks behind
    ticks = {name: math.ceil(earlier * rate - phases[name]) for name, rate in rates.items()}
    for position in itertools.count(sum(ticks.values())):
        name = min(rates, key=lambda name: (ticks[name] + phases[name]) / rates[name])
        if position >= first:
            yield name, ticks[name]
        ticks[name] += 1
