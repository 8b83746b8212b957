from dataclasses import replace

import numpy as np
import pytest

from agentgym import ConfigError, Episode
from agentgym.methods.advantages.reveal import ReVeal
from agentgym.seams import Tokens
from tests.support.trees import credit, methods, prompt, scored, tree, with_turns


def rounds(outcome, *scores):
    """The scores are those of a program, its tests, the next program, and so on."""
    episode = with_turns(outcome, [(None, True)] * len(scores))
    names = ["generation", "verification"] * len(scores)
    turns = [replace(turn, notes={names[n]: scores[n]}) for n, turn in enumerate(episode.turns)]
    return replace(episode, turns=tuple(turns))


def advantages(episodes, **tables):
    [credited] = credit(methods(**tables), [tree(episodes)])
    return [episode.advantages for episode in credited.episodes]


def test_reveal_tells_apart_the_turns_of_episodes_that_end_alike():
    group = [rounds(6, 5, 0.0, 0, 1.0), rounds(6, 1, 1.0, 4, 0.5)]  # returns 11, 6, 6, 7 and 7, 11, 10, 6.5
    assert not any(any(own or ()) for own in advantages(group, advantage="grpo"))
    assert advantages(group, advantage="reveal") == [(2, -2.5, -2, 0.25), (-2, 2.5, 2, -0.25)]


def test_reveal_skips_summaries_and_episodes_with_no_turn():
    plain = rounds(6, 5, 1.0)
    summary = replace(plain.turns[0], notes={}, summary=True)
    summarised = replace(plain, turns=(plain.turns[0], summary, plain.turns[1]))
    group = [summarised, rounds(6, 5, 0.0), Episode(prompt(), (), ending="token_limit")]
    assert ReVeal()([tree(group)]) == [[[0, 0.5, 0.5], [0, -0.5], []]]


def test_the_reveal_preset_subtracts_a_critic_that_learns_the_returns():
    episode = rounds(3.5, 5, 0.5, -2.5, 1.0)
    [returns] = advantages([episode], preset="reveal")
    assert returns == (8.5, 1.5, 1, 4.5)
    tokens = Tokens(np.array(returns), np.zeros(4), np.zeros(4), episode, [episode], values=np.full((4, 1), 2.0))
    [estimate] = ReVeal(critic=True).needs.refine_step([tokens])
    assert estimate.advantages.tolist() == [6.5, -0.5, -1, 2.5]
    assert estimate.returns.tolist() == [8.5, 1.5, 1, 4.5]


def test_reveal_refuses_a_missing_critic_and_another_environment():
    with pytest.raises(ConfigError, match="there is no critic"):
        methods(advantage={"name": "reveal", "critic": True})
    with pytest.raises(ConfigError, match="Set env=ReVeal-v0"):
        advantages([scored(1), scored(0)], advantage="reveal")
