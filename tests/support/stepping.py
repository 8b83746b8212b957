"""Takes a recipe's steps with a scripted agent and no learner, to see what is played and what would be trained on."""

import asyncio
from dataclasses import replace

from agentgym.agents.scripted import function_agent
from agentgym.gym.registry import env_factory
from agentgym.rollout.collector import Collector
from agentgym.rollout.env_info import inspect_env
from agentgym.trainers.progress import Progress
from agentgym.trainers.recipes.files import load_recipe
from agentgym.trainers.recipes.methods import load_methods, surroundings_of
from agentgym.trainers.sources.memory import RunMemory
from agentgym.trainers.sources.played import PlayedTrees


class _Engine:
    run = staticmethod(asyncio.run)


def take_steps(env, agent, **keys):
    """The trees of each step, with their advantages. `agent` is an agent, or a function of the messages."""
    recipe = load_recipe({"model": "unused", "env": "unused", "steps": 1, "tasks_per_step": 1}, keys)
    memory = RunMemory(recipe.memory)
    surroundings = surroundings_of(recipe, memory)
    methods = load_methods(recipe, surroundings)
    make_env = env_factory(env, recipe.env.model_extra)
    info = inspect_env(make_env, methods.sampler.needs)
    needs = methods.task_sampler.needs
    if needs.check_tasks:
        needs.check_tasks(info.tasks.split("train"))
    run = surroundings.run
    run.steps = recipe.steps
    run._tasks = {task.id: task for task in info.tasks.split("train")}

    async def reply(messages, tools):
        return agent(messages)

    player = agent if hasattr(agent, "act") else function_agent(reply)
    collector = Collector(make_env, player, methods.sampler.call, recipe.rollout, info)
    quiet = Progress(shown=False)
    source = PlayedTrees(recipe, methods.task_sampler.call, 0, info, collector, _Engine, quiet, run, memory)
    steps = []
    for run.step in range(1, recipe.steps + 1):
        trees = methods.assign_credit(methods.score(source.trees(run.step)))
        if needs.observe:
            needs.observe([replace(tree, episodes=tuple(e for e in tree.episodes if not e.replayed)) for tree in trees])
        source.finish_step()
        methods.restore(methods.state())  # as a checkpoint would
        steps.append(trees)
    return steps
