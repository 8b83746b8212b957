"""Rollout samplers: which episodes of a task to play, and where they branch."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from agentgym.core.tree import Episode
from agentgym.rollout.episodes import TaskRunner
from agentgym.rollout.samplers.chain import ChainSampler
from agentgym.rollout.samplers.cleaner import Cleaner
from agentgym.rollout.samplers.eptree import EPTree
from agentgym.rollout.samplers.guided import Guided
from agentgym.rollout.samplers.tree import TreeSampler

__all__ = ["SAMPLERS", "ChainSampler", "Sampler", "TreeSampler"]


class Sampler(Protocol):
    """It may declare `forks = True`, and the `size` of its groups, so that a run that cannot work is refused."""

    async def __call__(self, runner: TaskRunner) -> Sequence[Episode]: ...


SAMPLERS: dict[str, Callable[..., Any]] = {
    "chain": ChainSampler,
    "tree": TreeSampler,
    "eptree": EPTree,
    "guided": Guided,
    "cleaner": Cleaner,
}
