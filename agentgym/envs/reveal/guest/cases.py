"""Calls a program's functions with the agent's own tests, and prints one line of JSON for each.

The program shares this process and could forge the lines. It would only mislead its author, since no reward comes from
them unless the program is the reference.
"""

from __future__ import annotations

import ast
import json
import os
import signal
import sys
from typing import Any

MAX_CHARS = 200


class OutOfTime(BaseException):
    """It is no `Exception`, so that a program's own handlers let it through."""


def interrupt(*_: object) -> None:
    raise OutOfTime


def run(module: str, call: str, expected: str) -> tuple[bool, str]:
    """Each test has a new module, so that none depends on those before it."""
    namespace: dict[str, Any] = {"__name__": "solution"}
    exec(compile(module, "solution.py", "exec", dont_inherit=True), namespace)
    actual = eval(call, namespace)
    return bool(actual == ast.literal_eval(expected)), f"got {actual!r}"


def main() -> None:
    request = json.load(sys.stdin)
    results = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    signal.signal(signal.SIGVTALRM, interrupt)  # processor time, which a busy host does not use up
    for call, expected in request["cases"]:
        try:
            try:
                signal.setitimer(signal.ITIMER_VIRTUAL, request["seconds"])
                passed, text = run(request["module"], call, expected)
            finally:
                signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        except OutOfTime:
            passed, text = False, "ran out of time"
        except BaseException as error:
            passed, text = False, f"raised {type(error).__name__}: {error}"
        print(json.dumps([passed, text[:MAX_CHARS]]), file=results, flush=True)


if __name__ == "__main__":
    main()
