"""RLAnything has two parts: a reward that collects a judge's votes, and an advantage that compares them."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from pydantic import NonNegativeFloat, PositiveInt

from agentgym.methods.baselines import Single, centre, is_flat
from agentgym.methods.judging import ask, conversation_with
from agentgym.methods.turn_scores import case, judge_moves, move_scores, on_turns
from agentgym.seams import (
    ConfigError,
    Episode,
    FloatArray,
    Message,
    ModelOption,
    Needs,
    RecipeInfo,
    RunContext,
    Share,
    Tree,
    Turn,
    derive_seed,
    gather,
)

_VOTES = "turn_votes"
_UNREADABLE_REWARD = -2.0
_QUESTION = 'Did the agent\'s last turn bring it closer to the goal? End your reply with "Vote: +1" or "Vote: -1".'
_VOTE = re.compile(r"(?:\bvote\W{0,3}:|^)[\s*]*([+-]?1)[\s*.]*\Z", re.IGNORECASE)


class _Vote(NamedTuple):
    value: int
    """It is 0 if the reply cannot be read."""
    turn: Turn | None = None
    """The judge's reply as a turn of its own, if the judge is trained."""


@dataclass(frozen=True)
class TurnVotes:
    """RLAnything's judge votes +1 or -1 on each turn several times, and can learn from agreeing with the outcome.

        x = O + mean(votes)
        reward of a vote = x * vote, or -2 if it cannot be read

    O is +1 for a success and -1 for a failure. The mean vote is each turn's score "turn_votes", which the advantage
    `rlanything` reads. With `models.judge.train = true`, each vote joins the tree as an episode of the judge's.

    Source: arXiv 2602.02488.

    Provenance: the authors' code.

    Checked against: vectors from the authors' code.

    Where we differ: their code counts a vote that cannot be read as 0, and by default it is an error here. The prompt
    is ours. The judge is trained on its reply as the tokenizer writes it, which may not be the very tokens that it
    sampled.

    Args:
        judge: The model that votes.
        votes: The votes on each turn.
        temperature: The temperature of the judge's replies. If it is trained, make this the `rollout.temperature`.
        unreadable: With "abstain", a vote that cannot be read counts as 0. It always does if the judge is trained.
        train_between: The judge learns only from groups whose rate of success is in this range.
        max_tokens: The most tokens in the judge's reply.
    """

    judge: ModelOption = "judge"
    votes: PositiveInt = 3
    temperature: NonNegativeFloat = 1.0
    unreadable: Literal["error", "abstain"] = "error"
    train_between: tuple[Share, Share] = (0.2, 0.8)
    max_tokens: PositiveInt = 512

    async def __call__(self, tree: Tree, run: RunContext) -> Tree:
        seed = derive_seed(run.seed, run.step, tree.task, tree.seed)
        votes = await judge_moves(tree, partial(self._votes_on, seed=seed), sees_result=True)
        means = [[fmean(vote.value for vote in on_move) for on_move in own] for own in votes]
        scored = tree.with_rewards(_VOTES, list(map(on_turns, tree.episodes, means)), weight=0)
        if not self.judge.player or not _success_between(tree, self.train_between):
            return scored
        lessons = [
            self._lesson(vote, _outcome(episode) + means[number][move], f"{number}.{move}")
            for number, episode in enumerate(tree.episodes)
            for move, on_move in enumerate(votes[number])
            for vote in on_move
        ]
        return replace(scored, episodes=(*scored.episodes, *lessons))

    async def _votes_on(self, so_far: Episode, seed: int) -> list[_Vote]:
        request = f"{case(so_far)}\n\n{_QUESTION}"
        return await gather([self._vote(request, derive_seed(seed, request, number)) for number in range(self.votes)])

    async def _vote(self, request: str, seed: int) -> _Vote:
        judge = self.judge
        if self.unreadable == "error" and not judge.player:
            return _Vote(
                await ask(judge, request, _read, max_tokens=self.max_tokens, temperature=self.temperature, seed=seed)
            )
        conversation = conversation_with(request)
        reply = await judge.chat(conversation, max_tokens=self.max_tokens, temperature=self.temperature, seed=seed)
        value = 0 if reply.cut_short else (_read(reply.content) or 0)
        if not judge.player:
            return _Vote(value)
        *_, action = await judge.tokenize(
            [*conversation, Message("assistant", reply.content, reasoning=reply.reasoning)]
        )
        if reply.cut_short:  # it never wrote the token that ends a reply
            action = replace(action, tokens=action.tokens[:-1], stop_reason="length")
        return _Vote(value, Turn(action))

    def _lesson(self, vote: _Vote, signal: float, subject: str) -> Episode:
        assert vote.turn is not None
        return Episode(
            vote.turn.action.parent,
            (vote.turn,),
            {"vote": signal * vote.value if vote.value else _UNREADABLE_REWARD},
            replayed="train",  # so that it counts in no rate of success
            player=self.judge.player,
            notes={"vote_on": subject},
        )


@dataclass(frozen=True)
class RLAnything:
    """RLAnything adds a judge's mean vote on each turn to the outcome, and compares the episodes turn by turn.

        x_k = O + mean(votes on turn k)
        A_k = (x_k - mean(x_k)) / pstd(x_k), over the episodes that reach turn k

    O is +1 for a success and -1 for a failure. The votes come from the reward `turn_votes`. If the judge is trained,
    the rewards of the votes on one turn are standardised in the same way.

    Source: arXiv 2602.02488.

    Provenance: the authors' code.

    Checked against: vectors from the authors' code.

    Where we differ: in their code a turn that only one episode reaches keeps its raw x, and by default it gets 0 here.
    Their third part, in which a model rewrites tasks to be harder or easier, is specific to each environment and is
    left out.

    Args:
        single: What a turn gets that only one episode reaches. "reward" gives x, as the authors' code does.
        train_between: A group whose rate of success is outside this range is not trained on.
    """

    single: Single = "zero"
    train_between: tuple[Share, Share] = (0.125, 0.875)

    @property
    def needs(self) -> Needs:
        return Needs(groups=True, by_turn=True, check_recipe=_check_recipe)

    def __call__(self, trees: Sequence[Tree]) -> list[Sequence[FloatArray | None]]:
        return [self._of_group(tree) for tree in trees]

    def _of_group(self, tree: Tree) -> Sequence[FloatArray | None]:
        episodes = tree.episodes
        if all("vote_on" in episode.notes for episode in episodes):
            subjects = [episode.notes["vote_on"] for episode in episodes]
            return list(_standardised([episode.reward for episode in episodes], subjects, "zero")[:, None])
        if not _success_between(tree, self.train_between):
            return [None] * len(episodes)
        signals = [_outcome(episode) + move_scores(episode, _VOTES) for episode in episodes]
        numbers = [number for own in signals for number in range(len(own))]
        advantages = _standardised(np.concatenate(signals), numbers, self.single)
        ends = np.cumsum([len(own) for own in signals])
        return list(map(on_turns, episodes, np.split(advantages, ends[:-1])))


def _standardised(values: ArrayLike, pools: Sequence[Hashable], single: Single) -> FloatArray:
    """Each value's distance from the mean of its pool, in population standard deviations."""
    members: dict[Hashable, list[int]] = defaultdict(list)
    for index, pool in enumerate(pools):
        members[pool].append(index)
    result = np.array(values, dtype=np.float64)
    for indices in members.values():
        own = result[indices]
        if len(own) > 1 or single == "zero":
            result[indices] = 0 if is_flat(own) else centre(own) / own.std()
    return result


def _outcome(episode: Episode) -> float:
    return 1.0 if episode.success else -1.0


def _success_between(tree: Tree, bounds: tuple[float, float]) -> bool:
    lowest, highest = bounds
    return lowest <= fmean(episode.success for episode in tree.episodes) <= highest


def _read(reply: str) -> int | None:
    found = _VOTE.search(reply)
    return int(found[1]) if found else None


def _check_recipe(recipe: RecipeInfo) -> None:
    if not any(reward.name == _VOTES for reward in recipe.plugins["rewards"]):
        raise ConfigError('The advantage "rlanything" reads a judge\'s votes. Add rewards.turn_votes=true.')
