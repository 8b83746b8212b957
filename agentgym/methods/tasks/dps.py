from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypedDict

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from agentgym.methods.tasks.order import distinct, repeated
from agentgym.methods.tasks.shuffled import shuffled
from agentgym.seams import ConfigError, FloatArray, Needs, RecipeInfo, Share, Task, Tree, derive_fraction

_NONE, _SOME, _ALL = range(3)


class _Chains(TypedDict):
    """A Markov chain for each task that has been played, with the one that was played last at the end."""

    tasks: list[str]
    counts: list[list[list[float]]]  # [task, to, from]
    beliefs: list[list[float]]  # [task, state]


@dataclass
class DPS:
    """Dynamics-predictive sampling plays the tasks whose next group is likeliest to hold a success and a failure.

        played, in state y:  x[y] = P[y] * b / sum(P[y] * b), and the other rows of x are 0;  b = onehot(y)
        not played:          x = 0;  b = P b
        both:                C = decay * C + (1 - decay) * prior + x

    A task's state is whether none, some or all of its group succeed. C counts its moves to each state from each state,
    P is C with columns that sum to 1, and b is the belief about its last state. P b predicts the next one.

    Source: the repository maoyixiu/DPS.

    Provenance: the authors' code.

    Checked against: the authors' code.

    Where we differ: ties are broken by the seed, and the number of tasks that are followed is bounded.

    Args:
        decay: The share of the counts that a step keeps. The authors use 0.7 for mathematics.
        prior: The count that each move starts with, and drifts back to.
        candidates: How many tasks are considered for each one that is played.
        remembered: The most tasks that are followed. The one that was played longest ago is forgotten first.
    """

    decay: Share = 0.5
    prior: PositiveFloat = 1.0
    candidates: PositiveInt = 32
    remembered: PositiveInt = 10_000
    state: _Chains = field(default_factory=lambda: _Chains(tasks=[], counts=[], beliefs=[]), init=False)

    @property
    def needs(self) -> Needs:
        return Needs(state=True, observe=self.observe, check_recipe=_check_recipe)

    def __call__(self, tasks: Sequence[Task], count: int, step: int, seed: int) -> list[Task]:
        candidates = distinct(shuffled(tasks, min(self.candidates * count, len(tasks)), step, seed))
        mixed = self.predictions([task.id for task in candidates])[:, _SOME].round(12)  # so that ties stay ties
        tickets = [derive_fraction(seed, step, task.id) for task in candidates]
        order = np.lexsort((np.array(tickets), -mixed))
        return repeated([candidates[index] for index in order], count)

    def predictions(self, ids: Sequence[str]) -> FloatArray:
        """For each task, the chances that none, some and all of its next group succeed."""
        counts, beliefs = self._chains(ids)
        return _next_beliefs(counts, beliefs)

    def observe(self, trees: Sequence[Tree]) -> None:
        outcomes: dict[str, list[bool]] = defaultdict(list)
        for tree in trees:
            for episode in tree.scored:
                outcomes[tree.task].append(episode.success)
        ids = [id for id in self.state["tasks"] if id not in outcomes] + list(outcomes)
        ids = ids[-self.remembered :]
        counts, beliefs = self._chains(ids)
        transitions = _transitions(counts)
        new_beliefs = _next_beliefs(counts, beliefs)
        moves = np.zeros_like(counts)
        for index, id in enumerate(ids):
            if id in outcomes:
                seen = _state_of(outcomes[id])
                origins = transitions[index, seen] * beliefs[index]
                moves[index, seen] = origins / origins.sum()
                new_beliefs[index] = np.eye(3)[seen]
        counts = self.decay * counts + (1 - self.decay) * self.prior + moves
        self.state = _Chains(tasks=ids, counts=counts.tolist(), beliefs=new_beliefs.tolist())

    def _chains(self, ids: Sequence[str]) -> tuple[FloatArray, FloatArray]:
        """The counts and beliefs of some tasks. Those of a task that has never been played stay as they start."""
        places = {id: place for place, id in enumerate(self.state["tasks"])}
        counts = np.full((len(ids), 3, 3), float(self.prior))
        beliefs = np.full((len(ids), 3), 1 / 3)
        for index, id in enumerate(ids):
            if id in places:
                counts[index] = self.state["counts"][places[id]]
                beliefs[index] = self.state["beliefs"][places[id]]
        return counts, beliefs


def _state_of(successes: Sequence[bool]) -> int:
    if all(successes):
        return _ALL
    return _SOME if any(successes) else _NONE


def _transitions(counts: FloatArray) -> FloatArray:
    transitions: FloatArray = counts / counts.sum(axis=1, keepdims=True)
    return transitions


def _next_beliefs(counts: FloatArray, beliefs: FloatArray) -> FloatArray:
    predicted: FloatArray = np.einsum("tij,tj->ti", _transitions(counts), beliefs)
    return predicted


def _check_recipe(recipe: RecipeInfo) -> None:
    if recipe.group_size == 1:
        raise ConfigError("dps looks for tasks whose episodes differ, and each task has one. Raise sampler.samples.")
