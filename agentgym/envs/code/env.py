"""`Code-v0`."""

import json
import re
from typing import Any

from agentgym.base.errors import ConfigError, InfrastructureError
from agentgym.base.validation import SandboxSeconds, Switch, validate
from agentgym.core.messages import Action, ToolCall
from agentgym.core.tasks import Data, load_laid_out
from agentgym.envs.code.guest import judge
from agentgym.envs.code.outputs import same_output
from agentgym.envs.code.problems import layout
from agentgym.envs.code.submissions import solution_in
from agentgym.envs.code.tracing import trace
from agentgym.envs.sandbox_env import SandboxEnv, shown
from agentgym.gym.env import Step
from agentgym.gym.tools import tool
from agentgym.sandboxes import guest
from agentgym.sandboxes.sandbox import Sandbox

_FUTURE_IMPORT = re.compile(r"^from __future__ import [\w, ]+$", re.MULTILINE)
_MAX_PRINTED_BYTES = 16 << 20


def _with_length(value: object) -> bytes:
    """A JSON value after its length in 12 digits, as the judge reads it."""
    data = json.dumps(value).encode()
    return b"%012d%s" % (len(data), data)


class Code(SandboxEnv):
    """Try code in a Python session, then submit it to hidden tests.

    Args:
        data: HumanEval, either MBPP file, or stdin/stdout problems.
        grade_time_limit: Seconds for all of a function's tests, or for each case of a program.
        extra_tests: Whether to run the tests that MBPP's published score leaves out, such as `challenge_test_list`.
        trace_failures: Whether a solution that fails is run on one test's input, to record what it does. The record is
            the last turn's note "trace", which the agent never sees.
    """

    system_prompt = "Solve the task in Python. Try things with python, then give the whole solution to submit."

    def __init__(
        self,
        data: Data | None = None,
        *,
        heldout: float | Data | None = None,
        grade_time_limit: float = 20.0,
        extra_tests: bool = True,
        trace_failures: bool = False,
        **options: Any,
    ) -> None:
        if data is None:
            raise ConfigError("Code-v0 needs problems. Give HumanEval or MBPP as --data (in a recipe: env.data).")
        super().__init__(**options)
        self.grade_time_limit = validate("grade_time_limit", grade_time_limit, SandboxSeconds)
        self.tasks = load_laid_out(data, heldout, layout(validate("extra_tests", extra_tests, Switch)))
        self.trace_failures = validate("trace_failures", trace_failures, Switch)
        self._trace: dict[str, Any] | None = None

    async def astep(self, action: Action) -> Step:
        self._trace = None
        observation, reward, terminated, truncated, info = await super().astep(action)
        if self.trace_failures and terminated:
            info["turn_notes"] = {**info.get("turn_notes", {}), "trace": self._trace}
        return observation, reward, terminated, truncated, info

    @tool
    async def python(self, code: str) -> str:
        """Run Python and see what it prints. Variables are kept between calls."""
        return shown(await self.sandbox.python(code), exit_code=False)

    @tool
    async def submit(self, code: str) -> None:
        """Hand in the whole solution. It is tested alone, without anything that you ran before."""
        self.finish(code)

    async def grade(self, answer: str) -> bool:
        code = solution_in(answer, self.task.get("prefix", ""), self.task.get("names", []))
        if not code.strip():
            return False
        async with self.fresh_sandbox() as sandbox:
            passes = self._passes_cases if "cases" in self.task else self._passes_tests
            passed = await passes(sandbox, code)
        if self.trace_failures and not passed:
            async with self.fresh_sandbox() as sandbox:
                self._trace = await trace(sandbox, self.task, code)
        return passed

    async def _passes_tests(self, sandbox: Sandbox, code: str) -> bool:
        # The prompt goes first, so that a body alone completes it and a whole function replaces it.
        module = "\n".join([*_FUTURE_IMPORT.findall(code), self.task["prefix"], _FUTURE_IMPORT.sub("", code)])
        tests = {key: self.task[key] for key in ("support", "names")}
        tests["tests"] = "\n".join([self.task["tests"], *self.task.get("more_tests", ())])
        program = ["python", "-c", f"import sys; del sys.path[0]\nexec({guest.source('judge', judge.__package__)!r})"]
        parts = _with_length(module) + _with_length(tests)
        result = await sandbox.execute(
            program, stdin=parts, timeout=self.grade_time_limit, env={"PYTHONNOUSERSITE": "1"}
        )
        if result.exit_code in (judge.BROKEN_TESTS, 127):
            raise InfrastructureError(f"The tests of task {self.task.id} cannot run: {result.output.strip()[-300:]}")
        return result.exit_code == judge.PASSED and result.limit is None

    async def _passes_cases(self, sandbox: Sandbox, code: str) -> bool:
        """The expected output never enters the sandbox."""
        try:
            await sandbox.write("solution.py", code)
        except OSError:
            return False
        for given, expected in dict.fromkeys([*self.task["cases"], *self.task.get("more_cases", ())]):
            result = await sandbox.execute(
                ["python", "solution.py"], stdin=given, timeout=self.grade_time_limit, keep_bytes=_MAX_PRINTED_BYTES
            )
            if not result.ok or not same_output(result.output, expected):
                return False
        return True

    def oracle(self) -> Action:
        if not self.task["solution"]:
            raise NotImplementedError(f"Task {self.task.id} has no reference solution.")
        return ToolCall("submit", {"code": self.task["solution"]})
