"""Partials, annotations as text, and results that are not plain JSON, as a client sees them."""

import datetime
import functools
import uuid
from decimal import Decimal
from typing import Annotated, Any, Literal

import pytest
from pydantic import AliasChoices, BaseModel, Field, computed_field

from aifei.functions import Depends
from aifei.mcp import Client, Context, ImageContent, Server, TextContent


async def served(function, **arguments):
    server = Server("values")
    server.tool(function)
    async with Client.local(server) as client:
        (tool,) = await client.list_tools()
        return tool, await client.call_tool(tool.name, arguments)


def subtract(left: int, right: int) -> int:
    return left - right


def named_partial(*args, **keywords):
    return functools.update_wrapper(functools.partial(subtract, *args, **keywords), subtract)


@pytest.mark.parametrize(
    ("function", "free", "expected"), [(named_partial(10), "right", 7), (named_partial(right=10), "left", -7)]
)
async def test_a_partial_with_copied_metadata_asks_only_for_what_is_free(function, free, expected):
    tool, result = await served(function, **{free: 3})
    assert list(tool.input_schema["properties"]) == [free]
    assert result.structured == {"result": expected}


async def test_a_partial_with_copied_metadata_is_a_dependency():
    def doubled(number: Annotated[int, Depends(named_partial(10, 4))]) -> int:
        return number * 2

    assert (await served(doubled))[1].structured == {"result": 12}


async def test_the_output_schema_names_fields_as_they_are_written():
    class Box(BaseModel):
        side: int = Field(validation_alias=AliasChoices("edge", "side"), serialization_alias="sideLength")

        @computed_field
        @property
        def area(self) -> int:
            return self.side**2

    def box() -> Box:
        return Box(edge=3)

    tool, result = await served(box)
    assert tool.output_schema["required"] == ["sideLength", "area"]
    assert result.structured == {"sideLength": 3, "area": 9}


async def test_a_returned_dict_keeps_its_description():
    def stock() -> Annotated[dict[str, int], Field(description="Items on each shelf")]:
        return {"top": 4}

    tool, result = await served(stock)
    assert tool.output_schema["description"] == "Items on each shelf"
    assert result.structured == {"top": 4}


@pytest.mark.parametrize("empty", [[], ()])
async def test_an_empty_sequence_is_still_an_answer(empty):
    def find():
        return empty

    assert list((await served(find))[1].content) == [TextContent("[]")]


async def test_values_from_a_database_driver():
    def row() -> dict[str, Any]:
        return {"price": Decimal("9.50"), "blob": memoryview(b"ab"), "age": datetime.timedelta(1), "id": key}

    key = uuid.uuid4()
    assert (await served(row))[1].structured == {"price": "9.50", "blob": "YWI=", "age": "P1D", "id": str(key)}


async def test_a_list_of_text_images_and_data_becomes_blocks():
    image = ImageContent(data=b"abc", mime_type="image/png")

    def report() -> list[str | ImageContent | dict[str, int]]:
        return ["Sales", image, {"total": 2}]

    tool, result = await served(report)
    assert tool.output_schema is None
    assert list(result.content) == [TextContent("Sales"), image, TextContent('{"total":2}')]


async def test_annotations_as_text_beside_the_context():
    def sort(key: "Annotated[str, Field(description='A column')]", order: "Literal['up', 'down']", ctx: "Context"):
        return f"{key} {order} {isinstance(ctx, Context)}"

    tool, result = await served(sort, key="age", order="up")
    assert list(tool.input_schema["properties"]) == ["key", "order"]
    assert tool.input_schema["properties"]["key"]["description"] == "A column"
    assert list(result.content) == [TextContent("age up True")]
