"""Records what a submitted program does on one test's input."""

import ast
import json
from collections.abc import Sequence
from typing import Any

from agentgym.core.tasks import Task
from agentgym.envs.code.submissions import parse
from agentgym.sandboxes import guest
from agentgym.sandboxes.sandbox import Sandbox

_SECONDS = 5.0
_MAX_CHARS = 4000  # of the whole trace, which must fit in a prompt and in a checkpoint


async def trace(sandbox: Sandbox, task: Task, code: str) -> dict[str, Any] | None:
    """The program with its `stdin`, its `output` and its last `variables`.

    It is None if the program does not run to its end, if two runs of it differ, or if it is all too long.
    """
    function = ""
    stdin = ""
    if "cases" in task:
        stdin, _ = [*task["cases"], *task.get("more_cases", ())][0]
    elif call := _first_call(task["tests"], task["names"]):
        function, arguments = call
        code = f"{task['prefix']}\n{code}".strip() + f"\n\nprint({function}({arguments}))"
    else:
        return None
    if len(code) + len(stdin) > _MAX_CHARS:
        return None
    first = await _run(sandbox, code, stdin, function)
    if first is None or first != await _run(sandbox, code, stdin, function):
        return None
    traced = {"code": code, "stdin": stdin, "function": function, **first}
    return traced if len(json.dumps(traced)) <= _MAX_CHARS else None


async def _run(sandbox: Sandbox, code: str, stdin: str, function: str) -> dict[str, Any] | None:
    try:
        await sandbox.write("traced.py", code)
    except OSError:
        return None
    tracer = ["python", "-c", guest.source("tracer", "agentgym.envs.code.guest"), function]
    result = await sandbox.execute(tracer, stdin=stdin, timeout=_SECONDS)
    try:
        report = json.loads(result.output) if result.ok else None
        json.dumps(report, allow_nan=False)  # the program may have written the report itself
    except (ValueError, RecursionError):
        return None
    match report:
        case {"output": str(output), "variables": dict(variables)}:
            return {"output": output, "variables": variables}
    return None


def _first_call(tests: str, names: Sequence[str]) -> tuple[str, str] | None:
    """The function and the arguments of the first call that the tests make with nothing but literals."""
    nodes = list(ast.walk(parse(tests)))
    checks = [node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == "check"]
    aliases = [parameter.arg for check in checks for parameter in check.args.args]  # as in HumanEval's check(candidate)
    calls = [node for node in nodes if isinstance(node, ast.Call) and not node.keywords]
    for call in sorted(calls, key=lambda call: (call.lineno, call.col_offset)):
        called = ast.unparse(call.func)
        if called in (*names, *aliases) and all(map(_is_literal, call.args)):
            function = called if called in names else names[0]
            return function, ", ".join(map(ast.unparse, call.args))
    return None


def _is_literal(node: ast.expr) -> bool:
    try:
        ast.literal_eval(node)
    except (ValueError, TypeError):
        return False
    return True
