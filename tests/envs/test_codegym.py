import pytest

import agentgym
from agentgym import ConfigError, ToolCall
from agentgym.envs.codegym.contract import Problem, accept, solution
from agentgym.envs.codegym.env import BUILT_IN


class Total(Problem):
    question = "What do the hidden numbers add up to?"
    sizes = (5, 10)

    def __init__(self, rng):
        self.numbers = [rng.randrange(1, 50) for _ in range(rng.randrange(*self.sizes))]
        self.total = 0

    def observe(self):
        return {"length": len(self.numbers), "total": self.total}

    @agentgym.tool
    def read(self, index: int) -> int:
        """The number at an index."""
        return self.numbers[index]

    @agentgym.tool
    def add(self, number: int) -> int:
        """Add to the total."""
        self.total += number
        if self.total < 0:
            raise ValueError("the total is negative")
        return self.total

    def answer(self):
        return sum(self.numbers)

    @staticmethod
    def solve(call):
        return [call("add", number=call("read", index=index)) for index in range(call("observe")["length"])][-1]


def names(env):
    return [tool["function"]["name"] for tool in env.tools]


def test_whole_families_are_held_out():
    def families(split, **options):
        return {task["family"] for task in agentgym.make("CodeGym-v0", **options).tasks.split(split)}

    assert families("heldout") == {"Brackets", "SpanningTree", "EditDistance"}
    assert families("train") == BUILT_IN.keys() - families("heldout")
    assert families("train", heldout="Knapsack") == BUILT_IN.keys() - {"Knapsack"}
    assert families("heldout", families="Brackets") == {"SpanningTree", "EditDistance"}


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_family_is_won_through_its_tools_and_not_by_a_constant(name):
    answers = accept(BUILT_IN[name])
    assert len(answers) >= 70
    assert max(map(list(answers.values()).count, answers.values())) < len(answers) / 4
    assert max(len(solution(BUILT_IN[name], number)) for number in answers) <= 50  # the default rollout.max_turns
    env = agentgym.make("CodeGym-v0")
    env.reset(seed=0, options={"task": f"{name}-{min(answers)}"})
    ended = False
    while not ended:
        observation, reward, ended, _, _ = env.step(env.oracle())
        assert not observation.startswith("Error")
    assert reward == 1


def test_a_call_that_fails_changes_nothing():
    env = agentgym.make("CodeGym-v0", families=[Total], heldout=[])
    env.reset(seed=0)
    assert env.step(ToolCall("add", {"number": 3}))[0] == "3"
    assert "the total is negative" in env.step(ToolCall("add", {"number": -10}))[0]
    assert env.step(ToolCall("add", {"number": 1}))[0] == "4"
    assert env.step(ToolCall("done", {"answer": env.task["answer"] + 1}))[1:3] == (0, True)


def test_an_episode_has_only_its_own_family_s_tools():
    env = agentgym.make("CodeGym-v0", families=[f"{__name__}:Total", "BinarySearch"])
    env.reset(seed=0, options={"task": "Total-0"})
    assert names(env) == ["observe", "done", "read", "add"]
    env.reset(seed=0, options={"task": "BinarySearch-0"})
    assert names(env) == ["observe", "done", "middle", "read"]
    assert 'no tool "add"' in env.step(ToolCall("add", {"number": 1}))[0]


def test_only_inputs_that_take_ten_calls_are_kept():
    family = type("Short", (Total,), {"sizes": (3, 5)})  # 8 or 10 calls
    assert 0 < len(accept(family)) < 100
    assert {len(solution(family, number)) for number in accept(family)} == {10}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"answer": lambda self: sum(self.numbers[:8])}, r"solve\(\) gives \d+ and answer\(\) gives"),
        ({"solve": staticmethod(lambda call: call("answer"))}, "fails on input 0"),
        ({"sizes": (1, 4)}, "takes 10 to 256 calls"),
        ({"sizes": (128, 129)}, "takes 10 to 256 calls"),
        ({"question": None}, "has no prompt"),
        (
            {
                "sizes": (9, 10),
                "solve": staticmethod(lambda call: sum(call("read", index=index) for index in range(9))),
            },
            "at least 4 tools",
        ),
    ],
)
def test_a_family_that_breaks_the_contract_is_refused(change, message):
    with pytest.raises(ConfigError, match=message):
        agentgym.make("CodeGym-v0", families=[type("Broken", (Total,), change)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"families": "Knapsak"}, 'Did you mean "Knapsack"'),
        ({"heldout": 0.1}, "list of whole families"),
        ({"families": "Knapsack", "heldout": "Knapsack"}, "List each once"),
    ],
)
def test_bad_families_are_named(options, message):
    with pytest.raises(ConfigError, match=message):
        agentgym.make("CodeGym-v0", **options)
