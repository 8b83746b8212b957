"""Checklists, corrections of single turns, guidance cards, teachers' hints, recomposed batches and entropy weights."""

import asyncio
import json
import math
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import agentgym
from agentgym import ConfigError, InfrastructureError, Task
from agentgym.agents.model_agent import ModelAgent
from agentgym.models.local.language_model import LanguageModel
from agentgym.rollout.collector import Collector
from agentgym.rollout.settings import RolloutSettings
from agentgym.seams import Pair, Tokens
from agentgym.trainers.recipes.files import load_recipes
from agentgym.trainers.recipes.methods import load_methods
from tests.methods.test_presets import CHAT, Parity, collected, tiny
from tests.methods.test_samplers import OPEN, TOKENIZER, Echoes, Tally, said, scripted
from tests.support.preset_setups.guided_agents import faults_the_first_turn
from tests.support.trees import credit, make_learner, methods, steps, tree


def stage(preset, label, **keys):
    _, stages = load_recipes({"model": "unused", "env": "unused", "preset": preset}, keys)
    return load_methods(stages[label])


def played(chosen, policy, make_env=Tally):
    OPEN.clear()
    collector = Collector(make_env, ModelAgent(CHAT, policy), chosen.sampler.call, RolloutSettings(max_turn_tokens=50))
    [found] = asyncio.run(collector.collect(["0"]))
    assert not OPEN
    return found


def advantages(chosen, group):
    return [episode.advantages for episode in credit(chosen, [group])[0].episodes]


def test_a_presets_stages_take_the_recipes_keys_and_can_be_changed_or_left_out():
    base = {"model": "m", "env": "e", "preset": "agent-rlvr", "steps": 7, "sampler.samples": 3}
    _, stages = load_recipes(base, {"stages.prefer.steps": 2})
    found = [(each.steps, each.sampler.samples, each.advantage.name) for each in stages.values()]
    assert found == [(7, 3, "raft"), (2, 3, "zero")]
    assert list(load_recipes(base, {"stages.imitate": False})[1]) == ["prefer"]
    assert load_recipes(base, {"preset": "grpo"})[1] == {}
    with pytest.raises(ConfigError, match="stages of its own"):
        load_recipes({"model": "m", "env": "e", "stages.first.preset": "int"})


# CM2


def checklist(*met):
    """An episode in which "b", of weight 0.6, depends on "a", of weight 0.4. `met` has what each step met."""
    episode = steps([sum({"a": 0.4, "b": 0.6}[name] for name in names) for names in met])
    turns = []
    for number, turn in enumerate(episode.turns):
        before = "".join(met[:number])
        opened = {"a": 0.4} if "a" not in before else {"b": 0.6} if "b" not in before else {}
        turns.append(replace(turn, notes={"checklist": {"message": 0, "open": opened, "met": list(met[number])}}))
    return replace(episode, turns=tuple(turns))


def test_cm2_credits_a_step_only_for_the_items_that_were_open_at_it():
    group = tree([checklist("", "a", "b", ""), checklist("a", ""), checklist("a", ""), checklist("", "b")])
    by_step = advantages(methods(advantage={"name": "cm2", "level": "step", "min_episodes": 3}), group)
    # "a" was met in 3 of 4 episodes, and "b" in 1 of the 3 in which it was open.
    expected = [(0.1, 0.1, 0.4, 0), (0.1, -0.2), (0.1, -0.2), (-0.3, -0.3)]
    assert by_step == [pytest.approx(each) for each in expected]
    too_few = advantages(methods(advantage={"name": "cm2", "level": "step", "min_episodes": 4}), group)
    assert too_few[1] == pytest.approx((0.1, 0))
    assert [each[0] for each in advantages(methods(advantage="cm2"), group)] == pytest.approx([0.4, -0.2, -0.2, 0])


def test_cm2_by_step_refuses_groups_too_small_for_any_item_to_count():
    methods(advantage="cm2", sampler={"samples": 4})
    with pytest.raises(ConfigError, match="every advantage would be 0"):
        methods(advantage={"name": "cm2", "level": "step"}, sampler={"samples": 4})


def test_cm2_refuses_an_environment_without_checklists():
    with pytest.raises(ConfigError, match="Checklist-v0"):
        advantages(methods(advantage="cm2"), tree([steps([1]), steps([0])]))


# HINT-SD


def hint_sd(judge, **options):
    rewards = {"wrong_turns": {"teacher": "judge", **options}}
    losses = {"advantage": "zero", "policy_loss": "none", "auxiliary": {"hint_sd": {"top_k": 5}}}
    return methods(models={"judge": judge}, rewards=rewards, sampler={"samples": 2}, **losses)


def test_only_real_turns_of_failed_episodes_get_corrections():
    named = [(0, "zero"), (3, "third"), (3, "again"), (9, "ninth"), ("1", "first")]
    review = json.dumps([{"turn": turn, "correction": text} for turn, text in named])

    def judge(messages, tools):
        return "Hard to say." if "puzzling" in messages[1].content else review

    group = tree([steps([0, 0, 0]), steps([0, 0, 1]), steps([0], said=["puzzling"])])
    chosen = hint_sd(judge)
    episodes = chosen.score([group])[0].episodes
    assert [chosen.objective.teacher.note(each, ()) for each in episodes] == [{0: "first", 2: "third"}, {}, {}]
    assert [(each.reward, each.scores["wrong_turns/unreadable"]) for each in episodes] == [(0, 0), (1, 0), (0, 1)]
    assert hint_sd(judge, most=1).score([group])[0].episodes[0].notes == {"corrections": [{"turn": 0, "text": "first"}]}


def test_hint_sd_is_the_mean_divergence_of_the_named_turns_however_the_step_is_cut():
    chosen = hint_sd(faults_the_first_turn)
    trees = credit(chosen, collected(chosen, tiny())[:2])
    failed = [episode for each in trees for episode in each.episodes if not episode.success]
    assert 0 < len(failed) < 4

    module = tiny()
    divergences = []
    for episode in failed:
        reply = list(episode.turns[0].action.tokens)
        told = [agentgym.Message("user", f"{episode.prompt.messages[-1].content}\n\nSay win.")]
        contexts = [episode.prompt.context(), CHAT.prompt(told, ()).context()]
        with torch.no_grad():
            ours, theirs = (module(torch.tensor([each + reply])).logits[0, len(each) - 1 : -1] for each in contexts)
        top = ours.topk(5).indices
        p, q = (logits.softmax(-1).gather(-1, top) for logits in (ours, theirs))
        p, q = (torch.cat([each, 1 - each.sum(-1, keepdim=True)], -1) for each in (p, q))
        divergences += (p * (p / q).log()).sum(-1).tolist()

    gradients = []
    for settings in [{"packing": False, "micro_batch_tokens": 10**6}, {"micro_batch_tokens": 40}]:
        module = tiny()
        update = chosen.update.model_copy(update=settings)
        metrics = make_learner(LanguageModel(module), update, chosen.objective, 1.0, CHAT).backward(trees)
        assert metrics["loss/hint_sd"] == pytest.approx(np.mean(divergences), rel=1e-3)
        gradients.append(torch.cat([weight.grad.flatten() for weight in module.parameters()]))
    assert (gradients[0] - gradients[1]).norm() < 1e-5 * gradients[0].norm()


# PATS

TASKS = [Task(number, "Do it.", {"kind": "odd" if number % 2 else "even"}) for number in range(4)]


class Cards:
    """PATS with an editor that makes the edits that it is handed."""

    def __init__(self, **options):
        self.requests = []
        sampler = {"name": "pats", "type_field": "kind", **options}
        self.plugin = methods(models={"judge": self._edit}, task_sampler=sampler).task_sampler
        self.shown()

    def _edit(self, messages, tools):
        self.requests.append(messages[1].content)
        return json.dumps({"edits": [{"tasks": ["0", "2"]} | edit for edit in self.edits]}) if self.edits else "No."

    def shown(self):
        chosen = asyncio.run(self.plugin.call(TASKS, 4, 1, 0))
        return {each.task.id: re.findall(r"^- (.*)", each.guidance, re.M) for each in chosen}

    def after_step(self, success, *edits):
        """The cards of the even tasks, after a step in which they all had this result."""
        self.edits = edits
        self.plugin.needs.observe([replace(tree([steps([success])]), task=task) for task in "02"])
        shown = self.shown()
        assert (shown["1"], shown["2"], self.shown()) == ([], shown["0"], shown)
        return shown["0"]


def add(text, **more):
    return {"do": "add", "text": text, **more}


def test_cards_grow_while_the_policy_fails_and_must_shrink_once_it_succeeds():
    cards = Cards(rate=0.5)
    unbacked = [add("x", tasks=["0", "0"]), add("y", tasks=["0", "7"])]
    assert cards.after_step(0, *unbacked, add("a"), add("b"), add("c")) == ["a", "b"]  # m = 0
    assert cards.after_step(1, add("c"), add("d")) == ["a", "b", "c"]  # m = 0.5
    assert cards.after_step(1, {"do": "update", "card": 1, "text": "aa"}) == ["aa", "b", "c"]  # m = 0.75
    assert cards.after_step(1, add("d"), {"do": "update", "card": 2, "text": "bb"}) == ["aa", "b", "c"]  # m = 0.875
    assert cards.after_step(1, add("d"), {"do": "delete", "card": 1}, {"do": "delete", "card": 3}) == ["b"]
    assert len(cards.requests) == 5
    assert "0 of 1 attempts succeeded" in cards.requests[0]


def test_a_bank_that_is_too_large_is_pruned_although_the_policy_fails():
    cards = Cards(max_cards=5)
    for pair in ("ab", "cd", "ef"):
        cards.after_step(0, *map(add, pair))
    assert cards.after_step(0, add("g"), *({"do": "delete", "card": number} for number in range(1, 7))) == ["e", "f"]


def test_an_editor_that_keeps_failing_stops_the_run(caplog):
    cards = Cards()
    cards.after_step(0, add("a"))
    assert [cards.after_step(0) for _ in range(4)] == [["a"]] * 4
    assert "their editor failed" in caplog.text
    with pytest.raises(InfrastructureError, match="five steps"):
        cards.after_step(0)


# Agent-RLVR


def test_a_teacher_that_sees_the_reference_turns_a_failure_into_a_pair_under_the_plain_prompt():
    requests = []

    def teacher(messages, tools):
        requests.append(messages[1].content)
        return "Add five."

    chosen = stage("agent-rlvr", "prefer", **{"models.teacher": teacher, "sampler.samples": 1, "sampler.retries": 1})
    policy = scripted("I give up", "add(5)", "done")
    failed, helped = played(chosen, policy).episodes
    assert [text in requests[0] for text in ("I give up", "add(n=5)")] == [True, True]
    assert ["Hint: Add five." in TOKENIZER.decode(request.tokens) for request in policy.requests] == [False, True, True]
    assert (helped.success, helped.turns[0].action.parent) == (True, failed.prompt)
    assert chosen.objective.auxiliary["agent_rlvr"].needs.pairs([failed, helped]) == [Pair(1, 0)]


def test_each_success_is_paired_with_one_unguided_failure():
    pairs = methods(auxiliary={"agent_rlvr": {}}).objective.auxiliary["agent_rlvr"].needs.pairs
    failures = [steps([0]), steps([0]), replace(steps([0]), guided=True)]
    found = pairs([*failures, *(replace(steps([1]), guided=number > 9) for number in range(20))])
    assert [pair.chosen for pair in found] == list(range(3, 23))
    assert {pair.rejected for pair in found} == {0, 1}
    assert pairs([failures[2], steps([1])]) == []


def test_agent_rlvr_starts_at_log_2_and_has_one_gradient_however_the_step_is_cut():
    chosen = methods(advantage="zero", policy_loss="none", auxiliary={"agent_rlvr": {}}, sampler={"samples": 3})
    trees = credit(chosen, collected(chosen, tiny()))
    gradients = []
    for settings in [{"packing": False, "micro_batch_tokens": 10**6}, {"micro_batch_tokens": 60}]:
        module = tiny()
        update = chosen.update.model_copy(update=settings)
        metrics = make_learner(LanguageModel(module), update, chosen.objective, 1.0, CHAT).backward(trees)
        assert metrics["loss/agent_rlvr"] == pytest.approx(math.log(2))
        gradients.append(torch.cat([weight.grad.flatten() for weight in module.parameters()]))
    assert (gradients[0] - gradients[1]).norm() < 1e-5 * gradients[0].norm()


# RoRecomp


def recomposing(**options):
    chosen = methods(advantage={"name": "rorecomp", "share": 0.5, "length": "turns", **options})
    chosen.run.steps = 11
    return chosen


def lengths_by_update(chosen, step, wins, losses):
    """The turns of each trained episode, which are negative for a failure, in each of a step's updates."""
    chosen.run.step = step
    episodes = [steps([0] * (abs(turns) - 1) + [turns > 0]) for turns in [*wins, *(-each for each in losses)]]
    updates = chosen.updates(credit(chosen, [replace(tree(episodes), step=step, task=str(-step))]))
    trained = [[episode for each in trees for episode in each.episodes if episode.advantages] for trees in updates]
    return [[len(each.turns) * (1 if each.advantages[0] > 0 else -1) for each in update] for update in trained]


def test_short_successes_and_long_failures_come_first_and_the_oldest_of_the_rest_later():
    chosen = recomposing(buffer=4, final_chance=1)
    assert lengths_by_update(chosen, 1, wins=[4, 1, 3, 2], losses=[1, 5, 6]) == [[1, 2, -5, -6]]
    assert lengths_by_update(chosen, 2, wins=[7, 2], losses=[2, 9]) == [[2, -9], [3, 4, -1, 7]]
    [left] = chosen.run.memory.take_waiting(9)
    [episode] = left.episodes
    assert (len(episode.turns), episode.replayed, episode.turns[0].action.logprobs) == (2, "train", (-1.0,))


@pytest.mark.parametrize(("step", "chance"), [(1, 1), (6, 0.6), (11, 0.2)])
def test_extra_updates_become_rarer(step, chance):
    chosen = recomposing(buffer=1)
    extra = len(lengths_by_update(chosen, step, wins=[1] * 200, losses=[1] * 200)) - 1
    assert (extra / 200, chosen.run.memory.waiting()) == (pytest.approx(chance, abs=0.08), 0)


@pytest.mark.slow
def test_waiting_episodes_get_an_optimiser_step_of_their_own(tiny_model, tmp_path):
    agentgym.register("RecomposedParity-v0", Parity)
    recipe = {"model": tiny_model, "env": "RecomposedParity-v0", "preset": "rorecomp", "steps": 2, "eval.tasks": 0}
    recipe |= {"tasks_per_step": 4, "sampler.samples": 4, "rollout.max_turn_tokens": 3}
    recipe |= {"advantage.share": 0.01, "advantage.buffer": 14, "advantage.final_chance": 1}
    run = agentgym.train(recipe, out=tmp_path / "run", progress=False)
    assert [line.get("updates/extra") for line in run.metrics] == [None, 1]  # from 9 to 12 wait in each step


# AEM


def scaled(*groups):
    """The advantage of each token, if the base gives 1. A group has episodes, which have each turn's entropies."""
    asked = []
    for group in groups:
        episodes = [steps([0]) for _ in group]
        for episode, turns in zip(episodes, group, strict=True):
            entropy = np.concatenate(turns).astype(float)
            numbers = np.repeat(range(len(turns)), list(map(len, turns)))
            asked.append(Tokens(np.ones_like(entropy), -entropy, entropy, episode, episodes, turns=numbers))
    return [each.advantages.tolist() for each in methods(preset="aem").objective.advantage.refine_step(asked)]


def test_aem_moves_credit_to_the_surer_turns_of_a_group():
    first, second, *alike = scaled([[[0, 2], [3]], [[2]]], [[[5.0]], [[5.09]]])
    # The turns' means are 1, 3 and 2, so h is 0, 1 and 0.5, and the mean of exp(-h) is 0.658137.
    assert first == pytest.approx([1.519441, 1.519441, 0.558971], rel=1e-5)
    assert second == pytest.approx([0.921588], rel=1e-5)
    assert alike == [[1], [1]]


# InT


def intervening(proposal, **options):
    reply = proposal if isinstance(proposal, str) else json.dumps(proposal)
    sampler = {"samples": 1, "continuations": 3, "model": "judge", **options}
    keys = {"models.judge": lambda messages, tools: reply, "stages.intervene.sampler": sampler}
    return stage("int", "intervene", **keys)


ADD_THREE = {"turn": 2, "call": {"name": "add", "arguments": {"n": 3}}}


@pytest.mark.parametrize("declared", [{}, {"forkable": False, "replayable": True}], ids=["fork", "replay"])
def test_the_prefix_and_the_replacement_are_imitated_and_the_continuation_is_not(declared):
    chosen = intervening(ADD_THREE)
    policy = scripted("add(2)", "add(9)", "done", "add(1)", "done", "done")
    group = played(chosen, policy, lambda: Tally(**declared))
    failed, _, mended = group.episodes
    assert [(each.success, each.guided) for each in group.episodes] == [(False, False), (False, True), (True, True)]
    assert mended.turns[0] is failed.turns[0]
    assert (mended.turns[1].action.messages[0].text, said(mended)[2]) == ("add(n=3)", "done")
    *left_out, weights = advantages(chosen, group)
    assert (left_out, list(map(set, weights))) == ([None, None], [{1}, {1}, {0}])


def test_a_step_in_the_middle_of_a_reply_is_replaced_and_the_policy_writes_on():
    chosen = intervening({"turn": 1, "from": "2 &amp; 2", "text": "2 and 3 make five."})
    group = played(chosen, scripted("Let me see. 2 & 2 make five. Done.", "\nadd(5)", "done"))
    action = group.episodes[1].turns[0].action
    weights = advantages(chosen, group)[1][0]
    learnt = [token for token, weight in zip(action.tokens, weights, strict=True) if weight]
    assert (TOKENIZER.decode(learnt), action.given) == ("Let me see. 2 and 3 make five.", 0)
    assert said(group.episodes[1]) == ["Let me see. 2 and 3 make five.\nadd(5)", "done"]


def test_a_replacement_that_never_helps_is_not_imitated():
    chosen = intervening({"turn": 1, "text": "I give up"})
    assert advantages(chosen, played(chosen, scripted("no"))) == [None] * 4


@pytest.mark.parametrize(("answer", "episodes"), [(3, 1), (33, 2)])
def test_a_replacement_that_states_the_answer_is_dropped(answer, episodes):
    tasks = agentgym.load_tasks([{"prompt": "Reach 5.", "answer": answer}], heldout=0)
    group = played(intervening(ADD_THREE), scripted("add(2)", "done", "done"), lambda: Tally(tasks=tasks))
    assert len(group.episodes) == episodes


@pytest.mark.parametrize("proposal", ["Who knows?", {"turn": 2, "text": "a"}, {"turn": 1, "from": "b", "text": "a"}])
def test_an_unreadable_intervention_is_an_error_beside_the_ordinary_episodes(proposal):
    group = played(intervening(proposal), scripted("no"))
    assert [each.ending for each in group.episodes] == ["terminated", "error"]
    assert len(played(intervening(proposal), scripted("add(5)", "done")).episodes) == 1


def test_without_a_reference_there_can_be_no_intervention():
    with pytest.raises(ConfigError, match="reference solution"):
        intervening(ADD_THREE).sampler.needs.check_env(Echoes())


@pytest.mark.parametrize(
    ("tables", "reason"),
    [
        ({"preset": "hint-sd", "rewards.wrong_turns": False}, "Add rewards.wrong_turns"),
        ({"preset": "rorecomp", "sampler.samples": 4}, "rounds up to all"),
        ({"preset": "rorecomp", "overlap": True}, "divides a step"),
        ({"advantage": "mended_prefix"}, 'sampler="intervene"'),
        ({"preset": "guided", "sampler.guide": "teacher"}, "go together"),
    ],
)
def test_what_cannot_work_is_refused(tables, reason):
    with pytest.raises(ConfigError, match=reason):
        methods(**tables)


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "role"), [("hint-sd", "average"), ("int", "policy")])
def test_by_default_the_policy_reviews_itself_and_noise_teaches_nothing(preset, role, tiny_model, tmp_path):
    agentgym.register("ReviewedParity-v0", Parity)
    recipe = {"model": tiny_model, "env": "ReviewedParity-v0", "preset": preset, "steps": 1, "eval.tasks": 0}
    recipe |= {"tasks_per_step": 4, "rollout.max_turn_tokens": 3}
    short = {
        "hint-sd": {"rewards.wrong_turns.max_tokens": 3},
        "int": {"stages.intervene.sampler.max_tokens": 3, "stages.reinforce": False},
    }
    [line] = agentgym.train(recipe, short[preset], out=tmp_path / "run", progress=False).metrics
    assert line[f"models/{role}/calls"] > 0
    assert not line.get("grad_norm")
