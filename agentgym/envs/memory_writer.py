"""MemoPilot's environment, in which the agent writes the memory of a frozen player."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from agentgym.base.errors import ConfigError
from agentgym.base.seeds import derive_seed
from agentgym.base.validation import validate, whole_number
from agentgym.core.messages import Action, Message
from agentgym.core.observations import shorten
from agentgym.gym.env import Env, Info, Start, Step, not_running, opening, tasks_of
from agentgym.gym.players.speaker import Speaker, chat_model, read_sampling
from agentgym.gym.registry import EnvSource, env_factory
from agentgym.gym.steps import read_start, read_step

_MOST_MOVES = 200
_MOST_RECORD_CHARS = 6000
_INSTRUCTIONS = (
    "A player plays several games against the same opponent, and remembers nothing from one to the next. After each "
    "game you are shown its record. Reply with the memory that the player is to be given for the next game. It takes "
    "the place of the last memory."
)


class _Played(NamedTuple):
    record: str
    score: float
    won: bool


class MemoryWriter(Env):
    """Write the memory with which a frozen player plays its next game, and earn that game's score.

    Args:
        game: The environment that the player plays. Every game of an episode has the same task and another seed.
        game_options: Its options, such as its `opponent`.
        player: The model that plays. Without one, a script says the memory's lines, one a move, and then moves at
            random.
        player_sampling: The player's `temperature` (0 by default) and `max_tokens` (1,024).
        games: The games in an episode. The first is played with no memory, and earns nothing.
        max_memory_chars: A longer memory is cut to this length.
    """

    system_prompt = _INSTRUCTIONS
    blocking = False
    shared: ClassVar[Sequence[str]] = ("_make_game", "_player")

    def __init__(
        self,
        game: EnvSource = "RockPaperScissors-v1",
        *,
        game_options: Mapping[str, Any] | None = None,
        player: Any = None,
        player_sampling: Mapping[str, Any] | None = None,
        games: int = 4,
        max_memory_chars: int = 2000,
    ) -> None:
        if player is None and player_sampling:
            raise ConfigError("player_sampling has no effect without a player. Name its model with player=MODEL.")
        self._make_game = env_factory(game, dict(game_options or {}))
        self._player = None if player is None else chat_model("player", player)
        self._sampling = read_sampling("player_sampling", player_sampling)
        self._games = validate("games", games, whole_number(2))
        self._max_memory_chars = validate("max_memory_chars", max_memory_chars, whole_number(1))
        with contextlib.closing(self._make_game()) as sample:
            self.tasks = tasks_of(sample)
            self._oracle_can_lose = sample._oracle_can_lose
        self._running = False
        self._seconds_waited = 0.0

    async def areset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        _, info = await super().areset(seed=seed, options=options)
        self._seed = int(self.np_random.integers(2**32))
        self._played = 0
        self._seconds_waited = 0.0
        self._won_all = True
        first = await self._play("")
        self._running = True
        return first.record, info

    async def astep(self, action: Action) -> Step:
        memory = Message.from_action(action).content.strip()[: self._max_memory_chars]
        if not self._running:
            raise not_running()
        self._running = False  # stays so if the game fails half-way
        game = await self._play(memory)
        self._won_all &= game.won
        is_last = self._played == self._games
        info: Info = {"turn_rewards": {"game": game.score}}
        if is_last:
            info["success"] = self._won_all
        self._running = not is_last
        return game.record, game.score, is_last, False, info

    def oracle(self) -> Action:
        """The moves that the game's own oracle would make in the next game, one on each line."""
        moves = []
        with contextlib.closing(self._make_game()) as game:
            game.reset(seed=self._next_seed, options={"task": self.task.id})
            for _ in range(_MOST_MOVES):
                move = game.oracle()
                moves.append(" ".join(Message.from_action(move).text.split()))
                if read_step(game.step(move)).ended:
                    break
        return "\n".join(moves)

    @property
    def _next_seed(self) -> int:
        return derive_seed(self._seed, self._played) % 2**32

    @property
    def _gym_asks_models(self) -> bool:
        return self._player is not None

    @property
    def _gym_seconds_waited(self) -> float:
        return self._seconds_waited

    async def _play(self, memory: str) -> _Played:
        """One game, in an environment of its own, so that a fork has nothing to copy."""
        began = time.perf_counter()
        game = self._make_game()
        try:
            moves, score, won = await self._play_in(game, memory)
        finally:
            await game.aclose()
            if self._player:
                self._seconds_waited += time.perf_counter() - began
        self._played += 1
        record = shorten("\n".join(moves), _MOST_RECORD_CHARS)
        return _Played(f"Game {self._played} of {self._games}:\n{record}\nScore: {score:.3g}", score, won)

    async def _play_in(self, game: Env, memory: str) -> tuple[list[str], float, bool]:
        seed = self._next_seed
        first = read_start(*await game.areset(seed=seed, options={"task": self.task.id}))
        speaker = Speaker(self._player, self._sampling) if self._player else None
        if speaker:
            instructions, earlier = opening(game)
            recalled = f"Your memory of earlier games:\n{memory}" if memory else ""
            speaker.begin("\n\n".join(filter(None, [instructions, recalled])), seed)
            speaker.hear(*earlier, first)
        script = iter(filter(None, memory.splitlines()))
        rng = np.random.default_rng(seed)
        lines = [first.text]
        score = 0.0
        for _ in range(_MOST_MOVES):
            move: Action
            if speaker:
                reply = await speaker.reply(game.tools)
                move = Message("assistant", reply.content, reply.tool_calls) if reply.tool_calls else reply.content
            else:
                move = next(script, None) or game.random_action(rng)
            step = await game.astep(move)
            result = read_step(step)
            score += float(step[1])
            lines += [f"Player: {Message.from_action(move).text}", *(message.text for message in result.messages)]
            if result.ended:
                return lines, score, result.success
            if speaker:
                speaker.hear(*result.messages)
        return lines, score, False
