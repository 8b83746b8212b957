"""Runs everything in the example folders."""

import runpy
import shutil
import tomllib
from dataclasses import replace

import pytest

import agentgym
from agentgym import Message, ToolCall
from agentgym.agents.roles.roles import Roles
from agentgym.core.tree_files import tree_line
from tests.support import vision
from tests.support.chat_server import chat_server, completion
from tests.support.judges import longer_is_better
from tests.support.paths import ROOT

CALCULATOR = f"{ROOT}/envs/calculator.py:Calculator-v0"


def files(pattern):
    return pytest.mark.parametrize("path", sorted(ROOT.glob(pattern)), ids=lambda path: path.name)


@pytest.fixture
def problems(tmp_path, monkeypatch):
    (tmp_path / "gsm8k").mkdir()
    (tmp_path / "gsm8k" / "test.jsonl").write_text(
        '{"question": "40 x 30?", "answer": "40 x 30 = 1200\\n#### 1,200"}\n'
    )
    monkeypatch.setenv("AGENTGYM_DATA", str(tmp_path))


@files("envs/*.py")
def test_environment_passes_check(path, problems):
    models = {"user": lambda messages, tools: "###STOP###" if messages[3:] else "Hello.", "judge": lambda *_: "yes"}
    with Roles(models).in_use():
        report = agentgym.check(str(path), episodes=2, strict=True)
    assert report.passed, str(report)


@pytest.fixture(scope="module")
def earlier_run(tmp_path_factory, tiny_model):
    """A folder with what some recipes say to make first. Scripted agents stand in for the quickstart."""
    folder = tmp_path_factory.mktemp("examples")
    run = folder / "runs" / "quickstart"
    shutil.copytree(tiny_model, run / "model")
    (run / "trees").mkdir()
    won, lost = (agentgym.collect("Lookup-v0", agent, limit=5) for agent in ("oracle", "random"))
    trees = [replace(first, episodes=first.episodes + second.episodes) for first, second in zip(won, lost, strict=True)]
    (run / "trees" / "000001-train.jsonl").write_text("".join(map(tree_line, trees)))
    agentgym.export(run, out=folder / "runs" / "successes.jsonl", successes=True)
    return folder


@pytest.mark.slow
@files("trainers/*.toml")
def test_recipe_takes_a_step(path, tiny_model, tmp_path, request, monkeypatch):
    monkeypatch.chdir(request.getfixturevalue("earlier_run") if path.name.startswith("lookup_") else ROOT)
    if "Terminal-v0" in path.read_text():
        request.getfixturevalue("sandboxed")
    if data := tomllib.loads(path.read_text())["env"].get("data") if "[env]" in path.read_text() else None:
        request.getfixturevalue("benchmark_file")(data)
    small = ["eval.tasks=1", "rollout.max_turns=2", "rollout.max_turn_tokens=4"]
    if "gpu" in path.name:
        small += ["engine=local", "workers.count=0"]
    if "smolvlm" in path.name:
        tiny_model = vision.write(tmp_path / "model", "idefics3")
        small += ["warm_start.steps=1", "warm_start.tasks_per_step=1"]
        small += [f"model.image_options.{key}.longest_edge=16" for key in ("size", "max_image_size")]
    if "alfworld" in path.name:
        small += ["warm_start.steps=1", "warm_start.tasks_per_step=1", "warm_start.only_successes=false"]
    if "raft" in path.name:
        small.append("episodes=runs/quickstart")  # the tiny model has no success of its own
    with chat_server(
        lambda body: completion(longer_is_better([*map(Message.from_dict, body["messages"])], ()))
    ) as judge:
        small += [f"models.judge.name={judge.url}"] if "ruler" in path.name else []
        run = agentgym.train(path, small, model=tiny_model, steps=1, tasks_per_step=1, out=tmp_path / "run")
    assert (run.metrics[-1].get("errors", 0), run.metrics[-1]["update_skipped"]) == (0, 0)


@files("agents/*.py")
def test_agent_wins(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert "won 100 of 100" in capsys.readouterr().out


def test_the_calculator_computes_within_bounds_and_grades_the_number(problems):
    env = agentgym.make(CALCULATOR)
    env.reset()
    cases = [(40, "*", 30), (0.1, "+", 0.2), (1, "/", 0), (1e300, "*", 2), ("nan", "-", 1), (2, "**", 9)]
    results = [env.step(ToolCall("calculate", {"a": a, "op": op, "b": b}))[0] for a, op, b in cases]
    assert results[:2] == ["1200", "0.3"]
    assert all(result.startswith("Error") for result in results[2:])
    assert [env.fork().step(answer)[1] for answer in ("40 x 30 is $1,200.", "1200.0", "12000", "no idea")] == [
        1,
        1,
        0,
        0,
    ]


@pytest.mark.slow
def test_every_real_gsm8k_solution_earns_its_reward(gsm8k):
    answers = {task.prompt: task["answer"] for task in agentgym.load_tasks(gsm8k)}
    trees = agentgym.collect(
        CALCULATOR, lambda messages, tools: answers[messages[-1].content], env_options={"data": gsm8k}
    )
    assert sum(tree.episodes[0].success for tree in trees) == 1319


@pytest.mark.slow
def test_the_calculator_trains_the_real_model_on_real_gsm8k(gsm8k, small_model, tmp_path, cli):
    overrides = [f"env={CALCULATOR}", f"env.data={gsm8k}", "steps=2", "tasks_per_step=1", "eval.tasks=2"]
    status, printed, _ = cli("train", "quickstart", *overrides, "--out", tmp_path / "run")
    assert (status, "2/2" in printed, "left out" in printed) == (0, True, False)
    assert (tmp_path / "run" / "model" / "model.safetensors").is_file()
