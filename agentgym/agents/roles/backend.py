"""What stands behind a `Model`. Each kind of model does what it can, and refuses the rest by name."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, NoReturn, TypeVar

from agentgym.agents.agent import Agent
from agentgym.agents.scripted import AgentFunction, function_agent
from agentgym.base.errors import ConfigError, InfrastructureError
from agentgym.core.batch import FloatArray
from agentgym.core.messages import ChatReply, Message, Schema
from agentgym.core.tree import Node, Usage
from agentgym.gym.env import Env
from agentgym.models.token_rows import TokenRow

if TYPE_CHECKING:
    from agentgym.models.local.loading import LocalModel

T = TypeVar("T")

NO_TOKENS = Usage(0, 0)


@dataclass(frozen=True)
class Answer(Generic[T]):
    value: T
    usage: Usage = NO_TOKENS
    cached_tokens: int = 0


@dataclass(frozen=True)
class ChatSettings:
    temperature: float
    max_tokens: int
    seed: int


class Backend:
    """Requests and answers are plain data, so that they can travel between processes."""

    kind = "a model"
    """What it is, for messages."""
    local: "LocalModel | None" = None
    """The model itself, if it runs in this process."""

    def agent(self, temperature: float) -> Agent:
        self._refuse("chat")

    async def chat(
        self, messages: Sequence[Message], tools: Sequence[Schema], settings: ChatSettings
    ) -> Answer[ChatReply]:
        agent = self.agent(settings.temperature)
        prompt = agent.prompt(messages, tools)
        room = settings.max_tokens
        if limit := agent.context_length:
            room = min(room, limit - prompt.length)
        if room < 1:
            raise InfrastructureError(f"The model reads at most {limit} tokens, and this is {prompt.length}.")
        env = Env()
        env.tools = list(tools)
        action = await agent.act(prompt, env, settings.seed, room)
        [said] = action.messages
        usage = action.usage or NO_TOKENS
        reply = ChatReply(
            "assistant",
            said.content,
            said.tool_calls,
            said.reasoning,
            error="content_filter" if action.stop_reason == "content_filter" else None,
            prompt_tokens=usage.input_tokens,
            completion_tokens=usage.output_tokens,
            cut_short=action.stop_reason != "stop",
        )
        return Answer(reply, usage, action.cached_tokens)

    async def score(self, rows: Sequence[TokenRow], temperature: float) -> Answer[list[FloatArray]]:
        self._refuse("score tokens")

    async def entropy(self, rows: Sequence[TokenRow], temperature: float) -> Answer[list[FloatArray]]:
        self._refuse("give entropies")

    async def weigh(self, messages: Sequence[Message], labels: Sequence[str]) -> Answer[FloatArray]:
        """The log-prob of each label as the start of the reply."""
        self._refuse("weigh labels")

    async def nodes(self, messages: Sequence[Message], tools: Sequence[Schema], after: Node | None) -> list[Node]:
        self._refuse("write messages as tokens")

    async def scalar(self, messages: Sequence[Message], tools: Sequence[Schema]) -> Answer[float]:
        self._refuse("give a scalar")

    async def embed(self, texts: Sequence[str]) -> Answer[FloatArray]:
        self._refuse("embed")

    def _refuse(self, what: str) -> NoReturn:
        raise ConfigError(f"It is {self.kind}, which cannot {what}. Name another model.")


class FunctionBackend(Backend):
    kind = "a function"

    def __init__(self, function: AgentFunction) -> None:
        self._function = function

    def agent(self, temperature: float) -> Agent:
        return function_agent(self._function)
