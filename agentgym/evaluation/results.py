"""The entries of `summary.json`, and how they are shown."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, NotRequired, TypedDict

from agentgym.evaluation.averages import Average, AverageSettings
from agentgym.evaluation.costs import RoleUsage, usage_lines
from agentgym.evaluation.ledger import EpisodeLine
from agentgym.evaluation.plans import Plan
from agentgym.evaluation.statistics import pass_all_k, pass_at_k, rate_interval

_OF_THE_WHOLE_MIX = ("name", "split", "data", "task_digest")
_OF_A_ROUND = ("success_rate", "ci95", "reward")
_FAILED_BY = {
    "turn_limit": "reaching rollout.max_turns",
    "token_limit": "reaching rollout.max_context_tokens, or the model's own limit",
    "time_limit": "reaching rollout.episode_timeout",
    "image_limit": "reaching rollout.max_images",
    "reply_limit": "running out of tokens before any answer. Raise rollout.max_turn_tokens",
    "content_filter": "a reply that the endpoint filtered or refused",
}
_CUT_BY = {"length": "the token limit", "content_filter": "the endpoint's content filter"}

# These keys are not Python names, so a class body cannot declare them.
_PassRates = TypedDict(
    "_PassRates",
    {
        "pass@k": dict[str, float],
        "pass@k_ci95": dict[str, list[float]],
        "pass^k": dict[str, float],
        "pass^k_ci95": dict[str, list[float]],
    },
)


class EvalResult(_PassRates):
    """How an agent did in one environment. It is an ordinary dict, and an entry of `results` in `summary.json`.

    Episodes that were errors are left out of every rate and mean except `success_rate_with_errors`.

    Four further keys map each k, from `"1"` to the number of samples, to a figure. `pass@k` holds the unbiased
    estimate of the chance that at least one of k tries succeeds, and `pass^k` that of the chance that all k do.
    `pass@k_ci95` and `pass^k_ci95` hold their 95% intervals. A task with fewer than k scored episodes is left out for
    that k.
    """

    name: str
    """The suite's name for the environment, or else its id. This is also the `env` of its trees."""
    env: str
    """The environment's id."""
    tasks: int
    """The number of tasks that were played."""
    samples: int
    """The number of episodes for each task."""
    episodes: int
    """The number of episodes, including errors."""
    errors: int
    """The number of episodes that were lost to a fault of the infrastructure. They are not failures."""
    successes: int
    """The number of episodes that succeeded."""
    success_rate: float | None
    """The mean over tasks of each task's success rate, or None if every episode was an error."""
    ci95: list[float]
    """The low and high ends of the 95% interval of `success_rate`."""
    success_rate_with_errors: float
    """The share of all episodes that succeeded, which counts errors as failures."""
    reward: float | None
    """The mean reward of an episode."""
    turns: float | None
    """The mean number of turns in an episode."""
    input_tokens: float | None
    """The mean input tokens of an episode, in which each turn counts its whole context. It is None for an agent that
    has no tokens."""
    output_tokens: float | None
    """The mean output tokens of an episode, or None for an agent that has no tokens."""
    endings: dict[str, int]
    """How many episodes ended in each way. `turn_limit`, `token_limit` and `time_limit` are failures at a `rollout`
    limit. `reply_limit` and `content_filter` are failures whose last reply was empty at its token limit, or was
    withheld by an endpoint."""
    cut_replies: NotRequired[dict[str, int]]
    """Only if there were any: how many replies were cut short, by their reason, "length" or "content_filter"."""
    dropped_fields: NotRequired[list[str]]
    """Only if there were any: the fields that requests went without because the endpoint refused them, or its API
    lacks them. If "temperature" is among them, the model sampled at the server's own temperature."""
    split: str
    """The split that was played: "all", "heldout" or "train"."""
    data: str | None
    """The file, folder or data set that the tasks were read from, if one was named."""
    task_digest: str
    """A digest of the tasks that were played, with their answers. It is the same for results on the same tasks."""
    parts: NotRequired[dict[str, dict[str, Any]]]
    """Only for a mix: the result of each part by its name, without `name`, `split`, `data` and `task_digest`."""
    seats: NotRequired[dict[str, dict[str, Any]]]
    """Only for a game for several players: the same for each seat that the agent took."""
    scores: NotRequired[dict[str, dict[str, float]]]
    """Only if the environment gives any: for each score, its `total` and its `mean` over the episodes. A game counts
    its wins, draws and losses here, and `Tau2-v0` the episodes that its user spoilt."""
    learning_curve: NotRequired[list[dict[str, Any]]]
    """Only for an agent that learns as it is evaluated: the `success_rate`, `ci95` and `reward` of each round. Its
    samples are not independent, so the other rates are means over all the rounds, and k is only 1."""
    usage: NotRequired[dict[str, RoleUsage]]
    """Only if any tokens were counted: for "policy", which is the agent, and each other role, the totals of `calls`,
    `input_tokens`, `cached_tokens` and `output_tokens`, and their `cost` if the role has a price."""
    notes: NotRequired[dict[str, str]]
    """Only if there are any: what else the result depends on, such as the models of the user and the judge."""


def make_result(plan: Plan, episodes: Sequence[EpisodeLine]) -> EvalResult:
    result = _summarise(plan, plan.config["env"], episodes)
    if plan.env_info.mixed:
        result["parts"] = {}
        env_of_part = {task.partition("/")[0]: plan.env_info.name_for(task) for task in plan.tasks}
        for part, env in env_of_part.items():
            result["parts"][part] = _of_some(plan, env, [episode for episode in episodes if episode["env"] == env])
    for seat in sorted({episode["seat"] for episode in episodes if "seat" in episode}):
        at_seat = [episode for episode in episodes if episode.get("seat") == seat]
        result.setdefault("seats", {})[seat] = _of_some(plan, result["env"], at_seat)
    if plan.learns:
        rounds = ([each for each in episodes if each["sample"] == number] for number in range(plan.samples))
        summaries = [_of_some(plan, result["env"], own) for own in rounds]
        result["learning_curve"] = [{key: each[key] for key in _OF_A_ROUND} for each in summaries]
    if plan.notes:
        result["notes"] = plan.notes
    return result


def _of_some(plan: Plan, env: str, episodes: Sequence[EpisodeLine]) -> dict[str, Any]:
    return {key: value for key, value in _summarise(plan, env, episodes).items() if key not in _OF_THE_WHOLE_MIX}


def _summarise(plan: Plan, env: str, episodes: Sequence[EpisodeLine]) -> EvalResult:
    scored = [episode for episode in episodes if episode["error"] is None]
    by_task = defaultdict(list)
    for episode in scored:
        by_task[episode["task"]].append(bool(episode["success"]))
    counts = [(len(outcomes), sum(outcomes)) for outcomes in by_task.values()]
    rates = [won / played for played, won in counts]
    successes = sum(won for _, won in counts)
    most_tries = 1 if plan.learns else plan.samples
    any_of_k, any_of_k_intervals = _for_each_k(pass_at_k, counts, most_tries)
    all_of_k, all_of_k_intervals = _for_each_k(pass_all_k, counts, most_tries)
    result: EvalResult = {
        "name": plan.name,
        "env": env,
        "tasks": len({episode["task"] for episode in episodes}),
        "samples": plan.samples,
        "episodes": len(episodes),
        "errors": len(episodes) - len(scored),
        "successes": successes,
        "success_rate": mean_of_known(rates),
        "ci95": rate_interval(rates, len(scored) / max(len(rates), 1)),
        "success_rate_with_errors": successes / len(episodes),
        "pass@k": any_of_k,
        "pass@k_ci95": any_of_k_intervals,
        "pass^k": all_of_k,
        "pass^k_ci95": all_of_k_intervals,
        "reward": mean_of_known(episode["reward"] for episode in scored),
        "turns": mean_of_known(episode["turns"] for episode in scored),
        "input_tokens": mean_of_known(episode["input_tokens"] for episode in scored),
        "output_tokens": mean_of_known(episode["output_tokens"] for episode in scored),
        "endings": dict(Counter(episode["ending"] for episode in episodes).most_common()),
        "split": plan.config["split"],
        "data": plan.data,
        "task_digest": plan.config["task_digest"],
    }
    if cut := sum((Counter(episode.get("cut_replies")) for episode in scored), Counter[str]()):
        result["cut_replies"] = dict(cut)
    if dropped := {name for episode in scored for name in episode.get("dropped_fields", ())}:
        result["dropped_fields"] = sorted(dropped)
    for name in dict.fromkeys(name for episode in scored for name in episode.get("scores", {})):
        total = sum(episode.get("scores", {}).get(name, 0.0) for episode in scored)
        result.setdefault("scores", {})[name] = {"total": total, "mean": total / len(scored)}
    return result


def mean_of_known(values: Iterable[float | None]) -> float | None:
    """The mean of the values that are not None, or None if there are none."""
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _for_each_k(
    estimate: Callable[[int, int, int], float], counts: Sequence[tuple[int, int]], most_tries: int
) -> tuple[dict[str, float], dict[str, list[float]]]:
    """The mean estimate and its interval by k, from each task's counts of episodes played and won."""
    means = {}
    intervals = {}
    most_played = max((played for played, _ in counts), default=0)
    for k in range(1, min(most_played, most_tries) + 1):
        enough = [(played, won) for played, won in counts if played >= k]
        by_count = {count: estimate(*count, k) for count in set(enough)}
        values = [by_count[count] for count in enough]
        means[str(k)] = fmean(values)
        intervals[str(k)] = rate_interval(values, fmean(played for played, _ in enough) / k)
    return means, intervals


def report(result: EvalResult, episodes: Sequence[EpisodeLine]) -> list[str]:
    """The lines that are printed for a result."""
    lines = [_rate_line(result["name"], result)]
    lines += [_rate_line(f"  {name}", part) for name, part in result.get("parts", {}).items()]
    lines += [_rate_line(f"  as {seat}", own) for seat, own in result.get("seats", {}).items()]
    if "seats" in result and "parts" not in result and result["reward"] is not None:
        scored = {seat: own["reward"] for seat, own in result["seats"].items() if own["reward"] is not None}
        by_seat = ", ".join(f"as {seat} {reward:.3f}" for seat, reward in scored.items())
        lines.append(f"  Mean reward: {result['reward']:.3f} ({by_seat})")
    if len(result["pass@k"]) > 1:
        k = str(len(result["pass@k"]))
        any_of_k = rate_in_words(result["pass@k"][k], result["pass@k_ci95"][k])
        all_of_k = rate_in_words(result["pass^k"][k], result["pass^k_ci95"][k])
        lines.append(f"  pass@{k} {any_of_k}, pass^{k} {all_of_k}")
    if curve := result.get("learning_curve"):
        rates = ["no rate" if each["success_rate"] is None else f"{each['success_rate']:.0%}" for each in curve]
        lines.append(f"  The agent learnt as it played. By round: {', '.join(rates)}")
    lines.append(f"  {_what_was_played(result)}")
    lines += [f"  {name[:1].upper()}{name[1:]}: {note}" for name, note in result.get("notes", {}).items()]
    lines += usage_lines(result.get("usage", {}))
    if scores := result.get("scores"):
        totals = [f"{name.replace('_', ' ')} {score['total']:g}" for name, score in scores.items()]
        lines.append(f"  Totals: {', '.join(totals)}")
    for ending, cause in _FAILED_BY.items():
        if count := result["endings"].get(ending):
            lines.append(f"  {count} failed by {cause}")
    for reason, count in result.get("cut_replies", {}).items():
        lines.append(f"  Replies cut short by {_CUT_BY.get(reason, reason)}: {count}")
    if dropped := result.get("dropped_fields"):
        lines.append(f"  Not taken by the endpoint, and left out of requests: {', '.join(dropped)}")
    errors = Counter(episode["error"] for episode in episodes if episode["error"] is not None)
    if errors:
        lines.append(f"  With errors counted as failures: {result['success_rate_with_errors']:.1%}")
        lines += [f"  {count} left out: {error[:300]}" for error, count in errors.most_common(3)]
    return lines


def report_averages(settings: Mapping[str, AverageSettings], averages: Mapping[str, Average]) -> list[str]:
    lines = [f"Average {name}: {rate_in_words(each['success_rate'], each['ci95'])}" for name, each in averages.items()]
    if missing := [name for name in settings if name not in averages]:
        lines.append(f"Not averaged, since some of their environments have no result: {', '.join(missing)}")
    return lines


def _what_was_played(result: EvalResult) -> str:
    source = f" of {result['data']}" if result["data"] else ""
    tasks = f"{_counted(result['tasks'], 'task')}{source} (split: {result['split']})"
    facts = [tasks, _counted(result["errors"], "error")]
    if result["turns"] is not None:
        used = f"{result['turns']:.1f} turns"
        if result["input_tokens"] is not None and result["output_tokens"] is not None:
            used += f", {result['input_tokens']:,.0f} tokens in and {result['output_tokens']:,.0f} out"
        facts.append(f"{used} an episode")
    return "; ".join(facts)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def rate_in_words(rate: float | None, interval: Sequence[float]) -> str:
    return "no rate" if rate is None else f"{rate:.1%} (95% interval {interval[0]:.1%} to {interval[1]:.1%})"


def _rate_line(name: str, result: Mapping[str, Any]) -> str:
    scored = result["episodes"] - result["errors"]
    return f"{name}: {result['successes']}/{scored} succeeded, {rate_in_words(result['success_rate'], result['ci95'])}"
