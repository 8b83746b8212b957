"""`McpEnv` on a server made with the official SDK, over stdio and HTTP."""

import asyncio
import contextlib
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import agentgym
from agentgym import ConfigError, ForkError, InfrastructureError, McpEnv, ToolCall
from agentgym.base.access import Access
from agentgym.base.concurrency import client_loop
from agentgym.chat.formats.compact import describe_tools
from agentgym.gym.spaces import random_action
from agentgym.interop.foreign_tools import content_text, tool_schemas
from agentgym.interop.mcp.client import close_all
from agentgym.interop.web import BackgroundServer
from tests.support.paths import ROOT
from tests.support.serving import eventually

COMMAND = [sys.executable, str(ROOT / "tests/support/mcp_server.py")]
TASKS = [{"prompt": f"Double {n}", "answer": 2 * n} for n in (3, 4)]


@pytest.fixture(autouse=True)
def no_session_outlives_a_test():
    yield
    close_all()


def http_server(token=None):
    from tests.support import mcp_server

    return BackgroundServer(mcp_server.make().streamable_http_app(), Access(token=token), 0)


@pytest.fixture(scope="module")
def url():
    with http_server() as server:
        yield f"{server.url}/mcp"


def doubler(messages, tools):
    if messages[-1].role == "tool":
        return messages[-1].content
    return ToolCall("text_double", {"number": int(messages[-1].content.split()[1])})


def adder(messages, tools):
    """Adds the number twice, which is right only in a session that no other episode uses."""
    if sum(message.role == "tool" for message in messages) == 2:
        return messages[-1].content
    return ToolCall("add", {"amount": int(messages[1].content.split()[1])})


def servers():
    return [child for child in psutil.Process().children() if child.status() != "zombie" and child.cmdline() == COMMAND]


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_a_stateless_servers_tools_are_called_in_a_tree(transport, url):
    server = COMMAND if transport == "stdio" else url
    trees = agentgym.collect(lambda: McpEnv(server, TASKS, stateless=True), doubler, sampler="tree")
    episodes = [episode for tree in trees for episode in tree.episodes]
    assert [(e.turns[0].observation.text, e.success) for e in episodes] == [("6", True)] * 6 + [("8", True)] * 6
    assert episodes[0].prompt.messages[0].content == "Count with the tools."
    assert len(servers()) == (transport == "stdio")


@pytest.mark.parametrize("transport", [pytest.param("stdio", marks=pytest.mark.slow), "http"])
def test_each_episode_has_a_session_of_its_own(transport, url):
    trees = agentgym.collect(lambda: McpEnv(COMMAND if transport == "stdio" else url, TASKS), adder)
    assert [[turn.observation.text for turn in tree.episodes[0].turns[:2]] for tree in trees] == [
        ["3", "6"],
        ["4", "8"],
    ]
    assert servers() == []


def test_tree_sampling_says_at_the_start_that_state_cannot_be_forked(url):
    with pytest.raises(ForkError, match=r'sampler="chain".*stateless=True'):
        agentgym.collect(lambda: McpEnv(url, TASKS), lambda *_: pytest.fail("it began"), sampler="tree")
    [tree] = agentgym.collect(lambda: McpEnv(url, TASKS, replayable=True), adder, sampler="tree", limit=1)
    assert [episode.success for episode in tree.episodes] == [True] * 6


def test_bad_calls_and_pictures_are_observations(url):
    deep = [1]
    for _ in range(100):
        deep = [deep]
    with contextlib.closing(McpEnv(url, TASKS, max_turns=20)) as env:
        env.reset()
        for call, text in [
            (ToolCall("refuse"), "not today"),
            (ToolCall("add", {"amount": "many"}), "valid integer"),
            (ToolCall("ad"), 'Did you mean "add"'),
            *[(ToolCall("add", {"amount": odd}), "plain, shallow JSON") for odd in ("\ud800", float("nan"), deep)],
        ]:
            observation, _, _, _, info = env.step(call)
            assert (text in observation, bool(info["messages"][0]["error"])) == (True, True), observation
        with pytest.warns(UserWarning, match="no model is shown.*damaged"):
            assert env.step(ToolCall("picture"))[0] == "A dot:\n[image/png content, not shown]"
        assert env.step(ToolCall("add", {"amount": 1}))[0] == "1"


@pytest.mark.parametrize("stateless", [True, False])
def test_a_call_past_its_limit_truncates_only_a_stateful_episode(url, stateless):
    with contextlib.closing(McpEnv(url, TASKS, stateless=stateless, tool_timeout=0.1)) as env:
        env.reset()
        assert env.step(ToolCall("hang"))[:4] == ("Error: hang timed out after 0.1 s.", 0, False, not stateless)
        if stateless:
            env.tool_timeout = 30
            assert env.step(ToolCall("text_double", {"number": 2}))[0] == "4"


@pytest.fixture
def lagging_clients():
    """The loop that holds the connections falls behind its callers, as it does on a busy machine."""

    async def lag():
        while True:
            time.sleep(0.002)
            await asyncio.sleep(0)

    lagging = client_loop().submit(lag())
    yield
    lagging.cancel()


def test_the_call_after_a_time_out_is_not_handed_the_session_that_is_ending(url, lagging_clients):
    with contextlib.closing(McpEnv(url, TASKS, stateless=True)) as env:
        env.reset()
        for number in range(3):
            env.tool_timeout = 0.05
            assert "timed out" in env.step(ToolCall("hang"))[0]
            env.tool_timeout = None
            assert env.step(ToolCall("text_double", {"number": number}))[0] == str(2 * number)


async def test_time_outs_in_one_episode_leave_the_calls_of_the_others_alone(url):
    async def calls(name, arguments, seconds, count):
        env = await asyncio.to_thread(McpEnv, url, TASKS, stateless=True, tool_timeout=seconds, max_turns=count)
        await env.areset()
        return {(await env.astep(ToolCall(name, arguments)))[0] for _ in range(count)}

    seen = await asyncio.gather(calls("hang", {}, 0.01, 5), calls("text_double", {"number": 2}, None, 20))
    assert seen == [{"Error: hang timed out after 0.01 s."}, {"4"}]


def test_a_subclass_sets_up_and_grades_with_tools_that_the_agent_lacks(url):
    class Counter(McpEnv):
        async def setup(self, task):
            return f"Double {await self.call_tool('add', amount=21)}"

        async def grade(self, answer):
            return int(answer) == 2 * int(await self.call_tool("add", amount=0))

    with contextlib.closing(Counter(url, allow=["text.double"], system_prompt="Mine.")) as env:
        assert (env.reset()[0], env.system_prompt, len(env.tools)) == ("Double 21", "Mine.", 1)
        assert "no tool" in env.step(ToolCall("add", {"amount": 1}))[0]
        assert env.step("42")[4]["success"]


@pytest.mark.slow
def test_a_dead_process_is_an_error_and_the_next_episode_gets_a_new_one(monkeypatch):
    monkeypatch.setenv("KEPT_BACK", "secret")
    env = McpEnv(COMMAND, TASKS, stateless=True, environ={"GIVEN": 1})
    env.reset()
    pid, *variables = env.step(ToolCall("process"))[0].split()
    assert variables == ["1", "None"]
    [process] = [server for server in servers() if server.pid == int(pid)]
    process.kill()
    with pytest.raises(InfrastructureError, match="It last wrote: counter is starting"):
        env.step(ToolCall("process"))
    env.reset()
    assert env.step(ToolCall("process"))[0].split()[0] != pid


@pytest.mark.slow
@pytest.mark.parametrize("stateless", [True, False])
def test_a_lost_http_server_is_an_error_and_not_a_failure(stateless):
    with http_server() as server:

        def agent(messages, tools):
            server.close()
            return ToolCall("picture")

        [tree] = agentgym.collect(lambda: McpEnv(f"{server.url}/mcp", TASKS, stateless=stateless), agent, limit=1)
    assert (tree.episodes[0].ending, "The MCP server" in tree.episodes[0].error) == ("error", True)


def test_a_token_is_read_from_its_variable(monkeypatch):
    monkeypatch.setenv("COUNTER_TOKEN", "secret")
    with http_server("secret") as server:
        with pytest.raises(ConfigError, match="token_env"):
            McpEnv(f"{server.url}/mcp", TASKS)
        assert len(McpEnv(f"{server.url}/mcp", TASKS, token_env="COUNTER_TOKEN").tools) == 6
        with pytest.raises(InfrastructureError, match="status 404"):
            McpEnv(f"{server.url}/wrong", TASKS, token_env="COUNTER_TOKEN")


def test_a_server_that_cannot_work_is_named(url, tmp_path):
    for server, options, problem in [
        (str(tmp_path / "missing"), {}, "cannot be started"),
        ('python "server.py', {}, "quotes"),
        ([], {}, "URL or a command"),
        (url, {"cwd": "."}, "this is a URL"),
        (url, {"allow": ["ad"]}, 'Did you mean "add"'),
        (url, {"data": None}, "no tasks"),
    ]:
        with pytest.raises(ConfigError, match=problem):
            McpEnv(server, **{"data": TASKS} | options)
    with pytest.raises(InfrastructureError, match="It last wrote: no database"):
        McpEnv(["sh", "-c", "echo no database >&2"], TASKS)
    silent = ["sh", "-c", f"echo $$ > {tmp_path}/pid; cat > /dev/null"]
    with pytest.raises(InfrastructureError, match="start_timeout"):
        McpEnv(silent, TASKS, start_timeout=0.5)
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


@pytest.mark.slow
def test_no_server_outlives_a_program_that_forgets_to_close():
    script = f"""if True:
        import agentgym
        env = agentgym.McpEnv({COMMAND}, {TASKS}, stateless=True)
        env.reset()
        print(env.step(agentgym.ToolCall("process"))[0])
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    eventually(lambda: not psutil.pid_exists(int(done.stdout.split()[0])))


def test_other_languages_schemas_can_be_shown_and_sampled():
    node = {"type": "object", "properties": {"title": {"type": "string"}, "next": {"$ref": "#/definitions/Node"}}}
    properties = {"root": {"$ref": "#/definitions/Node"}, "any": True, "pair": {"type": "array", "items": [{}, {}]}}
    schema = {"properties": properties, "required": list(properties), "definitions": {"Node": node}}
    [tool] = tool_schemas([{"name": "3d-walk", "description": None, "inputSchema": schema}]).values()
    assert tool["function"]["parameters"]["properties"]["root"]["properties"]["title"] == {"type": "string"}
    assert "_3d_walk(root: object, any, pair: array)" in describe_tools([tool])
    rng = np.random.default_rng(0)
    assert any(isinstance(random_action([tool], rng), ToolCall) for _ in range(20))
    with pytest.raises(ConfigError, match="both be called a_b"):
        tool_schemas([{"name": "a-b"}, {"name": "a.b"}])


def test_every_kind_of_content_becomes_text():
    blocks = [
        {"type": "resource", "resource": {"uri": "file:///a", "text": "inside"}},
        {"type": "resource", "resource": {"uri": "file:///b", "blob": "AA==", "mimeType": "application/pdf"}},
        {"type": "resource_link", "uri": "file:///c"},
    ]
    assert content_text({"content": blocks}) == "inside\n[application/pdf content, not shown]\n[link: file:///c]"
    assert content_text({"content": [], "structuredContent": {"é": 1}}) == '{"é": 1}'
