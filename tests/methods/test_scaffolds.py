"""JitRL and STEP-HRL, the agents that are built round a model."""

import json
import math
from dataclasses import replace

import pytest
import torch

import agentgym
from agentgym import ConfigError, Episode
from agentgym.core.tree import Turn
from agentgym.learner.batches import Batches
from agentgym.methods.scaffolds.step_hrl import ROLE
from tests.support.preset_setups.agents_and_judges import annotator
from tests.support.trees import action, methods, prompt, rows, tensor


class Lock(agentgym.Env):
    """Three dials of three symbols, which chance opens once in 27 tries. What it shows has no letter or digit."""

    blocking = False
    tasks = agentgym.load_tasks([{"prompt": "# . .", "code": "abc"}, {"prompt": "@ . .", "code": "cca"}], heldout=0)

    def reset(self, *, seed=None, options=None):
        self.dial = 0
        return super().reset(seed=seed, options=options)

    def step(self, action):
        right = action == self.oracle()
        self.dial += right
        won = self.dial == 3
        shown = self.task.prompt + " *" * self.dial
        return shown, 0.1 if right else -0.1, won or not right, False, {"success": won}

    def oracle(self):
        return self.task["code"][self.dial]

    def random_action(self, rng):
        return "abc"[rng.integers(3)]


def evaluate(folder, samples=30, **keywords):
    [result] = agentgym.evaluate(Lock, "random", samples=samples, out=folder, progress=False, **keywords)
    return result


def late_success(result):
    return sum(each["success_rate"] for each in result["learning_curve"][-10:]) / 10


def said(trees):
    return {tree.task: [[turn.action.text for turn in each.turns] for each in tree.episodes] for tree in trees}


def test_jitrl_learns_a_lock_that_its_model_cannot_open(tmp_path):
    alone = evaluate(tmp_path / "alone")
    learnt = evaluate(tmp_path / "jitrl", scaffold="jitrl")
    assert alone["success_rate"] < 0.15
    assert "learning_curve" not in alone
    assert late_success(learnt) > 0.8
    assert len(learnt["learning_curve"]) == 30
    assert list(learnt["pass@k"]) == ["1"]


def test_the_authors_words_leave_nothing_of_a_grid_to_match():
    def play(**keywords):
        return said(agentgym.collect(Lock, "random", sampler={"samples": 8}, **keywords))

    assert play(scaffold={"name": "jitrl", "words": "alphanumeric"}) == play() != play(scaffold="jitrl")


@pytest.mark.parametrize(("rule", "low", "high"), [("probabilities", 1, 1), ("logits", 0.85, 0.99)])
def test_the_rule_on_logits_draws_an_action_and_the_other_takes_the_best(rule, low, high):
    """Two even actions with advantages of 1.5 and -1.5 give the better one about sigmoid(3) = 0.95."""

    class Coin(agentgym.Env):
        blocking = False
        tasks = tuple(agentgym.Task(number, "Call it.") for number in range(80))

        def step(self, action):
            return "", float(action == "heads"), True, False, {}

        def random_action(self, rng):
            return ["heads", "tails"][rng.integers(2)]

    trees = agentgym.collect(Coin, "random", sampler={"samples": 2}, scaffold={"name": "jitrl", "rule": rule})
    assert low <= sum(tree.episodes[1].success for tree in trees) / 80 <= high


def test_jitrl_plays_a_remembered_action_that_the_model_no_longer_proposes():
    replies = iter(["a"])
    [tree] = agentgym.collect(
        Lock, lambda messages, tools: next(replies, "b"), limit=1, sampler={"samples": 3}, scaffold="jitrl", max_turns=1
    )
    # The untried "b" is worth 0 or gets a bonus. Once it has failed, "a" is played for certain.
    assert said([tree])["0"][-1] == ["a"]
    assert [turn.action.text for turn in tree.episodes[-1].drafts] == ["b"] * 6


def test_a_resumed_evaluation_has_the_same_memory_and_curve(tmp_path):
    class Interrupted(Lock):
        resets_left = math.inf

        def reset(self, *, seed=None, options=None):
            Interrupted.resets_left -= 1
            if Interrupted.resets_left < 0:
                raise ConfigError("Stopped.")
            return super().reset(seed=seed, options=options)

    def run(name, **keywords):
        options = {"samples": 10, "scaffold": "jitrl", "progress": False, "out": tmp_path / name}
        [result] = agentgym.evaluate(Interrupted, "random", **options, **keywords)
        return result["learning_curve"], said(agentgym.read_trees(tmp_path / name))

    whole = run("whole", concurrency=1)
    Interrupted.resets_left = 11
    with pytest.raises(ConfigError, match="Stopped"):
        run("parts")
    Interrupted.resets_left = math.inf
    assert run("parts", resume=True) == whole == run("parts", resume=True)


def test_the_command_prints_the_curve(cli, tmp_path):
    words = ["rollout.scaffold=jitrl", "rollout.scaffold.draws=2", "--samples", "2", "--limit", "1"]
    _, printed, *_ = cli("eval", "FrozenLake-v1", *words, "--agent", "random", "--out", str(tmp_path / "run"))
    assert "By round: " in printed


@pytest.mark.parametrize(
    ("agent", "keywords", "message"),
    [
        ("jitrl", {}, "needs a model under it"),
        ("random", {"scaffold": "jitrl"}, "each task has one"),
        ("random", {"scaffold": "jitrl", "sampler": "tree"}, "round to round"),
        ("random", {"scaffold": {"name": "jitrl", "alhpa": 1}}, 'Did you mean "alpha"'),
        ("oracle", {"scaffold": "step_hrl"}, "cannot read"),
        (lambda *_: "a", {"scaffold": "step_hrl", "context": "window"}, "rollout.context"),
        (lambda *_: "a", {"scaffold": "step_hrl", "sampler": "cleaner"}, "takes its own turns"),
    ],
)
def test_what_cannot_work_is_refused(agent, keywords, message):
    with pytest.raises(ConfigError, match=message):
        agentgym.collect(Lock, agent, **keywords)


def three_roles(messages, tools):
    """Opens the first lock, in the subtasks and with the notes that `annotator` would give."""
    request = messages[-1].content
    if "You are the planner" in request:
        return "Get to 3." if "Get to 2." in request else "Get to 2."
    if "You are the summariser" in request:
        return annotator(messages, tools)
    dial = request.split("Observation:")[1].count("*")
    return f"{'abc'[dial]}\nSubtask done: {'yes' if dial else 'no'}"


def prompts(episode):
    return [(turn.notes[ROLE], turn.action.parent.messages, turn.action.messages[0].content) for turn in episode.turns]


def test_step_hrl_gives_each_role_a_fresh_prompt_and_the_environment_only_the_action(tmp_path):
    agentgym.register("Lock-v0", Lock)
    options = {"scaffold": "step_hrl", "limit": 1, "max_turns": 3, "progress": False}
    agentgym.evaluate("Lock-v0", three_roles, out=tmp_path / "run", **options)
    [[episode]] = [tree.episodes for tree in agentgym.read_trees(tmp_path / "run")]
    assert episode.success
    shown = [(role, message.content.rpartition("\n\n")[0]) for role, [message], _ in prompts(episode)]
    assert shown == [
        ("planner", "Task:\n# . .\n\nSubtasks so far:\n(none)\n\nNote:\n(none)"),
        ("actor", "Subtask:\nGet to 2.\n\nNote:\n(none)\n\nObservation:\n# . ."),
        ("summariser", "Subtask:\nGet to 2.\n\nNote:\n(none)\n\nAction:\na\n\nResult:\n# . . *"),
        ("actor", "Subtask:\nGet to 2.\n\nNote:\nSaw # . . *\n\nObservation:\n# . . *"),
        ("summariser", "Subtask:\nGet to 2.\n\nNote:\nSaw # . . *\n\nAction:\nb\n\nResult:\n# . . * *"),
        ("planner", "Task:\n# . .\n\nSubtasks so far:\nGet to 2.\n\nNote:\nSaw # . . * *\n\nObservation:\n# . . * *"),
        ("actor", "Subtask:\nGet to 3.\n\nNote:\n(none)\n\nObservation:\n# . . * *"),
    ]
    [again] = agentgym.regrade(tmp_path / "run", out=tmp_path / "again", progress=False)
    assert again["success_rate"] == 1


def test_a_branch_goes_on_from_the_subtask_and_note_above_it():
    [tree] = agentgym.collect(Lock, three_roles, limit=1, sampler="tree", scaffold="step_hrl")
    assert len(tree.episodes) > 1
    assert all(each.success and prompts(each) == prompts(tree.episodes[0]) for each in tree.episodes)


@pytest.mark.slow
def test_imitation_trains_on_the_very_prompts_that_the_agent_plays_with(tiny_model, tmp_path):
    agentgym.register("Lock-v0", Lock)
    agentgym.evaluate("Lock-v0", "oracle", limit=1, out=tmp_path / "expert", progress=False)
    recipe = {"model": tiny_model, "preset": "step-hrl", "env": "Lock-v0", "episodes": tmp_path / "expert"}
    keys = {"models.annotator": annotator, "steps": 2, "tasks_per_step": 1, "update.learning_rate": 0.01}
    run = agentgym.train(recipe, keys, out=tmp_path / "run", progress=False)
    [played] = agentgym.collect(Lock, three_roles, limit=1, scaffold="step_hrl")
    for tree in agentgym.read_trees(run.path):
        assert prompts(tree.episodes[0]) == prompts(played.episodes[0])
        assert tree.episodes[0].advantages == (1.0,) * 7
    assert [line.get("models/annotator/calls", 0) for line in run.metrics] == [3, 0]
    [by_the_model] = agentgym.collect(Lock, run.path / "model", limit=1, scaffold="step_hrl", max_turn_tokens=2)
    assert [turn.notes[ROLE] for turn in by_the_model.episodes[0].turns] == ["planner", "actor"]


@pytest.mark.parametrize("ends", [[], [2], [3, 2, 3], [0, 3], ["3"]])
def test_subtasks_that_do_not_cover_the_episode_are_an_error(ends):
    reply = json.dumps([{"subtask": "Go.", "last_turn": end} for end in ends])
    chosen = methods(preset="step-hrl", models={"annotator": lambda messages, tools: reply})
    [failed] = chosen.score(agentgym.collect(Lock, "oracle", limit=1))
    assert "cannot be read" in failed.episodes[0].error


def test_a_failed_episode_is_neither_annotated_nor_imitated():
    chosen = methods(preset="step-hrl", models={"annotator": "not/loaded"})
    [tree] = chosen.assign_credit(chosen.score(agentgym.collect(Lock, lambda *_: "b", limit=1)))
    assert tree.episodes[0].advantages == (0.0,)


def offline_gradients(step, split=False):
    """Two like episodes of a plan and two actions, of two tokens each. The first action pays 1, and the outcome 2."""
    options = {"gamma": 0.5, "expectile": 0.9, "critic_steps": 1}
    chosen = methods(
        preset="step-hrl-offline", models={"annotator": annotator}, auxiliary={"step_hrl_offline": options}
    )
    turns = [Turn(action(prompt()), notes={ROLE: role}) for role in ("planner", "actor", "actor")]
    turns[1] = replace(turns[1], rewards={"turn": 1})
    values = torch.zeros(2, 6, 6, dtype=torch.float64)
    values[:, 0, 0] = 1  # the planner's V, and then its Q
    values[:, 1, 1] = 2
    values[:, [2, 4], 2] = tensor([3, 4])  # the actor's
    values[:, [3, 5], 3] = tensor([1, 5])
    lines = rows([[1] * 6] * 2, turns=[[0, 0, 1, 1, 2, 2]] * 2)
    for row, old in zip(lines, values.numpy().copy(), strict=True):
        row.episode = Episode(prompt(), tuple(turns), {"outcome": 2})
        row.old_values = old
    values.requires_grad_()
    logp = torch.zeros(2, 6, dtype=torch.float64, requires_grad=True)
    batches = Batches(lines, chosen.update, step, 100)
    for part in [slice(0, 1), slice(1, 2)] if split else [slice(0, 2)]:
        batch = batches.of(lines[part], logp[part], logp[part], values[part])
        chosen.objective.terms(batch)["step_hrl_offline"].backward()
    return logp.grad.sum(0).tolist(), values.grad.sum((0, 2)).tolist()


@pytest.mark.parametrize("split", [False, True])
def test_the_offline_stage_fits_each_roles_critic_and_then_weighs_replies_by_q_minus_v(split):
    # Q's targets are 1 + 2 for the plan, and 1 + 0.5 * 4 and 2 for the actions.
    of_critic = [2 * 0.9 * (1 - 2), 2 * (2 - 3), 2 * 0.1 * (3 - 1), 2 * (1 - 3), 2 * 0.9 * (4 - 5), 2 * (5 - 2)]
    assert offline_gradients(1, split) == ([0] * 6, pytest.approx(of_critic))
    assert offline_gradients(2, split) == ([-1, -1, 2, 2, -1, -1], pytest.approx(of_critic))
