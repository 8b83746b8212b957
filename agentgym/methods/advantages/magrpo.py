from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from pydantic import PositiveInt

from agentgym.methods.baselines import centre
from agentgym.methods.steps import step_rewards
from agentgym.seams import Episode, Needs, Node, Runner, Share, Snapshot, Tree, finish_anyway, gather

_SMALLEST_DEVIATION = 1e-6


@dataclass(frozen=True)
class JointActions:
    """MAGRPO's sampler tries several joint actions in each round of a game, and goes on from every one of them.

        games = samples^rounds

    In a joint action each seat moves once. A round begins whenever the seat that moved first is to move again.

    Source: arXiv 2508.04652.

    Provenance: the authors' code.

    Checked against: cases worked out from a description of that code.

    Where we differ: the authors stop expanding a node whose mean reward passes a threshold. Here a branch stops only
    when its game ends.

    Args:
        samples: The joint actions at each node.
        rounds: How many rounds branch. Any later ones are played once.
    """

    samples: PositiveInt = 4
    rounds: PositiveInt = 2

    @property
    def needs(self) -> Needs:
        return Needs(forks=self.rounds > 1, group_size=self.samples**self.rounds)

    async def __call__(self, runner: Runner) -> list[Episode]:
        subtrees = await gather([self._play(runner, str(index), index, None, 1) for index in range(self.samples)])
        return [game for subtree in subtrees for game in subtree]

    async def _play(
        self, runner: Runner, branch: str, subtree: int, start: Snapshot | None, depth: int
    ) -> list[Episode]:
        """A game from the start of round `depth`, and all those that branch from its later rounds."""
        kept: dict[int, Snapshot] = {}

        async def keep(place: Snapshot) -> None:
            moves = [turn for turn in place.turns if not turn.summary]
            is_deep_enough = sum(turn.seat == moves[0].seat for turn in moves) >= self.rounds
            if earlier_try := kept.pop(len(place.turns), None):
                await earlier_try.close()
            if not is_deep_enough and (snapshot := await place.keep()):
                kept[len(place.turns)] = snapshot

        try:
            game = await runner.run(branch, subtree=subtree, start=start, watch=keep)
            beginnings = [
                n for n, turn in enumerate(game.turns) if turn.seat == game.turns[0].seat and not turn.summary
            ]
            others = [
                self._play(runner, f"{branch}.{number}-{index}", subtree, kept[turns], number)
                for number, turns in enumerate(beginnings, start=1)
                if depth < number <= self.rounds and turns in kept
                for index in range(1, self.samples)
            ]
            return [game, *(other for games in await gather(others) for other in games)]
        finally:
            await finish_anyway(gather([snapshot.close() for snapshot in kept.values()]))


@dataclass(frozen=True)
class MAGRPO:
    """MAGRPO compares the joint actions that a team tried from the same history.

        G = r + gamma * mean(G of the joint actions that follow)
        A = (G - mean(G)) / max(pstd(G), 1e-6)

    r is the team's reward for one joint action. The second line is over the joint actions of one node, and pstd divides
    by their number. Seats that are paid alike get the same A. The episodes that share an action split its A, so that
    it is trained on once. Use the sampler `joint_actions`. To give an agent weights of its own, as the authors do, seat
    a role with `train = true`.

    Source: arXiv 2508.04652.

    Provenance: the authors' code.

    Checked against: the authors' code.

    Where we differ: the loss is divided by the number of episodes, and not by the number of actions at a node. A
    summary that an agent writes for its own context gets 0.

    Args:
        gamma: The discount from one round to the next.
        normalize: Whether to divide by the standard deviation.
    """

    gamma: Share = 0.9
    normalize: bool = True
    needs = Needs(groups=True, by_turn=True)

    def __call__(self, trees: Sequence[Tree]) -> list[list[list[float]]]:
        return [self._credit(tree) for tree in trees]

    def returns(self, tree: Tree) -> dict[Node, float]:
        """G for each action of one seat."""
        rewards, following = _decisions(tree)
        returns: dict[Node, float] = {}
        for action in reversed(rewards):  # an action is listed before those that follow it
            later = [returns[each] for each in following.get(action, ())]
            returns[action] = fmean(rewards[action]) + (self.gamma * fmean(later) if later else 0.0)
        return returns

    def _credit(self, tree: Tree) -> list[list[float]]:
        rewards, following = _decisions(tree)
        returns = self.returns(tree)
        shares: dict[Node, float] = {}
        for actions in following.values():
            advantages = centre([returns[action] for action in actions])
            if self.normalize:
                advantages /= max(float(advantages.std()), _SMALLEST_DEVIATION)
            for action, advantage in zip(actions, advantages, strict=True):
                shares[action] = float(advantage) / len(rewards[action])
        return [[shares.get(turn.action, 0.0) for turn in episode.turns] for episode in tree.episodes]


def _decisions(tree: Tree) -> tuple[dict[Node, list[float]], dict[Node | None, list[Node]]]:
    """Each action's reward in every episode that has it, and the actions that follow each. None is the start."""
    rewards: dict[Node, list[float]] = defaultdict(list)
    following: dict[Node | None, list[Node]] = defaultdict(list)
    for episode in tree.episodes:
        previous = None
        for turn, reward in zip(episode.turns, step_rewards(episode), strict=True):
            if turn.summary:
                if previous is not None:
                    rewards[previous][-1] += reward
                continue
            if turn.action not in rewards:
                following[previous].append(turn.action)
            rewards[turn.action].append(reward)
            previous = turn.action
    return rewards, following
