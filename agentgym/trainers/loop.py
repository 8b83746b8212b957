"""The training loop: collect, assign credit, update, evaluate, record."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

from agentgym.agents.loading import LocalModel
from agentgym.core.env import Env
from agentgym.core.errors import ConfigError, InfrastructureError
from agentgym.core.run_folder import RunFolder
from agentgym.core.seeds import derive_seed
from agentgym.core.tree import Tree
from agentgym.rollout.collector import Collector
from agentgym.rollout.metrics import summarise
from agentgym.rollout.samplers import ChainSampler
from agentgym.rollout.survey import Survey
from agentgym.rollout.task_samplers import heldout_sample
from agentgym.trainers.learner import Learner
from agentgym.trainers.losses.token_ratios import imitation
from agentgym.trainers.methods import Methods
from agentgym.trainers.objective import Objective
from agentgym.trainers.progress import Progress
from agentgym.trainers.recipe import Recipe
from agentgym.trainers.warm_start import Demonstrations

_MAX_EMPTY_STEPS = 3


class Loop:
    def __init__(
        self,
        recipe: Recipe,
        methods: Methods,
        make_env: Callable[[], Env],
        env: Survey,
        local: LocalModel,
        folder: RunFolder,
        progress: Progress,
    ) -> None:
        self._recipe, self._methods, self._local, self._folder, self._progress = (
            recipe,
            methods,
            local,
            folder,
            progress,
        )
        rollout = recipe.rollout
        explorer, examinee = (local.agent(t, rollout.stop) for t in (rollout.temperature, recipe.eval.temperature))
        self._collector = Collector(make_env, explorer, methods.sampler, rollout, env)
        self._evaluator = Collector(make_env, examinee, ChainSampler(recipe.eval.samples), rollout, env)
        self._tasks = env.tasks.split("train")
        self._heldout = heldout_sample(env.tasks, recipe.eval.tasks)
        self._draws, self._last_step = 0, recipe.steps
        self._empty_steps = 0
        self.metrics: list[dict[str, float]] = []

    def run(self, demonstrations: Demonstrations | None = None) -> None:
        """Train to the end. Whatever stops it early, the updates made so far are saved."""
        try:
            if demonstrations:
                self._warm_start(demonstrations)
            self._run()
        except BaseException:
            if self._local.model.version:
                self._save(f"Stopped after {self._local.model.version} updates.")
            raise
        self._save("Done.")

    def _warm_start(self, demonstrations: Demonstrations) -> None:
        settings, local = self._recipe.warm_start, self._local
        own = {"learning_rate": settings.learning_rate, "aggregation": "token-mean", "epochs": 1, "minibatches": 1}
        learner = Learner(local.model, self._methods.update.model_copy(update=own), Objective(imitation), 1.0)
        for step in range(1, settings.steps + 1):
            with self._progress.doing(f"Warm start, step {step}"):
                trees = demonstrations.trees(step, local.chat, local.model.context_length)
                self._folder.write_trees(0, "warm", trees)
                metrics = {"step": step, **learner.update(trees, step)}
            del metrics["logprob_gap"]  # nothing was sampled
            self._folder.write_metrics(metrics, "warm_start")
            self._progress.warm_start(step, settings.steps, metrics)

    def _run(self) -> None:
        recipe, methods, local = self._recipe, self._methods, self._local
        # Made after the warm start, whose result is then the reference of a KL term.
        learner = Learner(local.model, methods.update, methods.objective, recipe.rollout.temperature, local.chat)
        before = after = self._evaluate({"step": 0})
        step, self._last_step, sampled = 0, recipe.steps, 0.0
        while step < self._last_step:
            step += 1
            metrics = self._train(learner, step)
            sampled += metrics["tokens/sampled"]
            if recipe.token_budget and sampled:  # an estimate, until the budget is spent
                self._last_step = min(recipe.steps, max(step, math.ceil(step * recipe.token_budget / sampled)))
            self._progress.step(step, self._last_step, metrics, self._seconds_left(step, metrics))
            if self._evaluates_at(step):
                after = self._evaluate(metrics)
            else:
                self._record(metrics)
        if before and after is not before:
            self._progress.compare(before, after)

    def _train(self, learner: Learner, step: int) -> dict[str, float]:
        began = time.perf_counter()
        trees = self._collect(step)
        collected = time.perf_counter()
        self._folder.write_trees(step, "train", trees)
        self._progress.errors(trees)
        self._check_alive(trees)
        if observe := getattr(self._methods.task_sampler, "observe", None):
            observe([replace(tree, episodes=tuple(e for e in tree.episodes if not e.guided)) for tree in trees])
        with self._progress.doing(f"Step {step}, updating"):
            learnt = learner.update(trees, step)
        trained = sum(any(episode.advantages is not None for episode in tree.episodes) for tree in trees)
        times = {"seconds/rollout": collected - began, "seconds/update": time.perf_counter() - collected}
        return {"step": step, **summarise(trees), "tasks": len(trees), "tasks/trained": trained, **learnt, **times}

    def _collect(self, step: int) -> list[Tree]:
        """Every tree that was played, with advantages on those to train on."""
        recipe, credit = self._recipe, self._methods.credit
        trees: list[Tree] = []
        for number in range(credit.rounds):
            self._draws += 1
            tasks = self._methods.task_sampler(self._tasks, recipe.tasks_per_step, self._draws, recipe.seed)
            seed = derive_seed(recipe.seed, "round", number) if number else recipe.seed
            with self._progress.doing(f"Step {step}, playing") as tick:
                playing = self._collector.collect([task.id for task in tasks], seed=seed, step=step, on_tree=tick)
                trees += credit.shape(self._local.policy.run(playing))
            if len(chosen := credit.select(trees)) >= recipe.tasks_per_step:
                break
        return credit.estimate(trees, chosen[: recipe.tasks_per_step] if number else chosen)

    def _check_alive(self, trees: Sequence[Tree]) -> None:
        """Stop a run in which nothing can be played. One such step may be bad luck."""
        episodes = [episode for tree in trees for episode in tree.episodes]
        played = any(episode.turns and episode.error is None for episode in episodes)
        self._empty_steps = 0 if played else self._empty_steps + 1
        if self._empty_steps < min(_MAX_EMPTY_STEPS, self._recipe.steps):
            return
        if error := next((episode.error for episode in episodes if episode.error), None):
            raise InfrastructureError(f"Every episode failed for {self._empty_steps} steps. One error: {error}")
        raise ConfigError(
            f"No episode took a turn for {self._empty_steps} steps: the prompts fill the context, or time ran out. "
            "Shorten them, or raise rollout.max_context_tokens or rollout.episode_timeout."
        )

    def _evaluates_at(self, step: int) -> bool:
        every = self._recipe.eval.every
        return bool(self._heldout) and (step == self._last_step or (every > 0 and step % every == 0))

    def _evaluate(self, metrics: dict[str, float]) -> list[Tree]:
        """Play the held-out tasks, and record the results on the line of the step that `metrics` describes."""
        if not self._heldout:
            return []
        step, began = int(metrics["step"]), time.perf_counter()
        try:
            with self._progress.doing("Evaluating") as tick:
                # Neither the run's seed nor the step goes in, so that every evaluation meets the same episodes.
                trees = self._local.policy.run(self._evaluator.collect(self._heldout, on_tree=tick))
            self._folder.write_trees(step, "eval", (replace(tree, step=step) for tree in trees))
            summary = summarise(trees)
            metrics |= {f"eval/{name}": value for name, value in summary.items()}
            metrics |= {"eval/tasks": len(trees), "seconds/eval": time.perf_counter() - began}
        finally:
            self._record(metrics)
        self._progress.errors(trees)
        self._progress.evaluation(step, len(trees), summary)
        return trees

    def _record(self, metrics: dict[str, float]) -> None:
        self.metrics.append(self._folder.write_metrics(metrics))

    def _seconds_left(self, step: int, latest: dict[str, float]) -> float:
        lines, steps = [*self.metrics, latest], self._last_step
        a_step = fmean(line["seconds/rollout"] + line["seconds/update"] for line in lines[-5:] if line["step"])
        an_evaluation = next((line["seconds/eval"] for line in reversed(lines) if "seconds/eval" in line), 0)
        return (steps - step) * a_step + an_evaluation * sum(map(self._evaluates_at, range(step, steps + 1)))

    def _save(self, how: str) -> None:
        self._folder.write_model(self._local.save)
        self._progress.finished(f"{how} The model, metrics and trees are in {self._folder.path}")
