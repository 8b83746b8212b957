"""`agentgym.view`: runs as a page in the browser, or as one HTML file."""

import contextlib
import os
import sys
import threading
import time
import webbrowser
from pathlib import Path

from agentgym.base.access import LOOPBACK, Access, find_token
from agentgym.base.errors import ConfigError
from agentgym.base.terminal import printable
from agentgym.viewer.new_file import new_file
from agentgym.viewer.page import MAX_SAVED_BYTES, saved_page
from agentgym.viewer.runs import Runs
from agentgym.viewer.server import Viewer

_MAX_BODY_BYTES = 1024  # the page sends none
_MAX_PROBLEMS = 3


def view(
    *runs: str | os.PathLike[str],
    save: str | os.PathLike[str] | None = None,
    host: str = LOOPBACK,
    port: int = 0,
    token: str | None = None,
    browser: bool = True,
    wait: bool = True,
) -> Viewer | None:
    """Show the curves, episodes and trees of training runs and evaluations, live or finished.

    Args:
        *runs: Run folders, folders of them, or files of trees.
        save: A new HTML file to write the page to, in place of serving it.
        host: The address to listen on. Any address but loopback needs a token.
        port: The port to listen on. The default is a free one.
        token: The token that requests must carry. The default is `AGENTGYM_TOKEN`, if it is set.
        browser: Whether to open the page in a browser.
        wait: Whether to serve until Ctrl-C, or else to serve in the background and return at once.

    Returns:
        The running viewer if it serves in the background, and otherwise None.
    """
    found = Runs(runs)
    if save is not None:
        _save(found, Path(save).expanduser())
        return None
    viewer = Viewer(found, Access(host, find_token(token), _MAX_BODY_BYTES), port)
    if browser and _has_screen():
        threading.Thread(target=webbrowser.open, args=(viewer.url,), daemon=True).start()  # some wait for the window
    if not wait:
        return viewer
    with viewer, contextlib.suppress(KeyboardInterrupt):
        print(f"The viewer is at {viewer.url} (Ctrl-C stops it)", flush=True)
        while True:
            time.sleep(3600)  # unlike a wait on a lock, Ctrl-C ends this on Windows too
    return None


def _has_screen() -> bool:
    """Without one, `webbrowser` would start a text browser in the user's terminal."""
    return sys.platform != "linux" or any(os.environ.get(name) for name in ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))


def _save(runs: Runs, path: Path) -> None:
    with new_file(path, "--save") as file:
        shown = runs.all()
        saved = saved_page(shown)
        problems = [problem for run in shown for feed in (run.episodes, run.metrics) for problem in feed.problems]
        if problems and not saved.of and all(run.path.is_file() for run in shown):
            raise ConfigError(f"No tree was found, so nothing was saved. Name the run's folder. {problems[0]}")
        file.write(saved.html)
    held = f"{saved.trees:,} trees"
    if saved.trees < saved.of:
        held = f"a random {saved.trees:,} of {saved.of:,} trees, to stay within {MAX_SAVED_BYTES / 1e6:g} MB"
    print(printable(f"Saved {path} ({len(saved.html) / 1e6:.1f} MB): every curve, and {held}."))
    if saved.lacks_pictures:
        print("Left out: the pictures, since no tree fits with its own. Share the run's folder to show them.")
    for problem in problems[:_MAX_PROBLEMS]:
        print(printable(f"Left out: {problem}"))
