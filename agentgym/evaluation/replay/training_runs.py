"""Scores the episodes of a training run again, one file of trees at a time."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from agentgym.agents.roles.roles import Roles
from agentgym.base.errors import ConfigError
from agentgym.base.files import replace_text
from agentgym.core.run_folder import FORMAT, read_config
from agentgym.core.tree import Tree
from agentgym.core.tree_files import append_trees, phase_of, read_trees, tree_files
from agentgym.evaluation.replay.episodes import regrade_trees
from agentgym.evaluation.replay.setting import read_setting
from agentgym.evaluation.results import mean_of_known
from agentgym.gym.registry import EnvSource
from agentgym.rollout.env_info import inspect_env
from agentgym.rollout.settings import RolloutSettings


class RegradedStep(TypedDict):
    """How the episodes of one phase of a training step scored, as they were played and as they score now."""

    step: int
    phase: str
    episodes: int
    successes_before: int
    successes: int
    reward_before: float | None
    reward: float | None


def regrade_training_run(
    source: Path, path: Path, env: EnvSource | None, options: Mapping[str, Any], models: Mapping[str, Any]
) -> list[RegradedStep]:
    recipe = read_config(source)["recipe"]
    if any("env" in stage for stage in recipe.get("stages", {}).values()):
        raise ConfigError(f"The stages of {source} have environments of their own. Regrade an evaluation of its model.")
    setting = read_setting(source, "")
    steps: list[RegradedStep] = []

    def write(folder: Path) -> None:
        (folder / "trees").mkdir(parents=True)
        for file in tree_files(source):
            before = list(read_trees(file))
            if any(len(tree.by_seat()) > 1 for tree in before):
                raise ConfigError(f"{source} trained several seats of a game, and one seat cannot be replayed alone.")
            if unknown := [tree.task for tree in before if not info.tasks.has(tree.task)]:
                raise ConfigError(
                    f'{source} played the task "{unknown[0]}", which {info.name} does not have. A task that a plug-in '
                    "made cannot be replayed. Regrade an evaluation of its model, or restore the tasks."
                )
            if before:
                after = regrade_trees(before, make_env, info, RolloutSettings.read(setting.rollout))
                append_trees(folder / "trees" / file.name, after)
                steps.append(_summarise(phase_of(file), before, after))
        record = {"format": FORMAT, "regraded_from": str(source), "steps": steps}
        replace_text(folder / "regrade.json", json.dumps(record, indent=2) + "\n")

    with Roles({**setting.models, **models}).in_use():
        make_env = setting.factory(env, options)
        info = inspect_env(make_env)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:  # so that a refusal leaves nothing behind
            write(Path(scratch, "run"))
            Path(scratch, "run").replace(path)
    return steps


def _summarise(phase: str, before: Sequence[Tree], after: Sequence[Tree]) -> RegradedStep:
    old = [episode for tree in before for episode in tree.scored]
    new = [episode for tree in after for episode in tree.scored]
    return RegradedStep(
        step=before[0].step,
        phase=phase,
        episodes=len(new),
        successes_before=sum(episode.success for episode in old),
        successes=sum(episode.success for episode in new),
        reward_before=mean_of_known(episode.reward for episode in old),
        reward=mean_of_known(episode.reward for episode in new),
    )


def step_line(step: RegradedStep) -> str:
    line = f"Step {step['step']}, {step['phase']}: {step['successes']}/{step['episodes']} succeeded"
    line += f" (was {step['successes_before']})"
    if step["reward"] is not None:
        line += f", mean reward {step['reward']:.3f} (was {step['reward_before']:.3f})"
    return line
