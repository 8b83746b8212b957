"""An agent made of a chat format and a policy."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from agentgym.core.completion import Completion
from agentgym.core.images.tokens import model_inputs
from agentgym.core.messages import Message, Schema
from agentgym.core.tree import Node
from agentgym.gym.env import Env
from agentgym.models.policy import Policy, Request

if TYPE_CHECKING:  # it needs the train extra, and samplers import this module without it
    from agentgym.chat.chat import Chat


@dataclass(frozen=True)
class ModelAgent:
    chat: "Chat"
    policy: Policy
    context_length: int | None = None
    temperature: float = 1.0
    stop: Sequence[str] = ()
    remote: bool = False
    """Whether the policy is a server, whose delays are no failure of the agent's."""

    def prompt(self, messages: Sequence[Message], tools: Sequence[Schema]) -> Node:
        return self.chat.prompt(messages, tools)

    async def act(self, context: Node, env: Env, seed: int, max_tokens: int) -> Node:
        completion = await self._generate(context, (), seed, max_tokens)
        return self.chat.action(context, completion, env.tools, self.stop)

    async def _generate(self, context: Node, begun: Sequence[int], seed: int, max_tokens: int) -> Completion:
        request = Request(
            tokens=[*model_inputs(context), *begun],
            max_tokens=max_tokens,
            seed=seed,
            temperature=self.temperature,
            stop_ids=self.chat.stop_ids,
            stop_strings=self.stop,
            begun=len(begun),
            tree=id(context.path()[0]),
        )
        return await self.policy.generate(request)

    async def resume(self, source: Node, reused: int, env: Env, seed: int, max_tokens: int) -> Node:
        """Another action in the same context, which begins with the first `reused` tokens of `source`."""
        assert source.parent is not None
        tokens = source.tokens[:reused]
        logprobs = source.logprobs[:reused]
        rest = await self._generate(source.parent, tokens, seed, max_tokens - reused)
        whole = replace(rest, tokens=tokens + rest.tokens, logprobs=logprobs + rest.logprobs)
        action = self.chat.action(source.parent, whole, env.tools, self.stop)
        return replace(action, source=source, reused=reused, given=min(source.given, reused)) if reused else action

    async def complete(self, context: Node, beginning: str, env: Env, seed: int, max_tokens: int) -> Node:
        """An action that begins with some text, which is cut short if it would leave the model no token of its own."""
        template = self.chat.template
        encoded, _, _ = template.encode(template.escape(beginning))
        given = tuple(encoded[: max_tokens - 1])
        rest = await self._generate(context, given, seed, max_tokens - len(given))
        whole = replace(rest, tokens=given + rest.tokens, logprobs=(0.0,) * len(given) + rest.logprobs)
        return replace(self.chat.action(context, whole, env.tools, self.stop), given=len(given))

    def splice(self, context: Node, reasoning: Node | None, call: Node, env: Env) -> Node:
        """An action in `context` from the tokens of others: all of `call`, or its call after another's reasoning."""
        tokens = call.tokens
        cut = self.chat.call_start(reasoning) if reasoning is not None else 0
        if reasoning is not None and cut and call.messages[0].tool_calls:
            tokens = reasoning.tokens[:cut] + tokens[self.chat.call_start(call) :]
        completion = Completion(tokens, (), call.stop_reason or "stop", call.version or 0)
        action = self.chat.action(context, completion, env.tools, self.stop)
        if action.messages[0].tool_calls != call.messages[0].tool_calls and tokens != call.tokens:
            return self.splice(context, None, call, env)  # the join changed how the call reads
        return action

    def observe(self, action: Node, messages: Sequence[Message]) -> Node:
        return self.chat.observation(action, messages)
