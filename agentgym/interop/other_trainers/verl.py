"""`agentgym.for_verl`: writes an environment's data sets for verl, which need not be installed for that."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agentgym.base.errors import ConfigError, require_extra, suggest
from agentgym.base.files import replace_text
from agentgym.chat.formats import check_format_name
from agentgym.core.tasks import Task
from agentgym.gym.players.multiplayer import MultiplayerEnv
from agentgym.gym.wrappers import innermost
from agentgym.interop.other_trainers.lent_env import LentEnv, task_seed
from agentgym.rollout.settings import RolloutSettings

_LOOP_NAME = "agentgym"
_LOOP_CONFIG = f"- name: {_LOOP_NAME}\n  _target_: agentgym.interop.other_trainers.verl_loop.EnvLoop\n"
_ROLLOUT_KEYS = ("max_turns", "max_turn_tokens", "episode_timeout", "retries")


def for_verl(
    env: str,
    out: str | os.PathLike[str],
    *,
    env_options: Mapping[str, Any] | None = None,
    models: Mapping[str, Any] | None = None,
    seed: int = 0,
    tool_format: str = "auto",
    **rollout: Any,
) -> list[str]:
    """Write the files that train on an environment with verl.

    Args:
        env: An id that verl's workers can find, such as "Lookup-v0", "module:Id" or "path/to/file.py:Id".
        out: The folder for `train.parquet`, `heldout.parquet` and `agent_loop.yaml`.
        env_options: Keywords for the environment, which JSON must be able to hold.
        models: The models that the environment asks for by role, as in a recipe's `models`.
        seed: Fixes the seed that each task is reset with.
        tool_format: As `model.tool_format` in a recipe.
        **rollout: `max_turns`, `max_turn_tokens`, `episode_timeout` and `retries`, as in a recipe's `rollout` table.

    Returns:
        The overrides to add to verl's command line.
    """
    require_extra("data", "for_verl", "pyarrow")
    import pyarrow
    import pyarrow.parquet

    if not isinstance(env, str):
        raise ConfigError('verl\'s workers make the environment from its id. Register it, and pass "file.py:Id".')
    for key in rollout:
        if key not in _ROLLOUT_KEYS:
            raise ConfigError(f'for_verl has no option "{key}". {suggest(key, _ROLLOUT_KEYS)}')
    RolloutSettings.read(rollout)
    settings = {
        "env": _with_full_path(env),
        "env_options": dict(env_options or {}),
        "models": dict(models or {}),
        "tool_format": _with_full_path(check_format_name(tool_format)),
        "rollout": rollout,
    }
    settings_text = json.dumps(settings, default=_path_as_text)
    lent = LentEnv("verl", env, env_options, models)
    _refuse_self_play(lent)
    splits = lent.splits()

    folder = Path(out).expanduser().resolve()
    folder.mkdir(parents=True, exist_ok=True)
    for split, tasks in splits.items():
        rows = [_row(lent.info.name_for(task.id), task, index, seed, settings_text) for index, task in enumerate(tasks)]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / f"{split}.parquet")
    replace_text(folder / "agent_loop.yaml", _LOOP_CONFIG)

    overrides = [
        f"actor_rollout_ref.rollout.agent.agent_loop_config_path='{folder / 'agent_loop.yaml'}'",
        f"data.train_files='{folder / 'train.parquet'}'",
    ]
    if "heldout" in splits:
        return [*overrides, f"data.val_files='{folder / 'heldout.parquet'}'"]
    # verl loads a validation file even if it never validates.
    no_validation = ["trainer.val_before_train=False", "trainer.test_freq=-1"]
    return [*overrides, f"data.val_files='{folder / 'train.parquet'}'", *no_validation]


def _row(source: str, task: Task, index: int, seed: int, settings: str) -> dict[str, Any]:
    """The loop reads only `extra_info`. verl needs the other columns to route and log the episode."""
    return {
        "data_source": source,
        "agent_name": _LOOP_NAME,
        "prompt": [{"role": "user", "content": task.prompt}],
        "reward_model": {"style": "rule", "ground_truth": ""},
        "extra_info": {"index": index, "task": task.id, "seed": task_seed(seed, task), "agentgym": settings},
    }


def _with_full_path(reference: str) -> str:
    """A worker may run in another folder."""
    names_a_file = reference.endswith(".py") or ".py:" in reference
    return str(Path(reference).expanduser().absolute()) if names_a_file else reference


def _path_as_text(value: object) -> str:
    if isinstance(value, os.PathLike):
        return str(Path(value).absolute())
    raise ConfigError(
        f"verl's workers get the options as JSON, which cannot hold {value!r:.60}. "
        'Give it to agentgym.register in a file, and pass "file.py:Id".'
    )


def _refuse_self_play(lent: LentEnv) -> None:
    with lent.in_play(), lent.make_env() as env:
        game = innermost(env)
        if isinstance(game, MultiplayerEnv):
            env.reset(seed=0)
            lent.check_has_one_seat(game._gym_seating)
