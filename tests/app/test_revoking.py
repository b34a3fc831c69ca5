"""Taking a token away by deleting or emptying its file."""

import asyncio
import shutil
from pathlib import Path

import pytest

from aifei import App, ConfigError
from aifei.mcp import TransportError
from tests.app.test_team import connect, failure, names
from tests.support import serving

TEAM = """
    ai:
      mcp:
        server:
          auth:
            users:
              ada: a
              bob: {token: "${file:bob/token}", claims: {key: "${file:bob/key}"}}
              cy: "${file:bob/token}-cy"
              di: "${file:bob/token:-}${file:bob/token:-}"
    """


async def assert_refused(url, *tokens):
    for token in tokens:
        with pytest.raises(TransportError, match="401"):
            await connect(url, token).list_tools()


@pytest.mark.parametrize(
    "revoke",
    [lambda: Path("bob/token").unlink(), lambda: Path("bob/token").write_text("\n"), lambda: shutil.rmtree("bob")],
    ids=["deleted", "emptied", "folder deleted"],
)
async def test_a_user_whose_token_is_gone_is_out_at_once(load, write, caplog, revoke):
    write("bob/token", "b")
    write("bob/key", "k")
    async with load(TEAM) as app, serving(app.asgi()) as url, connect(url, "a") as ada, connect(url, "b") as bob:
        holding = asyncio.Event()

        @app.server.tool
        async def hold() -> None:
            holding.set()
            await asyncio.Event().wait()

        call = asyncio.create_task(failure(bob, "hold"))
        await holding.wait()
        revoke()
        await app.reload()
        assert await call and await names(ada) == {"hold"}
        assert "the user 'bob' is not admitted: app.yml:8: ai.mcp.server.auth.users.bob.token" in caplog.text
        gone = ("b", "b-cy", "bb", "-cy", "", "${file:bob/token}", "${file:bob/token}-cy")
        await assert_refused(url, *gone)

        async with App.load() as restarted, serving(restarted.asgi()) as other, connect(other, "a") as again:
            assert await names(again) == set()
            await assert_refused(other, *gone)

        write("bob/token", "b2")
        write("bob/key", "k")
        await app.reload()
        async with connect(url, "b2") as back:
            assert await names(back) == {"hold"}


async def test_a_server_whose_only_token_is_gone_admits_nobody(load, write, caplog):
    token = write("token", "t")
    async with load("ai: {mcp: {server: {auth: {token: '${file:token}'}}}}") as app, serving(app.asgi()) as url:
        token.unlink()
        await app.reload()
        assert "nobody is admitted" in caplog.text
        await assert_refused(url, "t", "", "${file:token}")
        with pytest.raises(ConfigError, match="No such file"):
            App.load().asgi()
        write("token", "t")
        await app.reload()
        async with connect(url, "t") as client:
            assert await names(client) == set()
