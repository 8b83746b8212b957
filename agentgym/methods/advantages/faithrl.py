import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, TypeAlias

import numpy as np
from pydantic import Field, NonNegativeFloat

from agentgym.methods.answers import final_answer
from agentgym.methods.baselines import normalise
from agentgym.methods.turn_scores import JUDGED, check_judged, move_scores, on_turns
from agentgym.seams import Episode, FloatArray, Needs, Share, Tree

_Rate: TypeAlias = Annotated[float, Field(gt=0, le=1)]


@dataclass(frozen=True)
class FaithRL:
    """FaithRL prefers abstaining to a wrong answer, and gives less credit to steps that the evidence does not support.

        R = wrong_rate if right, 0 if it abstains, and -right_rate if wrong
        A = z(R), times alpha on an unsupported turn if z(R) > 0, and on a supported turn otherwise

    The two rates are those of the starting model, so a guess pays only if it is likelier to be right than that model's
    were. The last turn keeps its whole advantage. R takes the place of every other reward.

    Source: the repository aintdoin/FaithRL.

    Provenance: the authors' code.

    Checked against: cases worked out from the formula.

    Where we differ: a step of reasoning is a turn. They measure the rates on validation tasks when training starts.
    Here you give them, and their defaults are ours, as are the threshold and the phrases.

    Args:
        score: The name of the turn score.
        right_rate: The share of tasks that the starting model gets right. With 0, guessing would be free.
        wrong_rate: The share that it gets wrong without abstaining.
        alpha: The factor on a turn whose support disagrees with the advantage.
        threshold: A turn with at least this score is supported.
        abstentions: The final answers that abstain, whatever their case and punctuation. The environment's prompt
            should offer one.
        eps: Added to the standard deviation.
    """

    score: str = JUDGED
    right_rate: _Rate = 0.5
    wrong_rate: _Rate = 0.5
    alpha: Share = 0.75
    threshold: float = 0.5
    abstentions: Sequence[str] = ("I don't know", "I do not know")
    eps: NonNegativeFloat = 1e-6

    @property
    def needs(self) -> Needs:
        return Needs(groups=True, by_turn=True, check_recipe=partial(check_judged, self.score))

    def __call__(self, trees: Sequence[Tree]) -> list[list[FloatArray]]:
        advantages = []
        for tree in trees:
            by_episode = normalise([self._reward(episode) for episode in tree.episodes], self.eps)
            advantages.append(list(map(self._by_turn, tree.episodes, by_episode)))
        return advantages

    def _reward(self, episode: Episode) -> float:
        if episode.success:
            return self.wrong_rate
        answer = final_answer(episode)
        abstains = answer is not None and _words(answer) in map(_words, self.abstentions)
        return 0.0 if abstains else -self.right_rate

    def _by_turn(self, episode: Episode, advantage: float) -> FloatArray:
        supported = move_scores(episode, self.score) >= self.threshold
        factors = np.where(supported == (advantage > 0), 1.0, self.alpha)
        factors[-1:] = 1
        return advantage * on_turns(episode, factors, others=1.0)


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())
