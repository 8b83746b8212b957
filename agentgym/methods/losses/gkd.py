from dataclasses import dataclass

from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from agentgym.methods.divergences import interpolated_divergence
from agentgym.seams import Batch, ModelOption, Needs, Share, TeacherNeeds


@dataclass(frozen=True)
class GKD:
    """Generalised knowledge distillation matches a teacher's whole distribution at each sampled token.

        loss = weight * (beta * KL(teacher, mixture) + (1 - beta) * KL(policy, mixture))
        mixture = beta * teacher + (1 - beta) * policy

    Source: arXiv 2306.13649.

    Provenance: a framework's code.

    Checked against: TRL.

    Where we differ: they mix batches of the policy's samples with fixed data. Here a stage has one or the other.

    Args:
        weight: The factor on the loss.
        teacher: The model to learn from. It must run in this process, and have the policy's tokenizer.
        beta: 0 gives KL(teacher, policy), and 1 gives the reverse.
        temperature: Both models' logits are divided by this.
    """

    weight: NonNegativeFloat = 1.0
    teacher: ModelOption = "teacher"
    beta: Share = 0.5
    temperature: PositiveFloat = 1.0

    @property
    def needs(self) -> Needs:
        return Needs(teacher=TeacherNeeds(model=self.teacher, divergence=self._divergence), teaches=self.weight > 0)

    def __call__(self, batch: Batch) -> Tensor:
        assert batch.teacher is not None
        assert batch.teacher.divergence is not None
        return self.weight * batch.aggregate(batch.teacher.divergence * batch.taught[:, None])

    def _divergence(self, policy_logits: Tensor, teacher_logits: Tensor) -> Tensor:
        policy = (policy_logits / self.temperature).log_softmax(-1)
        teacher = (teacher_logits / self.temperature).log_softmax(-1)
        return interpolated_divergence(policy, teacher, self.beta)
