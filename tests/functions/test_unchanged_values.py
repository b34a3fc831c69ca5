"""A handler gets what was sent, and its schema says what its author wrote."""

import base64
import datetime
import enum
import json
import uuid
from dataclasses import dataclass, make_dataclass
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypedDict, TypeVar, Union

import attrs
import msgspec
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aifei.functions import ArgumentError, Function
from aifei.mcp import Client, Context, Server

T = TypeVar("T")
OWNER = {"type": "object", "properties": {"owner": {"type": "string"}}, "required": ["owner"]}
READ_FROM_TEXT = {
    bytes: "test",
    Decimal: "1.10",
    datetime.date: "2027-01-31",
    datetime.datetime: "2027-01-31T09:00:00",
    Path: "a//b/",
    uuid.UUID: "0" * 32,
}


def taking(annotation):
    def handler(x): ...

    handler.__annotations__ = {"x": annotation}
    return Function(handler)


def received(annotation, value):
    return taking(annotation).bind({"x": value})["x"]


@pytest.mark.parametrize(("kind", "text"), READ_FROM_TEXT.items())
def test_text_stays_text_in_a_union_with_str(kind, text):
    assert type(received(kind, text)) is not str
    for union in (kind | str, str | kind, kind | str | None, Annotated[kind | str, pydantic.Field(description="A")]):
        assert repr(received(union, text)) == repr(text)
    assert received(list[kind] | list[str], [text]) == [text]
    assert received(dict[str, kind] | dict[str, str], {"v": text}) == {"v": text}
    for record in (make_dataclass("Row", [("v", kind | str)]), pydantic.create_model("Row", v=(kind | str, ...))):
        assert repr(received(record, {"v": text}).v) == repr(text)


@pytest.mark.parametrize(("kind", "text"), READ_FROM_TEXT.items())
async def test_an_attrs_class_keeps_text_too_and_is_built_by_its_own_rules(kind, text):
    @attrs.define
    class Row:
        v: kind | str
        _size: int = attrs.field(default=1, validator=attrs.validators.gt(0))
        tags: list[str] = attrs.Factory(list)
        twice: int = attrs.Factory(lambda row: row._size * 2, takes_self=True)
        seen: bool = attrs.field(default=False, init=False)

    assert repr(received(Row, {"v": text, "_size": 2})) == repr(Row(text, size=2, twice=4))
    for wrong in ({"_size": 0}, {"seen": True}, {"tag": []}):
        with pytest.raises(ArgumentError):
            received(Row, {"v": text} | wrong)

    def echo(row: Row) -> Row:
        return row

    server = Server()
    server.tool(echo)
    async with Client.local(server) as client:
        result = await client.call_tool("echo", {"row": {"v": text}})
    assert result.structured == {"v": text, "tags": [], "twice": 2, "seen": False}


def test_a_union_converts_only_what_no_member_takes_as_it_is():
    counted, named = make_dataclass("Counted", [("v", int)]), make_dataclass("Named", [("v", str)])
    assert received(counted | named, {"v": "007"}) == named("007")
    assert received(counted | dict, {"v": 7}) == counted(7)
    assert received(datetime.date | Annotated[str, msgspec.Meta(max_length=3)], "2027-01-31").day == 31
    assert repr(received(float | int | bytes | str, 2**60 + 1)) == repr(2**60 + 1)


@pytest.mark.parametrize("kind", [Decimal, Decimal | str])
def test_a_decimal_keeps_its_digits_inside_a_record(kind):
    digits = "0.12345678901234567890123"
    model = pydantic.create_model("Row", v=(Decimal, ...), f=(float, ...))
    for record in (make_dataclass("Row", [("v", kind), ("f", float)]), model):
        row = taking(record).bind(f'{{"x": {{"v": {digits}, "f": {digits}}}}}'.encode())["x"]
        assert (row.v, row.f) == (Decimal(digits), float(digits))
        with pytest.raises(ArgumentError):
            taking(record).bind(b'{"x": {"v": 1e99999999999999999999999, "f": 1}}')


# A shape is a leaf type, or a tuple of a form and its inner shapes.
LEAVES = [str, int, float, bool, type(None), *READ_FROM_TEXT]
SHAPES = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: (
        st.tuples(st.sampled_from(["list", "dict", "record"]), inner)
        | st.tuples(st.just("union"), inner, inner)
        | st.tuples(st.just("union"), inner, st.just(str))
    ),
    max_leaves=5,
)
TEXTS = st.sampled_from([*READ_FROM_TEXT.values(), "", "7", "007", "true", "null", "[1]", " a "])
SCALARS = TEXTS | st.sampled_from([None, True, False, 0, 1, -3, 2**40, 2**53 + 1, 1.5])


def annotation_of(shape):
    if not isinstance(shape, tuple):
        return shape
    form, (first, *others) = shape[0], map(annotation_of, shape[1:])
    if form == "record":
        return make_dataclass("Row", [("v", first)])
    return {"list": list[first], "dict": dict[str, first], "union": Union[(first, *others)]}[form]


def values_near(shape):
    """Values that have the shape's containers, and any scalars in them."""
    if not isinstance(shape, tuple):
        return SCALARS
    inner = st.one_of(*map(values_near, shape[1:]))
    if shape[0] == "union":
        return inner
    return st.lists(inner, max_size=2) if shape[0] == "list" else st.fixed_dictionaries({"v": inner})


def fits_as_it_is(shape, value):
    if not isinstance(shape, tuple):
        return type(value) is shape
    if shape[0] == "union":
        return any(fits_as_it_is(member, value) for member in shape[1:])
    if type(value) is not (list if shape[0] == "list" else dict):
        return False
    return all(fits_as_it_is(shape[1], item) for item in (value if shape[0] == "list" else value.values()))


def means(got, sent, exactly):
    """Whether a value is the one that was sent, or, unless `exactly`, that one as another type."""
    got = vars(got) if type(got).__name__ == "Row" else got
    if isinstance(got, (list, dict)) and isinstance(sent, str) and not exactly:
        sent = json.loads(sent)
    if isinstance(sent, list):
        return len(got) == len(sent) and all(means(a, b, exactly) for a, b in zip(got, sent, strict=True))
    if isinstance(sent, dict):
        return got.keys() == sent.keys() and all(means(got[key], sent[key], exactly) for key in sent)
    if exactly or type(got) is type(sent) or isinstance(got, str):
        return type(got) is type(sent) and got == sent
    if isinstance(got, bytes):
        return got == base64.b64decode(sent)
    if isinstance(got, datetime.date):
        return got == type(got).fromisoformat(sent)
    if isinstance(got, (Path, uuid.UUID, Decimal)):
        return got == type(got)(str(sent))
    return got == (json.loads(sent) if isinstance(sent, str) else sent)


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(SHAPES.flatmap(lambda shape: st.tuples(st.just(shape), values_near(shape))))
def test_a_handler_gets_what_was_sent_or_the_call_is_refused(case):
    shape, value = case
    fits = fits_as_it_is(shape, value)
    try:
        got = received(annotation_of(shape), value)
    except ArgumentError:
        assert not fits
    else:
        assert means(got, value, exactly=fits)


@dataclass
class Box(Generic[T]):
    v: T


class Model(pydantic.BaseModel):
    v: int | list[int]


class Typed(TypedDict):
    v: int


class Packed(msgspec.Struct):
    v: int


@pytest.mark.parametrize("record", [Box[int], make_dataclass("Row", [("v", int)]), Model, Typed, Packed])
def test_an_error_names_its_whole_path(record):
    rows = [{"v": 1}, {"v": "many"}]
    for annotation, value, path in [
        (list[record], rows, "$.x[1].v"),
        (list[record | None], rows, "$.x[1].v"),
        (Box[list[record]], {"v": rows}, "$.x.v[1].v"),
    ]:
        with pytest.raises(ArgumentError) as caught:
            received(annotation, value)
        assert str(caught.value).split(" - at ")[1:] == [f"`{path}`"]


async def test_kwargs_get_the_arguments_of_an_own_schema():
    server = Server()

    @server.tool(input_schema=OWNER)
    def echo(ctx: Context, **where):
        return where

    async with server, Client.local(server) as client:
        assert (await client.call_tool("echo", {"owner": "ann", "n": 1})).structured == {"owner": "ann", "n": 1}
        assert (await client.call_tool("echo", {})).is_error
        assert "Unknown argument `ctx`" in (await client.call_tool("echo", {"owner": "ann", "ctx": 1})).text


def with_list(rows: list[str]): ...
def with_model(arguments: Model): ...
def with_context(owner: Context, **rest): ...


@pytest.mark.parametrize(
    "handler",
    [lambda: 0, lambda owner: 0, lambda owner, **rest: 0, lambda *all: 0, with_list, with_model, with_context],
)
def test_a_signature_that_cannot_get_the_arguments_is_refused(handler):
    with pytest.raises(TypeError, match="Cannot use"):
        Server().tool(handler, name="it", input_schema=OWNER)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (dict, "no"),
        (list[Packed], "no"),
        (Model, 1),
        (int, "1"),
        (str, {"a": 1}),
        (str | None, 1),
        (str, None),
        (None, "done"),
        (None, {"a": 1}),
        (bytes, "text"),
        (bytes, None),
        (bytes, [1]),
    ],
)
async def test_a_result_of_the_wrong_kind_is_blamed(annotation, value):
    def wrong():
        return value

    wrong.__annotations__ = {"return": annotation}
    server = Server(show_errors=True)
    server.tool(wrong)
    async with server, Client.local(server) as client:
        result = await client.call_tool("wrong")
    assert result.is_error
    assert "The result does not fit" in result.text
    assert "argument" not in result.text.lower()


@pytest.mark.parametrize(
    ("annotation", "value"), [(None, None), (str | None, None), (bytes, b"a"), (bytes | str, "a"), (str, Path("a"))]
)
async def test_a_result_of_a_plain_kind_passes(annotation, value):
    def right():
        return value

    right.__annotations__ = {"return": annotation}
    server = Server()
    server.tool(right)
    async with server, Client.local(server) as client:
        assert not (await client.call_tool("right")).is_error


def test_a_whole_number_is_not_rounded_for_a_float():
    odd, model = 2**53 + 1, pydantic.create_model("Row", v=(float, ...))
    refused = [(float, odd), (float, -odd), (float, str(odd)), (list[float], [1, odd]), (Box[float], {"v": odd})]
    refused += [(int, f"{odd}.0"), (int, msgspec.Raw(f"{odd}.0")), (Box[int], {"v": msgspec.Raw(f"{odd}.0")})]
    for annotation, value in [*refused, (model, {"v": odd})]:
        with pytest.raises(ArgumentError, match=f"too few digits for {odd}"):
            received(annotation, value)
    assert received(list[float], [2**53, 2**60, 10**23, 0.12345678901234567]) == [
        2**53,
        2**60,
        1e23,
        0.12345678901234567,
    ]
    assert received(tuple[float, int, str], [1, odd, str(odd)]) == (1, odd, str(odd))


def test_a_local_named_tuple_keeps_its_schema_and_its_values():
    def factory():
        class Size(enum.Enum):
            small = "small"
            large = "large"

        class Pair(NamedTuple):
            size: "Size"
            note: bytes | str = ""

        def echo(pair: Pair) -> Pair: ...

        return Function(echo), Pair, Size

    function, pair, size = factory()
    for schema in (function.input_schema["properties"]["pair"], function.output.schema["properties"]["result"]):
        assert (schema["prefixItems"][0]["enum"], schema["minItems"]) == (["small", "large"], 1)
    got = function.bind({"pair": ["small", "test"]})["pair"]
    assert (type(got), got) == (pair, (size.small, "test"))
    assert function.bind({"pair": ["large"]})["pair"] == (size.large, "")
    assert function.output.encode(got) == b'["small","test"]'


SCALE = ["low", "medium", "high"]
Level = enum.Enum("Level", {word: word for word in SCALE})


@pytest.mark.parametrize("choices", [Literal["low", "medium", "high"], Level])
def test_choices_keep_their_order(choices):
    struct = msgspec.defstruct("Row", [("v", choices)])
    for annotation in (choices, choices | None, list[choices], Box[choices], struct, Annotated[choices, "How much"]):
        text = json.dumps(taking(annotation).input_schema)
        assert f'"enum": {json.dumps(SCALE)}' in text
        assert "aifei" not in text


def test_only_an_authors_titles_are_listed():
    class Event(pydantic.BaseModel):
        title: str
        level: Level
        typed: Box[int]
        when: int = pydantic.Field(title="Start")

    for annotation in (Level, Packed, Typed, Box[int], Model, Annotated[Any, pydantic.Field()]):
        assert "title" not in json.dumps(taking(annotation).input_schema)
    event = taking(Event).input_schema["properties"]["x"]
    assert event["properties"].pop("title") == {"type": "string"}
    assert event["properties"]["when"].pop("title") == "Start"
    assert "title" not in json.dumps(event["properties"])
    assert "title" not in event


@pytest.mark.parametrize(
    "sections",
    [
        "Args:\n    x: A number.\n\nReturns:\n    The sum,\n    rounded.\n\nRaises:\n    ValueError: Never.\n",
        "Returns: The sum.\n",
        "Returns\n-------\nint\n    The sum.\n\nRaises\n------\nValueError\n    Never.\n\nKeyError\n    Never.\n",
        ":param x: A number.\n:returns: The sum,\n    rounded.\n:rtype: int\n:raises ValueError: Never.\n",
    ],
)
def test_a_description_has_no_section_on_results(sections):
    def add(x: int): ...

    add.__doc__ = f"Add.\n\nReturns at once.\n\n{sections}\nUse it often."
    assert Function(add).description.split() == ["Add.", "Returns", "at", "once.", "Use", "it", "often."]


def test_a_struct_keeps_its_defaults_and_names():
    class Row(msgspec.Struct, kw_only=True, rename="camel"):
        seen_by: list[str] = msgspec.field(default_factory=lambda: ["ann"])
        level: Level
        size: int = 3

    assert received(Row, {"level": "low"}) == Row(seen_by=["ann"], level=Level.low, size=3)
    assert received(Row, {"level": "low", "seenBy": []}).seen_by == []


@pytest.mark.parametrize("base", [TypedDict, msgspec.Struct, pydantic.BaseModel])
def test_a_class_that_is_local_to_a_factory_keeps_its_schema(base):
    def make():
        @dataclass
        class Address:
            city: str

        class Person(base):
            address: "Address"

        def find() -> "Person": ...

        return Function(find)

    assert make().output.schema["properties"]["address"]["required"] == ["city"]
