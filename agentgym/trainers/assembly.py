"""Makes a stage's source of trees and its evaluation, from the loaded model and the stage's inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from agentgym.agents.model_agent import ModelAgent
from agentgym.base.seeds import derive_seed
from agentgym.core.tree import Tree
from agentgym.findings.watching import TrainingWatcher
from agentgym.learner.learner import Learner
from agentgym.models.local.loading import LocalModel
from agentgym.plugins.loading import load_plugin
from agentgym.rollout.collector import Collector
from agentgym.rollout.ray.workers import RayWorkers
from agentgym.seams import Plugin, Sampler
from agentgym.trainers.engines import Engine, VllmEngine
from agentgym.trainers.heldout.best import Watch
from agentgym.trainers.heldout.evaluation import Evaluation
from agentgym.trainers.inputs import Inputs
from agentgym.trainers.progress import Progress
from agentgym.trainers.recipes.methods import Methods
from agentgym.trainers.recipes.recipe import Recipe
from agentgym.trainers.recipes.stages import Stages
from agentgym.trainers.sources.demonstrations import DemonstratedTrees, Demonstrations
from agentgym.trainers.sources.played import PlayedTrees
from agentgym.trainers.sources.source import TreeSource
from agentgym.trainers.sources.stored import StoredTrees
from agentgym.trainers.sources.tokenising import tokenised
from agentgym.trainers.step import Learns
from agentgym.trainers.trials import TrialUpdates


@dataclass(frozen=True)
class OpenStage:
    """A stage that is under way."""

    number: int
    """Its index among the counted stages."""
    steps_before: int
    recipe: Recipe
    methods: Methods
    source: TreeSource
    learner: Learns
    evaluation: Evaluation
    watch: Watch
    findings: TrainingWatcher

    def evaluates_at(self, step: int) -> bool:
        every = self.recipe.eval.every
        taken = step - self.steps_before
        is_due = taken > 0 and (step == self.source.last_step or (every > 0 and taken % every == 0))
        return bool(self.evaluation) and (is_due or step == self.number == 0)


@dataclass(frozen=True)
class Assembly:
    stages: Stages
    inputs: Sequence[Inputs]
    local: LocalModel
    learner: Learner
    engine: Engine
    workers: RayWorkers
    progress: Progress

    def open(self, number: int, steps_before: int) -> OpenStage:
        stage = self.stages.counted[number]
        recipe = stage.recipe
        inputs = self.inputs[number]
        seed = derive_seed(recipe.seed, "stage", number) if number else recipe.seed
        run = self.stages.surroundings.run
        run.steps = recipe.steps
        run._tasks = {task.id: task for task in inputs.env.tasks.split("train")} if inputs.env else {}
        run._play = None
        run._play_oracle = None
        heldout: list[Tree] = []
        source: TreeSource
        learner: Learns = self.learner
        if inputs.stored:
            has_pairs = any(needs.pairs for needs in stage.methods.objective.all_needs)
            source = StoredTrees(
                inputs.stored,
                self.local.chat,
                self._context_limit(recipe),
                recipe.tasks_per_step,
                seed,
                steps_before,
                whole_only=has_pairs,
                tools_of_env=inputs.tools_of_env,
            )
            heldout = [source.in_tokens(tree) for tree in inputs.stored.heldout[: recipe.eval.tasks]]
        else:
            source = self._played(number, steps_before, seed)
            self.stages.memory.start_with([self._in_tokens(tree, number) for tree in inputs.remembered])
            if recipe.updater:
                learner = self._trial_updates(number, source, seed)
        source.last_step = steps_before + recipe.steps
        collector = None
        if inputs.env:
            sampler = load_plugin("sampler", {"name": "chain", "samples": recipe.eval.samples})
            collector = self._collector(number, recipe.eval.temperature, sampler)
        evaluation = Evaluation(
            stage.methods,
            self.stages.memory,
            self.learner,
            self.engine,
            self.progress,
            collector,
            inputs.eval_tasks,
            heldout,
        )
        watch = Watch(recipe.eval, plays=bool(inputs.eval_tasks))
        objective = stage.methods.objective
        compares_rewards = objective.advantage.groups and objective.needs[0].teaches
        findings = TrainingWatcher(lambda finding: self.progress.say(finding, "yellow"), compares_rewards)
        return OpenStage(number, steps_before, recipe, stage.methods, source, learner, evaluation, watch, findings)

    def demonstrated(self, demonstrations: Demonstrations) -> TreeSource:
        return DemonstratedTrees(demonstrations, self.local.chat, self._context_limit(self.stages.counted[0].recipe))

    def _in_tokens(self, tree: Tree, number: int) -> Tree:
        """An earlier run's tree for this policy, without the episodes that are too long for it."""
        limit = self._context_limit(self.stages.counted[number].recipe)
        tools = tree.nodes()[0].tools or self.inputs[number].tools_of_env(tree)
        pairs = zip(tokenised(tree, self.local.chat, tools, limit).episodes, tree.episodes, strict=True)
        return replace(tree, episodes=tuple(new for new, old in pairs if len(new.turns) == len(old.turns)))

    def _played(self, number: int, steps_before: int, task_seed: int) -> PlayedTrees:
        recipe = self.stages.counted[number].recipe
        methods = self.stages.counted[number].methods
        env = self.inputs[number].env
        assert env is not None

        def learn_early(trees: list[Tree], step: int) -> None:
            if self.learner.streams:
                self.learner.add(methods.assign_credit(methods.score.early(trees)), step - steps_before)

        return PlayedTrees(
            recipe,
            methods.task_sampler.call,
            task_seed,
            env,
            self._collector(number, recipe.rollout.temperature, methods.sampler),
            self.engine,
            self.progress,
            self.stages.surroundings.run,
            memory=self.stages.memory if self.stages.remembers else None,
            on_finished=learn_early if recipe.streams else None,
        )

    def _trial_updates(self, number: int, source: PlayedTrees, seed: int) -> TrialUpdates:
        methods = self.stages.counted[number].methods
        greedy = self._collector(number, 0.0, load_plugin("sampler", {"name": "chain", "samples": 1}))

        def play_again() -> list[Tree]:
            return methods.score(source.again(greedy))

        return TrialUpdates(methods.plugins["updater"]["updater"].call, self.learner, self.engine, play_again, seed)

    def _collector(self, number: int, temperature: float, sampler: Plugin[Sampler]) -> Collector:
        rollout = self.stages.counted[number].recipe.rollout
        inputs = self.inputs[number]
        engine = self.engine
        assert inputs.make_env is not None
        remote = isinstance(engine, VllmEngine)
        agent = ModelAgent(self.local.chat, engine.policy, engine.context_length, temperature, rollout.stop, remote)
        return self.workers.collector(inputs.make_env, agent, sampler, rollout, inputs.env)

    def _context_limit(self, recipe: Recipe) -> int:
        limit = recipe.rollout.max_context_tokens
        return min(limit, self.local.model.context_length or limit)
