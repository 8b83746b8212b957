"""`agentgym.collect`: play an environment with any agent, and get the trees."""

from collections.abc import Iterable, Mapping
from typing import Any

from agentgym.agents.loading import AgentSource, load_agent
from agentgym.agents.roles.roles import Roles
from agentgym.base.errors import ConfigError
from agentgym.base.validation import validate, whole_number
from agentgym.core.tasks import Task, Tasks
from agentgym.core.tree import Tree
from agentgym.gym.registry import EnvSource, env_factory
from agentgym.plugins.loading import load_plugin
from agentgym.rollout.collector import Collector
from agentgym.rollout.contexts import check_context
from agentgym.rollout.env_info import inspect_env
from agentgym.rollout.scaffolds import check_scaffold, refuse_scaffold_as_agent
from agentgym.rollout.settings import RolloutSettings


def collect(
    env: EnvSource,
    agent: AgentSource,
    *,
    tasks: Iterable[str | int | Task] | str | None = None,
    limit: int | None = None,
    sampler: str | Mapping[str, Any] | None = None,
    seed: int = 0,
    env_options: Mapping[str, Any] | None = None,
    models: Mapping[str, Any] | None = None,
    **rollout: Any,
) -> list[Tree]:
    """Play tasks and return a tree for each.

    Args:
        env: An id, or a function that makes an environment.
        agent: "oracle", "random", a model's name or folder, a recipe's `model` table, an endpoint as
            `{"name": URL, "model": NAME}`, or a function `agent(messages, tools)` that returns an action.
        tasks: A list of task ids, or one of "all", "train" and "heldout". The default is "all".
        limit: Play only this many, from the first.
        sampler: As in a recipe, such as `{"name": "chain", "samples": 4}`. By default one episode a task.
        seed: Fixes the environments' resets and the agent's draws.
        env_options: Keywords for the environment.
        models: The models that the environment asks for by role, as in a recipe's `models`.
        **rollout: Keys of a recipe's `rollout` table, such as `temperature`, `context` or `scaffold`.
    """
    refuse_scaffold_as_agent(agent)
    settings = RolloutSettings.read(rollout)
    table = {"name": sampler} if isinstance(sampler, str) else sampler or {"samples": 1}
    chosen = load_plugin("sampler", {"name": "chain", **table})
    roles = Roles(models or {})
    with roles.in_use():
        check_context(settings)
        rounds = chosen.options["samples"] if chosen.name == "chain" else None
        learns = check_scaffold(settings, rounds)
        make_env = env_factory(env, dict(env_options or {}))
        info = inspect_env(make_env, chosen.needs)
        ids = _task_ids(info.tasks, tasks)
        if limit is not None:
            ids = ids[: validate("limit", limit, whole_number(1))]
        loaded = load_agent(agent)
        roles.load()
        player = loaded.make(settings.temperature, settings.stop, settings.max_context_tokens)
        collector = Collector(make_env, player, chosen.call, settings, info)
        playing = collector.play_rounds(ids, rounds, seed) if learns and rounds else collector.collect(ids, seed=seed)
        trees: list[Tree] = loaded.run(playing)
    return trees


def _task_ids(tasks: Tasks, chosen: Iterable[str | int | Task] | str | None) -> list[str]:
    if chosen is None:
        chosen = tasks
    elif isinstance(chosen, str) and chosen in ("all", "train", "heldout"):
        chosen = tasks if chosen == "all" else tasks.split(chosen)
    elif isinstance(chosen, str | int | Task):
        raise ConfigError(f'tasks={chosen!r:.60}: give "all", "train", "heldout", or a list of ids such as ["7"].')
    return [tasks.by_id(task.id if isinstance(task, Task) else task).id for task in chosen]
