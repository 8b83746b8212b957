"""MAGRPO, Absolute Zero, OpenSIR and Code-A1, each played by a script on a case that was worked out by hand."""

import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import agentgym
from agentgym import ConfigError, Episode, Task
from agentgym.agents.roles.backend import Answer, Backend
from agentgym.core.tree import Usage
from tests.support.preset_setups.self_play import DOUBLING
from tests.support.scripted_training import ScriptedTraining
from tests.support.trees import credit, methods, scored, tree


class Invest(agentgym.MultiplayerEnv):
    """Taking pays the team 1 at once. If both save in the first round, the game pays 10 at its end."""

    blocking = False

    def begin(self):
        self.moves = []
        self.tell("Round 1")

    def move(self, reply):
        self.moves.append(reply)
        self.to_move = self.seats[len(self.moves) % 2]
        if len(self.moves) == 2:
            self.reward_team(float("take" in self.moves))
            self.tell("Round 2")
        if len(self.moves) == 4:
            payoff = 10 * (self.moves[:2] == ["save", "save"]) + self.moves[2:].count("work")
            self.end(dict.fromkeys(self.seats, payoff))


def investing(**keys):
    agentgym.register("Invest-v0", Invest)
    first_moves = iter(["save", "save", "take", "take"])
    last_moves = {first: iter(["work", "work", "rest", "rest"]) for first in ("save", "take")}

    def policy(messages, tools):
        return next(first_moves if len(messages) == 1 else last_moves[messages[1].content])

    keys |= {"env": {"id": "Invest-v0", "opponent": "policy"}, "tasks_per_step": 1, "rollout.concurrency": 1}
    [played] = ScriptedTraining(policy, preset="magrpo", **{"sampler.samples": 2, **keys}).step()
    return played


def trained_by_action(episodes):
    trained = Counter()
    for episode in episodes:
        trained.update({turn.action: share for turn, share in zip(episode.turns, episode.advantages, strict=True)})
    return sorted((action.text, round(advantage, 6)) for action, advantage in trained.items())


def test_magrpo_expands_every_joint_action_and_trains_each_once_against_its_siblings():
    seats = investing().by_seat()
    assert [len(seat.episodes) for seat in seats] == [4, 4]
    for seat in seats:
        assert sorted(episode.reward for episode in seat.episodes) == [1, 3, 10, 12]
        # Comparing whole games would reward resting after saving, and punish working after taking.
        expected = [("rest", -1), ("rest", -1), ("save", 1), ("take", -1), ("work", 1), ("work", 1)]
        assert trained_by_action(seat.episodes) == expected


def test_magrpo_discounts_by_round_and_gives_both_seats_the_reward_of_a_round():
    for seat in investing(advantage={"gamma": 0.05, "normalize": False}).by_seat():
        trained = dict(trained_by_action(seat.episodes))
        assert (trained["save"], trained["take"]) == (-0.25, 0.25)  # the returns are 0.05 * 11 and 1 + 0.05 * 1


@pytest.mark.parametrize(("rounds", "distinct"), [(1, [2, 2, 2]), (2, [2, 4, 4]), (3, [2, 4, 8])])
def test_joint_actions_branch_only_in_the_first_rounds(rounds, distinct):
    keys = {"env": {"id": "TeamSum-v0", "opponent": "policy", "rounds": 3}, "tasks_per_step": 1}
    training = ScriptedTraining(lambda *_: "pass", preset="magrpo", sampler={"samples": 2, "rounds": rounds}, **keys)
    for seat in training.step()[0].by_seat():
        assert [len({each.turns[turn].action for each in seat.episodes}) for turn in range(3)] == distinct


@pytest.mark.slow
def test_absolute_zero_pays_most_for_a_puzzle_that_is_solved_sometimes_and_then_sets_it(sandboxed):
    programs = ["return x + 1000", "return x * 1000", "return x - 1000", "return 1 / (x - 7)"]
    proposals = iter(f"<program>def f(x): {body}</program><input>7</input>" for body in programs)
    guesses = itertools.cycle(["7000", "1", "2", "3"])

    def policy(messages, tools):
        question = messages[-1].content
        if "earlier puzzles" in question:
            return next(proposals)
        return f"<answer>{next(guesses) if 'x * 1000' in question else 1007}</answer>"

    keys = {"env": "ProgramPuzzles-v0", "task_sampler.references": 1, "rollout.concurrency": 1}
    training = ScriptedTraining(policy, preset="absolute-zero", **keys)
    drawn = training.draw()
    assert Counter(Counter((task["role"], task["kind"]) for task in drawn).values()) == {8: 6}
    trees = training.step([task for task in drawn if task.id.startswith("propose-deduction")][:4])
    assert [each.episodes[0].reward for each in trees] == [-0.5, 0.75, -0.5, -1]
    later = [task for _ in range(3) for task in training.draw() if task.id.startswith("solve-deduction")]
    assert {task["puzzle"]["outputs"][0] for task in later} == {"4", "1007", "7000", "-993"}


def test_task_relative_compares_only_within_a_role_and_kind():
    jobs = [("solve", "deduction"), ("solve", "abduction"), ("propose", "deduction")]
    trees = [
        tree([replace(scored(10 * level + bonus), notes={"role": role, "kind": kind})])
        for level, (role, kind) in enumerate(jobs)
        for bonus in (0, 1)
    ]
    credited = credit(methods(advantage="task_relative"), trees)
    assert [each.episodes[0].advantages[0] for each in credited] == pytest.approx([-(0.5**0.5), 0.5**0.5] * 3)


class Compass(Backend):
    """Embeds a problem by the direction that it names."""

    async def embed(self, texts):
        return Answer(np.array([[0.0, 1.0] if "north" in text else [1.0, 0.0] for text in texts]), Usage(0, 0))


def opensir(policy, **keys):
    keys |= {"env": "GuessNumber-v1", "models.embedder": "not/loaded", "tasks_per_step": 1, "rollout.concurrency": 1}
    training = ScriptedTraining(policy, preset="opensir", **keys)
    training.run.models["embedder"]._find_role().provide(Compass())
    return training


def test_opensir_pays_for_new_problems_of_middling_agreement_and_for_the_majority():
    proposals = iter(["<problem>Go north.</problem>", "<problem>Go east.</problem>", "No problem."])
    north = iter([r"\boxed{4}", r"\boxed{ 4 }", r"\boxed{4}", r"\boxed{5}", "4", "", r"\boxed{4", "Lost."])

    def policy(messages, tools):
        request = messages[-1].content
        if "What is 1 + 1?" in request:
            return next(proposals)
        return next(north) if "north" in request else r"\boxed{1}"

    training = opensir(policy, sampler={"samples": 3})
    proposers, solvers = training.step()[0].by_seat()
    # Three of four readable answers agree: 1 - 0.75 * 0.05 / 0.2. East has cosines of 1 to the pool and 0 to north.
    assert [dict(each.outcome_rewards) for each in proposers.episodes] == [
        pytest.approx({"solvability": 0.8125, "diversity": 0.5, "length": 0, "format": 0.1}),
        pytest.approx({"solvability": 0, "diversity": 0.25, "length": 0, "format": 0.1}),
        {},
    ]
    assert [each.reward for each in solvers.episodes] == [1.1] * 3 + [0.1] + [0] * 4 + [1.1] * 8
    assert [np.sign(each.advantages[0]) for each in proposers.episodes] == [1, -1, -1]
    assert [np.sign(each.advantages[0]) for each in solvers.episodes] == [1] * 3 + [-1] * 5 + [0] * 8
    assert training.draw()[0].task["pool"] == ("What is 1 + 1?", "Go north.")


def test_opensir_caps_the_reward_for_length_and_looks_only_at_the_nearest_problems():
    training = opensir(lambda *_: "")
    training.run._tasks["0"] = Task("0", "", {"pool": ("north",) * 4 + ("east",) * 9})
    notes = {"problem": "north", "attempts": 8, "solve_rate": 0.5}
    for tokens, length in [(250, 0.25), (3000, 1)]:
        posed = replace(scored(0), seat="proposer", notes=notes | {"solution_tokens": tokens})
        [paid] = training.methods.score([tree([posed])])
        assert paid.episodes[0].reward == pytest.approx(0.25 + (1 - 4 / 5) / 2 + length + 0.1)


def test_opensir_makes_a_proposal_an_error_if_no_attempt_at_it_could_be_played():
    def policy(messages, tools):
        if "earlier problem" not in messages[-1].content:
            raise agentgym.InfrastructureError("The server is away.")
        return "<problem>Go north.</problem>"

    [played] = opensir(policy, sampler={"samples": 1, "attempts": 2}).step()
    assert [each.error is not None for each in played.episodes] == [True] * 3


@pytest.mark.slow
def test_code_a1_replays_a_failed_test_until_it_has_been_passed_as_often(sandboxed):
    says = {"coder": "def f(x): return 2 * abs(x)", "tester": "assert f(-1) == -2\nassert f(1) == 2"}

    def policy(messages, tools):
        return says["tester" if "their code" in messages[-1].content else "coder"]

    env = {"data": [DOUBLING], "heldout": 0, "tests": 2, "players": {"tester": "policy"}}
    training = ScriptedTraining(policy, preset="code-a1", env=env, tasks_per_step=1, sampler={"samples": 2})

    def rewards():
        return [seat.episodes[0].reward for seat in training.step()[0].by_seat()]

    assert rewards() == [0.5, 0.75]
    assert training.methods.state() == {"task_sampler": {"0": {"assert f(-1) == -2": 2}}}
    says["tester"] = "assert f(1) == 2\nassert f(2) == 4"  # without the book, the faulty code would now earn 1
    assert rewards() == [0.5, 0.5]
    says["coder"] = "def f(x): return 2 * x"
    assert rewards() == [1, 0.75]
    assert training.methods.state() == {"task_sampler": {"0": {"assert f(-1) == -2": 2}}}
    rewards()
    assert training.methods.state() == {"task_sampler": {}}


def test_code_a1_replays_the_most_failed_tests_of_a_bounded_book():
    sampler = methods(task_sampler={"name": "code_a1", "replayed": 2, "book_size": 3}).task_sampler
    [turn] = scored(0).turns
    games = [
        Episode(None, (replace(turn, notes={"tests": dict.fromkeys(tests, False)}),)) for tests in ("abcd", "cd", "d")
    ]
    sampler.needs.observe([tree(games)])
    assert sampler.call.state == {"0": {"d": 3, "c": 2, "a": 1}}
    assert sampler.call([Task("0")], 1, 1, 0)[0]["replayed_tests"] == ["d", "c"]


@pytest.mark.parametrize(
    ("keys", "remedy"),
    [
        ({"preset": "absolute-zero", "tasks_per_step": 6}, "Set tasks_per_step to 12"),
        ({"preset": "absolute-zero"}, "Set env=ProgramPuzzles-v0"),
        ({"task_sampler": "absolute_zero"}, 'lacks its rewards. Use preset="absolute-zero"'),
        ({"sampler": "pose_and_solve"}, 'lacks its task_sampler. Use preset="opensir"'),
        ({"preset": "opensir"}, "embedder"),
        ({"preset": "opensir", "models.embedder": "not/loaded", "sampler.attempts": 1}, "Raise sampler.attempts"),
        ({"task_sampler": "code_a1"}, "Set env=CodeDuel-v0"),
        ({"preset": "magrpo", "sampler.samples": 1}, "Sample more"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused_at_the_start(keys, remedy, tiny_model, tmp_path):
    with pytest.raises(ConfigError, match=remedy):
        agentgym.train({"model": tiny_model, "env": "GuessNumber-v1"}, keys, out=tmp_path / "run", progress=False)
