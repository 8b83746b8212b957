"""A context as a model computes it, in which two pictures behind the same token ids are different tokens."""

from collections.abc import Sequence
from typing import Any, Self

from agentgym.core.images.image import Image
from agentgym.core.tree import Node


class ImageToken(int):
    """One of the places that a picture fills.

    As a number it is negative, and is made from the picture's hash and the place. So whatever compares, sorts or
    looks up tokens tells pictures apart, and knows nothing of them.
    """

    id: int
    """The vocabulary's token for such a place."""
    image: Image
    index: int
    count: int
    """How many places the picture fills."""

    def __new__(cls, id: int, image: Image, index: int, count: int) -> Self:
        token = super().__new__(cls, -1 - (int(image.digest[:15], 16) + index))
        token.id = id
        token.image = image
        token.index = index
        token.count = count
        return token

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageToken, (self.id, self.image, self.index, self.count)


def own_inputs(node: Node) -> Sequence[int]:
    """A node's tokens, with an `ImageToken` in each place that a picture fills."""
    if not node.image_spans:
        return node.tokens
    tokens = list(node.tokens)
    images = [image for message in node.messages for image in message.images]
    for image, (start, end) in zip(images, node.image_spans, strict=True):
        id = node.tokens[start]
        places = [place for place in range(start, end) if node.tokens[place] == id]
        for index, place in enumerate(places):
            tokens[place] = ImageToken(id, image, index, len(places))
    return tokens


def model_inputs(node: Node) -> list[int]:
    """`node.context()`, with an `ImageToken` in each place that a picture fills."""
    return [token for each in node.path() for token in own_inputs(each)]


def has_images(tokens: Sequence[int]) -> bool:
    return min(tokens, default=0) < 0


def plain_ids(tokens: Sequence[int]) -> list[int]:
    return [token.id if isinstance(token, ImageToken) else token for token in tokens]


def end_of_picture(tokens: Sequence[int], cut: int) -> int:
    """The first place from `cut` on at which the tokens can be divided without dividing a picture."""
    while 0 < cut < len(tokens) and tokens[cut] < 0 and tokens[cut - 1] < 0:
        cut += 1
    return cut
