"""Every preset through `agentgym.train`: it takes steps, resumes with its state, and survives odd groups."""

import json
import math
import shutil

import pytest

import agentgym
from agentgym.plugins.catalogue import PROVENANCES, list_methods, presets
from agentgym.trainers import loop
from tests.conftest import SMALL_MODEL
from tests.methods.test_presets import SMALL, Parity
from tests.support.judges import longer_is_better
from tests.support.preset_setups import setups
from tests.support.runs import assert_same_run


class Flat(Parity):
    """Every episode earns the same."""

    def step(self, action):
        observation, _, ended, _, _ = super().step(action)
        return observation, 0.7 * ended, ended, False, {}


class Flaky(Parity):
    """Task 0 always fails, and so does about one reply in four."""

    def step(self, action):
        if self.task.id == "0" or (sum(str(action).encode()) % 4 == 0 and action != "win"):
            raise agentgym.InfrastructureError("The grader is away.")
        return super().step(action)


@pytest.fixture
def recipe_of(tmp_path):
    for env in (Parity, Flat, Flaky):
        agentgym.register(f"{env.__name__}-v0", env)

    def recipe(name, model):
        keys = {"model": model, "env": "Parity-v0", "preset": name, "steps": 2, "tasks_per_step": 4, "eval.tasks": 0}
        keys |= {"rollout.max_turn_tokens": 3, "rollout.retries": 0, "checkpoint_every": 1}
        if name in setups():
            return keys | setups()[name](model, tmp_path)
        teacher = {"models.teacher": model, "models.teacher.precision": "bfloat16"}  # so that it differs a little
        others = {"distill": teacher, "gkd": teacher, "ruler": {"models.judge": longer_is_better}}
        return keys | SMALL.get(name, {"sampler.samples": 4}) | others.get(name, {})

    return recipe


class Stopped(BaseException):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("name", presets())
def test_it_takes_steps_and_a_resumed_run_is_the_same_run(name, recipe_of, tiny_model, tmp_path, monkeypatch):
    recipe = recipe_of(name, tiny_model) | {"deterministic": True, "update.learning_rate": 1e-3}
    whole = agentgym.train(recipe, out=tmp_path / "whole", progress=False)
    assert any(line.get("updates") for line in whole.metrics)
    assert not any(line.get("errors") for line in whole.metrics)
    take_step = loop.take_step

    def stop_before_the_last(step, *arguments):
        if step == whole.metrics[-1]["step"]:
            raise Stopped
        return take_step(step, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(loop, "take_step", stop_before_the_last)
        with pytest.raises(Stopped):
            agentgym.train(recipe, out=tmp_path / "parts", progress=False)
    assert list((tmp_path / "parts" / "checkpoints").iterdir())
    agentgym.train(recipe, out=tmp_path / "parts", resume=True, progress=False)
    assert_same_run(whole.path, tmp_path / "parts")


@pytest.mark.slow
@pytest.mark.parametrize("name", setups())
def test_it_stays_finite_on_equal_rewards_failed_episodes_and_groups_of_one(name, recipe_of, tiny_model, tmp_path):
    """A preset with an environment of its own meets equal rewards there, since a random model never succeeds."""
    recipe = recipe_of(name, tiny_model)
    cases = [{"env": "Flat-v0"}, {"env": "Flaky-v0"}] if recipe["env"] == "Parity-v0" else []
    cases += [{"sampler.samples": 1}] if "sampler.samples" in recipe else []
    for number, case in enumerate(cases or [{}]):
        try:
            run = agentgym.train(recipe, case, out=tmp_path / str(number), progress=False)
        except agentgym.ConfigError as error:
            assert "sampler.samples" in case, error  # noqa: PT017
            continue
        assert all(math.isfinite(value) for line in run.metrics for value in line.values())
        assert all("grad_norm" in line or line.get("update_skipped", 1) for line in run.metrics)


@pytest.mark.long
@pytest.mark.parametrize("name", presets())
def test_it_takes_a_step_on_the_real_model(name, recipe_of, tmp_path):
    recipe = recipe_of(name, SMALL_MODEL)
    run = agentgym.train(recipe, {} if "stages" in str(recipe) else {"steps": 1}, out=tmp_path / "run", progress=False)
    assert all(math.isfinite(value) for line in run.metrics for value in line.values())
    assert not any(line.get("errors") for line in run.metrics)
    assert run.metrics[-1]["step"] >= 1
    shutil.rmtree(run.path)  # each takes 1.5 GB


def test_every_method_says_what_it_is_and_where_it_comes_from():
    methods = list_methods()
    assert {method["preset"] for method in methods} - {None} == presets().keys()
    assert [method["name"] for method in methods if not method["summary"]] == []
    assert [method["name"] for method in methods if not method["provenance"].startswith(PROVENANCES)] == []


def test_the_command_searches_names_summaries_and_sources(cli):
    [gigpo] = json.loads(cli("methods", "2505.10978", "--json")[1])
    assert (gigpo["name"], gigpo["preset"], gigpo["provenance"]) == ("gigpo", "gigpo", "the authors' code")
    assert "dr_grpo (preset=dr-grpo, a plug-in for advantage)" in cli("methods", "Dr-GRPO")[1]
    assert "No method" in cli("methods", "xyzzy")[1]
