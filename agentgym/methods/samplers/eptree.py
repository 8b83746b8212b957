import bisect
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from agentgym.seams import (
    Attempt,
    ConfigError,
    Episode,
    Needs,
    Node,
    Runner,
    Snapshot,
    StepResult,
    finish_anyway,
    gather,
)


@dataclass(frozen=True, order=True)
class _Place:
    """A token to sample again. The first in order is the most surprising."""

    sureness: float
    branch: str
    turn: int
    token: int
    action: Node = field(compare=False)
    before: Snapshot | None = field(default=None, compare=False)
    """The state before the action."""


@dataclass(frozen=True)
class EPTree:
    """TreeRL's EPTree branches at the tokens where the policy was least sure.

        episodes = trees * (1 + rounds * points * branches)

    Each subtree starts as one whole episode. In each round, its `points` least likely tokens that have not been used
    are each played out `branches` times. A branch's own first token is never chosen.

    Source: arXiv 2506.11902.

    Provenance: the authors' code.

    Checked against: cases worked out from the paper.

    Where we differ: `at = "turn"` is ours. A stop word closes only its own reply. If a subtree has too few places,
    the remaining episodes start afresh.

    Args:
        trees: The subtrees for each task.
        points: The places at which a round branches each subtree.
        rounds: The rounds of branching.
        branches: The episodes from each place.
        at: With "turn", a whole turn is ranked by its tokens' mean log-prob, and is sampled again whole.
        stop_words: A reply does not branch after the token that completes one of these.
    """

    trees: PositiveInt = 6
    points: NonNegativeInt = 2
    rounds: NonNegativeInt = 1
    branches: PositiveInt = 2
    at: Literal["token", "turn"] = "token"
    stop_words: tuple[Annotated[str, Field(min_length=1)], ...] = ()

    @property
    def needs(self) -> Needs:
        return Needs(forks=True, group_size=self.trees * (1 + self.rounds * self.points * self.branches))

    async def __call__(self, runner: Runner) -> list[Episode]:
        subtrees = await gather([self._grow(runner, subtree) for subtree in range(self.trees)])
        return [episode for episodes in subtrees for episode in episodes]

    async def _grow(self, runner: Runner, subtree: int) -> list[Episode]:
        ranking = _Ranking(self.rounds * self.points)

        async def play(branch: str, place: _Place | None) -> Episode:
            take_turn = functools.partial(self._take_turn, ranking, branch, place)
            start = place.before if place else None
            episode = await runner.run(branch, subtree=subtree, start=start, take_turn=take_turn)
            if episode.error is not None:
                ranking.forget(branch)
            return episode

        try:
            episodes = [await play(str(subtree), None)]
            for number in range(self.rounds):
                places = [place for place in await ranking.draw(self.points) for _ in range(self.branches)]
                episodes += await gather([play(f"{subtree}.{number}.{n}", place) for n, place in enumerate(places)])
        finally:
            await finish_anyway(ranking.close())
        return episodes

    async def _take_turn(self, ranking: "_Ranking", branch: str, start: _Place | None, attempt: Attempt) -> StepResult:
        if not attempt.has_tokens:
            raise ConfigError('The "eptree" sampler needs a model\'s log-probs. With this agent, use sampler="tree".')
        number = len(attempt.turns)
        opens_the_branch = number == (start.turn if start else 0)
        if opens_the_branch:
            ranking.forget(branch)  # this may be a second try
        if opens_the_branch and start:
            turn = await attempt.act_again(start.action, start.token)
        else:
            turn = await attempt.act()
        action = turn.action
        sureness = await self._sureness(action)
        if self.at == "turn":
            by_token = {} if opens_the_branch else {0: fmean(sureness)}
        else:
            first = action.reused + 1 if opens_the_branch else 0  # a branch's first token is the choice that made it
            by_token = {token: sureness[token] for token in range(first, self._open_tokens(attempt, action))}
        places = [_Place(value, branch, number, token, action) for token, value in by_token.items()]
        await ranking.offer(places, attempt)
        return await attempt.step(turn)

    async def _sureness(self, action: Node) -> Sequence[float]:
        """A number for each token, of which the lowest are branched at."""
        return action.logprobs

    def _open_tokens(self, attempt: Attempt, action: Node) -> int:
        """How many of an action's tokens may be branched at."""
        words = [word.lower() for word in self.stop_words]

        def has_a_stop_word(count: int) -> bool:
            return any(word in attempt.decode(action.tokens[:count]).lower() for word in words)

        return bisect.bisect_left(range(len(action.tokens)), True, key=has_a_stop_word)


class _Ranking:
    """The most surprising places so far. An action is known before it is taken, so only a leader costs a fork."""

    def __init__(self, wanted: int) -> None:
        self._wanted = wanted
        self._leaders: list[_Place] = []
        self._drawn: list[_Place] = []
        self._open: list[Snapshot] = []

    async def offer(self, places: Sequence[_Place], attempt: Attempt) -> None:
        leading = sorted([*self._leaders, *places])[: self._wanted]
        new_leaders = [place for place in leading if place.before is None]
        if not new_leaders:
            return
        kept = await attempt.here().keep()
        if kept is None:
            return
        self._open.append(kept)
        new_leaders = [replace(place, before=kept) for place in new_leaders]
        self._leaders = sorted([*self._leaders, *new_leaders])[: self._wanted]
        await self._release()

    def forget(self, branch: str) -> None:
        """Drop the places of a try that failed, since no episode that is trained on runs through them."""
        self._leaders = [place for place in self._leaders if place.branch != branch]

    async def draw(self, count: int) -> list[_Place | None]:
        """The next round's places, which stay open until the round after. None is the root."""
        self._drawn = self._leaders[:count]
        self._leaders = self._leaders[count:]
        self._wanted -= count
        await self._release()
        return [*self._drawn, *[None] * (count - len(self._drawn))]

    async def _release(self) -> None:
        """Close one snapshot at a time, since other episodes change the ranking during each wait."""
        while True:
            needed = {place.before for place in self._leaders + self._drawn}
            unneeded = [snapshot for snapshot in self._open if snapshot not in needed]
            if not unneeded:
                return
            self._open.remove(unneeded[0])
            await unneeded[0].close()

    async def close(self) -> None:
        await gather([snapshot.close() for snapshot in self._open])
