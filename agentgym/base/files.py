"""Reads the text files that people write, and writes files so that a crash leaves the old state or the new one."""

import contextlib
import errno
import json
import os
import re
import shutil
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from agentgym.base.errors import ConfigError, describe

_LINE_END = re.compile(r"\r\r\n|\r\n|\r")  # Python's csv module writes the first in text mode on Windows
_BYTE_ORDER_MARKS = re.compile("^\ufeff+", re.MULTILINE)  # files that were joined have them on later lines too
_CTRL_Z = "\x1a"  # Windows' `copy` ends a joined file with it


def decode_text(path: Path, data: bytes) -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32, with plain line ends. Errors name `path`."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise ConfigError(
            f"{path}, line {line}: byte 0x{error.object[error.start]:02x} is not {error.encoding.upper()}. "
            'Save the file as UTF-8 (in Excel: "CSV UTF-8").'
        ) from None
    text = _LINE_END.sub("\n", text)
    return _BYTE_ORDER_MARKS.sub("", text).rstrip(_CTRL_Z)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(decode_text(path, path.read_bytes()))
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise ConfigError(f"{path} is not valid TOML: {describe(error)}. Mend that place.") from None


def is_out_of_room(error: BaseException) -> bool:
    """Whether a write met a full disk, a quota or a limit on a file's size."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_text(path: Path, text: str) -> None:
    replace_bytes(path, text.encode())


def replace_bytes(path: Path, content: bytes) -> None:
    """Write a file beside `path`, which takes its place once it is whole."""
    partial = path.with_suffix(".partial")
    try:
        partial.write_bytes(content)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def replace_folder(path: Path, write: Callable[[Path], None]) -> None:
    """`write` fills a folder beside `path`, which takes its place once it is whole."""
    partial = path.with_suffix(".partial")
    old = path.with_suffix(".old")
    for leftover in (partial, old):
        shutil.rmtree(leftover, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        write(partial)
        for written in (*partial.rglob("*"), partial):
            sync(written)
        if path.exists():
            path.rename(old)
        partial.rename(path)
        sync(path.parent)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def append_lines(path: Path, lines: Iterable[str]) -> None:
    """Add lines that end in a line break. A write that fails leaves no half line for the next to be joined to."""
    try:
        with path.open("a", encoding="utf-8") as file:
            file.writelines(lines)
    except OSError:
        with contextlib.suppress(OSError):
            cut_unfinished_line(path)
        raise


def cut_unfinished_line(path: Path) -> None:
    """Remove what follows the last line break, so that the next line is not joined to half of one."""
    with path.open("r+b") as file:
        size = file.seek(0, os.SEEK_END)
        end = size
        while end:
            start = file.seek(max(end - 65_536, 0))
            last_break = file.read(end - start).rfind(b"\n")
            if last_break >= 0:
                end = start + last_break + 1
                break
            end = start
        if end < size:
            file.truncate(end)
