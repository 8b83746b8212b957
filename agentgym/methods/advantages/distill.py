from dataclasses import dataclass

import numpy as np
from pydantic import NonNegativeFloat

from agentgym.methods.advantages.second_stage import SecondStage
from agentgym.seams import ConfigError, FloatArray, ModelOption, Needs, Nested, RecipeInfo, Share, TeacherNeeds, Tokens


@dataclass(frozen=True)
class Distill(SecondStage):
    """On-policy distillation rewards each sampled token by how much likelier a teacher finds it.

        k = coef * (log(teacher's p) - log(p when sampled))
        A = base + the sum of discount^distance * k over this token and those after it

    The distance counts the tokens of observations too. It needs no reward, and no group.

    Source: the repository thinking-machines-lab/tinker-cookbook.

    Provenance: the authors' code.

    Checked against: the authors' code.

    Args:
        base: The advantage that the teacher's term is added to, by name or as a table with options.
        teacher: The model to learn from. It must have the policy's tokenizer.
        coef: The factor on the teacher's term.
        discount: With 0, each token gets only its own term.
    """

    base: Nested = "zero"
    teacher: ModelOption = "teacher"
    coef: NonNegativeFloat = 1.0
    discount: Share = 0.0

    @property
    def needs(self) -> Needs:
        return Needs(refine=self.refine, teacher=TeacherNeeds(model=self.teacher), check_recipe=self._check_recipe)

    def refine(self, tokens: Tokens) -> FloatArray:
        assert tokens.teacher_logp is not None
        assert tokens.old_logp is not None
        assert tokens.positions is not None
        terms: FloatArray = np.nan_to_num(self.coef * (tokens.teacher_logp - tokens.old_logp))
        distances = np.diff(tokens.positions).clip(min=1)
        for index in reversed(range(len(distances))):
            terms[index] += self.discount ** distances[index] * terms[index + 1]
        return tokens.advantages + terms

    def _check_recipe(self, recipe: RecipeInfo) -> None:
        for plugin in recipe.plugins["filters"]:
            if plugin.needs.drops_equal_groups and not self.base.needs.teaches:
                raise ConfigError(
                    f"The filter {plugin.name} drops groups with equal rewards, and distillation needs no reward. "
                    "Remove the filter, or set advantage.base."
                )
