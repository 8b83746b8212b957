"""A program that runs the driver, and kills it and its browser when its own input ends or has anything to read.

The system closes that pipe however the parent ends, so even a parent that is killed leaves no browser.
Usage: python watchdog.py SCRATCH_FOLDER DRIVER [ARGUMENT ...]
"""

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time

_PR_SET_CHILD_SUBREAPER = 36
_REAP_SECONDS = 5


def main(scratch: str, command: list[str]) -> None:
    if sys.platform == "linux":  # adopt the browser's orphans, so that they can be waited for
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    driver = None
    try:
        driver = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
        os.close(1)  # the parent reads the driver's output, which must end if the driver does
        os.read(0, 1)
    finally:
        if driver is not None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(driver.pid, signal.SIGKILL)
            _wait_for_children()
        shutil.rmtree(scratch, ignore_errors=True)


def _wait_for_children() -> None:
    deadline = time.monotonic() + _REAP_SECONDS
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            ended, _ = os.waitpid(-1, os.WNOHANG)
            if not ended:
                time.sleep(0.005)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
