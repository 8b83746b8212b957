"""Environments by versioned id."""

import functools
import inspect
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypedDict, cast

import gymnasium
from gymnasium.envs.registration import EnvSpec

from agentgym.base.errors import ConfigError, describe, nearest, suggest
from agentgym.base.imports import load_module, load_object
from agentgym.base.options import check_names, option_names
from agentgym.base.paths import data_paths, first_found
from agentgym.base.readings import read_once
from agentgym.gym.env import Env
from agentgym.gym.factory import EnvFactory
from agentgym.gym.wrappers import as_env

ENTRY_POINT_GROUP = "agentgym.envs"
FILE_OPTIONS = ("data", "heldout", "corpus", "distractor_corpus")
_ID = re.compile(r"[A-Za-z][\w.-]*-v\d+")

EnvSource: TypeAlias = str | Callable[[], gymnasium.Env[Any, Any]]


class RegisteredEnv(TypedDict):
    """One item of `list_envs`."""

    id: str
    """The id to give to `make`."""
    needs: list[str]
    """The data, sandboxes or extras that the environment requires."""


@dataclass(frozen=True)
class _Entry:
    factory: Callable[..., Any] | str
    options: dict[str, Any]
    needs: tuple[str, ...]
    file: Path | None  # where it was registered; None in a notebook or at a prompt

    def load(self) -> Callable[..., Any]:
        return load_object(self.factory) if isinstance(self.factory, str) else self.factory


_entries: dict[str, _Entry] = {}


def register(id: str, factory: Callable[..., Any] | str, /, *, needs: Sequence[str] = (), **options: Any) -> None:
    """Make an environment available as `id`, such as "Cities-v0".

    Args:
        id: A name and a version. Raise the version when the rules, prompt or reward change.
        factory: An `Env` class, a function that returns an environment, or "module:name" of either.
        needs: Data, sandboxes or extras that it requires, for `agentgym list`.
        **options: Keywords for the factory, which `make` can override.
    """
    if not isinstance(id, str) or not _ID.fullmatch(id):
        raise ConfigError(f'{id!r} is not an environment id. Write a name and a version, such as "Cities-v0".')
    if callable(factory):
        check_names(id, factory, options)
    elif not (isinstance(factory, str) and ":" in factory):
        raise ConfigError(f'{id}: give a class, a function or "module:name" that makes the environment.')
    caller = sys._getframe(1).f_globals.get("__file__")
    file = Path(caller).resolve() if caller else None
    earlier = _entries.get(id)
    if earlier is not None and earlier.file != file:  # running a cell or a file again replaces its own entry
        raise ConfigError(f"{id} is already registered by {earlier.file or 'other code'}. Choose another id.")
    if isinstance(needs, str):
        needs = [needs]
    _entries[id] = _Entry(factory, options, tuple(needs), file)


def publish_to_gymnasium(id: str) -> None:
    """Let `gymnasium.make("agentgym/<id>")` build a registered environment."""
    gymnasium.register(f"agentgym/{id}", f"{__name__}:_make_for_gymnasium", kwargs={"registered_as": id})


def _make_for_gymnasium(registered_as: str, render_mode: None = None, **options: Any) -> Env:
    return make(registered_as, **options)


def make(id: str, /, **options: Any) -> Env:
    """Make a new environment.

    Args:
        id: A registered id. "module:Id" and "path/to/file.py:Id" first import the code that registers it.
        **options: Keywords for the environment, which override those that it was registered with.
    """
    return cast(Env, _builder(id, options)())


def env_factory(source: EnvSource, options: dict[str, Any] | None = None) -> EnvFactory:
    """What makes the environments of one run, with the id and options checked once."""
    if isinstance(source, gymnasium.Env):
        raise ConfigError("Every episode needs its own environment. Pass an id, or a function that makes one.")
    options = options or {}
    if not isinstance(source, str):
        return EnvFactory(functools.partial(source, **options))
    file = _entries[_resolve(source)].file
    return EnvFactory(_builder(source, options), [file] if file else [])


def has_option(source: EnvSource, name: str) -> bool:
    """Whether the environment's factory has a parameter of this name."""
    factory = _entries[_resolve(source)].load() if isinstance(source, str) else source
    known, _ = option_names(factory)
    return name in known


def list_envs() -> list[RegisteredEnv]:
    """List every registered environment as a dict with the keys `id` and `needs`, sorted by id."""
    _load_entry_points()
    return [{"id": id, "needs": list(entry.needs)} for id, entry in sorted(_entries.items())]


def newest_version(id: str) -> str:
    """The registered id with the same name and the highest version."""
    name = id.rpartition("-v")[0]
    versions = [known for known in _entries if known.rpartition("-v")[0] == name]
    return max(versions, key=lambda known: int(known.rpartition("-v")[2]))


def _builder(reference: str, overrides: dict[str, Any]) -> Callable[[], Any]:
    id = _resolve(reference)
    entry = _entries[id]
    factory = entry.load()
    options = _with_files_found(entry, overrides)
    check_names(id, factory, options)
    try:
        inspect.signature(factory).bind(**options)
    except TypeError as error:
        raise ConfigError(f"{id} cannot be made: {error}. Pass it to make(), or as env.NAME=... in a recipe.") from None
    spec = EnvSpec(id, entry_point=functools.partial(_make_for_gymnasium, id, **overrides))
    return functools.partial(_build, factory, options, spec)


def _build(factory: Callable[..., Any], options: dict[str, Any], spec: EnvSpec) -> Any:
    env = factory(**options)
    as_env(env)  # only to refuse what is not an environment
    env.unwrapped.spec = spec
    return env


def _with_files_found(entry: _Entry, overrides: dict[str, Any]) -> dict[str, Any]:
    """All the options. A file that was registered is also looked for beside the code that registered it."""
    options = entry.options | overrides
    for name in FILE_OPTIONS:
        value = options.get(name)
        if entry.file and name not in overrides and isinstance(value, str | Path):
            find = functools.partial(_find_registered, value, entry.file.parent)
            options[name] = read_once(("registered", entry.file, value), find)
    return options


def _find_registered(name: str | Path, folder: Path) -> str | Path:
    """The file in `folder`, if that is the one to use. Any other name is left for the environment to find."""
    is_in_working_folder = Path(name).exists()
    found = first_found(data_paths(name, beside=folder), Path.exists if is_in_working_folder else Path.is_file)
    return found if found == folder / name and not is_in_working_folder else name


def _resolve(reference: str) -> str:
    """The id that a reference names, after importing the module or file that it gives."""
    if reference.endswith(".py"):
        reference += ":"  # a file with no id stands for the one environment that it registers
    source, _, id = reference.rpartition(":")
    is_plain_folder = False
    if source:
        module = load_module(source)
        file = getattr(module, "__file__", None)
        own = [known for known, entry in _entries.items() if file and entry.file == Path(file).resolve()]
        if not id and len(own) == 1:
            return own[0]
        if not id:
            raise ConfigError(f"{source} registers {', '.join(own) or 'nothing'}. Name one as {source}:Id.")
        is_plain_folder = file is None and hasattr(module, "__path__")
    if id not in _entries:
        _load_entry_points()
    if id not in _entries and is_plain_folder:
        raise ConfigError(
            f'"{source}" is a folder with no __init__.py, so it does not register {id}. '
            "If it is a project's folder, run the command inside it, or install the project."
        )
    if id not in _entries:
        example = f"{id}.py" if Path(f"{id}.py") in Path().glob("*.py") else "path/to/file.py:Id"
        own_file = "" if source else f' For one in your own file, write "{example}".'
        raise ConfigError(f'There is no environment "{id}". {_suggest_id(id)}{own_file}')
    return id


def _suggest_id(id: str) -> str:
    """Only the newest versions are offered, unless the mistake is in the name and the version exists."""
    near = nearest(id, _entries)
    if near and near.rpartition("-v")[2] == id.rpartition("-v")[2]:
        return suggest(id, [near])
    # The list of choices is cut short, and the user's own environments were registered last.
    newest = dict.fromkeys(map(newest_version, _entries))
    return suggest(id, sorted(newest, key=lambda known: str(_entries[known].factory).startswith("agentgym.")))


@functools.cache
def _load_entry_points() -> None:
    """Import what installed packages name under "agentgym.envs": a module, or a function to call."""
    import importlib.metadata

    for entry_point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        try:
            loaded = entry_point.load()
            if callable(loaded):
                loaded()
        except Exception as error:  # one broken package must not hide the other environments
            warnings.warn(f"The environments of {entry_point.value} did not load: {describe(error)}", stacklevel=2)
