"""Answer a question by asking other models, each of which has a price."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field, NonNegativeFloat

from agentgym.base.errors import ConfigError, suggest
from agentgym.base.settings import Settings
from agentgym.base.validation import validate, whole_number
from agentgym.core.messages import Action, Message, Schema, ToolCall
from agentgym.core.tasks import Data, Task
from agentgym.envs.search import world
from agentgym.envs.search.metrics import exact_match
from agentgym.envs.search.options import made_up_hops, refuse_with_data, refuse_without_data
from agentgym.envs.search.questions import load_questions
from agentgym.gym.env import Step
from agentgym.gym.players.speaker import ChatModel, chat_model
from agentgym.gym.tool_env import ToolEnv
from agentgym.gym.tools import Tool, tool

_Text = Annotated[str, Field(coerce_numbers_to_str=True)]
_CHARS_PER_TOKEN = 3  # for a model that counts no tokens, such as a function
_UNKNOWN = "I do not know that person."


class _Entry(Settings):
    model: Any = None
    price: NonNegativeFloat
    description: str = ""


@dataclass(frozen=True)
class _Member:
    model: ChatModel
    price: float
    description: str


async def _knows_one_page(messages: Sequence[Message], tools: Sequence[Schema]) -> str:
    pages = world.pages_for(messages[-1].content)
    return pages[0].text if pages else _UNKNOWN


async def _follows_relations(messages: Sequence[Message], tools: Sequence[Schema]) -> str:
    return " ".join(page.text for page in world.pages_for(messages[-1].content)) or _UNKNOWN


_MADE_UP_POOL = {
    "small": {"model": _knows_one_page, "price": 1, "description": "Tells of the one person that you name."},
    "large": {"model": _follows_relations, "price": 10, "description": "Also follows mentors and rivals."},
}


def _read_pool(pool: object) -> dict[str, _Member]:
    if not (isinstance(pool, Mapping) and pool and all(isinstance(table, Mapping) for table in pool.values())):
        raise ConfigError(
            'pool needs a table for each model that may be asked, such as pool.small={model="NAME", price=0.2}.'
        )
    members = {}
    for name, table in pool.items():
        try:
            entry = _Entry.read(table)
        except ConfigError as error:
            raise ConfigError(f"pool.{name}: {error}") from None
        model = chat_model(f"pool.{name}", name if entry.model is None else entry.model)
        members[name] = _Member(model, entry.price, entry.description)
    return members


class Router(ToolEnv):
    """The agent sends questions to the models of a pool, and then answers. The cost is recorded, and is not charged.

    Args:
        data: Rows with `question` and `answer`. Without it, the made-up world of the search environment.
        pool: A table for each model by the name that the agent calls it. It has the `price` of a reply's token, a
            `description` and a `model`, which is by default the role of that name. The made-up world has a pool.
        difficulty: People on the way to an answer in the made-up world, from 1 to 5. By default 2.
        max_reply_tokens: The most tokens in a reply from the pool.
        max_turns: By default enough for four questions and the answer.
        system_prompt: Replaces the instructions. The list of models still follows.
    """

    system_prompt = "Ask the models below for the facts that you need. Then answer in as few words as possible."
    blocking = False
    shared = ("_pool",)

    def __init__(
        self,
        data: Data | None = None,
        *,
        pool: Mapping[str, Mapping[str, Any]] | None = None,
        heldout: float | Data | None = None,
        prompt_field: str | None = None,
        difficulty: int | None = None,
        max_reply_tokens: int = 512,
        max_turns: int = 5,
        system_prompt: str | None = None,
    ) -> None:
        # No tool_timeout: it would tell the agent that its call failed, when a model of the pool is what did.
        super().__init__(max_turns=max_turns, max_calls=1, tool_timeout=None, system_prompt=system_prompt)
        if data is None:
            refuse_without_data(heldout=heldout, prompt_field=prompt_field)
            self.tasks = world.questions(made_up_hops(difficulty))
        else:
            refuse_with_data(difficulty)
            self.tasks = load_questions(data, heldout, prompt_field)
        self._pool = _read_pool(_MADE_UP_POOL if pool is None and data is None else pool)
        self._max_reply_tokens = validate("max_reply_tokens", max_reply_tokens, whole_number(1))
        listed = [f"{name} (price {each.price:g}) {each.description}".strip() for name, each in self._pool.items()]
        self.system_prompt = "\n".join([self.system_prompt, *listed])

    async def setup(self, task: Task) -> None:
        self._costs: list[float] = []

    @tool
    async def ask(self, model: str, question: _Text) -> str:
        """Send a question to one of the models."""
        member = self._pool[model]
        request = [Message("user", question)]
        reply = await member.model.chat(request, (), temperature=0.0, max_tokens=self._max_reply_tokens, seed=0)
        tokens = reply.completion_tokens or math.ceil(len(reply.content) / _CHARS_PER_TOKEN)
        self._costs.append(tokens * member.price)
        return reply.content

    @tool
    async def answer(self, text: _Text) -> None:
        """Give the final answer."""
        self.finish(text)

    async def grade(self, answer: str) -> float:
        return exact_match(answer, self.task["answers"])

    async def astep(self, action: Action) -> Step:
        asked_before = len(self._costs) if self._running else 0
        observation, reward, terminated, truncated, info = await super().astep(action)
        info["turn_notes"] = {"cost": math.fsum(self._costs[asked_before:])}
        if terminated or truncated:
            info["episode_scores"] = {"cost": math.fsum(self._costs)}
        return observation, reward, terminated, truncated, info

    async def _run(self, call: ToolCall, offered: Mapping[str, Tool]) -> tuple[str | Message, str | None]:
        """An unknown model or an empty question makes the call malformed, and is no failure of the tool."""
        if call.name == "ask" and not call.error:
            name = call.arguments.get("model")
            if isinstance(name, str) and name not in self._pool:
                return f'there is no model "{name}". {suggest(name, self._pool)}', "arguments"
            if not str(call.arguments.get("question", "")).strip():
                return "the question is missing.", "arguments"
        return await super()._run(call, offered)

    def oracle(self) -> Action:
        if self._costs or self._turn + 1 >= self.max_turns:
            return ToolCall("answer", {"text": self.task["answers"][0]})
        dearest = max(self._pool, key=lambda name: self._pool[name].price)
        return ToolCall("ask", {"model": dearest, "question": self.task.prompt})

    def random_action(self, rng: np.random.Generator) -> Action:
        task = self.tasks[int(rng.integers(len(self.tasks)))]
        if rng.random() < 1 / 3:
            return ToolCall("answer", {"text": task["answers"][0]})
        return ToolCall("ask", {"model": str(rng.choice(list(self._pool))), "question": task.prompt})

    def _evaluation_notes(self, tasks: Sequence[Task]) -> dict[str, str]:
        return {f"pool.{name}": member.model._name() for name, member in self._pool.items()}
