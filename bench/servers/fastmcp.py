"""FastMCP at its fastest: JSON responses, no output schema. `lab.ENVIRONMENT` turns off its tracing and logging."""

import json
import os
import sys
from datetime import timedelta

import uvloop
from fastmcp import FastMCP

from bench.servers import real, tools
from bench.servers.hosting import serve


def build(kit):
    if kit == "api":
        import httpx2

        client = httpx2.AsyncClient(base_url=os.environ["BENCH_BACKEND"])
        return FastMCP.from_openapi(real.DOCUMENT, client=client, validate_output=False, dereference_schemas=False)
    server = FastMCP("bench", dereference_schemas=False)
    if kit == "tasks":
        from fastmcp_tasks import TasksExtension

        server.add_extension(TasksExtension(concurrency=32, minimum_check_interval=timedelta(milliseconds=5)))
    server.tool(output_schema=None, task=kit == "tasks")(tools.echo)
    if kit == "real":
        server.tool(output_schema=None)(real.look_up)
    return server


async def gateway():
    """A proxy of a connected client. Given anything else, FastMCP opens a session for each request."""
    from fastmcp import Client
    from fastmcp.client.transports import StdioTransport
    from fastmcp.server import create_proxy

    command, *args = json.loads(os.environ["BENCH_CHILD"])
    return create_proxy(await Client(StdioTransport(command, args)).__aenter__(), dereference_schemas=False)


async def main(transport, kit, size, port=None):
    server = await gateway() if kit == "gateway" else build(kit)
    if transport == "stdio":
        await server.run_stdio_async(show_banner=False)
    else:
        await serve(server.http_app(json_response=True), port)


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
