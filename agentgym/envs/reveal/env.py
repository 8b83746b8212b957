"""`ReVeal-v0`."""

import contextlib
from collections.abc import Sequence
from typing import Any, Literal

from agentgym.base.errors import ConfigError
from agentgym.base.validation import SandboxSeconds, validate, whole_number
from agentgym.core.messages import Action, Message
from agentgym.core.tasks import Data, Task, load_laid_out
from agentgym.envs.code.grading import all_tests, as_module, passes_tests
from agentgym.envs.code.problems import layout
from agentgym.envs.code.submissions import code_blocks, solution_in
from agentgym.envs.reveal.cases import MAX_CASES, Case, Verdict, cases_in, run_cases, single_tests
from agentgym.envs.sandbox_env import SandboxEnv
from agentgym.gym.env import Info, Step
from agentgym.sandboxes.spec import SandboxEnded

_FULL_MARKS = 5.0
_Filter = Literal["train", "always", "never"]


class ReVeal(SandboxEnv):
    """Turns alternate between writing a function and writing tests for it, whose results the agent then reads.

        p = 5 * the share of the hidden tests that a program passes
        outcome = p of the last program + (1 if every reply had a code block, and otherwise -1)

    A turn that writes code has the note `generation`, which is its p minus the one before. A turn that writes tests has
    the note `verification`, which is the share of them that the reference passes. The advantage "reveal" reads both.
    The design follows third-party notes on ReVeal (arXiv 2506.11442). The form of the replies is our own.

    Args:
        data: HumanEval or either MBPP file, with the reference solutions.
        rounds: The most programs that the agent writes. The episode ends sooner if a program passes its tests.
        min_tests: Fewer different tests than this earn only a part of `verification`.
        filter_tests: On which tasks a test is run only if the reference passes it: "train", "always" or "never".
        grade_time_limit: Seconds for one set of tests.
    """

    system_prompt = (
        "Solve the task in Python. Write the whole solution in a code block. You will then be asked to test it, and "
        "can improve it if a test fails."
    )
    _grades_at_turn_limit = True

    def __init__(
        self,
        data: Data | None = None,
        *,
        heldout: float | Data | None = None,
        rounds: int = 3,
        min_tests: int = 3,
        filter_tests: _Filter = "train",
        grade_time_limit: float = 10.0,
        **options: Any,
    ) -> None:
        if data is None:
            raise ConfigError("ReVeal-v0 needs problems. Give HumanEval or MBPP as --data (in a recipe: env.data).")
        self._rounds = validate("rounds", rounds, whole_number(1))
        options.setdefault("max_turns", 2 * self._rounds)
        super().__init__(**options)
        self._min_tests = validate("min_tests", min_tests, whole_number(1, MAX_CASES))
        self._filter_tests = validate("filter_tests", filter_tests, _Filter)
        self.grade_time_limit = validate("grade_time_limit", grade_time_limit, SandboxSeconds)
        self.tasks = load_laid_out(data, heldout, layout(True))
        for task in self.tasks:
            if "cases" in task:
                raise ConfigError(f"Task {task.id} reads stdin, and ReVeal-v0 tests only functions. Use Code-v0.")
            if not task["solution"]:
                raise ConfigError(f"Task {task.id} has no reference solution to judge tests by. Add one, or drop it.")

    def setup(self, task: Task) -> None:
        self._program = ""
        self._pass_rate = 0.0
        self._well_formed = True
        self._notes: dict[str, float] = {}

    async def astep(self, action: Action) -> Step:
        """There are no tools, so only the text of an action counts."""
        observation, reward, terminated, truncated, info = await super().astep(Message.from_action(action).content)
        return observation, reward, terminated, truncated, info | {"turn_notes": self._notes}

    async def _take_text(self, text: str) -> list[Message]:
        self._well_formed &= bool(code_blocks(text))
        reply = await (self._take_code(text) if self._turn % 2 else self._take_tests(text))
        return [Message("user", reply)]

    async def _take_code(self, text: str) -> str:
        before = self._pass_rate
        has_code = bool(code_blocks(text))
        if has_code:
            self._program = solution_in(text, self.task["prefix"], self.task["names"])
            self._pass_rate = await self._hidden_pass_rate()
        self._notes = {"generation": _FULL_MARKS * (self._pass_rate - before)}
        request = (
            f"Write {self._min_tests} to {MAX_CASES} different tests in a code block. Each must have the form "
            f"`assert {self.task['names'][0]}(...) == ...`, with only literal values."
        )
        return request if has_code else f"There was no code block, so the solution is unchanged. {request}"

    async def _hidden_pass_rate(self) -> float:
        tests = all_tests(self.task)
        if await self._passes(tests, self.grade_time_limit):
            return 1.0
        singles = single_tests(tests)
        if len(singles) < 2:
            return 0.0
        passed = sum([await self._passes(single, self.grade_time_limit / 2) for single in singles])
        return min(passed, len(singles) - 1) / len(singles)  # they failed together, so at least one counts as failed

    async def _passes(self, tests: str, seconds: float) -> bool:
        with contextlib.suppress(SandboxEnded):
            async with self.fresh_sandbox() as sandbox:
                return await passes_tests(sandbox, self.task, self._program, tests, seconds)
        return False

    async def _take_tests(self, text: str) -> str:
        written = cases_in("\n".join(code_blocks(text)), self.task["names"])
        by_reference = await self._try(self.task["solution"], written)
        valid = [case for case, verdict in zip(written, by_reference, strict=True) if verdict.passed]
        self._notes = {"verification": len(valid) / max(len(written), self._min_tests)}
        cases = valid if self._filter_tests in ("always", self.task.split) else written
        verdicts = await self._try(self._program, cases)
        lines = [
            f"{'Passed' if verdict.passed else 'Failed'}: {case.call} should be {case.expected}, and "
            f"{verdict.what_happened}."
            for case, verdict in zip(cases, verdicts, strict=True)
        ] or ["No test was run."]
        all_passed = bool(verdicts) and all(verdict.passed for verdict in verdicts)
        if all_passed or self._turn == 2 * self._rounds:
            self.finish()
        else:
            lines.append("Write the whole solution again in a code block.")
        return "\n".join(lines)

    async def _try(self, code: str, cases: Sequence[Case]) -> list[Verdict]:
        """Each program has a sandbox of its own, so the agent's never meets the reference or a hidden test."""
        if not cases:
            return []
        with contextlib.suppress(SandboxEnded):
            async with self.fresh_sandbox() as sandbox:
                return await run_cases(sandbox, as_module(self.task, code), cases, self.grade_time_limit)
        return [Verdict(False, "the program destroyed its sandbox")] * len(cases)

    def grade(self, answer: str) -> dict[str, float]:
        return {"tests": _FULL_MARKS * self._pass_rate, "format": 1.0 if self._well_formed else -1.0}

    async def _outcome(self, answer: str) -> Info:
        """Good form alone earns 1, so the size of the outcome does not say whether the task was solved."""
        outcome = await super()._outcome(answer)
        return outcome if self._setup.success else outcome | {"success": self._pass_rate == 1}

    def oracle(self) -> Action:
        """The reference solution, and then those of the hidden tests that have the form that is asked for."""
        if self._turn % 2 == 0:
            return f"```python\n{self.task['solution']}\n```"
        names = self.task["names"]
        cases = cases_in(all_tests(self.task).replace("assert candidate(", f"assert {names[0]}("), names)
        return "\n".join(["```python", *(f"assert {case.call} == {case.expected}" for case in cases), "```"])
