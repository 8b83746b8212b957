from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from agentgym.methods.baselines import centre
from agentgym.seams import ConfigError, Episode, Estimate, FloatArray, Needs, RecipeInfo, Tokens, Tree


@dataclass(frozen=True)
class ReVeal:
    """ReVeal credits a program for what it improved, and tests for being right and for the improvement they led to.

        return = outcome + gen(k)                  on the turn that writes program k
        return = outcome + ver(k) + gen(k + 1)     on the turn that writes its tests
        A = return - baseline

    gen(k) is the rise in the hidden tests' score from the program before, and is 0 if there is no program k. ver(k) is
    the share of the turn's tests that the reference solution passes. `ReVeal-v0` leaves both in the turns' notes, as
    `generation` and `verification`.

    Source: arXiv 2506.11442.

    Provenance: third-party notes.

    Checked against: cases worked out from notes on the paper.

    Where we differ: the baseline without a critic is ours, and so are the critic's settings. Tests are assertions about
    a function, so problems that read standard input are left out.

    Args:
        critic: Whether the baseline is a critic's value, as in the paper. Stored trees then show the return, and not A.
            Otherwise it is the mean return of that turn, over the group's episodes that reach it.
    """

    critic: bool = False

    @property
    def needs(self) -> Needs:
        if self.critic:
            return Needs(by_turn=True, refine_step=_subtract_values, check_recipe=_check_for_critic)
        return Needs(by_turn=True, groups=True)

    def __call__(self, trees: Sequence[Tree]) -> list[list[list[float]]]:
        advantages = []
        for tree in trees:
            by_move = [_returns(episode) for episode in tree.episodes]
            if not self.critic:
                _subtract_means(by_move)
            advantages.append([_by_turn(episode, own) for episode, own in zip(tree.episodes, by_move, strict=True)])
        return advantages


def _returns(episode: Episode) -> FloatArray:
    """One for each move, which is a turn that is no summary."""
    notes = [turn.notes for turn in episode.turns if not turn.summary]
    if notes and episode.ending in ("terminated", "truncated") and "generation" not in notes[0]:
        raise ConfigError(
            'The advantage "reveal" reads the turn notes "generation" and "verification", which this environment does '
            "not leave. Set env=ReVeal-v0, or choose another advantage."
        )
    returns = np.full(len(notes), episode.outcome)
    for move, note in enumerate(notes):
        returns[move] += note.get("generation", 0.0) + note.get("verification", 0.0)
        if move > 0:
            returns[move - 1] += note.get("generation", 0.0)
    return returns


def _subtract_means(returns: Sequence[FloatArray]) -> None:
    for move in range(max(map(len, returns), default=0)):
        reaching = [own for own in returns if move < len(own)]
        for own, centred in zip(reaching, centre([own[move] for own in reaching]), strict=True):
            own[move] = centred


def _by_turn(episode: Episode, by_move: FloatArray) -> list[float]:
    """A summary shares the value of the move after it, or has 0 if there is none."""
    values = []
    move = 0
    for turn in episode.turns:
        values.append(float(by_move[move]) if move < len(by_move) else 0.0)
        move += not turn.summary
    return values


def _subtract_values(episodes: Sequence[Tokens]) -> list[Estimate]:
    estimates = []
    for tokens in episodes:
        assert tokens.values is not None
        estimates.append(Estimate(tokens.advantages - tokens.values[:, 0], returns=tokens.advantages))
    return estimates


def _check_for_critic(recipe: RecipeInfo) -> None:
    if not any(loss.needs.head for loss in recipe.plugins["auxiliary"]):
        raise ConfigError('The advantage "reveal" has critic=true, and there is no critic. Add auxiliary.value=true.')
