"""An operator gets from a user's error to its audit line, its log lines and its span, and sees why it failed."""

import contextlib
import json
import logging
import shutil
import subprocess
import sys
from pathlib import Path

import aiohttp
import pytest

from aifei.mcp import Client, RpcError, Server, ToolError, User
from tests.openapi.recording import INTEGER, Recorder, one, parameter
from tests.support import ROOT, free_port, serving
from tests.test_docs import blocks

ADA = User("u1", claims={"name": "Ada"})


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def with_tools(server):
    @server.tool
    def add(a: int) -> int:
        return a

    @server.tool
    def refuse():
        raise ToolError("No.")

    @server.tool
    def crash():
        raise KeyError("secret")

    server.tool(lambda: 1, name="guarded", scopes=["ops"])
    return server


async def id_in_error(client, name, arguments=None):
    try:
        result = await client.call_tool(name, arguments)
    except RpcError as error:
        text = error.message
    else:
        text = result.text
        assert result.is_error and result.meta["aifei/call"] in text
    assert text.count("(call id ") == 1
    return text.partition("(call id ")[2].rstrip(")")


@pytest.mark.parametrize("mounted", [False, True])
async def test_each_error_names_the_audit_line_that_has_its_reason(tmp_path, caplog, mounted):
    server = Server(audit=tmp_path / "audit")
    if mounted:
        server.mount(with_tools(Server(audit=tmp_path / "inner")))
    else:
        with_tools(server)
    wanted = {"add": "bad_arguments", "refuse": "tool_error", "crash": "exception", "nothing": "unknown_name"}
    async with server, Client.local(server, user=ADA) as client:
        ids = {name: await id_in_error(client, name) for name in wanted}
        good = await client.call_tool("add", {"a": 12345})
    *failed, last = lines_of(tmp_path / "audit")
    assert [(it["id"], it["reason"]) for it in failed] == [(ids[name], wanted[name]) for name in wanted]
    assert len({last["id"], *ids.values()}) == 5 and good.text == "12345" and "reason" not in last
    assert (last["v"], last["user"], last["user_name"]) == (2, "u1", "Ada") and last["client"].startswith("aifei ")
    assert 20 < last["bytes"] < 200
    (logged,) = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert logged.call_id == ids["crash"] and ids["crash"] in logged.getMessage()


async def test_a_crash_in_middleware_has_the_id_too(tmp_path, caplog):
    server = with_tools(Server(audit=tmp_path / "audit"))

    @server.middleware
    async def broken(ctx, call_next):
        if ctx.method == "tools/call":
            raise KeyError("secret")
        return await call_next(ctx)

    async with server, Client.local(server) as client:
        call_id = await id_in_error(client, "add")
    assert [(it["id"], it["reason"]) for it in lines_of(tmp_path / "audit")] == [(call_id, "exception")]
    assert [record.call_id for record in caplog.records] == [call_id]


async def test_an_error_has_no_id_where_nothing_records_calls():
    async with Client.local(with_tools(Server())) as client:
        result = await client.call_tool("refuse")
    assert result.text == "No." and "aifei/call" not in (result.meta or {})


def test_a_span_has_the_id_of_the_error():
    program = """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from aifei.mcp import Server, SyncClient

provider, exporter, server = TracerProvider(), InMemorySpanExporter(), Server()
provider.add_span_processor(export.SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
server.tool(lambda a: a, name="echo")
with SyncClient.local(server) as client:
    print(client.call_tool("echo").meta["aifei/call"])
print(*filter(None, (span.attributes.get("aifei.call.id") for span in exporter.get_finished_spans())))
"""
    in_error, in_span = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert in_error == in_span


async def gauge(url):
    async with aiohttp.ClientSession() as http, http.get(f"{url}/metrics") as response:
        (line,) = [it for it in (await response.text()).splitlines() if it.startswith("aifei_upstream_up{")]
    assert 'upstream="x"' in line
    return float(line.split()[-1])


async def test_an_outage_of_an_api_is_no_typo_and_is_logged_once(tmp_path, caplog):
    server, port, api = Server(audit=tmp_path / "audit", metrics=True), free_port(), Recorder()
    server.add_api(one(parameter("page", schema=INTEGER)), base_url=f"http://127.0.0.1:{port}", prefix="x")
    async with serving(server.asgi()) as url, Client.http(f"{url}/mcp") as client:
        await client.call_tool("x_it", {"page": "two"})
        assert await gauge(url) == 1
        first, *_ = [await id_in_error(client, "x_it") for _ in range(3)]
        assert await gauge(url) == 0
        async with serving(api, port, lifespan="off"):
            for status, is_up in (503, 0), (404, 1), (200, 1):
                api.answers["/x"] = status, {}, b""
                await client.call_tool("x_it")
                assert await gauge(url) == is_up
            await server.close()
    reasons = [line.get("reason") for line in lines_of(tmp_path / "audit")]
    assert reasons == ["bad_arguments", *["upstream_down"] * 4, "upstream_error", None]
    began, ended = [record.getMessage() for record in caplog.records if record.name == "aifei.mcp.outages"]
    assert "'x' is unavailable" in began and first in began and "answers again" in ended


async def test_a_mounted_server_goes_down_and_comes_back(tmp_path):
    server, port = Server(audit=tmp_path / "audit", metrics=True), free_port()
    server.mount(Client.http(f"http://127.0.0.1:{port}/mcp"), prefix="x")
    async with serving(server.asgi()) as url, contextlib.AsyncExitStack() as stack:
        async with serving(with_tools(Server()).asgi(), port):
            client = await stack.enter_async_context(Client.http(f"{url}/mcp"))
            await client.call_tool("x_refuse")
            assert await gauge(url) == 1
        assert (await client.call_tool("x_add", {"a": 1})).meta["aifei/outage"] == "upstream_down"
        assert await gauge(url) == 0
        async with serving(with_tools(Server()).asgi(), port):
            assert (await client.call_tool("x_add", {"a": 1})).text == "1"
            assert await gauge(url) == 1
            await server.close()
    assert [line.get("reason") for line in lines_of(tmp_path / "audit")] == ["upstream_error", "upstream_down", None]


async def test_the_usage_recipe_reads_lines_of_both_versions(tmp_path):
    shutil.copy(Path(__file__).with_name("audit-1.jsonl"), tmp_path / "audit.jsonl")
    server = with_tools(Server(audit=tmp_path / "audit.jsonl"))
    async with server, Client.local(server, user=ADA) as client:
        for arguments in {"a": 1}, {"a": 2}, {}:
            await client.call_tool("add", arguments)
    (recipe,) = [code for _, title, code in blocks(ROOT / "docs/policies.md") if title == "usage.py"]
    shown = subprocess.check_output([sys.executable, "-c", recipe, "audit.jsonl"], cwd=tmp_path, text=True)
    size = sum(line.get("bytes", 0) for line in lines_of(tmp_path / "audit.jsonl"))
    assert shown.splitlines()[1:] == [f"u1,Ada,add,3,1,{size}", "ada,,query,1,0,0"]


async def test_lines_of_version_2_keep_the_fields_of_their_sample(tmp_path):
    server = with_tools(Server(audit=tmp_path / "audit.jsonl"))
    async with server, Client.local(server, user=ADA) as client:
        await client.call_tool("add", {"a": 1})
        await client.call_tool("refuse")
    saved = lines_of(Path(__file__).with_name("audit-2.jsonl"))
    for old, new in zip(saved, lines_of(tmp_path / "audit.jsonl"), strict=True):
        assert all(type(new[name]) is type(value) for name, value in old.items())
        assert {name for name in old if new[name] != old[name]} <= {"time", "ms", "id", "client", "bytes"}
