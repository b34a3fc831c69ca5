"""A form has only the fields that a client can show."""

import dataclasses
from typing import Literal

import pytest

from aifei.mcp import Client, Context, Server


@pytest.mark.parametrize("kind", [list[Literal[1, 2]], Literal[1, 2], list[str], tuple[int, int]])
async def test_a_field_that_no_client_can_show_is_named(kind):
    server = Server(show_errors=True)

    @server.tool
    async def ask(ctx: Context) -> None:
        await ctx.elicit("Which?", dataclasses.make_dataclass("Form", [("sizes", kind)]))

    async with server, Client.local(server, on_elicit=lambda request: None) as client:
        assert "The form field `sizes` must be" in (await client.call_tool("ask")).text
