"""Runs a function's hidden tests, in a process that the function cannot see."""

import json
import re

from agentgym.base.errors import InfrastructureError
from agentgym.core.tasks import Task
from agentgym.envs.code.guest import judge
from agentgym.sandboxes import guest
from agentgym.sandboxes.sandbox import Sandbox

_FUTURE_IMPORT = re.compile(r"^from __future__ import [\w, ]+$", re.MULTILINE)


def _with_length(value: object) -> bytes:
    """A JSON value after its length in 12 digits, as the judge reads it."""
    data = json.dumps(value).encode()
    return b"%012d%s" % (len(data), data)


def as_module(task: Task, code: str) -> str:
    """The prompt goes first, so that a body alone completes it and a whole function replaces it."""
    return "\n".join([*_FUTURE_IMPORT.findall(code), task["prefix"], _FUTURE_IMPORT.sub("", code)])


def all_tests(task: Task) -> str:
    return "\n".join([task["tests"], *task.get("more_tests", ())])


async def passes_tests(sandbox: Sandbox, task: Task, code: str, tests: str, seconds: float) -> bool:
    program = ["python", "-c", f"import sys; del sys.path[0]\nexec({guest.source('judge', judge.__package__)!r})"]
    for_judge = {"support": task["support"], "names": task["names"], "tests": tests}
    parts = _with_length(as_module(task, code)) + _with_length(for_judge)
    result = await sandbox.execute(program, stdin=parts, timeout=seconds, env={"PYTHONNOUSERSITE": "1"})
    if result.exit_code in (judge.BROKEN_TESTS, 127):
        raise InfrastructureError(f"The tests of task {task.id} cannot run: {result.output.strip()[-300:]}")
    return result.exit_code == judge.PASSED and result.limit is None
