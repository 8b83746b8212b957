"""Runs the program in traced.py, and prints what it printed and the values of its last variables as JSON.

Given a function's name, the variables are those of its outermost call. A program that raises an error prints nothing.
"""

from __future__ import annotations

import io
import json
import os
import sys
from typing import Any

VARIABLES = 3
MAX_VALUE_CHARS = 200


def is_simple(value: Any) -> bool:
    """Whether JSON holds it as it is, and briefly."""
    try:
        text = json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        return False
    return len(text) <= MAX_VALUE_CHARS and bool(json.loads(text) == value)


def main() -> None:
    function = sys.argv.pop()
    namespace: dict[str, Any] = {"__name__": "solution" if function else "__main__"}
    at_return: dict[str, Any] = {}

    def watch(frame: Any, event: str, value: Any) -> None:
        if event == "return" and frame.f_code.co_name == function:
            at_return.clear()  # the outermost call returns last
            at_return.update(frame.f_locals)

    with open("traced.py", encoding="utf-8") as file:
        program = compile(file.read(), "traced.py", "exec", dont_inherit=True)
    report = os.fdopen(os.dup(1), "w")
    printed = io.BytesIO()
    stream = sys.stdout = io.TextIOWrapper(printed, encoding="utf-8")
    sys.setprofile(watch if function else None)
    try:
        exec(program, namespace)
    except SystemExit as stop:
        if stop.code:
            raise
    sys.setprofile(None)
    stream.flush()
    variables = at_return if function else namespace
    simple = [(name, value) for name, value in variables.items() if not name.startswith("_") and is_simple(value)]
    output = printed.getvalue().decode(errors="replace").strip()
    json.dump({"output": output, "variables": dict(simple[-VARIABLES:])}, report)
    report.flush()


if __name__ == "__main__":
    main()
