"""Servers that are mounted in mounted servers."""

import pytest

from aifei.mcp import Client, Server, ToolError, User
from tests.support import until
from tests.ways import HANDSHAKE


async def listen(stack, server, user):
    logs = []
    client = Client.local(server, user=user, protocol=HANDSHAKE, on_log=lambda log: logs.append(log.data))
    await (await stack.enter_async_context(client)).list_tools()
    return logs


@pytest.mark.parametrize("guard", ["scopes", "middleware"])
async def test_a_log_for_all_passes_the_rules_of_each_level(stack, guard):
    inner, middle, outer = Server("inner"), Server("middle"), Server("outer")
    middle.mount(inner)
    outer.mount(middle, scopes=["ops"] if guard == "scopes" else [])

    async def only_ops(ctx, call_next):
        if "ops" not in ctx.user.scopes:
            raise ToolError("No.")
        return await call_next(ctx)

    if guard == "middleware":
        middle.middleware(only_ops)
    await stack.enter_async_context(outer)
    guest, ops = await listen(stack, outer, User("guest")), await listen(stack, outer, User("ops", {"ops"}))
    for text in ("one", "two"):
        await inner.notify_log("info", text)
    await until(lambda: ops == ["one", "two"])
    await outer.notify_log("info", "for all")
    await until(lambda: "for all" in guest)
    assert guest == ["for all"]


async def test_a_log_does_not_reach_the_clients_of_a_gateway_that_has_dropped_the_mount(stack):
    inner, middle, kept, dropped = Server("inner"), Server("middle"), Server("kept"), Server("dropped")
    middle.mount(inner)
    for gateway in (dropped, kept):
        gateway.mount(middle)
        await stack.enter_async_context(gateway)
    former, present = await listen(stack, dropped, None), await listen(stack, kept, None)
    await dropped.replace_mounts([])
    await inner.notify_log("info", "one")
    await until(lambda: present)
    await dropped.notify_log("info", "for all")
    await until(lambda: "for all" in former)
    assert former == ["for all"]


def test_a_server_cannot_be_mounted_in_itself():
    first, second = Server("first"), Server("second")
    first.mount(second)
    for gateway in (first, second):
        with pytest.raises(ValueError, match="mounted in itself"):
            gateway.mount(first)
    assert list(first.tools) == list(second.tools) == []
