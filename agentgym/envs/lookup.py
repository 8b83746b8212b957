"""Look a person up in a directory, and pick the right fact out of the record."""

import functools
import itertools
from typing import Any

from agentgym.core.messages import Action, Message, ToolCall
from agentgym.core.options import check_count
from agentgym.core.seeds import derive_seed
from agentgym.core.tasks import Task, Tasks
from agentgym.core.tool_env import ToolEnv
from agentgym.core.tools import tool

_ONSETS = ["B", "D", "F", "G", "H", "J", "K", "L", "M", "N", "P", "R", "S", "T", "V", "Z"]
_MIDDLES = ["al", "ar", "el", "en", "er", "il", "in", "ol", "or", "un"]
_ENDINGS = ["a", "an", "ek", "ia", "is", "o", "on", "us"]
_CITIES = [
    *("Athens", "Berlin", "Boston", "Cairo", "Chicago", "Delhi", "Denver", "Dublin", "Geneva", "Lisbon"),
    *("London", "Madrid", "Miami", "Milan", "Moscow", "Munich", "Paris", "Prague", "Seattle", "Seoul"),
    *("Sydney", "Tokyo", "Toronto", "Vienna"),
]
_FACTS = [("live", "lives"), ("work", "works"), ("study", "studies")]
_HELDOUT = 280


def _shuffled(items: list[Any], *key: str) -> list[Any]:
    return sorted(items, key=lambda item: derive_seed("Lookup", *key, str(item)))


def _record(name: str, facts: list[tuple[str, str]]) -> str:
    parts = [f"{verb} in {city}" for verb, city in facts]
    return f"{name} {' and '.join(filter(None, [', '.join(parts[:-1]), parts[-1]]))}."


@functools.cache
def _tasks(facts: int) -> Tasks:
    """One question for each made-up name, so that a held-out name is never seen in training."""
    names = _shuffled(["".join(parts) for parts in itertools.product(_ONSETS, _MIDDLES, _ENDINGS)])
    tasks = []
    for number, name in enumerate(names):
        verbs, cities = _shuffled(_FACTS[:facts], name), _shuffled(_CITIES, name)
        asked = derive_seed("Lookup", name) % facts
        question = f"Where does {name} {verbs[asked][0]}?"
        record = _record(name, [(verb, city) for (_, verb), city in zip(verbs, cities, strict=False)])
        fields = {"question": question, "name": name, "record": record, "answer": cities[asked]}
        tasks.append(
            Task(number, question, fields, "heldout" if number >= len(names) - _HELDOUT else "train")
        )
    return Tasks(tasks)


def _example(facts: int) -> list[Message]:
    """A solved task, about a name and cities that no task uses."""
    record = _record("Ada", [("works", "Rome"), ("lives", "Oslo"), ("studies", "Lima")][facts == 1 :][:facts])
    return [
        Message("user", "Where does Ada live?"),
        Message("assistant", tool_calls=[ToolCall("lookup", {"name": "Ada"}, "call_0")]),
        Message("tool", record, call_id="call_0"),
        Message("assistant", tool_calls=[ToolCall("answer", {"city": "Oslo"}, "call_1")]),
    ]


class Lookup(ToolEnv):
    """Answer where someone lives, works or studies. The answer cannot be known without the tool.

    Args:
        facts: How many cities each record names, from 1 to 3.
    """

    system_prompt = "Look the person up, then answer with the city."

    def __init__(self, facts: int = 2, *, max_turns: int = 3, **options: Any) -> None:
        super().__init__(max_turns=max_turns, **options)
        self.tasks = _tasks(check_count("facts", facts, 1, len(_FACTS)))
        self.examples = options.get("examples", _example(facts))
        self._found = False

    def setup(self, task: Task) -> None:
        self._found = False

    @tool
    def lookup(self, name: str) -> str:
        """Read a person's record."""
        if name.strip().casefold() != self.task["name"].casefold():
            return f"No record of {name}."
        if not self._found:
            self.add_reward("found", 0.2)
        self._found = True
        return str(self.task["record"])

    @tool
    def answer(self, city: str) -> None:
        """Give the final answer."""
        self.finish(city)

    def oracle(self) -> Action:
        if self._found:
            return ToolCall("answer", {"city": self.task["answer"]})
        return ToolCall("lookup", {"name": self.task["name"]})
