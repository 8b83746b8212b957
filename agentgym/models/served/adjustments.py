"""Changes that make a request acceptable to a server that refused it. Each is learnt from the server's own words."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from agentgym.models.served.apis import Api
from agentgym.models.served.failures import Failure
from agentgym.models.served.replies import REASONING_FIELDS
from agentgym.models.served.responses_replies import REASONING_ITEMS

# If a refusal names several, the one that changes the results least goes first.
_OPTIONAL_FIELDS = ("seed", "stop", "temperature", "include")
_WANTS_REASONING = re.compile(r"passed back|missing|signature", re.IGNORECASE)
_ABOUT_REASONING_ITEMS = re.compile(r"reasoning|encrypted|\bphase\b", re.IGNORECASE)
# Gemini's documented stand-in, for a call that it did not write.
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


@dataclass(frozen=True)
class Adjustments:
    api: Api
    dropped: frozenset[str] = frozenset()
    """Fields of the request, or reasoning fields of its messages, that are left out."""
    renames_limit: bool = False
    """Whether `max_tokens` is sent as `max_completion_tokens`."""
    fills_reasoning: bool = False
    """Whether an assistant's message that the model did not write, such as an example, gets empty reasoning."""
    fills_signatures: bool = False
    """Whether a call that the model did not write gets a stand-in for its signature."""
    fills_empty_text: bool = False
    """Whether a message with no text is sent as "(empty)"."""
    separates_results: bool = False
    """Whether an assistant's message goes between a tool's result and a user's message, such as one with pictures."""

    def apply(self, body: Mapping[str, Any]) -> dict[str, Any]:
        """The request as it is sent, in the form of the API."""
        adjusted = self._without_dropped(body)
        adjusted["messages"] = [self._adjust_message(message) for message in self._separated(body["messages"])]
        written = self.api.write(adjusted)
        if self.renames_limit and "max_tokens" in written:
            written["max_completion_tokens"] = written.pop("max_tokens")
        return written

    def left_out(self, body: Mapping[str, Any]) -> tuple[str, ...]:
        """The dropped fields that this request would have had."""
        whole = self.apply(body)
        kept = {name: replace(self, dropped=self.dropped - {name}) for name in sorted(self.dropped)}
        return tuple(name for name, adjustments in kept.items() if adjustments.apply(body) != whole)

    def after(self, failure: Failure, body: Mapping[str, Any], chosen: Collection[str]) -> "Adjustments | None":
        """These and one more that the failure asks for, or None. The fields that the user has `chosen` stay."""
        if not failure.invalid_request:
            return None
        refused = self.apply(body)
        return next((more for more in self._asked_for(failure.text, chosen) if more.apply(body) != refused), None)

    def _asked_for(self, text: str, chosen: Collection[str]) -> Iterator["Adjustments"]:
        if "max_completion_tokens" in text and "max_tokens" not in chosen:
            yield replace(self, renames_limit=True)
        wants_reasoning = _WANTS_REASONING.search(text)
        for name in _OPTIONAL_FIELDS if wants_reasoning else (*_OPTIONAL_FIELDS, *REASONING_FIELDS):
            if name not in chosen and re.search(rf"\b{name}\b", text, re.IGNORECASE):
                yield replace(self, dropped=self.dropped | {name})
        if _ABOUT_REASONING_ITEMS.search(text):
            yield replace(self, dropped=self.dropped | {REASONING_ITEMS})
        if wants_reasoning and "reasoning_content" in text:
            yield replace(self, fills_reasoning=True)
        if "thought_signature" in text:
            yield replace(self, fills_signatures=True)
        if "empty" in text:
            yield replace(self, fills_empty_text=True)
        if "role 'user' after role 'tool'" in text:
            yield replace(self, separates_results=True)

    def _separated(self, messages: Sequence[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
        previous = None
        for message in messages:
            if self.separates_results and previous == "tool" and message["role"] == "user":
                yield {"role": "assistant", "content": "(continued)"}
            yield message
            previous = message["role"]

    def _adjust_message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        adjusted = self._without_dropped(message)
        if self.fills_reasoning and message["role"] == "assistant":
            adjusted.setdefault("reasoning_content", "")
        if "tool_calls" in message:
            adjusted["tool_calls"] = [self._without_dropped(call) for call in message["tool_calls"]]
            if self.fills_signatures:  # only the first call of a reply has one
                adjusted["tool_calls"][0].setdefault("extra_content", _NO_SIGNATURE)
        elif self.fills_empty_text and not str(message["content"]).strip():
            adjusted["content"] = "(empty)"
        return adjusted

    def _without_dropped(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in fields.items() if name not in self.dropped}
