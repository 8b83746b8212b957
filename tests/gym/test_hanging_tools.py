"""A tool that hangs is given up, is never run twice, and holds up nothing."""

import asyncio
import os
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import psutil
import pytest

import agentgym
from agentgym import ConfigError, ForkError, ToolCall, ToolEnv

TASKS = [{"prompt": "Go.", "answer": "x"}]


def started(*tools, cls=ToolEnv, tool_timeout=0.3, **options):
    env = cls(tools=list(tools), data=TASKS, tool_timeout=tool_timeout, **options)
    env.reset(seed=0)
    return env


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()


def is_gone(pid):
    try:
        for _ in range(200):
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
            time.sleep(0.05)
    except psutil.NoSuchProcess:
        return True
    return False


class Notebook(ToolEnv):
    def setup(self, task):
        self.notes = []

    @agentgym.tool
    def note(self, seconds: float = 0) -> int:
        self.notes.append(os.getpid())
        time.sleep(seconds)
        self.add_reward("noted", 0.5)
        return len(self.notes)

    @agentgym.tool
    async def note_async(self, seconds: float = 0) -> int:
        await asyncio.sleep(seconds)
        self.finish("x")
        return len(self.notes)


@pytest.mark.parametrize("kind", ["blocks", "awaits", "ignores_cancellation"])
def test_a_stateless_tool_is_given_up_once_and_the_episode_goes_on(kind, release):
    runs = []

    def blocks():
        runs.append(kind)
        release.wait(30)

    async def awaits():
        runs.append(kind)
        await asyncio.sleep(30)

    async def ignores_cancellation():
        runs.append(kind)
        while not release.is_set():
            try:
                await asyncio.sleep(0.01)
            except asyncio.CancelledError:
                continue

    env = started(blocks, awaits, ignores_cancellation)
    observation, _, terminated, truncated, _ = env.step(ToolCall(kind))
    assert (observation, terminated, truncated) == (f"Error: {kind} timed out after 0.3 s.", False, False)
    assert env.fork().step("x")[4]["success"]
    assert runs == [kind]


def test_an_abandoned_stateful_tool_truncates_and_bars_forks():
    env = started(cls=Notebook)
    *_, terminated, truncated, info = env.step([ToolCall("note", {"seconds": 2}), ToolCall("note")])
    assert (terminated, truncated, info["success"], len(env.notes)) == (False, True, False, 1)
    with pytest.raises(ForkError, match="given up"):
        env.fork()
    with pytest.raises(agentgym.AgentGymError, match="Make a new one"):
        env.reset()


def test_a_stateful_tool_that_accepts_cancellation_leaves_the_episode_running():
    env = started(cls=Notebook)
    assert env.step(ToolCall("note_async", {"seconds": 30}))[2:4] == (False, False)
    assert env.fork().step(ToolCall("note"))[0] == "1"


def test_hung_tools_hold_up_no_other_episode(release):
    """More hang than any thread pool has workers, and only the last episode can free them."""
    hung = threading.Semaphore(0)

    def work(task: agentgym.Task) -> bool:
        if task.id != "50":
            hung.release()
            return release.wait(30)
        assert all(hung.acquire(timeout=30) for _ in range(50))
        release.set()
        return True

    def agent(messages, tools):
        return messages[-1].content if messages[-1].role == "tool" else ToolCall("work")

    data = [{"prompt": "Go.", "answer": "true"}] * 51
    trees = agentgym.collect(lambda: ToolEnv([work], data, tool_timeout=60), agent)
    assert [tree.episodes[0].success for tree in trees] == [True] * 51


@pytest.mark.parametrize("failing", ["reward", "turn_reward"])
def test_an_episode_with_a_hung_call_is_not_retried(release, failing):
    runs = []

    def hang():
        runs.append(1)
        release.wait(30)

    def agent(messages, tools):
        return "x" if messages[-1].role == "tool" else ToolCall("hang")

    [tree] = agentgym.collect(
        lambda: ToolEnv([hang], TASKS, tool_timeout=0.1, **{failing: lambda *_: 1 / 0}), agent, retries=3
    )
    assert (tree.episodes[0].ending, runs) == ("error", [1])


def spin(log: str):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
    with Path(log).open("a") as file:
        file.write(f"{os.getpid()} {child.pid}\n")
    return 10**10**9  # holds the interpreter's lock throughout


def test_process_isolation_kills_the_tool_and_its_children(tmp_path):
    env = started(spin, isolation="process", tool_timeout=1)
    assert "timed out" in env.step(ToolCall("spin", {"log": str(tmp_path / "log")}))[0]
    [run] = (tmp_path / "log").read_text().splitlines()
    assert all(is_gone(int(pid)) for pid in run.split())
    assert env.step("x")[4]["success"]


def test_under_process_isolation_state_is_kept_and_a_killed_call_leaves_none():
    env = started(cls=Notebook, isolation="process", tool_timeout=1)
    assert env.step(ToolCall("note"))[:2] == ("1", 0.5)
    assert env.step(ToolCall("note", {"seconds": 30}))[1:4] == (0, False, False)
    assert env.fork().step(ToolCall("note"))[0] == "2"
    assert env.notes != [os.getpid()]
    assert env.step(ToolCall("note_async"))[:3] == ("1", 1.0, True)


def test_a_worker_that_prints_exits_or_crashes_gives_an_observation():
    def act(how: str) -> str:
        print("noise")
        return {"exit": sys.exit, "crash": os._exit, "fine": str}[how](3)

    env = started(act, isolation="process", tool_timeout=30)
    assert [env.step(ToolCall("act", {"how": how}))[0] for how in ("exit", "crash", "fine")] == [
        "Error: act failed: SystemExit: 3",
        "Error: act failed: its process ended with status 3",
        "3",
    ]


def test_a_tool_that_cannot_be_sent_to_a_worker_is_explained():
    lock = threading.Lock()

    def locked() -> bool:
        return lock.locked()

    with pytest.raises(ConfigError, match="inside the tool"):
        started(locked, isolation="process").step(ToolCall("locked"))


def script(tool, isolation):
    body = f"""
        import asyncio, os, pathlib, time, agentgym
        {tool}
        env = agentgym.ToolEnv([hang], {TASKS}, tool_timeout=0.5, isolation={isolation!r})
        env.reset()
        print(env.step(agentgym.ToolCall("hang"))[0])
    """
    return [sys.executable, "-c", textwrap.dedent(body)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tool", "isolation"),
    [
        ("def hang(): time.sleep(100)", "thread"),
        ("async def hang(): await asyncio.to_thread(time.sleep, 100)", "thread"),
        ("async def hang(): time.sleep(100)", "process"),
        ("def hang(): time.sleep(100)", "process"),
    ],
)
def test_a_hung_tool_does_not_hold_up_exit(tool, isolation):
    result = subprocess.run(script(tool, isolation), capture_output=True, text=True, timeout=30)
    assert (result.returncode, result.stdout, result.stderr) == (0, "Error: hang timed out after 0.5 s.\n", "")


@pytest.mark.slow
def test_a_worker_ends_by_itself_if_its_parent_is_killed(tmp_path):
    tool = "def hang(): pathlib.Path('pid').write_text(str(os.getpid())); os.kill(os.getppid(), 9); time.sleep(60)"
    assert subprocess.run(script(tool, "process"), cwd=tmp_path, timeout=30).returncode == -9
    assert is_gone(int((tmp_path / "pid").read_text()))


def test_an_astep_that_calls_step_is_refused_and_does_not_hang():
    class Circular(agentgym.Env):
        async def astep(self, action):
            return self.step(action)

    with pytest.raises(agentgym.ConfigError, match="without end"):
        Circular().step("a")
