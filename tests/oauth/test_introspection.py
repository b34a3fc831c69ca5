"""Our server behind Introspection."""

import asyncio
import time

import pytest
from aiohttp import BasicAuth, web

from aifei.mcp import Client, Introspection
from tests.oauth.conftest import notes_server
from tests.oauth.issuer import answering
from tests.oauth.test_protected_server import bearer, call, status
from tests.support import serving

AUDIENCE = "https://mcp.example/mcp"


@pytest.fixture
def opaque(stack):
    class Endpoint:
        def __init__(self):
            self.asked, self.changes, self.down = [], {}, False

        async def __call__(self, request):
            self.asked.append(token := (await request.post())["token"])
            await asyncio.sleep(0.01)
            if self.down or BasicAuth.decode(request.headers["Authorization"])[:2] != ("server", "hush"):
                return web.json_response({"error": "invalid_client", "error_description": token}, status=401)
            claims = {"active": token.startswith("good"), "sub": token, "aud": [AUDIENCE], "scope": "read write"}
            return web.json_response(claims | self.changes)

    async def start(**options):
        address = await stack.enter_async_context(answering(endpoint := Endpoint()))
        auth = Introspection(address, client_id="server", client_secret="hush", audience=AUDIENCE, **options)
        return endpoint, await stack.enter_async_context(serving(notes_server(auth).asgi())) + "/mcp"

    return start


async def test_a_token_is_asked_about_once(opaque):
    endpoint, url = await opaque(issuer="https://login.example")
    assert await asyncio.gather(*(status(url, "good-ada") for _ in range(5))) == [200] * 5
    async with Client.http(url, headers=bearer("good-ada")) as client:
        assert [(await client.call_tool(name)).text for name in ("whoami", "erase")] == ["good-ada", "erased"]
    assert endpoint.asked == ["good-ada"]
    assert "resource_metadata=" in (await call(url, None)).headers["WWW-Authenticate"]


async def test_what_the_issuer_does_not_vouch_for_is_refused(opaque):
    endpoint, url = await opaque(issuer="https://login.example", required_scopes="read")
    for changes in (
        *({"active": value} for value in (False, "false", None)),
        {"aud": None},
        {"aud": "https://mcp.example/mcp2"},
        {"iss": "https://other.example"},
        {"exp": 1},
        {"token_type": "refresh_token"},
        {"sub": None},
        {"sub": "", "client_id": ""},
    ):
        endpoint.changes = changes
        assert await status(url, "good") == 401, changes
    endpoint.changes = {"scope": "write"}
    assert await status(url, "good") == 403


@pytest.mark.parametrize(("life", "wait"), [(3600, 61), (30, 31)])
async def test_an_answer_is_used_for_a_minute_or_until_the_token_expires(opaque, monkeypatch, life, wait):
    endpoint, url = await opaque()
    endpoint.changes = {"exp": time.time() + life}
    assert await status(url, "good") == 200
    endpoint.changes, later = {"active": False}, time.time() + wait
    monkeypatch.setattr(time, "time", lambda: later)
    assert await status(url, "good") == 401


async def test_the_cache_is_bounded_and_bad_tokens_take_no_place_in_it(opaque):
    endpoint, url = await opaque(cache_size=2)
    for token in "good1", "bad1", "bad2", "bad3", "good1", "good2", "good3", "good1":
        await status(url, token)
    assert endpoint.asked == ["good1", "bad1", "bad2", "bad3", "good2", "good3", "good1"]


async def test_an_outage_is_a_503_and_is_not_remembered(opaque, caplog):
    endpoint, url = await opaque()
    endpoint.down = True
    assert await status(url, "good-secret") == 503
    assert "invalid_client" in caplog.text and "good-secret" not in caplog.text
    endpoint.down = False
    assert await status(url, "good-secret") == 200
