"""Environments of verifiers, played here."""

import gc
import os
import pickle
import sys

import psutil
import pytest

import agentgym
from agentgym import ConfigError
from agentgym.gym.registry import env_factory
from tests.support.chat_server import refusal
from tests.support.paths import ROOT

pytestmark = [pytest.mark.verifiers, pytest.mark.usefixtures("vf")]

TASKSETS = ROOT / "tests/support/tasksets"
GAME = str(ROOT / "envs/tasksets/higher_lower.py")
PLAIN = str(TASKSETS / "plain.py")
NULL = {"harness": {"id": "null"}}
LOCAL = {"runtime": {"type": "subprocess"}}


def here(agent, taskset, config=None, tasks=None, sampler=None, **options):
    options |= {"taskset": taskset, "config": config}
    agent = agent if callable(agent) else {"name": agent.url, "model": "scripted"}
    trees = agentgym.collect("Verifiers-v0", agent, tasks=tasks, sampler=sampler, env_options=options, retries=0)
    return [episode for tree in trees for episode in tree.episodes]


def plain(reply, config=None, **options):
    config = {"agent": NULL} if config is None else config
    [episode] = here(lambda messages, tools: reply, PLAIN, config, select={"limit": 1}, **options)
    return episode


def assert_same_scores(ours, theirs):
    for episode, [trace] in zip(ours, (each.traces for each in theirs), strict=True):
        assert (episode.error, trace.errors) == (None, [])
        assert episode.outcome_rewards == {name: reward.value for name, reward in trace.rewards.items()}
        assert episode.scores == trace.metrics
        assert episode.reward == pytest.approx(trace.reward)
        assert len(episode.turns) == trace.num_turns


def conversations(server):
    """What the model was shown in each request since the last call of this, without the ids of calls."""
    shown = [([(m["role"], m.get("content") or "") for m in b["messages"]], b.get("tools")) for b in server.bodies]
    server.bodies.clear()
    return sorted(shown, key=lambda request: request[0])


def test_a_game_of_several_turns_scores_as_under_its_own_runner(endpoint, their_runner):
    server = endpoint(lambda messages: {"Higher.": "6", "Lower.": "I say 2"}.get(messages[-1]["content"], "4"))
    ours = here(server, GAME, tasks=["1"])
    shown_here = conversations(server)
    env = {"taskset": {"id": "higher_lower"}, "player": LOCAL}
    assert_same_scores(ours, their_runner(env, server, select={"include": {"idx": [1]}}))
    assert shown_here == conversations(server)
    [episode] = ours
    assert (len(episode.turns), episode.reward, episode.success) == (2, pytest.approx(1 + 0.2 / 7), True)


def test_an_episode_is_scored_at_a_limit_of_verifiers_and_not_at_one_of_ours():
    options = {"taskset": GAME, "config": {"player": {"max_turns": 2}}}
    for max_turns, ending, reward in [(1, "turn_limit", 0), (2, "terminated", 0.2)]:
        [tree] = agentgym.collect("Verifiers-v0", lambda *_: "1", tasks=["4"], env_options=options, max_turns=max_turns)
        [episode] = tree.episodes
        assert (episode.ending, episode.reward, episode.success) == (ending, reward, False)


@pytest.mark.filterwarnings("ignore:The 'initial' parameter")  # of tenacity, which verifiers sets
def test_tools_and_their_errors_are_as_under_its_own_runner(endpoint, their_runner, monkeypatch):
    def model(messages):
        calls = [("counter_add", '{"amount": 3}'), ("counter_add", '{"amount": "x"}'), ("subtract", "{}")]
        return calls if len(messages) < 8 else "Done."

    monkeypatch.setenv("PYTHONPATH", str(TASKSETS), prepend=os.pathsep)
    server = endpoint(model)
    before = set(psutil.Process().children())
    ours = here(server, str(TASKSETS / "tally.py"), {"agent": NULL}, tasks=["to-8"])
    shown_here = conversations(server)
    gc.collect()
    assert set(psutil.Process().children()) <= before  # the shared tool server has stopped
    env = {"taskset": {"id": "tally"}, "agent": NULL | LOCAL}
    assert_same_scores(ours, their_runner(env, server, select={"include": {"ids": ["to-8"]}}))
    assert shown_here == conversations(server)
    assert [episode.reward for episode in ours] == [2 * 6 / 8]


def test_a_tiny_model_takes_a_step_on_the_tokens_that_it_sampled(tiny_model, tmp_path):
    recipe = {"model": tiny_model, "env": {"id": "Verifiers-v0", "taskset": GAME}, "steps": 1, "tasks_per_step": 1}
    keys = {"sampler": {"name": "chain", "samples": 4}, "rollout.max_turn_tokens": 6, "eval.tasks": 1}
    run = agentgym.train(recipe, keys, out=tmp_path / "run", progress=False)
    assert run.metrics[-1]["logprob_gap"] < 1e-4
    assert run.metrics[-1]["grad_norm"] > 0
    [tree] = [tree for tree in agentgym.read_trees(run.path) if len(tree.episodes) == 4]
    longest = max(tree.episodes, key=lambda episode: len(episode.turns))
    assert len(longest.turns) == 3
    assert [turn.action.parent for turn in longest.turns[1:]] == [turn.observation for turn in longest.turns[:-1]]


def test_a_sampler_that_branches_is_refused_at_the_start_unless_it_may_replay():
    asked = []

    def agent(messages, tools):
        asked.append(messages)
        return "1"

    with pytest.raises(agentgym.ForkError, match=r"neither forked nor replayed.*replayable=True"):
        here(agent, GAME, tasks=["6"], sampler="tree")
    assert not asked
    episodes = here(agent, GAME, tasks=["6"], sampler="tree", replayable=True)
    assert {episode.reward for episode in episodes} == {0.2}
    assert len(asked) < 3 * len(episodes)


def test_another_seat_is_played_by_its_own_endpoint_and_its_failure_is_an_error(endpoint):
    def conversation(user):
        seat = {"model": "customer", "client": {"type": "eval", "base_url": user.url, "api_key_var": "NO_SUCH_KEY"}}
        return plain("Four", {"id": "user-sim", "assistant": NULL, "user": seat})

    episode = conversation(endpoint(lambda messages: "Help me." if len(messages) < 5 else "###DONE###"))
    assert [message.content for message in episode.messages()][:4] == ["Help me.", "Four", "Help me.", "Four"]
    assert (len(episode.turns), episode.reward) == (2, 4)
    episode = conversation(endpoint(lambda messages: "Help me." if len(messages) < 3 else refusal(403, "No credit.")))
    assert episode.ending == "error"
    assert "No credit." in episode.error


def test_a_judge_at_a_named_address_is_asked(endpoint):
    judge = {"id": "reference", "weight": 0.5, "base_url": endpoint(lambda messages: "yes").url, "api_key_var": "NONE"}
    episode = plain("ab", {"agent": NULL, "taskset": {"task": {"judges": [judge]}}}, success_at=3)
    assert (episode.outcome_rewards, episode.success) == ({"length": 2, "reference": 0.5}, False)


@pytest.mark.parametrize(
    ("reply", "seat", "options", "error"),
    [
        ("fail", {}, {}, "the grader is down"),
        ("hang", {"timeout": {"scoring": 0.05}}, {}, "scoring_timeout"),
        ("hang", {}, {"timeout": 1}, "Raise timeout"),
    ],
)
def test_a_reward_that_fails_or_hangs_is_an_error_and_not_a_zero(reply, seat, options, error):
    episode = plain(reply, {"agent": NULL | seat}, **options)
    assert episode.ending == "error"
    assert error in episode.error


def test_a_seat_with_no_harness_gets_no_shell_and_a_warning_says_so():
    with pytest.warns(UserWarning, match='would give the seat "agent" a shell'):
        episode = plain("abc", {})
    assert (episode.reward, episode.prompt.tools) == (3, ())
    assert not [name for name in os.environ if name.startswith("AGENTGYM_API_KEY")]


def test_a_reward_runs_commands_only_in_a_runtime_that_the_user_names():
    taskset = {"task": {"rewards": {"status": {"fn": f"{PLAIN}:runs_code"}}}}
    with pytest.raises(ConfigError, match=r"its status\(\) takes one. Set config.agent.runtime.type=docker"):
        plain("exit 5", {"agent": NULL, "taskset": taskset})
    assert plain("exit 5", {"agent": NULL | LOCAL, "taskset": taskset}).outcome_rewards["status"] == 5


def test_several_runs_of_the_policy_in_one_episode_stop_the_run():
    with pytest.raises(ConfigError, match='ran the seat "agent" 2 times'):
        plain("a", {"id": "best-of-n", "n": 2, "agent": NULL})


def test_a_worker_can_be_sent_the_run_s_environment():
    make = env_factory("Verifiers-v0", {"taskset": GAME})
    first = make()
    assert make()._runner is first._runner
    assert list(pickle.loads(pickle.dumps(make))().tasks) == list(first.tasks)
    assert "higher_lower.py" in make.fixed.code


@pytest.mark.filterwarnings("ignore:verifiers would give")
@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"taskset": "no-such-taskset"}, "taskset 'no-such-taskset' not found"),
        ({"taskset": "no_such.py"}, "no such file"),
        ({"taskset": GAME, "config": {"agent": {}}}, 'config has no key "agent".*player'),
        ({"select": {}}, "has no end.*select.limit"),
        ({"select": {"limt": 3}}, "refuses select.limt"),
        ({"config": {"agent": {"max_turn": 3}}}, "refuses config.agent.max_turn"),
        ({"config": {"agent": {"harness": {"id": "bash"}}}}, 'the harness "bash" runs commands'),
        ({"config": {"agent": {"runtime": {"type": "prime"}}}}, 'config.agent.runtime is "prime", a hosted runtime'),
        ({"config": {"taskset": {"task": {"judges": [{"id": "reference"}]}}}}, "judges.0 would send episodes to"),
        ({"config": {"id": "user-sim"}}, "the policy plays only one.*config.user.client.base_url"),
        ({"taskset": str(TASKSETS / "tally.py")}, 'cannot import "tally".*PYTHONPATH'),
        ({"taskset": str(TASKSETS / "mixed.py")}, r"needs a runtime, since its status\(\) takes one"),
    ],
)
def test_what_cannot_work_is_refused_when_the_environment_is_made(options, error):
    with pytest.raises(ConfigError, match=error):
        agentgym.make("Verifiers-v0", **{"taskset": PLAIN, "select": {"limit": 2}} | options)


@pytest.mark.parametrize(
    "code", ["import verifiers as vf\nvf.MultiTurnEnv", "from verifiers import Rubric", "import verifiers.types"]
)
def test_an_environment_for_an_older_release_is_told_apart(code, tmp_path):
    (tmp_path / "older.py").write_text(code)
    with pytest.raises(ConfigError, match="is written for an older verifiers"):
        agentgym.make("Verifiers-v0", taskset=str(tmp_path / "older.py"))
    assert "older" not in sys.modules
