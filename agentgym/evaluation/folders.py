"""Names the mistake in a path that was meant for a run."""

import json
from pathlib import Path
from typing import Any

from agentgym.base.errors import ConfigError, describe, nearest


def check_exists(path: Path) -> None:
    if not path.exists():
        near = nearest(path.name, (other.name for other in path.parent.glob("*")))
        hint = f'Did you mean "{path.with_name(near)}"?' if near else f"The working folder is {Path.cwd()}."
        raise ConfigError(f"{path} does not exist. {hint}")


def check_one_run(path: Path) -> None:
    check_exists(path)
    if not (path / "trees").is_dir() and (inner := min(path.glob("*/trees"), default=None)):
        raise ConfigError(f"{path} is a folder of runs. Name the runs themselves, such as {inner.parent}.")


def check_finished(path: Path, written_last: str = "summary.json") -> None:
    if not (path / written_last).exists():
        raise ConfigError(f"{path} is not finished. Wait for it, or run its command again with --resume.")


def read_summary(path: Path) -> dict[str, Any]:
    file = path / "summary.json"
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{file} cannot be read ({describe(error)}). Run the evaluation with --resume.") from None
