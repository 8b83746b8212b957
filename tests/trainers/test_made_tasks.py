"""What plug-ins can ask of the run: its tasks, tasks of their own, episodes on the side, and notes."""

import pytest

import agentgym
from agentgym import Message, Task
from agentgym.methods.answers import final_answer
from agentgym.seams import Assignment
from tests.methods.test_presets import Parity

SEEN = {}


class Noting(Parity):
    def step(self, action):
        *result, info = super().step(action)
        return *result, info | {"turn_notes": {"prompt": self.task.prompt}}


async def chooser(tasks, count, step, seed, run):
    SEEN["side"] = await run.play([tasks[1], Task("aside", "Say nothing")], 3)
    other = Assignment(Task("elsewhere", "Say it there"), env=Noting)
    return [tasks[0], Task(f"made-{step}", "Say new"), Assignment(tasks[2], guidance="Be brief."), other]


async def reader(tree, run):
    policy = run.models["policy"]
    [reply] = await policy.tokenize([Message("assistant", "win")], after=tree.episodes[0].prompt)
    [logprobs] = await policy.score([reply])
    SEEN[tree.task] = (run.steps, reply.text, len(logprobs) == len(reply.tokens))
    return tree.with_notes("prompt", [run.task(tree.task).prompt] * len(tree.episodes))


@pytest.fixture
def train(tiny_model, tmp_path):
    agentgym.register("Parity-v0", Parity)
    recipe = {"model": tiny_model, "env": "Parity-v0", "steps": 1, "sampler.samples": 2, "rollout.max_turn_tokens": 3}
    recipe |= {"task_sampler": f"{__name__}:chooser", "rewards.reader": f"{__name__}:reader"}
    return lambda **keys: agentgym.train(recipe, keys, out=tmp_path / "run", progress=False)


def test_a_task_sampler_makes_guides_and_tries_tasks(train):
    run = train()
    firsts = {tree.task: (tree.env, tree.episodes[0]) for tree in agentgym.read_trees(run.path)}
    shown = {task: (env, each.prompt.messages[-1].text, each.guided) for task, (env, each) in firsts.items()}
    assert shown == {
        "0": ("Parity-v0", "Say 0", False),
        "made-1": ("Parity-v0", "Say new", False),
        "2": ("Parity-v0", "Say 2\n\nBe brief.", True),
        "elsewhere": ("Noting", "Say it there", False),
    }
    assert firsts["made-1"][1].notes == {"prompt": "Say new"}
    assert firsts["elsewhere"][1].turns[0].notes == {"prompt": "Say it there"}
    assert [(tree.task, len(tree.episodes)) for tree in SEEN["side"]] == [("1", 3), ("aside", 3)]
    assert SEEN["made-1"] == (1, "win<|im_end|>", True)
    [line] = run.metrics
    sampled = sum(len(turn.action.tokens) for tree in SEEN["side"] for each in tree.episodes for turn in each.turns)
    assert (line["episodes"], line["models/policy/output_tokens"]) == (6, sampled)


def test_made_tasks_cannot_be_played_ahead(train):
    with pytest.raises(agentgym.ConfigError, match="Set staleness=0"):
        train(staleness=1)


@pytest.mark.parametrize(
    ("action", "answer"),
    [
        ("So the answer is  New York.", "new york"),
        (r"\boxed{7}", "7"),
        (agentgym.ToolCall("answer", {"city": "Oslo"}), "oslo"),
        ("", None),
    ],
)
def test_an_episodes_answer_is_what_it_ended_with(action, answer):
    [tree] = agentgym.collect("Lookup-v1", lambda *_: action, limit=1)
    assert final_answer(tree.episodes[0]) == answer
