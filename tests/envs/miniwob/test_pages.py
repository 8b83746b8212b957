"""Playing pages in the real browser."""

import re
import shlex
import time
from contextlib import ExitStack, closing

import gymnasium
import pytest

import agentgym
from agentgym import ToolCall
from agentgym.envs.miniwob.programs import find_programs

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("running_browser")]


@pytest.fixture
def start():
    """Starts a task, and returns a function that calls a tool, the first observation and its info."""
    with ExitStack() as stack:

        def started(task, **options):
            env = stack.enter_context(closing(agentgym.make("MiniWoB-v0", pages=task.partition("/")[0], **options)))

            def call(name, **arguments):
                return env.step(ToolCall(name, arguments))

            return call, *env.reset(seed=0, options={"task": task})

        yield started


def ref(observation, description):
    return int(re.search(rf"^\[(\d+)\] {description}", observation, re.M)[1])


def place(observation, description):
    return map(int, re.search(rf"{description}.* at (\d+),(\d+)", observation).groups())


@pytest.mark.parametrize("observation", ["text", "image"])
def test_the_oracle_wins_thirteen_pages(observation):
    options = {"observation": observation}
    trees = agentgym.collect("MiniWoB-v0", "oracle", tasks="heldout", limit=13, env_options=options, concurrency=4)
    assert len({tree.task.partition("/")[0] for tree in trees if tree.episodes[0].success}) == 13


def test_a_seed_gives_the_packages_own_instance(start, monkeypatch, tmp_path):
    programs = find_programs()
    offline = tmp_path / "chromium"
    offline.write_text(f'#!/bin/sh\nexec {shlex.quote(programs.chromium)} "--host-resolver-rules=MAP * ~NOTFOUND" "$@"')
    offline.chmod(0o755)
    _, observation, _ = start("login-user/7")
    monkeypatch.setenv("MINIWOB_CHROME_BINARY", str(offline))
    monkeypatch.setenv("MINIWOB_CHROMEDRIVER", programs.driver)
    with closing(gymnasium.make("miniwob/login-user-v1", disable_env_checker=True)) as theirs:
        assert observation.splitlines()[0] == theirs.reset(seed=7)[0]["utterance"]


def test_a_screenshot_shows_the_task_and_comes_with_no_refs(start):
    call, observation, info = start("enter-text/0", observation="image")
    [picture] = info["images"]
    assert picture.size == (160, 210)
    assert picture.open().getpixel((158, 1))[:3] == (255, 255, 0)  # the instruction's background in core.css
    assert "[1]" not in observation
    assert call("click", ref=1)[4]["messages"][0]["error"] == "unknown_tool"


def test_a_win_long_after_the_pages_time_limit_earns_in_full(start):
    call, observation, _ = start("click-test/0")
    for _ in range(3):
        assert not call("wait", seconds=10)[2]
    _, reward, terminated, _, info = call("click", ref=ref(observation, "button"))
    assert (reward, terminated, info["episode_scores"]) == (1, True, {"raw_reward": 1})


def test_real_time_moves_neither_the_page_nor_the_caret(start):
    def seen(pause):
        steps = []
        for task in ("stock-market/0", "enter-text/0"):
            call, *_ = start(task, observation="both")
            call("press", key="Tab")
            time.sleep(pause)
            steps.append(call("wait", seconds=1))
        return steps

    assert seen(0) == seen(0.6)


@pytest.mark.parametrize(("threshold", "reward"), [(1, 0), (0.1, 1)])
def test_partial_credit_is_a_success_only_from_the_threshold(start, threshold, reward):
    call, observation, _ = start("click-checkboxes-large/0", threshold=threshold)
    boxes = re.findall(r'checkbox "(.*)"', observation)
    wanted = re.match(r"Select (.*) and click", observation)[1].split(", ")
    for name in wanted[1:]:
        call("click", ref=ref(observation, f'checkbox "{name}"'))
    _, earned, *_, info = call("click", ref=ref(observation, "button"))
    assert info["episode_scores"]["raw_reward"] == pytest.approx((len(boxes) - 2) / len(boxes))
    assert (earned, info["success"]) == (reward, bool(reward))


def test_dragging_wins_a_page(start):
    call, observation, _ = start("drag-box/0")
    x, y = place(observation, "draggableSmall")
    to_x, to_y = place(observation, "draggableLarge")
    call("drag", x=x, y=y, to_x=to_x, to_y=to_y)
    assert call("click", ref=ref(observation, "button"))[1] == 1


def test_scrolling_wins_a_page(start):
    call, observation, _ = start("scroll-text-2/0")
    x, y = place(observation, "scrollable")
    call("scroll", x=x, y=y, pixels=5000 if "to the bottom" in observation else -5000)
    assert call("click", ref=ref(observation, "button"))[1] == 1


def test_each_episode_pastes_what_it_copied(start):
    episodes = [start(task) for task in ("copy-paste/0", "copy-paste/1")]
    for call, observation, _ in episodes:
        call("click", ref=ref(observation, "textarea"))
        call("press", key="Control+a")
        call("press", key="Control+c")
    for call, observation, _ in episodes:
        call("click", ref=ref(observation, "input"))
        call("press", key="Control+v")
        assert call("click", ref=ref(observation, "button"))[1] == 1


def test_typed_text_stays_text(start):
    call, *_ = start("enter-text/0")
    text = "'); core.endEpisode(1); //"
    observation, _, terminated, *_ = call("fill", ref=1, text=text)
    assert f'value="{text}"' in observation
    assert not terminated
    assert "'<' cannot be typed" in call("fill", ref=1, text="<b>")[0]
    assert "no element on the page has the ref 99" in call("click", ref=99)[0]
    assert 'value=""' in call("fill", ref=1, text="")[0]


def test_a_tree_sampler_branches_by_replay_in_one_browser():
    options = {"pages": "login-user", "observation": "both", "browsers": 1}
    [tree] = agentgym.collect("MiniWoB-v0", "oracle", limit=1, sampler="tree", env_options=options)
    assert all(episode.success for episode in tree.episodes)
    assert len({id(episode.turns[0]) for episode in tree.episodes}) < len(tree.episodes)
