"""`FastMCP`, `MCPServer` and `SdkFastMCP` keep their libraries' defaults."""

import asyncio
import contextlib
import subprocess
import sys
import threading
from dataclasses import dataclass
from typing import Any, Dict  # noqa: UP035

import pytest

import aifei.mcp
from aifei import compat
from aifei.compat import Client, Context, FastMCP, Image, MCPServer, SdkFastMCP, ToolError, get_context


async def call(server, function, **arguments):
    server.tool(function, name="it")
    async with Client(server) as client:
        return await client.call_tool("it", arguments, raise_on_error=False)


def texts(result):
    return [block.text for block in result.content]


@pytest.mark.parametrize(
    ("server", "error", "text"),
    [
        (FastMCP(), ValueError("why"), "Error calling tool 'it': why"),
        (FastMCP(mask_error_details=True), ValueError("why"), "Error calling tool 'it'"),
        (FastMCP(mask_error_details=True), ToolError("why"), "why"),
        (SdkFastMCP(), ValueError("why"), "Error executing tool it: why"),
        (MCPServer(), ValueError("why"), "Error executing tool it"),
        (MCPServer(), ToolError("why"), "Error executing tool it: why"),
    ],
)
async def test_what_a_caller_reads_of_a_failure(server, error, text):
    def fail():
        raise error

    result = await call(server, fail)
    assert result.isError and result.is_error and texts(result) == [text]


async def test_the_variable_that_masks_errors_is_honoured(monkeypatch):
    monkeypatch.setenv("FASTMCP_MASK_ERROR_DETAILS", "True")
    assert texts(await call(FastMCP(), lambda: 1 / 0)) == ["Error calling tool 'it'"]


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        (FastMCP, ["a", {"b": 1}], ['["a",{"b":1}]']),
        (MCPServer, ["a", {"b": 1}], ["a", '{"b":1}']),
        (SdkFastMCP, ["a", {"b": 1}], ["a", '{\n  "b": 1\n}']),
        (FastMCP, b"text", ["text"]),
        (FastMCP, b"\xff", ["/w=="]),
        (FastMCP, compat.ToolResult(structured_content={"a": 1}), ['{"a":1}']),
        (MCPServer, [compat.TextContent(type="text", text="a"), "b"], ["a", "b"]),
    ],
)
async def test_a_value_becomes_text_and_unknown_arguments_are_ignored(kind, value, expected):
    assert texts(await call(kind(), lambda: value, unknown=1)) == expected


async def test_what_is_wrapped_as_a_result():
    def text() -> str | bytes:
        return b"a"

    def record() -> Dict[str, Any]:  # noqa: UP006
        return {"a": 1}

    assert (await call(FastMCP(), text)).data == "a"
    assert (await call(FastMCP(), record)).structured_content == {"a": 1}
    assert (await call(SdkFastMCP(), record)).structuredContent == {"result": {"a": 1}}


async def test_an_image_and_hints():
    def picture() -> Image:
        return Image(data=b"abc", format="jpeg")

    server = FastMCP()
    [block] = (await call(server, picture)).content
    assert block == compat.ImageContent(data="YWJj", mimeType="image/jpeg")
    server.add_tool(compat.Tool.from_function(picture, annotations={"readOnlyHint": True}))
    assert (await server.list_tools())[1].annotations.read_only_hint is True


async def test_where_plain_functions_run():
    async def threads_of(server):
        server.tool(lambda: threading.get_ident(), name="get_ident")
        async with Client(server) as client:
            return {texts(it)[0] for it in await asyncio.gather(*(client.call_tool("get_ident") for _ in range(9)))}

    assert await threads_of(SdkFastMCP()) == {str(threading.get_ident())}
    [only] = await threads_of(FastMCP())
    assert only != str(threading.get_ident())


@pytest.mark.parametrize("kind", [FastMCP, MCPServer, SdkFastMCP])
async def test_a_dependency_finds_the_context(kind):
    def name():
        yield get_context().fastmcp.name

    def tool(given: str = compat.Depends(name)) -> str:
        return given

    assert (await call(kind("ours"), tool)).data == "ours"


async def test_the_context_of_a_mounted_server():
    @contextlib.asynccontextmanager
    async def lifespan(server):
        yield {"word": "kept"}

    inner, outer, heard = FastMCP(lifespan=lifespan), FastMCP(), []

    @inner.tool
    async def count(ctx: Context[Any, Any] | None = None) -> str:
        assert ctx is get_context()
        await ctx.report_progress(1, 2)
        await ctx.set_state("n", (await ctx.get_state("n") or 0) + 1)
        return f"{ctx.request_context.lifespan_context['word']} {await ctx.get_state('n')}"

    outer.mount(inner, namespace="in")
    async with Client(outer, user="ann", progress_handler=lambda *report: heard.append(report)) as client:
        assert [(await client.call_tool("in_count")).data for _ in range(2)] == ["kept 1", "kept 2"]
    async with Client(outer, user="bob") as client:
        assert (await client.call_tool("in_count")).data == "kept 1"
    assert heard[0] == (1, 2, None)


@dataclass
class Form:
    value: int


@pytest.mark.parametrize(("form", "data"), [(int, "3"), (Form, "Form(value=3)")])
async def test_a_question(form, data):
    server = FastMCP()

    @server.tool
    async def ask(ctx: Context) -> str:
        answer = await ctx.elicit("How many?", form)
        return f"{answer.action} {answer.data}"

    async with aifei.mcp.Client.local(server, on_elicit=lambda request: {"value": 3}) as client:
        assert (await client.call_tool("ask")).text == f"accept {data}"


async def test_resources_prompts_and_a_client_that_raises():
    server = FastMCP()
    server.resource("notes://{name}")(lambda name: f"{name} in {get_context().fastmcp.name}")
    server.tool(lambda: 1 / 0, name="fail")

    @server.prompt()
    def greet(name: str) -> list[compat.PromptMessage]:
        return [compat.PromptMessage(role="assistant", content=compat.TextContent(type="text", text=name))]

    async with Client(server) as client:
        assert (await client.read_resource("notes://a"))[0].text == "a in FastMCP"
        [message] = (await client.get_prompt("greet", {"name": "Ann"})).messages
        assert (message.role, message.content.text) == ("assistant", "Ann")
        with pytest.raises(ToolError, match="division by zero"):
            await client.call_tool("fail")


def test_a_missing_name_says_what_to_write():
    with pytest.raises(ImportError, match="JwtAuth"):
        from aifei.compat import GitHubProvider  # noqa: F401
    with pytest.raises(AttributeError, match="add_api"):
        FastMCP().from_openapi({})


@pytest.mark.parametrize("kind", [FastMCP, SdkFastMCP, MCPServer])
async def test_an_empty_list_has_no_text(kind):
    def rows() -> list[int]:
        return []

    def text() -> str:
        return '{"result":[]}'

    result = await call(kind(), rows)
    assert (result.content, result.data) == ([], [])
    assert texts(await call(kind(), text)) == ['{"result":[]}']


async def test_the_messages_of_a_prompt():
    server = FastMCP()

    @server.prompt
    def listed() -> list[compat.base.Message]:
        return [compat.base.UserMessage("Hi"), compat.AssistantMessage(compat.TextContent(text="Yes?"))]

    @server.prompt
    def whole() -> compat.PromptResult:
        return compat.PromptResult([compat.Message("Hi"), compat.Message({"a": 1}, role="assistant")], "About")

    async with Client(server) as client:
        results = [await client.get_prompt(name) for name in ("listed", "whole")]
    said = [[(it.role, it.content.text) for it in result.messages] for result in results]
    assert said == [[("user", "Hi"), ("assistant", "Yes?")], [("user", "Hi"), ("assistant", '{"a":1}')]]
    assert results[1].description == "About"


async def test_each_session_has_one_session_object():
    server = FastMCP()

    @server.tool
    async def key(ctx: Context) -> int:
        return id(ctx.session)

    async with aifei.mcp.Client.local(server, protocol="2025-11-25") as one:
        async with aifei.mcp.Client.local(server, protocol="2025-11-25") as other:
            keys = [(await client.call_tool("key")).text for client in (one, other, one, other)]
    assert keys[:2] == keys[2:] and keys[0] != keys[1]


async def test_an_imported_server_gives_its_tools():
    main, part = FastMCP(), FastMCP()
    part.tool(lambda: 1, name="one")
    await main.import_server(part, prefix="part")
    assert list(await main.get_tools()) == ["part_one"]


def test_a_logger_writes_information_to_standard_error():
    code = "from aifei.compat import get_logger; log = get_logger('a'); log.debug('no'); log.info(log.name)"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert (run.stdout, run.stderr) == ("", "fastmcp.a\n")


@pytest.mark.parametrize("kind", [FastMCP, SdkFastMCP, MCPServer])
async def test_a_description_keeps_what_it_says_of_results(kind):
    server = kind()

    @server.tool
    def weigh(item: str) -> float:
        """Weigh an item.

        Args:
            item: Its name.

        Returns:
            The weight in grams.

        Raises:
            KeyError: If there is no such item.
        """

    [tool] = await server.list_tools()
    assert "in grams" in tool.description and "no such item" in tool.description
    assert ("Its name" in tool.description) != ("Its name" in str(tool.input_schema))
