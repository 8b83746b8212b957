"""Agents that are Python functions and work in text alone: the oracle, the random agent, and the user's."""

import inspect
from collections.abc import Awaitable, Callable, Sequence

import numpy as np

from agentgym.agents.text_agent import TextAgent
from agentgym.base.concurrency import in_thread, is_async
from agentgym.base.errors import ConfigError
from agentgym.core.messages import Action, Message, Schema
from agentgym.core.tree import Node
from agentgym.gym.env import Env

Choose = Callable[[Node, Env, int], Awaitable[Action]]
AgentFunction = Callable[[list[Message], Sequence[Schema]], Action | Awaitable[Action]]


class NoOracle(ConfigError):
    """The oracle was asked to play an environment that has none."""


class ScriptedAgent(TextAgent):
    remote = False

    def __init__(self, choose: Choose, *, reads_context: bool = False) -> None:
        self._choose = choose
        self.reads_context = reads_context
        """The oracle and the random agent look only at the environment."""

    async def act(self, context: Node, env: Env, seed: int, max_tokens: int) -> Node:
        message = Message.from_action(await self._choose(context, env, seed))
        return Node(context, "action", (message,), message.text, stop_reason="stop")


def oracle_agent() -> ScriptedAgent:
    async def choose(context: Node, env: Env, seed: int) -> Action:
        try:
            return await env._thread.run(env.oracle) if env.blocking else env.oracle()
        except NotImplementedError as error:
            said = str(error) or "This environment has no oracle."
            raise NoOracle(f"{said} Without one, choose another agent.") from None

    return ScriptedAgent(choose)


def random_agent() -> ScriptedAgent:
    async def choose(context: Node, env: Env, seed: int) -> Action:
        return env.random_action(np.random.default_rng(seed))

    return ScriptedAgent(choose)


def function_agent(function: AgentFunction) -> ScriptedAgent:
    """An agent from `function(messages, tools) -> action`, sync or async."""
    on_the_loop = is_async(function)

    async def choose(context: Node, env: Env, seed: int) -> Action:
        messages = [message for node in context.path() for message in node.messages]
        action = function(messages, env.tools) if on_the_loop else await in_thread(function, messages, env.tools)
        return await action if inspect.isawaitable(action) else action

    return ScriptedAgent(choose, reads_context=True)


SCRIPTED_AGENTS = {"oracle": oracle_agent, "random": random_agent}
