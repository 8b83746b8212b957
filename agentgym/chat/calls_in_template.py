"""Has a chat template write calls: to recognise its format, to write demonstrations, and to place results."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from agentgym.base.errors import ConfigError
from agentgym.chat.template import MARK, Template
from agentgym.chat.tool_format import ToolFormat, read_or_report
from agentgym.core.entries import join_user_entries, native_entry
from agentgym.core.messages import Message, Schema, ToolCall

PROBE_TOOL: Schema = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "Probes the template.",
        "parameters": {"type": "object", "properties": {"text": {"type": "string", "description": "Any."}}},
    },
}
_PROBE_CALL = ToolCall("probe", {"text": MARK}, "call00000")
_QUESTION = {"role": "user", "content": "AGENTGYM0QUESTION"}


@dataclass(frozen=True)
class Exchange:
    """What a template wrote for a reply of calls and for the messages after it."""

    lead: str
    """What stands between the prompt and the first call."""
    calls: str
    ending: str
    """The token at which the model stops."""
    rest: str


def reply_endings(template: Template, tool_format: ToolFormat) -> list[str]:
    """The tokens that end a reply. The first ends an answer."""
    own = [token for token in tool_format.stop_tokens if token in template.source]
    return own or list(filter(None, [template.end_of_turn]))


def render_exchange(
    template: Template, tool_format: ToolFormat, calls: Sequence[ToolCall], following: Sequence[dict[str, object]] = ()
) -> Exchange:
    """Render calls and the entries that follow them, which by default are a result for each."""
    results = following or [native_entry(Message("tool", "RESULT0", call_id=call.id)) for call in calls]
    reply = template.escape(native_entry(Message("assistant", tool_calls=calls)))
    text = template.render([_QUESTION, reply, *join_user_entries(results)]).partition(_QUESTION["content"])[2]
    start = tool_format.find_call(text, calls[0])
    endings = "|".join(map(re.escape, reply_endings(template, tool_format))) or "(?!)"
    ending = re.compile(endings).search(text, start or 0)
    if start is None or ending is None:
        raise ConfigError(f"it finds no call that ends with a stop token in {text!r:.300}")
    lead = text[len(os.path.commonprefix([template.after_question, text])) : start]
    return Exchange(lead, text[start : ending.start()], ending[0], text[ending.end() :])


def misfit(template: Template, tool_format: ToolFormat) -> str | None:
    """Why a format cannot be used with a template, or None if it reads back a call that the template wrote."""
    if not shows_tools(template):
        return "the template does not show the tools"
    try:
        exchange = render_exchange(template, tool_format, [_PROBE_CALL])
    except ConfigError as error:
        return str(error)
    if "RESULT0" not in exchange.rest:
        return "the template does not show a tool's result"
    if exchange.calls.startswith("{") and exchange.lead.strip():  # bare JSON is found inside any other markup
        return f"the template writes {exchange.lead!r:.80} before a call"
    _, calls = read_or_report(tool_format, exchange.calls, [PROBE_TOOL])
    if [replace(call, id=_PROBE_CALL.id) for call in calls] != [_PROBE_CALL]:
        return f"it reads {exchange.calls!r:.200} as {calls}"
    return None


def shows_tools(template: Template) -> bool:
    return PROBE_TOOL["function"]["description"] in (template.try_render([_QUESTION], [PROBE_TOOL]) or "")


def takes_parallel_calls(template: Template, tool_format: ToolFormat) -> bool:
    """Whether one reply can hold several calls. Llama's template refuses them, and gpt-oss's keeps only the first."""
    second = ToolCall("probe", {"text": "SECOND0"}, "call00001")
    try:
        return "SECOND0" in render_exchange(template, tool_format, [_PROBE_CALL, second]).calls
    except ConfigError:
        return False
