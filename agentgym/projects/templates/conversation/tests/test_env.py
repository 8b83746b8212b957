import pytest

import agentgym
from agentgym import ToolCall

ENV = "my_project:MyProject-v0"
TASK = {"prompt": "I would like a table on Friday.", "name": "Ada", "people": 4, "day": "Friday"}


@pytest.fixture
def env():
    with agentgym.make(ENV, data=[TASK], heldout=0) as env:
        env.reset(seed=0)
        yield env


def test_the_environment_passes_its_check():
    report = agentgym.check(ENV, episodes=1, strict=True)
    assert report.passed, str(report)


def book(people):
    return ToolCall("book", {"name": "Ada", "people": people, "day": "Friday"})


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        pytest.param([book(4)], 1, id="the right booking"),
        pytest.param([], 0, id="words alone"),
        pytest.param([book(5)], 0, id="too many people"),
        pytest.param([book(5), book(4)], 0, id="two guesses"),
    ],
)
def test_the_reward(env, calls, expected):
    for call in calls:
        env.step(call)
    _, reward, terminated, *_ = env.step("Your table is booked.")
    assert terminated
    assert reward == expected


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("What is your name?", "My name is Ada."),
        ("Under what name should the table be booked?", "My name is Ada."),
        ("For how many, and on which day?", "We are 4 people. It is for Friday."),
        ("Good evening.", "Sorry, what do you need to know?"),
    ],
)
def test_the_customer_tells_only_what_is_asked(env, question, expected):
    observation, *_ = env.step(question)
    assert observation == expected
