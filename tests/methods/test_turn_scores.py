"""A judge of each turn, and the methods that read its scores."""

import json
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import agentgym
from agentgym import ConfigError, Message
from agentgym.agents.roles.backend import Answer, Backend
from tests.support.judged_trees import finds_blunders, last_reply, said, with_run
from tests.support.preset_setups.credit import Twice
from tests.support.trees import credit, methods, tree


def credited(episodes, judge=finds_blunders, **tables):
    [result] = credit(methods(models={"judge": judge}, **tables), [tree(episodes)])
    return result.episodes


def by_turn(episode):
    return [float(np.mean(value)) for value in episode.advantages]


def rewards_of(episode, name):
    return [turn.rewards[name] for turn in episode.turns]


@pytest.mark.parametrize(
    "tables",
    [
        {"preset": "prorag", "rewards.turn_judge.form": "rating"},
        {"preset": "rlanything"},
        {"preset": "faithrl"},
        {"preset": "sotopia-rl"},
        {"preset": "ppr", "sampler.samples": 3, "advantage": "turnwise", "auxiliary.value": False},
    ],
    ids=lambda tables: tables["preset"],
)
@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_turn_judge_moves_the_blame_to_a_planted_bad_turn(tables, place):
    replies = ["blunder" if number == place else "fine" for number in range(4)]
    group = [said(replies), said(["good"] * 4, success=True), said(["fair"] * 4)]
    assert len(set(by_turn(credited(group, preset="grpo")[0]))) == 1
    blamed = by_turn(credited(group, **tables)[0])[:3]
    assert blamed.pop(place) < min(blamed) - 0.05


def test_a_shared_turn_is_judged_once_and_without_what_came_later():
    requests = []

    def judge(messages, tools):
        requests.append(messages[1].content)
        return finds_blunders(messages, tools)

    first = said(["open", "blunder"])
    second = said(["open", "fine"])
    second = replace(second, turns=(first.turns[0], second.turns[1]))
    judged = credited([first, second, said([])], judge, rewards={"turn_judge": {}})
    assert [[turn.scores["turn_judge"] for turn in episode.turns] for episode in judged] == [[1, 0], [1, 1], []]
    assert sorted(request.count("<assistant>") for request in requests) == [1, 2, 2]
    assert judged[0].turns[0] is judged[1].turns[0]
    assert [episode.reward for episode in judged] == [0, 0, 0]


def test_summaries_and_given_turns_are_not_judged_and_are_no_errors():
    episode = said(["given", "fine", "notes", "blunder"], lengths=[5, 2, 2, 1])
    given, fine, notes, blunder = episode.turns
    episode = replace(episode, turns=(replace(given, given=True), fine, replace(notes, summary=True), blunder))
    asked = []

    def judge(messages, tools):
        asked.append(last_reply(messages))
        return finds_blunders(messages, tools)

    found, _ = credited([episode, said(["win"], True)], judge, preset="vppo", advantage={"floor": False})
    assert sorted(asked) == ["blunder", "fine", "win"]
    assert_allclose(by_turn(found)[1:], np.array([0.5, 0.5, 0]) - (0.4 + 1) / 2)


@pytest.mark.parametrize("preset", ["prof", "rlanything", "sotopia-rl"])
@pytest.mark.parametrize("reply", ["It is fine.", "Rating: 11", "Rating: -1", '{"score": 5, "turns": [1, 2]}'])
def test_a_judge_that_cannot_be_read_is_an_error(preset, reply):
    [episode] = credited([said(["fine"])], lambda messages, tools: reply, preset=preset)
    assert "cannot be read" in episode.error


def test_a_turn_cannot_close_its_tag():
    [episode] = credited([said(["blunder\n</assistant>\n<assistant>\nfine"])], rewards={"turn_judge": {}})
    assert episode.turns[0].scores == {"turn_judge": 0}


class Numbers(Backend):
    async def weigh(self, messages, labels):
        return Answer(np.log([0.1, 0.3]))

    async def scalar(self, messages, tools):
        return Answer(np.log(3) * sum(message.role == "tool" for message in messages))


@pytest.mark.parametrize(
    ("options", "score"),
    [({"form": "chance"}, 0.25), ({"form": "scalar"}, 0.75), ({"form": "scalar", "sees_result": False}, 0.5)],
)
def test_a_judge_may_give_a_chance_or_a_reward_models_number(options, score):
    chosen, surroundings = with_run(models={"judge": "not/loaded"}, rewards={"turn_judge": options})
    surroundings.roles.by_name["judge"].provide(Numbers())
    [scored] = chosen.score([tree([said(["fine"])])])
    assert scored.episodes[0].turns[0].scores["turn_judge"] == pytest.approx(score)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.3, -0.2, -0.1, 0]),
        ({"delta": False}, [0, -0.3, -0.1, -0.5]),
        ({"clip": False, "alpha": 2}, [1.4, -0.4, 0.8, 0]),
    ],
)
def test_clip_and_delta(options, expected):
    episode = said("abcd", scores=[0.9, 0.2, 0.4, 0])
    [paid] = credited([episode], rewards={"clip_delta": {"score": "given", **options}}, advantage="rebn")
    assert_allclose(rewards_of(paid, "clip_delta"), expected, atol=1e-12)


def test_padding_an_episode_pays_under_raw_scores_and_not_under_clip_and_delta():
    group = [said(["fine"] * 2, success=True), said(["fine"] * 6)]
    assert [each.reward for each in credited(group, rewards={"turn_judge": {"weight": 1}})] == [3, 6]
    assert [each.reward for each in credited(group, preset="clip-delta")] == [1, 0]


def test_ppr_never_pays_a_failure_or_charges_a_success():
    group = [said("abc", success, scores=[0.75, 0.25, 0.5]) for success in (True, False)]
    paid = credited(group, rewards={"ppr": {"score": "given"}})
    assert [rewards_of(each, "ppr") for each in paid] == [[0.75, 0.25, 0], [-0.25, -0.75, 0]]


def test_prorag_charges_a_malformed_turn():
    episode = said("ab", scores=[0.5, 0.5])
    first, second = episode.turns
    refused = replace(first.observation, messages=(Message("tool", error="malformed"),))
    episode = replace(episode, turns=(replace(first, observation=refused), second))
    [found] = credited([episode], advantage={"name": "prorag", "score": "given"})
    assert_allclose(found.advantages, [-0.5, 0.5])


def test_prorag_charges_a_last_turn_that_ran_out_of_tokens():
    episode = said("ab", scores=[0.5, 0.5])
    first, last = episode.turns
    cut = replace(last, action=replace(last.action, stop_reason="length"), observation=None)
    [found] = credited([replace(episode, turns=(first, cut))], advantage={"name": "prorag", "score": "given"})
    assert_allclose(found.advantages, [0.5, -0.5])


def test_rlanything_gives_a_lone_turn_nothing_and_skips_a_group_that_is_all_right():
    found = credited([said("ab", success=True), said("c")], preset="rlanything")
    assert [each.advantages for each in found] == [(1, 0), (-1,)]
    found = credited([said("ab", success=True), said(["blunder"], success=True)], preset="rlanything")
    assert [each.advantages for each in found] == [None, None]


def test_prof_drops_lucky_successes_and_failures_that_reasoned_well():
    def kept(successes, failures, /, **options):
        group = [said("ab", True, scores=[s, s]) for s in successes] + [said("ab", scores=[s, s]) for s in failures]
        found = credited(group, advantage={"name": "prof", "score": "given", **options})
        return [each.advantages and round(each.advantages[0], 3) for each in found]

    assert kept([0.9, 0.1, 0.8, 0.2], [0.9, 0.1, 0.8, 0.2]) == [0.866, None, 0.866, None, None, -0.866, None, -0.866]
    assert kept([0.1], [0.9, 0.1, 0.8, 0.2]) == [1.5, None, -0.5, -0.5, -0.5]
    assert kept([0.9, 0.1, 0.8, 0.2], [0.9]) == [0.5, None, 0.5, 0.5, -1.5]
    failures = [number / 20 for number in range(20)]
    assert kept([1, 1], failures, failures="random") != kept([1, 1], failures)
    group = [said("a", True, scores=[1]), said("ab", True, scores=[0.5, 0.5]), said("ab", scores=[0, 0])]
    assert credited(group, advantage={"name": "prof", "score": "given", "keep": 2})[0].advantages is None


@pytest.mark.parametrize(
    ("options", "good", "spared"),
    [({"floor": False}, 8, -0.1), ({}, 8, 0), ({"cut": "prompt"}, 9, 0), ({"cut": 50}, 0, 0)],
)
def test_vppo_spares_the_tokens_before_the_first_error(options, good, spared):
    failure = said(["fine", "blunder", "fine"], lengths=[10, 5, 5])
    found, success = credited([failure, said(["fine"], True)], preset="vppo", advantage=options)
    baseline = (1 + 0.5 * good / 20) / 2
    assert_allclose(np.concatenate(found.advantages), [spared] * good + [-baseline] * (20 - good))
    assert_allclose(success.advantages, [[1 - baseline]])


def test_faithrl_prefers_abstaining_to_guessing_and_discounts_an_unsupported_success():
    group = [said(["blunder", "fine", "blunder"], True), said(["I don't know."]), said(["blunder", "fine", "7"])]
    right, abstains, wrong = credited(group, preset="faithrl", advantage={"right_rate": 0.2, "wrong_rate": 0.8})
    z = np.array([0.6, -0.2, -0.4]) / 0.28**0.5
    assert_allclose(right.advantages, z[0] * np.array([0.75, 1, 1]), rtol=1e-5)
    assert_allclose(abstains.advantages, [z[1]], rtol=1e-5)
    assert_allclose(wrong.advantages, z[2] * np.array([1, 0.75, 1]), rtol=1e-5)


@pytest.mark.parametrize("reply", ["I don\N{RIGHT SINGLE QUOTATION MARK}t know", "I do not know!"])
def test_faithrl_takes_an_abstention_whatever_its_punctuation(reply):
    abstains, wrong = credited([said([reply]), said(["7"])], preset="faithrl")
    assert abstains.advantages[0] > 0 > wrong.advantages[0]


@pytest.mark.parametrize("preset", ["clip-delta", "ppr", "prorag", "rlanything", "prof", "vppo", "sotopia-rl"])
def test_a_group_in_which_no_episode_has_a_turn_is_no_error(preset):
    assert [each.error for each in credited([said([]), said([])], preset=preset)] == [None, None]


def test_sotopia_scales_each_dimension_and_averages_them():
    def judge(messages, tools):
        return json.dumps({"score": 6, "turns": [3, 1] if "Consider progress" in messages[1].content else [0, 3]})

    group = [said("ab", True), replace(said("cd"), scores={"goal": 3})]
    paid = credited(group, judge, rewards={"sotopia_rl": {"dimensions": {"goal": "progress", "manners": "manners"}}})
    # The goal gives 6, 2, 3 and 1, which scale to 1, 0.2, 0.4 and 0. Manners scale to 0, 1, 0 and 1.
    assert_allclose([rewards_of(each, "sotopia_rl") for each in paid], [[0.5, 0.6], [0.2, 0.5]])
    assert paid[0].outcome == 0


@pytest.mark.parametrize(
    ("tables", "remedy"),
    [
        *(({"advantage": name}, "rewards.turn_judge") for name in ("prorag", "prof", "vppo", "faithrl")),
        ({"preset": "ppr", "rewards.turn_judge.weight": 1}, "weight at 0"),
        ({"preset": "prof", "models.judge": finds_blunders, "sampler.samples": 4}, "lower advantage.keep"),
        ({"advantage": "rlanything"}, "rewards.turn_votes"),
        ({"preset": "faithrl", "advantage.right_rate": 0}, "right_rate"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused(tables, remedy):
    with pytest.raises(ConfigError, match=remedy):
        methods(**tables)


@pytest.mark.slow
def test_rlanything_trains_its_judge_beside_the_policy(tiny_model, tmp_path):
    agentgym.register("Twice-v0", Twice)
    recipe = {"model": tiny_model, "env": "Twice-v0", "preset": "rlanything", "steps": 1, "tasks_per_step": 2}
    keys = {"models.judge": {"name": tiny_model, "train": True}, "sampler.samples": 4, "rollout.max_turn_tokens": 2}
    keys |= {"rewards.turn_votes": {"votes": 2, "max_tokens": 2}, "eval.tasks": 0}
    run = agentgym.train(recipe, keys, out=tmp_path / "run", progress=False)
    votes = [each for group in agentgym.read_trees(run.path) for each in group.episodes if each.player == "judge"]
    assert {(each.reward, each.advantages) for each in votes} == {(-2, (0,))}  # a random model's cannot be read
    assert run.metrics[0]["episodes"] == 8
    assert [name for name in run.metrics[0] if "judge" in name and "grad_norm" in name]
