"""Checks what can be checked cheaply, loads the models, and puts together the parts that a recipe asks for."""

import contextlib
import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from agentgym.agents.roles.local_backend import LocalBackend
from agentgym.agents.roles.settings import POLICY
from agentgym.base.errors import ConfigError
from agentgym.core.run_folder import RunFolder, check_folder, holds_run
from agentgym.learner.learner import Learner, Plan
from agentgym.learner.ranks import Ranks
from agentgym.models.local.cpu.process import reusing_memory
from agentgym.models.local.loading import LocalModel, choose_device, load_local_model
from agentgym.rollout.ray.workers import RayWorkers
from agentgym.trainers.assembly import Assembly
from agentgym.trainers.checkpoints import Checkpoint, Saver, damaged, latest_checkpoint
from agentgym.trainers.engines import CopyEngine, Engine, SharedEngine, VllmEngine
from agentgym.trainers.inputs import Inputs, check_tokenizers, read_inputs
from agentgym.trainers.loop import Loop
from agentgym.trainers.metrics.loggers import open_loggers
from agentgym.trainers.progress import Progress
from agentgym.trainers.randomness import repeatable
from agentgym.trainers.recipes.resuming import check_order_of_stages, resume_rules
from agentgym.trainers.recipes.stages import Stages
from agentgym.trainers.sources.demonstrations import Demonstrations
from agentgym.trainers.step import Metrics
from agentgym.trainers.stopping import handling_stops


def lead(stages: Stages, ranks: Ranks, path: Path, resume: bool, progress: Progress) -> list[Metrics]:
    """Run the training on the first rank, which is the only one without torchrun."""
    recipe = stages.recipe
    config = {"recipe": stages.config}
    check_folder(path, config, resume, resume_rules(stages))
    latest = latest_checkpoint(path) if resume and holds_run(path) else None
    rules = resume_rules(stages, finished=latest.state.stage if latest else 0)
    if check_folder(path, config, resume, rules):
        check_order_of_stages(stages, path)
    if latest:
        taken = latest.state.step - latest.state.steps_before
        if taken > stages.counted[latest.state.stage].recipe.steps:
            raise ConfigError(f"{path} has taken {taken} steps already. Set steps to that or more.")
    if ranks.size > 1:
        _check_sharding(stages)
    inputs, digests = read_inputs(stages)
    check_tokenizers(stages)

    with RunFolder(path, config, resume, rules, digests) as folder:
        try:
            checkpoint = latest_checkpoint(path)  # now that no other run can add one
            warms_up = stages.warm_start and not checkpoint
            demonstrations = Demonstrations(stages.counted[0].recipe, inputs[0]) if warms_up else None
            launch = _Launch(stages, ranks, checkpoint)
            shows_images = any(each.shows_images for each in inputs)
            with progress.doing(f"Loading {recipe.model.name}"), ranks.together((path, checkpoint, shows_images)):
                local = launch.load(shows_images)
            launch.announce(local, inputs, path, progress)
            if resume:
                progress.say(f"Resuming after step {checkpoint.state.step}" if checkpoint else "No checkpoint yet")
            return launch.run(local, inputs, demonstrations, folder, progress)
        except BaseException:
            folder.give_up()
            raise


def _check_sharding(stages: Stages) -> None:
    for stage in stages.counted:
        if stage.recipe.updater:
            raise ConfigError("An updater changes whole weights, and torchrun shards them. Run it in one process.")
        if stage.recipe.streams:
            raise ConfigError("overlap=true without staleness does not run under torchrun. Set staleness=1.")
        if stage.recipe.update.optimizer in ("adafactor", "muon"):
            raise ConfigError(
                f"update.optimizer={stage.recipe.update.optimizer} works on whole matrices, and torchrun shards them. "
                'Use "adamw" or "sgd".'
            )


def _make_replies_repeatable(stages: Stages) -> None:
    for name, role in stages.surroundings.roles.by_name.items():
        if name != POLICY and isinstance(backend := role.backend(), LocalBackend):
            backend.sample_alone()


def follow(stages: Stages, ranks: Ranks) -> Path | None:
    """Join in the first rank's work on the weights. Returns the run's folder, or None if that rank refused the run."""
    order: tuple[Path, Checkpoint | None, bool] | None = ranks.broadcast()
    if order is None:
        return None
    path, checkpoint, shows_images = order
    launch = _Launch(stages, ranks, checkpoint)
    # The first rank alone decides when to stop, since it needs the others to save.
    with handling_stops(signal.SIG_IGN), launch.process_settings():
        learner = launch.learner(launch.load(shows_images))
        if checkpoint:
            stages.counted[checkpoint.state.stage].methods.restore(checkpoint.state.plugins)
        learner.follow()
    return path


@dataclass(frozen=True)
class _Launch:
    stages: Stages
    ranks: Ranks
    checkpoint: Checkpoint | None

    def load(self, shows_images: bool) -> LocalModel:
        recipe = self.stages.recipe
        checkpoint = self.checkpoint
        own = {"device": self.ranks.device or recipe.model.device}
        for role in self.stages.surroundings.roles.by_name.values():
            role.load_options = {"seed": recipe.seed, **own}
        if shows_images and recipe.model.vision == "auto":
            own["vision"] = "frozen"
        if checkpoint:
            own["name"] = str(checkpoint.path / "model")
        settings = recipe.model.model_copy(update=own)
        shards = None
        if self.ranks.size > 1:
            from agentgym.models.local.weights.shards import Shards

            shards = Shards(choose_device(settings.device))
        try:
            local = load_local_model(settings, seed=recipe.seed, training=True, shards=shards)
        except ConfigError as error:
            if checkpoint and error.__cause__:
                raise damaged(checkpoint.path, error.__cause__) from error
            raise
        if checkpoint:
            local.model.version = checkpoint.state.version
        if (checkpoint or recipe.deterministic) and not shards:  # shards are copies already
            # Out of the file that they may be mapped from, which is to be pruned, and whose offsets affect rounding.
            for weight in local.model.trained.values():
                weight.data = weight.data.clone()
        return local

    def announce(self, local: LocalModel, inputs: Sequence[Inputs], path: Path, progress: Progress) -> None:
        recipe = self.stages.recipe
        subject = f"in {len(inputs)} stages" if recipe.stages else f"on {inputs[0].describe(recipe)}"
        progress.say(f"Training {recipe.model.name} {subject}", "bold")
        sharded = f", sharded over {self.ranks.size} ranks" if self.ranks.size > 1 else ""
        progress.say(f"Device: {local.model.device}{sharded}. Tool calls: {local.chat.tool_format}. Folder: {path}")
        if not local.model.branches:
            progress.say("This architecture cannot follow a tree, so each episode runs alone and whole.", "yellow")

    @contextlib.contextmanager
    def process_settings(self) -> Iterator[None]:
        recipe = self.stages.recipe
        seeded = repeatable(recipe.seed) if recipe.deterministic else contextlib.nullcontext()
        with reusing_memory(), seeded:
            yield

    def learner(self, local: LocalModel) -> Learner:
        stages = self.stages
        model = local.model
        self.ranks.in_step = False  # until this has returned, since sharding and copying take every rank
        if self.ranks.size > 1:
            from agentgym.learner.sharding import ShardedModel

            model = ShardedModel(model, self.ranks)
        plans = [
            Plan(
                stage.methods.update,
                stage.methods.objective,
                stage.methods.temperature,
                stage.recipe.streams,
                stage.recipe.steps,
                stage.label,
                stage.methods.keeping_state,
            )
            for stage in stages.in_order
        ]
        first = stages.in_order.index(stages.counted[self.checkpoint.state.stage]) if self.checkpoint else 0
        learner = Learner(model, plans, local.chat, self.ranks, stages.surroundings.roles.by_name, first)
        self.ranks.in_step = True
        return learner

    def run(
        self,
        local: LocalModel,
        inputs: Sequence[Inputs],
        demonstrations: Demonstrations | None,
        folder: RunFolder,
        progress: Progress,
    ) -> list[Metrics]:
        stages = self.stages
        recipe = stages.recipe
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.process_settings())
            with progress.doing("Loading the other models"):
                stages.surroundings.roles.load()
            learner = self.learner(local)
            if recipe.deterministic:
                _make_replies_repeatable(stages)
            engine = stack.enter_context(contextlib.closing(self._engine(local, learner, folder.path)))
            if isinstance(engine, VllmEngine):
                with progress.doing("Checking the vLLM servers"):
                    engine.check(learner, any(each.shows_images for each in inputs))
            stages.surroundings.roles.by_name[POLICY].provide(LocalBackend(engine.local, engine.policy))
            workers = stack.enter_context(RayWorkers(recipe.workers))
            first_step = self.checkpoint.state.step if self.checkpoint else 0
            loop = Loop(
                Assembly(stages, inputs, local, learner, engine, workers, progress),
                folder,
                Saver(learner, local.chat, folder, stages.surroundings.roles.by_name),
                log=stack.enter_context(open_loggers(recipe.loggers, folder.path, stages.config, first_step)),
            )
            return loop.run(demonstrations, self.checkpoint)

    def _engine(self, local: LocalModel, learner: Learner, run: Path) -> Engine:
        recipe = self.stages.recipe
        if recipe.engine.name == "vllm":
            return VllmEngine(local, recipe, run / "engine")
        if recipe.overlaps or self.ranks.size > 1:
            return CopyEngine(local, recipe, learner)
        return SharedEngine(local, recipe)
