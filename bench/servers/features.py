"""The kits that each use one feature of aifei. A kit is a function from a size and a port to a server."""

import json
import os

from aifei.mcp import Client, Server, User
from bench.servers import real, tools

USERS = {"Bearer token-0": User("user0")}


def authorize(request):
    return USERS.get(request.headers.get("authorization"))


def echoing(**options):
    server = Server("bench", **options)
    server.tool(tools.echo)
    return server


def guards():
    """Return the options that turn all policies on. The rate limit counts every call, and is never reached."""
    audit = os.path.join(os.environ["BENCH_FOLDER"], "audit.jsonl")
    return {"authorize": authorize, "timeout": 30, "rate_limit": "100000000/minute", "audit": audit, "metrics": True}


def policies(size, port):
    server = echoing(**guards())

    @server.middleware
    async def pass_on(ctx, call_next):
        return await call_next(ctx)

    return server


def gateway(size, port):
    server = Server("bench", **guards())
    server.mount(Client.stdio(*json.loads(os.environ["BENCH_CHILD"])), allow=["echo"])
    return server


def introspection(size, port):
    return echoing(authorize=real.introspection(os.environ["BENCH_BACKEND"]))


def proxy(size, port):
    store = os.path.join(os.environ["BENCH_FOLDER"], "logins.sqlite")
    return echoing(authorize=real.login_proxy(os.environ["BENCH_BACKEND"], port, store))


def api(size, port):
    server = Server("bench")
    server.add_api(real.DOCUMENT, base_url=os.environ["BENCH_BACKEND"])
    return server
