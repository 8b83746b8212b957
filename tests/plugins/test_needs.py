"""How a plug-in says what it needs: with `Needs`, or with the single attributes that stand for its fields."""

from dataclasses import replace

import pytest
import torch

from agentgym import ConfigError
from agentgym.methods import BUILT_IN
from agentgym.models.local.language_model import LanguageModel
from agentgym.plugins.loading import load_plugin
from agentgym.plugins.needs import read_needs
from agentgym.seams import Needs, TeacherNeeds, with_needs
from tests.support import models
from tests.support.trees import (
    LOSSES_THAT_TRAIN_AT_ZERO_ADVANTAGE,
    batch,
    make_learner,
    methods,
    objective,
    one_turn,
    rows,
    tree,
)


def having(**attributes):
    return type("Own", (), attributes)()


@pytest.mark.parametrize(
    ("seam", "attributes", "expected"),
    [
        ("rewards", {"state": []}, Needs(state=True)),
        ("task_sampler", {"observe": print, "check": len}, Needs(observe=print, check_tasks=len)),
        ("sampler", {"forks": True, "size": 3, "check": len}, Needs(forks=True, group_size=3, check_env=len)),
        ("filters", {"rounds": 4}, Needs(rounds=4)),
        ("advantage", {"refine": abs}, Needs(refine=abs)),
        ("auxiliary", {"needs_observations": True}, Needs(observations=True)),
        ("auxiliary", {"needs_template_tokens": True}, Needs(template_tokens=True)),
        ("auxiliary", {"needs_reference": True, "begin": print}, Needs(reference=True, begin=print)),
        ("policy_loss", {"needs_entropy": True, "needs_old_policy": True}, Needs(entropy=True, old_policy=True)),
        ("auxiliary", {"teacher_note": max}, Needs(teacher=TeacherNeeds(max, 0.0, 0))),
        ("auxiliary", {"teacher_note": max, "teacher_rate": 0.5, "top_k": 7}, Needs(teacher=TeacherNeeds(max, 0.5, 7))),
        ("policy_loss", {"aggregation": "token-sum"}, Needs(aggregation="token-sum")),
        ("policy_loss", {"applies_weights": True}, Needs(applies_weights=True)),
        ("advantage", {"needs": Needs(groups=True), "refine": abs}, Needs(groups=True, refine=abs)),
        ("policy_loss", {"apply_weights": print}, Needs()),
        ("sampler", {"rounds": 2, "top_k": 5, "aggregation": "mean"}, Needs()),  # its own, on this seam
    ],
)
def test_single_attributes_become_needs(seam, attributes, expected, caplog):
    assert read_needs(seam, having(**attributes), seam) == expected
    assert not caplog.records


@pytest.mark.parametrize(
    ("seam", "attributes", "meant"),
    [
        ("auxiliary", {"needs_entrophy": True}, "needs_entropy"),
        ("auxiliary", {"need_reference": True}, "needs_reference"),
        ("auxiliary", {"needs_observation": True}, "needs_observations"),
        ("advantage", {"need": Needs(groups=True)}, "needs"),
        ("policy_loss", {"applies_weight": True}, "applies_weights"),
    ],
)
def test_a_misspelt_attribute_is_refused(seam, attributes, meant):
    with pytest.raises(ConfigError, match=f'Did you mean "{meant}"'):
        read_needs(seam, having(**attributes), seam)


@pytest.mark.parametrize(
    ("seam", "attributes", "warning"),
    [
        ("sampler", {"fork": True}, 'Did you mean "forks"'),
        ("auxiliary", {"teacher_noise": 0.1}, 'Did you mean "teacher_note"'),
        ("auxiliary", {"needs_warmup": True}, 'does not read the attribute "needs_warmup"'),
        ("advantage", {"needs_entropy": True}, 'does not read the attribute "needs_entropy"'),
        ("auxiliary", {"needs": lambda self: Needs(entropy=True)}, "Is @property missing"),
    ],
)
def test_an_attribute_that_may_be_the_plug_ins_own_is_only_warned_of(seam, attributes, warning, caplog):
    assert read_needs(seam, having(**attributes), seam) == Needs()
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("needs", "message"),
    [(Needs(entropy=True), r"Needs\(entropy=...\) has no effect"), (Needs(state=True), "it has none")],
)
def test_a_need_that_cannot_take_effect_is_refused(needs, message):
    with pytest.raises(ConfigError, match=message):
        read_needs("advantage", having(needs=needs), "advantage")


def test_a_misspelt_attribute_stops_a_run_before_it_makes_a_folder(train, tmp_path):
    (tmp_path / "typo.py").write_text("class Bonus:\n    needs_entrophy = True\n    def __call__(self, batch): ...")
    with pytest.raises(ConfigError, match=r'auxiliary\.bonus: .*"needs_entrophy"'):
        train(f"auxiliary.bonus={tmp_path}/typo.py:Bonus")
    assert not (tmp_path / "run").exists()


def test_no_built_in_method_draws_a_warning(caplog):
    for seam, names in BUILT_IN.items():
        assert [load_plugin(seam, {"name": name}).name for name in names] == list(names)
    assert not caplog.records


OWN_RULES = """
from agentgym.seams import ConfigError, Needs, Nested, with_needs

def check(recipe):
    if recipe.group_size % 2:
        raise ConfigError(f"{recipe.group_size} episodes under {recipe.plugins['policy_loss'][0].name} do not pair up")

@with_needs(Needs(check_recipe=check))
def paired(trees, *, base: Nested = "dr_grpo"):
    return [2 * values for values in base.call(trees)]
"""


def test_a_users_method_has_its_own_rules_and_can_wrap_another(tmp_path):
    (tmp_path / "rules.py").write_text(OWN_RULES)
    name = f"{tmp_path}/rules.py:paired"
    with pytest.raises(ConfigError, match="3 episodes under clip do not pair up"):
        methods(advantage=name, sampler={"samples": 3})
    chosen = methods(advantage={"name": name, "base": {"name": "rloo"}})
    assert chosen.config["advantage"] == {"name": name, "base": {"name": "rloo"}}
    episodes = [replace(one_turn((1,), 0), outcome_rewards={"outcome": reward}) for reward in (1, 0)]
    [credited] = methods(advantage=name).assign_credit([tree(episodes)])
    assert [episode.advantages for episode in credited.episodes] == [(1.0,), (-1.0,)]


@pytest.mark.parametrize("name", sorted(BUILT_IN["policy_loss"].keys() - LOSSES_THAT_TRAIN_AT_ZERO_ADVANTAGE))
def test_a_loss_that_says_it_is_zero_at_zero_advantage_is_so_off_policy_too(name):
    chosen = methods(policy_loss=name, auxiliary={"echo": {}})
    loss = chosen.objective.policy_loss
    lines = rows([[1, 1, 1]], old_logprobs=[[-0.2, -3.0, -1.0]], advantages=[[0, 0, 0]], old_entropy=[[1, 2, 3]])
    given = batch(chosen, lines, [[-2.0, -0.1, -1.0]])
    values = loss.call(given)
    assert loss.needs.zero_at_zero_advantage
    assert not values.any()
    assert not torch.autograd.grad(values.sum(), given.logp)[0].any()


@pytest.mark.parametrize(("declared", "seen"), [(False, 2), (True, 1)])
def test_an_episode_without_advantage_is_left_out_only_if_every_loss_allows_it(declared, seen):
    shown = []

    @with_needs(Needs(zero_at_zero_advantage=True))
    def reinforce(batch):
        return -batch.advantages * batch.logp

    @with_needs(Needs(zero_at_zero_advantage=declared))
    def count(batch):
        shown.extend(batch.episodes)
        return 0 * batch.logp.sum()

    learner = make_learner(
        LanguageModel(models.tiny("llama")), methods().update, objective(reinforce, {"n": count}), 1.0
    )
    learner.backward([tree([one_turn((3, 4), 1.0), one_turn((5, 6), 0.0)])])
    assert len(shown) == seen


def test_every_loss_is_handed_the_refined_advantages():
    seen = []

    def spy(batch):
        seen.append(batch.advantages.tolist())
        return 0 * batch.logp

    watching = objective(spy, {"also": lambda batch: spy(batch).sum()})
    refining = replace(watching, advantage=Needs(refine=lambda tokens: tokens.advantages * [2, 3]))
    make_learner(LanguageModel(models.tiny("llama")), methods().update, refining, 1.0).backward(
        [tree([one_turn((3, 4), 1)])]
    )
    assert seen == [[[2, 3]], [[2, 3]]]


def test_single_attributes_of_a_function_are_not_read_and_the_user_is_told(tmp_path, caplog):
    (tmp_path / "plain.py").write_text("def mine(trees): ...\nmine.state = {1: 2}")
    assert load_plugin("advantage", {"name": f"{tmp_path}/plain.py:mine"}).needs == Needs()
    assert '"state" is read only if the recipe names a class' in caplog.text


def test_an_option_may_carry_any_annotation(tmp_path):
    code = "from typing import Annotated\ndef mine(trees, *, x: Annotated[float, {'help': 'A number.'}] = 0): ..."
    (tmp_path / "plain.py").write_text(code)
    assert load_plugin("advantage", {"name": f"{tmp_path}/plain.py:mine", "x": 2}).options == {"x": 2.0}


@pytest.mark.parametrize("outer", ["taco", "salt"])
def test_a_second_stage_that_will_not_run_is_warned_of(outer, caplog):
    methods(advantage={"name": outer, "base": "rl_zvp"})
    assert "the second stage of rl_zvp is not run" in caplog.text


def test_a_misspelt_field_of_needs_is_refused_with_the_nearest():
    with pytest.raises(ConfigError, match=r'no field "entrophy"\. Did you mean "entropy"'):
        Needs(entrophy=True)
