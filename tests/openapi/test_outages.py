"""What a caller is told of an API that does not answer."""

import socket

from aifei.mcp import Client, Server, User

DOCUMENT = {"openapi": "3.1.0", "paths": {"/orders": {"post": {"operationId": "order"}}}}


async def test_a_user_is_not_told_the_address_that_the_log_has(caplog):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        server = Server()
        server.add_api(DOCUMENT, base_url=f"http://{address}")
        async with Client.local(server, user=User("ada")) as ada, Client.local(server) as operator:
            assert (await ada.call_tool("order")).text == "The API is unavailable. Nothing was sent."
            assert address in (await operator.call_tool("order")).text
    assert address in caplog.text
