"""`agentgym view` and `agentgym export`."""

import typer

app = typer.Typer()
