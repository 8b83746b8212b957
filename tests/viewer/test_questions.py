"""What the page answers about a run: searches, comparisons, findings, blame, seeds and progress."""

import json
import re

import pytest

import agentgym
from tests.support.browser import expect, look_again
from tests.support.viewer_runs import plain_tree, talk_tree, write_run

pytestmark = pytest.mark.slow


def door():
    def knock() -> str:
        """Knock."""
        return "Nobody is Home."

    tasks = [{"prompt": word} for word in ("knock", "ring", "wait")]
    return agentgym.ToolEnv([knock], tasks, lambda answer, task: 0, heldout=0.0, max_turns=5)


def obedient(messages, tools):
    word = next(message.content for message in messages if message.role == "user")
    return "Done." if word == "wait" else agentgym.ToolCall(word)


@pytest.fixture(params=["served", "saved"])
def doors(request, show, tmp_path):
    agentgym.evaluate(door, obedient, samples=2, out=tmp_path / "run", progress=False)
    agentgym.view(tmp_path / "run", save=tmp_path / "saved.html")
    return show(tmp_path / ("run" if request.param == "served" else "saved.html"))


def test_transcripts_are_searched_by_phrase_tool_and_kind_of_error(doors):
    for phrase, task in [("is home", 0), ("error:unknown_tool", 1), ("tool: knock", 0), ("done.", 2), ("error:", 1)]:
        doors.fill("#phrase", phrase)
        expect(doors.locator("#tree-title")).to_contain_text(f"task {task}")
        expect(doors.locator("#rows .row")).to_have_count(2)
    doors.fill("#phrase", "tool:kno")
    expect(doors.locator("#count")).to_have_text("0 of 6 episodes")


@pytest.mark.parametrize("opened", ["run", "saved.html"])
def test_a_call_is_found_as_the_transcript_shows_it(show, tmp_path, opened):
    def agent(messages, tools):
        return agentgym.ToolCall("knock", {"at": messages[-1].content[:4], "loudly": True})

    agentgym.evaluate(door, agent, out=tmp_path / "run", progress=False)
    agentgym.view(tmp_path / "run", save=tmp_path / "saved.html")
    page = show(tmp_path / opened)
    page.fill("#task", "1")
    expect(page.locator("#tree-title")).to_contain_text("task 1")
    call = page.locator(".assistant .text").first.inner_text()
    page.click("#clear")
    page.fill("#phrase", call)
    expect(page.locator("#count")).to_contain_text("1 of 3 episodes")


def test_a_search_opens_the_turn_that_matches(show, tmp_path):
    page = show(write_run(tmp_path / "run", [talk_tree([f"Line {number}." for number in range(1, 41)])]))
    expect(page.locator(".leaf")).to_have_count(1)
    page.fill("#phrase", "line 30.")
    expect(page.locator("#transcript .reading")).to_contain_text("Line 30.")
    expect(page.locator("#transcript .reading")).to_be_in_viewport()


def test_a_finding_leads_to_its_episode(doors):
    expect(doors.locator(".leaf")).to_have_count(2)
    doors.click("#explain")
    finding = doors.locator("#findings p", has_text="malformed_calls")
    expect(finding).to_contain_text("10 of 22 replies")
    finding.locator("button").first.click()
    expect(doors.locator("#tree-title")).to_contain_text("task 1")
    doors.click("#explain")
    expect(doors.locator("#findings")).to_be_empty()


def test_a_pinned_transcript_stays_beside_the_same_task_of_another_run(show, tmp_path):
    write_run(tmp_path / "first", [plain_tree("a", 1, outcomes=(False,))])
    write_run(tmp_path / "second", [plain_tree("a", 1, outcomes=(True,)), plain_tree("b", 2)])
    page = show(tmp_path)
    expect(page.locator("#verdict")).to_contain_text("failure")
    page.click("#pin")
    page.select_option("#run", "second")
    expect(page.locator("#count")).to_contain_text("1 of 3 episodes")
    expect(page.locator("#verdict")).to_contain_text("success")
    expect(page.locator("#pinned")).to_contain_text(re.compile("first.*failure.*Answer 0 to a", re.S))
    assert page.locator("#pinned").bounding_box()["y"] == page.locator("#path").bounding_box()["y"]


def test_pinning_lists_that_task_alone(show, tmp_path):
    others = [plain_tree("10", 1), plain_tree("1", 1, "Other-v0")]
    page = show(write_run(tmp_path / "run", [plain_tree("1", 2), plain_tree("1", 1), *others]))
    expect(page.locator("#tree-title")).to_contain_text("step 2")
    page.click("#pin")
    expect(page.locator("#count")).to_contain_text("4 of 8 episodes")


def test_the_curve_of_blame_opens_the_turn_that_lost(show, tmp_path):
    agentgym.evaluate("Sokoban-v0", "random", limit=3, out=tmp_path / "run", progress=False)
    found = agentgym.blame(tmp_path / "run", None, "oracle", samples=4, out=tmp_path / "why", progress=False)
    blame = found["failures"][-1]
    page = show(tmp_path / "why")
    expect(page.locator("#blame")).to_contain_text("Lost at turn")
    page.fill("#task", blame["task"])
    expect(page.locator("#blame")).to_contain_text(f"Lost at turn {blame['turn']}.")
    expect(page.locator(".chance")).to_have_count(sum(entry["samples"] > 0 for entry in blame["values"]))
    page.locator(".decisive circle").click()
    expect(page.locator("#transcript .reading b").first).to_have_text(f"Turn {blame['turn']}")


def test_seeds_become_a_mean_with_a_band(show, tmp_path):
    for name, seed, steps, reward in [("a", 0, 2, 0.25), ("b", 1, 2, 0.75), ("other", 0, 9, 0.0)]:
        metrics = [{"step": step, "reward": reward} for step in (1, 2)]
        write_run(tmp_path / name, [], metrics, {"recipe": {"seed": seed, "steps": steps}})
    page = show(tmp_path)
    expect(page.locator(".curve")).to_have_count(3)
    page.check("#group-seeds")
    expect(page.locator(".curve")).to_have_count(2)
    expect(page.locator(".band")).to_have_count(1)
    page.locator("figure svg").hover()
    expect(page.locator("#tip")).to_contain_text(re.compile(r"a, mean of 2 seeds\s+0\.5"))


def test_smoothing_keeps_the_mean_inside_its_band(show, tmp_path):
    for seed in (0, 1):
        metrics = [{"step": step, "reward": seed + 10.0 * (step == 3)} for step in (1, 2, 3)]
        write_run(tmp_path / f"seed-{seed}", [], metrics, {"recipe": {"seed": seed}})
    page = show(tmp_path)
    page.check("#group-seeds")
    page.fill("#smoothing", "0.9")
    expect(page.locator(".curve.faint")).to_have_count(1)
    is_inside = """(band) => [...document.querySelectorAll("figure circle")].map((dot) =>
        band.isPointInFill(new DOMPoint(dot.cx.baseVal.value - 1, dot.cy.baseVal.value)))"""
    assert page.locator(".band").evaluate(is_inside)[1:] == [True, True]


def test_a_curve_has_at_least_two_levels_to_read_it_by(show, tmp_path):
    page = show(write_run(tmp_path / "run", [], [{"step": 1, "reward": 0.15}, {"step": 2, "reward": 0.88}]))
    expect(page.locator(".curve")).to_have_count(1)
    assert page.locator("figure .grid").count() >= 2


def test_progress_does_not_disturb_the_choice_of_runs(show, tmp_path):
    run = write_run(tmp_path / "run", [plain_tree("a")])
    (run / "progress.json").write_text('{"total": 3}')
    (run / "episodes.jsonl").write_text("{}\n")
    page = show(run)
    page.focus("#runs input")
    option = page.locator("#run option").element_handle()
    (run / "episodes.jsonl").write_text("{}\n{}\n")
    look_again(page)
    expect(page.locator("#runs")).to_contain_text("2 of 3 episodes")
    expect(page.locator("#runs input")).to_be_focused()
    assert option.evaluate("(option) => option.isConnected")  # or an open menu would close


def test_an_unfinished_evaluation_shows_its_progress(show, tmp_path):
    is_broken = True

    async def agent(messages, tools):
        if is_broken and messages[-1].content == "wait":
            raise agentgym.ConfigError("Stop here.")
        return "Done."

    options = {"out": tmp_path / "run", "progress": False, "concurrency": 1, "resume": True}
    with pytest.raises(agentgym.ConfigError, match="Stop here"):
        agentgym.evaluate(door, agent, **options)
    page = show(tmp_path / "run")
    expect(page.locator("#runs")).to_contain_text("2 of 3 episodes")
    is_broken = False
    agentgym.evaluate(door, agent, **options)
    expect(page.locator("#runs")).not_to_contain_text("episodes")
    assert json.loads((tmp_path / "run/summary.json").read_text())["results"][0]["episodes"] == 3


def test_a_notebook_shows_the_page_in_a_frame(show, tmp_path):
    with agentgym.view(write_run(tmp_path / "run", [plain_tree("a")]), wait=False, browser=False) as viewer:
        (tmp_path / "notebook.html").write_text(viewer._repr_html_(), encoding="utf-8")
    page = show(tmp_path / "notebook.html")
    page.set_viewport_size({"width": 1000, "height": 900})
    frame = page.frame_locator("iframe")
    frame.locator(".leaf").last.click()
    expect(frame.locator("#transcript")).to_contain_text("Answer 1 to a")
    expect(frame.locator("#transcript")).to_be_in_viewport(ratio=0.7)
