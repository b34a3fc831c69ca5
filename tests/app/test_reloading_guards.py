"""A reload that tightens `approve`, `require`, `fixed` or `redact` holds at once."""

import asyncio
import json
import sys
from pathlib import Path

import pytest

from aifei import App, ConfigError
from aifei.mcp import ElicitResult
from tests.app.test_rights import SHOP, configure, folder  # noqa: F401
from tests.app.test_team import connect
from tests.support import serving

ECHO = """
from aifei.mcp import Server

server = Server("echo")

@server.tool
def echo(text: str, to: str = "") -> str:
    return f"ran {text}"

server.run()
"""


def upstream(**rules):
    Path("echo.py").write_text(ECHO)
    return {"up": {"command": [sys.executable, "echo.py"], **rules}}


@pytest.mark.parametrize(
    ("rules", "said"),
    [
        ({"approve": "ops"}, "needs another approver"),
        ({"tools": {"echo": {"require": {"text": {"const": "other"}}}}}, "(require)"),
        ({"tools": {"echo": {"fixed": {"to": "ada"}}}}, "have changed"),
        ({"tools": {"echo": {"description": "Says it again."}}}, "ran hello"),
        ({"redact": ["hel+o"]}, "ran [hidden]"),
        ({"tools": {"echo": {"redact": ["hel+o"]}}}, "ran [hidden]"),
    ],
)
async def test_an_approved_call_is_held_to_the_rules_that_came_while_it_waited(rules, said):
    async def answer(question):
        configure(upstream(**{"approve": True} | rules), {"bob": "b"})
        await asyncio.shield(app.reload())
        return ElicitResult("accept")

    configure(upstream(approve=True), {"bob": "b"})
    async with App.load() as app, serving(app.asgi()) as url, connect(url, "b", on_elicit=answer) as bob:
        assert said in (await bob.call_tool("up_echo", {"text": "hello"})).text


@pytest.mark.parametrize(("change", "said"), [("redact", "ran [hidden]"), ("lock", "no longer served")])
async def test_an_approved_call_is_held_to_the_servers_new_patterns_and_lock(change, said):
    async def answer(question):
        if change == "lock":
            Path("app.lock").write_text('{"lockVersion": 1, "upstreams": {}}')
        else:
            config = json.loads(Path("app.yml").read_text())
            config["ai"]["mcp"]["server"]["redact"] = ["hel+o"]
            Path("app.yml").write_text(json.dumps(config))
        await asyncio.shield(app.reload())
        return ElicitResult("accept")

    configure(upstream(approve=True), {"bob": "b"})
    async with App.load() as app, serving(app.asgi()) as url, connect(url, "b", on_elicit=answer) as bob:
        assert said in (await bob.call_tool("up_echo", {"text": "hello"})).text


async def test_a_reload_that_fails_adds_approve_and_redact_and_takes_neither_away():
    async def said_after_a_failed_reload(**rules):
        configure(upstream(**rules) | shop, {"bob": "b"})
        with pytest.raises(ConfigError):
            await app.reload()
        return (await bob.call_tool("up_echo", {"text": "hello"})).text

    shop = {"shop": {"openapi": "shop.json", "baseUrl": "http://127.0.0.1:9"}}
    Path("shop.json").write_text(SHOP)
    configure(upstream(redact=["ran"]) | shop, {"bob": "b"})
    async with App.load() as app, serving(app.asgi()) as url, connect(url, "b") as bob:
        Path("shop.json").write_text("{")
        assert await said_after_a_failed_reload(redact=["hello"]) == "[hidden] [hidden]"
        assert "needs the user's approval" in await said_after_a_failed_reload(approve=True)
        assert "needs the user's approval" in await said_after_a_failed_reload(approve=False)
