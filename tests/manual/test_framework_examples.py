"""The programs in agents/programs that use the Agents SDK, the `anthropic` client and LangGraph."""

import json
import sys

import pytest

import agentgym
from agentgym import ToolCall
from tests.manual.test_own_agent_examples import ENV, careful
from tests.support.paths import ROOT
from tests.support.programs import is_one_sequence

PROGRAMS = ROOT / "agents" / "programs"
every_example = pytest.mark.parametrize("name", ["with_agents_sdk.py", "with_anthropic.py", "with_langgraph.py"])


@every_example
@pytest.mark.parametrize(
    "form", [pytest.param("function", marks=pytest.mark.slow), pytest.param("command", marks=pytest.mark.long)]
)
def test_an_example_is_evaluated_and_wins_with_a_careful_model(name, form, tmp_path):
    program = f"{PROGRAMS / name}:solve" if form == "function" else [sys.executable, str(PROGRAMS / name)]
    agentgym.evaluate(ENV, careful, limit=1, env_options={"program": program}, out=tmp_path)
    [result] = json.loads((tmp_path / "summary.json").read_text())["results"]
    [tree] = agentgym.read_trees(tmp_path)
    [episode] = tree.episodes
    assert (result["successes"], episode.outcome_rewards) == (1, {"outcome": 1, "found": 0.4})
    assert is_one_sequence(episode)


@pytest.mark.slow
@every_example
@pytest.mark.parametrize(
    "action",
    ["Nowhere.", ToolCall("lookup", {"name": "Nobody"}), ToolCall("fly"), ToolCall("answer", error="broken")],
    ids=["text", "endless", "unknown tool", "unreadable"],
)
def test_an_example_survives_a_poor_model(name, action):
    options = {"program": f"{PROGRAMS / name}:solve"}
    [tree] = agentgym.collect(ENV, lambda messages, tools: action, limit=1, env_options=options)
    [episode] = tree.episodes
    assert (episode.success, episode.outcome_rewards) == (False, {"outcome": 0, "found": 0})
    assert len(episode.turns) <= 3


@pytest.mark.long
@pytest.mark.parametrize("name", ["with_agents_sdk.py", "with_anthropic.py"])
def test_the_real_model_trains_a_step_through_an_example(name, small_model, tmp_path):
    keys = {"model": small_model, "env.program": f"{PROGRAMS / name}:solve", "steps": 1, "eval.tasks": 2}
    run = agentgym.train(ROOT / "trainers" / "own_agent.toml", keys, out=tmp_path / "run", progress=False)
    episodes = [episode for tree in agentgym.read_trees(run.path) for episode in tree.episodes]
    assert {episode.error for episode in episodes} == {None}
    assert run.metrics[-1]["logprob_gap"] < 1e-3
    assert run.metrics[-1]["grad_norm"] > 0
    longer = [episode for episode in episodes if len(episode.turns) > 1]
    assert longer
    assert all(map(is_one_sequence, longer))
