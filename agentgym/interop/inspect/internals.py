"""All our use of Inspect's private names, which load a task and run one sample of it.

Its public `eval_async` allows one call at a time in a process. It also writes logs, reads `.env` files, and takes
over the console and the root logger. So this file calls the function that `eval_async` runs for each sample.
"""

import contextlib
import copy
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from typing import Any, Literal

import anyio
from inspect_ai import SampleSource, Task
from inspect_ai._eval.context import init_model_context, init_task_context
from inspect_ai._eval.loader import load_task_spec, resolve_task_sandbox
from inspect_ai._eval.run import _task_init_startup
from inspect_ai._eval.task.error import SampleErrorHandler
from inspect_ai._eval.task.generate import task_generate
from inspect_ai._eval.task.images import capture_task_input_media
from inspect_ai._eval.task.run import SampleTerminalReporter, resolve_plan, task_run_sample
from inspect_ai._eval.task.sandbox import resolve_sandbox_for_task_and_sample
from inspect_ai._eval.task.task import task_score_names
from inspect_ai._eval.task.util import sample_messages, task_run_dir
from inspect_ai._util.error import PrerequisiteError as PrerequisiteError
from inspect_ai._util.registry import registry_info, registry_lookup, registry_params
from inspect_ai.dataset import Sample
from inspect_ai.log import EvalSample
from inspect_ai.model import GenerateConfig, ModelName
from inspect_ai.model._assistant_internal import init_sample_assistant_internal
from inspect_ai.model._model import init_model_roles
from inspect_ai.model._model_role import as_model_role
from inspect_ai.scorer import Scorer, Target
from inspect_ai.scorer._scorer import unique_scorer_name
from inspect_ai.solver import TaskState
from inspect_ai.solver._fork import set_task_generate
from inspect_ai.util import SandboxEnvironmentSpec
from inspect_ai.util._sandbox.lifecycle import sandbox_lifecycle_scope
from inspect_ai.util._sandbox.limits import set_sandbox_limits
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv
from inspect_ai.util._subprocess import init_max_subprocesses

from agentgym.interop.inspect.models import GRADER, UNDER_TEST, RoleTable, model_named

_MODEL_GRADED = ("inspect_ai/model_graded_qa", "inspect_ai/model_graded_fact")
_RUN_ID = "agentgym"


def make_tasks(source: str | Callable[..., Task], arguments: Mapping[str, Any], roles: Iterable[str]) -> list[Task]:
    """The tasks that `inspect eval` would run. This sets context variables, since a task's function may get a model."""
    init_model_context(model_named(UNDER_TEST))
    init_model_roles(RoleTable(None, roles))
    init_sample_assistant_internal()  # it imports providers' packages, which must not take an episode's time
    if isinstance(source, str):
        return load_task_spec(source, dict(arguments))
    return [source(**arguments)]


def function_of(task: Task) -> object:
    """The function that made it, or None."""
    return registry_lookup("task", task.registry_name) if task.registry_name else None


def sandbox_of(task: Task, override: str | None) -> SandboxEnvironmentSpec | None:
    return resolve_task_sandbox(task, override)


def scorers_of(task: Task) -> dict[str, Scorer]:
    """By the names that their scores have in Inspect's logs."""
    scorers = task.scorer or []
    if names := task_score_names(task):
        return dict(zip(names, scorers, strict=True))
    named: dict[str, Scorer] = {}
    for scorer in scorers:
        named[unique_scorer_name(scorer, list(named))] = scorer
    return named


def role_of(scorer: Scorer) -> str | None:
    """The role that one of Inspect's own model-graded scorers will ask for, unless it names a model."""
    if registry_info(scorer).name not in _MODEL_GRADED:
        return None
    given = registry_params(scorer)
    if given.get("model") is not None:
        return None
    role = given.get("model_role") or GRADER
    return str(role["name"]) if isinstance(role, dict) else as_model_role(role).name


async def run_sample(
    task: Task,
    sample: Sample,
    scorers: Mapping[str, Scorer],
    sandbox: SandboxEnvironmentSpec | None,
    roles: Iterable[str],
) -> EvalSample:
    """Solve and score a sample under the task's limits, and write no log. This sets context variables.

    It raises what the sample raised, unless the task has `score_on_error`.
    """
    model = model_named(UNDER_TEST)
    init_task_context(model, None, task.config, task.approval, task.review)
    init_model_roles(RoleTable(task.model_roles, roles))
    init_max_subprocesses()
    set_sandbox_limits()
    finished: list[EvalSample] = []

    async def generate(
        state: TaskState, tool_calls: Literal["loop", "single", "none"] = "loop", **settings: Any
    ) -> TaskState:
        config = task.config.merge(GenerateConfig(**settings))
        return await task_generate(model, state, tool_calls, cache=False, config=config)

    async def begin(uuid: str | None) -> tuple[Sample, TaskState]:
        own = copy.deepcopy(sample)
        return own, _first_state(task, own, ModelName(model), uuid)

    async def keep(result: EvalSample) -> None:
        finished.append(result)

    set_task_generate(generate)
    async with _sandbox_provider(task, sample, sandbox):
        await task_run_sample(
            task=task,
            task_name=task.name,
            task_dir=task_run_dir(task),
            create_sample_state=begin,
            input_media_plan=capture_task_input_media([sample]),
            plan=resolve_plan(task, None),
            generate=generate,
            scorers=list(scorers.values()),
            scorer_names=list(scorers),
            cleanup=task.cleanup,
            sandbox=sandbox,
            sandbox_cleanup=True,
            turn_limit=task.turn_limit,
            time_limit=task.time_limit,
            working_limit=task.working_limit,
            score_on_error=bool(task.score_on_error),
            sample_error=SampleErrorHandler(fail_on_error=True, total_samples=1),
            fails_on_error=True,
            sample_feed=SampleSource.from_samples([], sample_complete=keep),
            **_nothing_around_the_sample(),
        )
    return finished[0]


def _first_state(task: Task, sample: Sample, model: ModelName, uuid: str | None) -> TaskState:
    assert sample.id is not None
    return TaskState(
        model=model,
        sample_id=sample.id,
        epoch=1,
        input=sample.input,
        messages=sample_messages(sample),
        target=Target(sample.target),
        choices=sample.choices,
        metadata=sample.metadata or {},
        message_limit=task.message_limit,
        token_limit=task.token_limit,
        token_limit_type=task.token_limit_type or "all",
        sample_uuid=uuid,
    )


def _nothing_around_the_sample() -> dict[str, Any]:
    """The arguments of `task_run_sample` for what agentgym does itself: logs, progress, retries and scheduling."""

    async def ignore(*_: object) -> None:
        pass

    absent = (
        *("logger", "log_model_api", "scanner", "early_stopping", "task_cancel", "task_source", "eval_set_id"),
        *("checkpoint", "eval_checkpoint", "resume_checkpoint"),
        *("max_sandboxes", "apply_sandbox_bindings", "sandbox_setup_error"),
    )
    return dict.fromkeys(absent) | {
        "log_location": "",
        "log_images": True,
        "reporter": SampleTerminalReporter(task_id=_RUN_ID, progress=lambda _: None, sample_complete=ignore),
        "retry_on_error": 0,
        "previous_attempt_errors": [],
        "semaphore": contextlib.nullcontext(),
        "run_id": _RUN_ID,
        "task_id": _RUN_ID,
    }


@contextlib.asynccontextmanager
async def _sandbox_provider(task: Task, sample: Sample, sandbox: SandboxEnvironmentSpec | None) -> AsyncIterator[None]:
    """Start and stop a sample's provider of sandboxes, as Inspect does around a run. Nothing outlives the episode."""
    resolved = await resolve_sandbox_for_task_and_sample(sandbox, task, sample)
    if resolved is None:
        yield
        return
    provider = registry_find_sandboxenv(resolved.sandbox.type)
    with sandbox_lifecycle_scope():
        await _task_init_startup(provider.task_init, resolved.sandbox.config, dict(resolved.env))
        try:
            yield
        finally:
            with anyio.CancelScope(shield=True):
                await provider.task_cleanup("shutdown", resolved.sandbox.config, True)
