"""An episode's window in a shared browser."""

import contextlib
import json
import threading
from pathlib import Path
from typing import Any

from agentgym.base.errors import InfrastructureError
from agentgym.envs.miniwob import pool
from agentgym.envs.miniwob.browser import Browser
from agentgym.envs.miniwob.programs import Programs

WIDTH = 160
HEIGHT = 210
_LAYOUT_WIDTH = 500  # that of the package's window, of which a task takes the left part
_SCRIPTS = ("clock.js", "elements.js", "episode.js")


class Window:
    """It opens when it first loads a page. Any thread may close it, even while another uses it."""

    def __init__(self, programs: Programs, browsers: int) -> None:
        self.closed = False
        self._programs = programs
        self._browsers = browsers
        self._lock = threading.Lock()
        self._browser: Browser | None = None
        self._handle = ""

    def load(self, file: Path) -> None:
        """Show a page anew, with our scripts running before its own."""
        browser = self._join()
        if self._handle:
            self.send("Input.dispatchMouseEvent", type="mouseMoved", x=_LAYOUT_WIDTH - 50, y=0)
        else:
            self._open(browser)
        browser.visit(self._handle, file)

    def send(self, command: str, **parameters: Any) -> Any:
        """Send one command of the DevTools protocol."""
        browser = self._browser
        if browser is None:
            raise _closed()
        return browser.send(self._handle, command, **parameters)

    def call(self, function: str, *arguments: object) -> Any:
        """Call a function of our scripts. The arguments go as JSON, so text stays text."""
        expression = f"agentgym.{function}(...{json.dumps(arguments)})"
        reply = self.send(
            "Runtime.evaluate",
            expression=expression,
            awaitPromise=True,
            returnByValue=True,
            allowUnsafeEvalBlockedByCSP=False,
        )
        if details := reply.get("exceptionDetails"):
            reason = details.get("exception", {}).get("description", details["text"])
            raise InfrastructureError(f"The page failed in {function}: {reason:.300}. Leave it out of `pages`.")
        return reply["result"].get("value")

    def close(self) -> None:
        with self._lock:
            self.closed = True
            browser = self._browser
            self._browser = None
        if browser is None:
            return
        pool.leave(browser)
        if self._handle:
            with contextlib.suppress(InfrastructureError):  # the window has gone with its browser
                browser.close_window(self._handle)

    def _join(self) -> Browser:
        with self._lock:
            if self.closed:
                raise _closed()
            if self._browser is not None and self._browser.stopped:
                pool.leave(self._browser)
                self._browser = None
                self._handle = ""
            if self._browser is None:
                self._browser = pool.join(self._programs, self._browsers)
            return self._browser

    def _open(self, browser: Browser) -> None:
        handle = browser.open_window()
        with self._lock:
            closed_meanwhile = self.closed
            if not closed_meanwhile:
                self._handle = handle
        if closed_meanwhile:
            browser.close_window(handle)
            raise _closed()
        self.send(
            "Emulation.setDeviceMetricsOverride", width=_LAYOUT_WIDTH, height=HEIGHT, deviceScaleFactor=1, mobile=False
        )
        self.send("Emulation.setFocusEmulationEnabled", enabled=True)
        self.send("Emulation.setTimezoneOverride", timezoneId="UTC")
        source = "\n".join(Path(__file__).with_name(name).read_text(encoding="utf-8") for name in _SCRIPTS)
        self.send("Page.addScriptToEvaluateOnNewDocument", source=f"window.agentgym = {{}};\n{source}")


def _closed() -> InfrastructureError:
    return InfrastructureError("The episode's window is closed. Reset to open another.")
