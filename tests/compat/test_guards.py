"""Whatever guards something is honoured or refused, and never ignored."""

import asyncio
import time

import aiohttp
import pytest
from starlette.responses import JSONResponse

import aifei.mcp
from aifei import compat
from aifei.compat import Client, FastMCP, MCPServer, Middleware, ToolError
from tests.support import free_port, serving, until, wait_for_port

TOKENS = {"good": {"client_id": "ann", "scopes": ["read"]}, "weak": {"client_id": "bob"}}
TOKENS["old"] = TOKENS["good"] | {"expires_at": 1}


class Greeter(Middleware):
    def on_initialize(self, context, call_next): ...


class OwnApp(FastMCP):
    def http_app(self, *args, **options): ...


def guarded():
    return FastMCP(auth=compat.StaticTokenVerifier(TOKENS, required_scopes=["read"]))


@pytest.mark.parametrize(
    "attempt",
    [
        lambda: FastMCP(auth=object()),
        lambda: MCPServer(token_verifier=object()),
        lambda: FastMCP(exclude_tags={"admin"}),
        lambda: FastMCP(strict_input_validation=True),
        lambda: FastMCP(middleware=[Greeter()]),
        lambda: FastMCP().tool(lambda: 1, auth=lambda ctx: False),
        lambda: FastMCP().tool(lambda: 1, enabled=False),
        lambda: FastMCP().tool(lambda secret=1: 1, exclude_args=["secret"]),
        lambda: FastMCP().run("http", middleware=[object()]),
        lambda: OwnApp().run("http"),
        lambda: asyncio.run(OwnApp().run_http_async()),
        lambda: setattr(guarded(), "auth", None),
        lambda: type("Own", (MCPServer,), {"call_tool": lambda self: None}),
    ],
)
def test_a_guard_that_cannot_be_honoured_is_refused(attempt):
    with pytest.raises(TypeError, match=r"cannot|would pass by"):
        attempt()


def test_authentication_from_the_environment_is_refused(monkeypatch):
    monkeypatch.setenv("FASTMCP_SERVER_AUTH", "some.Provider")
    with pytest.raises(TypeError, match="FASTMCP_SERVER_AUTH"):
        FastMCP().http_app()


async def test_tokens_hosts_and_routes_over_http():
    server, port = guarded(), free_port()

    @server.tool
    def who() -> list:
        return [compat.get_access_token().client_id, "authorization" in compat.get_http_headers()]

    @server.custom_route("/echo/{word}", methods=["POST"])
    async def echo(request):
        return JSONResponse([request.path_params["word"], await request.json()], 201)

    url = f"http://127.0.0.1:{port}"
    running = asyncio.create_task(server.run_async("http", port=port, path="/at"))
    await asyncio.to_thread(wait_for_port, port)
    async with aifei.mcp.Client.http(f"{url}/at", headers={"Authorization": "Bearer good"}) as client:
        assert (await client.call_tool("who")).text == '["ann",false]'
    async with aiohttp.ClientSession(url) as http:
        for token, status in {"": 401, "wrong": 401, "old": 401, "weak": 403}.items():
            assert (await http.post("/at", json={}, headers={"Authorization": f"Bearer {token}"})).status == status
        response = await http.post("/echo/a", json=1)
        assert (response.status, await response.json()) == (201, ["a", 1])
    running.cancel()
    await asyncio.wait([running])


async def test_a_call_outlasts_the_expiry_of_its_token():
    asked = []

    class Expiring(compat.TokenVerifier):
        async def verify_token(self, token):
            asked.append(token)
            return compat.AccessToken(token, "ann", expires_at=expires)

    server, expires = FastMCP(auth=Expiring(), limits=aifei.mcp.Limits(recheck=0.05)), time.time() + 600

    @server.tool
    async def slow() -> float:
        await until(lambda: time.time() > expires)
        asked.clear()
        await until(lambda: len(asked) > 2)
        return compat.get_access_token().expires_at

    async with serving(server.http_app()) as url:
        async with aifei.mcp.Client.http(f"{url}/mcp", headers={"Authorization": "Bearer t"}) as client:
            await client.list_tools()
            expires = time.time() + 3
            assert float((await client.call_tool("slow")).text) == expires


async def test_the_allowed_origins_hold_in_an_app():
    security = compat.TransportSecuritySettings(allowed_hosts=["127.0.0.1:*"], allowed_origins=["https://a.example"])
    port = free_port()
    async with serving(compat.SdkFastMCP(transport_security=security).streamable_http_app(), port):
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as http:
            for origin, refused in {"https://a.example": False, "https://b.example": True}.items():
                assert ((await http.post("/mcp", json={}, headers={"Origin": origin})).status == 403) is refused


async def test_middleware_filters_refuses_and_changes():
    class Guard(Middleware):
        async def on_list_tools(self, context, call_next):
            return [tool for tool in await call_next(context) if tool.name != "secret"]

        async def on_call_tool(self, context, call_next):
            if context.message.name == "secret":
                raise ToolError("Not for you.")
            await context.fastmcp_context.set_state("mark", "!", serializable=False)
            context.message.arguments["word"] += "?"
            return await call_next(context)

    server = FastMCP(middleware=[Guard()])
    server.tool(lambda: "leak", name="secret")

    @server.tool
    async def say(word: str, ctx: compat.Context) -> str:
        return word + await ctx.get_state("mark")

    async with Client(server) as client:
        assert [tool.name for tool in await client.list_tools()] == ["say"]
        assert (await client.call_tool("say", {"word": "a"})).data == "a?!"
        with pytest.raises(ToolError, match="Not for you"):
            await client.call_tool("secret")
