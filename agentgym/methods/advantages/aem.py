from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import NonNegativeFloat

from agentgym.methods.advantages.second_stage import SecondStage
from agentgym.seams import Estimate, FloatArray, Needs, Tokens


@dataclass(frozen=True)
class AEM(SecondStage):
    """AEM scales each turn's advantage up if the policy was sure of that turn, and down if it was not.

        h = (H - min(H)) / (max(H) - min(H))
        A = base * exp(-strength * h) / mean(exp(-strength * h))

    H is a turn's mean token entropy before the update. The minimum, maximum and mean are over all the turns of all the
    trained episodes of a task. It costs one more forward pass.

    Source: arXiv 2605.00425.

    Provenance: third-party notes.

    Checked against: cases worked out from notes on the paper.

    Where we differ: a turn that episodes share counts once for each of them, which is our choice.

    Args:
        base: Another advantage, by name or as a table with options.
        strength: The paper's lambda. With 0 no advantage changes.
        min_range: A group whose entropies span less than this keeps the advantages of `base`.
    """

    strength: NonNegativeFloat = 1.0
    min_range: NonNegativeFloat = 0.1

    @property
    def needs(self) -> Needs:
        return Needs(groups=self.base.needs.groups, refine_step=self.refine_step)

    def refine_step(self, episodes: Sequence[Tokens]) -> list[Estimate]:
        groups: dict[object, list[int]] = defaultdict(list)
        for index, tokens in enumerate(episodes):
            groups[tokens.group[0]].append(index)
        estimates: dict[int, Estimate] = {}
        for indices in groups.values():
            estimates.update(zip(indices, self._refine_group([episodes[index] for index in indices]), strict=True))
        return [estimates[index] for index in range(len(episodes))]

    def _refine_group(self, group: Sequence[Tokens]) -> list[Estimate]:
        entropies: list[float] = []
        places = []  # for each token, where its turn stands in `entropies`
        for tokens in group:
            assert tokens.turns is not None
            turns, turn_of_token = np.unique(tokens.turns, return_inverse=True)
            places.append(len(entropies) + turn_of_token)
            entropies += [float(tokens.entropy[tokens.turns == turn].mean()) for turn in turns]
        weights = self._weights(np.array(entropies))
        return [Estimate(tokens.advantages * weights[own]) for tokens, own in zip(group, places, strict=True)]

    def _weights(self, entropies: FloatArray) -> FloatArray:
        span = float(np.ptp(entropies))
        if span == 0 or span < self.min_range:
            return np.ones_like(entropies)
        weights: FloatArray = np.exp(-self.strength * (entropies - entropies.min()) / span)
        return weights / float(weights.mean())
