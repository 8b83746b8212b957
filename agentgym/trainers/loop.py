"""Runs the stages' steps to the end, and evaluates, records and saves between them."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from agentgym.base.errors import AgentGymError
from agentgym.core.run_folder import RunFolder
from agentgym.core.tree import Tree
from agentgym.rollout.metrics import summarise
from agentgym.trainers.assembly import Assembly
from agentgym.trainers.checkpoints import Checkpoint, Saver, TrainState, prune_checkpoints, restore, rewind
from agentgym.trainers.heldout.best import Best
from agentgym.trainers.metrics.history import History, Staleness
from agentgym.trainers.metrics.loggers import Log
from agentgym.trainers.randomness import random_state
from agentgym.trainers.sources.demonstrations import Demonstrations
from agentgym.trainers.step import Metrics, take_step
from agentgym.trainers.stopping import EmptySteps, Stopping, handling_stops


@dataclass
class Loop:
    """Steps are counted over the whole run. The learner and the plug-ins count them from 1 in each stage."""

    assembly: Assembly
    folder: RunFolder
    saver: Saver
    log: Log

    def __post_init__(self) -> None:
        self._stages = self.assembly.stages
        self._learner = self.assembly.learner
        self._progress = self.assembly.progress
        self._step_began = 0.0
        self._empty_steps = EmptySteps()
        self._state: TrainState | None = None
        """After the last whole step."""
        self._last_played: TrainState | None = None
        """After the last step in which anything could be played. Those lost to an outage are taken again."""
        self._best = Best()
        self._staleness = Staleness(self._stages.recipe.staleness)
        self._stopping = Stopping(self._progress.say)
        self._learner.ranks.undisturbed = self._stopping.held

    def run(self, demonstrations: Demonstrations | None, checkpoint: Checkpoint | None) -> list[Metrics]:
        """Train to the end, and return the metrics. Whatever stops it early, the updates made so far are saved."""
        state = checkpoint.state if checkpoint else None
        self._stage = self.assembly.open(state.stage, state.steps_before) if state else self.assembly.open(0, 0)
        with handling_stops(self._stopping):
            self._history = History(rewind(self.folder.path, checkpoint), self.folder, self.log)
            if checkpoint:
                self._resume(checkpoint)
            try:
                if demonstrations:
                    self._warm_start(demonstrations)
                elif checkpoint is None:
                    self._record_state({"step": 0})
                self._train()
            except BaseException as error:
                self._stage.source.close()
                self._rescue(error)
                raise
            with self._stopping.held():
                self._stage.source.close()
                self._save(as_model=True)
                self._progress.finished(f"Done. The model, metrics and trees are in {self.folder.path}")
        return self._history.lines

    def _resume(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.state
        restore(self._learner, checkpoint)
        self._stage.methods.restore(state.plugins)
        self._stage.source.draws = state.draws
        self._stage.source.drawn_ahead = dict(state.ahead)
        self._stages.memory.contents = dict(state.memory)
        self._stages.surroundings.run.step = state.step - state.steps_before
        self._best = Best(**state.best)
        self._state = self._last_played = state

    def _warm_start(self, demonstrations: Demonstrations) -> None:
        stage = self._stages.warm_start
        assert stage is not None
        source = self.assembly.demonstrated(demonstrations)
        for step in range(1, stage.recipe.steps + 1):
            with self._progress.doing(f"Warm start, step {step}"):
                metrics = take_step(step, step, source, stage.methods, self._learner, self._recording_warm)
            self._progress.warm_start(step, stage.recipe.steps, metrics)
        with self._stopping.held():
            self._learner.begin_stage(1)
            self._record_state({"step": 0})
            if self._stages.recipe.checkpoint_every:
                self._save()

    def _train(self) -> None:
        assert self._state is not None
        self.assembly.engine.publish(self._learner)
        self._announce_stage()
        self._stage.source.last_step = self._history.last_step(self._stage, self._state.metrics)
        before = after = self._close_step(self._state.metrics)
        while True:
            step = self._state.step
            if step < self._stage.source.last_step:
                after = self._take_step(step + 1)
            elif self._stage.number + 1 < len(self._stages.counted):
                self._begin_next_stage()
            else:
                break
        if before and before[0].step == 0 and after is not before:
            self._progress.compare(before, after)

    def _take_step(self, step: int) -> list[Tree]:
        """Returns the trees of the evaluation after it, if one was due."""
        stage = self._stage
        in_stage = self._stages.surroundings.run.step = step - stage.steps_before
        self._step_began = time.perf_counter()
        metrics = take_step(step, in_stage, stage.source, stage.methods, stage.learner, self._recording)
        stage.source.last_step = self._history.last_step(stage, metrics)
        self._progress.step(step, stage.source.last_step, metrics, self._history.seconds_left(stage, metrics))
        evaluated = self._close_step(metrics)
        stage.findings.judge(self._history.lines, stage.steps_before, is_last=step >= stage.source.last_step)
        if self._checkpoint_is_due(step, metrics):
            with self._stopping.held():
                self._save()
        return evaluated

    def _begin_next_stage(self) -> None:
        assert self._state is not None
        self._stage.source.close()
        with self._stopping.held():
            self._save()  # the next stage may fail to begin, as for lack of memory, once the optimiser is gone
        stage = self.assembly.open(self._stage.number + 1, self._state.step)
        with self._stopping.held():
            self._learner.begin_stage(self._stages.in_order.index(self._stages.counted[stage.number]))
            self._stage = stage
            self._best = Best()
            self._empty_steps = EmptySteps()
            if self._stages.changes_env(stage.number):
                self._stages.memory.contents = {}  # the same id now means another task
            self._record_state(self._state.metrics)
        self._announce_stage()

    def _announce_stage(self) -> None:
        stages = self._stages.counted
        number = self._stage.number
        if label := stages[number].label:
            subject = self.assembly.inputs[number].describe(self._stage.recipe)
            self._progress.stage(f'Stage {number + 1} of {len(stages)}, "{label}", on {subject}')

    @contextlib.contextmanager
    def _recording_warm(self, step: int, trees: list[Tree]) -> Iterator[Metrics]:
        self.folder.write_trees(0, "warm", trees)
        metrics: Metrics = {"step": step}
        with self._stopping.held():
            yield metrics
        del metrics["logprob_gap"]  # nothing was sampled
        self.folder.write_metrics(metrics, "warm_start")

    @contextlib.contextmanager
    def _recording(self, step: int, trees: list[Tree]) -> Iterator[Metrics]:
        stage = self._stage
        plays = stage.recipe.plays
        collected = time.perf_counter()
        self.folder.write_trees(step, "train" if plays else "warm", trees)
        self._progress.errors(trees)
        self._empty_steps.count(trees, stage.recipe.steps)
        if plays and (observe := stage.methods.task_sampler.needs.observe):
            observe([unaided for tree in trees if (unaided := _unaided(tree)).episodes or not _is_replayed(tree)])
        metrics: Metrics = {
            "step": step,
            **({"stage": stage.number + 1} if self._stages.recipe.stages else {}),
            **(summarise(trees) if plays else {"episodes": sum(len(tree.episodes) for tree in trees)}),
            **(stage.findings.count(trees) if plays else {}),
            "tasks": len(trees),
            "tasks/trained": sum(any(episode.advantages is not None for episode in tree.episodes) for tree in trees),
            **(self._staleness.measure(trees, self._learner.model.version) if plays else {}),
            "seconds/rollout": collected - self._step_began,
        }
        with self._stopping.held(), self._progress.doing(f"Step {step}, updating"):
            yield metrics
            stage.source.finish_step()
            metrics |= self._stages.surroundings.roles.take_usage()
            metrics["seconds/update"] = time.perf_counter() - collected
            self._record_state(metrics)
        self.assembly.engine.publish(self._learner)
        metrics["seconds/update"] = time.perf_counter() - collected

    def _checkpoint_is_due(self, step: int, metrics: Metrics) -> bool:
        """A step that learnt nothing may be a sign of ruined weights, which must not push the good ones out."""
        every = self._stages.recipe.checkpoint_every
        has_learnt = "grad_norm" in metrics and not self._empty_steps.in_a_row
        return every > 0 and step % every == 0 and has_learnt

    def _record_state(self, metrics: Metrics) -> None:
        stage = self._stage
        self._state = TrainState(
            step=int(metrics["step"]),
            version=self._learner.model.version,
            draws=stage.source.draws,
            ahead=dict(stage.source.drawn_ahead),
            metrics=dict(metrics),
            plugins=stage.methods.state(),
            random=random_state(),
            stage=stage.number,
            steps_before=stage.steps_before,
            best=asdict(self._best) if self._best != Best() else {},
            memory=dict(self._stages.memory.contents),
        )
        if not self._empty_steps.in_a_row:
            self._last_played = self._state

    def _close_step(self, metrics: Metrics) -> list[Tree]:
        """Write a step's line, with an evaluation if one is due. Returns the evaluation's trees."""
        stage = self._stage
        step = int(metrics["step"])
        trees: list[Tree] = []
        results: Metrics = {}
        if stage.evaluates_at(step) and "eval/tasks" not in metrics:
            trees, results = stage.evaluation(step, step - stage.steps_before)
            if trees:
                self.folder.write_trees(step, "eval", trees)
            usage = self._stages.surroundings.roles.take_usage()
            metrics = metrics | results | {f"eval/{name}": count for name, count in usage.items()}
        with self._stopping.held():
            if results and stage.recipe.eval.watches:
                self._follow_best(step, results)
            self._record_state(metrics)
            self._history.write(metrics)
        if reason := stage.watch.reason_to_stop(self._best):
            self._progress.say(f"Stopping early, since {reason}.", "cyan")
            stage.source.last_step = step
        return trees

    def _follow_best(self, step: int, results: Metrics) -> None:
        stage = self._stage
        self._best = stage.watch.after(self._best, step, results)
        if stage.recipe.eval.keep_best and not self._best.misses:
            with self._progress.doing("Saving the best weights"):
                self.saver.save_best({"step": step, stage.watch.metric: self._best.value})

    def _save(self, *, as_model: bool = False, prune: bool = True) -> None:
        with self._progress.doing("Saving"):
            self.saver.save(self._state, as_model=as_model)
            if prune:
                prune_checkpoints(self.folder.path, self._stages.recipe.keep_checkpoints)

    def _rescue(self, error: BaseException) -> None:
        """Save what can be saved. After an error the weights may be its cause, so earlier checkpoints are all kept."""
        version = self._learner.model.version
        state = self._last_played
        if self._state:
            with contextlib.suppress(OSError):  # the disk may be full, and the checkpoint has the line too
                self._history.write(self._state.metrics)
        if not (version or (state and state.step)):
            return
        if self._stopping.forced or not self._learner.ranks.in_step:
            self._progress.say("Nothing more was saved. --resume goes on from the last checkpoint.", "red")
            return
        if state and (state.version != version or self._learner.is_mid_step):
            state = None  # it stopped between two updates of one step, from where it cannot be resumed
        self._state = state
        try:
            with self._stopping.held():
                self._save(as_model=True, prune=not isinstance(error, Exception))
        except AgentGymError as failure:
            self._progress.say(f"The present weights were not saved. {failure}", "red")
            return
        how = f"step {state.step}. Add --resume to go on" if state else f"{version} updates"
        self._progress.finished(f"Stopped after {how}. The model, metrics and trees are in {self.folder.path}")


def _unaided(tree: Tree) -> Tree:
    """A task sampler does see the episodes that it has itself guided."""
    played = [each for each in tree.episodes if not each.replayed]
    return replace(tree, episodes=tuple(each for each in played if not each.guided or "guidance" in each.notes))


def _is_replayed(tree: Tree) -> bool:
    return bool(tree.episodes) and all(episode.replayed for episode in tree.episodes)
