"""Turns that a sampler writes or begins for the agent, and episodes that it keeps out of training."""

import asyncio
from dataclasses import replace

import pytest

import agentgym
from agentgym.agents.model_agent import ModelAgent
from agentgym.agents.scripted import function_agent
from agentgym.chat.chat import Chat
from agentgym.core.tree_files import tree_line
from agentgym.learner.rows import episode_row
from agentgym.rollout.collector import Collector
from agentgym.rollout.metrics import summarise
from agentgym.rollout.settings import RolloutSettings
from tests.support import models, trees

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


def test_only_the_rest_of_a_begun_reply_is_sampled_and_trained(tmp_path):
    async def take_turn(attempt):
        return await attempt.step(await attempt.complete("one "))

    async def sampler(runner):
        return [await runner.run("0", take_turn=take_turn, preface="Lorem")]

    policy = models.ScriptedPolicy(TOKENIZER, "two" + END, "six" + END)
    agent = ModelAgent(Chat(TOKENIZER), policy)
    [tree] = asyncio.run(Collector(PaysEachTurn, agent, sampler, RolloutSettings()).collect(["0"]))
    (tmp_path / "trees.jsonl").write_text(tree_line(tree))
    [episode] = next(iter(agentgym.read_trees(tmp_path / "trees.jsonl"))).episodes
    asked = TOKENIZER.decode(policy.requests[0].tokens)
    assert asked.startswith("<|im_start|>system\nLorem<|im_end|>")
    assert asked.endswith("assistant\none ")
    assert episode.turns[0].observation.messages[0].content == "heard one two"
    row = episode_row(replace(episode, advantages=(1.0, 1.0)), observations=False)
    assert TOKENIZER.decode(row.tokens) == f"two{END}six{END}"
    assert row.old_logprobs == [-0.5] * 8
    assert summarise([tree])["tokens/sampled"] == 8
    assert episode.guided


@pytest.mark.parametrize(("set_aside", "mean"), [("baseline", 2.0), ("unused", 0.5)])
def test_an_episode_that_is_set_aside_is_counted_and_never_trained(set_aside, mean):
    group = trees.tree([replace(trees.scored(5), set_aside=set_aside), trees.scored(0), trees.scored(1)])
    [credited] = trees.credit(trees.methods(advantage="dr_grpo"), [group])
    assert [episode.advantages for episode in credited.episodes] == [None, (-mean,), (1 - mean,)]
    assert summarise([credited])["reward"] == 2
