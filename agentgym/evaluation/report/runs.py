"""Reads the scores that a report is made of, from evaluations and from training runs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from agentgym.base.errors import ConfigError
from agentgym.core.run_folder import holds_run, read_config
from agentgym.core.tree import Tree
from agentgym.core.tree_files import phase_of, read_trees, tree_files
from agentgym.evaluation.folders import check_exists, check_finished
from agentgym.evaluation.ledger import name_of
from agentgym.evaluation.results import mean_of_known

_NO_EFFECT_ON_SCORES = ("seed", "task_digest", "rollout.concurrency", "rollout.retries")


@dataclass(frozen=True)
class Scores:
    """How one run did in one environment."""

    path: Path
    name: str
    is_training: bool
    seed: int
    settings: dict[str, Any]
    """By dotted key. The digests of the environment's code and data files are among them."""
    task_digest: str | None
    prompts: dict[str, set[str]]
    """What each task that was played began with."""
    rates: dict[str, float]
    """The success rate of each task that has a score."""
    episodes: int
    errors: int

    @property
    def rate(self) -> float:
        return fmean(self.rates.values())


def find_runs(paths: Iterable[Path]) -> list[Path]:
    """A folder of runs, such as a sweep's, stands for the runs in it. A run that is named twice counts once."""
    found: dict[Path, Path] = {}
    for path in paths:
        check_exists(path)
        runs = [path] if holds_run(path) else sorted(file.parent for file in path.glob("*/config.json"))
        if not runs:
            raise ConfigError(f"{path} holds no run. Name the folder of a run, an evaluation or a sweep.")
        for run in runs:
            found.setdefault(run.resolve(), run)
    return list(found.values())


def read_scores(path: Path) -> Iterator[Scores]:
    """A training run's scores are those of its last evaluation on held-out tasks."""
    config = read_config(path)
    is_training = "recipe" in config
    by_name: dict[str, list[Tree]] = defaultdict(list)
    for tree in _scored_trees(path, is_training):
        by_name[name_of(tree)].append(tree)
    if not by_name:
        remedy = "Evaluate its model with agentgym eval, and name that folder" if is_training else "Restore its trees"
        raise ConfigError(f"{path} has no evaluated task. {remedy}.")
    for name, trees in by_name.items():
        if is_training:
            settings = config["recipe"] | {"step": trees[0].step}
        else:
            settings = dict(config["evaluation"])
            settings |= settings.pop("envs", {}).get(name, {})
        digests = config.get("digests", {}).get(name, {})
        settings |= {"code": digests.get("code"), "data_files": digests.get("data")}
        rates = {tree.task: mean_of_known(episode.success for episode in tree.scored) for tree in trees}
        scores = Scores(
            path=path,
            name=name,
            is_training=is_training,
            seed=settings["seed"],
            settings={key: value for key, value in _dotted(settings) if key not in _NO_EFFECT_ON_SCORES},
            task_digest=digests.get("task_digest"),
            prompts={tree.task: _prompts(tree) for tree in trees},
            rates={task: rate for task, rate in rates.items() if rate is not None},
            episodes=sum(len(tree.scored) for tree in trees),
            errors=sum(episode.error is not None for tree in trees for episode in tree.episodes),
        )
        if not scores.rates:
            raise ConfigError(f"Every episode of {name} in {path} was an error. Play them again, or leave it out.")
        yield scores


def _scored_trees(path: Path, is_training: bool) -> Iterable[Tree]:
    check_finished(path, "model" if is_training else "summary.json")
    files = [file for file in tree_files(path) if phase_of(file) == "eval"]
    return read_trees(max(files)) if files else ()


def _prompts(tree: Tree) -> set[str]:
    return {episode.prompt.messages[-1].text for episode in tree.episodes if episode.prompt}


def _dotted(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value
