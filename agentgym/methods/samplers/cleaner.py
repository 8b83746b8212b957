import difflib
from dataclasses import dataclass, replace

from pydantic import PositiveInt

from agentgym.seams import (
    Attempt,
    Episode,
    Needs,
    Runner,
    Share,
    Snapshot,
    StepResult,
    Turn,
    derive_fraction,
    finish_anyway,
    gather,
)


@dataclass(frozen=True)
class Cleaner:
    """CLEANER takes a failed call back, and puts the policy's own correction in its place.

    The correction stands behind the failed call's reasoning if the two calls are alike. If the call still fails after
    `retries` corrections, the error stays and the episode has no more rollbacks. The calls that were taken back are
    in the episode's `drafts`.

    Source: arXiv 2601.15141.

    Provenance: the authors' code.

    Checked against: cases worked out from the paper.

    Where we differ: the environment is rolled back too, by a fork before each call. The old log-probs are computed
    again. In a game, a refused move counts as a failed call.

    Args:
        samples: The episodes for each task.
        retries: The most corrections of one call.
        similarity: A correction at least this like the failed call keeps that call's reasoning.
        probability: The share of episodes with rollback. The others show the model how to go on after an error.
    """

    samples: PositiveInt = 8
    retries: PositiveInt = 3
    similarity: Share = 0.5
    probability: Share = 0.7

    @property
    def needs(self) -> Needs:
        return Needs(forks=True, group_size=self.samples)

    async def __call__(self, runner: Runner) -> list[Episode]:
        return await gather([self._play(runner, index) for index in range(self.samples)])

    async def _play(self, runner: Runner, index: int) -> Episode:
        rolls_back = derive_fraction(runner.seed, str(index), "rollback") < self.probability
        return await runner.run(str(index), subtree=index, take_turn=_Rollback(self) if rolls_back else None)


class _Rollback:
    """Takes the turns of one episode."""

    def __init__(self, settings: Cleaner) -> None:
        self._settings = settings
        self._given_up = False
        self._next: Turn | None = None  # sampled as a correction, and taken as an ordinary turn

    async def __call__(self, attempt: Attempt) -> StepResult:
        if not attempt.turns:  # this may be a second try
            self._given_up = False
            self._next = None
        turn = self._next or await attempt.act()
        self._next = None
        may_roll_back = not self._given_up and _is_call(turn, attempt)
        before = await attempt.here().keep() if may_roll_back else None
        if before is None:
            return await attempt.step(turn)
        try:
            return await self._until_clean(attempt, turn, before)
        finally:
            await finish_anyway(before.close())

    async def _until_clean(self, attempt: Attempt, turn: Turn, before: Snapshot) -> StepResult:
        context = attempt.context
        result = await attempt.step(turn)
        for retry in range(self._settings.retries):
            failed = attempt.turns[-1]
            if not failed.errors or result.ended or not attempt.fits:
                break
            correction = await attempt.act(("correction", retry))
            if not _is_call(correction, attempt):
                self._next = correction
                break
            attempt.drafts += [failed, correction]
            await attempt.go_to(before)
            reasoning = failed.action if self._alike(failed, correction) else None
            action = attempt.splice(context, reasoning, correction.action)
            result = await attempt.step(replace(correction, action=action))
        self._given_up = bool(attempt.turns[-1].errors)
        return result

    def _alike(self, failed: Turn, correction: Turn) -> bool:
        old, new = ("\n".join(map(str, turn.action.messages[0].tool_calls)) for turn in (failed, correction))
        return difflib.SequenceMatcher(None, old, new).ratio() >= self._settings.similarity


def _is_call(turn: Turn, attempt: Attempt) -> bool:
    """In an environment without tools, every reply is a move."""
    return bool(turn.action.messages[0].tool_calls or not attempt.env.tools)
