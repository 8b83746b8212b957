"""Summaries of collected trees."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from agentgym.core.parts import trees_by_part
from agentgym.core.tree import Episode, Tree, Turn

_OF_EACH_PART = ("success_rate", "reward", "turns", "episodes", "errors")


def summarise(trees: Sequence[Tree]) -> dict[str, float]:
    """Means are over the policy's episodes without an error, and are left out if there is none."""
    of_policy = [_keeping(tree, player=None) for tree in trees]
    metrics = _summary(of_policy)
    seats = {(episode.player, episode.seat) for tree in trees for episode in tree.episodes if episode.seat}
    for player, seat in sorted(seats, key=str):
        summary = _summary([_keeping(tree, player=player, seat=seat) for tree in trees])
        prefix = f"{player}/seats/{seat}" if player else f"seats/{seat}"
        metrics |= {f"{prefix}/{name}": summary[name] for name in _OF_EACH_PART if name in summary}
    for part, played in sorted(trees_by_part(of_policy).items()):
        summary = _summary(played)
        metrics |= {f"parts/{part}/{name}": summary[name] for name in _OF_EACH_PART if name in summary}
    return metrics


def _keeping(tree: Tree, **wanted: str | None) -> Tree:
    kept = [each for each in tree.episodes if all(getattr(each, name) == value for name, value in wanted.items())]
    return replace(tree, episodes=tuple(kept))


def _taken(episode: Episode) -> list[Turn]:
    """The turns that an environment took for it. A correction is a draft that was never taken where it stands."""
    if episode.guided and episode.drafts:
        return list(episode.drafts)
    return [*episode.turns, *(draft for draft in episode.drafts if draft.observation)]


def _summary(trees: Sequence[Tree]) -> dict[str, float]:
    every = [episode for tree in trees for episode in tree.episodes]
    played = [episode for episode in every if not episode.replayed]
    unguided = [episode for episode in played if not episode.guided]  # help must not pass for skill
    helped = [episode.success for episode in played if episode.guided and episode.error is None]
    scored = [episode for episode in unguided if episode.error is None]
    turns = {turn.action: turn for episode in played for turn in _taken(episode)}.values()  # shared ones count once
    actions = {turn.action for episode in played for turn in episode.turns + episode.drafts}
    replies = [message for turn in turns if turn.observation for message in turn.observation.messages]
    metrics: dict[str, float] = {
        "episodes": len(unguided),
        "errors": sum(episode.error is not None for episode in played),
        "retries": sum(episode.retries for episode in played),
        "bad_calls": sum(message.error is not None for message in replies),
        "cut_replies": sum(action.stop_reason == "length" for action in actions),
        "env_steps": sum(not turn.summary for turn in turns),
        "tokens/sampled": sum(len(action.logprobs[max(action.reused, action.given) :]) for action in actions),
        "success_rate_with_errors": sum(episode.success for episode in scored) / max(len(unguided), 1),
    }
    if len(played) < len(every):
        metrics["replayed/episodes"] = len(every) - len(played)
    if helped:
        metrics |= {"guided/episodes": len(helped), "guided/success_rate": fmean(helped)}
    if not scored:
        return metrics
    named: dict[str, float] = defaultdict(float)
    for episode in scored:
        for rewards in [episode.outcome_rewards, *(turn.rewards for turn in episode.turns)]:
            for name, value in rewards.items():
                named[f"reward/{name}"] += value
        for scores in [episode.scores, *(turn.scores for turn in episode.turns)]:
            for name, value in scores.items():
                named[f"score/{name}"] += value
    return {
        "reward": fmean(episode.reward for episode in scored),
        "success_rate": fmean(episode.success for episode in scored),
        "turns": fmean(len(episode.turns) for episode in scored),
        "truncated": fmean(episode.ending != "terminated" for episode in scored),
        **{name: total / len(scored) for name, total in sorted(named.items())},
        **metrics,
    }
