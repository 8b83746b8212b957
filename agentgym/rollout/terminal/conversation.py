"""`agentgym chat`: the person at the terminal sets the tasks, and a model does them with an environment's tools."""

import contextlib
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.text import Text

from agentgym.agents.agent import Agent
from agentgym.agents.loading import AgentSource, load_agent
from agentgym.base.errors import ConfigError
from agentgym.base.seeds import derive_seed
from agentgym.base.terminal import printable
from agentgym.core.messages import Message
from agentgym.core.observations import shorten
from agentgym.gym.env import Env
from agentgym.gym.registry import EnvSource, env_factory
from agentgym.gym.steps import read_request, read_step
from agentgym.models.served.endpoint import ContextFull
from agentgym.rollout.settings import RolloutSettings
from agentgym.rollout.terminal.transcript import message_text, spoken_line

_HELP = "Type a task. Each starts a new episode, and is not graded. /quit or Ctrl-D leaves."
_SHOWN_CHARS = 2000
_CONTEXT_FULL = "The context is full. Raise rollout.max_context_tokens, if the model allows it."


def converse(
    source: AgentSource,
    env: EnvSource,
    *,
    seed: int,
    task: str | None,
    env_options: Mapping[str, Any],
    rollout: Mapping[str, Any],
) -> None:
    """Read tasks from standard input until it ends. The environment is reset to `task` for each, for its state."""
    settings = RolloutSettings.read({"temperature": 0.0, **rollout})
    if settings.context:
        raise ConfigError("chat shows the model its whole episode, so rollout.context would have no effect. Remove it.")
    if settings.scaffold:
        raise ConfigError("chat talks to the model itself, so rollout.scaffold would have no effect. Remove it.")
    make_env = env_factory(env, dict(env_options))
    with contextlib.closing(make_env()) as first:  # so that a mistake shows before the model loads
        _, info = first.reset(seed=seed, options={"task": task})
        if read_request(info) is not None:
            raise ConfigError("This environment is a program that writes its own prompts, so it cannot take yours.")
        names = ", ".join(tool["function"]["name"] for tool in first.tools) or "none"
    loaded = load_agent(source)
    agent = loaded.make(settings.temperature, settings.stop, settings.max_context_tokens)
    console = Console(highlight=False, soft_wrap=True)
    console.print(Text(printable(f"Tools: {names}. {_HELP}"), "dim"))
    count = 0
    while (typed := _ask(console)) is not None:
        count += 1
        with contextlib.closing(make_env()) as game:
            game.reset(seed=seed, options={"task": task})
            note = loaded.run(_do_task(agent, game, typed, settings, derive_seed(seed, count), console))
        if note:
            console.print(Text(note, "yellow"))


def _ask(console: Console) -> str | None:
    line = ""
    while not line:
        try:
            line = input("   you  ").strip()
        except EOFError:
            console.print()
            return None
    return None if line == "/quit" else line


async def _do_task(
    agent: Agent, env: Env, typed: str, settings: RolloutSettings, seed: int, console: Console
) -> str | None:
    """Play until the model answers, or return why it did not. The answer is not sent to the environment's grader."""
    system = [Message("system", env.system_prompt)] if env.system_prompt else []
    context = agent.prompt([*system, *env.examples, Message("user", typed)], env.tools)
    limit = min(settings.max_context_tokens, agent.context_length or settings.max_context_tokens)
    for turn in range(settings.max_turns):
        room = min(settings.max_turn_tokens, limit - context.length)
        if room < 1:
            return _CONTEXT_FULL
        try:
            action = await agent.act(context, env, derive_seed(seed, turn), room)
        except ContextFull:
            return _CONTEXT_FULL
        [reply] = action.messages
        console.print(spoken_line("assistant", message_text(reply)))
        if not reply.tool_calls:
            return "The reply was cut short. Raise rollout.max_turn_tokens." if action.stop_reason == "length" else None
        result = read_step(await env.astep(reply))
        for message in result.messages:
            console.print(spoken_line(message.role, shorten(message.text, _SHOWN_CHARS)))
        if result.ended:
            return "The environment has ended the episode." if result.terminated else "The turn limit was reached."
        context = agent.observe(action, result.messages)
    return "The turn limit was reached."
