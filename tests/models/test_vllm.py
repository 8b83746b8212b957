"""Against a real vLLM server. `make test-vllm` runs these."""

import contextlib
import json

import httpx
import pytest
import torch
import transformers

import agentgym
from agentgym import ConfigError
from agentgym.models.policy import Request
from agentgym.models.served.vllm_policy import VllmPolicy
from agentgym.models.served.vllm_server import Weights
from agentgym.models.settings import EngineSettings
from tests.support import models, record_vllm, vision, vllm_slides
from tests.support.vllm_servers import AFTER_TEMPERATURE, free_port, vllm

pytestmark = pytest.mark.vllm

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def server(small_model, tmp_path_factory):
    """Its URL, and a function that kills it and starts it again with other flags."""
    port, log = free_port(), tmp_path_factory.mktemp("vllm") / "log"
    with contextlib.ExitStack() as stack:

        def restart(*flags):
            stack.close()
            return stack.enter_context(vllm(small_model, log, *flags, port=port))

        yield restart(*AFTER_TEMPERATURE), restart


@pytest.fixture
def through_vllm(server, tmp_path):
    def run(*keys):
        engine = ["engine=vllm", f'engine.urls=["{server[0]}"]']
        return agentgym.train("quickstart-v0", [*engine, *keys], out=tmp_path / "run")

    return run


def shape(value):
    if isinstance(value, dict):
        return {key: shape(item) for key, item in value.items() if key != "top_logprobs"}
    return [shape(item) for item in value[:1]] if isinstance(value, list) else type(value).__name__


def test_the_recorded_replies_are_still_what_the_server_sends(server, small_model):
    recorded = json.loads(record_vllm.RECORDING.read_text())
    for name, (status, body) in record_vllm.record(server[0], small_model).items():
        assert (status, shape(body)) == (recorded[name][0], shape(recorded[name][1])), name


@pytest.mark.parametrize("rank", [8, 0], ids=["adapter", "full reload"])
def test_logprobs_are_after_temperature_and_no_cached_prefix_outlives_an_update(
    through_vllm, server, small_model, rank
):
    short = ["steps=2", "tasks_per_step=1", "eval.tasks=0", "checkpoint_every=1", "rollout.temperature=0.5"]
    run = through_vllm(*short, f"model.lora_rank={rank}", f"update.learning_rate={1e-3 if rank else 3e-5}")
    assert max(line["logprob_gap"] for line in run.metrics) < 1e-3
    load = transformers.AutoModelForCausalLM.from_pretrained
    versions = [load(source, dtype="float32") for source in (small_model, run.path / "checkpoints/000001/model")]
    first, second = agentgym.read_trees(run.path)
    assert first.episodes[0].prompt.tokens[:128] == second.episodes[0].prompt.tokens[:128]  # so it was in the cache
    for tree, version in [(first, 0), (second, 1)]:
        actions = list(
            {turn.action.tokens: turn.action for episode in tree.episodes for turn in episode.turns}.values()
        )
        sampled = torch.tensor([value for action in actions for value in action.logprobs])
        right, wrong = (
            torch.cat([models.plain_logprobs(module, a.parent.context(), a.tokens, 0.5) for a in actions])
            for module in (versions[version], versions[1 - version])
        )
        assert {action.version for action in actions} == {version}
        assert (sampled - right).abs().max() < 1e-3 < 0.02 < (sampled - wrong).abs().max()
    assert len(httpx.get(f"{server[0]}/v1/models").json()["data"]) == 1  # no adapter is left behind


def test_an_adapter_is_refused_on_the_weights_that_a_full_run_left(through_vllm):
    with pytest.raises(ConfigError, match="Start it afresh"):
        through_vllm("model.lora_rank=8", "engine.max_gap=0.01")


def test_the_quickstart_learns_through_the_server(through_vllm):
    lines = through_vllm().metrics
    assert lines[0]["eval/success_rate"] <= 0.5
    assert lines[-1]["eval/success_rate"] >= 0.85
    assert max(line["logprob_gap"] for line in lines[1:]) < 1e-3


async def test_a_restarted_server_is_given_the_weights_again(server, small_model, tmp_path):
    module = transformers.AutoModelForCausalLM.from_pretrained(small_model, dtype="float32")
    module.model.norm.weight.data *= 0.7
    module.save_pretrained(tmp_path)
    policy = VllmPolicy(EngineSettings(name="vllm", urls=[server[0]]), str)
    await policy.servers[0].identify()
    await policy.publish(Weights("scaled", 5, tmp_path, adapter=False))
    server[1]()
    reply = await policy.generate(Request(record_vllm.PROMPT, 6, 0))
    await policy.aclose()
    assert reply.logprobs == pytest.approx(
        models.plain_logprobs(module, record_vllm.PROMPT, reply.tokens).tolist(), abs=1e-3
    )


def test_a_server_without_the_flag_is_refused_by_its_name(through_vllm):
    """It runs without it since the restart above."""
    with pytest.raises(ConfigError, match="--logprobs-mode processed_logprobs"):
        through_vllm("rollout.temperature=0.9")


@pytest.fixture(scope="module")
def seeing_server(tmp_path_factory):
    flags = ["--enable-scale-out", "--mm-processor-kwargs", '{"do_image_splitting": false}', "--skip-mm-profiling"]
    with vllm(SMOLVLM, tmp_path_factory.mktemp("vllm") / "log", *AFTER_TEMPERATURE, *flags) as url:
        yield url


def train_on_slides(url, out, *keys):
    return vllm_slides.train(SMOLVLM, url, out, "rollout.max_turns=2", *keys)


def test_other_image_options_than_the_servers_are_refused(seeing_server, tmp_path):
    """The trainer makes 2 x 2 tiles and one of the whole picture, each of 64 tokens."""
    with pytest.raises(ConfigError, match=r"makes 64 tokens .* the trainer makes 320.*--mm-processor-kwargs"):
        train_on_slides(seeing_server, tmp_path, "model.lora_rank=8", "model.image_options.size.longest_edge=640")


@pytest.mark.parametrize("rank", [8, 0], ids=["adapter", "full reload"])
def test_smolvlm_samples_with_pictures_from_the_newest_weights(seeing_server, rank, tmp_path):
    keys = [f"model.lora_rank={rank}", f"update.learning_rate={1e-3 if rank else 3e-5}", "checkpoint_every=1"]
    run = train_on_slides(seeing_server, tmp_path, "model.image_options.do_image_splitting=false", *keys)
    assert max(line["logprob_gap"] for line in run.metrics) < 1e-3
    _, second = agentgym.read_trees(run.path)
    action = second.episodes[0].turns[-1].action
    updated = str(run.path / "checkpoints/000001/model")
    gaps = []
    for source in (updated, SMOLVLM):
        module = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype="float32")
        with torch.no_grad():
            gaps.append((torch.tensor(action.logprobs) - vision.plain_logprobs(updated, module, action)).abs().max())
    assert gaps[0] < 1e-3 < 0.01 < gaps[1]
