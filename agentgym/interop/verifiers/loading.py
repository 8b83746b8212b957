"""Loads an environment of verifiers and its tasks, and words what goes wrong."""

import contextlib
import copy
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pydantic
import verifiers.v1 as vf

from agentgym.base.errors import ConfigError, describe, suggest
from agentgym.core.tasks import Task


def read_config(taskset: str, config: Mapping[str, Any]) -> vf.EnvConfig:
    table = copy.deepcopy(dict(config))  # verifiers changes the tables that it is given
    of_taskset = table.get("taskset", {})
    if not isinstance(of_taskset, Mapping) or "id" in of_taskset:
        raise ConfigError("config.taskset is a table of the taskset's own options. Give its id as taskset=ID.")
    taskset_id = _importable_id(taskset)
    table["taskset"] = {**of_taskset, "id": taskset_id}
    with explained(taskset):
        vf.taskset_config_type(taskset_id)  # the next call would pass over a failure to import it
        known = vf.env_config_type(taskset_id, table.get("id") or "").model_fields
    for key in table:
        if key not in known:  # each environment names its own seats
            raise ConfigError(f'{taskset}: config has no key "{key}". {suggest(key, known)}')
    with explained(taskset):
        return vf.resolve_env_config(table)


def select_tasks(env: vf.Env, select: Mapping[str, Any]) -> dict[str, vf.Task]:
    """By their own ids if each has one, and otherwise by their places in the taskset."""
    name = env.config.taskset.id
    with explained(name, "select"):
        chosen = env.taskset.select(vf.SelectConfig.model_validate(dict(select)))
    if not chosen.bounded:
        raise ConfigError(f"The taskset {name} has no end, and a run is about fixed tasks. Set select.limit=1000.")
    with explained(name, "a task's data"):
        tasks = list(chosen)
    if not tasks:
        raise ConfigError(f"The taskset {name} gave no tasks. Check config.taskset and select.")
    by_id = {task.data.id: task for task in tasks if task.data.id}
    return by_id if len(by_id) == len(tasks) else {str(task.data.idx): task for task in tasks}


def as_our_task(id: str, task: vf.Task) -> Task:
    fields = task.data.model_dump(mode="json", exclude_defaults=True)
    return Task(id, task.data.prompt_text, fields)


@contextlib.contextmanager
def explained(taskset: str, table: str = "config") -> Iterator[None]:
    """Turn whatever verifiers or the taskset raises into a `ConfigError`."""
    try:
        yield
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        key = ".".join([table, *map(str, problem["loc"])])
        raise ConfigError(f"{taskset}: verifiers refuses {key}: {problem['msg']}.") from None
    except Exception as error:
        if _needs_older_verifiers(error):
            raise ConfigError(
                f"{taskset} is written for an older verifiers ({describe(error)}). From 0.4 on there is only "
                "`verifiers.v1`, so install a release of the environment that exports a Taskset."
            ) from error
        raise ConfigError(f"verifiers could not load {taskset}: {describe(error)}") from error


def _needs_older_verifiers(error: BaseException) -> bool:
    """Whether it asked for something such as `verifiers.MultiTurnEnv` or `verifiers.envs`."""
    if isinstance(error, AttributeError):
        return error.obj is sys.modules["verifiers"]
    if not isinstance(error, ImportError):
        return False
    if error.name is None:  # verifiers raises an error of its own from the first
        return error.__cause__ is not None and _needs_older_verifiers(error.__cause__)
    return error.name.split(".")[0] == "verifiers" and not error.name.startswith("verifiers.v1")


def _importable_id(taskset: str) -> str:
    """verifiers imports a taskset by name, so a file's folder is put at the end of the import path."""
    if not taskset.endswith(".py"):
        return taskset
    file = Path(taskset).expanduser().resolve()
    if not file.is_file():
        raise ConfigError(f"{taskset}: no such file. Check the path, or give the id of an installed taskset.")
    if not file.stem.isidentifier() or file.stem != file.stem.lower():
        raise ConfigError(f"{taskset}: verifiers imports only names such as my_taskset.py. Rename the file.")
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    with explained(taskset):
        found = vf.import_taskset(file.stem).__file__
    if found is None or Path(found).resolve() != file:
        raise ConfigError(f'{taskset}: the name "{file.stem}" already belongs to {found}. Rename the file.')
    return file.stem
