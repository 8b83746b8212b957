"""`PredictExecution-v0`."""

import functools
import itertools
import json
import math
from collections.abc import Mapping
from typing import Any

from agentgym.base.errors import ConfigError
from agentgym.core.tasks import Data, Task, Tasks, load_tasks
from agentgym.gym.tool_env import ToolEnv

_FORMAT_REWARD = 0.1
_SPELLINGS = (("none", "null"), ("true", "1"), ("false", "0"))


class PredictExecution(ToolEnv):
    """Read a program, and say what it prints and what its variables hold at the end.

    Args:
        data: Rows with a program as `code`, its `output`, and a table of its `variables`. A row may also have `stdin`,
            and the `function` that the variables belong to. By default the programs are small generated loops.
    """

    reward_floors: Mapping[str, str] = {"list answers": "a prediction earns partial credit, as in CodeRL+"}

    def __init__(self, data: Data | None = None, *, heldout: float | Data | None = None, **options: Any) -> None:
        super().__init__(**{"max_turns": 1, **options})
        rows = _loops() if data is None else data
        self.tasks = load_tasks(rows, heldout=heldout, prompt_field=None if data is None else "code")
        for task in self.tasks if data is not None else ():
            if "output" not in task or not isinstance(task.get("variables"), dict):
                raise ConfigError(f'Task {task.id} needs an "output" and a table of "variables". Add them.')

    def setup(self, task: Task) -> str:
        paragraphs = [f"Work out what this program does.\n\n```python\n{task['code']}\n```"]
        if task.get("stdin"):
            paragraphs.append(f"Its standard input is:\n\n```\n{task['stdin'].rstrip()}\n```")
        moment = f"when the outermost call of {task['function']} returns" if task.get("function") else "at the end"
        blanks = ", ".join(f"{json.dumps(name)}: ..." for name in task["variables"])
        paragraphs.append(
            f"End your reply with one line of JSON that has all that it prints, and these variables' values {moment}:\n"
            f'{{"final_output": "...", "variables": {{{blanks}}}}}'
        )
        return "\n\n".join(paragraphs)

    def grade(self, answer: str) -> float:
        try:
            prediction = json.loads(answer.strip().rpartition("\n")[2])
        except (ValueError, RecursionError):
            return 0.0
        match prediction:
            case {"final_output": output, "variables": dict(said)}:
                variables = self.task["variables"]
                right = sum(name in said and _same(value, said[name]) for name, value in variables.items())
                share = (right + _same(self.task["output"], output)) / (1 + len(variables))
                return float(_FORMAT_REWARD + (1 - _FORMAT_REWARD) * share)
        return 0.0

    def oracle(self) -> str:
        return json.dumps({"final_output": self.task["output"], "variables": self.task["variables"]})


def _same(true: Any, said: Any) -> bool:
    """Whether two values are equal, however each is spelt."""
    if isinstance(true, list) and isinstance(said, list):
        return len(true) == len(said) and all(map(_same, true, said))
    if isinstance(true, dict) and isinstance(said, dict):
        return true.keys() == said.keys() and all(_same(value, said[key]) for key, value in true.items())
    texts = [str(true).strip(), str(said).strip()]
    if true == said or texts[0] == texts[1]:
        return True
    if any(all(text.lower() in words for text in texts) for words in _SPELLINGS):
        return True
    try:
        return math.isclose(float(true), float(said), rel_tol=0, abs_tol=1e-9)
    except (TypeError, ValueError, OverflowError):
        return False


@functools.cache
def _loops() -> Tasks:
    rows = []
    for start, factor, turns, modulus in itertools.product(range(2, 12), range(2, 7), range(3, 7), (13, 17, 19, 23)):
        code = (
            f"value = {start}\ntotal = 0\nfor _ in range({turns}):\n"
            f"    value = value * {factor} % {modulus}\n    total += value\nprint(total * 2 + value)"
        )
        values = [start * factor**turn % modulus for turn in range(1, turns + 1)]
        variables = {"value": values[-1], "total": sum(values)}
        rows.append({"prompt": code, "code": code, "output": str(sum(values) * 2 + values[-1]), "variables": variables})
    return load_tasks(rows)
