from collections.abc import Sequence
from dataclasses import dataclass, replace

from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from agentgym.methods.losses.dpo import DPO
from agentgym.seams import Batch, Episode, Needs, Pair, derive_seed


@dataclass(frozen=True)
class AgentRLVR:
    """Agent-RLVR has a teacher turn failures into successes, imitates the successes, and then prefers them by DPO.

        h = the sum over an episode's sampled tokens of log(p) - log(p at the start of the stage)
        loss = weight * the mean over pairs of -log(sigmoid(beta * (h of the success - h of the failure)))

    Each success, guided or not, is paired with one unguided failure of its task, which is drawn at random. A guided
    episode is scored under the plain prompt. The preset has the stages `imitate` and `prefer`, so the imitated weights
    are the reference. Both play with the sampler `guided`, whose hints come from the role `teacher`.

    Source: arXiv 2506.11425.

    Provenance: the paper.

    Checked against: cases worked out from the paper.

    Where we differ: the paper plays once, imitates a fifth of the successes for 5 epochs at a learning rate of 1e-5,
    and runs DPO on the stored pairs at 1e-6. Here each stage learns from what it has just played, and
    `stages.imitate.steps` sets how much is imitated. The default of `beta` is ours.

    Args:
        weight: The factor on the loss.
        beta: How strongly the policy is held to where the stage started.
    """

    weight: NonNegativeFloat = 1.0
    beta: PositiveFloat = 0.1

    @property
    def needs(self) -> Needs:
        return replace(DPO(self.weight, self.beta).needs, pairs=_pairs)

    def __call__(self, batch: Batch) -> Tensor:
        return DPO(self.weight, self.beta)(batch)


def _pairs(episodes: Sequence[Episode]) -> list[Pair]:
    failures = [index for index, each in enumerate(episodes) if each.turns and not (each.success or each.guided)]
    pairs = []
    for index, episode in enumerate(episodes):
        if episode.success and failures:
            draw = derive_seed(index, *(turn.action.text for turn in episode.turns))
            pairs.append(Pair(index, failures[draw % len(failures)]))
    return pairs
