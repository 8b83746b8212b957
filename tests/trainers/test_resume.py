"""A run survives a kill, a signal, a full disk and a bad gradient, and goes on as if none had happened."""

import json
import multiprocessing
import random
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch

import agentgym
from agentgym import ConfigError, InfrastructureError
from agentgym.core.run_folder import RunFolder
from agentgym.trainers.checkpoints import latest_checkpoint
from tests.support import runs
from tests.support.paths import FIXTURES

EXACT = ["deterministic=true", "sampler.samples=3"]
SLOW_IMPORTS = ["agentgym.trainers.launch", "transformers.models.llama.modeling_llama", "peft"]


def checkpoints(run):
    return sorted(path.name for path in Path(run, "checkpoints").iterdir())


@pytest.fixture
def sabotaged(train, own, monkeypatch):
    def run(plan, *overrides, **options):
        monkeypatch.setenv("SABOTAGE", plan)
        return train(*EXACT, f"auxiliary.s={own}:sabotage", "steps=4", *overrides, **options)

    return run


@pytest.mark.slow
def test_a_run_killed_at_ten_random_moments_ends_like_an_unbroken_one(tiny_model, own, tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._inductor.config", "torch._dynamo", *SLOW_IMPORTS])
    overrides = [*EXACT, "steps=24", "checkpoint_every=2", "eval.every=3", f"task_sampler={own}:Drifting"]
    overrides += ["sampler.samples=2", "auxiliary.echo=true", "auxiliary.kl=true", "auxiliary.epo=true"]

    def start(out):
        options = {"out": out, "resume": True, "progress": False}
        process = context.Process(
            target=agentgym.train, args=(runs.small_recipe(tiny_model, own), overrides), kwargs=options
        )
        process.start()
        return process

    def wait_for(condition):
        while not condition():
            assert process.is_alive()
            time.sleep(0.0005)

    chance, broken, inside_a_save = random.Random(0), tmp_path / "broken", 0
    for kill in range(10):
        began, process = time.time(), start(broken)
        played = broken / "trees" / f"{2 * kill + 1:06d}-train.jsonl" if kill else broken / "config.json"
        wait_for(lambda file=played, began=began: file.exists() and file.stat().st_mtime > began)
        if kill % 2:
            wait_for(lambda: any(broken.glob("checkpoints/*.partial")))
        time.sleep(chance.uniform(0, 0.005 if kill % 2 else 0.15))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        inside_a_save += any(broken.glob("checkpoints/*.partial"))
    for out in (broken, tmp_path / "unbroken"):
        (process := start(out)).join()
        assert process.exitcode == 0
    assert inside_a_save >= 2
    assert [line["step"] for line in runs.lines(broken)] == list(range(25))
    assert checkpoints(broken) == ["000022", "000024"]
    runs.assert_same_run(broken, tmp_path / "unbroken")


@pytest.mark.parametrize("stop", [2, 3], ids=["at an epoch's end", "within an epoch"])
def test_more_steps_go_on_through_the_tasks_as_one_run_would(train, tmp_path, stop):
    (tmp_path / "four.py").write_text(
        "import agentgym\nagentgym.register('Four-v0', agentgym.ToolEnv, data=[{'prompt': p} for p in 'abcd'], "
        "heldout=0, reward=lambda answer, task: len(set(answer)))"
    )
    four = [*EXACT, f"env={tmp_path}/four.py:Four-v0"]
    whole = train(*four, "steps=4", out="whole")
    train(*four, f"steps={stop}")
    resumed = train(*four, "steps=4", resume=True)
    runs.assert_same_run(resumed.path, whole.path)
    tasks = [task for _, task, _ in runs.played(resumed.path)]
    assert sorted(tasks[:4]) == sorted(tasks[4:]) == list("0123")
    assert [line["step"] for line in resumed.metrics] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("plan", "method"),
    [
        ("2 SIGINT", ["model.lora_rank=2", "auxiliary.kl=true", "update.epochs=2"]),
        ("2 SIGTERM", ["auxiliary.sdpo.feedback=true", "auxiliary.epo=true", "eval.every=2"]),
        ("3 raise", ["task_sampler={own}:Drifting", "model.precision=bfloat16"]),
    ],
    ids=["ctrl-c", "sigterm", "error"],
)
def test_a_stop_saves_and_the_run_goes_on_exactly(sabotaged, own, tmp_path, plan, method):
    method = [word.format(own=own) for word in method]
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with pytest.raises({"T": KeyboardInterrupt, "M": SystemExit, "e": RuntimeError}[plan[-1]]):
            sabotaged(plan, *method)
    finally:
        signal.signal(signal.SIGINT, before)
    assert (checkpoints(tmp_path / "run"), runs.lines(tmp_path / "run")[-1]["step"]) == (["000002"], 2)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    runs.assert_same_run(sabotaged("0", *method, resume=True).path, sabotaged("0", *method, out="whole").path)


def test_a_warm_start_is_not_repeated_and_stays_the_reference(train, tmp_path):
    warm = [*EXACT, "env=GuessNumber-v0", "rollout.max_turns=5", "warm_start.steps=2", "warm_start.tasks_per_step=2"]
    warm += ["auxiliary.kl.weight=1", "auxiliary.echo=true", "eval.tasks=0", "tasks_per_step=1"]
    train(*warm, "steps=1")
    runs.assert_same_run(train(*warm, resume=True).path, train(*warm, out="whole").path)
    assert len((tmp_path / "run" / "warm_start.jsonl").read_text().splitlines()) == 2


def test_a_changed_recipe_is_refused_by_name_and_nothing_is_touched(train, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}

    train()
    before = contents()
    for change, message in [
        ("update.learning_rate=0.5", r"update\.learning_rate was 0\.01 and is now 0\.5"),
        ("auxiliary.echo=true", r"auxiliary\.echo was not set"),
        ("steps=1", "has taken 2 steps already"),
    ]:
        with pytest.raises(ConfigError, match=message):
            train(change, resume=True)
    with pytest.raises(ConfigError, match="add --resume"):
        train()
    with pytest.raises(ConfigError, match="Add --out"):
        agentgym.train("quickstart", resume=True)
    assert contents() == before
    assert len(train("update.micro_batch_tokens=64", resume=True).metrics) == 3
    assert contents()[tmp_path / "run" / "metrics.jsonl"] == before[tmp_path / "run" / "metrics.jsonl"]


def test_a_gradient_that_is_not_finite_changes_no_weight_and_no_checkpoint(sabotaged, tmp_path):
    good = sabotaged("0", "steps=1", out="good").path
    assert sabotaged("2 nan", "steps=2").metrics[2]["update_skipped"] == 1
    assert torch.equal(runs.weights(tmp_path / "run"), runs.weights(good))
    sabotaged("2 nan", "steps=3", "checkpoint_every=1", "keep_checkpoints=9", out="periodic")
    assert checkpoints(tmp_path / "periodic") == ["000001", "000003"]


def test_weights_that_are_not_finite_are_never_saved(train, tmp_path):
    with pytest.raises(InfrastructureError, match="no longer finite"):
        train("update.learning_rate=1e30", "update.weight_decay=1e30", "checkpoint_every=1")
    assert (checkpoints(tmp_path / "run"), (tmp_path / "run" / "model").exists()) == ([], False)


@pytest.mark.slow
@pytest.mark.parametrize("room", [100_000, 3_000], ids=["in a save", "in the trees"])
def test_a_full_disk_leaves_the_last_checkpoint_whole(train, tmp_path, room):
    train(*EXACT, "eval.every=2")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(InfrastructureError, match="make room, and add --resume"):
            train(*EXACT, "eval.every=2", "steps=4", "checkpoint_every=1", "keep_checkpoints=1", resume=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert checkpoints(tmp_path / "run") == ["000002"]
    four = [*EXACT, "eval.every=2", "steps=4"]
    runs.assert_same_run(train(*four, resume=True).path, train(*four, out="whole").path)


def test_a_damaged_checkpoint_is_named_and_the_one_before_it_serves(train, tmp_path):
    every = [*EXACT, "checkpoint_every=1"]
    whole, last = train(*every, out="whole").path, tmp_path / "run" / "checkpoints" / "000002"
    for file in ("state.json", "exp_avg.safetensors", "model/model.safetensors"):
        shutil.copytree(whole, tmp_path / "run", dirs_exist_ok=True)
        (last / file).write_bytes((last / file).read_bytes()[:50])
        with pytest.raises(ConfigError, match=r"000002 is damaged.*remove it"):
            train(*every, resume=True)
    shutil.rmtree(last)
    runs.assert_same_run(train(*every, resume=True).path, whole)
    shutil.rmtree(last.parent)
    with pytest.raises(ConfigError, match="no checkpoint"):
        train(*every, resume=True)


def hold(path, held, done):
    with RunFolder(path, {"recipe": {}}, resume=True):
        held.set()
        done.wait(60)


def test_two_runs_cannot_share_a_folder(tmp_path):
    context = multiprocessing.get_context("fork")
    held, done = context.Event(), context.Event()
    (other := context.Process(target=hold, args=(tmp_path, held, done))).start()
    try:
        assert held.wait(60)
        with pytest.raises(ConfigError, match="Another run is writing"):
            RunFolder(tmp_path, {"recipe": {}}, resume=True)
    finally:
        other.kill()
        other.join()
    with RunFolder(tmp_path, {"recipe": {}}, resume=True), pytest.raises(ConfigError, match="Another run is writing"):
        RunFolder(tmp_path, {"recipe": {}}, resume=True)


def test_a_state_that_json_would_change_is_refused(train, tmp_path):
    (tmp_path / "bad.py").write_text("class Keep:\n    state = {1: 2}\n    def __call__(self, trees): return trees")
    with pytest.raises(ConfigError, match=r"state of filters\.bad .* text keys"):
        train(f"filters.bad={tmp_path}/bad.py:Keep")


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    shutil.copytree(FIXTURES / "checkpoint-format-1", run := tmp_path / "run")
    recipe = json.loads((run / "config.json").read_text())["recipe"]
    metrics = agentgym.train(recipe, steps=2, out=run, resume=True, progress=False).metrics
    assert [line["step"] for line in metrics] == [1, 2]
    assert metrics[1]["loss/kl"] > 0  # so the reference is the stored one, and not the weights that were resumed
    assert (runs.load_file(run / "checkpoints/000002/step.safetensors").popitem()[1]).item() == 2


def test_a_checkpoint_of_format_2_opens_whole_and_resumes(tmp_path, monkeypatch):
    """One step trained a copy of the policy as a reward model. Two of three steps of PPO then had it as the critic."""
    shutil.copytree(FIXTURES / "checkpoint-format-2", run := tmp_path / "run")
    monkeypatch.chdir(run)  # where the first stage's file of pairs is
    state = latest_checkpoint(run).state
    assert (state.step, state.stage, state.steps_before) == (3, 1, 1)
    assert state.best == {"value": 0.0, "step": 2, "misses": 1}
    assert {task: (each.plays, len(each.episodes)) for task, each in state.memory.items()} == {
        "11": (1, 1),
        "0": (1, 1),
    }
    fresh, replayed = (tree.episodes[0] for tree in agentgym.read_trees(run / "trees" / "000003-train.jsonl"))
    assert (bool(fresh.replayed), replayed.replayed) == (False, "train")
    assert replayed.scores == {"reward_model": pytest.approx(4.487e-4, rel=1e-3)}

    recipe = json.loads((run / "config.json").read_text())["recipe"]
    metrics = agentgym.train(recipe, out=run, resume=True, progress=False).metrics
    assert [(line["step"], line["stage"]) for line in metrics] == [(1, 1), (2, 2), (3, 2), (4, 2)]
    assert metrics[-1]["replayed/episodes"] == 1
    assert metrics[-1]["score/reward_model"] != 0  # so the critic has its stored head, and not a new one
    for part in ("step", "optimizer.critic.step"):
        assert {count.item() for count in runs.load_file(run / f"checkpoints/000004/{part}.safetensors").values()} == {
            3
        }
    assert json.loads((run / "best" / "best.json").read_text()) == {"step": 2, "reward": 0.0}
    assert (run / "best" / "models" / "critic" / "head" / "weights.safetensors").is_file()


def test_loggers_get_every_line_once_across_a_resume(train, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train('loggers=["tensorboard"]')
    run = train('loggers=["tensorboard"]', "steps=3", resume=True)
    events = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("reward")
    assert [event.step for event in events] == [1, 2, 3]
    assert [event.value for event in events] == pytest.approx([line["reward"] for line in run.metrics[1:]])


@pytest.mark.slow
def test_weights_and_biases_gets_the_metrics(train, tmp_path, monkeypatch):
    import wandb

    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    run = train('loggers=["wandb"]')
    wandb.teardown()
    [record] = run.path.glob("wandb/offline-run-*/*.wandb")
    for line in run.metrics[1:]:
        assert str(line["reward"])[:10].encode() in record.read_bytes()
