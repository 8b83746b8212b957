import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from agentgym.methods.advantages.second_stage import SecondStage
from agentgym.seams import FloatArray, ModelOption, Needs, TeacherNeeds, Tokens


@dataclass(frozen=True)
class DistilledRL(SecondStage):
    """Distilled RL moves a good episode's credit towards the tokens that a teacher finds likelier.

        x = clip(log(teacher's p) - log(p when sampled), -log(clip), log(clip))
        A = base * exp(x - the episode's mean x)

    Where `base` is not positive, it stays as it is. The mean comes after the clip, so a token's factor can come close
    to the square of `clip`. An episode that is too long for the teacher keeps `base`.

    Source: arXiv 2607.17247.

    Provenance: the authors' code.

    Checked against: the authors' code.

    Args:
        base: Another advantage, by name or as a table with options.
        teacher: The model to learn from. It must have the policy's tokenizer.
        clip: The largest ratio of the two probabilities that counts, either way.
    """

    teacher: ModelOption = "teacher"
    clip: Annotated[float, Field(ge=1)] = 3.0

    @property
    def needs(self) -> Needs:
        base = self.base.needs
        teacher = TeacherNeeds(model=self.teacher)
        return Needs(groups=base.groups, teaches=base.teaches, refine=self.refine, teacher=teacher)

    def refine(self, tokens: Tokens) -> FloatArray:
        assert tokens.teacher_logp is not None
        assert tokens.old_logp is not None
        bound = math.log(self.clip)
        gaps = np.nan_to_num(tokens.teacher_logp - tokens.old_logp).clip(-bound, bound)
        return tokens.advantages * np.where(tokens.advantages > 0, np.exp(gaps - gaps.mean()), 1)
