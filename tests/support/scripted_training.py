"""The steps of a recipe up to the update, with a function in place of the policy."""

from agentgym.agents.scripted import function_agent
from agentgym.base.concurrency import run_sync
from agentgym.core.assignments import Assignment
from agentgym.gym.registry import env_factory
from agentgym.methods.samplers.chain import ChainSampler
from agentgym.rollout.collector import Collector
from agentgym.rollout.env_info import inspect_env
from agentgym.trainers.recipes.files import load_recipe
from agentgym.trainers.recipes.methods import load_methods, surroundings_of
from agentgym.trainers.sources.memory import RunMemory


class ScriptedTraining:
    def __init__(self, policy, **keys):
        self.recipe = load_recipe({"model": "unused", **keys})
        surroundings = surroundings_of(self.recipe, RunMemory(self.recipe.memory))
        self.methods = load_methods(self.recipe, surroundings)
        self.run = surroundings.run
        self.run._play = self._play_on_the_side
        make_env = env_factory(self.recipe.env.id, self.recipe.env.model_extra)
        env = inspect_env(make_env)
        self.tasks = env.tasks.split("train")
        self._collector = Collector(
            make_env, function_agent(policy), self.methods.sampler.call, self.recipe.rollout, env
        )

    def draw(self):
        self.run.step += 1
        return self.methods.task_sampler.call(self.tasks, self.recipe.tasks_per_step, self.run.step, 0)

    def step(self, tasks=None):
        """The credited trees of these tasks, or of those that the task sampler draws next."""
        played = run_sync(self._collector.collect(self._assigned(tasks or self.draw()), step=self.run.step))
        trees = self.methods.assign_credit(self.methods.score(played))
        if observe := self.methods.task_sampler.needs.observe:
            observe(trees)
        return trees

    def _assigned(self, tasks):
        assignments = [task if isinstance(task, Assignment) else Assignment(task) for task in tasks]
        self.run._tasks |= {each.task.id: each.task for each in assignments}
        return assignments

    async def _play_on_the_side(self, tasks, samples, seed):
        return await self._collector.with_sampler(ChainSampler(samples)).collect(self._assigned(tasks), seed=seed)
