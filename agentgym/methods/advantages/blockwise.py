from collections.abc import Sequence

from agentgym.methods.baselines import centre
from agentgym.methods.turn_scores import sampled_tokens
from agentgym.seams import ConfigError, Episode, Needs, Tree, Turn, with_needs


@with_needs(Needs(groups=True, by_turn=True))
def blockwise(trees: Sequence[Tree], *, reward: str = "calibration") -> list[list[list[float]]]:
    """Blockwise advantages give an answer and the report that follows it each a reward of their own.

        A_1 = (r_1 - mean(r_1)) / n_1
        A_2 = (r_2 - mean of r_2 over the episodes with the same success) / n_2

    Block 2 is the last turn, and r_2 is the outcome named by `reward`. Block 1 is the turns before it, and r_1 is all
    the other rewards. n is a block's number of tokens. With the aggregation "seq-mean-token-sum", the loss is thus
    averaged within each block and summed over the blocks. An episode that was cut off has only block 1. The only
    success or the only failure of a group gets 0 in block 2. `Confidence-v0` adds such a last turn to any environment.

    Source: arXiv 2602.10231.

    Provenance: the paper.

    Checked against: cases worked out from the formula.

    Where we differ: the paper's blocks are parts of one response. Ours are turns, and there are two blocks.

    Args:
        reward: The name of the outcome that belongs to the last turn alone.
    """
    return [_of_group(tree.episodes, reward) for tree in trees]


def _of_group(episodes: Sequence[Episode], name: str) -> list[list[float]]:
    if any(episode.ending == "terminated" and name not in episode.outcome_rewards for episode in episodes):
        raise ConfigError(
            f'The advantage "blockwise" needs the outcome "{name}", which an episode ended without. '
            "Set env=Confidence-v0 with env.inner, or set advantage.reward."
        )
    firsts = centre([_first_reward(episode, name) for episode in episodes])
    seconds: dict[Episode, float] = {}
    for success in (True, False):
        alike = [episode for episode in episodes if episode.success == success and name in episode.outcome_rewards]
        seconds.update(zip(alike, centre([episode.outcome_rewards[name] for episode in alike]), strict=True))
    advantages = []
    for episode, first in zip(episodes, firsts, strict=True):
        if episode in seconds:
            advantages.append(_shared(first, episode.turns[:-1]) + _shared(seconds[episode], episode.turns[-1:]))
        else:
            advantages.append(_shared(first, episode.turns))
    return advantages


def _first_reward(episode: Episode, name: str) -> float:
    others = [value for part, value in episode.outcome_rewards.items() if part != name]
    return sum(others) + sum(turn.reward for turn in episode.turns)


def _shared(advantage: float, block: Sequence[Turn]) -> list[float]:
    tokens = sum(map(sampled_tokens, block))
    return [advantage / max(tokens, 1)] * len(block)
