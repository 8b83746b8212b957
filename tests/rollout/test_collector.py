import asyncio
import threading
import time
from collections import Counter

import pytest

import agentgym
from agentgym import ForkError, ToolEnv
from agentgym.agents.scripted import oracle_agent, random_agent
from agentgym.gym.registry import env_factory
from agentgym.methods.advantages.grpo import GRPO
from agentgym.methods.samplers.chain import ChainSampler
from agentgym.methods.samplers.tree import TreeSampler
from agentgym.methods.tasks.shuffled import shuffled
from agentgym.rollout.collector import Collector
from agentgym.rollout.metrics import summarise
from agentgym.rollout.settings import RolloutSettings
from agentgym.trainers.credit import CreditAssignment


class Ledger:
    """Counts what happens to the environments of one test."""

    def __init__(self):
        self.open, self.most_open, self.steps, self.forks = set(), 0, 0, 0

    def opened(self, env):
        self.open.add(env)
        self.most_open = max(self.most_open, len(self.open))
        return env


class Diary(agentgym.Env):
    """Each observation is every action so far, so that state which leaks between branches shows."""

    shared = ("ledger", "pause")
    blocking = False

    def __init__(self, ledger=None, turns=4, pause=None, **declared):
        self.ledger, self.turns, self.pause, self.said = ledger or Ledger(), turns, pause, []
        vars(self).update(declared)
        self.ledger.opened(self)

    async def areset(self, *, seed=None, options=None):
        return "Write.", (await super().areset(seed=seed, options=options))[1]

    async def astep(self, action):
        self.ledger.steps += 1
        if self.pause:
            await self.pause(self)
        self.said.append(action)
        done = len(self.said) == self.turns
        return " ".join(self.said), 1.0 if done else 0.25, done, False, {}

    async def afork(self):
        self.ledger.forks += 1
        return self.ledger.opened(await super().afork())

    async def aclose(self):
        await asyncio.sleep(0)
        self.ledger.open.discard(self)


def collector(make, sampler=None, **settings):
    return Collector(make, random_agent(), sampler or ChainSampler(1), RolloutSettings(**settings))


def ids(count):
    return [str(number) for number in range(count)]


def words(episode):
    return [turn.action.text for turn in episode.turns]


async def test_a_plain_environment_s_rewards_become_turn_rewards_and_an_outcome():
    [tree] = await collector(Diary, ChainSampler(3)).collect(["7"])
    assert (tree.task, len({episode.prompt for episode in tree.episodes})) == ("7", 1)
    assert len({tuple(words(episode)) for episode in tree.episodes}) == 3
    episode = tree.episodes[0]
    assert [turn.rewards for turn in episode.turns] == [{"turn": 0.25}] * 3 + [{}]
    assert (episode.outcome_rewards, episode.success, episode.ending) == ({"outcome": 1.0}, True, "terminated")


async def test_every_episode_moves_at_its_own_pace():
    others_done = asyncio.Event()

    async def pause(env):
        if env.task.id == "0":
            await others_done.wait()

    finished = []

    def on_tree(tree):
        finished.append(tree.task)
        if len(finished) == 9:
            others_done.set()

    collecting = collector(lambda: Diary(pause=pause), concurrency=2).collect(ids(10), on_tree=on_tree)
    assert [tree.task for tree in await asyncio.wait_for(collecting, 30)] == ids(10)
    assert finished[-1] == "0"


async def test_concurrency_is_bounded_and_used():
    ledger = Ledger()
    await collector(
        lambda: Diary(ledger, pause=lambda _: asyncio.sleep(0.005)), ChainSampler(4), concurrency=5
    ).collect(ids(10))
    assert (ledger.most_open, ledger.open) == (5, set())


async def test_limits_on_turns_and_time_are_failures_that_keep_their_turns():
    [tree] = await collector(Diary, TreeSampler(), max_turns=2).collect(["0"])
    assert {(len(e.turns), e.ending, e.success, e.reward) for e in tree.episodes} == {(2, "turn_limit", False, 0.5)}
    ledger = Ledger()
    slow = collector(lambda: Diary(ledger, pause=lambda env: asyncio.sleep(30 * len(env.said))), episode_timeout=0.3)
    [episode] = (await slow.collect(["0"]))[0].episodes
    assert (episode.ending, episode.error, episode.retries, len(episode.turns), ledger.open) == (
        "time_limit",
        None,
        0,
        2,
        set(),
    )


@pytest.mark.parametrize("steps", [1, 9, 25, 45, 60])
async def test_cancelling_closes_every_environment_and_fork(steps):
    ledger, reached = Ledger(), asyncio.Event()

    async def pause(env):
        if ledger.steps >= steps:
            reached.set()
            await asyncio.sleep(30)

    before = asyncio.all_tasks()
    running = asyncio.create_task(
        collector(lambda: Diary(ledger, pause=pause), TreeSampler(2, 3), concurrency=6).collect(ids(4))
    )
    await asyncio.wait_for(reached.wait(), 30)
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert (ledger.open, asyncio.all_tasks()) == (set(), before)


def test_a_grader_time_out_is_retried_then_left_out_and_counted():
    release, graded = threading.Event(), []

    def reward(answer, task):
        graded.append(answer)
        return 1 if answer != third else release.wait(30)

    def make():
        return ToolEnv(data=[{"prompt": "Go."}], reward=reward, reward_timeout=0.3)

    third = None
    third = words(agentgym.collect(make, "random", sampler={"samples": 3})[0].episodes[2])[0]
    trees = CreditAssignment(GRPO())(agentgym.collect(make, "random", sampler={"samples": 3}, retries=1))
    release.set()
    assert [episode.advantages for episode in trees[0].episodes] == [(0.0,), (0.0,), None]
    assert "reward_timeout" in trees[0].episodes[2].error
    assert graded.count(third) == 3  # once to learn the answer, then a try and a retry
    metrics = summarise(trees)
    assert [metrics[key] for key in ("errors", "retries", "success_rate", "reward")] == [1, 1, 1, 1]
    assert metrics["success_rate_with_errors"] == pytest.approx(2 / 3)


@pytest.mark.parametrize("fault", [OSError, SystemExit, TimeoutError])
async def test_a_passing_fault_is_retried_and_leaves_nothing_open(fault):
    ledger = Ledger()

    async def pause(env):
        if ledger.steps in (3, 13):
            raise fault("lost")

    [tree] = await collector(lambda: Diary(ledger, pause=pause), TreeSampler(1, 6)).collect(["0"])
    assert ([e.success for e in tree.episodes], sum(e.retries for e in tree.episodes), ledger.open) == (
        [True] * 7,
        2,
        set(),
    )


@pytest.mark.parametrize("declared", [{}, {"forkable": False, "replayable": True}])
async def test_branches_continue_from_the_state_of_their_prefix(declared):
    ledger = Ledger()
    trees = await collector(lambda: Diary(ledger, **declared), TreeSampler(trees=2, branches=2, rounds=2)).collect(
        ids(10)
    )
    for tree in trees:
        assert [episode.subtree for episode in tree.episodes] == [0] * 5 + [1] * 5
        for episode in tree.episodes:
            assert episode.turns[-1].observation.text == " ".join(words(episode))
            assert episode.turns[-1].observation.path() == list(episode.nodes())
        assert not {t for e in tree.episodes[:5] for t in e.turns} & {t for e in tree.episodes[5:] for t in e.turns}
    distinct = summarise(trees)["env_steps"]
    assert distinct < 400
    assert (ledger.steps, ledger.forks > 0, ledger.open) == (400 if declared else distinct, not declared, set())


def branch_depth(episode, earlier):
    return sum(turn in {turn for other in earlier for turn in other.turns} for turn in episode.turns)


@pytest.mark.slow
async def test_branch_points_are_uniform_over_the_root_and_inner_turns():
    trees = await collector(Diary, TreeSampler(trees=1, branches=2)).collect(ids(800))
    draws = [tuple(branch_depth(episode, tree.episodes[:1]) for episode in tree.episodes[1:]) for tree in trees]
    counts = Counter(draws)
    assert counts.keys() == {(a, b) for a in range(4) for b in range(4)}  # with replacement, and never a leaf
    assert sum((count - 50) ** 2 / 50 for count in counts.values()) < 37.7  # chi-squared, 15 degrees, p = 0.001


async def test_later_rounds_can_branch_from_earlier_branches():
    trees = await collector(Diary, TreeSampler(trees=1, branches=1, rounds=2)).collect(ids(40))
    assert any(branch_depth(t.episodes[2], t.episodes[:2]) > branch_depth(t.episodes[2], t.episodes[:1]) for t in trees)


async def test_a_long_episode_is_not_forked_at_every_turn():
    ledger = Ledger()
    await collector(lambda: Diary(ledger, turns=40), TreeSampler(trees=1, branches=1)).collect(ids(20))
    assert ledger.forks / 20 < 6  # the harmonic number of 40 is 4.3


async def test_trees_depend_on_the_seed_and_not_on_timing():
    async def jitter(env):
        await asyncio.sleep(len(env.ledger.open) % 3 / 1000)

    async def run(seed, concurrency, pause=None):
        ledger = Ledger()
        trees = await collector(
            lambda: Diary(ledger, pause=pause), TreeSampler(2, 2, 2), concurrency=concurrency
        ).collect(["1", "2", "1"], seed=seed)
        return [[words(episode) for episode in tree.episodes] for tree in trees]

    serial = await run(0, 1)
    assert serial == await run(0, 64, jitter) != await run(1, 64)
    assert serial[0] != serial[2]


async def test_a_replay_that_diverges_is_an_error_and_not_a_branch():
    ledger = Ledger()

    async def drift(env):
        env.said[:1] = [str(ledger.steps)][: len(env.said)]

    make = lambda: Diary(ledger, pause=drift, forkable=False, replayable=True)  # noqa: E731
    [tree] = await collector(make, TreeSampler(1, 8)).collect(["0"])
    assert any("replay took another course" in (episode.error or "") for episode in tree.episodes)


def test_tree_sampling_refuses_at_once_what_cannot_branch():
    ledger = Ledger()
    with pytest.raises(ForkError, match='sampler="chain"'):
        agentgym.collect(lambda: Diary(ledger, forkable=False), "random", sampler="tree")
    assert ledger.steps == 0


def test_every_task_is_played_once_an_epoch():
    played = [task for step in range(1, 8) for task in shuffled(range(7), 3, step, seed=0)]
    epochs = [played[start : start + 7] for start in (0, 7, 14)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(7))] * 3
    assert len(set(map(tuple, epochs))) == 3


def test_the_episode_s_clock_waits_for_a_slow_grader():
    def make():
        return ToolEnv(data=[{"prompt": "Go."}], reward=lambda answer, task: time.sleep(1) or 1)

    [episode] = agentgym.collect(make, "random", episode_timeout=0.5)[0].episodes
    assert (episode.ending, episode.reward) == ("terminated", 1)


def test_a_reset_that_drops_its_options_is_refused():
    class Careless(Diary):
        async def areset(self, *, seed=None, options=None):
            return await super().areset(seed=seed)

    with pytest.raises(agentgym.ConfigError, match="options=options"):
        agentgym.collect(Careless, "random", limit=2)


async def test_an_environment_that_is_still_being_made_at_cancellation_is_closed():
    release, closed = threading.Event(), threading.Event()

    class Slow(agentgym.Env):
        def __init__(self):
            release.wait(30)

        def close(self):
            closed.set()

    with pytest.raises(TimeoutError):
        await asyncio.wait_for(collector(Slow).collect(["0"]), 0.2)
    release.set()
    assert closed.wait(30)


async def test_on_episode_hears_of_each_episode_before_its_siblings_have_ended():
    heard = []

    async def one_after_another(runner):
        first = await runner.run("a", subtree=4)
        assert [tree.episodes for tree in heard] == [(first,)]
        return [first, await runner.run("b", subtree=5)]

    make_env = env_factory("Lookup-v0")
    collector = Collector(make_env, oracle_agent(), one_after_another, RolloutSettings(), on_episode=heard.append)
    [tree] = await collector.collect(["7"], step=3)
    assert [(alone.task, alone.step, alone.seed) for alone in heard] == [("7", 3, tree.seed)] * 2
    assert [alone.episodes[0].subtree for alone in heard] == [4, 5]


async def test_a_sampler_that_starts_from_something_else_than_a_snapshot_is_stopped():
    async def careless(runner):
        return [await runner.run("a", start="the first turn")]

    with pytest.raises(agentgym.ConfigError, match="start must be a Snapshot"):
        await Collector(env_factory("Lookup-v0"), oracle_agent(), careless, RolloutSettings()).collect(["0"])


def test_collect_takes_the_names_of_splits_that_evaluate_does_and_refuses_a_bare_id():
    def played(tasks):
        data = [{"prompt": "Go.", "answer": "x", "split": split} for split in ("train", "heldout", "train")]
        return [tree.task for tree in agentgym.collect(lambda: ToolEnv(data=data), "random", tasks=tasks)]

    assert [played(tasks) for tasks in ("all", "train", "heldout", [2])] == [ids(3), ["0", "2"], ["1"], ["2"]]
    for bare in ("2", 2, "test"):
        with pytest.raises(agentgym.ConfigError, match="or a list of ids"):
            played(bare)
