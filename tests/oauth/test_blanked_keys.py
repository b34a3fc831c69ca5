"""A user's key is blanked because of where it comes from, whatever it is sent as."""

import json
import sys

import pytest
from aiohttp import web

from aifei.mcp import Client, Server, User
from tests.gateway import echoing_upstream
from tests.oauth.issuer import answering
from tests.oauth.test_account import USERS, from_file, send  # noqa: F401
from tests.oauth.test_protected_server import bearer
from tests.support import ROOT, serving

VALUES = {"X-Shop": "at ${user.secrets.shop}", "X-Folder": "home-of-${user.id}"}


async def echo(request):
    return web.Response(text=json.dumps(dict(request.headers)))


@pytest.mark.parametrize("kind", ["stdio", "http", "api"])
async def test_a_key_under_a_neutral_name_is_blanked(kind, from_file, stack):  # noqa: F811
    if kind == "stdio":
        entry = {"command": [sys.executable, "-m", echoing_upstream.__name__], "cwd": str(ROOT), "env": VALUES}
    elif kind == "http":
        url = await stack.enter_async_context(serving(echoing_upstream.echoing_server().asgi()))
        entry = {"url": f"{url}/mcp", "headers": VALUES}
    else:
        entry = {"openapi": "api.yml", "baseUrl": await stack.enter_async_context(answering(echo)), "headers": VALUES}
    origin = await from_file({"shop": entry}, auth=USERS)
    await send(origin, "ada", "save-key", name="shop", value="plain-words")
    async with Client.http(f"{origin}/mcp", headers=bearer("ada-token")) as client:
        text = (await client.call_tool("shop_me" if kind == "api" else "shop_show")).text
    assert "at [hidden]" in text and "plain-words" not in text and "home-of-ada" in text


async def test_a_key_that_a_function_puts_in_a_variable_is_blanked(stack):
    async def variables(user, ctx):
        return {"SHOP": f"at {await key(user, ctx)}"}

    server = Server("acme", authorize=lambda request: "authorization" in request.headers and User("ada"))
    key = server.add_secret("shop")
    server.mount(Client.stdio(sys.executable, "-m", echoing_upstream.__name__, cwd=ROOT), env=variables)
    origin = await stack.enter_async_context(serving(server.asgi()))
    await send(origin, "ada", "save-key", name="shop", value="plain-words")
    async with Client.http(f"{origin}/mcp", headers=bearer("ada-token")) as client:
        assert (await client.call_tool("show")).structured["env"]["SHOP"] == "at [hidden]"
