"""`ScienceWorld-v0`, against the scienceworld package and a real JVM."""

import ipaddress
import subprocess
import sys

import numpy as np
import psutil
import pytest

import agentgym
from agentgym.envs.adapters import scienceworld_jvm
from agentgym.envs.adapters.scienceworld import read_command

LIFESPAN = "lifespan-longest-lived"
AMONG_BEES = ["teleport to greenhouse", "open bee hive", "wait1", "wait1", "look around", "look at bee", "look around"]


def started(task, **options):
    env = agentgym.make("ScienceWorld-v0", task_types=task.partition("/")[0], **options)
    first, _ = env.reset(options={"task": task})
    return env, first


@pytest.fixture(scope="module")
def package(java):
    """The package's own environment, in a JVM of its own."""
    from scienceworld import ScienceWorldEnv

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC")  # to save CPU
        theirs = ScienceWorldEnv()
    yield theirs
    theirs.close()
    theirs._gateway.java_process.wait(timeout=30)
    theirs._obj_tree_tempdir.cleanup()


@pytest.mark.slow
@pytest.mark.parametrize(("last_command", "final_score"), [(None, 100), ("focus on air", -100)])
def test_rewards_and_endings_are_the_package_s_on_the_same_commands(package, last_command, final_score):
    env, first = started(f"{LIFESPAN}/0")
    package.load(LIFESPAN, 0)
    their_first, their_info = package.reset()
    assert first.endswith(f"{package.get_task_description()}\n{their_first}")
    commands = ["sing a song"]
    scores = [their_info["score"]]
    for _ in range(20):
        command = commands.pop() if commands else env.oracle()
        if last_command and command.startswith("focus"):
            command = last_command
        _, reward, terminated, truncated, info = env.step(command)
        _, their_reward, their_end, their_info = package.step(command)
        assert (reward, terminated, truncated) == (their_reward, their_end, False)
        scores.append(their_info["score"])
        if terminated:
            break
    assert scores[-1] == final_score
    assert info["success"] is (final_score == 100)
    assert info["episode_scores"] == {"score": final_score, "score_before_failing": max(scores)}


@pytest.mark.slow
def test_the_splits_are_the_package_s(package):
    def numbers(split, **options):
        tasks = agentgym.make("ScienceWorld-v0", task_types=LIFESPAN, **options).tasks
        return [task["variation"] for task in tasks.split(split)]

    package.load(LIFESPAN, 0)
    assert numbers("train") == package.get_variations_train()
    assert numbers("heldout") == package.get_variations_test()
    assert numbers("heldout", heldout_split="dev") == package.get_variations_dev()
    first_heldout = agentgym.make("ScienceWorld-v0").tasks.split("heldout")[:30]
    assert {task["task_type"] for task in first_heldout} == set(package.get_task_names())


@pytest.mark.slow
def test_bees_fly_the_same_way_alone_beside_another_episode_and_in_a_fork(java):
    alone, _ = started("grow-fruit/0", simplifications="easy")
    expected = [alone.step(command) for command in AMONG_BEES]
    env, _ = started("grow-fruit/0", simplifications="easy")
    other, _ = started("grow-fruit/1")
    steps = []
    for command in AMONG_BEES[:4]:
        steps.append(env.step(command))
        other.step("wait1")
    env.random_action(np.random.default_rng(0))
    twin = env.fork()
    for branch in (env, twin):
        assert steps + [branch.step(command) for command in AMONG_BEES[4:]] == expected
    # A last draw shows a difference that the few observations above may miss.
    assert len({each._simulation._world._random.nextLong() for each in (alone, env, twin)}) == 1


@pytest.mark.slow
def test_episodes_share_one_jvm_on_loopback_and_go_on_after_it_has_ended_for_being_idle(java, monkeypatch, tmp_path):
    env, _ = started(f"{LIFESPAN}/0", max_turns=2)
    other, _ = started(f"{LIFESPAN}/1")
    env.step("open door to kitchen")
    expected = env.fork().step("look around")
    jvm = env._simulation._world.jvm
    assert other._simulation._world.jvm is jvm
    [listener] = [c for c in psutil.Process(jvm.process.pid).net_connections() if c.status == "LISTEN"]
    assert ipaddress.ip_address(listener.laddr.ip.removeprefix("::ffff:")).is_loopback
    with monkeypatch.context() as patch:
        patch.setattr(scienceworld_jvm, "IDLE_SECONDS", 0.1)
        jvm.process.wait(timeout=30)
    monkeypatch.chdir(tmp_path)
    assert env.step("look around") == expected
    assert not list(tmp_path.iterdir())  # the new JVM leaves no file in the working folder
    assert expected[3]  # truncated


@pytest.mark.slow
def test_the_jvm_ends_when_its_parent_is_killed(java):
    code = (
        "from agentgym.envs.adapters.scienceworld_jvm import JVM; j = JVM(); print(j.process.pid, flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        jvm = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    assert not psutil.wait_procs([jvm], timeout=10)[1] or jvm.status() == psutil.STATUS_ZOMBIE


@pytest.mark.slow
@pytest.mark.parametrize("task_type", ["find-plant", "power-component"])
def test_easy_is_the_package_s_and_can_be_combined_with_others(package, task_type):
    package.load(task_type, 0, "easy")
    their_names = package.get_simplifications_used().split(", ")
    env, _ = started(f"{task_type}/0", simplifications="easy,openContainers")
    our_names = env._simulation._world.call("getSimplificationsUsed").split(", ")
    assert set(our_names) == {*their_names, "openContainers"}
    _, _, terminated, _, _ = env.step("teleport to kitchen")
    assert not terminated


@pytest.mark.slow
def test_odd_replies_get_an_observation(java):
    env, _ = started(f"{LIFESPAN}/0")
    for reply in ["", "9" * 100_000, "٣ ² \ud800\0", agentgym.ToolCall("nothing")]:
        _, reward, terminated, _, info = env.step(reply)
        assert (reward, terminated, info["messages"][0]["error"]) == (0, False, "malformed")


def test_a_missing_or_broken_java_is_named_with_its_remedy(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("JAVA_HOME", raising=False)
    with pytest.raises(agentgym.ConfigError, match=r"needs Java.*apt install default-jre-headless"):
        scienceworld_jvm.JVM()
    (tmp_path / "java").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "java").chmod(0o755)
    with pytest.raises(agentgym.ConfigError, match="java did not start ScienceWorld"):
        scienceworld_jvm.JVM()


@pytest.mark.parametrize(
    ("reply", "command"),
    [
        ("open door to kitchen", "open door to kitchen"),
        ("<think>eat apple</think>I should look first.\n```\nlook around\n```", "look around"),
        ("Thought: it is cold.\n**Action:** activate stove.\nThat will heat it.", "activate stove"),
        ("Action: wait <answer>\ngo kitchen\n</answer> Done.", "go kitchen"),
        ("> 0", "0"),
    ],
)
def test_reads_the_command_in_a_reply(reply, command):
    assert read_command(reply) == command


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task_types": "boil,mellt"}, 'Did you mean "melt"'),
        ({"task_types": []}, "task_types is empty"),
        ({"simplifications": "opendoor"}, 'Did you mean "openDoors"'),
        ({"simplifications": "noElectricalAction"}, "makes power-component impossible"),
        ({"heldout_split": "train"}, "heldout_split='train'"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(agentgym.ConfigError, match=message):
        agentgym.make("ScienceWorld-v0", **options)
