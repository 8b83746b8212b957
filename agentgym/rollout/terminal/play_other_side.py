"""`agentgym play --agent`: a model is the agent, and the person at the terminal is its user or its opponent."""

import contextlib
import random
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.text import Text

from agentgym.agents.loading import AgentSource
from agentgym.base.errors import ConfigError, InfrastructureError
from agentgym.base.terminal import printable
from agentgym.chat.formats.compact import describe_tools, parse_compact
from agentgym.core.messages import Message, Schema
from agentgym.gym.env import Env, tasks_of
from agentgym.gym.players.multiplayer import MultiplayerEnv
from agentgym.gym.players.user import STOP
from agentgym.gym.registry import EnvSource, env_factory
from agentgym.gym.wrappers import innermost
from agentgym.rollout.collect import collect
from agentgym.rollout.terminal.transcript import message_text, spoken_line, verdict

_A_WEEK = 7 * 24 * 3600.0


class _Person:
    """Stands in for a model. What it is told as "user" comes from the agent."""

    __name__ = "person"

    def __init__(self, console: Console) -> None:
        self._console = console
        self._shown = 0

    def __call__(self, messages: Sequence[Message], tools: Sequence[Schema]) -> Message:
        if tools and not self._shown:
            self._console.print(spoken_line("system", describe_tools(tools)))
        for message in messages[self._shown :]:
            role = {"user": "assistant", "assistant": "you"}.get(message.role, message.role)
            self._console.print(spoken_line(role, message_text(message)))
        self._shown = len(messages) + 1
        line = ""
        while not line:
            try:
                line = input("   you  ").strip()
            except EOFError:
                line = "/quit"
        content, calls = parse_compact(line, tools) if tools else (line, [])
        return Message("assistant", STOP if line == "/quit" else content, calls)


def play_other_side(
    env: EnvSource, agent: AgentSource, seed: int | None, task: str | int | None, options: Mapping[str, Any]
) -> bool:
    """Play one episode, and return whether the agent succeeded."""
    console = Console(highlight=False, soft_wrap=True)
    side = "opponent" if _is_a_game(env, options) else "user"
    if side in options:
        raise ConfigError(f"With --agent you are the {side} yourself. Leave out {side}=...")
    options = {**options, side: _Person(console)}
    seed = random.SystemRandom().randrange(2**32) if seed is None else seed
    with contextlib.closing(_make(env, options)) as made:
        tasks = tasks_of(made)
        chosen = random.Random(seed).choice(tasks) if task is None else tasks.by_id(task)
    console.print(Text(f"Task {printable(chosen.id)}. You are the {side}. /quit or Ctrl-D ends it.", "dim"))
    limits: dict[str, Any] = {"episode_timeout": _A_WEEK, "max_turns": 1000, "max_context_tokens": 2**20, "retries": 0}
    [tree] = collect(env, agent, tasks=[chosen], seed=seed, env_options=options, temperature=0.0, **limits)
    [episode] = tree.episodes
    if episode.error is not None:
        raise InfrastructureError(episode.error)
    if side == "opponent" and episode.turns and (last := episode.turns[-1].observation):
        for message in last.messages:
            console.print(spoken_line(message.role, f"[to the agent] {message.text}"))
    console.print(Text.assemble("The agent's result: ", verdict(episode.success, episode.reward, episode.ending)))
    return episode.success


def _make(env: EnvSource, options: dict[str, Any]) -> Env:
    try:
        return env_factory(env, options)()
    except ConfigError as error:
        if 'has no option "user"' in str(error):
            raise ConfigError(f"{env} has no user or opponent for you to play. Leave out --agent.") from None
        raise


def _is_a_game(env: EnvSource, options: Mapping[str, Any]) -> bool:
    with contextlib.suppress(ConfigError), contextlib.closing(env_factory(env, dict(options))()) as made:
        return isinstance(innermost(made), MultiplayerEnv)
    return False  # it may be waiting for its user
