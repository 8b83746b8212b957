"""Finding the turn that lost a stored episode."""

import json
import random

import pytest

import agentgym
from agentgym import ConfigError, InfrastructureError, ToolCall
from agentgym.evaluation.blame.search import Search

CODE = """
import itertools, agentgym

class Path(agentgym.ToolEnv):
    "Walk on until the turns run out. A jump loses, and nothing shows it before the end."
    def __init__(self, turns=12, forkable=True, replayable=False, **options):
        super().__init__(data=[{"prompt": "Go."}, {"prompt": "Go on."}], heldout=0.0, max_turns=turns, **options)
        self.forkable, self.replayable = forkable, replayable
    def setup(self, task):
        self.fell = False
    @agentgym.tool
    def walk(self) -> str:
        "Walk."
        return "On."
    @agentgym.tool
    def jump(self) -> str:
        "Jump."
        self.fell = True
        return "On."
    @agentgym.tool
    def look(self) -> int:
        "Look at a counter that no seed controls."
        return next(COUNTER)
    def grade(self, answer):
        return not self.fell

COUNTER = itertools.count()
agentgym.register("Path-v0", Path)
"""


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "path.py").write_text(CODE)
    return "path.py"


def walker(odd_turn=None, odd_tool="jump", turns=12):
    def agent(messages, tools):
        turn = (len(messages) + 1) // 2
        return "Done." if turn == turns else ToolCall(odd_tool if turn == odd_turn else "walk")

    return agent


def evaluate(env, agent, **options):
    agentgym.evaluate(env, agent, out="run", progress=False, **options)


@pytest.mark.parametrize("mistake", [1, 7, 11])
@pytest.mark.parametrize("options", [{}, {"forkable": False, "replayable": True}], ids=["forked", "replayed"])
def test_it_names_a_mistake_that_shows_only_at_the_end(path, mistake, options):
    evaluate(path, walker(mistake), env_options=options)
    found = agentgym.blame("run", "0", walker(), samples=8, progress=False)
    assert (found["turn"], found["tool"], found["winning_action"]) == (mistake, "jump", "walk()")
    before, after = found["values"][mistake - 1 : mistake + 1]
    assert (before["successes"], before["samples"], after["successes"], after["samples"]) == (8, 8, 0, 8)
    assert before["ci95"] == pytest.approx([0.6756, 1], abs=1e-4)  # Wilson's interval for 8 of 8
    assert [entry["turn"] for entry in found["values"]] == list(range(1, 13))
    assert found["episodes"] == sum(entry["samples"] for entry in found["values"]) <= 6 * 8


def test_an_agent_that_never_wins_blames_no_turn(path, capsys):
    evaluate(path, walker(3))
    found = agentgym.blame("run", "0", lambda *_: ToolCall("jump"), samples=8)
    assert (found["turn"], found["winning_action"]) == (None, None)
    assert "Try a stronger one" in capsys.readouterr().out


def test_the_search_finds_a_fall_under_noise_within_a_third_of_the_samples():
    draws = random.Random(0)
    named = 0
    for _ in range(60):
        mistake = draws.randrange(30)
        search = Search(30, 16)
        while probe := search.next_probe():
            turn, count = probe
            search.record(turn, count, [turn <= mistake and draws.random() < 0.6 for _ in range(count)])
        assert search.played.sum() <= 30 * 16 / 3
        named += search.verdict()[0] == mistake
    assert named >= 54


def test_the_command_examines_a_whole_evaluation(path, cli):
    assert cli("eval", "Lookup-v1", "--agent", "random", "--limit", "3", "--out", "run")[0] == 0
    status, printed, _ = cli("blame", "run", "--agent", "oracle", "--limit", "2", "--json", "--out", "why")
    found = json.loads(printed)
    assert (status, len(found["failures"]), sum(found["by_tool"].values())) == (0, 2, 2)
    assert len(list(agentgym.read_trees("why"))) == 2


def test_an_environment_given_for_a_suite_needs_the_name_that_it_is_for(path, tmp_path):
    (tmp_path / "suite.toml").write_text(
        'limit = 1\n[envs.own]\nid = "path.py"\nsplit = "all"\n[envs.lookup]\nid = "Lookup-v1"\n'
    )
    evaluate("suite.toml", walker(3))
    with pytest.raises(ConfigError, match="Choose it with --name: lookup, own"):
        agentgym.blame("run", None, walker(), env=path)
    found = agentgym.blame("run", None, walker(), env=path, name="own", progress=False)
    assert found["by_tool"] == {"jump": 1}


def test_a_whole_evaluation_is_summed_up_by_tool_and_turn(path):
    evaluate(path, walker(4))
    found = agentgym.blame("run", None, walker(), samples=4, progress=False)
    assert (found["by_tool"], found["by_turn"], found["unexplained"]) == ({"jump": 2}, {"4": 2}, 0)


def test_the_branches_are_one_tree_that_step_level_dpo_trains_on(path, tiny_model):
    evaluate(path, walker(2, turns=4), env_options={"turns": 4})
    found = agentgym.blame("run", "0", walker(turns=4), samples=2, out="why", progress=False)
    [tree] = agentgym.read_trees("why")
    failed, *branches = tree.episodes
    assert (failed.success, len(branches)) == (False, found["episodes"])
    assert any(branch.success and branch.turns[0] is failed.turns[0] for branch in branches)
    recipe = {"model": tiny_model, "preset": "step-dpo", "episodes": "why", "steps": 1, "tasks_per_step": 1}
    [metrics] = agentgym.train(recipe, out="trained", progress=False).metrics
    assert (metrics["pairs"] >= 1, metrics["update_skipped"]) == (True, 0)


def test_a_training_runs_episode_keeps_its_sampled_tokens(train, tiny_model, tmp_path):
    run = train("env=GuessNumber-v1", "env.max_turns=2", "steps=1", "eval.tasks=0")
    stored = next(agentgym.read_trees(run.path))
    agentgym.blame(run.path, stored.task, tiny_model, samples=2, out=tmp_path / "why", progress=False)
    [tree] = agentgym.read_trees(tmp_path / "why")
    assert tree.episodes[0].turns[-1].action.context() == stored.episodes[0].turns[-1].action.context()


def test_what_cannot_be_replayed_is_refused_with_the_reason(path):
    def looks_and_jumps(messages, tools):
        return walker(1, "look")(messages, tools) if len(messages) < 3 else walker(2)(messages, tools)

    evaluate(path, looks_and_jumps)
    with pytest.raises(ConfigError, match="turn 1 drew another observation"):
        agentgym.blame("run", "0", walker())
    with pytest.raises(agentgym.ForkError, match="neither forked nor replayed"):
        agentgym.blame("run", "0", walker(), env_options={"forkable": False})


def test_an_agent_that_breaks_is_an_error_and_not_a_verdict(path):
    evaluate(path, walker(3))
    with pytest.raises(InfrastructureError, match="ZeroDivisionError"):
        agentgym.blame("run", "0", lambda *_: 1 / 0, samples=2)


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("7", {}, 'no episode of the task "7"'),
        ("0", {}, "succeeded"),
        ("0", {"sample": 3}, "does not exist"),
        (None, {}, "no failed episode"),
        ("0", {"name": "Pth-v0"}, 'Did you mean "Path-v0"'),
    ],
)
def test_an_episode_that_cannot_be_blamed_is_named(path, task, options, message):
    evaluate(path, walker())
    with pytest.raises(ConfigError, match=message):
        agentgym.blame("run", task, walker(), **options)
