"""Reads conversations and pairs of them as trees: in OpenAI's, TRL's or ShareGPT's form, or as they were exported."""

import contextlib
import json
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from agentgym.base.errors import ConfigError
from agentgym.core.digests import digest_text
from agentgym.core.messages import Message, Schema, ToolCall, observation_text
from agentgym.core.task_files.records import Record
from agentgym.core.tree import Episode, Node, Tree, Turn
from agentgym.trainers.sources.chat_pictures import read_entry, with_column

NO_ENV = "episodes"
"""The `env` of a tree whose file does not say where it was played."""

_SIDES = (("chosen", "rejected"), ("preferred_output", "non_preferred_output"))
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_SPEAKERS = {"human": "user", "gpt": "assistant", "observation": "tool"}  # ShareGPT's
_MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content|from)["']\s*:""")
_FORMS = 'Give it "messages", or "prompt" and "completion", or "chosen" and "rejected".'


@dataclass(frozen=True)
class _Said:
    message: Message
    weight: float | None = None


def chat_trees(records: Iterable[Record], folder: Path = Path()) -> list[Tree]:
    """A tree for each row. Rated conversations that answer the same prompt form one tree, and so a group.

    Args:
        folder: Where the paths of pictures start.
    """
    trees: dict[object, Tree] = {}
    first_row: dict[bool, str] = {}  # of the single conversations, by whether it is rated
    for number, (where, value) in enumerate(records):
        try:
            tree, is_rated = _read_row(value, folder)
        except ConfigError as error:
            raise ConfigError(f"{where}: {error}") from None
        if len(tree.episodes) == 1:
            first_row.setdefault(is_rated, where)
        if len(first_row) == 2:
            raise ConfigError(
                f'{first_row[False]}: it has no "reward", "success" or "label", and would pass for a success among '
                f"the rated rows, such as {first_row[True]}. Rate it, or move it to a file of its own."
            )
        prompt = tree.episodes[0].prompt
        assert prompt is not None
        key = (tree.env, tree.task, tree.step, _digest(prompt)) if is_rated else number
        earlier = trees[key].episodes if key in trees else ()
        episodes = (*earlier, *tree.episodes)
        trees[key] = replace(tree, episodes=tuple(replace(each, subtree=index) for index, each in enumerate(episodes)))
    return list(trees.values())


def _read_row(value: Any, folder: Path) -> tuple[Tree, bool]:
    """The row's tree, and whether it is a single conversation with a rating."""
    if not isinstance(value, Mapping):
        raise ConfigError(f"a row must be an object, and this is {value!r:.60}. {_FORMS}")
    row = _in_one_form(_present(value))
    tools = _read_tools(row.get("tools", []))
    prompt = _read_messages(row, "prompt", "user", tools, folder) if "prompt" in row else []
    for better, worse in _SIDES:
        if better in row or worse in row:
            return _tree(row, _read_pair(row, better, worse, prompt, tools, folder)), False
    if "completion" in row:
        if row["completion"] == "":
            raise ConfigError('"completion" is empty. Fill it in, or remove the row.')
        said = _after(prompt, _read_messages(row, "completion", "assistant", tools, folder))
        start = len(prompt)
    elif "messages" in row:
        said = _read_messages(row, "messages", None, tools, folder)
        start = int(_number(row, "prompt_messages") or 0)
    else:
        raise ConfigError(
            f"it has no conversation (found: {', '.join(map(str, list(row)[:20])) or 'nothing'}). {_FORMS}"
        )
    verdict = _verdict(row, "success" if "success" in row else "label")
    reward = _number(row, "reward") if "reward" in row else verdict
    success = bool(verdict) if verdict is not None else reward is None or reward >= 1
    episode = _episode(_with_pictures(said, row, folder), start, tools, _system(row))
    rated = replace(episode, success=success, outcome_rewards={"outcome": 1.0 if reward is None else reward})
    return _tree(row, [rated]), reward is not None


def _in_one_form(row: dict[str, Any]) -> dict[str, Any]:
    """The row with TRL's names for its columns."""
    if row and all(isinstance(column, Mapping) and "0" in column for column in row.values()):
        raise ConfigError('this is a table by columns. Save it with to_json(path, orient="records", lines=True).')
    if isinstance(row.get("input"), Mapping):  # OpenAI's form of a pair
        request = _present(row["input"])
        row = row | {"prompt": request.get("messages", []), "tools": request.get("tools", [])}
    for other, name in (("conversations", "messages"), ("functions", "tools")):
        if other in row:
            row = {name: row[other]} | row
    if "messages" in row and row.keys() & {"completion", "chosen", "rejected"} and "prompt" not in row:
        row = row | {"prompt": row["messages"]}
    return row


def _system(row: Mapping[str, Any]) -> str:
    text = row.get("system", "")
    if not isinstance(text, str):
        raise ConfigError(f'"system" must be text, and it is {text!r:.60}.')
    return text


def _read_pair(
    row: dict[str, Any], better: str, worse: str, prompt: list[_Said], tools: list[Schema], folder: Path
) -> list[Episode]:
    for name in (better, worse):
        if not row.get(name):
            raise ConfigError(f'the pair has no "{name}". Give both sides, or remove the row.')
    sides = [_after(prompt, _read_messages(row, name, "assistant", tools, folder)) for name in (better, worse)]
    first, second = (_with_pictures(side, row, folder) for side in sides)
    common = len(os.path.commonprefix([_texts(first), _texts(second)]))
    start = min(common, _last_reply(first), _last_reply(second))
    while start and first[start - 1].message.role == "assistant":
        start -= 1
    chosen, rejected = (_episode(side, start, tools, _system(row)) for side in (first, second))
    if len({_digest(each.prompt) for each in (chosen, rejected) if each.prompt}) > 1:
        raise ConfigError(f'"{better}" and "{worse}" answer different prompts. Make those alike, or remove the row.')
    margin = _number(row, "margin")
    scores = {"margin": margin} if margin else {}
    return [
        replace(chosen, success=True, outcome_rewards={"outcome": 1.0}, scores=scores),
        replace(rejected, outcome_rewards={"outcome": 0.0}),
    ]


def _with_pictures(said: Sequence[_Said], row: Mapping[str, Any], folder: Path) -> list[_Said]:
    messages = with_column([each.message for each in said], row, folder)
    return [_Said(message, each.weight) for message, each in zip(messages, said, strict=True)]


def _texts(said: Sequence[_Said]) -> list[str]:
    return [repr(each.message) for each in said]


def _last_reply(said: Sequence[_Said]) -> int:
    return max((index for index, each in enumerate(said) if each.message.role == "assistant"), default=0)


def _after(prompt: list[_Said], rest: list[_Said]) -> list[_Said]:
    """Many files repeat the prompt, or its end, at the start of each side."""
    for repeated in range(len(prompt), 0, -1):
        if _texts(prompt[-repeated:]) == _texts(rest[:repeated]):
            return [*prompt, *rest[repeated:]]
    begins_anew = rest and rest[0].message.role != "assistant" and prompt and prompt[-1].message.role == "user"
    is_whole = rest and rest[0].message.role == "system"
    return rest if begins_anew or is_whole else [*prompt, *rest]


def _episode(said: Sequence[_Said], start: int, tools: list[Schema], system: str) -> Episode:
    """Every reply from `start` on is a turn. What comes before the first of them is the prompt.

    Args:
        system: The system prompt, unless the conversation has its own.
    """
    replies = [index for index, each in enumerate(said) if each.message.role == "assistant" and index >= start]
    if not replies:
        raise ConfigError("the conversation has no reply from the assistant to learn from. Add one, or remove the row.")
    if replies[0] == 0:
        raise ConfigError('a reply comes before any prompt. Begin with a user\'s message, or add a "prompt".')
    opening = tuple(each.message for each in said[: replies[0]])
    if system and opening[0].role != "system":
        opening = (Message("system", system), *opening)
    context = prompt = Node(None, "prompt", opening, observation_text(opening), tools=tuple(tools))
    turns = []
    for index, end in zip(replies, [*replies[1:], len(said)], strict=True):
        reply = said[index]
        action = Node(context, "action", (reply.message,), reply.message.text, stop_reason="stop")
        answers = tuple(each.message for each in said[index + 1 : end])
        if not answers and end < len(said):
            raise ConfigError(f"messages {index + 1} and {index + 2} are both the assistant's. Join them into one.")
        observation = Node(action, "observation", answers, observation_text(answers)) if answers else None
        turns.append(Turn(action, observation, scores={} if reply.weight is None else {"weight": reply.weight}))
        context = observation or action
    return Episode(prompt, tuple(turns))


def _tree(row: Mapping[str, Any], episodes: list[Episode]) -> Tree:
    """Unless the row names its task, the prompt stands for it."""
    assert episodes[0].prompt is not None
    if row.keys() >= {"env", "task", "step"}:
        return Tree(str(row["env"]), str(row["task"]), tuple(episodes), int(_number(row, "step") or 0))
    return Tree(NO_ENV, _digest(episodes[0].prompt), tuple(episodes))


def _digest(prompt: Node) -> str:
    texts = [f"{message.role}: {message.text}" for message in prompt.messages]
    pictures = [
        json.dumps([number, [image.digest for image in message.images], message.image_spans])
        for number, message in enumerate(prompt.messages)
        if message.images
    ]
    return digest_text(*texts, json.dumps(prompt.tools), *pictures)


def _present(table: Mapping[str, Any]) -> dict[str, Any]:
    """A table of columns fills in None for what a row lacks."""
    return {name: value for name, value in table.items() if value is not None}


def _without_nulls(value: Any) -> Any:
    """A table of columns also gives each object, at any depth, the keys of all the others in its place."""
    if isinstance(value, Mapping):
        return {name: _without_nulls(item) for name, item in _present(value).items()}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _verdict(row: Mapping[str, Any], name: str) -> float | None:
    value = _number(row, name)
    if value not in (None, 0, 1):
        raise ConfigError(f'"{name}" is {value:g}. It must be true or false, or 1 or 0. Put a rating in "reward".')
    return value


def _number(row: Mapping[str, Any], name: str) -> float | None:
    value = row.get(name)
    if isinstance(value, str):  # as in every cell of a CSV file
        with contextlib.suppress(ValueError):
            value = json.loads(value.strip().lower() or "null")
    if value is not None and not (isinstance(value, int | float) and math.isfinite(value)):
        raise ConfigError(f'"{name}" is {value!r:.60}. It must be a number, or true or false.')
    return None if value is None else float(value)


def _read_messages(
    row: Mapping[str, Any], name: str, role_of_text: str | None, tools: list[Schema], folder: Path
) -> list[_Said]:
    value = row[name]
    if isinstance(value, str) and _MESSAGES_AS_TEXT.match(value):
        try:
            value = json.loads(value)
        except ValueError:
            raise ConfigError(f'"{name}" holds messages as text that is not JSON. Save them as JSON Lines.') from None
    if isinstance(value, str) and role_of_text:
        value = [{"role": role_of_text, "content": value}]
    if isinstance(value, Mapping):
        value = [value]
    if not isinstance(value, list):
        form = "text or a list of messages" if role_of_text else "a list of messages"
        raise ConfigError(f'"{name}" must be {form}, and it is {value!r:.60}.')
    return [_read_message(entry, tools, folder) for entry in value]


def _read_message(entry: Any, tools: list[Schema], folder: Path) -> _Said:
    if isinstance(entry, Mapping) and "role" not in entry and entry.keys() >= {"from", "value"}:
        entry = {**entry, "role": _SPEAKERS.get(str(entry["from"]), entry["from"]), "content": entry["value"]}
    message = read_entry(entry, folder)
    entry = _present(entry)
    if "function_call" in entry:
        raise ConfigError('a message has OpenAI\'s old "function_call". Write it as "tool_calls".')
    for call in message.tool_calls:
        if call.error:
            raise ConfigError(f"a tool call cannot be read: {call.error}. Mend it, or remove the row.")
    reasoning = next((entry[key] for key in _REASONING_KEYS if isinstance(entry.get(key), str)), "")
    if message.role != "tool" and "content" not in entry and not (message.tool_calls or reasoning):
        raise ConfigError(f'a message of the {message.role} has no "content". Fill it in, or remove the row.')
    weight = _number(entry, "weight")
    if weight is not None and weight < 0:
        raise ConfigError(f'"weight" is {weight:g}. It must be 0 or more.')
    written_calls = zip(message.tool_calls, entry.get("tool_calls") or (), strict=True)
    calls = [_without_padding(call, written, tools) for call, written in written_calls]
    return _Said(replace(message, reasoning=reasoning, tool_calls=tuple(calls)), weight)


def _without_padding(call: ToolCall, written: Mapping[str, Any], tools: list[Schema]) -> ToolCall:
    """A null is the call's own if the tool requires that argument, or if the arguments were written as JSON text."""
    if isinstance((written.get("function") or written).get("arguments"), str):
        return call
    schemas = [tool["function"].get("parameters") for tool in tools if tool["function"]["name"] == call.name]
    required = [name for schema in schemas if isinstance(schema, Mapping) for name in schema.get("required", ())]
    kept = {name: value for name, value in call.arguments.items() if value is not None or name in required}
    return replace(call, arguments={name: _without_nulls(value) for name, value in kept.items()})


def _read_tools(value: Any) -> list[Schema]:
    """They may be JSON text, and may lack the wrapper of OpenAI's form."""
    try:
        tools = json.loads(value or "[]") if isinstance(value, str) else _without_nulls(value)
        functions = [_present(tool.get("function", tool)) for tool in tools]
        if all(isinstance(function["name"], str) for function in functions):
            return [{"type": "function", "function": function} for function in functions]
    except (ValueError, TypeError, AttributeError, KeyError):
        pass
    raise ConfigError(f'"tools" must be a list of schemas that each have a name, and it is {value!r:.60}.')
