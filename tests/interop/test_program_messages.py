"""The Messages API, from the real `anthropic` client through the proxy to the tokens that the model is given."""

import base64

import pytest

from agentgym import ConfigError, ToolCall
from agentgym.core.completion import Completion
from tests.interop.test_program_pictures import pictures_seen, png
from tests.support import models
from tests.support.programs import (
    BROKEN_CALL,
    PARAMETERS,
    TWO_CALLS,
    is_one_sequence,
    play_in_text,
    play_in_tokens,
    results,
)

pytestmark = pytest.mark.slow
ECHO = {"name": "echo", "description": "Say it.", "input_schema": PARAMETERS}
GO = {"role": "user", "content": "Go."}
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def program(talk):
    """The client checks every reply and event against the API's types."""
    import anthropic

    def run(prompt, base_url, api_key):
        options = {"open_telemetry": False, "_strict_response_validation": True}
        with anthropic.Anthropic(base_url=base_url, api_key=api_key, **options) as client:
            talk(client)
        return "x"

    return run


def ask(client, messages, stream=False, **options):
    options = {"model": "m", "max_tokens": 99, "messages": messages} | options
    if not stream:
        return client.messages.create(**options)
    with client.messages.stream(**options) as events:
        return events.get_final_message()


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def repeated(reply):
    return {"role": "assistant", "content": reply.content}


def result(call, content, **more):
    return {"type": "tool_result", "tool_use_id": call.id, "content": content, **more}


@streamed_or_not
@pytest.mark.parametrize("thinks", [False, True], ids=["plain", "thinking"])
def test_history_that_is_sent_back_extends_the_sampled_tokens(stream, thinks):
    replies = []

    def talk(client):
        options = {"tools": [ECHO]} | ({"thinking": {"type": "adaptive"}} if thinks else {})
        first = ask(client, [GO], stream, system="RULES", **options)
        one, two = first.content[-2:]
        outputs = user(result(one, [{"type": "text", "text": "one"}]), result(two, "errors.txt", is_error=True))
        system = [{"type": "text", "text": "RULES", "cache_control": {"type": "ephemeral"}}]
        replies.extend([first, ask(client, [GO, repeated(first), outputs], stream, system=system, **options)])

    episode, requests, texts = play_in_tokens(program(talk), TWO_CALLS, "done<|im_end|>")
    *thoughts, text, one, two = replies[0].content
    assert [(block.thinking, bool(block.signature)) for block in thoughts] == [("hm", True)] * thinks
    assert (text.text, one.name, one.input, two.input) == ("Both.", "echo", {"b": "é", "a": 1}, {})
    assert [reply.stop_reason for reply in replies] == ["tool_use", "end_turn"]
    function = {"name": "echo", "description": "Say it.", "parameters": PARAMETERS}
    assert texts[0] == models.tokenizer("qwen3").apply_chat_template(
        [{"role": "system", "content": "RULES"}, GO],
        tools=[{"type": "function", "function": function}],
        tokenize=False,
        add_generation_prompt=True,
    )
    assert texts[1] == texts[0] + TWO_CALLS + results("one", "Error: errors.txt")
    assert is_one_sequence(episode)
    assert episode.turns[0].errors == ["raised"]
    assert [reply.usage.input_tokens for reply in replies] == [len(request.tokens) for request in requests]


@streamed_or_not
def test_replies_that_are_cut_stopped_empty_or_unreadable_are_marked_and_keep_their_tokens(stream):
    replies = []

    def talk(client):
        messages = [GO]
        for _ in range(5):
            replies.append(ask(client, messages, stream, tools=[ECHO], stop_sequences=["END", "</a>"]))
            last = replies[-1].content[-1]
            messages += [repeated(replies[-1]), user(result(last, "?")) if last.type == "tool_use" else GO]

    cut = Completion((40, 41, 42), (-1.0,) * 3, "length")
    episode, requests, _ = play_in_tokens(program(talk), cut, "hi END", "<|im_end|>", BROKEN_CALL, "hi</a>")
    assert [(reply.stop_reason, reply.stop_sequence) for reply in replies] == [
        ("max_tokens", None),
        ("stop_sequence", "END"),
        ("end_turn", None),
        ("tool_use", None),
        ("stop_sequence", "</a>"),
    ]
    assert [replies[index].content[0].text for index in (1, 2, 4)] == ["hi", "", "hi"]
    assert (replies[0].usage.output_tokens, replies[3].content[-1].name) == (3, "unreadable_call")
    assert is_one_sequence(episode)
    assert (requests[0].max_tokens, tuple(requests[0].stop_strings)) == (99, ("END", "</a>"))


def test_an_agent_in_text_is_stopped_by_name_and_counted_by_a_guess_with_a_warning():
    def talk(client):
        reply = ask(client, [GO], stop_sequences=["b", "END"])
        assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("a", "stop_sequence", "END")
        assert client.messages.count_tokens(model="m", messages=[GO | {"content": "a" * 40}]).input_tokens == 10

    with pytest.warns(UserWarning, match="estimate"):
        play_in_text(program(talk), lambda messages, tools: "aEND b")


@streamed_or_not
def test_the_clients_own_tool_runner_plays_one_sequence_in_a_thread_that_the_proxy_holds(stream):
    from anthropic import beta_tool

    @beta_tool
    def echo(a: int = 0, b: str = "") -> str:
        """Say it."""
        return f"{a}{b}"

    def talk(client):
        options = {"model": "m", "max_tokens": 99, "system": "RULES", "stream": stream}
        client.beta.messages.tool_runner(messages=[GO], tools=[echo], **options).until_done()

    episode, _, texts = play_in_tokens(program(talk), TWO_CALLS, BROKEN_CALL, "done<|im_end|>")
    assert texts[1] == texts[0] + TWO_CALLS + results("1é", "0")
    assert is_one_sequence(episode)
    assert episode.turns[1].errors == ["raised"]


def test_an_option_that_the_proxy_does_not_know_is_warned_of_by_name():
    with pytest.warns(UserWarning, match="does not know the option 'novelty'"):
        play_in_text(program(lambda client: ask(client, [GO], extra_body={"novelty": 1})))


def test_pictures_reach_the_agent_from_a_message_and_from_a_result_and_calls_can_be_limited():
    def picture(seed):
        source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(png(seed)).decode()}
        return {"type": "image", "source": source}

    def talk(client):
        tools = [ECHO | {"input_examples": [{"a": 1}]}]
        one_call = {"type": "auto", "disable_parallel_tool_use": True}
        first = ask(client, [user(picture(0))], tools=tools, tool_choice=one_call)
        [call] = first.content
        answer = user(result(call, [picture(1)]), {"type": "text", "text": "And?"})
        ask(client, [user(picture(0)), repeated(first), answer], tools=tools)
        assert ask(client, [GO], tools=tools, tool_choice={"type": "none"}).content[0].text == "no tools"

    episode = play_in_text(program(talk), lambda messages, tools: [ToolCall("echo")] * 2 if tools else "no tools")
    first, second, _ = episode.turns
    assert first.action in second.action.path()
    assert pictures_seen(second) == [png(0), png(1)]
    assert [(message.role, message.content) for message in first.observation.messages] == [
        ("tool", ""),
        ("user", "And?"),
    ]
    assert episode.prompt.tools[0]["function"]["description"] == 'Say it.\nExample inputs: [{"a": 1}]'


def test_a_count_is_the_length_of_the_context_that_the_request_then_gets():
    counts = []

    def talk(client):
        messages = [GO]
        for _ in range(2):
            counts.append(client.messages.count_tokens(model="m", messages=messages, tools=[ECHO]).input_tokens)
            messages += [repeated(ask(client, messages, tools=[ECHO])), GO]
        assert client.messages.count_tokens(model="m", messages=messages[:-1], tools=[ECHO]).input_tokens > counts[-1]

    _, requests, _ = play_in_tokens(program(talk), "<think>at length</think>a<|im_end|>", "b<|im_end|>")
    assert counts == [len(request.tokens) for request in requests]


def test_refusals_name_their_cause_in_anthropics_form_and_take_no_turn():
    import anthropic

    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "a"}}
    refused = {
        "web_search_20250305": {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
        "tool_choice.type='any'": {"tools": [ECHO], "tool_choice": {"type": "any"}},
        "output_config.format": {"output_config": {"format": {"type": "json_schema", "schema": {}}}},
        "mcp_servers": {"extra_body": {"mcp_servers": [{"name": "a"}]}},
        "container": {"container": "container_1"},
        "compaction": {"extra_body": {"compaction": {"type": "summarize"}}},
        "no thread": {"extra_body": {"thread": {"type": "continue", "previous_message_id": "msg_9"}}},
        "prefill": {"messages": [GO, {"role": "assistant", "content": "{"}]},
        "'document'": {"messages": [user(document)]},
        "fetches no URL": {"messages": [user({"type": "image", "source": {"type": "url", "url": "a.png"}})]},
        "belongs in": {"messages": [user({"type": "tool_use", "id": "a", "name": "echo", "input": {}})]},
        "max_tokens": {"max_tokens": 0},
    }

    def talk(client):
        for name, options in refused.items():
            with pytest.raises(anthropic.BadRequestError) as error:
                ask(client, **{"messages": [GO]} | options)
            assert (error.value.body["type"], error.value.body["error"]["type"]) == ("error", "invalid_request_error")
            assert name in error.value.body["error"]["message"]
        with pytest.raises(anthropic.AuthenticationError) as error:
            ask(client.with_options(api_key="other"), [GO])
        assert error.value.body["error"]["type"] == "authentication_error"
        with pytest.raises(anthropic.BadRequestError, match="does not serve GET '/v1/files'") as error:
            client.files.list()
        assert error.value.body["type"] == "error"
        assert [model.id for model in client.models.list()] == ["agentgym"]
        ask(client, [GO])

    assert len(play_in_text(program(talk)).turns) == 1
    with pytest.raises(ConfigError, match="web_search"):
        play_in_text(program(lambda client: [ask(client, [GO]), ask(client, [GO], **refused["web_search_20250305"])]))
