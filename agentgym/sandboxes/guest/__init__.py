"""Programs that run inside a sandbox. They are sent as text, and use only Python 3.8's standard library."""

import functools
import importlib.resources


@functools.cache
def source(name: str, package: str = __name__) -> str:
    return importlib.resources.files(package).joinpath(f"{name}.py").read_text(encoding="utf-8")
