"""Updates that a plug-in finds by playing, with no gradient."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import agentgym
from tests.methods.test_presets import Parity
from tests.support.trees import methods, scored, tree

PROBE = """
import torch

def bonus(episode):
    from dataclasses import replace
    return replace(episode, outcome_rewards={"bonus": 7.0})

def probe(trials, *, keep: float):
    def said(change):
        trees = trials.play(change)
        assert [episode.outcome for each in trees for episode in each.episodes] == [7.0] * 2
        return [(each.task, each.seed, each.episodes[0].turns[0].action.tokens) for each in trees]

    first = said(lambda name, weight: 0 * weight)
    assert said(lambda name, weight: torch.randn_like(weight)) != first
    assert said(lambda name, weight: 0 * weight) == first
    return lambda name, weight: torch.full_like(weight, keep) if keep else weight / 0
"""


def evolution(**options):
    return methods(preset="es", updater=options).plugins["updater"]["updater"].call


def test_evolution_climbs_a_reward_that_has_no_gradient():
    """Two weights of one shape have opposite goals, which they could not reach with the same noise."""
    updater = evolution(members=12, sigma=0.2, alpha=0.15)
    goals = {"up": 1.0, "down": -1.0}
    weights = {name: torch.zeros(2) for name in goals}

    def play(change):
        distance = sum((own + change(name, own) - goals[name]).abs().sum().item() for name, own in weights.items())
        return [tree([scored(-round(distance, 1))])]

    for step in range(25):
        change = updater(SimpleNamespace(seed=step, play=play))
        weights = {name: own + change(name, own) for name, own in weights.items()}
    assert torch.cat(list(weights.values())).tolist() == pytest.approx([1, 1, -1, -1], abs=0.25)


def test_a_member_gains_nothing_when_an_error_takes_its_hard_task():
    results = iter([(1, 0), (1, None), (None, None), (1, 0)])
    trials = SimpleNamespace(seed=0, play=lambda change: [tree([scored(reward)]) for reward in next(results)])
    assert evolution(members=4)(trials) is None


@pytest.mark.slow
@pytest.mark.parametrize("keep", [0.25, 0.0])
def test_trials_leave_no_trace_and_only_a_finite_change_is_kept(keep, tiny_model, tmp_path):
    agentgym.register("Parity-v0", Parity)
    file = tmp_path / "probe.py"
    file.write_text(PROBE)
    recipe = {"model": tiny_model, "env": "Parity-v0", "steps": 1, "tasks_per_step": 2, "rollout.max_turn_tokens": 3}
    recipe |= {
        "policy_loss": "none",
        "updater": f"{file}:probe",
        "updater.keep": keep,
        "rewards.bonus": f"{file}:bonus",
    }
    run = agentgym.train(recipe, {"eval.tasks": 0}, out=tmp_path / "run", progress=False)
    before = load_file(f"{tiny_model}/model.safetensors")
    after = load_file(run.path / "model" / "model.safetensors")
    assert all(torch.equal(after[name], weight + keep) for name, weight in before.items())
    assert run.metrics[-1]["updates"] == bool(keep)
    assert run.metrics[-1]["models/policy/output_tokens"] > 0
