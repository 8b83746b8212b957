"""Finds the keys of a recipe that are valid and cannot take effect, so that none is ignored in silence."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from agentgym.base.errors import ConfigError, nearest, suggest
from agentgym.methods import BUILT_IN
from agentgym.seams import Seam
from agentgym.trainers.recipes.recipe import Recipe

_log = logging.getLogger("agentgym")


def check_turned_off(recipe: Recipe, seam: Seam, layers: Sequence[Mapping[str, Any]]) -> None:
    """Look into each `LABEL = false` at a seam, since a plug-in that it misses would stay on unnoticed.

    Args:
        layers: The seam's entries as the preset, each file and the overrides wrote them, in that order.
    """
    names = {label: choice.name for label, choice in getattr(recipe, seam).items()}
    added = {label for layer in layers for label, entry in layer.items() if entry is not False}
    latest = {label: entry for layer in layers for label, entry in layer.items()}
    for label in [label for label, entry in latest.items() if entry is False]:
        if seam == "corrections" and label not in names and label in recipe.corrections_in_effect:
            raise ConfigError(
                f"corrections.{label}=false cannot take effect, since staleness needs a correction. "
                "Add another correction, or set staleness=0."
            )
        if label not in added:
            _report_unknown(seam, label, names)
    if names and layers and not layers[-1]:
        _log.warning("An empty %s table removes nothing. Write %s.%s=false.", seam, seam, next(iter(names)))


def _report_unknown(seam: Seam, label: str, names: Mapping[str, str]) -> None:
    """A built-in method that is not on is as the user wants it. Any other label is a mistake."""
    label_of_method = next((other for other, name in names.items() if name == label), None)
    if label in BUILT_IN[seam] and label_of_method is None:
        _log.warning("%s.%s=false has no effect, since the recipe does not have it.", seam, label)
        return
    meant = label_of_method or nearest(label, names)
    hint = f'Did you mean "{meant}"?' if meant else f"The recipe has {', '.join(names) or 'nothing'} in {seam}."
    raise ConfigError(f"There is no {seam}.{label} to turn off. {hint}")


def warn_of_hidden_overrides(overrides: Mapping[str, Any], stages: Mapping[str, Mapping[str, Any]]) -> None:
    """Name each override that every stage sets for itself."""

    def dotted(table: Mapping[str, Any]) -> set[str]:
        inner = {f"{key}.{name}" for key, value in table.items() if isinstance(value, dict) for name in dotted(value)}
        return inner | {key for key, value in table.items() if not isinstance(value, dict)}

    if stages:
        for key in sorted(dotted(overrides).intersection(*map(dotted, stages.values()))):
            _log.warning("%s has no effect, since every stage sets its own. Set stages.%s.%s.", key, [*stages][-1], key)


def check_stage_labels(layers: Sequence[Mapping[str, Any]]) -> None:
    """Look into the overrides of stages that the recipe does not have, since their labels may be mistyped.

    Args:
        layers: The stages as each file wrote them, and last as the overrides did.
    """
    *written, overrides = layers
    known = list(dict.fromkeys(label for layer in written for label in layer))
    for label in [label for label in overrides if label not in known]:
        if overrides[label] is False and known:
            raise ConfigError(f'There is no stage "{label}" to leave out. {suggest(label, known)}')
        if known:
            _log.warning("stages.%s adds a stage at the end, since the recipe's are: %s.", label, ", ".join(known))


def warn_of_samplers(layers: Sequence[Mapping[str, Any]], prefix: str = "") -> None:
    """Name the samplers that are set beside stored episodes.

    One that a preset or an extended recipe brings is passed over. So is the recipe's own, if an override names the
    episodes, since that recipe was written for playing.

    Args:
        layers: The tables of what the recipe extends, then its own, and then the overrides.
    """
    *_, own, overrides = layers
    was_stored = any(layer.get("episodes", {}).get("data") for layer in layers[:-1])
    is_redirected = "data" in overrides.get("episodes", {}) and not was_stored
    for key in ("sampler", "task_sampler"):
        if key in overrides or (key in own and not is_redirected):
            _log.warning("%s%s has no effect, since the episodes are read and not played. Remove it.", prefix, key)


def warn_of_idle_keys(recipe: Recipe, aggregation: str) -> None:
    """Name each key that differs from its default while what it adjusts is off.

    Args:
        aggregation: The one in effect, which the policy loss may have chosen.
    """

    def unless(is_on: bool, condition: str, table: str, keys: Sequence[str]) -> None:
        changed = getattr(recipe, table).model_dump(exclude_defaults=True)
        for key in keys:
            if key in changed and not is_on:
                _log.warning("%s.%s has no effect without %s.", table, key, condition)

    is_local = recipe.engine.name == "local"
    with_horizon = "seq-mean-token-sum-norm"
    worker_keys = ["address", "cpus", "resources", "retries", "start_timeout"]
    warm_start_keys = ["tasks_per_step", "learning_rate", "only_successes"]
    unless(recipe.model.lora_rank > 0, "model.lora_rank above 0", "model", ["lora_alpha", "lora_targets"])
    unless(is_local, "engine=local", "model", ["max_batch", "cache_tokens"])
    unless(not is_local, "engine=vllm", "engine", ["timeout", "retries", "max_gap"])
    unless(recipe.workers.count > 0, "workers.count above 0", "workers", worker_keys)
    unless(aggregation == with_horizon, f"update.aggregation={with_horizon}", "update", ["horizon"])
    unless(recipe.warm_start.steps > 0, "warm_start.steps above 0", "warm_start", warm_start_keys)
    unless(recipe.eval.tasks > 0, "eval.tasks above 0", "eval", ["every", "samples", "temperature"])
    unless(recipe.eval.watches, "eval.keep_best, eval.patience or eval.target", "eval", ["metric", "goal"])
    unless(recipe.update.schedule != "constant", "update.schedule=linear or cosine", "update", ["decay_to"])
    unless(recipe.update.optimizer in ("adamw", "muon"), "update.optimizer=adamw or muon", "update", ["beta2"])
    unless(recipe.update.optimizer != "adafactor", "an optimiser that has momentum", "update", ["beta1"])
    unless(not recipe.plays, "episodes.data", "episodes", ["heldout"])
    for key in recipe.update.model_dump(exclude_defaults=True) if recipe.updater else ():
        _log.warning("update.%s has no effect, since the updater takes the place of the optimiser.", key)
    memory = recipe.memory
    unless(memory.episodes > 0, "memory.episodes above 0", "memory", ["keep"])
    unless(memory.replay > 0, "memory.replay above 0", "memory", ["replay_when", "use", "replace"])
    unless(memory.replay + memory.replay_groups > 0, "memory.replay or memory.replay_groups", "memory", ["logprobs"])
