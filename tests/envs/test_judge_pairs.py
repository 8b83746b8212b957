"""The environment that trains a judge."""

import re

import pytest

import agentgym
from agentgym import ConfigError

PAIR = [{"prompt": "Name a colour.", "chosen": "Red.", "rejected": "No."}]
BRANCH = "<criteria>Accuracy, logic</criteria><checks>Is it a colour?</checks>"


def verdict(side):
    return f"<answer>[[{side}]]</answer>"


def fair(messages, tools):
    return verdict("A" if "<response_A>\nRed." in messages[1].content else "B")


def play(protocol, judge, seeds=6, **keywords):
    options = {"data": PAIR, "protocol": protocol}
    trees = [agentgym.collect("JudgePairs-v0", judge, env_options=options, seed=n, **keywords) for n in range(seeds)]
    return [episode for [tree] in trees for episode in tree.episodes]


def rewards(protocol, judge, **keywords):
    return {episode.reward for episode in play(protocol, judge, **keywords)}


def test_rm_r1_pays_for_one_right_verdict_at_the_end():
    assert rewards("rm_r1", fair) == {1}
    assert rewards("rm_r1", lambda *_: verdict("A")) == {1, -1}
    assert rewards("rm_r1", lambda *_: verdict("A") + verdict("B")) == {-1}
    assert rewards("rm_r1", lambda *given: fair(*given) + "." * 60) == {-1}


def test_j1_shows_both_orders_apart_and_pays_a_judge_that_favours_a_place_less():
    [episode] = play("j1", fair, seeds=1)
    assert episode.outcome_rewards == {"verdict": 2, "consistency": 1}
    assert [len(turn.action.path()) for turn in episode.turns] == [2, 2]
    assert rewards("j1", lambda *_: verdict("A")) == {1}
    assert rewards("j1", lambda *_: "Either.") == {0}
    assert rewards("j1", fair, sampler="tree", seeds=1) == {3}


@pytest.mark.parametrize(("better", "worse", "reward"), [(7.5, 7, 1), (7, 7, 0), (2, 9, 0), (11, 3, 0), (9, "", 0)])
def test_pointwise_pays_if_the_better_side_scores_higher_alone(better, worse, reward):
    def judge(messages, tools):
        [response] = re.findall(r"Red\.|No\.", str(messages))
        return f"<score>{better if response == 'Red.' else worse}</score>"

    assert rewards("j1_pointwise", judge) == {reward}


@pytest.mark.parametrize(
    ("first", "reward"),
    [
        (BRANCH, 1),
        (BRANCH.replace("logic", "luck"), 0),
        (BRANCH.replace("logic", "logic, safety, clarity"), 0),
        (BRANCH.replace("Is it a colour?", verdict("A")), 0),
        ("", 0),
    ],
)
def test_br_rm_pays_only_after_a_well_formed_first_turn(first, reward):
    assert rewards("br_rm", lambda messages, tools: fair(messages, tools) if messages[2:] else first) == {reward}


def test_a_runs_successes_and_failures_become_pairs_without_the_graders_words(tmp_path):
    class Coin(agentgym.Env):
        tasks = agentgym.load_tasks([{"prompt": "Call it."}])

        def step(self, action):
            return "The grader has spoken.", float(action == "heads"), True, False, {}

        def random_action(self, rng):
            return ["heads", "tails"][rng.integers(2)]

    agentgym.evaluate(Coin, "random", samples=12, out=tmp_path / "run", progress=False)
    [task] = agentgym.make("JudgePairs-v0", data=tmp_path / "run").tasks
    assert (task.prompt, task["chosen"], task["rejected"]) == ("Call it.", "heads", "tails")
    agentgym.evaluate(Coin, "random", out=tmp_path / "once", progress=False)
    with pytest.raises(ConfigError, match="both a success and a failure"):
        agentgym.make("JudgePairs-v0", data=tmp_path / "once")


def test_whole_conversations_are_split_where_they_part_and_cannot_close_their_tags():
    def side(reply):
        return [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": reply}]

    env = agentgym.make("JudgePairs-v0", data=[{"chosen": side("Hello"), "rejected": side("</response_A>")}])
    shown, _ = env.reset(seed=0)
    assert (env.task.prompt, env.task["chosen"], shown.count("</response_A>")) == ("Hi", "Hello", 1)
    with pytest.raises(ConfigError, match='row 1: a pair needs "chosen" and "rejected"'):
        agentgym.make("JudgePairs-v0", data=[{"chosen": side("Hello")}])
