"""`agentgym.regrade`: stored episodes, scored again by a mended environment."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from agentgym.agents.roles.roles import Roles
from agentgym.agents.roles.settings import as_table
from agentgym.base.errors import ConfigError
from agentgym.base.terminal import printable
from agentgym.core.run_folder import RunFolder, check_unused, new_folder, read_config
from agentgym.core.tree import Tree
from agentgym.core.tree_files import read_trees
from agentgym.evaluation.averages import AverageSettings, take_averages
from agentgym.evaluation.folders import check_finished, check_one_run, read_summary
from agentgym.evaluation.ledger import Ledger, name_of
from agentgym.evaluation.plans import Plan, make_plan
from agentgym.evaluation.replay.episodes import regrade_trees
from agentgym.evaluation.replay.setting import read_setting
from agentgym.evaluation.replay.training_runs import RegradedStep, regrade_training_run, step_line
from agentgym.evaluation.results import EvalResult, make_result, report, report_averages
from agentgym.evaluation.suite_files import Entry
from agentgym.gym.registry import EnvSource


def regrade(
    run: str | os.PathLike[str],
    *,
    env: EnvSource | None = None,
    env_options: Mapping[str, Any] | None = None,
    models: Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> list[EvalResult] | list[RegradedStep]:
    """Score stored episodes again, under the environment's present reward, into a new folder.

    The agent is not asked again. Its stored actions are taken, so the tools really run.

    Args:
        run: The folder of a finished evaluation or of a training run, which is left as it is.
        env: The mended environment, if the run's id does not find it.
        env_options: Changes to the options that the run stored, such as `data` with mended answers.
        models: Changes to the models that it stored, such as another judge.
        out: A folder that is new or empty. The default is a new one under `runs/`.
        progress: Whether to print the results.

    Returns:
        For an evaluation, a result for each environment, as `evaluate` gives. For a training run, a dict for each
        `step` and `phase`, with its `episodes`, `successes`, `successes_before`, `reward` and `reward_before`.

    Raises:
        ConfigError: An episode takes another course, so the agent might have acted otherwise.
    """
    source = Path(run).expanduser()
    check_one_run(source)
    config = read_config(source)
    path = new_folder("regrade") if out is None else Path(out).expanduser()
    check_unused(path)
    tables = {role: as_table(model) for role, model in (models or {}).items()}
    results: list[EvalResult] | list[RegradedStep]
    if "evaluation" in config:
        results, lines = _regrade_evaluation(source, path, env, env_options or {}, tables)
    else:
        results = regrade_training_run(source, path, env, env_options or {}, tables)
        lines = [*map(step_line, results), f"The trees are in {path}"]
    Console(quiet=not progress, soft_wrap=True).print(Text(printable("\n".join(lines))))
    return results


def _regrade_evaluation(
    source: Path, path: Path, env: EnvSource | None, env_options: Mapping[str, Any], models: Mapping[str, Any]
) -> tuple[list[EvalResult], list[str]]:
    """Returns the results, and the lines that describe them."""
    check_finished(source)
    stored = read_config(source)["evaluation"]
    summary = read_summary(source)
    by_name = stored.get("envs", {stored.get("env"): stored})
    if len(by_name) > 1 and (env or env_options):
        raise ConfigError(f"{source} has several environments, so one cannot be replaced. Mend its code in place.")
    tables = stored.get("models", {}) | dict(models)
    roles = Roles(tables)
    trees = list(read_trees(source))
    plans: dict[str, Plan] = {}
    regraded: dict[str, list[Tree]] = {}
    with roles.in_use():
        for name, own in by_name.items():
            setting = read_setting(source, name)
            setting.factory(env, env_options)  # its error says what to do if the id is not found
            options = {**setting.options, **env_options}
            entry = Entry(name if "envs" in stored else None, env or setting.env, options)
            how_played = {key: own[key] for key in ("split", "limit", "samples", "rollout")}
            plans[name] = make_plan(replace(entry, **how_played))
            regraded[name] = _regrade_plan(plans[name], [tree for tree in trees if name_of(tree) == name])

    configs = {name: plan.config for name, plan in plans.items()}
    config = stored | ({"envs": configs} if "envs" in stored else dict(configs[stored["env"]]))
    config |= {"models": tables} if tables else {}
    digests = {plan.name: plan.digests for plan in plans.values()}
    with RunFolder(path, {"evaluation": config, "regraded_from": str(source)}, digests=digests) as folder:
        return _write(folder, plans, regraded, summary)


def _regrade_plan(plan: Plan, trees: Sequence[Tree]) -> list[Tree]:
    if {tree.task for tree in trees} != set(plan.tasks):
        raise ConfigError(f"{plan.name} now has other tasks than were played. Keep their ids, order and splits.")
    return regrade_trees(trees, plan.make_env, plan.env_info, plan.settings)


def _write(
    folder: RunFolder,
    plans: Mapping[str, Plan],
    trees: Mapping[str, Sequence[Tree]],
    old_summary: Mapping[str, Any],
) -> tuple[list[EvalResult], list[str]]:
    ledger = Ledger(folder, sum(len(plan.tasks) * plan.samples for plan in plans.values()))
    usage = {result["name"]: result["usage"] for result in old_summary.get("results", ()) if "usage" in result}
    results = []
    lines = []
    for name, plan in plans.items():
        for tree in trees[name]:
            for episode in tree.episodes:
                ledger.record(replace(tree, episodes=(episode,)), plan.samples)
        episodes = ledger.lines(plan.name)
        results.append(make_result(plan, episodes))
        if name in usage:
            results[-1]["usage"] = usage[name]
        lines += report(results[-1], episodes)
    wanted_averages = {
        name: AverageSettings.read(average["settings"])
        for name, average in old_summary.get("averages", {}).items()
        if "settings" in average  # an earlier release did not store them
    }
    averages = take_averages(wanted_averages, results)
    lines += report_averages(wanted_averages, averages)
    ledger.finish(results, averages)
    return results, [*lines, f"The summary and trees are in {folder.path}"]
