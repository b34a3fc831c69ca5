"""What a caller is told when an API repeats our key, or redirects after a write."""

import asyncio

import pytest

from tests.openapi.recording import one

KEY = {"schemes": {"key": {"type": "apiKey", "in": "query", "name": "api_key"}}, "security": [{"key": []}]}


@pytest.mark.parametrize("media_type", ["application/json", "text/plain"])
async def test_a_key_in_the_link_to_the_next_page_is_hidden(api, connect, media_type):
    body = b'{"owner":"acme-corp","next":"/x?page=2&api_key=top%2Bsecret","key":"top+secret"}'
    api.answers["/x"] = 200, {"content-type": media_type}, body
    client = await connect(one(**KEY), auth={"key": "top+secret"}, headers={"X-Tenant": "acme-corp"})
    result = await client.call_tool("it")
    assert result.text == '{"owner":"acme-corp","next":"/x?page=2&api_key=[hidden]","key":"[hidden]"}'
    assert "secret" not in str(result.structured)


async def test_an_error_after_a_write_says_that_the_write_was_carried_out(api, connect):
    api.answers |= {"/x": (303, {"location": "/y"}, b""), "/y": (503, {}, b"Try again.")}
    result = await (await connect(one(method="post"))).call_tool("it")
    assert result.is_error and "POST was carried out" in result.text and "HTTP 503" in result.text


async def test_a_broken_connection_after_a_write_says_so_too(connect):
    async def answer_only_the_write(reader, writer):
        if (await reader.readuntil(b"\r\n\r\n")).startswith(b"POST"):
            writer.write(b"HTTP/1.1 303 See Other\r\nLocation: /y\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(answer_only_the_write, "127.0.0.1", 0) as listener:
        client = await connect(one(method="post"), base_url=f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}")
        result = await client.call_tool("it")
    assert result.is_error and "POST was carried out" in result.text


@pytest.mark.parametrize("status", [200, 400])
@pytest.mark.parametrize(
    "echo",
    [
        r"top\/secret+1=",
        r"top/secret\u002B1\u003d",
        "top%2fsecret%2b1%3d",
        "top/secret%2B1%3D",
        "top%252Fsecret%252B1%253D",
        "top&#x2F;secret&#43;1=",
        "top/secret 1=",
    ],
)
async def test_a_key_is_hidden_however_the_api_escapes_it(api, connect, status, echo):
    api.answers["/x"] = status, {"content-type": "application/json"}, f'{{"next":"/x?api_key={echo}"}}'.encode()
    result = await (await connect(one(**KEY), auth={"key": "top/secret+1="})).call_tool("it")
    assert result.text.endswith('{"next":"/x?api_key=[hidden]"}')


@pytest.mark.parametrize("spelled", ["\\", "\\\\", "%5C"])
async def test_a_key_with_many_backslashes_is_hidden_among_more_of_them(api, connect, spelled):
    api.answers["/x"] = 400, {"content-type": "text/plain"}, ("\\" * 80 + f" a{spelled * 40}z").encode()
    result = await (await connect(one(**KEY), auth={"key": "a" + "\\" * 40 + "z"})).call_tool("it")
    assert result.text.endswith("\\ [hidden]")
