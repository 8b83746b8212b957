"""`agentgym.export`: episodes as the chat JSON Lines that supervised trainers read."""

import hashlib
import json
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypedDict

from agentgym.agents.endpoint_agent import compact_entries
from agentgym.base.errors import ConfigError, suggest
from agentgym.base.validation import Number, validate, whole_number
from agentgym.core.entries import native_entry
from agentgym.core.images.files import images_folder
from agentgym.core.messages import Message, Schema
from agentgym.core.tree import Episode, Node, Tree
from agentgym.core.tree_files import PHASES, phase_of, read_trees, tree_files
from agentgym.evaluation.folders import check_one_run
from agentgym.viewer.export_pictures import as_seen, with_parts, with_places
from agentgym.viewer.new_file import new_file

FORMAT = 1
FORMAT_WITH_PICTURES = 2
_TOOL_FORMATS = ("native", "compact")


class ExportCounts(TypedDict):
    """What `agentgym.export` wrote and left out. It is an ordinary dict."""

    episodes: int
    """The number of episodes that were written."""
    conversations: int
    """The number of lines that were written. An episode whose history was rewritten gives more than one."""
    without_tools: int
    """The number of conversations that call tools whose schemas the run did not store."""
    left_out: dict[str, int]
    """The number of episodes that were left out, by the reason in words, such as "failed"."""


@dataclass(frozen=True)
class _Selection:
    """Which episodes were asked for."""

    env: str | None
    from_step: int
    successes: bool
    min_reward: float | None

    def reason_to_leave_out(self, tree: Tree, episode: Episode) -> str | None:
        calls = [call for message in episode.messages() for call in message.tool_calls]
        reasons = {
            "of another environment": self.env is not None and self.env not in (tree.env, *tree.env.split("/", 1)),
            "of an earlier step": tree.step < self.from_step,
            "replayed": episode.replayed is not None,
            "with an error": episode.error is not None,
            "without a turn": all(turn.given for turn in episode.turns),
            "failed": self.successes and not episode.success,
            "below the reward": self.min_reward is not None and not episode.reward >= self.min_reward,
            "with a call that could not be read": any(call.error for call in calls),
        }
        return next((reason for reason, holds in reasons.items() if holds), None)


def export(
    *runs: str | os.PathLike[str],
    out: str | os.PathLike[str],
    successes: bool = False,
    min_reward: float | None = None,
    env: str | None = None,
    phase: str | None = None,
    from_step: int = 0,
    unique: bool = False,
    tool_format: str = "native",
) -> ExportCounts:
    """Write episodes as chat JSON Lines for supervised training, with one conversation on each line.

    An episode is always left out if it was an error, has no turn, or holds a call that could not be read. Pictures are
    written into the file as `data:` URLs, in TRL's layout.

    Args:
        *runs: Run folders, or files of trees.
        out: The file to write, which must not exist yet.
        successes: Whether to keep only the episodes that succeeded.
        min_reward: The least reward of an episode that is kept.
        env: The environment, or the part of a mix, whose episodes are kept. By default all are.
        phase: "train", "eval", "warm" or "all". By default a training run gives only its training episodes, so
            that its held-out tasks stay held out.
        from_step: The first step whose episodes are kept.
        unique: Whether to write identical conversations only once.
        tool_format: "native" writes `tool_calls` and a `tools` column. "compact" writes both as text, for a model
            whose chat template knows no tools.

    Returns:
        How many episodes were written, and how many were left out for each reason.

    Raises:
        ConfigError: `out` exists already, or no episode is left to write. Nothing is written in either case.
    """
    if not runs:
        raise ConfigError("Name a run folder, or a file of trees, to export.")
    if phase not in (None, "all", *PHASES):
        raise ConfigError(f'There is no phase "{phase}". {suggest(str(phase), (*PHASES, "all"))}')
    if tool_format not in _TOOL_FORMATS:
        raise ConfigError(f'There is no tool format "{tool_format}". {suggest(tool_format, _TOOL_FORMATS)}')
    if min_reward is not None:
        validate("min_reward", min_reward, Number)
    validate("from_step", from_step, whole_number(0))
    selection = _Selection(env, from_step, successes, min_reward)
    files = dict.fromkeys(file.resolve() for run in runs for file in _files(Path(run).expanduser(), phase))

    left_out: Counter[str] = Counter()
    seen: set[bytes] = set()
    envs: set[str] = set()
    counts = ExportCounts(episodes=0, conversations=0, without_tools=0, left_out={})
    with new_file(Path(out).expanduser(), "--out") as written:
        has_pictures = _has_pictures(files, selection)
        version = FORMAT_WITH_PICTURES if has_pictures else FORMAT
        for tree, episode in _episodes(files):
            envs.add(tree.env)
            if reason := selection.reason_to_leave_out(tree, episode):
                left_out[reason] += 1
                continue
            contexts = list(_contexts(episode))
            chats = [_chat(path, first, tool_format, as_parts=has_pictures) for path, first in contexts]
            if unique:
                digest = hashlib.sha256(_line({"chats": chats})).digest()
                if digest in seen:
                    left_out["repeated"] += 1
                    continue
                seen.add(digest)
            written.writelines(_line(chat | _metadata(tree, episode) | {"format": version}) for chat in chats)
            counts["episodes"] += 1
            counts["conversations"] += len(chats)
            counts["without_tools"] += sum(_lacks_schemas(path) for path, _ in contexts)
        if not counts["episodes"]:
            why = describe_left_out(left_out) or 'None was found. The phase "all" looks at every file.'
            if env is not None and left_out.keys() == {"of another environment"}:
                why += f" {suggest(env, sorted(envs))}"
            raise ConfigError(f"There is no episode to export, so nothing was written. {why}")
    counts["left_out"] = dict(left_out)
    return counts


def describe_left_out(left_out: dict[str, int]) -> str:
    reasons = ", ".join(f"{count} {reason}" for reason, count in left_out.items())
    return f"Left out: {reasons}." if reasons else ""


def _files(run: Path, phase: str | None) -> list[Path]:
    check_one_run(run)
    files = tree_files(run)
    if phase is None and run.is_dir() and _is_training(run.parent if run.name == "trees" else run, files):
        phase = "train"
    return [file for file in files if phase in (None, "all", phase_of(file))]


def _is_training(run: Path, files: Sequence[Path]) -> bool:
    """A run that has only made its first evaluation has no training trees yet."""
    if any(phase_of(file) == "train" for file in files):
        return True
    try:
        return "recipe" in json.loads((run / "config.json").read_bytes())
    except (OSError, ValueError, TypeError):
        return False


def _episodes(files: Iterable[Path]) -> Iterator[tuple[Tree, Episode]]:
    for file in files:
        for tree in read_trees(file):
            for episode in tree.episodes:
                yield tree, episode


def _has_pictures(files: Iterable[Path], selection: _Selection) -> bool:
    """It is known before the first line is written, since a table needs the same columns and types in every row."""
    return any(
        message.images
        for tree, episode in _episodes(file for file in files if images_folder(file).is_dir())
        if not selection.reason_to_leave_out(tree, episode)
        for path, _ in _contexts(episode)
        for message in as_seen(path)
    )


def _metadata(tree: Tree, episode: Episode) -> dict[str, Any]:
    players = {"user": episode.user, "seat": episode.seat, "game": episode.game, "player": episode.player}
    return {name: value for name, value in players.items() if value is not None} | {
        "env": tree.env,
        "task": tree.task,
        "step": tree.step,
        "success": bool(episode.success),
        "reward": float(episode.reward) if math.isfinite(episode.reward) else None,
    }


def _contexts(episode: Episode) -> Iterator[tuple[list[Node], Node]]:
    """The paths that hold every action in the context that it was taken in: one, unless history was rewritten.

    Each comes with the first of its actions that no earlier path holds. A given turn is only ever part of a prompt.
    """
    first: Node | None = None
    for turn, following in zip(episode.turns, [*episode.turns[1:], None], strict=True):
        if turn.given:
            continue
        first = first or turn.action
        if following is None or following.given or turn.action not in following.action.path():
            yield turn.action.path(), first
            first = None


def _lacks_schemas(path: Sequence[Node]) -> bool:
    return not path[0].tools and any(message.role == "tool" for node in path for message in node.messages)


def _chat(path: Sequence[Node], first: Node, tool_format: str, *, as_parts: bool) -> dict[str, Any]:
    """The replies before `first` belong to the prompt, since an earlier line trains them."""
    seen = as_seen(path)
    messages = list(map(with_places, seen))
    prompt = messages[: sum(len(node.messages) for node in path[: path.index(first)])]
    chat = _text_chat(messages, prompt, path[0].tools, tool_format)
    return chat | with_parts(chat["messages"], seen) if as_parts else chat


def _text_chat(
    messages: Sequence[Message], prompt: Sequence[Message], tools: Sequence[Schema], tool_format: str
) -> dict[str, Any]:
    if tool_format == "compact":
        entries = compact_entries(list(map(_with_inline_reasoning, messages)), tools)
        return {"messages": entries, "tools": "[]", "prompt_messages": len(compact_entries(prompt, tools))}
    # As text, which TRL parses: a column of objects takes its type from the first rows, and later ones may differ.
    schemas = json.dumps(tools, ensure_ascii=False)
    return {"messages": list(map(_native, messages)), "tools": schemas, "prompt_messages": len(prompt)}


def _native(message: Message) -> dict[str, Any]:
    return native_entry(message) | ({"reasoning_content": message.reasoning} if message.reasoning else {})


def _with_inline_reasoning(message: Message) -> Message:
    if not message.reasoning:
        return message
    # With no content, the line break before the first call completes the blank line.
    gap = "\n" if message.tool_calls and not message.content else "\n\n"
    return replace(message, content=f"<think>\n{message.reasoning}\n</think>{gap}{message.content}")


def _line(record: dict[str, Any]) -> bytes:
    """Half a surrogate pair becomes "?", since Arrow refuses a file that holds one."""
    return (json.dumps(record, ensure_ascii=False) + "\n").encode(errors="replace")
