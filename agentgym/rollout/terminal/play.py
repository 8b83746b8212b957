"""`agentgym.play`: the person at the terminal is the agent."""

import atexit
import contextlib
import tempfile
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from agentgym.base.terminal import printable
from agentgym.chat.formats.compact import describe_tools, parse_compact
from agentgym.core.images.image import Image
from agentgym.core.messages import Action, Message
from agentgym.gym.env import Env
from agentgym.gym.registry import EnvSource, env_factory, has_option
from agentgym.gym.steps import read_start, read_step
from agentgym.gym.wrappers import innermost
from agentgym.rollout.terminal.play_other_side import play_other_side
from agentgym.rollout.terminal.transcript import message_text, spoken_line, verdict

_HELP = "Type a reply. /oracle plays the reference move, and /quit or Ctrl-D leaves."


def play(
    env: EnvSource, /, *, seed: int | None = None, task: str | int | None = None, agent: Any = None, **options: Any
) -> bool:
    """Play one episode on standard input and output, and return whether it succeeded.

    Args:
        env: An id, or a function that makes an environment.
        seed: The seed of the reset. By default it is a new one each time.
        task: A task's id. By default the seed picks one.
        agent: Any agent that `collect` takes. It then plays the agent's side, and you play the environment's user or
            opponent. If the environment has an option of this name, it gets the value instead.
        **options: Keywords for the environment.
    """
    if agent is not None and not has_option(env, "agent"):
        return play_other_side(env, agent, seed, task, options)
    if agent is not None:
        options["agent"] = agent
    console = Console(highlight=False, soft_wrap=True)
    with contextlib.closing(env_factory(env, options)()) as game:
        first = read_start(*game.reset(seed=seed, options={"task": task}))
        console.print(Text(f"Task {printable(game.task.id)}. {_HELP}", "dim"))
        for text in filter(None, [game.system_prompt, describe_tools(game.tools) if game.tools else ""]):
            console.print(spoken_line("system", text))
        for message in game.task.history:
            console.print(spoken_line(message.role, message_text(message)))
        console.print(_line(game, first))
        total = 0.0
        while (action := _ask(game, console)) is not None:
            step = game.step(action)
            result = read_step(step)
            total += step[1]
            for message in result.messages:
                if message.text or message.images or not result.ended:
                    console.print(_line(game, message))
            if result.ended:
                console.print(verdict(result.success, total, "terminated" if result.terminated else "truncated"))
                return result.success
    return False


def _line(game: Env, message: Message) -> Text:
    """A line that says who speaks, or in self-play which seat is spoken to."""
    inner = innermost(game)
    text = "\n".join(filter(None, [*map(_saved_for_viewing, message.images), message.text]))
    if inner._gym_seating and len(inner._gym_seating.learners) > 1:
        return spoken_line(message.role, f"[to {inner._gym_seating.seat}] {text}")
    is_simulated = message.role == "user" and inner._gym_user_name
    return spoken_line("simulated user" if is_simulated else message.role, text)


def _saved_for_viewing(image: Image) -> str:
    """A terminal cannot show a picture, so it names a temporary file that holds it."""
    with tempfile.NamedTemporaryFile(prefix="agentgym-", suffix=f".{image.format}", delete=False) as file:
        file.write(image)
    atexit.register(Path(file.name).unlink, missing_ok=True)
    return f"[picture: {file.name}]"


def _ask(game: Env, console: Console) -> Action | None:
    while True:
        try:
            line = input("   you  ").strip()
        except EOFError:
            console.print()
            return None
        if line == "/quit":
            return None
        if line == "/oracle":
            try:
                action = game.oracle()
            except NotImplementedError:
                console.print("This environment has no oracle.")
                continue
            console.print(spoken_line("assistant", message_text(Message.from_action(action))))
            return action
        if line:
            content, calls = parse_compact(line, game.tools) if game.tools else (line, [])
            return Message("assistant", content, calls) if calls else content
