"""The Responses API, from the real `openai` client through the proxy to the tokens that the model is given."""

import json

import openai
import pytest

import agentgym
from agentgym import ConfigError, Image, ToolCall
from agentgym.core.completion import Completion
from tests.interop.test_program_pictures import pictures_seen, png
from tests.support import models
from tests.support.chat_server import chat_server, completion
from tests.support.endpoints import Doubling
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
ECHO = {"type": "function", "name": "echo", "description": "Say it.", "parameters": PARAMETERS, "strict": False}
GO = {"role": "user", "content": "Go."}
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def program(talk):
    """The client checks every reply and event against the API's types."""

    def run(prompt, base_url, api_key):
        with openai.OpenAI(base_url=base_url, api_key=api_key, _strict_response_validation=True) as client:
            talk(client.responses)
        return "x"

    return run


def ask(responses, stream=False, **options):
    if not stream:
        return responses.create(model="m", **options)
    *_, last = responses.create(model="m", stream=True, **options)
    assert last.type == f"response.{last.response.status}"
    return last.response


def result(call, output):
    return {"type": "function_call_output", "call_id": call.call_id, "output": output}


@streamed_or_not
@pytest.mark.parametrize("history", ["items", "bare items", "references", "previous_response_id"])
def test_each_way_of_sending_history_back_extends_the_sampled_tokens(stream, history):
    replies = []

    def talk(responses):
        options = {"instructions": "RULES", "tools": [ECHO], "stream": stream}
        first = ask(responses, input="Go.", **options)
        _, text, *calls = first.output
        if history == "items":
            earlier = [GO, *first.output]
        elif history == "bare items":
            bare = [call.model_dump(include={"type", "call_id", "name", "arguments"}) for call in calls]
            earlier = [GO, *bare, {"role": "assistant", "content": text.content[0].text}]
        elif history == "references":
            earlier = [GO, *({"id": item.id} for item in first.output)]
            earlier[-1]["type"] = "item_reference"  # which the others may leave out
        else:
            earlier = []
            options["previous_response_id"] = first.id
        outputs = [result(calls[0], "one"), result(calls[1], [{"type": "input_text", "text": "two"}])]
        replies.extend([first, ask(responses, input=[*earlier, *outputs], **options)])

    episode, requests, texts = play_in_tokens(program(talk), TWO_CALLS, "done<|im_end|>")
    reasoning, _, *calls = replies[0].output
    assert (reasoning.content[0].text, replies[0].output_text, replies[1].output_text) == ("hm", "Both.", "done")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [("echo", {"b": "é", "a": 1}), ("echo", {})]
    function = {"name": "echo", "description": "Say it.", "parameters": PARAMETERS}
    assert texts[0] == models.tokenizer("qwen3").apply_chat_template(
        [{"role": "system", "content": "RULES"}, GO],
        tools=[{"type": "function", "function": function}],
        tokenize=False,
        add_generation_prompt=True,
    )
    assert texts[1] == texts[0] + TWO_CALLS + results("one", "two")
    assert is_one_sequence(episode)
    assert [reply.usage.input_tokens for reply in replies] == [len(request.tokens) for request in requests]


def test_the_clients_own_accumulator_rebuilds_a_reply_from_the_events():
    events = []

    def talk(responses):
        with responses.stream(model="m", input="Go.", tools=[ECHO], reasoning={"summary": "auto"}) as stream:
            events.extend(stream)

    play_in_tokens(program(talk), TWO_CALLS)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [(event.type.split(".")[1], event.delta) for event in events if event.type.endswith(".delta")] == [
        ("reasoning_summary_text", "hm"),
        ("reasoning_text", "hm"),
        ("output_text", "Both."),
        ("function_call_arguments", '{"b": "é", "a": 1}'),
        ("function_call_arguments", "{}"),
    ]
    assert [event.snapshot for event in events if event.type == "response.output_text.delta"] == ["Both."]


def test_a_chain_of_responses_may_branch_and_does_not_inherit_instructions():
    def talk(responses):
        first = ask(responses, input="Go.", instructions="RULES")
        second = ask(responses, input="A", instructions="RULES", previous_response_id=first.id)
        ask(responses, input="B", instructions="RULES", previous_response_id=first.id)
        ask(responses, input="C", instructions="RULES", previous_response_id=second.id)
        ask(responses, input="D", previous_response_id=first.id)

    episode = play_in_text(program(talk), lambda messages, tools: f"re {messages[-1].content}")
    actions = [turn.action for turn in episode.turns]
    assert [action.parent.parent for action in actions] == [None, actions[0], actions[0], actions[1], None]
    assert [message.content for message in actions[4].parent.messages] == ["Go.", "re Go.", "D"]


@streamed_or_not
def test_replies_that_are_cut_empty_or_unreadable_are_marked_and_keep_their_tokens(stream):
    replies = []

    def talk(responses):
        items = [GO]
        for _ in range(4):
            replies.append(ask(responses, stream, input=items, tools=[ECHO], max_output_tokens=99))
            last = replies[-1].output[-1]
            items += [*replies[-1].output, result(last, "?") if last.type == "function_call" else GO]

    cut = Completion((40, 41, 42), (-1.0,) * 3, "length")
    episode, requests, _ = play_in_tokens(program(talk), cut, "<|im_end|>", BROKEN_CALL, "x<|im_end|>")
    assert [reply.status for reply in replies] == ["incomplete", "completed", "completed", "completed"]
    assert (replies[0].incomplete_details.reason, replies[0].usage.output_tokens) == ("max_output_tokens", 3)
    with pytest.raises(json.JSONDecodeError):
        json.loads(replies[2].output[-1].arguments)
    assert is_one_sequence(episode)
    assert requests[0].max_tokens == 99


def test_a_reply_in_text_and_a_call_in_the_very_next_reply_stay_two_replies():
    def talk(responses):
        items = [GO, *ask(responses, input=[GO], tools=[ECHO]).output]
        [call] = ask(responses, input=items, tools=[ECHO]).output
        ask(responses, input=[*items, call, result(call, "one")], tools=[ECHO])

    replies = iter(["My plan.", ToolCall("echo"), "Done."])
    assert is_one_sequence(play_in_text(program(talk), lambda messages, tools: next(replies)))


def test_a_reply_that_an_endpoint_withheld_is_incomplete():
    def talk(responses):
        assert ask(responses, input="Go.").incomplete_details.reason == "content_filter"

    with chat_server(lambda body: completion("", finish="content_filter")) as server:
        episode = play_in_text(program(talk), {"name": server.url, "model": "m"})
    assert episode.turns[0].action.stop_reason == "content_filter"


def test_pictures_reach_the_agent_from_a_message_and_from_a_result_and_calls_can_be_limited():
    def showing(seed):
        return [{"type": "input_text", "text": "See"}, {"type": "input_image", "image_url": Image(png(seed)).url}]

    def talk(responses):
        items = [{"role": "developer", "content": "RULES"}, {"role": "user", "content": showing(0)}]
        [call] = ask(responses, input=items, tools=[ECHO], parallel_tool_calls=False).output
        ask(responses, input=[*items, call, result(call, showing(1))], tools=[ECHO])
        assert ask(responses, input="Go.", tools=[ECHO], tool_choice="none").output_text == "no tools"

    episode = play_in_text(program(talk), lambda messages, tools: [ToolCall("echo")] * 2 if tools else "no tools")
    first, second, _ = episode.turns
    assert first.action in second.action.path()
    assert pictures_seen(second) == [png(0), png(1)]
    assert episode.prompt.messages[0].role == "system"


def test_a_count_is_the_length_of_the_context_that_the_request_then_gets():
    counts = []

    def talk(responses):
        options = {"input": "Go.", "tools": [ECHO]}
        for _ in range(2):
            counts.append(responses.input_tokens.count(**options).input_tokens)
            options["previous_response_id"] = ask(responses, **options).id

    _, requests, _ = play_in_tokens(program(talk), "<think>at length</think>a<|im_end|>", "b<|im_end|>")
    assert counts == [len(request.tokens) for request in requests]


def test_what_cannot_take_effect_is_refused_by_name_and_takes_no_turn():
    def user(part):
        return [{"role": "user", "content": [part]}]

    refused = {
        "web_search": {"tools": [{"type": "web_search"}]},
        "defer_loading": {"tools": [ECHO | {"defer_loading": True}]},
        "tool_choice": {"tools": [ECHO], "tool_choice": {"type": "function", "name": "echo"}},
        "text.format": {"text": {"format": {"type": "json_object"}}},
        "background": {"background": True},
        "conversation": {"conversation": "conv_1"},
        "prompt=": {"prompt": {"id": "pmpt_1"}},
        "truncation": {"truncation": "auto"},
        "logprobs": {"include": ["message.output_text.logprobs"]},
        "computer_call_output": {"input": [{"type": "computer_call_output", "call_id": "a", "output": {}}]},
        "input_file": {"input": user({"type": "input_file", "file_id": "file-1"})},
        "reads no file": {"input": user({"type": "input_image", "file_id": "file-1"})},
        "item_reference": {"input": [{"type": "item_reference", "id": "msg_9"}]},
        r"input\.0\.message\.role: ": {"input": [{"role": "king", "content": "a"}]},
        "needs its text": {"input": user({"type": "input_text", "content": "Go."})},
        "no message": {"input": []},
    }

    def talk(responses):
        unstored = ask(responses, input="Go.", store=False, temperature=0, text={"verbosity": "low"})
        for name, options in (refused | {"store=False": {"previous_response_id": unstored.id}}).items():
            with pytest.raises(openai.BadRequestError, match=name) as error:
                ask(responses, **{"input": "Go."} | options)
            assert error.value.type == "invalid_request_error"

    assert len(play_in_text(program(talk)).turns) == 1


def test_a_hosted_tool_or_a_websocket_stops_the_run_and_is_not_blamed_on_the_model():
    def with_a_hosted_tool(responses):
        ask(responses, input="Go.")
        ask(responses, input="Go.", tools=[{"type": "web_search"}])

    with pytest.raises(ConfigError, match="web_search"):
        play_in_text(program(with_a_hosted_tool))
    with pytest.raises(ConfigError, match="does not support WebSockets"):
        play_in_text(program(lambda responses: responses.connect().enter()))


def test_our_own_client_plays_an_episode_with_a_call_through_our_own_proxy(monkeypatch):
    inner_episodes = []

    def run(prompt, base_url, api_key):
        monkeypatch.setenv("OPENAI_API_KEY", api_key)
        [tree] = agentgym.collect(Doubling, {"name": f"{base_url}/responses", "model": "m"}, retries=0)
        inner_episodes.extend(tree.episodes)
        return "x"

    doubling = '<think>hm</think>Wait.<tool_call>{"name":"double",  "arguments":{"number":2}}</tool_call><|im_end|>'
    outer, requests, texts = play_in_tokens(run, doubling, "4<|im_end|>")
    assert texts[1] == texts[0] + doubling + results("4")
    assert is_one_sequence(outer)

    [inner] = inner_episodes
    [first] = inner.turns[0].action.messages
    assert inner.success
    assert (first.reasoning, first.content) == ("hm", "Wait.")
    assert [(call.name, call.arguments) for call in first.tool_calls] == [("double", {"number": 2})]
    assert [turn.action.usage.input_tokens for turn in inner.turns] == [len(request.tokens) for request in requests]
    assert inner.turns[1].action.dropped_fields == ("seed",)
