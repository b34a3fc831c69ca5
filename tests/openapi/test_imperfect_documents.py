"""What real APIs need beyond the letter of their documents."""

import email
import json

import pytest

from aifei.mcp import Override
from tests.openapi.recording import STRING, content, document, one, parameter, record

JSON, MULTIPART = {"content-type": "application/json"}, "multipart/form-data"
NOTE = {"text": "hello", "filename": "a.txt"}


def parts_of(seen):
    message = email.message_from_bytes(f"Content-Type: {seen.headers['content-type']}\r\n\r\n".encode() + seen.body)
    assert message.is_multipart() and not message.defects
    name = {"param": "name", "header": "content-disposition"}
    return [(it.get_param(**name), it.get_filename(), it.get_payload()) for it in message.get_payload()]


@pytest.mark.parametrize(
    ("name", "value", "is_part"),
    [
        ("link", '</x?cursor=c4>; rel="next last"', True),
        ("link", "</x?page=1>; rel=prev", False),
        ("x-total-count", "44", True),
        ("x-total-count", "2", False),
        ("x-wp-total", "3", True),
        ("x-next-page", "2", True),
        ("x-ms-continuation", "abc", True),
        ("x-hasmore", "false", False),
        ("content-range", "0-1/44", False),
    ],
)
async def test_headers_on_paging_reach_the_caller(api, connect, name, value, is_part):
    api.answers["/x"] = 200, JSON | {name: value}, b"[1,2]"
    result = await (await connect(one())).call_tool("it")
    assert result.structured == {"result": [1, 2], "paging": {name: value}}
    assert value in result.content[1].text
    assert ("only a part" in result.text) == is_part


async def test_other_headers_and_credentials_stay_out(api, connect):
    client = await connect(one(), headers={"X-Key": "the-secret"})
    others = {"link": "</a.css>; rel=preload", "x-ratelimit-total": "9", "x-total-time": "3", "x-next-page": ""}
    api.answers["/x"] = 200, JSON | others, b"[1]"
    assert (await client.call_tool("it")).text == "[1]"
    api.answers["/x"] = 200, JSON | {"link": "</x?key=the-secret>; rel=next"}, b'{"a":1}'
    result = await client.call_tool("it")
    assert result.structured == {"a": 1}
    assert result.meta["aifei/paging"] == {"link": "</x?key=[hidden]>; rel=next"}


@pytest.mark.parametrize("rule", [{}, {"additionalProperties": False}, {"additionalProperties": STRING}])
async def test_a_record_goes_back_with_its_read_only_fields(api, connect, rule):
    counted = {"type": "integer", "readOnly": True}
    show = record("seen", name=STRING, seen=counted, parts={"type": "array", "items": record(seen=counted) | rule})
    client = await connect(one(method="put", body=content(show | rule)))
    for value in ({"name": "a"}, {"name": "a", "seen": 1, "parts": [{"seen": 2}]}):
        assert not (await client.call_tool("it", value)).is_error
        assert json.loads(api.last.body) == value
    assert (await client.call_tool("it", {"more": "b"})).is_error == (rule == {"additionalProperties": False})


async def test_a_record_goes_back_without_the_nulls_that_its_document_forbids(api, connect):
    part = record(tag=STRING, due=STRING | {"nullable": True})
    show = record("name", name=STRING, note=STRING, parts={"type": "array", "items": {"$ref": "#/x-part"}})
    client = await connect(one(method="put", body=content(show)) | {"x-part": part})
    fetched = {"name": "a", "note": None, "more": None, "parts": [{"tag": None, "due": None}]}
    result = await client.call_tool("it", fetched)
    assert not result.is_error and result.text.endswith("allows no null in them: $.note, $.parts[0].tag.")
    assert json.loads(api.last.body) == {"name": "a", "more": None, "parts": [{"due": None}]}
    assert "not sent" not in (await client.call_tool("it", {"name": "a", "more": None})).text


@pytest.mark.parametrize("method", ["put", "post"])
async def test_a_null_that_cannot_be_left_out_goes_back_as_it_is(api, connect, method):
    parts = {"type": "array", "items": {"$ref": "#/x-part"}}
    show = record("name", "parts", name=STRING, parts=parts, labels={"additionalProperties": STRING})
    query = parameter("q", "query", STRING) | {"required": True}
    client = await connect(one(query, method=method, body=content(show)) | {"x-part": record("tag", tag=STRING)})
    fetched = {"name": None, "parts": [{"tag": None}, None], "labels": {"a": None}}
    assert not (await client.call_tool("it", fetched | {"q": "a"})).is_error
    assert json.loads(api.last.body) == fetched
    for wrong, said in ({"q": None}, "$.q"), ({"parts": [{"tag": 1}]}, "$.parts[0].tag"), ({"parts": [{}]}, "tag"):
        assert said in (await client.call_tool("it", fetched | {"q": "a"} | wrong)).text
    assert (await client.call_tool("it", {"q": "a", "name": None, "parts": None})).is_error
    assert len(api.seen) == 1


async def test_a_body_that_the_document_omits_is_refused_with_the_way_to_add_it(api, connect):
    client = await connect(one(method="post"))
    assert "an override's `body`" in (await client.call_tool("it", {"body": {"job": 1}})).text
    client = await connect(one(method="post"), tools={"it": Override(body={"application/json": {}})})
    assert not (await client.call_tool("it", {"body": {"job": 1}})).is_error
    assert [seen.body for seen in api.seen] == [b'{"job":1}']


@pytest.mark.parametrize(
    ("method", "path", "required", "has_key"),
    [
        ("put", "/pets/{id}", ["id"], True),
        ("put", "/pets/{id}", [], True),
        ("patch", "/pets/{id}", ["id"], True),
        ("patch", "/pets/{id}", [], False),
    ],
)
async def test_a_records_key_goes_into_both_the_path_and_the_body(api, connect, method, path, required, has_key):
    body = content(record(*required, id={"type": "integer"}, name=STRING))
    client = await connect(document({path: {method: {"operationId": "it", "requestBody": body}}}))
    assert not (await client.call_tool("it", {"id": 7, "name": "Rex"})).is_error
    assert (api.last.target, json.loads(api.last.body)) == ("/pets/7", {"name": "Rex"} | ({"id": 7} if has_key else {}))
    await client.call_tool("it", {"id": "7", "body_id": 8})
    assert json.loads(api.last.body) == {"id": 8}


@pytest.mark.parametrize(("method", "path"), [("post", "/pets/{id}"), ("put", "/pets/{id}/owner")])
async def test_another_records_key_is_not_taken_from_the_path(api, connect, method, path):
    body = content(record("id", id=STRING, name=STRING))
    client = await connect(document({path: {method: {"operationId": "it", "requestBody": body}}}))
    assert "body_id" in (await client.call_tool("it", {"id": "7", "name": "Ann"})).text
    assert not api.seen


@pytest.mark.parametrize("name", ["Branch", "branch[]", "OWNER", "ſha"])
async def test_a_further_field_cannot_pass_for_a_listed_one(api, connect, name):
    client = await connect(one(parameter("owner"), method="put", body=content(record(branch=STRING, sha=STRING))))
    assert "could take it for" in (await client.call_tool("it", {name: "main"})).text
    assert not api.seen


@pytest.mark.parametrize(("other", "is_sent"), [("/rooms", True), ("/state/{kind}", False), ("/state/topic/", False)])
async def test_an_empty_last_value_is_sent_unless_that_is_another_path(api, connect, other, is_sent):
    client = await connect(document({"/state/{kind}/{key}": {"put": {"operationId": "it"}}, other: {"get": {}}}))
    assert (await client.call_tool("it", {"kind": "", "key": "a"})).is_error
    assert (await client.call_tool("it", {"kind": "topic", "key": ""})).is_error != is_sent
    assert [seen.target for seen in api.seen] == ["/state/topic/"] * is_sent


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (record(file={}), NOTE),
        (record(file={"description": "A picture"}), NOTE),
        (record(file={"contentMediaType": "image/png"}), NOTE),
        (record(file={"type": "string", "contentEncoding": "binary"}), NOTE),
        (record(file={"type": "array", "items": {}}), [NOTE]),
        ({"type": "string", "format": "binary"}, NOTE),
        ({"type": "array", "items": {"format": "binary"}}, [NOTE]),
    ],
)
async def test_each_form_of_a_file_is_a_file(api, connect, schema, value):
    client = await connect(one(method="post", body=content(schema, MULTIPART), version="3.1.1"))
    assert not (await client.call_tool("it", {"file": value})).is_error
    assert parts_of(api.last) == [("file", "a.txt", "hello")]


async def test_a_multipart_body_is_never_sent_without_parts(api, connect):
    client = await connect(one(method="post", body=content(record(note={}), MULTIPART)))
    await client.call_tool("it", {"note": "hi"})
    assert parts_of(api.last) == [("note", None, "hi")]
    await client.call_tool("it", {})
    assert (api.last.body, api.last.headers.get("content-type")) == (b"", None)


async def test_an_override_supplies_a_body_that_the_document_omits(api, connect):
    tools = {"it": Override(body={"application/json": {"type": "object"}})}
    await (await connect(one(method="post"), tools=tools)).call_tool("it", {"body": {"job": "backup"}})
    assert json.loads(api.last.body) == {"job": "backup"}
    with pytest.raises(ValueError, match="must map a media type"):
        Override(body={"type": "object"})


async def test_an_override_corrects_a_file_that_is_typed_as_text(api, connect):
    fields = [{"name": "file", "in": "formData", "type": "string"}, {"name": "n", "in": "query", "type": "integer"}]
    swagger = {"swagger": "2.0", "info": {}, "paths": {"/x": {"post": {"operationId": "it", "parameters": fields}}}}
    tools = {"it": Override(body={MULTIPART: record(file={"format": "binary"})})}
    await (await connect(swagger, tools=tools)).call_tool("it", {"file": NOTE, "n": 1})
    assert (api.last.target, parts_of(api.last)) == ("/x?n=1", [("file", "a.txt", "hello")])
