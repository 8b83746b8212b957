from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat

from agentgym.methods.advantages.second_stage import SecondStage
from agentgym.methods.partners import partner
from agentgym.methods.whole_episodes import episode_sums, mean_over_episodes, success_cross_entropy, successes
from agentgym.seams import (
    Batch,
    ConfigError,
    Estimate,
    FloatArray,
    ModelOption,
    Needs,
    Nested,
    RecipeInfo,
    Share,
    Tokens,
    Tree,
)

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class PRIME(SecondStage):
    """PRIME rewards each token by a second language model, which learns from outcomes alone.

        u = (log(second model's p) - log(its p at the start)) / scale
        u' = u * G / (G - 1) - (the sum over the group's episodes of their mean u) / (G - 1)
        a = base + the sum of u' over this token and those after it
        A = (a - mean) / sqrt(variance + 1e-8), over all the step's sampled tokens

    G is the size of the group. The scale is the step's largest absolute sum of the log-ratio from a token to the end
    of its episode, plus 1e-6. The loss `prime_model` trains the second model, after it has given the step's rewards.
    So u is 0 in the first step. Stored trees show `base`, and not A.

    Source: arXiv 2502.01456.

    Provenance: the authors' code.

    Checked against: the authors' code.

    Where we differ: their scaling stretches the first tiny differences of an untrained model to full size, so by
    default we only shrink. A group of one gets no token rewards.

    Args:
        base: The advantage of the outcome, by name or as a table with options.
        scaling: "full" divides by the scale, as the authors do. "shrink" does so only if it is above 1.
    """

    base: Nested = "rloo"
    scaling: Literal["shrink", "full", "none"] = "shrink"

    @property
    def needs(self) -> Needs:
        return Needs(groups=True, refine_step=self.refine_step, check_recipe=_check_for_model)

    def refine_step(self, episodes: Sequence[Tokens]) -> list[Estimate]:
        rewards = self._token_rewards(episodes)
        group_means = defaultdict(list)
        for tokens, own in zip(episodes, rewards, strict=True):
            group_means[id(tokens.group)].append(own.mean())
        returns = []
        for tokens, own in zip(episodes, rewards, strict=True):
            means = group_means[id(tokens.group)]
            size = len(means)
            compared = (own * size - sum(means)) / (size - 1) if size > 1 else np.zeros_like(own)
            returns.append(tokens.advantages + _to_the_end(compared))
        every = np.concatenate(returns)
        spread = np.sqrt((every.var(ddof=1) if len(every) > 1 else 0) + 1e-8)
        return [Estimate((own - every.mean()) / spread, own) for own in returns]

    def _token_rewards(self, episodes: Sequence[Tokens]) -> list[FloatArray]:
        ratios = []
        for tokens in episodes:
            if tokens.second_log_ratio is None:
                raise ConfigError('"prime_model" must train a second model. Name a copy: models.implicit="policy".')
            ratios.append(tokens.second_log_ratio)
        largest = max(np.abs(_to_the_end(own)).max() for own in ratios) + 1e-6
        scale = {"shrink": max(largest, 1.0), "full": largest, "none": 1.0}[self.scaling]
        return [own / scale for own in ratios]


@dataclass(frozen=True)
class PRIMEModel:
    """PRIME's second model learns to make successes likelier than it found them at the start, and failures less so.

        h = the sum over an episode's sampled tokens of log(p) - log(p at the start of the stage)
        loss = weight * the mean over episodes of the cross-entropy between sigmoid(beta * h) and success

    It reports `prime/accuracy`, which is the share of episodes whose h has the right sign.

    Source: arXiv 2502.01456.

    Provenance: the authors' code.

    Checked against: cases worked out from the specification.

    Args:
        weight: The factor on the loss.
        model: The second model, which must have the policy's tokenizer. The preset makes it a copy of the policy.
        beta: The factor on h.
    """

    weight: NonNegativeFloat = 1.0
    model: ModelOption = "implicit"
    beta: PositiveFloat = 0.05

    @property
    def needs(self) -> Needs:
        return Needs(trains=self.model, reference=True, old_policy=True, teaches=False)

    def __call__(self, batch: Batch) -> "Tensor":
        assert batch.ref_logp is not None
        logits = self.beta * episode_sums(batch, batch.logp - batch.ref_logp)
        is_right = (logits > 0).where(successes(batch), logits < 0)
        batch.report("prime/accuracy", mean_over_episodes(batch, is_right.to(logits)))
        return self.weight * mean_over_episodes(batch, success_cross_entropy(batch, logits))


@dataclass(frozen=True)
class PRIMEFilter:
    """PRIME trains only on tasks that are neither too easy nor too hard.

        keep a task if low <= its share of successes <= high

    Source: arXiv 2502.01456.

    Provenance: the authors' code.

    Checked against: cases worked out from the specification.

    Where we differ: we play no further tasks to replace those that are dropped.

    Args:
        low: The lowest share that is kept.
        high: The highest share that is kept.
    """

    low: Share = 0.2
    high: Share = 0.8

    def __post_init__(self) -> None:
        if self.low > self.high:
            raise ConfigError(f"prime_filter keeps nothing, since low={self.low} is above high={self.high}. Swap them.")

    def __call__(self, trees: Sequence[Tree]) -> list[bool]:
        shares = [sum(episode.success for episode in tree.episodes) / len(tree.episodes) for tree in trees]
        return [self.low <= share <= self.high for share in shares]


def _to_the_end(values: FloatArray) -> FloatArray:
    return np.cumsum(values[::-1])[::-1]


def _check_for_model(recipe: RecipeInfo) -> None:
    partner(recipe, PRIMEModel, 'The advantage "prime" needs the loss "prime_model". Use the preset "prime".')
