"""The programs in agents/programs that use only the `openai` package."""

import ast
import json
import sys

import pytest

import agentgym
from agentgym import ToolCall
from agentgym.agents.model_agent import ModelAgent
from agentgym.base.concurrency import run_sync
from agentgym.chat.chat import Chat
from agentgym.gym.registry import env_factory
from agentgym.methods.samplers.chain import ChainSampler
from agentgym.rollout.ray.workers import RayWorkers
from agentgym.rollout.settings import RolloutSettings, WorkerSettings
from agentgym.seams import Plugin
from tests.interop.test_program_tokens import DATA, program, user
from tests.support import models
from tests.support.chat_server import chat_server, completion, refusal
from tests.support.paths import ROOT

ENV = f"{ROOT}/trainers/own_agent.py:OwnLookup-v0"
PROGRAMS = [ROOT / "agents" / "programs" / name for name in ("compacting.py", "lookup.py")]


def careful(messages, tools):
    """Takes one wrong turn, and then follows the records."""
    last = messages[-1].content
    word = last.split()[2] if last.endswith("?") else last.split()[-1].rstrip(".")
    if tools:
        return ToolCall("answer", {"city": word}) if " lives in " in last else ToolCall("lookup", {"name": word})
    if last.endswith("?"):
        return "LOOKUP Nobody"
    if "no such record" in last:
        return f"LOOKUP {messages[1].content.split()[2]}\nand more"
    return f"ANSWER {word}" if " lives in " in last else f"LOOKUP {word}"


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.name)
@pytest.mark.parametrize("form", ["function", pytest.param("command", marks=pytest.mark.slow)])
def test_an_example_wins_with_a_careful_model(path, form):
    imports = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert {getattr(node, "module", node.names[0].name) for node in imports} - sys.stdlib_module_names == {"openai"}
    program = f"{path}:solve" if form == "function" else [sys.executable, path]
    [tree] = agentgym.collect(ENV, careful, limit=1, env_options={"program": program})
    [episode] = tree.episodes
    assert (episode.success, episode.outcome_rewards) == (True, {"outcome": 1, "found": 0.4})
    assert sum(node.parent is None for node in tree.nodes()) == {"lookup": 1, "compacting": 2}[path.stem]


@pytest.mark.slow
def test_the_environment_passes_check():
    report = agentgym.check(ENV, episodes=1)
    assert report.passed, str(report)


def test_a_program_is_evaluated_with_an_endpoint_which_alone_gets_the_key(cli, tmp_path, monkeypatch):
    def model(body):
        call = careful([agentgym.Message("user", body["messages"][-1]["content"])], body["tools"])
        return completion(calls=[(call.name, json.dumps(call.arguments))])

    monkeypatch.setenv("OPENAI_API_KEY", "the-real-key")
    with chat_server(model) as server:
        status, *_ = cli("eval", ENV, "--agent", server.url, "--model", "served", "--limit", 2, "--out", tmp_path)
    [result] = json.loads((tmp_path / "summary.json").read_text())["results"]
    assert (status, result["successes"], result["input_tokens"]) == (0, 2, 30)
    assert ({body["model"] for body in server.bodies}, set(server.keys)) == ({"served"}, {"Bearer the-real-key"})


def test_a_program_is_told_an_endpoints_usage_and_ends_when_its_context_is_full():
    def talk(ask):
        ask(user(f"{ask(user('a'), stop='!').usage.total_tokens} tokens"))

    def model(body):
        first = body["messages"] == [user("a")]
        return completion("b!c", usage=(7, 4)) if first else refusal(400, "maximum context length")

    with chat_server(model) as server:
        [tree] = agentgym.collect(lambda: agentgym.ProgramEnv(program(talk), DATA), {"name": server.url, "model": "m"})
    assert (tree.episodes[0].ending, server.bodies[1]["messages"]) == ("token_limit", [user("11 tokens")])


@pytest.mark.long
def test_a_program_runs_on_a_ray_worker_while_the_policy_stays_here(monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    tokenizer, make_env = models.tokenizer("smollm2"), env_factory(ENV)
    task = make_env().tasks[0]
    replies = [*(f'lookup("{name}")' for name in task["records"]), f'answer("{task["answer"]}")']
    policy = models.ScriptedPolicy(tokenizer, *replies)
    with RayWorkers(WorkerSettings(count=1)) as workers:
        collector = workers.collector(
            make_env, ModelAgent(Chat(tokenizer), policy), Plugin("chain", ChainSampler(1)), RolloutSettings()
        )
        [tree] = run_sync(collector.collect([task.id]))
    [episode] = tree.episodes
    assert episode.success
    assert [turn.action.parent.context() for turn in episode.turns] == [list(r.tokens) for r in policy.requests]


@pytest.mark.long
def test_the_program_improves_on_the_lookup_task_through_the_proxy(small_model, tmp_path):
    run = agentgym.train(ROOT / "trainers" / "own_agent.toml", out=tmp_path / "run")
    first, *_, last = run.metrics
    assert (first["eval/tasks"], sum(line.get("errors", 0) for line in run.metrics)) == (100, 0)
    assert first["eval/success_rate"] <= 0.4
    assert last["eval/success_rate"] >= 0.7
    assert max(line["logprob_gap"] for line in run.metrics[1:]) < 1e-3
