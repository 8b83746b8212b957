"""For each file of vectors on agents that search or ask, a function of its name that computes a case."""

from dataclasses import replace

from agentgym import Episode, Message, Task
from agentgym.core.tree import Turn
from agentgym.trainers.recipes.files import load_recipe
from agentgym.trainers.recipes.methods import load_methods, surroundings_of
from agentgym.trainers.sources.memory import RunMemory
from tests.support.trees import action, credit, methods, prompt, steps, tree


def methods_and_run(tasks, **keys):
    """The plug-ins that a recipe selects, and the run that they are given, which has these tasks."""
    recipe = load_recipe({"model": "unused", **keys})
    surroundings = surroundings_of(recipe, RunMemory(recipe.memory))
    surroundings.run._tasks = {task.id: task for task in tasks}
    return load_methods(recipe, surroundings), surroundings.run


def routed(cost, correct=True, well_formed=True):
    episode = steps([0, int(correct)], invalid=[not well_formed, False])
    asked, answered = episode.turns
    return replace(episode, turns=(replace(asked, notes={"cost": cost}), answered))


def router_r1_reward(params, inputs):
    chosen = methods(preset="router-r1", rewards={"router_r1": params | {"one_at_a_time": True}})
    [scored] = chosen.score([tree(map(routed, inputs["costs"], inputs["correct"], inputs["well_formed"]))])
    return {
        "cheapness": [episode.scores["cheapness"] for episode in scored.episodes],
        "rewards": [episode.reward for episode in scored.episodes],
    }


def _searched(reward, searches):
    """With no floor, the reward is the F1."""
    root = prompt()
    ending = {"passages": None, "answer": "", "well_formed": True, "f1": reward}
    ending |= {"answer_retrieved": False, "evidence": [], "evidence_missing": 0}
    notes = [*({"passages": passages} for passages in searches), ending]
    return Episode(root, tuple(Turn(action(root), notes=own) for own in notes))


def lets(params, inputs):
    chosen = methods(preset="lets", advantage=params, rewards={"lets_rewards": {"floor": 0}})
    [credited] = credit(chosen, [tree(map(_searched, inputs["rewards"], inputs["searches"]))])
    return {
        "step_rewards": [episode.notes["lets_steps"] for episode in credited.episodes],
        "advantages": [episode.advantages for episode in credited.episodes],
    }


def _replied(text, outcome):
    root = prompt()
    reply = replace(action(root), messages=(Message("assistant", text),))
    return Episode(root, (Turn(reply),), {"outcome": outcome}, success=bool(outcome))


def longtrace_reward(params, inputs):
    task = Task("0", fields={"entities": inputs["entities"]})
    rewards = {"longtrace_rl": params | {"whole_words": False}}
    chosen, _ = methods_and_run([task], preset="longtrace-rl", rewards=rewards)
    [scored] = chosen.score([tree(map(_replied, inputs["replies"], inputs["outcomes"]))])
    return {
        "coverage": [episode.scores["coverage"] for episode in scored.episodes],
        "rewards": [episode.reward for episode in scored.episodes],
    }
