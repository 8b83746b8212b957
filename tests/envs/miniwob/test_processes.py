"""How many browsers run, and that none is left behind."""

import asyncio
import ipaddress
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, closing

import psutil
import pytest

import agentgym
from agentgym import InfrastructureError, ToolCall
from agentgym.agents.loading import load_agent
from agentgym.methods.samplers.chain import ChainSampler
from agentgym.rollout.collector import Collector
from agentgym.rollout.settings import RolloutSettings

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("chromium")]


def browser_processes(parent=None):
    return [child for child in psutil.Process(parent).children(recursive=True) if "chrom" in name_of(child)]


def name_of(process):
    try:
        return process.name()
    except psutil.NoSuchProcess:
        return ""


def drivers():
    return [process for process in browser_processes() if name_of(process) == "chromedriver"]


def running(processes):
    assert len(processes) >= 2
    return [process for process in processes if process.is_running()]


def test_episodes_share_a_bounded_number_of_browsers_and_the_last_close_ends_them(monkeypatch, tmp_path):
    monkeypatch.setenv("SE_MANAGER_PATH", str(tmp_path / "absent"))  # so any use of Selenium Manager fails
    with ExitStack() as stack:
        for seed in range(5):
            stack.enter_context(closing(agentgym.make("MiniWoB-v0", browsers=1))).reset(seed=seed)
        [driver] = drivers()
        processes = browser_processes()
        listening = [each for each in driver.net_connections() if each.status == psutil.CONN_LISTEN]
        assert {ipaddress.ip_address(each.laddr.ip).is_loopback for each in listening} == {True}
    assert not running(processes)


def test_a_browser_that_dies_makes_an_error_and_the_next_episode_gets_another():
    with closing(agentgym.make("MiniWoB-v0")) as env:
        first = env.reset(seed=0)
        processes = browser_processes()
        drivers()[0].kill()
        with pytest.raises(InfrastructureError, match="The browser failed"):
            env.step(ToolCall("wait", {"seconds": 1}))
        assert not running(processes)
        assert env.reset(seed=0) == first


def test_no_browser_outlives_an_episode_that_crashes():
    processes = []

    def broken_reward(answer, task):
        processes.extend(browser_processes())
        raise RuntimeError("broken")

    options = {"reward": {"page": "grade", "broken": broken_reward}}
    [tree] = agentgym.collect("MiniWoB-v0", "oracle", limit=1, env_options=options, retries=0)
    assert "broken" in tree.episodes[0].error
    assert not running(processes)


@pytest.mark.parametrize("moment", ["starting", "playing"])
async def test_no_browser_outlives_a_cancelled_episode(moment):
    asked = []

    async def slow_agent(messages, tools):
        asked.append(True)
        await asyncio.sleep(600)

    agent = load_agent(slow_agent).make(1.0, (), 4096)
    collector = Collector(lambda: agentgym.make("MiniWoB-v0"), agent, ChainSampler(samples=2), RolloutSettings())
    collecting = asyncio.create_task(collector.collect(["click-button/0"]))
    async with asyncio.timeout(60):
        while not (asked if moment == "playing" else len(browser_processes()) >= 2):
            await asyncio.sleep(0.02)
    processes = browser_processes()
    collecting.cancel()
    await asyncio.wait([collecting])
    assert not running(processes)
    assert not browser_processes()


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_no_browser_outlives_the_process(ending):
    code = "import agentgym; env = agentgym.make('MiniWoB-v0'); env.reset(); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        processes = browser_processes(owner.pid)
        if ending == "kill":
            owner.send_signal(signal.SIGKILL)
        owner.communicate(b"\n")
    deadline = time.monotonic() + 10
    while running(processes) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not running(processes)
