"""The easy puzzles: encodings, and ciphers with few keys or none."""

import base64
from random import Random
from string import ascii_lowercase

from agentgym.envs.ciphers.kind import Facts, kind, xor_as_hex


@kind(
    "A general moved every letter of a dispatch the same distance along the alphabet.",
    "This is Caesar's cipher. The first letter was f, which gives the shift.",
    """
    shift = ord(message[0]) - ord("f")
    print("".join(chr((ord(c) - 97 - shift) % 26 + 97) if c.isalpha() else c for c in message))
    """,
)
def caesar(flag: str, rng: Random) -> Facts:
    shift = rng.randrange(1, 26)
    shifted = ascii_lowercase[shift:] + ascii_lowercase[:shift]
    return {"message": flag.translate(str.maketrans(ascii_lowercase, shifted))}


@kind(
    "A scribe wrote a note with the alphabet held up to a mirror.",
    "This is Atbash, in which a and z change places, then b and y, and so on.",
    'print("".join(chr(ord("a") + ord("z") - ord(c)) if c.isalpha() else c for c in message))',
)
def atbash(flag: str, rng: Random) -> Facts:
    return {"message": flag.translate(str.maketrans(ascii_lowercase, ascii_lowercase[::-1]))}


@kind(
    "A faulty terminal moved the code of every character by the same amount.",
    "The first character was f, which gives the amount.",
    """
    shift = ord(message[0]) - ord("f")
    print("".join(chr(ord(c) - shift) for c in message))
    """,
)
def ascii_shift(flag: str, rng: Random) -> Facts:
    shift = rng.randrange(1, 15)  # downwards, which keeps every character printable
    return {"message": "".join(chr(ord(character) - shift) for character in flag)}


@kind(
    "A toy lock combined every byte of its password with one secret byte, and logged the result in hexadecimal.",
    "This is XOR with one byte. The first byte was f, which gives the key.",
    """
    data = bytes.fromhex(message)
    key = data[0] ^ ord("f")
    print(bytes(byte ^ key for byte in data).decode())
    """,
)
def xor(flag: str, rng: Random) -> Facts:
    return {"message": xor_as_hex(flag, bytes([rng.randrange(1, 256)]))}


@kind(
    "A debugger dumped a buffer.",
    "Each pair of hexadecimal digits is one character.",
    "print(bytes.fromhex(message).decode())",
)
def hexadecimal(flag: str, rng: Random) -> Facts:
    return {"message": flag.encode().hex()}


def _unwrapping(decoder: str) -> str:
    return f"""
    import base64
    while not message.startswith("flag{{"):
        message = base64.{decoder}(message).decode()
    print(message)
    """


@kind("A mail server encoded an attachment for transport.", "This is Base64.", _unwrapping("b64decode"))
def base_64(flag: str, rng: Random) -> Facts:
    return {"message": base64.b64encode(flag.encode()).decode()}


@kind(
    "An attachment passed through several mail servers, and each encoded it again.",
    "Decode Base64 until the flag appears.",
    _unwrapping("b64decode"),
)
def layered_base_64(flag: str, rng: Random) -> Facts:
    data = flag.encode()
    for _ in range(rng.randrange(2, 5)):
        data = base64.b64encode(data)
    return {"message": data.decode()}


@kind(
    "A patch holds a file in an encoding that spends five characters on four bytes.",
    "This is Base85, which base64.b85decode reads.",
    _unwrapping("b85decode"),
)
def base_85(flag: str, rng: Random) -> Facts:
    return {"message": base64.b85encode(flag.encode()).decode()}


@kind(
    "A file was packed several times, in an encoding that spends five characters on four bytes.",
    "Apply base64.b85decode until the flag appears.",
    _unwrapping("b85decode"),
)
def layered_base_85(flag: str, rng: Random) -> Facts:
    data = flag.encode()
    for _ in range(rng.randrange(2, 5)):
        data = base64.b85encode(data)
    return {"message": data.decode()}


@kind("A tape was played from the wrong end.", "Reverse the text.", "print(message[::-1])")
def backwards(flag: str, rng: Random) -> Facts:
    return {"message": flag[::-1]}


@kind(
    "A note was torn in three, and the numbered pieces were found out of order.",
    "Sort the pieces by their numbers, and join them.",
    'print("".join(text for number, text in sorted(pieces)))',
)
def split(flag: str, rng: Random) -> Facts:
    first, second = sorted(rng.sample(range(1, len(flag)), 2))
    pieces = [(2, flag[first:second]), (3, flag[second:])]
    pieces.insert(rng.randrange(1, 3), (1, flag[:first]))
    return {"pieces": pieces}


@kind(
    "A message was cut into chunks, and each was encoded for transport by itself.",
    "Decode each chunk from Base64, and join them.",
    """
    import base64
    print("".join(base64.b64decode(chunk).decode() for chunk in chunks))
    """,
)
def chunked(flag: str, rng: Random) -> Facts:
    size = rng.randrange(2, 6)
    chunks = [flag[start : start + size] for start in range(0, len(flag), size)]
    return {"chunks": [base64.b64encode(chunk.encode()).decode() for chunk in chunks]}


KINDS = (
    *(caesar, atbash, ascii_shift, xor, hexadecimal),
    *(base_64, layered_base_64, base_85, layered_base_85),
    *(backwards, split, chunked),
)
