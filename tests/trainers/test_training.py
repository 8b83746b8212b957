"""Whole runs on a tiny model."""

import importlib.metadata
import json
import signal
import subprocess
import sys

import peft
import pytest
import torch
import transformers

import agentgym
from agentgym import ConfigError, InfrastructureError


@pytest.mark.parametrize(
    "method",
    [
        ["advantage=grpo", "auxiliary.kl.weight=0.001"],
        ["advantage=turn_grpo"],
        ["advantage=tree_grpo", "sampler=tree", "auxiliary.echo=true"],
        ["model.lora_rank=8", "update.learning_rate=2e-2", "rollout.temperature=0.7"],
    ],
    ids=["grpo", "turn_grpo", "tree_grpo", "lora"],
)
def test_reward_rises(train, method):
    lines = train("steps=25", "eval.temperature=1", "eval.tasks=40", *method).metrics
    assert lines[-1]["eval/reward"] > lines[0]["eval/reward"] + 0.4
    assert max(line["logprob_gap"] for line in lines[1:]) < 1e-3


def test_a_run_folder_holds_config_metrics_trees_and_a_plain_model(train, tiny_model, capsys):
    run = train("steps=3", "eval.every=2", "sampler=tree", "auxiliary.echo=true", progress=True)
    config = json.loads((run.path / "config.json").read_text())
    assert config["recipe"]["sampler"] == {"name": "tree", "trees": 2, "branches": 2, "rounds": 1}
    assert (config["format"], config["versions"]["torch"]) == (1, importlib.metadata.version("torch"))
    lines = [json.loads(line) for line in (run.path / "metrics.jsonl").read_text().splitlines()]
    assert lines == run.metrics
    assert [(line["step"], "eval/success_rate" in line) for line in lines] == [
        (0, True),
        (1, False),
        (2, True),
        (3, True),
    ]

    splits = {task.id: task.split for task in agentgym.make("Letters-v0").tasks}
    trees = list(agentgym.read_trees(run.path))
    trained = [tree for tree in trees if tree.episodes[0].advantages]
    assert [(tree.step, splits[tree.task]) for tree in trained] == [(step, "train") for step in (1, 1, 2, 2, 3, 3)]
    assert all(tree.episodes[0].turns[0].action.version == tree.step - 1 for tree in trained)
    examined = [(tree.task, tree.seed) for tree in trees if tree not in trained]
    assert examined == examined[:4] * 3
    assert {splits[task] for task, _ in examined} == {"heldout"}

    saved, start = (transformers.AutoModelForCausalLM.from_pretrained(p) for p in (run.path / "model", tiny_model))
    assert not torch.equal(saved.lm_head.weight, start.lm_head.weight)
    assert transformers.AutoTokenizer.from_pretrained(run.path / "model").chat_template
    shown = capsys.readouterr().out
    for word in ["reward", "success", "entropy", "obs loss", "errors", "tokens saved", "time left", "Before", "After"]:
        assert word in shown


def test_the_saved_config_is_a_recipe_that_repeats_the_run(train, tmp_path):
    first = train("rollout.concurrency=1")
    again = agentgym.train(
        json.loads((first.path / "config.json").read_text())["recipe"], out=tmp_path / "b", progress=False
    )
    assert [line.get("loss") for line in again.metrics] == [line.get("loss") for line in first.metrics]
    assert train("seed=1", out="c").metrics[1]["reward"] != first.metrics[1]["reward"]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_lora_run_saves_an_adapter_that_peft_and_a_later_run_load(train, precision):
    run = train("model.lora_rank=2", f"model.precision={precision}")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(run.path / "model")
    assert any(parameter.any() for name, parameter in adapted.named_parameters() if "lora_B" in name)
    [tree] = agentgym.collect("Letters-v0", run.path / "model", limit=1, max_turn_tokens=3)
    said = tree.episodes[0].turns[0].action
    logits = adapted(torch.tensor([said.parent.context()])).logits[0, -1]
    assert said.logprobs[0] == pytest.approx(logits.log_softmax(-1)[said.tokens[0]].item(), abs=1e-3)
    for rank in (0, 2):
        assert (
            train(f"model={run.path / 'model'}", f"model.lora_rank={rank}", out=f"r{rank}").metrics[-1]["grad_norm"] > 0
        )


def test_bfloat16_arithmetic_trains_float32_weights(train):
    run = train("model.precision=bfloat16")
    assert run.metrics[-1]["logprob_gap"] < 0.2
    assert transformers.AutoModelForCausalLM.from_pretrained(run.path / "model").dtype == torch.float32


def test_every_seam_takes_a_plug_in_from_a_file(train, own):
    seams = {"task_sampler": "first", "sampler": "pair", "rewards.b": "bonus", "filters.f": "only_last"}
    seams |= {"advantage": "outcome", "policy_loss": "reinforce", "auxiliary.c": "constant"}
    run = train(*(f"{seam}={own}:{name}" for seam, name in seams.items()), "rewards.b.amount=3", "auxiliary.c.value=7")
    dropped, kept = agentgym.read_trees(run.path / "trees" / "000001-train.jsonl")
    assert (dropped.task, kept.task) == ("0", "0")
    assert [episode.advantages for episode in dropped.episodes + kept.episodes] == [None, None, (3, 3), (3, 3)]
    logprobs = [value for episode in kept.episodes for turn in episode.turns for value in turn.action.logprobs]
    assert run.metrics[1]["loss"] == pytest.approx(7 - 3 * sum(logprobs) / len(logprobs), rel=1e-4)


def test_an_existing_folder_is_never_overwritten(train, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}

    (tmp_path / "run").mkdir()  # an empty one holds nothing to lose
    train("steps=1")
    before = contents()
    for out in ("run", "run/config.json", "run/config.json/inside"):
        with pytest.raises(ConfigError, match="Choose another --out"):
            train(out=out)
    assert contents() == before


def test_a_model_that_does_not_load_leaves_no_folder(train, tmp_path):
    with pytest.raises(ConfigError, match="could not be loaded"):
        train(f"model={tmp_path}")
    assert not (tmp_path / "run").exists()


def test_a_run_in_which_nothing_can_be_played_stops_with_the_cause(train, own):
    with pytest.raises(InfrastructureError, match=r"Every episode failed.*gold"):
        train(f"env={own}:Broken-v0", "steps=50")
    with pytest.raises(ConfigError, match="max_context_tokens"):
        train("rollout.max_context_tokens=5", out="short")


@pytest.mark.slow
def test_ctrl_c_saves_the_updates_made_so_far(tiny_model, own, tmp_path):
    overrides = [f"model={tiny_model}", f"env={own}:Letters-v0", "steps=2000", "eval.tasks=0"]
    command = [sys.executable, "-m", "agentgym", "train", "quickstart", *overrides, "--out", tmp_path / "run"]
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731  (a background job ignores it)
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, preexec_fn=restore
    ) as process:
        assert any(line.lstrip().startswith("2/2000") for line in process.stdout)
        process.send_signal(signal.SIGINT)
        printed, _ = process.communicate(timeout=60)
    assert (process.returncode, "Stopped after" in printed, "Traceback" in printed) == (130, True, False)
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "model")
