"""Turns that a sampler writes for the agent, and turns that are only context."""

import asyncio
from dataclasses import replace

import pytest

import agentgym
from agentgym.agents.model_agent import ModelAgent
from agentgym.agents.scripted import function_agent
from agentgym.chat.chat import Chat
from agentgym.learner.rows import episode_row
from agentgym.rollout.collector import Collector
from agentgym.rollout.metrics import summarise
from agentgym.rollout.settings import RolloutSettings
from tests.support import models

TOKENIZER = models.tokenizer("smollm2")
END = "<|im_end|>"


class PaysEachTurn(agentgym.Env):
    blocking = False
    turns = 0

    def step(self, action):
        self.turns += 1
        return f"heard {action}", 1.0, self.turns == 2, False, {}


def play(agent, given):
    async def take_turn(attempt):
        turn = await attempt.act() if attempt.turns else attempt.write("one", given=given)
        return await attempt.step(turn)

    async def sampler(runner):
        return [await runner.run("0", take_turn=take_turn)]

    [tree] = asyncio.run(Collector(PaysEachTurn, agent, sampler, RolloutSettings()).collect(["0"]))
    return tree


@pytest.mark.parametrize(("given", "trained", "reward"), [(False, f"one{END}two{END}", 2), (True, f"two{END}", 1)])
def test_a_written_turn_is_trained_and_paid_unless_it_is_given(given, trained, reward):
    tree = play(ModelAgent(Chat(TOKENIZER), models.ScriptedPolicy(TOKENIZER, "two" + END)), given)
    [episode] = tree.episodes
    assert f"one{END}" in TOKENIZER.decode(episode.turns[1].action.parent.context())
    row = episode_row(replace(episode, advantages=(1.0, 1.0)), observations=False)
    assert TOKENIZER.decode(row.tokens) == trained
    assert episode.reward == reward
    assert ("success_rate" in summarise([tree])) != given


def test_an_agent_without_tokens_sees_a_written_turn():
    [episode] = play(function_agent(lambda messages, tools: messages[-1].content), given=True).episodes
    assert [turn.action.text for turn in episode.turns] == ["one", "heard one"]
