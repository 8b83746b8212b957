from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import NonNegativeFloat

from agentgym.methods.baselines import Single, normalise
from agentgym.seams import FloatArray, Needs, Tree


@dataclass(frozen=True)
class TreeGRPO:
    """Tree-GRPO standardises each episode's reward within its subtree and within its whole group.

        A = intra * z(R in the subtree) + inter * z(R in the group)

    A turn that several episodes share is trained once for each of them.

    Source: arXiv 2509.21240.

    Provenance: the authors' code.

    Checked against: the authors' code.

    Args:
        intra: The weight of the comparison within the subtree.
        inter: The weight of the comparison within the group.
        eps: Added to the standard deviations.
        single: What a group or subtree of one gets. "zero" gives 0, and "reward" gives about R, as the authors do.
    """

    intra: float = 1.0
    inter: float = 1.0
    eps: NonNegativeFloat = 1e-6
    single: Single = "zero"

    @property
    def needs(self) -> Needs:
        return Needs(groups=self.single == "zero")

    def __call__(self, trees: Sequence[Tree]) -> list[FloatArray]:
        return [self._advantages(tree) for tree in trees]

    def _advantages(self, tree: Tree) -> FloatArray:
        rewards: FloatArray = np.array([episode.reward for episode in tree.episodes])
        subtrees = np.array([episode.subtree for episode in tree.episodes])
        within = np.zeros_like(rewards)
        for subtree in np.unique(subtrees):
            members = subtrees == subtree
            within[members] = normalise(rewards[members], self.eps, self.single)
        return self.intra * within + self.inter * normalise(rewards, self.eps, self.single)
