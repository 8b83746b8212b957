"""`agentgym eval`, `agentgym compare` and `agentgym chat`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

import agentgym
from agentgym.base.errors import ConfigError
from agentgym.base.options import nest
from agentgym.base.terminal import printable
from agentgym.cli.arguments import ModelsOption, keywords, model_tables, using_models
from agentgym.rollout.settings import RolloutSettings

app = typer.Typer()


@app.command("eval")
def evaluate(
    env: Annotated[
        str,
        typer.Argument(
            metavar="ENV|SUITE",
            help=(
                "An id, module:Id or file.py:Id; or smoke, games, code, search, household, swe, math, tau2, bfcl "
                "or a TOML file."
            ),
        ),
    ],
    agent: Annotated[
        str,
        typer.Option(
            help=(
                "oracle, random, a model's name or folder, or a base URL with --model. "
                "Add /responses to the URL for the Responses API."
            )
        ),
    ],
    settings: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Options for the environment, or rollout.KEY and model.KEY."),
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="The endpoint's name for the model. The key is read from $OPENAI_API_KEY.")
    ] = None,
    data: Annotated[
        str | None, typer.Option(help="The environment's task file or folder, or the folder of a suite's data.")
    ] = None,
    split: Annotated[
        str | None, typer.Option(help="all, heldout or train. By default all with --data, else heldout.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Only this many tasks, from the first.")] = None,
    samples: Annotated[int | None, typer.Option(min=1, help="Episodes for each task. By default 1.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="The seed from which every episode's seed is derived.")] = 0,
    out: Annotated[Path | None, typer.Option(help="A new folder for the results. By default one under runs/.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the evaluation in --out.")] = False,
    models: ModelsOption = None,
    prices: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ROLE.KEY=PRICE",
            help="The price of a million tokens. ROLE is policy or a model's role. KEY is input, cached or output.",
        ),
    ] = None,
) -> None:
    """Measure an agent's success on an environment or a suite."""
    flags: dict[str, Any] = {"model": model, "split": split, "limit": limit, "samples": samples, "seed": seed}
    tables = _tables(keywords(settings, "agent", "out", *flags))
    _refuse_both("--agent", agent, "model.name", tables["model"].get("name"))
    _refuse_both("--model", model, "model.model", tables["model"].get("model"))
    _refuse_both("--data", data, "data", tables["env"].get("data"))
    RolloutSettings.read(tables["rollout"])  # so that a stray key cannot be taken for one of the flags
    results = agentgym.evaluate(
        env,
        _agent_table({"name": agent} | tables["model"]),
        data=data,
        out=out,
        resume=resume,
        env_options=tables["env"],
        models=model_tables(models),
        prices=nest(keywords(prices)),
        **flags,
        **tables["rollout"],
    )
    raise typer.Exit(int(any(result["success_rate"] is None for result in results)))


def _refuse_both(name: str, value: object, other_name: str, other_value: object) -> None:
    """Refuse two different values for a setting that has two spellings."""
    if value is not None and other_value is not None and value != other_value:
        raise ConfigError(f"{name} and {other_name} set the same thing, to {value} and {other_value}. Keep one.")


def _agent_table(settings: dict[str, Any]) -> dict[str, Any]:
    """The agent's table from its dotted keys. Only `extra_body` has further tables inside it."""
    table = nest(settings, max_splits=1)
    if isinstance(table.get("extra_body"), dict):
        table["extra_body"] = nest(table["extra_body"])
    return table


def _tables(settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The settings by table. A key that names no table is an option of the environment."""
    prefixes = ("env.", "rollout.", "model.")
    prefixed = {}
    for key, value in settings.items():
        if key.startswith("models."):
            raise ConfigError(f"{key} is a key of a recipe. Here, write --models {key.removeprefix('models.')}=VALUE.")
        if key.startswith(prefixes):
            prefixed[key] = value
        else:
            _refuse_both(key, value, f"env.{key}", settings.get(f"env.{key}"))
            prefixed[f"env.{key}"] = value
    return {"env": {}, "rollout": {}, "model": {}} | nest(prefixed, max_splits=1)


@app.command()
def explain(
    run: Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a training run or an evaluation.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Say what is wrong with a run, and sort its failures by cause."""
    from agentgym.evaluation.explain import examine

    explanation = examine(run.expanduser())
    print(json.dumps(explanation.findings) if as_json else printable("\n".join(explanation.lines())))


@app.command()
def blame(
    run: Annotated[Path, typer.Argument(metavar="DIR", help="The folder of an evaluation or a training run.")],
    agent: Annotated[str, typer.Option(help="Who plays on: oracle, a model's name or folder, or a base URL.")],
    settings: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the run's options, or rollout.KEY and model.KEY."),
    ] = None,
    task: Annotated[str | None, typer.Option(help="A task's id. By default every failed episode is examined.")] = None,
    sample: Annotated[int, typer.Option(min=0, help="The episode's place in the task's tree.")] = 0,
    samples: Annotated[int, typer.Option(min=2, help="The most episodes from before one turn.")] = 16,
    name: Annotated[str | None, typer.Option(help="The environment's name in a suite.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Without --task, only this many episodes.")] = None,
    env: Annotated[str | None, typer.Option(help="The environment's file, if its id does not find it.")] = None,
    model: Annotated[str | None, typer.Option(help="The endpoint's name for the model.")] = None,
    out: Annotated[Path | None, typer.Option(help="A new folder for the branches. By default one under runs/.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    models: ModelsOption = None,
) -> None:
    """Find the turn that lost an episode, by letting an agent play on from before its turns."""
    flags: dict[str, Any] = {"sample": sample, "samples": samples, "name": name, "limit": limit, "env": env, "out": out}
    tables = _tables(keywords(settings, "agent", "task", "model", *flags))
    RolloutSettings.read(tables["rollout"])  # so that a stray key cannot be taken for one of the flags
    player = _agent_table({"name": agent} | ({"model": model} if model else {}) | tables["model"])
    options: dict[str, Any] = {"env_options": tables["env"], "models": model_tables(models), "progress": not as_json}
    found = agentgym.blame(run, task, player, **flags, **options, **tables["rollout"])
    if as_json:
        print(json.dumps(found))


@app.command()
def regrade(
    run: Annotated[
        Path, typer.Argument(metavar="DIR", help="The folder of a finished evaluation, or of a training run.")
    ],
    options: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the environment's options.")
    ] = None,
    env: Annotated[str | None, typer.Option(help="The environment's file, if its id does not find it.")] = None,
    out: Annotated[Path | None, typer.Option(help="A new folder for the result. By default one under runs/.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    models: ModelsOption = None,
) -> None:
    """Score stored episodes again, under a mended reward."""
    given: dict[str, Any] = {"env_options": keywords(options, "env", "out"), "models": model_tables(models)}
    results = agentgym.regrade(run, env=env, out=out, progress=not as_json, **given)
    if as_json:
        print(json.dumps(results))


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Evaluations, training runs or sweeps.")],
    out: Annotated[Path | None, typer.Option(help="A .txt, .md, .csv, .png, .svg or .pdf file to write.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Make one table of many runs, with intervals and paired differences."""
    from agentgym.evaluation.report.formats import as_text

    rows = agentgym.report(*runs, out=out)
    print(json.dumps(rows) if as_json else as_text(rows).rstrip())


@app.command()
def compare(
    a: Annotated[Path, typer.Argument(help="The folder of an evaluation.")],
    b: Annotated[Path, typer.Argument(help="The folder of another, of the same tasks.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Give B's success rate minus A's, paired by task, with its 95% interval."""
    from agentgym.evaluation.compare import report as lines_of

    results = agentgym.compare(a, b)
    if as_json:
        print(json.dumps(results))
    else:
        print(printable("\n".join(line for result in results for line in lines_of(result))))
    raise typer.Exit(int(any(result["difference"] is None for result in results)))


@app.command()
def chat(
    model: Annotated[str, typer.Argument(help="A model's name or folder, or a base URL with model.model=NAME.")],
    env: Annotated[str, typer.Option(help="The environment whose tools it has: an id, module:Id or file.py:Id.")],
    settings: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Options for the environment, or rollout.KEY and model.KEY."),
    ] = None,
    task: Annotated[
        str | None, typer.Option(help="The id of the task whose state the tools start in. By default the seed picks.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="The seed of the environment's reset and of the model's draws.")] = 0,
    models: ModelsOption = None,
) -> None:
    """Type tasks to a model, which does them with an environment's tools."""
    from agentgym.evaluation.env_options import with_tables
    from agentgym.rollout.terminal.conversation import converse

    tables = _tables(keywords(settings, "env", "task", "seed"))
    _refuse_both("MODEL", model, "model.name", tables["model"].get("name"))
    agent = _agent_table({"name": model} | tables["model"])
    options = with_tables(env, tables["env"])
    with using_models(models):
        converse(agent, env, seed=seed, task=task, env_options=options, rollout=tables["rollout"])
