"""The methods that help with a task that the policy fails, replay its successes, or learn without labels."""

import functools
import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

import agentgym
from agentgym import ConfigError, Message
from agentgym.agents.model_agent import ModelAgent
from agentgym.chat.chat import Chat
from agentgym.core.batch import Tokens
from agentgym.core.completion import Completion
from agentgym.core.tree_files import tree_line
from agentgym.learner.rows import episode_row
from agentgym.models.local.language_model import LanguageModel
from agentgym.rollout.metrics import summarise
from tests.support import models
from tests.support.stepping import take_steps
from tests.support.trees import make_learner, methods, scored

TOKENIZER = models.tokenizer("smollm2")
CHAT = Chat(TOKENIZER)
END = "<|im_end|>"


class Spelling(agentgym.Env):
    """Each turn must bring the next letter of a word, and pays 0.1 if it does. A wrong one ends the episode."""

    blocking = False
    tasks = agentgym.load_tasks([{"prompt": "Spell it.", "solution": "kkkk"}], heldout=0)

    def __init__(self, word="abcd"):
        self.left = word

    def step(self, action):
        right = action == self.left[0]
        self.left = self.left[right:]
        info = {"turn_rewards": {"letter": 0.1 * right}, "success": not self.left}
        return "Go on.", 0.1 * right + (not self.left), not (right and self.left), False, info

    def oracle(self):
        return self.left[0]


ONE_LETTER = functools.partial(Spelling, "k")


class Speaker:
    """A policy whose reply is a function of its context's text."""

    def __init__(self, reply):
        self.reply = reply

    async def generate(self, request):
        tokens = tuple(TOKENIZER.encode(self.reply(TOKENIZER.decode(request.tokens)) + END))
        return Completion(tokens, (-0.5,) * len(tokens), "stop")


def speaking(reply):
    return ModelAgent(CHAT, Speaker(reply))


def in_order(replies):
    remaining = iter(replies)
    return lambda seen: next(remaining)


def trained(tree):
    return [episode for episode in tree.episodes if episode.advantages is not None]


def test_ghpo_lengthens_the_hint_until_a_group_has_a_success_and_trains_only_on_that():
    last_letters = itertools.cycle("dx")

    def needs_half(messages):
        turn = len(messages) // 2
        if not messages[0].text.endswith("a\nb"):
            return "x"
        return "abc"[turn] if turn < 3 else next(last_letters)

    [[tree]] = take_steps(Spelling, needs_half, preset="ghpo", **{"sampler.samples": 2})
    hints = [episode.prompt.text.partition("solution:\n")[2] for episode in tree.episodes]
    assert hints == ["", "", "a", "a", "a\nb", "a\nb"]
    assert trained(tree) == list(tree.episodes[4:])
    assert sorted(episode.advantages[0] for episode in trained(tree)) == pytest.approx([-0.7071, 0.7071], abs=1e-4)
    metrics = summarise([tree])
    assert (metrics["success_rate"], metrics["guided/success_rate"]) == (0, 0.25)
    [[early]] = take_steps(Spelling, needs_half, preset="ghpo", **{"sampler.start_step": 2})
    assert len(early.episodes) == 8


def model_that_takes_hints(folder):
    """It says the right letter once in 50,000 tries, and once in 10 after a hint."""
    module = models.tiny("llama", num_hidden_layers=1)
    letters = [TOKENIZER.encode(letter)[0] for letter in "kxy"]
    optimizer = torch.optim.Adam(module.parameters(), lr=0.01)
    hints = {"": 2e-5} | {f"\n\nHere is the beginning of a solution:\n{'k' * n}": 0.1 for n in (1, 2, 3)}
    prompts = {CHAT.prompt([Message("user", f"Spell it.{hint}")], ()).tokens: chance for hint, chance in hints.items()}
    for _ in range(150):
        optimizer.zero_grad()
        for tokens, chance in prompts.items():
            logprobs = module(input_ids=torch.tensor([tokens])).logits[0, -1].log_softmax(0)[letters]
            (logprobs - torch.tensor([chance, (1 - chance) / 2, (1 - chance) / 2]).log()).square().sum().backward()
        optimizer.step()
    module.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return str(folder)


@pytest.mark.slow
def test_ghpo_learns_a_task_that_grpo_never_solves(tmp_path):
    agentgym.register("OneLetter-v0", ONE_LETTER)
    recipe = {"model": model_that_takes_hints(tmp_path / "model"), "env": "OneLetter-v0", "deterministic": True}
    recipe |= {"steps": 20, "tasks_per_step": 1, "rollout.max_turn_tokens": 1, "update.learning_rate": 5e-3}
    grpo = agentgym.train(recipe, out=tmp_path / "grpo", progress=False)
    hinted = {"preset": "ghpo", "sampler.solution": "solution"}
    ghpo = agentgym.train(recipe, hinted, out=tmp_path / "ghpo", progress=False)
    assert max(line["success_rate"] for line in grpo.metrics) == 0
    assert ghpo.metrics[0]["success_rate"] == 0
    assert ghpo.metrics[-1]["success_rate"] > 0.8


LOPE = {"preset": "lope", "sampler.samples": 3, "sampler.retries": 5, "sampler.min_words": 4, "sampler.max_words": 6}


def lope_tree():
    return take_steps(ONE_LETTER, speaking(in_order("xyz" + "kxkkk")), **LOPE)[0][0]


def test_lope_trains_perturbed_successes_under_the_plain_prompt_against_all_the_episodes():
    tree = lope_tree()
    failure, *successes = trained(tree)
    assert [episode.success for episode in trained(tree)] == [False, True, True]
    for episode in successes:
        assert episode.turns[0].action.parent is failure.prompt
        assert episode_row(episode, observations=False).old_logprobs == [-0.5, -0.5]
        assert episode.advantages[0] == pytest.approx(0.5 / np.std([0, 1] * 4, ddof=1), abs=1e-5)
    prefaces = [episode.prompt.messages[0].text for episode in tree.episodes if episode.guided and episode.set_aside]
    assert len(set(prefaces)) == 3
    assert all(4 <= len(preface.split()) <= 6 for preface in prefaces)
    assert summarise([tree])["success_rate"] == 0
    [[solved]] = take_steps(ONE_LETTER, in_order("xkx"), **LOPE)
    assert len(solved.episodes) == 3


def test_lope_s_gradient_is_the_same_in_any_micro_batches():
    chosen = methods(**LOPE)
    gradients = []
    for budget in (10**6, 20):
        module = models.tiny("llama", dtype=torch.float64, num_hidden_layers=1)
        settings = chosen.update.model_copy(update={"micro_batch_tokens": budget, "packing": budget > 20})
        make_learner(LanguageModel(module), settings, chosen.objective, 1.0, CHAT).backward([lope_tree()])
        gradients.append(module.lm_head.weight.grad)
    assert gradients[0].norm() > 0
    assert (gradients[0] - gradients[1]).norm() <= 1e-5 * gradients[0].norm()


def test_ar3po_stops_at_a_success_and_later_compares_failures_with_it():
    keys = {"sampler.samples": 2, "advantage": "dr_grpo", "steps": 2}
    [first], [second] = take_steps(ONE_LETTER, in_order("kx" + "xxxx"), preset="ar3po", **keys)
    assert len(first.episodes) == 2
    assert [episode.advantages[0] for episode in trained(second)] == pytest.approx([-1.1 / 4] * 3)
    assert summarise([second])["episodes"] == 4
    _, [forgetful] = take_steps(ONE_LETTER, in_order("kx" + "xxxx"), sampler="ar3po", **keys)
    assert [episode.advantages for episode in trained(forgetful)] == [(0,)] * 4


@pytest.mark.slow
def test_rlep_learns_from_an_earlier_run_s_successes(tiny_model, tmp_path):
    for version in (0, 1):
        agentgym.register(f"OneLetter-v{version}", ONE_LETTER)
    [earlier] = agentgym.collect("OneLetter-v0", "oracle", sampler={"name": "chain", "samples": 3})
    (tmp_path / "earlier.jsonl").write_text(tree_line(earlier))
    recipe = {"model": tiny_model, "env": "OneLetter-v0", "preset": "rlep", "steps": 1, "tasks_per_step": 1}
    recipe |= {"sampler.samples": 2, "rollout.max_turn_tokens": 2}
    [alone] = agentgym.train(recipe, out=tmp_path / "alone", progress=False).metrics
    recipe |= {"memory.data": str(tmp_path / "earlier.jsonl")}
    run = agentgym.train(recipe, out=tmp_path / "run", progress=False)
    [line] = run.metrics
    assert (alone["grad_norm"], line["success_rate"], line["replayed/episodes"]) == (0, 0, 2)
    assert line["grad_norm"] > 0
    replayed = next(iter(agentgym.read_trees(run.path))).episodes[-1]
    assert TOKENIZER.decode(replayed.turns[0].action.tokens) == f"k{END}"
    with pytest.raises(ConfigError, match="no success of OneLetter-v1"):
        agentgym.train(recipe, {"env": "OneLetter-v1"}, out=tmp_path / "other", progress=False)


def test_the_reverse_curriculum_starts_ever_earlier_and_neither_trains_nor_pays_what_it_gave():
    keys = {"preset": "reverse-curriculum", "sampler.mode": "staged", "sampler.steps": 4, "sampler.samples": 2}
    steps = take_steps(Spelling, speaking(lambda context: "d"), steps=5, **keys)
    episodes = [trees[0].episodes[0] for trees in steps]
    assert [sum(turn.given for turn in episode.turns) for episode in episodes] == [3, 3, 2, 1, 0]
    assert [episode.reward for episode in episodes] == [1.1, 1.1, 0, 0, 0]
    assert TOKENIZER.decode(episode_row(episodes[0], observations=False).tokens) == f"d{END}"
    assert ["success_rate" in summarise(trees) for trees in steps] == [False] * 4 + [True]


def test_the_mixed_reverse_curriculum_gives_a_group_the_same_first_lines_of_a_solution():
    rows = [{"prompt": "Add.", "answer": "7", "working": "three\nfour\nThe answer is 7"}]
    env = functools.partial(agentgym.ToolEnv, data=rows, heldout=0, reward=lambda answer, task: answer.endswith("7"))
    keys = {"preset": "reverse-curriculum", "sampler.solution": "working", "sampler.samples": 2, "tasks_per_step": 12}
    agent = speaking(lambda context: "The answer is 7" if context.endswith("four\n") else "The answer is 8")
    found = set()
    for tree in take_steps(env, agent, **keys)[0]:
        [(beginning, reward)] = {(each.turns[0].action.text.partition("The")[0], each.reward) for each in tree.episodes}
        found.add((beginning, reward))
        assert TOKENIZER.decode(episode_row(tree.episodes[0], observations=False).tokens).startswith("The answer")
    assert found == {("", 0.2), ("three\n", 0.2), ("three\nfour\n", 1)}


def test_the_majority_vote_replaces_the_environment_s_rewards_and_silence_does_not_vote():
    keys = {"rewards.majority_vote": True, "sampler.samples": 6}
    [[tree]] = take_steps(ONE_LETTER, in_order(["k", "x", "X.", "", "", ""]), **keys)
    assert [episode.reward for episode in tree.episodes] == [0, 1, 1, 0, 0, 0]
    assert [episode.success for episode in tree.episodes] == [True] + [False] * 5
    assert tree.episodes[0].turns[0].scores == {"letter": 0.1}


@pytest.mark.parametrize(("allow_negative", "last"), [(False, 0), (True, -0.25)])
def test_ettrl_weighs_each_episode_by_its_entropy_within_its_own_group(allow_negative, last):
    group, other = [scored(1)], [scored(0)]
    first = Tokens(np.ones(2), np.zeros(2), np.array([0.0, 2.0]), group[0], group)
    episodes = [first, replace(first, entropy=np.full(2, 2.0)), replace(first, entropy=np.full(2, 9.0))]
    episodes.append(replace(first, entropy=np.zeros(2), group=other))
    refine = methods(preset="ettrl", advantage={"allow_negative": allow_negative}).objective.advantage.refine_step
    assert [estimate.advantages[1] for estimate in refine(episodes)] == [1.75, 1.5, last, 1]  # the group's mean is 4


@pytest.mark.slow
def test_ettrl_branches_where_the_entropy_is_highest(tiny_model, tmp_path):
    agentgym.register("OneLetter-v0", ONE_LETTER)
    recipe = {"model": tiny_model, "env": "OneLetter-v0", "preset": "ettrl", "steps": 1, "tasks_per_step": 1}
    recipe |= {"sampler.trees": 1, "sampler.branches": 1, "rollout.max_turn_tokens": 12}
    [tree] = agentgym.read_trees(agentgym.train(recipe, out=tmp_path / "run", progress=False).path)
    first, *branches = [episode.turns[0].action for episode in tree.episodes]
    logits = models.tiny("llama")(input_ids=torch.tensor([first.context()])).logits[0, first.parent.length - 1 : -1]
    highest = torch.distributions.Categorical(logits=logits[1:]).entropy().topk(3).indices + 1
    assert [action.reused for action in branches] == highest.tolist()
    assert highest.tolist() != (np.argsort(first.logprobs[1:])[:3] + 1).tolist()


class WithoutOracle(Spelling):
    oracle = agentgym.Env.oracle


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"preset": "ghpo"}, "no oracle"),
        ({"preset": "reverse-curriculum"}, "no oracle"),
        ({"preset": "ghpo", "sampler.solution": "proof"}, 'no "proof" field'),
        ({"preset": "lope", "corrections.tis": True}, "Remove the corrections"),
        ({"rewards.majority_vote": True, "sampler.samples": 1, "advantage": "rebn"}, "several episodes to vote"),
        ({"rewards.majority_vote": True, "filters.dynamic": True}, "dynamic reads success"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused(keys, message):
    with pytest.raises(ConfigError, match=message):
        take_steps(WithoutOracle, lambda messages: "x", **keys)
