"""The score of an answer, for each type of question."""

import functools
import re
from collections.abc import Callable, Sequence

from agentgym.core.numerals import as_number
from agentgym.core.words import words

_LETTERS = re.compile(r"[\s(\[]*[A-Z](?:(?:[\s,;()]|and)*[A-Z])*[\s.)\]]*")


def letters(text: str) -> set[str]:
    """The options that a text such as "B", "(b)", "A, C" or "AC" names. Any other text names none."""
    text = re.sub(r"\b[a-z]\b", lambda letter: letter[0].upper(), text)
    return set(re.findall("[A-Z]", text)) if _LETTERS.fullmatch(text) else set()


def one_choice(answer: str, accepted: Sequence[str]) -> float:
    return float(any(letters(answer) == letters(right) for right in accepted))


def several_choices(answer: str, accepted: Sequence[str]) -> float:
    """The F1 score of the chosen options against the right ones."""
    chosen = letters(answer)
    right = set().union(*map(letters, accepted))
    return 2 * len(chosen & right) / (len(chosen) + len(right))


def open_answer(answer: str, accepted: Sequence[str]) -> float:
    """1 for an equal number, and otherwise the best ROUGE-L."""
    value = as_number(answer)
    if value is not None and value in map(as_number, accepted):
        return 1.0
    return max(rouge_l(answer, right) for right in accepted)


def rouge_l(answer: str, right: str) -> float:
    """The F1 score of the longest sequence of word stems that both have, with gaps allowed."""
    ours = words(answer)
    theirs = words(right)
    if not ours or ours == theirs:
        return float(bool(ours))
    stems = list(map(_stem, theirs))
    longest = [0] * (len(stems) + 1)  # for the answer so far, against each beginning of the right one
    for word in map(_stem, ours):
        before = list(longest)
        for index, stem in enumerate(stems):
            longest[index + 1] = before[index] + 1 if word == stem else max(before[index + 1], longest[index])
    return 2 * longest[-1] / (len(ours) + len(theirs))


@functools.lru_cache(maxsize=10_000)
def _stem(word: str) -> str:
    """As in the rouge-score package, short words are left alone."""
    from nltk.stem.porter import PorterStemmer  # here, because importing NLTK is slow

    return str(PorterStemmer().stem(word)) if len(word) > 3 else word


SCORES: dict[str, Callable[[str, Sequence[str]], float]] = {
    "open": open_answer,
    "choice": one_choice,
    "choices": several_choices,
}
