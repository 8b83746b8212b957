"""Decides who plays each seat of a verifiers environment, and where. Its defaults are its makers' hosted services."""

import inspect
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args
from urllib.parse import urlsplit

import pydantic
import verifiers.v1 as vf
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.configs.client import PRIME_INFERENCE_HOST
from verifiers.v1.harnesses.null import NullHarness
from verifiers.v1.runtimes import runtime_is_local
from verifiers.v1.utils.loaders import harness_class

from agentgym.base.errors import ConfigError, warn_once
from agentgym.interop.verifiers import chat_harness

_RUNTIMES = get_args(get_args(vf.RuntimeConfig)[0])
_IS_IMPORTABLE = "import importlib.util, sys; sys.exit(importlib.util.find_spec(sys.argv[1]) is None)"


def policy_seat(config: vf.EnvConfig) -> str:
    """The one seat that has no endpoint of its own."""
    seats: list[str] = [name for name, seat in agent_config_fields(config).items() if seat.client is None]
    if not seats:
        raise ConfigError(f"Every seat of {config.env_id} has a client of its own. Leave one for the policy.")
    if len(seats) > 1:
        other = f"config.{seats[-1]}"
        raise ConfigError(
            f"{config.env_id} has the seats {', '.join(seats)}, and the policy plays only one. Give each of the others "
            f"an endpoint, as in {other}.model=NAME {other}.client.base_url=URL {other}.client.api_key_var=VARIABLE."
        )
    return seats[0]


def without_retries(config: vf.EnvConfig, policy: str) -> vf.EnvConfig:
    """A second try inside one episode would give the replies of the first its reward, so retries are left to us."""
    seat = getattr(config, policy)
    if any(retries.max_retries or retries.rules for retries in (config.retries, seat.retries)):
        warn_once(f"The retries that {config.env_id} sets for verifiers have no effect here. Use rollout.retries.")
    none = {"retries": vf.RetryConfig()}
    return config.model_copy(update=none | {policy: seat.model_copy(update=none)})


def on_this_machine(config: vf.EnvConfig, given: Mapping[str, Any]) -> vf.EnvConfig:
    """The config with a local runtime for each seat, or a `ConfigError` if any part of it would still go elsewhere.

    Args:
        given: What the user wrote. A choice that is made there is never replaced.
    """
    placed = {name: _place_seat(config, name, given) for name in agent_config_fields(config)}
    config = config.model_copy(update=placed)
    for key, part in _parts("config", config):
        _refuse_hosted(key, part, given)
    return config


def check_sandboxes(env: vf.Env, tasks: Sequence[vf.Task], given: Mapping[str, Any]) -> None:
    """A seat's programs run outside a sandbox only if the user has said so."""
    policy = policy_seat(env.config)
    for name, seat in agent_config_fields(env.config).items():
        if seat.runtime.type != "subprocess" or _names_runtime(given, name):
            continue
        harness = harness_class(seat.harness.id)
        if harness.EXECUTES_CODE or harness.NEEDS_CONTAINER:
            reason = f'the harness "{seat.harness.id}" runs commands'
        else:
            reason = _use_of_runtime(tasks) if name == policy else ""
        if reason:
            raise ConfigError(
                f"{env.config.env_id} needs a runtime, since {reason}. Set config.{name}.runtime.type=docker, or "
                "subprocess to run with your own rights and in no sandbox."
            )


def _one_of_each_kind(tasks: Sequence[vf.Task]) -> list[vf.Task]:
    """A task's class and its config decide its rewards and its tools, and a taskset may mix several."""
    return list({(type(task), repr(task.config)): task for task in tasks}.values())


def check_tool_servers(env: vf.Env, tasks: Sequence[vf.Task], given: Mapping[str, Any]) -> None:
    """verifiers starts each as `python -m MODULE` in another folder, and waits three minutes for one that fails."""
    servers = list(env.taskset.toolsets(env.taskset.config))
    for task in _one_of_each_kind(tasks):
        servers += task.toolsets(task.config)
    checked: set[str] = set()
    for server in servers:
        if server.config.url:
            continue
        _refuse_hosted(f"{type(server).__name__}'s runtime", server.config.runtime, given)
        package = type(server).__module__.partition(".")[0]
        if package in checked:
            continue
        checked.add(package)
        if subprocess.run([sys.executable, "-P", "-c", _IS_IMPORTABLE, package], check=False).returncode:
            raise ConfigError(
                f'verifiers runs {type(server).__name__} in a process of its own, which cannot import "{package}". '
                "Install the taskset, or put the full path of its folder in PYTHONPATH."
            )


def _place_seat(config: vf.EnvConfig, name: str, given: Mapping[str, Any]) -> vf.AgentConfig:
    seat = getattr(config, name)
    runtime = seat.runtime
    if not runtime_is_local(runtime) and not _names_runtime(given, name):
        runtime = vf.SubprocessConfig()
    harness = config.agent_harnesses()[name]
    if runtime.type == "subprocess":
        if seat.harness is None and harness.id == "bash":
            warn_once(
                f'verifiers would give the seat "{name}" a shell, and here it has only the tools of its task. Set '
                f"config.{name}.harness.id=null to confirm that, or config.{name}.runtime.type=docker for the shell."
            )
            harness = vf.harness_config_type("null")(id="null")
        if harness_class(harness.id) is NullHarness:
            harness = harness.model_copy(update={"id": chat_harness.ID})
    return seat.model_copy(update={"runtime": runtime, "harness": harness})


def _names_runtime(given: Mapping[str, Any], seat: str) -> bool:
    table = given.get(seat)
    if isinstance(table, vf.AgentConfig):
        return "runtime" in table.model_fields_set
    return isinstance(table, Mapping) and "runtime" in table


def _use_of_runtime(tasks: Sequence[vf.Task]) -> str:
    """Why these tasks may run something in their seat's runtime, or "" if they do not."""
    if any(task.NEEDS_CONTAINER or task.data.image for task in tasks):
        return "its tasks ask for a container"
    for task in _one_of_each_kind(tasks):
        own_hooks = [name for name in ("setup", "finalize") if getattr(type(task), name) is not getattr(vf.Task, name)]
        hooks = [getattr(task, name) for name in own_hooks]
        hooks += [*task.hooks("reward"), *task.hooks("metric")]
        hooks += [judge.score for judge in task.plugged_judges()]
        for hook in hooks:
            if "runtime" in inspect.signature(hook).parameters:
                return f"its {hook.__name__}() takes one"
    return ""


def _refuse_hosted(key: str, part: object, given: Mapping[str, Any]) -> None:
    if isinstance(part, _RUNTIMES) and not runtime_is_local(part):
        raise ConfigError(
            f'{key} is "{part.type}", a hosted runtime that would reach this machine through a public tunnel. '
            "Set its type to docker, podman, apptainer or subprocess."
        )
    if isinstance(part, vf.BaseClientConfig):
        is_hosted = f".{urlsplit(part.base_url).hostname}".endswith(f".{PRIME_INFERENCE_HOST}")
        if is_hosted and part.base_url not in repr(given):
            raise ConfigError(
                f"{key} would send episodes to {part.base_url}, which you have not named. "
                "Set its base_url, its model and its api_key_var."
            )


def _parts(key: str, value: object) -> Iterator[tuple[str, object]]:
    """A config and everything inside it, each with its dotted key."""
    yield key, value
    inside: list[tuple[object, object]] = []
    if isinstance(value, pydantic.BaseModel):
        inside = list(value)
    elif isinstance(value, Mapping):
        inside = list(value.items())
    elif isinstance(value, list | tuple):
        inside = list(enumerate(value))
    for name, inner in inside:
        yield from _parts(f"{key}.{name}", inner)
