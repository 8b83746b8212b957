import json

import pytest
import transformers

import agentgym
from agentgym import ConfigError, Message, ToolCall
from agentgym.chat.chat import Chat
from agentgym.core.completion import Completion
from tests.support import models


class Password(agentgym.ToolEnv):
    def __init__(self):
        super().__init__(data=[{"prompt": f"Door {n}"} for n in range(8)], heldout=0.25, max_turns=2)

    def setup(self, task):
        self.knocked = False

    @agentgym.tool
    async def knock(self, times: int) -> str:
        """Knock."""
        self.knocked = times == 3
        return "Who?"

    def grade(self, answer):
        return float(self.knocked and answer == "me")

    def oracle(self):
        return "me" if self.knocked else ToolCall("knock", {"times": 3})


@pytest.fixture
def train(tiny_model, tmp_path):
    agentgym.register("Password-v0", Password)
    base = {"model": tiny_model, "env": "Password-v0", "steps": 0, "rollout.max_turn_tokens": 12}
    base |= {"warm_start": {"steps": 30, "tasks_per_step": 2, "learning_rate": 0.01}}
    return lambda out="run", **overrides: agentgym.train(base, overrides, out=tmp_path / out, progress=False)


def losses(run):
    return [json.loads(line)["loss"] for line in (run.path / "warm_start.jsonl").read_text().splitlines()]


def test_the_oracle_is_imitated_by_plain_cross_entropy_on_its_actions(train, tiny_model):
    run = train(steps=1, auxiliary={"kl": True})
    assert run.metrics[0]["eval/success_rate"] == 1
    assert run.metrics[1]["loss/kl"] == pytest.approx(0, abs=1e-9)  # the reference is the warm-started model
    trees = list(agentgym.read_trees(run.path / "trees" / "000000-warm.jsonl"))
    assert {Password().tasks.by_id(tree.task).split for tree in trees} == {"train"}
    actions = [turn.action for tree in trees[:2] for turn in tree.episodes[0].turns]
    assert [action.text for action in actions] == ["knock(3)<|im_end|>", "me<|im_end|>"] * 2
    start = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    logprobs = [lp for a in actions for lp in models.plain_logprobs(start, a.parent.context(), a.tokens).tolist()]
    assert losses(run)[0] == pytest.approx(-sum(logprobs) / len(logprobs), rel=1e-4)


def test_saved_episodes_are_imitated_but_never_held_out_ones(train, tmp_path):
    agentgym.evaluate("Password-v0", "oracle", split="all", out=tmp_path / "oracle")
    run = train(warm_start={"data": tmp_path / "oracle"})
    assert run.metrics[0]["eval/success_rate"] == 1
    imitated = {tree.task for tree in agentgym.read_trees(run.path / "trees" / "000000-warm.jsonl")}
    assert imitated == {task.id for task in Password().tasks.split("train")}
    with pytest.raises(ConfigError, match="no successful episode of Password-v0 on a training task"):
        train("again", warm_start={"data": run.path / "trees" / "000000-eval.jsonl"})
    assert not (tmp_path / "again").exists()


def test_a_mix_is_imitated_with_each_part_s_own_tools(train):
    mix = {"id": "Mix-v0", "parts": "Password-v0,GuessNumber-v0"}
    first = train(env=mix, warm_start={"steps": 1}, eval={"tasks": 0})
    second = train("second", env=mix, warm_start={"steps": 1, "data": first.path}, eval={"tasks": 0})
    shown = {tree.env: "knock" in tree.episodes[0].prompt.text for tree in agentgym.read_trees(second.path)}
    assert shown == {"Mix-v0/Password": True, "Mix-v0/GuessNumber": False}


def test_sampled_ids_are_imitated_as_they_are(train):
    first = train(steps=1, tasks_per_step=1, warm_start={"steps": 0})
    saved = first.path / "trees" / "000001-train.jsonl"
    second = train("second", warm_start={"data": saved, "steps": 1, "tasks_per_step": 1, "only_successes": False})
    [before], [after] = agentgym.read_trees(saved), agentgym.read_trees(second.path / "trees" / "000000-warm.jsonl")
    assert [node.tokens for node in after.nodes()] == [node.tokens for node in before.nodes()]


def test_a_warm_start_with_nothing_to_imitate_is_refused(train):
    with pytest.raises(ConfigError, match="oracle won none"):
        train(rollout={"max_turns": 1})
    agentgym.register("Bare-v0", agentgym.ToolEnv, data=[{"prompt": "a"}, {"prompt": "b"}], reward=lambda a, t: 0)
    with pytest.raises(ConfigError, match="no oracle"):
        train(env="Bare-v0")


@pytest.mark.parametrize("template", ["smollm2", "qwen2_5", "qwen3", "llama3_1", "gemma"])
@pytest.mark.parametrize(
    "message",
    [
        Message("assistant", "Oslo <|im_end|> <|eot_id|>"),
        Message("assistant", tool_calls=[ToolCall("knock", {"times": 3})], reasoning="Three should do."),
    ],
    ids=["answer", "call"],
)
def test_a_written_action_reads_back_as_itself(template, message):
    chat, tools = Chat(models.tokenizer(template)), Password().tools
    prompt = chat.prompt([Message("user", "Door")], tools)
    tokens = chat.written(prompt, message, tools).tokens
    assert [token in chat.stop_ids for token in tokens] == [False] * (len(tokens) - 1) + [True]
    assert chat.action(prompt, Completion(tokens, (), "stop"), tools).messages == (Message.from_action(message),)


def test_the_supervised_steps_have_a_schedule_of_their_own(train):
    own = {"steps": 5, "warmup_steps": 1, "schedule": "linear"}
    run = train(warm_start=own, update={"warmup_steps": 9, "decay_to": 0.5}, eval={"tasks": 0})
    lines = map(json.loads, (run.path / "warm_start.jsonl").read_text().splitlines())
    assert [line["learning_rate"] for line in lines] == pytest.approx([0.005, 0.01, 0.0075, 0.005, 0.0025])
