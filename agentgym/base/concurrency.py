"""Bridges between sync and async code that never hold up the process's exit.

The standard thread pools join their threads at exit, so one hung call would hang the program. Every
thread here is a daemon.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import inspect
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Generic, ParamSpec, TypeVar

from agentgym.base.errors import ConfigError
from agentgym.base.home_thread import HomeThread, nesting, settle

T = TypeVar("T")
P = ParamSpec("P")

_DEEPEST_NESTING = 16
_CLEAN_UP_SECONDS = 10.0
_CANCEL_GRACE_SECONDS = 0.25


class _DaemonExecutor(concurrent.futures.ThreadPoolExecutor):
    """A thread per call, so that abandoned calls cannot use up a pool."""

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> concurrent.futures.Future[T]:
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        call = functools.partial(fn, *args, **kwargs)
        threading.Thread(target=settle, args=(future, call), daemon=True, name="agentgym-call").start()
        return future


_executor = _DaemonExecutor()
_loops: dict[tuple[int, str, int], "LoopThread"] = {}
_loops_lock = threading.Lock()
_abandoned: set[asyncio.Task[Any]] = set()


async def in_thread(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Run a blocking function without blocking the loop. If cancelled, the thread is left to finish."""
    context = contextvars.copy_context()
    return await asyncio.wrap_future(_executor.submit(lambda: context.run(function, *args, **kwargs)))


class LoopThread:
    """An event loop in a daemon thread, which sync code and any other loop can wait on.

    `depth` is the number of `run_sync` calls that code on this loop is already inside.
    """

    def __init__(self, name: str, depth: int = 0) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(_executor)
        self._stopped = False
        threading.Thread(target=self._serve, args=(depth,), daemon=True, name=name).start()

    def _serve(self, depth: int) -> None:
        nesting.depth = depth
        while not self._stopped:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # raised in a task, whose caller receives it
                self._loop.run_forever()
        unfinished = asyncio.all_tasks(self._loop)
        for task in unfinished:
            task.cancel()
        if unfinished:
            self._loop.run_until_complete(asyncio.wait(unfinished, timeout=1))
        self._loop.close()

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(self.submit(coroutine))

    def stop(self) -> None:
        """Cancel what still runs on the loop, and end its thread."""

        def on_the_loop() -> None:
            self._stopped = True
            self._loop.stop()

        self._loop.call_soon_threadsafe(on_the_loop)


def lasting_loop(name: str, depth: int = 0) -> LoopThread:
    """This process's loop of that name, which is started when it is first asked for."""
    key = (os.getpid(), name, depth)  # threads do not survive a fork
    with _loops_lock:
        if key not in _loops:
            _loops[key] = LoopThread(name, depth)
        return _loops[key]


def client_loop() -> LoopThread:
    """The loop of all this process's connections to other servers. Nothing on it may block.

    A connection is tied to the loop that opened it, and its callers may be on any loop.
    """
    return lasting_loop("agentgym-clients")


def _background_loop() -> LoopThread:
    """A lasting loop, so that clients opened in `reset` still work in `step`.

    Code that runs on one of these loops and calls a sync form gets the next, since it blocks its own.
    """
    depth = nesting.depth
    if depth > _DEEPEST_NESTING:
        raise ConfigError(
            "Sync and async forms call each other without end, as when astep() calls self.step(). "
            "Put what both need in a method of its own."
        )
    return lasting_loop("agentgym-loop", depth + 1)


class Running(Generic[T]):
    """A coroutine that goes on in the background of sync code."""

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self._ended = threading.Event()
        try:
            loop = _background_loop()
        except ConfigError:
            coroutine.close()
            raise
        self.future = loop.submit(self._run(coroutine))

    async def _run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        try:
            return await coroutine
        finally:
            self._ended.set()

    def stop(self) -> None:
        """Cancel it unless it has ended, and wait for its clean-up."""
        if self.future.cancel():
            self._ended.wait(_CLEAN_UP_SECONDS)


def run_sync(
    coroutine: Coroutine[Any, Any, T], meanwhile: Callable[[concurrent.futures.Future[T]], None] | None = None
) -> T:
    """Run a coroutine to its end from sync code, even inside a running loop.

    `meanwhile(future)` can put the calling thread to use until then. Ctrl-C cancels the coroutine and
    waits for its clean-up before going on.
    """
    running = Running(coroutine)
    try:
        if meanwhile is not None:
            meanwhile(running.future)
        return running.future.result()
    finally:
        running.stop()


class GivenUp(Exception):
    """A call passed its time limit. `running` says whether it may still change things."""

    def __init__(self, running: bool) -> None:
        self.running = running


class Raised(Exception):
    """Carries what a user's function raised, so that SystemExit cannot stop the loop."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


async def call_limited(function: Callable[[], Any], seconds: float | None, thread: HomeThread | None) -> Any:
    """Call a user's function once, in the thread if one is given. Raises `Raised` or `GivenUp`."""
    threaded = thread is not None
    running = await thread.start(function) if thread else None  # a wait for the thread is not on the clock

    async def run() -> tuple[Any, BaseException | None]:
        nonlocal threaded
        try:
            result = function() if running is None else await running
            threaded = False
            if inspect.isawaitable(result):
                result = await result
            return result, None
        except BaseException as error:
            return None, error

    task = asyncio.create_task(run())
    try:
        # Not wait_for, which waits without end for a function that swallows its cancellation.
        await asyncio.wait([task], timeout=seconds)
    finally:
        late = task.cancel()
        if late:
            if running is not None:
                running.cancel()  # the task may not have begun to wait for it
            _abandoned.add(task)
            task.add_done_callback(_abandoned.discard)
    if late:
        await asyncio.wait([task], timeout=_CANCEL_GRACE_SECONDS)
        raise GivenUp(running=threaded or not task.done())
    result, error = task.result()
    if error is not None:
        raise Raised(error)
    return result


async def finish_anyway(clean_up: Awaitable[object]) -> None:
    """Await a clean-up to its end, or a bound, even if the caller is cancelled meanwhile."""
    task = asyncio.ensure_future(clean_up)
    try:
        await asyncio.wait([task], timeout=_CLEAN_UP_SECONDS)
    except asyncio.CancelledError:
        await asyncio.wait([task], timeout=_CLEAN_UP_SECONDS)
        raise
    finally:
        task.cancel()
    if task.done():
        task.result()


async def gather(coroutines: list[Coroutine[Any, Any, T]]) -> list[T]:
    """Run all at once. The first failure cancels the rest, waits for them, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except BaseExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__
    return [task.result() for task in tasks]


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
