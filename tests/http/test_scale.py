"""Many routes, and a head at its bound."""

import pytest

from aifei.mcp import Server
from aifei.mcp.server.transports.http.parsing import MAX_HEAD, BadRequest, RequestParser
from tests.http.wire import wired


async def test_each_of_many_routes_is_found_and_a_later_one_takes_over():
    server = Server()
    for number in range(50):
        server.route(f"/shelf{number}/{{key}}")(lambda request, number=number: f"{number} {request.params['key']}")
    async with wired(server.asgi()) as wire:

        async def get(path):
            async with wire.http.get(wire.base + path) as response:
                return await response.text() if response.status == 200 else response.status

        assert [await get(f"/shelf{number}/a") for number in (0, 17, 49, 50)] == ["0 a", "17 a", "49 a", 404]
        server.route("/{shelf}/a")(lambda request: "any shelf")
        assert [await get("/shelf17/a"), await get("/shelf17/b"), await get("/shelf17")] == ["any shelf", "17 b", 404]
        server.route("/shelf17/{key}")(lambda request: "the latest")
        assert await get("/shelf17/a") == "the latest"


class Requests(list):
    def on_request(self, request, body, complete):
        self.append(request)

    def on_error(self, error):
        raise error


@pytest.mark.parametrize("piece", [1000, 16_384, 2 * MAX_HEAD])
def test_the_bound_on_a_head_does_not_depend_on_how_it_arrives(piece):
    def parse(size):
        head = b"GET / HTTP/1.1\r\nHost: a\r\nX: ".ljust(size - 4, b"y") + b"\r\n\r\n"
        parser = RequestParser(requests := Requests(), {})
        for start in range(0, size, piece):
            parser.feed(head[start : start + piece])
        return requests

    assert len(parse(MAX_HEAD)) == 1
    with pytest.raises(BadRequest) as refusal:
        parse(MAX_HEAD + 1)
    assert refusal.value.status == 431
