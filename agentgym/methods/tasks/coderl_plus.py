import json
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

from pydantic import PositiveInt

from agentgym.methods.tasks.shuffled import shuffled
from agentgym.seams import Assignment, ConfigError, Needs, Share, Task, Tree, derive_seed


class _Traces(TypedDict):
    stored: list[dict[str, Any]]  # the newest are at the end
    latest: int  # how many of them the last step made


@dataclass
class CodeRLPlus:
    """CodeRL+ turns the policy's failed programs into tasks in which it predicts what they do.

        R = 0.1 + 0.9 * (items right) / (1 + variables asked)

    With `trace_failures`, `Code-v0` runs a failed program on a test's input, and records its output and the last values
    of up to three variables. Those are the items of a task for `PredictExecution-v0`, which pays R. The tasks are drawn
    from the last step's programs, or from all the stored ones if those are too few. A step's `success_rate` and
    `reward` cover both kinds of task, and evaluation covers only the writing of programs.

    Source: arXiv 2510.18471.

    Provenance: the authors' code.

    Checked against: the authors' code, for the reward.

    Where we differ: the prompt is ours. A program that raises an error, or whose two runs differ, makes no task. For a
    function, the variables are its own at the end of the first test's call.

    Args:
        share: The share of a step's tasks that ask for a prediction, once there are enough programs.
        store: The most programs that are kept.
    """

    share: Share = 0.4
    store: PositiveInt = 20_000
    state: _Traces = field(default_factory=lambda: _Traces(stored=[], latest=0), init=False)

    @property
    def needs(self) -> Needs:
        return Needs(state=True, observe=self.observe, check_tasks=_check_tasks)

    def __call__(self, tasks: Sequence[Task], count: int, step: int, seed: int) -> list[Task | Assignment]:
        stored = self.state["stored"]
        wanted = min(round(self.share * count), count - 1)  # without a task to program, no new trace would come
        latest = stored[len(stored) - self.state["latest"] :]
        pool = latest if len(latest) >= wanted else stored
        drawn = random.Random(derive_seed(seed, step)).sample(pool, min(wanted, len(pool)))
        predictions = [Assignment(Task(_id(trace), fields=trace), env="PredictExecution-v0") for trace in drawn]
        return [*shuffled(tasks, count, step, seed)[: count - len(drawn)], *predictions]

    def observe(self, trees: Sequence[Tree]) -> None:
        new: dict[str, dict[str, Any]] = {}
        for tree in trees:
            for episode in tree.scored:
                if episode.success or episode.ending != "terminated":
                    continue
                notes = episode.turns[-1].notes
                if tree.env == "Code-v0" and "trace" not in notes:
                    raise ConfigError("coderl_plus needs to know what failed programs do. Set env.trace_failures=true.")
                if trace := notes.get("trace"):
                    new[_id(trace)] = trace
        programs = {(trace["code"], trace["stdin"]) for trace in new.values()}
        older = [trace for trace in self.state["stored"] if (trace["code"], trace["stdin"]) not in programs]
        self.state = _Traces(stored=[*older, *new.values()][-self.store :], latest=min(len(new), self.store))


def _id(trace: Mapping[str, Any]) -> str:
    return f"trace-{derive_seed(json.dumps([trace['code'], trace['stdin']])):x}"


def _check_tasks(tasks: Sequence[Task]) -> None:
    if not any("tests" in task or "cases" in task for task in tasks):
        raise ConfigError("coderl_plus learns from programs that fail their tests. Set env=Code-v0.")
