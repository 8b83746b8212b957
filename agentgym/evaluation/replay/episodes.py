"""Gives stored episodes the rewards that their actions earn now."""

import asyncio
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

from agentgym.agents.loading import load_agent
from agentgym.base.concurrency import gather
from agentgym.core.tree import Episode, Tree, Turn
from agentgym.evaluation.replay.turns import Replay
from agentgym.gym.factory import EnvFactory
from agentgym.rollout.env_info import EnvInfo
from agentgym.rollout.settings import RolloutSettings
from agentgym.rollout.task_setup import TaskSetup

_ENDED_FROM_OUTSIDE = ("turn_limit", "token_limit", "time_limit", "image_limit")


def regrade_trees(trees: Sequence[Tree], make_env: EnvFactory, info: EnvInfo, settings: RolloutSettings) -> list[Tree]:
    loaded = load_agent(_never_asked)
    settings = settings.model_copy(update={"context": None})
    agent = loaded.make(settings.temperature, settings.stop, settings.max_context_tokens)
    slots = asyncio.Semaphore(settings.concurrency)

    async def of_tree(tree: Tree) -> Tree:
        setup = TaskSetup(info.off_the_loop(make_env), agent, settings, tree.task, tree.seed)
        paid_turns: dict[Any, Turn] = {}
        episodes = await gather([_regrade_episode(setup, episode, slots, paid_turns) for episode in tree.episodes])
        return replace(tree, env=info.name_for(tree.task), episodes=tuple(episodes))

    return list(loaded.run(gather([of_tree(tree) for tree in trees])))


def _never_asked(messages: object, tools: object) -> NoReturn:
    raise AssertionError("A replay takes the stored actions.")


async def _regrade_episode(
    setup: TaskSetup, stored: Episode, slots: asyncio.Semaphore, paid_turns: dict[Any, Turn]
) -> Episode:
    """The episode keeps its nodes, with their tokens. Turns that were shared and are paid alike stay shared."""
    moves = [turn for turn in stored.turns if not turn.summary]
    if stored.ending == "time_limit" and moves and moves[-1].observation is None:
        moves.pop()  # its time ran out before the environment answered
    if stored.error is not None or not moves:
        return replace(stored, advantages=None)
    replay = Replay(setup, stored, moves, checks_last_observation=False)
    replayed = await replay.run(slots)
    if replayed.ending in _ENDED_FROM_OUTSIDE and stored.ending not in _ENDED_FROM_OUTSIDE:
        raise replay.another_course("it goes on after its last turn")
    paid = {}
    for turn, again in zip(moves, replayed.turns, strict=True):
        key = (turn, tuple(again.rewards.items()), tuple(again.scores.items()), json.dumps(again.notes))
        notes = {**turn.notes, **again.notes}  # those that a plug-in left are kept
        paid[turn] = paid_turns.setdefault(key, replace(turn, rewards=again.rewards, scores=again.scores, notes=notes))
    return replace(
        stored,
        turns=tuple(paid.get(turn, turn) for turn in stored.turns),
        outcome_rewards=replayed.outcome_rewards,
        success=replayed.success,
        scores=replayed.scores,
        payoffs=replayed.payoffs,
        ending=stored.ending if replayed.ending in _ENDED_FROM_OUTSIDE else replayed.ending,
        advantages=None,
    )
