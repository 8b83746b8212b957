"""A made-up encyclopaedia of people, with questions that lead from one page to the next."""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from agentgym.base.seeds import derive_seed
from agentgym.core.tasks import Split, Task, Tasks
from agentgym.envs.search.documents import Document
from agentgym.envs.search.questions import Evidence

MAX_HOPS = 5
_RELATIONS = ("mentor", "rival")
_SYLLABLES = (
    "Ba Da Fe Go Ha Ji Ka Lo Ma Ne Pa Ri Sa Tu Vi Zo",
    "b d k l m n r s t v",
    "a ek el en ia ik il im o on or os u un us",
)
_CITIES = (
    "Accra Austin Bangkok Beijing Bern Bristol Brussels Dallas Detroit Dubai Glasgow Hamburg Havana Helsinki "
    "Houston Istanbul Jakarta Lagos Leeds Lyon Manila Melbourne Montreal Mumbai Nairobi Naples Ottawa Oxford "
    "Perth Rome Venice Warsaw"
)
_HELDOUT = 400
_OTHER_NAMES = 7  # in a wordy question
_EXAMPLE_NAMES = ("Ida", "Otto", "Uma", "Eli", "Amy", "Ivo")  # like the example's city, in no task


class _Person(NamedTuple):
    name: str
    city: str
    ties: dict[str, str]

    @property
    def page(self) -> Document:
        ties = " ".join(f"{relation.capitalize()}: {other}." for relation, other in self.ties.items())
        # The name comes twice, which ranks a person's own page above those that mention them.
        return Document.titled(self.name, f"{self.name} was born in {self.city}. {ties}")


def _shuffled(names: Sequence[str], purpose: str) -> list[str]:
    return sorted(names, key=lambda name: derive_seed("Search", purpose, name))


@functools.cache
def _people() -> dict[Split, dict[str, _Person]]:
    """Ties stay within a split, so no training task leads to a page that a held-out task needs."""
    syllables = [choices.split() for choices in _SYLLABLES]
    names = _shuffled(["".join(parts) for parts in itertools.product(*syllables)], "split")
    groups: dict[Split, list[str]] = {"train": names[_HELDOUT:], "heldout": names[:_HELDOUT]}
    cities = _CITIES.split()
    people: dict[Split, dict[str, _Person]] = {}
    for split, group in groups.items():
        people[split] = {n: _Person(n, cities[derive_seed("Search", "city", n) % len(cities)], {}) for n in group}
        for relation in _RELATIONS:
            ring = _shuffled(group, relation)
            for name, other in itertools.pairwise([*ring, ring[0]]):
                people[split][name].ties[relation] = other
    return people


def pages() -> list[Document]:
    return [person.page for group in _people().values() for person in group.values()]


def _question(name: str, relations: Sequence[str]) -> str:
    return "Where was " + "'s ".join([name, *relations]) + " born?"


@functools.cache
def questions(hops: int) -> Tasks:
    """A question about each person, whose answer takes `hops` pages to reach."""
    tasks: list[Task] = []
    for split, group in _people().items():
        for name, person in group.items():
            relations = [_RELATIONS[derive_seed("Search", name, hop) % len(_RELATIONS)] for hop in range(hops - 1)]
            chain = [person]
            for relation in relations:
                chain.append(group[chain[-1].ties[relation]])
            if any(earlier.name in later.ties.values() for earlier, later in itertools.combinations(chain, 2)):
                continue  # a search for the earlier name would find the later page too, and save a hop
            evidence = [Evidence(link.name, link.name, link.name) for link in chain]
            fields = {"answer": chain[-1].city, "answers": [chain[-1].city], "evidence": evidence}
            tasks.append(Task(name, _question(name, relations), fields, split))
    return Tasks(tasks)


@functools.cache
def wordy_questions() -> Tasks:
    """The questions of one page, each with so many other names that it makes a poor search."""
    tasks = []
    for group in _people().values():
        names = list(group)
        for index, name in enumerate(names):
            plain = questions(1).by_id(name)
            # The index breaks ties by position, so the person's place among the others must vary.
            first = index - derive_seed("Search", "wordy", name) % (_OTHER_NAMES + 1)
            others = [names[place % len(names)] for place in range(first, first + _OTHER_NAMES + 1) if place != index]
            known = ", ".join(others[:-1])
            prompt = f"I know where {known} and {others[-1]} were born. What about {name}?"
            tasks.append(Task(name, prompt, plain, plain.split))
    return Tasks(tasks)


def pages_for(question: str) -> list[Document]:
    """The page of the first person that a question names, and those of the relations that it goes on to name."""
    people = _people()["train"] | _people()["heldout"]
    chain: list[_Person] = []
    for word in re.findall(r"\w+", question):
        if chain and word.lower() in _RELATIONS:
            chain.append(people[chain[-1].ties[word.lower()]])
        elif not chain and word in people:
            chain.append(people[word])
    return [person.page for person in chain]


def solved_example(hops: int) -> tuple[str, list[Document], str]:
    """A question, the pages that lead to its answer, and the answer."""
    names = _EXAMPLE_NAMES[: hops + 1]
    cities = [*["Quito"] * (hops - 1), "Oslo"]
    chain = [
        _Person(name, city, {"mentor": names[i + 1], "rival": "Udo"})
        for i, (name, city) in enumerate(zip(names, cities, strict=False))
    ]
    return _question(names[0], ["mentor"] * (hops - 1)), [person.page for person in chain], "Oslo"
