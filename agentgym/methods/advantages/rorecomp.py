import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from agentgym.methods.advantages.second_stage import SecondStage
from agentgym.methods.turn_scores import moves, sampled_tokens
from agentgym.seams import ConfigError, Episode, Needs, RecipeInfo, RunContext, Share, Tree, derive_fraction


@dataclass(frozen=True)
class RoRecomp(SecondStage):
    """RoRecomp teaches brevity with no change to the rewards, by training first on short successes and long failures.

        kept = the ceil(share * count) shortest successes and longest failures of each group
        p = final_chance + (1 - final_chance) * (1 + cos(pi * progress)) / 2

    `count` is the number of episodes of that kind, and `progress` goes from 0 to 1 over the steps. The other episodes
    wait with their advantages. Whenever `buffer` of them are waiting, the oldest leave as a batch, which with chance p
    gets an update of its own. That update's ratio is taken against the weights that sampled the episodes.

    Source: arXiv 2509.25958.

    Provenance: the abstract, with constants of ours, and some detail from third-party notes.

    Checked against: cases worked out from that description.

    Where we differ: every default and the cosine are ours. So is finding the advantages on the whole group first, and
    discarding a batch that is not drawn.

    Args:
        base: Another advantage, by name or as a table with options.
        share: The share of each kind that is trained on at once.
        length: Whether an episode's length is its sampled tokens or its turns.
        buffer: The number of episodes in an extra update.
        final_chance: The chance of an extra update at the last step.
    """

    share: Annotated[float, Field(gt=0, lt=1)] = 0.8
    length: Literal["tokens", "turns"] = "tokens"
    buffer: PositiveInt = 64
    final_chance: Share = 0.2

    @property
    def needs(self) -> Needs:
        base = self.base.needs
        return Needs(groups=base.groups, by_turn=base.by_turn, updates=self._updates, check_recipe=self._check_recipe)

    def _updates(self, trees: Sequence[Tree], run: RunContext) -> list[list[Tree]]:
        first = []
        for tree in trees:
            later = self._can_wait(tree)
            run.memory.defer(replace(tree, episodes=tuple(later)))
            episodes = [replace(each, advantages=None) if each in later else each for each in tree.episodes]
            first.append(replace(tree, episodes=tuple(episodes)))
        updates = [first]
        while (waiting := run.memory.waiting()) >= self.buffer:
            batch = run.memory.take_waiting(self.buffer)
            if derive_fraction(run.seed, "rorecomp", run.step, waiting) < self._chance(run):
                updates.append(batch)
        return updates

    def _can_wait(self, tree: Tree) -> list[Episode]:
        """The longest successes and the shortest failures. Each seat of a game is a group of its own."""
        kinds: dict[object, list[Episode]] = defaultdict(list)
        for episode in tree.episodes:
            if episode.advantages is not None and episode.turns:
                kinds[episode.seat, episode.player, episode.success].append(episode)
        later = []
        for episodes in kinds.values():
            ranked = sorted(episodes, key=self._length, reverse=not episodes[0].success)
            later += ranked[self._kept(len(ranked)) :]
        return later

    def _kept(self, count: int) -> int:
        return math.ceil(round(self.share * count, 9))  # a rounding error must not keep one more

    def _length(self, episode: Episode) -> int:
        return len(moves(episode)) if self.length == "turns" else sum(map(sampled_tokens, episode.turns))

    def _chance(self, run: RunContext) -> float:
        progress = (run.step - 1) / max(run.steps - 1, 1)
        return self.final_chance + (1 - self.final_chance) * (1 + math.cos(math.pi * progress)) / 2

    def _check_recipe(self, recipe: RecipeInfo) -> None:
        size = recipe.group_size
        if size is not None and self._kept(size) == size:
            raise ConfigError(
                f"RoRecomp keeps a share of {self.share:g} of a task's {size} episodes, which rounds up to all of "
                "them. Raise sampler.samples, or lower advantage.share."
            )
