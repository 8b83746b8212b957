"""What the methods share that judge an episode turn by turn, or that read such scores."""

import json
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from agentgym.methods.judging import transcript
from agentgym.seams import ConfigError, Episode, FloatArray, RecipeInfo, Tree, Turn, gather, quoted

T = TypeVar("T")

JUDGED = "turn_judge"
"""The name of the turn judge's score."""


def is_move(turn: Turn) -> bool:
    """Whether the policy chose it and the environment saw it. Summaries and given turns are not moves."""
    return not (turn.summary or turn.given)


def moves(episode: Episode) -> list[Turn]:
    return [turn for turn in episode.turns if is_move(turn)]


def sampled_tokens(turn: Turn) -> int:
    """How many of its action's tokens the policy wrote itself."""
    return 0 if turn.given else len(turn.action.tokens) - turn.action.given


def on_turns(episode: Episode, values: Iterable[float], others: float = 0.0) -> FloatArray:
    """A value for each turn, given one for each move. The remaining turns get `others`."""
    placed = np.full(len(episode.turns), others, dtype=np.float64)
    placed[[index for index, turn in enumerate(episode.turns) if is_move(turn)]] = list(values)
    return placed


def move_scores(episode: Episode, name: str) -> FloatArray:
    """The score of that name for each move."""
    if any(name not in turn.scores for turn in moves(episode)):
        raise ConfigError(_missing(name))
    return np.array([turn.scores[name] for turn in moves(episode)], dtype=np.float64)


def check_judged(name: str, recipe: RecipeInfo) -> None:
    """Refuse a recipe that reads the turn judge's score and has no such judge."""
    judges = [reward for reward in recipe.plugins["rewards"] if reward.name == JUDGED]
    if name == JUDGED and not any(judge.options["weight"] == 0 for judge in judges):
        raise ConfigError(_missing(name))


def _missing(name: str) -> str:
    return (
        f'The method reads the score "{name}" of each turn, and nothing has given it. Put rewards.turn_judge first '
        "among the rewards, with its weight at 0, or set the option score to the name of another."
    )


def through(episode: Episode, turn: Turn, *, sees_result: bool) -> Episode:
    """The episode up to one of its turns, without summaries."""
    earlier = [each for each in episode.turns[: episode.turns.index(turn)] if not each.summary]
    last = turn if sees_result else replace(turn, observation=None)
    return replace(episode, turns=(*earlier, last))


def case(episode: Episode) -> str:
    """The tools, the turns, and the reasoning behind the last turn, all quoted."""
    assert episode.prompt is not None
    tools = episode.prompt.tools
    parts = [quoted("tools", json.dumps(tools, ensure_ascii=False))] if tools else []
    parts.append(transcript(episode))
    if reasoning := episode.turns[-1].action.messages[0].reasoning:
        parts.append(quoted("reasoning_in_last_turn", reasoning))
    return "\n".join(parts)


async def judge_moves(
    tree: Tree, judge: Callable[[Episode], Coroutine[Any, Any, T]], *, sees_result: bool
) -> list[list[T]]:
    """For each episode, what `judge` makes of it up to each move. A move with the same history is judged once."""
    distinct: dict[str, Episode] = {}
    keys = []
    for episode in tree.episodes:
        beginnings = [through(episode, turn, sees_result=sees_result) for turn in moves(episode)]
        texts = [case(beginning) for beginning in beginnings]
        distinct.update(zip(texts, beginnings, strict=True))
        keys.append(texts)
    verdicts = dict(zip(distinct, await gather([judge(each) for each in distinct.values()]), strict=True))
    return [[verdicts[text] for text in texts] for texts in keys]
