"""The transports and eras in which a client reaches a server, and fixtures for each."""

import sys

import pytest

from aifei.mcp import Client
from tests.server import sample
from tests.support import serving

STATELESS, HANDSHAKE = "2026-07-28", "2025-11-25"
WAYS = [(transport, era) for transport in ("local", "stdio", "http") for era in (STATELESS, HANDSHAKE)]
WAYS.append(("sse", HANDSHAKE))


@pytest.fixture
def reach(stack):
    """Makes a client of a server, the sample by default, over a transport and at a revision."""

    async def make(transport, protocol=None, server=None, **options):
        options["protocol"] = None if protocol == STATELESS else protocol  # found by the probe
        if transport == "stdio":
            client = Client.stdio(sys.executable, sample.__file__, **options)
        elif transport == "local":
            client = Client.local(await stack.enter_async_context(server or sample.build()), **options)
        else:
            url = await stack.enter_async_context(serving((server or sample.build()).asgi(sse_path="/sse")))
            client = Client.sse(f"{url}/sse", **options) if transport == "sse" else Client.http(f"{url}/mcp", **options)
        stack.push_async_callback(client.close)
        return client

    return make


@pytest.fixture(params=WAYS, ids="-".join)
def way(request):
    return request.param


@pytest.fixture
def connect(reach, way):
    """Makes a client of the sample, once for each transport and era."""
    return lambda **options: reach(*way, **options)


async def counted(client, name):
    return (await client.call_tool("count", {"name": name})).structured["result"]
