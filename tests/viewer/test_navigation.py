"""Finding one's way in the page: links, filters, long trees and the keyboard."""

import json
import re
from dataclasses import replace
from urllib.parse import urlencode

import pytest

import agentgym
from agentgym.core.tree_files import tree_line
from tests.support.browser import expect, look_again
from tests.support.viewer_runs import plain_tree, talk_tree, write_run

pytestmark = pytest.mark.slow


@pytest.fixture
def two_runs(tmp_path):
    metrics = [{"step": 1, "reward": 0.0}, {"step": 2, "reward": 1.0}]
    write_run(tmp_path / "runs/first", [plain_tree("a", 1, "One-v0"), plain_tree("b", 2, "One-v0")], metrics)
    write_run(tmp_path / "runs/second", [plain_tree("c", 1, "One-v0")])
    return tmp_path / "runs"


def follow(page, run, task, step, repeat=0):
    episode = json.dumps([step, "train", "One-v0", task, repeat, 1], separators=(",", ":"))
    page.goto(f"{page.url.partition('#')[0]}#{urlencode({'run': run, 'episode': episode})}")


def test_a_second_link_and_back_open_their_episodes(show, two_runs):
    page = show(two_runs)
    transcript = page.locator("#transcript")
    expect(transcript).to_contain_text("Answer 0 to b")
    follow(page, "second", "c", 1)
    expect(transcript).to_contain_text("Answer 1 to c")
    page.go_back()
    expect(transcript).to_contain_text("Answer 0 to b")
    page.goto("about:blank")
    page.go_back()
    expect(transcript).to_contain_text("Answer 0 to b")
    assert not any(page.is_checked(box) for box in ("#all-metrics", "#raw", "#wide"))


def test_a_link_to_what_is_absent_opens_nothing_else(show, two_runs):
    page = show(two_runs)
    expect(page.locator(".leaf")).to_have_count(2)
    follow(page, "second", "a", 1)
    expect(page.locator("#tree")).to_contain_text("an episode that is not here")
    follow(page, "third", "a", 1)
    page.reload()
    expect(page.locator("#tree")).to_contain_text('"third", which is not here')
    expect(page.locator("#transcript")).to_be_empty()
    write_run(two_runs / "third", [plain_tree("a", 1, "One-v0")])
    look_again(page)
    expect(page.locator("#transcript")).to_contain_text("Answer 1 to a")


def test_a_wide_transcript_says_that_the_link_is_to_what_is_absent(show, two_runs):
    page = show(two_runs)
    expect(page.locator(".leaf")).to_have_count(2)
    page.check("#wide")
    follow(page, "third", "a", 1)
    expect(page.locator("#transcript")).to_be_empty()
    shown = page.locator("#transcript").evaluate("(element) => getComputedStyle(element, '::before').content")
    assert "which is not here" in shown


def test_filters_outlast_a_reload_and_a_change_of_run(show, two_runs):
    page = show(two_runs)
    expect(page.locator("#rows .row")).to_have_count(4)
    page.select_option("#outcome", "failure")
    page.fill("#step", "1")
    page.reload()
    expect(page.locator("#count")).to_contain_text("1 of 4 episodes")
    page.select_option("#run", "second")
    expect(page.locator("#transcript")).to_contain_text("Answer 1 to c")
    expect(page.locator("#count")).to_contain_text("1 of 2 episodes")
    page.fill("#task", "c")
    page.select_option("#run", "first")
    expect(page.locator("#tree")).to_contain_text("No episode of this run matches")


def test_a_saved_page_opens_where_it_was_saved_and_agrees_on_links(show, tmp_path):
    repeats = [replace(plain_tree(f"try {number}", 1, "One-v0"), task="a") for number in range(6)]
    served = show(write_run(tmp_path / "run", repeats))
    follow(served, "run", "a", 1, repeat=4)
    expect(served.locator("#transcript")).to_contain_text("Answer 1 to try 4")
    with served.expect_download() as download:
        served.click("#save")
    download.value.save_as(tmp_path / "saved.html")
    saved = show(tmp_path / "saved.html")
    expect(saved.locator("#transcript")).to_contain_text("Answer 1 to try 4")
    for repeat in range(6):
        follow(saved, "run", "a", 1, repeat)
        expect(saved.locator("#transcript")).to_contain_text(f"Answer 1 to try {repeat}")


def test_a_resume_leaves_the_reader_in_the_open_episode(show, two_runs):
    page = show(two_runs / "first")
    expect(page.locator("#transcript")).to_contain_text("Answer 0 to b")
    file = two_runs / "first/trees/000002-train.jsonl"
    file.unlink()
    look_again(page)
    expect(page.locator("#rows .row")).to_have_count(2)
    expect(page.locator("#tree-title")).to_contain_text("task b")
    file.write_text(tree_line(replace(plain_tree("b again", 2, "One-v0"), task="b")))
    look_again(page)
    expect(page.locator("#transcript")).to_contain_text("Answer 0 to b again")


def test_the_keyboard_chooses_a_point_of_a_curve(show, two_runs):
    page = show(two_runs)
    expect(page.locator("#tree-title")).to_contain_text("step 2")
    for key, step in [("Home", 1), ("ArrowRight", 2), ("ArrowLeft", 1)]:
        page.locator("figure svg").press(key)
        expect(page.locator("#tree-title")).to_contain_text(f"step {step}")


def test_the_keyboard_goes_on_from_a_step_that_the_curve_lacks(show, tmp_path):
    metrics = [{"step": step, "eval/success_rate": 0.5} for step in (0, 4, 8)]
    page = show(write_run(tmp_path / "run", [plain_tree("a")], metrics))
    expect(page.locator(".leaf")).to_have_count(2)
    for key, step in [("ArrowRight", "8"), ("ArrowLeft", "4")]:
        page.fill("#step", "5")
        page.locator("figure svg").press(key)
        expect(page.locator("#step")).to_have_value(step)


def test_the_tree_leaves_the_shortcut_for_forward_to_the_browser(show, two_runs):
    page = show(two_runs)
    expect(page.locator(".box.reading")).to_have_text("prompt")
    page.press("#tree", "Alt+ArrowRight")
    expect(page.locator(".box.reading")).to_have_text("prompt")


def test_a_tree_of_five_turns_shows_what_tells_its_calls_apart(show, tmp_path):
    calls = [f"lookup({name})" for name in ("Ada", "Bob", "Cleo", "Dan", "Eve")]
    page = show(write_run(tmp_path / "run", [talk_tree(calls)]))
    expect(page.locator(".box text")).to_have_text(["prompt", *calls])


def test_results_are_grouped_by_environment(show, tmp_path):
    for name in ("first", "second"):
        summary = {"format": 1, "results": [{"env": "One-v0"}, {"env": "Two-v0"}]}
        (write_run(tmp_path / name) / "summary.json").write_text(json.dumps(summary))
    expect(show(tmp_path).locator("#results td:first-child")).to_have_text(["One-v0", "One-v0", "Two-v0", "Two-v0"])


def test_a_long_tree_can_be_read_turn_by_turn(show, tmp_path):
    options = {"limit": 1, "samples": 32, "env_options": {"difficulty": 5}, "progress": False}
    agentgym.evaluate("Household-v0", "random", out=tmp_path / "run", **options)
    page = show(tmp_path / "run")
    expect(page.locator(".leaf")).to_have_count(32)
    labels = page.locator(".box text").all_text_contents()
    assert len(labels) > 1000
    assert all(labels)

    tree = page.locator("#tree")
    read = page.locator("#transcript .reading")
    for key in ["End"] + ["ArrowLeft"] * 10 + ["ArrowDown"] * 25:
        tree.press(key)
    expect(page.locator('#rows [aria-selected="true"]')).to_have_count(1)
    assert page.url.endswith("%2C25%5D")
    expect(read).to_contain_text(re.compile("^Turn 40"))
    for mark in (read, page.locator(".box.reading"), page.get_by_text("turn 40", exact=True)):
        expect(mark.first).to_be_in_viewport()

    page.locator("#transcript").evaluate("(element) => (element.scrollTop = 0)")
    expect(page.locator(".box.reading")).to_have_text("prompt")


def test_long_output_scrolls_with_the_transcript_which_can_be_widened(show, tmp_path):
    tasks = [{"prompt": "\n".join(f"-rw-r--r-- 1 user user 4096 file_{number}.txt" for number in range(99))}]
    trees = agentgym.collect(lambda: agentgym.ToolEnv(data=tasks, reward=lambda answer, task: 0), lambda *_: "Done.")
    page = show(write_run(tmp_path / "run", trees))
    text = page.locator("#transcript .text", has_text="file_98")
    assert text.evaluate("(element) => element.scrollHeight <= element.clientHeight")
    page.check("#wide")
    assert text.bounding_box()["width"] > 900
