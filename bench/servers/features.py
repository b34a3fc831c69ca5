"""The kits that each use one feature of aifei. A kit is a function from a size and a port to a server."""

import json
import os
import subprocess
import sys

from aifei.mcp import Client, Override, Server, User
from bench.servers import real, tools

USERS = {"Bearer token-0": User("user0")}


def authorize(request):
    return USERS.get(request.headers.get("authorization"))


def echoing(**options):
    server = Server("bench", **options)
    server.tool(tools.echo)
    return server


def all_policies():
    """Return the options that turn all policies on. The rate limit counts every call, and is never reached."""
    audit = os.path.join(os.environ["BENCH_FOLDER"], "audit.jsonl")
    return {"authorize": authorize, "timeout": 30, "rate_limit": "100000000/minute", "audit": audit, "metrics": True}


def policies(size, port):
    server = echoing(**all_policies())

    @server.middleware
    async def pass_on(ctx, call_next):
        return await call_next(ctx)

    return server


def gateway(size, port):
    server = Server("bench", **all_policies())
    server.mount(Client.stdio(*json.loads(os.environ["BENCH_CHILD"])), allow=["echo"])
    return server


def guarded():
    """Return the gateway with a lock, `require`, a credential and a pattern to blank, and `approve` on another tool."""
    server = Server("bench", lock=os.path.join(os.environ["BENCH_FOLDER"], "app.lock"), **all_policies())
    child = Client.stdio(*json.loads(os.environ["BENCH_CHILD"]), env={"SHOP_TOKEN": "made-up-0123456789"})
    rules = {"echo": Override(require={"text": {"maxLength": 100}}), "delete": Override(approve=True)}
    server.mount(child, name="shop", allow=list(rules), tools=rules, redact=["AKIA[0-9A-Z]{16}"])
    return server


def guards(size, port):
    subprocess.run([sys.executable, "-m", "aifei", "lock", "bench.servers.features:guarded"], check=True)
    return guarded()


def introspection(size, port):
    return echoing(authorize=real.introspection(os.environ["BENCH_BACKEND"]))


def proxy(size, port):
    store = os.path.join(os.environ["BENCH_FOLDER"], "logins.sqlite")
    return echoing(authorize=real.login_proxy(os.environ["BENCH_BACKEND"], port, store))


def api(size, port):
    server = Server("bench")
    server.add_api(real.DOCUMENT, base_url=os.environ["BENCH_BACKEND"])
    return server
