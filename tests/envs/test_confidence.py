"""The last turn that asks how sure the agent is."""

import pytest

import agentgym
from agentgym import ToolCall


def answered(city):
    env = agentgym.make("Confidence-v0")
    env.reset(seed=0)
    return env, env.step(ToolCall("answer", {"city": city}))


def test_the_question_does_not_show_the_result():
    assert answered("London")[1][0] == answered("Rome")[1][0]
    seen = []
    for solve in (True, False):
        env = agentgym.make("Confidence-v0", inner="GuessNumber-v1")
        env.reset(seed=0)
        first = env.random_action(env.np_random)
        while "How likely" not in (observation := env.step(env.oracle() if solve else first)[0]):
            pass
        seen.append((observation, env.step("1")[4]["success"]))
    assert seen == [(seen[0][0], True), (seen[0][0], False)]


@pytest.mark.parametrize(
    ("city", "reply", "calibration"),
    [
        ("London", "0.75", -0.0625),
        ("Rome", "75%", -0.5625),
        ("Rome", "0", 0),
        ("Rome", "0 or 1", -1),
        ("London", "2", -1),
    ],
)
def test_the_confidence_earns_minus_its_squared_error(city, reply, calibration):
    env, _ = answered(city)
    env.fork().step("0.5")
    _, reward, terminated, _, info = env.step(reply)
    assert (info["outcome_rewards"]["calibration"], terminated) == (calibration, True)
    assert (reward, info["success"]) == ((city == "London") + calibration, city == "London")
