"""`agentgym.for_trl`: an environment as the arguments of TRL's `GRPOTrainer`."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from agentgym.base.concurrency import run_sync
from agentgym.base.errors import ConfigError, require_extra
from agentgym.core.messages import Message, Schema
from agentgym.core.parts import PartTask
from agentgym.core.tasks import Task
from agentgym.gym.registry import EnvSource
from agentgym.gym.tool_env import ToolEnv
from agentgym.gym.tools.offer import tool_names
from agentgym.interop.other_trainers.lent_env import LentEnv, task_seed
from agentgym.interop.other_trainers.trl_environment import environment_factory, episode_reward
from agentgym.interop.other_trainers.trl_episode import TrlEpisode

_TASKS_TRIED = 3
_DATASETS = {"train": "train_dataset", "heldout": "eval_dataset"}


def for_trl(
    env: EnvSource,
    *,
    env_options: Mapping[str, Any] | None = None,
    models: Mapping[str, Any] | None = None,
    seed: int = 0,
    text_tool: str | None = None,
) -> dict[str, Any]:
    """Make the keywords that train on an environment with TRL, as in `GRPOTrainer(model, **for_trl("Lookup-v0"))`.

    Args:
        env: An id, or a function that makes an environment.
        env_options: Keywords for the environment.
        models: The models that the environment asks for by role, as in a recipe's `models`.
        seed: Fixes the seed that each task is reset with.
        text_tool: The name of a further tool, whose argument the environment gets as a reply in plain text. Text games
            and simulated users need one, because TRL stops at the first reply that has no call.

    Returns:
        `train_dataset`, `environment_factory` and `reward_funcs`, and `eval_dataset` if any task is held out.
    """
    require_extra("trl", "for_trl", "trl", "datasets")
    from datasets import Dataset

    if text_tool is not None and not (isinstance(text_tool, str) and re.fullmatch(r"[A-Za-z_][\w-]*", text_tool)):
        raise ConfigError(f'text_tool={text_tool!r:.60}: give a name for the tool, such as "say".')
    lent = LentEnv("TRL", env, env_options, models)
    splits = lent.splits()
    with lent.in_play():
        lent.roles.load()
        tools_by_task = run_sync(_tools_by_task(lent, seed, text_tool))

    # TRL has to know every set of tools before it trains. A row names its own set in the column "environment".
    names: dict[str, str] = {}
    factories = {}
    name_by_task = {}
    for task_id, tools in tools_by_task.items():
        name = names.setdefault(json.dumps(tools), f"tools-{len(names)}")
        if name not in factories:
            factories[name] = environment_factory(lent, tools, text_tool)
        name_by_task[task_id] = name

    arguments: dict[str, Any] = {"environment_factory": factories, "reward_funcs": [episode_reward]}
    for split, tasks in splits.items():
        rows = [
            {
                "prompt": [{"role": "user", "content": task.prompt}],
                "task": task.id,
                "seed": task_seed(seed, task),
                "environment": name_by_task[task.id],
            }
            for task in tasks
        ]
        arguments[_DATASETS[split]] = Dataset.from_list(rows)
    return arguments


async def _tools_by_task(lent: LentEnv, seed: int, text_tool: str | None) -> dict[str, list[Schema]]:
    """A reset can be slow, so all the tasks of a kind are reset only if its first few have different tools."""
    tools_by_task: dict[str, list[Schema]] = {}
    for tasks in _kinds(lent.info.tasks):
        found = [await _try_task(lent, task, seed, text_tool) for task in tasks[:_TASKS_TRIED]]
        are_alike = all(tools == found[0] for tools in found)
        for task in tasks[_TASKS_TRIED:]:
            found.append(found[0] if are_alike else await _try_task(lent, task, seed, text_tool))
        tools_by_task |= {task.id: tools for task, tools in zip(tasks, found, strict=True)}
    return tools_by_task


def _kinds(tasks: Sequence[Task]) -> list[list[Task]]:
    """The tasks grouped by their part of a mix and by the tools that they list."""
    kinds = defaultdict(list)
    for task in tasks:
        part = task.part if isinstance(task, PartTask) else ""
        kinds[part, repr(task.get("tools"))].append(task)
    return list(kinds.values())


async def _try_task(lent: LentEnv, task: Task, seed: int, text_tool: str | None) -> list[Schema]:
    """The task's tools. What TRL could not play is refused here, before a model is loaded."""
    episode = TrlEpisode(lent, task.id, task_seed(seed, task), text_tool)
    try:
        await episode.start()
        if text_tool in tool_names(episode.env.tools):
            raise ConfigError(f'{lent.info.name} has a tool "{text_tool}" of its own. Give text_tool another name.')
        if text_tool is None and await _goes_on_after_text(episode):
            raise ConfigError(
                f"{lent.info.name} goes on after a reply in plain text, and TRL stops at the first reply that has no "
                'call. Pass text_tool="say", so that the model replies through a tool, or use agentgym.train.'
            )
        return episode.tools
    finally:
        await episode.close()


async def _goes_on_after_text(episode: TrlEpisode) -> bool:
    # A game for several players may end after one move in some deals and go on in others.
    if episode.inner._gym_asks_models or episode.inner._gym_seating:
        return True
    if isinstance(episode.inner, ToolEnv):  # text is its final answer, which may take long to grade
        return False
    move = episode.env.random_action(np.random.default_rng(0))  # a game may end at text that is no move
    await episode.step(Message("assistant", move if isinstance(move, str) else "Hello."))
    return not episode.ended
