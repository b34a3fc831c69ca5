"""A login that is cut off halfway, or whose settings change meanwhile, locks nobody out and misleads no token."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from aifei.mcp import Client, OAuthProxy, Server, UpstreamLogins
from tests.oauth.site import Browser
from tests.oauth.test_upstream_logins import by_token, connect, failure, link_in
from tests.support import free_port, serving, until
from tests.workers.fleet import Fleet


async def test_a_call_that_is_cancelled_while_it_takes_a_lock_does_not_keep_it(tmp_path, url):
    store = tmp_path / "logins.sqlite"
    server = Server(authorize=by_token)
    logins = UpstreamLogins(server, base_url="http://127.0.0.1:1", secret="a long secret", store=store)
    logins.add("wiki", url)
    assert not await logins.logout("wiki", "ada")
    with closing(sqlite3.connect(store, isolation_level=None)) as db:
        db.execute("BEGIN IMMEDIATE")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(logins.logout("wiki", "ada"), 0.1)
        db.execute("CREATE TABLE taken (key TEXT)")
        db.execute("CREATE TRIGGER note AFTER INSERT ON records BEGIN INSERT INTO taken VALUES (new.key); END")
        db.execute("COMMIT")
        while not db.execute("SELECT * FROM taken").fetchall():
            await asyncio.sleep(0.01)
    assert not await logins.logout("wiki", "ada")


async def test_tokens_that_were_issued_are_sent_even_if_the_store_fails_afterwards(new_site, tmp_path):
    site = await new_site(store=tmp_path / "logins.sqlite")
    await site.register()
    code = (await site.answer())["code"]
    with closing(sqlite3.connect(tmp_path / "logins.sqlite")) as db:
        kinds = "new.key LIKE '%:grants of:%' OR new.key LIKE '%:client:%'"
        db.execute(f"CREATE TRIGGER full BEFORE INSERT ON records WHEN {kinds} BEGIN SELECT RAISE(FAIL, 'full'); END")
    first = await site.redeem(code)
    assert first["status"] == 200
    second = await site.refresh(first)
    assert second["status"] == 200 and await site.status(second) == 200


async def test_a_disk_that_fills_while_the_provider_refreshes_does_not_end_the_login(new_site, tmp_path):
    site = await new_site(store=tmp_path / "logins.sqlite")
    tokens = await site.log_in()
    with closing(sqlite3.connect(tmp_path / "logins.sqlite")) as db:
        grants = "new.key LIKE '%:grant:%'"
        db.execute(f"CREATE TRIGGER full BEFORE INSERT ON records WHEN {grants} BEGIN SELECT RAISE(FAIL, 'full'); END")
        assert [(await site.refresh(tokens))["status"] for _ in range(2)] == [503, 503]
        db.execute("DROP TRIGGER full")
    assert await site.status(await site.refresh(await site.refresh(tokens))) == 200


async def test_the_providers_new_token_is_stored_once_there_is_room(new_site, tmp_path):
    def stored():
        return db.execute("SELECT * FROM records WHERE key LIKE '%:grant:%'").fetchall()

    site = await new_site(store=tmp_path / "logins.sqlite")
    tokens = await site.log_in()
    with closing(sqlite3.connect(tmp_path / "logins.sqlite")) as db:
        grants = "new.key LIKE '%:grant:%'"
        db.execute(f"CREATE TRIGGER full BEFORE INSERT ON records WHEN {grants} BEGIN SELECT RAISE(FAIL, 'full'); END")
        assert (await site.refresh(tokens))["status"] == 503
        before = stored()
        db.execute("DROP TRIGGER full")
        await until(lambda: stored() != before)
    await site.start()  # This server knows only what the store has.
    assert await site.status(await site.refresh(tokens)) == 200


async def test_a_login_outlasts_a_restart_of_the_documented_redis(new_site):
    with Fleet(1) as fleet:
        site = await new_site()
        await site.start(redis=fleet.redis_url)
        tokens = await site.log_in()
        await asyncio.to_thread(fleet.redis.stop)
        await asyncio.to_thread(fleet.redis.start)
        while (renewed := await site.refresh(tokens))["status"] == 503:
            await asyncio.sleep(0.1)
        assert await site.status(renewed) == 200
        await site.stack.aclose()


async def test_a_login_that_began_for_one_url_gives_no_token_to_another(protect):
    old, new, port = await protect(), await protect(), free_port()
    server = Server(authorize=by_token)
    logins = UpstreamLogins(server, base_url=f"http://127.0.0.1:{port}", secret="a long secret")
    server.mount(Client.http(old), prefix="wiki", auth=logins.add("wiki", old))
    async with serving(server.asgi(), port) as origin, connect(f"{origin}/mcp", "ada") as ada:
        browser = Browser()
        page = await browser.open(link_in(await failure(ada, "wiki_login")))
        to_issuer = await browser.press(page, token="ada-token", follow=False)
        logins.add("wiki", new)
        assert "Start again" in (await browser.open(to_issuer.next)).page
        assert not await logins.logout("wiki", "ada")


@pytest.mark.parametrize("given", ["https://mcp", "https://mcp/", "https://mcp/mcp"])
def test_a_host_may_be_named_like_the_path(given):
    proxy = OAuthProxy("github", client_id="app", client_secret="secret", base_url=given, allow=["org:acme"])
    assert proxy.callback_url == "https://mcp/oauth/callback"
