"""Scripts that call a server's tools: `Server(code=True)` and `run_code`."""

import asyncio
import contextlib
import json
import re
import subprocess
import sys
from typing import Literal

import pytest
from msgspec import Struct

from aifei.mcp import Client, Context, ImageContent, Limits, McpError, Server, ToolError, User
from tests.support import serving, until
from tests.ways import HANDSHAKE, STATELESS


class Order(Struct):
    id: int
    customer: int
    note: str | None = "rush"


class Shop:
    """A server with scripts, and what its tools have done."""

    def __init__(self, **options):
        self.server = Server("shop", code=True, **options)
        self.ran, self.waiting, self.go = [], 0, asyncio.Event()
        for tool in (self.list_orders, self.get_customer, self.wait, self.refund, self.chart, self.log):
            self.server.tool(tool)

    async def list_orders(self, status: Literal["open", "paid"] = "open") -> list[Order]:
        """List the orders."""
        self.ran.append("list_orders")
        return [Order(1, 7), Order(2, 8)]

    async def get_customer(self, id: int) -> dict[str, str]:
        if id > 8:
            raise ToolError("No such customer.")
        self.ran.append(id)
        return {"name": f"c{id}"}

    async def wait(self) -> bool:
        self.waiting += 1
        try:
            return await self.go.wait()
        finally:
            self.waiting -= 1

    async def refund(self, id: int, ctx: Context) -> bool:
        return await ctx.elicit(f"Refund {id}?")

    async def chart(self):
        return ImageContent(b"hi", "image/png")

    async def log(self) -> str:
        return "fine\n" * 1_000_000 + "FATAL"


@pytest.fixture
async def connect():
    async with contextlib.AsyncExitStack() as stack:
        opened = set()

        async def connect(server, **options):
            if server not in opened:
                opened.add(server)
                await stack.enter_async_context(server)
            client = await stack.enter_async_context(Client.local(server, **options))

            async def run(code):
                return await client.call_tool("run_code", {"code": code})

            run.client = client
            return run

        yield connect


@pytest.mark.parametrize("era", [STATELESS, HANDSHAKE, "2025-03-26"])
async def test_a_script_chains_calls_and_prints(connect, era):
    run = await connect(Shop().server, protocol=era)
    result = await run(
        "orders = await list_orders(status='open')\n"
        "print(orders[0]['note'].upper())\n"
        "[(await get_customer(id=order['customer']))['name'] for order in orders]"
    )
    assert (result.is_error, result.text) == (False, 'RUSH\n["c7","c8"]')


async def test_a_script_gets_whole_results_and_its_own_may_be_kept(connect):
    run = await connect(Shop(keep_results=20_000).server)
    assert (await run("text = await log()\n[len(text), text[-5:]]")).text == '[5000005,"FATAL"]'
    assert "aifei/result" in (await run("await log()")).meta


async def test_max_result_bounds_what_a_script_returns_and_not_what_it_reads(connect):
    run = await connect(Shop(max_result=1000).server)
    assert (await run("(await log())[-5:]")).text == "FATAL"
    for result in (await run("await log()"), await run("print((await log())[:5000])")):
        assert result.is_error and "max_result" in result.text and "fine" not in result.text
    assert "max_result" in (await run.client.call_tool("log")).text


async def test_images_pass_through(connect):
    result = await (await connect(Shop().server))("{'sales': await chart()}")
    assert (result.text.splitlines()[0], result.content[1]) == (
        '{"sales":"[image 1]"}',
        ImageContent(b"hi", "image/png"),
    )


async def test_calls_run_at_once_whatever_the_servers_own_concurrency(connect):
    shop = Shop(max_concurrency=3)
    running = asyncio.create_task(
        (await connect(shop.server))("import asyncio\nawait asyncio.gather(wait(), wait(), wait())")
    )
    await until(lambda: shop.waiting == 3)
    shop.go.set()
    assert (await running).text == "[true,true,true]"


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("await get_customer(id='7')", "Expected `int`"),
        ("await get_customer(number=7)", "number"),
        ("await get_customers(id=7)", "get_customers"),
        ("orders[0]['client']", "client"),
        ("await run_code(code='1')", "run_code"),
        ("await call_tool(name='run_code')", "call_tool"),
        ("orders +", "syntax"),
    ],
)
async def test_a_script_is_checked_before_anything_runs(connect, line, problem):
    shop = Shop(search=True)
    result = await (await connect(shop.server))(f"orders = await list_orders()\n{line}")
    assert result.is_error and problem in result.text and "script:2:" in result.text
    assert shop.ran == []


async def test_a_failure_gives_the_line_and_the_calls_that_have_run(connect):
    run = await connect(Shop().server)
    result = await run("print('begun')\nfor id in (8, 9, 7):\n    await get_customer(id=id)")
    assert result.is_error and result.text.splitlines() == [
        "begun",
        "The script failed.",
        "Line 3: await get_customer(id=id)",
        "RuntimeError: get_customer: No such customer.",
        "Its calls:",
        "get_customer(id=8): done",
        "get_customer(id=9): failed",
    ]
    caught = await run("try:\n    said = await get_customer(id=9)\nexcept RuntimeError as e:\n    said = str(e)\nsaid")
    assert (caught.is_error, caught.text) == (False, "get_customer: No such customer.")


@pytest.mark.parametrize("era", [STATELESS, HANDSHAKE])
async def test_questions_are_asked_in_the_middle_and_their_wait_is_not_counted(connect, era):
    shop, asked = Shop(limits=Limits(script_timeout=2)), []

    async def answer(request):
        asked.append(request.message)
        await asyncio.sleep(2.1 if len(asked) == 1 else 0)
        return len(asked) == 1

    run = await connect(shop.server, protocol=era, on_elicit=answer)
    assert (await run("[await refund(id=order['id']) for order in await list_orders()]")).text == "[true,false]"
    assert (asked, shop.ran) == (["Refund 1?", "Refund 2?"], ["list_orders"])


@pytest.mark.parametrize(
    ("limits", "code", "problem"),
    [
        ({"script_compute": 0.1}, "while True: pass", "(Limits.script_compute)"),
        ({}, "'x' * 10**9", "(Limits.script_memory)"),
        ({"script_timeout": 1}, "await wait()", "script_timeout"),
        ({"script_timeout": 1}, "import time\ntime.sleep(500)", "script_timeout"),
        ({"max_script_calls": 3}, "while True: await get_customer(id=1)", "max_script_calls"),
        ({"max_values": 1000}, "a: list = [1]\nfor _ in range(60): a = [a, a]\na", "too large"),
        ({}, "while True: print('x' * 1000)", "MemoryError"),
        ({}, "class A: pass\nA()", "cannot leave"),
        ({}, "import os\nos.getenv('PATH')", "not supported"),
        ({}, f"open({__file__!r}).read()", "PermissionError"),
        ({}, "import socket", "socket"),
    ],
)
async def test_a_script_is_bounded_and_the_next_one_runs(connect, limits, code, problem):
    shop = Shop(limits=Limits(**limits))
    run = await connect(shop.server)
    result = await run(code)
    assert result.is_error and problem in result.text
    assert shop.waiting == 0 and len(shop.ran) <= 3
    assert (await run("1 + 1")).text == "2"


@pytest.mark.parametrize(
    ("limits", "code", "line"),
    [
        ({"script_timeout": 2}, "x = 'é' * 2\nawait wait()\nx", "Line 2: await wait()"),
        ({"script_timeout": 2}, "import time\n\nfor _ in 'a':\n    time.sleep(500)", "Line 4: time.sleep(500)"),
        ({"script_timeout": 2}, "import asyncio\nawait asyncio.sleep(500)", "Line 2: await asyncio.sleep(500)"),
        ({"script_compute": 0.1}, "1\nawait list_orders()\nwhile True: pass", "After line 2: await list_orders()"),
        (
            {"script_timeout": 2, "script_compute": 500, "max_scripts": 1},
            "await list_orders()\nwhile True: pass",
            "After line 1: await list_orders()",
        ),
        ({}, "a = [1]\ndel a[0]", "Line 2: del a[0]"),
    ],
)
async def test_a_script_that_is_stopped_gives_its_line(connect, limits, code, line):
    result = await (await connect(Shop(limits=Limits(**limits)).server))(code)
    assert result.is_error and line in result.text.splitlines()


async def test_a_function_is_a_value_and_sleeps_end(connect):
    run = await connect(Shop().server)
    result = await run(
        "import asyncio, time\nget = get_customer\ntime.sleep(0.001)\n"
        "await asyncio.gather(get(id=1), asyncio.sleep(0.001, 'slept'), asyncio.sleep(0))"
    )
    assert result.text == '[{"name":"c1"},"slept",null]'


async def test_a_scripts_own_functions_run_at_once(connect):
    shop = Shop()
    code = "import asyncio\nasync def both(id):\n    await get_customer(id=id)\n    return await wait()\n"
    running = asyncio.create_task((await connect(shop.server))(f"{code}await asyncio.gather(both(1), both(2))"))
    await until(lambda: shop.waiting == 2)
    shop.go.set()
    assert (await running).text == "[true,true]"


async def test_scripts_are_still_checked_after_many_others(connect):
    run = await connect(Shop().server)
    for number in range(220):
        assert (await run(f"value: int = {number}\nawait get_customer(id=1)\nvalue")).text == str(number)
        assert "not defined" in (await run("await get_customer(id=value)")).text


@pytest.mark.parametrize("ending", ["client.close()", "pass"])
def test_a_program_with_scripts_exits_cleanly(ending):
    program = (
        "from aifei.mcp import Server, SyncClient\n"
        "client = SyncClient.local(Server(code=True))\n"
        f"print(client.call_tool('run_code', {{'code': '1 + 1'}}).text)\n{ending}"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stdout, done.stderr) == (0, "2\n", "")


async def test_calls_end_with_their_script(connect):
    shop = Shop()
    run = await connect(shop.server)
    running = asyncio.create_task(run("await wait()"))
    await until(lambda: shop.waiting)
    running.cancel()
    await until(lambda: not shop.waiting)
    result = await run("import asyncio\nawait asyncio.gather(wait(), get_customer(id=9))")
    assert "wait(): cancelled" in result.text and not shop.waiting


async def test_one_users_waiting_scripts_block_nobody(connect):
    shop = Shop(limits=Limits(max_scripts=6))
    ada, bob = [await connect(shop.server, user=User(name)) for name in ("ada", "bob")]
    waiting = [asyncio.create_task(ada("await wait()")) for _ in range(3)]
    await until(lambda: shop.waiting == 3)
    with pytest.raises(McpError, match="max_scripts"):
        await ada("1")
    assert (await bob("await get_customer(id=1)")).text == '{"name":"c1"}'
    shop.go.set()
    assert [result.text for result in await asyncio.gather(*waiting)] == ["true"] * 3


async def test_nothing_stays_from_one_script_to_the_next(connect):
    run = await connect(Shop().server)
    await run("secret = 5")
    assert (await run("secret")).is_error and (await run("eval('secret')")).is_error


async def test_a_selection_in_the_url_narrows_scripts():
    async with serving(Shop().server.asgi()) as url, Client.http(f"{url}/mcp?tools=get_*") as client:
        assert (await client.call_tool("run_code", {"code": "await get_customer(id=1)"})).text == '{"name":"c1"}'
        assert "not defined" in (await client.call_tool("run_code", {"code": "await list_orders()"})).text


async def test_search_gives_signatures(connect):
    run = await connect(Shop(search=True).server)
    [tool] = (await run.client.call_tool("search_tools", {"query": "list orders", "limit": 1})).structured["tools"]
    assert "outputSchema" not in tool and tool["signature"].splitlines() == [
        'list_orders_T1 = TypedDict("list_orders_T1", {"id": int, "customer": int, "note": NotRequired[str | None]})',
        "async def list_orders(*, status: Literal['open', 'paid'] = ...) -> list[list_orders_T1]: ...",
    ]


async def test_names_that_python_cannot_spell(connect):
    server = Server(code=True)
    schema = {"type": "object", "properties": {"from": {"type": "string"}, "per-page": {"type": "integer"}}}
    for name in ("mail.find", "list", "2fa", "a-b", "a_b", "c-d", "c.d"):
        server.tool((lambda own: lambda arguments: [own, arguments])(name), name=name, input_schema=schema)
    server.tool(lambda: "", name="for_pages", app_only=True)
    run = await connect(server)
    result = await run("[await mail_find(from_='a', per_page=2), await list_(), await a_b(), await tool_2fa()]")
    expected = [["mail.find", {"from": "a", "per-page": 2}], ["list", {}], ["a_b", {}], ["2fa", {}]]
    assert [json.loads(text) for text in json.loads(result.text)] == expected
    assert (await run("await c_d()")).is_error and (await run("await for_pages()")).is_error


async def test_the_description_tells_the_truth_about_the_sandbox(connect):
    run = await connect(Server(code=True))
    [tool] = await run.client.list_tools()
    modules = re.search(r"modules are (.*)\.", tool.description)[1].replace(" and ", ", ")
    assert (await run(f"import {modules}\n1")).text == "1"
    gather = "import asyncio\nawait asyncio.gather(return_exceptions=True)"
    for lacking in ("a = [1]\ndel a[0]", "def f():\n    yield 1\nlist(f())", gather):
        assert (await run(lacking)).is_error


@pytest.mark.parametrize("rules", [{}, {"deny": ["list_orders"]}])
async def test_an_upstreams_run_code_gets_around_no_rule_and_is_not_for_scripts(connect, rules):
    gateway = Server(code=True)
    gateway.mount(Shop().server, prefix="shop", **rules)
    run = await connect(gateway)
    assert ("shop_run_code" in [tool.name for tool in await run.client.list_tools()]) == (not rules)
    assert (await run("await shop_run_code(code='1')")).is_error
    assert (await run("await shop_get_customer(id=1)")).text == '{"name":"c1"}'


def test_scripts_run_after_the_main_thread_has_returned():
    program = (
        "import threading\n"
        "from aifei.mcp import Server, SyncClient\n"
        "client = SyncClient.local(Server(code=True))\n"
        "def later():\n"
        "    threading.main_thread().join()\n"
        "    print(client.call_tool('run_code', {'code': '1 + 1'}).text)\n"
        "client.list_tools()\n"
        "threading.Thread(target=later).start()"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stdout, done.stderr) == (0, "2\n", "")


@pytest.mark.parametrize("work", ["pass", "print(end=' ' * (n % 1000 == 0))", "time.sleep(0.001)"])
def test_a_running_script_does_not_keep_a_program_alive(work):
    code = f"import time\nawait begun()\nfor n in range(10**12): {work}"
    program = (
        "import contextlib, threading\n"
        "from aifei.mcp import Limits, McpError, Server, SyncClient\n"
        "server, begun = Server(code=True, limits=Limits(script_compute=40, script_timeout=40)), threading.Event()\n"
        "server.tool(lambda: begun.set(), name='begun')\n"
        "def call():\n"
        "    with contextlib.suppress(McpError):\n"
        f"        SyncClient.local(server).call_tool('run_code', {{'code': {code!r}}})\n"
        "threading.Thread(target=call, daemon=True).start()\n"
        "begun.wait()\n"
        "threading.Event().wait(0.2)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=30)
    assert (done.returncode, done.stderr) == (0, "")
