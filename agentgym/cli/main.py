"""Each command is a thin layer over the public function of the same name."""

import io
import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import agentgym
from agentgym.core.errors import AgentGymError, ConfigError
from agentgym.core.options import parse_assignments
from agentgym.rollout.settings import RolloutSettings
from agentgym.rollout.transcript import printable

app = typer.Typer(
    help="Register tool environments and train and evaluate agents on them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

EnvArgument = Annotated[str, typer.Argument(metavar="ENV", help="An id, module:Id or path/to/file.py:Id.")]
EnvOptions = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Options for the environment.")]


def _show_version(asked: bool) -> None:
    if asked:
        print(agentgym.__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def _keywords(words: list[str] | None, *flags: str) -> dict[str, Any]:
    keywords = parse_assignments(words or ())
    for flag in flags:
        if flag in keywords:
            raise ConfigError(f"{flag} is an option of the command. Write --{flag} {keywords[flag]}.")
    return keywords


@app.command("list")
def list_envs(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List the environments, and what each needs."""
    envs = agentgym.list_envs()
    if as_json:
        print(json.dumps(envs))
        return
    width = max(len(env["id"]) for env in envs)
    for env in envs:
        print(f"{env['id']:{width}}  needs {', '.join(env['needs'])}" if env["needs"] else env["id"])


@app.command()
def check(
    env: EnvArgument,
    options: EnvOptions = None,
    episodes: Annotated[int, typer.Option(min=1, help="Seeds to try.")] = 5,
) -> None:
    """Test an environment's API, seeding, fork, oracle and clean-up."""
    report = agentgym.check(env, episodes=episodes, **_keywords(options, "episodes"))
    print(printable(str(report)))
    raise typer.Exit(0 if report.passed else 1)


@app.command()
def play(
    env: EnvArgument,
    options: EnvOptions = None,
    seed: Annotated[int | None, typer.Option(min=0, help="By default a new one each time.")] = None,
    task: Annotated[str | None, typer.Option(help="A task's id. By default the seed picks one.")] = None,
) -> None:
    """Play an episode yourself."""
    agentgym.play(env, seed=seed, task=task, **_keywords(options, "seed", "task"))


@app.command()
def train(
    recipe: Annotated[str, typer.Argument(help="quickstart, or a TOML file.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the recipe, such as steps=20.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A new folder for the run. By default one under runs/.")] = None,
) -> None:
    """Train a model by a recipe."""
    agentgym.train(recipe, _keywords(overrides, "out"), out=out)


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
    for key, value in _keywords(settings, "agent", "split", "limit", "samples", "seed", "out").items():
        table, _, name = key.partition(".") if key.partition(".")[0] in tables and "." in key else ("env", "", key)
        tables[table][name] = value
    flags: dict[str, Any] = {"data": data, "split": split, "limit": limit, "samples": samples, "seed": seed, "out": out}
    RolloutSettings.read(tables["rollout"])  # so that a stray key cannot be taken for one of the flags
    [result] = agentgym.evaluate(env, tables["model"], env_options=tables["env"], **flags, **tables["rollout"])
    raise typer.Exit(int(result["success_rate"] is None))


@app.command()
def doctor() -> None:
    """Report what works on this machine, and what to install for the rest."""
    for part in agentgym.doctor():
        print(f"{'yes' if part['works'] else 'no':5}{part['name']:12}{printable(part['detail'])}")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what the terminal cannot encode
    try:
        app(prog_name="agentgym")
    except AgentGymError as error:
        if os.environ.get("AGENTGYM_TRACEBACK"):
            raise
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
