import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from agentgym.methods.judging import ask
from agentgym.methods.rewards.reasoning import task_text, worked_text
from agentgym.seams import (
    ConfigError,
    FloatArray,
    ModelOption,
    Needs,
    RecipeInfo,
    RunContext,
    Tree,
    derive_seed,
    gather,
)

_QUESTION = (
    "Which attempt reasons better: more correctly, more completely and with less waste? End your reply with [[A]], "
    "[[B]] or [[tie]]."
)
_ROUNDING = 1e-9


class _Match(NamedTuple):
    first: int
    second: int
    result: float
    """1 if the first won, 0 if the second did, and 0.5 for a tie."""


@dataclass(frozen=True)
class ReasoningArena:
    """Reasoning Arena gives a group whose rewards are all equal something to learn from, by a tournament.

        b minimises the sum of cross-entropy(y, sigmoid(b_i - b_j)) + penalty * the sum of b^2
        R = the equal reward + (b - min b) / (max b - min b)

    Each episode in turn meets the best, the median and the worst so far. The judge sees each pair in a random order,
    and y is 1 for a win, 0.5 for a tie and 0 for a loss. Other groups never go to the judge. Put it after any other
    reward. The filter `dynamic` keeps these groups only with `by="reward"`.

    Source: arXiv 2606.09380.

    Provenance: third-party notes.

    Checked against: cases worked out from those notes.

    Where we differ: the penalty's weight was not found, and is ours, as is the prompt. If all tie, nothing is added.
    Identical episodes enter once, and one with no turn gets nothing.

    Args:
        judge: The model that compares two episodes.
        penalty: The weight of the penalty on the strengths.
        max_tokens: The most tokens in the judge's reply.
    """

    judge: ModelOption = "judge"
    penalty: PositiveFloat = 0.5
    max_tokens: PositiveInt = 1024

    @property
    def needs(self) -> Needs:
        return Needs(check_recipe=_check_recipe)

    async def __call__(self, tree: Tree, run: RunContext) -> Tree:
        shown = [worked_text(episode) for episode in tree.episodes]
        entrants = [text for text in dict.fromkeys(shown) if text]
        by_text: dict[str, float] = {}
        if len(entrants) > 1 and np.ptp([episode.reward for episode in tree.episodes]) < _ROUNDING:
            generator = random.Random(derive_seed(run.seed, run.step, tree.task, tree.seed))
            generator.shuffle(entrants)
            strengths = await self._tournament(task_text(tree.episodes[0]), entrants, generator)
            if np.ptp(strengths) > _ROUNDING:
                by_text = dict(zip(entrants, (strengths - strengths.min()) / np.ptp(strengths), strict=True))
        return tree.with_rewards("reasoning_arena", [by_text.get(text, 0.0) for text in shown])

    async def _tournament(self, task: str, entrants: Sequence[str], generator: random.Random) -> FloatArray:
        matches: list[_Match] = []
        for new in range(1, len(entrants)):
            ranked = np.argsort(self._strengths(matches, new), kind="stable").tolist()
            opponents = sorted({ranked[0], ranked[new // 2], ranked[-1]})
            pairs = [generator.sample([new, opponent], 2) for opponent in opponents]
            matches += await gather([self._compare(task, entrants, first, second) for first, second in pairs])
        return self._strengths(matches, len(entrants))

    async def _compare(self, task: str, entrants: Sequence[str], first: int, second: int) -> _Match:
        attempts = f"<attempt_A>\n{entrants[first]}\n</attempt_A>\n<attempt_B>\n{entrants[second]}\n</attempt_B>"
        result = await ask(self.judge, f"{task}\n{attempts}\n\n{_QUESTION}", _read_result, max_tokens=self.max_tokens)
        return _Match(first, second, result)

    def _strengths(self, matches: Sequence[_Match], count: int) -> FloatArray:
        """Each step uses a bound on the curvature, and so never overshoots."""
        sides = np.zeros((len(matches), count))
        for row, match in enumerate(matches):
            sides[row, [match.first, match.second]] = [1, -1]
        results = np.array([match.result for match in matches])
        inverse_curvature = np.linalg.inv(sides.T @ sides / 4 + 2 * self.penalty * np.eye(count))
        strengths: FloatArray = np.zeros(count)
        for _ in range(10_000):
            chances = 1 / (1 + np.exp(-sides @ strengths))
            gradient = sides.T @ (chances - results) + 2 * self.penalty * strengths
            if np.abs(gradient).max() < 1e-12:
                break
            strengths = strengths - inverse_curvature @ gradient
        return strengths


def _read_result(reply: str) -> float | None:
    verdicts = re.findall(r"\[\[(a|b|tie)\]\]", reply.lower())
    return {"a": 1.0, "tie": 0.5, "b": 0.0}[verdicts[-1]] if verdicts else None


def _check_recipe(recipe: RecipeInfo) -> None:
    if recipe.group_size == 1:
        raise ConfigError("rewards.reasoning_arena compares episodes, and each task has one. Raise sampler.samples.")
    for plugin in recipe.plugins["filters"]:
        if plugin.needs.drops_equal_groups and plugin.options.get("by", "reward") != "reward":
            raise ConfigError(
                f'The filter "{plugin.name}" would drop the groups that reasoning_arena has ranked. Set by="reward".'
            )
