"""The middling puzzles: ciphers with a key, a hash and a web token."""

import base64
import hashlib
import json
import math
from random import Random
from string import ascii_lowercase, digits

from agentgym.envs.ciphers.kind import Facts, kind, xor_as_hex

_ALPHABET = ascii_lowercase + digits


def _inside(flag: str) -> str:
    return flag.removeprefix("flag{").removesuffix("}")


@kind(
    "A diplomat shifted each letter by the next letter of a repeating four-letter key, and skipped other characters.",
    'This is the Vigenere cipher. The first four letters were "flag", which gives the key.',
    """
    key = [ord(c) - ord(plain) for c, plain in zip(message, "flag")]
    shifts = iter(key * len(message))
    print("".join(chr((ord(c) - 97 - next(shifts)) % 26 + 97) if c.isalpha() else c for c in message))
    """,
)
def vigenere(flag: str, rng: Random) -> Facts:
    shifts = iter([rng.randrange(1, 26) for _ in range(4)] * len(flag))

    def shifted(letter: str) -> str:
        return ascii_lowercase[(ascii_lowercase.index(letter) + next(shifts)) % 26]

    return {"message": "".join(shifted(character) if character.isalpha() else character for character in flag)}


@kind(
    "A signalman wrote a message in a zigzag down and up some rails, and then read it off rail by rail.",
    "This is the rail fence cipher. Sort the positions by their rail to see where each character came from.",
    """
    cycle = 2 * rails - 2
    order = sorted(range(len(message)), key=lambda place: min(place % cycle, cycle - place % cycle))
    print("".join(c for place, c in sorted(zip(order, message))))
    """,
)
def rail_fence(flag: str, rng: Random) -> Facts:
    rails = rng.randrange(2, 6)
    zigzag = [*range(rails), *range(rails - 2, 0, -1)]
    rows = [""] * rails
    for place, character in enumerate(flag):
        rows[zigzag[place % len(zigzag)]] += character
    return {"message": "".join(rows), "rails": rails}


@kind(
    "The text inside the braces was enciphered in pairs with a square of 6 by 6, given row by row. A pair in one row "
    "moved right, any other pair in one column moved down, and the other pairs swapped columns.",
    "This is Playfair's cipher, with no filler letters. Move left and up to undo it.",
    """
    text = ""
    for first, second in zip(message[::2], message[1::2]):
        (a, b), (c, d) = divmod(square.index(first), 6), divmod(square.index(second), 6)
        places = [(a, b - 1), (c, d - 1)] if a == c else [(a - 1, b), (c - 1, d)] if b == d else [(a, d), (c, b)]
        text += "".join(square[row % 6 * 6 + column % 6] for row, column in places)
    print("flag{" + text + "}")
    """,
)
def playfair(flag: str, rng: Random) -> Facts:
    square = "".join(rng.sample(_ALPHABET, len(_ALPHABET)))
    text = _inside(flag)
    message = ""
    for first, second in zip(text[::2], text[1::2], strict=True):
        row, column = divmod(square.index(first), 6)
        other_row, other_column = divmod(square.index(second), 6)
        if row == other_row:
            places = [(row, column + 1), (row, other_column + 1)]
        elif column == other_column:
            places = [(row + 1, column), (other_row + 1, column)]
        else:
            places = [(row, other_column), (other_row, column)]
        message += "".join(square[down % 6 * 6 + across % 6] for down, across in places)
    return {"message": message, "square": square}


@kind(
    "The text inside the braces was numbered by an alphabet. Each pair, as a column, was multiplied by a matrix "
    "modulo 36.",
    "This is Hill's cipher. Multiply each pair by the inverse of the matrix modulo 36.",
    """
    (a, b), (c, d) = matrix
    inverse = pow(a * d - b * c, -1, 36)
    numbers = [alphabet.index(character) for character in message]
    text = ""
    for x, y in zip(numbers[::2], numbers[1::2]):
        text += alphabet[inverse * (d * x - b * y) % 36] + alphabet[inverse * (a * y - c * x) % 36]
    print("flag{" + text + "}")
    """,
)
def hill(flag: str, rng: Random) -> Facts:
    a = b = c = d = 0
    while math.gcd(a * d - b * c, 36) != 1:
        a, b, c, d = (rng.randrange(2, 36) for _ in range(4))
    numbers = [_ALPHABET.index(character) for character in _inside(flag)]
    message = ""
    for x, y in zip(numbers[::2], numbers[1::2], strict=True):
        message += _ALPHABET[(a * x + b * y) % 36] + _ALPHABET[(c * x + d * y) % 36]
    return {"message": message, "matrix": [[a, b], [c, d]], "alphabet": _ALPHABET}


@kind(
    "A radio combined a message with a repeating key of five bytes, and sent the result in hexadecimal.",
    'This is XOR with a repeating key. The first five bytes were "flag{", which gives the key.',
    """
    data = bytes.fromhex(message)
    key = [byte ^ plain for byte, plain in zip(data, b"flag{")]
    print(bytes(byte ^ key[place % 5] for place, byte in enumerate(data)).decode())
    """,
)
def repeating_xor(flag: str, rng: Random) -> Facts:
    return {"message": xor_as_hex(flag, rng.randbytes(5))}


@kind(
    "Coffee hid the last three characters before the closing brace, but the SHA-256 of the whole flag is on file.",
    "Try every three lower-case letters and digits.",
    """
    import hashlib, itertools, string
    for ending in itertools.product(string.ascii_lowercase + string.digits, repeat=3):
        guess = beginning + "".join(ending) + "}"
        if hashlib.sha256(guess.encode()).hexdigest() == digest:
            print(guess)
    """,
)
def hash_search(flag: str, rng: Random) -> Facts:
    return {"beginning": flag[:-4], "digest": hashlib.sha256(flag.encode()).hexdigest()}


@kind(
    "A web site keeps a secret in its session token, in the belief that nobody can read it.",
    "This is a JSON Web Token. Its middle part is JSON in URL-safe Base64, without the padding.",
    """
    import base64, json
    print(json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["secret"])
    """,
)
def web_token(flag: str, rng: Random) -> Facts:
    parts = [{"alg": "none", "typ": "JWT"}, {"sub": str(rng.randrange(10_000)), "secret": flag}]
    encoded = [base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") for part in parts]
    return {"token": ".".join(encoded) + "."}


KINDS = (vigenere, rail_fence, playfair, hill, repeating_xor, hash_search, web_token)
