"""The catalogue covers the registry, and each exchange in it is what the environment really says."""

import json
import os
import re
from contextlib import closing
from pathlib import Path

import pytest

import agentgym
from agentgym.base.options import parse_assignments
from agentgym.gym.registry import newest_version
from tests.support.paths import ROOT

PAGE = (ROOT / "docs/catalogue.md").read_text(encoding="utf-8")
# One that needs a task runs the user's own code, and has a page of its own.
NEEDS = {env["id"]: env["needs"] for env in agentgym.list_envs() if "task" not in env["needs"]}
NEWEST = [id for id in NEEDS if id == newest_version(id)]
MARKS = {"ALFWorld-v0": pytest.mark.alfworld, "MiniWoB-v0": pytest.mark.slow, "ScienceWorld-v0": pytest.mark.slow}


def exchanges():
    """A test case for each `exchange` block: the environment's id, the options after it, and the block's text."""
    cases = []
    for id, words, exchange in re.findall(r"^```exchange (\S+)(.*?)\n(.*?)^```$", PAGE, re.M | re.S):
        marks = MARKS.get(id, ())
        cases.append(pytest.param(id, words, exchange, id=id, marks=marks))
    return cases


def without_trailing_spaces(text):
    return re.sub(r" +$", "", text, flags=re.M).strip()


def shows(shown, observation):
    """Whether the page's text matches an observation. A `...` that stands alone matches any text."""
    pieces = re.split(r"\s*(?<!\S)\.\.\.(?!\S)\s*", without_trailing_spaces(shown))
    pattern = ".*".join(map(re.escape, pieces))
    return bool(re.fullmatch(pattern, without_trailing_spaces(observation), re.S))


def action_of(line):
    call = re.fullmatch(r"(\w+)\((\{.*\})\)", line)
    return agentgym.ToolCall(call[1], json.loads(call[2])) if call else line.replace("\\n", "\n")


def test_an_exchange_must_match_except_where_it_leaves_text_out():
    assert shows("a ... d\n...\n", "a b\nc d")
    assert not any(shows(shown, "a b c") for shown in ("a", "", "... b", "a...", "a ... d"))


@pytest.mark.parametrize("id", NEWEST)
def test_every_environment_is_in_the_index_and_has_a_section_with_an_exchange(id):
    assert f"| [`{id}`](#{id.lower()}) |" in PAGE
    [section] = re.findall(rf"^## {id}\n(.*?)(?=^## |\Z)", PAGE, re.M | re.S)
    assert f"```exchange {id} " in section


def test_every_earlier_version_says_how_it_differs():
    assert set(re.findall(r"^\| `(\w+-v\d+)` \|", PAGE, re.M)) == NEEDS.keys() - NEWEST


@pytest.mark.parametrize(("id", "words", "exchange"), exchanges())
def test_the_exchange_is_real(id, words, exchange, request, benchmark_file):
    options = parse_assignments(words.split())
    seed = options.pop("seed")
    task = options.pop("task", None)
    if "sandbox" in NEEDS[id]:
        request.getfixturevalue("sandboxed")
    if "chromium" in NEEDS[id]:
        request.getfixturevalue("chromium")
    if "java" in NEEDS[id]:
        request.getfixturevalue("java")
    if "data" in options:
        folder = Path(os.environ.get("AGENTGYM_DATA", "data"), options["data"])
        options["data"] = folder if folder.is_dir() else benchmark_file(options["data"])
    first, *rest = re.split(r"^>>> (.*)\n", exchange, flags=re.M)
    with closing(agentgym.make(id, **options)) as env:
        observation, _ = env.reset(seed=seed, options={"task": task})
        assert shows(first, observation), observation
        for line, shown in zip(rest[::2], rest[1::2], strict=True):
            observation, *_ = env.step(action_of(line))
            assert shows(shown, observation), observation
