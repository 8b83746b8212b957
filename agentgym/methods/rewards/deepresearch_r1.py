from dataclasses import dataclass

from pydantic import NonNegativeFloat, PositiveInt

from agentgym.methods.judging import yes_or_no
from agentgym.methods.rewards.unpaid import unpaid
from agentgym.methods.searching import SearchResult, result_of
from agentgym.seams import ModelOption, RunContext, Share, Task, Tree, gather, quoted

_ANSWER_CHARS = 500


@dataclass(frozen=True)
class DeepResearchR1:
    """DeepResearch-R1 asks a judge about each answer that does not match exactly.

        R = 1 if right, less `structure` if malformed
        R = wrong, for any other answer
        R = structure + retrieval * retrieved, for no answer in good form, and else 0

    An answer is right if it matches, or if the judge accepts its first 500 characters against the first accepted
    answer. `retrieved` is 1 if a search found an accepted answer. R replaces the environment's rewards, and success is
    still an exact match. The search environment needs `notes=true`.

    The score "right" counts both kinds of right answer. For a task with a level such as "L2", the scores "tasks_L2" and
    "right_L2" are logged too, and the second over the first is the rate at that level.

    Source: the repository Applied-Machine-Learning-Lab/DeepResearch-R1.

    Provenance: the authors' code. Their script for GRPO selects plain exact match, and not this reward.

    Checked against: cases worked out from the formula.

    Where we differ: the judge's prompt is ours, and a blank answer counts as none. We do not supply DeepResearch-9K.
    Give your copy as `env.data`, with the columns that the search environment reads.

    Args:
        judge: The model that judges.
        wrong: What a wrong answer earns.
        structure: What bad form costs a right answer, and what good form earns without an answer.
        retrieval: Added to the latter if an accepted answer was retrieved.
        level_field: The task's field that names its level, if it has one.
        max_tokens: The most tokens in the judge's reply.
    """

    judge: ModelOption = "judge"
    wrong: Share = 0.2
    structure: Share = 0.0
    retrieval: NonNegativeFloat = 0.0
    level_field: str = "level"
    max_tokens: PositiveInt = 1024

    async def __call__(self, tree: Tree, run: RunContext) -> Tree:
        task = run.task(tree.task)
        results = [result_of(episode) for episode in tree.episodes]
        answers = [(result.answer or "").strip()[:_ANSWER_CHARS] for result in results]
        pairs = list(zip(tree.episodes, answers, strict=True))
        doubtful = sorted({answer for episode, answer in pairs if answer and not episode.success})
        accepted = dict(zip(doubtful, await gather([self._accepts(task, each) for each in doubtful]), strict=True))
        right = [episode.success or accepted.get(answer, False) for episode, answer in pairs]
        rewards = [self._reward(*pair) for pair in zip(results, right, strict=True)]
        tree = unpaid(tree).with_rewards("deepresearch_r1", rewards).with_rewards("right", right, weight=0)
        if (level := task.get(self.level_field)) in (None, ""):
            return tree
        tree = tree.with_rewards(f"tasks_{level}", [1] * len(right), weight=0)
        return tree.with_rewards(f"right_{level}", right, weight=0)

    async def _accepts(self, task: Task, answer: str) -> bool:
        parts = [quoted("question", task.prompt), quoted("reference", task["answers"][0]), quoted("answer", answer)]
        question = "Does the answer mean the same as the reference? An answer that offers several guesses does not."
        return await yes_or_no(self.judge, "\n".join([*parts, "", question]), max_tokens=self.max_tokens)

    def _reward(self, result: SearchResult, is_right: bool) -> float:
        if is_right:
            return 1.0 if result.well_formed else 1 - self.structure
        if (result.answer or "").strip():
            return self.wrong
        return self.structure + self.retrieval * result.answer_retrieved if result.well_formed else 0.0
