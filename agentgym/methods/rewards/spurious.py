from collections import Counter
from dataclasses import dataclass
from typing import Literal

from agentgym.core.replies import marked_answers
from agentgym.methods.answers import final_answer
from agentgym.methods.rewards.controls import check_success_is_unread
from agentgym.methods.rewards.unpaid import unpaid
from agentgym.methods.turn_scores import moves
from agentgym.seams import ConfigError, Episode, Needs, RecipeInfo, RunContext, Share, Tree, derive_fraction

_LABEL = "spurious_label"


@dataclass(frozen=True)
class Spurious:
    """Spurious rewards are controls, which show how much a model gains from a reward that tells it little or nothing.

        "random":    R = 1 with probability `chance`
        "format":    R = 1 if the last reply marks any answer, or is a well-formed call that ends the episode
        "wrong":     R = 1 if the answer is the task's wrong label
        "majority":  R = 1 if the answer is the task's majority label

    R takes the place of every reward before it. `success` stays true, so held-out success measures the gain. A recipe
    that learns from success in another way is refused. To compare a recipe with its controls, run
    `agentgym sweep RECIPE rewards.spurious.kind=real,random,format,wrong,majority --out DIR` and `agentgym report DIR`.

    Source: arXiv 2506.10947.

    Provenance: the authors' code.

    Checked against: cases worked out from the definitions.

    Where we differ: their labels are made beforehand with the starting model, as you can do with `label_field`. Without
    it, a task's label is the commonest answer, or the commonest wrong one, in the first group that has any, and it then
    stays fixed for as long as the memory holds the task. Their format reward takes only a box.

    Args:
        kind: Which control to use. "real" changes nothing, so that a sweep can include the true reward.
        chance: The probability of a reward, for "random".
        label_field: The field of each task that holds its label, for "wrong" and "majority".
    """

    kind: Literal["random", "format", "wrong", "majority", "real"] = "random"
    chance: Share = 0.5
    label_field: str | None = None

    @property
    def needs(self) -> Needs:
        return Needs(check_recipe=self._check_recipe)

    def __call__(self, tree: Tree, run: RunContext) -> Tree:
        if self.kind == "real":
            return tree
        return unpaid(tree).with_rewards("spurious", self._verdicts(tree, run))

    def _verdicts(self, tree: Tree, run: RunContext) -> list[bool]:
        if self.kind == "random":
            keys = ("spurious", run.seed, run.step, tree.task, tree.seed)
            return [derive_fraction(*keys, number) < self.chance for number in range(len(tree.episodes))]
        if self.kind == "format":
            return [_has_format(episode) for episode in tree.episodes]
        label = self._label(tree, run)
        return [label is not None and final_answer(episode) == label for episode in tree.episodes]

    def _label(self, tree: Tree, run: RunContext) -> str | None:
        if self.label_field is not None:
            task = run.task(tree.task)
            if self.label_field not in task:
                raise ConfigError(f'Task {task.id} has no field "{self.label_field}". Add it, or remove label_field.')
            return " ".join(str(task[self.label_field]).casefold().split()).removesuffix(".")
        note = f"{_LABEL}_{self.kind}"
        if note not in run.memory[tree.task].notes:
            voters = [episode for episode in tree.episodes if self.kind == "majority" or not episode.success]
            for answer, _ in Counter(filter(None, map(final_answer, voters))).most_common(1):
                run.memory.note(tree.task, **{note: answer})
        label: str | None = run.memory[tree.task].notes.get(note)
        return label

    def _check_recipe(self, recipe: RecipeInfo) -> None:
        if self.kind != "real":
            check_success_is_unread("spurious", recipe)


def _has_format(episode: Episode) -> bool:
    if episode.ending != "terminated" or not moves(episode):
        return False
    last = moves(episode)[-1]
    [reply] = last.action.messages
    return not last.malformed if reply.tool_calls else any(marked_answers(reply.content))
