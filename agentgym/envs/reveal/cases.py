"""Reads and runs the tests that the agent writes, and cuts the hidden tests into single ones."""

import ast
import contextlib
import functools
import json
from collections.abc import Sequence
from typing import NamedTuple

from agentgym.envs.code.submissions import parse
from agentgym.envs.reveal.guest import cases as runner
from agentgym.sandboxes import guest
from agentgym.sandboxes.sandbox import Sandbox

MAX_CASES = 10
_MAX_TEST_CHARS = 2000
_UNREADABLE = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError, OverflowError)


class Case(NamedTuple):
    """A call and its expected result, both as source. They hold only literals, so a test can do nothing else."""

    call: str
    expected: str


class Verdict(NamedTuple):
    passed: bool
    what_happened: str


def cases_in(code: str, names: Sequence[str]) -> list[Case]:
    """The tests of the form `assert name(literals) == literal`. Of those that make the same call, the first counts."""
    found: dict[str, Case] = {}
    for statement in _statements(code):
        with contextlib.suppress(*_UNREADABLE):
            case = _case(statement, names)
            found.setdefault(case.call, case)
    return list(found.values())[:MAX_CASES]


def _statements(code: str) -> list[ast.AST]:
    """If the whole cannot be parsed, as when a reply was cut short, the lines that can be still count."""
    with contextlib.suppress(*_UNREADABLE):
        return list(ast.walk(parse(code)))
    statements: list[ast.AST] = []
    for line in code.splitlines():
        with contextlib.suppress(*_UNREADABLE):
            statements += parse(line.strip()).body
    return statements


def _case(statement: ast.AST, names: Sequence[str]) -> Case:
    match statement:
        case ast.Assert(ast.Compare(ast.Call(ast.Name(name)) as call, [ast.Eq()], [expected])) if name in names:
            arguments = [_literal(argument) for argument in call.args]
            arguments += [f"{keyword.arg}={_literal(keyword.value)}" for keyword in call.keywords]
            return Case(f"{name}({', '.join(arguments)})", _literal(expected))
    raise ValueError("not a test")


def _literal(node: ast.expr) -> str:
    ast.literal_eval(node)
    source = ast.unparse(node)
    if len(source) > _MAX_TEST_CHARS:
        raise ValueError("too long")
    return source


async def run_cases(sandbox: Sandbox, module: str, cases: Sequence[Case], seconds: float) -> list[Verdict]:
    """The tests share the time equally."""
    request = json.dumps({"module": module, "cases": cases, "seconds": seconds / (len(cases) + 1)})
    program = ["python", "-c", guest.source("cases", str(runner.__package__))]
    result = await sandbox.execute(program, stdin=request, timeout=seconds, env={"PYTHONHASHSEED": "0"})
    verdicts = []
    with contextlib.suppress(*_UNREADABLE):
        for line in result.output.splitlines()[: len(cases)]:
            passed, text = json.loads(line)
            verdicts.append(Verdict(passed is True, str(text)[: runner.MAX_CHARS].encode(errors="replace").decode()))
    stopped = Verdict(False, " ".join(["the program ended first.", *result.notes]).removesuffix("."))
    return verdicts + [stopped] * (len(cases) - len(verdicts))


@functools.lru_cache(maxsize=256)
def single_tests(tests: str) -> tuple[str, ...]:
    """The hidden tests once for each statement that asserts something, with the other such statements left out."""
    module = parse(tests)
    checks = [node for node in module.body if isinstance(node, ast.FunctionDef) and node.name == "check"]
    holder = checks[-1] if checks else module
    statements = list(holder.body)
    singles = []
    for chosen in filter(_is_test, statements):
        holder.body = [statement for statement in statements if statement is chosen or not _is_test(statement)]
        singles.append(ast.unparse(module))
    return tuple(singles)


def _is_test(statement: ast.stmt) -> bool:
    """HumanEval has many an `assert True`, which any program would pass."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return False
    asserts = [node for node in ast.walk(statement) if isinstance(node, ast.Assert)]
    return any(not isinstance(node.test, ast.Constant) for node in asserts)
