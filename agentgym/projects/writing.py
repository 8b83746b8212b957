"""Writes a new project from the templates, which are ordinary files of a project named "my-project"."""

import contextlib
import os
import re
from pathlib import Path

from agentgym.base.errors import ConfigError, suggest
from agentgym.projects.names import Names, project_names

TEMPLATES = ("tools", "sql", "conversation", "sandbox")

_FOLDER = Path(__file__).with_name("templates")


def write_project(folder: Path, template: str) -> Names:
    """Write a project that is named after `folder`. The folder may exist, but nothing in it is changed."""
    if template not in TEMPLATES:
        raise ConfigError(f'There is no template "{template}". {suggest(template, TEMPLATES)}')
    names = project_names(Path(os.path.abspath(folder)).name)  # noqa: PTH100  (resolve() would follow a link)
    files = {_renamed(path, names): _renamed(text, names) for path, text in _read_template(template).items()}
    at_the_top = {path.partition("/")[0] for path in files}
    if taken := sorted(name for name in at_the_top if os.path.lexists(folder / name)):
        raise ConfigError(
            f"{folder.absolute()} already has {', '.join(taken)}, so nothing was written. "
            "Choose a new folder, or move them away."
        )
    try:
        _write_all_or_none(folder, files)
    except OSError as error:
        raise ConfigError(
            f"{error.filename or folder} cannot be written: {error.strerror}. Choose another place."
        ) from None
    return names


def _read_template(template: str) -> dict[str, str]:
    """The text of each file by its path. Where both folders have a file, the common one ends the template's own."""
    files: dict[str, str] = {}
    for source in (_FOLDER / template, _FOLDER / "common"):
        for file in sorted(source.rglob("*")):
            if file.is_file() and file.suffix != ".pyc":  # pip compiles the templates when it installs them
                path = file.relative_to(source).as_posix()
                text = file.read_text(encoding="utf-8")
                files[path] = f"{files[path]}\n{text}" if path in files else text
    return files


def _renamed(text: str, names: Names) -> str:
    spellings = {"my-project": names.distribution, "my_project": names.module, "MyProject": names.env}
    return re.sub("|".join(spellings), lambda found: spellings[found[0]], text)


def _write_all_or_none(folder: Path, files: dict[str, str]) -> None:
    """Half a project would be in the way of the next try, so a failure takes back what was made."""
    with contextlib.ExitStack() as undo:
        for name, text in files.items():
            path = folder / name
            for parent in reversed(path.parents):
                if not parent.exists():
                    parent.mkdir()
                    undo.callback(parent.rmdir)
            with path.open("x", encoding="utf-8") as file:
                undo.callback(path.unlink)
                file.write(text)
        undo.pop_all()
