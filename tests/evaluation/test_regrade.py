"""`agentgym.regrade`: a loose reward is mended, and the stored episodes are scored again."""

import json
from pathlib import Path

import gymnasium
import pytest

import agentgym

TASKS = [{"prompt": f"Say {number}", "answer": str(number)} for number in range(4)]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def quiz(reward, note="Noted.", turn_reward=None, tasks=TASKS):
    def look() -> str:
        """Look around."""
        return note

    return lambda: agentgym.ToolEnv([look], tasks, reward, heldout=0.0, turn_reward=turn_reward)


def loose(answer, task):
    return task["answer"] in answer


def strict(answer, task):
    return task["answer"] == answer


def padder(messages, tools):
    """It looks, and then adds a digit to every answer but that of task 0."""
    if messages[-1].role != "tool":
        return agentgym.ToolCall("look", {})
    number = next(message for message in messages if message.role == "user").content[-1]
    return number if number == "0" else f"{number}9"


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def test_a_mended_reward_gives_a_new_evaluation_and_leaves_the_old_one():
    [before] = agentgym.evaluate(quiz(loose), padder, samples=2, out="old", progress=False)
    stored = contents("old")
    [after] = agentgym.regrade("old", env=quiz(strict), out="new", progress=False)
    assert (before["successes"], after["successes"], after["episodes"], after["reward"]) == (8, 2, 8, 0.25)
    assert contents("old") == stored
    assert json.loads(Path("new/summary.json").read_text())["results"] == [after]
    assert agentgym.compare("old", "new")[0]["difference"] == -0.75


def test_an_episode_that_was_cut_off_gets_the_new_turn_rewards_and_stays_cut_off():
    agentgym.evaluate(quiz(loose), padder, max_turns=1, out="old", progress=False)
    [after] = agentgym.regrade("old", env=quiz(loose, turn_reward=lambda *_: -0.5), out="new", progress=False)
    assert (after["reward"], after["endings"]) == (-0.5, {"turn_limit": 4})


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (quiz(strict, note="Changed."), "its turn 1 drew another observation"),
        (quiz(strict, tasks=TASKS[:3]), "now has other tasks"),
        (None, "name that with --env"),
    ],
)
def test_another_course_is_refused_and_nothing_is_written(env, message):
    agentgym.evaluate(quiz(loose), padder, out="old", progress=False)
    with pytest.raises(agentgym.ConfigError, match=message):
        agentgym.regrade("old", env=env, out="new", progress=False)
    assert not Path("new").exists()


@pytest.mark.parametrize(("env", "agent"), [("smoke", "random"), ("TicTacToe-v0", "random"), ("Lookup-v0", "model")])
def test_an_unchanged_environment_gives_the_same_episodes_and_results(env, agent, cli, tiny_model):
    limits = {"max_turn_tokens": 3, "max_turns": 2} if agent == "model" else {}
    player = tiny_model if agent == "model" else agent
    before = agentgym.evaluate(env, player, limit=3, samples=2, out="old", progress=False, **limits)
    assert json.loads(cli("regrade", "old", "--out", "new", "--json")[1]) == before

    def played(folder):
        trees = agentgym.read_trees(folder)
        return {(tree.env, tree.task): [(node.text, node.tokens) for node in tree.nodes()] for tree in trees}

    assert played("new") == played("old")


def test_a_suites_averages_are_taken_again():
    Path("suite.toml").write_text(
        'limit = 2\n[envs.a]\nid = "Lookup-v1"\n[envs.b]\nid = "GuessNumber-v1"\n'
        '[averages]\nboth = { of = ["a", "b"] }\n'
    )
    agentgym.evaluate("suite.toml", "oracle", out="old", progress=False)
    agentgym.regrade("old", out="new", progress=False)
    assert json.loads(Path("new/summary.json").read_text())["averages"]["both"]["success_rate"] == 1


def test_a_mistyped_option_is_not_taken_for_a_missing_file():
    agentgym.evaluate("Lookup-v1", "oracle", limit=1, out="old", progress=False)
    with pytest.raises(agentgym.ConfigError, match='Did you mean "hops"') as raised:
        agentgym.regrade("old", env_options={"hopps": 2})
    assert "--env" not in str(raised.value)


def test_a_training_run_is_regraded_step_by_step_and_its_branches_stay_shared(tiny_model):
    sampler = {"name": "tree", "trees": 1, "branches": 3}
    rollout = {"max_turn_tokens": 3, "max_turns": 3}
    recipe = {"model": str(tiny_model), "env": "GuessNumber-v1", "steps": 1, "tasks_per_step": 2}
    agentgym.train(recipe | {"sampler": sampler, "rollout": rollout, "eval": {"tasks": 0}}, out="old", progress=False)

    class Paid(gymnasium.Wrapper):
        def step(self, action):
            observation, _, *rest, _ = self.env.step(action)
            return observation, 0.25, *rest, {}

    [step] = agentgym.regrade("old", env=lambda: Paid(agentgym.make("GuessNumber-v1")), out="new", progress=False)
    assert (step["step"], step["phase"], step["reward"]) == (1, "train", 0.75)
    assert step["reward_before"] == pytest.approx(json.loads(Path("old/metrics.jsonl").read_text())["reward"])
    for old, new in zip(agentgym.read_trees("old"), agentgym.read_trees("new"), strict=True):
        distinct = [len({turn for episode in tree.episodes for turn in episode.turns}) for tree in (old, new)]
        assert distinct[0] == distinct[1] < 3 * len(old.episodes)
        assert all(episode.advantages is None for episode in new.episodes)
    with pytest.raises(agentgym.ConfigError, match="only the trees that regrade wrote"):
        agentgym.explain("new")
