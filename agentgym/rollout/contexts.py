"""Loads the plug-in of `rollout.context`, and makes nodes of the messages that it asks for."""

import inspect
import itertools
import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace

from agentgym.agents.agent import Agent
from agentgym.agents.roles.finding import check_roles
from agentgym.agents.scripted import ScriptedAgent
from agentgym.base.errors import ConfigError
from agentgym.core.messages import Message, Schema
from agentgym.core.tree import Node, Turn
from agentgym.plugins.loading import load_plugin
from agentgym.rollout.settings import RolloutSettings
from agentgym.seams import ContextManager

_CHARS_PER_TOKEN = 3  # on the low side, so that an endpoint's limit is not reached first
_TOKENS_PER_PICTURE = 1000


def load_context(settings: RolloutSettings) -> ContextManager | None:
    if settings.context is None:
        return None
    plugin = load_plugin("context", settings.context, "rollout.context")
    if plugin.needs.state or plugin.needs.check_recipe:
        raise ConfigError("rollout.context: a context plug-in can have no state and no check. Remove its needs.")
    manager: ContextManager = plugin.call
    return manager


def check_context(settings: RolloutSettings) -> None:
    """Refuse a wrong name, option or role before a model loads."""
    if manager := load_context(settings):
        check_roles(manager)


@dataclass
class History:
    """`agentgym.seams.History` describes the part of this that plug-ins use."""

    context: Node
    turns: Sequence[Turn]
    tools: Sequence[Schema]
    limit: int
    reply_tokens: int
    _agent: Agent
    _take_summary_turn: Callable[[Node, int], Awaitable[Turn]]
    _sampled: dict[int, tuple[Node, Node]] = field(init=False)
    """Each action of the present context with its observation, by the identity of its message."""

    def __post_init__(self) -> None:
        self._root, *rest = self.context.path()
        pairs = list(zip(rest[::2], rest[1::2], strict=True))
        self._sampled = {id(action.messages[0]): (action, observation) for action, observation in pairs}
        self.prompt = self.turns[0].action.path()[0].messages
        self.opening = self._root.messages
        self.exchanges = [action.messages + observation.messages for action, observation in pairs]

    @property
    def messages(self) -> list[Message]:
        return [*self.opening, *itertools.chain(*self.exchanges)]

    def length(self, messages: Sequence[Message]) -> int:
        return _length(self.build(messages))

    def fits(self, messages: Sequence[Message]) -> bool:
        return self.length(messages) + self.reply_tokens <= self.limit

    async def write(self, request: str, max_tokens: int) -> str | None:
        prompt = self._agent.prompt([Message("user", request)], ())
        can_write = not isinstance(self._agent, ScriptedAgent) or self._agent.reads_context
        if not can_write or _length(prompt) + max_tokens > self.limit:
            return None
        turn = await self._take_summary_turn(prompt, max_tokens)
        return turn.action.messages[0].content

    async def managed_by(self, manager: ContextManager | None) -> Node:
        """The context that the next action is to follow."""
        chosen = manager(self) if manager else None
        messages = await chosen if inspect.isawaitable(chosen) else chosen
        if messages is None:
            return self.build(self.messages)
        is_valid = isinstance(messages, Sequence) and messages and all(isinstance(each, Message) for each in messages)
        if not is_valid or "assistant" in (messages[0].role, messages[-1].role):
            raise ConfigError(
                "A context plug-in must return None, or a list of Messages that neither begins nor ends with the "
                f"assistant's. It returned {messages!r:.80}."
            )
        return self.build(messages)

    def build(self, messages: Sequence[Message]) -> Node:
        """The last node of a path that holds these messages. The agent's own replies keep their sampled tokens."""
        starts = [index for index, message in enumerate(messages) if id(message) in self._sampled]
        bounds = [*starts, len(messages)]
        opening = tuple(messages[: bounds[0]])
        same_root = opening == self._root.messages and tuple(self.tools) == self._root.tools
        node = self._root if same_root else self._agent.prompt(opening, self.tools)
        for start, end in itertools.pairwise(bounds):
            node = self._exchange_below(node, messages[start], tuple(messages[start + 1 : end]))
        return node

    def _exchange_below(self, parent: Node, reply: Message, answer: tuple[Message, ...]) -> Node:
        action, observation = self._sampled[id(reply)]
        if action.parent is not parent:
            action = replace(action, parent=parent, logprobs=(), version=None, source=None, reused=0)
        was_too_long = action.tokens and not observation.tokens
        if was_too_long or answer != observation.messages:
            return self._agent.observe(action, answer or [Message("user", "")])
        return observation if observation.parent is action else replace(observation, parent=action)


def _length(context: Node) -> int:
    """The tokens in a context. For an agent that works in text it is an estimate."""
    if context.length:
        return context.length
    path = context.path()
    characters = len(json.dumps(path[0].tools)) + sum(len(node.text) for node in path)
    pictures = sum(len(message.images) for node in path for message in node.messages)
    return characters // _CHARS_PER_TOKEN + pictures * _TOKENS_PER_PICTURE
