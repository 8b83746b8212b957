import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field, PositiveInt

from agentgym.methods.tasks.order import at_most, in_epochs
from agentgym.methods.tasks.surveys import success_rates
from agentgym.seams import ConfigError, InfrastructureError, Needs, RecipeInfo, RunContext, Task

_log = logging.getLogger("agentgym")


@dataclass
class Pairing:
    """Positive-negative pairing trains on a task that rarely succeeds together with one that rarely fails.

        hard:  1 / G <= rate <= rare / G
        easy:  1 - rare / G <= rate <= 1 - 1 / G

    The rates are measured once, before the first step, with G = `samples` episodes of each task. Half of every step
    then comes from the hard tasks that were chosen, and half from the easy ones.

    Source: arXiv 2602.03452.

    Provenance: third-party notes.

    Checked against: cases worked out from those notes.

    Where we differ: the value of `rare`, the range for the hard task and the size of the survey are ours. If no task is
    in a range, we take the nearest and warn. The paper relabels its two rewards as +1 and -lambda. We do not, since
    standardising a group undoes that.

    Args:
        pairs: How many tasks of each kind are chosen. The paper trains on one of each.
        rare: The most episodes of a survey's group that may be the exception.
        survey: How many tasks the survey plays.
        samples: The episodes for each of those.
    """

    pairs: PositiveInt = 1
    rare: PositiveInt = 2
    survey: Annotated[int, Field(ge=2)] = 256
    samples: PositiveInt = 8
    state: dict[str, list[str]] = field(default_factory=dict, init=False)
    """The ids of the "hard" and the "easy" tasks."""

    def __post_init__(self) -> None:
        if 2 * self.rare >= self.samples:
            raise ConfigError(
                f"{self.rare} of {self.samples} episodes is not rare. "
                "Lower task_sampler.rare, or raise task_sampler.samples."
            )

    @property
    def needs(self) -> Needs:
        return Needs(state=True, check_recipe=_check_recipe, check_tasks=self._check_tasks)

    async def __call__(self, tasks: Sequence[Task], count: int, step: int, seed: int, run: RunContext) -> list[Task]:
        if not self.state:
            rates = await success_rates(run, at_most(tasks, self.survey, seed), self.samples, seed)
            if len(rates) < 2 * self.pairs:
                raise InfrastructureError(f"The survey could play only {len(rates)} tasks without errors.")
            hard = self._rarest(rates, "succeed")
            easy = self._rarest({id: 1 - rate for id, rate in rates.items() if id not in hard}, "fail")
            self.state = {"hard": hard, "easy": easy}
        positions = range((step - 1) * count // 2, step * count // 2)
        hard_tasks = in_epochs([run.task(id) for id in self.state["hard"]], positions, seed)
        easy_tasks = in_epochs([run.task(id) for id in self.state["easy"]], positions, seed)
        return [task for pair in zip(hard_tasks, easy_tasks, strict=True) for task in pair]

    def _rarest(self, rates: Mapping[str, float], verb: str) -> list[str]:
        """The tasks in which the event is rare and does happen, or else those that come nearest."""

        def distance(id: str) -> float:
            count = round(rates[id] * self.samples, 6)
            return max(1 - count, count - self.rare, 0)

        chosen = sorted(rates, key=distance)[: self.pairs]
        if distance(chosen[-1]):
            _log.warning("Too few tasks %s rarely, so pairing takes the nearest. Raise task_sampler.survey.", verb)
        return chosen

    def _check_tasks(self, tasks: Sequence[Task]) -> None:
        surveyed = min(self.survey, len(tasks))
        if surveyed < 2 * self.pairs:
            raise ConfigError(
                f"{surveyed} tasks do not make {self.pairs} pairs. Lower task_sampler.pairs, or add tasks."
            )


def _check_recipe(recipe: RecipeInfo) -> None:
    if recipe.tasks_per_step % 2:
        raise ConfigError("pairing plays tasks in pairs. Make tasks_per_step even, such as 2.")
