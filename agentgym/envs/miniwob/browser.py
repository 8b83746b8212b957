"""One Chromium and its driver."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agentgym.base.errors import InfrastructureError
from agentgym.envs.miniwob.programs import Programs

if TYPE_CHECKING:  # selenium is imported where it is used, so that a missing extra gets its own message
    from selenium.webdriver.remote.webdriver import WebDriver

_ANSWER_SECONDS = 120
_FLAGS = (
    "--headless",
    "--no-first-run",
    # Nothing is reached, and no debugging port is opened.
    "--remote-debugging-pipe",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-extensions",
    "--disable-quic",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    # The same page gives the same pixels.
    "--disable-gpu",
    "--disable-partial-raster",
    "--disable-checker-imaging",
    "--disable-smooth-scrolling",
    "--force-color-profile=srgb",
    "--hide-scrollbars",  # a pressed one repeats in real time
    "--lang=en-US",
    # The windows share a process, which saves memory and the time to start one.
    "--process-per-site",
    "--disable-features=BackForwardCache,SpareRendererForSitePerProcess",
)


def chromium_flags() -> list[str]:
    """Chromium does not start as root with its sandbox on. Every other user keeps that protection."""
    return [*_FLAGS, "--no-sandbox"] if os.geteuid() == 0 else list(_FLAGS)


class Browser:
    """A browser that starts when it is first used, and serves one thread at a time. Any thread may stop it."""

    def __init__(self, programs: Programs) -> None:
        self.programs = programs
        self.stopped = False
        self._in_use = threading.Lock()
        self._starting_or_stopping = threading.Lock()
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._driver: WebDriver | None = None
        self._first_window = ""  # stays open, since the browser ends with its last window
        self._window = ""

    def open_window(self) -> str:
        with self._using(None) as driver:
            return str(driver.execute("newWindow", {"type": "window"})["value"]["handle"])

    def close_window(self, window: str) -> None:
        with self._using(window) as driver:
            driver.close()

    def visit(self, window: str, file: Path) -> None:
        """Load a file, and wait until it has loaded."""
        with self._using(window) as driver:
            driver.get(file.as_uri())

    def send(self, window: str, command: str, **parameters: Any) -> Any:
        """Send a window one command of the DevTools protocol."""
        with self._using(window) as driver:
            return driver.execute("executeCdpCommand", {"cmd": command, "params": parameters})["value"]

    def stop(self) -> None:
        """Kill the browser and the driver, and wait until they are gone."""
        with self._starting_or_stopping:
            self.stopped = True
            if self._watchdog is None or self._watchdog.returncode is not None:
                return
            assert self._watchdog.stdin is not None
            with contextlib.suppress(BrokenPipeError), self._watchdog.stdin as pipe:
                pipe.write(b"\n")  # closing is not enough if a forked process holds the pipe too
            self._watchdog.wait()

    @contextlib.contextmanager
    def _using(self, window: str | None) -> Iterator["WebDriver"]:
        from selenium.common.exceptions import WebDriverException
        from urllib3.exceptions import HTTPError

        with self._in_use:
            try:
                if self.stopped:
                    raise InfrastructureError("The episode's browser has stopped. Reset to play in a new one.")
                driver = self._driver or self._start()
                window = window or self._first_window
                if window != self._window:
                    driver.execute("switchToWindow", {"handle": window})
                    self._window = window
                yield driver
            except (WebDriverException, HTTPError, OSError) as error:
                self.stop()
                reason = " ".join(str(getattr(error, "msg", error)).split())
                raise InfrastructureError(
                    f"The browser failed: {reason:.300}. Check that memory has not run out, and that "
                    f"{self.programs.chromium} and {self.programs.driver} have the same version."
                ) from error

    def _start(self) -> "WebDriver":
        """Connect to a driver that we started, so that Selenium Manager, which downloads and reports, never runs."""
        from selenium.webdriver.chrome.options import Options
        from selenium.webdriver.chromium.remote_connection import ChromiumRemoteConnection
        from selenium.webdriver.common.proxy import Proxy, ProxyType
        from selenium.webdriver.remote.client_config import ClientConfig
        from selenium.webdriver.remote.webdriver import WebDriver

        address = f"http://127.0.0.1:{self._start_driver()}"
        no_proxy = Proxy({"proxyType": ProxyType.DIRECT})
        config = ClientConfig(address, proxy=no_proxy, timeout=_ANSWER_SECONDS)
        options = Options()
        options.binary_location = self.programs.chromium
        for flag in chromium_flags():
            options.add_argument(flag)
        connection = ChromiumRemoteConnection(address, "goog", "chrome", client_config=config)
        self._driver = WebDriver(connection, options=options)
        self._first_window = self._driver.current_window_handle
        return self._driver

    def _start_driver(self) -> int:
        """Returns the port that it chose. Without --allowed-ips, it listens on loopback only."""
        with self._starting_or_stopping:
            if self.stopped:
                raise InfrastructureError("The episode was closed while its browser started.")
            scratch = tempfile.mkdtemp(prefix="agentgym-")
            watchdog = Path(__file__).with_name("watchdog.py")
            self._watchdog = subprocess.Popen(
                [sys.executable, "-I", "-S", watchdog, scratch, self.programs.driver, "--port=0"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | dict.fromkeys(["TMPDIR", "XDG_CONFIG_HOME"], scratch),
                start_new_session=True,  # a signal for our whole group must leave it to clean up
            )
        assert self._watchdog.stdout is not None
        with self._watchdog.stdout as output:
            for line in output:
                if started := re.search(rb"started successfully on port (\d+)", line):
                    return int(started[1])
        raise OSError("the driver ended before it listened on a port")
