from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import NonNegativeFloat

from agentgym.methods.baselines import Single, normalise
from agentgym.seams import FloatArray, Needs, Tree


@dataclass(frozen=True)
class GRPO:
    """GRPO standardises each episode's reward within its group.

        A = z(R)

    Source: arXiv 2402.03300.

    Provenance: a framework's code.

    Checked against: verl.

    Args:
        eps: Added to the standard deviation.
        single: What a group of one gets. "zero" gives 0, and "reward" gives about R, as verl does.
    """

    eps: NonNegativeFloat = 1e-6
    single: Single = "zero"

    @property
    def needs(self) -> Needs:
        return Needs(groups=self.single == "zero")

    def __call__(self, trees: Sequence[Tree]) -> list[FloatArray]:
        return [normalise([episode.reward for episode in tree.episodes], self.eps, self.single) for tree in trees]
