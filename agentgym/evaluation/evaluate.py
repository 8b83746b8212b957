"""`agentgym.evaluate`: play an environment's tasks with the training collector, and write what happened."""

import itertools
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from agentgym.core.errors import ConfigError, suggest
from agentgym.core.options import check_count
from agentgym.core.registry import EnvSource, env_factory
from agentgym.core.run_folder import RunFolder, check_unused, new_folder
from agentgym.core.tasks import Data, Tasks
from agentgym.core.tree import Tree
from agentgym.evaluation import statistics
from agentgym.rollout.collect import AgentSource, load_agent
from agentgym.rollout.collector import Collector
from agentgym.rollout.metrics import trees_by_part
from agentgym.rollout.samplers import ChainSampler
from agentgym.rollout.settings import RolloutSettings
from agentgym.rollout.survey import survey
from agentgym.rollout.task_samplers import spread
from agentgym.rollout.transcript import printable

_SPLITS = ("all", "heldout", "train")


def evaluate(
    env: EnvSource,
    agent: AgentSource,
    *,
    data: Data | None = None,
    split: str | None = None,
    limit: int | None = None,
    samples: int = 1,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    env_options: Mapping[str, Any] | None = None,
    progress: bool = True,
    **rollout: Any,
) -> list[dict[str, Any]]:
    """Measure an agent, and return the `results` of the `summary.json` that is written.

    Args:
        env: An id, or a function that makes an environment.
        agent: As for `agentgym.collect`.
        data: The environment's tasks.
        split: "all", "heldout" or "train". By default all if `data` is given or none is held out, else held-out.
        limit: Play only this many tasks, from the first. In a mix they are spread evenly over the parts.
        samples: Episodes for each task. The temperature defaults to 0 for one, and 1 for more.
        out: A folder that is new or empty. By default a new one under `runs/`.
        env_options: Keywords for the environment.
        rollout: Keys of a recipe's `rollout` table.
    """
    sampler = ChainSampler(check_count("samples", samples, 1))
    settings = RolloutSettings.read({"temperature": float(samples > 1)} | rollout)
    path = new_folder("eval") if out is None else Path(out).expanduser()
    check_unused(path)
    options = dict(env_options or {}) | ({} if data is None else {"data": data})
    make_env = env_factory(env, options)
    found = survey(make_env, sampler)
    split = split or ("heldout" if "data" not in options and found.tasks.split("heldout") else "all")
    tasks = _chosen(found.tasks, split, limit)
    player, run = load_agent(agent, settings)

    config = {"env": found.name, "env_options": options, "agent": agent, "split": split, "limit": limit}
    config |= {"samples": samples, "seed": seed, "rollout": settings.model_dump()}
    folder, console = RunFolder(path, {"evaluation": config}), Console(quiet=not progress, soft_wrap=True)
    with console.status("Playing") as status:
        done = itertools.count(1)

        def record(tree: Tree) -> None:
            folder.write_trees(0, "eval", [tree])
            status.update(f"{next(done)} of {len(tasks)} tasks done")

        trees = run(Collector(make_env, player, sampler, settings, found).collect(tasks, seed=seed, on_tree=record))
    result = statistics.result(found.name, trees) | {"split": split}
    if parts := trees_by_part(trees):
        result["parts"] = {part: statistics.result(played[0].env, played) for part, played in parts.items()}
    folder.write_summary([result])
    console.print(Text(printable(_describe(result, trees, path))))
    return [result]


def _chosen(tasks: Tasks, split: str, limit: int | None) -> list[str]:
    if split not in _SPLITS:
        raise ConfigError(f'There is no split "{split}". {suggest(split, _SPLITS)}')
    ids = spread(tasks if split == "all" else tasks.split(split))
    if not ids:
        raise ConfigError(f'No task is in the split "{split}". Use split "all".')
    return ids if limit is None else ids[: check_count("limit", limit, 1)]


def _rate_line(name: str, result: Mapping[str, Any]) -> str:
    low, high = result["ci95"]
    rate = "no rate" if result["success_rate"] is None else f"{result['success_rate']:.1%}"
    scored = result["episodes"] - result["errors"]
    return f"{name}: {result['successes']}/{scored} succeeded, {rate} (95% interval {low:.1%} to {high:.1%})"


def _describe(result: Mapping[str, Any], trees: list[Tree], path: Path) -> str:
    lines = [
        _rate_line(result["env"], result),
        *(_rate_line(f"  {name}", part) for name, part in result.get("parts", {}).items()),
        f"{result['tasks']} tasks (split: {result['split']}), {result['errors']} errors",
    ]
    errors = Counter(episode.error for tree in trees for episode in tree.episodes if episode.error is not None)
    if errors:
        lines.append(f"With errors counted as failures: {result['success_rate_with_errors']:.1%}")
    lines += [f"{count} left out: {error[:300]}" for error, count in errors.most_common(3)]
    return "\n".join([*lines, f"The summary and trees are in {path}"])
