"""`TeamSum-v0`, `ProgramPuzzles-v0` and `CodeDuel-v0`."""

from contextlib import closing

import pytest

import agentgym
from agentgym import Task
from tests.support.preset_setups.self_play import DOUBLING


def test_a_partner_moves_without_seeing_the_other_s_card():
    def seen_by_second(card):
        env = agentgym.make("TeamSum-v0", opponent="policy")
        env.reset(seed=0)
        return env.step(card)[0]

    assert len({seen_by_second(str(card)) for card in range(1, 10)}) == 1


def test_every_seat_is_paid_for_each_round_and_both_win_together():
    [missed] = agentgym.collect("TeamSum-v0", lambda *_: "pass", limit=1, env_options={"opponent": "policy"})
    assert [[turn.reward for turn in each.turns] for each in missed.episodes] == [[-0.5, -0.5]] * 2
    for won in agentgym.collect("TeamSum-v0", "oracle", limit=10, env_options={"opponent": "policy"}):
        assert [(each.success, each.reward, len(each.turns)) for each in won.episodes] == [(True, 1, 1)] * 2


SQUARES = {
    "program": "def f(x): return x * x",
    "inputs": ["2", "0", "3", "5"],
    "outputs": ["4", "0", "9", "25"],
    "hint": "",
}


def graded(role, kind, reply):
    with closing(agentgym.make("ProgramPuzzles-v0", call_seconds=0.2)) as env:
        env.tasks = [Task("0", "", {"role": role, "kind": kind, "puzzle": SQUARES, "references": [SQUARES]})]
        prompt, _ = env.reset(seed=0)
        assert "25" not in prompt
        info = env.step(reply)[4]
    return info["success"], info["turn_notes"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "answer", "success", "well_formed"),
    [
        ("deduction", "4", True, True),
        ("deduction", "'4'", False, True),
        ("deduction", "2 * 2", False, False),
        ("abduction", "-2", True, True),
        ("abduction", "3", False, True),
        ("abduction", "1) or (4", False, False),
        ("induction", "def f(n):\n    return n ** 2", True, True),
        ("induction", "def f(n):\n    return 2 * n", False, True),
    ],
)
def test_an_answer_is_checked_by_running_it(kind, answer, success, well_formed, sandboxed):
    assert graded("solve", kind, f"<answer>{answer}</answer>") == (success, {"well_formed": well_formed})


@pytest.mark.slow
@pytest.mark.parametrize(
    "body", ["return hash('a')", "import random; return 1", "return x / 0", "print(x)", "while True: pass", "return f"]
)
def test_a_proposal_must_return_the_same_plain_value_every_time(body, sandboxed):
    proposal = f"<program>def f(x):\n    {body}</program><input>1</input>"
    assert graded("propose", "deduction", proposal) == (False, {"well_formed": False})


@pytest.mark.slow
def test_running_the_program_gives_the_outputs_of_proposed_examples(sandboxed):
    inputs = "<input>1</input><input> 1</input><input>4</input><input>x = 6</input>"
    assert not graded("propose", "induction", inputs)[0]  # only three are different
    _, notes = graded("propose", "induction", f"{inputs}<input>7</input><hint>Areas.</hint>")
    assert (notes["puzzle"]["outputs"], notes["puzzle"]["hint"]) == (["1", "16", "36", "49"], "Areas.")


FAULTY = "def f(x): return 2 * abs(x)"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "tests", "payoffs", "winners"),
    [
        # Two of four are valid, and one of those fails: valid is 2 / 4, and attack 1 / 4.
        (FAULTY, ["f(1) == 2", "f(-1) == -2", "f(3) == 7"], [0.5, 0.375], [False, True]),
        # A repeated call, a comparison that is no literal, and two wrong values leave no credit for validity.
        (FAULTY, ["f(1) == 2", "f( 1 ) == 2", "f(2) == f(2)", "f(3) == 7", "f(4) == 7"], [1, 0], [True, False]),
        (FAULTY, ["f(3) == 7"], [0, 0], [False, False]),
        ("def f(x): return x\nraise ValueError", ["f(1) == 2"], [0, 0], [False, False]),
    ],
)
def test_the_coder_and_the_tester_are_paid_by_the_valid_tests(code, tests, payoffs, winners, sandboxed):
    replies = iter([code, "\n".join(f"assert {test}" for test in tests)])
    options = {"data": [DOUBLING], "heldout": 0, "tests": 4, "opponent": "policy"}
    [game] = agentgym.collect("CodeDuel-v0", lambda *_: next(replies), tasks="train", env_options=options)
    assert [each.reward for each in game.episodes] == payoffs
    assert [each.success for each in game.episodes] == winners


def test_a_duel_needs_reference_functions(sandboxed):
    with pytest.raises(agentgym.ConfigError, match="reference function"):
        agentgym.make("CodeDuel-v0", data=[{"prompt": "Echo.", "tests": [{"input": "1", "output": "1"}]}], heldout=0)
