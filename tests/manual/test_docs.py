"""Runs the code of each page from top to bottom, and checks its links."""

import gzip
import importlib
import io
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

import agentgym
from tests.support.paths import ROOT

DOCS = ROOT / "docs"
MARKS = {
    "environments": pytest.mark.slow,
    "inspect": pytest.mark.slow,
    "interop": pytest.mark.slow,
    "own-agent": pytest.mark.slow,
    "sandboxes": pytest.mark.slow,
    "verifiers": pytest.mark.verifiers,
}
every_page = pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=MARKS.get(page.stem, ())) for page in (ROOT / "README.md", *sorted(DOCS.rglob("*.md")))],
    ids=lambda page: page.relative_to(ROOT).as_posix().removeprefix("docs/"),
)


@pytest.fixture
def quick_training(monkeypatch, tiny_model):
    module = importlib.import_module("agentgym.trainers.train")
    load = module.load_for_run
    small = {"model": tiny_model, "steps": 1, "tasks_per_step": 1, "eval.tasks": 1}
    monkeypatch.setattr(module, "load_for_run", lambda source, changes, run: load(source, [*changes, small], run))


@every_page
def test_the_code_runs(page, tmp_path, monkeypatch, cli, quick_training, tiny_model, request, caplog):
    if page.stem in ("README", "coding", "sandboxes"):
        request.getfixturevalue("sandboxed")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("AGENTGYM_DATA", raising=False)  # it would hold a second file of the same name
    shutil.copytree(ROOT / "envs", "envs")
    Path("gsm8k").mkdir()
    Path("gsm8k/test.jsonl").write_text('{"question": "1 + 1?", "answer": "#### 2"}\n')
    problem = {
        "prompt": "def f():\n    pass\n",
        "entry_point": "f",
        "canonical_solution": "    return 1",
        "test": "check = bool",
    }
    Path("HumanEval.jsonl.gz").write_bytes(gzip.compress(json.dumps(problem).encode()))
    built_in = agentgym.list_envs()
    namespace = {}
    for language, file, code in re.findall(
        r"^```(\w+)(?: file=(\S+))?[^\n]*\n(.*?)^```", page.read_text(), re.M | re.S
    ):
        if file:
            Path(file).write_text(code)
        elif language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        elif language == "bash":
            for line in code.splitlines():
                program, *arguments = shlex.split(re.sub(r"HuggingFaceTB/\S+", tiny_model, line), comments=True)
                monkeypatch.setattr("sys.stdin", io.StringIO("7\n"))
                status, printed, error = cli(*arguments)
                assert (program, status) == ("agentgym", 0), printed + error
                assert "left out" not in printed
                assert "earlier quickstart" not in error + caplog.text
        elif language == "text" and code.startswith("passed "):  # the report of the check that was just run
            assert code == printed
        elif language not in ("exchange", "text"):  # set-up, benchmarks, and commands on large downloads
            assert language == "sh"
            for target in re.findall(r"^make (\S+)", code, re.M):
                assert f"\n{target}:" in (ROOT / "Makefile").read_text()
    registered = [env["id"] for env in agentgym.list_envs() if env not in built_in]
    for env in {*registered, *unregistered_envs(namespace)}:
        report = agentgym.check(env, episodes=1, strict=True)
        assert report, f"{env}\n{report}"


def unregistered_envs(namespace):
    classes = [value for value in namespace.values() if isinstance(value, type) and issubclass(value, agentgym.Env)]
    return [cls for cls in classes if not cls.__module__.startswith("agentgym")]


@pytest.mark.slow
@every_page
def test_links_lead_somewhere(page, request):
    """An anchor is looked for in the page that MkDocs builds, so generated headings count."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = (page.parent / path).resolve() if path else page
        assert target.exists()
        if page.is_relative_to(DOCS):
            assert target.is_relative_to(DOCS), "the built manual cannot link to a file outside docs/"
        if anchor:
            built = request.getfixturevalue("site") / target.relative_to(DOCS).with_suffix(".html")
            assert anchor in re.findall(r' id="(.*?)"', built.read_text()), path
