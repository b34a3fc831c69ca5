"""Registration, handlers and questions, through a client in the same process."""

import asyncio
import contextlib
import threading
from dataclasses import dataclass
from typing import Literal

import pytest

from aifei.mcp import (
    LATEST_VERSION,
    SUPPORTED_VERSIONS,
    Client,
    Context,
    Limits,
    RpcError,
    Server,
    TextContent,
    ToolResult,
    TransportError,
    User,
    negotiate,
)
from tests.http.wire import wired
from tests.server import sample
from tests.support import until
from tests.ways import HANDSHAKE, STATELESS, counted

ELICITS = {"elicitation": {}}


async def result_of(function, arguments=None, client=None, **options):
    server = Server()
    server.tool(function, name="t", **options)
    async with Client.local(server, **client or {}) as local:
        return await local.call_tool("t", arguments)


def test_revisions():
    assert (len(SUPPORTED_VERSIONS), LATEST_VERSION) == (5, "2026-07-28")
    assert [negotiate(version) for version in ("2024-11-05", "1999", None)] == ["2024-11-05", *[LATEST_VERSION] * 2]


@pytest.mark.parametrize("version", SUPPORTED_VERSIONS)
async def test_every_revision(reach, version):
    for transport in ("local", "http"):
        client = await reach(transport, version)
        assert (await client.call_tool("who")).text.count(version) == 1


@pytest.mark.parametrize(
    ("value", "text", "structured"),
    [
        (None, "", None),
        (1.5, "1.5", None),
        ([1, "a"], '[1,"a"]', None),
        ({"a": "中"}, '{"a":"中"}', {"a": "中"}),
        (sample.Weather("x", 1.0), '{"city":"x","degrees":1.0}', {"city": "x", "degrees": 1.0}),
        (["a", TextContent("b")], "a\nb", None),
        (ToolResult(structured={"a": 1}), '{"a":1}', {"a": 1}),
    ],
)
async def test_return_values_are_wrapped(value, text, structured):
    result = await result_of(lambda: value)
    assert (result.text, result.structured, result.is_error) == (text, structured, False)


async def test_a_result_that_breaks_its_schema_is_a_failure(caplog):
    def wrong() -> sample.Weather:
        return {"city": 5}

    assert (await result_of(wrong)).is_error and "$.city" in caplog.text
    assert (await result_of(wrong, output_schema=False)).structured == {"city": 5}
    assert (await result_of(lambda: {}, output_schema={"type": "object", "required": ["a"]})).is_error


@pytest.mark.parametrize(
    "error", [OSError("hunter2"), SystemExit("hunter2"), StopIteration("hunter2"), RpcError(1, "hunter2", remote=True)]
)
async def test_a_crash_is_logged_and_not_shown(error, caplog):
    def crash():
        raise error

    result = await result_of(crash)
    assert result.is_error and "hunter2" not in result.text
    assert "hunter2" in caplog.text and caplog.records[0].exc_info


async def test_a_stray_cancellation_in_a_handler_is_its_failure():
    async def stray():
        raise asyncio.CancelledError

    assert (await result_of(stray)).is_error


async def test_the_registry(reach):
    class Base:
        def inherited(self):
            """Not this one."""

    class Calculator(Base):
        def double(self, n: int) -> int:
            """Double it."""
            return 2 * n

        def undocumented(self): ...

        def _private(self):
            """Nor this."""

    server = Server()
    server.add_tools(Calculator())
    client = await reach("local", server=server)
    assert (list(server.tools), server.tools["double"].description) == (["double"], "Double it.")
    assert (await client.call_tool("double", {"n": 2})).text == "4"
    server.tool(lambda: "replaced", name="double")
    assert (await client.call_tool("double")).text == "replaced"
    del server.tools["double"]
    assert "double" not in server.tools and await client.list_tools() == []
    with pytest.raises(ValueError, match="strict_tool_names"):
        server.tool(lambda: 1, name="not allowed")
    with pytest.raises(TypeError, match="Unknown option `readonly`"):
        server.tool(lambda: 1, name="t", readonly=True)
    Server(strict_tool_names=False).tool(lambda: 1, name="中 文")


async def test_capabilities_as_an_option(reach):
    client = await reach("local", server=sample.build(capabilities={"prompts": {}}))
    assert len(await client.list_prompts()) == 2 and "tools" not in client.server_capabilities
    with pytest.raises(RpcError, match="Method not found"):
        await client.call_tool("echo", {"text": "x"})


@pytest.mark.parametrize(
    ("template", "uri", "variables"),
    [
        ("f://{+path}", "f://a/b%20c.txt", {"path": "a/b c.txt"}),
        ("f://{name}", "f://a%2520b", {"name": "a%20b"}),
        ("f://{name}", "f://a/b", None),
        ("f://文件/{name}", "f://%e6%96%87%E4%BB%B6/笔记", {"name": "笔记"}),
        ("f://s{?a,b}", "f://s?b=2&c=3&a=x%26y", {"a": "x&y", "b": "2"}),
        ("f://s{?a,b}", "f://s", {}),
        ("f://s{?tag*}", "f://s?tag=a&tag=b", {"tag": ["a", "b"]}),
        ("f://r{/parts*}", "f://r/a/b", {"parts": ["a", "b"]}),
        ("f://r/{name}{.ext}", "f://r/a.txt", {"name": "a", "ext": "txt"}),
        ("f://{+folder}/v/{n}", "f://a/v/b/v/2", {"folder": "a/v/b", "n": "2"}),
        ("file://{+path}", "file:///etc/motd", {"path": "/etc/motd"}),
        ("f://{+path}", "f://a/../../b", None),
        ("f://{name}", "f://%2e%2e%2fb", None),
        ("f://{name}", "f://..%5Cb", None),
        ("f://{+path}", "f:///etc/motd", None),
        ("f://{a}-{b}-{c}-{d}-{e}!", "f://" + "-" * 5000, None),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_templates(template, uri, variables):
    def show(ctx: Context):
        seen.append(dict(ctx.variables))
        return ""

    server, seen = Server(), []
    server.resource(template)(show)
    async with Client.local(server) as client:
        with pytest.raises(RpcError, match="not found") if variables is None else contextlib.nullcontext():
            await client.read_resource(uri)
    assert seen == ([] if variables is None else [variables])


@pytest.mark.parametrize(
    "template", ["f://{a:3}", "f://{a", "f://{=a}", "f://{a}{b}", "f://{+a}/{+b}", "f://{?a}/x", "f://{}"]
)
def test_unsupported_templates_fail_at_registration(template):
    with pytest.raises(ValueError, match="Unsupported URI template"):
        Server().resource(template)(lambda: "")


def test_a_resource_function_must_be_callable_from_its_uri():
    with pytest.raises(ValueError, match="`b`"):
        Server().resource("f://{a}{?b}")(lambda a, b: "")


async def test_plain_tools_overlap_and_block_nothing(reach):
    server, barrier = Server(), threading.Barrier(5)
    server.tool(lambda: barrier.wait(10), name="meet")
    client = await reach("local", server=server)
    calls = asyncio.gather(*(client.call_tool("meet") for _ in range(4)))
    await until(lambda: barrier.n_waiting == 4)
    assert len(await client.list_tools()) == 1
    barrier.wait()
    assert not any(result.is_error for result in await calls)


async def test_a_plain_tool_can_see_its_cancellation(reach):
    server, stopped = Server(), threading.Event()

    @server.tool
    def spin(ctx: Context):
        while not ctx.cancelled:
            stopped.wait(0.01)
        stopped.set()

    with pytest.raises(TransportError):
        await (await reach("local", server=server)).call_tool("spin", timeout=0.1)
    await until(stopped.is_set)


async def test_middleware(reach):
    server, order = sample.build(), []

    @server.middleware
    async def outer(ctx, call_next):
        order.append(ctx.method)
        result = await call_next(ctx)
        if ctx.method == "tools/list" and ctx.user.id != "admin":
            result["tools"] = result["tools"][:1]
        return result

    @server.middleware
    async def inner(ctx, call_next):
        if ctx.params.get("name") == "add":
            raise RpcError(1, "Not today.")
        if ctx.method == "tools/call":
            ctx.params["arguments"]["text"] += "!"
        return await call_next(ctx)

    async with Client.local(server, user=User("guest")) as guest, Client.local(server, user=User("admin")) as admin:
        assert len(await guest.list_tools()) == 1 < len(await admin.list_tools())
        assert (await guest.call_tool("echo", {"text": "x"})).text == "x!"
        with pytest.raises(RpcError, match="Not today"):
            await guest.call_tool("add", {"a": 1})
    assert order == ["server/discover"] * 2 + ["tools/list"] * 2 + ["tools/call"] * 2


async def test_session_count_and_a_log_for_everyone(reach):
    server, logs = sample.build(), []
    clients = [await reach(way, HANDSHAKE, server, on_log=logs.append) for way in ("local", "http", "sse")]
    for client in clients:
        await client.connect()
    await clients[0].set_log_level("error")
    assert server.session_count == 3
    await server.notify_log("info", "two")
    await server.notify_log("error", "three")
    await until(lambda: len(logs) == 5)
    assert sorted(log.data for log in logs) == ["three"] * 3 + ["two"] * 2
    for client in clients:
        await client.close()
    await until(lambda: server.session_count == 0)


async def test_forms():
    @dataclass
    class Order:
        size: Literal["s", "m"]
        extras: list[Literal["milk", "ice"]]
        note: str | None = None

    async def order(ctx: Context):
        return repr(await ctx.elicit("What?", Order)).partition("Order")[2]

    asked = []
    answer = {"size": "m", "extras": ["ice"]}
    client = {"on_elicit": lambda request: asked.append(request.schema) or answer}
    assert (await result_of(order, client=client)).text == "(size='m', extras=['ice'], note=None)"
    assert asked[0]["properties"] == {
        "size": {"type": "string", "enum": ["s", "m"]},
        "extras": {"type": "array", "items": {"type": "string", "enum": ["milk", "ice"]}},
        "note": {"type": "string"},
    }
    answer["size"] = "xl"
    with pytest.raises(RpcError, match="answer is invalid"):
        await result_of(order, client=client)


async def test_parked_state_is_single_use_and_bound_to_caller_and_call():
    async def confirm(user="ada", message="a", **params):
        call = {"name": "confirm", "arguments": {"message": message}, **params}
        return (await wire.stateless("tools/call", {"x-token": user}, capabilities=ELICITS, **call)).reply

    async with wired(sample.build(authorize=lambda request: request.headers["x-token"]).asgi()) as wire:
        first = (await confirm())["result"]
        answers = {key: {"action": "accept"} for key in first["inputRequests"]}
        again = (await confirm(requestState=first["requestState"], inputResponses={"other": {}}))["result"]
        assert again["inputRequests"] == first["inputRequests"]
        state = {"requestState": again["requestState"], "inputResponses": answers}
        for wrong in (state | {"user": "eve"}, state | {"message": "b"}, {"inputResponses": answers}):
            assert (await confirm(**wrong))["error"]["code"] == -32602
        assert (await confirm(**state))["result"]["content"][0]["text"] == "true"
        assert (await confirm(**state))["error"]["code"] == -32602


async def test_parked_calls_are_capped_and_expire():
    server = sample.build(limits=Limits(max_parked=1, answer_timeout=1))
    async with wired(server.asgi()) as wire, Client.local(server) as client:
        parked, refused = [await wire.stateless("tools/call", capabilities=ELICITS, name="ask_plain") for _ in range(2)]
        assert "max_parked" in refused.reply["error"]["message"]
        while await counted(client, "ask_plain ended") < 2:
            await asyncio.sleep(0.02)
        late = await wire.stateless("tools/call", name="ask_plain", requestState=parked.reply["result"]["requestState"])
        assert "expired" in late.reply["error"]["message"] and await counted(client, "ask_plain") == 2


async def test_a_task_outlives_its_client_and_belongs_to_its_owner():
    server, options = sample.build(), {"on_elicit": lambda request: True}
    async with server:
        async with Client.local(server, user=User("ada"), **options) as first:
            task, doomed = [await first.start_tool("job", {"seconds": s, "ask": True}) for s in (0.1, 60)]
            assert (await (await first.start_tool("echo", {"text": "x"})).result()).text == "x"
        async with Client.local(server, user=User("eve")) as stranger:
            with pytest.raises(RpcError, match="unknown"):
                await stranger.task(task.id).cancel()
        async with Client.local(server, user=User("ada"), **options) as second:
            assert (await second.task(task.id).result()).text == "job True"
            await second.task(doomed.id).cancel()
            assert [await second.task(t.id).status() for t in (task, doomed)] == ["completed", "cancelled"]


async def test_polling_survives_a_reconnection_and_tasks_expire(reach):
    client = await reach("http", server=sample.build(limits=Limits(task_ttl=1.5)))
    call = asyncio.create_task(client.call_tool("job", {"seconds": 0.5}))
    while not await counted(client, "job started"):
        pass
    await asyncio.sleep(0.1)
    await client.reset()
    assert ((await call).text, await counted(client, "job started")) == ("job done", 1)
    with pytest.raises(RpcError, match="expired"):
        await client.call_tool("job", {"seconds": 60})
    assert await counted(client, "job ended") == 2


@pytest.mark.parametrize("era", [STATELESS, HANDSHAKE])
async def test_a_tool_that_requires_tasks(era):
    with pytest.raises(RpcError, match="tasks") if era == HANDSHAKE else contextlib.nullcontext():
        assert (await result_of(lambda: "ran", client={"protocol": era}, task="required")).text == "ran"


@pytest.mark.parametrize("era", [STATELESS, HANDSHAKE])
async def test_middleware_wraps_a_call_once_with_its_questions_and_its_task(reach, era):
    server, passes = sample.build(), []

    @server.middleware
    async def approve_and_redact(ctx, call_next):
        if ctx.method != "tools/call":
            return await call_next(ctx)
        passes.append(await ctx.elicit("Allow it?"))
        result = await call_next(ctx)
        result["content"][0]["text"] = result["content"][0]["text"].replace("True", "***")
        return result

    answers = {"on_elicit": lambda request: {"sure": True}, "on_sample": lambda request: "Hi", "roots": ["file:///a"]}
    client = await reach("http", era, server, **answers)
    assert (await client.call_tool("job", {"seconds": 0, "ask": True})).text == "job ***"
    assert (await client.call_tool("ask_again")).text == "*** none Hi file:///a"
    assert passes == [True, True]


async def test_a_forgotten_await_is_no_yes(caplog):
    async def delete(ctx: Context):
        with contextlib.closing(ctx.elicit("Sure?")) as answer:
            return "deleted" if answer else "kept"

    assert (await result_of(delete)).is_error and "add `await`" in caplog.text


@pytest.mark.parametrize("code", [-32020, -32022, 50300])
async def test_a_handler_cannot_say_that_it_never_ran(reach, code):
    server, runs = Server(), []

    @server.tool
    def pay():
        runs.append(1)
        raise RpcError(code, "Again?")

    assert ((await (await reach("http", server=server)).call_tool("pay")).is_error, runs) == (True, [1])


async def test_middleware_cannot_say_afterwards_that_nothing_ran(reach):
    server, runs = Server(), []
    server.tool(lambda: runs.append(1), name="pay")

    @server.middleware
    async def audit(ctx, call_next):
        result = await call_next(ctx)
        if runs:
            raise RpcError(-32022, "Again?")
        return result

    with pytest.raises(RpcError) as raised:
        await (await reach("http", server=server)).call_tool("pay")
    assert (raised.value.code, runs) == (-32603, [1])


async def test_one_tool_that_cannot_be_described_spoils_no_listing(reach, caplog):
    server = sample.build()
    server.tool(lambda: 1, name="odd", meta={"a": object()})
    assert len(await (await reach("local", server=server)).list_tools()) == len(server.tools) - 1
    assert "'odd' cannot be described" in caplog.text


async def test_changes_by_hand_and_the_other_registries(reach):
    server, heard = sample.build(), set()
    kinds = ("tools", "resources", "prompts")
    client = await reach("local", server=server, **{f"on_{k}_changed": lambda k=k: heard.add(k) for k in kinds})
    await client.connect()
    for kind in kinds:
        await getattr(server, f"notify_{kind}_changed")()
        await until(lambda: kind in heard)  # noqa: B023
    del server.resources["memo://notes"], server.prompts["greet"]
    assert "bin://logo" in server.resources and "memo://notes" not in server.resources
    assert list(server.prompts) == [prompt.name for prompt in await client.list_prompts()] == ["asking_prompt"]


async def test_declared_capabilities_and_the_progress_token():
    async def show(ctx: Context):
        await ctx.progress(1)
        return [ctx.client_capabilities["experimental"], ctx.progress_token is not None]

    reports = []
    client = {"capabilities": {"experimental": {"x": {}}}, "on_progress": lambda *report: reports.append(report)}
    assert ((await result_of(show, client=client)).text, reports) == ('[{"x":{}},true]', [(1, None, None)])


async def test_results_of_tasks_are_bounded(reach):
    server = Server(limits=Limits(max_task_results=100_000))
    server.tool(lambda: "x" * 200_000, name="big", task=True)
    client = await reach("local", server=server)
    for _ in range(5):  # a result that has been fetched makes room
        await client.call_tool("big")
    with pytest.raises(TransportError, match="max_task_results"):
        for _ in range(100):  # it counts once it is done
            await client.start_tool("big")
