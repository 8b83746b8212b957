"""`agentgym eval` and `agentgym compare`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import agentgym
from agentgym.cli.arguments import EnvArgument, keywords
from agentgym.rollout.settings import RolloutSettings

app = typer.Typer()


@app.command("eval")
def evaluate(
    env: EnvArgument,
    agent: Annotated[str, typer.Option(help="oracle, random, or a model's name or folder.")],
    settings: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Options for the environment, or rollout.KEY and model.KEY."),
    ] = None,
    data: Annotated[str | None, typer.Option(help="The environment's task file or folder.")] = None,
    split: Annotated[
        str | None, typer.Option(help="all, heldout or train. By default all with --data, else heldout.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Only this many tasks, from the first.")] = None,
    samples: Annotated[int, typer.Option(min=1, help="Episodes for each task.")] = 1,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    out: Annotated[Path | None, typer.Option(help="A new folder for the results. By default one under runs/.")] = None,
) -> None:
    """Measure an agent's success on an environment's tasks."""
    tables: dict[str, dict[str, Any]] = {"env": {}, "rollout": {}, "model": {"name": agent}}
    for key, value in keywords(settings, "agent", "split", "limit", "samples", "seed", "out").items():
        table, _, name = key.partition(".") if key.partition(".")[0] in tables and "." in key else ("env", "", key)
        tables[table][name] = value
    flags: dict[str, Any] = {"data": data, "split": split, "limit": limit, "samples": samples, "seed": seed, "out": out}
    RolloutSettings.read(tables["rollout"])  # so that a stray key cannot be taken for one of the flags
    [result] = agentgym.evaluate(env, tables["model"], env_options=tables["env"], **flags, **tables["rollout"])
    raise typer.Exit(int(result["success_rate"] is None))
