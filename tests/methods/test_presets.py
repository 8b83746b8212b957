"""Every preset, and what a recipe may and may not combine, on a tiny model."""

import math
from dataclasses import replace

import pytest
import torch

import agentgym
from agentgym import ConfigError
from agentgym.agents.model_agent import ModelAgent
from agentgym.chat.chat import Chat
from agentgym.core.tree_files import tree_line
from agentgym.models.local.language_model import LanguageModel
from agentgym.models.local.policy import LocalPolicy
from agentgym.rollout.collector import Collector
from agentgym.rollout.settings import RolloutSettings
from agentgym.trainers.recipes.files import load_recipe, presets
from tests.support import models
from tests.support.judges import longer_is_better
from tests.support.preset_setups import plain_presets
from tests.support.trees import credit, make_learner, methods, supply_models

CHAT = Chat(models.tokenizer("smollm2"))
# What no preset turns on, so that packing is checked for it too.
EXTRAS = {
    "corrections": {"corrections": {"tis": {"level": "sequence", "normalize": True}, "reject": {"upper": 1.2}}},
    "echo options": {"auxiliary": {"echo": {"targets": "message", "max_tokens": 4, "aggregation": "token-mean"}}},
    "hinge": {"auxiliary": {"epo": {"hinge": 2.0, "low": 0.9, "high": 1.1}, "kl": {"estimator": "k3+"}}},
    "turn branches": {"sampler": {"name": "eptree", "at": "turn"}, "advantage": {"name": "taco", "base": "gigpo"}},
}
RECIPES = {name: {"preset": name} for name in plain_presets()} | EXTRAS
SMALL = {"treerl": {"sampler.trees": 2, "advantage.leaves": 6}, "turn branches": {"sampler.trees": 1}}
SMALL |= {"tree-grpo": {}, "step-dpo": {}}


class Parity(agentgym.Env):
    """Two turns that noise wins half of the time, and on task 0 never. A third of its replies are refused."""

    blocking = False
    tasks = agentgym.load_tasks([{"prompt": f"Say {n}"} for n in range(4)], heldout=0)

    def reset(self, *, seed=None, options=None):
        self.turns = 0
        return super().reset(seed=seed, options=options)

    def step(self, action):
        self.turns, draw = self.turns + 1, sum(action.encode())
        won = action == "win" or (draw % 2 == 0 and self.task.id != "0")
        message = {"body": f"ok {draw % 2}", "error": "malformed" if draw % 3 == 0 else None}
        info = {"messages": [message], "turn_rewards": {"even": 0.1 * won}}
        return message["body"], 0.1 * won + (won and self.turns == 2), self.turns == 2, False, info

    def oracle(self):
        return "win"


def small(name):
    return RECIPES[name] | SMALL.get(name, {"sampler.samples": 4})


def collected(chosen, module):
    policy = LocalPolicy(LanguageModel(module), CHAT.template.decode)
    collector = Collector(Parity, ModelAgent(CHAT, policy), chosen.sampler.call, RolloutSettings(max_turn_tokens=3))
    return policy.run(collector.collect(["0", "1", "2", "3"]))


def backward(name, module, trees, **settings):
    """The metrics and the gradient, with the policy moved from where it sampled and from its reference."""
    chosen = methods(**small(name))
    supply_models(chosen, LanguageModel(models.tiny("llama", dtype=torch.float64)), CHAT)
    learner = make_learner(
        LanguageModel(module), chosen.update.model_copy(update=settings), chosen.objective, 1.0, CHAT
    )
    module.lm_head.weight.data *= 1.05
    if learner.model.head:
        learner.model.head.weight.data += 0.1
    metrics = learner.backward(credit(chosen, trees))
    return metrics, torch.cat([p.grad.flatten() for p in module.parameters() if p.grad is not None] or [torch.zeros(1)])


def tiny():
    return models.tiny("llama", dtype=torch.float64, num_hidden_layers=1)


@pytest.mark.parametrize("name", RECIPES)
def test_packing_leaves_the_gradient_unchanged_and_odd_groups_are_finite(name):
    trees = collected(methods(**small(name)), tiny())
    _, expected = backward(name, tiny(), trees, packing=False, micro_batch_tokens=10**6)
    assert expected.norm() > 0
    for settings in [{}, {"micro_batch_tokens": 120, "logit_chunk": 7}]:
        assert (backward(name, tiny(), trees, **settings)[1] - expected).norm() <= 1e-5 * expected.norm()

    def changed(tree, **fields):
        return replace(tree, episodes=tuple(replace(episode, **fields) for episode in tree.episodes))

    flat = [replace(e, turns=tuple(replace(t, rewards={}) for t in e.turns)) for e in trees[1].episodes]
    odd = [
        replace(trees[0], episodes=trees[0].episodes[:1]),
        changed(replace(trees[1], episodes=tuple(flat)), outcome_rewards={"outcome": 0.7}, success=False),
        changed(trees[2], error="The grader timed out.", ending="error"),
        changed(trees[3], turns=(), ending="token_limit"),
    ]
    for batch, settings in [(odd, {}), (odd[2:], {}), (trees[:2], {"mask_truncated": True})]:
        metrics, found = backward(name, tiny(), batch, **settings)
        assert all(map(math.isfinite, metrics.values()))
        assert found.isfinite().all()


@pytest.fixture
def train(tiny_model, tmp_path):
    agentgym.register("Parity-v0", Parity)
    base = {"model": tiny_model, "env": "Parity-v0", "steps": 2, "tasks_per_step": 4, "rollout.max_turn_tokens": 3}
    return lambda overrides: agentgym.train(base, overrides, out=tmp_path / "run", progress=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", plain_presets())
def test_takes_optimiser_steps(name, train, tiny_model):
    teacher = {"models.teacher": tiny_model, "models.teacher.precision": "bfloat16"}  # so that it differs a little
    others = {"distill": teacher, "gkd": teacher, "ruler": {"models.judge": longer_is_better}}
    run = train(small(name) | others.get(name, {}))
    for line in run.metrics:
        assert (line["errors"], line["updates"]) == (0, presets()[name].get("update", {}).get("epochs", 1))
        assert line["grad_norm"] > 0
        assert line["logprob_gap"] < 1e-4
    stored = run.path / "trees" / "000001-train.jsonl"
    assert "".join(map(tree_line, agentgym.read_trees(stored))) == stored.read_text()


def test_dynamic_sampling_plays_on_until_the_batch_is_full(train):
    run = train(small("dapo") | {"steps": 1})
    trees = list(agentgym.read_trees(run.path))
    trained = [tree for tree in trees if tree.episodes[0].advantages]
    varied = [tree for tree in trees if len({episode.success for episode in tree.episodes}) > 1]
    assert (len(trained), trained) == (4, varied[:4])
    assert len({tree.seed for tree in trees}) == len(trees) == run.metrics[0]["tasks"] > 4


def test_dynamic_sampling_trains_on_what_it_has_after_its_last_round(train):
    [line] = train(small("dapo") | {"steps": 1, "filters.dynamic.rounds": 1}).metrics
    assert (line["tasks"], line["updates"], 0 < line["tasks/trained"] < 4) == (4, 1, True)


def test_epochs_and_minibatches_see_every_episode_each_epoch(train):
    [line] = train({"steps": 1, "update.epochs": 2, "update.minibatches": 3, "update.learning_rate": 0.01}).metrics
    assert (line["updates"], line["logprob_gap"] < 1e-4) == (6, True)


def test_a_preset_says_when_its_own_environment_is_not_played():
    with pytest.warns(UserWarning, match="Set env=JudgePairs-v0"):
        load_recipe("quickstart", {"preset": "j1"})


def test_a_token_budget_ends_the_run(train):
    spent = [line["tokens/sampled"] for line in train({"steps": 50, "token_budget": 400}).metrics]
    assert sum(spent[:-1]) < 400 <= sum(spent)


def test_a_preset_replaces_the_method_of_the_base_and_yields_to_what_stands_beside_it():
    recipe = load_recipe("quickstart-v0", {"preset": "gigpo", "advantage.gamma": 0.5, "auxiliary.kl": False})
    assert recipe.advantage.model_dump() == {"name": "gigpo", "invalid_penalty": 0.01, "gamma": 0.5}
    assert (recipe.sampler.name, recipe.auxiliary, recipe.update.learning_rate) == ("chain", {}, 1e-5)
    again = load_recipe({"extends": "quickstart", "preset": "treerl", "update.epochs": 3}, {"preset": "Dr_GRPO"})
    assert (again.advantage.name, again.rollout.temperature, again.update.epochs) == ("dr_grpo", 1, 1)
    base = {"model": "m", "env": "e", "preset": "tree-grpo", "sampler.branches": 5}
    samplers = [load_recipe(base, {"sampler": name}).sampler.model_dump() for name in ("tree", "chain")]
    assert samplers == [{"name": "tree", "branches": 5}, {"name": "chain"}]


@pytest.mark.parametrize(
    ("tables", "reason"),
    [
        ({"preset": "dapoo"}, 'Did you mean "dapo"'),
        ({"policy_loss": "none", "auxiliary.kl": True}, "nothing to learn from.*echo or sdpo"),
        ({"preset": "sdpo", "corrections.tis": True}, "weigh the policy loss"),
        ({"corrections": {"tis": True, "mis": True}}, "apply it twice"),
        ({"preset": "rl-zvp", "filters.dynamic": True}, "which filters.dynamic removes"),
        ({"preset": "dapo", "filters.starpo_s": True}, "always drops a share"),
        ({"preset": "starpo-s", "tasks_per_step": 3}, "rounds to none"),
        ({"preset": "dapo", "sampler.samples": 1}, "each task has one"),
        ({"preset": "taco", "sampler.samples": 1}, "every advantage would be 0.*w_reinforce or rebn"),
        ({"preset": "sdpo", "sampler.samples": 1, "auxiliary.sdpo.feedback": False}, "needs a sibling"),
        ({"preset": "grpo", "policy_loss": "gspo", "update.aggregation": "token-mean"}, "is defined with"),
        ({"preset": "sdpo", "auxiliary.again": "sdpo"}, "each want a teacher"),
        ({"preset": "salt", "advantage.base": "gigpo"}, "one number for each episode, which gigpo does not"),
        ({"preset": "dapo", "rewards.overlong.max_len": 100}, "Lower buffer_len"),
        ({"preset": "echo", "auxiliary.echo.schedule": "linear"}, "Set both"),
        ({"preset": "guided", "sampler.guide": "orcale"}, 'no "orcale". Choose "oracle"'),
        ({"corrections.reject.over": "seq_max"}, "one side only"),
        ({"corrections.mis.lower": 1.5}, "agree"),
        ({"warm_start.data": "runs/first"}, "warm_start.steps is 0"),
    ],
)
def test_a_combination_that_cannot_work_is_refused_with_the_reason(tables, reason):
    with pytest.raises(ConfigError, match=reason):
        methods(**tables)
