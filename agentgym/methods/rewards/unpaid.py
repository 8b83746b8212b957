"""For a reward that takes the place of the environment's."""

from dataclasses import replace

from agentgym.seams import Tree


def unpaid(tree: Tree) -> Tree:
    """The tree with all its rewards moved to `scores`, where they are still logged."""
    turns = {
        turn: replace(turn, rewards={}, scores={**turn.scores, **turn.rewards})
        for episode in tree.episodes
        for turn in episode.turns
    }
    episodes = [
        replace(
            episode,
            turns=tuple(turns[turn] for turn in episode.turns),
            outcome_rewards={},
            scores={**episode.scores, **episode.outcome_rewards},
        )
        for episode in tree.episodes
    ]
    return replace(tree, episodes=tuple(episodes))
