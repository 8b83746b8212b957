"""Inspect's tasks as environments, against Inspect's own runner. Inspect is imported only when a test runs."""

import asyncio
import importlib.util
import json
import logging
import os
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import cloudpickle
import pytest
import rich

import agentgym
from agentgym import ConfigError, ToolCall
from agentgym.core.messages import ChatReply
from agentgym.gym.registry import env_factory
from tests.support.inspect_scripts import COMPARED, grade, play
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow

TASKS = ROOT / "tests/support/inspect_tasks.py"


def as_agent(script, seen=None):
    async def agent(messages, tools):
        said = [[message.role, message.content] for message in messages]
        if seen is not None:
            seen.append([said, [tool["function"]["name"] for tool in tools]])
        await asyncio.sleep(0)
        move = script(said)
        return move if isinstance(move, str) else ToolCall(*move)

    return agent


def collect(task, agent=None, *, models=None, rollout=None, **options):
    """The episode of each sample, by its id."""
    task = f"{TASKS}@{task}" if isinstance(task, str) else task
    trees = agentgym.collect(
        "Inspect-v0",
        agent or as_agent(play),
        tasks="all",
        sampler={"name": "chain", "samples": 1},
        env_options={"task": task, **options},
        models=models,
        **{"retries": 0, "episode_timeout": 30} | (rollout or {}),
    )
    return {tree.task: tree.episodes[0] for tree in trees}


def small_task(solver=None, score=None, prompt="5", **settings):
    """A task of one sample, from plain `solve(state, generate)` and `score(state, target)` functions."""
    from inspect_ai import Task, scorer
    from inspect_ai import solver as solvers
    from inspect_ai.dataset import Sample

    @solvers.solver
    def own_solver():
        return solver

    @scorer.scorer(metrics=[scorer.mean()])
    def own():
        return score

    steps = own_solver() if solver else solvers.generate()
    return Task([Sample(prompt, target="5")], solver=steps, scorer=own() if score else scorer.match(), **settings)


def scored(value, **settings):
    from inspect_ai.scorer import Score

    async def score(state, target):
        return None if value is None else Score(value=value)

    return small_task(score=score, **settings)


@pytest.fixture(scope="module")
def under_inspect(tmp_path_factory):
    """In another process, since Inspect's runner takes over the logger and the console."""
    folder = tmp_path_factory.mktemp("inspect")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("INSPECT_")}
    folders = dict.fromkeys(["XDG_DATA_HOME", "XDG_CACHE_HOME"], str(folder))
    variables = inherited | folders | {"PYTHONPATH": str(ROOT)}
    program = """
import sys
sys.modules.update(openai=None, anthropic=None)  # Inspect would spend seconds on importing them
from tests.support.inspect_tasks import write_results
write_results("results.json")
"""
    command = [sys.executable, "-c", program]
    subprocess.run(command, cwd=folder, env=variables, check=True, timeout=300)
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("name", COMPARED)
def test_the_scores_and_the_requests_are_those_of_inspect_s_own_runner(name, under_inspect):
    expected = under_inspect[name]
    seen = []
    options = {"sandbox": "local"} if name == "in_a_shell" else {}
    episodes = collect(name, as_agent(play, seen), models={"grader": as_agent(grade)}, **options)
    assert [episode.error for episode in episodes.values()] == [None] * len(episodes)
    assert {id: episode.scores for id, episode in episodes.items()} == expected["scores"]
    assert sorted(seen) == sorted(expected["seen"])
    assert [id for id, episode in episodes.items() if episode.ending == "truncated"] == expected["limited"]
    for id, episode in episodes.items():
        first = next(iter(expected["scores"][id].items()))
        assert list(episode.outcome_rewards.items()) == [first]
        assert episode.success == (first[1] == 1)


def test_the_compared_tasks_have_both_right_and_wrong_answers(under_inspect):
    def firsts(name):
        return [next(iter(scores.values())) for scores in under_inspect[name]["scores"].values()]

    assert firsts("with_tools") == firsts("reacting") == firsts("basic") == [1, 1, 0]
    assert firsts("banking") == [0.25, 0.75, 1]
    assert firsts("graded") == [1, 0.5, 0]
    assert firsts("in_a_shell") == firsts("choosing")[::-1] == [1, 0]
    assert under_inspect["limited"]["limited"] == ["2", "3"]


def test_many_episodes_wait_for_the_policy_at_once_and_each_has_its_own_store():
    from inspect_ai.model import GenerateConfig

    from tests.support import inspect_tasks

    everyone = asyncio.Barrier(48)
    scripted = as_agent(play)

    async def agent(messages, tools):
        await everyone.wait()
        return await scripted(messages, tools)

    task = inspect_tasks.banking()
    task.config = GenerateConfig(max_connections=2)
    sampler = {"name": "chain", "samples": 48}
    [tree] = agentgym.collect(
        "Inspect-v0", agent, tasks=["2"], sampler=sampler, env_options={"task": task}, episode_timeout=30
    )
    assert [episode.scores for episode in tree.episodes] == [{"balance": 0.75}] * 48


def test_a_tiny_model_trains_on_its_own_tokens_and_the_grader_s_are_counted_apart(tiny_model, tmp_path):
    import transformers

    from tests.support import models

    source = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import GenerateConfig, get_model
from inspect_ai.scorer import Score, mean, scorer
from inspect_ai.solver import generate, user_message

@scorer(metrics=[mean()])
def judged():
    model = get_model()
    async def score(state, target):
        verdict = await model.generate("Rate this: " + state.output.completion, config=GenerateConfig(max_tokens=2))
        return Score(value=sum(map(ord, state.output.completion + verdict.completion)) % 101 / 101)
    return score

@task
def talk():
    solver = [generate(cache=True), user_message("More."), generate()]
    return Task([Sample("Go.")], solver=solver, scorer=judged(), config=GenerateConfig(max_tokens=5, temperature=0))
"""
    (tmp_path / "talk.py").write_text(source)
    recipe = {"model": tiny_model, "env": {"id": "Inspect-v0", "task": f"{tmp_path}/talk.py@talk", "heldout": 0}}
    keys = {"steps": 1, "tasks_per_step": 1, "sampler": {"name": "chain", "samples": 3}, "rollout.temperature": 0.7}
    run = agentgym.train(recipe, keys | {"models.grader": tiny_model}, out=tmp_path / "run", progress=False)
    metrics = run.metrics[-1]
    assert metrics["logprob_gap"] < 1e-4
    assert metrics["grad_norm"] > 0
    assert metrics["models/grader/calls"] == 3
    [tree] = agentgym.read_trees(run.path)
    module = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    for episode in tree.episodes:
        first, second = [turn.action for turn in episode.turns]
        assert second.parent.parent is first
        for action in (first, second):
            assert len(action.tokens) <= 5
            plain = models.plain_logprobs(module, action.parent.context(), action.tokens, 0.7)
            assert action.logprobs == pytest.approx(plain.tolist(), abs=1e-4)


def test_a_call_that_cannot_be_read_is_answered_and_the_conversation_goes_on_below_it():
    replies = iter([agentgym.Message("assistant", "", [ToolCall("add", error="no closing brace")], "Hm."), "5"])
    with closing(agentgym.make("Inspect-v0", task=f"{TASKS}@with_tools")) as env:
        env.reset(options={"task": "1"})
        assert env.tools[0]["function"]["parameters"]["required"] == ["a", "b"]
        observation, *_, info = env.step(next(replies))
        assert observation == "Error: could not read the call: no closing brace"
        assert (info["request"].after, info["request"].messages[0].call_id) == (0, "call_0")
        assert env.step(next(replies))[1:4] == (1.0, True, False)
        with pytest.raises(agentgym.AgentGymError, match="No episode is running"):
            env.step("5")


def test_pictures_in_a_sample_reach_the_agent(tmp_path):
    import PIL.Image
    from inspect_ai.model import ChatMessageUser, ContentImage, ContentText

    PIL.Image.new("RGB", (3, 2), "red").save(tmp_path / "red.png")
    content = [ContentText(text="What is this?"), ContentImage(image=str(tmp_path / "red.png"))]
    with closing(agentgym.InspectEnv(small_task(prompt=[ChatMessageUser(content=content)]))) as env:
        _, info = env.reset()
        assert env.shows_images
        assert info["request"].messages[0].parts == ["What is this?", (tmp_path / "red.png").read_bytes()]


def test_the_reward_is_a_named_score_a_weighted_sum_or_the_headline():
    from inspect_ai import task_with

    from tests.support import inspect_tasks

    assert collect("many_scores", reward="manner/tone")["1"].outcome_rewards == {"manner/tone": 0.5}
    weighted = collect("many_scores", reward={"match": 2, "manner/messages": -0.25})
    assert weighted["1"].outcome_rewards == {"match": 2, "manner/messages": -1}
    headlined = task_with(inspect_tasks.many_scores(), headline_metric="manner.messages")
    assert collect(headlined)["1"].outcome_rewards == {"manner/messages": 4}
    with pytest.raises(ConfigError, match=r'no score "manner/ton". Did you mean "manner/tone"'):
        collect("many_scores", reward="manner/ton")


def test_no_other_score_takes_the_place_of_a_headline_that_is_missing():
    from inspect_ai.scorer import match

    with pytest.raises(ConfigError, match='no score "own/right"'):
        collect(scored({"format": 1}, headline_metric="own.right"))
    with pytest.raises(ConfigError, match=r'headline_metric names "owns".*Did you mean "own"'):
        agentgym.InspectEnv(scored(1, headline_metric="owns"))
    assert collect(scored(1, headline_metric="owns"), reward="own")["1"].success
    empty = scored({})
    empty.scorer.append(match())
    assert 'left "own" unscored' in collect(empty)["1"].error


def test_the_solver_is_told_why_a_reply_ended_and_gets_only_what_it_asked_for():
    outputs = []

    async def solve(state, generate):
        for _ in range(4):
            await generate(state, tool_calls="none", stop_seqs=["END"], parallel_tool_calls=False)
            outputs.append(state.output)
        return state

    with closing(agentgym.InspectEnv(small_task(solve))) as env:
        env.reset()
        env.step(ChatReply("assistant", withheld=True))
        env.step(ChatReply("assistant", "It is", cut_short=True))
        env.step("5END6")
        env.step(agentgym.Message("assistant", "", [ToolCall("first"), ToolCall("second")]))
    assert [output.stop_reason for output in outputs] == ["content_filter", "max_tokens", "stop", "tool_calls"]
    assert outputs[2].completion == "5"
    assert [call.function for call in outputs[3].message.tool_calls] == ["first"]


def test_a_score_that_is_missing_is_an_error_and_one_that_is_no_number_is_refused():
    assert 'left "own" unscored' in collect(scored(float("nan")))["1"].error
    assert 'left "own/key" unscored' in collect(scored(None), reward="own/key")["1"].error
    with pytest.raises(ConfigError, match="is 'polite', which is not a number"):
        collect(scored("polite"))
    with pytest.warns(UserWarning, match='"own/tone" has values that are not numbers'):
        assert collect(scored({"right": "C", "tone": "polite", "unknown": None}))["1"].scores == {"own/right": 1}


def test_a_model_graded_task_without_a_grader_is_refused_before_the_agent_plays():
    seen = []
    with pytest.raises(ConfigError, match=r'no model with the role "grader".*--models grader=NAME'):
        collect("graded", as_agent(play, seen))
    assert seen == []
    renamed = collect("graded", model_roles={"grader": "judge"}, models={"judge": as_agent(grade)})
    assert renamed["2"].scores == {"model_graded_qa": 0.5}


def test_a_grader_that_is_missing_or_fails_is_never_the_policy_nor_a_zero():
    from inspect_ai.model import get_model
    from inspect_ai.scorer import Score

    async def forgiving(state, target):
        try:
            return Score(value=(await get_model().generate("1")).completion)
        except Exception:
            return Score(value=0)

    def broken(messages, tools):
        raise OSError("out of order")

    with pytest.raises(ConfigError, match='no model with the role "grader"'):
        collect(small_task(score=forgiving))
    assert "out of order" in collect(small_task(score=forgiving), models={"grader": broken})["1"].error
    [episode] = collect(small_task(score=forgiving), models={"grader": lambda messages, tools: "0.25"}).values()
    assert (len(episode.turns), episode.scores) == (1, {"own": 0.25})
    unreadable = collect("graded", models={"grader": lambda messages, tools: "Hm."})
    assert 'left "model_graded_qa" unscored' in unreadable["1"].error


def test_a_solver_s_role_is_the_run_s_model_and_one_without_a_model_is_warned_of():
    from inspect_ai.model import get_model

    async def solve(state, generate):
        state.user_prompt.text = (await get_model(role="customer").generate("7")).completion
        return await generate(state)

    [episode] = collect(small_task(solve), models={"customer": lambda messages, tools: "5"}).values()
    assert (len(episode.turns), episode.success) == (1, True)
    with pytest.warns(UserWarning, match='role "customer", which has no model.*the policy'):
        assert len(collect(small_task(solve))["1"].turns) == 2


def test_the_episode_s_timeout_lets_a_scorer_finish_and_reward_timeout_does_not():
    from inspect_ai.scorer import Score

    async def slow(state, target):
        await asyncio.sleep(1.5)
        return Score(value=1)

    assert collect(small_task(score=slow), rollout={"episode_timeout": 1})["1"].success
    assert "Raise reward_timeout" in collect(small_task(score=slow), reward_timeout=0.05)["1"].error


def test_a_sample_whose_time_limit_passes_while_the_agent_thinks_is_scored_without_the_reply():
    with closing(agentgym.InspectEnv(small_task(time_limit=1))) as env:
        env.reset()
        time.sleep(1.2)
        assert env.step("5")[1:4] == (0.0, False, True)


def test_a_solver_that_raises_is_an_error_unless_the_task_scores_errors():
    async def solve(state, generate):
        await generate(state)
        raise KeyError("lost")

    assert collect(small_task(solve))["1"].error == "The Inspect task raised KeyError: 'lost'"
    assert collect(small_task(solve, score_on_error=True))["1"].success


def test_an_episode_that_is_cut_short_runs_the_task_s_cleanup_and_removes_its_sandbox():
    from inspect_ai.util import sandbox

    folders = []

    async def solve(state, generate):
        while True:
            await generate(state)

    async def cleanup(state):
        folders.append((await sandbox().exec(["pwd"])).stdout.strip())

    task = small_task(solve, cleanup=cleanup, sandbox="local")
    [episode] = collect(task, sandbox="local", rollout={"max_turns": 2}).values()
    assert (episode.ending, episode.outcome_rewards) == ("turn_limit", {})
    [folder] = map(Path, folders)
    assert folder.is_absolute()
    assert not folder.exists()


def test_branching_is_refused_at_the_start_unless_the_task_is_replayable():
    def branch(**options):
        options["task"] = f"{TASKS}@banking"
        return agentgym.collect("Inspect-v0", as_agent(play), tasks=["3"], sampler="tree", env_options=options)

    with pytest.raises(agentgym.ForkError, match=r"cannot be copied while it runs.*replayable=True"):
        branch()
    [tree] = branch(replayable=True)
    assert all(episode.scores == {"balance": 1} for episode in tree.episodes)
    assert len({id(episode.turns[0]) for episode in tree.episodes}) < len(tree.episodes)


def test_a_run_loads_the_task_once_and_can_send_it_to_a_worker_and_knows_its_file(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(TASKS.read_text())
    factory = env_factory("Inspect-v0", {"task": f"{file}@with_tools", "task_args": {"instructions": "Add."}})
    factory().close()
    file.unlink()
    assert "mine.py" in factory.fixed.code
    with closing(cloudpickle.loads(cloudpickle.dumps(factory))()) as env:
        assert env.reset(options={"task": "1"})[0].startswith("Add.\n")
        assert env.step(ToolCall("add", {"a": 2, "b": 3}))[0] == "5"
        assert env.step("5")[1] == 1


def test_nothing_is_written_shown_or_downloaded(tmp_path, monkeypatch, capfd, caplog):
    import tiktoken
    from inspect_ai.model import get_model

    async def solve(state, generate):
        assert await get_model().count_tokens("A few words.") > 0
        return await generate(state, cache=True)

    downloads = []
    monkeypatch.setattr(tiktoken, "get_encoding", downloads.append)
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    handlers = list(logging.getLogger().handlers)
    assert collect(small_task(solve, sandbox="local"), sandbox="local")["1"].success
    assert (downloads, list(tmp_path.iterdir()), caplog.messages) == ([], [], [])
    assert tuple(capfd.readouterr()) == ("", "")
    assert logging.getLogger().handlers == handlers
    assert not rich.get_console().quiet


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "missing.py@sums"}, '"missing.py@sums" could not be loaded.*No such file'),
        ({"task": "missing.py"}, 'no Inspect task at "missing.py"'),
        ({"task": f"{TASKS}@with_tool"}, "could not be loaded.*'with_tool' not found"),
        ({"task": str(TASKS)}, "holds several Inspect tasks .with_tools, reacting"),
        ({"task": 3}, 'task must be "file.py@name"'),
        ({"task_args": {"instruction": "Add."}}, 'no argument "instruction". Did you mean "instructions"'),
        ({"reward": "mach"}, 'no scorer "mach". Did you mean "match"'),
        ({"reward": {"match": "much"}}, "reward.match='much': give a number"),
        ({"task": f"{TASKS}@in_a_shell"}, 'your own rights. Pass sandbox="docker", or sandbox="local"'),
        ({"sandbox": "bubblewrap"}, "no such provider of sandboxes.*bubblewrap"),
    ],
)
def test_a_mistake_in_the_options_is_refused_when_the_environment_is_made(options, message):
    with pytest.raises(ConfigError, match=message):
        agentgym.make("Inspect-v0", **{"task": f"{TASKS}@with_tools"} | options)


def test_what_a_task_asks_for_in_vain_is_refused_or_warned_of_by_name():
    from inspect_ai.model import GenerateConfig

    from tests.support import inspect_tasks

    async def forcing(state, generate):
        state.tools = [inspect_tasks.add()]
        state.tool_choice = "any"
        return await generate(state)

    async def silent(state, generate):
        return state

    for task, message in [
        (small_task(forcing), "tool_choice='any'"),
        (small_task(config=GenerateConfig(num_choices=2)), "sets num_choices"),
        (small_task(cost_limit=1.0), "has a cost_limit"),
        (small_task(silent), "ended before it asked the model anything. Its solver must"),
        (small_task(message_limit=1), "reached its message limit"),
    ]:
        with pytest.raises(ConfigError, match=message):
            collect(task)
    with pytest.warns(UserWarning, match="sets epochs, which has no effect here. Use --samples"):
        agentgym.InspectEnv(small_task(epochs=3))


def test_a_missing_package_names_the_extra(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "inspect_ai" else find(name))
    with pytest.raises(ConfigError, match=r"needs inspect_ai.*\[inspect\]"):
        agentgym.make("Inspect-v0", task="any.py")
