"""What MiniWoB-v0 settles before it starts a browser."""

import json
import os
import sys

import pytest

import agentgym
from agentgym import ConfigError
from agentgym.base.errors import ForkError
from agentgym.envs.miniwob import tasks
from agentgym.envs.miniwob.browser import chromium_flags

pytest.importorskip("miniwob", reason="needs the miniwob extra")


@pytest.fixture(autouse=True)
def programs_that_are_never_run(monkeypatch):
    monkeypatch.setenv("MINIWOB_CHROME_BINARY", sys.executable)
    monkeypatch.setenv("MINIWOB_CHROMEDRIVER", sys.executable)


def test_a_task_names_its_page_and_seed_and_the_splits_share_no_seed():
    all_tasks = agentgym.make("MiniWoB-v0", pages="click-button, enter-text").tasks
    assert [task.id for task in all_tasks[:3]] == ["click-button/0", "enter-text/0", "click-button/1"]
    assert {task["seed"] for task in all_tasks.split("train")} == set(range(1000))
    assert {task["seed"] for task in all_tasks.split("heldout")} == set(range(1000, 1100))


def test_every_page_but_the_three_flight_sites_has_a_file():
    assert sum(file.is_file() for file in tasks.page_files().values()) == 128 - 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pages": "clik-button"}, 'Did you mean "click-button"'),
        ({"pages": []}, "Give names"),
        ({"pages": "flight.AA"}, "flight site"),
        ({"observation": "images"}, 'Did you mean "image"'),
        ({"threshold": 0}, "threshold"),
        ({"browsers": 0}, "browsers"),
        ({"heldout": 0.5}, "its own tasks"),
        ({"isolation": "process"}, "Leave isolation out"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        agentgym.make("MiniWoB-v0", **options)


@pytest.mark.parametrize("variable", ["MINIWOB_CHROME_BINARY", "MINIWOB_CHROMEDRIVER"])
def test_a_missing_program_is_named_with_the_remedy(variable, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv(variable, str(tmp_path / "absent"))
    with pytest.raises(ConfigError, match=f"{variable} is .*not a program"):
        agentgym.make("MiniWoB-v0")
    monkeypatch.delenv(variable)
    with pytest.raises(ConfigError, match=f"apt install chromium chromium-driver.*{variable}"):
        agentgym.make("MiniWoB-v0")


@pytest.mark.parametrize(("user", "unprotected"), [(0, True), (1000, False)])
def test_only_root_runs_chromium_without_its_sandbox(user, unprotected, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: user)
    assert ("--no-sandbox" in chromium_flags()) == unprotected


def test_a_tree_sampler_is_refused_on_a_page_that_is_not_exact_for_its_observation(monkeypatch, tmp_path):
    measured = tmp_path / "exact.json"
    measured.write_text(json.dumps({"text": ["click-button", "enter-text"], "image": ["click-button"]}))
    monkeypatch.setattr(tasks, "EXACT_PAGES_FILE", measured)
    pages = "click-button,enter-text"
    assert agentgym.make("MiniWoB-v0", pages=pages).replayable
    assert agentgym.make("MiniWoB-v0", pages="click-button", observation="both").replayable
    for observation in ("image", "both"):
        options = {"pages": pages, "observation": observation}
        with pytest.raises(ForkError, match=r"byte for byte: enter-text\."):
            agentgym.collect("MiniWoB-v0", "random", limit=1, sampler="tree", env_options=options)
