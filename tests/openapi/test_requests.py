"""What reaches the API for a call's arguments."""

import email
import json

import pytest

from aifei.mcp.server.catalog.overrides import Override
from tests.openapi.recording import INTEGER, STRING, content, document, one, parameter, record

LIST, MAP = ["blue", "black"], {"R": 100, "G": 200}


@pytest.mark.parametrize(
    ("place", "style", "explode", "expected"),
    [
        ("path", "simple", False, ["blue", "blue,black", "R,100,G,200"]),
        ("path", "simple", True, ["blue", "blue,black", "R=100,G=200"]),
        ("path", "label", False, [".blue", ".blue,black", ".R,100,G,200"]),
        ("path", "label", True, [".blue", ".blue.black", ".R=100.G=200"]),
        ("path", "matrix", False, [";c=blue", ";c=blue,black", ";c=R,100,G,200"]),
        ("path", "matrix", True, [";c=blue", ";c=blue;c=black", ";R=100;G=200"]),
        ("query", "form", False, ["c=blue", "c=blue,black", "c=R,100,G,200"]),
        ("query", "form", True, ["c=blue", "c=blue&c=black", "R=100&G=200"]),
        ("query", "spaceDelimited", False, ["c=blue", "c=blue%20black", "c=R%20100%20G%20200"]),
        ("query", "pipeDelimited", False, ["c=blue", "c=blue%7Cblack", "c=R%7C100%7CG%7C200"]),
        ("query", "deepObject", True, ["c=blue", "c%5B0%5D=blue&c%5B1%5D=black", "c%5BR%5D=100&c%5BG%5D=200"]),
        ("header", "simple", False, ["blue", "blue,black", "R,100,G,200"]),
        ("header", "simple", True, ["blue", "blue,black", "R=100,G=200"]),
        ("cookie", "form", False, ["c=blue", "c=blue,black", "c=R,100,G,200"]),
        ("cookie", "cookie", True, ["c=blue", "c=blue; c=black", "R=100; G=200"]),
    ],
)
async def test_styles(api, connect, place, style, explode, expected):
    path = "/x/{c}" if place == "path" else "/x"
    client = await connect(one(parameter("c", place, style=style, explode=explode), path=path))
    for value in ("blue", LIST, MAP):
        await client.call_tool("it", {"c": value})
    sent = [seen.headers.get("c") or seen.headers.get("cookie") or seen.target[3:] for seen in api.seen]
    assert sent == expected


@pytest.mark.parametrize(
    ("arguments", "target"),
    [
        ({}, "/x"),
        ({"a": None}, "/x"),
        ({"a": ""}, "/x?a="),
        ({"a": False, "n": 0}, "/x?a=false&n=0"),
        ({"n": 2.0}, "/x?n=2"),
        ({"a": []}, "/x"),
        ({"csv": []}, "/x?csv="),
        ({"csv": ["a,b", "c"]}, "/x?csv=a%2Cb,c"),
        ({"a": "x&n=1#é +"}, "/x?a=x%26n%3D1%23%C3%A9%20%2B"),
        ({"raw": "a/b:c%20&n=1#%"}, "/x?raw=a/b:c%20%26n=1%23%25"),
        ({"json": {"a": [1]}}, "/x?json=%7B%22a%22%3A%5B1%5D%7D"),
    ],
)
async def test_absent_null_and_empty_in_a_query(api, connect, arguments, target):
    parameters = [parameter("a"), parameter("n", schema=INTEGER | {"default": 5}), parameter("csv", explode=False)]
    parameters += [parameter("raw", allowReserved=True), {"name": "json", "in": "query"} | content({}, required=False)]
    await (await connect(one(*parameters))).call_tool("it", arguments)
    assert api.last.target == target


async def test_absent_null_and_empty_in_a_body(api, connect):
    schema = record(note=STRING | {"nullable": True}, name=STRING, tags={"type": "array"})
    client = await connect(one(method="patch", body=content(schema)))
    for arguments in ({}, {"note": None}, {"note": "", "tags": []}):
        await client.call_tool("it", arguments)
        assert (json.loads(api.last.body), api.last.headers["content-type"]) == (arguments, "application/json")
    assert (await client.call_tool("it", {"name": None})).is_error


async def test_an_optional_body_is_sent_whole_or_not_at_all(api, connect):
    client = await connect(one(method="post", body=content(record("a", a=STRING, b=STRING), required=False)))
    await client.call_tool("it", {})
    assert api.last.body == b"" and "content-type" not in api.last.headers
    assert "`a` is required" in (await client.call_tool("it", {"b": "x"})).text
    assert len(api.seen) == 1


async def test_names_that_clash_or_are_not_legal(api, connect):
    parameters = [parameter("id"), parameter("id", "path"), parameter("StartTime<"), parameter("StartTime")]
    body = content(record(id=STRING, name=STRING, **{"$ref": STRING}))
    client = await connect(one(*parameters, path="/x/{id}", method="put", body=body))
    [tool] = await client.list_tools()
    assert list(tool.input_schema["properties"]) == [
        "id",
        "query_id",
        "StartTime_lt",
        "StartTime",
        "body_id",
        "name",
        "ref",
    ]
    for spelling in ({"StartTime_lt": "t", "ref": "r"}, {"StartTime<": "t", "$ref": "r"}):
        await client.call_tool("it", {"id": "1", "query_id": "2", "body_id": "3"} | spelling)
        assert (api.last.target, json.loads(api.last.body)) == ("/x/1?id=2&StartTime%3C=t", {"id": "3", "$ref": "r"})


async def test_wrong_arguments_send_nothing(api, connect):
    client = await connect(one(parameter("limit", schema=INTEGER, required=True)))
    assert "Did you mean `limit`?" in (await client.call_tool("it", {"limt": 1})).text
    assert "$.limit" in (await client.call_tool("it", {"limit": "many"})).text
    assert "required" in (await client.call_tool("it", {})).text
    assert api.seen == []


USERS = document(
    {
        "/users/{id}": {"get": {"operationId": "it"}},
        "/users": {"post": {"operationId": "create"}},
        "/users/me": {"get": {"operationId": "me"}},
        "/users/{id}/keys": {"get": {"operationId": "keys"}},
        "/users/{id}:export": {"get": {"operationId": "export"}},
    }
)


@pytest.mark.parametrize(
    "value",
    ["", ".", "..", "../admin", "a/../..", "%2e%2e", "..\\x", "..;", "/", "me", "ME", "me/", "1/keys", "1:export"],
)
async def test_a_value_cannot_reach_another_path(api, connect, value):
    result = await (await connect(USERS, allow=["it"])).call_tool("it", {"id": value})
    assert (result.is_error, api.seen) == (True, [])


@pytest.mark.parametrize(
    ("value", "sent"),
    [("a/b", "a%2Fb"), ("?x=1#y", "%3Fx%3D1%23y"), ("a@b c", "a%40b%20c"), ("1..2", "1..2"), ("50%", "50%25")],
)
async def test_a_path_value_is_escaped(api, connect, value, sent):
    await (await connect(USERS, base_url=f"{api.url}/v1/")).call_tool("it", {"id": value})
    assert api.last.target == f"/v1/users/{sent}"


async def test_a_value_cannot_reach_another_header_cookie_or_parameter(api, connect):
    parameters = [parameter("X-Note", "header"), parameter("Host", "header"), parameter("c", "cookie")]
    parameters += [parameter("filter"), parameter("owner"), parameter("raw", "cookie", style="cookie")]
    client = await connect(one(*parameters), tools={"it": Override(fixed={"owner": "acme"})})
    wrong = [{"X-Note": "a\r\nX-Admin: 1"}, {"Host": "other"}, {"raw": "a; admin=1"}, {"owner": "other"}]
    for arguments in [*wrong, {"filter": {"owner": "other"}}, {"filter": {"Owner[]": "other"}}]:
        assert (await client.call_tool("it", arguments)).is_error, arguments
    assert api.seen == []
    await client.call_tool("it", {"c": "a; admin=1"})
    assert (api.last.target, api.last.headers["cookie"]) == ("/x?owner=acme", "c=a%3B%20admin%3D1")


async def test_a_form(api, connect):
    schema = record(name=STRING, tags={"type": "array"}, card={"type": "object"}, meta={"type": "object"}, on={})
    encoding = {"card": {"style": "deepObject", "explode": True}}
    client = await connect(
        one(method="post", body=content(schema, "application/x-www-form-urlencoded", encoding=encoding))
    )
    await client.call_tool(
        "it", {"name": "a&b", "tags": [1, 2], "card": {"a": [{"b": True}]}, "meta": {"k": 1}, "on": None}
    )
    assert api.last.body == b"name=a%26b&tags=1&tags=2&card%5Ba%5D%5B0%5D%5Bb%5D=true&meta=%7B%22k%22%3A1%7D"


def parts_of(seen):
    message = email.message_from_bytes(f"Content-Type: {seen.headers['content-type']}\r\n\r\n".encode() + seen.body)
    return [
        (
            it.get_param("name", header="content-disposition"),
            it.get_filename(),
            it["content-type"],
            it.get_payload(decode=True),
        )
        for it in message.get_payload()
    ]


async def test_multipart(api, connect):
    files = {"type": "array", "items": {"type": "string", "format": "binary"}}
    client = await connect(
        one(method="post", body=content(record(files=files, meta={}, n=INTEGER), "multipart/form-data"))
    )
    await client.call_tool("it", {"files": ["AP8=", {"text": "é", "filename": 'a"\r\n.txt'}], "meta": {"a": 1}, "n": 3})
    assert parts_of(api.last) == [
        ("files", "files", "application/octet-stream", b"\0\xff"),
        ("files", "a%22%0D%0A.txt", "text/plain", "é".encode()),
        ("meta", None, "application/json", b'{"a":1}'),
        ("n", None, None, b"3"),
    ]
    assert "not base64" in (await client.call_tool("it", {"files": ["plain text!"]})).text
    assert (await client.call_tool("it", {"files": [{"text": "", "media_type": "a/b\r\nX: 1"}]})).is_error


@pytest.mark.parametrize(
    ("media_type", "schema", "value", "sent", "sent_as"),
    [
        ("image/png", {}, "AP8=", b"\0\xff", "image/png"),
        ("image/*", {}, {"base64": "AP8=", "media_type": "image/gif"}, b"\0\xff", "image/gif"),
        ("text/plain", STRING, "é", "é".encode(), "text/plain; charset=utf-8"),
        ("application/xml", record(a=STRING), "<a/>", b"<a/>", "application/xml"),
        ("application/json", {"type": "array"}, [1], b"[1]", "application/json"),
        ("*/*", {"type": "object"}, {"a": 1}, b'{"a":1}', "application/json"),
    ],
)
async def test_a_whole_body(api, connect, media_type, schema, value, sent, sent_as):
    await (await connect(one(method="put", body=content(schema, media_type)))).call_tool("it", {"body": value})
    assert (api.last.body, api.last.headers["content-type"]) == (sent, sent_as)


async def test_an_undeclared_path_variable_takes_text_or_a_number(api, connect):
    client = await connect(one(path="/x/{id}"))
    for value in (7, "07"):
        await client.call_tool("it", {"id": value})
    assert [seen.target for seen in api.seen] == ["/x/7", "/x/07"]


async def test_server_variables_and_an_operations_own_server(api, connect):
    port = api.url.rpartition(":")[2]
    variables = {"port": {"default": "0"}, "stage": {"default": "v1", "enum": ["v1", "v2"]}}
    paths = {"/a": {"get": {}}, "/b": {"get": {"servers": [{"url": f"{api.url}/own"}]}}}
    given = document(paths, servers=[{"url": "http://127.0.0.1:{port}/{stage}", "variables": variables}])
    client = await connect(given, base_url=None, variables={"port": port})
    await client.call_tool("get_a")
    await client.call_tool("get_b")
    assert [seen.target for seen in api.seen] == ["/v1/a", "/own/b"]
    with pytest.raises(ValueError, match="one of: v1, v2"):
        await connect(given, base_url=None, variables={"stage": "v3"})
    with pytest.raises(ValueError, match="did you mean 'stage'"):
        await connect(given, base_url=None, variables={"stag": "v2"})


async def test_swagger_2(api, connect):
    def listed(name, form):
        return {"name": name, "in": "query", "type": "array", "items": STRING} | (
            {"collectionFormat": form} if form else {}
        )

    lists = [listed(form or "plain", form) for form in (None, "ssv", "tsv", "pipes", "multi")]
    upload = [{"name": "file", "in": "formData", "type": "file"}, {"name": "n", "in": "formData", "type": "integer"}]
    body = [{"name": "pet", "in": "body", "required": True, "schema": {"$ref": "#/definitions/Pet"}}]
    given = {
        "swagger": "2.0",
        "host": api.url.removeprefix("http://"),
        "basePath": "/v2",
        "schemes": ["http"],
        "paths": {"/x": {"get": {"parameters": lists}, "post": {"parameters": upload}, "put": {"parameters": body}}},
        "definitions": {"Pet": record(name=STRING | {"x-nullable": True})},
        "securityDefinitions": {"login": {"type": "basic"}},
        "security": [{"login": []}],
    }
    client = await connect(given, base_url=None, auth={"login": ("a", "b")})
    await client.call_tool("get_x", {each["name"]: ["a", "b"] for each in lists})
    assert api.last.target == "/v2/x?plain=a,b&ssv=a%20b&tsv=a%09b&pipes=a%7Cb&multi=a&multi=b"
    await client.call_tool("post_x", {"file": "AP8=", "n": 1})
    assert parts_of(api.last) == [("file", "file", "application/octet-stream", b"\0\xff"), ("n", None, None, b"1")]
    await client.call_tool("put_x", {"name": None})
    assert (api.last.body, api.last.headers["authorization"]) == (b'{"name":null}', "Basic YTpi")


async def test_openapi_3_2(api, connect):
    whole = {"name": "q", "in": "querystring"} | content(record(a=STRING), "application/x-www-form-urlencoded")
    search = {"requestBody": {"content": {"application/json": {"$ref": "#/components/mediaTypes/Search"}}}}
    given = document({"/x": {"query": search, "additionalOperations": {"COPY": {"parameters": [whole]}}}}, "3.2.0")
    given["components"]["mediaTypes"] = {"Search": {"schema": record(text=STRING)}}
    client = await connect(given)
    await client.call_tool("query_x", {"text": "hi"})
    await client.call_tool("copy_x", {"q": {"a": "b c"}})
    assert [(it.method, it.target, it.body) for it in api.seen] == [
        ("QUERY", "/x", b'{"text":"hi"}'),
        ("COPY", "/x?a=b%20c", b""),
    ]


async def test_a_path_with_a_query_or_a_fragment_of_its_own(api, connect):
    client = await connect(one(parameter("n"), path="/x/{key+}?action=list&n={n}#second"))
    await client.call_tool("it", {"key": "a/b?", "n": 1})
    assert api.last.target == "/x/a/b%3F?action=list&n=1"
