"""`agentgym.blame`."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from agentgym.agents.loading import AgentSource, LoadedAgent, load_agent
from agentgym.agents.roles.roles import Roles
from agentgym.base.errors import ConfigError
from agentgym.base.files import replace_text
from agentgym.base.terminal import printable
from agentgym.base.validation import validate, whole_number
from agentgym.core.run_folder import check_unused, new_folder
from agentgym.core.tree import Tree
from agentgym.core.tree_files import append_trees
from agentgym.evaluation.blame import results
from agentgym.evaluation.blame.branches import Branches
from agentgym.evaluation.blame.results import Blame, Blames
from agentgym.evaluation.blame.stored import Failure, find_failure, last_failures
from agentgym.evaluation.ledger import name_of
from agentgym.evaluation.replay.setting import Setting, read_setting
from agentgym.gym.factory import EnvFactory
from agentgym.gym.registry import EnvSource
from agentgym.rollout.contexts import check_context, load_context
from agentgym.rollout.env_info import EnvInfo, inspect_env
from agentgym.rollout.seats import episodes_by_seat
from agentgym.rollout.settings import RolloutSettings
from agentgym.rollout.task_setup import TaskSetup
from agentgym.seams import Needs


def blame(
    run: str | os.PathLike[str],
    task: str | int | None,
    agent: AgentSource,
    *,
    sample: int = 0,
    samples: int = 16,
    name: str | None = None,
    limit: int | None = None,
    env: EnvSource | None = None,
    env_options: Mapping[str, Any] | None = None,
    models: Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
    **rollout: Any,
) -> Blame | Blames:
    """Find the turn that lost a stored episode, by letting an agent play on from before its turns.

    The episode's actions are taken again, so its tools really run.

    Args:
        run: The folder of an evaluation or a training run.
        task: The task's id. With None, every failed episode of an evaluation, or of a run's last step, is examined.
        agent: Who plays on. It is any agent that `collect` takes, and must be able to win some of the time.
        sample: The episode's place in the task's tree, from 0.
        samples: The most episodes that are played on from before one turn.
        name: The environment's name in a suite, if several have the task.
        limit: With no task, the most failed episodes to examine.
        env: The environment, if the run's id does not find it, as when it came from a file or a function.
        env_options: Changes to the options that the run stored. One that was a function must be given again.
        models: Changes to the models that the run stored, by role.
        out: A new folder for the branches and the result. The default is a new one under `runs/`.
        progress: Whether to print the result.
        **rollout: Changes to the run's `rollout` keys. The temperature is 1 unless it is given here.

    Returns:
        For one task a `Blame`, and otherwise `Blames`.

    Raises:
        ConfigError: The episode did not fail, or a replay does not repeat it.
    """
    validate("samples", samples, whole_number(2))
    source = Path(run).expanduser()
    failures = _choose(source, task, sample, name, limit)
    path = new_folder("blame") if out is None else Path(out).expanduser()
    check_unused(path)
    settings = {each: read_setting(source, each) for each in {name_of(failure.tree) for failure in failures}}
    if len(settings) > 1 and (env or env_options):
        raise ConfigError(
            f"{source} has failures in several environments, and the environment or options that you gave can be for "
            f"only one. Choose it with --name: {', '.join(sorted(settings))}."
        )
    [stored_models, *_] = [setting.models for setting in settings.values()]
    roles = Roles({**stored_models, **(models or {})})
    console = Console(quiet=not progress, soft_wrap=True)
    found = []
    with roles.in_use():
        reruns = {each: _Rerun.of(setting, env, env_options or {}, rollout) for each, setting in settings.items()}
        loaded = load_agent(agent)
        for failure in failures:
            result, tree = reruns[name_of(failure.tree)].examine(failure, loaded, samples)
            (path / "trees").mkdir(parents=True, exist_ok=True)
            append_trees(path / "trees" / "000000-eval.jsonl", [tree])
            found.append(result)
            _print(console, *([] if task is None else results.curve_lines(result)), results.verdict_line(result))
    summary = results.summarise(found)
    replace_text(path / "blame.json", json.dumps({"format": 1, **summary}, indent=2) + "\n")
    _print(console, *(results.summary_lines(summary) if task is None else []), f"The branches are in {path}")
    return summary if task is None else found[0]


def _choose(run: Path, task: str | int | None, sample: int, name: str | None, limit: int | None) -> list[Failure]:
    validate("sample", sample, whole_number(0))
    if task is not None and limit is not None:
        raise ConfigError("limit is for examining a whole evaluation. Leave it out, or leave out the task.")
    if task is not None:
        return [find_failure(run, str(task), sample, name)]
    if sample:
        raise ConfigError("sample is an episode of one task. Name the task too.")
    failures = last_failures(run, name)
    if not failures:
        raise ConfigError(f"{run} has no failed episode to examine.")
    return failures if limit is None else failures[: validate("limit", limit, whole_number(1))]


@dataclass(frozen=True)
class _Rerun:
    """One environment of the run, ready to be played again."""

    make_env: EnvFactory
    info: EnvInfo
    settings: RolloutSettings

    @classmethod
    def of(
        cls, stored: Setting, env: EnvSource | None, options: Mapping[str, Any], rollout: Mapping[str, Any]
    ) -> "_Rerun":
        settings = RolloutSettings.read({**stored.rollout, "temperature": 1.0, **rollout})
        check_context(settings)
        if settings.scaffold:
            raise ConfigError(
                "blame cannot play on under a scaffold. Use the model alone, with rollout.scaffold=false."
            )
        make_env = stored.factory(env, options)
        return cls(make_env, inspect_env(make_env, Needs(forks=True)), settings)

    def examine(self, failure: Failure, loaded: LoadedAgent, samples: int) -> tuple[Blame, Tree]:
        """The result, and a tree whose first episode is the one that failed."""
        settings = self.settings
        tree = failure.tree
        agent = loaded.make(settings.temperature, settings.stop, settings.max_context_tokens)
        new_env = self.info.off_the_loop(self.make_env)
        setup = TaskSetup(new_env, agent, settings, tree.task, tree.seed, load_context(settings))
        branches = Branches(setup, failure.episode)
        replayed, search = loaded.run(branches.search(samples))
        played = [replayed, *(episode for _, episodes in sorted(branches.by_turn.items()) for episode in episodes)]
        episodes = episodes_by_seat(played, setup.learners)
        return results.make_blame(failure, branches, search), replace(tree, episodes=tuple(episodes), step=0)


def _print(console: Console, *lines: str) -> None:
    console.print(Text(printable("\n".join(lines))))
