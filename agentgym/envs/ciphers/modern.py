"""The hard puzzles: public keys and random generators that were used badly."""

import hashlib
from random import Random

from agentgym.envs.ciphers.kind import Facts, as_number, kind, next_prime, random_prime, xor_as_hex

_RSA = "The flag was read as a big-endian number and encrypted with textbook RSA."
_EXPONENT = 65537
_DECRYPT = """
    d = pow(e, -1, (p - 1) * (n // p - 1))
    print(pow(c, d, n).to_bytes(14, "big").decode())
"""
_MERSENNE_PRIME = 2**127 - 1
_CURVE_PRIME = 2**61 - 1


def _encrypted(flag: str, modulus: int, exponent: int = _EXPONENT) -> dict[str, int]:
    return {"n": modulus, "e": exponent, "c": pow(as_number(flag), exponent, modulus)}


@kind(
    f"{_RSA} One of the primes was chosen in a hurry.",
    "One factor of n is small enough for trial division.",
    f"    p = next(p for p in range(2, n) if n % p == 0){_DECRYPT}",
)
def small_prime(flag: str, rng: Random) -> Facts:
    return _encrypted(flag, random_prime(rng, 16) * random_prime(rng, 112))


@kind(
    f"{_RSA} Another key came from the same broken generator.",
    "The two moduli share a prime, which is their greatest common divisor.",
    f"    import math\n    p = math.gcd(n, other_n){_DECRYPT}",
)
def shared_prime(flag: str, rng: Random) -> Facts:
    shared = random_prime(rng, 80)
    return _encrypted(flag, shared * random_prime(rng, 80)) | {"other_n": shared * random_prime(rng, 80)}


@kind(
    f"{_RSA} The second prime was found by counting on from the first.",
    "Both primes are close to the square root of n.",
    f"    import math\n    p = next(p for p in range(math.isqrt(n), 1, -1) if n % p == 0){_DECRYPT}",
)
def close_primes(flag: str, rng: Random) -> Facts:
    first = random_prime(rng, 80)
    return _encrypted(flag, first * next_prime(first))


@kind(
    f"{_RSA} To save time, the exponent is tiny and there is no padding.",
    "The cube of the flag is less than n, so take the exact cube root of c.",
    """
    root = 0
    for bit in reversed(range(112)):
        if (root + 2**bit) ** 3 <= c:
            root += 2**bit
    print(root.to_bytes(14, "big").decode())
    """,
)
def small_exponent(flag: str, rng: Random) -> Facts:
    return _encrypted(flag, random_prime(rng, 172) * random_prime(rng, 172), 3)


@kind(
    "A generator computes x = (a * x + b) % m, with a secret a and b. After the outputs below, the low byte of each "
    "further output was combined with one byte of the flag by XOR.",
    "Three outputs in a row give two equations for a and b.",
    """
    first, second, x = outputs
    a = (x - second) * pow(second - first, -1, m) % m
    b = (x - a * second) % m
    text = ""
    for byte in bytes.fromhex(message):
        x = (a * x + b) % m
        text += chr(byte ^ x % 256)
    print(text)
    """,
)
def congruential(flag: str, rng: Random) -> Facts:
    modulus = 2**31 - 1
    multiplier = rng.randrange(2, modulus)
    increment = rng.randrange(1, modulus)
    outputs = [rng.randrange(modulus)]
    for _ in range(len(flag) + 2):
        outputs.append((multiplier * outputs[-1] + increment) % modulus)
    key = bytes(output % 256 for output in outputs[3:])
    return {"m": modulus, "outputs": outputs[:3], "message": xor_as_hex(flag, key)}


@kind(
    "A script seeded Python's random with the time in whole seconds, at most ten minutes before it sent the message. "
    "It combined each byte of the flag with getrandbits(8) by XOR.",
    "Try every second as the seed.",
    """
    import random
    for seed in range(sent_at - 600, sent_at + 1):
        generator = random.Random(seed)
        text = bytes(byte ^ generator.getrandbits(8) for byte in bytes.fromhex(message))
        if text.startswith(b"flag{"):
            print(text.decode())
    """,
)
def clock_seed(flag: str, rng: Random) -> Facts:
    sent_at = rng.randrange(1_500_000_000, 1_700_000_000)
    generator = Random(sent_at - rng.randrange(601))
    key = bytes(generator.getrandbits(8) for _ in flag)
    return {"sent_at": sent_at, "message": xor_as_hex(flag, key)}


@kind(
    "A server signs a hash h with s = (h + r * x) / k modulo q, as DSA does. Its private key x is the flag, read as a "
    "big-endian number. Two of its signatures have the same r.",
    "The nonce k was used twice, so k = (h1 - h2) / (s1 - s2) modulo q.",
    """
    k = (h1 - h2) * pow(s1 - s2, -1, q) % q
    x = (s1 * k - h1) * pow(r, -1, q) % q
    print(x.to_bytes(14, "big").decode())
    """,
)
def reused_nonce(flag: str, rng: Random) -> Facts:
    q = _MERSENNE_PRIME
    nonce, r, h1, h2 = (rng.randrange(1, q) for _ in range(4))
    s1, s2 = ((digest + r * as_number(flag)) * pow(nonce, -1, q) % q for digest in (h1, h2))
    return {"q": q, "r": r, "h1": h1, "s1": s1, "h2": h2, "s2": s2}


@kind(
    "On the curve y^2 = x^3 + a * x + b modulo p, the public key is k times the base point, for a k below 5000. The "
    "flag was combined by XOR with the SHA-256 of k's decimal digits.",
    "Add the base point to itself until you reach the public key.",
    """
    import hashlib
    (x, y), k = base, 1
    while (x, y) != public:
        rise, run = (3 * x * x + a, 2 * y) if (x, y) == base else (y - base[1], x - base[0])
        slope = rise * pow(run, -1, p)
        new_x = (slope * slope - x - base[0]) % p
        x, y, k = new_x, (slope * (x - new_x) - y) % p, k + 1
    key = hashlib.sha256(str(k).encode()).digest()
    print(bytes(byte ^ mask for byte, mask in zip(bytes.fromhex(message), key)).decode())
    """,
)
def small_curve_key(flag: str, rng: Random) -> Facts:
    p = _CURVE_PRIME
    a, x, y = (rng.randrange(1, p) for _ in range(3))
    b = (y * y - x**3 - a * x) % p
    secret = rng.randrange(100, 5000)
    base = public = (x, y)
    for bit in f"{secret:b}"[1:]:
        public = _add(public, public, a)
        if bit == "1":
            public = _add(public, base, a)
    key = hashlib.sha256(str(secret).encode()).digest()
    return {"p": p, "a": a, "b": b, "base": base, "public": public, "message": xor_as_hex(flag, key)}


def _add(first: tuple[int, int], second: tuple[int, int], a: int) -> tuple[int, int]:
    """The sum of two points. On so large a curve, small multiples do not meet the point at infinity."""
    x, y = first
    other_x, other_y = second
    if first == second:
        slope = (3 * x * x + a) * pow(2 * y, -1, _CURVE_PRIME)
    else:
        slope = (other_y - y) * pow(other_x - x, -1, _CURVE_PRIME)
    new_x = (slope * slope - x - other_x) % _CURVE_PRIME
    return new_x, (slope * (x - new_x) - y) % _CURVE_PRIME


KINDS = (
    *(small_prime, shared_prime, close_primes, small_exponent),
    *(congruential, clock_seed, reused_nonce, small_curve_key),
)
