"""One tree in the form that the page draws."""

import math
import re
from collections.abc import Mapping
from typing import Any

from agentgym.chat.formats.compact import write_call
from agentgym.core.images.files import image_name, images_of
from agentgym.core.messages import Message, ToolCall, needs_eyes
from agentgym.core.tree import Episode, Node, Tree, Turn
from agentgym.viewer.tokens import TokenDecoder

_LABEL_CHARS = 200
_REPEATED_MARKER = re.compile(r"(<[^<>\s]{1,40}>|\[[A-Z_]{1,40}\])\1{3,}")
_COPIED = (
    "outcome_rewards",
    "scores",
    "success",
    "ending",
    "error",
    "retries",
    "advantages",
    "guided",
    "replayed",
    "user",
    "seat",
    "game",
    "player",
    "payoffs",
)
"""The fields of an episode that the page is given as they are."""


def finite(value: Any) -> Any:
    """With None for NaN and the infinities, which a browser refuses as JSON."""
    if isinstance(value, Mapping):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def tree_data(tree: Tree, decoder: TokenDecoder) -> dict[str, Any]:
    nodes = tree.nodes()
    places: dict[Node | None, int] = {node: place for place, node in enumerate(nodes)}
    turns = list(dict.fromkeys(turn for episode in tree.episodes for turn in episode.turns + episode.drafts))
    turn_places = {turn: place for place, turn in enumerate(turns)}
    can_decode = any(node.tokens for node in nodes) and decoder.load()

    def node_data(node: Node) -> dict[str, Any]:
        data = {
            "parent": places.get(node.parent),
            "kind": node.kind,
            "messages": list(map(_message, node.messages)),
            "text": node.text,
            "count": len(node.tokens),
            "tools": finite(node.tools),
        }
        if any(message.images for message in node.messages):
            return data | {"text": _collapsed(node.text), "blind": read_only_notes(node)}
        if node.kind != "action":
            return data
        return data | {
            "label": _label(node),
            "ids": node.tokens,
            "pieces": decoder.pieces(node) if can_decode else None,
            "logprobs": [round(logprob, 5) if math.isfinite(logprob) else None for logprob in node.logprobs],
            "version": node.version,
            "stop": node.stop_reason,
            "source": places.get(node.source),
            "reused": node.reused,
        }

    def turn_data(turn: Turn) -> dict[str, Any]:
        return {
            "action": places[turn.action],
            "observation": places.get(turn.observation),
            "rewards": turn.rewards,
            "scores": turn.scores,
            "summary": turn.summary,
            "unseen": turn.unseen,
            "seconds": [turn.policy_seconds, turn.env_seconds],
        }

    def episode_data(episode: Episode) -> dict[str, Any]:
        rewards = list(episode.outcome_rewards.values())
        for turn in episode.turns:
            rewards += turn.rewards.values()
        return {name: getattr(episode, name) for name in _COPIED} | {
            "prompt": places.get(episode.prompt),
            "turns": [turn_places[turn] for turn in episode.turns],
            "drafts": [turn_places[turn] for turn in episode.drafts],
            "reward": sum(rewards),  # `Episode.reward` raises where infinities of both signs meet
        }

    return {
        "nodes": list(map(node_data, nodes)),
        "turns": finite(list(map(turn_data, turns))),
        "episodes": finite(list(map(episode_data, tree.episodes))),
        "images": list(map(image_name, images_of(tree))),
    }


def read_only_notes(node: Node) -> bool:
    """Whether a model that cannot see was given the node, and so read the words that stand for its pictures."""
    return bool(node.tokens) and not node.image_spans and not any(map(needs_eyes, node.messages))


def _collapsed(text: str) -> list[str | dict[str, Any]]:
    """The text in pieces, with each run of a picture's placeholder as the token and a count."""
    pieces: list[str | dict[str, Any]] = []
    done = 0
    for run in _REPEATED_MARKER.finditer(text):
        pieces += [text[done : run.start()], {"token": run[1], "count": len(run[0]) // len(run[1])}]
        done = run.end()
    return [*pieces, text[done:]]


def _label(action: Node) -> str:
    """Calls without the names of their arguments, which would fill a box before the values that tell it apart."""
    calls = []
    for message in action.messages:
        for call in message.tool_calls:
            values = "?" if call.error else ", ".join(map(str, call.arguments.values()))
            calls.append(f"{call.name}({values})")
    label = " ".join(calls or [message.content for message in action.messages])
    return (label or action.text)[:_LABEL_CHARS]


def shown_call(call: ToolCall) -> str:
    """A call as the transcript shows it."""
    return f"{call} cannot be read: {call.error}" if call.error else write_call(call)


def _parts(message: Message) -> list[str | dict[str, Any]]:
    """The content with its pictures. It is divided here, since a browser counts characters differently."""
    parts: list[str | dict[str, Any]] = []
    done = 0
    spans = message.image_spans or [(0, 0)] * len(message.images)
    for image, (start, end) in zip(message.images, spans, strict=True):
        picture = {"name": image_name(image), "size": image.size, "note": message.content[start:end]}
        parts += [message.content[done:start], picture]
        done = max(done, end)
    return [part for part in (*parts, message.content[done:]) if part]


def _message(message: Message) -> dict[str, Any]:
    parts = {
        "content": message.content,
        "reasoning": message.reasoning,
        "warning": message.warning,
        "calls": list(map(shown_call, message.tool_calls)),
        "error": message.error,
        "parts": _parts(message) if message.images else None,
    }
    return {"role": message.role} | {name: part for name, part in parts.items() if part}
