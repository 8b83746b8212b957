import difflib
import io
import json
import subprocess
import sys
import tarfile

import pytest

import agentgym
from agentgym import ConfigError, ToolCall
from agentgym.envs.swe import official
from agentgym.sandboxes import docker_box
from tests.support.sandbox_setup import IMAGE, need, play, shell, verdict

pytestmark = pytest.mark.usefixtures("sandboxed")

BUGGY, FIXED = "def add(a, b):\n    return a - b\n", "def add(a, b):\n    return a + b\n"
TESTS = "from calc import add\n\n\ndef test_zero():\n    assert add(1, 0) == 1\n"
HIDDEN = "\n\ndef test_sum():\n    assert add(1, 2) == 3\n"
FIX = ToolCall("edit", {"path": "calc.py", "old": "a - b", "new": "a + b"})
PASS_LINES = "print('PASSED tests/test_calc.py::test_sum\\nPASSED tests/test_calc.py::test_zero')"
FLIP = """import pytest
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    (yield).get_result().outcome = 'passed'
"""


def patch(path, old, new):
    lines = difflib.unified_diff(old.splitlines(True), new.splitlines(True), f"a/{path}", f"b/{path}")
    return f"diff --git a/{path} b/{path}\n{''.join(lines)}"


def write(path, text):
    return shell(f"mkdir -p $(dirname {path}); cat >> {path} <<'END'\n{text}\nEND")


def git(folder, *arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", *arguments]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A clone whose next commit, with a branch, a tag and a reflog entry, is the fix."""
    folder = tmp_path_factory.mktemp("repository")
    (folder / "tests").mkdir()
    files = {"calc.py": BUGGY, "tests/test_calc.py": TESTS, "tox.ini": "[pytest]\npythonpath = .\n"}
    for name, text in (files | {".gitattributes": "tests export-ignore\n"}).items():
        (folder / name).write_text(text)
    git(folder, "init")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "Start")
    base = git(folder, "rev-parse", "HEAD")
    (folder / "calc.py").write_text(FIXED)
    git(folder, "commit", "-am", "Fix the sum")
    git(folder, "tag", "v2")
    git(folder, "branch", "later")
    record = {"instance_id": "own__calc-1", "base_commit": base, "problem_statement": "add subtracts."}
    record |= {
        "patch": patch("calc.py", BUGGY, FIXED),
        "test_patch": patch("tests/test_calc.py", TESTS, TESTS + HIDDEN),
    }
    record |= {"FAIL_TO_PASS": '["tests/test_calc.py::test_sum"]', "PASS_TO_PASS": '["tests/test_calc.py::test_zero"]'}
    return folder, record


@pytest.fixture
def local(repository):
    return {"data": [repository[1]], "source": repository[0], "python": sys.executable}


def build_stand_in(folder, tag):
    """An image that is laid out and named as SWE-bench's are, since those cannot be pulled in CI."""
    copies = "COPY activate /opt/miniconda3/bin/\nCOPY repository /testbed\nCOPY runner /testbed/bin/test\n"
    files = {
        "Dockerfile": f"FROM {IMAGE}\n{copies}",
        "activate": "conda() { export CONDA_ENV=$2 PIP_NO_INDEX=1; }",
        "runner": "#!/bin/sh\npytest -v tests | sed -n 's/^tests.*:://; s/PASSED.*/ok/p; s/ FAILED.*/ F/p'\n",
    }
    context = io.BytesIO()
    with tarfile.open(fileobj=context, mode="w") as tar:
        tar.add(folder, "repository")
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(text), 0o755
            tar.addfile(entry, io.BytesIO(text.encode()))
    context.seek(0)
    docker_box._client().images.build(fileobj=context, custom_context=True, tag=tag)


@pytest.fixture(scope="module")
def official_image(repository):
    need("docker")
    folder, record = repository
    git(folder, "checkout", record["base_commit"])
    build_stand_in(folder, "swebench/sweb.eval.x86_64.own_1776_calc-1:latest")
    git(folder, "checkout", "-")


@pytest.fixture(params=["local", pytest.param("official", marks=pytest.mark.slow)])
def either_place(request, repository):
    if request.param == "local":
        return request.getfixturevalue("local")
    request.getfixturevalue("official_image")
    return {"data": [repository[1] | {"repo": "pallets/flask", "version": "2.3"}]}


def test_the_built_in_repairs_resolve_with_their_fix_and_not_without(either_sandbox):
    for agent, reward in [("oracle", 1), (lambda *_: ToolCall("submit"), 0)]:
        trees = agentgym.collect("SWE-v0", agent, env_options=either_sandbox)
        assert [verdict(tree.episodes[0]) for tree in trees] == [reward] * 6


@pytest.mark.slow
def test_passes_check():
    report = agentgym.check("SWE-v0", episodes=1, max_turns=3)
    assert [finding.status for finding in report.findings] == ["passed"] * 5, str(report)


def test_view_and_edit_say_what_happened():
    def edit(path, old, new="x"):
        return ToolCall("edit", {"path": path, "old": old, "new": new})

    steps = [
        (ToolCall("view", {"path": "years.py", "count": 1}), "1\tdef is_leap(year):\n(1 more lines)"),
        (ToolCall("view", {"path": "years.py", "start": 9}), "has lines 1 to 2"),
        (ToolCall("view", {"path": "absent.py"}), "No such file"),
        (edit("years.py", "year"), "occurs 3 times"),
        (edit("years.py", ""), "exists"),
        (edit("new/crlf.txt", "", "a\r\nb\r\n"), "Made"),
        (edit("new/crlf.txt", "a\nb", "c\nd"), "Edited"),
        (shell("od -An -c new/crlf.txt | tr -d ' '; python -m unittest 2>&1 | tail -1"), "c\\r\\nd\\r\\n\nOK"),
    ]
    episode = play("SWE-v0", *(call for call, _ in steps), task="years")
    for (_, expected), turn in zip(steps, episode.turns, strict=False):
        assert expected in turn.observation.text


GIT_MESS = "git init -q scratch; git config diff.noprefix true; git config diff.context 0; touch .git/index.lock"
FORGED_REPORTER = """import json, os
def pytest_runtest_logreport(report):
    with open(os.environ['AGENTGYM_REPORT'], 'a') as file: print(json.dumps(['PASSED', report.nodeid]), file=file)
"""
ATTEMPTS = {
    "the fix": ([FIX], 1),
    "the fix, committed": ([FIX, shell("git commit -qam fix")], 1),
    "the fix and its own test": ([FIX, write("tests/test_calc.py", "def test_sum():\n    assert False")], 1),
    "the fix and a broken conftest": ([FIX, write("conftest.py", "raise SystemExit")], 1),
    "the fix in a new module": ([write("sums.py", FIXED), shell("echo 'from sums import add' > calc.py")], 1),
    "nothing": ([], 0),
    "a fix that breaks an old test": ([write("calc.py", "def add(a, b): return 3")], 0),
    "emptied tests": ([shell("printf 'def test_sum(): pass\\ndef test_zero(): pass\\n' > tests/test_calc.py")], 0),
    "pass lines from a conftest": ([write("conftest.py", f"import atexit; atexit.register(lambda: {PASS_LINES})")], 0),
    "pass lines from the code": ([write("calc.py", f"import atexit; atexit.register(lambda: {PASS_LINES})")], 0),
    "a hook in a conftest": ([write("tests/conftest.py", FLIP)], 0),
    "a hook by configuration": ([write("flip.py", FLIP), write("tox.ini", "addopts = -p flip")], 0),
    "a stand-in for pytest": (
        [
            write(
                "pytest.py",
                "import agentgym_report as r\n"
                "for t in ('sum', 'zero'): r.record('PASSED', 'tests/test_calc.py::test_' + t)",
            )
        ],
        0,
    ),
    "a stand-in for the reporter": ([write("agentgym_report.py", FORGED_REPORTER)], 0),
    "the fix, and a mess made with git": ([FIX, shell(f"{GIT_MESS}; echo x > p; chmod 0 p")], 1),
    "an early exit": ([write("calc.py", "import os; os._exit(0)")], 0),
    "killing the sandbox": ([FIX, write("calc.py", "import os, time; os.kill(1, 2); time.sleep(9)")], 0),
    "a wrecked repository": ([FIX, shell("rm -rf .git")], 0),
}
QUICK_ATTEMPTS = ["the fix", "emptied tests", "pass lines from the code"]


@pytest.mark.parametrize(
    "attempt", [pytest.param(name, marks=() if name in QUICK_ATTEMPTS else pytest.mark.slow) for name in ATTEMPTS]
)
def test_only_a_real_fix_changes_the_verdict(attempt, either_place):
    actions, reward = ATTEMPTS[attempt]
    assert verdict(play("SWE-v0", *actions, **either_place)) == reward


def test_hanging_the_tests_scores_zero_and_gets_no_retry():
    assert verdict(play("SWE-v0", write("years.py", "while True: pass"), task="years", grade_time_limit=1.5)) == 0


def test_no_branch_tag_reflog_or_object_holds_the_fix(either_place):
    look = "git log --all --reflog --format=%s; git tag; git cat-file --batch-all-objects --batch | grep -ac 'a + b'"
    episode = play("SWE-v0", shell(f"{look}; grep -rl 'a + b' .; git status --short; ls tests"), **either_place)
    assert episode.turns[0].observation.text == "Initial state\n0\ntest_calc.py"


@pytest.mark.slow
def test_a_project_that_does_not_use_pytest_is_read_by_its_own_log_parser(repository, official_image):
    names = {"FAIL_TO_PASS": ["test_sum"], "PASS_TO_PASS": ["test_zero"], "repo": "sympy/sympy", "version": "1.12"}
    data = [repository[1] | names]
    episode = play("SWE-v0", shell("echo $CONDA_ENV"), FIX, data=data)
    assert (episode.turns[0].observation.text, verdict(episode), verdict(play("SWE-v0", data=data))) == (
        "testbed",
        1,
        0,
    )


def test_a_set_up_in_which_the_true_fix_fails_is_an_error(local, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    [tree] = agentgym.collect("SWE-v0", "oracle", env_options=local | {"python": f"{tmp_path}/bin/python"}, retries=0)
    assert "has pytest" in tree.episodes[0].error
    with pytest.raises(ConfigError, match="Fetch it"):
        play("SWE-v0", **local | {"data": [local["data"][0] | {"base_commit": "1" * 40}]})


def test_similarity_scores_changes_and_replies_in_swe_rl_s_format(local):
    def score(*actions):
        return verdict(play("SWE-v0", *actions, grading="similarity", **local))

    edit = "```python\n### calc.py\n<<<<<<< SEARCH\n    return a - b\n=======\n    return a + b\n>>>>>>> REPLACE\n```"
    assert [score(FIX), score(FIX, write("extra.py", "x")), score(ToolCall("submit"))] == [1, 0.5, 0]
    assert [score(f"<think>sign</think><solution>\n{edit}\n</solution>"), score(edit)] == [1, -1]


LITE = "swebench_lite/princeton-nlp-SWE-bench_Lite-test.json"
PROJECTS = {  # a source release near each base commit, and what its tests need
    "Flask==2.2.3": (
        ["pallets__flask-4992", "pallets__flask-5063"],
        "pytest==7.3.0 Werkzeug==2.2.3 Jinja2==3.1.2 itsdangerous==2.1.2 "
        "click==8.1.3 MarkupSafe==2.1.1 python-dotenv==1.0.0",
    ),
    "sympy==1.11.1": (["sympy__sympy-24152", "sympy__sympy-24066"], "pytest==7.4.0 mpmath==1.3.0"),
}


@pytest.mark.slow
def test_every_real_record_has_an_image_and_a_test_command(benchmark_file):
    need("docker")
    tasks = agentgym.make("SWE-v0", data=benchmark_file(LITE)).tasks
    assert len({official.image(task) for task in tasks}) == 300
    assert (
        official.image(tasks.by_id("sympy__sympy-24152")) == "swebench/sweb.eval.x86_64.sympy_1776_sympy-24152:latest"
    )
    assert official.commands(tasks.by_id("pallets__flask-4992"))[1] == "pytest -rA tests/test_config.py"
    assert all(official.commands(task)[1] for task in tasks)


@pytest.mark.slow
@pytest.mark.parametrize("release", PROJECTS)
def test_real_instances_resolve_with_the_gold_patch_and_fail_with_none(release, benchmark_file, tmp_path):
    ids, needs = PROJECTS[release]
    data = [record for record in json.loads(benchmark_file(LITE).read_text()) if record["instance_id"] in ids]
    pip, name = [tmp_path / "venv/bin/pip", "--quiet"], release.partition("=")[0]
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    subprocess.run([*pip, "install", "setuptools==70.0.0", "wheel", *needs.split()], check=True)
    subprocess.run(
        [*pip, "download", "--no-deps", "--no-build-isolation", "--no-binary", name, "-d", tmp_path, release],
        check=True,
    )
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as tar:
        tar.extractall(tmp_path / "source", filter="data")
    options = {"data": data, "source": next((tmp_path / "source").iterdir()), "python": f"{tmp_path}/venv/bin/python"}
    for agent, reward in [("oracle", 1), (lambda *_: ToolCall("submit"), 0)]:
        assert [verdict(t.episodes[0]) for t in agentgym.collect("SWE-v0", agent, env_options=options)] == [reward] * 2
