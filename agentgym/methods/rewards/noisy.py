"""Two controls from one study: rewards that are flipped at random, and a reward for the mere phrases of reasoning."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from pydantic import PositiveInt

from agentgym.methods.rewards.controls import check_success_is_unread
from agentgym.methods.rewards.unpaid import unpaid
from agentgym.seams import Episode, Needs, RunContext, Share, Tree, derive_fraction, with_needs

# The study's list, with its spaces and its one misspelling.
_PHRASES = (
    *("i need to", "we need to", "wait", "alternatively", "let me check", "let me see", "let's focus on"),
    *("we know that", "we can observe ", "we can see ", "let me try", "let's try", "let us try", "first, "),
    *("firstly, ", "next, ", "finally, ", "let us first", "let's first", "let me first", "try again", "still not"),
    *("not working", "not correct", "does not work", "doesn't work", "makes sence", "since we ", "because we "),
    *("consequently", "as a result", "thus", "therefore", "hence", "so that", "thereby", "if we", "given there "),
    *("for instance ", "for example "),
)


@with_needs(Needs(check_recipe=partial(check_success_is_unread, "noisy")))
def noisy(tree: Tree, run: RunContext, *, chance: Share = 0.4) -> Tree:
    """Noisy rewards flip the rewards of whole groups at random, to show how much noise training can bear.

        R = 1 - R for every episode of a group, with probability `chance`

    The result is the outcome "noisy", and the earlier rewards move to `scores`. `success` stays true, and a recipe
    that learns from it in another way is refused.

    Source: the repository trestad/Noisy-Rewards-in-Learning-to-Reason.

    Provenance: the authors' code.

    Checked against: cases worked out from the formula.

    Args:
        chance: The probability that a group is flipped.
    """
    is_flipped = derive_fraction("noisy", run.seed, run.step, tree.task, tree.seed) < chance
    rewards = [1 - episode.reward if is_flipped else episode.reward for episode in tree.episodes]
    return unpaid(tree).with_rewards("noisy", rewards)


@dataclass(frozen=True)
class ReasoningPattern:
    """The reasoning-pattern reward pays for phrases such as "let me check", whatever the answer.

        r = max(0, min(1, phrases present / full) - repetition - the number of "user: ")

    It reads all that the policy thought and said, in lower case. The repetition is the number of distinct sequences of
    `n` words that recur, over the number of all such sequences. The reward is easy to game, so use it as a control.

    Source: the repository trestad/Noisy-Rewards-in-Learning-to-Reason.

    Provenance: the authors' code.

    Checked against: vectors from the authors' code.

    Where we differ: an episode's turns are read as one text, and it is paid even if it gives no answer. The threshold
    for a wrong episode is ours, since their rewards are 0 or 1.

    Args:
        paid_to: With "all" it takes the place of every reward. With "wrong" it is added for the episodes whose reward
            so far is below 0.5, such as those that `noisy` has marked wrong.
        phrases: The phrases, each of which counts once. The default is the authors' list of 40.
        full: How many phrases earn the whole reward.
        n: The words in a sequence that counts as repeated.
    """

    paid_to: Literal["all", "wrong"] = "all"
    phrases: Sequence[str] | None = None
    full: PositiveInt = 20
    n: PositiveInt = 20

    def __call__(self, tree: Tree, run: RunContext) -> Tree:
        if self.paid_to == "all":
            tree = unpaid(tree)
        rewards = [self._reward(_text(episode)) if episode.reward < 0.5 else 0.0 for episode in tree.episodes]
        return tree.with_rewards("reasoning_pattern", rewards)

    def _reward(self, text: str) -> float:
        phrases = _PHRASES if self.phrases is None else self.phrases
        present = sum(phrase.lower() in text for phrase in phrases)
        words = text.split()
        sequences = Counter(tuple(words[start : start + self.n]) for start in range(len(words) - self.n + 1))
        repetition = sum(count > 1 for count in sequences.values()) / max(sequences.total(), 1)
        return max(0.0, min(1.0, present / self.full) - repetition - text.count("user: "))


def _text(episode: Episode) -> str:
    replies = [turn.action.messages[0] for turn in episode.turns if not turn.given]
    return "\n".join(part for reply in replies for part in (reply.reasoning, reply.content) if part).lower()
