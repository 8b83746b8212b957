from dataclasses import replace

import numpy as np
import pytest
from trees import scored, tree, with_turns

from agentgym import ConfigError
from agentgym.credit.advantages import ADVANTAGES, grpo, turn_grpo
from agentgym.credit.assign import CreditAssignment

every_estimator = pytest.mark.parametrize("estimator", ADVANTAGES.values())


def advantages(estimator, episodes, **plugins):
    [result] = CreditAssignment(estimator, **plugins)([tree(episodes)])
    return [episode.advantages for episode in result.episodes]


@every_estimator
@pytest.mark.parametrize("rewards", [[np.float32(0.7)] * 7, [9.9] * 8, [0.3]])
def test_equal_rewards_and_lone_episodes_get_exactly_zero(estimator, rewards):
    assert advantages(estimator, map(scored, rewards)) == [(0.0,)] * len(rewards)


@every_estimator
def test_failed_episodes_enter_no_baseline(estimator):
    assert advantages(estimator, map(scored, [1, None, None])) == [(0.0,), None, None]
    assert advantages(estimator, map(scored, [1, None, 1])) == [(0.0,), None, (0.0,)]
    assert advantages(estimator, map(scored, [None, None])) == [None, None]


def test_turn_level_credit_goes_to_the_turn_that_earned_it_and_those_before():
    # In a pair, any difference is +-1/sqrt(2). Rewards to go: [1, 0] against [1, 1].
    early = with_turns(1, [(1, True), (0, True), (None, False)])
    late = with_turns(1, [(0, True), (1, True), (None, False)])
    z = 0.5**0.5
    np.testing.assert_allclose(turn_grpo([tree([early, late])], eps=0), [[[0, -z, 0], [0, z, 0]]])
    np.testing.assert_allclose(turn_grpo([tree([early, late])], eps=0, gamma=0), [[[z, -z, 0], [-z, z, 0]]])


def test_turn_level_credit_counts_a_turn_never_reached_as_no_reward():
    short = with_turns(1, [(0, True), (None, False)])
    long = with_turns(0, [(0, True), (1, True), (None, False)])
    z = 0.5**0.5
    [[first, second]] = turn_grpo([tree([short, long])], eps=0, turn_coef=0.5)
    assert first == pytest.approx([z - z / 2, z])
    assert second == pytest.approx([-z + z / 2, -z + z / 2, -z])


def test_rewards_are_shaped_and_groups_filtered_before_advantages():
    def flip(episode):
        return replace(episode, outcome_rewards={"outcome": -episode.outcome})

    def varied(trees):
        return [len({episode.reward for episode in t.episodes}) > 1 for t in trees]

    [(winner,), (loser,)] = advantages(grpo, map(scored, [1, 0]), rewards=[flip], filters=[varied])
    assert winner < 0 < loser
    assert advantages(grpo, map(scored, [1, 1]), filters=[varied]) == [None, None]


def test_an_advantage_may_be_given_for_each_token():
    assert advantages(lambda trees: [[[[0.25]]]], [scored(1)]) == [((0.25,),)]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([], "1 trees"),
        ([[1, 2]], "1 episodes"),
        ([[[1, 2]]], "1 turns"),
        ([[[[1, 2]]]], "1 tokens"),
        ([[np.nan]], "nan"),
    ],
)
def test_a_misshapen_advantage_is_refused(result, message):
    with pytest.raises(ConfigError, match=message):
        advantages(lambda trees: result, [scored(1)])
