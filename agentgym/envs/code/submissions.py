"""Finds the solution in a submission, which may be plain code or Markdown with any number of blocks."""

import ast
import builtins
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_OPENING_FENCE = re.compile(r"(?P<fence>`{3,}|~{3,})[ \t]*(?P<language>[\w+#-]*)")
_INLINE_CODE = re.compile(r"(`{3,}|~{3,})[^`~]+\1")
_PYTHON = re.compile(r"(?:i?python|pypy|py)[\d.]*", re.IGNORECASE)
_READS_INPUT = re.compile(r"\binput\b|\bstdin\b|\b(?:open|read)\(0|\bfileinput\b")
_SUPPLIES_INPUT = re.compile(r"\bstdin *= *(?:io\.)?StringIO|\bsubprocess\b|\bpatch\(")


class _Block(NamedTuple):
    language: str
    code: str


def parse(code: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # much code has stray backslashes
        return ast.parse(code)


def solution_in(submission: str, prefix: str, names: Sequence[str]) -> str:
    """The submission if it is code, and otherwise the block that looks most like a solution, the last of equals.

    Args:
        prefix: The code that the solution continues.
        names: What the solution must define. A program that reads stdin has none.
    """
    blocks = list(_blocks(submission))
    if not blocks or _parsed(f"{prefix}\n{submission}"):  # a docstring may hold a fence
        return submission
    codes = [block._replace(code=_aligned(block.code, names)) for block in reversed(blocks)]
    return max(codes, key=lambda block: _likeness(block, prefix, names)).code


def _blocks(markdown: str) -> Iterator[_Block]:
    """The fenced blocks. Unlike in CommonMark, a fence may follow text on its line, and have any indentation."""
    lines = iter(re.split(r"\r\n|\r|\n", markdown))
    for line in lines:
        opening = _OPENING_FENCE.search(_INLINE_CODE.sub("", line))
        if opening is None:
            continue
        indent = len(line) - len(line.lstrip())
        code = [inner[:indent].lstrip() + inner[indent:] for inner in _until_closed(lines, opening["fence"])]
        yield _Block(opening["language"], "\n".join(code) + "\n")


def _until_closed(lines: Iterator[str], fence: str) -> Iterator[str]:
    """The lines before the closing fence, or all that are left."""
    for line in lines:
        if line.rstrip().endswith(fence):
            yield line.rstrip().rstrip(fence[0])
            return
        yield line


def _aligned(code: str, names: Sequence[str]) -> str:
    """Code without spare indentation. A function's body that comes alone keeps its own."""
    is_whole = not names or any(f"def {name}(" in code or f"class {name}" in code for name in names)
    return textwrap.dedent(code) if is_whole else code


def _parsed(code: str) -> ast.Module | None:
    try:
        return parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _likeness(block: _Block, prefix: str, names: Sequence[str]) -> tuple[bool, ...]:
    """The signs that a block is the solution and not an example of its use, the most telling first."""
    module = _parsed(f"{prefix}\n{block.code}")
    if names:
        is_body = bool(prefix) and block.code.lstrip("\n")[:1].isspace()
        own = _parsed(block.code)
        does_the_job = is_body or bool(own and _bound_names(own).issuperset(names))
    else:
        does_the_job = bool(_READS_INPUT.search(block.code)) and not _SUPPLIES_INPUT.search(block.code)
    is_python = bool(_PYTHON.fullmatch(block.language))
    return module is not None, does_the_job, module is not None and _stands_alone(module), is_python


def _bound_names(module: ast.Module) -> set[str]:
    """The names that the code gives a value to, in any scope."""
    bound = set()
    for node in ast.walk(module):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            bound.add(node.id)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.ExceptHandler):
            bound.add(node.name or "")
        elif isinstance(node, ast.arg):
            bound.add(node.arg)
        elif isinstance(node, ast.Import):
            bound.update((alias.asname or alias.name).partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module != "solution":
            bound.update(alias.asname or alias.name for alias in node.names)
    return bound


def _stands_alone(module: ast.Module) -> bool:
    bound = _bound_names(module)
    used = {node.id for node in ast.walk(module) if isinstance(node, ast.Name)}
    return "*" in bound or used <= bound | set(dir(builtins))


def code_blocks(markdown: str) -> list[str]:
    """What each fenced block holds."""
    return [block.code for block in _blocks(markdown)]
