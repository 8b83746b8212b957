"""Calls a model's functions in a sandbox. Values go in and out as Python literals, and are compared outside it."""

import ast
import json
import warnings
from collections.abc import Sequence

from agentgym.base.errors import InfrastructureError
from agentgym.envs.code.submissions import parse
from agentgym.envs.self_play.guest import caller
from agentgym.sandboxes import guest
from agentgym.sandboxes.sandbox import Sandbox

_UNREADABLE = (SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError)
_COMMAND_NOT_FOUND = 127
_SECONDS_TO_START = 10


def parsed(code: str) -> ast.Module | None:
    try:
        return parse(code)
    except _UNREADABLE:
        return None


def same_value(first: str, second: str) -> bool:
    """Whether both are literals, of equal values."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of stray backslashes
            return bool(ast.literal_eval(first) == ast.literal_eval(second))
    except _UNREADABLE:
        return False


def is_literal(text: str) -> bool:
    return same_value(text, text)


def has_literal_arguments(call: ast.Call) -> bool:
    """Any other argument would be code, which could return an object that claims to equal everything."""
    try:
        for argument in [*call.args, *(keyword.value for keyword in call.keywords)]:
            ast.literal_eval(argument)
    except _UNREADABLE:
        return False
    return True


async def results_of(
    sandbox: Sandbox, code: str, calls: Sequence[str], seconds: float, hash_seed: int = 0
) -> list[str]:
    """The repr of what each call returns after `code` has run. It is empty for a call that fails.

    Args:
        seconds: The CPU time for each call.
    """
    result = await sandbox.execute(
        ["python", "-c", guest.source("caller", caller.__package__)],
        stdin=json.dumps({"code": code, "calls": list(calls), "seconds": seconds}),
        timeout=_SECONDS_TO_START + caller.WAITING_FACTOR * seconds * len(calls),
        env={"PYTHONHASHSEED": str(hash_seed), "PYTHONNOUSERSITE": "1"},
    )
    if result.exit_code == _COMMAND_NOT_FOUND:
        raise InfrastructureError("The sandbox has no Python. Choose an image that has one, or set env.python.")
    try:
        results = json.loads(result.output)
    except _UNREADABLE:
        results = None
    if isinstance(results, list) and len(results) == len(calls):
        return list(map(str, results))
    return [""] * len(calls)
