"""Finds the episodes of a tree whose transcript has a phrase. `static/search.js` does the same in a saved page."""

from collections.abc import Iterator

from agentgym.core.messages import Message
from agentgym.core.tree import Episode, Tree
from agentgym.viewer.tree_data import shown_call


def matching_episodes(tree: Tree, phrase: str) -> list[int]:
    """Case is ignored. "tool:NAME" finds the calls of a tool, and "error:KIND" the failed calls of a kind."""
    wanted = phrase.strip().lower()
    return [
        number
        for number, episode in enumerate(tree.episodes)
        if any(_matches(message, wanted) for message in _searched_messages(episode))
    ]


def _searched_messages(episode: Episode) -> Iterator[Message]:
    """The system prompt and the worked examples are the same in every episode, so they are left out."""
    for node in episode.nodes():
        yield from node.messages[-1:] if node.kind == "prompt" else node.messages


def _matches(message: Message, wanted: str) -> bool:
    kind, colon, name = wanted.partition(":")
    name = name.strip()
    if colon and kind == "tool":
        return any(call.name.lower() == name for call in message.tool_calls)
    if colon and kind == "error":
        return message.error is not None and message.error.startswith(name)
    shown = "\n".join(filter(None, [message.warning, message.content, *map(shown_call, message.tool_calls)]))
    return wanted in shown.lower() or wanted in (message.reasoning or "").lower()
