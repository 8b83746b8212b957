"""`agentgym.explain`: what is wrong with a stored run or evaluation."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentgym.base.errors import ConfigError, describe
from agentgym.core.run_folder import read_config
from agentgym.core.tree_files import is_cut_short, phase_of, read_trees, tree_files
from agentgym.evaluation.folders import check_one_run
from agentgym.evaluation.ledger import name_of
from agentgym.findings import rules
from agentgym.findings.counts import Counts
from agentgym.findings.rules import Finding
from agentgym.methods import BUILT_IN
from agentgym.plugins.loading import load_plugin


def explain(run: str | os.PathLike[str]) -> list[Finding]:
    """Say what is wrong with a training run or an evaluation, which need not have finished.

    A training run is judged by its last five played steps, and an evaluation by all its episodes.

    Args:
        run: Its folder.

    Returns:
        The findings, each with its evidence and remedy. There are none for a healthy run.
    """
    return examine(Path(run).expanduser()).findings


@dataclass(frozen=True)
class Explanation:
    findings: list[Finding]
    causes: Counter[str]
    """The episodes that did not succeed, by their cause."""

    def lines(self) -> list[str]:
        lines = list(map(rules.in_words, self.findings)) or ["Nothing was found to be wrong."]
        if self.causes:
            lines.append(f"Episodes that did not succeed: {self.causes.total()}")
        return lines + [f"{count:>6}  {cause}" for cause, count in self.causes.most_common()]


def examine(run: Path) -> Explanation:
    check_one_run(run)
    config = read_config(run)
    return _of_training(run, config["recipe"]) if "recipe" in config else _of_evaluation(run)


def _of_evaluation(run: Path) -> Explanation:
    by_name: dict[str, Counts] = defaultdict(Counts)
    for tree in read_trees(run):
        by_name[name_of(tree)].add(tree)
    if not by_name:
        raise ConfigError(f"{run} has no finished task yet, so there is nothing to explain.")
    findings = []
    for name, counts in by_name.items():
        for finding in rules.of_episodes(counts):
            finding["detail"] = f"In {name}: {finding['detail']}" if len(by_name) > 1 else finding["detail"]
            findings.append(finding)
    return Explanation(findings, Counts.joined(by_name.values()).causes)


def _of_training(run: Path, recipe: Mapping[str, Any]) -> Explanation:
    """Of a run with stages, the last stage that played is judged."""
    lines = _read_metrics(run / "metrics.jsonl")
    played = [line for line in lines if "tokens/sampled" in line]
    if not played:
        raise ConfigError(f"{run} has played no training step, and only played steps can be explained.")
    stage = played[-1].get("stage")
    steps = [int(line["step"]) for line in played if line.get("stage") == stage]
    of_stage = rules.lines_of_stage([line for line in lines if line["step"] <= steps[-1]], steps[0] - 1)
    files = [file for file in tree_files(run) if phase_of(file) == "train"]
    recent = [file for file in files if int(file.stem.partition("-")[0]) in steps[-rules.RECENT_STEPS :]]
    counts = Counts.joined(Counts.of(read_trees(file)) for file in recent)
    method = list(recipe["stages"].values())[int(stage) - 1] if stage else recipe
    findings = [
        *rules.of_episodes(counts),
        *rules.of_training(counts, of_stage, _compares_rewards({**recipe, **method})),
    ]
    return Explanation(findings, counts.causes)


def _compares_rewards(recipe: Mapping[str, Any]) -> bool:
    """A plug-in of the user's own is not loaded, since explaining a run must not run the code that it names."""
    name = recipe["advantage"]["name"]
    if name not in BUILT_IN["advantage"] or recipe["policy_loss"]["name"] == "none":
        return False
    return load_plugin("advantage", {"name": name}).needs.groups


def _read_metrics(file: Path) -> list[dict[str, float]]:
    lines = []
    for number, text in enumerate(file.read_bytes().splitlines(keepends=True) if file.exists() else (), 1):
        try:
            if text.strip() and not is_cut_short(text):
                line = json.loads(text)
                numbers = {name: value for name, value in line.items() if isinstance(value, int | float)}
                lines.append({"step": numbers["step"]} | numbers)
        except (ValueError, LookupError, TypeError) as error:
            raise ConfigError(f"{file}, line {number}: not a step's metrics ({describe(error)}). Remove it.") from None
    return lines
