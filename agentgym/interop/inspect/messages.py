"""Reads what an Inspect task asks of a model, and writes the reply in Inspect's types."""

import json
from collections.abc import Sequence
from dataclasses import replace

from inspect_ai import model as inspect_model
from inspect_ai import tool as inspect_tool

from agentgym.base.errors import ConfigError
from agentgym.core.images.content import Part, join_parts
from agentgym.core.images.image import from_url
from agentgym.core.messages import ChatReply, ChatRequest, Message, Schema, ToolCall, with_content
from agentgym.interop.proxy.protocol import write_arguments

# Settings that change what a reply must be, with the values that ask for nothing. Those that only steer
# sampling, such as temperature, are passed over: a token must come from the distribution that is trained.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "num_choices": (None, 1),
    "logprobs": (None, False),
    "prompt_logprobs": (None,),
    "response_schema": (None,),
    "modalities": (None, []),
}
_ERROR_KINDS = {"parsing": "arguments", "timeout": "timeout"}


def read_request(
    messages: Sequence[inspect_model.ChatMessage],
    tools: Sequence[inspect_tool.ToolInfo],
    tool_choice: inspect_tool.ToolChoice,
    config: inspect_model.GenerateConfig,
) -> ChatRequest:
    for name, plain in _UNSUPPORTED.items():
        if getattr(config, name) not in plain:
            raise ConfigError(f"The Inspect task sets {name}, which agentgym's models do not support. Leave it out.")
    if tool_choice not in ("auto", "none"):
        raise ConfigError(
            f"The Inspect task sets tool_choice={tool_choice!r}, and agentgym's models cannot be forced to call a "
            'tool. Use "auto", and ask for the call in the prompt.'
        )
    return ChatRequest(
        tuple(map(_read_message, messages)),
        tools=tuple(map(_schema, tools)),
        max_tokens=config.max_tokens,
        stop=tuple(filter(None, config.stop_seqs or ())),
    )


def write_output(reply: ChatReply, model_name: str) -> inspect_model.ModelOutput:
    content: str | list[inspect_model.Content] = reply.content
    if reply.reasoning:
        reasoning = inspect_model.ContentReasoning(reasoning=reply.reasoning)
        content = [reasoning, inspect_model.ContentText(text=reply.content)]
    calls = list(map(_write_call, reply.tool_calls))
    message = inspect_model.ChatMessageAssistant(
        content=content, tool_calls=calls or None, model=model_name, source="generate"
    )
    usage = inspect_model.ModelUsage(
        input_tokens=reply.prompt_tokens,
        output_tokens=reply.completion_tokens,
        total_tokens=reply.prompt_tokens + reply.completion_tokens,
    )
    choice = inspect_model.ChatCompletionChoice(message=message, stop_reason=_stop_reason(reply))
    return inspect_model.ModelOutput(model=model_name, choices=[choice], usage=usage)


def _stop_reason(reply: ChatReply) -> inspect_model.StopReason:
    if reply.withheld:
        return "content_filter"
    if reply.cut_short:
        return "max_tokens"
    return "tool_calls" if reply.tool_calls else "stop"


def _read_message(message: inspect_model.ChatMessage) -> Message:
    read = Message(message.role)
    if message.role == "assistant":
        read = replace(read, tool_calls=tuple(map(_read_call, message.tool_calls or ())))
    elif message.role == "tool":
        read = replace(read, call_id=message.tool_call_id or "")
        if message.error:  # worded as Inspect words it for OpenAI's models
            kind = _ERROR_KINDS.get(message.error.type, "raised")
            return replace(read, content=f"Error: {message.error.message}", error=kind)
    return with_content(read, join_parts(_parts(message)))


def _parts(message: inspect_model.ChatMessage) -> list[Part]:
    """Reasoning is left out, since a reply that is repeated keeps its own tokens."""
    if isinstance(message.content, str):
        return [message.content]
    parts: list[Part] = []
    for content in message.content:
        if content.type == "text":
            parts.append(content.text)
        elif content.type == "image":
            parts.append(from_url(content.image))  # Inspect has made it a data: URL
        elif content.type != "reasoning":
            raise ConfigError(
                f"The Inspect task shows a model {content.type} content, and agentgym's models read only text and "
                "pictures. Leave it out."
            )
    return parts


def _read_call(call: inspect_tool.ToolCall) -> ToolCall:
    """A call that could not be read comes back as the proxy's clients would send it, which `History` recognises."""
    return ToolCall.from_raw(call.function, call.parse_error or call.arguments, call.id)


def _write_call(call: ToolCall) -> inspect_tool.ToolCall:
    name = call.name or "unknown"
    written = write_arguments(call)
    if call.error:
        return inspect_tool.ToolCall(call.id, name, {}, parse_error=written)
    return inspect_tool.ToolCall(call.id, name, json.loads(written))


def _schema(tool: inspect_tool.ToolInfo) -> Schema:
    parameters = tool.parameters.model_dump(exclude_none=True)
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}
