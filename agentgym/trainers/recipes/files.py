"""Reads a recipe from TOML, with what it extends and the user's overrides."""

import functools
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from agentgym.agents.roles.settings import as_table
from agentgym.base.errors import ConfigError, suggest, warn_once
from agentgym.base.files import read_toml
from agentgym.base.options import nest
from agentgym.base.paths import find_beside
from agentgym.gym.registry import FILE_OPTIONS
from agentgym.models.served.endpoint import is_url
from agentgym.plugins.catalogue import presets as presets
from agentgym.seams import Seam
from agentgym.trainers.recipes.idle_keys import (
    check_stage_labels,
    check_turned_off,
    warn_of_hidden_overrides,
    warn_of_samplers,
)
from agentgym.trainers.recipes.recipe import OF_THE_WHOLE_RUN, Recipe

Table: TypeAlias = dict[str, Any]
RecipeSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]

BUILT_IN = Path(__file__).parent
# For these tables a bare value stands for one key, as `env = "Lookup-v0"` does for `env.id`.
_NAMED_TABLES = ("engine", "task_sampler", "sampler", "advantage", "policy_loss")
_MAIN_KEYS = {"model": "name", "env": "id", "updater": "name"} | dict.fromkeys(_NAMED_TABLES, "name")
_PLUGIN_LISTS: tuple[Seam, ...] = ("rewards", "filters", "auxiliary", "corrections")
_ROLLOUT_PLUGINS: tuple[Seam, ...] = ("context", "scaffold")
_PATH_KEYS = ("id", "name", "chat_template", "base", "guide", *FILE_OPTIONS)
_MODEL_OPTIONS = ("model", "teacher", "judge")  # of plug-ins
# What makes up a method. A preset replaces these wherever an earlier recipe set them.
_METHOD_TABLES = ("sampler", "rewards", "filters", "advantage", "policy_loss", "auxiliary", "updater")
# A preset replaces these only if it sets them itself, or if the preset before it did.
_TABLES_OF_SOME_METHODS = ("task_sampler", "memory")
_METHOD_UPDATE_KEYS = ("aggregation", "horizon", "epochs")


def load_recipe(source: RecipeSource, *overrides: Mapping[str, Any]) -> Recipe:
    """A checked recipe from a built-in name, a file or a dict. The keys of overrides may have dots."""
    return _checked(_layers(source, overrides))


def load_recipes(
    source: RecipeSource, *overrides: Mapping[str, Any], root: str | None = None
) -> tuple[Recipe, dict[str, Recipe]]:
    """The same, and the recipe of each of its stages. A stage's own keys count last, after the overrides.

    Args:
        root: A built-in recipe to put in place of the one that the source is, or extends in the end.
    """
    layers = _layers(source, overrides, root)
    recipe = _checked(layers)
    shared = [{key: value for key, value in layer.items() if key != "stages"} for layer in layers]
    layers = [{"stages": _stages_of_preset(layers)}, *layers]
    check_stage_labels([layer.get("stages", {}) for layer in layers])
    by_stage = {}
    for label in recipe.stages:
        own = [table for layer in layers if (table := layer.get("stages", {}).get(label))]
        for key in OF_THE_WHOLE_RUN:
            if any(key in table for table in own):
                raise ConfigError(f'"{key}" holds for the whole run. Move stages.{label}.{key} out of the stage.')
        try:
            if _stages_of_preset(own):
                raise ConfigError("Its preset has stages of its own. Name that preset for the whole recipe.")
            by_stage[label] = _checked([*shared, *own], is_stage=True)
            _check_memory_of_stage(by_stage[label], recipe)
        except ConfigError as error:
            raise ConfigError(f'In the stage "{label}": {error}') from None
        if not by_stage[label].plays:
            warn_of_samplers([layer.get("stages", {}).get(label) or {} for layer in layers], f"stages.{label}.")
    if not any(each.plays for each in by_stage.values() or [recipe]):
        warn_of_samplers(shared)
    warn_of_hidden_overrides(shared[-1], recipe.stages)
    return recipe, by_stage


def unchecked_table(source: RecipeSource, *overrides: Mapping[str, Any], root: str | None = None) -> Table:
    """The keys that `load_recipes` would find set, without its checks and their warnings."""
    table, _ = _combined(_layers(source, overrides, root))
    return table


def has_root(source: RecipeSource, name: str) -> bool:
    """Whether the source is that built-in recipe, or extends it in the end."""
    return _layers(source, ())[0] == _built_in(name)


def _built_in(name: str) -> Table:
    [table] = _read(BUILT_IN / f"{name}.toml", trail=())
    return table


def _check_memory_of_stage(stage: Recipe, whole_run: Recipe) -> None:
    missing = sorted(stage.memory.model_fields_set - whole_run.memory.model_fields_set)
    if missing:
        keys = " ".join(f"memory.{key}={json.dumps(getattr(stage.memory, key))}" for key in missing)
        raise ConfigError(f"Its preset needs the memory, which holds for the whole run. Set {keys} outside the stage.")


def _layers(source: RecipeSource, overrides: Sequence[Mapping[str, Any]], root: str | None = None) -> list[Table]:
    """The tables of what a recipe extends, then its own, and then the overrides."""
    if isinstance(source, Mapping):
        layers = _with_bases(source, Path(), trail=())
    else:
        layers = _read(_find(source, Path()), trail=())
    if root:
        layers[0] = _built_in(root)
    changes: Table = {}
    for override in overrides:
        changes = _update(changes, _tables(override))
    if "extends" in changes:
        raise ConfigError('"extends" cannot be overridden. Name that recipe itself, or write it in a recipe file.')
    return [*layers, changes]


def _stages_of_preset(layers: Sequence[Table]) -> Table:
    """The stages that the last preset among these tables brings."""
    names = [layer["preset"] for layer in layers if layer.get("preset") is not None]
    stages: Table = _preset(names[-1]).get("stages", {}) if names else {}
    return stages


def _combined(layers: list[Table]) -> tuple[Table, list[Table]]:
    """One table with all that the layers set, and the layers with their preset's table in front."""
    table = _update({}, functools.reduce(_merge, layers))
    preset = table.pop("preset", None)
    if preset is not None:
        layers = [_preset(preset), *layers]
        table = _merge(layers[0], table)
        _warn_of_another_env(preset, layers[0].get("env"), table.get("env"))
    _fill_in_names(table)
    return table, layers


def _checked(layers: list[Table], *, is_stage: bool = False) -> Recipe:
    table, layers = _combined(layers)
    if is_stage:
        table.pop("stages", None)
    recipe = Recipe.read(table)
    for seam in _PLUGIN_LISTS:
        check_turned_off(recipe, seam, [layer[seam] for layer in layers if isinstance(layer.get(seam), dict)])
    return recipe


def _warn_of_another_env(preset: object, own: object, chosen: object) -> None:
    match own, chosen:
        case {"id": str(wanted)}, {"id": str(named)} if wanted != named:
            warn_once(
                f"The preset {preset} is made for {wanted}, and the recipe plays {named}. Set env={wanted} to use it."
            )


def _fill_in_names(table: Table) -> None:
    """Name the plug-ins that were given only options, and drop those that were turned off."""
    for section in _PLUGIN_LISTS:
        entries = table.get(section)
        if not isinstance(entries, dict):
            continue
        table[section] = {}
        for label, entry in entries.items():
            if entry is not False:
                table[section][label] = ({"name": label} | entry) if isinstance(entry, dict) else entry
    for name in _NAMED_TABLES:
        if isinstance(table.get(name), dict):
            table[name].setdefault("name", Recipe.model_fields[name].default.name)
    if isinstance(table.get("stages"), dict):
        table["stages"] = {label: stage for label, stage in table["stages"].items() if stage is not False}


def _preset(name: object) -> Table:
    found = presets().get(str(name).lower().replace("_", "-"))
    if found is None:
        raise ConfigError(f'There is no preset "{name}". {suggest(str(name), presets())}')
    return _tables(found)


def _find(name: str | os.PathLike[str], folder: Path) -> Path:
    for path in (folder / Path(name).expanduser(), BUILT_IN / f"{name}.toml"):
        if path.is_file():
            return path
    known = [*(path.stem for path in BUILT_IN.glob("*.toml")), *map(str, (folder / name).parent.glob("*.toml"))]
    raise ConfigError(f'There is no recipe "{name}". {suggest(str(name), known)}')


def _read(path: Path, trail: tuple[Path, ...]) -> list[Table]:
    """The tables of what a recipe file extends, and then its own. `trail` holds the files that led here."""
    if path.resolve() in trail:
        raise ConfigError(f"{path} extends itself, directly or through others. Remove one `extends`.")
    if path.suffix == ".py":
        raise ConfigError(f"{path} is not a recipe. To train on its environment, write: quickstart env={path}")
    return _with_bases(read_toml(path), path.parent, (*trail, path.resolve()))


def _with_bases(values: Mapping[str, Any], folder: Path, trail: tuple[Path, ...]) -> list[Table]:
    table = _tables(values)
    if folder != Path():  # from the working folder, every path already leads to the right place
        table = _resolve_paths(folder, table)
    base = table.pop("extends", None)
    if base is None:
        return [table]
    return [*_read(_find(str(base), folder), trail), table]


def _tables(values: Mapping[str, Any]) -> Table:
    """Nested tables from dotted keys and shorthands."""
    table: Table = {}
    for dotted, given in values.items():  # one at a time, since `env.max_turns` may follow the shorthand `env`
        [(section, value)] = nest({dotted: given}).items()
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if section in _MAIN_KEYS and isinstance(value, str):
            value = {_MAIN_KEYS[section]: value}
        if section in _PLUGIN_LISTS and isinstance(value, Mapping):
            value = {label: _plugin_entry(entry) for label, entry in value.items()}
        if section == "episodes" and not isinstance(value, Mapping):
            value = {"data": None if value is False else value}
        if section == "episodes" and isinstance(data := value.get("data"), list | tuple):
            value = {**value, "data": [os.fspath(each) if isinstance(each, os.PathLike) else each for each in data]}
        if section == "models" and isinstance(value, Mapping):
            value = {role: as_table(source) for role, source in value.items()}
        if section == "rollout" and isinstance(value, Mapping):
            named = [seam for seam in _ROLLOUT_PLUGINS if isinstance(value.get(seam), str)]
            value = {**value, **{seam: {"name": value[seam]} for seam in named}}
        if section == "stages":
            value = _stage_tables(value)
        table = _update(table, {section: value})
    return table


def _stage_tables(stages: Any) -> Any:
    """A list of stages, as `[[stages]]` gives, is labelled from 1."""
    if isinstance(stages, list):
        stages = {str(number): stage for number, stage in enumerate(stages, 1)}
    if not isinstance(stages, Mapping):
        return stages
    return {label: _tables(stage) if isinstance(stage, Mapping) else stage for label, stage in stages.items()}


def _plugin_entry(entry: Any) -> Any:
    """In a list of plug-ins, `true` turns one on, and text is its name."""
    if entry is True:
        return {}
    return {"name": entry} if isinstance(entry, str) else entry


def _update(base: Table, changes: Mapping[str, Any]) -> Table:
    """A copy of `base` with the changes made, in tables at any depth."""
    merged = dict(base)
    for key, value in changes.items():
        if isinstance(value, Mapping):
            earlier = merged.get(key)
            merged[key] = _update(earlier if isinstance(earlier, dict) else {}, value)
        else:
            merged[key] = os.fspath(value) if isinstance(value, os.PathLike) else value
    return merged


def _merge(base: Table, changes: Table) -> Table:
    """Like `_update`, but choosing another environment or plug-in drops the options of the one before."""
    kept = _without_method(base, changes["preset"]) if "preset" in changes else dict(base)
    preset = _preset(kept["preset"]) if "preset" in kept else {}
    for section, key in _MAIN_KEYS.items():
        old = kept.get(section)
        new = changes.get(section)
        if section != "model" and isinstance(old, dict) and isinstance(new, dict):
            default = getattr(Recipe.model_fields[section].default, "name", None)
            before = (preset.get(section, {}) | old).get(key, default)
            if before is not None and new.get(key, before) != before:
                del kept[section]
    for section in _PLUGIN_LISTS:
        old = kept.get(section, {})
        new = changes.get(section)
        if isinstance(old, dict) and isinstance(new, dict):
            kept[section] = {
                label: entry for label, entry in old.items() if not _replaced(label, entry, new.get(label))
            }
    for seam in _ROLLOUT_PLUGINS:
        if (earlier := _rollout_plugin(kept, seam)) and _rollout_plugin(changes, seam) not in (None, earlier):
            kept["rollout"] = {key: value for key, value in kept["rollout"].items() if key != seam}
    if isinstance(kept.get("models"), dict) and isinstance(new := changes.get("models"), dict):
        kept["models"] = {role: old for role, old in kept["models"].items() if not _moved(old, new.get(role, {}))}
    return _update(kept, changes)


def _rollout_plugin(table: Table, seam: Seam) -> Any:
    """The name that a table gives for the context or the scaffold."""
    rollout = table.get("rollout")
    plugin = rollout.get(seam) if isinstance(rollout, dict) else None
    return plugin.get("name") if isinstance(plugin, dict) else None


def _moved(old: Table, new: Table) -> bool:
    """Whether a role's model goes from a server to this process or back, where its other keys mean nothing."""
    return "name" in old and "name" in new and is_url(old["name"]) != is_url(new["name"])


def _without_method(table: Table, next_preset: object) -> Table:
    both = [_preset(name) for name in (table.get("preset"), next_preset) if name is not None]
    replaced = [*_METHOD_TABLES, *(key for preset in both for key in _TABLES_OF_SOME_METHODS if key in preset)]
    kept = {key: value for key, value in table.items() if key not in replaced}
    if isinstance(kept.get("update"), dict):
        kept["update"] = {key: value for key, value in kept["update"].items() if key not in _METHOD_UPDATE_KEYS}
    return kept


def _replaced(label: str, old: Any, new: Any) -> bool:
    """Whether the new entry puts another plug-in under this label."""
    before = old.get("name", label) if isinstance(old, dict) else label
    return isinstance(new, dict) and new.get("name", before) != before


def _resolve_paths(folder: Path, table: Table, path_keys: Sequence[str] = _PATH_KEYS) -> Table:
    """A path in a recipe file means the file beside the recipe, if there is one."""
    resolved = dict(table)
    for key, value in table.items():
        if key == "episodes" and isinstance(value, dict) and "data" in value:
            resolved[key] = value | {"data": _beside(folder, value["data"])}
        elif isinstance(value, dict) and is_url(value.get("name")):
            resolved[key] = _resolve_paths(folder, value)  # its `model` is the server's name for one
        elif isinstance(value, dict):
            is_method = key == "advantage" or key in _PLUGIN_LISTS
            resolved[key] = _resolve_paths(folder, value, (*path_keys, *_MODEL_OPTIONS) if is_method else path_keys)
        elif key in path_keys and _looks_like_path(value):
            resolved[key] = _beside(folder, value)
    return resolved


def _beside(folder: Path, path: Any) -> Any:
    """A path, or each of a list, made to start in the folder if it is found there."""
    if isinstance(path, list):
        return [_beside(folder, each) for each in path]
    found = find_beside(folder, path) if path and isinstance(path, str) else None
    return os.path.normpath(found) if found else path


def _looks_like_path(value: object) -> bool:
    """A bare word such as "chain" is a name, even if a folder beside the recipe has that name too."""
    return isinstance(value, str) and ("." in value or "/" in value)
