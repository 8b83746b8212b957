import pytest

import agentgym
from agentgym import ConfigError
from agentgym.envs.reveal.cases import cases_in, single_tests
from tests.support.sandbox_setup import play, verdict
from tests.support.trees import credit, methods, tree

ABSOLUTE = {
    "id": "absolute",
    "prompt": "The distance from 0.",
    "code": "def f(x): return abs(x)",
    "test_list": ["assert f(1) == 1", "assert f(0) == 0", "assert f(-7311) == 7311", "assert f(-4) == 4"],
}


def block(*lines):
    return "\n".join(["```python", *lines, "```"])


HALF_RIGHT = block("def f(x): return x")
RIGHT = block("def f(x): return max(x, -x)")
ONE_WRONG = block("assert f(2) == 2", "assert f(-2) == 2", "assert f(3) == 3", "assert f(5) == -5")
EASY = block("assert f(2) == 2")


def reveal(*actions, split="train", **options):
    return play("ReVeal-v0", *actions, task="absolute", data=[ABSOLUTE | {"split": split}], **options)


def reply(episode, turn):
    return episode.turns[turn].observation.messages[0].content


def test_only_distinct_tests_made_of_literals_count():
    code = "assert f(1) == 1\nassert f( 0x1 ) == 2\nassert f(2) == f(2)\nassert f(g()) == 1\nassert len([]) == 0\n"
    code += "assert True\nassert f(x=[1]) == {'a': -1}\nassert f(3) =="
    assert cases_in(code, ["f"]) == [("f(1)", "1"), ("f(x=[1])", "{'a': -1}")]


def test_hidden_tests_are_cut_up_with_what_they_need():
    tests = "def check(g):\n    x = 1\n    assert True\n    assert g(x)\n    assert g(2)\ncheck(f)"
    beginning = "def check(g):\n    x = 1\n    assert True\n"
    assert single_tests(tests) == (f"{beginning}    assert g(x)\ncheck(f)", f"{beginning}    assert g(2)\ncheck(f)")


@pytest.mark.slow
@pytest.mark.usefixtures("sandboxed")
class TestEpisodes:
    def test_tests_that_find_the_fault_are_credited_with_the_repair(self):
        repaired = reveal(HALF_RIGHT, ONE_WRONG, RIGHT, EASY)
        assert [dict(turn.notes) for turn in repaired.turns] == [
            {"generation": 2.5},
            {"verification": 0.75},
            {"generation": 2.5},
            {"verification": pytest.approx(1 / 3)},
        ]
        assert (verdict(repaired), repaired.success) == (6, True)
        assert "Failed: f(-2) should be 2, and got -2." in reply(repaired, 1)
        assert "f(5)" not in reply(repaired, 1)
        assert "7311" not in str(repaired.messages())

        content = reveal(HALF_RIGHT, EASY)
        assert (verdict(content), content.success, len(content.turns)) == (3.5, False, 2)
        [credited] = credit(methods(advantage="reveal"), [tree([repaired, content])])
        gaps = [6 + 2.5 - (3.5 + 2.5), 6 + 0.75 + 2.5 - (3.5 + 1 / 3), 0, 0]
        assert credited.episodes[0].advantages == pytest.approx([gap / 2 for gap in gaps])

    def test_on_a_heldout_task_the_reference_filters_nothing(self):
        episode = reveal(RIGHT, ONE_WRONG, RIGHT, EASY, split="heldout")
        assert "Failed: f(5) should be -5, and got 5." in reply(episode, 1)

    def test_what_the_agent_reads_does_not_depend_on_the_hidden_tests(self):
        right, wrong = reveal(RIGHT, EASY), reveal(HALF_RIGHT, EASY)
        assert reply(right, 0) == reply(wrong, 0)
        assert len(right.turns) == len(wrong.turns)

    def test_a_reply_with_no_block_costs_the_format_reward_and_keeps_the_program(self):
        episode = reveal(RIGHT, "It works.", "The same.", "Yes.", rounds=2)
        assert [sum(turn.notes.values()) for turn in episode.turns] == [5, 0, 0, 0]
        assert (verdict(episode), episode.success) == (4, True)

    def test_errors_and_endless_loops_are_shown_test_by_test(self):
        program = block("def f(x):", "    print('[true, 1]')", "    while x == 2: pass", "    return 9 // (x - 3)")
        tests = block("assert f(2) == 2", "assert f(3) == 3", "assert f(6) == 6")
        lines = reply(reveal(program, tests, RIGHT, EASY, grade_time_limit=2), 1).splitlines()
        assert "ran out of time" in lines[0]
        assert "raised ZeroDivisionError" in lines[1]
        assert "got 3" in lines[2]

    @pytest.mark.parametrize(
        ("row", "message"),
        [
            ({"prompt": "?", "tests": [{"input": "1", "output": "1"}]}, "reads stdin"),
            ({"prompt": "def f():", "entry_point": "f", "test": "assert f()"}, "no reference solution"),
        ],
    )
    def test_problems_that_cannot_be_verified_are_refused(self, row, message):
        with pytest.raises(ConfigError, match=message):
            agentgym.make("ReVeal-v0", data=[row])
