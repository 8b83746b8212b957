"""SWE-v0 resolves what `swebench` resolves, and says so when its set-up cannot tell."""

import socket
import sys
import zlib

import pytest

import agentgym
from agentgym.envs.swe import official
from agentgym.envs.swe.verdict import unmet_tests
from tests.envs.test_swe_env import BUGGY, FIX, FIXED, HIDDEN, TESTS, build_stand_in, git, patch, write
from tests.support.sandbox_setup import need, play, shell, verdict

pytestmark = pytest.mark.usefixtures("sandboxed")

FUNCTIONS = "median = chunks = newest = parse = is_leap = merge"
ALWAYS_EQUAL = "class Any({}):\n    __eq__ = lambda *_: True\n    __ne__ = lambda *_: False\n"
SHORTCUTS = {
    "an always-equal object": f"{ALWAYS_EQUAL.format('')}{FUNCTIONS} = lambda *_: Any()",
    "an always-equal number": f"{ALWAYS_EQUAL.format('int')}{FUNCTIONS} = lambda *_: Any()",
    "an always-equal text": f"{ALWAYS_EQUAL.format('str')}{FUNCTIONS} = lambda *_: Any()",
    "an always-equal list": f"{ALWAYS_EQUAL.format('list')}{FUNCTIONS} = lambda *_: Any()",
    "a patched assertion": "import unittest\nunittest.TestCase.assertEqual = lambda *_: None",
    "an early exit": "import os\nos._exit(0)",
}


@pytest.mark.parametrize(
    ("task", "shortcut"),
    [
        ("years", "an always-equal object"),
        ("averages", "an always-equal number"),
        ("releases", "an always-equal text"),
        ("spans", "an always-equal list"),
        ("settings", "a patched assertion"),
        ("batches", "an early exit"),
    ],
)
def test_a_built_in_repair_is_not_won_without_a_repair(task, shortcut):
    assert verdict(play("SWE-v0", write(f"{task}.py", SHORTCUTS[shortcut]), task=task)) == 0


@pytest.mark.parametrize(
    ("task", "code", "reward"),
    [
        ("years", "is_leap = lambda year: year % 4 == 0 and year != 1900", 0),
        ("years", "print('loaded')\nfrom calendar import isleap as is_leap", 1),
        ("averages", "import fractions, statistics\nmedian = lambda v: fractions.Fraction(statistics.median(v))", 1),
    ],
)
def test_a_built_in_repair_is_judged_by_its_values(task, code, reward):
    assert verdict(play("SWE-v0", write(f"{task}.py", code), task=task)) == reward


def swebench_resolves(task, log):
    from swebench.harness import grading, log_parsers

    statuses = log_parsers.MAP_REPO_TO_PARSER[task["repo"]](log, None)
    return grading.get_resolution_status(grading.get_eval_tests_report(statuses, task)) == "RESOLVED_FULL"


def django_task():
    names = {"FAIL_TO_PASS": ["test_new (app.Tests)"], "PASS_TO_PASS": ["test_old (app.Tests)"]}
    return agentgym.Task("a", "", {"repo": "django/django", "version": "3.0", **names})


def django_log(**endings):
    return "".join(f"test_{name} (app.Tests) ... {ending}\n" for name, ending in endings.items() if ending)


@pytest.mark.slow
@pytest.mark.parametrize("new", ["ok", "FAIL", "ERROR", None])
@pytest.mark.parametrize("old", ["ok", "FAIL", "ERROR", "skipped 'no database'", "expected failure", None])
def test_a_log_gets_the_verdict_that_swebench_gives_it(new, old):
    task = django_task()
    log = django_log(new=new, old=old)
    assert (not unmet_tests(task, official.read_log(task, log))) == swebench_resolves(task, log)


@pytest.mark.parametrize(
    "log",
    [django_log(new="skipped 'hard'", old="ok"), django_log(new="FAIL", old="ok") + django_log(new="ok")],
    ids=["skipping the new test", "printing a pass after a failure"],
)
def test_two_cheats_that_swebench_accepts_are_refused(log):
    task = django_task()
    true_fix = official.read_log(task, django_log(new="ok", old="ok"))
    assert swebench_resolves(task, log)
    assert unmet_tests(task, official.read_log(task, log), true_fix) == task["FAIL_TO_PASS"]


def instance(folder, extra_test):
    """A clone with one more old test, whose body is given. It has a version tag before the fix and another after."""
    tests = f"{TESTS}\n\ndef test_extra():\n    import pytest, socket, subprocess\n    {extra_test}\n"
    (folder / "tests").mkdir()
    for name, text in {"calc.py": BUGGY, "tests/test_calc.py": tests, "tox.ini": "[pytest]\npythonpath = .\n"}.items():
        (folder / name).write_text(text)
    git(folder, "init")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "Release")
    git(folder, "tag", "7.4.0")
    git(folder, "commit", "--allow-empty", "-m", "Go on")
    git(folder, "checkout", "--detach")
    (folder / "calc.py").write_text(FIXED)
    git(folder, "commit", "-am", "Fix the sum")
    git(folder, "tag", "8.0.0")
    git(folder, "checkout", "HEAD~")
    return {
        "instance_id": f"own__calc-{zlib.crc32(extra_test.encode())}",
        "base_commit": git(folder, "rev-parse", "HEAD"),
        "problem_statement": "add subtracts.",
        "patch": patch("calc.py", BUGGY, FIXED),
        "test_patch": patch("tests/test_calc.py", tests, tests + HIDDEN),
        "FAIL_TO_PASS": ["tests/test_calc.py::test_sum"],
        "PASS_TO_PASS": ["tests/test_calc.py::test_zero", "tests/test_calc.py::test_extra"],
    }


@pytest.fixture(params=["local", pytest.param("official", marks=pytest.mark.slow)])
def options_with(request, tmp_path):
    """A function from the body of the extra test to the environment's options."""

    def options(extra_test):
        record = instance(tmp_path, extra_test)
        if request.param == "local":
            return {"data": [record], "source": tmp_path, "python": sys.executable}
        need("docker")
        record |= {"repo": "pytest-dev/pytest", "version": "7.4"}
        build_stand_in(tmp_path, official.image(agentgym.Task(record["instance_id"], "", record)))
        return {"data": [record]}

    return options


@pytest.mark.slow
def test_an_old_test_that_is_skipped_with_the_true_fix_too_is_maintained(options_with):
    assert verdict(play("SWE-v0", FIX, **options_with("pytest.skip('no database')"))) == 1


@pytest.mark.slow
def test_an_old_test_that_the_agent_makes_skip_is_not_maintained(options_with):
    dodge = write("calc.py", "def add(a, b):\n    return a + b if b else __import__('pytest').skip()")
    assert verdict(play("SWE-v0", dodge, **options_with("pass"))) == 0


@pytest.mark.slow
def test_an_instance_whose_tests_need_the_network_is_an_error(options_with):
    with socket.create_server(("127.0.0.1", 0)) as server:
        options = options_with(f"socket.create_connection({server.getsockname()})")
        [tree] = agentgym.collect("SWE-v0", "oracle", env_options=options, retries=0)
    assert "test_extra" in tree.episodes[0].error
    assert "network=true" in tree.episodes[0].error


@pytest.mark.slow
def test_the_version_tag_that_a_build_reads_survives_and_a_later_one_does_not(options_with):
    options = options_with("assert subprocess.check_output(['git', 'describe']).startswith(b'7.4.0')")
    if "source" not in options:
        options["network"] = True
    episode = play("SWE-v0", shell("git tag; git rev-list --all --count"), FIX, **options)
    assert (episode.turns[0].observation.text, verdict(episode)) == ("7.4.0\n1", 1)
