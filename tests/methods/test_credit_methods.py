"""Credit from the policy's own beliefs, from blocks, answers and shared prefixes, and rewards that are controls."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import agentgym
from agentgym import ConfigError, Episode, Message, ToolCall
from agentgym.agents.roles.backend import Answer
from agentgym.agents.roles.local_backend import LocalBackend
from agentgym.base.concurrency import run_sync
from agentgym.chat.chat import Chat
from agentgym.core.tasks import Task
from agentgym.core.tree import Turn
from agentgym.methods.probes import answer_logprobs
from agentgym.models.local.language_model import LanguageModel
from agentgym.models.local.loading import LocalModel
from agentgym.models.local.policy import LocalPolicy
from tests.support import models
from tests.support.judged_trees import said, with_run
from tests.support.preset_setups.credit import Twice
from tests.support.trees import action, credit, methods, observation, prompt, tree

CHAT = Chat(models.tokenizer("smollm2"))
MODULE = models.tiny("llama", num_hidden_layers=1)


def encode(text):
    return list(CHAT.template.encode(text)[0])


def talk(*texts, success=False):
    """An episode in real tokens, from its replies and the observations between them."""
    messages = [Message("user" if number % 2 else "assistant", text) for number, text in enumerate(texts)]
    root, *nodes = CHAT.conversation([Message("user", "Which?"), *messages], ())
    turns = map(Turn, nodes[::2], [*nodes[1::2], None])
    return Episode(root, tuple(turns), {"outcome": float(success)}, success=success)


class Copier(LocalBackend):
    """Finds a token likely if it has seen it before."""

    async def score(self, rows, temperature):
        def logprobs(row):
            seen = row.paths[0][: row.places[0][1] + 1]
            return np.log([0.9 if token in seen else 0.1 for token in row.tokens])

        return Answer([logprobs(row) for row in rows])


def with_policy(backend, answer, **tables):
    chosen, surroundings = with_run(**tables)
    model = LanguageModel(MODULE)
    surroundings.roles.by_name["policy"].provide(
        backend(LocalModel(model, CHAT, LocalPolicy(model, CHAT.template.decode)))
    )
    surroundings.run._tasks["0"] = Task("0", "Which?", {} if answer is None else {"answer": answer})
    return chosen, surroundings.run


def plain(context, lead, answer):
    return models.plain_logprobs(MODULE, context.context() + encode(lead), encode(answer)).detach().numpy()


def advantages(chosen, episodes):
    return [episode.advantages for episode in credit(chosen, [tree(episodes)])[0].episodes]


def rewards(chosen, episodes, **fields):
    return [episode.reward for episode in chosen.score([replace(tree(episodes), **fields)])[0].episodes]


@pytest.mark.parametrize(
    ("reply", "lead"),
    [
        (Message("assistant", "42"), ""),
        (Message("assistant", "It is \\boxed{42}."), "It is \\boxed{"),
        (Message("assistant", tool_calls=[ToolCall("answer", {"number": "42"})]), None),
    ],
)
def test_only_the_answers_tokens_are_scored(reply, lead):
    root = talk("a").prompt
    lead = CHAT.written(root, reply, ()).text.partition("42")[0] if lead is None else lead
    _, run = with_policy(LocalBackend, "42")
    assert_allclose(run_sync(answer_logprobs(run.models["policy"], root, reply)), plain(root, lead, "42"), atol=1e-5)


def test_grpo_vps_pays_the_turn_that_found_the_answer_even_in_a_group_of_equal_rewards():
    group = [talk("look", "no", "look", "7", "wrong"), talk("look", "no", "wrong"), talk("wrong")]
    assert advantages(methods(), group) == [(0, 0, 0), (0, 0), (0,)]
    found = advantages(with_policy(Copier, "7", preset="grpo-vps")[0], group)
    assert_allclose(np.concatenate(found), [0, 1.2 * (0.9 - 0.1), 0, 0, 0, 0])


def test_a_task_without_a_right_reply_is_refused():
    with pytest.raises(ConfigError, match='oracle, or give its tasks a field "answer"'):
        advantages(with_policy(Copier, None, preset="grpo-vps")[0], [talk("a", "b", "c")])


def test_dro_weighs_the_references_tokens_after_the_reasoning_and_not_after_the_own_answer():
    group = [talk("Hm.\n\\boxed{42}"), talk("So,\n\\boxed{1234}"), talk("42")]
    logprobs = np.array([plain(group[0].prompt, lead, "42") for lead in ("Hm.\n", "So,\n", "")])
    weights = logprobs.std(0) / logprobs.std(0).sum()
    expected = logprobs @ weights + 0.1 * np.array([1, 0, 1])
    chosen, _ = with_policy(LocalBackend, "42", preset="dro")
    assert_allclose(rewards(chosen, [*group, replace(group[0], turns=())]), [*expected, min(expected)], atol=1e-4)


def test_dro_prefers_the_episode_that_found_the_answer_and_drops_a_task_where_nothing_differs():
    chosen, _ = with_policy(Copier, "7", preset="dro", filters={"dro_spread": {"drop": 0.5}})
    telling = tree([talk("look", "7", "x"), talk("look", "no", "x")])
    flat, telling = credit(chosen, [tree([talk("x"), talk("y")]), telling])
    assert [episode.advantages for episode in flat.episodes] == [None, None]
    assert_allclose([episode.advantages[0] for episode in telling.episodes], [0.7071, -0.7071], atol=1e-4)


def test_blockwise_compares_a_confidence_only_with_those_of_the_same_result():
    def stated(success, chance, lengths):
        outcome = {"outcome": float(success), "calibration": -((chance - success) ** 2)}
        return replace(said("abc", success, lengths=lengths), outcome_rewards=outcome)

    group = [stated(True, 0.5, [1, 1, 1]), stated(True, 1, [2, 2, 5]), stated(False, 0.5, [1, 1, 1])]
    group.append(replace(said("ab"), ending="turn_limit"))
    found = advantages(methods(preset="blockwise"), group)
    assert found == [(0.25, 0.25, -0.125), (0.125, 0.125, 0.025), (-0.25, -0.25, 0), (-0.25, -0.25)]
    assert advantages(methods(preset="dr-grpo"), group)[0][2] > 0  # a summed reward praises the poor confidence
    with pytest.raises(ConfigError, match="Confidence-v0"):
        advantages(methods(preset="blockwise"), [said("a")])


@pytest.mark.parametrize(
    ("bonus", "expected"),
    [("ucb-con", [0, 0, 0.5]), ("ucb-mean", [-0.25, -0.25, 0.5]), ("batch", [-1 / 3, -1 / 3, 0])],
)
def test_outcome_exploration_pays_the_way_to_a_new_answer(bonus, expected):
    chosen = methods(preset="outcome-exploration", advantage={"bonus": bonus})
    advantages(chosen, [said(["think", "7"])] * 4 + [replace(said(["think", "8"]), replayed="train")] * 4)
    found = advantages(chosen, [said(["think", answer]) for answer in ("7", "Answer: 7", "8")])
    assert_allclose(found, [[0.1 * value, 0] for value in expected], atol=1e-12)
    assert advantages(chosen, [said(["think", answer], True) for answer in "899"]) == [(0, 0)] * 3


def test_outcome_exploration_bounds_its_counts():
    chosen = methods(preset="outcome-exploration", advantage={"answers": 2, "tasks": 2})
    group = tree(said(["think", answer]) for answer in "1112234")
    credit(chosen, [replace(group, task=task) for task in "abac"])
    counted = chosen.state()["advantage"]["tasks"]
    assert {task: list(entry["counts"].values()) for task, entry in counted.items()} == {"a": [6, 4], "c": [3, 2]}


def test_t_spmo_credits_only_the_tokens_where_episodes_part():
    def played(first, seen, second, reward):
        root = prompt()
        acted = action(root, first)
        result = observation(acted, (seen,))
        return Episode(root, (Turn(acted, result), Turn(action(result, second))), {"outcome": reward})

    group = [played((5, 6), 3, (7, 8), 1), played((5, 6), 3, (7, 9), 0), played((5, 6), 4, (7, 8), 2)]
    group.append(played((5, 7), 3, (7, 8), 5))
    expected = [[[0, -1], [0, 0.5]], [[0, -1], [0, -0.5]], [[0, -1], [0, 0]], [[0, 3], [0, 0]]]
    assert_allclose(advantages(methods(preset="t-spmo"), group), expected)
    assert_allclose(advantages(methods(preset="t-spmo", advantage={"level": "turn"}), group), np.sum(expected, -1))


def test_conciser_pays_for_brevity_only_if_the_whole_group_is_right():
    chosen = methods(rewards={"conciser": {"max_tokens": 8, "weight": 0.5}})
    group = [said("a", True, lengths=[length]) for length in (2, 4, 20)]
    assert rewards(chosen, group) == [1.375, 1.25, 1]
    assert rewards(chosen, [*group, said("a")]) == [1, 1, 1, 0]


def test_random_rewards_ignore_success_and_leave_it_true():
    chosen = methods(preset="spurious-rewards")
    [scored] = chosen.score([tree([said("a", number < 200) for number in range(400)])])
    paid = np.array([episode.reward for episode in scored.episodes])
    assert_allclose([paid[:200].mean(), paid[200:].mean()], 0.5, atol=0.12)
    assert sum(episode.success for episode in scored.episodes) == 200


@pytest.mark.parametrize(
    ("kind", "first", "later"),
    [
        ("format", [1, 0, 0, 1], [0, 0, 0, 0]),
        ("majority", [1, 1, 1, 0], [0, 0, 0, 1]),
        ("wrong", [0, 0, 0, 1], [0, 0, 1, 0]),
        ("real", [1, 1, 1, 0], [0, 0, 0, 1]),
    ],
)
def test_a_spurious_label_stays_as_it_was_first_made(kind, first, later):
    chosen = methods(rewards={"spurious": {"kind": kind}})
    assert rewards(chosen, [said([text], "7" in text) for text in ("\\boxed{7}", "7", "7", "\\boxed{8}")]) == first
    assert rewards(chosen, [said([text], "7" in text) for text in "9987"]) == later


def test_a_spurious_label_can_be_made_beforehand():
    chosen, _ = with_policy(Copier, "Oslo", rewards={"spurious": {"kind": "wrong", "label_field": "answer"}})
    assert rewards(chosen, [said(["oslo."]), said(["Rome"], True)]) == [1, 0]


def test_noise_flips_whole_groups_and_phrases_console_those_it_marks_wrong():
    chosen = methods(rewards={"noisy": {}, "reasoning_pattern": {"paid_to": "wrong"}})
    found = [tuple(rewards(chosen, [said(["Wait."], True), said(["Thus, hence."])], seed=seed)) for seed in range(200)]
    assert set(found) == {(1, 0.1), (0.05, 1)}
    assert found.count((0.05, 1)) == pytest.approx(80, abs=20)


@pytest.mark.parametrize(
    ("tables", "reason"),
    [
        ({"advantage": "grpo_vps"}, "rewards.belief_gain"),
        ({"preset": "grpo-vps", "filters.dynamic": True}, "dynamic removes"),
        ({"preset": "dro", "sampler.samples": 1}, "each task has one"),
        ({"filters.dro_spread": True}, "rewards.dro"),
        ({"rewards.conciser": True, "filters.dynamic": True}, "all right"),
        ({"preset": "spurious-rewards", "filters.dynamic": True}, "reads success"),
        ({"preset": "pacs", "rewards.spurious": True}, "pacs reads success"),
        ({"preset": "kimi", "rewards.noisy": True}, "kimi_length reads success"),
        ({"preset": "noisy-rewards", "advantage": "w_reinforce"}, "reads success"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused(tables, reason):
    with pytest.raises(ConfigError, match=reason):
        methods(**tables)


class Secret(agentgym.Env):
    """Its answer comes from the reset's seed, and not from the task."""

    blocking = False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed, options=options)
        self.secret = str(self.np_random.integers(10**6))
        return self.secret, {}

    def step(self, action):
        return "", float(action == self.secret), True, False, {}

    def oracle(self):
        return self.secret


NOTE_THE_REPLY = """
async def note(tree, run):
    reply = await run.right_reply(tree)
    return tree.with_notes("right", [reply.content] * len(tree.episodes))
"""


@pytest.mark.slow
@pytest.mark.parametrize("has_oracle", [True, False])
def test_the_right_reply_is_the_oracles_from_the_same_reset_or_else_the_answer(has_oracle, tiny_model, tmp_path):
    if has_oracle:
        agentgym.register("Right-v0", Secret)
    else:
        agentgym.register("Right-v0", agentgym.ToolEnv, data=[{"prompt": "9", "answer": "9"}], reward="ungraded")
    (tmp_path / "note.py").write_text(NOTE_THE_REPLY)
    recipe = {"model": tiny_model, "env": "Right-v0", "steps": 1, "tasks_per_step": 2, "sampler.samples": 2}
    keys = {"rewards.note": f"{tmp_path}/note.py:note", "rollout.max_turn_tokens": 2, "eval.tasks": 0}
    run = agentgym.train(recipe, keys, out=tmp_path / "run", progress=False)
    episodes = [episode for each in agentgym.read_trees(run.path) for episode in each.episodes]
    assert len(episodes) == 4
    assert all(episode.notes["right"] == episode.prompt.messages[-1].content for episode in episodes)


class TwiceWithHeldout(Twice):
    tasks = agentgym.load_tasks([{"prompt": f"Say {n}"} for n in range(8)], heldout=0.5)


@pytest.mark.slow
def test_a_sweep_compares_a_recipe_with_its_controls(tiny_model, tmp_path, cli):
    agentgym.register("Twice-v1", TwiceWithHeldout)
    recipe = {"model": tiny_model, "env": "Twice-v1", "steps": 1, "tasks_per_step": 2, "rollout.max_turn_tokens": 2}
    grid = {"rewards.spurious.kind": ["real", "format"]}
    real, control = agentgym.sweep(recipe | {"eval.tasks": 2}, grid, out=tmp_path / "sweep", progress=False)
    [real], [control] = ([line for line in run.metrics if "reward" in line] for run in (real, control))
    assert real["reward"] == real["success_rate"] == control["success_rate"] > control["reward"]
    assert "format" in cli("report", str(tmp_path / "sweep"))[1]
