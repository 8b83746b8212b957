"""Settings of the whole process that decide a model's speed on a CPU. Needs no torch."""

import contextlib
import ctypes
import importlib
import os
import platform
from collections.abc import Iterator

_SPINS = "10000"
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # glibc's numbers for mallopt


def import_torch() -> None:
    """Load torch with threads that soon sleep when idle, unless it is loaded or the user has chosen otherwise.

    By default they spin for long, on a core that the thread they wait for needs if a sandbox has the other.
    """
    ours = not os.environ.keys() & {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"}
    if ours:
        os.environ["GOMP_SPINCOUNT"] = _SPINS
    try:
        importlib.import_module("torch")
    finally:
        if ours:
            del os.environ["GOMP_SPINCOUNT"]  # it has been read, and other programs are not to inherit it


@contextlib.contextmanager
def reusing_memory() -> Iterator[None]:
    """Have glibc keep freed memory, which it would give back and then fault in again, page by page, at every step."""
    if platform.libc_ver()[0] != "glibc" or any(name.startswith("MALLOC_") for name in os.environ):
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        # Where glibc's own adjustment, which any call turns off, settles in a program that uses large tensors.
        for option, value in [(_MMAP_MAX, 65_536), (_MMAP_THRESHOLD, 32 << 20), (_TRIM_THRESHOLD, 64 << 20)]:
            libc.mallopt(option, value)
        libc.malloc_trim(0)
