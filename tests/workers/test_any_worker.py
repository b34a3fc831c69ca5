"""What holds on the memory backend holds on Redis, with each request sent to another worker."""

import asyncio
import json

import pytest

from aifei.mcp import Client
from tests.support import until
from tests.workers.wire import CAPABILITIES, HANDSHAKE, STATELESS, YES, eventually, request

ANSWERS = {"on_elicit": lambda request: {"sure": True}, "on_sample": lambda request: "Hi", "roots": ["file:///a"]}


@pytest.fixture
async def old(peer):
    """A session that worker 0 opened, and that every worker holds a copy of."""
    client = peer("ada")
    await client.initialize(0)
    for worker in (1, 2):
        await (await client.send(worker, "ping")).result()
    return client


async def test_every_worker_knows_a_session_and_its_owner(fleet, old):
    pids = set()
    for worker in (1, 2, 0):
        who = json.loads(await (await old.call(worker, "who")).text())
        assert (who["session"], who["client"], who["user"], who["version"]) == (
            old.session,
            "by hand",
            "ada",
            HANDSHAKE,
        )
        pids.add(await (await old.call(worker, "pid")).text())
        assert (await old.send(worker, "ping", headers={"x-user": "bob"})).status == 404
        assert (await old.http(worker, "DELETE", headers={"x-user": "bob"})).status == 404
        assert (await old.send(worker, "ping", headers={"mcp-session-id": "0" * 32})).status == 404
    assert len(pids) == len(fleet.workers)


async def test_delete_ends_the_session_with_its_stream_and_calls(old):
    stream = await old.http(0, "GET")
    running = await old.call(1, "wait", {"seconds": 600, "steps": 1}, _meta={"progressToken": 1})
    assert (await running.next())["method"] == "notifications/progress"
    assert (await old.http(2, "DELETE")).status == 200
    assert [(await old.send(worker, "ping")).status for worker in range(3)] == [404] * 3
    assert await stream.next() is None
    assert (await running.error())["message"].startswith("The session has ended. (call id ")


async def test_a_session_hears_only_of_what_it_subscribes_to(old):
    stream = await old.http(0, "GET")
    for uri in ("memo://a", "memo://b"):
        await (await old.send(1, "resources/subscribe", {"uri": uri})).result()
    await (await old.call(2, "touch", {"uri": "memo://a"})).result()
    assert (await stream.next())["params"] == {"uri": "memo://a"}
    await (await old.send(2, "resources/unsubscribe", {"uri": "memo://a"})).result()
    for uri in ("memo://a", "memo://c", "memo://b"):
        await (await old.call(1, "touch", {"uri": uri})).result()
    assert (await stream.next())["params"] == {"uri": "memo://b"}


async def test_a_second_stream_replaces_the_first(old):
    first, second = await old.http(0, "GET"), await old.http(1, "GET")
    await (await old.call(2, "announce", {"level": "error", "text": "once"})).result()
    assert await first.next() is None
    assert (await second.next())["params"]["data"] == "once"


async def test_listen_streams_hear_of_changes_on_any_worker(peer, old):
    client, kinds = peer(), ("tools", "prompts", "resources")
    wanted = {f"{kind}ListChanged": True for kind in kinds} | {"resourceSubscriptions": ["memo://a"]}
    streams = [await client.send(worker, "subscriptions/listen", {"notifications": wanted}) for worker in (0, 1)]
    for stream in streams:
        assert (await stream.next())["params"]["notifications"] == wanted
    standing = await old.http(0, "GET")
    await (await client.call(1, "touch", {"uri": "memo://a"})).result()
    for stream in streams:
        assert (await stream.next())["params"]["uri"] == "memo://a"
    await (await client.call(2, "grow", {"name": "grown"})).result()
    for stream in (*streams, standing):
        assert {(await stream.next())["method"] for _ in kinds} == {f"notifications/{k}/list_changed" for k in kinds}


async def test_a_log_level_holds_on_every_worker(old):
    assert (await (await old.call(0, "chatter")).next())["params"]["level"] == "debug"
    stream = await old.http(0, "GET")
    await (await old.send(1, "logging/setLevel", {"level": "warning"})).result()
    for worker in (2, 0, 1):
        assert (await (await old.call(worker, "chatter")).next())["params"]["level"] == "error"
    for level in ("info", "critical"):
        await (await old.call(2, "announce", {"level": level, "text": "t"})).result()
    assert (await stream.next())["params"]["level"] == "critical"


async def test_a_cancellation_finds_its_call_and_no_other(peer, old):
    other = peer()
    await other.initialize(0)
    ended = await old.counted("wait ended")
    call = request(
        "tools/call", {"name": "wait", "arguments": {"seconds": 600, "steps": 1}, "_meta": {"progressToken": 1}}
    )
    doomed, spared = [await client.http(0, "POST", call) for client in (old, other)]
    cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": call["id"]}}
    assert (await old.http(1, "POST", cancel)).status == 202
    assert [(await doomed.next())["method"], await doomed.next()] == ["notifications/progress", None]
    assert await old.counted("wait ended") == ended + 1
    await other.http(2, "DELETE")
    assert [(await spared.next()).get("id") for _ in range(2)] == [None, call["id"]]


@pytest.mark.parametrize("answer", [{"result": YES}, {"error": {"code": 1, "message": "Nobody is here."}}])
async def test_an_answer_in_a_session_finds_its_question(old, answer):
    call = await old.call(0, "confirm")
    question = await call.next()
    assert (await old.http(1, "POST", {"jsonrpc": "2.0", "id": question["id"], **answer})).status == 202
    assert await call.text() == ("true" if "result" in answer else "The client could not answer: Nobody is here.")


async def test_the_largest_answers_cross_over_and_disturb_no_stream(old):
    stream, note = await old.http(2, "GET"), "x" * (32 * 1024 * 1024 - 200)
    call = await old.call(0, "confirm")
    answer = {"jsonrpc": "2.0", "id": (await call.next())["id"], "result": YES | {"content": {"note": note}}}
    assert (await old.http(1, "POST", answer)).status == 202
    assert await call.text() == "true"
    await (await old.call(1, "announce", {"level": "error", "text": "still here"})).result()
    assert (await stream.next())["params"]["data"] == "still here"


async def parked(client, tool, arguments=None):
    """Start a call on worker 0, and give the parameters that answer its question."""
    asked = await (await client.call(0, tool, arguments)).result()
    return {"requestState": asked["requestState"], "inputResponses": dict.fromkeys(asked["inputRequests"], YES)}


async def test_a_parked_call_wakes_once_and_only_for_its_caller(peer):
    ada, bob = peer("ada"), peer("bob")
    retry = await parked(ada, "confirm")
    assert (await (await bob.call(1, "confirm", **retry)).error())["code"] == -32602
    assert (await (await ada.call(1, "confirm", {"message": "Another?"}, **retry)).error())["code"] == -32602
    replies = await asyncio.gather(*(ada.call(worker, "confirm", **retry) for worker in (1, 2)))
    assert sorted(["result" in await reply.next() for reply in replies]) == [False, True]


async def test_a_woken_call_reports_to_its_new_request_and_ends_with_it(fleet, peer):
    client, arguments = peer(), {"seconds": 600}
    retry = await parked(client, "ask_then_wait", arguments)
    reply = await client.call(1, "ask_then_wait", arguments, _meta={"progressToken": "p"}, **retry)
    assert (await reply.next())["params"] == {"progressToken": "p", "progress": 1}
    reply.close()
    await until(lambda: "cancelled" in fleet.runs())


async def test_legacy_posts_reach_their_stream(peer):
    client = peer("ada")
    stream = await client.http(0, "GET", path="/sse")
    path = (await stream.data()).decode()
    opening = request("initialize", {"protocolVersion": HANDSHAKE, "capabilities": CAPABILITIES})
    assert (await client.http(1, "POST", opening, path, {"x-user": "bob"})).status == 404
    assert (await client.http(1, "POST", opening, path)).status == 202
    assert (await stream.result())["protocolVersion"] == HANDSHAKE
    await client.http(2, "POST", request("tools/call", {"name": "who"}), path, {"x-token": "t"})
    assert json.loads(await stream.text()).items() >= {"user": "ada", "token": "t"}.items()
    stream.close()

    async def status():
        return (await client.http(1, "POST", request("ping"), path)).status

    await eventually(status, 404)


async def test_any_worker_answers_for_a_task_but_only_to_its_owner(peer):
    ada, bob = peer("ada"), peer("bob")
    task = {"taskId": (await (await ada.call(0, "job", {"seconds": 0, "ask": True})).result())["taskId"]}

    async def state(worker):
        return await (await ada.send(worker, "tasks/get", task)).result()

    async def statuses():
        return {(await state(worker))["status"] for worker in range(3)}

    await eventually(statuses, {"input_required"})
    answers = {"inputResponses": dict.fromkeys((await state(1))["inputRequests"], YES)}
    unknown = await (await bob.send(1, "tasks/get", {"taskId": task["taskId"][:-1] + "x"})).error()
    for worker in range(3):
        for method in ("tasks/get", "tasks/update", "tasks/cancel"):
            assert await (await bob.send(worker, method, task | answers)).error() == unknown
    await (await ada.send(2, "tasks/update", task | answers)).result()
    await eventually(statuses, {"completed"})
    assert (await state(1))["result"]["content"][0]["text"] == "job True"
    assert await (await bob.send(0, "tasks/get", task)).error() == unknown


async def test_any_worker_cancels_a_task(peer):
    client = peer()
    ended = await client.counted("job ended")
    task = {"taskId": (await (await client.call(0, "job", {"seconds": 600})).result())["taskId"]}
    await (await client.send(1, "tasks/cancel", task)).result()
    assert (await (await client.send(2, "tasks/get", task)).result())["status"] == "cancelled"
    assert await client.counted("job ended") == ended + 1


@pytest.mark.parametrize("way", [STATELESS, HANDSHAKE, "sse"])
async def test_our_client_through_round_robin(fleet, peer, way):
    sse, updates = way == "sse", []
    make, url = (Client.sse, f"{fleet.url}/sse") if sse else (Client.http, f"{fleet.url}/mcp")
    async with make(url, protocol=None if sse else way, on_resource_updated=updates.append, **ANSWERS) as client:
        runs = await peer().counted("ask")
        for tool in ("ask", "ask_again", "ask_plain") * 2:
            assert (await client.call_tool(tool)).text == "True none Hi file:///a"
        assert await peer().counted("ask") == runs + 2
        assert (await client.get_prompt("asking_prompt")).text == "True none Hi file:///a"
        assert (await client.read_resource("memo://asking")).text == "True none Hi file:///a"
        assert (await client.call_tool("job", {"seconds": 0.05, "ask": True})).text == "job True"
        await client.subscribe("memo://notes")
        for count in (1, 2, 3):
            await client.call_tool("touch", {"uri": "memo://notes"})
            await until(lambda count=count: len(updates) == count)
        text = "汉字\n" * 1_500_000
        assert (await client.call_tool("echo", {"text": text})).text == text
