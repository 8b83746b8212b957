from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from pydantic import NonNegativeInt, PositiveInt

from agentgym.methods.advantages.second_stage import SecondStage
from agentgym.methods.answers import final_answer
from agentgym.methods.rewards.controls import check_success_is_unread
from agentgym.methods.rewards.unpaid import unpaid
from agentgym.methods.samplers.eptree import EPTree
from agentgym.seams import (
    ConfigError,
    Estimate,
    ModelOption,
    Needs,
    Node,
    RecipeInfo,
    RunContext,
    Tokens,
    Tree,
    with_needs,
)


@dataclass(frozen=True)
class ETTRL(SecondStage):
    """ETTRL gives more weight to the episodes of a group in which the policy was surer of itself.

        A = base * (1 + (m - H) / m)

    H is the mean entropy of an episode's sampled tokens, and m is the group's mean of H. The preset learns without
    labels, from the reward `majority_vote`, on trees that branch where the entropy is highest.

    Source: the paper ETTRL.

    Provenance: third-party notes.

    Checked against: cases worked out from those notes.

    Where we differ: the mean over tokens is ours. The factor would be negative where H is above 2 m, and so would
    punish a right answer. By default it stops at 0.

    Args:
        base: Another advantage, by name or as a table with options.
        allow_negative: Whether the factor may fall below 0, as the formula has it.
    """

    allow_negative: bool = False

    @property
    def needs(self) -> Needs:
        return Needs(groups=self.base.needs.groups, refine_step=self.refine_step)

    def refine_step(self, episodes: Sequence[Tokens]) -> list[Estimate]:
        entropies: dict[int, list[float]] = defaultdict(list)
        for tokens in episodes:
            entropies[id(tokens.group)].append(tokens.entropy.mean())
        estimates = []
        for tokens in episodes:
            mean = fmean(entropies[id(tokens.group)])
            factor = 1 + (mean - tokens.entropy.mean()) / mean if mean > 0 else 1.0
            estimates.append(Estimate(tokens.advantages * (factor if self.allow_negative else max(factor, 0))))
        return estimates


@dataclass(frozen=True)
class EntropyTree(EPTree):
    """ETTRL's sampler branches at the tokens whose distributions have the highest entropy.

        episodes = trees * (1 + rounds * points * branches)

    It is `eptree` with entropy in place of the sampled token's log-prob. That costs a forward pass over each reply, in
    the trainer's process.

    Source: the paper ETTRL.

    Provenance: third-party notes.

    Checked against: cases worked out from those notes.

    Where we differ: the number of subtrees is ours, and the entropy is taken at temperature 1.

    Args:
        trees: The subtrees for each task.
        points: The places at which a round branches each subtree.
        rounds: The rounds of branching.
        branches: The episodes from each place.
        at: With "turn", a whole turn is ranked by its tokens' mean entropy, and is sampled again whole.
        stop_words: A reply does not branch after the token that completes one of these.
        model: The model whose entropy counts.
    """

    trees: PositiveInt = 4
    points: NonNegativeInt = 3
    model: ModelOption = "policy"

    async def _sureness(self, action: Node) -> Sequence[float]:
        [entropies] = await self.model.entropy([action])
        return [-float(entropy) for entropy in entropies]


def _check_recipe(recipe: RecipeInfo) -> None:
    if recipe.group_size == 1:
        raise ConfigError("majority_vote needs several episodes to vote, and each task has one. Sample more.")
    check_success_is_unread("majority_vote", recipe)


@with_needs(Needs(check_recipe=_check_recipe))
def majority_vote(tree: Tree, run: RunContext) -> Tree:
    """Test-time reinforcement learning takes a group's commonest answer as the label, in place of every other reward.

        R = 1 if the episode's final answer is the commonest in its group, and otherwise 0

    An episode without an answer does not vote, and neither does a replayed one. A tie goes to the answer that comes
    first. The earlier rewards move to `scores`. `success` stays the environment's, so a filter, advantage or loss that
    goes by it is refused. An environment whose feedback says whether an answer is right still leaks its label.

    Source: the repository PRIME-RL/TTRL.

    Provenance: the authors' code.

    Checked against: cases worked out from the specification of that code.

    Where we differ: answers are compared as text, without case and spacing, and not as mathematics.
    """
    answers = [final_answer(episode) for episode in tree.episodes]
    pairs = zip(tree.episodes, answers, strict=True)
    votes = Counter(answer for episode, answer in pairs if answer is not None and not episode.replayed)
    commonest = [answer for answer, _ in votes.most_common(1)]
    agrees = [answer in commonest for answer in answers]
    return unpaid(tree).with_rewards("majority_vote", agrees)
