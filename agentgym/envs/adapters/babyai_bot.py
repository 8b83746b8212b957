"""BabyAI's bot as an adviser, whatever moves the agent has made."""

from collections.abc import Callable, Sequence
from typing import Any

_MAX_SUBGOALS_FOR_A_MOVE = 100


class _BoundedStack(list[Any]):
    """The bot's subgoals. Where the bot sees no way on, it would add to them for ever."""

    added = 0

    def append(self, subgoal: Any) -> None:
        self.added += 1
        if self.added > _MAX_SUBGOALS_FOR_A_MOVE:
            raise RuntimeError("The bot is going round in circles.")
        super().append(subgoal)


class Adviser:
    """The bot must see every move, so it has a world of its own, which catches up only when advice is wanted."""

    def __init__(self, start_level: Callable[[], Any]) -> None:
        self._start_level = start_level
        self._world: Any = None
        self._bot: Any = None
        self._moves_seen = 0
        self._advice: int | None = None

    def advise(self, moves: Sequence[int]) -> int | None:
        """The move to make after all these, or None if the bot knows of none."""
        if self._world is None:
            self._world = self._start_level()
            self._advice = self._plan_anew(keep_map=False)
        for move in moves[self._moves_seen :]:
            self._world.step(move)
            self._moves_seen += 1
            if self._advice is not None:
                self._advice = self._replan(move)
            if self._advice is None:
                self._advice = self._plan_anew(keep_map=True)
            if self._advice is None:  # the bot cannot plan a way to a thing that it saw through a door now closed
                self._advice = self._plan_anew(keep_map=False)
        return self._advice

    def _replan(self, last_move: int | None) -> int | None:
        self._bot.stack = _BoundedStack(self._bot.stack)
        try:
            advice = self._bot.replan(last_move)
        except Exception:  # it gives up in many ways: when any box is opened, and by failing its own assertions
            return None
        finally:
            self._bot.stack = list(self._bot.stack)  # copying a bounded stack for a fork would count as adding to it
        return None if advice == self._world.actions.done else int(advice)

    def _plan_anew(self, *, keep_map: bool) -> int | None:
        """Ask a new bot. Its plan assumes empty hands, so it first empties them."""
        from minigrid.utils.baby_ai_bot import BabyAIBot, DropSubgoal, GoNextToSubgoal

        bot = BabyAIBot(self._world)
        if keep_map:
            bot.vis_mask = self._bot.vis_mask
        self._bot = bot
        if self._world.carrying:
            bot._process_obs()
            free_cell = bot._find_drop_pos()
            bot.stack += [DropSubgoal(bot), GoNextToSubgoal(bot, free_cell)]
        return self._replan(None)
