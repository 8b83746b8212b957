"""MRT measures an episode against the answers that were forced where it was cut."""

from dataclasses import replace

import pytest

import agentgym
from agentgym import ConfigError
from agentgym.rollout.metrics import summarise
from tests.methods.test_hints_and_replay import speaking, trained
from tests.support.stepping import take_steps
from tests.support.trees import credit, methods, scored, tree

MRT = {"preset": "mrt", "sampler.samples": 2, "sampler.forced": 2, "sampler.beginning": "Now:", "tasks_per_step": 1}


class Clues(agentgym.Env):
    """Each look finds a clue, and an answer earns a quarter for each clue so far."""

    blocking = False
    replayable = True
    tasks = agentgym.load_tasks([{"prompt": "Solve it."}], heldout=0)

    def reset(self, *, seed=None, options=None):
        self.clues = 0
        return super().reset(seed=seed, options=options)

    def step(self, action):
        if action.endswith("answer"):
            return "", self.clues / 4, True, False, {"success": self.clues == 3}
        self.clues += 1
        return "A clue.", 0.0, False, False, {}


def looks_three_times(seen):
    return "answer" if seen.endswith("Now:") or seen.count("A clue.") == 3 else "look"


def test_mrt_pays_the_turns_after_the_cut_for_what_they_add_to_an_answer_at_the_cut():
    by_cut = {(0.75,) * 4, (0, 0.5, 0.5, 0.5), (0, 0, 0.25, 0.25), (0, 0, 0, 0)}
    found = set()
    for [group] in take_steps(Clues, speaking(looks_three_times), steps=16, **MRT):
        assert trained(group) == list(group.episodes[1:3])
        assert summarise([group])["success_rate"] == 1
        found |= {episode.advantages for episode in trained(group)}
    assert found == by_cut
    [[plain]] = take_steps(Clues, speaking(looks_three_times), tasks_per_step=1)
    assert {episode.advantages for episode in trained(plain)} == {(0, 0, 0, 0)}


def test_a_forced_reply_that_is_no_answer_ends_its_episode():
    def ignores_the_call(seen):
        return "look" if seen.endswith("Now:") else "answer"

    [[group]] = take_steps(Clues, speaking(ignores_the_call), **MRT)
    assert [(episode.ending, len(episode.turns)) for episode in group.episodes[3:]] == [("truncated", 1)] * 2


def test_mrt_does_not_train_without_a_forced_answer():
    failed = replace(scored(0), error="lost", ending="error", notes={"forced_answer": True})
    [group] = credit(methods(preset="mrt"), [tree([scored(1), scored(0), failed])])
    assert not trained(group)
    with pytest.raises(ConfigError, match="forced_answers"):
        methods(advantage="mrt")
