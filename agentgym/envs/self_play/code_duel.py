"""`CodeDuel-v0`."""

import ast
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from agentgym.base.concurrency import run_sync
from agentgym.base.errors import ConfigError
from agentgym.base.validation import SandboxSeconds, validate, whole_number
from agentgym.core.messages import Action
from agentgym.core.tasks import Data, Layout, Task, load_laid_out
from agentgym.envs.code.problems import layout
from agentgym.envs.code.submissions import solution_in
from agentgym.envs.self_play.calls import has_literal_arguments, is_literal, parsed, results_of, same_value
from agentgym.gym.players.multiplayer import MultiplayerEnv
from agentgym.sandboxes.backends import choose_backend, make_sandbox
from agentgym.sandboxes.spec import SandboxEnded

_MAX_TEST_CHARS = 1000
_MAX_SHOWN_CHARS = 8000
_MOST_READ_PER_WANTED = 4


class _Test(NamedTuple):
    call: str
    expected: str

    def __str__(self) -> str:
        return f"assert {self.call} == {self.expected}"


def _duel(row: Task) -> Task:
    read_problem = layout(True).convert
    assert read_problem is not None
    task = read_problem(row)
    if not (task.get("names") and task["solution"]):
        raise ValueError("tests are checked against a reference function: give a row in the form of HumanEval or MBPP")
    return Task(task.id, task.prompt, {**task, "seat": "coder"})


_LAYOUT = Layout(layout(True).prompt_fields, _duel)


class CodeDuel(MultiplayerEnv):
    """A coder writes a function, and a tester who reads it writes tests, with the rewards of Code-A1.

    A task may have `replayed_tests`, which the code must pass too. The last turn's note `tests` says whether the code
    passed each valid test.

    Args:
        data: HumanEval or MBPP, or problems in their form. Each needs its reference solution.
        tests: How many tests the tester is to write.
        call_seconds: The CPU time for each test.
        sandbox: The back end: "auto", "bubblewrap", "docker" or "unsafe-subprocess".
        **options: The options of `MultiplayerEnv`. The default opponent is "solver", which gives the task's own tests.
    """

    seats = ("coder", "tester")

    def __init__(
        self,
        data: Data | None = None,
        *,
        heldout: float | Data | None = None,
        tests: int = 8,
        call_seconds: float = 1.0,
        sandbox: str = "auto",
        **options: Any,
    ) -> None:
        if data is None:
            raise ConfigError("CodeDuel-v0 needs problems. Give HumanEval or MBPP as --data (in a recipe: env.data).")
        if "players" not in options:
            options.setdefault("opponent", "solver")
        super().__init__(**options)
        self._wanted = validate("tests", tests, whole_number(1))
        self._call_seconds = validate("call_seconds", call_seconds, SandboxSeconds)
        choose_backend(sandbox, needs_docker=False)
        self._backend = sandbox
        self.tasks = load_laid_out(data, heldout, _LAYOUT)

    def begin(self) -> None:
        self._code = ""
        self.tell(f"{self.task.prompt}\n\nReply with the whole solution in one Python block.", to="coder")

    def move(self, reply: str) -> None:
        if self.to_move == "tester":
            self._grading = True
            try:
                self._settle(reply)
            finally:
                self._grading = False
            return
        self._code = solution_in(reply, self.task["prefix"], self.task["names"])
        self.to_move = "tester"
        self.tell(
            f"A coder was given this task.\n\n{self.task.prompt}\n\nThis is their code.\n\n"
            f"```python\n{self._code.strip()[:_MAX_SHOWN_CHARS]}\n```\n\n"
            f"Write {self._wanted} different tests that a right solution passes and this code may fail. Put each on a "
            f"line of its own as `assert {self.task['names'][0]}(ARGUMENTS) == VALUE`, with literals only.",
            to="tester",
        )

    def _settle(self, reply: str) -> None:
        lines = [line.strip() for line in reply.splitlines() if line.strip().startswith("assert ")]
        lines = lines[: _MOST_READ_PER_WANTED * self._wanted]
        readable = self._tests_in(lines)
        by_reference = self._run(f"{self.task['support']}\n{self.task['solution']}", readable)
        valid = [test for test in readable if by_reference[test]]
        new = valid[: self._wanted]
        replayed = self._tests_in(self.task.get("replayed_tests", ()))
        loads = [_Test(f"callable({name})", "True") for name in self.task["names"]]
        passed = self._run_submission([*loads, *new, *replayed])
        if not all(passed[test] for test in loads):
            self.tell("The code does not run, or does not define the function.")
            self.end({"coder": 0.0, "tester": 0.0}, winners=[])
            return
        on_new = [passed[test] for test in new]
        on_replayed = [passed[test] for test in replayed]
        pass_rates = [statistics.fmean(results) for results in (on_new, on_replayed) if results]
        coder = statistics.fmean(pass_rates) if pass_rates else 0.0
        validity = max(0.0, min(len(valid), self._wanted - (len(lines) - len(valid))) / self._wanted)
        tester = (validity + self._attack(on_new, on_replayed)) / 2
        self.note_turn(tests={str(test): passed[test] for test in [*new, *replayed]})
        self.tell(f"The code passes {sum(on_new)} of {len(new)} valid new tests.")
        succeeded = {"coder": coder == 1, "tester": not all(on_new)}
        self.end({"coder": coder, "tester": tester}, winners=[seat for seat in self.seats if succeeded[seat]])

    def _attack(self, on_new: Sequence[bool], on_replayed: Sequence[bool]) -> float:
        if not on_new:
            return 0.0
        fail = on_new.count(False) / self._wanted
        if not on_replayed:
            return fail
        return (fail - on_replayed.count(False) / len(on_replayed) + 1) / 2

    def _run_submission(self, tests: Sequence[_Test]) -> Mapping[_Test, bool]:
        # The prompt goes first, so that a body alone completes it and a whole function replaces it.
        code = f"{self.task['prefix']}\n{self._code}"
        if not (self._code.strip() and parsed(code) and all(name in code for name in self.task["names"])):
            return dict.fromkeys(tests, False)
        return self._run(code, tests)

    def _run(self, code: str, tests: Sequence[_Test]) -> Mapping[_Test, bool]:
        """Whether the code passes each test, in a sandbox of its own."""

        async def results() -> list[str]:
            try:
                async with make_sandbox(self._backend) as sandbox:
                    return await results_of(sandbox, code, [test.call for test in tests], self._call_seconds)
            except SandboxEnded:
                return [""] * len(tests)

        returned = run_sync(results()) if tests else []
        return {test: same_value(value, test.expected) for test, value in zip(tests, returned, strict=True)}

    def _tests_in(self, lines: Sequence[str]) -> list[_Test]:
        """The lines that compare a call of the task's function with a literal. A call counts only once."""
        tests: dict[str, _Test] = {}
        for line in lines:
            match parsed(line) if len(line) <= _MAX_TEST_CHARS else None:
                case ast.Module(body=[ast.Assert(ast.Compare(ast.Call(ast.Name(name)) as call, [ast.Eq()], [value]))]):
                    if name in self.task["names"] and has_literal_arguments(call) and _is_literal(value):
                        tests.setdefault(ast.unparse(call), _Test(ast.unparse(call), ast.unparse(value)))
        return list(tests.values())

    def oracle(self) -> Action:
        if self.to_move == "coder":
            return f"```python\n{self.task['solution']}\n```"
        own_tests = parsed(self.task["tests"]) or ast.Module([], [])
        lines = [ast.unparse(node) for node in ast.walk(own_tests) if isinstance(node, ast.Assert)]
        lines = [line.replace("candidate(", f"{self.task['names'][0]}(") for line in lines]  # HumanEval's name for it
        return "\n".join(map(str, self._tests_in(lines)[: self._wanted]))

    def random_action(self, rng: np.random.Generator) -> Action:
        name = self.task["names"][0]
        if self.to_move == "coder":
            return f"def {name}(*arguments):\n    return {rng.integers(100, 1000)}"
        return f"assert {name}({rng.integers(10)}) == {rng.integers(10)}"


def _is_literal(node: ast.expr) -> bool:
    try:
        return is_literal(ast.unparse(node))
    except RecursionError:
        return False
