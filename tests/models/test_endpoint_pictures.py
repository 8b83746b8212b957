"""Pictures on their way to an OpenAI-compatible server, and what happens when it refuses them."""

import base64
import io
import json

import PIL.Image
import pytest

import agentgym
from agentgym import ConfigError, InfrastructureError, Message, ToolCall
from tests.support.chat_server import chat_server, completion, refusal
from tests.support.endpoints import double


def png(colour):
    file = io.BytesIO()
    PIL.Image.new("RGB", (200, 200), colour).save(file, "PNG")
    return file.getvalue()


def picture(data):
    return {"type": "image_url", "image_url": {"url": "data:image/png;base64," + base64.b64encode(data).decode()}}


def text(words):
    return {"type": "text", "text": words}


RED, GREEN, BLUE = map(png, ("red", "green", "blue"))
QUESTION = {"role": "user", "content": [text("Is"), picture(RED), text("red?")]}
CALLS = Message("assistant", tool_calls=[ToolCall("look", {}, "a"), ToolCall("look", {}, "b")])
RESULTS = [
    Message("tool", "Left: .", call_id="a", images=[GREEN], image_spans=((6, 6),)),
    Message("tool", call_id="b", images=[BLUE]),
]
DESCRIBED = Message("tool", "See [a chart].", call_id="a", images=[GREEN], image_spans=((4, 13),))
# As users report them of OpenAI, Ollama and OpenRouter, and in the form that a server's own fault has.
TEXT_ONLY = [
    refusal(400, "Invalid content type. image_url is only supported by certain models."),
    refusal(400, "this model does not support image input"),
    refusal(404, "No endpoints found that support image input"),
    refusal(500, "image input is not supported"),
]


def count_pictures(body):
    return json.dumps(body).count("data:image/")


def taking(most, refused, reply=None):
    return lambda body: refused if count_pictures(body) > most else reply or completion("Yes")


def model(server, **settings):
    return agentgym.Model({"name": server.url, "model": "m", "retries": 0, **settings})


async def test_the_pictures_of_results_follow_the_last_result_in_a_users_message():
    with chat_server(lambda body: completion("Yes")) as server:
        await model(server).chat([QUESTION, CALLS, *RESULTS])
    question, _, *others = server.bodies[0]["messages"]
    assert question == QUESTION
    assert others == [
        {"role": "tool", "tool_call_id": "a", "content": "Left: [picture 1]."},
        {"role": "tool", "tool_call_id": "b", "content": "[picture 2]"},
        {"role": "user", "content": [text("[picture 1]"), picture(GREEN), text("[picture 2]"), picture(BLUE)]},
    ]


async def test_the_compact_format_keeps_each_picture_in_its_place():
    with chat_server(lambda body: completion("Yes")) as server:
        await model(server, tool_format="compact").chat([QUESTION, CALLS, *RESULTS])
    question, _, results = server.bodies[0]["messages"]
    assert question == QUESTION
    assert results == {"role": "user", "content": [text("Left: "), picture(GREEN), text(".\n"), picture(BLUE)]}


async def test_a_server_that_takes_no_user_after_a_tool_gets_an_assistant_between_them():
    def mistral(body):
        roles = " ".join(message["role"] for message in body["messages"])
        return refusal(400, "Unexpected role 'user' after role 'tool'") if "tool user" in roles else completion("Yes")

    with chat_server(mistral) as server:
        assert (await model(server).chat([QUESTION, CALLS, *RESULTS])).content == "Yes"
    assert count_pictures(server.bodies[-1]) == 3


@pytest.mark.parametrize("refused", TEXT_ONLY, ids=["openai", "ollama", "404", "500"])
def test_a_text_only_model_stops_the_run(refused):
    def make_env():
        return agentgym.ToolEnv([double], [{"prompt": [QUESTION], "answer": "Yes"}])

    with chat_server(taking(0, refused)) as server, pytest.raises(ConfigError, match=r"m cannot be shown.*Choose a"):
        agentgym.collect(make_env, {"name": server.url, "model": "m", "retries": 0})


@pytest.mark.parametrize("tool_format", ["native", "compact"])
async def test_a_text_only_model_gets_the_words_that_stand_for_a_picture(tool_format, caplog):
    conversation = [Message("user", "Look."), Message("assistant", tool_calls=CALLS.tool_calls[:1]), DESCRIBED]
    with chat_server(taking(0, TEXT_ONLY[0])) as server:
        asked = model(server, tool_format=tool_format)
        await asked.chat(conversation)
        server.bodies.clear()
        assert (await asked.chat(conversation)).content == "Yes"
    [body] = server.bodies
    assert body["messages"][-1]["content"] == "See [a chart]."
    assert caplog.text.count("the words that stand") == 1


@pytest.mark.parametrize("refused", [refusal(400, "Too many images in request. Max is 1."), (413, "<html>")])
async def test_a_limit_on_pictures_is_this_conversations_error_and_names_the_remedy(refused):
    with chat_server(taking(1, refused)) as server, pytest.raises(InfrastructureError, match=r"rollout\.max_images"):
        await model(server).chat([QUESTION, CALLS, *RESULTS])


async def test_an_error_does_not_quote_a_picture():
    def echo(body):
        return refusal(400, f"Bad: {body['messages']}") if count_pictures(body) else completion("Yes")

    with chat_server(echo) as server, pytest.raises(ConfigError, match="Bad: ") as raised:
        await model(server).chat([QUESTION])
    assert base64.b64encode(RED)[:8].decode() not in str(raised.value)


async def test_weigh_sends_pictures_and_names_a_model_that_cannot_see():
    alternatives = [{"token": "Yes", "logprob": -1.0}, {"token": "No", "logprob": -1.0}]
    reply = 200, {"choices": [{"logprobs": {"content": [{"top_logprobs": alternatives}]}}]}
    with chat_server(lambda body: reply) as server:
        assert list(await model(server).weigh([QUESTION], ["Yes", "No"])) == pytest.approx([0.5, 0.5])
    assert server.bodies[0]["messages"] == [QUESTION]
    with chat_server(taking(0, TEXT_ONLY[0], reply)) as server, pytest.raises(ConfigError, match="cannot be shown"):
        await model(server).weigh([QUESTION], ["Yes", "No"])
