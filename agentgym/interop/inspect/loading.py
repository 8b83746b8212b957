"""Loads an Inspect task, refuses what cannot run here, and lists its samples as our tasks."""

import contextvars
import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.scorer import Scorer
from inspect_ai.util import SandboxEnvironmentSpec

from agentgym.base.errors import ConfigError, describe, suggest, warn_once
from agentgym.core.tasks import Task, Tasks, load_tasks
from agentgym.interop.inspect import internals

_REFUSED = {
    "sample_source": "a SampleSource, and a run is about fixed tasks. Give it a dataset",
    "cost_limit": "a cost_limit, and Inspect has no prices for agentgym's models. Use token_limit",
    "sentinel": "a sentinel, which agentgym does not run. Leave it out",
}
_WITHOUT_EFFECT = {
    "model": "The run's agent or policy takes its place.",
    "epochs": "Use --samples to evaluate, and the sampler's options to train.",
    "early_stopping": "Every task that the run chooses is played.",
    "checkpoint": "An episode that is interrupted starts again.",
}


@dataclass(frozen=True)
class LoadedTask:
    """It is shared by the episodes of a run, as a task is by its samples in Inspect."""

    task: inspect_ai.Task
    function: object
    """What made the task. It is held so that a run notices when its file is edited."""
    scorers: dict[str, Scorer]
    sandbox: SandboxEnvironmentSpec | None
    samples: dict[str, Sample]
    tasks: Tasks
    shows_images: bool

    def roles_needed(self) -> list[str]:
        """The roles that its scorers are known to ask for, and that it does not fill itself."""
        roles = map(internals.role_of, self.scorers.values())
        return [role for role in roles if role and role not in (self.task.model_roles or {})]


def load(
    source: object, arguments: Mapping[str, Any], sandbox: str | None, heldout: float, roles: Collection[str]
) -> LoadedTask:
    task = _find(source, arguments, roles)
    _check_settings(task)
    samples = _numbered(task)
    spec = _sandbox(task, samples, sandbox)
    return LoadedTask(
        task,
        internals.function_of(task),
        internals.scorers_of(task),
        spec,
        {str(sample.id): sample for sample in samples},
        load_tasks([_as_task(sample) for sample in samples], heldout=heldout),
        any(map(_has_pictures, samples)),
    )


def _find(source: object, arguments: Mapping[str, Any], roles: Collection[str]) -> inspect_ai.Task:
    if isinstance(source, inspect_ai.Task):
        if arguments:
            raise ConfigError("task_args are for a task's function, and this task is made already. Leave them out.")
        [task] = _make(lambda: source, {}, roles)
        return task
    if isinstance(source, Path):
        source = str(source)
    if not (isinstance(source, str) or callable(source)):
        raise ConfigError(f'task must be "file.py@name", an Inspect task or its function, not {source!r:.60}.')
    tasks = _make(source, arguments, roles)
    if not tasks:
        raise ConfigError(f'There is no Inspect task at "{source}". Write "file.py@name" or "package/name".')
    if len(tasks) > 1:
        names = ", ".join(task.name for task in tasks)
        raise ConfigError(f'"{source}" holds several Inspect tasks ({names}). Name one, as in "file.py@name".')
    [task] = tasks
    if not isinstance(task, inspect_ai.Task):
        raise ConfigError(f"The task's function returned {task!r:.60}. Return an inspect_ai.Task.")
    if isinstance(source, str):
        _check_arguments(task, arguments)
    return task


def _make(
    source: str | Callable[..., Any], arguments: Mapping[str, Any], roles: Collection[str]
) -> list[inspect_ai.Task]:
    try:
        return contextvars.copy_context().run(internals.make_tasks, source, arguments, roles)
    except Exception as error:
        name = getattr(source, "__name__", source)
        raise ConfigError(f'The Inspect task "{name}" could not be loaded: {describe(error)}') from error


def _check_arguments(task: inspect_ai.Task, arguments: Mapping[str, Any]) -> None:
    """Inspect drops an argument that the task's function does not take."""
    function = internals.function_of(task)
    if not callable(function):
        return
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    for name in arguments:
        if name not in parameters and not takes_any:
            raise ConfigError(f'task_args: the task {task.name} has no argument "{name}". {suggest(name, parameters)}')


def _check_settings(task: inspect_ai.Task) -> None:
    for name, problem in _REFUSED.items():
        if getattr(task, name) is not None:
            raise ConfigError(f"The Inspect task {task.name} has {problem}.")
    for name, instead in _WITHOUT_EFFECT.items():
        if getattr(task, name) not in (None, 1):
            warn_once(f"The Inspect task {task.name} sets {name}, which has no effect here. {instead}")


def _numbered(task: inspect_ai.Task) -> list[Sample]:
    """A sample without an id has its place in the dataset, counted from 1, as in Inspect's logs."""
    return [
        sample.model_copy(update={"id": number}) if sample.id is None else sample
        for number, sample in enumerate(task.dataset, 1)
    ]


def _sandbox(task: inspect_ai.Task, samples: list[Sample], chosen: str | None) -> SandboxEnvironmentSpec | None:
    try:
        spec = internals.sandbox_of(task, chosen)
    except ValueError as error:
        raise ConfigError(f"The Inspect task {task.name} has no such provider of sandboxes: {error}") from None
    kinds = {spec.type} if spec else {sample.sandbox.type for sample in samples if sample.sandbox}
    if "local" in kinds and chosen != "local":
        raise ConfigError(
            f'The Inspect task {task.name} uses the sandbox "local", which runs the model\'s commands with your own '
            'rights. Pass sandbox="docker", or sandbox="local" to accept that.'
        )
    return spec


def _as_task(sample: Sample) -> Task:
    """The model never reads this task. It names the sample, and decides its split and its digest."""
    assert sample.id is not None
    prompt = sample.input
    if not isinstance(prompt, str):
        prompt = "\n\n".join(message.text for message in prompt)
    fields = sample.model_dump(include={"choices", "files", "setup"}, exclude_none=True)
    return Task(sample.id, prompt, {"answer": sample.target, "metadata": sample.metadata or {}, **fields})


def _has_pictures(sample: Sample) -> bool:
    messages = [] if isinstance(sample.input, str) else sample.input
    contents = [message.content for message in messages if not isinstance(message.content, str)]
    return any(part.type == "image" for content in contents for part in content)
