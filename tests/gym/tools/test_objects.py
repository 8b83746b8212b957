"""The stand-ins have the attributes that are read of smolagents 1.26 and langchain-core 1.9."""

import pydantic
import pytest

from agentgym import ConfigError
from tests.support.tool_envs import called, shown


class SmolagentsTool:
    name = "trains"
    description = "List departures."
    output_type = "string"

    def __init__(self):
        self.inputs = {
            "lines": {"type": "array", "items": {"type": "integer"}, "description": "Which lines."},
            "most": {"type": "integer", "nullable": True},
            "way": {"type": "string", "enum": ["in", "out"], "nullable": True},
        }

    def forward(self, lines, most=3, way=None):
        return [lines, most, way]

    def __call__(self, *args, sanitize_inputs_outputs=False, **kwargs):
        return self.forward(*args, **kwargs)


class Seats(pydantic.BaseModel):
    """Book seats."""

    count: int = pydantic.Field(gt=0)
    coach: str = "A"


class LangChainTool:
    name = "book-seats"
    description = "Book seats."
    tool_call_schema = Seats
    args = Seats.model_json_schema()["properties"]

    def get_input_schema(self):
        return Seats

    def invoke(self, arguments):
        return arguments


def test_a_smolagents_tool_has_the_inputs_that_it_declares():
    schema = shown(SmolagentsTool())
    assert (schema["name"], schema["description"]) == ("trains", "List departures.")
    assert schema["parameters"]["required"] == ["lines"]
    assert schema["parameters"]["properties"]["lines"]["description"] == "Which lines."
    assert called(SmolagentsTool(), lines=["4"], way=None) == "[[4], 3, null]"
    assert "lines.0: Input should be a valid integer" in called(SmolagentsTool(), lines=["red"])
    assert "way: Input should be 'in'" in called(SmolagentsTool(), lines=[], way="up")


def test_a_langchain_tool_has_the_schema_that_it_declares():
    properties = {"count": {"type": "integer", "exclusiveMinimum": 0}, "coach": {"type": "string", "default": "A"}}
    assert shown(LangChainTool()) == {
        "name": "book_seats",
        "description": "Book seats.",
        "parameters": {"type": "object", "properties": properties, "required": ["count"]},
    }
    assert called(LangChainTool(), count="2") == '{"count": 2}'
    assert "bad arguments for book_seats" in called(LangChainTool(), count=0)


def test_a_langchain_tool_that_is_only_async_is_awaited():
    class Awaited(LangChainTool):
        func = None

        async def coroutine(self, count):
            return f"awaited {count}"

        async def ainvoke(self, arguments):
            return await self.coroutine(**arguments)

    assert called(Awaited(), count=1) == "awaited 1"


class Singer(SmolagentsTool):
    output_type = "audio"


class Injected(LangChainTool):
    def get_input_schema(self):
        return pydantic.create_model("Full", __base__=Seats, user=str)


@pytest.mark.parametrize(
    ("tool", "message"),
    [(Singer(), 'of type "audio"'), (Injected(), "to inject user"), (LangChainTool, r"LangChainTool\(\)")],
)
def test_a_tool_object_that_could_not_work_is_refused(tool, message):
    with pytest.raises(ConfigError, match=message):
        shown(tool)
