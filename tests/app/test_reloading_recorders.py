"""The audit log, the metrics and kept results are turned on, changed and turned off by a reload."""

import json

import aiohttp
import pytest

from aifei import App
from aifei.mcp import Client
from tests.policies.test_failed_calls import lines_of
from tests.support import serving


@pytest.fixture
async def running(tmp_path):
    """Give a function that reloads with these keys of the server, a client, and the server's origin."""
    file = tmp_path / "app.yml"

    def write(**keys):
        file.write_text(json.dumps({"ai": {"mcp": {"server": {"name": "team", **keys}}}}))

    async def reload(**keys):
        write(**keys)
        assert await app.reload() == []

    write()
    async with App.load(file, environ={}) as app:

        @app.server.tool
        def repeat(times: int) -> str:
            return "line\n" * times

        async with serving(app.asgi()) as origin, Client.http(f"{origin}/mcp") as client:
            yield reload, client, origin, app


async def test_the_audit_log_follows_the_file(running, tmp_path, caplog):
    reload, client, _, app = running
    steps = {"audit": "a"}, {"audit": "b", "auditDetails": ["arguments"]}, {"audit": "missing/c"}, {}
    for times, keys in enumerate(steps):
        await reload(**keys)
        await client.call_tool("repeat", {"times": times})
    await app.server.close()
    first, second = ([it for it in lines_of(tmp_path / name) if it["method"] != "reload"] for name in "ab")
    assert [(it["outcome"], it.get("arguments")) for it in first] == [("ok", None), ("ended", None)]
    assert [it.get("arguments") for it in second] == [{"times": 1}, {"times": 2}, None]
    assert "`audit` stays as it was" in caplog.text


async def test_metrics_follow_the_file(running):
    reload, client, origin, _ = running
    seen = []
    for is_on in False, True, False, True:
        await reload(metrics=is_on)
        await client.call_tool("repeat", {"times": 1})
        async with aiohttp.ClientSession() as http, http.get(f"{origin}/metrics") as response:
            counts = [it[-3:] for it in (await response.text()).splitlines() if it.startswith("aifei_calls_total")]
            seen.append((response.status, counts))
    assert seen == [(404, []), (200, ["1.0"]), (404, []), (200, ["2.0"])]


async def test_kept_results_follow_the_file(running):
    reload, client, *_ = running
    seen = []
    for keys in {}, {"keepResults": 2000}, {"keepResults": 200_000}, {}:
        await reload(**keys)
        is_whole = len((await client.call_tool("repeat", {"times": 2000})).text) >= 10_000
        seen.append((is_whole, "read_result" in [tool.name for tool in await client.list_tools()]))
    assert seen == [(True, False), (False, True), (True, True), (True, False)]
