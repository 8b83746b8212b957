"""What `Code-v0` records of a failed program."""

import pytest

import agentgym
from agentgym import ToolCall

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("sandboxed")]

PROGRAM = {"prompt": "Add.", "tests": [{"input": "3 4\n", "output": "7"}]}
FUNCTION = {"prompt": "def f(n):\n    'Count.'\n", "entry_point": "f", "test": "def check(g):\n    assert g(2) == 0"}
MULTIPLIES = "import math\nz = 0\na, b = map(int, input().split())\nboth = [a, b]\nseen = {a}\nprint(a * b)\nexit()"


@pytest.mark.parametrize(
    ("problem", "code", "expected"),
    [
        (PROGRAM, MULTIPLIES, ("12", {"a": 3, "b": 4, "both": [3, 4]})),
        (FUNCTION, "    rest = f(n - 1) if n else 5\n    return rest + n", ("8", {"n": 2, "rest": 6})),
        (PROGRAM, "import random\nprint(random.random())", None),
        (PROGRAM, "print(1)\n1 / 0", None),
        (PROGRAM, "print(7)", None),
    ],
)
def test_only_a_failed_program_that_repeats_itself_is_traced(problem, code, expected):
    env = agentgym.make("Code-v0", data=[problem], trace_failures=True)
    env.reset(seed=0)
    *_, info = env.step(ToolCall("submit", {"code": code}))
    env.close()
    trace = info["turn_notes"]["trace"]
    assert (trace and (trace["output"], trace["variables"])) == expected
