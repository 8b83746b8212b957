"""Settles what an environment will play, so that an evaluation that cannot work stops before a model loads."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypedDict

from agentgym.base.errors import AgentGymError, ConfigError, suggest
from agentgym.base.validation import validate, whole_number
from agentgym.core.digests import Digests, digest_fields, json_digest
from agentgym.core.parts import spread
from agentgym.core.run_folder import check_tasks, read_config
from agentgym.core.tasks import Task, Tasks
from agentgym.evaluation.env_options import with_tables
from agentgym.evaluation.suite_files import Entry, in_entry
from agentgym.gym.factory import EnvFactory
from agentgym.gym.registry import env_factory
from agentgym.gym.wrappers import innermost
from agentgym.rollout.contexts import check_context
from agentgym.rollout.env_info import EnvInfo, look_over
from agentgym.rollout.scaffolds import check_scaffold
from agentgym.rollout.settings import RolloutSettings
from agentgym.seams import Needs

_SPLITS = ("all", "heldout", "train")


class PlanConfig(TypedDict):
    """An environment's settings, as `config.json` holds them."""

    env: str
    env_options: dict[str, Any]
    split: str
    limit: int | None
    samples: int
    rollout: dict[str, Any]
    task_digest: str


@dataclass(frozen=True)
class Plan:
    """What an evaluation will play in one environment."""

    make_env: EnvFactory
    env_info: EnvInfo
    tasks: list[str]
    samples: int
    settings: RolloutSettings
    config: PlanConfig
    digests: Digests
    notes: dict[str, str]
    learns: bool = False
    """Whether the agent learns, so that a task's samples are rounds and are not independent."""

    @property
    def name(self) -> str:
        """The name that the trees and the result carry: the suite's name for the environment, or else its id."""
        return self.env_info.name

    @property
    def data(self) -> str | None:
        data = self.config["env_options"].get("data")
        return data if isinstance(data, str) else None


def make_plan(entry: Entry) -> Plan:
    try:
        return _plan(replace(entry, options=with_tables(entry.env, entry.options)))
    except AgentGymError as error:
        if entry.name is None:
            raise
        raise in_entry(entry.name, error) from error


def _plan(entry: Entry) -> Plan:
    samples = validate("samples", 1 if entry.samples is None else entry.samples, whole_number(1))
    settings = RolloutSettings.read({"temperature": float(samples > 1)} | entry.rollout)
    check_context(settings)
    learns = check_scaffold(settings, samples)
    try:
        make_env = env_factory(entry.env, entry.options)
        env = make_env()
    except ConfigError as error:
        for key in RolloutSettings.model_fields.keys() & entry.options.keys():
            if f'no option "{key}"' in str(error):
                raise ConfigError(f'The environment has no option "{key}". Did you mean "rollout.{key}"?') from error
        raise
    with contextlib.closing(env):
        env_info = look_over(env, Needs())
        default_split = "heldout" if "data" not in entry.options and env_info.tasks.split("heldout") else "all"
        split = entry.split or default_split
        tasks = _choose_tasks(env_info.tasks, split, entry.limit)
        played = list(map(env_info.tasks.by_id, tasks))
        notes = innermost(env)._evaluation_notes(played)
    options = {
        key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in entry.options.items()
    }
    digests = _digests(make_env, played)
    config = PlanConfig(
        env=env_info.name,
        env_options=options,
        split=split,
        limit=entry.limit,
        samples=samples,
        rollout=settings.model_dump(),
        task_digest=digests["task_digest"],
    )
    env_info = replace(env_info, name=entry.name or env_info.name)
    if settings.scaffold:
        notes = notes | {"scaffold": settings.scaffold["name"]}
    return Plan(make_env, env_info, tasks, samples, settings, config, digests, notes, learns)


def _choose_tasks(tasks: Tasks, split: str, limit: int | None) -> list[str]:
    if split not in _SPLITS:
        raise ConfigError(f'There is no split "{split}". {suggest(split, _SPLITS)}')
    ids = spread(tasks if split == "all" else tasks.split(split))
    if not ids:
        raise ConfigError(f'No task is in the split "{split}". Use split "all".')
    return ids if limit is None else ids[: validate("limit", limit, whole_number(1))]


def _digests(make_env: EnvFactory, played: list[Task]) -> Digests:
    """Only the tasks that are played count. Their order and their splits change no result."""
    fields = digest_fields(sorted(played, key=lambda task: task.id), splits=False)
    digests = make_env.fixed.digests(fields)
    digests["json_digest"] = json_digest(played)
    return digests


def check_same_tasks(path: Path, plans: Sequence[Plan]) -> None:
    """Refuse to resume on changed tasks. An evaluation that has no `digests` has a `task_digest` of the JSON alone."""
    check_tasks(path, {plan.name: plan.digests for plan in plans})
    config = read_config(path)
    if "digests" in config:
        return
    for plan in plans:
        stored = config["evaluation"].get("envs", {}).get(plan.name, config["evaluation"]).get("task_digest")
        if stored not in (None, plan.digests["json_digest"]):
            raise ConfigError(
                f"{path} cannot be resumed, since the tasks of {plan.name} have changed: task_digest was {stored} "
                f"and is now {plan.digests['json_digest']}. Restore them, or choose another --out."
            )
