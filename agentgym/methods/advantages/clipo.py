import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from agentgym.methods.baselines import normalise
from agentgym.methods.partners import check_alike, partner
from agentgym.seams import Batch, Episode, Estimate, FloatArray, HeadNeeds, Needs, RecipeInfo, Tokens, Tree, derive_seed

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class CLIPO:
    """CLIPO takes reward from a success that does not resemble the other successes of its group.

        l = -log(exp(e . e of another success / temperature) / the sum over all others of exp(e . e / temperature))
        A = z(R + max(-strength * l, -max_penalty))

    Here e is a linear map of the episode's mean hidden state, scaled to length 1, and the other success is drawn at
    random. Failures, and groups with fewer than two successes or no failure, keep R. The loss `clipo_head` trains the
    map. No gradient of l reaches the policy. Stored trees show z(R), and not A.

    Source: arXiv 2603.10101.

    Provenance: the authors' code.

    Checked against: cases worked out from the specification.

    Where we differ: the mean is over the states before the sampled tokens only, so observations do not count.

    Args:
        strength: The factor on l.
        max_penalty: The most reward that a success can lose.
        temperature: Similarities are divided by this. The loss `clipo_head` must have the same.
    """

    strength: NonNegativeFloat = 0.2
    max_penalty: NonNegativeFloat = 0.5
    temperature: PositiveFloat = 0.05

    @property
    def needs(self) -> Needs:
        return Needs(groups=True, refine_step=self.refine_step, check_recipe=self._check_recipe)

    def __call__(self, trees: Sequence[Tree]) -> list[FloatArray]:
        return [normalise([episode.reward for episode in tree.episodes], 1e-6) for tree in trees]

    def refine_step(self, episodes: Sequence[Tokens]) -> list[Estimate]:
        groups = itertools.groupby(episodes, lambda tokens: id(tokens.group))
        return [estimate for _, group in groups for estimate in self._estimates(list(group))]

    def _estimates(self, group: Sequence[Tokens]) -> list[Estimate]:
        import torch  # not above, since advantages are loaded before torch is

        trained = [tokens.episode for tokens in group]
        embeddings = torch.tensor(np.array([tokens.values for tokens in group]))
        losses = _contrastive_losses(trained, embeddings, self.temperature).tolist()
        rewards = {episode: episode.reward for episode in group[0].group}
        for (anchor, _), loss in zip(_drawn_pairs(trained), losses, strict=True):
            rewards[trained[anchor]] -= min(self.strength * loss, self.max_penalty)
        advantages = dict(zip(rewards, normalise(list(rewards.values()), 1e-6), strict=True))
        return [Estimate(np.full_like(tokens.advantages, advantages[tokens.episode])) for tokens in group]

    def _check_recipe(self, recipe: RecipeInfo) -> None:
        head = partner(recipe, CLIPOHead, 'The advantage "clipo" needs the loss "clipo_head". Use the preset "clipo".')
        temperatures = {"advantage.temperature": self.temperature, "auxiliary.clipo_head.temperature": head.temperature}
        check_alike(temperatures)


@dataclass(frozen=True)
class CLIPOHead:
    """CLIPO's head learns a map under which a group's successes lie close together, and away from its failures.

        loss = the mean of l over the step's successes that have one

    The advantage `clipo` defines l. Only the head learns from it.

    Source: arXiv 2603.10101.

    Provenance: the authors' code.

    Checked against: cases worked out from the specification.

    Args:
        outputs: The length of e.
        temperature: Similarities are divided by this.
        learning_rate: The learning rate of the head.
    """

    outputs: PositiveInt = 2048
    temperature: PositiveFloat = 0.05
    learning_rate: NonNegativeFloat = 1e-3

    @property
    def needs(self) -> Needs:
        head = HeadNeeds(self.outputs, self.learning_rate, detach=True, form="linear", pooled=True)
        return Needs(head=head, whole_groups=True, teaches=False)

    def __call__(self, batch: Batch) -> "Tensor":
        assert batch.values is not None
        total = batch.values.new_zeros(())
        for rows in _groups(batch):
            episodes = [batch.episodes[row] for row in rows]
            total = total + _contrastive_losses(episodes, batch.values[rows], self.temperature).sum()
        return total / max(batch.count(_anchors), 1)


def _drawn_pairs(episodes: Sequence[Episode]) -> list[tuple[int, int]]:
    """Each success with another, by their indices. The draw depends on the episodes, and not on their order."""
    seeds = {
        index: derive_seed(episode.subtree, *(token for turn in episode.turns for token in turn.action.tokens))
        for index, episode in enumerate(episodes)
        if episode.success
    }
    if not 2 <= len(seeds) < len(episodes):
        return []

    def draw(anchor: int) -> int:
        return min(seeds.keys() - {anchor}, key=lambda other: derive_seed(seeds[anchor], seeds[other]))

    return [(anchor, draw(anchor)) for anchor in seeds]


def _contrastive_losses(episodes: Sequence[Episode], embeddings: "Tensor", temperature: float) -> "Tensor":
    """The l of each drawn pair."""
    pairs = _drawn_pairs(episodes)
    anchors = [anchor for anchor, _ in pairs]
    lines = list(range(len(pairs)))
    unit = embeddings / embeddings.norm(dim=-1, keepdim=True).clamp_min(1e-12)
    similarities = unit[anchors] @ unit.T / temperature
    similarities[lines, anchors] = -math.inf
    losses: Tensor = -similarities.log_softmax(-1)[lines, [other for _, other in pairs]]
    return losses


def _groups(batch: Batch) -> list[list[int]]:
    has_tokens = batch.mask.any(-1).tolist()
    return [[row for row in rows if has_tokens[row]] for rows in batch.groups]


def _anchors(batch: Batch) -> "Tensor":
    counts = [len(_drawn_pairs([batch.episodes[row] for row in rows])) for rows in _groups(batch)]
    return batch.turns.new_tensor(counts)
