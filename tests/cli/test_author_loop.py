import asyncio
import json
from pathlib import Path

import pytest

from aifei.mcp import LATEST_VERSION, Client, RpcError
from tests.ai.vendors import KEY, Calls, Vendor
from tests.cli.conftest import AIFEI, aifei

START = 'from aifei.mcp import Context, Server\nserver = Server("mine")\n'
GOOD = '''
@server.tool(read_only=True)
def double(n: int) -> int:
    """Double a number.

    Args:
        n: The number.
    """
    return n * 2
'''


def check(source):
    Path("mine.py").write_text(START + source)
    done = aifei("check", "mine.py", "--json")
    report = json.loads(done.out)
    assert all(finding["source"].startswith("https://") for finding in report["findings"])
    return done.code, report, {(finding["tool"], finding["rule"]) for finding in report["findings"]}


def test_check_finds_nothing_in_a_good_tool_and_gives_its_size():
    code, report, found = check(GOOD)
    assert (code, found) == (0, set())
    assert report["tools"] == [{"name": "double", "tokens": report["tokens"]}] and 20 < report["tokens"] < 80


def test_of_several_servers_a_file_means_the_one_named_server_or_else_mcp():
    source = "from aifei.compat import FastMCP\npart, mcp = FastMCP('part'), FastMCP('whole')\n"
    for more, name in (("", "whole"), ("server = FastMCP('usual')", "usual")):
        Path(f"{name}.py").write_text(source + more)
        assert aifei("list", f"{name}.py").out.startswith(name)


def test_check_finds_what_is_refused_also_in_a_tool_that_needs_a_scope():
    code, _, found = check("""
def add(name, **schema):
    server.tool(lambda arguments: 1, name=name, description="Does it.", input_schema={"type": "object", **schema})
add("a.b")
add("odata", properties={"$top": {"description": "How many."}})
add("union", anyOf=[{"required": ["a"]}, {"required": ["b"]}])
add("list", properties={"ids": {"description": "Ids.", "anyOf": [{"type": "array"}]}})
server.tool(lambda text: 1, name="bare", scopes=["admin"])
""")
    assert code == 1
    assert found == {
        ("a.b", "tool-name"),
        ("odata", "argument-name"),
        ("union", "root-union"),
        ("list", "array-items"),
        ("bare", "description"),
        ("bare", "argument-description"),
    }
    assert "[root-union] https://" in aifei("check", "mine:server").out


def test_check_finds_an_invalid_schema():
    code, _, found = check(f"""{GOOD}
@server.middleware
async def spoil(ctx, call_next):
    result = await call_next(ctx)
    for tool in result.get("tools", ()):
        tool["inputSchema"] = {{"type": "object", "required": True, "$schema": "urn:unknown"}}
    return result
""")
    assert (code, found) == (1, {("double", "valid-schema")})


def test_check_warns_of_a_large_listing():
    code, _, found = check('for n in range(129): server.tool(lambda: 1, name=f"t{n}", description="Does it.")')
    assert (code, found) == (0, {(None, "tool-count"), (None, "listing-size")})


@pytest.mark.parametrize("protocol", ["2025-11-25", LATEST_VERSION])
async def test_reload_on_stdio_keeps_the_hosts_connection_through_edits_and_mistakes(protocol):
    async def edit(source):
        changed.clear()
        Path("edit.tmp").write_text(START + source)
        Path("edit.tmp").replace("mine.py")
        await asyncio.wait_for(changed.wait(), 60)

    asking = '@server.tool\nasync def ask(ctx: Context) -> str:\n    return str(await ctx.elicit("Sure?"))\n'
    changed, asked = asyncio.Event(), []
    Path("mine.py").write_text(START + GOOD)
    options = {"protocol": protocol, "on_tools_changed": lambda *_: changed.set()}
    options["on_elicit"] = lambda request: asked.append(request.message) or True
    async with Client.stdio(*AIFEI, "serve", "mine.py", "--reload", **options) as client:
        assert (await client.call_tool("double", {"n": 2})).text == "4"
        await edit(GOOD.replace("* 2", "* 3"))
        assert (await client.call_tool("double", {"n": 2})).text == "6"
        await edit("broken(")
        with pytest.raises(RpcError, match="has a mistake"):
            await client.call_tool("double", {"n": 2})
        await edit(asking)
        assert [tool.name for tool in await client.list_tools()] == ["ask"]
        assert (await client.call_tool("ask")).text == "True" and asked == ["Sure?"]


async def test_chat_gives_a_model_the_tools_of_a_python_server():
    Path("mine.py").write_text(START + GOOD + 'server.tool(lambda: "erased", name="erase")')
    assert "--model ollama:qwen3" in aifei("chat", "mine.py", "-m", "Hi").err
    assert "VENDOR:NAME" in aifei("chat", "mine.py", "--model", "qwen3").err
    async with Vendor() as vendor:
        Path("app.yml").write_text(f'ai: {{models: {{m: {{model: m, apiUrl: "{vendor.url}/v1", apiKey: {KEY}}}}}}}')
        vendor.script(Calls(("double", {"n": 4}), ("erase", {})), "It is 8.")
        done = await asyncio.to_thread(aifei, "chat", "mine.py", "-m", "Twice 4?")
    assert (done.code, done.out) == (0, "It is 8.\n")
    assert vendor.seen[1].results == ["8", "Error: the user declined this call"]
