"""Measures how often the policy succeeds at some tasks, for the task samplers that choose by that."""

from collections.abc import Sequence
from statistics import fmean

from agentgym.seams import RunContext, Task


async def success_rates(run: RunContext, tasks: Sequence[Task], samples: int, seed: int) -> dict[str, float]:
    """The rate of each task by its id. A task whose episodes all had errors is left out."""
    trees = await run.play(tasks, samples, seed=seed)
    return {tree.task: fmean(episode.success for episode in tree.scored) for tree in trees if tree.scored}
