from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from pydantic import PositiveInt

from agentgym.methods.tasks.shuffled import shuffled
from agentgym.seams import ConfigError, Needs, Task, Tree

_SUFFIX = "+replayed"  # a task with other fields needs another id


@dataclass
class CodeA1:
    """Code-A1 trains a coder against a tester, and keeps a book of the tests that the coder has failed.

        count  = count + failures - passes
        coder:   R = mean(pass rate on the new tests, pass rate on the replayed tests)
        tester:  R = (valid + attack) / 2
        valid  = max(0, min(valid tests, K - invalid tests) / K)
        attack = (fail - fail rate on the replayed tests + 1) / 2

    Each task has a book, which forgets a test whose count falls to 0 and replays those with the highest counts. K is
    the number of tests that are asked for, and fail is the number of failed new tests over K. A pass rate with no tests
    is left out. attack is fail if the book is empty, and 0 with no valid new test. Both earn 0 if the code does not
    run. This task sampler keeps the books, and `CodeDuel-v0` pays the rewards. A test is valid if the task's reference
    solution passes it. The preset gives the tester weights of its own, since one model in both seats could collude.

    Source: arXiv 2603.15611.

    Provenance: the authors' code.

    Checked against: cases worked out from a description of that code.

    Where we differ: a test compares one call with a literal, a repeated call is invalid, and only the first K valid
    tests are run. A coder that meets no test earns 0. A book changes once after each step. The prompts and
    `book_size` are ours.

    Args:
        replayed: How many of a book's tests are replayed.
        book_size: The most tests in a book. Those with the lowest counts go first.
    """

    replayed: PositiveInt = 8
    book_size: PositiveInt = 64
    state: dict[str, dict[str, int]] = field(init=False, default_factory=dict)

    @property
    def needs(self) -> Needs:
        return Needs(state=True, observe=self._observe, check_tasks=_check_tasks)

    def __call__(self, tasks: Sequence[Task], count: int, step: int, seed: int) -> list[Task]:
        return [self._with_book(task) for task in shuffled(tasks, count, step, seed)]

    def _with_book(self, task: Task) -> Task:
        tests = _most_failed(self.state.get(task.id, {}), self.replayed)
        return Task(task.id + _SUFFIX, task.prompt, {**task, "replayed_tests": tests}) if tests else task

    def _observe(self, trees: Sequence[Tree]) -> None:
        changes: dict[str, Counter[str]] = defaultdict(Counter)
        for tree in trees:
            for turn in {turn for episode in tree.scored if not episode.replayed for turn in episode.turns}:
                for test, passed in turn.notes.get("tests", {}).items():
                    changes[tree.task.removesuffix(_SUFFIX)][test] += -1 if passed else 1
        for task, change in changes.items():
            counts = Counter(self.state.pop(task, {})) + change  # a sum of Counters drops what is not above 0
            if counts:
                self.state[task] = {test: counts[test] for test in _most_failed(counts, self.book_size)}


def _most_failed(book: dict[str, int], count: int) -> list[str]:
    return sorted(book, key=lambda test: (-book[test], test))[:count]


def _check_tasks(tasks: Sequence[Task]) -> None:
    if not all(task.get("seat") == "coder" for task in tasks):
        raise ConfigError(
            "code_a1 replays tests that this environment cannot run. Set env=CodeDuel-v0, and give env.data."
        )
