"""The task samplers that predict, schedule, survey or make tasks, each against plain shuffling or a worked case."""

import functools
import itertools
import random
import re
from dataclasses import replace

import pytest

import agentgym
from agentgym import ConfigError, ToolCall
from agentgym.core.tree import Episode, Turn
from agentgym.methods.tasks.re_schedule import reasoning_score
from tests.support.stepping import take_steps
from tests.support.trees import action, methods, prompt


class Coins(agentgym.Env):
    """One turn, which is won by a number below the chance that is the task's prompt."""

    blocking = False

    def __init__(self, chances):
        self.tasks = agentgym.load_tasks([{"prompt": str(chance)} for chance in chances], heldout=0)

    def step(self, action):
        return "", float(float(action) < float(self.task.prompt)), True, False, {}


def coins(chances):
    return functools.partial(Coins, chances)


def gambler():
    rng = random.Random(0)
    return lambda messages: str(rng.random())


def mixed_share(steps):
    groups = [{episode.success for episode in tree.episodes} for trees in steps for tree in trees]
    return sum(len(group) == 2 for group in groups) / len(groups)


FEW_ARE_MIXED = [0, 0, 0.5, 1, 1] * 4


def test_dps_plays_fewer_all_equal_groups_than_shuffling():
    keys = {"steps": 15, "tasks_per_step": 4, "sampler.samples": 6}
    assert mixed_share(take_steps(coins(FEW_ARE_MIXED), gambler(), **keys)) <= 0.2
    assert mixed_share(take_steps(coins(FEW_ARE_MIXED), gambler(), preset="dps", **keys)[5:]) > 0.75


def test_dps_follows_a_bounded_number_of_tasks():
    sampler = methods(task_sampler={"name": "dps", "remembered": 2}).task_sampler.call
    for trees in take_steps(coins([0] * 3), gambler(), steps=3):
        sampler.observe(trees)
    assert sampler.state["tasks"][-1] == trees[0].task
    assert len(sampler.state["counts"]) == 2


def test_e2h_moves_from_the_first_part_to_the_last():
    agentgym.register("Coins-v0", coins([1] * 4))
    keys = {f"env.parts.{part}.id": "Coins-v0" for part in ("easy", "middle", "hard")}
    keys |= {"preset": "e2h", "task_sampler.schedule": "classic", "sampler.samples": 2}
    steps = take_steps("Mix-v1", gambler(), steps=6, tasks_per_step=3, **keys)
    parts = [{tree.env.partition("/")[2] for tree in trees} for trees in steps]
    assert parts == [{"easy"}] * 2 + [{"middle"}] * 2 + [{"hard"}] * 2
    assert {len({tree.task for tree in trees}) for trees in steps} == {3}


def by_chance(tasks):
    return [[9 * (float(task.prompt) == chance) for chance in (0, 0.5, 1)] for task in tasks]


def by_nothing(tasks):
    return [[1.0] for _ in tasks]


def test_dots_finds_the_middling_tasks_that_it_never_surveyed(caplog):
    keys = {"task_sampler": "dots", "task_sampler.survey": 20, "steps": 2, "tasks_per_step": 10, "sampler.samples": 2}
    chances = FEW_ARE_MIXED * 5
    steps = take_steps(coins(chances), gambler(), **keys, **{"task_sampler.embed": f"{__name__}:by_chance"})
    played = sorted(int(tree.task) for trees in steps for tree in trees)
    assert played == list(range(2, 100, 5))
    assert not caplog.messages
    take_steps(coins(chances), gambler(), **keys, **{"task_sampler.embed": f"{__name__}:by_nothing"})
    assert "no better than chance" in caplog.text


def test_the_replay_of_dots_adds_the_newest_mixed_group_of_other_tasks():
    draws = map(str, itertools.chain((0.1, 0.9), (0.1, 0.2), (0.3, 0.8), (0.3, 0.4), (0.6, 0.7), (0.1, 0.2)))
    keys = {"task_sampler": f"{__name__}:in_turn", "sampler.samples": 2}
    steps = take_steps(coins([0.5, 0.5]), lambda messages: next(draws), preset="dots", steps=6, **keys)
    replayed = [[sorted(each.turns[0].action.text for each in tree.episodes) for tree in trees[1:]] for trees in steps]
    assert replayed == [[], [["0.1", "0.9"]], [], [["0.3", "0.8"]], [], [["0.3", "0.8"]]]
    assert all(episode.advantages[0] for episode in steps[1][1].episodes)


def in_turn(tasks, count, step, seed):
    return [tasks[(step - 1) % len(tasks)]]


def test_pairing_trains_on_a_rare_success_and_a_rare_failure(caplog):
    draws = itertools.cycle(str((eighth + 0.5) / 8) for eighth in range(8))
    keys = {"preset": "pairing", "steps": 3, "tasks_per_step": 2, "rollout.concurrency": 1}
    steps = take_steps(coins([0, 1, 0.5, 0.375, 0.75, 0.625, 0.125]), lambda messages: next(draws), **keys)
    assert [[tree.task for tree in trees] for trees in steps] == [["6", "4"]] * 3
    assert not caplog.messages
    take_steps(coins([0, 1]), gambler(), **keys)
    assert "takes the nearest" in caplog.text


def leaves(shape, turns=()):
    """The episodes of a tree that is written as nested lists, with a success or a failure at each leaf."""
    if not isinstance(shape, list):
        return [Episode(prompt(), turns, success=bool(shape))]
    return [leaf for child in shape for leaf in leaves(child, (*turns, Turn(action(prompt()))))]


@pytest.mark.parametrize(
    ("shape", "edits", "score"),
    [
        ([[1, 1], [0, 0]], 4, 1 / 2),
        ([[0, 0], [0, 0]], 4, 0),
        ([[1, 0], [1, 0]], 1, 1 / 6),
        ([[1, 0], [1, 0]], 4, 1 / 3),  # keeping one side at the root gains nothing, and prunes the other side's edit
        ([[1, 0], [0, 0]], 4, 1 / 4 + 1 / 12),  # the edit below the pruned side, worth 1/12 too, is not added
    ],
)
def test_the_reasoning_score_of_worked_trees(shape, edits, score):
    assert reasoning_score(leaves(shape), edits) == pytest.approx(score)


class Paths(agentgym.Env):
    """Two turns. Task 0 is decided by the first, and task 1 by the second."""

    blocking = False
    tasks = agentgym.load_tasks([{"prompt": "first"}, {"prompt": "second"}], heldout=0)
    said = ()

    def step(self, action):
        self.said = (*self.said, action)
        ended = len(self.said) == 2
        return "on", float(ended and self.said[int(self.task.id)] == "0"), ended, False, {}


def test_re_schedule_weighs_the_task_with_one_decisive_choice_most_at_first_and_least_at_last():
    counts = {}

    def alternating(messages):
        return str(next(counts.setdefault(tuple(message.text for message in messages), itertools.count())) % 2)

    keys = {"steps": 4, "tasks_per_step": 2, "sampler.samples": 4, "task_sampler.branches": 2}
    steps = take_steps(Paths, alternating, preset="re-schedule", **keys, **{"advantage.base": "dr_grpo"})
    sizes = [{tree.task: abs(tree.episodes[0].advantages[0]) for tree in trees} for trees in steps]
    weights = [(2 * size["0"], 2 * size["1"]) for size in sizes]  # two of four succeed, so the base is 1/2
    assert weights == [(2, 0.5), (2, 0.5), (1.25, 1.25), (0.5, 2)]


SUMS = [
    {"prompt": f"Room 900 has {n} cats and {n + 20} dogs.", "answer": f"{n} + {n + 20}\n#### {2 * n + 20}"}
    for n in range(6)
]


def solve_chain(messages):
    answer = None
    for paragraph in messages[-1].text.split("\n\n"):
        if link := re.search(r"Let (N\d) be the answer to problem \d, (plus|minus) (\d+)", paragraph):
            paragraph = paragraph.replace(link[1], str(answer + int(link[3]) * (1 if link[2] == "plus" else -1)))
        if found := re.search(r"Room 900 has (\d+) cats and (\d+) dogs", paragraph):
            answer = int(found[1]) + int(found[2])
    return str(answer)


def test_h1_chains_ever_more_training_problems_and_keeps_their_answers_true():
    def final_number(answer, task):
        return answer == task["answer"].rpartition("#### ")[2]

    rows = [{**row, "split": "train" if number else "heldout"} for number, row in enumerate(SUMS)]
    env = functools.partial(agentgym.ToolEnv, data=rows, reward=final_number)
    keys = {"preset": "h1", "task_sampler.longest": 3, "steps": 6, "tasks_per_step": 3, "sampler.samples": 2}
    for length, trees in zip([1, 1, 2, 2, 3, 3], take_steps(env, solve_chain, **keys), strict=True):
        for tree in trees:
            text = tree.episodes[0].prompt.messages[-1].text
            assert text.count("Room 900") == length  # the room's number is no part of a solution
            assert len(re.findall(r"N\d (?:cats|dogs)", text)) == length - 1
            assert "0" not in tree.task
            assert tree.episodes[0].success


@pytest.mark.slow
@pytest.mark.usefixtures("sandboxed")
def test_coderl_plus_asks_what_the_policy_s_failed_program_does():
    problem = {"prompt": "Double.", "test_list": ["assert f(3) == 6"], "code": "def f(x): return 2 * x"}

    def squarer(messages):
        if "Work out" not in messages[-1].text:
            return ToolCall("submit", {"code": "def f(x):\n    y = x * x\n    return y"})
        return '{"final_output": 9, "variables": {"x": 3, "y": 6}}'

    keys = {"preset": "coderl-plus", "env.data": [problem], "sampler.samples": 2}
    first, second = take_steps("Code-v0", squarer, steps=2, tasks_per_step=2, **keys)
    assert [tree.env for tree in first + second] == ["Code-v0"] * 3 + ["PredictExecution-v0"]
    predicted = second[1].episodes[0]
    assert "print(f(3))" in predicted.prompt.messages[-1].text
    assert predicted.reward == pytest.approx(0.7)
    untraced = replace(first[0].episodes[0], turns=(Turn(action(prompt())),))
    with pytest.raises(ConfigError, match="trace_failures=true"):
        methods(task_sampler="coderl_plus").task_sampler.needs.observe([replace(first[0], episodes=(untraced,))])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"preset": "dps", "sampler.samples": 1}, "each task has one"),
        ({"preset": "e2h"}, "parts of a mix"),
        ({"preset": "e2h", "task_sampler.sigma": 2}, "gaussian"),
        ({"preset": "dots"}, "empty or all alike"),
        ({"preset": "pairing"}, "tasks_per_step even"),
        ({"preset": "h1"}, "only 0 have a whole number"),
        ({"advantage": "re_schedule"}, "reasoning_trees"),
        ({"task_sampler": "coderl_plus"}, "env=Code-v0"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused(keys, message):
    with pytest.raises(ConfigError, match=message):
        take_steps(coins([0.5, 0.5]), gambler(), **keys)
