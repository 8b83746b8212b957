"""Episodes as a person reads them in a terminal."""

from rich.text import Text

from agentgym.base.terminal import printable
from agentgym.chat.formats.compact import write_call
from agentgym.core.messages import Message
from agentgym.core.observations import shorten
from agentgym.core.tree import Episode

_SPEAKERS = {
    "system": ("system", "dim"),
    "user": ("env", "cyan"),
    "simulated user": ("user", "cyan"),
    "you": ("you", "dim"),
    "tool": ("tool", "yellow"),
    "assistant": ("agent", "green"),
}
_SHOWN_CHARS = 600


def spoken_line(role: str, text: str) -> Text:
    speaker, style = _SPEAKERS[role]
    return Text.assemble((f"{speaker:>6}  ", style), printable(text).replace("\n", "\n" + " " * 8))


def message_text(message: Message) -> str:
    calls = [str(call) if call.error else write_call(call) for call in message.tool_calls]
    return "\n".join(filter(None, [message.reasoning, message.warning, message.content, *calls]))


def _shown(message: Message) -> str:
    return "\n".join(filter(None, [*("[picture]" for _ in message.images), shorten(message.text, _SHOWN_CHARS)]))


def verdict(success: bool, reward: float, ending: str) -> Text:
    how = "" if ending == "terminated" else f" ({ending.replace('_', ' ')})"
    return Text(
        f"{'success' if success else 'failure'}{how}, reward {reward:g}", "bold green" if success else "bold red"
    )


def transcript(episode: Episode) -> Text:
    """The task, each turn as the agent wrote it, and the result. Long messages lose their middle."""
    other = "simulated user" if episode.user else "user"
    lines = [spoken_line(other, _shown(episode.prompt.messages[-1]))] if episode.prompt else []
    for turn in episode.turns:
        written = turn.action.text if turn.action.tokens else message_text(turn.action.messages[0])
        lines.append(spoken_line("assistant", shorten(written, _SHOWN_CHARS)))
        for message in turn.observation.messages if turn.observation else ():
            lines.append(spoken_line(other if message.role == "user" else message.role, _shown(message)))
    if episode.error is not None:
        lines.append(Text(f"error: {printable(episode.error)}", "bold red"))
    else:
        lines.append(verdict(episode.success, episode.reward, episode.ending))
    return Text("\n").join(lines)
