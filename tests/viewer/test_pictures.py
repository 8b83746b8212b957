"""Pictures in the viewer and in the saved page."""

import hashlib
import json
import random

import httpx
import pytest

import agentgym
from agentgym.viewer.page import page, saved_page
from agentgym.viewer.runs import Runs
from tests.support.browser import expect
from tests.support.picture_files import BLUE, RED, data_url, encoded, picture
from tests.support.viewer_runs import picture_tree, write_run


def name_of(data):
    return f"{hashlib.sha256(data).hexdigest()}.png"


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path / "run", [picture_tree("a", RED, BLUE), picture_tree("b", BLUE, RED)])


def test_only_a_picture_of_the_runs_own_folder_is_served(run, tmp_path):
    green = picture("green")
    (tmp_path / name_of(green)).write_bytes(green)
    (run / "images" / "private.png").write_bytes(green)
    (run / "images" / name_of(BLUE)).write_bytes(green)
    with agentgym.view(run, browser=False, wait=False, token="secret") as viewer:

        def get(name, token="secret"):
            query = {"run": "run", "name": name, "token": token}
            return httpx.get(viewer.url.partition("?")[0] + "api/image", params=query)

        reply = get(name_of(RED))
        assert (reply.content, reply.headers["content-type"]) == (RED, "image/png")
        assert get(name_of(RED), "wrong").status_code == 401
        assert get(name_of(BLUE)).status_code == 422
        for name in ("", "private.png", "../config.json", name_of(green), f"../../{name_of(green)}"):
            assert get(name).status_code == 404


@pytest.mark.parametrize("path", ["", "trees/000001-train.jsonl"])
def test_a_tree_with_pictures_is_listed_opened_and_searched(run, path):
    file = run / "trees" / "000001-train.jsonl"
    file.write_text("".join(json.dumps(json.loads(line)) + "\n" for line in file.read_text().splitlines()))
    [shown] = Runs([run / path]).all()
    listing = shown.episodes_since()  # the lines are spaced now, so skimming reads them whole
    assert (len(listing["items"]), listing["problems"]) == (2, [])
    assert shown.tree(shown.entry(listing["epoch"], 0))["images"] == [name_of(RED), name_of(BLUE)]
    assert shown.search(listing["epoch"], 0, "seen") == [[0], [0]]


def test_a_saved_page_holds_each_picture_once(run):
    html = saved_page(Runs([run]).all()).html.decode()
    assert (html.count(encoded(RED)), html.count(encoded(BLUE))) == (1, 1)


def test_a_missing_picture_is_named_without_the_runs_path(run):
    (run / "images" / name_of(RED)).unlink()
    html = saved_page(Runs([run]).all()).html.decode()
    assert f"{name_of(RED)} is missing" in html
    assert str(run) not in html


@pytest.mark.parametrize(("room", "trees", "pictures"), [(300_000, 2, 2), (100_000, 4, 0)])
def test_pictures_count_towards_a_saved_pages_size(tmp_path, room, trees, pictures):
    large = [RED + random.Random(seed).randbytes(90_000) for seed in range(4)]  # each has 120 kB as base64
    folder = write_run(tmp_path, [picture_tree(number, data, data) for number, data in enumerate(large)])
    saved = saved_page(Runs([folder]).all(), len(page()) + room)
    assert len(saved.html) <= len(page()) + room
    assert (saved.trees, saved.html.count(b"data:image/png"), saved.lacks_pictures) == (trees, pictures, not pictures)


@pytest.mark.slow
@pytest.mark.parametrize("saved", [False, True], ids=["live", "saved"])
def test_pictures_stand_at_their_places_and_can_be_enlarged(show, run, tmp_path, saved):
    agentgym.view(run, save=tmp_path / "run.html")
    shown = show(tmp_path / "run.html") if saved else show(run, token="secret")
    images = shown.locator("#transcript img")
    expect(images.nth(0)).to_have_attribute("src", data_url(RED))
    expect(images.nth(1)).to_have_attribute("src", data_url(BLUE))
    expect(images.nth(1)).to_have_js_property("naturalWidth", 40)
    around = "(image) => ['previousSibling', 'nextSibling'].map((side) => image.closest('.picture')[side].data)"
    assert images.nth(0).evaluate(around) == ["🙂 Before.", "After."]
    assert images.nth(1).evaluate(around) == ["Seen: ", "."]
    expect(shown.locator("#transcript")).not_to_contain_text("a note")
    images.nth(1).click()
    enlarged = shown.locator("#enlarged img")
    expect(enlarged).to_have_attribute("src", data_url(BLUE))
    assert enlarged.bounding_box()["width"] > 800
    shown.keyboard.press("Escape")
    expect(enlarged).to_be_hidden()


@pytest.mark.slow
def test_raw_text_counts_the_placeholders_and_the_ending_has_a_label(show, run):
    shown = show(run)
    expect(shown.locator("#verdict")).to_contain_text("(image limit)")
    expect(shown.locator("#outcome")).to_contain_text("image limit")
    expect(shown.locator("#rows")).to_contain_text("image limit")
    shown.locator("#raw").check()
    expect(shown.locator("#transcript")).to_contain_text("Before.<start><image> × 64<end>After.")  # noqa: RUF001
    expect(shown.locator("#transcript img")).to_have_count(2)


@pytest.mark.slow
def test_the_page_says_when_the_agent_read_a_note_instead(show, tmp_path):
    shown = show(write_run(tmp_path, [picture_tree("a", RED, BLUE, tokens=(1, 2))]))
    expect(shown.locator(".picture").nth(1)).to_contain_text("cannot see, and read: [a note]")
