"""An error that points to the log names its line, also on a server that records nothing."""

import re

from aifei.mcp import Client, Server
from tests.policies.test_failed_calls import with_tools


async def test_each_crash_has_an_id_of_its_own_in_its_error_and_its_log_line(caplog):
    async with Client.local(with_tools(Server())) as client:
        texts = [(await client.call_tool("crash")).text for _ in range(2)]
    [first], [second] = (re.findall(r"\(call id (\w{16})\)", text) for text in texts)
    assert first != second
    assert [(it.call_id, it.getMessage()) for it in caplog.records] == [
        (id, f"tools/call crash failed (call id {id})") for id in (first, second)
    ]
