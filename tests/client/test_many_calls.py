"""Repeated calls of a tool behave like its first, and a flood of calls leaves room for others and nothing behind."""

import asyncio
import gc
import os
import sys
import warnings

import pytest

from aifei.mcp import Client, Server, TransportError
from tests.client.scripted import http_server, reply_to, response
from tests.support import need, serving, until


def with_header(answer, line):
    return answer.replace(b"\r\n", b"\r\n%b\r\n" % line, 1)


def lines(head):
    return {line for line in head.split("\r\n") if not line.startswith("content-length")}


async def test_a_repeated_call_has_the_same_headers_and_the_newest_cookie():
    heads = []

    async def script(message, head, writer):
        if message.get("method") == "tools/call":
            heads.append(lines(head))
            if len(heads) > 1:
                return with_header(response(200, reply_to(message)), b"Set-Cookie: node=%d" % len(heads))

    own = {"X-Team": "a", "User-Agent": "mine", "Cookie": "own=1"}
    async with http_server(script) as url, Client.http(url.replace("//", "//ada:pw@"), headers=own) as client:
        for _ in range(4):
            await client.call_tool("x")
        await client.call_tool("x", headers={"X-Team": "b"})
    assert heads[0] == heads[1] >= {"x-team: a", "user-agent: mine", "cookie: own=1", "authorization: basic ywrhonb3"}
    assert [head ^ heads[0] for head in heads[2:]] == [
        {"cookie: own=1", "cookie: node=2; own=1"},
        {"cookie: own=1", "cookie: node=3; own=1"},
        {"x-team: a", "x-team: b"},
    ]


async def test_each_tool_is_called_under_its_own_name():
    server = Server()
    server.tool(lambda: "a", name="a")
    server.tool(lambda: "b", name="b")
    async with serving(server.asgi()) as url, Client.http(f"{url}/mcp") as client:
        assert [(await client.call_tool(name)).text for name in "aabba"] == list("aabba")


@pytest.mark.parametrize(("status", "last"), [(307, ["/mcp", "/new"]), (308, ["/new"])])
async def test_a_repeated_call_follows_a_redirect_and_runs_once(status, last):
    paths = []

    async def script(message, head, writer):
        if message.get("method") == "tools/call":
            paths.append(head.split()[1])
            if len(paths) > 2 and paths[-1] == "/mcp":
                return with_header(response(status), b"Location: /new")

    async with http_server(script) as url, Client.http(url) as client:
        for _ in range(3):
            await client.call_tool("x")
        assert (before := len(paths)) and paths.count("/new") == 1
        await client.call_tool("x")
    assert paths[before:] == last


async def test_a_repeated_call_that_is_cut_off_may_have_run_and_leaves_nothing_open():
    calls = []

    async def script(message, head, writer):
        calls.extend([message] * (message.get("method") == "tools/call"))
        return b"" if len(calls) == 2 and message is calls[1] else None

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        async with http_server(script) as url, Client.http(url) as client:
            await client.call_tool("x")
            with pytest.raises(TransportError, match="broke") as failure:
                await client.call_tool("x")
        gc.collect()
    assert failure.value.maybe_executed and len(calls) == 2
    assert not [each for each in caught if "client session" in str(each.message)]


FLOOD = """
import asyncio, resource, sys
from aifei.mcp import Client
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
async def main():
    async with Client.http(sys.argv[1]) as client:
        flood = [asyncio.create_task(client.call_tool("wait", headers={"X-User": "a"})) for _ in range(200)]
        await asyncio.sleep(0)
        for task in flood[1::4]:
            task.cancel()
        await client.call_tool("release", headers={"X-User": "b"}, timeout=10)
        ends = await asyncio.gather(*flood, return_exceptions=True)
        print(sum(not isinstance(end, BaseException) for end in ends))
asyncio.run(main())
"""


async def test_one_users_flood_leaves_room_for_another():
    need(os.name == "posix", "needs POSIX")
    released = asyncio.Event()

    async def script(message, head, writer):
        if message.get("method") == "tools/call":
            released.set() if message["params"]["name"] == "release" else await released.wait()

    async with http_server(script) as url:
        process = await asyncio.create_subprocess_exec(sys.executable, "-c", FLOOD, url, stdout=-1)
        output = (await process.communicate())[0]
        released.set()
    assert output.strip() == b"150"


async def test_sessions_of_a_burst_of_users_end_down_to_the_limit():
    server, arrived, all_here = Server(), [], asyncio.Event()

    @server.tool
    async def meet() -> None:
        arrived.append(True)
        all_here.set() if len(arrived) == 12 else await all_here.wait()

    async with (
        serving(server.asgi()) as url,
        Client.http(f"{url}/mcp", protocol="2025-11-25", max_sessions=3) as client,
    ):
        await asyncio.gather(*(client.call_tool("meet", headers={"X-User": str(user)}) for user in range(12)))
        await until(lambda: server.session_count == 3)


@pytest.mark.parametrize("value", [None, b"token"])
async def test_a_header_or_variable_that_is_no_text_is_refused(value):
    with pytest.raises(TypeError, match="variable TOKEN must be text"):
        Client.stdio("server", env={"TOKEN": value})
    async with http_server(lambda *_: asyncio.sleep(0)) as url, Client.http(url) as client:
        with pytest.raises(TypeError, match="header Authorization must be text"):
            await client.call_tool("x", headers={"Authorization": value})


async def test_a_secret_at_the_cut_of_a_childs_stderr_is_not_shown():
    child = "import os, sys; sys.stderr.write('x' * 3000 + os.environ['KEY'] + 'y' * 1980); sys.exit(1)"
    with pytest.raises(TransportError, match=r"y{1980}") as failure:
        await Client.stdio(sys.executable, "-c", child, env={"KEY": "sk-" + "z9" * 20}).connect()
    assert "z9" not in str(failure.value)
