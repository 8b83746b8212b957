"""`agentgym.MultiplayerEnv`: a game in which several players take turns."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

from agentgym.base.errors import ConfigError, InfrastructureError, suggest
from agentgym.base.seeds import derive_seed
from agentgym.core.messages import Action, Message, observation_entry
from agentgym.core.tasks import Task, Tasks, numbered_tasks
from agentgym.gym.env import Env, Info, Start, Step, not_running
from agentgym.gym.grading import finite
from agentgym.gym.players.seating import POLICY, TEAM_REWARD, WINNERS, Seating, game_scores
from agentgym.gym.players.speaker import ChatModel, Speaker, chat_model, read_sampling

T = TypeVar("T")

_SCRIPTED = ("random", "solver", "oracle")
_FORFEIT_PAYOFF = -1.5  # this and the next are SPIRAL's
_OTHERS_PAYOFF = 0.5


class MultiplayerEnv(Env):
    """A game for several players, each of whom sees only what it is told.

    A subclass lists its `seats`, and writes `begin` and `move`. Those use `tell`, `end` and `forfeit`, and keep
    `to_move` up to date. `random_action` and `oracle` give a move for the seat that is to move.

    The policy takes the task's seat, and the default tasks take each seat in turn. Other players move inside `step`,
    unless they are being trained too. Then `step` returns the observation of whichever of those seats moves next, and
    names it in `info["seat"]`. The reward that `step` returns is always that of the task's seat.

    Args:
        opponent: Who takes the other seats: "random", "solver", "policy" for self-play, or any model.
        players: A player for each seat by its name, in place of `opponent`. At least one is "policy".
        heldout_opponent: Who takes the other seats on held-out tasks, if that is someone else.
        opponent_sampling: The `temperature` (0 by default) and `max_tokens` (1,024) of a model that is not trained.
    """

    seats: ClassVar[Sequence[str]] = ("first", "second")
    """The names of the seats."""
    to_move: str
    """The seat whose turn it is. It starts as the first."""

    _oracle_can_lose = True

    def __init__(
        self,
        opponent: Any = None,
        *,
        players: Mapping[str, Any] | None = None,
        heldout_opponent: Any = None,
        opponent_sampling: Mapping[str, Any] | None = None,
    ) -> None:
        if players is not None:
            _check_players(players, self.seats, opponent)
        self.tasks = _tasks_in_turn(tuple(self.seats))
        self._opponent = _player("random" if opponent is None else opponent)
        self._fixed_players = {seat: _player(source) for seat, source in (players or {}).items()}
        self._heldout_opponent = None if heldout_opponent is None else _player(heldout_opponent)
        self._sampling = read_sampling("opponent_sampling", opponent_sampling)
        self._speakers: dict[str, Speaker] = {}
        self._payoffs: dict[str, float] = {}
        self._team_reward: float | None = None
        self._turn_notes: dict[str, Any] = {}
        self._refused: str | None = None
        """The seat that has just forfeited."""
        self._running = False

    def begin(self) -> None:
        """Set up a game for `self.task`, and tell each seat the rules and what it may know."""
        raise NotImplementedError(f"{type(self).__name__} must define begin.")

    def move(self, reply: str) -> None:
        """Make the move of the seat `to_move`. The reply is its text, without its reasoning."""
        raise NotImplementedError(f"{type(self).__name__} must define move.")

    def tell(self, text: str, to: str | None = None) -> None:
        """Add a line to the next observation of one seat, or by default of every seat."""
        for seat in self.seats if to is None else [self._known(to)]:
            self._unread[seat].append(text)

    def reward_team(self, reward: float) -> None:
        """Pay every seat alike before the game ends. It becomes the reward "team" of each seat's latest turn."""
        self._team_reward = (self._team_reward or 0.0) + finite(TEAM_REWARD, reward)

    def note_turn(self, **notes: Any) -> None:
        """Leave values that JSON can hold for methods to read, in the `notes` of the latest turn that is trained."""
        self._turn_notes |= notes

    def end(self, payoffs: Mapping[str, float], *, winners: Sequence[str] | None = None) -> None:
        """End the game with a payoff for every seat. The seats that succeed are `winners`, or those paid above 0."""
        if payoffs.keys() != set(self.seats):
            raise ConfigError(f"end() needs a payoff for each of {', '.join(self.seats)}, and got {payoffs!r:.80}.")
        self._payoffs = {seat: finite(seat, payoffs[seat]) for seat in self.seats}
        if winners is not None:
            self._turn_notes[WINNERS] = [self._known(seat) for seat in winners]

    def forfeit(self, reason: str) -> None:
        """End the game for a move that is not allowed. The mover gets -1.5, and every other seat 0.5."""
        self.tell(reason, to=self.to_move)
        self.tell(f"{self.to_move} made a move that is not allowed, and loses.")
        self._refused = self.to_move
        self.end({seat: _FORFEIT_PAYOFF if seat == self.to_move else _OTHERS_PAYOFF for seat in self.seats})

    async def areset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        """Pick the task, call `begin`, and let the others move. A subclass overrides `begin`, and not this."""
        if not hasattr(self, "_opponent"):
            raise ConfigError(f"{type(self).__name__}.__init__ must call super().__init__(**options).")
        _, info = await super().areset(seed=seed, options=options)
        self._unread: dict[str, list[str]] = {seat: [] for seat in self.seats}
        self._payoffs = {}
        self._team_reward = None
        self._turn_notes = {}
        self._refused = None
        self.to_move = self.seats[0]
        await self._call(self.begin)
        self._take_seats()
        await self._let_others_move()
        self._running = True
        return self._read(self._addressed.seat), info | {"seat": self._addressed.seat}

    async def astep(self, action: Action) -> Step:
        """Make a move. It is ignored if the others ended the game before the first observation."""
        reply = Message.from_action(action).text
        if not self._running:
            raise not_running()
        self._running = False  # stays so if this step fails half-way
        self._refused = None
        if not self._payoffs:
            await self._call(functools.partial(self.move, reply))
        refused = self._refused
        unseen = await self._let_others_move()
        seating = self._addressed
        error = "malformed" if refused == seating.seat else None
        message = Message("user", self._read(seating.seat), error=error)
        info: Info = {"messages": [observation_entry(message)], "seat": seating.seat, "unseen": unseen}
        team_reward = self._team_reward or 0.0
        winners = self._turn_notes.get(WINNERS)
        if self._team_reward is not None:
            info["turn_rewards"] = {TEAM_REWARD: team_reward}
        if self._turn_notes:
            info["turn_notes"] = self._turn_notes
        self._team_reward = None
        self._turn_notes = {}
        if not self._payoffs:
            self._running = True
            return message.text, team_reward, False, False, info
        payoff = self._payoffs[seating.own_seat]
        info["outcome_rewards"] = {"outcome": payoff}
        info["episode_scores"] = game_scores(seating.own_seat, payoff, winners)
        info["success"] = bool(info["episode_scores"]["win"])
        info["payoffs"] = dict(self._payoffs)
        return message.text, payoff + team_reward, True, False, info

    @property
    def _addressed(self) -> Seating:
        assert self._gym_seating is not None
        return self._gym_seating

    @property
    def _gym_asks_models(self) -> bool:
        players = [self._opponent, self._heldout_opponent, *self._fixed_players.values()]
        return not all(isinstance(player, str | None) for player in players)

    def _plays_itself(self, tasks: Sequence[Task]) -> bool:
        return POLICY in self._opponents(tasks)

    def _opponents(self, tasks: Sequence[Task]) -> list[str | ChatModel]:
        seatings = map(self._players_of, tasks)
        others = (player for own_seat, players in seatings for seat, player in players.items() if seat != own_seat)
        return list(dict.fromkeys(others))

    @property
    def _gym_seconds_waited(self) -> float:
        return sum(speaker.seconds for speaker in self._speakers.values())

    def _evaluation_notes(self, tasks: Sequence[Task]) -> dict[str, str]:
        if self._plays_itself(tasks):
            raise ConfigError(
                "An agent that plays itself has no rate of success. Name an opponent, as in opponent=random."
            )
        names = [player if isinstance(player, str) else player._name() for player in self._opponents(tasks)]
        return {"opponent": ", ".join(names)}

    def _players_of(self, task: Task) -> tuple[str, dict[str, str | ChatModel]]:
        """The task's seat, and the player at each seat."""
        fixed = self._fixed_players
        own_seat = self._known(task.get("seat") or self.seats[derive_seed("seat", task.id) % len(self.seats)])
        if fixed and fixed[own_seat] != POLICY:
            own_seat = next(seat for seat, player in fixed.items() if player == POLICY)
        players = fixed or dict.fromkeys(self.seats, self._opponent)
        if task.split == "heldout" and self._heldout_opponent:
            players = dict.fromkeys(self.seats, self._heldout_opponent)
        return own_seat, players | {own_seat: POLICY}

    def _take_seats(self) -> None:
        own_seat, players = self._players_of(self.task)
        learners: dict[str, str] = {}
        self._scripted: dict[str, str] = {}
        self._speakers = {}
        for seat, player in players.items():
            if player == POLICY:
                learners[seat] = POLICY
            elif isinstance(player, str):
                self._scripted[seat] = player
            elif role := player._learning_role():
                learners[seat] = role
            else:
                self._speakers[seat] = Speaker(player, self._sampling)
                self._speakers[seat].begin(self.system_prompt, int(self.np_random.integers(2**32)))
        self._gym_seating = Seating(own_seat, own_seat, learners)

    async def _let_others_move(self) -> str:
        """Play until a seat that learns is to move, and return what the other models wrote meanwhile."""
        written = []
        while not self._payoffs and self._known(self.to_move) not in self._addressed.learners:
            if self.to_move in self._speakers:
                reply = await self._ask(self._speakers[self.to_move])
                written.append(f"{self.to_move} wrote: {reply}")
            else:
                reply = Message.from_action(await self._call(self._scripted_move)).text
            await self._call(functools.partial(self.move, reply))
        if self._payoffs:
            self._gym_seating = replace(self._addressed, payoffs=dict(self._payoffs))
        else:
            self._gym_seating = replace(self._addressed, seat=self.to_move)
        return "\n".join(written)

    async def _ask(self, speaker: Speaker) -> str:
        speaker.hear(Message("user", self._read(self.to_move)))
        reply = await speaker.reply()
        if reply.error or (reply.cut_short and not reply.content.strip()):
            raise InfrastructureError(
                "The opponent's reply was withheld, or ran out of tokens before it made a move. "
                "Raise opponent_sampling.max_tokens, or try another model."
            )
        return reply.content

    def _scripted_move(self) -> Action:
        if self._scripted[self.to_move] == "random":
            return self.random_action(self.np_random)
        try:
            return self.oracle()
        except NotImplementedError as error:
            raise ConfigError(f"{error} Without one there is no solver, so choose another opponent.") from None

    def _read(self, seat: str) -> str:
        lines = self._unread[seat]
        self._unread[seat] = []
        return "\n".join(lines)

    def _known(self, seat: str) -> str:
        if seat not in self.seats:
            raise ConfigError(f'There is no seat "{seat}". {suggest(str(seat), self.seats)}')
        return seat

    async def _call(self, function: Callable[[], T]) -> T:
        return await self._thread.run(function) if self.blocking else function()


def _player(source: Any) -> str | ChatModel:
    return source if source in (POLICY, *_SCRIPTED) else chat_model("opponent", source)


def _check_players(players: object, seats: Sequence[str], opponent: object) -> None:
    if opponent is not None:
        raise ConfigError("players names every seat's player, so opponent would have no effect. Give only one.")
    if not isinstance(players, Mapping) or players.keys() != set(seats):
        raise ConfigError(f"players must name a player for each of {', '.join(seats)}, and is {players!r:.80}.")
    if POLICY not in players.values():
        raise ConfigError(f'players leaves the policy no seat. Make one of them "{POLICY}".')


@functools.cache
def _tasks_in_turn(seats: tuple[str, ...]) -> Tasks:
    numbered = enumerate(numbered_tasks())
    return Tasks(Task(number, "", {"seat": seats[number % len(seats)]}, task.split) for number, task in numbered)
