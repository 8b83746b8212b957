"""Writes each test's result to a file, so that nothing printed can pass for one.

It is a pytest plug-in, and run as a program it is a unittest runner. Old projects' Pythons must parse it.
"""

import json
import os
import sys
from typing import Any

PATH = os.environ.pop("AGENTGYM_REPORT", os.devnull)
os.environ.pop("PYTEST_PLUGINS", None)  # a test that starts pytest itself must not report here too


def record(status: str, name: str) -> None:
    with open(PATH, "a") as file:
        file.write(json.dumps([status, name]) + "\n")


def pytest_runtest_logreport(report: Any) -> None:
    if report.failed:
        record("FAILED", report.nodeid)
    elif report.skipped:
        record("XFAIL" if hasattr(report, "wasxfail") else "SKIPPED", report.nodeid)
    elif report.when == "call":
        record("PASSED", report.nodeid)


def run_unittest(files: "list[str]") -> None:
    import unittest

    class Result(unittest.TestResult):
        def addSuccess(self, test: unittest.TestCase) -> None:
            record("PASSED", test.id().rpartition(".")[2])

    sys.path.insert(0, os.getcwd())
    modules = [file[: -len(".py")].replace("/", ".") for file in files]
    unittest.defaultTestLoader.loadTestsFromNames(modules).run(Result())


if __name__ == "__main__":
    run_unittest(sys.argv[1:])
