"""A model's own chat template: what it supports, and rendering in which content stays content."""

import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeVar, cast

import jinja2

from agentgym.base.errors import ConfigError, describe
from agentgym.core.messages import Schema
from agentgym.core.tree import Span

Conversation = Sequence[Mapping[str, Any]]

MARK = "AGENTGYM0MARK"
"""Stands in for content, to find where a template puts it."""
_BREAK = "\ufdd0"  # a Unicode noncharacter, reserved for a program's internal use
_PRELUDE_START = "{#- Added by agentgym, so that this template gives the prompts that the model was trained on. #}"
_PRELUDE_END = "{#- The model's own template follows. #}\n"

_Content = TypeVar("_Content")


class Template:
    def __init__(self, tokenizer: Any, options: Mapping[str, Any] | None = None) -> None:
        if not tokenizer.chat_template:
            raise ConfigError(
                f"{tokenizer.name_or_path or 'The tokenizer'} has no chat template. Choose an instruction-tuned "
                "model, or give a Jinja file as model.chat_template."
            )
        self.tokenizer = tokenizer
        self.options = dict(options or {})
        given = tokenizer.chat_template
        named = given if isinstance(given, dict) else {"default": given}
        self.sources = {name: _without_prelude(source) for name, source in named.items()}
        """The model's own Jinja, by name. A few models have a "tool_use" template beside the "default" one."""
        self.source = "\n".join(self.sources.values())
        self.prelude = ""
        """Jinja that runs before the model's own."""
        added = tokenizer.added_tokens_decoder
        self.control = {
            token.content: id
            for id, token in added.items()
            if len(token.content.strip()) > 1 and (token.special or token.content in self.source)
        }
        """The ids of the tokens that give a conversation its structure, by their text."""
        self._control_pattern = re.compile("|".join(map(re.escape, self.control)) or "(?!)")
        user = {"role": "user", "content": "a"}
        system = {"role": "system", "content": MARK}
        self.wants_parts = False
        """Whether it shows only content that is a list of parts, as some templates for pictures do."""
        if MARK not in (self.try_render([user | {"content": MARK}]) or ""):
            self.wants_parts = MARK in (self.try_render([_in_parts(user | {"content": MARK})]) or "")
        self.has_system_role = MARK in (self.try_render([system, user]) or "")
        late = self.try_render([user, {"role": "assistant", "content": "REPLY0"}, system, user]) or ""
        self.has_late_system_role = MARK in late.partition("REPLY0")[2]
        after_reply = self.render([user, {"role": "assistant", "content": MARK}, user]).partition(MARK)[2]
        ending = self._control_pattern.match(after_reply.lstrip())
        self.end_of_turn = ending[0] if ending else ""
        """The control token that closes a reply, if there is one."""
        self.after_question = self.render([{"role": "user", "content": MARK}]).partition(MARK)[2]
        """What the template writes between a user's text and the model's reply."""

    def with_prelude(self, prelude: str) -> Self:
        changed = copy.copy(self)
        changed.prelude = prelude
        return changed

    def render(self, conversation: Conversation, tools: Sequence[Schema] = ()) -> str:
        """The conversation as text, up to where the model's next reply begins."""
        name = "tool_use" if tools and "tool_use" in self.sources else "default"
        try:
            text: str = self.tokenizer.apply_chat_template(
                list(map(_in_parts, conversation) if self.wants_parts else conversation),
                tools=list(tools) or None,
                chat_template=after_prelude(self.prelude, self.sources[name]),
                tokenize=False,
                add_generation_prompt=True,
                **self.options,
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            roles = ", ".join(message["role"] for message in conversation)
            raise ConfigError(f"The model's chat template refused the messages ({roles}): {describe(error)}") from error
        return text

    def try_render(self, conversation: Conversation, tools: Sequence[Schema] = ()) -> str | None:
        try:
            return self.render(conversation, tools)
        except ConfigError:
            return None

    def escape(self, content: _Content) -> _Content:
        """Mark the control tokens that content spells out, at any depth, so that `encode` reads them as plain text."""
        if isinstance(content, Mapping):
            return cast(_Content, {self.escape(key): self.escape(value) for key, value in content.items()})
        if isinstance(content, list | tuple):
            return cast(_Content, list(map(self.escape, content)))
        if not isinstance(content, str):
            return content
        text = content.encode(errors="replace").decode().replace(_BREAK, "\ufffd")
        return cast(_Content, self._control_pattern.sub(lambda match: match[0][0] + _BREAK + match[0][1:], text))

    def encode(self, text: str) -> tuple[list[int], list[Span], str]:
        """The tokens of rendered text, each one's span in it, and the text without escapes."""
        tokens: list[int] = []
        spans: list[Span] = []
        offset = 0
        pieces = text.split(_BREAK)
        for piece in pieces:
            encoded = self.tokenizer(piece, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            tokens += encoded["input_ids"]
            spans += [(offset + start, offset + end) for start, end in encoded["offset_mapping"]]
            offset += len(piece) + 1
        return tokens, spans, "".join(pieces)

    def decode(self, tokens: Sequence[int]) -> str:
        text: str = self.tokenizer.decode(list(tokens), skip_special_tokens=False, clean_up_tokenization_spaces=False)
        return text


def _in_parts(entry: Mapping[str, Any]) -> Mapping[str, Any]:
    content = entry.get("content")
    return {**entry, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else entry


def after_prelude(prelude: str, source: str) -> str:
    """One template, in which `prelude` runs first and writes nothing."""
    return f"{_PRELUDE_START}\n{prelude.strip()}\n{_PRELUDE_END}{source}" if prelude else source


def _without_prelude(source: str) -> str:
    """A saved model's template has one. Removing it means that saving the model again does not add a second."""
    return source.partition(_PRELUDE_END)[2] if source.startswith(_PRELUDE_START) else source
