"""Turns messages into nodes of tokens, and sampled tokens into messages.

A history is only ever appended to. The template is asked for the first prompt, and after that only for
what it puts between the end of one reply and the start of the next, so sampled tokens are never
encoded again and a template that would rewrite earlier turns gets no chance to.
"""

import bisect
import functools
import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from agentgym.base.errors import ConfigError
from agentgym.chat.calls_in_template import render_exchange, reply_endings, takes_parallel_calls
from agentgym.chat.choosing import choose_format, warn_of_unread_tools
from agentgym.chat.formats import COMPACT, attempts_a_call
from agentgym.chat.formats.compact import describe_tools, write_example_call
from agentgym.chat.images.entries import with_places
from agentgym.chat.images.processor import ImageProcessor, NoVision, images_in
from agentgym.chat.saving import save_tokenizer, training_record
from agentgym.chat.spans import difference, tokens_of, tokens_within, without
from agentgym.chat.template import MARK, Template
from agentgym.chat.tool_format import read_or_report
from agentgym.chat.values import parameter_schemas
from agentgym.core.completion import Completion
from agentgym.core.entries import join_user_entries, native_entry, text_entry, with_system_text
from agentgym.core.images.tokens import own_inputs
from agentgym.core.messages import Message, Schema, ToolCall, needs_eyes
from agentgym.core.tree import Node, Span

_PLACEHOLDER = "\ue000"  # a character for private use, which stands in for a part of a message


class Chat:
    """One model's way of writing a conversation: its template, its stop tokens and its format of tool call."""

    def __init__(
        self,
        tokenizer: Any,
        *,
        tool_format: str = "auto",
        stop_ids: Iterable[int | None] = (),
        template_options: Mapping[str, Any] | None = None,
        images: ImageProcessor | NoVision | None = None,
    ) -> None:
        self.images = images or NoVision()
        trained_options = training_record(tokenizer).get("template_options", {})
        template = Template(tokenizer, {**trained_options, **(template_options or {})})
        choice = choose_format(template, tool_format)
        self.tool_format = choice.name
        self._unread_tools = choice.unread_tools
        self._family = choice.family
        self._native = choice.name != "compact"  # whether the template itself shows tools and calls
        self._format = choice.family if self._native else COMPACT
        self.template = template.with_prelude(self._format.prelude(template.source))
        self._parallel = not self._native or takes_parallel_calls(self.template, self._format)
        self._endings = reply_endings(template, self._family)
        ids = [*stop_ids, tokenizer.eos_token_id, *map(template.control.get, self._endings)]
        self.stop_ids = frozenset(id for id in ids if id is not None)

    def save(self, folder: Path) -> None:
        """Save the tokenizer, with a template that gives these prompts to whoever loads the model."""
        save_tokenizer(self.template, self.tool_format, folder)

    def check_sees_images(self) -> None:
        if isinstance(self.images, NoVision):
            raise self.images.refusal(self.template.tokenizer.name_or_path)

    def prompt(self, messages: Sequence[Message], tools: Sequence[Schema]) -> Node:
        """The root of a tree: everything before the model's first token."""
        seen = self._as_seen(messages)
        shown = list(map(with_places, seen))
        if tools and self._unread_tools:
            warn_of_unread_tools(self.template)
        if tools and not self._native:
            shown = with_system_text(shown, describe_tools(tools))
        if shown[0].role == "system" and not self.template.has_system_role:
            count = 2 if len(shown) > 1 and shown[1].role == "user" else 1
            shown[:count] = [Message("user", "\n\n".join(message.text for message in shown[:count]))]
        conversation = self._conversation(shown, tools)
        listed = tools if self._native else ()
        if isinstance(self.images, ImageProcessor):  # a description may spell the token that stands for a picture
            listed = self.template.escape(list(listed))

        def render(entries: list[dict[str, Any]]) -> str:
            text = self.template.try_render(entries, listed)
            return self.template.render(entries, list(map(_for_strict_templates, listed))) if text is None else text

        text, pictures = self.images.write(render, conversation, seen)
        tokens, spans, text = self.template.encode(text)
        filled = self.images.filled(tokens, tokens_of(pictures, spans))
        return Node(None, "prompt", tuple(messages), text, tuple(tokens), tools=tuple(tools), image_spans=filled)

    def action(self, context: Node, completion: Completion, tools: Sequence[Schema], stop: Sequence[str] = ()) -> Node:
        """The sampled tokens as they are, with the message that they spell."""
        text = self.template.decode(completion.tokens)
        ending = self._ending(completion.tokens)
        reply = self.template.decode(completion.tokens[:-1]) if ending else text
        message = self.read(_cut_at_stop(reply, stop), tools, context.text, ending)
        return Node(
            context,
            "action",
            (message,),
            text,
            completion.tokens,
            completion.logprobs,
            completion.version,
            completion.stop_reason,
        )

    def read(self, reply: str, tools: Sequence[Schema], prompt: str, ending: str) -> Message:
        """The message in a reply, given the text before it and the stop token after it."""
        reasoning, rest = self._family.split_reasoning(reply, tools, prompt)
        content, calls = read_or_report(self._format, rest, tools) if tools else (rest.strip(), [])
        awaits_result = ending in self._endings[1:]
        has_own_markup = any(tag in content for tag in self._family.call_markup)
        if tools and not calls and (awaits_result or has_own_markup or attempts_a_call(content, tools)):
            form = "in the form that the prompt shows" if self._native else "as name(arguments)"
            calls = [ToolCall("", error=f"write it {form}")]
        return Message.from_action(Message("assistant", content, calls, reasoning))

    def written(self, context: Node, message: Message, tools: Sequence[Schema]) -> Node:
        """An action that was not sampled, in the tokens that the model would have to write for it."""
        content = message.content
        calls = ""
        ending = self._endings[0] if self._endings else self.template.tokenizer.eos_token
        if not self._native:
            content = self._entry(message, tools)["content"]
        elif message.tool_calls:
            calls, ending = self._write_calls(Message.from_action(message).tool_calls)
        escape = self.template.escape
        escaped = Message("assistant", escape(content), reasoning=escape(message.reasoning))
        tokens, _, text = self.template.encode(self._family.write_reply(escaped, calls, context.text) + ending)
        return Node(context, "action", (message,), text, tuple(tokens), stop_reason="stop")

    def conversation(self, messages: Sequence[Message], tools: Sequence[Schema]) -> list[Node]:
        """The nodes of a whole conversation up to its last reply. Every reply is an action."""
        opening = list(itertools.takewhile(lambda message: message.role != "assistant", messages))
        prompt = self.prompt(opening, tools)
        return [prompt, *self.continued(prompt, messages[len(opening) :], tools)]

    def continued(self, context: Node, messages: Sequence[Message], tools: Sequence[Schema]) -> list[Node]:
        """The nodes below a context for messages that begin with a reply, up to their last reply."""
        runs = [list(run) for _, run in itertools.groupby(messages, lambda message: message.role == "assistant")]
        nodes = [context]
        for run in runs if len(runs) % 2 else runs[:-1]:
            if run[0].role != "assistant":
                nodes.append(self.observation(nodes[-1], run))
                continue
            for reply in run:
                if nodes[-1].kind == "action":
                    nodes.append(self.observation(nodes[-1], [Message("user", "")]))
                nodes.append(self.written(nodes[-1], reply, tools))
        return nodes[1:]

    def _write_calls(self, calls: Sequence[ToolCall]) -> tuple[str, str]:
        """The calls as the template writes them, and the stop token that follows them."""
        groups = [calls] if self._parallel else [[call] for call in calls]
        exchanges = [render_exchange(self.template, self._format, group) for group in groups]
        text = "\n".join(exchange.calls for exchange in exchanges)
        if not self._parallel and any(call.error for call in read_or_report(self._format, text, ())[1]):
            raise _one_call_a_turn(calls)
        return text, exchanges[-1].ending

    def with_note(self, prompt: Node, note: str) -> list[int]:
        """The tokens of a prompt or an observation, with a note added to the end of its last message."""
        ending, _, _ = self.template.encode(self.template.after_question)
        pairs = zip(reversed(prompt.tokens), reversed(ending), strict=False)
        shared = next((count for count, (ours, theirs) in enumerate(pairs) if ours != theirs), len(ending))
        cut = len(prompt.tokens) - shared
        added, _, _ = self.template.encode(self.template.escape(f"\n\n{note}"))
        inputs = own_inputs(prompt)
        return [*inputs[:cut], *added, *inputs[cut:]]

    def call_start(self, action: Node) -> int:
        """How many of an action's tokens come before its first call. 0 if that cannot be told."""
        [message] = action.messages
        if not message.tool_calls:
            return 0
        thought = action.text.find(message.reasoning)
        after_reasoning = thought + len(message.reasoning)
        start = self._format.find_call(action.text[after_reasoning:], message.tool_calls[0])
        if start is None or thought < 0:
            return 0
        place = after_reasoning + start
        counts = range(1, len(action.tokens) + 1)
        return bisect.bisect_right(counts, place, key=lambda count: len(self.template.decode(action.tokens[:count])))

    def observation(self, action: Node, messages: Sequence[Message]) -> Node:
        """Everything between a reply and the next one, with the tokens of bodies and warnings located."""
        seen = self._as_seen(messages)
        text, pictures = self._bridge(action, seen)
        tokens, spans, plain = self.template.encode(text)
        # Encoded first and dropped after: some tokenizers treat the start of a text differently.
        written = self._already_written(self._ending(action.tokens), text)
        skip = sum(start < len(written) for start, _ in spans)
        tokens = tokens[skip:]
        spans = spans[skip:]
        plain = plain.removeprefix(written)
        of_pictures = tokens_of(pictures, spans)
        return Node(
            action,
            "observation",
            tuple(messages),
            plain,
            tuple(tokens),
            body=without(self._locate("content", action, seen, text, spans), of_pictures),
            warning=self._locate("warning", action, seen, text, spans),
            image_spans=self.images.filled(tokens, of_pictures),
        )

    def _as_seen(self, messages: Sequence[Message]) -> Sequence[Message]:
        """A model that cannot see reads the words that stand for each picture, and is refused if there are none."""
        if isinstance(self.images, ImageProcessor) or not images_in(messages):
            return messages
        if any(map(needs_eyes, messages)):
            self.check_sees_images()
        return [replace(message, images=()) for message in messages]

    def _already_written(self, sampled: str, bridge: str) -> str:
        """The start of a bridge for which a reply's stop token stands, as `<|return|>` does for gpt-oss's `<|end|>`."""
        endings = "|".join(map(re.escape, self._endings))
        closing = re.match(rf"\s*({re.escape(self.template.end_of_turn)})?({endings})?", bridge)
        assert closing is not None
        token = closing[2] or closing[1]
        if not (sampled and token):
            return ""
        openers = self._family.opening_stop_tokens
        stands_for_it = sampled == token or not (sampled in openers or token in openers)
        return closing[0] if stands_for_it else ""

    def _locate(
        self, part: str, action: Node, messages: Sequence[Message], text: str, spans: Sequence[Span]
    ) -> tuple[Span, ...]:
        """The tokens of one field of each message, found by seeing what changes in `text` when it is replaced."""
        placeholder: dict[str, Any] = {part: _PLACEHOLDER} | ({"images": ()} if part == "content" else {})
        found: list[Span] = []
        for index, message in enumerate(messages):
            if getattr(message, part) and message.role != "assistant":
                changed = list(messages)
                changed[index] = replace(message, **placeholder)
                characters = difference(text, self._bridge(action, changed)[0])
                found += tokens_within(spans, characters)
        return tuple(found)

    def _ending(self, tokens: Sequence[int]) -> str:
        """The stop token that closes a reply, if it has one."""
        return self.template.decode(tokens[-1:]).strip() if tokens and tokens[-1] in self.stop_ids else ""

    def _bridge(self, action: Node, messages: Sequence[Message]) -> tuple[str, list[Span]]:
        """What the template writes after the last token of a reply's content, and where the pictures are in that."""
        shown = [Message("user", "a"), Message("assistant", MARK), *map(with_places, messages)]
        render = functools.partial(self._render_bridge, action, messages)
        return self.images.write(render, self._conversation(shown, ()), messages)

    def _render_bridge(self, action: Node, messages: Sequence[Message], conversation: list[dict[str, Any]]) -> str:
        if not (self._native and messages and messages[0].role == "tool"):
            return self.template.render(conversation).partition(MARK)[2]
        calls = _answered_calls(action, messages)
        shown = calls if self._parallel else calls[:1]
        exchange = render_exchange(self.template, self._format, shown, conversation[2:])
        return exchange.ending + exchange.rest

    def _conversation(self, messages: Sequence[Message], tools: Sequence[Schema]) -> list[dict[str, Any]]:
        entries: list[dict[str, Any]] = []
        for message in messages:
            if len(message.tool_calls) > 1 and not self._parallel:
                raise _one_call_a_turn(message.tool_calls)
            entry = self._entry(message, tools)
            if entries and entry["role"] == "system" and not self.template.has_late_system_role:
                entry["role"] = "user"
            entries.append(self.template.escape(entry))
        return join_user_entries(entries)

    def _entry(self, message: Message, tools: Sequence[Schema]) -> dict[str, Any]:
        if self._native:
            return native_entry(message)
        return text_entry(message, (write_example_call(call, tools) for call in message.tool_calls))


def _for_strict_templates(tool: Schema) -> Schema:
    """Some templates fail on a tool with no description or parameters, and gpt-oss's on a choice's default of 1."""
    function = {"description": "", "parameters": {"type": "object"}} | tool["function"]
    properties = parameter_schemas(tool)
    for name, schema in properties.items():
        if isinstance(schema, dict) and {"enum", "oneOf"} & schema.keys() and "default" in schema:
            default = schema["default"]
            properties[name] = schema | {"default": default if isinstance(default, str) else json.dumps(default)}
    return tool | {"function": function | {"parameters": function["parameters"] | {"properties": properties}}}


def _answered_calls(action: Node, messages: Sequence[Message]) -> list[ToolCall]:
    """A call for each result, since some templates count them or head a result with its tool's name."""
    calls = action.messages[0].tool_calls
    answered = []
    for index, result in enumerate(message for message in messages if message.role == "tool"):
        call = next((call for call in calls if call.id == result.call_id), calls[index] if index < len(calls) else None)
        name = call.name if call and re.fullmatch(r"[\w.-]+", call.name) else "unknown"
        answered.append(ToolCall(name, id=result.call_id or ""))
    return answered


def _one_call_a_turn(calls: Sequence[ToolCall]) -> ConfigError:
    return ConfigError(
        f"The model's chat template takes one call a turn, and an example or demonstration makes {len(calls)}. "
        'Give each call its own turn, or set model.tool_format="compact".'
    )


def _cut_at_stop(text: str, stop: Sequence[str]) -> str:
    """The reply without its stop string, unless that closes a tag or a call and so belongs to it."""
    found = [(text.index(string), string) for string in stop if string in text]
    if not found:
        return text
    start, string = min(found)
    return text[: start + len(string)] if string.startswith(("</", ")", "}")) else text[:start]
