"""The folder beside a run's trees, in which each picture is stored once under its hash."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path

from agentgym.base.errors import ConfigError
from agentgym.base.files import replace_bytes
from agentgym.core.images.image import Image, load_image
from agentgym.core.tree import Tree

IMAGE_NAME = re.compile(r"[0-9a-f]{64}\.(png|jpeg)")


def image_name(image: Image) -> str:
    return f"{image.digest}.{image.format}"


def images_folder(file_of_trees: Path) -> Path:
    """`images`, which is beside the file, or beside the `trees` folder that it is in."""
    folder = file_of_trees.absolute().parent
    return (folder.parent if folder.name == "trees" else folder) / "images"


def images_of(tree: Tree) -> list[Image]:
    """Each distinct picture, in the order in which they appear."""
    return list(dict.fromkeys(image for node in tree.nodes() for message in node.messages for image in message.images))


def store_images(trees: Iterable[Tree], folder: Path) -> None:
    for tree in trees:
        for image in images_of(tree):
            if not (file := folder / image_name(image)).exists():
                folder.mkdir(exist_ok=True)
                replace_bytes(file, image)


@functools.lru_cache(maxsize=256)
def stored_image(folder: Path, name: str) -> Image:
    if not IMAGE_NAME.fullmatch(name):
        raise ValueError(f"{name!r:.80} is not the name of a stored picture")
    if not (folder / name).is_file():
        raise ConfigError(f"The picture {folder / name} is missing. Keep a run's images folder with its trees.")
    image = load_image(name, folder)
    if image_name(image) != name:
        raise ConfigError(f"The picture {folder / name} has been changed since it was stored. Restore it.")
    return image
