"""What every kind of puzzle has, and the arithmetic that several kinds share."""

import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from random import Random
from typing import TypeAlias

Facts: TypeAlias = Mapping[str, object]
Hide: TypeAlias = Callable[[str, Random], Facts]

_WITNESSES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37)


@dataclass(frozen=True)
class Kind:
    """One way to hide a flag."""

    name: str
    story: str
    """What the agent is always told. With the facts, it is enough to find the flag."""
    hint: str
    solution: str
    """Python that prints the flag, once each fact is a variable."""
    hide: Hide
    """Takes the flag and a generator, and returns the facts by name."""


def kind(story: str, hint: str, solution: str) -> Callable[[Hide], Kind]:
    """A decorator that makes a `Kind` of the function that hides the flag."""
    return lambda hide: Kind(hide.__name__, story, hint, textwrap.dedent(solution).strip(), hide)


def as_number(flag: str) -> int:
    return int.from_bytes(flag.encode(), "big")


def xor_as_hex(flag: str, key: bytes) -> str:
    """The key is repeated if it is shorter than the flag."""
    return bytes(byte ^ key[index % len(key)] for index, byte in enumerate(flag.encode())).hex()


def random_prime(rng: Random, bits: int) -> int:
    return next_prime(rng.getrandbits(bits) | 1 << (bits - 1))


def next_prime(number: int) -> int:
    """The first prime above `number` that suits both of the RSA exponents 3 and 65537."""
    candidate = number + 1
    while candidate % 3 != 2 or candidate % 65537 == 1 or not _is_prime(candidate):
        candidate += 1
    return candidate


def _is_prime(number: int) -> bool:
    """The test of Miller and Rabin."""
    if any(number % witness == 0 for witness in _WITNESSES):
        return number in _WITNESSES
    odd = number - 1
    halvings = 0
    while odd % 2 == 0:
        odd //= 2
        halvings += 1
    for witness in _WITNESSES:
        power = pow(witness, odd, number)
        if power != 1 and all(pow(power, 2**step, number) != number - 1 for step in range(halvings)):
            return False
    return True
