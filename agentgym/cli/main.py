"""Each command is a thin layer over the public function of the same name."""

import dataclasses
import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

import agentgym
from agentgym.base.errors import ConfigError
from agentgym.base.terminal import printable
from agentgym.cli import evaluation, serving, viewing
from agentgym.cli.arguments import (
    Commands,
    EnvArgument,
    EnvOptions,
    ModelsOption,
    env_keywords,
    grid_of,
    keywords,
    model_tables,
    using_models,
)
from agentgym.cli.failures import reporting_failures
from agentgym.gym.registry import newest_version

app = typer.Typer(
    cls=Commands,
    help="Register tool environments and train and evaluate agents on them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _commands in (evaluation, viewing, serving):
    app.add_typer(_commands.app)


def _show_version(asked: bool) -> None:
    if asked:
        print(agentgym.__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


@app.command()
def init(
    name: Annotated[
        str, typer.Argument(help="The project's folder, which gives it its name. It may be a path, or a dot.")
    ],
    template: Annotated[str, typer.Option(help="tools, sql, conversation or sandbox.")] = "tools",
) -> None:
    """Start a project: a package with an environment, tasks, a recipe, a suite and tests."""
    from agentgym.projects.writing import write_project

    if not name:  # as from a shell variable that is not set. Path would take it for the working folder.
        raise ConfigError('The name is empty. Give one, or "." for the working folder.')
    try:
        folder = Path(name).expanduser()
    except RuntimeError:
        raise ConfigError(f"There is no home folder {Path(name).parts[0]}. Write the path in full.") from None
    names = write_project(folder, template)
    print(printable(f"Wrote the package {names.module}, with the environment {names.env}-v0. Try it:\n"))
    if not folder.samefile("."):
        print(printable(f"  cd {shlex.quote(str(folder))}"))
    print(f"  agentgym check {names.module}:{names.env}-v0\n\nIts README.md has the next commands.")


@app.command("list")
def list_envs(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List the environments, and what each needs."""
    envs = agentgym.list_envs()
    if as_json:
        print(json.dumps(envs))
        return
    width = max(len(env["id"]) for env in envs)
    for env in envs:
        notes = [f"needs {', '.join(env['needs'])}"] if env["needs"] else []
        newest = newest_version(env["id"])
        if newest != env["id"]:
            notes.append(f"(newest version: {newest})")
        print(printable(f"{env['id']:{width}}  {' '.join(notes)}".rstrip()))


@app.command()
def methods(
    words: Annotated[
        list[str] | None, typer.Argument(metavar="[WORD]...", help="Only methods with these words.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List or search the training methods, with the source and provenance of each."""
    from agentgym.plugins.catalogue import list_methods

    found = list_methods(" ".join(words or ()))
    if as_json:
        print(json.dumps(found))
        return
    for method in found:
        ways = [f"preset={method['preset']}"] if method["preset"] else []
        ways += [f"a plug-in for {method['seam']}"] if method["seam"] else []
        ways += [f"with {method['uses']}"] if method["uses"] else []
        print(f"{method['name']} ({', '.join(ways)})\n    {method['summary']}")
        print(f"    Source: {method['source']}. Provenance: {method['provenance']}.")
    if not found:
        print("No method has all of those words. Try fewer.")


@app.command()
def check(
    env: EnvArgument,
    options: EnvOptions = None,
    episodes: Annotated[int, typer.Option(min=1, help="Seeds to try. The whole check grows in proportion.")] = 5,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    models: ModelsOption = None,
) -> None:
    """Test an environment against the contract, and attack its reward with cheap strategies."""
    with using_models(models):
        report = agentgym.check(env, episodes=episodes, **env_keywords(env, options, "episodes"))
    if strict:
        report = dataclasses.replace(report, strict=True)  # the environment may have an option named "strict"
    print(report)
    raise typer.Exit(0 if report.passed else 1)


@app.command()
def play(
    env: EnvArgument,
    options: EnvOptions = None,
    seed: Annotated[int | None, typer.Option(min=0, help="By default a new one each time.")] = None,
    task: Annotated[str | None, typer.Option(help="A task's id. By default the seed picks one.")] = None,
    agent: Annotated[
        str | None, typer.Option(help="A model or a role to be the agent. You then play its user or its opponent.")
    ] = None,
    models: ModelsOption = None,
) -> None:
    """Play an episode yourself."""
    given = env_keywords(env, options, "seed", "task")
    if agent is not None:
        given["agent"] = model_tables(models).get(agent, agent)
    with using_models(models):
        agentgym.play(env, seed=seed, task=task, **given)


@app.command()
def train(
    recipe: Annotated[str, typer.Argument(help="quickstart, or a TOML file.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the recipe, such as steps=20.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A new folder for the run. By default one under runs/.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the last checkpoint in --out.")] = False,
) -> None:
    """Train a model by a recipe."""
    agentgym.train(recipe, keywords(overrides, "out"), out=out, resume=resume)


@app.command()
def sweep(
    recipe: Annotated[str, typer.Argument(help="quickstart, or a TOML file.")],
    grid: Annotated[list[str], typer.Argument(metavar="KEY=VALUE,VALUE...", help="Such as seed=0,1,2 steps=20.")],
    out: Annotated[Path | None, typer.Option(help="A new folder for the runs. By default one under runs/.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the runs in --out.")] = False,
) -> None:
    """Train once for each combination of values."""
    agentgym.sweep(recipe, grid_of(grid), out=out, resume=resume)


@app.command()
def merge(
    adapter: Annotated[
        str, typer.Argument(help="An adapter's folder or Hugging Face name, or a run that trained one.")
    ],
    out: Annotated[Path, typer.Option(help="A new folder for the model.")],
    precision: Annotated[str, typer.Option(help="float32, or bfloat16 for half the size.")] = "float32",
) -> None:
    """Fold a LoRA adapter into its base, and save an ordinary model."""
    print(printable(f"The merged model is in {agentgym.merge(adapter, out, precision=precision)}"))


@app.command()
def doctor() -> None:
    """Report what works on this machine, and what to install for the rest."""
    for part in agentgym.doctor():
        works = "yes" if part["works"] else "no"
        print(f"{works:5}{part['name']:12}{printable(part['detail'])}")


def main() -> None:
    """Run the command."""
    with reporting_failures():
        app(prog_name="agentgym")
