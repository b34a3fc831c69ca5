"""A server refuses settings that would only fail later, and reads those that people commonly type."""

import pytest

from aifei.mcp import Client, Context, Limits, Server
from tests.http.hosts import call, connected, on_own_socket, post
from tests.support import free_port


@pytest.mark.parametrize(
    ("name", "value"),
    [("max_calls", "100"), ("max_message", None), ("drain", -1), ("page_size", 0), ("keep_alive", float("nan"))],
)
def test_a_bad_limit_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"Limits.{name} must be a number"):
        Limits(**{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [("limits", {"drain": 1}), ("cache_ttl", "5"), ("authorize", "token"), ("visible", True), ("sessions", "no")],
)
def test_an_option_of_the_wrong_kind_is_refused_by_name(name, value):
    with pytest.raises(TypeError, match=f"^{name} must be"):
        Server(**{name: value})


async def test_a_local_client_may_name_its_user_by_id():
    server = Server()

    @server.tool
    def who(ctx: Context) -> str:
        return ctx.user.id

    async with Client.local(server, user="ada") as client:
        assert (await client.call_tool("who")).text == "ada"


async def test_a_host_may_be_given_as_a_url_and_an_origin_as_a_name():
    server = Server(allowed_hosts=["https://mcp.example.com/"], allowed_origins=["app.example.com"])
    server.tool(lambda: "done", name="work")
    async with on_own_socket(server.asgi()) as url, connected(url) as peer:
        for origin, status in ("https://app.example.com", 200), ("http://app.example.com", 403):
            assert (await peer.ask(call("work", {"host": "mcp.example.com", "origin": origin}))).status == status


def test_redis_has_to_be_a_url():
    with pytest.raises(ValueError, match="redis is a URL"):
        Server(redis="127.0.0.1:6379")


async def test_a_redis_that_cannot_be_used_is_logged_once_with_its_cause(caplog):
    server = Server(redis=f"redis://127.0.0.1:{(port := free_port())}")

    @server.tool
    async def remember(ctx: Context) -> None:
        await ctx.state.set("seen", True)

    async with server, Client.local(server, user="ada") as client:
        for _ in range(3):
            assert "cannot use its Redis" in (await client.call_tool("remember")).text
    assert [str(port) in record.getMessage() for record in caplog.records] == [True]


async def test_a_route_reads_json_that_was_saved_with_a_bom():
    server = Server()
    server.route("/echo", methods=["POST"])(lambda request: request.json)
    async with on_own_socket(server.asgi()) as url, connected(url) as peer:
        assert (await peer.ask(post('{"a": 1}'.encode("utf-8-sig"), target="/echo"))).json == {"a": 1}
