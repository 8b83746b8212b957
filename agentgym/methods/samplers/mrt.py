"""MRT has two parts: a sampler that forces early answers, and an advantage that takes them as its baseline."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Annotated

from pydantic import Field, PositiveInt

from agentgym.methods.samplers.tree import Lottery
from agentgym.seams import (
    Attempt,
    ConfigError,
    Episode,
    Needs,
    RecipeInfo,
    Runner,
    Snapshot,
    StepResult,
    Tree,
    finish_anyway,
    gather,
    with_needs,
)

_FORCED = "forced_answer"


@dataclass(frozen=True)
class ForcedAnswers:
    """MRT's sampler cuts an episode at a random turn, and from there both plays on and forces an answer at once.

        episodes = 1 + samples + forced

    The cut is drawn uniformly from the places before the first episode's turns. That episode is not trained on. A
    forced episode takes one more turn, which begins with `beginning`, and is cut off if that does not end it. It is
    only compared with, and counts in `guided/success_rate`. The environment must take an answer at any turn.

    Source: arXiv 2503.07572.

    Provenance: third-party notes, and the instructions in the authors' repository.

    Checked against: cases worked out from those notes.

    Where we differ: the paper cuts within one long response. We cut between turns, so a task of one turn is always cut
    at its start. Cutting an episode that was just played, the sizes and the words of `beginning` are ours.

    Args:
        samples: The episodes that play on from the cut.
        forced: The episodes that must answer there.
        beginning: The text that a forced reply begins with. It should lead into an answer that the environment reads.
    """

    samples: PositiveInt = 4
    forced: PositiveInt = 4
    beginning: Annotated[str, Field(min_length=1)] = "Time is up, so I give my final answer now.\n"

    @property
    def needs(self) -> Needs:
        return Needs(forks=True, group_size=1 + self.samples + self.forced)

    async def __call__(self, runner: Runner) -> list[Episode]:
        lottery = Lottery(runner.seed, ["cut"])
        try:
            first = await runner.run("first", watch=functools.partial(lottery.offer, "first"))
            if first.error is not None:
                return [first]
            cut = lottery.draw("cut")
            onward = [runner.run(f"onward.{number}", start=cut) for number in range(self.samples)]
            forced = [self._force(runner, f"forced.{number}", cut) for number in range(self.forced)]
            return [replace(first, set_aside="unused"), *await gather([*onward, *forced])]
        finally:
            await finish_anyway(lottery.close())

    async def _force(self, runner: Runner, branch: str, cut: Snapshot | None) -> Episode:
        episode = await runner.run(branch, start=cut, take_turn=self._answer_now)
        return replace(episode, guided=True, set_aside="baseline", notes={**episode.notes, _FORCED: True})

    async def _answer_now(self, attempt: Attempt) -> StepResult:
        result = await attempt.step(await attempt.complete(self.beginning))
        return result if result.ended else replace(result, truncated=True)


def _check_recipe(recipe: RecipeInfo) -> None:
    if recipe.plugins["sampler"][0].name != "forced_answers":
        raise ConfigError('The advantage "mrt" compares with answers that were forced. Set sampler="forced_answers".')


@with_needs(Needs(groups=True, by_turn=True, check_recipe=_check_recipe))
def mrt(trees: Sequence[Tree]) -> list[list[list[float] | None]]:
    """Meta reinforcement fine-tuning pays for the progress that an episode makes over answering at once.

        A = R - J

    J is the mean reward of the answers that the sampler `forced_answers` forced at the cut. The turns before the cut
    get 0. A group whose forced answers all had errors is not trained on, and neither is a replayed episode.

    Source: arXiv 2503.07572.

    Provenance: third-party notes, and the instructions in the authors' repository.

    Checked against: cases worked out from the formula.

    Where we differ: the paper adds progress to the outcome as a bonus, with a weight that we did not find. We follow
    the repository's instructions, in which J takes the place of the group's mean.
    """
    return [_progress(tree.episodes) for tree in trees]


def _progress(episodes: Sequence[Episode]) -> list[list[float] | None]:
    forced = [episode for episode in episodes if _FORCED in episode.notes]
    if not forced:
        return [None] * len(episodes)
    baseline = fmean(episode.reward for episode in forced)
    shared = {turn.action for turn in forced[0].turns}

    def by_turn(episode: Episode) -> list[float]:
        return [0.0 if turn.action in shared else episode.reward - baseline for turn in episode.turns]

    return [None if episode.replayed else by_turn(episode) for episode in episodes]
