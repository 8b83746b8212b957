"""Shares a few browsers among this process's episodes.

An episode has a window and not a whole browser, so none ever waits for another to end, and no sampler can deadlock.
"""

import os
import threading

from agentgym.envs.miniwob.browser import Browser
from agentgym.envs.miniwob.programs import Programs

_EPISODES_BEFORE_ANOTHER_BROWSER = 4

_lock = threading.Lock()
_episodes: dict[Browser, int] = {}
os.register_at_fork(after_in_child=_episodes.clear)


def join(programs: Programs, limit: int) -> Browser:
    """The least busy browser, or a new one if all are busy and there are fewer than `limit`."""
    with _lock:
        running = [browser for browser in _episodes if browser.programs == programs and not browser.stopped]
        browser = min(running, key=_episodes.__getitem__, default=None)
        if browser is None or (_episodes[browser] >= _EPISODES_BEFORE_ANOTHER_BROWSER and len(running) < limit):
            browser = Browser(programs)
        _episodes[browser] = _episodes.get(browser, 0) + 1
        return browser


def leave(browser: Browser) -> None:
    """The last episode to leave a browser stops it, before another can start in its place."""
    with _lock:
        _episodes[browser] -= 1
        if not _episodes[browser]:
            del _episodes[browser]
            browser.stop()
