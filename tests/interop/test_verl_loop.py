"""verl's own config, data set and `AgentLoopWorker` play our environments. Its server is scripted, and Ray is off."""

import asyncio
import json

import pytest

import agentgym
from tests.support.paths import ROOT

pytestmark = pytest.mark.verl

SHOP = str(ROOT / "envs/shop.py")


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    from tests.support import models

    folder = tmp_path_factory.mktemp("model")
    models.tiny("qwen3").save_pretrained(folder)
    models.tokenizer("qwen3").save_pretrained(folder)
    return folder


def written(action):
    if isinstance(action, str):
        return f"{action}<|im_end|>"
    return f"<tool_call>\n{json.dumps({'name': action.name, 'arguments': action.arguments})}\n</tool_call><|im_end|>"


class ScriptedServer:
    """Gives each episode the same replies, of which it keeps as many tokens as were asked for."""

    def __init__(self, script):
        self.script = script
        self.prompts = {}

    async def generate(self, request_id, *, prompt_ids, sampling_params):
        from verl.workers.rollout.replica import TokenOutput

        prompts = self.prompts.setdefault(request_id, [])
        reply = self.script[len(prompts)]
        prompts.append(prompt_ids)
        ids = self.tokenizer.encode(written(reply))[: sampling_params["max_tokens"]]
        versions = {"min_global_steps": len(prompts), "max_global_steps": len(prompts)}
        return TokenOutput(token_ids=ids, log_probs=[-0.5] * len(ids), stop_reason="completed", extra_fields=versions)


@pytest.fixture
def play(model_folder, tmp_path, monkeypatch):
    """Two episodes of the first task, as the batch that verl would train on, with the server that they used."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    import hydra
    import ray
    from verl import DataProto
    from verl.experimental.agent_loop import AgentLoopWorker
    from verl.utils.dataset.rl_dataset import RLHFDataset, collate_fn

    def run(env, script, *own_overrides, **options):
        overrides = [
            *agentgym.for_verl(env, tmp_path / "my files", **options),
            f"actor_rollout_ref.model.path={model_folder}",
            "actor_rollout_ref.rollout.name=vllm",
            "actor_rollout_ref.rollout.calculate_log_probs=True",
            "data.max_prompt_length=2048",
            "data.max_response_length=1024",
            *own_overrides,
        ]
        with hydra.initialize_config_module("verl.trainer.config", version_base=None):
            config = hydra.compose("ppo_trainer", overrides)
        server = ScriptedServer(script)

        async def generate():
            worker = AgentLoopWorker(config, server)
            server.tokenizer = worker.tokenizer
            rows = RLHFDataset(config.data.train_files, worker.tokenizer, config.data)
            return await worker.generate_sequences(DataProto.from_single_dict(collate_fn([rows[0], rows[0]])))

        return asyncio.run(generate()), server

    yield run
    assert not ray.is_initialized()


def solution(env):
    [tree] = agentgym.collect(env, "oracle", tasks="train", limit=1)
    [episode] = tree.episodes
    messages = [turn.action.messages[0] for turn in episode.turns]
    return [message.tool_calls[0] if message.tool_calls else message.content for message in messages], episode


def rewards(batch):
    return batch.batch["rm_scores"].sum(dim=1).tolist()


@pytest.mark.parametrize("env", ["Lookup-v0", SHOP, "GuessNumber-v0"], ids=["tools", "state", "text"])
def test_verl_gets_our_reward_and_trains_on_the_sampled_tokens_alone(env, play):
    script, ours = solution(env)
    batch, server = play(env, script)
    assert rewards(batch) == pytest.approx([ours.reward] * 2)
    assert batch.non_tensor_batch["acc"].tolist() == [1, 1]
    assert batch.non_tensor_batch["min_global_steps"].tolist() == [1, 1]
    assert batch.non_tensor_batch["max_global_steps"].tolist() == [len(script)] * 2

    row = batch.batch[0]
    trained = row["response_mask"].bool()
    assert server.tokenizer.decode(row["responses"][trained]) == "".join(map(written, script))
    assert row["rollout_log_probs"].tolist() == (-0.5 * trained).tolist()
    whole = row["input_ids"][row["attention_mask"].bool()].tolist()
    prompts = next(iter(server.prompts.values()))
    assert whole == prompts[-1] + server.tokenizer.encode(written(script[-1]))
    assert ours.turns[0].observation.text in server.tokenizer.decode(row["responses"][~trained])
    assert ours.prompt.messages[-1].content in server.tokenizer.decode(prompts[0])


def test_bad_calls_cost_a_turn_and_text_is_the_answer(play):
    (first, _, answer), _ = solution("Lookup-v0")
    city = answer.arguments["city"]
    bad_calls = [agentgym.ToolCall("phone"), '<tool_call>\n{"name": \n</tool_call>']
    assert rewards(play("Lookup-v0", [*bad_calls, first, city])[0]) == pytest.approx([1.2, 1.2])
    assert rewards(play("Lookup-v0", [*bad_calls, first, first, city])[0]) == pytest.approx([0.2, 0.2])


def test_an_episode_ends_where_the_response_is_full(play):
    script, _ = solution("Lookup-v0")
    batch, server = play("Lookup-v0", script, "data.max_response_length=70")
    assert rewards(batch) == pytest.approx([0.2, 0.2])
    assert [len(prompts) for prompts in server.prompts.values()] == [1, 1]


def test_a_simulated_user_answers(play, tmp_path):
    (tmp_path / "chat.py").write_text(
        "import agentgym\n"
        "def user(messages, tools):\n"
        "    return '###STOP###' if messages[-1].content == 'Rome' else 'In Italy.'\n"
        "rows = [{'prompt': 'Name the capital.', 'goal': 'Learn it.', 'answer': 'Rome'}]\n"
        "agentgym.register('Chat-v0', agentgym.ToolEnv, data=rows, user=user, heldout=0)\n"
    )
    batch, server = play(str(tmp_path / "chat.py"), ["Where?", "Rome"])
    assert rewards(batch) == [1, 1]
    assert "<|im_start|>user\nIn Italy." in server.tokenizer.decode(batch.batch["responses"][0])


def test_a_prompt_that_is_too_long_is_refused(play):
    with pytest.raises(agentgym.ConfigError, match=r"Raise data\.max_prompt_length, which is 100"):
        play("Lookup-v0", ["Oslo"], "data.max_prompt_length=100")


def test_a_failure_is_an_error_and_no_reward(play):
    with pytest.raises(agentgym.InfrastructureError, match="Task 0 of Lookup-v0 failed: IndexError"):
        play("Lookup-v0", [])
