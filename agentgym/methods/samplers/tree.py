import functools
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import NonNegativeInt, PositiveInt

from agentgym.seams import Episode, Needs, Runner, Snapshot, derive_fraction, finish_anyway, gather


@dataclass(frozen=True)
class TreeSampler:
    """Tree-GRPO's sampler branches between turns, at places drawn at random.

        episodes = trees * (1 + rounds * branches)

    Each subtree starts as one whole episode. In each round, `branches` places are drawn uniformly, with replacement,
    from its root and the turns that did not end an episode. An episode is played out from each.

    Source: arXiv 2509.21240.

    Provenance: the authors' code.

    Checked against: cases worked out from the paper.

    Where we differ: the draws are made during play. A branch costs about ln(turns) forks, of which one is held.

    Args:
        trees: The subtrees for each task.
        branches: The branches that a round adds to each subtree.
        rounds: The rounds of branching.
    """

    trees: PositiveInt = 2
    branches: NonNegativeInt = 2
    rounds: NonNegativeInt = 1

    @property
    def needs(self) -> Needs:
        return Needs(forks=True, group_size=self.trees * (1 + self.rounds * self.branches))

    async def __call__(self, runner: Runner) -> list[Episode]:
        subtrees = await gather([self._grow(runner, subtree) for subtree in range(self.trees)])
        return [episode for episodes in subtrees for episode in episodes]

    async def _grow(self, runner: Runner, subtree: int) -> list[Episode]:
        rounds = [[f"{subtree}.{number}.{index}" for index in range(self.branches)] for number in range(self.rounds)]
        lottery = Lottery(runner.seed, [branch for branches in rounds for branch in branches])

        async def play(branch: str, start: Snapshot | None) -> Episode:
            offer = functools.partial(lottery.offer, branch)
            try:
                return await runner.run(branch, subtree=subtree, start=start, watch=offer)
            finally:
                await lottery.release(start)

        try:
            episodes = [await play(str(subtree), None)]
            for branches in rounds:
                episodes += await gather([play(branch, lottery.draw(branch)) for branch in branches])
        finally:
            await finish_anyway(lottery.close())
        return episodes


class Lottery:
    """Draws each coming branch's start while the episodes run, keeping only the forks that are in the lead.

    Every place gets a random ticket for each branch, and the lowest wins. That is a uniform draw which
    needs no count of the places beforehand, and does not depend on the order in which they appear.
    """

    def __init__(self, seed: int, branches: Sequence[str]) -> None:
        self._seed = seed
        self._leaders: dict[str, tuple[float, Snapshot | None]] = {
            branch: (derive_fraction(seed, branch, "root"), None) for branch in branches
        }
        self._holders: dict[Snapshot, int] = {}

    async def offer(self, episode: str, place: Snapshot) -> None:
        tickets = {branch: derive_fraction(self._seed, branch, episode, len(place.turns)) for branch in self._leaders}

        def winners() -> list[str]:
            # An equal ticket is the same place in a retried episode, which supersedes the failed one.
            return [branch for branch, (best, _) in self._leaders.items() if tickets[branch] <= best]

        if not winners():
            return
        kept = await place.keep()
        if kept is None:
            return
        won = winners()  # others may have taken the lead while the fork was made
        beaten = [self._leaders[branch][1] for branch in won]
        self._leaders |= {branch: (tickets[branch], kept) for branch in won}
        self._holders[kept] = len(won) + 1
        for snapshot in [kept, *beaten]:
            await self.release(snapshot)

    def draw(self, branch: str) -> Snapshot | None:
        """End this branch's draw. None is the root. The caller releases the snapshot."""
        return self._leaders.pop(branch)[1]

    async def release(self, snapshot: Snapshot | None) -> None:
        if snapshot is None:
            return
        self._holders[snapshot] -= 1
        if self._holders[snapshot] == 0:
            del self._holders[snapshot]
            await snapshot.close()

    async def close(self) -> None:
        await gather([snapshot.close() for snapshot in self._holders])
