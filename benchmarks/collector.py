"""The collector without a model: against GEM's threaded vector environment, under slow tools, and at scale.

GEM pins old versions of packages that its game does not use: `pip install --no-deps gem-llm==0.1.0 msgspec`.
"""

import contextlib
import itertools
import json
import random
import sys
import time
from statistics import median

import agentgym

EPISODES, TURNS, GROUP = 256, 10, 8
HIGH = 100_000  # so that a constant guess lasts all its turns


async def instant(messages, tools):
    return "\\boxed{1}"


def timed(function, *arguments):
    began = time.perf_counter()
    turns = function(*arguments)
    return turns, time.perf_counter() - began


def play(episodes):
    """Making and resetting the environments and recording the trees are all on the clock."""
    trees = agentgym.collect(
        "GuessNumber-v0",
        instant,
        tasks=range(1, 1 + episodes // GROUP),
        sampler={"samples": GROUP},
        env_options={"high": HIGH, "max_turns": TURNS},
        concurrency=EPISODES,
    )
    return sum(len(episode.turns) for tree in trees for episode in tree.episodes)


def play_gem(vector):
    vector.reset()
    return sum(len(vector.step([f"\\boxed{{{1 + turn}}}"] * EPISODES)[0]) for turn in range(TURNS))


def against_gem():
    import gem  # last, since what it loads would slow Python's garbage collector in the other measurements

    options = [{"max_number": HIGH, "max_turns": TURNS}] * EPISODES
    vector = gem.make_vec(["game:GuessTheNumber-v0-easy"] * EPISODES, vec_kwargs=options, async_mode=True)
    rounds = [(timed(play, EPISODES), timed(play_gem, vector)) for _ in range(15)]
    ours, theirs = (median(turns / seconds for turns, seconds in side) for side in zip(*rounds, strict=True))
    return {"ratio": ours / theirs, "turns_per_second": ours, "gem_turns_per_second": theirs}


def long_tail(usual):
    """A blocking tool with log-normal delays: `usual` in the median, and ten times that once in a hundred."""
    rng = random.Random(0)
    delays = [[usual * rng.lognormvariate(0, 1) for _ in range(TURNS)] for _ in range(EPISODES)]

    def wait(seconds: float) -> str:
        """Do nothing for a while."""
        time.sleep(seconds)
        return "Done."

    async def agent(messages, tools):
        episode = int(next(message.content for message in messages if message.role == "user"))
        turn = sum(message.role == "assistant" for message in messages)
        return agentgym.ToolCall("wait", {"seconds": delays[episode][turn]})

    def collect():
        tasks = agentgym.load_tasks([{"prompt": str(number)} for number in range(EPISODES)])
        options = {"tools": [wait], "data": tasks, "reward": lambda answer, task: 0, "max_turns": TURNS}
        trees = agentgym.collect(agentgym.ToolEnv, agent, env_options=options, concurrency=EPISODES)
        return sum(len(tree.episodes[0].turns) for tree in trees)

    turns, seconds = timed(collect)
    assert turns == EPISODES * TURNS
    slowest, lockstep = max(map(sum, delays)), sum(map(max, zip(*delays, strict=True)))
    return {"ratio": seconds / slowest, "seconds": seconds, "slowest_episode": slowest, "in_lockstep": lockstep}


def scaling():
    rounds = [(size, timed(play, size)[1] / size) for _, size in itertools.product(range(3), (1000, 10_000))]
    few, many = (median(cost for own, cost in rounds if own == size) for size in (1000, 10_000))
    return {"ratio": many / few, "ms_per_episode_of_1000": 1e3 * few, "ms_per_episode_of_10000": 1e3 * many}


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        results = {"long_tail": {usual: long_tail(usual) for usual in (0.05, 0.5)}, "scaling": scaling()}
        results["against_gem"] = against_gem()
    print(json.dumps(results, indent=2))
