"""Reads a plug-in's `Needs`, from its `needs` and from the single attributes that can stand for its fields."""

import dataclasses
import difflib
import logging
from collections.abc import Mapping
from typing import Any

from agentgym.base.errors import ConfigError
from agentgym.seams import Needs, Seam, TeacherNeeds

_log = logging.getLogger("agentgym")

# For each seam: the fields of `Needs` that apply to it, and the attribute that can stand for each, if there is one.
_ANY_SEAM = {"state": "state", "check_recipe": None}
_ANY_LOSS = {
    "observations": "needs_observations",
    "template_tokens": "needs_template_tokens",
    "rewrites": None,
    "reference": "needs_reference",
    "entropy": "needs_entropy",
    "old_policy": "needs_old_policy",
    "teacher": "teacher_note",
    "head": None,
    "whole_groups": None,
    "pairs": None,
    "begin": "begin",
    "zero_at_zero_advantage": None,
    "teaches": None,
}
_FIELDS: Mapping[Seam, Mapping[str, str | None]] = {
    "task_sampler": {"observe": "observe", "check_tasks": "check"},
    "sampler": {"forks": "forks", "group_size": "size", "check_env": "check"},
    "context": {},
    "scaffold": {"observe": None},
    "rewards": {},
    "filters": {"rounds": "rounds", "drops_equal_groups": None},
    "advantage": {
        "groups": None,
        "by_turn": None,
        "refine": "refine",
        "refine_step": None,
        "updates": None,
        "reference": None,
        "teacher": None,
        "teaches": None,
    },
    "corrections": {"by_episode": None, "importance_weights": None},
    "policy_loss": {**_ANY_LOSS, "aggregation": "aggregation", "applies_weights": "applies_weights"},
    "auxiliary": {**_ANY_LOSS, "trains": None},
    "updater": {},
}
_NEAR_MISS = 0.88  # on difflib's scale, where this is about one wrong letter in eight


def read_needs(seam: Seam, plugin: Any, key: str, *, from_class: bool = True) -> Needs:
    """The needs of a plug-in.

    Args:
        key: Its place in the recipe, for messages.
        from_class: Whether the recipe named a class, of which this is the instance. Only then are single
            attributes read.
    """
    fields = {**_ANY_SEAM, **_FIELDS[seam]}
    needs = _declared(plugin, key)
    for field in dataclasses.fields(Needs):
        if field.name not in fields and getattr(needs, field.name) != field.default:
            raise ConfigError(f"{key}: Needs({field.name}=...) has no effect on this kind of plug-in. Remove it.")
    if needs.state and not hasattr(plugin, "state"):
        raise ConfigError(f"{key}: Needs(state=True) saves the attribute `state`, and it has none. Set it in __init__.")
    present = {
        field: attribute
        for field, attribute in fields.items()
        if attribute and hasattr(plugin, attribute) and getattr(needs, field) == getattr(Needs, field)
    }
    if not from_class:
        for attribute in present.values():
            _log.warning('%s: "%s" is read only if the recipe names a class. Use with_needs.', key, attribute)
        return needs
    _check_spelling(plugin, [attribute for attribute in fields.values() if attribute], key)
    translated = {field: _translate(plugin, attribute) for field, attribute in present.items()}
    return dataclasses.replace(needs, **translated)


def _declared(plugin: Any, key: str) -> Needs:
    if "needs" not in dir(plugin):  # not hasattr, which would hide a mistake inside a property
        for name in difflib.get_close_matches("needs", dir(plugin), cutoff=0.75):
            if isinstance(getattr(plugin, name), Needs):
                raise ConfigError(f'{key}: the attribute "{name}" has no effect. Did you mean "needs"?')
        return Needs()
    if isinstance(needs := plugin.needs, Needs):
        return needs
    _log.warning("%s: `needs` is ignored, since it is not an agentgym.seams.Needs. Is @property missing?", key)
    return Needs()


def _translate(plugin: Any, attribute: str) -> Any:
    value = getattr(plugin, attribute)
    if attribute == "state":
        return True
    if attribute == "teacher_note" and value:
        return TeacherNeeds(value, getattr(plugin, "teacher_rate", 0.0), getattr(plugin, "top_k", 0))
    return value


def _check_spelling(plugin: Any, attributes: list[str], key: str) -> None:
    """A misspelt flag, such as `needs_entropy`, is refused. Any other near miss may be the plug-in's own."""
    if "teacher_note" in attributes and hasattr(plugin, "teacher_note"):
        attributes = [*attributes, "teacher_rate"]
    missing = [attribute for attribute in attributes if not hasattr(plugin, attribute)]
    for name in dir(plugin):
        if name.startswith("_") or name in attributes:
            continue
        match difflib.get_close_matches(name, missing, n=1, cutoff=_NEAR_MISS):
            case [near] if "_" in near and isinstance(getattr(plugin, name), bool):
                raise ConfigError(f'{key}: the attribute "{name}" has no effect. Did you mean "{near}"?')
            case [near]:
                _log.warning('%s: the trainer does not read the attribute "%s". Did you mean "%s"?', key, name, near)
            case _ if name.startswith("needs_"):
                _log.warning('%s: the trainer does not read the attribute "%s". See agentgym.seams.Needs.', key, name)
