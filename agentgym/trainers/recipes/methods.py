"""Loads the plug-in at each seam of a recipe, and refuses parts that are each valid and cannot work together."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias

from agentgym.agents.roles.role import Role
from agentgym.agents.roles.roles import Roles
from agentgym.agents.roles.settings import POLICY
from agentgym.base.errors import ConfigError, require_extra
from agentgym.core.tree import Tree
from agentgym.learner.settings import UpdateSettings
from agentgym.methods import BUILT_IN
from agentgym.models.local.cpu.process import import_torch
from agentgym.plugins.catalogue import presets
from agentgym.plugins.loading import Surroundings, load_plugin
from agentgym.seams import Plugin, RecipeInfo, RunContext, Sampler, Seam, TaskSampler, TeacherNeeds
from agentgym.trainers.credit import CreditAssignment
from agentgym.trainers.recipes.idle_keys import warn_of_idle_keys
from agentgym.trainers.recipes.recipe import Recipe
from agentgym.trainers.scoring import Scoring
from agentgym.trainers.sources.memory import RunMemory, plain_copy

if TYPE_CHECKING:
    from agentgym.learner.objective import Objective

Plugins: TypeAlias = dict[Seam, dict[str, Plugin[Any]]]
"""For each seam, its plug-ins by their key in the recipe, such as "sampler" or "auxiliary.kl"."""

_LABELLED_SEAMS = ("rewards", "filters", "auxiliary", "corrections")


@dataclass(frozen=True)
class Methods:
    task_sampler: Plugin[TaskSampler]
    sampler: Plugin[Sampler]
    score: Scoring
    assign_credit: CreditAssignment
    objective: "Objective"
    update: UpdateSettings
    """The recipe's, with what follows from its other keys filled in."""
    temperature: float
    """Actions are scored at the one that they are played at, and stored ones at 1."""
    config: dict[str, Any]
    """The whole recipe, with every plug-in's defaults written out."""
    plugins: Plugins
    run: RunContext

    def updates(self, trees: list[Tree]) -> list[list[Tree]]:
        """The trees of each of a step's updates. There is one, unless the advantage says otherwise."""
        divide = self.objective.advantage.updates
        if divide is None:
            return [trees]
        updates = [list(each) for each in divide(trees, self.run)]
        if not updates or len(updates[0]) != len(trees):
            raise ConfigError("An advantage's updates(trees, run) must return a list that begins with all the trees.")
        return updates

    def state(self) -> dict[str, Any]:
        return {
            key: plain_copy(f"The state of {key}", holder.state) for key, holder in self._holders_of_state().items()
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        for key, holder in self._holders_of_state().items():
            if key in state:
                holder.state = plain_copy(f"The state of {key}", state[key])

    @contextlib.contextmanager
    def keeping_state(self) -> Iterator[None]:
        """Undo what the block does to the plug-ins' states."""
        state = self.state()
        yield
        self.restore(state)

    def _holders_of_state(self) -> dict[str, Any]:
        every = {key: plugin for at_seam in self.plugins.values() for key, plugin in at_seam.items()}
        calls = {key: plugin.call for key, plugin in every.items() if plugin.needs.state}
        return {key: call.func if isinstance(call, functools.partial) else call for key, call in calls.items()}


def surroundings_of(recipe: Recipe, memory: RunMemory) -> Surroundings:
    roles = Roles(recipe.models, training=True)
    return Surroundings(roles, RunContext(roles, memory, recipe.seed))


def load_methods(recipe: Recipe, surroundings: Surroundings | None = None) -> Methods:
    surroundings = surroundings or surroundings_of(recipe, RunMemory(recipe.memory))
    config = recipe.model_dump()
    config["corrections"] = recipe.corrections_in_effect
    # The losses come last, since they import torch and a mistake elsewhere should not have to wait for that.
    early: list[Seam] = ["task_sampler", "sampler", "rewards", "filters", "advantage", "corrections"]
    plugins: Plugins = {seam: _load_seam(seam, config, surroundings) for seam in early}
    _require_extras(recipe)
    import_torch()
    plugins["policy_loss"] = _load_seam("policy_loss", config, surroundings)
    plugins["auxiliary"] = _load_seam("auxiliary", config, surroundings)
    plugins["updater"] = _load_seam("updater", config, surroundings) if recipe.updater else {}
    [task_sampler] = plugins["task_sampler"].values()
    [sampler] = plugins["sampler"].values()
    [advantage] = plugins["advantage"].values()
    [policy_loss] = plugins["policy_loss"].values()
    filters = plugins["filters"].values()

    update = _update_settings(recipe, policy_loss)
    config["update"] = update.model_dump()
    methods = Methods(
        task_sampler,
        sampler,
        Scoring([reward.call for reward in plugins["rewards"].values()]),
        CreditAssignment(
            advantage.call,
            [plugin.call for plugin in filters],
            rounds=max((plugin.needs.rounds for plugin in filters), default=1),
            wanted=recipe.tasks_per_step,
        ),
        _objective(plugins, _second_policies(recipe, plugins, surroundings.roles)),
        update,
        recipe.rollout.temperature if recipe.plays else 1.0,
        config,
        plugins,
        surroundings.run,
    )
    if advantage.needs.updates:
        surroundings.run_is_used = True
    _check_together(recipe, methods)
    warn_of_idle_keys(recipe, update.aggregation)
    return methods


def _objective(plugins: Plugins, players: Sequence[Role]) -> "Objective":
    """The losses, each with the model that it trains."""
    from agentgym.learner.objective import Objective

    by_model: dict[Role | None, dict[str, Plugin[Any]]] = {None: {}}
    for key, loss in plugins["auxiliary"].items():
        role = loss.needs.trains._find_role() if loss.needs.trains else None
        if role and role.name == POLICY:
            role = None
        if role:
            _check_trainable(key, role)
            if loss.needs.teacher:
                raise ConfigError(
                    f"{key} trains a second model, and only the policy can have a teacher. Remove one need."
                )
            role.trained = True
        by_model.setdefault(role, {})[key.removeprefix("auxiliary.")] = loss
    of_any_policy = Objective(
        plugins["policy_loss"]["policy_loss"],
        corrections=list(plugins["corrections"].values()),
        advantage=plugins["advantage"]["advantage"].needs,
    )
    second = {role: Objective(None, losses) for role, losses in by_model.items() if role}
    for role in players:
        if role in second:
            raise ConfigError(f"models.{role.name}.train makes it a policy, so no auxiliary loss can train it too.")
        second[role] = replace(of_any_policy, player=role.name)
    return replace(of_any_policy, auxiliary=by_model[None], second=second)


def _second_policies(recipe: Recipe, plugins: Plugins, roles: Roles) -> list[Role]:
    """The models that play a seat and learn from it, with the recipe's advantage, corrections and policy loss."""
    players = [role for role in roles.by_name.values() if role.settings.train and recipe.plays]
    advantage = plugins["advantage"]["advantage"].needs
    loss = plugins["policy_loss"]["policy_loss"].needs
    obstacles = {
        "overlap or staleness": recipe.overlap or recipe.staleness,
        "workers.count": recipe.workers.count,
        "an advantage that needs a critic or a teacher": advantage.refine_step or advantage.teacher,
        "an advantage that needs a reference": advantage.reference,
        "this policy loss": loss.reference or loss.teacher or loss.head or loss.pairs or loss.begin or loss.state,
    }
    for role in players:
        key = f"models.{role.name}.train"
        _check_trainable(key, role)
        for obstacle, present in obstacles.items():
            if present:
                raise ConfigError(f"{key} trains a second policy, which cannot be done with {obstacle}. Change one.")
        role.trained = True
    return players


def _check_trainable(key: str, role: Role) -> None:
    settings = role.settings
    if not (settings.local or settings.copy):
        raise ConfigError(
            f'{key} trains the model "{role.name}", which must run in this process. Give it a name or folder.'
        )
    if settings.copy and (settings.copy.rate or settings.copy.every):
        raise ConfigError(
            f'{key} trains the model "{role.name}", which cannot also follow the policy. Remove its rate or every.'
        )


def _load_seam(seam: Seam, config: dict[str, Any], surroundings: Surroundings) -> dict[str, Plugin[Any]]:
    """The seam's plug-ins by key. Their defaults are written into `config`."""
    labelled = seam in _LABELLED_SEAMS
    tables = {f"{seam}.{label}": table for label, table in config[seam].items()} if labelled else {seam: config[seam]}
    plugins = {}
    for key, table in tables.items():
        plugins[key] = load_plugin(seam, table, key, surroundings)
        table.update(plugins[key].options)
    return plugins


def _require_extras(recipe: Recipe) -> None:
    require_extra("train", "Training", "torch", "transformers", "peft")
    for logger in recipe.loggers:
        require_extra(logger, f'The logger "{logger}"', logger)
    if recipe.workers.count:
        require_extra("ray", "workers.count", "ray")


def _update_settings(recipe: Recipe, policy_loss: Plugin[Any]) -> UpdateSettings:
    update = recipe.update
    required = policy_loss.needs.aggregation
    if required and update.aggregation != required and "aggregation" in update.model_fields_set:
        raise ConfigError(
            f'{policy_loss.name} is defined with "{required}", and update.aggregation is '
            f'"{update.aggregation}". Set update.aggregation={required}.'
        )
    aggregation = required or update.aggregation
    horizon = recipe.rollout.max_turn_tokens if aggregation == "seq-mean-token-sum-norm" else None
    return update.model_copy(update={"aggregation": aggregation, "horizon": update.horizon or horizon})


def _check_together(recipe: Recipe, methods: Methods) -> None:
    """Apply the rules that follow from what the plug-ins need, and each one's own."""
    every = [methods.objective.advantage, *methods.objective.all_needs]
    for need, what in {"teacher": "a teacher", "head": "a head", "pairs": "pairs"}.items():
        if sum(getattr(needs, need) is not None for needs in every) > 1:
            raise ConfigError(f"Two plug-ins each want {what}, which only one can have. Keep one of them.")
    if teacher := methods.objective.teacher:
        _check_teacher(teacher, methods.temperature)
    if recipe.updater:
        _check_updater(recipe, methods)
    if recipe.plays:
        check_plugins(recipe, methods, methods.sampler.needs.group_size)
    if recipe.streams:
        _check_streams(recipe, methods)


def _check_updater(recipe: Recipe, methods: Methods) -> None:
    has_losses = recipe.auxiliary or methods.objective.needs[0].teaches
    obstacles = {
        'a loss. Set policy_loss="none", and remove any auxiliary loss': has_losses,
        "a filter or a correction. Remove it": recipe.filters or recipe.corrections,
        "stored episodes. Remove `episodes`": not recipe.plays,
        "overlap or staleness. Turn them off": recipe.overlaps,
        "a second policy. Remove its `train`": methods.objective.second,
    }
    for obstacle, present in obstacles.items():
        if present:
            raise ConfigError(f"An updater changes the weights by playing, which cannot be done with {obstacle}.")


def _check_teacher(teacher: TeacherNeeds, temperature: float) -> None:
    if teacher.divergence and teacher.note:
        raise ConfigError("A teacher with a note cannot compare whole distributions. Use top_k in place of divergence.")
    if teacher.model is None:
        return
    role = teacher.model._find_role()
    if role.name == POLICY:
        raise ConfigError(
            'The policy cannot be its own teacher. Name a copy: models.teacher={name="policy", rate=1.0}.'
        )
    if role.settings.local or role.settings.copy:
        return
    if not role.scores_tokens:
        raise ConfigError(
            f'The teacher "{role.name}" must score the policy\'s tokens, which a function or a chat endpoint cannot. '
            f'Name a model or its folder, or for a vLLM server set models.{role.name}.engine="vllm".'
        )
    if teacher.top_k or teacher.divergence or temperature != 1:
        raise ConfigError(
            f'The teacher "{role.name}" is on a server, which scores only the sampled tokens, at temperature 1. '
            'Use the preset "distill" with rollout.temperature=1, or run the teacher in this process.'
        )


def check_plugins(recipe: Recipe, methods: Methods, group_size: int | None) -> None:
    """Apply each plug-in's own rules, given the most episodes that a task has."""
    if not recipe.steps:
        return
    by_seam = {seam: list(plugins.values()) for seam, plugins in methods.plugins.items()}
    info = RecipeInfo(recipe.tasks_per_step, group_size, by_seam)
    for plugins in by_seam.values():
        for plugin in plugins:
            if plugin.needs.check_recipe:
                plugin.needs.check_recipe(info)
    _check_something_is_learnt(info)


def _check_something_is_learnt(recipe: RecipeInfo) -> None:
    if recipe.plugins["updater"] or any(loss.needs.teaches for loss in recipe.plugins["auxiliary"]):
        return
    [policy_loss] = recipe.plugins["policy_loss"]
    [advantage] = recipe.plugins["advantage"]
    if not policy_loss.needs.teaches:
        teaching = [plugin.name for plugin in _with_presets("auxiliary") if plugin.needs.teaches]
        raise ConfigError(
            f'policy_loss="{policy_loss.name}" leaves nothing to learn from. '
            f"Add an auxiliary loss that teaches, such as {' or '.join(teaching[:2])}."
        )
    if not advantage.needs.teaches:
        raise ConfigError(f'advantage="{advantage.name}" leaves nothing to learn from. Add a loss that teaches.')
    if advantage.needs.groups and recipe.group_size == 1:
        solitary = [plugin.name for plugin in _with_presets("advantage") if not plugin.needs.groups]
        raise ConfigError(
            f"{advantage.name} compares a task's episodes, and each task has one, so every advantage would be 0. "
            f"Sample more, or use an advantage that needs no group, such as {' or '.join(solitary[:2])}."
        )


def _with_presets(seam: Seam) -> Iterator[Plugin[Any]]:
    """The built-in plug-ins that have a preset of their own name and need no other plug-in, as examples to suggest."""
    known = presets()
    for name in BUILT_IN[seam]:
        keys = known.get(name.replace("_", "-"), {}).keys()
        if keys and keys.isdisjoint({"rewards", "stages", "models", "env", "task_sampler"}):
            yield load_plugin(seam, {"name": name})


def _check_streams(recipe: Recipe, methods: Methods) -> None:
    credit = [*methods.plugins["advantage"].values(), *methods.plugins["filters"].values()]
    objective = methods.objective
    looks_first = objective.needs_old_policy or any(needs.begin for needs in objective.needs)
    obstacles = {
        "a second model that is trained": bool(objective.second),
        "replay from memory": recipe.memory.replay + recipe.memory.replay_groups > 0,
        "more than one update a step": methods.update.epochs * methods.update.minibatches > 1,
        "an advantage that divides a step into updates": objective.advantage.updates is not None,
        "an advantage or filter with a state": any(plugin.needs.state for plugin in credit),
        "a filter that samples again": methods.assign_credit.rounds > 1,
        "a loss or correction that looks at the whole step first": looks_first,
    }
    for obstacle, present in obstacles.items():
        if present:
            raise ConfigError(
                f"overlap=true learns from each tree as it ends, which {obstacle} rules out. Use staleness=1."
            )
