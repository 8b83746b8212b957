"""`Code-v0`."""

from typing import Any

from agentgym.base.errors import ConfigError
from agentgym.base.validation import SandboxSeconds, Switch, validate
from agentgym.core.messages import Action, ToolCall
from agentgym.core.tasks import Data, load_laid_out
from agentgym.envs.code.grading import all_tests, passes_tests
from agentgym.envs.code.outputs import same_output
from agentgym.envs.code.problems import layout
from agentgym.envs.code.submissions import solution_in
from agentgym.envs.code.tracing import trace
from agentgym.envs.sandbox_env import SandboxEnv, shown
from agentgym.gym.env import Step
from agentgym.gym.tools import tool
from agentgym.sandboxes.sandbox import Sandbox

_MAX_PRINTED_BYTES = 16 << 20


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
            if "cases" in self.task:
                passed = await self._passes_cases(sandbox, code)
            else:
                passed = await passes_tests(sandbox, self.task, code, all_tests(self.task), self.grade_time_limit)
        if self.trace_failures and not passed:
            async with self.fresh_sandbox() as sandbox:
                self._trace = await trace(sandbox, self.task, code)
        return passed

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
