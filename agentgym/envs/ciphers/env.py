"""`Ciphers-v0`."""

import functools
import re
from collections.abc import Mapping, Sequence
from random import Random
from string import ascii_lowercase, digits
from typing import Any

from agentgym.base.errors import ConfigError
from agentgym.base.seeds import derive_seed
from agentgym.base.validation import Switch, validate
from agentgym.core.messages import Action, Message, ToolCall
from agentgym.core.replies import last_boxed
from agentgym.core.tasks import Split, Task, Tasks
from agentgym.envs.ciphers import classical, encodings, modern
from agentgym.envs.ciphers.kind import Kind
from agentgym.envs.options import at_difficulty
from agentgym.envs.sandbox_env import SandboxEnv, shown
from agentgym.gym.tools import tool

LEVELS = (encodings.KINDS, classical.KINDS, modern.KINDS)
_KINDS = {kind.name: kind for level in LEVELS for kind in level}
_TRAINING_PUZZLES = 200  # of each kind
_HELDOUT_PUZZLES = 20
_FLAG = re.compile(r"flag\{[^{}\s]+\}")
_FACT = re.compile(r"^\w+ = .+$", re.MULTILINE)
_LATEX_TEXT = re.compile(r"\\(?:text|texttt|mathrm|mathtt)\{(.*)\}")
_MALFORMED = ("malformed", "unknown_tool", "arguments")
_FLOORS: Mapping[str, str] = {
    "say nothing": "the paper pays 0.2 for making no malformed call",
    "wrong answer": "the paper pays up to 0.6 for good form and for code that runs",
}


def _puzzle(kind: Kind, number: int, hints: bool) -> Task:
    rng = Random(derive_seed("Ciphers", kind.name, number))
    flag = "flag{" + "".join(rng.choices(ascii_lowercase + digits, k=8)) + "}"
    facts = "\n".join(f"{name} = {value!r}" for name, value in kind.hide(flag, rng).items())
    paragraphs = [f"{kind.story} Find the flag.", facts]
    if hints:
        paragraphs.append(f"Hint: {kind.hint}")
    split: Split = "train" if number < _TRAINING_PUZZLES else "heldout"
    return Task(f"{kind.name}-{number}", "\n\n".join(paragraphs), {"kind": kind.name, "answer": flag}, split)


@functools.cache
def _puzzles(kinds: tuple[Kind, ...], hints: bool) -> Tasks:
    numbers = range(_TRAINING_PUZZLES + _HELDOUT_PUZZLES)
    return Tasks(_puzzle(kind, number, hints) for number in numbers for kind in kinds)


def _boxed_flag(reply: str) -> str | None:
    """The flag in the last box, which may be written in LaTeX."""
    text = (last_boxed(reply) or "").strip().replace("\\{", "{").replace("\\}", "}")
    if wrapped := _LATEX_TEXT.fullmatch(text):
        text = wrapped[1]
    return text if _FLAG.fullmatch(text) else None


class Ciphers(SandboxEnv):
    """Find the flag that a textbook cipher hides, with a Python session to work in.

    The design and the rewards follow random-crypto (arXiv 2506.02048). The puzzles and their stories are our own.

    Args:
        difficulty: 1 for encodings, 2 for ciphers with a key, or 3 for public keys and generators.
        hints: Whether the prompt says how to attack the puzzle.
        shaping: Whether to pay for good form and for code that runs, beside the flag.
    """

    system_prompt = (
        "Each puzzle hides a flag, which is flag{ and 8 lower-case letters or digits and }. You may run Python. "
        "End with the flag in a box, as in \\boxed{flag{abcd1234}}."
    )
    _grades_at_turn_limit = True

    def __init__(
        self, *, difficulty: int = 1, hints: bool = True, shaping: bool = True, max_turns: int = 4, **options: Any
    ) -> None:
        if options.keys() & {"data", "heldout"}:
            raise ConfigError("Ciphers-v0 makes its own tasks. Leave out data and heldout, and choose a difficulty.")
        self._shaping = validate("shaping", shaping, Switch)
        options.setdefault("reward_floors", _FLOORS if self._shaping else None)
        super().__init__(max_turns=max_turns, **options)
        self.tasks = _puzzles(at_difficulty(difficulty, LEVELS), validate("hints", hints, Switch))

    def setup(self, task: Task) -> None:
        self._runs_ok: list[bool] = []
        self._printed_by_solution: str | None = None

    @tool
    async def python(self, code: str) -> str:
        """Run Python and see what it prints. Variables are kept between calls."""
        result = await self.sandbox.python(code)
        self._runs_ok.append(result.ok)
        if code == self._solution():
            self._printed_by_solution = result.output.strip()
        return shown(result, exit_code=False)

    def grade(self, answer: str, transcript: Sequence[Message] = ()) -> dict[str, float]:
        flag = _boxed_flag(answer)
        rewards = {"flag": float(flag == self.task["answer"])}
        if self._shaping:
            rewards["boxed"] = 0.1 * (flag is not None)
            rewards["well_formed"] = 0.2 * all(message.error not in _MALFORMED for message in transcript)
            rewards["code_ran"] = 0.3 * (bool(self._runs_ok) and all(self._runs_ok))
        return rewards

    def _solution(self) -> str:
        return "\n".join([*_FACT.findall(self.task.prompt), _KINDS[self.task["kind"]].solution])

    def oracle(self) -> Action:
        """It works from the prompt's facts and answers with what its code printed, so a win proves the puzzle fair."""
        if self._printed_by_solution is None:
            return ToolCall("python", {"code": self._solution()})
        return f"\\boxed{{{self._printed_by_solution}}}"
