from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt

from agentgym.methods.tasks.order import weighted_parts
from agentgym.methods.turn_scores import sampled_tokens
from agentgym.methods.whole_episodes import episode_means, episode_sums
from agentgym.seams import Batch, Needs, RunContext, Task, Tree, derive_seed

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Kimi:
    """Kimi k1.5's policy gradient has no ratio and no clip, and a penalty on how far each episode has moved.

        loss = the mean over episodes of -A * sum(log(p)) + tau / 2 * sum(log(r))^2

    The sums are over an episode's sampled tokens. The penalty is 0 in a step's first update, so the preset makes two
    passes. It also resets the optimiser at each step, and adds `kimi_length` and `kimi_tasks`.

    Source: the report in the repository MoonshotAI/Kimi-k1.5.

    Provenance: the paper.

    Checked against: cases worked out from the specification.

    Where we differ: the paper gives no tau, so the default is ours, as are the two passes. We have no partial
    rollouts, which carry a long episode over into the next step.

    Args:
        tau: The factor on the penalty.
    """

    tau: NonNegativeFloat = 0.1

    @property
    def needs(self) -> Needs:
        return Needs(aggregation="seq-mean-token-sum")

    def __call__(self, batch: Batch) -> "Tensor":
        # A token's share of the squared sum is the sum times the mean.
        penalty = episode_sums(batch, batch.log_ratio) * episode_means(batch, batch.log_ratio)
        return -batch.advantages * batch.logp + self.tau / 2 * penalty[:, None]


def kimi_length(
    tree: Tree, run: RunContext, *, weight: NonNegativeFloat = 0.2, after_step: NonNegativeInt = 20
) -> Tree:
    """Kimi k1.5's length reward pays a group's short successes, and charges all its long episodes.

        l = 0.5 - (n - min(n)) / (max(n) - min(n))
        reward = weight * l for a success, and weight * min(l, 0) for a failure

    Here n is an episode's number of sampled tokens. If all lengths are equal, l is 0. An episode with no turn gets 0
    and does not count.

    Source: the report in the repository MoonshotAI/Kimi-k1.5.

    Provenance: the paper.

    Checked against: cases worked out from the specification.

    Where we differ: the paper gives neither the weight nor the length of the first phase, so both defaults are ours.

    Args:
        weight: The factor on l.
        after_step: There is no length reward up to this step.
    """
    played = [episode for episode in tree.episodes if episode.turns]
    lengths = {episode: sum(map(sampled_tokens, episode.turns)) for episode in played}
    shortest = min(lengths.values(), default=0)
    span = max(lengths.values(), default=0) - shortest
    rewards = dict.fromkeys(tree.episodes, 0.0)
    if span and run.step > after_step:
        for episode, length in lengths.items():
            brevity = 0.5 - (length - shortest) / span
            rewards[episode] = brevity if episode.success else min(brevity, 0.0)
    return tree.with_rewards("kimi_length", [rewards[episode] for episode in tree.episodes], weight)


def kimi_tasks(
    tasks: Sequence[Task],
    count: int,
    step: int,
    seed: int,
    run: RunContext,
    *,
    floor: Annotated[float, Field(gt=0, le=1)] = 0.05,
) -> list[Task]:
    """Kimi k1.5 draws the tasks that fail most often.

        the chance of a task is in proportion to max(1 - its success rate so far, floor)

    A task that has not been played has the rate 0. A step's tasks all differ, if there are enough. In a mix, a task's
    chance is also in proportion to its part's weight over its part's size.

    Source: the report in the repository MoonshotAI/Kimi-k1.5.

    Provenance: the paper.

    Checked against: cases worked out from the specification.

    Where we differ: the floor is ours. Without it, a task that was always solved would never return.

    Args:
        floor: The smallest weight of a task.
    """
    priors = [(task, task.weight / len(part)) for part in weighted_parts(tasks).values() for task in part]
    candidates: Sequence[tuple[Task, float]] = priors or [(task, 1.0) for task in tasks]
    weights = np.zeros(len(candidates))
    for index, (task, prior) in enumerate(candidates):
        known = run.memory[task.id]
        weights[index] = prior * max(1 - known.successes / max(known.plays, 1), floor)
    generator = np.random.default_rng(derive_seed(seed, "kimi", step))
    drawn = generator.choice(len(weights), count, replace=count > len(weights), p=weights / weights.sum())
    return [candidates[index][0] for index in drawn]
