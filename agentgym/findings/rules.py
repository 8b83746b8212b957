"""The rules by which counts and metrics become findings."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, pstdev
from typing import TypeAlias, TypedDict

from agentgym.findings.counts import REPEATS_IN_A_LOOP, Counts, Example

Line: TypeAlias = Mapping[str, float]

RECENT_STEPS = 5
"""A training run is judged by this many of its latest steps, so that trouble that has passed is not reported."""

_LEAST_CASES = 3
_LEAST_CALLS = 5
_QUOTED_CHARS = 160
_DRIFT = 0.5  # a probability that is off by two thirds, which rounding in bfloat16 seldom reaches


class Finding(TypedDict):
    """One thing that is wrong with a run or an evaluation. It is an ordinary dict."""

    code: str
    """Its kind, such as "replies_cut"."""
    detail: str
    """The evidence, in a sentence or two."""
    remedy: str
    """What to change."""
    examples: list[Example]
    """Up to three episodes that show it. There are none for what is found from the metrics alone."""


def of_episodes(counts: Counts) -> Iterator[Finding]:
    signs = counts.signs

    def is_common(sign: str, of: str, share: float) -> bool:
        return signs[sign] >= min(_LEAST_CASES, max(signs[of], 1)) and counts.share(sign, of) >= share

    def finding(code: str, sign: str, detail: str, remedy: str) -> Finding:
        return Finding(code=code, detail=detail, remedy=remedy, examples=counts.examples.get(sign, []))

    if is_common("cut replies", "replies", 0.3):
        detail = (
            f"{signs['cut replies']} of {signs['replies']} replies reached their token limit in episodes that failed."
        )
        yield finding("replies_cut", "cut replies", detail, "Raise rollout.max_turn_tokens.")
    if is_common("malformed replies", "replies", 0.3):
        tools = counts.malformed_calls.most_common(3)
        by_tool = ", ".join(f"{name} {count}" for name, count in tools)
        yield finding(
            "malformed_calls",
            "malformed replies",
            f"{signs['malformed replies']} of {signs['replies']} replies could not be carried out as written "
            f"(by tool: {by_tool}). One was answered with: {_quoted(counts.last_errors[tools[0][0]])}",
            "Check model.tool_format and the tools' descriptions, and show a worked example or add a warm start.",
        )
    for name, failed in counts.failed_calls.items():
        if failed >= _LEAST_CALLS and failed >= 0.95 * counts.calls[name]:
            yield finding(
                "tool_always_fails",
                f"tool {name}",
                f"The tool {name} failed in {failed} of {counts.calls[name]} calls, as with: "
                f"{_quoted(counts.last_errors[name])}",
                f"Call {name} yourself with `agentgym play`, and mend it or raise tool_timeout.",
            )
    if is_common("overflows", "episodes", 0.2):
        detail = f"{signs['overflows']} of {signs['episodes']} episodes ended because the context was full."
        remedy = "Raise rollout.max_context_tokens, shorten the observations, or set rollout.context."
        yield finding("context_overflow", "overflows", detail, remedy)
    if is_common("loops", "episodes", 0.3):
        yield finding(
            "loops",
            "loops",
            f"{signs['loops']} of {signs['episodes']} episodes failed after one action had drawn the same observation "
            f"{REPEATS_IN_A_LOOP} times or more.",
            "Make the observation say why nothing changed, or raise rollout.temperature.",
        )


def lines_of_stage(lines: Sequence[Line], steps_before: int) -> list[Line]:
    """A stage's metrics, after the evaluation that came just before it."""
    before = [line for line in lines if line["step"] == steps_before and "eval/success_rate" in line]
    evaluations = [{"step": steps_before, "eval/success_rate": line["eval/success_rate"]} for line in before]
    return [*evaluations, *(line for line in lines if line["step"] > steps_before)]


def of_training(counts: Counts, lines: Sequence[Line], compares_rewards: bool) -> Iterator[Finding]:
    """The findings of a run that plays.

    Args:
        counts: Those of its recent steps.
        lines: All the metrics of its present stage.
        compares_rewards: Whether its method learns by comparing the rewards within a group.
    """
    steps = [line for line in lines if "tokens/sampled" in line]
    if steps:
        yield from _no_signal(counts, steps, compares_rewards)
        yield from _entropy_collapse(counts, steps)
        yield from _sampler_drift(steps[-RECENT_STEPS:])
        yield from _reward_without_success(steps, [line for line in lines if "eval/success_rate" in line])


def _no_signal(counts: Counts, steps: Sequence[Line], compares_rewards: bool) -> Iterator[Finding]:
    """A run that has come to solve everything has nothing left to learn, and that is no fault."""
    recent = steps[-RECENT_STEPS:]
    has_no_gradient = all(not line.get("grad_norm") for line in recent)
    is_flat = compares_rewards and counts.share("equal groups", "groups") >= 0.9
    is_solved = counts.share("successes", "episodes") >= 0.9
    has_learnt = is_solved and steps[0].get("success_rate", 0) < 0.9
    if has_learnt or not (has_no_gradient or is_flat):
        return
    signs = counts.signs
    equal = f"In {signs['equal groups']} of {signs['groups']} recent groups, every episode had the same reward."
    sentences = [equal if signs["groups"] else "", "Every recent step's gradient was 0." if has_no_gradient else ""]
    remedy = "Use easier tasks, a warm start (warm_start.steps), a partial reward, or more episodes of each task."
    yield Finding(
        code="no_signal",
        detail=" ".join(filter(None, sentences)),
        remedy="The model solves these tasks already, so use harder ones." if is_solved else remedy,
        examples=counts.examples.get("equal groups", []),
    )


def _entropy_collapse(counts: Counts, steps: Sequence[Line]) -> Iterator[Finding]:
    entropies = [line["entropy"] for line in steps if "entropy" in line]
    success = counts.share("successes", "episodes")
    if len(entropies) < 3 or success >= 0.8:
        return
    lately = fmean(entropies[-2:])
    if lately < 0.1 * entropies[0]:
        yield Finding(
            code="entropy_collapse",
            detail=f"The entropy fell from {entropies[0]:.3g} to {lately:.3g} with success at {success:.0%}, so the "
            "model has stopped trying other things.",
            remedy="Lower update.learning_rate, or add auxiliary.kl or auxiliary.entropy.",
            examples=[],
        )


def _sampler_drift(recent: Sequence[Line]) -> Iterator[Finding]:
    """Episodes of older weights are meant to differ, so steps that have any are passed over."""
    other_causes = ("staleness/max", "replayed/episodes", "guided/episodes")
    fresh = [line for line in recent if not any(map(line.get, other_causes))]
    wide = [gap for line in fresh if (gap := line.get("logprob_gap", 0)) > _DRIFT]
    if wide and len(wide) >= len(fresh) / 2:
        yield Finding(
            code="sampler_drift",
            detail=f"In {len(wide)} of {len(fresh)} recent steps, the sampler and the trainer disagreed about a "
            f"token's log-prob, by up to {max(wide):.3g}.",
            remedy="Check the server's weights, precision and temperature, or set corrections.tis=true.",
            examples=[],
        )


def _reward_without_success(steps: Sequence[Line], evaluations: Sequence[Line]) -> Iterator[Finding]:
    """The first third of the steps is compared with the last, up to the latest evaluation."""
    if len(evaluations) < 2:
        return
    rewards = [line["reward"] for line in steps if "reward" in line and line["step"] <= evaluations[-1]["step"]]
    third = len(rewards) // 3
    if third < 2:
        return
    early = rewards[:third]
    late = rewards[-third:]
    noise = (pstdev(early) + pstdev(late)) / third**0.5
    has_risen = fmean(late) - fmean(early) > max(2 * noise, 0.1 * abs(fmean(early)), 0.05)
    before = evaluations[0]["eval/success_rate"]
    after = evaluations[-1]["eval/success_rate"]
    if has_risen and after <= before + 0.02 and after < 0.9:
        yield Finding(
            code="reward_without_success",
            detail=f"The reward rose from {fmean(early):.3g} to {fmean(late):.3g}, while held-out success went from "
            f"{before:.0%} to {after:.0%}.",
            remedy="See which reward/NAME rose, read the best-paid episodes, and run `agentgym check`.",
            examples=[],
        )


def _quoted(text: str) -> str:
    words = " ".join(text.split())
    return f'"{words[:_QUOTED_CHARS]}{"…" if len(words) > _QUOTED_CHARS else ""}"'


def in_words(finding: Finding) -> str:
    def named(example: Example) -> str:
        step = f"step {example['step']} " if example["step"] else ""
        return f"{step}task {example['task']} sample {example['sample']}"

    examples = f" See {'; '.join(map(named, finding['examples']))}." if finding["examples"] else ""
    return f"[{finding['code']}] {finding['detail']} {finding['remedy']}{examples}"
