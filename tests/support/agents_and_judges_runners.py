"""For the vectors of JitRL and PAR, a function of each file's name that computes a case."""

import numpy as np

from agentgym import Task
from agentgym.agents.roles.backend import Answer, Backend
from agentgym.methods.scaffolds.jitrl import overlap
from agentgym.rollout.scaffolds import load_scaffold
from agentgym.rollout.settings import RolloutSettings
from tests.support.trees import methods, steps, tree


class ScriptedModel(Backend):
    """Gives the numbers that a function of the last message's text gives."""

    def __init__(self, function):
        self._function = function

    async def scalar(self, messages, tools):
        return Answer(self._function(messages[-1].content))

    async def weigh(self, messages, labels):
        chances = self._function(messages[-1].content)
        return Answer(np.log([chances[label] for label in labels]))


def _jitrl(**options):
    return load_scaffold(RolloutSettings.read({"scaffold": {"name": "jitrl", **options}})).call


def jitrl(params, inputs):
    agent = _jitrl(**params)
    agent.episodes = inputs["episodes"]
    scores = agent.scores(dict(inputs["candidates"]), inputs["neighbours"], iter(inputs["draws"]).__next__)
    return {"explore_probability": agent.chance_to_explore(inputs["neighbours"]), "scores": scores}


def jitrl_similarity(params, inputs):
    agent = _jitrl(words="alphanumeric")
    query = agent.grams(inputs["query"], params["n"])
    return {"similarity": [overlap(query, agent.grams(text, params["n"])) for text in inputs["texts"]]}


def par(params, inputs):
    chosen = methods(preset="par", models={"reward": "not/loaded"}, rewards={"par": params})
    [reward] = chosen.score.rewards
    reward.func.model._find_role().provide(ScriptedModel(float))
    rewards = []
    for score, references in zip(inputs["scores"], inputs["reference_scores"], strict=True):
        reward.keywords["run"]._tasks["0"] = Task(0, fields={"reference_scores": references})
        [scored] = chosen.score([tree([steps([1], said=[repr(score)])])])
        rewards.append(scored.episodes[0].reward)
    return {"rewards": rewards}
