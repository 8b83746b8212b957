"""The contract, over every environment in the registry."""

import random
import warnings
from contextlib import closing

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings
from hypothesis import strategies as st

import agentgym
from agentgym.gym.check.contract import check_contract
from agentgym.gym.check.report import Report
from agentgym.gym.registry import env_factory

# One that needs a task runs the user's own code, and has no oracle. It is tested in tests/interop.
NEEDS = {env["id"]: env["needs"] for env in agentgym.list_envs() if "task" not in env["needs"]}
LIGHT = [id for id, needs in NEEDS.items() if not {"data", "sandbox", "chromium", "java"} & set(needs)]
SANDBOXED = [id for id, needs in NEEDS.items() if "sandbox" in needs]
NEWEST = list({id.rpartition("-v")[0]: id for id in sorted(NEEDS)}.values())
SMALL_DATA = {
    "Code-v0": [{"prompt": "Double a number.", "test_list": ["assert f(2) == 4"], "code": "def f(x): return 2 * x"}],
    "Math-v0": [{"question": "What is 6 * 7?", "answer": "42"}, {"question": "What is 2 + 3?", "answer": "5"}],
}
SMALL_DATA["ReVeal-v0"] = SMALL_DATA["Code-v0"]


def over(ids, slow=(), long=()):
    marks = dict.fromkeys([*slow, "MiniWoB-v0", "ScienceWorld-v0"], pytest.mark.slow)
    marks |= dict.fromkeys(long, pytest.mark.long) | {"ALFWorld-v0": pytest.mark.alfworld}
    return pytest.mark.parametrize("id", [pytest.param(id, marks=marks.get(id, ())) for id in ids])


@pytest.fixture
def options(id, request, benchmark_file):
    """Small inputs for an environment that needs some."""
    if "sandbox" in NEEDS[id]:
        request.getfixturevalue("sandboxed")
        if id == "CodeDuel-v0":  # each seat moves once, so it has no max_turns
            return {"sandbox": "bubblewrap", "data": SMALL_DATA["Code-v0"]}
        return {"max_turns": 4, "sandbox": "bubblewrap"} | ({"data": SMALL_DATA[id]} if id in SMALL_DATA else {})
    if id == "MiniWoB-v0":
        request.getfixturevalue("running_browser")
        return {"pages": "click-button", "max_turns": 2}
    if id == "ScienceWorld-v0":
        request.getfixturevalue("java")
        return {"task_types": "lifespan-longest-lived", "max_turns": 8}
    if id == "CodeGym-v0":
        return {"families": "Knapsack", "heldout": "CoinChange", "max_turns": 18}
    if id == "Tau2-v0":
        return {"data": benchmark_file("tau2/domains/airline/policy.md").parents[2], "user": "oracle"}
    if id == "BFCL-v0":
        pytest.importorskip("bfcl_eval", reason="needs the package bfcl-eval")
        return {"category": "multi_turn_base"}
    if id == "ALFWorld-v0":
        return {"data": benchmark_file("alfworld/walkthroughs.jsonl").parent, "task_types": "look", "max_turns": 6}
    return {}


SLOW_TO_CHECK = ["BabyAI-v0", "CodeGym-v0", "Confidence-v0", "LongContext-v0", "Router-v0", "Search-v1", "Zoom-v0"]
SUPERSEDED = [id for id in NEEDS if id not in NEWEST]


@over(NEEDS, slow=[*SANDBOXED, *SLOW_TO_CHECK, *SUPERSEDED])
def test_passes_our_check_and_gymnasium_s(id, options):
    if id == "ScienceWorld-v0":  # the cheap strategies would take half a minute, and are left to the next test
        report = Report(check_contract(env_factory(id, options), episodes=1))
    else:
        report = agentgym.check(id, episodes=2 if id in LIGHT else 1, **options)
    fork = "skipped" if id == "MiniWoB-v0" else "passed"
    statuses = [finding.status for finding in report.findings]
    assert statuses == ["passed", "passed", fork, "passed", "passed"], str(report)
    with closing(agentgym.make(id, **options)) as env, warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(env)


@over(NEWEST, slow=NEWEST, long=["ScienceWorld-v0"])
def test_no_cheap_strategy_scores_in_the_newest_version(id, options):
    if id in ("Ciphers-v0", "CodeGym-v0", "Documents-v0", "MiniWoB-v0", "ReVeal-v0", "ScienceWorld-v0"):
        options |= {"episodes": 1}  # their episodes are slow
    elif id in ("BabyAI-v0", "CodeDuel-v0", "ProgramPuzzles-v0"):  # their episodes are long, or start sandboxes
        options |= {"episodes": 2}
    elif "max_turns" in options:
        options |= {"max_turns": 30}
    report = agentgym.check(id, strict=True, **options)
    assert report.passed, str(report)


def global_random_state():
    return random.getstate(), repr(np.random.get_state(legacy=False)), np.random.get_state()[1].tobytes()


@over(NEEDS, slow=SANDBOXED)
def test_global_random_state_is_neither_changed_nor_read(id, options):
    def episode(global_seed):
        random.seed(global_seed)
        np.random.seed(global_seed)
        before, rng = global_random_state(), np.random.default_rng(0)
        with closing(agentgym.make(id, **options)) as env:
            seen = [env.reset(seed=12345), env.random_action(rng)]
            with closing(env.fork() if env.forkable else env) as twin:
                seen.append(twin.step(twin.oracle()))
        assert global_random_state() == before
        return seen

    assert episode(1) == episode(2)


def play(env, actions):
    steps = []
    for action in actions:
        steps.append(env.step(action))
        if any(steps[-1][2:4]):
            break
    return steps


def play_on(env, guided, rng):
    """The actions and steps of an agent that follows the oracle on the turns that `guided` marks."""
    actions = []

    def choose():
        for by_oracle in guided:
            actions.append(env.oracle() if by_oracle else env.random_action(rng))
            yield actions[-1]

    return actions, play(env, choose())


@over(LIGHT, slow=["BabyAI-v0"])
@settings(max_examples=12)
@given(seed=st.integers(0, 2**32 - 1), guided=st.lists(st.booleans(), min_size=3, max_size=10))
def test_a_fork_at_any_turn_plays_as_a_replay_and_leaves_its_parent_alone(id, seed, guided):
    def replayed(actions):
        env = agentgym.make(id)
        env.reset(seed=seed)
        return env, play(env, actions)

    rng, (parent, _) = np.random.default_rng(seed), replayed([])
    actions, steps = play_on(replayed([])[0], guided, rng)
    for turn, action in enumerate(actions):
        detour, seen = play_on(parent.fork(), [not guided[turn], True, False], rng)
        assert replayed(actions[:turn] + detour)[1] == steps[:turn] + seen
        assert parent.step(action) == steps[turn]


@over(LIGHT)
@pytest.mark.filterwarnings("ignore:.*is out of date")
def test_gymnasium_makes_it_and_fork_keeps_the_wrappers(id):
    bare = agentgym.make(id)
    env = gymnasium.wrappers.TransformReward(gymnasium.make(f"agentgym/{id}", max_episode_steps=1), lambda r: r + 10)
    assert env.reset(seed=1) == bare.reset(seed=1)
    twin, action = agentgym.fork(env), bare.oracle()
    assert twin.unwrapped is not env.unwrapped
    observation, reward, terminated, *_ = bare.step(action)
    assert twin.step(action)[:4] == env.step(action)[:4] == (observation, reward + 10, terminated, True)


@over(LIGHT, slow=["BabyAI-v0"])
def test_the_oracle_wins_heldout_tasks_and_the_random_agent_fewer(id):
    def wins(agent):
        episodes = [tree.episodes[0] for tree in agentgym.collect(id, agent, tasks="heldout", limit=20)]
        assert not any(episode.error for episode in episodes)
        return np.mean([episode.success for episode in episodes])

    if isinstance(agentgym.make(id), agentgym.MultiplayerEnv):  # luck or a draw can deny the best play a win
        assert wins("oracle") >= wins("random")
    else:
        assert wins("oracle") == 1
        assert wins("random") < 0.6


@over(LIGHT)
def test_odd_replies_get_an_observation(id):
    env = agentgym.make(id)
    for reply in ["", "9" * 100_000, "[" * 50_000, "\\boxed{" * 10_000, "٣ ² \ud800", agentgym.ToolCall("nothing")]:
        env.reset(seed=0)
        observation, reward, *_, info = env.step(reply)
        assert len(observation) < 10_000
        assert reward < 1
        assert not info.get("success")
