import pytest

import agentgym
from agentgym import ToolCall

ENV = "my_project:MyProject-v0"
TASK = {
    "prompt": "Move all of Ada's money to Ben.",
    "source": "Ada",
    "target": "Ben",
    "balances": {"Ada": 40, "Ben": 15, "Cleo": 70},
}


@pytest.fixture
def env():
    with agentgym.make(ENV, data=[TASK], heldout=0) as env:
        env.reset(seed=0)
        yield env


def test_the_environment_passes_its_check():
    report = agentgym.check(ENV, episodes=1, strict=True)
    assert report.passed, str(report)


def transfer(source, target, amount):
    return ToolCall("transfer", {"source": source, "target": target, "amount": amount})


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        pytest.param([transfer("Ada", "Ben", 40)], 1, id="all the money"),
        pytest.param([transfer("Ada", "Ben", 30), transfer("Ada", "Ben", 10)], 1, id="in two parts"),
        pytest.param([], 0, id="words alone"),
        pytest.param([transfer("Ada", "Ben", 39)], 0, id="too little"),
        pytest.param([transfer("Ada", "Ben", 40), transfer("Cleo", "Ben", 1)], 0, id="another account too"),
    ],
)
def test_the_reward(env, calls, expected):
    for call in calls:
        env.step(call)
    _, reward, *_ = env.step("Done.")
    assert reward == expected


def test_an_account_cannot_be_overdrawn(env):
    observation, *_ = env.step(transfer("Ada", "Ben", 41))
    assert "no more than Ada has" in observation
    assert env.balances == {"Ada": 40, "Ben": 15, "Cleo": 70}
