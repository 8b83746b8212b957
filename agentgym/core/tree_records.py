"""A tree as one JSON record, in which each node and each turn stands once.

A record has the lowest format that can hold it, so that older releases read all that they can. A field that is added
to one of the tree's classes therefore says which format first has it, as `field(metadata={"format": 2})`. It is
written only where it differs from its default, and only then raises the record's format.
"""

import dataclasses
import functools
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from agentgym.core.images.files import image_name, stored_image
from agentgym.core.messages import Message, ToolCall
from agentgym.core.tree import Episode, Node, Tree, Turn, Usage

T = TypeVar("T")
Record: TypeAlias = dict[str, Any]

NEWEST_FORMAT = 3

_log = logging.getLogger("agentgym")
# An episode has these even at their defaults, since the viewer and other programs read them without the rest.
_ALWAYS_WRITTEN = ("outcome_rewards", "success", "ending", "subtree", "error", "retries", "advantages")
# What an endpoint adds to a node is stored beside the nodes, under these keys and by the node's number. Every release
# passes over a key that it does not know at that level, so these need no new format.
_BESIDE_NODES = {
    "reported_usage": "usage",
    "reasoning_fields": "reasoning_fields",
    "dropped_fields": "dropped_fields",
    "cached_tokens": "cached_tokens",
}


def tree_record(tree: Tree) -> Record:
    return _Writer(tree).record()


class _Writer:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._nodes = tree.nodes()
        self._turns = list(dict.fromkeys(turn for episode in tree.episodes for turn in episode.drafts + episode.turns))
        self._numbers: dict[Node | Turn | None, int] = {node: number for number, node in enumerate(self._nodes)}
        self._numbers.update((turn, number) for number, turn in enumerate(self._turns))
        self._format = 1

    def record(self) -> Record:
        tree = self._tree
        parts: Record = {
            "nodes": [self._node(node) for node in self._nodes],
            "turns": [self._turn(turn) for turn in self._turns],
            "episodes": [self._episode(episode) for episode in tree.episodes],
        }
        for number, node in enumerate(parts["nodes"]):
            for name, key in _BESIDE_NODES.items():
                if name in node:
                    parts.setdefault(key, {})[str(number)] = node.pop(name)
        return {
            "format": self._format,
            "env": tree.env,
            "task": tree.task,
            "step": tree.step,
            "seed": tree.seed,
        } | parts

    def _fields(self, value: Any, always: tuple[str, ...] = ()) -> Record:
        """A dataclass's fields, less those at their default."""
        record = {}
        for field in _stored_fields(value).values():
            content = getattr(value, field.name)
            default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            if content != default or field.name in always:
                record[field.name] = content
                self._format = max(self._format, field.metadata.get("format", 1))
        return record

    def _node(self, node: Node) -> Record:
        record = self._fields(node)
        record["parent"] = self._numbers.get(node.parent)
        record["messages"] = [self._message(message) for message in node.messages]
        if node.source is not None:
            # A source is written before its branches. It is forgotten if a sampler kept only the branch.
            source = self._numbers.get(node.source)
            record["source"] = source if source is not None and source < self._numbers[node] else None
        if node.tools:
            record["tools"] = [_plain(tool) for tool in node.tools]
        if node.reasoning_fields:
            record["reasoning_fields"] = _plain(node.reasoning_fields)
        return record

    def _message(self, message: Message) -> Record:
        record = self._fields(message)
        if message.images:
            record["images"] = list(map(image_name, message.images))
        if message.tool_calls:
            calls = message.tool_calls
            record["tool_calls"] = [self._fields(call) | {"arguments": _plain(call.arguments)} for call in calls]
        return record

    def _turn(self, turn: Turn) -> Record:
        return self._fields(turn, ("rewards",)) | {
            "action": self._numbers[turn.action],
            "observation": self._numbers.get(turn.observation),
            "rewards": dict(turn.rewards),
        }

    def _episode(self, episode: Episode) -> Record:
        record = self._fields(episode, _ALWAYS_WRITTEN)
        record["prompt"] = self._numbers.get(episode.prompt)
        record["turns"] = [self._numbers[turn] for turn in episode.turns]
        record["outcome_rewards"] = dict(episode.outcome_rewards)
        if episode.drafts or episode.guided:
            record["drafts"] = [self._numbers[turn] for turn in episode.drafts]
            record["guided"] = episode.guided
        if episode.rewrites:
            record["rewrites"] = [self._numbers[node] for node in episode.rewrites]
        return record


def _plain(arguments: Mapping[str, Any]) -> Record:
    """Arguments as strict JSON. A model can write NaN, a set or bytes, which are kept as their repr."""
    plain = {}
    for name, value in arguments.items():
        try:
            json.dumps(value, allow_nan=False)
            plain[name] = value
        except (TypeError, ValueError):
            plain[name] = repr(value)
    return plain


def read_record(record: Record, images: Path = Path("images")) -> Tree:
    """`images` is the folder that holds the pictures which the record names."""
    nodes: dict[int | None, Node | None] = {None: None}
    for number, node in enumerate(record["nodes"]):
        beside = {name: record.get(key, {}).get(str(number)) for name, key in _BESIDE_NODES.items()}
        nodes[number] = _build(
            Node,
            {name: _tuples(value) for name, value in node.items()},
            parent=nodes[node["parent"]],
            source=nodes[node.get("source")],
            messages=tuple(_read_message(message, images) for message in node["messages"]),
            reported_usage=Usage(*beside["reported_usage"]) if beside["reported_usage"] else None,
            reasoning_fields=beside["reasoning_fields"],
            dropped_fields=tuple(beside["dropped_fields"] or ()),
            cached_tokens=beside["cached_tokens"] or 0,
        )
    turns = [
        _build(Turn, turn, action=nodes[turn["action"]], observation=nodes[turn["observation"]])
        for turn in record["turns"]
    ]
    episodes = [
        _build(
            Episode,
            episode,
            prompt=nodes[episode["prompt"]],
            turns=tuple(turns[number] for number in episode["turns"]),
            drafts=tuple(turns[number] for number in episode.get("drafts", ())),
            rewrites=tuple(nodes[number] for number in episode.get("rewrites", ())),
            advantages=_tuples(episode["advantages"]),
        )
        for episode in record["episodes"]
    ]
    return Tree(record["env"], record["task"], tuple(episodes), record["step"], record["seed"])


def _read_message(record: Record, images: Path) -> Message:
    calls = tuple(_build(ToolCall, call) for call in record.get("tool_calls", ()))
    pictures = tuple(stored_image(images, name) for name in record.get("images", ()))
    return _build(Message, record, tool_calls=calls, images=pictures)


def _build(cls: type[T], record: Record, **converted: Any) -> T:
    """A field that the record lacks takes its default. One that this release lacks is reported and left out."""
    known = _stored_fields(cls)
    for name in record.keys() - known.keys():
        _report_unknown(cls.__name__, name)
    return cls(**{name: value for name, value in record.items() if name in known} | converted)


@functools.cache
def _report_unknown(kind: str, name: str) -> None:
    _log.warning("A stored %s has the field %.60r, which this release does not know and leaves out.", kind, name)


def _stored_fields(cls: Any) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(cls) if field.init}


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
