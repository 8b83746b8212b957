"""The one Java virtual machine in which all of this process's ScienceWorld episodes run."""

import atexit
import contextlib
import os
import shutil
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agentgym.base.errors import ConfigError, InfrastructureError, describe, require_extra

IDLE_SECONDS = 60.0
_CALL_SECONDS = 300.0
_JAVA_OPTIONS = [
    "-XX:+UnlockExperimentalVMOptions",
    "-XX:hashCode=2",  # gives all objects one hash, so that the simulator goes through its sets in a fixed order
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",  # the optimising compiler would keep another core busy
    "-XX:-UsePerfData",  # which leaves a file behind
    "-XX:+ExitOnOutOfMemoryError",  # the simulator would catch the error, and fail the agent's task
]
_INSTALL_JAVA = "Install it (on Debian: apt install default-jre-headless), or set JAVA_HOME to its folder."


def find_java() -> str:
    """The program on PATH, or else the one under JAVA_HOME."""
    home = os.environ.get("JAVA_HOME")
    found = shutil.which("java") or (home and shutil.which(Path(home, "bin", "java")))
    if not found:
        raise ConfigError(f"ScienceWorld-v0 needs Java, and java is not on PATH. {_INSTALL_JAVA}")
    return str(Path(found).absolute())


class JVM:
    """It listens on loopback, asks for a token, and ends when this process does, even if that is killed.

    The package's own launcher asks for no token, so any user of the machine could run code through its port.
    """

    def __init__(self) -> None:
        require_extra("scienceworld", "ScienceWorld-v0", "scienceworld", "py4j")
        from py4j.java_gateway import GatewayParameters, JavaGateway, launch_gateway
        from scienceworld.constants import BASEPATH, JAR_PATH

        java = find_java()
        try:
            port, token, self.process = launch_gateway(
                java_path=java,
                classpath=JAR_PATH,
                cwd=BASEPATH,  # it reads its table of object types there, and would write a new one anywhere else
                javaopts=_JAVA_OPTIONS,
                die_on_exit=True,
                enable_auth=True,
                return_proc=True,
            )
        except (OSError, ValueError):  # it did not print the number of its port
            raise ConfigError(f"{java} did not start ScienceWorld, which needs OpenJDK. {_INSTALL_JAVA}") from None
        # py4j would free objects from whichever thread collects them, and would call the port after the JVM has ended.
        parameters = GatewayParameters(
            port=port, auth_token=token, read_timeout=_CALL_SECONDS, enable_memory_management=False
        )
        self.gateway = JavaGateway(gateway_parameters=parameters)
        self.unused: list[Any] = []
        """Java objects to be freed after the next call. Any thread may add to it."""
        self.last_used = time.monotonic()
        self.stopped = threading.Event()

    def strings(self, java_list: Any) -> list[str]:
        """A Java list's items as text. Reading them one by one would take a request for each."""
        self.unused.append(java_list)
        pieces = self.gateway.jvm.scala.collection.JavaConverters.asScalaBuffer(java_list)
        self.unused.append(pieces)
        return str(pieces.mkString("\n")).splitlines()

    def free_unused(self) -> None:
        while self.unused:
            self.gateway.detach(self.unused.pop())

    def stop(self) -> None:
        self.stopped.set()
        self.gateway.close()
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()


_lock = threading.RLock()
_jvm: JVM | None = None


@contextlib.contextmanager
def running_jvm() -> Iterator[JVM]:
    """The JVM, which is started if there is none. One thread at a time is let in."""
    global _jvm
    with _lock:
        if _jvm is None or _jvm.process.poll() is not None:
            stop_jvm()
            _jvm = JVM()
            threading.Thread(target=_stop_when_idle, args=[_jvm], daemon=True, name="agentgym-jvm").start()
        from py4j.protocol import Py4JError, Py4JJavaError

        jvm = _jvm
        try:
            yield jvm
            jvm.free_unused()
        except Py4JJavaError as error:
            raise InfrastructureError(f"ScienceWorld's simulator raised {error.java_exception.toString()}") from None
        except Py4JError as error:
            stop_jvm()
            raise InfrastructureError(f"ScienceWorld's JVM stopped answering ({describe(error)}).") from None
        finally:
            jvm.last_used = time.monotonic()


def stop_jvm() -> None:
    global _jvm
    jvm = _jvm
    _jvm = None
    if jvm is not None:
        jvm.stop()


def _stop_when_idle(jvm: JVM) -> None:
    while not jvm.stopped.wait(IDLE_SECONDS / 10):
        with _lock:
            if jvm is _jvm and time.monotonic() - jvm.last_used > IDLE_SECONDS:
                stop_jvm()


def _forget_parents_jvm() -> None:
    global _jvm, _lock
    _jvm = None
    _lock = threading.RLock()


atexit.register(stop_jvm)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_jvm)
