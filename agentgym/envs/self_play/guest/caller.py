"""Evaluates calls to a program, each in a process of its own, and prints what they returned.

It is never told what they should return, so the program has nothing to gain by tampering with it.
"""

from __future__ import annotations

import json
import os
import signal
import sys
from typing import Any

MAX_RESULT_BYTES = 2000
WAITING_FACTOR = 5  # a call that sleeps uses no CPU time, so the clock stops it after this many times its limit


def plain(value: Any) -> Any:
    """A subclass of a collection, such as a Counter, becomes its base, which is written as a literal."""
    if isinstance(value, dict):
        return {plain(key): plain(item) for key, item in value.items()}
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return kind(plain(item) for item in value)
    return value


def evaluate(code: str, call: str, seconds: float) -> str:
    """The repr of the call's value. It is empty if the call failed."""
    reading, writing = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            for standard in (0, 1, 2):
                os.dup2(os.open(os.devnull, os.O_RDWR), standard)
            signal.setitimer(signal.ITIMER_PROF, seconds)
            signal.setitimer(signal.ITIMER_REAL, WAITING_FACTOR * seconds)
            module = sys.modules["program"] = type(sys)("program")
            exec(compile(code, "program.py", "exec", dont_inherit=True), vars(module))
            result = repr(plain(eval(call, vars(module)))).encode()
            if len(result) <= MAX_RESULT_BYTES:
                os.write(writing, result)
        finally:
            os._exit(0)
    os.close(writing)
    os.waitpid(child, 0)
    os.set_blocking(reading, False)  # a process that the call started may still hold the pipe
    try:
        return os.read(reading, MAX_RESULT_BYTES).decode(errors="replace")
    except BlockingIOError:
        return ""
    finally:
        os.close(reading)


if __name__ == "__main__":
    request = json.load(sys.stdin)
    print(json.dumps([evaluate(request["code"], call, request["seconds"]) for call in request["calls"]]))
