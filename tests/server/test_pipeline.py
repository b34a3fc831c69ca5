"""The stages that are present never change what the others do."""

import asyncio
import threading

import pytest

from aifei.mcp import Context, RpcError, Server, SyncContext, ToolError, TransportError, User
from tests.support import until
from tests.ways import HANDSHAKE, STATELESS

ERAS = [STATELESS, HANDSHAKE]


async def passes(ctx, call_next):
    return await call_next(ctx)


async def chatty(ctx, call_next):
    await ctx.debug("before")
    result = await call_next(ctx)
    await ctx.debug("after")
    return result


@pytest.mark.parametrize("era", ERAS)
async def test_middleware_that_logs_keeps_sessions_and_the_order_of_logs(reach, era):
    server, logs = Server(), []
    server.middleware(chatty)

    @server.tool
    async def work(ctx: Context):
        await ctx.info("during")

    client = await reach("http", era, server, on_log=lambda log: logs.append(log.data))
    await client.call_tool("work")
    assert logs[-3:] == ["before", "during", "after"] and server.session_count == (era == HANDSHAKE)


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize("middleware", [None, passes, chatty])
async def test_a_missing_scope_is_a_403_whatever_middleware_does(reach, era, middleware):
    server = Server(authorize=lambda request: "ada")
    server.tool(lambda: "secret", name="read", scopes=["admin"])
    if middleware:
        server.middleware(middleware)
    with pytest.raises(TransportError) as raised:
        await (await reach("http", era, server, on_log=print)).call_tool("read")
    assert raised.value.status == 403


async def test_a_refused_handshake_leaves_no_session(reach):
    server = Server()

    @server.middleware
    async def refuse(ctx, call_next):
        await call_next(ctx)
        raise RpcError(1, "No.")

    with pytest.raises(RpcError, match="No"):
        await (await reach("http", HANDSHAKE, server)).connect()
    assert server.session_count == 0


@pytest.mark.parametrize("middleware", [None, passes])
async def test_each_round_of_a_question_needs_the_scopes(reach, middleware):
    scopes = ["admin"]
    server = Server(authorize=lambda request: User("ada", list(scopes)))
    if middleware:
        server.middleware(middleware)

    @server.tool(scopes=["admin"])
    async def wipe(ctx: Context):
        return await ctx.elicit("Sure?")

    client = await reach("http", server=server, on_elicit=lambda request: scopes.clear() or True)
    with pytest.raises(TransportError) as raised:
        await client.call_tool("wipe")
    assert raised.value.status == 403


@pytest.mark.parametrize("middleware", [None, passes])
async def test_a_parked_call_goes_on_after_its_tool_is_removed(reach, middleware):
    server = Server()
    if middleware:
        server.middleware(middleware)

    @server.tool
    async def once(ctx: Context):
        del server.tools["once"]
        return await ctx.elicit("Sure?")

    assert (await (await reach("local", server=server, on_elicit=lambda _: True)).call_tool("once")).text == "true"


async def test_params_can_be_assigned(reach):
    server = Server()
    server.tool(lambda: "new", name="new")

    @server.middleware
    async def rename(ctx, call_next):
        if ctx.method == "tools/call":
            ctx.params = {**ctx.params, "name": "new"}
        return await call_next(ctx)

    assert (await (await reach("local", server=server)).call_tool("old")).text == "new"


async def test_a_tool_error_from_middleware_is_an_error_result_for_outer_middleware_too(reach):
    server, seen = Server(), []
    server.tool(lambda: "x", name="tool")
    server.prompt(lambda: "x", name="prompt")

    @server.middleware
    async def outer(ctx, call_next):
        seen.append((result := await call_next(ctx)).get("isError"))
        return result

    @server.middleware
    async def inner(ctx, call_next):
        if ctx.method != "server/discover":
            raise ToolError("Not now.")
        return await call_next(ctx)

    client = await reach("local", server=server)
    result = await client.call_tool("tool")
    assert (result.is_error, result.text, seen[-1]) == (True, "Not now.", True)
    with pytest.raises(RpcError, match="Not now"):
        await client.get_prompt("prompt")


async def test_a_cancellation_by_middleware_reaches_a_thread(reach):
    server, started, outcome = Server(), threading.Event(), []

    @server.tool
    def spin(ctx: SyncContext):
        started.set()
        while not ctx.cancelled:
            threading.Event().wait(0.005)
        with pytest.raises(asyncio.CancelledError):
            ctx.progress(1)
        outcome.append("stopped")

    @server.middleware
    async def give_up(ctx, call_next):
        if ctx.method != "tools/call":
            return await call_next(ctx)
        running = asyncio.ensure_future(call_next(ctx))
        await until(started.is_set)
        running.cancel()
        raise ToolError("Too slow.")

    assert (await (await reach("local", server=server)).call_tool("spin")).text == "Too slow."
    await until(lambda: outcome)
