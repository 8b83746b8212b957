import itertools
import json
import signal
import subprocess
import sys

import pytest

import agentgym
from agentgym import ConfigError, ToolEnv
from agentgym.core.tree_files import tree_line

# Every reset is logged, and the process kills itself at one of them.
DYING = """
import os, signal, agentgym
from agentgym.envs.games.guess_number import GuessNumber

class Dying(GuessNumber):
    resets = 0

    def reset(self, *, seed=None, options=None):
        Dying.resets += 1
        if Dying.resets == int(os.environ.get("DIE_AT", 0)):
            os.kill(os.getpid(), signal.SIGKILL)
        with open(__file__ + ".log", "a") as log:
            log.write(options["task"] + "\\n")
        return super().reset(seed=seed, options=options)

agentgym.register("Dying-v0", Dying)
"""


def rows(folder):
    return [json.loads(line) for line in (folder / "episodes.jsonl").read_text().splitlines()]


def shapes(folder):
    """Each stored tree, less its timings."""
    records = [json.loads(tree_line(tree)) for tree in agentgym.read_trees(folder)]
    for turn in (turn for record in records for turn in record["turns"]):
        del turn["policy_seconds"], turn["env_seconds"]
    return sorted(records, key=lambda record: (record["env"], record["task"]))


@pytest.mark.slow
def test_killed_three_times_and_resumed_each_episode_is_played_and_stored_once(cli, tmp_path, monkeypatch):
    (tmp_path / "dying.py").write_text(DYING)
    suite, out = tmp_path / "two.toml", tmp_path / "killed"
    suite.write_text('split = "all"\n[envs.a]\nid = "dying.py:Dying-v0"\n[envs.b]\nid = "dying.py:Dying-v0"\nhigh = 7')
    command = [
        "eval",
        suite,
        "rollout.concurrency=1",
        "--agent",
        "random",
        "--limit",
        "5",
        "--samples",
        "4",
        "--resume",
    ]
    for reset in (7, 12, 10):  # inside a task, at its second sample, and in the second environment
        monkeypatch.setenv("DIE_AT", str(reset))
        killed = subprocess.run([sys.executable, "-m", "agentgym", *command, "--out", out], capture_output=True)
        assert killed.returncode == -signal.SIGKILL, killed.stderr
        for file in (out / "episodes.jsonl", out / "unfinished.jsonl", out / "trees" / "000000-eval.jsonl"):
            file.write_bytes(file.read_bytes() + b'{"format":1,"env":"a","ta')
    monkeypatch.delenv("DIE_AT")
    status, printed, _ = cli(*command, "--out", out)

    assert (status, "Resuming with 26 of 40 episodes done" in printed) == (0, True)
    assert len((tmp_path / "dying.py.log").read_text().split()) == 40
    assert len({(row["env"], row["task"], row["sample"]) for row in rows(out)}) == len(rows(out)) == 40
    assert not (out / "unfinished.jsonl").exists()
    assert cli(*command, "--out", tmp_path / "unbroken")[0] == 0
    assert shapes(out) == shapes(tmp_path / "unbroken")
    assert (out / "summary.json").read_text() == (tmp_path / "unbroken" / "summary.json").read_text()


def test_a_resume_plays_errors_again_and_nothing_else(tmp_path):
    calls, broken = itertools.count(), {1, 5, 6}

    def reward(answer, task):
        if next(calls) in broken:
            raise OSError("the grader is down")
        return True

    def evaluate(**changes):
        data = [{"prompt": str(number)} for number in range(4)]
        options = {"samples": 3, "out": tmp_path, "resume": True, "retries": 0, "concurrency": 1} | changes
        return agentgym.evaluate(lambda: ToolEnv(data=data, reward=reward), "random", split="all", **options)[0]

    assert evaluate()["errors"] == 3
    broken.add(12)
    assert evaluate()["errors"] == 1
    result = evaluate(concurrency=5, retries=2)
    assert (result["errors"], result["successes"], next(calls)) == (0, 12, 12 + 3 + 1)
    assert (evaluate(), next(calls)) == (result, 17)
    trees = list(agentgym.read_trees(tmp_path))
    assert sorted((tree.task, len(tree.scored)) for tree in trees) == [(str(number), 3) for number in range(4)]
    assert sum(episode.retries for tree in trees for episode in tree.episodes) == 4
    assert [row["success"] for row in rows(tmp_path)] == [True] * 12


def test_a_model_s_episodes_from_before_a_stop_keep_their_tokens_and_share_the_root(tiny_model, tmp_path):
    made = itertools.count()

    def make():
        if next(made) == 3:  # after the one that is inspected, and those of two episodes
            raise ConfigError("stop")
        return agentgym.make("GuessNumber-v0", max_turns=2)

    options = {"limit": 1, "samples": 3, "max_turn_tokens": 3, "concurrency": 1, "out": tmp_path, "resume": True}
    with pytest.raises(ConfigError, match="stop"):
        agentgym.evaluate(make, tiny_model, **options)
    before = [
        tree.episodes[0].turns[-1].action.context() for tree in agentgym.read_trees(tmp_path / "unfinished.jsonl")
    ]
    [result] = agentgym.evaluate(make, tiny_model, **options)
    [tree] = agentgym.read_trees(tmp_path)
    assert [episode.turns[-1].action.context() for episode in tree.episodes[:2]] == before
    assert [node.kind for node in tree.nodes()].count("prompt") == 1
    actions = [node for node in tree.nodes() if node.kind == "action"]
    assert result["output_tokens"] == pytest.approx(sum(len(action.logprobs) for action in actions) / 3)
    assert result["input_tokens"] == pytest.approx(sum(len(action.parent.context()) for action in actions) / 3)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"samples": 2}, "samples was 1 and is now 2"),
        ({"agent": "random"}, 'agent.name was "oracle" and is now "random"'),
        ({"env_options": {"hops": 1}}, "env_options.hops was not set and is now 1"),
        ({"max_turns": 2}, "rollout.max_turns was 50 and is now 2"),
        ({"seed": 1}, "seed was 0"),
        ({"out": None}, "Add --out"),
        ({"resume": False}, "add --resume"),
    ],
)
def test_a_resume_with_other_settings_is_refused_by_name(tmp_path, change, named):
    options = {"env": "Lookup-v0", "agent": "oracle", "limit": 2, "out": tmp_path, "resume": True}
    agentgym.evaluate(**options)
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.json*")}
    with pytest.raises(ConfigError, match=named):
        agentgym.evaluate(**options | change)
    assert {file: file.read_bytes() for file in tmp_path.rglob("*.json*")} == before


@pytest.mark.parametrize("env", ["Lookup-v0", "smoke"])
def test_a_rollout_key_that_was_not_stored_counts_as_its_default(tmp_path, env):
    def evaluate(folder, **options):
        return agentgym.evaluate(env, "oracle", limit=2, out=tmp_path / folder, **options)

    results = evaluate("old")
    file = tmp_path / "old" / "config.json"
    config = json.loads(file.read_text())
    for table in config["evaluation"].get("envs", {env: config["evaluation"]}).values():
        del table["rollout"]["episode_timeout"]
    file.write_text(json.dumps(config))
    evaluate("same")
    evaluate("other", episode_timeout=60.0)

    assert agentgym.compare(tmp_path / "old", tmp_path / "same")[0]["settings"] == {}
    assert agentgym.compare(tmp_path / "same", tmp_path / "old")[0]["settings"] == {}
    [first, *_] = agentgym.compare(tmp_path / "old", tmp_path / "other")
    assert first["settings"] == {"rollout.episode_timeout": [1800, 60]}
    with pytest.raises(ConfigError, match=r"episode_timeout was 1800\.0 and is now 60\.0"):
        evaluate("old", resume=True, episode_timeout=60.0)
    assert evaluate("old", resume=True) == results


def test_a_resume_on_an_edited_task_file_is_refused(tmp_path):
    options = {"data": tmp_path / "tasks.csv", "out": tmp_path / "a", "resume": True}
    options["data"].write_text("question,answer\n1 + 1,3\n")
    agentgym.evaluate(ToolEnv, "random", **options)
    options["data"].write_text("question,answer\n1 + 1,two\n")
    with pytest.raises(ConfigError, match="task_digest was"):
        agentgym.evaluate(ToolEnv, "random", **options)
