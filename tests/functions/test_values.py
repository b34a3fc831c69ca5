import asyncio
import collections
import datetime
import enum
import ipaddress
import json
import os
import subprocess
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Any, Generic, Literal, NamedTuple, NotRequired, TypedDict, TypeVar

import attrs
import msgspec
import numpy as np
import pandas as pd
import pydantic
import pytest

from aifei.functions import ArgumentError, Function, ResultError, to_json
from aifei.mcp import Client, ImageContent, Server, ToolResult
from tests.support import NODE, ROOT, need, serving

if TYPE_CHECKING:
    from uuid import UUID

    from no_such_module import Missing

T = TypeVar("T")
ODD = os.fsdecode(b"caf\xe9.txt")


@dataclass
class Public:
    name: str


@dataclass
class Row(Public):
    password: str


@dataclass
class Page(Generic[T]):
    items: list[T]


class Pair(NamedTuple):
    user: Public
    score: int


@attrs.define
class Attrs:
    name: str


@attrs.define
class AttrsRow(Attrs):
    password: str


class Keys(TypedDict):
    name: str


class Struct(msgspec.Struct, rename="upper"):
    user: Public


class Model(pydantic.BaseModel):
    name: str


class ModelRow(Model):
    password: str


class Loose(pydantic.BaseModel, ser_json_inf_nan="constants", ser_json_timedelta="float"):
    value: Any = None
    took: datetime.timedelta = datetime.timedelta(seconds=1.5)


class Times(pydantic.BaseModel):
    at: datetime.datetime = datetime.datetime(2026, 3, 1, 9, 30)
    time: datetime.time = datetime.time(9, 30)
    took: datetime.timedelta = datetime.timedelta(seconds=-1.5)
    point: tuple[int, str] = (1, "a")
    price: Decimal = Decimal("1.50")


@pydantic.dataclasses.dataclass
class Excluding:
    name: str
    password: str = pydantic.Field(exclude=True)


class Computed(pydantic.BaseModel):
    first_name: str = pydantic.Field("ann", serialization_alias="firstName")
    children: list["Computed"] = []

    @pydantic.computed_field
    def length(self) -> int:
        return len(self.first_name)


class Sparse(TypedDict):
    name: str
    age: NotRequired[int]


@dataclass(frozen=True)
class Stamped:
    user: Public
    model: Model
    day: Annotated[datetime.date, pydantic.PlainSerializer(lambda day: day.year, return_type=int)]


Json = dict[str, "Json"] | list["Json"] | int


def returning(annotation, value):
    def function():
        return value() if callable(value) else value

    function.__annotations__ = {"return": annotation}
    return function


ROW, DICT = Row("ann", "hunter2"), {"name": "ann", "password": "hunter2"}
HIDDEN = [
    (Page[Public], Page([ROW])),
    (Page[Model], Page([ModelRow(**DICT)])),
    (Pair, Pair(ROW, 1)),
    (Attrs, AttrsRow(**DICT)),
    (Keys | None, DICT),
    (Struct, Struct(ROW)),
    (Model, DICT),
    (Excluding, Excluding(**DICT)),
    (Model, ModelRow(**DICT)),
    (Public, types.SimpleNamespace(**DICT)),
    (list[Keys], pd.DataFrame([DICT])),
    (Sequence[Public], collections.deque([ROW])),
    (Iterator[Public], lambda: iter([ROW])),
    (dict[str, tuple[Public, ...]], {"a": (ROW,)}),
    (list[Public | ImageContent], [ROW, ImageContent(b"x", "image/png")]),
    (Public | ToolResult, ROW),
    (Keys | ToolResult, DICT),
    ("list[Missing | Public]", [ROW]),
]


@pytest.mark.parametrize(("annotation", "value"), HIDDEN)
async def test_undeclared_fields_stay_in(annotation, value):
    server, function = Server(), returning(annotation, value)
    server.tool(function)
    server.tool(function, name="no_schema", output_schema=False)
    server.resource("a://b")(function)
    server.prompt(function)
    async with Client.local(server) as client:
        results = [await client.call_tool("function"), await client.call_tool("no_schema")]
        results += [await client.read_resource("a://b"), await client.get_prompt("function")]
    for result in results:
        assert "ann" in repr(result) and "hunter2" not in repr(result)


def test_names_that_only_type_checkers_import():
    def find(id: "UUID") -> "Missing": ...

    function = Function(find)
    assert function.input_schema["properties"]["id"]["format"] == "uuid"
    with pytest.raises(TypeError, match="Missing cannot be resolved"):
        function.trim(ROW)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ([np.int64(1), np.float32(0.5), np.bool_(True), np.longdouble(2), np.str_("a")], [1, 0.5, True, 2, "a"]),
        (np.array(["2026-03-01", "NaT"], "datetime64[ns]"), ["2026-03-01T00:00:00.000000000", None]),
        ([pd.NaT, pd.NA, pd.Period("2026-03"), pd.Timedelta(seconds=2)], [None, None, "2026-03", "PT2S"]),
        (pd.DataFrame({"a": [1.5, None]}), [{"a": 1.5}, {"a": None}]),
        (pd.DataFrame({"k": ["x", "x"], "n": [1, 2]}).groupby("k").sum(), [{"k": "x", "n": 3}]),
        (pd.Series([1], [pd.Timestamp(2026, 3, 1)]), {"2026-03-01T00:00:00": 1}),
        (pd.Series([1, 2]), [1, 2]),
        ({(1, "a"): 1, None: 2, np.int64(3): 3}, {'[1,"a"]': 1, "null": 2, "3": 3}),
        ([types.MappingProxyType({"a": 1}), ipaddress.ip_address("10.0.0.1")], [{"a": 1}, "10.0.0.1"]),
        ({ODD: [Public(ODD), Model(name=ODD)]}, {"caf\\udce9.txt": [{"name": "caf\\udce9.txt"}] * 2}),
        (Loose(value=float("nan")), {"value": None, "took": 1.5}),
    ],
    ids=lambda each: type(each).__name__,
)
def test_ordinary_values_have_a_json_form(value, expected):
    assert json.loads(to_json(value)) == expected


def test_what_has_no_json_form_is_named():
    with pytest.raises(TypeError, match=r"type complex has no JSON form - at `\$.a\[1\]`"):
        to_json({"a": [1, 2j]})
    with pytest.raises(ResultError, match=r"inf - at `\$.mean`"):
        Function(returning(dict[str, float], None)).output.encode({"mean": float("inf")})
    with pytest.raises(ArgumentError, match=r"inf - at `\$.days`"):
        Function(lambda days=30: None).bind({"days": float("inf")})


REPORTED = [
    (Computed, Computed(), {"firstName": "ann", "children": [], "length": 3}),
    (Sparse, {"name": "a"}, {"name": "a"}),
    (Annotated[dict[str, int], pydantic.Field(description="Settings")], {"a": 1}, {"a": 1}),
    (pydantic.RootModel[list[int]], pydantic.RootModel[list[int]]([1]), [1]),
    (pydantic.JsonValue, {"a": [{"b": 1}]}, {"a": [{"b": 1}]}),
    (Json, {"a": [{"b": 1}]}, {"a": [{"b": 1}]}),
    (set[int], {1}, [1]),
    (Public | None, None, None),
    (Public | Sparse, {"name": "a", "age": 1}, {"name": "a", "age": 1}),
    (ToolResult, {"a": 1}, {"a": 1}),
    (pydantic.AnyUrl, pydantic.AnyUrl("https://a.example/?q=a|b"), "https://a.example/?q=a|b"),
    (
        Stamped,
        Stamped(ROW, Model(name="a"), datetime.date(2026, 3, 1)),
        {"user": {"name": "ann"}, "model": {"name": "a"}, "day": 2026},
    ),
]


@pytest.mark.parametrize(("annotation", "value", "expected"), REPORTED)
async def test_results_arrive_whole(annotation, value, expected):
    server = Server()
    server.tool(returning(annotation, value))
    async with Client.local(server) as client:
        result = await client.call_tool("function")
    assert not result.is_error and result.structured in (expected, {"result": expected})


@pytest.mark.isolated
async def test_the_official_typescript_client_accepts_results():
    script = ROOT / "tests" / "browser" / "call_all.mjs"
    need(NODE and (script.parent / "node_modules").exists(), "needs Node and tests/browser: run `make peers`")
    cases = [
        *HIDDEN,
        *(case[:2] for case in REPORTED),
        (Times, Times()),
        (Loose, Loose(value=np.arange(2))),
        (Loose, Loose(value=float("inf"))),
        (tuple[int, str], (1, "a")),
        (datetime.datetime, pd.Timestamp(2026, 3, 1)),
        (datetime.timedelta, datetime.timedelta(seconds=1.5)),
        (list[float | None], np.array([1, np.nan])),
        (list[dict], pd.DataFrame({"day": pd.date_range("2026-03-01", periods=2)})),
        (pd.DataFrame, pd.DataFrame([DICT])),
        (dict[int, Decimal], {1: Decimal("1.5")}),
        (list[str], [ODD]),
        (str, ODD),
    ]
    server = Server()
    for index, case in enumerate(cases):
        server.tool(returning(*case), name=f"case{index}")
    async with serving(server.asgi()) as url:
        output = await asyncio.to_thread(subprocess.check_output, [NODE, script, f"{url}/mcp"])
    assert json.loads(output) == dict.fromkeys(server.tools, "ok")


@dataclass
class And:
    args: "list[And | Or | Public]"
    op: Literal["and"]


@dataclass
class Or:
    args: "list[And | Or | Public]"
    op: Literal["or"]


class All(pydantic.BaseModel):
    args: "list[All | Either | Model]"
    op: Literal["and"]


class Either(pydantic.BaseModel):
    args: "list[All | Either | Model]"
    op: Literal["or"]


def nested(depth, leaf):
    return {"args": [nested(depth - 1, leaf), {"name": "b"}], "op": "or"} if depth else leaf


def test_a_recursive_union_takes_bounded_work():
    def records(query: And | Or | Public): ...
    def models(query: Either): ...

    assert isinstance(Function(records).bind({"query": nested(50, {"name": "a"})})["query"], Or)
    with pytest.raises(ArgumentError, match="no member"):
        Function(records).bind({"query": nested(50, {"name": []})})
    assert isinstance(Function(models).bind({"query": nested(8, {"name": "a"})})["query"], Either)
    with pytest.raises(ArgumentError, match="discriminator"):
        Function(models).bind({"query": nested(50, {"name": "a"})})


def test_every_array_has_items():
    def mark(point: tuple[float, str], tags: list, deep: dict[str, set], times: Times): ...

    found = Function(mark).input_schema["properties"]
    arrays = [
        found["point"],
        found["tags"],
        found["deep"]["additionalProperties"],
        found["times"]["properties"]["point"],
    ]
    assert all(isinstance(array["items"], dict) for array in arrays)


async def test_names_empty_schemas_and_arguments_that_a_host_adds():
    name = enum.Enum("Tools", {"FIND": "find"}, type=str).FIND
    server = Server(unknown_arguments="ignore")
    server.tool(lambda: "now", name="time", input_schema="")
    server.tool(lambda given: given, name="own", input_schema={"properties": {"a": {}}, "additionalProperties": False})

    @server.tool(name=name)
    def find(n: int) -> int:
        return n

    async with Client.local(server) as client:
        assert (await client.call_tool("time")).text == "now"
        assert (await client.call_tool("own", {"a": 1, "sessionId": 2})).structured == {"a": 1}
        assert [(await client.call_tool("find", {"n": n, "sessionId": 2})).text for n in (1, "1")] == ["1", "1"]
        assert (await client.call_tool("find")).text.startswith("Invalid arguments for find:")
