"""GRPO-VPS has two parts: a reward that probes the policy's belief, and an advantage that pays for its rise."""

from collections.abc import Sequence

import numpy as np
from pydantic import NonNegativeFloat

from agentgym.methods.baselines import centre
from agentgym.methods.probes import answer_logprobs
from agentgym.methods.turn_scores import move_scores, moves, on_turns
from agentgym.seams import ConfigError, FloatArray, Needs, RecipeInfo, RunContext, Tree, gather, with_needs

_GAIN = "belief_gain"


async def belief_gain(tree: Tree, run: RunContext) -> Tree:
    """Scores each turn by how much likelier it made the policy to give the right answer.

        gain_k = C_k - C_(k-1)

    C_k is the probability of the answer's tokens in the task's right final reply, if that came after turn k and its
    observation. C_0 follows the prompt. The last turn gets 0. The gain is each turn's score "belief_gain", which the
    advantage `grpo_vps` reads. The environment needs an oracle, or its tasks an `answer`. For a long answer C is about
    0.

    Source: the paper on GRPO-VPS.

    Provenance: the paper.

    Checked against: plain forward passes of the model.

    Where we differ: the paper cuts one response into segments at tokens of high entropy. Here a segment is a turn with
    its observation, so an episode of one turn gains nothing.
    """
    places = [[turn.action.parent for turn in moves(episode) if turn.action.parent] for episode in tree.episodes]
    contexts = list(dict.fromkeys(context for own in places if len(own) > 1 for context in own))
    reply = await run.right_reply(tree)
    logprobs = await gather([answer_logprobs(run.models["policy"], context, reply) for context in contexts])
    beliefs = {context: float(np.exp(own.sum())) for context, own in zip(contexts, logprobs, strict=True)}
    gains = []
    for episode, own in zip(tree.episodes, places, strict=True):
        values = np.zeros(len(own))
        if len(own) > 1:
            values[:-1] = np.diff([beliefs[context] for context in own])
        gains.append(on_turns(episode, values))
    return tree.with_rewards(_GAIN, gains, weight=0)


def _check_recipe(recipe: RecipeInfo) -> None:
    if not any(reward.name == _GAIN for reward in recipe.plugins["rewards"]):
        raise ConfigError('The advantage "grpo_vps" reads the policy\'s belief. Add rewards.belief_gain=true.')
    for other in recipe.plugins["filters"]:
        if other.needs.drops_equal_groups:
            raise ConfigError(f"GRPO-VPS learns from groups of equal rewards, which {other.name} removes. Keep one.")


@with_needs(Needs(groups=True, by_turn=True, check_recipe=_check_recipe))
def grpo_vps(trees: Sequence[Tree], *, alpha: NonNegativeFloat = 1.2) -> list[list[FloatArray]]:
    """GRPO-VPS gives more credit to the turns that raise the policy's own belief in the right answer.

        A_k = R - mean(R) + alpha * (C_k - C_(k-1))

    C_k is the probability of the right answer after turn k, which the reward `belief_gain` measures.

    Source: the paper on GRPO-VPS.

    Provenance: the paper.

    Checked against: cases worked out from the formula.

    Where we differ: a segment is a turn with its observation, and the last turn gets no bonus.

    Args:
        alpha: The weight of the gain in belief.
    """
    advantages = []
    for tree in trees:
        outcomes = centre([episode.reward for episode in tree.episodes])
        gains = [on_turns(episode, move_scores(episode, _GAIN)) for episode in tree.episodes]
        advantages.append([outcome + alpha * own for outcome, own in zip(outcomes, gains, strict=True)])
    return advantages
