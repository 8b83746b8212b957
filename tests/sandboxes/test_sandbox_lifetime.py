"""Choosing a back end, and leaving nothing behind however a program ends."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import agentgym
from agentgym import ConfigError
from agentgym.agents.scripted import function_agent
from agentgym.methods.samplers.chain import ChainSampler
from agentgym.rollout.collector import Collector
from agentgym.rollout.settings import RolloutSettings
from agentgym.sandboxes import docker_box, scratch
from tests.support.paths import ROOT
from tests.support.sandbox_setup import marker, need, running, shell


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def python(code, **env):
    return subprocess.run(
        [sys.executable, "-c", code], env=os.environ | env, capture_output=True, text=True, timeout=120
    )


def docker_leftovers(folder):
    api = docker_box._client().api
    things = [*api.containers(all=True), *api.images(all=True)]
    return [thing for thing in things if str(folder) in (thing["Labels"] or {}).get("agentgym.owner", "")]


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "sigkill"])
@pytest.mark.parametrize("backend", ["bubblewrap", "unsafe-subprocess", "docker"])
def test_nothing_outlives_the_program(backend, ending, tmp_path):
    options, mark = {"sandbox": backend, **need(backend)}, marker()
    code = f"""
import signal, agentgym
signal.signal(signal.SIGINT, signal.default_int_handler)
def agent(messages, tools):
    return agentgym.ToolCall("shell", {{"command": "sleep {mark}" + (" &" if len(messages) < 12 else "")}})
sampler = {{"name": "tree", "trees": 1, "branches": 4}}
agentgym.collect("Terminal-v0", agent, limit=2, sampler=sampler, env_options={options})
"""
    with subprocess.Popen([sys.executable, "-c", code], env=os.environ | {"TMPDIR": str(tmp_path)}) as program:
        try:
            assert eventually(lambda: len(running(mark)) == 8)
        finally:
            program.send_signal(ending)
    assert eventually(lambda: not running(mark))

    def leftovers():
        return [*tmp_path.glob("agentgym-*/*"), *(docker_leftovers(tmp_path) if backend == "docker" else ())]

    if ending == signal.SIGKILL:
        assert len(leftovers()) > (2 if backend == "docker" else 0)
        next_start = f"import agentgym; agentgym.make('Terminal-v0', **{options}).reset()"
        assert python(next_start, TMPDIR=str(tmp_path)).stderr == ""
    assert leftovers() == []


async def test_a_sweep_spares_the_sandboxes_of_living_programs(either_sandbox):
    backend = either_sandbox.pop("sandbox")
    async with agentgym.make_sandbox(backend, **either_sandbox) as box:
        await box.write("kept", "yes")
        assert (
            python(
                f"import agentgym; agentgym.make('Terminal-v0', sandbox={backend!r}, **{either_sandbox}).reset()"
            ).stderr
            == ""
        )
        assert await box.read("kept") == b"yes"


async def test_cancelled_episodes_and_a_failed_reset_free_their_slots_and_processes(sandboxed):
    mark = marker()

    class Flaky(agentgym.SandboxEnv):
        async def setup(self, task):
            await self.sandbox.run(f"sleep {mark} &")
            if task.id == "2":
                raise OSError("no luck")
            return f"sleep {mark}" if task.id in "01" else "true"

        @agentgym.tool
        async def shell(self, command: str) -> None:
            await self.sandbox.run(command)
            self.finish()

        def grade(self, answer):
            return 1

    agent = function_agent(lambda messages, tools: shell(messages[-1].content))
    collector = Collector(Flaky, agent, ChainSampler(1), RolloutSettings(concurrency=2))
    slots = asyncio.Semaphore(2)  # one pool for all the episodes, as a Ray worker keeps it from step to step

    async def endings(*tasks):
        trees = await asyncio.gather(*(collector.play(task, 0, 0, slots) for task in tasks))
        return [tree.episodes[0].ending for tree in trees]

    async def assert_both_slots_are_free():
        assert not slots.locked()
        async with slots:
            assert not slots.locked()

    await endings("3")
    folders = set(scratch.own_folder().iterdir())
    stuck = [asyncio.create_task(endings(task)) for task in "01"]
    assert await asyncio.to_thread(eventually, lambda: len(running(mark)) == 4)
    assert slots.locked()
    for episode in stuck:
        episode.cancel()
    await asyncio.wait(stuck)
    assert not running(mark)
    await assert_both_slots_are_free()
    assert await endings("2", "3", "4") == ["error", "terminated", "terminated"]
    await assert_both_slots_are_free()
    assert (running(mark), set(scratch.own_folder().iterdir()) - folders) == ([], set())


async def test_a_fork_cannot_be_made_to_mount_through_a_link(sandboxed, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    async with agentgym.make_sandbox("bubblewrap", python=f"{tmp_path}/venv/bin/python", writable=("/tmp/a/b",)) as box:
        assert (await box.run(f"mv /tmp/a /tmp/moved && ln -s /oldroot{tmp_path} /tmp/a")).ok
        async with await box.fork() as twin:
            with pytest.raises(agentgym.SandboxEnded, match="was replaced"):
                await twin.run("true")
    assert not (tmp_path / "b").exists()


def test_with_no_back_end_the_error_says_what_to_install_and_nothing_runs(tmp_path):
    bare = {"PATH": str(tmp_path), "DOCKER_HOST": f"unix://{tmp_path}/absent.sock"}
    error = python("import agentgym; agentgym.make('Terminal-v0')", **bare).stderr.splitlines()[-1]
    for advice in ("apt install bubblewrap", "Start Docker", 'sandbox="unsafe-subprocess"'):
        assert advice in error


@pytest.mark.slow
def test_doctor_reports_what_works(sandboxed, tmp_path):
    report = python("from agentgym.cli.main import app; app(['doctor'])", DOCKER_HOST=f"unix://{tmp_path}/absent.sock")
    verdicts = {name: works for works, name, *_ in map(str.split, report.stdout.splitlines())}
    assert (verdicts["bubblewrap"], verdicts["docker"], verdicts["train"], report.returncode) == ("yes", "no", "yes", 0)
    assert verdicts["java"] == ("yes" if shutil.which("java") else "no")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sandbox": "subprocess"}, '"unsafe-subprocess" in full'),
        ({"sandbox": "bublewrap"}, 'Did you mean "bubblewrap"'),
        ({"sandbox": "bubblewrap", "image": "x"}, "needs Docker"),
        ({"memory": 5}, 'Did you mean "memory_mb"'),
        ({"time_limit": float("inf")}, "always has a limit"),
        ({"tool_timeout": 5}, "Set time_limit"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(ConfigError, match=message):
        agentgym.make("Terminal-v0", **options)


@pytest.mark.slow
def test_the_contract_holds_for_an_ordinary_user(sandboxed, tmp_path):
    if os.getuid():
        pytest.skip("the suite is already running as an ordinary user")
    # In a mount namespace of its own, so that the user can reach this Python and clone wherever they are.
    needed = [Path(sys.base_prefix), ROOT]
    closed = {
        next(p for p in reversed((path, *path.parents)) if not p.stat().st_mode & 1)
        for path in needed
        if any(not p.stat().st_mode & 1 for p in path.parents)
    }
    command = ["bwrap", "--dev-bind", "/", "/", *(word for path in closed for word in ("--tmpfs", path))]
    for path in needed:
        command += [word for parent in path.parents[-2::-1] for word in ("--dir", parent)] + ["--ro-bind", path, path]
    command += [
        "--bind",
        tmp_path,
        "/var/tmp",
        "setpriv",
        "--reuid=4321",
        "--regid=4321",
        "--clear-groups",
        "--inh-caps=-all",
    ]
    command += [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "tests/sandboxes/test_sandbox_contract.py",
    ]
    os.chown(tmp_path, 4321, 4321)
    env = {
        "PATH": os.environ["PATH"],
        "HOME": "/var/tmp",
        "TMPDIR": "/var/tmp",
        "CI": "true",
        "HYPOTHESIS_STORAGE_DIRECTORY": "/var/tmp/h",
    }
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr
    assert not list(tmp_path.glob("agentgym-*/*"))
