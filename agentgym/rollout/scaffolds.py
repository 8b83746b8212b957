"""Loads the plug-in of `rollout.scaffold`, which makes an agent out of a model."""

from pathlib import Path

from agentgym.agents.loading import AgentSource, agent_table
from agentgym.agents.roles.finding import check_roles
from agentgym.base.errors import ConfigError
from agentgym.methods import BUILT_IN
from agentgym.plugins.loading import load_plugin
from agentgym.rollout.settings import RolloutSettings
from agentgym.seams import Plugin, Scaffold


def load_scaffold(settings: RolloutSettings) -> Plugin[Scaffold] | None:
    if settings.scaffold is None:
        return None
    plugin = load_plugin("scaffold", settings.scaffold, "rollout.scaffold")
    if plugin.needs.state or plugin.needs.check_recipe:
        raise ConfigError("rollout.scaffold: a scaffold can have no saved state and no check. Remove those needs.")
    return plugin


def check_scaffold(settings: RolloutSettings, rounds: int | None = None) -> bool:
    """Refuse a wrong name, option or role before a model loads, and return whether the scaffold learns.

    Args:
        rounds: How often each task can be played, one round after another. It is None if there can be no rounds.
    """
    scaffold = load_scaffold(settings)
    if scaffold is None:
        return False
    check_roles(scaffold.call)
    if scaffold.needs.observe is None:
        return False
    if rounds is None:
        raise ConfigError(
            f'The scaffold "{scaffold.name}" learns from round to round, which only an evaluation, or collect with '
            'the sampler "chain", can play. Use one of those, or remove rollout.scaffold.'
        )
    if rounds < 2:
        raise ConfigError(
            f'The scaffold "{scaffold.name}" learns from a task\'s earlier samples, and each task has one. '
            "Raise the number of samples, as with --samples 10."
        )
    return True


def refuse_scaffold_as_agent(agent: AgentSource) -> None:
    name = "" if callable(agent) else str(agent_table(agent).get("name"))
    scaffold = name.replace("-", "_")
    if scaffold in BUILT_IN["scaffold"] and not Path(name).exists():
        raise ConfigError(
            f'"{name}" is a scaffold, which needs a model under it. Name the model as the agent, and add '
            f'rollout.scaffold={scaffold} to the command, or scaffold="{scaffold}" in Python.'
        )
