"""The tokens that each role used in an evaluation, and what they cost at the user's prices."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NotRequired, TypedDict

from pydantic import Field

from agentgym.agents.roles.roles import Roles
from agentgym.agents.roles.settings import POLICY
from agentgym.base.errors import ConfigError, describe, suggest
from agentgym.base.files import append_lines
from agentgym.base.settings import Settings
from agentgym.core.run_folder import FORMAT, RunFolder
from agentgym.evaluation.ledger import EpisodeLine

_log = logging.getLogger("agentgym")

_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Price(Settings):
    """What a million tokens cost, in any one currency."""

    input: _Amount
    output: _Amount
    cached: _Amount | None = None
    """For input that the server read from its cache. By default it costs the same as other input."""


class RoleUsage(TypedDict):
    """What one model read and wrote over all the episodes of an environment."""

    calls: int
    input_tokens: int
    cached_tokens: int
    """Those of the input tokens that an endpoint reported as read from its cache."""
    output_tokens: int
    cost: NotRequired[float]
    """Only if the role has a price."""
    uncounted_episodes: NotRequired[int]
    """Only if there were any: episodes that are missing from the figures, since the server did not count them."""


def read_prices(tables: Mapping[str, Any]) -> dict[str, Price]:
    prices = {}
    for role, table in tables.items():
        if not isinstance(table, Mapping):
            raise ConfigError(f'The price of "{role}" must be a table. Set {role}.input and {role}.output.')
        try:
            prices[role] = Price.read(table)
        except ConfigError as error:
            raise ConfigError(f'The price of "{role}": {error}') from None
    return prices


class Meter:
    """Writes the roles' counts to `models.jsonl` as they arise, so that a resumed evaluation has them all."""

    def __init__(self, folder: RunFolder, roles: Roles, prices: Mapping[str, Price], names: Sequence[str]) -> None:
        self._file = folder.path / "models.jsonl"
        self._roles = roles
        self._prices = prices
        self._counts: dict[str | None, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
        self.seen: set[str] = set()
        """The roles that have used anything."""
        only_name = names[0] if len(names) == 1 else None  # an earlier release's lines do not name the environment
        for number, text in enumerate(self._file.read_bytes().splitlines() if self._file.exists() else (), 1):
            try:
                line = json.loads(text) if text.strip() else {}
                self._add(line.get("env", only_name), line)
            except (ValueError, TypeError, AttributeError) as error:
                raise ConfigError(f"{self._file}, line {number}: {describe(error)}. Remove the line.") from None

    def record(self, name: str) -> None:
        """Book to this environment what the roles have done since the last call."""
        if counts := self._roles.take_usage():
            append_lines(self._file, [json.dumps({"format": FORMAT, "env": name, **counts}) + "\n"])
            self._add(name, counts)

    def usage(self, name: str, episodes: Sequence[EpisodeLine]) -> dict[str, RoleUsage]:
        by_role = {POLICY: _agents_counts(episodes), **self._counts[name]}
        usage = {role: _priced(counts, self._prices.get(role)) for role, counts in by_role.items() if counts["calls"]}
        self.seen.update(usage)
        return usage

    def warn_of_unused_prices(self) -> None:
        for role in self._prices.keys() - self.seen:
            _log.warning('"%s" has a price, but no tokens were counted for it. %s', role, suggest(role, self.seen))

    def _add(self, name: str | None, metrics: Mapping[str, Any]) -> None:
        for key, count in metrics.items():
            if key.startswith("models/"):
                role, _, unit = key.removeprefix("models/").rpartition("/")
                self._counts[name][role][unit] += count


def _agents_counts(episodes: Sequence[EpisodeLine]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for episode in episodes:
        if episode["input_tokens"] is None:
            counts["uncounted_episodes"] += episode["turns"] > 0
            continue
        counts["calls"] += episode["turns"] + episode.get("drafts", 0)
        counts["input_tokens"] += episode["input_tokens"]
        counts["cached_tokens"] += episode.get("cached_tokens", 0)
        counts["output_tokens"] += episode["output_tokens"] or 0
    return counts


def _priced(counts: Counter[str], price: Price | None) -> RoleUsage:
    usage = RoleUsage(
        calls=counts["calls"],
        input_tokens=counts["input_tokens"],
        cached_tokens=counts["cached_tokens"],
        output_tokens=counts["output_tokens"],
    )
    if price is not None:
        fresh = (usage["input_tokens"] - usage["cached_tokens"]) * price.input
        cached = usage["cached_tokens"] * (price.input if price.cached is None else price.cached)
        written = usage["output_tokens"] * price.output
        usage["cost"] = (fresh + cached + written) / 1e6
    if counts["uncounted_episodes"]:
        usage["uncounted_episodes"] = counts["uncounted_episodes"]
    return usage


def usage_lines(usage: Mapping[str, RoleUsage]) -> list[str]:
    """The agent's tokens alone get no line, since the result's own line has their means."""
    if list(usage) == [POLICY] and "cost" not in usage[POLICY] and not usage[POLICY]["cached_tokens"]:
        return []
    lines = [f"  {role}: {_in_words(own)}" for role, own in usage.items()]
    costs = [own["cost"] for own in usage.values() if "cost" in own]
    if costs and len(usage) > 1:
        unpriced = ", ".join(role for role, own in usage.items() if "cost" not in own)
        lines.append(f"  Total cost: {sum(costs):,.4f}" + (f", without {unpriced}" if unpriced else ""))
    return lines


def _in_words(usage: RoleUsage) -> str:
    cached = f" ({usage['cached_tokens']:,} cached)" if usage["cached_tokens"] else ""
    words = f"{usage['input_tokens']:,} tokens in{cached} and {usage['output_tokens']:,} out"
    if "cost" in usage:
        words += f", which cost {usage['cost']:,.4f}"
    if "uncounted_episodes" in usage:
        words += f"; episodes that its server did not count: {usage['uncounted_episodes']}"
    return words
