"""Our server behind JwtAuth."""

import asyncio
import base64
import json
import time

import aiohttp
import httpx2
import mcp
import pytest
from aiohttp import web
from joserfc import jwk
from mcp.client.oauth import BrowserAuth, ClientCredentialsAuth
from mcp.client.streamable_http import streamable_http_client

from aifei.mcp import Client, JwtAuth, RpcError
from tests.oauth.issuer import browse, new_key

STATELESS = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientCapabilities": {"elicitation": {"form": {}}},
}


def bearer(token):
    return {"Authorization": f"Bearer {token}"} if token else {}


async def post(url, token, method, params, headers=()):
    headers = {"Accept": "application/json, text/event-stream", **bearer(token), **dict(headers)}
    async with aiohttp.ClientSession() as http:
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        response = await http.post(url, json=message, headers=headers)
        await response.read()
        return response


async def call(url, token, name="whoami", **params):
    headers = {"MCP-Protocol-Version": "2026-07-28", "Mcp-Method": "tools/call", "Mcp-Name": name}
    return await post(url, token, "tools/call", {"name": name, "_meta": STATELESS, **params}, headers)


async def status(url, token):
    return (await call(url, token)).status


async def test_a_request_without_a_token_is_led_to_the_metadata(url, issuer):
    response = await call(url, None)
    address = url.replace("/mcp", "/.well-known/oauth-protected-resource/mcp")
    assert response.status == 401
    assert response.headers["WWW-Authenticate"] == f'Bearer resource_metadata="{address}", scope="read"'
    async with aiohttp.ClientSession() as http:
        for place in address, address.removesuffix("/mcp"):
            metadata = await (await http.get(place)).json()
            assert (metadata["resource"], metadata["authorization_servers"]) == (url, [issuer.url])


async def test_bad_tokens_are_refused(url, issuer):
    good, kid = issuer.token(url), issuer.keys[0].kid
    head, body, signature = good.split(".")
    unsigned = base64.urlsafe_b64encode(json.dumps({"alg": "none", "kid": kid}).encode()).decode().rstrip("=")
    shared_secret = jwk.OctKey.generate_key(256)
    bad = {
        "expired": issuer.token(url, exp=int(time.time()) - 60),
        "endless": issuer.token(url, exp=None),
        "early": issuer.token(url, nbf=int(time.time()) + 600),
        "unsigned": f"{unsigned}.{body}.",
        "stripped": f"{head}.{body}.",
        "altered": f"{head}.{issuer.token(url, sub='root').split('.')[1]}.{signature}",
        "another key": issuer.token(url, new_key()),
        "another key under our name": issuer.token(url, new_key(), {"alg": "ES256", "kid": kid}),
        "HMAC": issuer.token(url, shared_secret, {"alg": "HS256", "kid": kid}),
        "wrong audience": issuer.token(url + "2"),
        "no audience": issuer.token(None),
        "wrong issuer": issuer.token(url, iss=issuer.url + "/other"),
        "nobody's": issuer.token(url, sub=None),
        "header is a list": f"WyJhbGciXQ.{body}.{signature}",
        "garbage": "é.{.}",
    }
    assert await status(url, good) == 200
    for name, token in bad.items():
        response = await call(url, token)
        assert response.status == 401, name
        assert 'error="invalid_token"' in response.headers["WWW-Authenticate"], name
    assert issuer.paths.count("/keys") == 2  # at the start, and once for all the unknown keys


async def test_tokens_as_issuers_really_make_them(url, issuer):
    issuer.keys.append(jwk.RSAKey.generate_key(2048, auto_kid=True))
    header = {"alg": "RS256", "kid": issuer.keys[-1].kid, "typ": "at+jwt", "x5c": ["A" * 1500]}
    token = issuer.token(["another", url], header=header, scp=["write"], email="ada@example.com")
    async with Client.http(url, headers={"Authorization": f"bearer  {token}"}) as client:
        assert (await client.call_tool("claim", {"name": "email"})).text == "ada@example.com"
        assert (await client.call_tool("erase")).text == "erased"


async def test_a_token_that_was_admitted_still_expires(protect, issuer, monkeypatch):
    url = await protect(leeway=0)
    token = issuer.token(url, exp=(end := int(time.time()) + 60))
    assert [await status(url, token) for _ in range(2)] == [200, 200]
    monkeypatch.setattr(time, "time", lambda: end + 1)
    assert await status(url, token) == 401


async def test_a_new_key_works_at_once_and_a_withdrawn_one_stops(url, issuer):
    old = issuer.token(url)
    assert await asyncio.gather(*(status(url, old) for _ in range(5))) == [200] * 5
    issuer.keys = [new_key()]
    assert await asyncio.gather(*(status(url, issuer.token(url)) for _ in range(5))) == [200] * 5
    assert await status(url, old) == 401
    assert issuer.paths.count("/keys") == 2


@pytest.mark.parametrize("keys_left", [0, 1])
async def test_a_withdrawn_key_is_noticed_unprompted(protect, issuer, keys_left):
    url = await protect(keys_ttl=0.05, jwks_url=f"{issuer.url}/keys")
    token = issuer.token(url)
    assert await status(url, token) == 200
    issuer.keys = [new_key()] * keys_left
    await asyncio.sleep(0.06)
    assert await status(url, token) == 401


async def test_old_keys_outlast_a_short_outage_only(protect, issuer, caplog):
    url = await protect(keys_ttl=0.05, keys_grace=1)
    token = issuer.token(url)
    assert await status(url, token) == 200
    issuer.broken["/keys"] = lambda: web.Response(status=503)
    await asyncio.sleep(0.06)
    assert await status(url, token) == 200
    await asyncio.sleep(1)
    assert await status(url, token) == 503
    assert "HTTP 503" in caplog.text and "Traceback" not in caplog.text and token not in caplog.text


@pytest.mark.parametrize("protocol", ["2025-11-25", "2026-07-28"])
async def test_scopes_filter_the_listing(protect, issuer, protocol):
    url = await protect(implies={"owner": ["admin"], "admin": ["write", "owner"]})
    for scope, listed in ("write", True), ("read", False), ("owner", True), (None, False):
        async with Client.http(url, headers=bearer(issuer.token(url, scope=scope)), protocol=protocol) as client:
            names = [tool.name for tool in await client.list_tools()]
        assert "whoami" in names and ("erase" in names) == listed


async def test_a_missing_scope_is_a_403_that_names_it(protect, issuer):
    url = await protect(required_scopes="read")
    for scope, tool, missing in ("read", "erase", "write"), ("write", "whoami", "read"):
        response = await call(url, issuer.token(url, scope=scope), tool)
        assert response.status == 403
        for part in 'error="insufficient_scope"', f'scope="{missing}"', 'resource_metadata="http':
            assert part in response.headers["WWW-Authenticate"]


async def test_a_session_belongs_to_its_user(url, issuer):
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}
    opened = await post(url, issuer.token(url), "initialize", hello)
    session = {"Mcp-Session-Id": opened.headers["Mcp-Session-Id"], "MCP-Protocol-Version": "2025-11-25"}
    eve = issuer.token(url, sub="eve")
    assert (await post(url, eve, "tools/list", {}, session)).status in (403, 404)
    async with aiohttp.ClientSession(headers=session | bearer(eve) | {"Accept": "text/event-stream"}) as http:
        assert {(await http.request(method, url)).status for method in ("GET", "DELETE")} <= {403, 404}
    assert (await post(url, issuer.token(url), "tools/list", {}, session)).status == 200


async def test_request_state_belongs_to_its_user(url, issuer):
    asked = (await (await call(url, issuer.token(url), "confirm")).json())["result"]
    answers = {key: {"action": "accept", "content": {"sure": True}} for key in asked["inputRequests"]}
    retry = {"requestState": asked["requestState"], "inputResponses": answers}
    assert "error" in await (await call(url, issuer.token(url, sub="eve"), "confirm", **retry)).json()
    answered = await (await call(url, issuer.token(url), "confirm", **retry)).json()
    assert answered["result"]["content"][0]["text"] == "sure: True"


async def test_a_task_belongs_to_its_user(url, issuer):
    async with (
        Client.http(url, headers=bearer(issuer.token(url))) as ada,
        Client.http(url, headers=bearer(issuer.token(url, sub="eve"))) as eve,
    ):
        task = await ada.start_tool("later")
        for operation in eve.task(task.id).result, eve.task(task.id).cancel:
            with pytest.raises(RpcError):
                await operation()
        assert (await task.result()).text == "ada"


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_official_client_logs_in_and_steps_up(url, issuer, mode):
    visits = []

    async def open_url(page):
        visits.append(asyncio.create_task(browse(page)))

    async with (
        httpx2.AsyncClient(auth=BrowserAuth("official", open_url=open_url)) as http,
        mcp.Client(streamable_http_client(url, http_client=http), mode=mode) as client,
    ):
        assert (await client.call_tool("whoami")).content[0].text == "ada"
        assert (await client.call_tool("erase")).content[0].text == "erased"
    await asyncio.gather(*visits)
    assert len(issuer.logins) == 2


async def test_the_official_client_gets_in_as_a_service(url, issuer):
    issuer.clients["robot"] = {"client_secret": "hush"}
    auth = ClientCredentialsAuth(url, issuer=issuer.url, client_id="robot", client_secret="hush", scopes=["read"])
    async with httpx2.AsyncClient(auth=auth) as http, mcp.Client(streamable_http_client(url, http_client=http)) as peer:
        assert (await peer.call_tool("whoami")).content[0].text == "robot"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"issuer": "http://issuer.invalid"}, "HTTPS"),
        ({"jwks_url": "http://issuer.invalid/keys"}, "HTTPS"),
        ({"audience": ""}, "audience is empty"),
        ({"audience": "api://notes"}, "as resource"),
        ({"required_scopes": ['a"b']}, "quotes"),
    ],
)
def test_unsafe_settings_are_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        JwtAuth(**{"issuer": "https://issuer.invalid", "audience": "https://server.invalid/mcp"} | options)


async def test_the_host_of_the_resource_is_allowed_behind_a_proxy(protect, issuer):
    url = await protect(resource="https://mcp.example/mcp")
    for host, expected in ("mcp.example", 401), ("other.example", 403):
        assert (await post(url, None, "ping", {}, {"Host": host})).status == expected
