"""An agent made of a chat format and a policy."""

from collections.abc import Sequence
from dataclasses import dataclass

from agentgym.agents.agent import Policy, Request
from agentgym.agents.chat import Chat
from agentgym.core.env import Env
from agentgym.core.messages import Message, Schema
from agentgym.core.tree import Node


@dataclass(frozen=True)
class ModelAgent:
    chat: Chat
    policy: Policy
    context_length: int | None = None
    temperature: float = 1.0
    stop: Sequence[str] = ()

    def prompt(self, messages: Sequence[Message], tools: Sequence[Schema]) -> Node:
        return self.chat.prompt(messages, tools)

    async def act(self, context: Node, env: Env, seed: int, max_tokens: int) -> Node:
        request = Request(context.context(), max_tokens, seed, self.temperature, self.chat.stop_ids, self.stop)
        return self.chat.action(context, await self.policy.generate(request), env.tools, self.stop)

    def observe(self, action: Node, messages: Sequence[Message]) -> Node:
        return self.chat.observation(action, messages)
