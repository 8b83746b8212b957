"""Turns a folder's name into the names of a package and of its environment, or refuses it."""

import importlib.metadata
import importlib.util
import keyword
import re
import sys
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from agentgym.base.errors import ConfigError
from agentgym.gym.registry import list_envs

_PROJECT_FOLDERS = ("build", "dist", "runs", "tests")


@dataclass(frozen=True)
class Names:
    """The three spellings of a project's name."""

    distribution: str
    """What pip knows it as, such as "my-shop"."""
    module: str
    """What Python imports, such as "my_shop"."""
    env: str
    """The environment's id without its version, such as "MyShop"."""

    @classmethod
    def from_words(cls, words: list[str]) -> Self:
        return cls(
            distribution="-".join(words).lower(),
            module="_".join(words).lower(),
            env="".join(word[0].upper() + word[1:] for word in words),
        )


def project_names(name: str) -> Names:
    """The names of a project whose folder is called `name`. Accents are dropped."""
    unaccented = "".join(letter for letter in unicodedata.normalize("NFKD", name) if not unicodedata.combining(letter))
    words = re.findall(r"[^-_. ]+", unaccented)
    if not words or not all(word.isascii() and word.isalnum() for word in words):
        raise ConfigError(
            f'"{name}" cannot name a project, because pip takes only the letters a to z, digits and hyphens. '
            'Choose a name such as "my-shop". You can rename the folder afterwards.'
        )
    names = Names.from_words(words)
    if problem := _problem(names):
        other = Names.from_words(["my", *words])
        example = "" if _problem(other) else f', such as "{other.distribution}"'
        raise ConfigError(f'"{name}" cannot name a project, because {problem}. Choose another name{example}.')
    return names


def _problem(names: Names) -> str | None:
    if names.module[0].isdigit():
        return "a module's name cannot start with a digit"
    if keyword.iskeyword(names.module):
        return f"{names.module} is a keyword of Python"
    if names.module in _PROJECT_FOLDERS:
        return f"a project uses a folder named {names.module} for something else"
    if _is_a_module(names.module):
        return f"there is already a module named {names.module}, and one would hide the other"
    if _is_a_package(names.distribution):
        return f"pip would take it for the package {names.distribution}"
    for env in list_envs():
        if env["id"].rpartition("-v")[0] == names.env:
            return f"there is already an environment {env['id']}"
    return None


def _is_a_module(name: str) -> bool:
    if name in sys.stdlib_module_names or name == "test":  # that list leaves out Python's own tests
        return True
    spec = importlib.util.find_spec(name)
    if spec is None:
        return False
    # Under `python -m`, any folder in the working folder passes for a package, even the one that is to be filled.
    is_only_a_folder = spec.origin is None and set(spec.submodule_search_locations or ()) == {str(Path.cwd() / name)}
    return not is_only_a_folder


def _is_a_package(name: str) -> bool:
    """Whether a package of that name is installed, or one of agentgym's extras would install it."""
    if any(importlib.metadata.distributions(name=name)):
        return True
    for own in importlib.metadata.distributions(name="agentgym"):
        required = [re.split(r"[^\w.-]", requirement)[0] for requirement in own.requires or ()]
        if name in required:
            return True
    return False
