"""Finds Chromium and its driver. Nothing is ever downloaded."""

import os
import shutil
from dataclasses import dataclass

from agentgym.base.errors import ConfigError


@dataclass(frozen=True)
class Programs:
    chromium: str
    driver: str


def find_programs() -> Programs:
    """The programs that the miniwob package's environment variables name, or else those on PATH."""
    return Programs(
        chromium=_find("MINIWOB_CHROME_BINARY", ["chromium", "chromium-browser", "google-chrome"]),
        driver=_find("MINIWOB_CHROMEDRIVER", ["chromedriver"]),
    )


def _find(variable: str, names: list[str]) -> str:
    if given := os.environ.get(variable):
        if found := shutil.which(given):
            return found
        raise ConfigError(f'{variable} is "{given}", which is not a program. Correct it, or unset it to search PATH.')
    for name in names:
        if found := shutil.which(name):
            return found
    raise ConfigError(
        f"MiniWoB-v0 needs {names[0]}, which is not on PATH. Install it (on Debian: apt install chromium "
        f"chromium-driver), or set {variable} to its path."
    )
