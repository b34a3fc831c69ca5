"""Our client with real third-party servers, and real third-party clients with our server."""

import contextlib
import sys

import mcp
import pytest
from mcp.client.sse import sse_client

from aifei.mcp import Client
from tests.server import sample
from tests.support import PEERS, ROOT, free_port, need, node_peer, process_on, serving, until

pytestmark = pytest.mark.isolated


async def test_the_filesystem_server(tmp_path):
    (tmp_path / "a.txt").write_text("第一行", encoding="utf-8")
    async with Client.stdio(*node_peer("server-filesystem"), tmp_path) as client:
        assert "read_text_file" in [tool.name for tool in await client.list_tools()]
        assert (await client.call_tool("read_text_file", {"path": str(tmp_path / "a.txt")})).text == "第一行"
        assert (await client.call_tool("read_text_file", {"path": str(tmp_path / "missing")})).is_error
        assert await client.list_prompts() == []


@pytest.mark.parametrize(("transport", "path"), [("stdio", None), ("streamableHttp", "/mcp"), ("sse", "/sse")])
async def test_the_everything_server(transport, path):
    command, port, reports = [*node_peer("server-everything"), transport], free_port(), []
    options = {"on_sample": lambda request: "sampled", "on_elicit": lambda request: None, "roots": ["file:///here"]}
    # It would listen on every interface, so a preloaded module pins it to loopback.
    loopback = {"PORT": str(port), "NODE_OPTIONS": f'--require "{PEERS / "loopback.cjs"}"'}
    with process_on(port, *command, env=loopback) if path else contextlib.nullcontext():
        client = Client.http(f"http://127.0.0.1:{port}{path}", **options) if path else Client.stdio(*command, **options)
        async with client:
            assert (await client.call_tool("echo", {"message": "hi"})).text == "Echo: hi"
            assert "image" in [block.type for block in (await client.call_tool("get-tiny-image")).content]
            slow = {"duration": 0.2, "steps": 2}
            await client.call_tool("trigger-long-running-operation", slow, on_progress=lambda *r: reports.append(r))
            assert reports[0][:2] == (1, 2)
            assert "sampled" in (await client.call_tool("trigger-sampling-request", {"prompt": "x"})).text
            assert "declined" in (await client.call_tool("trigger-elicitation-request")).text
            assert "file:///here" in (await client.call_tool("get-roots-list")).text
            assert (await client.read_resource((await client.list_resources())[0].uri)).text
            assert (await client.get_prompt("args-prompt", {"city": "Oslo"})).text.count("Oslo") == 1
            assert (await client.complete("completable-prompt", "department", "En")).values == ["Engineering"]


async def use_the_official_server(client, version):
    reports = []
    async with client:
        result = await client.call_tool("add", {"a": 1, "b": 2}, on_progress=lambda *report: reports.append(report))
        assert (client.protocol_version, result.structured, reports) == (version, {"result": 3}, [(1, 2, None)])
        assert (await client.read_resource("memo://a")).text == "memo a"
        assert (await client.get_prompt("greet", {"name": "b"})).text == "hi b"


@pytest.mark.parametrize("protocol", [None, "2025-11-25"])
async def test_the_official_server_on_stdio(protocol):
    client = Client.stdio(sys.executable, PEERS / "official_server.py", protocol=protocol)
    await use_the_official_server(client, protocol or "2026-07-28")


@pytest.mark.parametrize(
    ("transport", "path", "versions"),
    [
        ("streamable-http", "/mcp", {None: "2026-07-28", "2025-11-25": "2025-11-25"}),
        ("sse", "/sse", {None: "2025-11-25"}),
    ],
)
async def test_the_official_server_on_http(transport, path, versions):
    with process_on(port := free_port(), sys.executable, PEERS / "official_server.py", transport, port):
        for protocol, version in versions.items():
            await use_the_official_server(Client.http(f"http://127.0.0.1:{port}{path}", protocol=protocol), version)


async def test_an_old_official_server():
    python = ROOT / ".peers" / "old-mcp" / "bin" / "python"
    need(python.exists(), "needs mcp 1.6.0: run `make peers`")
    async with Client.stdio(python, PEERS / "old_server.py") as client:
        assert ((await client.call_tool("add", {"a": 1, "b": 2})).text, client.protocol_version) == ("3", "2024-11-05")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("transport", "mode"),
    [("stdio", "auto"), ("stdio", "legacy"), ("http", "auto"), ("http", "legacy"), ("sse", "legacy")],
)
async def test_the_official_client(transport, mode):
    async def elicit(context, params):
        return mcp.types.ElicitResult(action="accept", content={"sure": True})

    async def sample_model(context, params):
        return mcp.types.CreateMessageResult(role="assistant", content={"type": "text", "text": "Hi"}, model="m")

    async def roots(context):
        return mcp.types.ListRootsResult(roots=[{"uri": "file:///a"}])

    async def on_progress(progress, total, message):
        reports.append(progress)

    reports = []
    callbacks = {"elicitation_callback": elicit, "sampling_callback": sample_model, "list_roots_callback": roots}
    async with serving(sample.build().asgi(sse_path="/sse")) as url:
        stdio = mcp.StdioServerParameters(command=sys.executable, args=[sample.__file__])
        target = sse_client(f"{url}/sse") if transport == "sse" else stdio if transport == "stdio" else f"{url}/mcp"
        async with mcp.Client(target, mode=mode, **callbacks) as client:
            assert (await client.list_tools()).tools[0].name == "echo"
            who = (await client.call_tool("who", {})).structured_content
            assert who["version"] == ("2026-07-28" if mode == "auto" else "2025-11-25")
            weather = await client.call_tool("weather", {"city": "Oslo"})
            assert weather.structured_content == {"city": "Oslo", "degrees": 21.5}
            assert len((await client.call_tool("media", {})).content) == 5
            for tool in ("ask", "ask_plain", "ask_again"):
                assert (await client.call_tool(tool, {})).content[0].text == "True none Hi file:///a"
            assert (await client.call_tool("count", {"name": "ask"})).content[0].text == "1"
            await client.call_tool("wait", {"seconds": 0.02, "steps": 2}, progress_callback=on_progress)
            await until(lambda: reports == [0, 1])
            assert (await client.read_resource("memo://notes")).contents[0].text == "note text"
            assert (await client.get_prompt("greet", {"name": "a"})).messages[0].content.text == "hi a"
