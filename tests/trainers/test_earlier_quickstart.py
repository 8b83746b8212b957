"""Runs and recipes that were made for the first release's quickstart keep working under the name `quickstart`."""

import json
import shutil

import pytest

import agentgym
from agentgym import ConfigError
from tests.support.paths import FIXTURES

RELEASED_RUN = FIXTURES / "quickstart-format-1"
# The first release made that run with `agentgym train quickstart steps=1` and these overrides.
SMALL = [
    "model=tiny",
    "env=GuessNumber-v0",
    "tasks_per_step=1",
    "eval.tasks=0",
    "rollout.max_turns=2",
    "rollout.max_turn_tokens=2",
]


@pytest.fixture(autouse=True)
def in_a_folder_with_the_model(tmp_path, monkeypatch):
    shutil.copytree(RELEASED_RUN / "checkpoints" / "000001" / "model", tmp_path / "tiny")
    monkeypatch.chdir(tmp_path)


def train(*overrides, recipe="quickstart", steps=1, resume=False):
    run = agentgym.train(recipe, [*SMALL, *overrides], steps=steps, out="run", resume=resume, progress=False)
    assert [line["step"] for line in run.metrics] == list(range(1, steps + 1))
    return json.loads((run.path / "config.json").read_text())["recipe"]


def method_of(recipe):
    return recipe["sampler"]["name"], recipe["advantage"]["name"], list(recipe["auxiliary"]), recipe["update"]["beta1"]


EARLIER = ("tree", "tree_grpo", ["echo"], 0.9)
PRESENT = ("chain", "grpo", [], 0.0)


@pytest.mark.parametrize("recipe", ["quickstart", "quickstart-v0", {"extends": "quickstart"}])
def test_a_released_run_resumes_as_it_began(recipe, caplog):
    shutil.copytree(RELEASED_RUN, "run")
    assert method_of(train(recipe=recipe, steps=2, resume=True)) == EARLIER
    assert method_of(train(recipe=recipe, steps=3, resume=True)) == EARLIER
    assert caplog.messages == []


def test_a_change_to_a_released_run_is_named_alone():
    shutil.copytree(RELEASED_RUN, "run")
    with pytest.raises(ConfigError, match=r"other settings: seed was 0 and is now 1\. "):
        train("seed=1", steps=2, resume=True)


@pytest.mark.parametrize(("began_on", "beta1"), [("quickstart-v0", 0.9), ("quickstart", 0.0)])
def test_a_run_with_a_preset_resumes_with_its_own_optimiser(began_on, beta1):
    train("preset=grpo", recipe=began_on)
    assert train("preset=grpo", steps=2, resume=True)["update"]["beta1"] == beta1


def test_a_new_run_begins_and_resumes_on_the_present_quickstart(caplog):
    assert method_of(train(resume=True)) == PRESENT
    assert method_of(train(steps=2, resume=True)) == PRESENT
    assert caplog.messages == []


@pytest.mark.parametrize("override", ["sampler.trees=3", "policy_loss=none"])
def test_settings_that_fit_only_the_earlier_quickstart_get_it_with_a_warning(override, caplog):
    assert method_of(train(override)) == EARLIER
    [warning] = caplog.messages
    assert "Name quickstart-v0 to keep it" in warning


def test_a_sweep_may_vary_an_option_of_the_earlier_sampler():
    grid = {key: [value] for key, value in {"model": "tiny", "env": "GuessNumber-v0", "steps": 0}.items()}
    runs = agentgym.sweep("quickstart", grid | {"eval.tasks": [0], "sampler.trees": [1, 3]}, progress=False)
    samplers = [json.loads((run.path / "config.json").read_text())["recipe"]["sampler"] for run in runs]
    assert [sampler["trees"] for sampler in samplers] == [1, 3]


def test_a_mistake_under_both_is_explained_for_the_present_one():
    with pytest.raises(ConfigError, match='Did you mean "samples"'):
        train("sampler.sampels=3")


def test_a_recipe_of_its_own_never_gets_the_earlier_quickstart():
    with pytest.raises(ConfigError, match='no option "trees"'):
        train("sampler.trees=3", recipe={"steps": 1})
