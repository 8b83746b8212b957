"""What an attempt needs to serve a `ChatRequest`, from an environment that keeps the history itself."""

from collections.abc import Sequence
from dataclasses import replace

from agentgym.agents.agent import Agent
from agentgym.agents.model_agent import ModelAgent
from agentgym.core.messages import ChatReply, ChatRequest, Message, before_stop
from agentgym.core.tree import Node


def news(request: ChatRequest, turn: int) -> tuple[Message, ...]:
    """What a turn's observation holds. Of a request that goes elsewhere in the tree, that is only its end."""
    return request.messages if request.after == turn else request.messages[-1:]


def said(context: Node | None) -> list[tuple[Message, ...]]:
    return [node.messages for node in context.path()] if context else []


def stopping_at(agent: Agent, stop: Sequence[str]) -> Agent:
    return replace(agent, stop=(*agent.stop, *stop)) if stop and isinstance(agent, ModelAgent) else agent


def cut_at_stop(action: Node, stop: Sequence[str], agent: Agent) -> Node:
    """An agent that works in text writes on past a request's stop string. Later turns must not see that part."""
    [message] = action.messages
    if action.tokens or (content := before_stop(message.content, stop)) == message.content:
        return action
    message = replace(message, content=content)
    cut = replace(action, messages=(message,), text=message.text, stop_reason="stop")
    if action in (usage := getattr(agent, "usage", {})):
        usage[cut] = usage.pop(action)
    return cut


def as_reply(action: Node, agent: Agent) -> ChatReply:
    """An endpoint's agent has no tokens, and keeps its server's counts as `usage`."""
    [message], own = action.messages, (action.length - len(action.tokens), len(action.tokens))
    read, written = getattr(agent, "usage", {}).get(action, own)
    return ChatReply(
        "assistant",
        message.content,
        message.tool_calls,
        message.reasoning,
        prompt_tokens=read,
        completion_tokens=written,
        cut_short=action.stop_reason == "length",
    )
