"""A new advantage in a file of your own. `own_advantage.toml` trains with it."""

from statistics import median


def over_median(trees, *, scale: float = 1.0):
    """Each episode's reward minus its task's median, which one lucky episode cannot move."""
    groups = [[episode.reward for episode in tree.episodes] for tree in trees]
    return [[scale * (reward - median(group)) for reward in group] for group in groups]
