import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from pydantic import PositiveFloat, PositiveInt

from agentgym.methods.judging import ask, json_objects
from agentgym.methods.rewards.reasoning import task_text, worked_text
from agentgym.seams import ConfigError, Episode, ModelOption, Needs, RecipeInfo, RunContext, Tree, gather

_QUESTION = (
    "Rate the assistant's reasoning, whatever its final answer: is it sound, free of errors, consistent and concise? "
    'End your reply with a JSON object like {"score": a number from 0 to 1}.'
)


@dataclass(frozen=True)
class TrustGRPO:
    """Trust-GRPO pays for good reasoning, and trusts the judge less in a group where it favours the wrong answers.

        trust = min(1, exp(mean s of the right - mean s of the wrong))
        R = O + weight * exp(-step / decay_steps) * trust * s

    s is the judge's score for the reasoning, from 0 to 1, and an episode is right if O >= 0.5. A group with every
    O >= 0.9, or every O <= 0.1, keeps R = O and does not go to the judge. An episode with no turn has s = 0.

    Source: arXiv 2505.17018 (SophiaVL-R1).

    Provenance: the authors' code.

    Checked against: cases worked out from a description of that code.

    Where we differ: their code sets s = 0 where O < 0.2, so that with outcomes of 0 and 1 trust is always 1. By default
    we judge every episode. If a group has no right or no wrong episode, our trust is 1. Their judge is trained for
    this and sees pictures. Ours reads text, under a prompt of ours.

    Args:
        judge: The model that scores the reasoning.
        weight: The factor on the score at the start.
        decay_steps: The steps in which that factor falls to 1/e of itself.
        judge_failures: Whether an episode with O < 0.2 is judged. False follows their code.
        max_tokens: The most tokens in the judge's reply.
    """

    judge: ModelOption = "judge"
    weight: float = 0.3
    decay_steps: PositiveFloat = 500.0
    judge_failures: bool = True
    max_tokens: PositiveInt = 1024

    @property
    def needs(self) -> Needs:
        return Needs(check_recipe=_check_recipe)

    async def __call__(self, tree: Tree, run: RunContext) -> Tree:
        outcomes = [episode.outcome for episode in tree.episodes]
        if min(outcomes) >= 0.9 or max(outcomes) <= 0.1:
            return tree.with_rewards("trust_grpo", [0.0] * len(outcomes))
        scores = await self._scores(tree.episodes)
        right = [score for score, outcome in zip(scores, outcomes, strict=True) if outcome >= 0.5]
        wrong = [score for score, outcome in zip(scores, outcomes, strict=True) if outcome < 0.5]
        trust = min(1.0, math.exp(fmean(right) - fmean(wrong))) if right and wrong else 1.0
        decay = math.exp(-run.step / self.decay_steps)
        return tree.with_rewards("trust_grpo", [decay * trust * score for score in scores], self.weight)

    async def _scores(self, episodes: Sequence[Episode]) -> list[float]:
        judged = [each for each in episodes if each.turns and (self.judge_failures or each.outcome >= 0.2)]
        requests = {each: f"{task_text(each)}\n{worked_text(each)}\n\n{_QUESTION}" for each in judged}
        distinct = list(dict.fromkeys(requests.values()))
        scores = await gather([ask(self.judge, each, _read_score, max_tokens=self.max_tokens) for each in distinct])
        by_request = dict(zip(distinct, scores, strict=True))
        return [by_request[requests[each]] if each in requests else 0.0 for each in episodes]


def _read_score(reply: str) -> float | None:
    scores = [each["score"] for each in json_objects(reply) if "score" in each]
    is_valid = scores and type(scores[-1]) in (int, float) and 0 <= scores[-1] <= 1
    return float(scores[-1]) if is_valid else None


def _check_recipe(recipe: RecipeInfo) -> None:
    if recipe.group_size == 1:
        raise ConfigError("rewards.trust_grpo compares episodes, and each task has one. Raise sampler.samples.")
