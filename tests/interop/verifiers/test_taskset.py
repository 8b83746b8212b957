"""Our environments under verifiers' runner."""

import json
import re
import shlex

import pytest

import agentgym
from tests.support.chat_server import refusal
from tests.support.paths import ROOT

pytestmark = pytest.mark.verifiers

SHOP = f"{ROOT}/envs/shop.py:Shop-v0"


def ours(env, agent=None, **taskset):
    return {"taskset": {"id": "agentgym-verifiers", "env": env, **taskset}, "agent": agent or {}}


def shopper(messages):
    """It always takes three pears, and spells its calls and its answer in ways that we would not."""
    apples = re.search(r"(\d) apples", messages[1]["content"])[1]
    turns = [
        [("add", '{"fruit":"apple",   "count":' + apples + "}"), ("add", "{not JSON")],
        [("add", '{"count": 3, "fruit": "pear"}')],
        [("checkout", "{}")],
    ]
    return turns[sum(message["role"] == "assistant" for message in messages)]


def guesser(messages):
    return f" {10 * len(messages)}\n"


@pytest.mark.parametrize(("env", "model"), [(SHOP, shopper), ("GuessNumber-v1", guesser)])
def test_its_runner_gives_our_rewards_for_the_same_replies(env, model, endpoint, their_runner):
    server = endpoint(model)
    trees = agentgym.collect(env, {"name": server.url, "model": "scripted"}, tasks="train", limit=8, seed=3)
    expected = [tree.episodes[0] for tree in trees]
    server.bodies.clear()
    episodes = their_runner(ours(env, seed=3), server, select={"limit": 8})
    traces = [trace for episode in episodes for trace in episode.traces]
    assert [trace.errors for trace in traces] == [[]] * 8
    assert [trace.task.data.id for trace in traces] == [tree.task for tree in trees]
    assert [trace.reward for trace in traces] == pytest.approx([episode.reward for episode in expected])
    assert [trace.metrics["success"] for trace in traces] == [episode.success for episode in expected]
    assert [trace.num_turns for trace in traces] == [len(episode.turns) for episode in expected]
    assert len({trace.reward for trace in traces}) > 1
    assert {trace.num_branches for trace in traces} == {1}  # so a trainer gets one sample for an episode
    assert not any({"seed", "temperature", "max_tokens"} & body.keys() for body in server.bodies)


def test_an_episode_that_meets_a_limit_keeps_its_turn_rewards(endpoint, their_runner):
    def with_a_short_context(messages):
        return shopper(messages) if len(messages) < 3 else refusal(400, "This model's maximum context length is 9.")

    cases = [({"max_turns": 1}, shopper, "max_turns"), ({}, with_a_short_context, "token_limit")]
    for seat, model, ending in cases:
        [episode] = their_runner(ours(SHOP, seat), endpoint(model), select={"limit": 1})
        [trace] = episode.traces
        assert (episode.ok, trace.info["agentgym"]["ending"]) == (True, ending)
        assert {name: reward.value for name, reward in trace.rewards.items()} == {"filled": 0.1}


def test_a_judge_is_found_by_its_role_and_its_failure_fails_the_trace(endpoint, their_runner):
    async def judged(answer, task):
        return len((await agentgym.Model("judge").chat([agentgym.Message("user", answer)])).content)

    agentgym.register("Judged-v0", agentgym.ToolEnv, data=[{"prompt": "a"}, {"prompt": "b"}], reward=judged)
    judge = endpoint(lambda messages: "good" if messages[-1]["content"] == "a" else refusal(403, "No credit."))
    env = ours("Judged-v0", split="all", models={"judge": {"name": judge.url, "model": "judge"}})
    scored, failed = their_runner(env, endpoint(lambda messages: messages[-1]["content"]))
    assert (scored.ok, scored.traces[0].reward) == (True, 4)
    assert not failed.ok
    assert 'The model "judge" cannot be used' in failed.traces[0].last_error.message


def test_the_manual_s_command_runs(vf, endpoint, tmp_path, monkeypatch):
    from verifiers.v1.cli.eval import main as command_line

    server = endpoint(lambda messages: "I do not know.")
    [command] = re.findall(r"^vf-eval (.*?)^```", (ROOT / "docs/verifiers.md").read_text(), re.M | re.S)
    command = command.replace("\\\n", "").replace("http://localhost:8000/v1", server.url).replace("-n 20", "-n 2")
    more = ["--no-rich", "--env.taskset.options", '{"difficulty": 3}', "--output-dir", str(tmp_path)]
    monkeypatch.setattr("sys.argv", ["vf-eval", *shlex.split(command), *more])
    for name in ("install_interrupt", "setup_logging"):  # they would change this process for good
        monkeypatch.setattr(command_line, name, lambda *_, **__: None)
    command_line.main()
    [file] = tmp_path.glob("*/traces.jsonl")
    traces = [json.loads(line)["traces"][0] for line in file.read_text().splitlines()]
    assert [(trace["ok"], trace["metrics"]["success"]) for trace in traces] == [(True, 0), (True, 0)]
    assert traces[0]["task"]["data"]["source"]["options"] == {"difficulty": 3}


@pytest.mark.parametrize(
    ("env", "error"),
    [
        (ours(""), "Name an environment"),
        (ours("Lookpu-v1"), 'Did you mean "Lookup-v1"'),
        (ours("Lookup-v1", options={"dificulty": 1}), 'Did you mean "difficulty"'),
        (ours("Lookup-v1", system_prompt=__file__), "writes its own system prompt"),
        (ours("Lookup-v1", {"harness": {"id": "bash"}}), 'The harness "bash" cannot play'),
        (ours("Lookup-v1", {"runtime": {"type": "docker"}}), "runs in this process"),
    ],
)
def test_a_mistake_is_refused_before_any_episode(env, error, vf):
    with pytest.raises(agentgym.ConfigError, match=error):
        list(vf.load_environment(vf.resolve_env_config(env)).taskset)
