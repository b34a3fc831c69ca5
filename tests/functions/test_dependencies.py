import asyncio
import contextlib
import contextvars
import sqlite3
import threading
from typing import Annotated

import fastapi
import fastapi.security
import pytest

from aifei.mcp import Client, Context, Depends, Server, ToolError
from tests.support import until


@pytest.mark.parametrize("marker", [Depends, fastapi.Depends])
async def test_nested_dependencies_run_once_for_each_call_and_can_be_overridden(marker):
    events, server = [], Server()

    async def connection(ctx: Context):
        events.append(f"open for {ctx.method}")
        yield "db"
        events.append("close")

    def user(db: Annotated[str, marker(connection)]):
        return f"ada@{db}"

    @server.tool
    def who(n: int, db: Annotated[str, marker(connection)], name: str = marker(user), **more) -> str:
        return f"{name} {db} {n}"

    async with Client.local(server) as client:
        assert list((await client.list_tools())[0].input_schema["properties"]) == ["n"]
        assert (await client.call_tool("who", {"n": 1})).text == "ada@db db 1"
        assert events == ["open for tools/call", "close"]
        assert "Unknown argument `name`" in (await client.call_tool("who", {"n": 1, "name": "root"})).text
        server.dependency_overrides[connection] = lambda: "fake"
        assert (await client.call_tool("who", {"n": 2})).text == "ada@fake fake 2"


async def test_a_plain_generator_and_its_tool_share_a_thread():
    server = Server()

    def database():
        with contextlib.closing(sqlite3.connect(":memory:")) as db:
            db.row_factory = sqlite3.Row
            yield db

    async def pause():
        await asyncio.sleep(0)

    @server.tool
    def query(n: int, db=Depends(database), _=Depends(pause)):  # noqa: B008
        return db.execute("select ? as n", [n])

    async with Client.local(server) as client:
        results = await asyncio.gather(*(client.call_tool("query", {"n": n}) for n in range(100)))
    assert [result.text for result in results] == [f'[{{"n":{n}}}]' for n in range(100)]


async def test_a_dependency_sees_the_error_and_cannot_swallow_it():
    seen, server = [], Server()

    def transaction():
        try:
            yield
        except ToolError as error:
            seen.append(str(error))

    @server.tool
    async def fail(_: Annotated[None, Depends(transaction)]):
        raise ToolError("no")

    async with Client.local(server) as client:
        result = await client.call_tool("fail")
    assert (result.is_error, result.text, seen) == (True, "no", ["no"])


@pytest.mark.parametrize("name", ["plain", "waits"])
async def test_clean_up_follows_a_cancelled_call_once_it_has_ended(name):
    events, release, server = [], threading.Event(), Server()

    async def outer():
        try:
            yield
        finally:
            events.append("outer closed")

    def inner(_: Annotated[None, Depends(outer)]):
        try:
            yield
        except asyncio.CancelledError:
            events.append("rolled back")
            raise

    @server.tool
    def plain(ctx: Context, _: Annotated[None, Depends(inner)]):
        events.append(ctx)
        release.wait(30)
        events.append("ended")

    @server.tool
    async def waits(ctx: Context, _: Annotated[None, Depends(inner)]):
        events.append(ctx)
        try:
            await asyncio.Event().wait()
        finally:
            events.append("ended")

    async with Client.local(server) as client:
        call = asyncio.create_task(client.call_tool(name))
        await until(lambda: events)
        call.cancel()
        await until(lambda: events[0].cancelled)
        await client.ping()
        release.set()
        await until(lambda: len(events) == 4)
    assert events[1:] == ["ended", "rolled back", "outer closed"]


def from_request(request: fastapi.Request): ...
def from_header(token: Annotated[str | None, fastapi.Header()] = None): ...
def from_query(q: str): ...


@pytest.mark.parametrize("dependency", [from_request, from_header, from_query, fastapi.security.HTTPBearer()])
def test_a_dependency_that_needs_a_request_is_refused(dependency):
    def tool(user: Annotated[str, fastapi.Depends(dependency)]): ...

    with pytest.raises(TypeError, match="HTTP request"):
        Server().tool(tool)


async def test_resources_and_prompts_take_dependencies():
    def greeting(name: Annotated[str, Depends(lambda: "ada")]) -> str:
        return name

    server = Server()
    server.prompt(greeting)
    server.resource("a://b")(greeting)
    async with Client.local(server) as client:
        assert (await client.read_resource("a://b")).text == "ada"
        assert (await client.get_prompt("greeting")).messages[0].content.text == "ada"


async def test_a_dependency_that_many_paths_lead_to_is_checked_and_run_once():
    def doubling(earlier):
        async def step(one: int = Depends(earlier), other: int = Depends(earlier)):
            runs.append(step)
            return one + other

        return step

    runs, server, last = [], Server(), lambda: 1
    for _ in range(40):
        last = doubling(last)

    @server.tool
    async def total(value: int = Depends(last)) -> str:
        return str(value)

    async with Client.local(server) as client:
        assert (await client.call_tool("total")).text == str(2**40)
    assert len(runs) == 40


async def test_a_plain_tool_sees_the_context_variables_of_all_its_dependencies():
    tenant, server = contextvars.ContextVar("tenant", default="nobody"), Server()
    database = contextvars.ContextVar("database", default="none")

    def connect():
        token = database.set("main")
        yield
        database.reset(token)

    async def log_in(_: Annotated[None, Depends(connect)]):
        tenant.set("ann")

    @server.tool
    def who(_: Annotated[None, Depends(log_in)]) -> str:
        return f"{tenant.get()}@{database.get()}"

    async with Client.local(server) as client:
        assert (await client.call_tool("who")).text == "ann@main"


async def test_async_dependencies_can_be_overridden_by_a_plain_generator():
    events, server = [], Server()

    async def user():
        return "ann"

    def fake():
        yield "bob"
        events.append("closed")

    @server.tool
    async def who(name: str = Depends(user)) -> str:
        return name

    async with Client.local(server) as client:
        assert (await client.call_tool("who")).text == "ann"
        server.dependency_overrides[user] = fake
        assert ((await client.call_tool("who")).text, events) == ("bob", ["closed"])
