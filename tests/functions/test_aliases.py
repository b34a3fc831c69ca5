"""pydantic's aliases, in arguments and in results."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
from pydantic import AliasChoices, AliasPath, BaseModel, Field

from aifei.mcp import Client, Server
from tests.functions.test_signatures_and_results import served


class ByAlias(BaseModel):
    first_name: str = Field(alias="firstName")


class ByName(ByAlias, serialize_by_alias=False):
    pass


class Secretive(ByName):
    password: str = "secret"


@pydantic.dataclasses.dataclass(config={"serialize_by_alias": False})
class Record:
    first_name: str = Field(alias="firstName")


@dataclass
class Both:
    by_alias: ByAlias
    by_name: ByName


ANN, NAMED = ByName(firstName="Ann"), {"first_name": "Ann"}


@pytest.mark.parametrize(
    ("annotation", "value", "sent"),
    [
        (Any, ANN, NAMED),
        (ByName, ANN, NAMED),
        (ByName, Secretive(firstName="Ann"), NAMED),
        (ByAlias, ANN, {"firstName": "Ann"}),
        (Record, Record(firstName="Ann"), NAMED),
        (list[ByName], [ANN], {"result": [NAMED]}),
        (Annotated[list[ByName], Field(min_length=1)], [ANN], {"result": [NAMED]}),
        (Both, Both(ByAlias(firstName="Bo"), ANN), {"by_alias": {"firstName": "Bo"}, "by_name": NAMED}),
    ],
)
async def test_a_model_that_asks_to_be_written_by_name_is(annotation, value, sent):
    def person() -> annotation:
        return value

    tool, result = await served(person)
    assert result.structured == sent
    jsonschema.validate(sent, tool.output_schema or {})


@pytest.mark.parametrize("unknown", ["refuse", "ignore"])
async def test_a_parameter_is_listed_by_its_first_alias_and_takes_each(unknown):
    server = Server(**{"unknown_arguments": "ignore"} if unknown == "ignore" else {})

    @server.tool
    def find(text: str = Field("nothing", validation_alias=AliasChoices("query", AliasPath("q"), "text"))) -> str:
        return text

    async with Client.local(server) as client:
        assert list((await client.list_tools())[0].input_schema["properties"]) == ["query"]
        for name in "query", "q", "text":
            assert (await client.call_tool("find", {name: "tea"})).text == "tea"
        assert (await client.call_tool("find")).text == "nothing"


async def test_a_discriminated_union_may_mix_models_that_are_written_by_name_and_by_alias():
    class ByName(pydantic.BaseModel, serialize_by_alias=False):
        kind: Literal["a"] = "a"
        my_x: int = pydantic.Field(alias="myX")

    class ByAlias(pydantic.BaseModel):
        kind: Literal["b"] = "b"
        my_y: int = pydantic.Field(alias="myY")

    server = Server()

    @server.tool
    def both() -> list[Annotated[ByName | ByAlias, pydantic.Field(discriminator="kind")]]:
        return [ByName(myX=1), ByAlias(myY=2)]

    async with Client.local(server) as client:
        result = await client.call_tool("both")
    assert result.structured == {"result": [{"kind": "a", "my_x": 1}, {"kind": "b", "myY": 2}]}
