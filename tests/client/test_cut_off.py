"""What is left when an operation, a loop or a process is cut off halfway."""

import asyncio
import os
import subprocess
import sys
import threading

import pytest

from aifei.mcp import Client, RequestTimeout, Server, TransportError
from aifei.mcp.protocol.messages import TASK_PROGRESS_KEY
from tests.client.scripted import http_server, reply_to, response

FORM = {"message": "Sure?", "requestedSchema": {"type": "object", "properties": {}}}
OK = {"content": [{"type": "text", "text": "ok"}]}
STATELESS = {"server/discover": {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}}}


async def plainly(message, head, writer):
    return None


async def test_a_close_that_is_cancelled_still_closes(peer):
    closed = asyncio.Event()

    class Closing(peer):
        async def close(self):
            closed.set()

    client = Client(Closing(None))
    await client.connect()
    closing = asyncio.create_task(client.close())
    await asyncio.sleep(0)
    closing.cancel()
    async with asyncio.timeout(3):
        await closed.wait()
        await client.close()


async def test_a_subscription_that_is_cancelled_is_not_restored():
    asked, subscribed = asyncio.Event(), []

    async def script(message, head, writer):
        if head.startswith("get"):
            asked.set()
            await asyncio.sleep(0.3)
        elif message.get("method") == "resources/subscribe":
            subscribed.append(message["params"]["uri"])

    async with http_server(script, {"resources/subscribe": {}}) as url, Client.http(url) as client:
        subscribing = asyncio.create_task(client.subscribe("a://b"))
        await asked.wait()
        subscribing.cancel()
        await asyncio.wait([subscribing])
        await client.reset()
        await client.ping()
    assert subscribed == ["a://b"]


async def test_questions_with_one_id_count_towards_the_backlog(peer):
    async def on_call(peer, message):
        for _ in range(3):
            peer.say(id="q", method="elicitation/create", params=FORM)
        refusal = await peer.answers.get()
        peer.say(id=message["id"], result={"content": [{"type": "text", "text": refusal["error"]["message"]}]})

    async def never(request):
        await asyncio.Event().wait()

    async with Client(peer(on_call), on_elicit=never, max_backlog=2, max_timeout=2) as client:
        assert (await client.call_tool("x")).text == "Too many questions are open."


async def test_the_question_of_a_cancelled_call_is_withdrawn(peer):
    asked, withdrawn = asyncio.Event(), asyncio.Event()

    async def on_call(peer, message):
        peer.say(id="q", method="elicitation/create", params=FORM | {"_meta": {"aifei/request": message["id"]}})

    async def wait(request):
        asked.set()
        try:
            await asyncio.Event().wait()
        finally:
            withdrawn.set()

    async with Client(server := peer(on_call), on_elicit=wait) as client, asyncio.timeout(3):
        calling = asyncio.create_task(client.call_tool("x"))
        await asked.wait()
        calling.cancel()
        await withdrawn.wait()
        assert "has ended" in (await server.answers.get())["error"]["message"]


async def test_a_call_does_not_wait_for_a_loop_that_has_stopped(peer):
    loop = asyncio.new_event_loop()

    async def on_call(peer, message):
        loop.stop()

    client = Client(peer(on_call))
    await asyncio.to_thread(loop.run_until_complete, client.__aenter__())
    running = threading.Event()
    loop.call_soon(running.set)
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    running.wait()
    try:
        async with asyncio.timeout(5):
            with pytest.raises(TransportError, match="event loop") as caught:
                await client.call_tool("x")
        assert caught.value.maybe_executed
    finally:
        thread.join()
        await asyncio.to_thread(loop.run_until_complete, client.close())
        loop.close()


def test_callbacks_go_on_after_the_loop_of_an_earlier_one_has_stopped(peer):
    heard = []

    async def on_call(peer, message):
        peer.say(method="notifications/resources/updated", params={"uri": message["params"]["name"]})
        peer.say(id=message["id"], result=OK)

    async def on_updated(uri):
        heard.append(uri)
        await asyncio.Event().wait()

    async def call(name):
        await client.call_tool(name)
        async with asyncio.timeout(3):
            while name not in heard:
                await asyncio.sleep(0)

    client = Client(lambda: peer(on_call), on_resource_updated=on_updated)
    with asyncio.Runner() as first, asyncio.Runner() as second:
        first.run(call("first"))
        second.run(call("second"))
    assert heard == ["first", "second"]


FORKING = """
import os, sys, threading
from aifei.mcp import SyncClient
from tests.client.conftest import Peer

async def on_call(peer, message):
    peer.say(method="notifications/resources/updated", params={"uri": message["params"]["name"]})
    peer.say(id=message["id"], result={"content": []})

def on_updated(uri):
    heard[uri].set()
    if uri == "parent":
        threading.Event().wait(20)

heard = {"parent": threading.Event(), "child": threading.Event()}
client = SyncClient(lambda: Peer(on_call), on_resource_updated=on_updated)
client.call_tool("parent")
heard["parent"].wait()
if os.fork() == 0:
    client.call_tool("child")
    os._exit(0 if heard["child"].wait(5) else 1)
os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_callbacks_go_on_in_a_child_that_was_forked_during_one(pytestconfig):
    assert subprocess.run([sys.executable, "-c", FORKING], cwd=pytestconfig.rootpath, timeout=30).returncode == 0


@pytest.mark.parametrize("timeout", [0.01, 0.2])
async def test_a_short_timeout_holds_beside_a_long_one(timeout):
    server = Server()

    @server.tool
    async def wait() -> None:
        await asyncio.Event().wait()

    async with Client.local(server) as client, asyncio.timeout(5):
        patient = asyncio.create_task(client.call_tool("wait"))
        with pytest.raises(RequestTimeout):
            await client.call_tool("wait", timeout=timeout)
        assert not patient.done()
        patient.cancel()


async def test_calls_that_give_up_in_the_queue_lose_no_place(monkeypatch):
    resource = pytest.importorskip("resource")
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (2, 2))
    arrived, go, names = asyncio.Event(), asyncio.Event(), []

    async def script(message, head, writer):
        if message.get("method") == "tools/call":
            names.append(message["params"]["name"])
            arrived.set()
            await go.wait()

    async with http_server(script) as url, Client.http(url) as client, asyncio.timeout(5):
        calls = [asyncio.create_task(client.call_tool(name)) for name in "abcd"]
        await arrived.wait()
        calls[1].cancel()
        go.set()
        await asyncio.wait(calls)
        await client.call_tool("e")
    assert names == list("acde")


async def test_a_tool_with_mirrored_arguments_can_be_called_without_any():
    schema = {"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}
    results = STATELESS | {"tools/list": {"tools": [{"name": "x", "inputSchema": schema}]}}
    async with http_server(plainly, results) as url, Client.http(url) as client:
        await client.list_tools()
        assert await client.request("tools/call", {"name": "x"}) == OK


async def test_a_refusal_shows_the_message_of_its_error():
    async def script(message, head, writer):
        if message.get("method") == "tools/call":
            error = {"code": 40300, "message": "This needs the scopes: admin."}
            return response(403, {"jsonrpc": "2.0", "id": message["id"], "error": error})

    async with http_server(script) as url, Client.http(url) as client:
        with pytest.raises(TransportError, match=r"HTTP 403: This needs the scopes: admin\.$") as caught:
            await client.call_tool("x")
    assert caught.value.status == 403


@pytest.mark.parametrize("waits_for", ["a person", "the next poll"])
async def test_closing_fails_a_call_that_is_between_two_requests(waits_for):
    waiting = asyncio.Event()
    task = {"taskId": "t", "status": "working", "pollIntervalMs": 20_000, "_meta": {TASK_PROGRESS_KEY: {"progress": 1}}}
    question = {"inputRequests": {"q": {"method": "elicitation/create", "params": FORM}}}
    result = question | {"resultType": "input_required"} if waits_for == "a person" else task | {"resultType": "task"}

    async def wait(*report):
        waiting.set()
        if waits_for == "a person":
            await asyncio.Event().wait()

    async with http_server(plainly, STATELESS | {"tools/call": result}) as url, asyncio.timeout(3):
        async with Client.http(url, on_elicit=wait, on_progress=wait) as client:
            calling = asyncio.create_task(client.call_tool("x"))
            await waiting.wait()
        with pytest.raises(TransportError, match="closed") as caught:
            await calling
    assert caught.value.maybe_executed


async def test_each_caller_mirrors_the_arguments_that_their_own_list_marks():
    heads = []

    async def script(message, head, writer):
        if message["method"] == "tools/list":
            mark = {"x-mcp-header": "Region"} if "x-user: ann" in head else {}
            schema = {"type": "object", "properties": {"region": {"type": "string", **mark}}}
            return response(200, reply_to(message, {"tools/list": {"tools": [{"name": "x", "inputSchema": schema}]}}))
        if message["method"] == "tools/call":
            heads.append(head)

    async with http_server(script, STATELESS) as url, Client.http(url) as client:
        for user in ("bob", "ann"):
            await client.list_tools(headers={"x-user": user})
        for user in ("bob", "ann"):
            await client.call_tool("x", {"region": "eu"}, headers={"x-user": user})
    assert ["mcp-param-region: eu" in head for head in heads] == [False, True]
