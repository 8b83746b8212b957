"""Pictures as data: what is accepted, how messages and tasks hold them, and how runs store them."""

import base64
import copy
import hashlib
import io
import json
import pickle
import shutil
import struct
import zlib

import PIL.Image
import pytest

import agentgym
from agentgym import ConfigError, Image, Message
from agentgym.core.digests import digest_fields
from agentgym.core.observations import bound
from agentgym.core.tree_files import tree_line
from tests.support.paths import FIXTURES


def square(colour, size=(8, 6), mode="RGB"):
    return PIL.Image.new(mode, size, colour)


def saved(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


RED = saved(square("red"))
BLUE = saved(square("blue"))
URL = "data:image/png;base64," + base64.b64encode(RED).decode()


def claiming(width, height):
    """A PNG whose header claims a size."""
    header = b"IHDR" + struct.pack(">II", width, height) + RED[24:29]
    return RED[:12] + header + struct.pack(">I", zlib.crc32(header)) + RED[33:]


def test_a_picture_is_its_bytes_and_survives_copying():
    image = Image(RED)
    assert (image, image.digest, image.size, image.url) == (RED, hashlib.sha256(RED).hexdigest(), (8, 6), URL)
    assert Image(square("red")) == Image(square("red")) != Image(square("blue"))
    for twin in (copy.deepcopy(image), copy.copy(image), pickle.loads(pickle.dumps(image))):
        assert (twin, twin.digest, type(twin)) == (image, image.digest, Image)


@pytest.mark.parametrize(
    ("picture", "colour"),
    [
        (square((0, 0, 0, 0), mode="RGBA"), (255, 255, 255)),
        (square((0, 255, 255, 0), mode="CMYK"), (255, 0, 0)),
        (square(32768, mode="I;16"), (128, 128, 128)),
        (square(1, mode="1"), (255, 255, 255)),
    ],
    ids=lambda value: getattr(value, "mode", ""),
)
def test_a_model_sees_what_a_person_would(picture, colour):
    assert Image(picture).open().getpixel((0, 0)) == colour


def test_a_photograph_is_turned_upright():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    photograph = saved(square("red"), "JPEG", exif=exif)
    assert Image(photograph).open().size == Image(PIL.Image.open(io.BytesIO(photograph))).size == (6, 8)


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        (RED[:45], "is damaged"),
        (RED[:10], "is damaged"),
        (saved(square("red"), "GIF"), "must be PNG or JPEG"),
        (claiming(4097, 4096), "4097 x 4096 pixels"),
        (claiming(60_000, 60_000), "more pixels than the limit"),
        (RED + bytes(20 * 2**20), "the limit is 20"),
        (square(0.5, mode="F"), "no fixed range"),
        ("red.png", "is a PIL image, or PNG or JPEG bytes"),
    ],
    ids=range(8),
)
def test_what_cannot_be_shown_is_refused_with_the_reason(source, problem):
    with pytest.raises(ConfigError, match=problem):
        Image(source)


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": URL, "detail": "low"}},
        {"type": "input_image", "image_url": URL},
        {"type": "image", "image": RED},
        {"type": "image", "image": square("red")},
        {"type": "image", "url": URL, "text": None},
        {"type": "image", "base64": URL.partition(",")[2]},
        {"type": "image", "source": {"type": "base64", "data": URL.partition(",")[2]}},
    ],
    ids=range(7),
)
def test_other_libraries_image_parts_are_read_in_their_place(part):
    parts = [{"type": "text", "text": "Is"}, part, {"type": "text", "text": " red?"}]
    assert Message.from_dict({"role": "user", "content": parts}).parts == ["Is", RED, " red?"]


def test_words_on_either_side_of_a_picture_do_not_run_together():
    message = Message.from_dict({"role": "user", "content": ["It is", RED, "as you see."]})
    assert (message.content, message.parts) == ("It is\nas you see.", ["It is", RED, "as you see."])


def test_nothing_is_fetched_and_an_assistant_shows_no_picture():
    with pytest.raises(ConfigError, match="is not fetched"):
        Message.from_dict({"role": "user", "content": [{"type": "image", "url": "https://example.invalid/a.png"}]})
    with pytest.raises(ConfigError, match="cannot hold a picture"):
        Message.from_dict({"role": "assistant", "content": [{"type": "image", "image": RED}]})


def test_pictures_keep_their_places_in_a_text_that_is_cut():
    text = "a" * 100 + "b" * 100 + "c" * 100
    message = Message("tool", text, images=[RED, BLUE, RED], image_spans=[(2, 2), (150, 150), (297, 297)])
    [cut] = bound([message], 60)
    assert cut.parts == ["aa", RED, "a" * 17, BLUE, "\n[262 characters cut]\n" + "c" * 16, RED, "ccc"]


def shown(row):
    [task] = agentgym.load_tasks([row])
    return agentgym.core.tasks.question_of(task).parts


def test_a_rows_pictures_go_where_its_prompt_marks_them():
    assert shown({"prompt": "What?", "image": square("red")}) == [RED, "What?"]
    assert shown({"prompt": "Is <image> or <image> red?", "images": [RED, {"bytes": BLUE}]}) == [
        "Is ",
        RED,
        " or ",
        BLUE,
        " red?",
    ]
    parts = [{"type": "text", "text": "What?"}, {"type": "image"}]
    assert shown({"prompt": [{"role": "user", "content": parts}], "images": [URL]}) == ["What?", RED]
    with pytest.raises(ConfigError, match="has 2 places for pictures, and the row has 1"):
        shown({"prompt": "<image><image>", "images": [RED]})


def test_a_column_that_is_about_something_else_is_left_alone():
    assert shown({"prompt": "Fix <b>it</b>.", "image": "python:3.12"}) == ["Fix <b>it</b>."]
    assert shown({"prompt": "What is an <image> tag?"}) == ["What is an <image> tag?"]
    with pytest.warns(UserWarning, match="put <image> in the prompt"):
        assert shown({"prompt": "Open it.", "image": "cat.png"}) == ["Open it."]


@pytest.mark.parametrize(
    "columns",
    [
        {"image": URL.partition(",")[2]},
        {"image": f" {URL}"},
        {"images": json.dumps([URL])},
        {"images": [RED, None]},
        {"images": [], "image": RED},
        {"images": float("nan"), "image": RED},
    ],
    ids=["base64", "a space", "a list in a cell", "a padded list", "an empty list", "NaN"],
)
def test_a_picture_is_found_in_the_forms_that_tables_give_it(columns):
    assert shown({"prompt": "What?", **columns}) == [RED, "What?"]


@pytest.mark.parametrize(
    "cell",
    [{"bytes": None, "path": "cat.png"}, {"bytes": saved(square("red"), "GIF")}, "cat.webp", FIXTURES / "cat.png"],
    ids=range(4),
)
def test_a_picture_is_never_left_out_in_silence(cell):
    with pytest.warns(UserWarning, match="is not shown the pictures"):
        assert shown({"prompt": "What?", "image": cell}) == ["What?"]


@pytest.mark.parametrize("cell", ["", "python:3.12"])
def test_a_mark_in_a_row_with_no_picture_stays_text_with_a_warning(cell):
    with pytest.warns(UserWarning, match="its row holds no picture"):
        assert shown({"prompt": "Mend docker run <image>", "image": cell}) == ["Mend docker run <image>"]


def test_paths_start_beside_the_task_file_and_a_missing_picture_names_its_line(tmp_path):
    (tmp_path / "red.png").write_bytes(RED)
    (tmp_path / "good.csv").write_text("prompt,image\n<image>What?,red.png\n")
    (tmp_path / "bad.csv").write_text("prompt,image\n<image>What?,red.png\n<image>Which?,gone.png\n")
    assert agentgym.load_tasks(tmp_path / "good.csv")[0].images == (RED,)
    with pytest.raises(ConfigError, match=r"line 3: The picture .*gone\.png cannot be read"):
        agentgym.load_tasks(tmp_path / "bad.csv")


def test_tasks_that_differ_only_in_their_pictures_are_other_tasks():
    def tasks(*shades):
        rows = [{"prompt": "What?", "image": square((shade, 0, 0))} for shade in shades]
        return agentgym.load_tasks(rows, heldout=0.5)

    assert digest_fields(tasks(1, 2)) != digest_fields(tasks(1, 3))
    splits = [task.split for task in tasks(*range(20), *range(20))]
    assert splits[:20] == splits[20:]
    assert set(splits) == {"train", "heldout"}


@pytest.fixture
def run(tmp_path):
    agentgym.evaluate("Zoom-v0", "oracle", limit=2, samples=3, out=tmp_path / "run", progress=False)
    return tmp_path / "run"


def test_each_picture_is_stored_once_under_its_hash_and_moves_with_its_run(run, tmp_path):
    files = {file.stem: file.read_bytes() for file in (run / "images").iterdir()}
    assert len(files) == 4
    assert all(hashlib.sha256(content).hexdigest() == name for name, content in files.items())
    trees = list(agentgym.read_trees(shutil.move(run, tmp_path / "moved")))
    read = [
        image for tree in trees for each in tree.episodes for message in each.messages() for image in message.images
    ]
    assert (len(read), set(read)) == (12, set(files.values()))


@pytest.mark.parametrize(
    ("content", "problem"), [(None, "is missing"), (RED, "has been changed"), (RED[:40], "damaged")]
)
def test_a_stored_picture_that_is_gone_or_changed_is_named(run, content, problem):
    file = next((run / "images").iterdir())
    file.unlink() if content is None else file.write_bytes(content)
    with pytest.raises(ConfigError, match=f"{file.name}.*{problem}"):
        list(agentgym.read_trees(run))


def test_a_run_without_pictures_is_still_format_1(tmp_path):
    agentgym.evaluate("Sokoban-v0", "oracle", limit=1, out=tmp_path, progress=False)
    assert json.loads((tmp_path / "trees/000000-eval.jsonl").read_text())["format"] == 1
    assert not (tmp_path / "images").exists()


def test_format_3_opens_with_its_pictures():
    folder = FIXTURES / "trees-format-3"
    [tree] = agentgym.read_trees(folder)
    assert json.loads(tree_line(tree)) == json.loads((folder / "trees/000000-eval.jsonl").read_text())
    seen = tree.episodes[0].turns[0].observation
    [before, image, after] = seen.messages[0].parts
    assert (before, image.size, after, len(seen.image_spans)) == ("And this", (32, 48), "one?", 1)
