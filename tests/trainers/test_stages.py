"""A recipe as a sequence of stages, and runs with several models, which resume as one run."""

import copy
import json
import multiprocessing
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

import agentgym
from agentgym import ConfigError
from agentgym.base.concurrency import run_sync
from agentgym.models.local.language_model import LanguageModel
from agentgym.trainers.checkpoints import latest_checkpoint
from agentgym.trainers.progress import Progress
from agentgym.trainers.recipes.files import load_recipes
from agentgym.trainers.recipes.stages import load_stages
from tests.support import models, runs

EXACT = {"deterministic": True, "eval.tasks": 2, "sampler.samples": 3}


@pytest.fixture
def base(tiny_model, own):
    return runs.small_recipe(tiny_model, own) | EXACT


@pytest.fixture
def stages(tmp_path):
    rows = [{"prompt": f"Q{n}", "chosen": "yes", "rejected": "NO"} for n in range(5)]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    pairs = str(tmp_path / "pairs.jsonl")
    return {
        "imitate": {"preset": "raft", "episodes": pairs},
        "prefer": {"preset": "dpo", "episodes": pairs, "update.schedule": "linear", "steps": 3},
        "play": {"preset": "grpo", "sampler.samples": 3, "auxiliary.kl.weight": 0.1},
    }


def train(recipe, out, **keys):
    return agentgym.train(recipe, keys, out=out, resume=True, progress=False)


def test_stages_do_what_separate_runs_do(base, stages, tmp_path):
    (tmp_path / "pairs.jsonl").write_text(json.dumps({"prompt": "Q", "chosen": "yes", "rejected": "NO"}))
    del stages["play"]
    whole = train(base | {"stages": stages}, tmp_path / "whole")
    first = train(base, tmp_path / "first", **stages["imitate"])
    second = train(base, tmp_path / "second", **stages["prefer"], model=str(first.path / "model"))
    assert torch.equal(runs.weights(whole.path), runs.weights(second.path))
    assert [(line["step"], line["stage"]) for line in whole.metrics[1:]] == [(1, 1), (2, 1), (3, 2), (4, 2), (5, 2)]
    assert [line["learning_rate"] for line in whole.metrics[3:]] == pytest.approx([0.01, 0.02 / 3, 0.01 / 3])
    assert [line["step"] for line in whole.metrics if "eval/tasks" in line] == [0, 2, 5]


def kill_in(recipe, out, sabotage):
    """Runs in another process, which a loss kills in the middle of an update."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["agentgym.trainers.launch", "transformers.models.llama.modeling_llama"])
    process = context.Process(target=runs.train_with_sabotage, args=(recipe, out, sabotage))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def tensors(run):
    files = sorted([*run.glob("model/**/*.safetensors"), *run.glob("models/**/*.safetensors")])
    return {(file.relative_to(run), name): value.tolist() for file in files for name, value in load_file(file).items()}


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "step"), [("imitate", 2), ("prefer", 1), ("prefer", 3), ("play", 2)])
def test_stages_resume_to_the_same_weights_after_a_kill(base, stages, own, tmp_path, stage, step):
    stages[stage]["auxiliary.sabotage"] = f"{own}:sabotage"
    recipe = base | {"stages": stages, "checkpoint_every": 2}
    kill_in(recipe, tmp_path / "killed", f"{step} SIGKILL")
    runs.assert_same_run(train(recipe, tmp_path / "killed").path, train(recipe, tmp_path / "whole").path)


CRITICS = {
    "head": {},
    "copy": {"models.critic": {"name": "policy", "learning_rate": 0.003}, "auxiliary.value.model": "critic"},
    "adapter": {"models.critic.lora_rank": 2, "auxiliary.value.model": "critic"},
}


@pytest.mark.slow
@pytest.mark.parametrize("critic", CRITICS)
def test_a_critic_resumes_to_the_same_weights_after_a_kill(base, own, tmp_path, critic):
    recipe = base | {"preset": "ppo", "steps": 4, "checkpoint_every": 2, "auxiliary.sabotage": f"{own}:sabotage"}
    recipe |= CRITICS[critic] | ({"models.critic.name": base["model"]} if critic == "adapter" else {})
    kill_in(recipe, tmp_path / "killed", "4 SIGKILL")
    resumed, whole = (train(recipe, tmp_path / name).path for name in ("killed", "whole"))
    runs.assert_same_run(resumed, whole)
    assert tensors(resumed) == tensors(whole)
    [head] = whole.glob("model*/**/head/weights.safetensors")
    assert load_file(head)["weight"].any()


def test_a_stage_that_was_interrupted_goes_on_and_a_finished_one_is_fixed(base, stages, own, tmp_path, monkeypatch):
    stages["prefer"]["auxiliary.sabotage"] = f"{own}:sabotage"
    recipe = base | {"stages": stages, "checkpoint_every": 0}
    with monkeypatch.context() as patch:
        patch.setenv("SABOTAGE", "1 raise")
        with pytest.raises(RuntimeError):
            train(recipe, tmp_path / "run")
    with pytest.raises(ConfigError, match=r"stages.imitate.steps was 2 and is now 9"):
        train(recipe, tmp_path / "run", **{"stages.imitate.steps": 9})
    with pytest.raises(ConfigError, match="in the order imitate, prefer, play"):
        train(recipe | {"stages": dict(reversed(stages.items()))}, tmp_path / "run")
    longer = {"stages.play.steps": 3}
    runs.assert_same_run(
        train(recipe, tmp_path / "run", **longer).path, train(recipe, tmp_path / "whole", **longer).path
    )


def test_one_stage_trains_a_reward_model_that_pays_the_next(base, stages, tmp_path):
    rate = {
        "preset": "reward-model",
        "episodes": stages["prefer"]["episodes"],
        "auxiliary.bradley_terry.model": "reward",
    }
    play = {"rewards.reward_model": True, "update.learning_rate": 0.0, "steps": 1}
    run = train(base | {"models.reward": "policy", "stages": {"rate": rate, "play": play}}, tmp_path / "run")
    assert torch.equal(runs.weights(run.path), runs.weights(train(base, tmp_path / "start", steps=0).path))
    episode = next(agentgym.read_trees(run.path / "trees" / "000003-train.jsonl")).episodes[0]
    saved = agentgym.Model(run.path / "models" / "reward")
    expected = run_sync(saved.scalar(episode.messages()))
    assert episode.outcome_rewards["reward_model"] == pytest.approx(expected, abs=1e-7) != 0


@pytest.mark.parametrize(
    ("keys", "is_current"), [({}, True), ({"stage": "first"}, False), ({"stage": "first", "rate": 1.0}, True)]
)
def test_a_copy_of_the_policy_is_taken_at_each_stage_unless_it_is_to_stay(base, tmp_path, keys, is_current):
    keys = {"models.teacher": {"name": "policy", **keys}, "stages": {"first": {}, "second": {"preset": "distill"}}}
    line = train(base | keys | {"steps": 1}, tmp_path / "run").metrics[-1]
    assert (abs(line["teacher_kl"]) < 1e-5) == is_current
    assert line["models/teacher/input_tokens"] == line["tokens/computed"]


def test_a_stage_may_have_another_environment(base, own, tmp_path):
    stages = [{}, {"env": {"id": f"{own}:Slow-v0", "delay": 0}}]
    run = train(base | {"stages": stages, "steps": 1, "eval.tasks": 0}, tmp_path / "run")
    assert [tree.env for tree in agentgym.read_trees(run.path)] == ["Letters-v0"] * 2 + ["Slow-v0"] * 2


def test_a_stage_has_the_recipes_keys_and_then_its_own(caplog):
    recipe = {"extends": "quickstart-v0", "stages": {"a": {"preset": "sft", "steps": 3}, "b": {"steps": 4}, "c": {}}}
    _, stages = load_recipes(recipe, {"steps": 1, "stages.b.advantage": "rloo", "stages.c": False, "seed": 7})
    found = {
        label: (stage.steps, stage.advantage.name, [*stage.auxiliary], stage.seed) for label, stage in stages.items()
    }
    assert found == {"a": (3, "imitate", [], 7), "b": (4, "rloo", ["echo"], 7)}
    assert "steps has no effect, since every stage sets its own" in caplog.text


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"stages.b.model": "x"}, '"model" holds for the whole run'),
        ({"stages.b.step": 3}, 'In the stage "b": There is no key "step"'),
        ({"stages": {"a": {}, "b": {"preset": "distill"}}}, 'stage "b": advantage.teacher: .* the role "teacher"'),
        ({"preset": "gkd", "models.teachr": "a/b"}, 'Did you mean "teachr"'),
        ({"preset": "ppo", "auxiliary.value.model": "critic"}, 'no model with the role "critic"'),
        ({"models.critic": {"name": "a/b", "learning_rate": 0.1}}, "no loss trains that model"),
        ({"models.judge": {"name": "a/b", "devise": "cpu"}}, 'models.judge: .*Did you mean "device"'),
        ({"models.old": {"name": "policy", "stage": "a"}}, 'there is no stage "a"'),
        ({"preset": "distill", "models.teacher": {"name": "http://127.0.0.1:9/v1", "model": "m"}}, "chat endpoint"),
        ({"advantage": "gae"}, "needs a critic"),
        ({"auxiliary.value": True}, "Set advantage=gae"),
        ({"advantage": "zero"}, "nothing to learn from"),
        ({"preset": "dpo", "sampler.samples": 1}, "each task has one"),
    ],
)
def test_a_mistake_is_refused_before_a_model_loads(base, tmp_path, keys, message):
    with pytest.raises(ConfigError, match=message):
        train(base | {"model": "no/such-model"}, tmp_path / "run", **keys)


@pytest.mark.parametrize("keys", [{"preset": "distill"}, {"preset": "ppo", "auxiliary.value.model": "teacher"}])
def test_a_model_with_another_tokenizer_is_refused_before_any_weights_load(base, tmp_path, keys):
    """Neither folder has weights."""
    for name in ("policy", "other"):
        tokenizer = copy.deepcopy(models.tokenizer("smollm2"))
        tokenizer.add_tokens([f"<{name}>"])
        tokenizer.save_pretrained(tmp_path / name)
    with pytest.raises(ConfigError, match=r'"teacher" .* needs the same tokenizer'):
        train(base, tmp_path / "run", model=tmp_path / "policy", models={"teacher": tmp_path / "other"}, **keys)


@pytest.mark.parametrize(
    ("recipe", "overrides", "idle"),
    [
        ({"episodes": "a.jsonl", "sampler.branches": 2}, {}, ["sampler"]),
        ({"episodes": "a.jsonl", "preset": "step-dpo"}, {"task_sampler": "shuffled"}, ["task_sampler"]),
        ({"episodes": "a.jsonl", "preset": "tree-grpo"}, {}, []),
        ({"sampler.branches": 2}, {"episodes": "a.jsonl"}, []),
        ({"stages": {"a": {"episodes": "a.jsonl"}, "b": {}}}, {"sampler.branches": 2}, []),
        ({"stages": {"a": {"episodes": "a.jsonl", "sampler": "chain"}, "b": {}}}, {}, ["stages.a.sampler"]),
    ],
)
def test_a_sampler_that_the_user_sets_beside_episodes_is_named(caplog, recipe, overrides, idle):
    load_recipes({"extends": "quickstart", **recipe}, overrides)
    assert [message.partition(" has no effect")[0] for message in caplog.messages] == idle


def test_a_mistyped_stage_is_named(caplog):
    recipe = {"extends": "quickstart", "stages": {"play": {}}}
    load_recipes(recipe, {"stages.paly.steps": 1})
    assert "stages.paly adds a stage" in caplog.text
    with pytest.raises(ConfigError, match=r'no stage "paly" to leave out\. Did you mean "play"'):
        load_recipes(recipe, {"stages.paly": False})


def test_episodes_and_a_plugins_model_are_found_beside_the_recipe(tmp_path):
    for name in ("played", "teacher"):
        (tmp_path / name).mkdir()
    (tmp_path / "recipe.toml").write_text(
        'model = "a/b"\nepisodes = "played"\nadvantage.teacher = "./teacher"\n'
        'rewards.ruler.judge = { name = "http://127.0.0.1:9/v1", model = "./teacher" }'
    )
    recipe, _ = load_recipes(tmp_path / "recipe.toml")
    assert (recipe.episodes.data, recipe.advantage.teacher) == (str(tmp_path / "played"), str(tmp_path / "teacher"))
    assert recipe.rewards["ruler"].judge["model"] == "./teacher"


def test_episodes_may_be_a_list_of_paths(tmp_path):
    recipe, _ = load_recipes({"model": "a/b"}, {"episodes": [tmp_path]})
    assert recipe.episodes.sources == [str(tmp_path)]


def test_a_role_that_moves_off_its_server_loses_the_servers_keys():
    recipe = {"extends": "quickstart", "models.judge": {"name": "http://127.0.0.1:9/v1", "model": "m"}}
    assert load_recipes(recipe, {"models.judge": "a/b"})[0].models == {"judge": {"name": "a/b"}}
    assert load_recipes(recipe, {"models.judge": "http://127.0.0.1:8/v1"})[0].models["judge"]["model"] == "m"


def reward_model_first(stages, second):
    return {"rate": {"preset": "reward-model", "episodes": stages["prefer"]["episodes"]}, "second": second}


@pytest.mark.parametrize(
    "keys",
    [
        {"models.reward": "policy", "stages.second.rewards.reward_model": True},
        {"staleness": 1, "deterministic": False, "stages.second.rewards.reward_model.model": "policy"},
    ],
)
def test_a_copy_of_the_policy_has_the_head_that_an_earlier_stage_trained(base, stages, tmp_path, keys):
    recipe = base | {"steps": 1, "eval.tasks": 0, "stages": reward_model_first(stages, {"update.learning_rate": 0.0})}
    run = train(recipe, tmp_path / "run", **keys)
    episode = next(agentgym.read_trees(run.path / "trees" / "000002-train.jsonl")).episodes[0]
    expected = run_sync(agentgym.Model(run.path / "model").scalar(episode.messages()))
    assert episode.outcome_rewards["reward_model"] == pytest.approx(expected, abs=1e-7) != 0


def test_resuming_gives_no_head_to_a_copy_that_was_taken_before_there_was_one(base, stages, tmp_path):
    recipe = base | {"eval.tasks": 0, "checkpoint_every": 1, "keep_checkpoints": 3}
    recipe["models.critic"] = {"name": "policy", "stage": "rate"}
    recipe["stages"] = reward_model_first(stages, {"preset": "ppo", "auxiliary.value.model": "critic", "steps": 1})
    whole = tensors(train(recipe, tmp_path / "run").path)
    for later in ("000002", "000003"):
        shutil.rmtree(tmp_path / "run" / "checkpoints" / later)
    assert tensors(train(recipe, tmp_path / "run").path) == whole


def test_a_stage_that_cannot_begin_loses_nothing_of_the_one_before(base, tmp_path, monkeypatch):
    def no_room(self):
        raise MemoryError

    recipe = base | {"eval.tasks": 0, "checkpoint_every": 0, "stages": [{}, {"auxiliary.kl": True, "steps": 1}]}
    with monkeypatch.context() as patch:
        patch.setattr(LanguageModel, "snapshot", no_room)
        with pytest.raises(MemoryError):
            train(recipe, tmp_path / "run")
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == ["000002"]
    runs.assert_same_run(train(recipe, tmp_path / "run").path, train(recipe, tmp_path / "whole").path)


@pytest.mark.parametrize(("env", "replayed"), [("Letters-v0", 1), ("Slow-v0", 0)])
def test_episodes_are_replayed_only_in_the_environment_that_they_were_played_in(
    base, stages, own, tmp_path, env, replayed
):
    recipe = base | {"steps": 1, "tasks_per_step": 1, "eval.tasks": 0, "task_sampler": f"{own}:first"}
    recipe["memory"] = {"episodes": 1, "keep": "all", "replay": 1}
    recipe["stages"] = [{}, stages["imitate"], {"env": f"{own}:{env}"}]
    [tree] = agentgym.read_trees(train(recipe, tmp_path / "run").path / "trees" / "000003-train.jsonl")
    assert sum(bool(episode.replayed) for episode in tree.episodes) == replayed


def test_stored_episodes_are_not_scored_at_the_temperature_of_playing(base, stages, tmp_path):
    recipe = base | stages["imitate"] | {"steps": 1, "eval.tasks": 0}
    cold, plain = (train(recipe | {"rollout.temperature": each}, tmp_path / str(each)) for each in (0.5, 1.0))
    assert cold.metrics[-1]["loss"] == plain.metrics[-1]["loss"]


def test_a_model_from_stored_episodes_is_not_overwritten_once_its_checkpoints_are_gone(base, stages, tmp_path):
    recipe = base | stages["imitate"] | {"steps": 1, "eval.tasks": 0}
    shutil.rmtree(train(recipe, tmp_path / "run").path / "checkpoints")
    with pytest.raises(ConfigError, match="has a model but no checkpoint"):
        train(recipe, tmp_path / "run")


NOTING = """
def noting(tree, run):
    "Pays the step, and the number of tasks in the memory."
    seen = len(run.memory.tasks())
    run.memory.note(tree.task, seen=True)
    return tree.with_rewards("told", [100 * run.step + seen] * len(tree.episodes))

def by_reward(trees):
    return [[episode.reward for episode in tree.episodes] for tree in trees]
"""


def test_an_evaluation_leaves_nothing_in_the_memory_and_is_the_same_when_resumed(base, stages, tmp_path, monkeypatch):
    (tmp_path / "noting.py").write_text(NOTING)
    recipe = {"model": base["model"], "episodes": {"data": stages["imitate"]["episodes"], "heldout": 0.2}}
    recipe |= {"preset": "sft", "steps": 1, "tasks_per_step": 4, "deterministic": True}
    recipe |= {"rewards.noting": f"{tmp_path}/noting.py:noting", "advantage": f"{tmp_path}/noting.py:by_reward"}
    whole = train(recipe, tmp_path / "whole").path
    trained = {tree.task for tree in agentgym.read_trees(whole / "trees" / "000001-warm.jsonl")}
    assert latest_checkpoint(whole).state.memory.keys() == trained
    with monkeypatch.context() as patch:
        patch.setattr(Progress, "step", lambda *_: 1 / 0)  # which comes between a step and its evaluation
        with pytest.raises(ZeroDivisionError):
            train(recipe, tmp_path / "run")
    assert runs.lines(train(recipe, tmp_path / "run").path) == runs.lines(whole)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"preset": "sft", "episodes": "a.jsonl", "staleness": 1}, "staleness has no effect"),
        ({"preset": "sft", "episodes": "a.jsonl", "token_budget": 9}, "token_budget has no effect"),
        ({"preset": "sft", "episodes": "a.jsonl", "memory.episodes": 2}, "memory.episodes has no effect"),
        ({"preset": "ppo", "advantage.turn_gamma": 0.5}, "advantage.turn_gamma has no effect"),
        ({"preset": "ppo", "advantage": {"level": "turn", "gamma": 0.5}}, "advantage.gamma has no effect"),
        ({"staleness": 1, "stages": [{"preset": "sft", "episodes": "a.jsonl"}, {"preset": "ppo"}]}, None),
    ],
)
def test_a_key_that_cannot_take_effect_is_named(caplog, keys, message):
    load_stages(*load_recipes({"model": "a/b", "env": "GuessNumber-v0"}, keys))
    assert message in caplog.text if message else not caplog.text
