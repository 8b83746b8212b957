from collections.abc import Sequence
from dataclasses import dataclass

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from agentgym.methods.divergences import interpolated_divergence
from agentgym.methods.steps import what_was_seen
from agentgym.seams import Batch, ConfigError, Episode, Needs, RecipeInfo, Share, TeacherNeeds, Teaching


@dataclass(frozen=True)
class SDPO:
    """In SDPO the model teaches itself, as a teacher that is shown a solution or feedback.

        loss = weight * sg(min(r, ratio_cap)) * divergence(policy, teacher)

    The teacher is a moving average of the policy, which costs a copy of the weights that are trained. It scores the
    episode's own tokens after a prompt with a note added. The note holds the actions of a successful episode of the
    same task, without their reasoning. If there is none, it holds this episode's last observation. An episode is
    left out if it has neither, or if the note does not fit in the model's context.

    Source: arXiv 2601.20802.

    Provenance: the authors' code.

    Checked against: the authors' code.

    Where we differ: the wording of the note is ours.

    Args:
        weight: The factor on the loss.
        alpha: 0 gives KL(teacher, policy) and 1 gives the reverse. Between them it is a Jensen-Shannon divergence.
        top_k: How many of the policy's likeliest tokens are compared. With 0 only the sampled token is.
        add_tail: Whether all other tokens count as one more outcome. If not, the likeliest are scaled to sum to 1.
        ratio_cap: The largest weight of a token.
        teacher_rate: How far the teacher moves towards the policy after each training step.
        success_threshold: The least outcome with which another episode counts as a solution.
        feedback: Whether an episode with no successful sibling is taught from its last observation.
        max_note_chars: A longer solution or observation is cut to this length.
    """

    weight: NonNegativeFloat = 1.0
    alpha: Share = 0.5
    top_k: NonNegativeInt = 100
    add_tail: bool = True
    ratio_cap: PositiveFloat = 2.0
    teacher_rate: Share = 0.05
    success_threshold: float = 0.5
    feedback: bool = True
    max_note_chars: PositiveInt = 4000

    @property
    def needs(self) -> Needs:
        teacher = TeacherNeeds(self._note, self.teacher_rate, self.top_k)
        return Needs(teacher=teacher, teaches=self.weight > 0, check_recipe=self._check_recipe)

    def __call__(self, batch: Batch) -> Tensor:
        teacher = batch.teacher
        assert teacher is not None
        if self.top_k:
            loss = top_divergence(teacher, self.alpha, add_tail=self.add_tail)
        else:
            loss = (batch.logp.detach() - teacher.logp) * batch.logp
        loss = torch.where(_taught(batch), loss * batch.ratio.detach().clamp(max=self.ratio_cap), 0)
        return self.weight * loss.sum() / max(batch.count(_taught), 1)

    def _note(self, episode: Episode, group: Sequence[Episode]) -> str | None:
        """What the teacher is told that the policy was not."""
        for sibling in group:
            if sibling is not episode and sibling.turns and sibling.outcome >= self.success_threshold:
                solution = "\n".join(turn.action.messages[0].text for turn in sibling.turns if not turn.summary)
                return f"A correct solution:\n{solution[: self.max_note_chars]}"
        replies = [text for text in what_was_seen(episode)[1:] if text.strip()]
        if replies and self.feedback:
            return f"Feedback on an earlier attempt:\n{replies[-1][: self.max_note_chars]}"
        return None

    def _check_recipe(self, recipe: RecipeInfo) -> None:
        if recipe.group_size == 1 and not self.feedback:
            raise ConfigError(
                "SDPO without feedback needs a sibling, and each task has one episode. Raise sampler.samples."
            )


def top_divergence(teacher: Teaching, alpha: float, *, add_tail: bool) -> Tensor:
    """The divergence at each token, over the policy's likeliest tokens."""

    def whole(top: Tensor) -> Tensor:
        """Log-probs that sum to 1: with one more for all other tokens, or scaled up."""
        mass = top.logsumexp(-1, keepdim=True)
        if not add_tail:
            return top - mass
        tail = (-mass.clamp(max=-1e-7).expm1()).log()
        return torch.cat([top, tail], -1)

    return interpolated_divergence(whole(teacher.student_top_logp), whole(teacher.top_logp), alpha)


def _taught(batch: Batch) -> Tensor:
    return batch.mask & batch.taught[:, None]
