from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from agentgym.methods.tasks.order import in_epochs
from agentgym.seams import ConfigError, ModelOption, Needs, Task, Tree, gather

_RATED_TOGETHER = 64


def mpo_pairs(trees: Sequence[Tree], *, threshold: float = 1.0) -> list[bool]:
    """MPO keeps for DPO the pairs that a reward model tells well apart.

        keep a task if s of its best episode - s of its worst >= threshold

    s is the score that the reward `reward_model` leaves when its weight is 0. The preset `mpo` trains that model on the
    pairs, runs DPO on those that this keeps, and then runs PPO against the model on the prompts of the others.

    Source: arXiv 2403.19443.

    Provenance: the abstract, with constants of ours.

    Checked against: cases worked out from the specification.

    Where we differ: the threshold is ours. A pair that the model puts in the wrong order counts as a hard one.

    Args:
        threshold: The smallest gap of an easy pair. Give `mpo_tasks` the same.
    """

    def gap(tree: Tree) -> float:
        if not all("reward_model" in episode.scores for episode in tree.episodes):
            raise ConfigError('"mpo_pairs" reads a reward model\'s scores. Set rewards.reward_model.weight=0.')
        ranked = sorted(tree.episodes, key=lambda episode: episode.reward)
        return ranked[-1].scores["reward_model"] - ranked[0].scores["reward_model"]

    return [gap(tree) >= threshold for tree in trees]


@dataclass
class MPOTasks:
    """MPO plays the prompts of the pairs that a reward model does not tell well apart.

        play a task if s of its "chosen" - s of its "rejected" < threshold

    s is the reward model's number. The environment's tasks must be the rows of the pair file, with those two fields.
    They are all rated once, and the hard ones are then played in shuffled epochs.

    Source: arXiv 2403.19443.

    Provenance: the abstract, with constants of ours.

    Checked against: cases worked out from the specification.

    Where we differ: the threshold is ours.

    Args:
        model: The reward model.
        threshold: The smallest gap of an easy pair. Give `mpo_pairs` the same.
    """

    model: ModelOption = "reward"
    threshold: float = 1.0
    state: list[str] = field(default_factory=list, init=False)
    """The ids of the hard tasks."""

    @property
    def needs(self) -> Needs:
        return Needs(state=True, check_tasks=_check_tasks)

    async def __call__(self, tasks: Sequence[Task], count: int, step: int, seed: int) -> list[Task]:
        if not self.state:
            gaps: list[float] = []
            for start in range(0, len(tasks), _RATED_TOGETHER):
                gaps += await gather([self._gap(task) for task in tasks[start : start + _RATED_TOGETHER]])
            self.state = [task.id for task, gap in zip(tasks, gaps, strict=True) if gap < self.threshold]
        if not self.state:
            raise ConfigError(f"No pair has a gap below {self.threshold}. Raise task_sampler.threshold.")
        hard = set(self.state)
        return in_epochs([task for task in tasks if task.id in hard], range((step - 1) * count, step * count), seed)

    async def _gap(self, task: Task) -> float:
        chosen, rejected = await gather([self.model.scalar(_conversation(task, side)) for side in _SIDES])
        return float(chosen - rejected)


_SIDES = ("chosen", "rejected")


def _conversation(task: Task, side: str) -> list[Any]:
    """A side is a reply's text, the messages after the prompt, or a whole conversation."""
    said = [{"role": "assistant", "content": task[side]}] if isinstance(task[side], str) else list(task[side])
    if said[0]["role"] != "assistant":
        return said
    return [*task.history, {"role": "user", "content": task.prompt}, *said]


def _check_tasks(tasks: Sequence[Task]) -> None:
    for task in tasks:
        if not all(task.get(side) for side in _SIDES):
            raise ConfigError(
                f'"mpo_tasks" rates each task\'s "chosen" and "rejected", and the task "{task.id}" lacks one. '
                "Give the environment the pair file as its tasks."
            )
