"""What is sent to a server of the Responses API, and how its replies and failures are read."""

import base64
import io
import math

import PIL.Image
import pytest

import agentgym
from agentgym import ConfigError, InfrastructureError, Message, ToolCall
from agentgym.models.served import http
from tests.support.chat_server import chat_server, completion, in_turn, refusal
from tests.support.endpoints import Doubling
from tests.support.responses_server import call, check_request, message, reasoning, response, responses_server

pytestmark = pytest.mark.slow  # the openai package takes seconds to import

TWO = '{"number": 2}'


@pytest.fixture(autouse=True)
def no_waits(monkeypatch):
    monkeypatch.setattr(http, "back_off", lambda tries, seconds: 0)


def table(server, **settings):
    return {"name": server.url, "model": "m", "api": "responses", **settings}


def play(script, *, agent=(), **rollout):
    """The episode, and the bodies of the requests. The episode itself is not tried again."""
    with responses_server(script) as server:
        [tree] = agentgym.collect(Doubling, table(server, **dict(agent)), retries=0, **rollout)
    return tree.episodes[0], server.bodies


def result(call_id, output):
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def said(role, content, **more):
    return {"type": "message", "role": role, "content": content, **more}


def without_id(item):
    return {key: value for key, value in item.items() if key != "id"}


def after_prompt(body):
    return body["input"][body["input"].index(said("user", "Double 2.")) + 1 :]


@pytest.mark.parametrize(
    "wrong",
    [
        {"seed": 1},
        {"tools": [{"type": "function", "function": {"name": "f"}}]},
        {"input": [said("user", [{"type": "text", "text": "Hi"}])]},
        {"input": [said("assistant", "Hi", reasoning_content="Hm.")]},
    ],
)
def test_the_scripted_server_takes_no_part_of_a_chat_completions_request(wrong):
    right = {"model": "m", "input": [said("user", "Hi")]}
    check_request(right)
    with pytest.raises((AssertionError, ValueError)):
        check_request(right | wrong)


def test_parallel_calls_and_their_reasoning_go_back_in_order_on_every_later_turn():
    first = [
        reasoning("Try both."),
        message("Doubling.", phase="commentary"),
        call("double", TWO, "a"),
        reasoning("And three.", id="rs_2", encrypted="sealed too"),
        call("double", '{"number": 3}', "b"),
    ]
    second = [reasoning("Once more.", id="rs_3"), call("double", TWO, "c")]
    episode, bodies = play(in_turn(response(*first), response(*second), response("4")))
    assert episode.success
    assert after_prompt(bodies[2]) == [*first, result("a", "4"), result("b", "6"), *second, result("c", "4")]
    [reply] = episode.turns[0].action.messages
    assert (reply.content, reply.reasoning) == ("Doubling.", "Try both.\nAnd three.")


def test_a_request_stores_nothing_and_leaves_optional_arguments_optional():
    _, [body] = play(in_turn(response("4")), temperature=0.5, max_turn_tokens=99)
    [tool] = body.pop("tools")
    assert tool == {"type": "function", "strict": False, **Doubling().tools[0]["function"]}
    assert body.pop("input")[-1] == said("user", "Double 2.")
    stateless = {"store": False, "include": ["reasoning.encrypted_content"]}
    assert body == {"model": "m", "temperature": 0.5, "max_output_tokens": 99, **stateless}


def test_reasoning_in_plain_text_is_read_and_goes_back():
    thought = {"type": "reasoning", "id": "rs_1", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]}
    episode, bodies = play(in_turn(response(thought, call("double", TWO)), response("4")))
    assert episode.turns[0].action.messages[0].reasoning == "Hm."
    assert after_prompt(bodies[1])[0] == thought


def test_reasoning_that_the_server_could_not_look_up_stays_behind_with_the_ids():
    output = [reasoning("Hm.", encrypted=None), message("Doubling.", phase="commentary"), call("double", TWO, "a")]
    _, bodies = play(in_turn(response(*output), response("4")))
    commentary = said("assistant", "Doubling.", phase="commentary")
    assert after_prompt(bodies[1]) == [commentary, without_id(output[2]), result("a", "4")]


def test_reasoning_that_was_cut_before_any_answer_does_not_go_back():
    script = in_turn(response(reasoning("Hm."), cut="max_output_tokens"), response("10"))
    with responses_server(script) as server:
        agentgym.collect("GuessNumber-v1", table(server), limit=1, max_turns=2)
    assert server.bodies[1]["input"][-2] == said("assistant", "")


def test_commentary_before_a_final_answer_is_not_graded():
    output = [message("It may be 5.", phase="commentary"), message("4", id="msg_2", phase="final_answer")]
    episode, _ = play(in_turn(response(*output)))
    [reply] = episode.turns[0].action.messages
    assert (episode.success, reply.content, reply.reasoning) == (True, "4", "It may be 5.")


def test_stop_strings_are_applied_here_and_the_cut_text_is_what_goes_back():
    output = [reasoning("Hm."), message("First. STOP Second."), message("Third.", id="msg_2"), call("double", TWO, "a")]
    episode, bodies = play(in_turn(response(*output), response("4 STOP 5")), stop=["STOP"])
    assert episode.success
    assert after_prompt(bodies[1]) == [output[0], message("First."), output[3], result("a", "4")]
    assert episode.turns[0].action.dropped_fields == ("seed", "stop")


def test_calls_that_cannot_be_read_or_share_an_id_go_back_mended():
    output = [reasoning("Hm."), call("double", '{"number": ', "a"), call("double", TWO, "a")]
    episode, bodies = play(in_turn(response(*output), response("4")))
    assert episode.turns[0].errors == ["malformed"]
    _, broken, whole, *_ = after_prompt(bodies[1])
    assert (broken["arguments"], whole["arguments"]) == ("{}", TWO)
    assert broken["call_id"] != whole["call_id"]


def test_compact_calls_are_read_from_the_text():
    episode, bodies = play(in_turn(response("double(2)"), response("4")), agent={"tool_format": "compact"})
    assert (episode.success, "tools" in bodies[0]) == (True, False)
    assert bodies[1]["input"][-2:] == [said("assistant", "double(2)"), said("user", "4")]


@pytest.mark.parametrize(
    ("output", "fields", "text", "stop_reason", "ending"),
    [
        (["5"], {"cut": "max_output_tokens"}, "5", "length", "terminated"),
        (["5"], {"usage": (10, 512)}, "5", "length", "terminated"),
        (["5"], {"usage": (10, 511)}, "5", "stop", "terminated"),
        ([reasoning("It is 4.")], {"cut": "max_output_tokens"}, "", "length", "reply_limit"),
        ([], {"cut": "content_filter"}, "", "content_filter", "content_filter"),
        ([message({"type": "refusal", "refusal": "No."})], {}, "No.", "content_filter", "content_filter"),
        (["<think>4?</think>5"], {}, "5", "stop", "terminated"),
    ],
)
def test_a_reply_says_why_it_ended(output, fields, text, stop_reason, ending):
    episode, _ = play(in_turn(response(*output, **fields)))
    action = episode.turns[0].action
    assert (action.text, action.stop_reason, episode.ending) == (text, stop_reason, ending)


def test_an_item_of_another_kind_is_left_out_with_a_warning(caplog):
    search = {"type": "file_search_call", "id": "fs_1", "queries": ["2"], "status": "completed"}
    episode, _ = play(in_turn(response(search, "4")))
    assert episode.success
    assert "file_search_call" in caplog.text


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"status": "failed", "error": {"code": "server_error", "message": "It broke."}}, "It broke."),
        ({"status": "cancelled"}, 'status "cancelled"'),
        ({"status": "in_progress"}, 'status "in_progress"'),
        ({"cut": "reasoning_deadline_exceeded"}, "reasoning_deadline_exceeded"),
    ],
)
def test_a_reply_that_the_server_broke_off_is_tried_again_and_never_graded(fields, words):
    broken = response("5", **fields)
    episode, _ = play(in_turn(broken, refusal(429, "Slow down"), response("4")))
    assert episode.success
    episode, bodies = play(in_turn(broken), agent={"retries": 1})
    assert (episode.ending, len(bodies)) == ("error", 2)
    assert words in episode.error


def test_a_prompt_that_is_refused_inside_a_200_is_an_error_at_once():
    flagged = response(status="failed", error={"code": "invalid_prompt", "message": "It was flagged."})
    episode, bodies = play(in_turn(flagged, response("Hello")))
    assert "It was flagged." in episode.error
    assert [body["input"][-1]["content"] for body in bodies] == ["Double 2.", "Hi"]


def test_a_conversation_that_is_too_long_never_asks_for_fewer_tokens_than_the_api_allows():
    too_long = refusal(400, "Your input exceeds the context window of this model.", code="context_length_exceeded")
    episode, bodies = play(in_turn(too_long), max_turn_tokens=100)
    assert episode.ending == "token_limit"
    assert [body["max_output_tokens"] for body in bodies] == [100, 50, 25, 16]


def test_a_limit_below_the_apis_lowest_is_refused_with_the_remedy():
    with pytest.raises(ConfigError, match=r"Raise rollout.max_turn_tokens.* to 16"):
        play(in_turn(response("4")), max_turn_tokens=8)


@pytest.mark.parametrize(
    ("field", "words"),
    [
        ("temperature", "Unsupported parameter: 'temperature' is not supported with this model."),
        ("include", "Encrypted content is not supported with this model."),
    ],
)
def test_a_field_that_the_model_refuses_is_dropped_and_named(field, words, caplog):
    rest = in_turn(response(call("double", TWO)), response("4"))
    episode, bodies = play(lambda body: refusal(400, words, param=field) if field in body else rest(body))
    assert (episode.success, len(bodies)) == (True, 3)
    assert set(episode.turns[1].action.dropped_fields) == {field, "seed"}
    assert f"refused {field}" in caplog.text


def test_reasoning_that_the_server_cannot_decrypt_is_dropped_and_named():
    rest = in_turn(response(reasoning("Hm."), call("double", TWO, "a")), response("4"))

    def script(body):
        if any(item["type"] == "reasoning" for item in body["input"]):
            return refusal(400, "The encrypted content could not be verified.", code="invalid_encrypted_content")
        return rest(body)

    episode, bodies = play(script)
    assert after_prompt(bodies[-1]) == [without_id(call("double", TWO, "a")), result("a", "4")]
    assert episode.turns[1].action.dropped_fields == ("reasoning_items", "seed")


def test_no_refusal_lets_the_server_store_the_conversation():
    script = in_turn(refusal(400, "Unsupported value.", param="store"))
    with responses_server(script) as server, pytest.raises(ConfigError, match=r"model\.extra_body"):
        agentgym.collect(Doubling, table(server))
    assert {body["store"] for body in server.bodies} == {False}


def test_a_seed_that_the_user_adds_is_sent_and_not_listed_as_dropped():
    with chat_server(None, {"/v1/responses": in_turn(response("4"))}) as server:
        [tree] = agentgym.collect(Doubling, table(server, extra_body={"seed": 7}))
    assert (server.bodies[0]["seed"], tree.episodes[0].turns[0].action.dropped_fields) == (7, ())


def test_a_server_with_only_the_other_api_is_refused_with_the_remedy():
    with chat_server(in_turn(completion("4"))) as server, pytest.raises(ConfigError, match="no Responses API"):
        agentgym.collect(Doubling, table(server))
    elsewhere = refusal(404, "This model is only supported in v1/responses and not in v1/chat/completions.")
    with chat_server(in_turn(elsewhere)) as server, pytest.raises(ConfigError, match=r'model\.api="responses"'):
        agentgym.collect(Doubling, table(server, api="chat"))


def png(colour):
    file = io.BytesIO()
    PIL.Image.new("RGB", (20, 20), colour).save(file, "PNG")
    return file.getvalue()


def picture(colour):
    url = "data:image/png;base64," + base64.b64encode(png(colour)).decode()
    return {"type": "input_image", "image_url": url, "detail": "auto"}


async def test_pictures_are_sent_in_their_places_and_after_the_results_that_hold_them():
    conversation = [
        Message("user", "Is  red?", images=[png("red")], image_spans=((3, 3),)),
        Message("assistant", tool_calls=[ToolCall("look", {}, "a")]),
        Message("tool", call_id="a", images=[png("blue")]),
    ]
    with responses_server(in_turn(response("Yes"))) as server:
        await agentgym.Model(table(server)).chat(conversation, [{"type": "function", "function": {"name": "look"}}])
    question = [{"type": "input_text", "text": "Is "}, picture("red"), {"type": "input_text", "text": " red?"}]
    assert server.bodies[0]["input"] == [
        said("user", question),
        without_id(call("look", "{}", "a")),
        result("a", "[picture 1]"),
        said("user", [{"type": "input_text", "text": "[picture 1]"}, picture("blue")]),
    ]


@pytest.mark.parametrize("method", ["chat", "weigh"])
async def test_a_model_that_takes_no_pictures_is_refused_by_name(method):
    def script(body):
        return refusal(400, "Invalid content type.") if "input_image" in str(body) else response("Hello")

    labels = [["Yes", "No"]] if method == "weigh" else []
    with responses_server(script) as server, pytest.raises(ConfigError, match="cannot be shown pictures"):
        await getattr(agentgym.Model(table(server)), method)([Message("user", "Red?", images=[png("red")])], *labels)


async def test_labels_are_weighed_by_the_log_probs_of_the_first_token():
    chances = {"Yes": 0.6, "No": 0.2, "Maybe": 0.2}
    likeliest = [{"token": token, "bytes": [], "logprob": math.log(chance)} for token, chance in chances.items()]
    first_token = likeliest[0] | {"top_logprobs": likeliest}
    part = {"type": "output_text", "text": "Yes", "annotations": [], "logprobs": [first_token]}
    with responses_server(in_turn(response(message(part)), response("Yes"))) as server:
        model = agentgym.Model(table(server))
        assert await model.weigh("Is it?", ["Yes", "No"]) == pytest.approx([0.75, 0.25])
        with pytest.raises(ConfigError, match="did not return log-probs through the Responses API"):
            await model.weigh("Is it?", ["Yes", "No"])
    body = server.bodies[0]
    assert (body["include"], body["top_logprobs"], body["store"]) == (["message.output_text.logprobs"], 20, False)


def test_a_judge_that_refuses_gives_an_error_and_not_a_0():
    refused = response(message({"type": "refusal", "refusal": "Verdict: no"}))
    with responses_server(in_turn(response(reasoning("Verdict: no"), "Verdict: yes"), refused)) as server:
        judge = agentgym.Judge(server.url + "/responses", model="m", checklist=["It is polite"])
        assert judge.score("Please.", agentgym.Task(1, "Ask.")) == 1
        with pytest.raises(InfrastructureError, match="filtered or refused"):
            judge.score("Please.", agentgym.Task(1, "Ask."))
