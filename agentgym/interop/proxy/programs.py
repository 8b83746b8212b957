"""Runs the user's agent once: a command in a process group of its own, or a function in this process."""

import asyncio
import contextlib
import functools
import inspect
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from agentgym.base.access import LOOPBACK
from agentgym.base.concurrency import Raised, call_limited, finish_anyway, is_async
from agentgym.base.errors import ConfigError, InfrastructureError, describe
from agentgym.base.home_thread import HomeThread
from agentgym.base.imports import load_object
from agentgym.core.images.image import Image

ProgramSource: TypeAlias = str | Sequence[str | os.PathLike[str]] | Callable[..., Any]

MAX_OUTPUT_BYTES = 2**20
_SHOWN_CHARS = 1000
_PROMPT = "{prompt}"
_FUNCTION = re.compile(r"(.+\.py|[\w.]+):\w+")
_WITHHELD = re.compile(r"^(AZURE_)?OPENAI_|API_?KEY|^AGENTGYM_TOKEN$", re.IGNORECASE)
_ANTHROPIC_KEYS = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
_ANTHROPIC_SERVER = ("ANTHROPIC_API_BASE", "ANTHROPIC_API_URL", "ANTHROPIC_CUSTOM_HEADERS")


@dataclass(frozen=True)
class ProgramInput:
    prompt: str
    fields: Mapping[str, Any]
    base_url: str
    api_key: str
    images: Sequence[Image] = ()


@dataclass(frozen=True)
class Exit:
    """How a program ended. `crash` says what went wrong, as the end of a sentence that begins "The program"."""

    output: str = ""
    crash: str | None = None


def read_program(
    source: ProgramSource, fields: Sequence[str], keep_env: Sequence[str], has_images: bool
) -> "CommandProgram | FunctionProgram":
    if isinstance(source, str) and _FUNCTION.fullmatch(source):
        source = load_object(source)
    return FunctionProgram(source, fields, has_images) if callable(source) else CommandProgram(source, keep_env)


class FunctionProgram:
    def __init__(self, function: Callable[..., Any], fields: Sequence[str], has_images: bool) -> None:
        """`has_images` is whether any task has a picture. A field named "images" takes the place of the pictures."""
        self._function = function
        self._gets_images = has_images and "images" not in fields
        self.killable = is_async(function)
        self.advice = "It must make its client with the base URL and the key that it is given."
        keywords = [*fields, "images"] if self._gets_images else fields
        try:
            inspect.signature(function).bind("prompt", "base_url", "api_key", **dict.fromkeys(keywords))
        except TypeError as error:
            signature = ", ".join(["prompt", "base_url", "api_key", *(f"{name}=..." for name in keywords)])
            problem = f"The program is called as function({signature}), and cannot be: {error}."
            if self._gets_images:
                problem += ' The tasks have pictures, so it needs a parameter "images".'
            raise ConfigError(problem) from None

    async def run(self, given: ProgramInput) -> Exit:
        keywords = {**given.fields, "images": list(given.images)} if self._gets_images else given.fields
        call = functools.partial(self._function, given.prompt, given.base_url, given.api_key, **keywords)
        try:
            result = await call_limited(call, None, None if self.killable else HomeThread())
        except Raised as raised:
            if isinstance(raised.error, InfrastructureError):
                raise raised.error from raised.error.__cause__
            return Exit(crash=f"raised {describe(raised.error)[:_SHOWN_CHARS]}")
        return Exit("" if result is None else str(result))


class CommandProgram:
    killable = True
    advice = (
        "It must take its server from OPENAI_BASE_URL and OPENAI_API_KEY, as openai.OpenAI() does, or from "
        "ANTHROPIC_BASE_URL and ANTHROPIC_API_KEY, as anthropic.Anthropic() does."
    )

    def __init__(self, source: object, keep_env: Sequence[str]) -> None:
        try:
            words = shlex.split(source) if isinstance(source, str) else source
            self._words = [os.fsdecode(word) for word in words] if isinstance(words, list | tuple) else []
        except (TypeError, ValueError) as error:
            raise ConfigError(f"program={source!r:.80} is not a command: {error}.") from None
        if not self._words:
            raise ConfigError(f'program={source!r:.80}: give a command, such as ["python", "agent.py"], or a function.')
        if shutil.which(self._words[0]) is None:
            raise ConfigError(
                f'The program "{self._words[0]}" is not on the PATH, or is not executable. '
                'Name a script with its interpreter, as in ["python", "agent.py"].'
            )
        if any(_PROMPT in word and word != _PROMPT for word in self._words):
            raise ConfigError(f"{_PROMPT} must be an argument by itself, so that no task is ever read as code.")
        self._keep_env = keep_env

    async def run(self, given: ProgramInput) -> Exit:
        with _as_files(given.images) as paths:
            return await self._run(given, self._environment(given) | {"AGENTGYM_IMAGES": json.dumps(paths)})

    async def _run(self, given: ProgramInput, environment: Mapping[str, str]) -> Exit:
        words = [given.prompt if word == _PROMPT else word for word in self._words]
        loop = asyncio.get_running_loop()
        output = _Output()
        async with contextlib.AsyncExitStack() as afterwards, _process_group() as group:
            try:
                process, _ = await loop.subprocess_exec(lambda: output, *words, env=environment, process_group=group)
            except (OSError, ValueError) as error:
                raise ConfigError(f'The program "{words[0]}" could not be started: {describe(error)}') from error
            afterwards.callback(process.close)
            # Bounded, since a child that has left the group can keep the pipes open.
            afterwards.push_async_callback(asyncio.wait, [output.drained], timeout=1)
            stdin: Any = process.get_pipe_transport(0)
            stdin.write(given.prompt.encode(errors="replace"))
            stdin.close()
            await output.exited.wait()
        status = process.get_returncode()
        if status == 0:
            return Exit(output.text(1))
        return Exit(crash=f"ended with status {status}\n{output.text(2)[-_SHOWN_CHARS:]}".strip())

    def _environment(self, given: ProgramInput) -> dict[str, str]:
        withheld = {name for name in os.environ if _WITHHELD.search(name)}
        real_keys = {os.environ.get(name) for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY")} - {""}
        for_anthropic: dict[str, str] = {}
        if not any(name in self._keep_env for name in _ANTHROPIC_KEYS):  # or it means to reach Anthropic itself
            withheld |= {*_ANTHROPIC_KEYS, *_ANTHROPIC_SERVER}
            for_anthropic = {"ANTHROPIC_BASE_URL": given.base_url, "ANTHROPIC_API_KEY": given.api_key}
        inherited = {
            name: value
            for name, value in os.environ.items()
            if name in self._keep_env or not (name in withheld or value in real_keys)
        }
        # Otherwise the Agents SDK sends every episode to OpenAI, whatever its base URL is.
        inherited.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")
        direct = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), LOOPBACK]))
        return inherited | {
            **for_anthropic,
            "OPENAI_BASE_URL": given.base_url,
            "OPENAI_API_BASE": given.base_url,  # the name that LangChain and LiteLLM read
            "OPENAI_API_KEY": given.api_key,
            "AGENTGYM_FIELDS": json.dumps(dict(given.fields), default=str),
            "NO_PROXY": direct,
            "no_proxy": direct,
        }


class _Output(asyncio.SubprocessProtocol):
    """Keeps the end of each stream."""

    def __init__(self) -> None:
        self.exited = asyncio.Event()
        self.drained = asyncio.get_running_loop().create_future()
        self._streams = {1: bytearray(), 2: bytearray()}

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._streams[fd] += data
        del self._streams[fd][:-MAX_OUTPUT_BYTES]

    def process_exited(self) -> None:
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.drained.set_result(None)

    def text(self, fd: int) -> str:
        return self._streams[fd].decode(errors="replace").strip()


@contextlib.contextmanager
def _as_files(images: Sequence[Image]) -> Iterator[list[str]]:
    """The paths of files that hold the pictures, and are removed on leaving."""
    if not images:
        yield []
        return
    with tempfile.TemporaryDirectory(prefix="agentgym-", ignore_cleanup_errors=True) as folder:
        files = [Path(folder, f"{number}.{image.format}") for number, image in enumerate(images, 1)]
        for file, image in zip(files, images, strict=True):
            file.write_bytes(image)
        yield list(map(str, files))


@contextlib.asynccontextmanager
async def _process_group() -> AsyncIterator[int]:
    """A group that is killed on leaving. Its leader kills it when its input ends, should we be killed first."""
    leader = await asyncio.create_subprocess_exec(
        "/bin/sh", "-c", "read line; kill -s KILL 0", stdin=subprocess.PIPE, env={}, process_group=0
    )
    try:
        yield leader.pid
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(leader.pid, signal.SIGKILL)
        await finish_anyway(leader.wait())
