"""`agentgym.evaluate`: play an environment or a suite with the training collector, and write what happened."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from agentgym.agents.loading import AgentSource, LoadedAgent, agent_table, load_agent
from agentgym.agents.roles.roles import Roles
from agentgym.agents.roles.settings import as_table
from agentgym.base.concurrency import gather
from agentgym.base.errors import ConfigError
from agentgym.base.options import nest
from agentgym.base.terminal import printable
from agentgym.core.run_folder import (
    ResumeRules,
    RunFolder,
    check_folder,
    check_unused,
    holds_run,
    new_folder,
    read_config,
)
from agentgym.core.tasks import Data
from agentgym.core.tree import Episode, Tree
from agentgym.evaluation.averages import AverageSettings, take_averages
from agentgym.evaluation.costs import Meter, read_prices
from agentgym.evaluation.ledger import Ledger, was_played_in_compact_format
from agentgym.evaluation.plans import Plan, check_same_tasks, make_plan
from agentgym.evaluation.results import EvalResult, make_result, report, report_averages
from agentgym.evaluation.suite_files import Entry, find_suite, read_averages, read_suite
from agentgym.findings.watching import EvaluationWatcher
from agentgym.gym.registry import EnvSource
from agentgym.models.served.apis import CHAT
from agentgym.models.served.endpoint import Endpoint, is_url
from agentgym.rollout.collector import Collector
from agentgym.rollout.scaffolds import refuse_scaffold_as_agent
from agentgym.rollout.settings import RolloutSettings
from agentgym.seams import Runner

_log = logging.getLogger("agentgym")

# These may change on resuming, since they affect how an evaluation gets its results and not what it measures.
_FREE_FOR_AGENT = ("api_key_env", "timeout", "retries", "device", "max_batch", "cache_tokens")
_FREE_FOR_ROLLOUT = ("concurrency", "retries")


def evaluate(
    env: EnvSource | os.PathLike[str],
    agent: AgentSource,
    *,
    model: str | None = None,
    data: Data | None = None,
    split: str | None = None,
    limit: int | None = None,
    samples: int | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    env_options: Mapping[str, Any] | None = None,
    models: Mapping[str, Any] | None = None,
    prices: Mapping[str, Mapping[str, float]] | None = None,
    progress: bool = True,
    **rollout: Any,
) -> list[EvalResult]:
    """Measure an agent on an environment or a suite, and write the results and trees to a folder.

    Args:
        env: An environment's id, a function that makes an environment, or a suite's name or TOML file.
        agent: Any agent that `agentgym.collect` takes, or an endpoint's base URL. A URL that ends in /responses is
            called through the Responses API.
        model: The endpoint's name for the model.
        data: The environment's tasks. For a suite, this is the folder of its local copies.
        split: "all", "heldout" or "train". The default is "heldout", or "all" if `data` is given or no task is
            held out.
        limit: How many tasks to play, from the first. In a mix they are spread evenly over the parts.
        samples: The number of episodes for each task, by default 1. The temperature defaults to 0 for one sample,
            and to 1 for more.
        seed: The seed from which every episode's seeds are derived.
        out: A folder that is new or empty. The default is a new one under `runs/`.
        resume: Whether to go on with the evaluation in `out`, if there is one. Episodes that were errors are played
            again.
        env_options: Keywords for the environment. For a suite, `NAME.KEY` sets an option of one environment, and
            `NAME` as False leaves that environment out.
        models: The models that the environments ask for by role, as in a recipe's `models`.
        prices: What a million tokens cost, by role, as in `{"policy": {"input": 2, "cached": 0.5, "output": 8}}`.
            The agent's role is "policy".
        progress: Whether to print progress and results.
        **rollout: Keys of a recipe's `rollout` table, such as `max_turn_tokens`, `context` or `scaffold`.

    Returns:
        A result for each environment, as in the `summary.json` that is written.
    """
    if resume and out is None:
        raise ConfigError("--resume needs the folder to go on with. Add --out DIR.")
    path = new_folder("eval") if out is None else Path(out).expanduser()
    if not resume:
        check_unused(path)
    price_list = read_prices(prices or {})
    refuse_scaffold_as_agent(agent)
    source = _stored_agent(agent, model)
    if resume and holds_run(path):
        source = _with_first_extra_body(source, path)
    options = dict(env_options or {})
    suite = find_suite(env)
    if suite:
        entries = read_suite(suite, data, options)
    else:
        if data is not None:
            options["data"] = data
        entries = [Entry(None, os.fspath(env) if isinstance(env, os.PathLike) else env, options)]
    asked = {"split": split, "limit": limit, "samples": samples}
    given: dict[str, Any] = {key: value for key, value in asked.items() if value is not None}
    roles = Roles(models or {})
    with roles.in_use():
        plans = [make_plan(replace(entry, **given, rollout=entry.rollout | rollout)) for entry in entries]

    table: Mapping[str, Any]
    if suite:
        table = {"suite": suite.stem, "envs": {plan.name: plan.config for plan in plans}}
        rules = _resume_rules([f"envs.{plan.name}." for plan in plans])
    else:
        table = plans[0].config
        rules = _resume_rules([""])
    config = {"evaluation": {**table, "agent": source, "seed": seed}}
    if models:
        config["evaluation"]["models"] = {role: as_table(given) for role, given in models.items()}
        free = [f"models.{role}.{key}" for role in models for key in _FREE_FOR_AGENT]
        rules = replace(rules, may_change=[*rules.may_change, *free])
    if check_folder(path, config, resume, rules):
        check_same_tasks(path, plans)
        if isinstance(source, dict) and was_played_in_compact_format(path):
            source = source | {"tool_format": "compact"}  # "auto" may have learnt the model's own format since
    loaded = load_agent(source)
    roles.load()
    console = Console(quiet=not progress, soft_wrap=True)
    digests = {plan.name: plan.digests for plan in plans}
    with RunFolder(path, config, resume, rules, digests) as folder, roles.in_use():
        meter = Meter(folder, roles, price_list, [plan.name for plan in plans])
        results = _play_plans(plans, read_averages(suite) if suite else {}, loaded, folder, meter, seed, console)
    meter.warn_of_unused_prices()
    for role in models or ():
        if role not in meter.seen and not folder.resumed:
            _log.warning('The model "%s" was never asked anything. An environment\'s option must name its role.', role)
    again = ". To play the errors again, add --resume" if any(result["errors"] for result in results) else ""
    _print(console, f"The summary and trees are in {path}{again}")
    return results


def _stored_agent(agent: AgentSource, model: str | None) -> AgentSource:
    """The agent in the one form that is stored. A URL is checked first, so that no message can quote a key in it."""
    if callable(agent):
        if model is not None:
            raise ConfigError("model goes with an endpoint's base URL, and the agent is a function. Leave it out.")
        return agent
    table = dict(agent_table(agent))
    if model is not None:
        table["model"] = model
    if is_url(table.get("name")):
        endpoint = Endpoint(table)
        table |= {"name": endpoint.url, "api": endpoint.api.name}
        if endpoint.api is CHAT:
            del table["api"]  # as in evaluations that were stored before there was a choice
    return table


def _with_first_extra_body(agent: AgentSource, path: Path) -> AgentSource:
    """The command used to leave the dots in a field's name. All of an evaluation's requests must be alike."""
    stored = read_config(path).get("evaluation", {}).get("agent")
    if not (isinstance(agent, dict) and isinstance(stored, dict)):
        return agent
    first = stored.get("extra_body", {})
    dotted = [name for name in first if "." in name]
    if not dotted or nest(first) != agent.get("extra_body"):
        return agent
    _log.warning(
        "%s began by sending %s with the dots in the field's name, and goes on so. The server has probably ignored "
        "that. To send it as a table, choose another --out.",
        path,
        ", ".join(dotted),
    )
    return agent | {"extra_body": first}


def _resume_rules(prefixes: Sequence[str]) -> ResumeRules:
    """Each environment has settings of its own, whose dotted keys begin with one of `prefixes`."""
    may_change = [f"agent.{key}" for key in _FREE_FOR_AGENT]
    defaults: dict[str, Any] = {}
    for prefix in prefixes:
        may_change.append(f"{prefix}task_digest")  # `check_same_tasks` can say more of a change in it
        may_change += [f"{prefix}rollout.{key}" for key in _FREE_FOR_ROLLOUT]
        defaults |= {f"{prefix}rollout.{key}": value for key, value in RolloutSettings.defaults().items()}
    return ResumeRules(may_change, defaults)


def _play_plans(
    plans: Sequence[Plan],
    wanted_averages: Mapping[str, AverageSettings],
    loaded: LoadedAgent,
    folder: RunFolder,
    meter: Meter,
    seed: int,
    console: Console,
) -> list[EvalResult]:
    total = sum(len(plan.tasks) * plan.samples for plan in plans)
    ledger = Ledger(folder, total)
    if len(ledger):
        _print(console, f"Resuming with {len(ledger)} of {total} episodes done")
    results = []
    try:
        for plan in plans:
            _play(plan, loaded, ledger, meter, seed, console)
            episodes = ledger.lines(plan.name)
            result = make_result(plan, episodes)
            if usage := meter.usage(plan.name, episodes):
                result["usage"] = usage
            results.append(result)
            _print(console, "\n".join(report(result, episodes)))
    except (ConfigError, KeyboardInterrupt):
        if len(ledger):
            _print(console, f"Stopped. To go on, run it again with --out {folder.path} --resume")
        else:
            folder.give_up()
        raise
    averages = take_averages(wanted_averages, results)
    for line in report_averages(wanted_averages, averages):
        _print(console, line)
    ledger.finish(results, averages)
    return results


def _play(plan: Plan, loaded: LoadedAgent, ledger: Ledger, meter: Meter, seed: int, console: Console) -> None:
    async def play_due_samples(runner: Runner) -> list[Episode]:
        due = ledger.due(plan.name, runner.task, plan.samples)
        return await gather([runner.run(str(sample), subtree=sample) for sample in due])

    def record(alone: Tree) -> None:
        ledger.record(alone, plan.samples)
        meter.record(plan.name)
        watcher.count(alone)
        status.update(Text(f"{plan.name}: {len(ledger)} of {ledger.total} episodes done"))

    watcher = EvaluationWatcher(lambda finding: _print(console, f"{plan.name}: {finding}"))
    settings = plan.settings
    agent = loaded.make(settings.temperature, settings.stop, settings.max_context_tokens)
    collector = Collector(plan.make_env, agent, play_due_samples, settings, plan.env_info, on_episode=record)
    tasks = [task for task in plan.tasks if not ledger.is_done(plan.name, task)]
    with console.status(Text(f"Playing {plan.name}")) as status:
        try:
            if plan.learns:
                loaded.run(collector.play_rounds(plan.tasks, plan.samples, seed, ledger.played(plan.name)))
            else:
                loaded.run(collector.play_all(tasks, seed=seed))
        finally:
            if len(ledger):  # otherwise the folder is given up
                meter.record(plan.name)
    watcher.judge()


def _print(console: Console, text: str) -> None:
    console.print(Text(printable(text)))
