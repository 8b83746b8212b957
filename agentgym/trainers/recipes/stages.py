"""A run as a sequence of stages, each with its own recipe and methods. A recipe without stages is one stage."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from agentgym.base.errors import ConfigError, suggest
from agentgym.plugins.loading import Surroundings
from agentgym.trainers.recipes.methods import Methods, load_methods, surroundings_of
from agentgym.trainers.recipes.recipe import OF_THE_WHOLE_RUN, PluginChoice, Recipe
from agentgym.trainers.sources.memory import RunMemory

_log = logging.getLogger("agentgym")


@dataclass(frozen=True)
class Stage:
    label: str
    """It is empty if the recipe has no stages."""
    recipe: Recipe
    methods: Methods


@dataclass(frozen=True)
class Stages:
    recipe: Recipe
    """The recipe itself, for the keys that hold for the whole run."""
    warm_start: Stage | None
    """A stage whose steps come before step 1, and are not counted."""
    counted: list[Stage]
    surroundings: Surroundings
    memory: RunMemory

    @property
    def in_order(self) -> list[Stage]:
        return [self.warm_start, *self.counted] if self.warm_start else self.counted

    @property
    def remembers(self) -> bool:
        """Whether anything can read the memory. Otherwise it is neither filled nor saved."""
        return self.surroundings.run_is_used or self.recipe.memory.episodes > 0

    def changes_env(self, number: int) -> bool:
        """Whether that stage plays in another environment than the last one that played, or with other options."""
        recipe = self.counted[number].recipe
        earlier = [stage.recipe.env for stage in self.counted[:number] if stage.recipe.plays]
        return recipe.plays and bool(earlier) and earlier[-1] != recipe.env

    @property
    def config(self) -> dict[str, Any]:
        """The whole recipe, with every default written out."""
        if not self.recipe.stages:
            return self.counted[0].methods.config
        tables = {
            stage.label: {key: value for key, value in stage.methods.config.items() if key not in OF_THE_WHOLE_RUN}
            for stage in self.counted
        }
        return self.recipe.model_dump() | {"stages": tables}


def load_stages(recipe: Recipe, by_label: Mapping[str, Recipe]) -> Stages:
    """Load every stage's plug-ins now, so that a mistake in the last does not wait for the first to be trained."""
    memory = RunMemory(recipe.memory)
    surroundings = surroundings_of(recipe, memory)
    counted = []
    for label, own in (by_label or {"": recipe}).items():
        try:
            counted.append(Stage(label, own, load_methods(own, surroundings)))
        except ConfigError as error:
            if label:
                raise ConfigError(f'In the stage "{label}": {error}') from error
            raise
    warm_start = None
    if recipe.warm_start.steps:
        imitation = _warm_start_recipe(counted[0].recipe)
        warm_start = Stage("warm_start", imitation, load_methods(imitation, surroundings))
    stages = Stages(recipe, warm_start, counted, surroundings, memory)
    _check_roles(stages)
    _warn_if_nothing_plays(stages)
    return stages


def _warm_start_recipe(first: Recipe) -> Recipe:
    """The preset `sft`, with the warm start's keys and the first stage's model, environment and optimiser."""
    settings = first.warm_start
    not_inherited = {"epochs", "minibatches", "aggregation", "horizon", "decay_to", "reset_optimizer"}
    update = first.update.model_dump(exclude=not_inherited, exclude_unset=True)
    update |= settings.model_dump(include={"learning_rate", "warmup_steps", "schedule"})
    return Recipe(
        model=first.model,
        env=first.env,
        engine=first.engine,
        steps=settings.steps,
        advantage=PluginChoice(name="imitate"),
        policy_loss=PluginChoice(name="cross_entropy"),
        update=first.update.read(update),
    )


def _warn_if_nothing_plays(stages: Stages) -> None:
    recipes = [stage.recipe for stage in stages.counted]
    if any(recipe.plays for recipe in recipes):
        return
    of_playing = {
        "overlap": stages.recipe.overlap,
        "staleness": stages.recipe.staleness,
        "memory.episodes": stages.recipe.memory.episodes,
        "memory.data": stages.recipe.memory.data,
        "token_budget": any(recipe.token_budget for recipe in recipes),
    }
    for key, is_set in of_playing.items():
        if is_set:
            _log.warning("%s has no effect, since this run trains only on stored episodes.", key)


def _check_roles(stages: Stages) -> None:
    labels = [stage.label for stage in stages.counted if stage.label]
    for name, role in stages.surroundings.roles.by_name.items():
        copy = role.settings.copy
        if role.settings.learning_rate is not None and not role.trained:
            raise ConfigError(
                f"models.{name}.learning_rate is set, and no loss trains that model. Name it in one, as in "
                f"auxiliary.value.model={name}, or remove the key."
            )
        if copy and copy.stage is not None and copy.stage not in labels:
            raise ConfigError(f'models.{name}.stage: there is no stage "{copy.stage}". {suggest(copy.stage, labels)}')
