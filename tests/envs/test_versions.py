"""Naming an environment that has several versions, and options that cannot take effect."""

import warnings

import gymnasium
import pytest

import agentgym
from agentgym import ConfigError


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("GuessNumber", "GuessNumber-v1"),
        ("GuessNumber-v7", "GuessNumber-v1"),
        ("GuesNumber-v0", "GuessNumber-v0"),
        ("GuesNumber-v1", "GuessNumber-v1"),
        ("Sokoban-v1", "Sokoban-v0"),
        ("Tills", "Tills-v10"),
    ],
)
def test_a_wrong_id_is_never_guessed_at_and_the_newest_version_is_suggested(written, meant):
    for version in (10, 9):
        agentgym.register(f"Tills-v{version}", agentgym.ToolEnv)
    with pytest.raises(ConfigError, match=f'Did you mean "{meant}"'):
        agentgym.make(written)


def test_old_versions_do_not_crowd_ones_own_environment_out_of_the_choices():
    agentgym.register("Tills-v0", agentgym.ToolEnv)
    with pytest.raises(ConfigError, match=r"Choose from: Tills-v0, .*Lookup-v1") as raised:
        agentgym.make("qqqq")
    assert "Lookup-v0" not in str(raised.value)


def test_the_list_points_from_an_old_version_to_the_newest(cli):
    lines = [" ".join(line.split()) for line in cli("list")[1].splitlines()]
    assert {"Lookup-v0 (newest version: Lookup-v1)", "Lookup-v1", "Sokoban-v0"} <= set(lines)


@pytest.mark.filterwarnings("ignore:.*(out of date|latest versioned)")
@pytest.mark.parametrize(("id", "earned"), [("GuessNumber-v0", 1), ("GuessNumber-v1", 1.2), ("GuessNumber", 1.2)])
def test_gymnasium_makes_the_version_that_is_named_or_else_the_newest(id, earned):
    env = gymnasium.make(f"agentgym/{id}")
    env.reset(seed=0, options={"task": "6"})
    assert env.step("7")[1] == pytest.approx(earned)


@pytest.mark.parametrize(
    ("id", "options", "earned"),
    [
        ("Mix-v0", {}, 1),
        ("Mix-v1", {}, 1.2),
        ("Mix-v0", {"parts": "GuessNumber-v1"}, 1.2),
        ("Mix-v1", {"parts.GuessNumber": "GuessNumber-v0", "parts.new": "GuessNumber-v1"}, 1),
    ],
)
def test_a_mix_plays_the_versions_that_it_names(id, options, earned):
    env = agentgym.make(id, **options)
    env.reset(seed=0, options={"task": "GuessNumber/6"})
    assert env.step("7")[1] == pytest.approx(earned)


@pytest.mark.parametrize("version", [0, 1])
@pytest.mark.parametrize(
    ("name", "option", "default", "at_level_3"), [("GuessNumber", "high", 20, 100), ("Lookup", "hops", 2, 3)]
)
def test_an_option_beside_difficulty_must_agree_with_it_even_at_its_default(name, option, default, at_level_3, version):
    def tasks(**options):
        return [dict(task) for task in agentgym.make(f"{name}-v{version}", **options).tasks]

    with pytest.raises(ConfigError, match=f"difficulty=3 means {option}={at_level_3}, but {option}={default}"):
        tasks(difficulty=3, **{option: default})
    assert tasks(difficulty=3) == tasks(difficulty=3, **{option: at_level_3}) == tasks(**{option: at_level_3})
    assert tasks() == tasks(difficulty=2, **{option: default}) != tasks(difficulty=3)


@pytest.mark.parametrize(
    ("id", "option", "value"),
    [
        ("Lookup-v1", "prompt_field", "question"),
        ("Search-v0", "server_timeout", 60.0),
        ("Search-v1", "server_timeout", 5),
        ("SWE-v0", "heldout", 0.5),
        ("Terminal-v0", "heldout", 0.0),
        ("Terminal-v0", "keep_processes", True),
    ],
)
def test_an_option_that_cannot_take_effect_is_named_in_a_warning(id, option, value, request):
    if id in ("SWE-v0", "Terminal-v0"):
        request.getfixturevalue("sandboxed")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*has no effect")
        agentgym.make(id).close()
    with pytest.warns(UserWarning, match=f"{option} has no effect"):
        agentgym.make(id, **{option: value}).close()


def test_a_time_limit_for_tests_that_are_not_run_is_named_in_a_warning(sandboxed):
    with pytest.warns(UserWarning, match='grade_time_limit has no effect without grading="tests"'):
        agentgym.make("SWE-v0", grading="similarity", grade_time_limit=1800.0).close()
