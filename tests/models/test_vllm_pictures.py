"""Sampling with pictures on vLLM: on the stand-in, and with `make test-vllm` on a real server."""

import io

import numpy as np
import PIL.Image
import pytest
import torch
import transformers

import agentgym
from agentgym import ConfigError, InfrastructureError, Message
from agentgym.core.images.image import from_url
from agentgym.core.images.tokens import model_inputs
from agentgym.models.local.loading import load_local_model
from agentgym.models.policy import Request
from agentgym.models.served.vllm_pictures import PictureWriter
from agentgym.models.served.vllm_policy import VllmPolicy
from agentgym.models.settings import EngineSettings, ModelSettings
from tests.support import vision, vllm_slides
from tests.support.chat_server import chat_server, refusal

ROUTE = "/inference/v1/generate"


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    return vision.write(tmp_path_factory.mktemp("smol"), "idefics3")


def chat_of(name):
    return load_local_model(ModelSettings(name=name)).chat


def writer_of(chat):
    return PictureWriter(chat.images, chat.template.tokenizer)


def train(model, server, out, *keys):
    return vllm_slides.train(model, server.url, out, "update.learning_rate=1e-2", *keys)


@pytest.mark.parametrize("kind", ["idefics3", "qwen2_5_vl", "gemma3", "gemma4"])
def test_the_server_gets_the_chat_templates_own_tokens_with_one_mark_for_each_picture(kind, tmp_path):
    chat = chat_of(vision.write(tmp_path, kind))
    pictures = [vision.noise(0), vision.noise(1, (16, 16)), vision.noise(0)]
    parts = [{"type": "image", "image": picture} for picture in pictures]
    parts.insert(2, {"type": "text", "text": "and"})
    question = {"role": "user", "content": parts}
    fields = writer_of(chat).prompt_fields(model_inputs(chat.prompt([Message.from_dict(question)], ())))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    text = tokenizer.apply_chat_template([question], tokenize=False, add_generation_prompt=True)
    assert fields["token_ids"] == tokenizer.encode(text, add_special_tokens=False)
    sent = [from_url(part["url"]).open().tobytes() for part in fields["content_parts"]]
    assert sent == [picture.tobytes() for picture in pictures]


def test_a_transparent_picture_is_sent_on_white(smol):
    chat = chat_of(smol)
    question = Message("user", "What?", images=[PIL.Image.new("LA", (8, 8), (0, 0))])
    [part] = writer_of(chat).prompt_fields(model_inputs(chat.prompt([question], ())))["content_parts"]
    assert (np.array(PIL.Image.open(io.BytesIO(from_url(part["url"])))) == 255).all()


@pytest.mark.parametrize("rank", [2, pytest.param(0, marks=pytest.mark.slow)], ids=["adapter", "full reload"])
def test_a_run_with_pictures_samples_what_the_trainer_scores(rank, smol, stand_in, tmp_path):
    server = stand_in(smol)
    run = train(smol, server, tmp_path, f"model.lora_rank={rank}")
    assert max(line["logprob_gap"] for line in run.metrics) < 0.05  # the stand-in never writes a picture's token
    assert {len(body["content_parts"]) for body in server.bodies(ROUTE)} == {1, 2, 3}
    assert len(server.bodies("/reset_encoder_cache")) == len(server.bodies("/collective_rpc"))
    tree = next(iter(agentgym.read_trees(run.path)))
    module = transformers.AutoModelForImageTextToText.from_pretrained(smol)
    action = tree.episodes[0].turns[-1].action
    with torch.no_grad():
        assert action.logprobs == pytest.approx(vision.plain_logprobs(smol, module, action).tolist(), abs=0.05)


@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        ("scale_out", False, "--enable-scale-out"),
        ("image_options", {}, "makes 20 tokens of a prompt's pictures, and the trainer makes 4.*--mm-processor-kwargs"),
        ("image_options", {"do_image_splitting": False, "image_mean": [-3, 3, -3]}, "reads a picture in another way"),
    ],
    ids=["no route", "other tokens", "other pixels"],
)
def test_a_server_that_cannot_read_pictures_as_the_trainer_does_is_refused_at_the_start(
    setting, value, message, smol, stand_in, tmp_path
):
    server = stand_in(smol)
    setattr(server, setting, value)
    with pytest.raises(ConfigError, match=message):
        train(smol, server, tmp_path, "model.image_options.do_image_splitting=false", "engine.max_gap=0.02")
    assert {len(body["content_parts"]) for body in server.bodies(ROUTE)} == {1}


async def test_a_refusal_of_too_many_pictures_names_the_flag(smol, stand_in):
    server = stand_in()
    server.faults = [refusal(400, "At most 1 image(s) may be provided in one prompt.")[:2]]
    chat = chat_of(smol)
    policy = VllmPolicy(EngineSettings(name="vllm", urls=[server.url]), str, writer_of(chat))
    tokens = model_inputs(chat.prompt([Message("user", "What?", images=[vision.noise(0)] * 2)], ()))
    with pytest.raises(InfrastructureError, match="--limit-mm-per-prompt"):
        await policy.generate(Request(tokens, 2, 0))
    await policy.aclose()


async def test_scoring_after_a_picture_is_refused_before_any_request(smol):
    chat = chat_of(smol)
    prompt = chat.prompt([Message("user", "What?", images=[vision.noise(0)])], ())
    action = chat.written(prompt, Message("assistant", "Noise."), ())
    with chat_server(None) as server:
        teacher = agentgym.Model({"name": server.url, "model": "m", "engine": "vllm"})
        with pytest.raises(ConfigError, match="cannot score tokens that follow a picture"):
            await teacher.score([action])
    assert server.bodies == []
