from dataclasses import replace

import numpy as np
import pytest

from agentgym import ConfigError
from agentgym.methods import BUILT_IN
from agentgym.methods.advantages.grpo import GRPO
from agentgym.methods.advantages.turn_grpo import turn_grpo
from agentgym.trainers.credit import CreditAssignment
from agentgym.trainers.scoring import Scoring
from tests.support.trees import credit, methods, scored, steps, tree, with_turns

# These do not compare an episode with its group.
WITHOUT_A_BASELINE = ("w_reinforce", "gae", "distill", "imitate", "raft", "zero", "spiral")
# These load only beside another part of their method.
WITH_A_PARTNER = ("prime", "oreal", "clipo", "oreo_targets", "mended_prefix", "re_schedule", "lets", "mrt")
# These read turn scores, named rewards or tokens that the episodes here do not have.
NEED_MORE = ("prorag", "rlanything", "prof", "vppo", "faithrl", "grpo_vps", "blockwise", "t_spmo", "reveal", "cm2")
WITH_A_BASELINE = {
    name: methods(advantage=name).assign_credit.advantage
    for name in BUILT_IN["advantage"]
    if name not in WITHOUT_A_BASELINE + WITH_A_PARTNER + NEED_MORE
}
every_estimator = pytest.mark.parametrize("estimator", WITH_A_BASELINE.values(), ids=WITH_A_BASELINE)


def advantages(estimator, episodes, rewards=(), filters=()):
    [result] = CreditAssignment(estimator, filters)(Scoring(rewards)([tree(episodes)]))
    return [episode.advantages for episode in result.episodes]


def flat(found):
    return [None if own is None else np.ravel(own).tolist() for own in found]


def by_name(episodes, **advantage):
    return flat(advantages(methods(advantage=advantage).assign_credit.advantage, episodes))


@every_estimator
@pytest.mark.parametrize("rewards", [[np.float32(0.7)] * 7, [9.9] * 8, [0.3]])
def test_equal_rewards_and_lone_episodes_get_exactly_zero(estimator, rewards):
    assert flat(advantages(estimator, map(scored, rewards))) == [[0.0]] * len(rewards)


@every_estimator
def test_failed_episodes_enter_no_baseline(estimator):
    assert flat(advantages(estimator, map(scored, [1, None, None]))) == [[0.0], None, None]
    assert flat(advantages(estimator, map(scored, [1, None, 1]))) == [[0.0], None, [0.0]]
    assert advantages(estimator, map(scored, [None, None])) == [None, None]


@every_estimator
def test_an_episode_with_no_turn_has_nothing_to_credit(estimator):
    silent = replace(scored(0), turns=(), ending="token_limit")
    assert advantages(estimator, [silent, silent]) == [(), ()]
    [nothing, winner, loser] = flat(advantages(estimator, [silent, steps([1], said="a"), steps([0], said="b")]))
    assert (nothing, winner > [0], loser < [0]) == ([], True, True)


def test_turnwise_compares_by_turn_among_the_episodes_that_get_there():
    assert by_name(map(steps, [[1, 0], [0, 2], [2, 1]]), name="turnwise") == [[0, -1], [-1, 1], [1, 0]]
    assert by_name(map(steps, [[1], [0, 2], [2, 1, 7]]), name="turnwise") == [[0], [-1, 0.5], [1, -0.5, 0]]


def test_salt_averages_over_steps_with_the_same_recent_history():
    # Leave-one-out turns these rewards into 1, -0.5 and -0.5.
    episodes = [steps([0, reward], said=path) for reward, path in zip([1, 0, 0], ["ab", "ac", "dc"], strict=True)]
    found = by_name(episodes, name="salt", history=1, base="rloo")
    np.testing.assert_allclose(found, [[0.25, 1], [0.25, -0.5], [-0.5, -0.5]])
    episodes = [steps([0, 0, 1], said="axy"), steps([0, 0, 0], said="bxy")]
    assert by_name(episodes, name="salt", history=1, base="rloo") == [[1, 1, 0], [-1, -1, 0]]
    assert by_name(episodes, name="salt", history=2, base="rloo") == [[1, 1, 1], [-1, -1, -1]]
    episodes = [steps([0, 1], ["", "left"], "ab"), steps([0, 0], ["", "right"], "ab")]
    assert by_name(episodes, name="salt", base={"name": "rloo"}) == [[1, 1], [-1, -1]]


def test_gigpo_does_not_divide_a_penalty_by_the_deviation_of_a_flat_pool():
    episodes = [steps([0, 0], ["a", "b"], invalid=[0, 1]), steps([0, 0], ["a", "b"])]
    found = by_name(episodes, name="gigpo", episode_stats="per_trajectory", eps=1e-12)
    np.testing.assert_allclose(found, [[0, -(0.5**0.5)], [0, 0.5**0.5]])


def test_some_estimators_leave_episodes_out():
    episodes = [steps([0.1, 1]), steps([0.1, 0])]
    assert by_name(episodes, name="w_reinforce") == [[0.1, 0.1], [-1, -1]]
    assert by_name(episodes, name="w_reinforce", keep="negative") == [None, [-1, -1]]
    assert by_name(episodes, name="w_reinforce", keep="positive", positive_weight=1) == [[1, 1], None]
    assert by_name(map(scored, [0, 1, 2]), name="rloo", drop_below=0.01) == [[-1.5], None, [1.5]]


@pytest.mark.parametrize("winner", range(6))
def test_treerl_trains_on_some_leaves_with_a_success_among_them(winner):
    found = by_name([steps([float(index == winner)]) for index in range(6)], name="treerl", leaves=2)
    assert found[winner] == pytest.approx([2])  # value 1 over the root's 0, and that rise again
    assert [own for own in found if own and own != found[winner]] == [pytest.approx([-0.4])]


def test_the_gate_keeps_turn_rewards_only_with_a_good_enough_outcome():
    [shaped] = credit(methods(rewards={"gated": {"threshold": 0.5}}), [tree(steps([0.25, o]) for o in (1, 0.5, 0.4))])
    assert [episode.reward for episode in shaped.episodes] == [1.25, 0.75, 0.4]
    rewards = {"overlong": {"max_len": 4, "buffer_len": 4}, "gated": {}}
    assert credit(methods(rewards=rewards), [tree([steps([0.25, 1])])])[0].episodes[0].reward == 1.25 - 2 / 4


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

    [(winner,), (loser,)] = advantages(GRPO(), map(scored, [1, 0]), rewards=[flip], filters=[varied])
    assert winner < 0 < loser
    assert advantages(GRPO(), map(scored, [1, 1]), filters=[varied]) == [None, None]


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
