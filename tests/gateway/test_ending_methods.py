"""A method that the protocol does not define ends with its user's right, as a tool call does."""

import asyncio
import time

import pytest

from aifei.mcp import Client, RpcError, Server, User
from tests.app.test_rights import ERAS, Tokens
from tests.app.test_team import connect
from tests.support import serving


def streaming(**options):
    server = Server("feed", capabilities={"tools": {}, "experimental": {"acme/feed": {}}}, **options)
    started, stopped = asyncio.Event(), asyncio.Event()

    @server.method("acme/stream")
    async def stream(ctx):
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    return server, started, stopped


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize("end", ["revoked", "expired", "a rule", "revoked, with no gateway"])
async def test_a_running_method_ends_with_its_users_right(era, end):
    tokens = Tokens(a=User("ada", claims={"exp": time.time() + 600}))
    if end.endswith("no gateway"):
        server, started, stopped = streaming(authorize=tokens)
    else:
        (upstream, started, stopped), server = streaming(), Server(authorize=tokens)
        server.mount(Client.local(upstream))
    async with serving(server.asgi()) as url, connect(url, "a", protocol=era) as ada:
        request = asyncio.create_task(ada.request("acme/stream", {}))
        await started.wait()
        if end == "expired":
            tokens["a"].claims["exp"] = time.time()
        elif end == "a rule":
            server.mount(Server("other"), prefix="other")
        else:
            tokens["a"] = None
        await server.replace_authorize(tokens)
        with pytest.raises(RpcError, match="withdrawn"):
            await request
        await stopped.wait()
