"""What an attempt needs to serve a `ChatRequest`, from an environment that keeps the history itself."""

from collections.abc import Sequence
from dataclasses import replace

from agentgym.agents.agent import Agent
from agentgym.agents.model_agent import ModelAgent
from agentgym.core.messages import ChatReply, ChatRequest, Message, before_stop, first_stop
from agentgym.core.tree import Node, Usage


def new_messages(request: ChatRequest, turn: int) -> tuple[Message, ...]:
    """What a turn's observation holds. Of a request that goes elsewhere in the tree, that is only its end."""
    return request.messages if request.after == turn else request.messages[-1:]


def history(context: Node | None) -> list[tuple[Message, ...]]:
    return [node.messages for node in context.path()] if context else []


def stopping_at(agent: Agent, stop: Sequence[str]) -> Agent:
    return replace(agent, stop=(*agent.stop, *stop)) if stop and isinstance(agent, ModelAgent) else agent


def cut_at_stop(action: Node, stop: Sequence[str]) -> Node:
    """An agent that works in text writes on past a request's stop string. Later turns must not see that part."""
    [message] = action.messages
    content = before_stop(message.content, stop)
    if action.tokens or content == message.content:
        return action
    # As with a model's tokens, the stop string is in the text and not in the message.
    written = replace(message, content=f"{content}{first_stop(message.content, stop)}")
    return replace(action, messages=(replace(message, content=content),), text=written.text, stop_reason="stop")


def as_reply(action: Node, stop: Sequence[str] = ()) -> ChatReply:
    [message] = action.messages
    usage = action.usage or Usage(0, 0)
    return ChatReply(
        "assistant",
        message.content,
        message.tool_calls,
        message.reasoning,
        prompt_tokens=usage.input_tokens,
        completion_tokens=usage.output_tokens,
        cut_short=action.stop_reason == "length",
        withheld=action.stop_reason == "content_filter",
        stop_string=first_stop(action.text, stop),
    )
