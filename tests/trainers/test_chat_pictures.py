"""Pictures in chat files, in each form that people have."""

import json

import pytest

from agentgym import ConfigError
from agentgym.core.task_files.records import number_rows
from agentgym.core.task_files.sources import source_of
from agentgym.trainers.sources.chat_files import chat_trees
from tests.support.picture_files import BLUE, RED, data_url

PLACE = {"type": "image"}
ASKED = {"type": "text", "text": "Colour?"}
REPLY = {"role": "assistant", "content": "Red."}


def user(*parts):
    return {"role": "user", "content": list(parts)}


@pytest.fixture
def read(tmp_path):
    (tmp_path / "red.png").write_bytes(RED)
    (tmp_path / "blue.png").write_bytes(BLUE)
    return lambda *rows: chat_trees(number_rows("chats.jsonl", rows), tmp_path)


def shown(episode):
    return [message.parts for message in episode.messages() if message.role != "assistant"]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user({"type": "image_url", "image_url": {"url": data_url(RED)}}, ASKED), REPLY]},
        {"messages": [user({"type": "image", "path": "red.png"}, ASKED), REPLY]},
        {"messages": [user({"type": "image", "path": "red.png"}, ASKED), REPLY], "images": ["red.png"]},
        {"messages": [user(PLACE, ASKED), REPLY], "images": ["red.png"]},
        {"messages": [user(PLACE | {"text": None, "index": 0}, ASKED), REPLY], "image": {"bytes": RED, "path": "a"}},
        {"messages": json.dumps([user(PLACE, ASKED), REPLY]), "images": '["red.png"]'},
        {"prompt": "Colour?", "completion": "Red.", "images": [data_url(RED)]},
        {"prompt": [user(PLACE, ASKED)], "completion": [user(PLACE, ASKED), REPLY], "images": ["red.png"]},
        {"conversations": [{"from": "human", "value": "<image>Colour?"}, REPLY], "image": "red.png"},
        {"prompt": [user(PLACE, ASKED)], "chosen": "Red.", "rejected": "No.", "images": ["red.png"]},
        {
            "chosen": [user(PLACE, ASKED), REPLY],
            "rejected": [user(PLACE, ASKED), REPLY | {"content": "No."}],
            "images": ["red.png"],
        },
    ],
)
def test_a_question_with_its_picture(read, row):
    [tree] = read(row)
    assert [shown(episode) for episode in tree.episodes] == [[[RED, "Colour?"]]] * len(tree.episodes)


def test_the_column_fills_later_turns_and_tool_results_in_order(read):
    chat = [user(ASKED, PLACE), REPLY, {"role": "tool", "content": [PLACE]}, REPLY, user(PLACE), REPLY]
    [tree] = read({"messages": chat, "images": ["red.png", "blue.png", "red.png"]})
    assert shown(tree.episodes[0]) == [["Colour?", RED], [BLUE], [RED]]


def test_pictures_without_a_place_go_before_the_first_question(read):
    [tree] = read({"messages": [user(ASKED), REPLY, user(ASKED), REPLY], "images": [RED]})
    assert shown(tree.episodes[0]) == [[RED, "Colour?"], ["Colour?"]]


def test_prompts_that_differ_only_in_their_picture_are_different_tasks(read):
    files = ["red.png", "blue.png", data_url(RED)]
    trees = read(*({"messages": [user(PLACE, ASKED), REPLY], "images": [file], "reward": 1} for file in files))
    assert [len(tree.episodes) for tree in trees] == [2, 1]
    assert trees[0].task != trees[1].task


@pytest.mark.filterwarnings("ignore:A prompt has <image>")
def test_a_row_that_only_speaks_of_images_stays_text(read):
    rows = [
        {"prompt": "Colour?", "completion": "Red.", "image": "python:3.11"},
        {"prompt": "What is <image> in SVG?", "completion": "A tag.", "images": []},
    ]
    assert [shown(tree.episodes[0]) for tree in read(*rows)] == [[["Colour?"]], [["What is <image> in SVG?"]]]


@pytest.mark.parametrize(
    ("images", "words"),
    [
        (None, "holds no picture"),
        (["red.png", "blue.png"], "1 places for pictures, and the row has 2"),
        (["green.png"], "green.png cannot be read"),
        ([RED[:60]], "damaged"),
    ],
)
def test_a_row_whose_pictures_cannot_be_placed_is_refused_by_its_line(read, images, words):
    with pytest.raises(ConfigError, match=f"chats.jsonl, row 1: .*{words}"):
        read({"messages": [user(PLACE, ASKED), REPLY], "images": images})


def test_a_parquet_file_holds_its_pictures(tmp_path):
    import pyarrow.parquet

    row = {"messages": [user(PLACE, ASKED), REPLY | {"content": [ASKED]}], "images": [{"bytes": RED, "path": None}]}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "chats.parquet")
    [tree] = chat_trees(source_of(tmp_path / "chats.parquet").read(["messages"]))
    assert shown(tree.episodes[0]) == [[RED, "Colour?"]]


def test_paths_for_which_no_place_is_marked_are_warned_about(read):
    with pytest.warns(UserWarning, match="not shown the pictures"):
        [tree] = read({"prompt": "Colour?", "completion": "Red.", "image": "red.png"})
    assert shown(tree.episodes[0]) == [["Colour?"]]
