"""Pictures from a task to the user's program, and from the program through the proxy to the model."""

import base64
import io
import sys
from pathlib import Path

import httpx
import pytest
import torch
import transformers

import agentgym
from agentgym import ConfigError
from tests.support import vision

DATA = [{"prompt": "Go.", "answer": "x"}]


def png(seed, size=(48, 32)):
    file = io.BytesIO()
    vision.noise(seed, size).save(file, "PNG")
    return file.getvalue()


def linked(url, role="user"):
    return {
        "role": role,
        "content": [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": url}}],
    }


def showing(data, role="user"):
    return linked("data:image/png;base64," + base64.b64encode(data).decode(), role)


def post(base_url, api_key, *messages):
    with httpx.Client(headers={"Authorization": f"Bearer {api_key}"}, trust_env=False, timeout=60) as client:
        return client.post(f"{base_url}/chat/completions", json={"messages": messages})


def program(talk):
    def run(prompt, base_url, api_key):
        return talk(lambda *said: post(base_url, api_key, *said).raise_for_status().json()["choices"][0]["message"])

    return run


def play(source, agent=lambda messages, tools: "x", data=DATA, **settings):
    settings |= {"sampler": {"name": "chain", "samples": 1}, "retries": 0}
    [tree] = agentgym.collect(lambda: agentgym.ProgramEnv(source, data), agent, **settings)
    return tree.episodes[0]


def pictures_seen(turn):
    return [bytes(image) for node in turn.action.path() for message in node.messages for image in message.images]


@torch.no_grad()
def test_a_programs_pictures_reach_the_model_and_its_replies_keep_their_tokens(tmp_path):
    def talk(ask):
        ask(showing(png(0)), ask(showing(png(0))), showing(png(1)))

    name = vision.write(tmp_path, "qwen2_5_vl")
    first, second = play(program(talk), name, max_turn_tokens=3).turns
    assert first.action in second.action.path()
    assert pictures_seen(second) == [png(0), png(1)]
    plain = vision.plain_logprobs(name, transformers.AutoModelForImageTextToText.from_pretrained(name), second.action)
    assert second.action.logprobs == pytest.approx(plain.tolist(), abs=1e-3)


def test_a_history_with_another_picture_is_another_history():
    def talk(ask):
        ask(showing(png(1)), ask(showing(png(0))), {"role": "user", "content": "More."})

    _, second = play(program(talk)).turns
    assert pictures_seen(second) == [png(1)]


def test_a_programs_pictures_count_towards_the_limit():
    def talk(ask):
        ask(showing(png(0)), ask(showing(png(0))), showing(png(1)))

    assert play(program(talk), max_images=1).ending == "image_limit"


def test_a_request_has_room_for_large_pictures():
    large = png(0, (1400, 1400))
    assert len(large) > 4 * 2**20
    [turn] = play(program(lambda ask: ask(showing(large)))).turns
    assert pictures_seen(turn) == [large]


def test_a_picture_that_the_request_does_not_hold_is_refused_with_the_reason(tmp_path):
    file = tmp_path / "own.png"
    file.write_bytes(png(0))
    replies = []

    def run(prompt, base_url, api_key):
        named = [linked(url) for url in (str(file), file.as_uri(), f"{base_url}/models")]
        for message in [*named, showing(png(0)[:60]), showing(png(0), "system"), {"role": "user", "content": "Hi"}]:
            replies.append(post(base_url, api_key, message))

    assert len(play(run).turns) == 1
    reasons = ["reads no file and fetches no URL"] * 3 + ["damaged", "cannot hold a picture"]
    for reply, reason in zip(replies[:-1], reasons, strict=True):
        assert reply.status_code == 400
        assert reason in reply.json()["error"]["message"]


def test_a_function_gets_the_tasks_pictures_or_is_refused():
    data = [{"prompt": "What?", "images": [png(0), png(1)], "answer": "x"}]

    def run(prompt, base_url, api_key, images):
        post(base_url, api_key, linked(images[1].url))

    assert pictures_seen(play(run, data=data).turns[0]) == [png(1)]
    with pytest.raises(ConfigError, match='have pictures, so it needs a parameter "images"'):
        agentgym.ProgramEnv(lambda prompt, base_url, api_key: "", data)


COMMAND = """
import base64, json, os, urllib.request
[path] = json.loads(os.environ["AGENTGYM_IMAGES"])
url = "data:image/png;base64," + base64.b64encode(open(path, "rb").read()).decode()
body = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}
key = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
route = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
urllib.request.urlopen(urllib.request.Request(route, json.dumps(body).encode(), key))
print(path)
"""


def test_a_command_finds_the_tasks_pictures_in_files_that_go_with_the_episode():
    data = [{"prompt": "What?", "images": [png(0)], "answer": "x"}]
    [turn] = play([sys.executable, "-c", COMMAND], data=data).turns
    assert pictures_seen(turn) == [png(0)]
    path = Path(turn.observation.messages[0].content)
    assert path.name == "1.png"
    assert not path.parent.exists()
