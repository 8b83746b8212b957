"""A scripted server for the Responses API, whose requests and replies are checked against the `openai` package."""

import contextlib
import functools
from collections.abc import Iterable

import pydantic

from tests.support.chat_server import chat_server, refusal


def message(text, *, id="msg_1", **more):
    part = text if isinstance(text, dict) else {"type": "output_text", "text": text, "annotations": []}
    return {"type": "message", "id": id, "role": "assistant", "status": "completed", "content": [part], **more}


def call(name, arguments, call_id="call_a"):
    return {"type": "function_call", "id": f"fc_{call_id}", "call_id": call_id, "name": name, "arguments": arguments}


def reasoning(summary, *, id="rs_1", encrypted="sealed"):
    parts = [{"type": "summary_text", "text": summary}]
    return {"type": "reasoning", "id": id, "summary": parts, "encrypted_content": encrypted}


def response(*output, cut=None, usage=(10, 2), cached=0, **more):
    """Fields that have no value are there as null, as they are in many servers' replies."""
    from openai.types.responses import Response

    counts = {
        "input_tokens": usage[0],
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "output_tokens": usage[1],
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": sum(usage),
    }
    fields = {"id": "resp_1", "object": "response", "created_at": 0, "model": "m", "usage": counts}
    fields |= {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
    fields["status"] = "incomplete" if cut else "completed"
    fields["incomplete_details"] = {"reason": cut} if cut else None
    fields["output"] = [message(item) if isinstance(item, str) else item for item in output]
    return 200, Response.model_validate(fields | more).model_dump(mode="json", by_alias=True)


@functools.cache
def _request_type():
    from openai.types.responses.response_create_params import ResponseCreateParamsNonStreaming

    return pydantic.TypeAdapter(ResponseCreateParamsNonStreaming)


def _read_through(value):
    """pydantic checks an `Iterable` only as it is read."""
    if isinstance(value, dict):
        return {key: _read_through(inner) for key, inner in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [_read_through(inner) for inner in value]
    return value


def check_request(body):
    """The package's types, and the rules for a conversation that types cannot state."""
    assert _read_through(_request_type().validate_python(body)) == body, "It has a field that the API lacks."
    items = body["input"]
    calls = [item["call_id"] for item in items if item["type"] == "function_call"]
    results = [item["call_id"] for item in items if item["type"] == "function_call_output"]
    assert sorted(calls) == sorted(results)
    for item, following in zip(items, [*items[1:], {}], strict=True):
        if item["type"] == "reasoning":
            assert item.get("encrypted_content") or item.get("content"), "Nothing is stored under this id."
            assert "id" in following, "Reasoning needs the item that followed it."


@contextlib.contextmanager
def responses_server(script):
    """As `chat_server`, with no route for chat completions. A request that is not valid fails the test."""
    problems = []

    def checked(body):
        try:
            check_request(body)
        except (AssertionError, pydantic.ValidationError) as problem:
            problems.append(problem)
            return refusal(401, "The test has failed.")
        if body.get("max_output_tokens", 16) < 16:
            words = "Invalid 'max_output_tokens': integer below minimum value. Expected a value >= 16."
            return refusal(400, words, param="max_output_tokens", code="integer_below_min_value")
        return script(body)

    _request_type()
    with chat_server(lambda body: (404, "Not Found"), {"/v1/responses": checked}) as server:
        try:
            yield server
        finally:
            if problems:
                raise problems[0]
