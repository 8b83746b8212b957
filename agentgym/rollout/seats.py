"""Turns a game, as it was played, into an episode for each seat."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from agentgym.core.tree import Episode, Node, Turn
from agentgym.gym.players.seating import POLICY, TEAM_REWARD, WINNERS, game_scores

_SharedTurns: TypeAlias = dict[tuple[Turn, Node | None, float | None], Turn]


def episodes_by_seat(games: Sequence[Episode], learners: Mapping[str, str]) -> list[Episode]:
    """The episodes of the first seat, then those of the second, and so on. A seat that never moved has none.

    While a game is played it is one episode, in which a turn's observation is that of the seat that moves next.

    Args:
        learners: The role of the model at each seat.
    """
    if not learners:
        return list(games)
    shared: _SharedTurns = {}
    episodes = []
    for seat, role in learners.items():
        is_first = seat == next(iter(learners))
        for number, game in enumerate(games):
            if any(turn.seat == seat for turn in game.turns) or (is_first and not game.turns):
                own = _as_seen_from(seat, game, shared)
                episodes.append(replace(own, game=number, player=None if role == POLICY else role))
    return episodes


def _team_rewards(seat: str, game: Episode) -> dict[Turn, float]:
    """Each reward of the team goes to the seat's latest move, or to its first if it has not moved yet."""
    moves = [turn for turn in game.turns if turn.seat == seat and not turn.summary]
    if not moves:
        return {}
    paid: dict[Turn, float] = {}
    latest = moves[0]
    for turn in game.turns:
        if turn in moves:
            latest = turn
        if TEAM_REWARD in turn.rewards:
            paid[latest] = paid.get(latest, 0.0) + turn.rewards[TEAM_REWARD]
    return paid


def _as_seen_from(seat: str, game: Episode, shared: _SharedTurns) -> Episode:
    team_rewards = _team_rewards(seat, game)
    answers = {turn.observation.parent: turn.observation for turn in game.turns if turn.observation}
    turns = []
    for turn in game.turns:
        if turn.seat == seat:
            answer = answers.get(turn.action)
            paid = team_rewards.get(turn)
            rewards = turn.rewards if paid is None else {**turn.rewards, TEAM_REWARD: paid}
            turns.append(shared.setdefault((turn, answer, paid), replace(turn, observation=answer, rewards=rewards)))
    episode = replace(
        game,
        prompt=turns[0].action.path()[0] if turns else game.prompt,
        turns=tuple(turns),
        drafts=tuple(turn for turn in game.drafts if turn.seat == seat),
        seat=seat,
    )
    if not game.payoffs:
        return episode
    payoff = game.payoffs[seat]
    if seat == game.seat:  # its reward came through `step`, where a wrapper may have changed it
        return episode
    scores = game_scores(seat, payoff, game.turns[-1].notes.get(WINNERS) if game.turns else None)
    return replace(episode, outcome_rewards={"outcome": payoff}, success=bool(scores["win"]), scores=scores)
