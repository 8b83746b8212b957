"""`ProgramPuzzles-v0`."""

import ast
import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from agentgym.base.errors import ConfigError
from agentgym.base.validation import SandboxSeconds, validate
from agentgym.core.messages import Action
from agentgym.core.tasks import Task, Tasks
from agentgym.envs.code.submissions import solution_in
from agentgym.envs.sandbox_env import SandboxEnv
from agentgym.envs.self_play.calls import has_literal_arguments, is_literal, parsed, results_of, same_value
from agentgym.gym.env import Info

_MODULES = ("bisect", "collections", "functools", "heapq", "itertools", "math", "operator", "re", "string", "typing")
_MAX_PROGRAM_CHARS = 2000
_MAX_VALUE_CHARS = 200
_MAX_HINT_CHARS = 500
_FEWEST_EXAMPLES = 4
_MOST_EXAMPLES = 10
_GOALS = {
    "deduction": "work out what it returns for your input",
    "abduction": "find an input for which it returns what it does for yours",
}


class ProgramPuzzles(SandboxEnv):
    """Solve or propose a puzzle about a Python function, as in Absolute Zero (arXiv 2505.03335).

    A task has a `role` ("solve" or "propose"), a `kind` ("deduction", "abduction" or "induction") and a `puzzle`. That
    has a `program` that defines `f`, its `inputs` and `outputs` as text, and a `hint`. A proposer's task also has
    `references`, which are earlier puzzles. The turn's notes have `well_formed`, and for a valid proposal its `puzzle`.

    Args:
        call_seconds: The CPU time for each call of a function.
    """

    def __init__(self, *, call_seconds: float = 1.0, **options: Any) -> None:
        if "data" in options:
            raise ConfigError("ProgramPuzzles-v0 makes its own tasks. Leave out data.")
        super().__init__(**options)
        self.call_seconds = validate("call_seconds", call_seconds, SandboxSeconds)
        self.tasks = _simple_puzzles()
        self._notes: dict[str, Any] = {}

    def setup(self, task: Task) -> str:
        self._notes = {"well_formed": False}
        if task["role"] == "solve":
            return _question(task["kind"], task["puzzle"])
        return _request(task["kind"], task["puzzle"], task["references"])

    async def grade(self, answer: str) -> bool:
        if self.task["role"] == "solve":
            return await self._is_solution(answer)
        puzzle = await self._proposed(answer)
        if puzzle is not None:
            self._notes = {"well_formed": True, "puzzle": puzzle}
        return puzzle is not None

    async def _outcome(self, answer: str) -> Info:
        outcome = await super()._outcome(answer)
        return outcome | {"turn_notes": self._notes}

    async def _is_solution(self, reply: str) -> bool:
        puzzle = self.task["puzzle"]
        answer = _last("answer", reply)
        if self.task["kind"] == "deduction":
            self._notes = {"well_formed": is_literal(answer)}
            return same_value(answer, puzzle["outputs"][0])
        if self.task["kind"] == "abduction":
            program = puzzle["program"]
            inputs = [answer]
            expected = puzzle["outputs"][:1]
        else:
            program = solution_in(answer, "", ["f"])
            shown = len(puzzle["inputs"]) // 2
            inputs = puzzle["inputs"][shown:]
            expected = puzzle["outputs"][shown:]
        if not (_is_allowed(program) and all(map(_arguments, inputs))):
            return False
        self._notes = {"well_formed": True}
        return all(map(same_value, await self._outputs(program, inputs), expected))

    async def _proposed(self, reply: str) -> dict[str, Any] | None:
        """The puzzle that a reply proposes, if its program runs and gives the same outputs twice."""
        if self.task["kind"] == "induction":
            program = self.task["puzzle"]["program"]
            inputs = list(dict.fromkeys(map(_arguments, _tagged("input", reply))))[:_MOST_EXAMPLES]
            hint = _last("hint", reply)
            if len(inputs) < _FEWEST_EXAMPLES or len(hint) > _MAX_HINT_CHARS:
                return None
        else:
            program = solution_in(_last("program", reply), "", ["f"]).strip()
            inputs = [_arguments(_last("input", reply))]
            hint = ""
        if not (_is_allowed(program) and all(inputs)):
            return None
        outputs = await self._outputs(program, inputs)
        if any(output in ("", "None") or len(output) > _MAX_VALUE_CHARS for output in outputs):
            return None
        if not all(map(same_value, outputs, await self._outputs(program, inputs, hash_seed=1))):
            return None
        return {"program": program, "inputs": inputs, "outputs": outputs, "hint": hint}

    async def _outputs(self, program: str, inputs: Sequence[str], hash_seed: int = 0) -> list[str]:
        calls = [f"f({_arguments(text)})" for text in inputs]
        return await results_of(self.sandbox, program, calls, self.call_seconds, hash_seed)

    def oracle(self) -> Action:
        puzzle = self.task["puzzle"]
        kind = self.task["kind"]
        if self.task["role"] == "solve":
            answers = {"deduction": puzzle["outputs"][0], "abduction": puzzle["inputs"][0]}
            return f"<answer>{answers.get(kind, puzzle['program'])}</answer>"
        if kind != "induction":
            return _as_proposal(puzzle)
        if len(puzzle["inputs"]) < _FEWEST_EXAMPLES:
            raise NotImplementedError(f"Too few inputs are known for the program of task {self.task.id}.")
        return "\n".join(f"<input>{text}</input>" for text in puzzle["inputs"])


def _tagged(tag: str, reply: str) -> list[str]:
    """What each pair of these tags holds."""
    pieces = [piece.partition(f"</{tag}>") for piece in reply.split(f"<{tag}>")[1:]]
    return [inside.strip() for inside, closing, _ in pieces if closing]


def _last(tag: str, reply: str) -> str:
    return ["", *_tagged(tag, reply)][-1]


def _arguments(text: str) -> str:
    """The arguments of a call, written in the usual way. They are empty unless all are literals."""
    module = parsed(f"f({text})") if len(text) <= _MAX_VALUE_CHARS else None
    match module:
        case ast.Module(body=[ast.Expr(ast.Call(func=ast.Name()) as call)]) if has_literal_arguments(call):
            return ast.unparse(call).removeprefix("f(").removesuffix(")")
    return ""


def _is_allowed(program: str) -> bool:
    """Whether it defines f, and imports nothing that draws random numbers or reads the clock."""
    module = parsed(program) if len(program) <= _MAX_PROGRAM_CHARS else None
    if module is None or re.search(r"\b(?:__import__|eval|exec|open)\(", program):
        return False
    imported = []
    for node in ast.walk(module):
        if isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imported.append(node.module or "")
    defines_f = any(isinstance(node, ast.FunctionDef) and node.name == "f" for node in module.body)
    return defines_f and all(name.partition(".")[0] in _MODULES for name in imported)


def _question(kind: str, puzzle: Mapping[str, Any]) -> str:
    program = puzzle["program"]
    tags = "between <answer> and </answer>."
    if kind == "deduction":
        return f"{program}\n\nWhat does f({puzzle['inputs'][0]}) return? Write the value as a Python literal {tags}"
    if kind == "abduction":
        return f"{program}\n\nFor which arguments does f return {puzzle['outputs'][0]}? Write them as literals {tags}"
    examples = [f"f({given}) == {output}" for given, output in zip(puzzle["inputs"], puzzle["outputs"], strict=True)]
    lines = [
        *examples[: len(examples) // 2],
        puzzle["hint"],
        f"Write the function f {tags} It is tested on other inputs, and may import only {', '.join(_MODULES)}.",
    ]
    return "\n".join(filter(None, lines))


def _request(kind: str, puzzle: Mapping[str, Any], references: Sequence[Mapping[str, Any]]) -> str:
    if kind == "induction":
        return (
            f"{puzzle['program']}\n\nAnother player must write this function from half of your examples. Give "
            f"{_FEWEST_EXAMPLES} to {_MOST_EXAMPLES} different inputs, each as literal arguments between <input> and "
            "</input>, and then a hint between <hint> and </hint>. Make the puzzle hard, but possible."
        )
    earlier = "\n\n".join(map(_as_proposal, references))
    return (
        f"Here are earlier puzzles.\n\n{earlier}\n\nWrite a new one in the same form: a Python function f, and literal "
        f"arguments for it. Another player must {_GOALS[kind]}. It must return the same plain value every time, and "
        f"may import only {', '.join(_MODULES)}. Make the puzzle hard, but possible."
    )


def _as_proposal(puzzle: Mapping[str, Any]) -> str:
    return f"<program>\n{puzzle['program']}\n</program>\n<input>{puzzle['inputs'][0]}</input>"


@functools.cache
def _simple_puzzles() -> Tasks:
    """Each function is one-to-one, and comes in all three kinds. A held-out function is never trained on."""
    forms: dict[str, Callable[[int, int, int], object]] = {
        "{a} * x + {b}": lambda a, b, x: a * x + b,
        "[x + {a}, x * {b}]": lambda a, b, x: [x + a, x * b],
        "(x - {a}) * {b}": lambda a, b, x: (x - a) * b,
        "str(x * {a}) + '-{b}'": lambda a, b, x: f"{x * a}-{b}",
    }
    tasks: list[Task] = []
    for number, (a, b, form) in enumerate(itertools.product(range(2, 9), range(2, 9), forms)):
        inputs = [(number + 7 * index) % 47 + 1 for index in range(6)]
        puzzle = {
            "program": f"def f(x):\n    return {form.format(a=a, b=b)}",
            "inputs": list(map(str, inputs)),
            "outputs": [repr(forms[form](a, b, x)) for x in inputs],
            "hint": "",
        }
        for kind in ("deduction", "abduction", "induction"):
            fields = {"role": "solve", "kind": kind, "puzzle": puzzle}
            tasks.append(Task(len(tasks), _question(kind, puzzle), fields, "heldout" if number % 9 == 8 else "train"))
    return Tasks(tasks)
