"""`Checklist-v0`: what a checklist pays, when it ends an episode, and where a tool's result comes from."""

import re

import pytest

import agentgym
from agentgym import ConfigError, InfrastructureError, ToolCall

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
ROW = {
    "prompt": "Is it warm in Oslo?",
    "tools": [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}],
    "requests": [
        {
            "calls": [{"name": "weather", "arguments": {"city": "Oslo"}, "result": {"degrees": 3}}],
            "checklist": [
                {"id": "looked", "question": "degrees", "weight": 0.25, "required": True},
                {"id": "told", "question": "cold", "weight": 0.75, "depends_on": ["looked"]},
            ],
        },
        {"user": "Thanks.", "checklist": [{"id": "polite", "question": "welcome"}]},
    ],
}
OSLO = ToolCall("weather", {"city": "Oslo"})


def finds_the_word(messages, tools):
    dialogue, questions = messages[1].content.split("</dialogue>")
    words = re.findall(r"<question_(\d+)>\n(.*)", questions)
    return "\n".join(f"{number}: {'Yes' if word in dialogue else 'No'}" for number, word in reversed(words))


def play(*actions, row=ROW, **options):
    env = agentgym.make("Checklist-v0", data=[row], heldout=0, **{"judge": finds_the_word} | options)
    env.reset(seed=0)
    return [env.step(action) for action in actions]


def test_an_item_pays_once_and_the_total_is_the_mean_over_the_users_messages():
    steps = play(OSLO, OSLO, "It is cold.", "You are welcome.")
    assert [step[1] for step in steps] == [0.125, 0, 0.375, 0.5]
    assert [step[0] for step in steps] == ['{"degrees": 3}', '{"degrees": 3}', "Thanks.", ""]
    opened = [step[4]["turn_notes"]["checklist"]["open"] for step in steps]
    assert opened == [{"looked": 0.25}, {"told": 0.75}, {"told": 0.75}, {"polite": 1}]
    assert steps[-1][4]["success"]


def test_only_a_missed_item_that_is_required_ends_the_episode():
    [(_, reward, ended, _, info)] = play("It is cold.")
    assert (reward, ended, info["success"]) == (0.375, True, False)
    steps = play(OSLO, "No idea.", "You are welcome.")
    assert (sum(step[1] for step in steps), steps[-1][4]["success"]) == (0.625, False)
    assert [step[3] for step in play(OSLO, OSLO, max_steps=2)] == [False, True]


def test_only_a_new_call_that_fits_its_schema_reaches_the_simulator():
    calls = [OSLO, *(ToolCall("weather", each) for each in [{"city": "Rome"}, {"city": 3}, {}]), ToolCall("rain")]
    [step] = play(calls, simulator=lambda messages, tools: f"invented {'Rome' in messages[1].content}")
    results = step[4]["messages"]
    assert [each["body"] for each in results[:2]] == ['{"degrees": 3}', "invented True"]
    assert [each["error"] for each in results] == [None, None, "arguments", "arguments", "unknown_tool"]


@pytest.mark.parametrize("reply", ["1: yes", "1: yes\n1: no", "Fine."])
def test_a_judge_that_does_not_answer_every_question_is_an_error(reply):
    with pytest.raises(InfrastructureError, match="2 answers"):
        play(OSLO, judge=lambda messages, tools: reply)


def test_a_task_that_cannot_be_graded_is_refused():
    with pytest.raises(ConfigError, match="Set judge"):
        play(judge=None)
    with pytest.raises(ConfigError, match="only on other items"):
        play(row=ROW | {"requests": [{"checklist": [{"id": "a", "question": "?", "depends_on": ["b"]}]}]})
