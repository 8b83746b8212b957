from collections.abc import Sequence

from agentgym.methods.baselines import centre
from agentgym.seams import FloatArray, Needs, Tree, with_needs


@with_needs(Needs(groups=True))
def dr_grpo(trees: Sequence[Tree]) -> list[FloatArray]:
    """Dr. GRPO subtracts the group's mean reward, and does not divide by its deviation.

        A = R - mean(R)

    Source: arXiv 2503.20783.

    Provenance: the authors' code.

    Checked against: the authors' code.
    """
    return [centre([episode.reward for episode in tree.episodes]) for tree in trees]
