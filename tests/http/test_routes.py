"""Plain HTTP routes, and changing who is admitted while the server runs."""

import asyncio

import pytest

from aifei.mcp import JwtAuth, Response, Route, Server, Unauthorized, User
from tests.http.wire import mirrors, request, wired
from tests.server import sample
from tests.support import until


def by_token(request):
    if "x-token" not in request.headers:
        raise Unauthorized
    return request.headers["x-token"]


async def fetch(wire, method, path, **options):
    async with wire.http.request(method, wire.base + path, allow_redirects=False, **options) as response:
        response.body = await response.text()
        return response


async def test_a_route_sees_the_request_and_is_behind_authorize():
    server = Server(authorize=by_token)
    server.route("/version", public=True)(lambda request: {"version": "1.2"})
    server.route("/items/all")(lambda request: "all")

    @server.route("/items/{id}", methods=["GET", "put"])
    async def item(request):
        return [request.user.id, request.params, request.query, request.cookies, request.json]

    ada = {"x-token": "ada", "cookie": 'a=1; b="two"; a=3'}
    async with wired(server.asgi()) as wire:
        version = await fetch(wire, "GET", "/version")
        assert (version.content_type, version.body) == ("application/json", '{"version":"1.2"}')
        assert (await fetch(wire, "HEAD", "/version")).headers["content-length"] == "17"
        assert (await fetch(wire, "POST", "/version")).headers["allow"] == "GET, HEAD"
        assert (await fetch(wire, "PUT", "/items/7", json=1)).status == 401
        assert (await fetch(wire, "GET", "/items/all", headers=ada)).body == "all"
        seen = await fetch(wire, "PUT", "/items/7?q=%C3%A9+x", json={"n": 1}, headers=ada)
        assert await seen.json() == ["ada", {"id": "7"}, {"q": "é x"}, {"a": "1", "b": "two"}, {"n": 1}]
        assert (await fetch(wire, "PUT", "/items/7", data="{", headers=ada)).status == 400
        assert (await fetch(wire, "PUT", "/items/7?q=1&q=2", json=1, headers=ada)).status == 400


async def test_responses_forms_and_failures(caplog):
    server = Server()

    @server.route("/form", methods=["POST"])
    def form(request):
        return Response.redirect(request.form["next"], headers=[("Set-Cookie", "a=1"), ("Set-Cookie", "b=2")])

    server.route("/nothing")(lambda request: None)
    server.route("/split")(lambda request: Response("x", headers={"x-name": request.query["name"]}))
    async with wired(server.asgi()) as wire:
        sent = await fetch(wire, "POST", "/form", data={"next": "/é?a=1\r\nb"})
        assert (sent.status, sent.headers["location"]) == (303, "/%C3%A9?a=1%0D%0Ab")
        assert sent.headers.getall("set-cookie") == ["a=1", "b=2"]
        assert (await fetch(wire, "POST", "/form", json={})).status == 415
        assert (await fetch(wire, "POST", "/form", headers={"origin": "https://evil.example"})).status == 403
        assert (await fetch(wire, "GET", "/nothing")).status == 204
        split = await fetch(wire, "GET", "/split", params={"name": "a\r\nx-other: b"})
        assert (split.status, "x-name" in split.body, "x-name" in caplog.text) == (500, False, True)
    with pytest.raises(TypeError, match="needs a path"):
        server.route(form)


async def test_an_authorize_object_brings_routes_and_is_closed():
    class Login:
        closed = 0
        routes = [Route("/token", lambda request: {"token": "t"}, ["POST"], any_origin=True)]

        def __call__(self, request):
            return False

        async def close(self):
            self.closed += 1

    server, refused = Server(authorize=(login := Login())), []
    server._parts.access.on_refused.append(
        lambda request, status, reason: refused.append((request.path, status, reason))
    )
    async with wired(server.asgi()) as wire:
        token = await fetch(wire, "POST", "/token", headers={"origin": "https://app.example"})
        assert (token.status, token.headers["access-control-allow-origin"]) == (200, "*")
        assert (await wire.stateless("tools/list")).status == 403
    assert (login.closed, refused) == (1, [("/mcp", 403, "Access denied.")])


async def test_oauth_metadata_under_a_root_path():
    server = Server(authorize=JwtAuth("http://127.0.0.1:1/issuer", "http://127.0.0.1:1/api/mcp"))
    async with wired(server.asgi(), root_path="/api") as wire:
        for suffix in ("/api/mcp", ""):
            found = await fetch(wire, "GET", "/.well-known/oauth-protected-resource" + suffix)
            assert (await found.json())["resource"] == "http://127.0.0.1:1/api/mcp"


async def test_a_user_who_is_no_longer_admitted_is_out_at_once():
    server = sample.build(authorize=by_token)
    async with wired(server.asgi(sse_path="/sse")) as wire:
        streams, sessions = {}, {}
        for name in ("ada", "alan", "grace"):
            token = {"x-token": name}
            sessions[name] = await wire.open_session(headers=token)
            listen = request("subscriptions/listen", notifications={"toolsListChanged": True})
            streams[name] = [
                await wire.http.get(wire.url, headers=sessions[name]),
                await wire.http.get(wire.base + "/sse", headers=token),
                await wire.http.post(wire.url, json=listen, headers=mirrors(listen) | token),
            ]
        call = asyncio.create_task(
            wire.stateless("tools/call", {"x-token": "alan"}, name="wait", arguments={"seconds": 60})
        )
        await until(lambda: server._parts.dispatcher.running)
        users = {"ada": User("ada"), "grace": User("grace", ["new"])}
        await server.replace_authorize(lambda request: users.get(request.headers["x-token"]))
        for stream in streams["alan"] + streams["grace"]:
            await stream.read()
        await server.disconnect_user("alan")
        assert "withdrawn" in (await call).reply["error"]["message"]
        assert [(await wire.send("ping", session)).status for session in sessions.values()] == [200, 403, 200]
        assert server.session_count == 2
        assert not any(stream.content.is_eof() for stream in streams["ada"])
