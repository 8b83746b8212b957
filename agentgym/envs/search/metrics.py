"""Compares an answer with the accepted ones."""

import re
import string
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeAlias

Metric: TypeAlias = Callable[[str, Sequence[str]], float]

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")
_ALL_OR_NOTHING = {"yes", "no", "noanswer"}


def normalise(text: str) -> str:
    """Lower case, with no ASCII punctuation, articles or spare white space."""
    return " ".join(_ARTICLE.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split())


def exact_match(answer: str, accepted: Sequence[str]) -> float:
    return float(normalise(answer) in map(normalise, accepted))


def substring(answer: str, accepted: Sequence[str]) -> float:
    said = normalise(answer)
    return float(any(normalise(gold) in said for gold in accepted))


def f1(answer: str, accepted: Sequence[str]) -> float:
    """The best F1 over words. As in HotpotQA's scorer, "yes" and "no" earn no partial credit."""
    said = normalise(answer)

    def against(gold: str) -> float:
        if said == gold or not _ALL_OR_NOTHING.isdisjoint((said, gold)):
            return float(said == gold)
        ours, theirs = Counter(said.split()), Counter(gold.split())
        return 2 * (ours & theirs).total() / (ours.total() + theirs.total())

    return max(against(normalise(gold)) for gold in accepted)


METRICS: dict[str, Metric] = {"exact_match": exact_match, "f1": f1, "substring": substring}
