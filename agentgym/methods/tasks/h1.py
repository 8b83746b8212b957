import itertools
import random
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import PositiveInt

from agentgym.core.parts import by_part
from agentgym.core.replies import last_boxed
from agentgym.methods.tasks.order import in_epochs
from agentgym.seams import ConfigError, Message, Needs, RunContext, Task, derive_seed

# Digits that stand alone, and are no part of a word, a decimal, a fraction, a time, a power or a range.
_WHOLE_NUMBER = re.compile(r"(?<![\w.,/:^{-])(?:0|[1-9][0-9]{0,14})(?![\w/^}-]|[.,:][0-9])")
_DIGITS = re.compile(r"[0-9]+")
_WHOLE_ANSWER = re.compile(r"(-?[0-9]{1,15})(?:\.0*)?")


class _Problem(NamedTuple):
    task: Task
    answer: int
    inputs: list[str]
    """The numbers of its prompt that a variable can stand for."""


@dataclass
class H1:
    """h1 chains problems into ever longer ones, in which each answer is an input of the next problem.

        h = 1 + int(longest * t / T)
        x = (the answer to the problem before) + c,  with c = v - that answer

    A chain has h problems, once t of the stage's T steps have been taken. In each problem after the first, the variable
    x takes the place of a number v, so every answer stays true. Only the last answer is rewarded. A task can be chained
    if its `answer` is a whole number, and its prompt has a whole number that occurs once. If it has a worked solution,
    in `solution` or before "####" in `answer`, that number must occur there too.

    Source: ICML 2026, OpenReview 3BW15kSPfN.

    Provenance: third-party notes.

    Checked against: cases worked out from those notes.

    Where we differ: the map from an answer to an input is ours, and so are the stages of equal length and their number.
    A model may guess v. Evaluation plays the held-out problems one at a time.

    Args:
        longest: The number of problems in a chain of the last stage.
    """

    longest: PositiveInt = 5

    def __post_init__(self) -> None:
        self._problems: list[_Problem] = []

    @property
    def needs(self) -> Needs:
        return Needs(check_tasks=self._check_tasks)

    def __call__(self, tasks: Sequence[Task], count: int, step: int, seed: int, run: RunContext) -> list[Task]:
        length = 1 + self.longest * max(run.step - 1, 0) // run.steps
        if length == 1:
            return in_epochs(tasks, range((step - 1) * count, step * count), seed)
        self._problems = self._problems or _chainable(tasks)
        rng = random.Random(derive_seed(seed, step))
        return [_chain(rng.sample(self._problems, length), seed) for _ in range(count)]

    def _check_tasks(self, tasks: Sequence[Task]) -> None:
        if by_part(tasks):
            raise ConfigError("h1 makes tasks for one environment, and cannot be used with a mix. Set env to one part.")
        found = len(_chainable(tasks))
        if found < self.longest:
            raise ConfigError(
                f"h1 chains {self.longest} tasks, and only {found} have a whole number as `answer` and another in "
                "their prompt. Use word problems, such as GSM8K's, or lower task_sampler.longest."
            )


def _chainable(tasks: Sequence[Task]) -> list[_Problem]:
    problems = []
    for task in tasks:
        working, _, ending = str(task.get("answer", "")).rpartition("####")
        answer = _WHOLE_ANSWER.fullmatch((last_boxed(ending) or ending).strip().replace(",", ""))
        used = _DIGITS.findall(working or str(task.get("solution") or ""))
        occurrences = Counter(_DIGITS.findall(task.prompt))
        single = [number for number in _WHOLE_NUMBER.findall(task.prompt) if occurrences[number] == 1]
        inputs = [number for number in single if number in used or not used]
        if answer and inputs and not task.images:
            problems.append(_Problem(task, int(answer[1]), inputs))
    return problems


def _chain(problems: Sequence[_Problem], seed: int) -> Task:
    """One task with the fields of the last problem, by which the environment grades it."""
    paragraphs = [f"Problem 1. {problems[0].task.prompt}"]
    for number, (before, problem) in enumerate(itertools.pairwise(problems), 2):
        value = random.Random(derive_seed(seed, problem.task.id)).choice(problem.inputs)
        offset = int(value) - before.answer
        change = f"plus {offset}" if offset >= 0 else f"minus {-offset}"
        text = re.sub(rf"(?<![0-9]){value}(?![0-9])", f"N{number}", problem.task.prompt)
        paragraphs.append(f"Problem {number}. Let N{number} be the answer to problem {number - 1}, {change}. {text}")
    paragraphs.append(f"Solve the problems in order. Your final answer is the answer to problem {len(problems)}.")
    prompt = "\n\n".join(paragraphs)
    last = problems[-1].task
    fields = {name: prompt if name in ("prompt", "question") else value for name, value in last.items()}
    id = "chain:" + "+".join(problem.task.id for problem in problems)
    return Task(id, [*last.history, Message("user", prompt)], fields)
