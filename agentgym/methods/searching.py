"""Reads what a search environment has noted on an episode's turns, which it does with `notes=true`."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

from agentgym.methods.steps import taken_turns
from agentgym.seams import ConfigError, Episode, Task, Turn


@dataclass(frozen=True)
class SearchResult:
    """How an episode ended. The defaults are those of one that a limit cut short."""

    answer: str | None = None
    well_formed: bool = False
    f1: float = 0.0
    answer_retrieved: bool = False
    """Whether any passage that it was shown holds an accepted answer."""
    evidence: Sequence[str] = ()
    """The text of each passage of the task's evidence that it retrieved."""
    evidence_missing: int = 0


def is_search(turn: Turn) -> bool:
    return turn.notes.get("passages") is not None


def searches(episode: Episode) -> list[Turn]:
    """The turns that searched. Several calls in one turn count as one search."""
    return [turn for turn in _noted_moves(episode) if is_search(turn)]


def result_of(episode: Episode) -> SearchResult:
    turns = _noted_moves(episode)
    if not turns or "answer" not in turns[-1].notes:
        return SearchResult()
    noted = {field.name: turns[-1].notes[field.name] for field in fields(SearchResult)}
    noted["well_formed"] &= not any(turn.malformed for turn in turns)
    return SearchResult(**noted)


def evidence_names(task: Task) -> list[str]:
    """The titles of the passages that a task's answer rests on, or their ids where they have none."""
    pieces = task.get("evidence") or []
    return [piece if isinstance(piece, str) else piece.title or piece.name for piece in pieces]


def texts_in(task: Task, field: str) -> list[str]:
    """A task's list of texts, which is empty if it has no such field."""
    texts = task.get(field) or []
    if not (isinstance(texts, list | tuple) and all(isinstance(text, str) for text in texts)):
        raise ConfigError(f'Task {task.id}: "{field}" is {texts!r:.60}. Give a list of texts, as JSON Lines can hold.')
    return list(texts)


def _noted_moves(episode: Episode) -> list[Turn]:
    turns = taken_turns(episode)
    # The last turn has no notes if time ran out before the environment had taken it.
    taken = turns[:-1] if episode.ending == "time_limit" else turns
    if not all("passages" in turn.notes for turn in taken):
        raise ConfigError(
            "A method reads the notes of a search environment, and these episodes have none. "
            "Set env=Search-v1 and env.notes=true."
        )
    return turns
