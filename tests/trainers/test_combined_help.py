"""Given turns, guidance, made tasks and episodes that are set aside, where they meet the rest of the project."""

import asyncio
import json
from dataclasses import replace

import pytest

import agentgym
from agentgym import Episode, Message, Task
from agentgym.agents.scripted import function_agent
from agentgym.core.tree import Turn
from agentgym.core.tree_files import tree_line
from agentgym.evaluation.replay.episodes import regrade_trees
from agentgym.learner.rows import episode_row
from agentgym.learner.teacher import Teacher
from agentgym.models.local.language_model import LanguageModel
from agentgym.rollout.collector import Collector
from agentgym.rollout.env_info import inspect_env
from agentgym.rollout.settings import RolloutSettings
from agentgym.seams import Assignment, TeacherNeeds
from tests.learner.test_other_models import CHAT, tiny
from tests.methods.test_presets import Parity
from tests.support import trees


class ThreeTurns(agentgym.Env):
    blocking = False
    tasks = agentgym.load_tasks([{"prompt": "Speak."}], heldout=0)
    turns = 0
    pay = 1.0

    def step(self, action):
        self.turns += 1
        return "Go on.", self.pay, self.turns == 3, False, {"turn_notes": {"pay": self.pay}}


class Mended(ThreeTurns):
    pay = 2.0


def play(given=(), assigned="", **options):
    async def take_turn(attempt):
        is_given = len(attempt.turns) in given
        return await attempt.step(attempt.write("given", given=True) if is_given else await attempt.act())

    async def sampler(runner):
        return [await runner.run("0", take_turn=take_turn, **options)]

    agent = function_agent(lambda messages, tools: "own")
    collector = Collector(ThreeTurns, agent, sampler, RolloutSettings(), inspect_env(ThreeTurns))
    [tree] = asyncio.run(collector.collect([Assignment(ThreeTurns.tasks[0], assigned)]))
    return tree


@pytest.mark.parametrize("given", [(0,), (1,), (2,), (0, 1)])
def test_an_export_trains_every_reply_once_and_no_given_one(given, tmp_path):
    (tmp_path / "trees.jsonl").write_text(tree_line(play(given)))
    agentgym.export(tmp_path / "trees.jsonl", out=tmp_path / "chats.jsonl")
    chats = map(json.loads, (tmp_path / "chats.jsonl").read_text().splitlines())
    trained = [message for chat in chats for message in chat["messages"][chat["prompt_messages"] :]]
    assert [message["content"] for message in trained if message["role"] == "assistant"] == ["own"] * (3 - len(given))


def test_a_guided_episode_is_regraded_with_new_notes_and_no_pay_for_a_given_turn():
    [tree] = regrade_trees([play(given=(0,), guidance="Be brief.")], Mended, inspect_env(Mended), RolloutSettings())
    [episode] = tree.episodes
    assert [turn.notes for turn in episode.turns] == [{"pay": 2.0}] * 3
    assert episode.turns[0].rewards == {}
    assert episode.reward == 4


@pytest.mark.parametrize("help", [{}, {"guidance": "The answer."}, {"preface": "Lorem"}, {"given": (0,)}])
def test_a_task_sampler_is_not_shown_other_help_as_its_own_guidance(help):
    [episode] = play(assigned="Be brief.", **help).episodes
    assert episode.guided
    assert ("guidance" in episode.notes) == (not help)


def test_a_teacher_with_a_note_reads_the_given_beginning_of_a_reply():
    root, reply = CHAT.conversation([Message("user", "Count."), Message("assistant", "one two three")], ())
    episode = Episode(root, (Turn(replace(reply, given=2)),), advantages=(1.0,))
    teacher = Teacher(LanguageModel(tiny()), CHAT, TeacherNeeds(note=lambda episode, group: {0: "Slowly."}))
    seen = teacher.row_for(episode_row(episode, observations=False))
    noted = CHAT.conversation([Message("user", "Count.\n\nSlowly."), Message("assistant", "one two three")], ())
    assert seen.paths == [list(noted[-1].context())[:-1]]


def test_the_second_stage_of_an_advantage_does_not_see_an_unused_episode():
    chosen = trees.methods()
    group = trees.tree([replace(trees.scored(5), set_aside="unused"), trees.scored(0), trees.scored(1)])
    [credited] = trees.credit(chosen, [group])
    rows = chosen.objective.rows_of(credited, mask_truncated=False)
    assert [episode.reward for episode in rows[0].group] == [0, 1]


def test_oreal_draws_its_pair_from_the_episodes_that_can_be_trained():
    aside = [replace(trees.scored(0), set_aside="baseline") for _ in range(30)]
    group = trees.tree([*aside, trees.scored(0), replace(trees.scored(1), success=True)])
    [credited] = trees.credit(trees.methods(preset="oreal"), [group])
    assert [episode.success for episode in credited.episodes if episode.advantages] == [False, True]


def one_made_and_one_own(tasks, count, step, seed):
    return [Task(f"made-{step}", "Say new"), tasks[step]]


def test_a_made_task_is_neither_replayed_in_a_later_step_nor_regraded(tiny_model, tmp_path):
    agentgym.register("Parity-v0", Parity)
    recipe = {"model": tiny_model, "env": "Parity-v0", "steps": 2, "sampler.samples": 2, "rollout.max_turn_tokens": 3}
    recipe |= {"task_sampler": f"{__name__}:one_made_and_one_own"}
    recipe |= {"memory": {"episodes": 2, "keep": "all", "replay_groups": 2}}
    run = agentgym.train(recipe, out=tmp_path / "run", progress=False)
    assert [tree.task for tree in agentgym.read_trees(run.path) if tree.step == 2] == ["made-2", "2", "1"]
    with pytest.raises(agentgym.ConfigError, match="A task that a plug-in made cannot be replayed"):
        agentgym.regrade(run.path, out=tmp_path / "new", progress=False)
