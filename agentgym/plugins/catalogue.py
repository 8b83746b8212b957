"""The built-in presets and plug-ins, with what each is and where it comes from."""

import ast
import copy
import functools
import tomllib
from importlib import resources
from typing import Any, TypedDict

from agentgym.methods import BUILT_IN

PROVENANCES = (
    "the authors' code",
    "a framework's code",
    "the paper",
    "third-party notes",
    "the abstract, with constants of ours",
    "our own",
)
"""A method's provenance begins with one of these."""


class Method(TypedDict):
    name: str
    summary: str
    source: str
    provenance: str
    preset: str | None
    """The preset that uses it as its source does, if there is one."""
    seam: str | None
    """Where a recipe names it, if it is a plug-in."""
    uses: str | None
    """The environment or agent that it is played with, if it has one of its own."""


@functools.cache
def _entries() -> dict[str, dict[str, Any]]:
    """Read once, since loading one recipe asks for its preset many times."""
    folder = resources.files("agentgym.methods").joinpath("presets")
    files = sorted((file for file in folder.iterdir() if file.name.endswith(".toml")), key=lambda file: file.name)
    return {name: table for file in files for name, table in tomllib.loads(file.read_text(encoding="utf-8")).items()}


def presets() -> dict[str, dict[str, Any]]:
    """The recipe keys that each preset sets, by its name. An entry that only describes an agent is no preset."""
    keys = {name: {key: table[key] for key in table if key != "about"} for name, table in _entries().items()}
    return copy.deepcopy({name: table for name, table in keys.items() if table})


def list_methods(search: str = "") -> list[Method]:
    """The methods whose entries hold every word of `search`, by name."""
    methods = {
        name: _described(name, seam, _docstring(path))
        for seam, paths in BUILT_IN.items()
        for name, path in paths.items()
    }
    known = presets()
    for name, table in _entries().items():
        about = dict(table.get("about", {}))
        plugin = about.pop("method", name.replace("-", "_"))
        entry: Any = {**methods.get(plugin, _described(name, None, "")), **about}
        entry["preset"] = name if name in known else None
        if plugin == name.replace("-", "_") and plugin in methods:
            methods[plugin] = entry
            continue
        if plugin in methods:
            methods[plugin]["preset"] = methods[plugin]["preset"] or name
        methods[name] = entry | {"name": name, "seam": None}
    words = _folded(search).split()
    found = [method for method in methods.values() if all(word in _folded(str(method.values())) for word in words)]
    return sorted(found, key=lambda method: method["name"])


def _folded(text: str) -> str:
    return text.casefold().replace("_", "-")


def _docstring(path: str) -> str:
    """Read from the source, since importing a loss takes torch."""
    module, _, name = path.partition(":")
    source = resources.files("agentgym.methods").joinpath(f"{module.replace('.', '/')}.py").read_text(encoding="utf-8")
    kinds = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
    definitions = [node for node in ast.parse(source).body if isinstance(node, kinds)]
    return next(ast.get_docstring(node) or "" for node in definitions if node.name == name)


def _described(name: str, seam: str | None, docstring: str) -> Method:
    paragraphs = [" ".join(paragraph.split()) for paragraph in docstring.split("\n\n")]

    def labelled(label: str, default: str) -> str:
        found = (text.removeprefix(label).strip().removesuffix(".") for text in paragraphs if text.startswith(label))
        return next(found, default)

    return Method(
        name=name,
        summary=paragraphs[0],
        source=labelled("Source:", "common practice"),
        provenance=labelled("Provenance:", "our own"),
        preset=None,
        seam=seam,
        uses=None,
    )
