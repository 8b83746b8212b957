import functools
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from pydantic import NonNegativeFloat, PositiveInt

from agentgym.methods.answers import final_answer
from agentgym.methods.baselines import leave_one_out, normalise
from agentgym.methods.turn_scores import moves, on_turns
from agentgym.seams import Episode, FloatArray, Needs, Tree, derive_seed


@dataclass
class OutcomeExploration:
    """Outcome-based exploration pays for reasoning that leads to an answer which the task has seldom had.

        b = min(1, 1 / sqrt(N))
        A = z(R) + weight * B
        B = b - b0 ("ucb-con"),   b - the others' mean b ("ucb-mean"),   or -(others with this answer) / G ("batch")

    N is how often the task had this answer in earlier steps, and G is the size of the group. Having no answer counts as
    one answer. There is no bonus if the whole group is right.

    Source: arXiv 2509.06941.

    Provenance: third-party notes.

    Checked against: cases worked out from the formula.

    Where we differ: the paper keeps the bonus off the answer's own tokens. We keep it off the whole last turn, so an
    episode of one turn gets none. The default weight and the bounds on the counts are ours.

    Args:
        bonus: Which B to use.
        weight: The factor on the bonus.
        b0: The constant of "ucb-con".
        answers: The most answers that are counted for a task. The rarest are forgotten first.
        tasks: The most tasks that have counts. The one that was played longest ago is forgotten first.
        eps: Added to the standard deviation.
    """

    bonus: Literal["ucb-con", "ucb-mean", "batch"] = "ucb-con"
    weight: NonNegativeFloat = 0.1
    b0: float = 0.5
    answers: PositiveInt = 256
    tasks: PositiveInt = 10_000
    eps: NonNegativeFloat = 1e-6

    def __post_init__(self) -> None:
        self.state: dict[str, Any] = {"groups": 0, "tasks": {}}

    @property
    def needs(self) -> Needs:
        return Needs(groups=True, by_turn=True, state=True)

    def __call__(self, trees: Sequence[Tree]) -> list[list[FloatArray]]:
        if all(len(moves(episode)) < 2 for tree in trees for episode in tree.episodes):
            _warn_of_single_turns()
        advantages = [self._of_group(tree.episodes, self._counts(tree.task)) for tree in trees]
        for tree in trees:
            self._count(tree)
        latest = sorted(self.state["tasks"].items(), key=lambda item: item[1]["last_group"])[-self.tasks :]
        self.state["tasks"] = dict(latest)
        return advantages

    def _counts(self, task: str) -> Counter[str]:
        return Counter(self.state["tasks"].get(task, {}).get("counts", {}))

    def _count(self, tree: Tree) -> None:
        counts = self._counts(tree.task)
        counts.update(_key(episode) for episode in tree.episodes if not (episode.replayed or episode.guided))
        commonest = sorted(counts.items(), key=lambda item: (-item[1], item[0]))[: self.answers]
        self.state["groups"] += 1
        self.state["tasks"][tree.task] = {"last_group": self.state["groups"], "counts": dict(commonest)}

    def _of_group(self, episodes: Sequence[Episode], counts: Counter[str]) -> list[FloatArray]:
        outcomes = normalise([episode.reward for episode in episodes], self.eps)
        if all(episode.success for episode in episodes):
            bonuses = np.zeros(len(episodes))
        else:
            bonuses = self._bonuses([_key(episode) for episode in episodes], counts)
        advantages = []
        for episode, outcome, bonus in zip(episodes, outcomes, bonuses, strict=True):
            by_move = np.full(len(moves(episode)), self.weight * bonus)
            by_move[-1:] = 0
            advantages.append(outcome + on_turns(episode, by_move))
        return advantages

    def _bonuses(self, answers: Sequence[str], counts: Counter[str]) -> FloatArray:
        if self.bonus == "batch":
            return np.array([(1 - answers.count(answer)) / len(answers) for answer in answers], dtype=np.float64)
        novelty: FloatArray = 1 / np.sqrt([max(counts[answer], 1) for answer in answers])
        return novelty - self.b0 if self.bonus == "ucb-con" else leave_one_out(novelty)


def _key(episode: Episode) -> str:
    """A digest of its answer, which may be long."""
    return f"{derive_seed(final_answer(episode) or ''):x}"


@functools.cache
def _warn_of_single_turns() -> None:
    logging.getLogger("agentgym").warning(
        "outcome_exploration pays the turns before the last, and no episode of this step had any. It acts as grpo."
    )
