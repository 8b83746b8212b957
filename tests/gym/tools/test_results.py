import collections
import dataclasses
import datetime
import decimal
import enum
import io
import itertools
import json
import sqlite3
import threading

import numpy as np
import pandas as pd
import pydantic
import pytest

import agentgym
from agentgym import InfrastructureError, ToolCall
from tests.support.tool_envs import TASKS, started

PNG = b"\x89PNG\r\n\x1a\n\x00\x00"


class Book(pydantic.BaseModel):
    title: str
    due: datetime.date


@dataclasses.dataclass
class Shelf:
    books: list
    full: object


class Cover(enum.Enum):
    SOFT = "soft"


EMMA = Book(title="Emma", due=datetime.date(2020, 1, 2))
EMMA_AS_JSON = {"title": "Emma", "due": "2020-01-02"}


def read(value, **options):
    def fetch():
        return value

    return started(fetch, **options).step(ToolCall("fetch"))[0]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"found": [EMMA]}, {"found": [EMMA_AS_JSON]}),
        ([Shelf([EMMA], np.False_)], [{"books": [EMMA_AS_JSON], "full": False}]),
        (np.False_, False),
        ({np.int64(7): np.float32(0.1), "grid": np.eye(2, dtype=int)}, {"7": 0.1, "grid": [[1, 0], [0, 1]]}),
        (np.arange(1001) % 2, [0, 1] * 500 + [0]),  # NumPy's own text leaves out the middle from this size
        ((book for book in [EMMA]), [EMMA_AS_JSON]),
        (map(abs, [-1, -2]), [1, 2]),
        ({"a": 1}.keys(), ["a"]),
        (collections.deque([Cover.SOFT, decimal.Decimal("1.10")]), ["soft", "1.10"]),
        ({10, 9, 200}, [9, 10, 200]),
        ({(1, 2): float("nan")}, {"[1, 2]": None}),
        (pd.DataFrame({"n": range(100)}), [{"n": n} for n in range(100)]),
        (pd.DataFrame({"n": [1, 2], "x": [0.5, None]}), [{"n": 1, "x": 0.5}, {"n": 2, "x": None}]),
        (pd.DataFrame({"town": ["Rome"], "n": [2]}).groupby("town").sum(), [{"town": "Rome", "n": 2}]),
        (pd.Series([True, False], index=["a", "b"]), {"a": True, "b": False}),
        (pd.Series(pd.to_datetime(["2020-01-02", None])), ["2020-01-02T00:00:00", None]),
    ],
)
def test_data_is_json_at_every_depth(value, expected):
    assert read(value) == json.dumps(expected)


@pytest.mark.parametrize(
    ("value", "expected"),
    [(None, ""), ("né", "né"), ("né\n".encode(), "né\n"), (np.str_("a"), "a"), (decimal.Decimal("2.50"), "2.50")],
)
def test_text_is_not_quoted(value, expected):
    assert read(value) == expected


def test_a_cursor_gives_its_rows():
    def query():
        database = sqlite3.connect(":memory:")
        database.row_factory = sqlite3.Row
        return database.execute("select 1 as one")

    assert started(query).step(ToolCall("query"))[0] == '[{"one": 1}]'


def test_an_async_generator_gives_its_items():
    async def stream():
        yield EMMA

    assert json.loads(started(stream).step(ToolCall("stream"))[0]) == [EMMA_AS_JSON]


def test_an_endless_generator_is_cut_and_says_so():
    observation = read(itertools.count(), max_observation_chars=200)
    assert observation.startswith("[0, 1, 2, ")
    assert observation.endswith('"[further items cut]"]')


def test_a_generator_s_error_is_the_tool_s():
    assert read(1 / number for number in [0]).startswith("Error: fetch failed: ZeroDivisionError")


def holding_itself():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("value", "named"),
    [
        (PNG[1:], "9 bytes that are not UTF-8 text"),
        ({"plots": [bytearray(PNG)]}, "A picture is damaged"),
        (pydantic.RootModel[bytes](PNG), "bytes that are not UTF-8 text"),
        (io.BytesIO(PNG), r"a file of bytes \(BytesIO\)"),
        ([threading.Lock()], "an object of class lock"),
        ({1: "a", "1": "b"}, 'two keys or columns that are both written "1"'),
        (holding_itself(), "holds itself"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_has_no_text_is_an_error_that_names_the_tool(value, named):
    with pytest.raises(InfrastructureError, match=f"The tool fetch returned .*{named}"):
        read(value)


def test_check_fails_a_tool_that_returns_a_damaged_picture():
    def plot() -> bytes:
        """Draw a chart."""
        return PNG

    report = agentgym.check(lambda: agentgym.ToolEnv([plot], TASKS), episodes=1)
    assert not report.passed
    assert "The tool plot returned" in report.findings[0].detail
