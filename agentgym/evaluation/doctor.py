"""`agentgym.doctor`: what works on this machine."""

import functools
import importlib.util
import platform
import subprocess
from collections.abc import Callable
from typing import TypedDict

from agentgym.base.concurrency import run_sync
from agentgym.base.errors import AgentGymError, describe, install_line, require_extra

_EXTRAS = {
    "train": ("torch", "transformers", "peft"),
    "data": ("datasets", "pyarrow"),
    "math": ("math_verify",),
    "swe": ("swebench", "docker"),
    "miniwob": ("miniwob", "selenium"),
    "scienceworld": ("scienceworld", "py4j"),
    "serve": ("fastapi", "uvicorn", "websockets"),
    "mcp": ("mcp",),
    "ray": ("ray",),
}


class DoctorEntry(TypedDict):
    """Whether one part of agentgym works on this machine. It is an ordinary dict."""

    name: str
    """The part: "python", a sandbox back end such as "bubblewrap", "chromium", "java", or an extra such as "train"."""
    works: bool
    """Whether the part can be used."""
    detail: str
    """What was found. For a part that does not work, this is the reason and the remedy."""


def doctor() -> list[DoctorEntry]:
    """Report what works on this machine, and what to install for the rest.

    Returns:
        An entry for Python, for each sandbox back end, for the browser, for Java and for each extra that is checked.
    """
    parts: dict[str, Callable[[], str]] = {
        "python": platform.python_version,
        "bubblewrap": _bubblewrap,
        "docker": _docker,
        "chromium": _chromium,
        "java": _java,
    }
    parts |= {extra: functools.partial(_extra, extra) for extra in _EXTRAS}
    report: list[DoctorEntry] = []
    for name, examine in parts.items():
        try:
            report.append({"name": name, "works": True, "detail": examine()})
        except Exception as error:
            report.append({"name": name, "works": False, "detail": describe(error)})
    return report


def _bubblewrap() -> str:
    from agentgym.sandboxes import backends, bubblewrap

    async def trial() -> None:
        async with backends.make_sandbox("bubblewrap") as sandbox:
            await sandbox.python("x = 1")
            async with await sandbox.fork() as twin:
                result = await twin.python("x")
                if result.output != "1\n":
                    raise AgentGymError(f"Python does not run in it: {result.output[-300:]}")

    if problem := bubblewrap.problem():
        raise AgentGymError(problem)
    run_sync(trial())
    return f"ran Python and forked it; forks by {'overlay' if bubblewrap.has_overlay() else 'copy'}"


def _docker() -> str:
    from agentgym.sandboxes import backends

    if problem := backends.PROBLEMS["docker"]():
        raise AgentGymError(problem)
    return "the daemon answers"


def _chromium() -> str:
    from agentgym.envs.miniwob.browser import Browser
    from agentgym.envs.miniwob.programs import find_programs

    programs = find_programs()
    require_extra("miniwob", "Driving Chromium", "selenium")
    browser = Browser(programs)
    try:
        version = browser.send(browser.open_window(), "Browser.getVersion")["product"]
    finally:
        browser.stop()
    return f"started {version} through {programs.driver}"


def _java() -> str:
    from agentgym.envs.adapters.scienceworld_jvm import find_java

    java = find_java()
    answer = subprocess.run([java, "-version"], capture_output=True, text=True, timeout=60, check=True)
    versions = [line for line in answer.stderr.splitlines() if "version" in line]
    return f"{java} is {versions[0]}" if versions else f"{java} runs"


def _extra(extra: str) -> str:
    if missing := [name for name in _EXTRAS[extra] if importlib.util.find_spec(name) is None]:
        raise AgentGymError(f"lacks {', '.join(missing)}. {install_line(extra)}")
    if extra != "train":
        return "installed"
    from agentgym.models.local.loading import choose_device

    return f"installed; the device is {choose_device('auto')}"
