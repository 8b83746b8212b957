from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import NonNegativeFloat

from agentgym.methods.baselines import Single, leave_one_out
from agentgym.seams import Needs, Tree


@dataclass(frozen=True)
class RLOO:
    """RLOO subtracts the mean reward of the group's other episodes.

        A = R - mean(R of the others)

    Source: arXiv 2402.14740.

    Provenance: a framework's code.

    Checked against: verl.

    Args:
        drop_below: An episode whose advantage is smaller than this in size is left out, as in LOOP.
        single: What a group of one gets. "zero" gives 0, and "reward" gives R, as verl does.
    """

    drop_below: NonNegativeFloat = 0.0
    single: Single = "zero"

    @property
    def needs(self) -> Needs:
        return Needs(groups=self.single == "zero")

    def __call__(self, trees: Sequence[Tree]) -> list[list[float | None]]:
        groups = [leave_one_out([episode.reward for episode in tree.episodes], self.single) for tree in trees]
        return [[value if abs(value) >= self.drop_below else None for value in group] for group in groups]
