"""`RemoteEnv` on our own server, and on servers built with the real `openenv` package."""

import contextlib
import gc
import json

import pytest
from fastapi import FastAPI

import agentgym
from agentgym import ConfigError, ForkError, InfrastructureError, RemoteEnv, ToolCall
from agentgym.base.access import Access
from agentgym.base.seeds import derive_seed
from agentgym.interop.web import BackgroundServer
from tests.interop.test_serve import Stuck
from tests.support import serving
from tests.support.serving import SHOP, need_openenv, played, wait_for_sessions

served = serving.served


@pytest.fixture(scope="module")
def foreign():
    need_openenv()
    from tests.support import openenv_servers

    with contextlib.ExitStack() as stack:
        names = ("echo", "line", "adder")
        yield {
            name: stack.enter_context(BackgroundServer(openenv_servers.app(name), Access(), 0)).url for name in names
        }


def wanderer(messages, tools):
    """Its choices depend on all that it has seen, and it runs into the turn limit now and then."""
    draw = derive_seed(*(message.text for message in messages)) % 7
    if not tools or draw == 0:
        return ["up", "down", "left", "right", "50", "25", "?"][draw]
    return ToolCall(tools[0]["function"]["name"], {"fruit": "apple", "count": draw} if draw > 1 else {"name": "Ada"})


@pytest.mark.parametrize(
    ("env", "agent"), [(SHOP, wanderer), ("Lookup-v0", "oracle"), ("Mix-v0", wanderer)], ids=["shop", "lookup", "mix"]
)
def test_trees_over_the_wire_equal_local_ones(served, env, agent):
    url = served(env, oracle=True)
    how = {"tasks": "heldout", "limit": 3, "sampler": "tree"}
    local = agentgym.collect(env, agent, **how)
    assert played(agentgym.collect(lambda: RemoteEnv(url), agent, **how)) == played(local)
    assert len(played(local)) == 18
    wait_for_sessions(url, 0)


@pytest.mark.slow
def test_a_registered_remote_works_from_the_command_and_in_a_recipe(served, cli, tmp_path, tiny_model, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "hunter2")
    url = served(SHOP, oracle=True, token="hunter2")
    (file := tmp_path / "far.py").write_text('import agentgym\nagentgym.register("Far-v0", agentgym.RemoteEnv)')
    status, printed, _ = cli("check", file, f"url={url}", "token_env=SHOP_TOKEN", "--episodes", 2)
    assert (status, printed.count("passed")) == (0, 5), printed
    env = {"id": str(file), "url": url, "token_env": "SHOP_TOKEN"}
    small = ["eval.tasks=1", "rollout.max_turn_tokens=4", "sampler=tree"]
    run = agentgym.train({"env": env}, small, model=tiny_model, steps=1, tasks_per_step=1, out=tmp_path / "run")
    assert (run.metrics[-1]["step"], run.metrics[-1]["errors"]) == (1, 0)
    assert "hunter2" not in (tmp_path / "run" / "config.json").read_text()


def test_a_token_is_sent_only_when_it_is_named(served, monkeypatch):
    url = served(SHOP, token="secret")
    monkeypatch.setenv("AGENTGYM_TOKEN", "secret")
    with pytest.raises(ConfigError, match="token_env"):
        RemoteEnv(url)
    with pytest.raises(ConfigError, match="not the token") as refused:
        RemoteEnv(url, token_env="secret")
    assert "secret" not in str(refused.value)


def test_bad_options_are_named(served):
    url = served(SHOP)
    for address, options, problem in [
        ("localhost:8000", {}, "must be a URL"),
        (url, {"max_turns": 3}, "max_turns is its own"),
        (url, {"timeout": -1}, "timeout"),
    ]:
        with pytest.raises(ConfigError, match=problem):
            RemoteEnv(address, **options)
    with pytest.raises(ConfigError, match="no oracle"):
        agentgym.collect(lambda: RemoteEnv(url), "oracle", limit=1)
    with BackgroundServer(FastAPI(), Access(), 0) as other, pytest.raises(ConfigError, match="not an OpenEnv server"):
        RemoteEnv(other.url)


def test_a_lost_server_is_an_error_and_not_a_failure():
    with agentgym.serve(SHOP, port=0, block=False) as server:

        def agent(messages, tools):
            server.close()
            return "Done."

        [tree] = agentgym.collect(lambda: RemoteEnv(server.url), agent, limit=1)
    assert (tree.episodes[0].ending, tree.episodes[0].retries) == ("error", 1)
    assert "Check that it is running" in tree.episodes[0].error


@pytest.mark.slow
def test_a_silent_server_is_an_error_even_past_the_episodes_clock(served, monkeypatch):
    monkeypatch.setattr(Stuck, "events", [], raising=False)
    url = served(Stuck)
    [tree] = agentgym.collect(
        lambda: RemoteEnv(url, timeout=3), lambda *_: "?", limit=1, episode_timeout=2.5, retries=0
    )
    assert (tree.episodes[0].ending, "no reply within" in tree.episodes[0].error) == ("error", True)
    wait_for_sessions(url, 0)


def test_a_full_server_is_waited_for_but_a_fork_is_not(served):
    url = served(SHOP, max_sessions=1)
    trees = agentgym.collect(lambda: RemoteEnv(url), "random", limit=6)
    assert [tree.episodes[0].error for tree in trees] == [None] * 6
    holder = RemoteEnv(url)
    holder.reset()
    with pytest.raises(InfrastructureError, match="--max-sessions"):
        holder.fork()
    with pytest.raises(InfrastructureError, match=r"no free session|no reply within"):
        RemoteEnv(url, timeout=0.2).reset()
    del holder
    gc.collect()
    wait_for_sessions(url, 0)


def test_a_foreign_text_server_is_played_one_session_at_a_time(foreign):
    def agent(messages, tools):
        return "hello" if len(messages) == 1 else messages[0].content.removeprefix("Say ")

    trees = agentgym.collect(lambda: RemoteEnv(foreign["echo"]), agent, limit=5)
    for number, tree in enumerate(trees):
        [episode] = tree.episodes
        assert [turn.observation.text for turn in episode.turns] == ["You said hello", f"You said word{number}"]
        assert (episode.turns[0].rewards, episode.outcome_rewards) == ({"turn": -0.25}, {"outcome": 1})
        assert episode.success


def test_tasks_give_a_foreign_server_its_prompt_and_keywords(foreign):
    data = [{"prompt": "Obey.", "reset": {"word": "please"}}]
    env = RemoteEnv(foreign["echo"], data=data, reset={"word": "overridden"}, max_turns=2)
    assert env.reset()[0] == "Obey.\n\nSay please"
    assert [env.step("no")[1:4] for _ in range(2)] == [(-0.25, False, False), (-0.25, False, True)]


def test_a_foreign_action_schema_becomes_a_tool(foreign):
    with contextlib.closing(RemoteEnv(foreign["line"])) as env:
        [tool] = env.tools
        assert tool["function"]["parameters"]["properties"] == {
            "direction": {"enum": ["left", "right"], "type": "string"},
            "steps": {"default": 1, "type": "integer"},
        }
        assert json.loads(env.reset(options={"task": 1})[0]) == {"position": 0, "goal": 3}
        mistakes = [ToolCall("act", {"direction": "up"}), ToolCall("act", {"direction": "left", "steps": 10})]
        errors = [env.step(action)[4]["messages"][0] for action in [*mistakes, ToolCall("fly"), "right"]]
        assert [entry["error"] for entry in errors] == ["arguments", "raised", "unknown_tool", "malformed"]
        assert "direction: Input should be 'left' or 'right'" in errors[0]["body"]
        _, reward, terminated, _, info = env.step([ToolCall("act", {"direction": "right"})] * 5)
        assert (reward, terminated, info["success"], len(info["messages"])) == (1, True, True, 3)
    misspelt = RemoteEnv(foreign["line"], observation="gaol")
    with contextlib.closing(misspelt), pytest.raises(ConfigError, match='Did you mean "goal"'):
        misspelt.reset()


def test_a_foreign_servers_tools_are_the_agents(foreign):
    env = RemoteEnv(foreign["adder"])
    assert [tool["function"]["name"] for tool in env.tools] == ["add_up"]
    assert "Make 5." in env.reset()[0]
    assert env.step(ToolCall("add_up", {"a": 1, "b": 1}))[:3] == ("2", 0, False)
    assert env.step(ToolCall("add_up", {"a": "one"}))[0].startswith("Error")
    assert env.step(ToolCall("add_up", {"a": 2, "b": 3}))[:3] == ("5", 1, True)
    env.reset()
    assert env.step("I give up.")[:3] == ("", 0, True)


def test_a_foreign_server_branches_only_by_replay(foreign):
    with pytest.raises(ForkError, match=r'sampler="chain".*replayable=True'):
        agentgym.collect(lambda: RemoteEnv(foreign["line"]), lambda *_: pytest.fail("it began"), sampler="tree")
    walk = ToolCall("act", {"direction": "right"})
    [tree] = agentgym.collect(
        lambda: RemoteEnv(foreign["line"], replayable=True), lambda *_: walk, limit=1, sampler="tree"
    )
    assert [episode.success for episode in tree.episodes] == [True] * 6
    report = agentgym.check(lambda: RemoteEnv(foreign["echo"], max_turns=3), episodes=1)
    assert report.passed, str(report)
