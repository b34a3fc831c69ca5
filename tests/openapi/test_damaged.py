"""Any document gives valid tools or a ValueError, and any arguments give a request on their own path or an error."""

import copy
import random
from urllib.parse import parse_qsl, unquote

import jsonschema
import pytest

from aifei.mcp import Client, Server
from tests.openapi.recording import INTEGER, STRING, content, document, one, parameter, record, ref

ROUNDS = 100
TEXTS = [
    "",
    " ",
    ".",
    "..",
    "%2e%2e",
    "a/b",
    "a\\b",
    "?k=1",
    "&key=x",
    "#",
    ";",
    "=",
    "\r\nx: y",
    "é漢",
    "{id}",
    "%",
    "me",
]
KEYWORDS = """
$ref allOf oneOf anyOf type items properties required enum nullable discriminator mapping name in schema content
style explode deepObject matrix label path query querystring header cookie body formData array object string file
null pattern ( minimum additionalProperties patternProperties prefixItems security servers url variables default
apiKey http scheme basic */* text/plain multipart/form-data # #/paths #/components/schemas/Pet #/definitions/Pet //[
$id $self
"""
WORDS = KEYWORDS.split()
FILE = {"type": "string", "format": "binary"}
PET = record("kind", kind=STRING, age=INTEGER | {"minimum": 0}, friends={"type": "array", "items": ref("Pet")})
NEW = document(
    {
        "/pets/{id}": {
            "parameters": [parameter("id", "path"), parameter("filter", style="deepObject"), parameter("X", "header")],
            "put": {"operationId": "put", "requestBody": content(ref("Cat")), "security": [{"key": []}]},
            "post": {"requestBody": content(record(photo=FILE, tags={}), "multipart/form-data", encoding={"tags": {}})},
            "patch": {"requestBody": content({"oneOf": [ref("Cat")], "discriminator": {"propertyName": "kind"}})},
            "get": {"parameters": [parameter("c", "cookie")], "responses": {"200": content(ref("Pet"))}},
        }
    },
    schemas={
        "Pet": PET | {"discriminator": {"propertyName": "kind", "mapping": {"cat": "Cat"}}},
        "Cat": {"allOf": [ref("Pet"), record(mood={"enum": ["calm"], "nullable": True}, tag={"pattern": "^a"})]},
    },
    schemes={"key": {"type": "apiKey", "in": "query", "name": "key"}},
    servers=[{"url": "https://{zone}.example/v1", "variables": {"zone": {"default": "eu", "enum": ["eu"]}}}],
)
LIST = {"type": "array", "items": STRING, "collectionFormat": "pipes"}
OLD = {
    "swagger": "2.0",
    "host": "pets.example",
    "basePath": "/v1",
    "schemes": ["https"],
    "consumes": ["application/json"],
    "securityDefinitions": {"key": {"type": "apiKey", "in": "header", "name": "Key"}},
    "definitions": {
        "Pet": record("kind", kind=STRING, friend={"$ref": "#/definitions/Pet"}) | {"discriminator": "kind"}
    },
    "paths": {
        "/pets/{id}": {
            "parameters": [{"name": "id", "in": "path"} | LIST, {"name": "tags", "in": "query"} | LIST],
            "put": {"parameters": [{"name": "pet", "in": "body", "schema": {"$ref": "#/definitions/Pet"}}]},
            "post": {
                "parameters": [{"name": "photo", "in": "formData", "type": "file"}, {"name": "a", "in": "formData"}]
            },
        }
    },
}


def any_value(rng, words, depth=2):
    kind = rng.randrange(7 if depth else 5)
    if kind == 5:
        return [any_value(rng, words, depth - 1) for _ in range(rng.randrange(3))]
    if kind == 6:
        return {rng.choice(words): any_value(rng, words, depth - 1) for _ in range(rng.randrange(3))}
    return rng.choice([None, True, False, 0, -1, 2.5, 10**30] if kind == 0 else words)


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def damaged(rng):
    whole = copy.deepcopy(rng.choice([NEW, NEW, OLD]))
    for _ in range(rng.randint(1, 4)):
        (node, key), (other, name) = rng.choices(list(places(whole)), k=2)
        key = rng.choice(WORDS + TEXTS) if isinstance(node, dict) and rng.random() < 0.5 else key
        node[key] = copy.deepcopy(other[name]) if rng.random() < 0.3 else any_value(rng, WORDS + TEXTS)
    return whole


async def test_damaged_documents(api):
    rng, served = random.Random(1), 0
    for _ in range(ROUNDS):
        whole, server = damaged(rng), Server()
        try:
            Server().add_api(whole)  # This reads the document's own servers, which are never called.
            server.add_api(whole, base_url=api.url, auth=lambda user: {"key": "secret"})
        except ValueError as error:
            assert "The OpenAPI document" in str(error), whole
            continue
        async with server, Client.local(server) as client:
            for tool in await client.list_tools():
                jsonschema.Draft202012Validator.check_schema(tool.input_schema)
                names = [name for name in tool.input_schema["properties"] if rng.random() < 0.3]
                arguments = {"id": rng.choice(["7", ["7"]])} | {name: any_value(rng, TEXTS) for name in names}
                result = await client.call_tool(tool.name, arguments)
                assert "log has the cause" not in result.text, (whole, tool.name, arguments)
                served += not result.is_error
    assert served > ROUNDS / 2


@pytest.mark.parametrize("reserved", [False, True])
async def test_any_value_stays_in_its_place(api, connect, reserved):
    rng = random.Random(2)
    given = [parameter(name, place, allowReserved=reserved) for name, place in (("p", "path"), ("q", "query"))]
    given += [parameter("h", "header"), parameter("c", "cookie")]
    client = await connect(one(*given, path="/pets/{p}/toys"))
    for _ in range(ROUNDS):
        arguments = dict.fromkeys("pqhc", "x") | {rng.choice("pqhc"): "".join(rng.choices(TEXTS, k=rng.randint(1, 3)))}
        result = await client.call_tool("it", arguments)
        if result.is_error:
            assert result.text.startswith("Invalid arguments"), arguments
            continue
        path, _, query = api.last.target.partition("?")
        assert unquote(path) == f"/pets/{arguments['p']}/toys" and not {".", ".."} & set(unquote(path).split("/"))
        [(name, value)] = parse_qsl(query, keep_blank_values=True)
        assert name == "q" and (reserved or value == arguments["q"])
        assert api.last.headers["h"] == arguments["h"].strip() and "x" not in api.last.headers
        assert unquote(api.last.headers["cookie"]) == f"c={arguments['c']}" and ";" not in api.last.headers["cookie"]
    assert len(api.seen) > ROUNDS / 2
