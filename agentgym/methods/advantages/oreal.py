from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from pydantic import NonNegativeFloat, NonNegativeInt

from agentgym.methods.baselines import leave_one_out
from agentgym.methods.partners import partner
from agentgym.methods.whole_episodes import episode_means, mean_over_episodes, success_cross_entropy, successes
from agentgym.seams import Batch, Estimate, HeadNeeds, ModelOption, Needs, RecipeInfo, Tokens, Tree, derive_seed

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class OREAL:
    """OREAL trains on one success and one failure of each task, and weighs their tokens by a learnt scorer.

        a = R - mean(R of the others), where R is 1 for a success and -1 for a failure
        P = sigmoid(the mean of the scorer's outputs up to this token)
        A = a * max(2 * P - 1, 0) for a success, and a * max(1 - 2 * P, 0) for a failure

    The two episodes are drawn at random, and a group that lacks either kind is left out. The loss `oreal_scorer`
    trains the scorer, and `oreal_loss` the policy. Stored trees show a, and not A.

    Source: arXiv 2502.06781.

    Provenance: the authors' code.

    Checked against: cases worked out from the specification.

    Where we differ: P comes from before the step's first update.

    Args:
        weigh_tokens: With false, A is a and no scorer is needed, as in the authors' second setting.
    """

    weigh_tokens: bool = True

    @property
    def needs(self) -> Needs:
        if not self.weigh_tokens:
            return Needs(groups=True)
        return Needs(groups=True, refine_step=self.refine_step, check_recipe=_check_for_scorer)

    def __call__(self, trees: Sequence[Tree]) -> list[list[float | None]]:
        return [_one_of_each(tree) for tree in trees]

    def refine_step(self, episodes: Sequence[Tokens]) -> list[Estimate]:
        estimates = []
        for tokens in episodes:
            assert tokens.values is not None
            scores = tokens.values[:, 0]
            running_mean = scores.cumsum() / np.arange(1, len(scores) + 1)
            confidence = np.tanh(running_mean / 2)  # this is 2 * P - 1
            weights = np.maximum(confidence if tokens.episode.success else -confidence, 0)
            estimates.append(Estimate(tokens.advantages * weights))
        return estimates


@dataclass(frozen=True)
class OREALLoss:
    """OREAL's policy loss imitates the successes, and takes a policy gradient against the failures.

        loss = the mean over the successes' tokens of -A * log(p)
            + failure_weight * the mean over the failures' tokens of -A * r

    Source: arXiv 2502.06781.

    Provenance: the authors' code.

    Checked against: cases worked out from the specification.

    Args:
        failure_weight: The factor on the failures' term.
        frozen_steps: The loss is 0 in this many first steps, in which only the scorer learns.
    """

    failure_weight: NonNegativeFloat = 0.5
    frozen_steps: NonNegativeInt = 10

    @property
    def needs(self) -> Needs:
        return Needs(aggregation="token-mean", zero_at_zero_advantage=True)

    def __call__(self, batch: Batch) -> "Tensor":
        if batch.step <= self.frozen_steps:
            return 0 * batch.logp
        total = batch.totals.action_tokens  # which the aggregation divides by
        of_successes = batch.count(_tokens_of_successes)
        imitation = batch.logp * total / max(of_successes, 1)
        correction = self.failure_weight * batch.ratio * total / max(total - of_successes, 1)
        return -batch.advantages * imitation.where(_tokens_of_successes(batch), correction)


@dataclass(frozen=True)
class OREALScorer:
    """OREAL's scorer gives each sampled token a number, and learns to tell successes by the mean of those.

        loss = weight * the mean over episodes of the cross-entropy between sigmoid(mean score) and success

    A token's score is read from the state before it.

    Source: arXiv 2502.06781.

    Provenance: the authors' code.

    Checked against: cases worked out from the specification.

    Where we differ: the head has a learning rate of its own, whose default is ours.

    Args:
        weight: The factor on the loss.
        model: The model under the head. The preset makes it a copy of the policy. The authors train it at four times
            the policy's rate, which `models.scorer.learning_rate` sets.
        head_learning_rate: The learning rate of the head.
    """

    weight: NonNegativeFloat = 1.0
    model: ModelOption = "scorer"
    head_learning_rate: NonNegativeFloat = 1e-4

    @property
    def needs(self) -> Needs:
        return Needs(head=HeadNeeds(learning_rate=self.head_learning_rate), trains=self.model, teaches=False)

    def __call__(self, batch: Batch) -> "Tensor":
        assert batch.values is not None
        logits = episode_means(batch, batch.values[..., 0])
        return self.weight * mean_over_episodes(batch, success_cross_entropy(batch, logits))


def _one_of_each(tree: Tree) -> list[float | None]:
    advantages = leave_one_out([1 if episode.success else -1 for episode in tree.episodes])
    generator = np.random.default_rng(derive_seed("oreal", tree.seed, tree.step, tree.task))
    drawn = {}
    for index in generator.permutation(len(tree.episodes)):
        episode = tree.episodes[index]
        if episode.turns and episode.replayed != "baseline" and not episode.set_aside:
            drawn[episode.success] = index
    kept = drawn.values() if len(drawn) == 2 else ()
    return [float(value) if index in kept else None for index, value in enumerate(advantages)]


def _tokens_of_successes(batch: Batch) -> "Tensor":
    return batch.mask & successes(batch)[:, None]


def _check_for_scorer(recipe: RecipeInfo) -> None:
    remedy = 'Use the preset "oreal", or set advantage.weigh_tokens=false.'
    partner(recipe, OREALScorer, f'The advantage "oreal" needs the loss "oreal_scorer". {remedy}')
