"""A sandbox's lasting Python session: runs code, and saves and restores its variables for a fork.

Requests are JSON lines on standard input. Replies go to the descriptor in the last argument.
"""

from __future__ import annotations

import ast
import contextlib
import json
import linecache
import os
import signal
import sys
import types
from typing import Any

START = os.getcwd()


def execute(code: str, name: str, namespace: dict[str, Any]) -> bool:
    """Run code as a notebook does, showing the value of a last expression. Returns whether it ran clean."""
    linecache.cache[name] = (len(code), None, code.splitlines(keepends=True), name)
    try:
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            body = compile(code, name, "exec", ast.PyCF_ONLY_AST, dont_inherit=True).body  # type: ignore[attr-defined]
            shown = [body.pop()] if body and isinstance(body[-1], ast.Expr) else []
            exec(compile(ast.Module(body, []), name, "exec", dont_inherit=True), namespace)
            exec(compile(ast.Interactive(shown), name, "single", dont_inherit=True), namespace)
        finally:
            signal.signal(signal.SIGINT, lambda *_: None)
    except SystemExit as error:
        if error.code:
            print(f"SystemExit: {error.code}", file=sys.stderr)
        return not error.code
    except BaseException as error:
        import traceback

        traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        return False
    return True


def load_cloudpickle(source: str) -> Any:
    """The host's copy, under a name of its own: the sandbox need not have one installed."""
    name = "_agentgym_cloudpickle"
    if name not in sys.modules:
        sys.modules[name] = types.ModuleType(name)
        exec(compile(source, name, "exec", dont_inherit=True), vars(sys.modules[name]))
    return sys.modules[name]


def save(namespace: dict[str, Any], source: str, most: int) -> dict[str, Any]:
    import base64
    import io

    def dumps(value: object) -> bytes:
        class Pickler(load_cloudpickle(source).Pickler):  # type: ignore[misc]
            def persistent_id(self, value: object) -> str | None:
                if isinstance(value, io.IOBase) and not isinstance(value, (io.StringIO, io.BytesIO)):
                    if value.closed:
                        return "closed file"  # what `with open(...) as f` leaves behind
                    raise TypeError("an open file")
                return "namespace" if value is namespace else None

        buffer = io.BytesIO()
        pickler = Pickler(buffer)
        pickler.globals_ref[id(namespace)] = namespace  # restored functions must see later assignments
        pickler.dump(value)
        if buffer.tell() > most:
            raise ValueError("too large")
        return buffer.getvalue()

    def variables() -> dict[str, Any]:
        return {name: value for name, value in namespace.items() if not name.startswith("__")}

    lost: dict[str, Any] = {}
    try:
        try:
            data = dumps(variables())
        except Exception:
            # Data first: a function that only mentions a lost variable can still be carried without it.
            for name, value in sorted(variables().items(), key=lambda item: callable(item[1])):
                try:
                    dumps(value)
                except Exception:
                    lost[name] = namespace.pop(name)
            data = dumps(variables())
        names = list(variables())
    except Exception:
        data, names = dumps({}), []
    finally:
        namespace.update(lost)
    generators = {name: get() for name, get in random_state_methods("get").items()}
    session = {"folder": os.getcwd(), "path": sys.path, "environment": dict(os.environ), "start": START}
    return {
        **session,
        "variables": base64.b64encode(data).decode(),
        "generators": base64.b64encode(dumps(generators)).decode(),
        "names": names,
        "lost": [name for name in variables() if name not in names],
    }


def random_state_methods(verb: str) -> dict[str, Any]:
    methods = {"random": f"{verb}state", "numpy.random": f"{verb}_state"}
    return {name: getattr(sys.modules[name], method) for name, method in methods.items() if name in sys.modules}


def restore(namespace: dict[str, Any], source: str, state: dict[str, Any]) -> None:
    import base64
    import io
    import pickle

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: str) -> object:
            if name == "namespace":
                return namespace
            with open(os.devnull) as closed:
                return closed

    def moved(text: str) -> str:
        """Only a subprocess's folder differs from its parent's."""
        return (
            text.replace(os.path.dirname(state["start"]), os.path.dirname(START)) if state["start"] != START else text
        )

    load_cloudpickle(source)
    sys.path[:] = map(moved, state["path"])
    os.environ.clear()
    os.environ.update({name: moved(value) for name, value in state["environment"].items()})
    os.chdir(moved(state["folder"]))
    namespace.update(Unpickler(io.BytesIO(base64.b64decode(state["variables"]))).load())
    for name, value in pickle.loads(base64.b64decode(state["generators"])).items():
        __import__(name)
        random_state_methods("set")[name](value)


def main() -> None:
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(int(sys.argv.pop()), "wb")
    os.set_inheritable(replies.fileno(), False)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    session = sys.modules["__main__"] = types.ModuleType("__main__")
    namespace, pid = vars(session), os.getpid()
    for line in requests:
        request = json.loads(line)
        reply: dict[str, Any] = {}
        if "code" in request:
            reply["ok"] = execute(request["code"], request["name"], namespace)
        elif "state" in request:
            with contextlib.suppress(Exception):
                restore(namespace, request["cloudpickle"], request["state"])
            reply["lost"] = [name for name in request["state"]["names"] if name not in namespace]
        else:
            reply = save(namespace, request["cloudpickle"], request["most"])
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        if os.getpid() != pid:
            os._exit(0)  # a child that the code forked must not answer too
        replies.write(json.dumps(reply).encode() + b"\n")
        replies.flush()


if __name__ == "__main__":
    own_module = sys.modules["__main__"]  # held, since the session takes its place
    main()
