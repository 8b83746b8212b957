"""Methods with heads, hidden states or second models, against their formulas on plain forward passes."""

import itertools
import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid

import agentgym
from agentgym import ConfigError, Episode, Task
from agentgym.core.tree import Turn
from agentgym.models.local.language_model import LanguageModel
from agentgym.models.local.weights.head import Head, HeadShape, load_head, save_head
from agentgym.seams import Estimate, Needs, RunContext, TaskMemory
from tests.learner.test_other_models import CHAT, episodes_of, gradient, groups, logprobs, states, tiny
from tests.support.preset_setups.learners import mpo
from tests.support.trees import (
    action,
    batch,
    make_learner,
    methods,
    one_turn,
    prompt,
    rows,
    scored,
    supply_models,
    tensor,
    tree,
)

CUTS = [{}, {"micro_batch_tokens": 14, "logit_chunk": 3}]
START = tiny().requires_grad_(False)


def mixed_groups():
    """The first has two successes and two failures, and the second one success. The reward is the success."""
    return [
        replace(each, episodes=tuple(map(with_result, each.episodes, results)))
        for each, results in zip(groups(), [(1, 0, 1, 0), (0, 0, 1, 0)], strict=True)
    ]


def with_result(episode, result):
    return replace(episode, success=bool(result), outcome_rewards={"outcome": float(result)})


def logp(module, episode):
    return torch.cat([logprobs(module, turn) for turn in episode.turns])


def old_logp(episode):
    return tensor([value for turn in episode.turns for value in turn.action.logprobs])


def hidden(module, episode):
    return torch.cat([states(module, turn) for turn in episode.turns])


def z(rewards):
    rewards = torch.as_tensor(rewards, dtype=torch.float64)
    return (rewards - rewards.mean()) / (rewards.std() + 1e-6)


def policy_gradient(policy, episodes, advantages):
    terms = [-own * (logp(policy, each) - old_logp(each)).exp() for each, own in zip(episodes, advantages, strict=True)]
    return torch.cat(terms).mean()


def assert_gradient(tables, plain_loss):
    """`plain_loss(policy, other, head, trees)` is the loss as its source writes it. Both models began as START."""
    expected = None
    for cut in CUTS:
        chosen = methods(**tables)
        policy = LanguageModel(tiny())
        other = LanguageModel(tiny())
        supply_models(chosen, other, CHAT)
        learner = make_learner(policy, chosen.update.model_copy(update=cut), chosen.objective, 1.0, CHAT)
        head = other.head or policy.head
        if head and head.bias is not None:
            head.weight.data += torch.linspace(-1, 1, head.weight.numel())
        for model, scale in [(policy, 1.1), (other, 1.3)]:
            for weight in model.trained.values():
                weight.data *= scale
        weights = [*policy.trained_with_head.values(), *other.trained_with_head.values()]
        trees = chosen.assign_credit(mixed_groups())
        if expected is None:
            loss = plain_loss(policy.module, other.module, head, trees)
            loss.backward()
            expected = gradient(weights)
        metrics = learner.backward(trees)
        assert expected.norm() > 0
        assert (gradient(weights) - expected).norm() <= 1e-6 * expected.norm()
        assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-6, abs=1e-9)


@pytest.mark.parametrize("scaling", ["shrink", "full"])
def test_prime_rewards_tokens_by_its_second_model_and_trains_that_on_outcomes(scaling):
    def loss(policy, other, head, trees):
        episodes = episodes_of(trees)
        ratios = [logp(other, each) - logp(START, each) for each in episodes]
        scale = max(own.flip(0).cumsum(0).abs().max().item() for own in ratios) + 1e-6
        rewards = [own.detach() / (scale if scaling == "full" else max(scale, 1)) for own in ratios]
        outcomes = [2 / 3, -2 / 3, 2 / 3, -2 / 3, -1 / 3, -1 / 3, 1, -1 / 3]
        returns = []
        for index, own in enumerate(rewards):
            baseline = sum(each.mean() for each in rewards[index // 4 * 4 :][:4]) / 3
            returns.append((own * 4 / 3 - baseline).flip(0).cumsum(0).flip(0) + outcomes[index])
        every = torch.cat(returns)
        advantages = [(own - every.mean()) / (every.var() + 1e-8).sqrt() for own in returns]
        logits = 0.05 * torch.stack([own.sum() for own in ratios])
        labels = tensor([each.success for each in episodes])
        return policy_gradient(policy, episodes, advantages) + binary_cross_entropy_with_logits(logits, labels)

    assert_gradient({"preset": "prime", "policy_loss": "unclipped", "advantage.scaling": scaling}, loss)


def test_prime_keeps_tasks_of_middling_success():
    trees = [tree(replace(scored(0), success=n < wins) for n in range(10)) for wins in (1, 2, 8, 9)]
    credited = methods(preset="prime").assign_credit(trees)
    assert [each.episodes[0].advantages is not None for each in credited] == [False, True, True, False]


def test_distilled_rl_reweighs_only_good_episodes():
    def loss(policy, teacher, head, trees):
        episodes = episodes_of(trees)
        advantages = []
        for episode, base in zip(episodes, torch.cat([z([1, 0, 1, 0]), z([0, 0, 1, 0])]), strict=True):
            ratios = (logp(teacher, episode).detach() - old_logp(episode)).exp().clamp(1 / 1.5, 1.5)
            advantages.append(base * ratios / ratios.prod() ** (1 / len(ratios)) if episode.success else base)
        return policy_gradient(policy, episodes, advantages)

    assert_gradient({"preset": "distilled-rl", "policy_loss": "unclipped", "advantage.clip": 1.5}, loss)


def test_flowrl_trains_its_head_and_the_model_under_it_with_a_bounded_weight():
    def loss(policy, other, head, trees):
        assert len(head.layers) == 2
        terms = []
        for episode, advantage in zip(episodes_of(trees), torch.cat([z([1, 0, 1, 0]), z([0, 0, 1, 0])]), strict=True):
            own = logp(policy, episode)
            residual = head(hidden(policy, episode)[0])[0] + own.mean() - 15 * advantage - logp(START, episode).mean()
            terms.append((own - old_logp(episode)).sum().exp().clamp(0.8, 1.2).detach() * residual**2)
        return torch.stack(terms).mean()

    assert_gradient({"preset": "flowrl"}, loss)


def test_oreo_trains_each_model_against_the_other_at_the_first_token_of_each_turn():
    def loss(policy, critic, head, trees):
        terms = []
        for episode in episodes_of(trees):
            ratios = [(logprobs(policy, turn) - logprobs(START, turn)).sum() for turn in episode.turns]
            errors = []
            for number, turn in enumerate(episode.turns):
                value = head(states(critic, turn)[0])[0]
                later = sum(ratio.item() for ratio in ratios[number + 1 :])
                of_policy = value.item() - episode.reward + 0.03 * (ratios[number] + later)
                of_critic = value - episode.reward + 0.03 * (ratios[number].item() + later)
                errors.append(of_policy**2 + of_critic**2)
            terms.append(torch.stack(errors).mean())
        return torch.stack(terms).mean()

    auxiliary = {"oreo_value": {"level": "turn"}, "gkd": False}
    assert_gradient({"preset": "oreo", "policy_loss.level": "turn", "auxiliary": auxiliary}, loss)


def test_oreal_weighs_one_success_and_one_failure_by_its_scorer():
    def loss(policy, scorer, head, trees):
        of_result = {True: [], False: []}
        logits = []
        kept = []
        for each, gains in zip(trees, [{True: 4 / 3, False: -4 / 3}, {True: 2, False: -2 / 3}], strict=True):
            pair = [episode for episode in each.episodes if episode.advantages]
            assert sorted(episode.success for episode in pair) == [False, True]
            kept += pair
            for episode in pair:
                scores = head(hidden(scorer, episode))[:, 0]
                logits.append(scores.mean())
                chances = torch.stack([scores[: n + 1].mean() for n in range(len(scores))]).sigmoid().detach()
                own = logp(policy, episode)
                if episode.success:
                    term = (2 * chances - 1).relu() * own
                else:
                    term = 0.5 * (1 - 2 * chances).relu() * (own - old_logp(episode)).exp()
                of_result[episode.success].append(-gains[episode.success] * term)
        means = [torch.cat(terms).mean() for terms in of_result.values()]
        assert all(means)
        labels = tensor([episode.success for episode in kept])
        return sum(means) + binary_cross_entropy_with_logits(torch.stack(logits), labels)

    assert_gradient({"preset": "oreal", "policy_loss.frozen_steps": 0, "auxiliary.kl": False}, loss)


def test_oreal_leaves_the_policy_alone_for_ten_steps():
    chosen = methods(preset="oreal")
    lines = rows([[1]], advantages=[[-1.0]], old_logprobs=[[-1.0]])
    losses = [chosen.objective.policy_loss.call(batch(chosen, lines, [[-1.0]], step=step)).item() for step in (10, 11)]
    assert losses == [0, 0.5]


def test_clipo_charges_successes_for_being_unlike_and_trains_only_its_head_on_that():
    def loss(policy, other, head, trees):
        first = trees[0].episodes
        means = torch.stack([hidden(policy, episode).mean(0).detach() for episode in first])
        unit = torch.nn.functional.normalize(means @ head.weight.T)
        alike = (unit @ unit.T / 0.05).exp()
        losses = torch.stack(
            [-(alike[i, j] / (alike[i, j] + alike[i, 1] + alike[i, 3])).log() for i, j in [(0, 2), (2, 0)]]
        )
        one, another = (1 + (-0.2 * losses).clamp(min=-0.5)).tolist()
        assert one != another
        advantages = torch.cat([z([one, 0, another, 0]), z([0, 0, 1, 0])])
        return policy_gradient(policy, episodes_of(trees), advantages) + losses.mean()

    assert_gradient({"preset": "clipo", "policy_loss": "unclipped", "auxiliary.clipo_head.outputs": 8}, loss)


@pytest.mark.parametrize("model", [None, "critic"])
def test_odins_correlations_are_over_the_whole_step_however_it_is_cut(model):
    def loss(policy, other, head, trees):
        pairs = [p for each in trees for p in itertools.permutations(each.episodes, 2) if p[0].reward > p[1].reward]
        sides = [episode for pair in pairs for episode in pair]
        vectors = head.weight / head.weight.norm(dim=1, keepdim=True)
        last = {episode: hidden(other if model else policy, episode)[-1] for episode in episodes_of(trees)}
        quality, length = vectors @ torch.stack([last[episode] for episode in sides]).T
        total = quality + length
        counts = tensor([len(old_logp(episode)) for episode in sides])
        _, of_quality, of_length, of_total = torch.corrcoef(torch.stack([counts, quality, length, total]))[0]
        ranking = -logsigmoid(total[0::2] - total[1::2]).mean()
        return ranking + of_quality.abs() + 1 - of_length + of_total.abs() + (vectors[0] @ vectors[1]).abs()

    assert_gradient({"preset": "odin", "auxiliary.odin.model": model}, loss)


def test_odin_stays_finite_when_all_lengths_are_equal():
    chosen = methods(preset="odin")
    policy = LanguageModel(tiny())
    learner = make_learner(policy, chosen.update, chosen.objective, 1.0, CHAT)
    metrics = learner.backward(chosen.assign_credit([tree([scored(1), scored(0)])]))
    assert metrics["odin/length_corr"] == 0
    assert gradient(list(policy.trained_with_head.values())).isfinite().all()


def test_pacs_has_a_gradient_through_the_other_episodes_of_a_group():
    def loss(policy, other, head, trees):
        terms = []
        for each, weights in zip(trees, [[1, 1, 1, 1], [2 / 3, 2 / 3, 2, 2 / 3]], strict=True):
            scores = torch.stack([(logp(policy, episode) - old_logp(episode)).sum() for episode in each.episodes])
            labels = tensor([episode.success for episode in each.episodes])
            terms.append(
                binary_cross_entropy_with_logits(scores - (scores.sum() - scores) / 3, labels, tensor(weights))
            )
        return sum(terms) / 2

    assert_gradient({"preset": "pacs"}, loss)


def test_resrl_weighs_failures_by_the_states_of_the_last_layer_but_one():
    def normed(policy, episode):
        def of_turn(said):
            outputs = policy.model(torch.tensor([said.context()[:-1]]), output_hidden_states=True)
            return outputs.hidden_states[-2][0, -len(said.tokens) :].detach()

        found = torch.cat([of_turn(turn.action) for turn in episode.turns])
        return torch.layer_norm(found, found.shape[1:])

    def loss(policy, other, head, trees):
        advantages = []
        for each in trees:
            positives = torch.cat([normed(policy, episode) for episode in each.episodes if episode.success])
            failures = [episode for episode in each.episodes if not episode.success]
            weights = dict.fromkeys(failures, 1)
            if len(positives) >= 4:
                others = torch.linalg.eigh(positives.T.cov()).eigenvectors[:, :-2]
                left = {own: ((normed(policy, own) - positives.mean(0)) @ others).square().sum(1) for own in failures}
                low, high = torch.cat(list(left.values())).quantile(tensor([0.2, 0.8]))
                weights = {own: 0.1 + 0.9 * ((left[own] - low) / (high - low)).clamp(0, 1) for own in failures}
            bases = z([episode.reward for episode in each.episodes])
            advantages += [weights.get(own, 0.1) * base for own, base in zip(each.episodes, bases, strict=True)]
        assert any(advantage.dim() for advantage in advantages)
        return policy_gradient(policy, episodes_of(trees), advantages)

    assert_gradient({"preset": "resrl", "policy_loss": "unclipped", "advantage.rank": 2}, loss)


def test_a_layer_that_the_model_lacks_is_refused():
    def refine_step(episodes):
        return [Estimate(tokens.hidden(-9)[:, 0]) for tokens in episodes]

    chosen = methods()
    objective = replace(chosen.objective, advantage=Needs(refine_step=refine_step))
    with pytest.raises(ConfigError, match="none numbered -9"):
        make_learner(LanguageModel(tiny()), chosen.update, objective, 1.0).backward(chosen.assign_credit(groups()))


def test_kimi_penalises_the_square_of_an_episodes_summed_log_ratio():
    def loss(policy, other, head, trees):
        terms = []
        for episode, advantage in zip(
            episodes_of(trees), [0.5, -0.5, 0.5, -0.5, -0.25, -0.25, 0.75, -0.25], strict=True
        ):
            total = logp(policy, episode).sum()
            terms.append(-advantage * total + 0.1 / 2 * (total - old_logp(episode).sum()) ** 2)
        return torch.stack(terms).mean()

    assert_gradient({"preset": "kimi"}, loss)


def test_kimis_optimiser_starts_each_step_anew():
    chosen = methods(preset="kimi")
    learner = make_learner(LanguageModel(tiny()), chosen.update, chosen.objective, 1.0)
    for step in (1, 2):
        learner.update(chosen.assign_credit([tree([scored(1), scored(0)])]), step)
    assert {count.item() for count in learner.state()["step"].values()} == {2}  # two passes, and not four


def test_kimi_pays_only_successes_for_being_short_and_only_after_its_first_phase():
    def episode(length, success):
        root = prompt()
        return Episode(root, (Turn(action(root, [2] * length)),), success=success)

    group = tree([episode(2, True), episode(2, False), episode(8, True), episode(10, False), Episode(prompt(), ())])
    [reward] = methods(preset="kimi", rewards={"kimi_length": {"weight": 1.0}}).score.rewards

    def paid(step):
        return [each.reward for each in reward(group, run=RunContext({}, {}, 0, step)).episodes]

    assert paid(20) == [0] * 5
    assert paid(21) == [0.5, 0, -0.25, -0.5, 0]


def test_kimi_does_not_count_the_tokens_that_an_episode_was_given():
    def success(tokens, given):
        episode = one_turn([2] * tokens, 0)
        turn = replace(episode.turns[0], action=replace(episode.turns[0].action, given=given))
        return replace(episode, turns=(turn,), success=True)

    [reward] = methods(preset="kimi", rewards={"kimi_length": {"weight": 1.0}}).score.rewards
    paid = reward(tree([success(9, given=8), success(3, given=0)]), run=RunContext({}, {}, 0, 21))
    assert [episode.reward for episode in paid.episodes] == [0.5, -0.5]


def test_kimi_draws_tasks_by_how_often_they_fail():
    memory = {"new": TaskMemory(), "half": TaskMemory(8, 4), "solved": TaskMemory(8, 8)}
    sampler = methods(preset="kimi", task_sampler={"floor": 0.1}).task_sampler.call
    tasks = [Task(id) for id in memory]
    counts = Counter(sampler(tasks, 1, step, 0, run=RunContext({}, memory, 0))[0].id for step in range(800))
    assert [counts[id] for id in memory] == pytest.approx([500, 250, 50], abs=35)


def token_slopes(tables, advantage, ratios, mask=None):
    """The slope of each token's loss by its log-prob, in one episode."""
    chosen = methods(**tables)
    lines = rows([mask or [1] * len(ratios)], advantages=[[advantage] * len(ratios)], old_logprobs=[[0] * len(ratios)])
    given = batch(chosen, lines, [np.log(ratios).tolist()])
    losses = chosen.objective.policy_loss.call(given)
    return torch.autograd.grad(losses[given.mask].sum(), given.logp)[0][0].tolist()


def test_pnpo_weighs_a_token_by_its_prefix_without_the_observations():
    slopes = token_slopes({"preset": "pnpo"}, 1.0, [4, 9, 1 / 4, 1 / 8], mask=[1, 0, 1, 1])
    assert slopes == pytest.approx([0, 0, -1, -0.5])
    assert token_slopes({"preset": "pnpo"}, -1.0, [4, 1 / 4, 1 / 8]) == pytest.approx([4, 1, 0])


def test_mu_grpo_stops_blaming_after_a_token_that_the_policy_has_dropped():
    ratios = [0.5, 1e-5, 2.0]
    assert token_slopes({"preset": "mu-grpo"}, -1.0, ratios) == pytest.approx([0.5, 1e-5, 0])
    assert token_slopes({"preset": "mu-grpo", "policy_loss.reach": "episode"}, -1.0, ratios) == [0, 0, 0]
    assert token_slopes({"preset": "mu-grpo"}, 1.0, [*ratios, 6.0]) == pytest.approx([-0.5, -1e-5, -2, 0])


@pytest.mark.parametrize("preset", ["pnpo", "mu-grpo"])
def test_a_loss_on_prefixes_is_the_same_however_the_step_is_cut(preset):
    def loss(policy, other, head, trees):
        terms = []
        for episode, advantage in zip(episodes_of(trees), torch.cat([z([1, 0, 1, 0]), z([0, 0, 1, 0])]), strict=True):
            own = logp(policy, episode)
            gaps = own - old_logp(episode)
            for index in range(len(own)):
                if preset == "pnpo":
                    weight = gaps[: index + 1].mean().exp().item()
                    terms.append(-advantage * weight * own[index] * (weight <= 1.2 if advantage > 0 else weight >= 0.8))
                elif advantage > 0:
                    terms.append(-advantage * gaps[index].exp().clamp(max=5))
                else:
                    terms.append(-advantage * gaps[index].exp() * (gaps[:index] >= math.log(0.9)).all())
        return torch.stack(terms).mean()

    assert_gradient({"preset": preset} | ({"policy_loss.trigger": 0.9} if preset == "mu-grpo" else {}), loss)


def test_starpos_critic_is_a_second_model_whose_advantages_have_two_levels():
    chosen = methods(preset="starpo-critic")
    assert [(role.name, list(own.auxiliary)) for role, own in chosen.objective.second.items()] == [
        ("critic", ["value"])
    ]
    assert chosen.plugins["advantage"]["advantage"].options["level"] == "bilevel"


@pytest.mark.parametrize("shape", [HeadShape(), HeadShape(3, 2), HeadShape(4, 0, "linear"), HeadShape(2, 1, "unit")])
def test_a_saved_head_of_any_shape_gives_the_same_outputs(shape, tmp_path):
    head = Head(6, shape)
    for weight in head.parameters():
        weight.data += 0.3
    save_head(head, tmp_path)
    loaded = load_head(tmp_path)
    given = torch.linspace(-1, 2, 6)
    assert loaded.shape == shape
    assert torch.equal(loaded(given), head(given))


@pytest.mark.parametrize(
    ("tables", "reason"),
    [
        ({"advantage": "prime"}, 'needs the loss "prime_model"'),
        ({"advantage": "oreal"}, "weigh_tokens=false"),
        ({"policy_loss": "oreo"}, "work only together"),
        ({"preset": "oreo", "policy_loss.beta": 0.1}, "policy_loss.beta=0.1 and advantage.beta=0.03"),
        ({"preset": "clipo", "advantage.temperature": 0.1}, "the same value"),
        ({"preset": "pacs", "sampler.samples": 1}, "each task has one"),
        ({"updater": "es"}, 'policy_loss="none"'),
        ({"preset": "es", "staleness": 1}, "overlap or staleness"),
    ],
)
def test_parts_that_cannot_work_together_are_refused(tables, reason):
    with pytest.raises(ConfigError, match=reason):
        methods(**tables)


@pytest.mark.slow
def test_mpo_gives_dpo_the_easy_pairs_and_ppo_the_prompts_of_the_others(tiny_model, tmp_path):
    """The reward model learns that "Yes" beats "No", and can learn nothing of a pair that is also given reversed."""
    sides = {"easy 1": ["Yes", "No"], "easy 2": ["Yes", "No"], "hard": ["Up", "Down"], "hard again": ["Down", "Up"]}
    keys = mpo(tiny_model, tmp_path)
    row = '{{"id": "{}", "prompt": "Say {}", "chosen": "{}", "rejected": "{}"}}\n'
    (tmp_path / "pairs.jsonl").write_text("".join(row.format(id, id.split()[0], *two) for id, two in sides.items()))
    recipe = {key: value for key, value in keys.items() if not key.startswith("stages")}
    recipe |= {"model": tiny_model, "preset": "mpo", "steps": 1, "tasks_per_step": 4, "rollout.max_turn_tokens": 2}
    recipe |= {"stages.reward.steps": 12, "stages.reward.auxiliary.bradley_terry.head_learning_rate": 0.1}
    run = agentgym.train(recipe, {"eval.tasks": 0}, out=tmp_path / "run", progress=False)
    of_dpo = agentgym.read_trees(run.path / "trees" / "000013-warm.jsonl")
    trained = [each.episodes[0] for each in of_dpo if each.episodes[0].advantages]
    assert [episode.prompt.messages[-1].content for episode in trained] == ["Say easy"] * 2
    of_ppo = list(agentgym.read_trees(run.path / "trees" / "000014-train.jsonl"))
    assert {each.task for each in of_ppo} == {"hard", "hard again"}
    assert all(each.episodes[0].outcome_rewards["reward_model"] for each in of_ppo)


@pytest.mark.slow
def test_oreo_learns_from_stored_episodes_that_have_no_pair(tiny_model, tmp_path):
    row = '{{"prompt": "Say {}", "completion": "Yes", "reward": {}}}\n'
    (tmp_path / "rated.jsonl").write_text(row.format("this", 1) + row.format("that", 0))
    recipe = {"model": tiny_model, "preset": "oreo", "episodes": str(tmp_path / "rated.jsonl"), "tasks_per_step": 2}
    run = agentgym.train(recipe, {"steps": 3, "update.learning_rate": 1e-3}, out=tmp_path / "run", progress=False)
    first, *_, last = (line["loss/policy"] for line in run.metrics)
    assert first == pytest.approx(0.5)  # V and the log-ratios start at 0, which leaves the mean of R^2
    assert last < first
