import subprocess
import sys

import pytest

import agentgym
from agentgym import ConfigError
from agentgym.base.options import parse_assignments
from agentgym.trainers.recipes.files import load_recipe, load_recipes
from agentgym.trainers.recipes.methods import load_methods


def recipe(*overrides, source="quickstart-v0"):
    return load_recipe(source, parse_assignments(overrides))


def test_values_are_toml_or_else_text():
    words = ["a=2", "b=1e-5", "c=.5", "d=False", "e=['x']", "f=a/b.py:C-v0", "g=x=y", "h=2026-01-02", 'i="2"']
    assert list(parse_assignments(words).values()) == [
        2,
        1e-5,
        0.5,
        False,
        ["x"],
        "a/b.py:C-v0",
        "x=y",
        "2026-01-02",
        "2",
    ]


def test_overrides_change_one_key_and_keep_its_neighbours():
    changed = recipe("sampler.trees=5", "model.lora_rank=4", "model=other", "auxiliary.kl.weight=0.1")
    assert changed.sampler.model_dump() == recipe().sampler.model_dump() | {"trees": 5}
    assert (changed.model.name, changed.model.lora_rank, list(changed.auxiliary)) == ("other", 4, ["echo", "kl"])
    assert recipe("auxiliary.echo=kl").auxiliary["echo"].model_dump() == {"name": "kl"}
    assert recipe("auxiliary.echo=false").auxiliary == {}


@pytest.mark.parametrize("order", [1, -1])
def test_choosing_another_plug_in_drops_the_options_of_the_old_one(order):
    assert recipe(*["sampler=chain", "sampler.samples=3"][::order]).sampler.model_dump() == {
        "name": "chain",
        "samples": 3,
    }


def test_a_file_extends_another_and_its_paths_are_beside_it(tmp_path):
    (tmp_path / "my.py").touch()
    saved_on_windows = '\ufeffextends = "quickstart-v0"\r\nenv = "my.py:A-v0"\r\nsteps = 3\r\n'
    (tmp_path / "base.toml").write_bytes(saved_on_windows.encode())
    (tmp_path / "run.toml").write_text('extends = "base.toml"\nseed = 4\n')
    loaded = recipe(source=tmp_path / "run.toml")
    assert (loaded.seed, loaded.steps, loaded.env.id, loaded.sampler.name) == (4, 3, f"{tmp_path}/my.py:A-v0", "tree")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('extends = "run.toml"', "extends itself"),
        ("steps = \n", r"run\.toml.*line 1"),
        ("steps = 1", '"model" is missing'),
    ],
)
def test_a_broken_file_is_explained(tmp_path, text, message):
    (tmp_path / "run.toml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        recipe(source=tmp_path / "run.toml")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stpes=2", 'Did you mean "steps"'),
        ("update.learning_rte=1e-5", 'Did you mean "update.learning_rate"'),
        ("learning_rate=1e-5", 'Did you mean "update.learning_rate"'),
        ("lr=1e-5", 'Did you mean "update.learning_rate"'),
        ("eval.temprature=1", 'Did you mean "eval.temperature"'),
        ("rolout.max_turns=2", 'Did you mean "rollout"'),
        ("data=x.csv", 'Did you mean "env.data"'),
        ("env=Lokup-v0", 'Did you mean "Lookup-v0"'),
        ("env.hop=1", 'Did you mean "hops"'),
        ("advantage=grop", 'Did you mean "grpo"'),
        ("advantage=json:lods", 'Did you mean "loads"'),
        ("sampler.branchs=1", 'Did you mean "branches"'),
        ("sampler.trees=0", "sampler.trees=0: .*greater than 0"),
        ("auxiliary.ecoh.weight=1", 'Did you mean "echo"'),
        ("auxiliary.ecoh=false", 'Did you mean "echo"'),
        ("auxiliary.k1=false", "no auxiliary.k1 to turn off. The recipe has echo in auxiliary"),
        ("filters.dinamic=false", "no filters.dinamic to turn off. The recipe has nothing"),
        ("extends=quickstart", "cannot be overridden"),
        ("env.hops=3", "at least 4 turns"),
        ("auxiliary.echo.weight=nan", "finite"),
        ("policy_loss.dual_clip=1", "greater than 1"),
        ("steps=many", "steps='many': .*integer"),
        ("steps", "key=value"),
        ("rollout.temperature=0", "Raise it"),
        ("rollout.top_k=2", "whole vocabulary"),
        ("rollout.top_p=0.9", "whole vocabulary"),
        ("auxiliary.echo.aggregation=seq-mean-token-sum-norm", "horizon"),
    ],
)
def test_a_mistake_is_explained_before_the_model_loads(tmp_path, override, message):
    with pytest.raises(ConfigError, match=message):
        agentgym.train("quickstart-v0", [f"model={tmp_path}/absent", override], out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_an_environments_file_in_place_of_a_recipe_is_told_where_it_goes(tmp_path):
    (tmp_path / "towns.py").write_text("import agentgym\n")
    with pytest.raises(ConfigError, match=r"write: quickstart env=.*towns\.py"):
        agentgym.train(tmp_path / "towns.py")


def test_what_a_preset_or_a_base_added_can_be_turned_off_again_and_again(tmp_path, caplog):
    (tmp_path / "base.toml").write_text('extends = "quickstart"\npreset = "gigpo"\nauxiliary.mine = "entropy"\n')
    (tmp_path / "run.toml").write_text('extends = "base.toml"\nauxiliary = { mine = false, kl = false }\n')
    assert recipe("auxiliary.mine=false", source=tmp_path / "run.toml").auxiliary == {}
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"auxiliary.k1": False}, "no auxiliary.k1 to turn off"),
        ({"preset": "gigpo", "auxiliary.k1": False}, "The recipe has kl in auxiliary"),
        ({"auxiliary.anchor": "kl", "auxiliary.kl": False}, 'Did you mean "anchor"'),
        ({"staleness": 1, "corrections.tis": False}, "staleness needs a correction"),
    ],
)
def test_a_false_that_would_leave_something_on_is_refused_in_the_recipe_itself(keys, message):
    with pytest.raises(ConfigError, match=message):
        load_recipe({"model": "unused", "env": "unused", **keys})


@pytest.mark.parametrize(
    ("overrides", "warning"),
    [
        ("auxiliary.kl=false", "auxiliary.kl=false has no effect"),
        ("auxiliary={}", "Write auxiliary.echo=false"),
        ("model.lora_alpha=8", "model.lora_alpha has no effect without model.lora_rank"),
        ("update.horizon=64", "update.horizon has no effect"),
        ("workers.address=auto", "workers.address has no effect without workers.count"),
        ("engine.timeout=5", "engine.timeout has no effect"),
        ("warm_start.learning_rate=0.1", "warm_start.learning_rate has no effect"),
        ("eval.tasks=0 eval.every=2", "eval.every has no effect"),
    ],
)
def test_a_key_that_cannot_take_effect_is_named(overrides, warning, caplog):
    load_methods(recipe(*overrides.split()))
    [message] = caplog.messages
    assert warning in message


def test_keys_that_take_effect_and_a_recipe_with_its_defaults_written_out_get_no_warning(caplog):
    keys = "model.lora_rank=2 model.lora_alpha=8 preset=dr-grpo update.horizon=64 eval.every=2"
    load_methods(load_recipe(load_methods(recipe(*keys.split())).config))
    assert caplog.messages == []


def test_a_misspelt_recipe_is_answered_without_importing_torch():
    code = "import agentgym as a, sys\n"
    code += "try: a.train('quikstart')\nexcept ValueError as e: print(e, 'torch' in sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed == 'There is no recipe "quikstart". Did you mean "quickstart"? False\n'


def test_a_preset_replaces_the_task_sampler_and_the_memory_only_if_a_preset_has_them():
    base = {"model": "unused", "env": "unused", "task_sampler": "curriculum", "memory.episodes": 3}
    kept = load_recipe(base, {"preset": "gspo"})
    assert (kept.task_sampler.name, kept.memory.episodes) == ("curriculum", 3)
    replaced = load_recipe(base, {"preset": "dots", "memory.replay_groups": 2})
    assert (replaced.task_sampler.name, replaced.memory.episodes, replaced.memory.replay_groups) == ("dots", 64, 2)
    tuned = {"model": "unused", "env": "unused", "preset": "dots", "task_sampler.tau": 1, "memory.replay_groups": 2}
    plain = load_recipe(tuned, {"preset": "gspo"})
    assert (plain.task_sampler.model_dump(), plain.memory.replay_groups) == ({"name": "shuffled"}, 0)


def test_a_stage_s_preset_cannot_set_the_memory_in_silence():
    with pytest.raises(ConfigError, match=r"Set memory.episodes=16 memory.replay=2 outside the stage"):
        load_recipes({"model": "unused", "env": "unused", "stages.late.preset": "rlep"})
