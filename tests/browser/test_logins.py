"""The pages of a login, in Chromium at a phone's width and without scripts."""

import asyncio
from urllib.parse import urlsplit

import pytest
from aiohttp import web

from aifei.mcp import Client, MemoryTokenStore, OAuth, OAuthError, Server, UpstreamLogins
from tests.browser.chromium import open_page
from tests.oauth.conftest import issuer, new_issuer, new_site, private_home, protect, url, vendor  # noqa: F401
from tests.oauth.test_upstream_logins import by_token, connect
from tests.support import free_port, serving

# ruff: noqa: F811
WIDTH = 360


@pytest.fixture
async def page(stack):
    return await stack.enter_async_context(
        open_page(viewport={"width": WIDTH, "height": 640}, java_script_enabled=False)
    )


async def read(page):
    """Return what a page says, which has to fit the screen."""
    assert await page.evaluate("document.documentElement.scrollWidth") <= WIDTH
    return await page.inner_text("body")


class FullDisk(MemoryTokenStore):
    async def set(self, url, record):
        raise OSError("No space left on device")


def broken(account):
    raise ConnectionError("The staff database is down.")


@pytest.mark.parametrize(
    ("options", "store", "button", "said"),
    [
        ({}, MemoryTokenStore, "Allow", "You are logged in"),
        ({}, MemoryTokenStore, "Deny", "did not allow this application"),
        ({}, FullDisk, "Allow", "not completed"),
        ({"allow": ["id:eve"]}, MemoryTokenStore, "Allow", "ada@acme.example is not allowed"),
        ({"allow": broken}, MemoryTokenStore, "Allow", "server_error"),
        ({"client_secret": "mistyped"}, MemoryTokenStore, "Allow", "could not complete the login"),
    ],
)
async def test_the_last_page_and_the_client_say_what_happened(new_site, page, options, store, button, said):
    site, addresses = await new_site(**options), asyncio.Queue()
    auth = OAuth(store=store(), client_name="A long name " + "x" * 120)
    login = asyncio.create_task(auth.login(site.url, browser=addresses.put))
    await page.goto(await addresses.get())
    assert "x…" in await read(page)
    await page.get_by_role("button", name=button).click()
    await page.wait_for_url("**/callback?*")
    assert said in await read(page)
    [outcome] = await asyncio.gather(login, return_exceptions=True)
    assert (outcome is None) == (said == "You are logged in")
    assert said in str(outcome) or not isinstance(outcome, OAuthError) or store is FullDisk


async def test_tabs_that_load_together_and_two_servers_on_one_host_all_go_on(new_site, page):
    one, other = await new_site(), await new_site()
    back = f"{one.base}/healthz"
    for site in one, other:
        await site.register(redirect_uris=[back])
    tabs = [(await page.context.new_page(), site) for site in (one, one, other)]
    await asyncio.gather(*(tab.goto(str(site.page(redirect_uri=back))) for tab, site in tabs))
    for tab, _ in tabs:
        await tab.get_by_role("button", name="Allow").click()
        await tab.wait_for_url("**/healthz?code=*")


@pytest.fixture
async def gateway(stack, url):
    base = f"http://127.0.0.1:{(port := free_port())}"
    server = Server(authorize=by_token)
    logins = UpstreamLogins(server, base_url=base, secret="a long secret")
    server.mount(Client.http(url), prefix="wiki", auth=logins.add("wiki", url))
    await stack.enter_async_context(serving(server.asgi(), port))
    return f"{base}/mcp"


async def enter(page, token):
    await page.get_by_label("Token").fill(token)
    async with page.expect_navigation():
        await page.keyboard.press("Enter")
    return await read(page)


@pytest.mark.parametrize("protocol", ["2025-11-25", "2026-07-28"])
async def test_a_call_follows_the_browser_and_each_page_is_the_same_after_a_reload(gateway, issuer, page, protocol):
    async def person(request):
        await page.context.clear_cookies()
        await page.goto(request.url)
        assert said in await enter(page, "ada-token")
        await page.reload()
        assert said in await read(page)
        return agrees

    async with connect(gateway, "ada", on_elicit=person, protocol=protocol) as client:
        issuer.redirect, said, agrees = {"error": "access_denied"}, "refused or cancelled", True
        assert said in (await client.call_tool("wiki_whoami")).text
        issuer.redirect, said = {}, "could not complete the login"
        issuer.broken["/token"] = lambda: web.json_response({"error": "invalid_client"}, status=401)
        assert said in (await client.call_tool("wiki_whoami")).text
        issuer.broken.clear()
        said, agrees = "You are logged in to wiki", False
        assert (await client.call_tool("wiki_whoami")).text == "ada"


@pytest.mark.parametrize("protocol", ["2025-11-25", "2026-07-28"])
async def test_a_call_outlasts_the_clients_timeout_while_the_person_finds_their_token(gateway, page, protocol):
    links, reports = asyncio.Queue(), asyncio.Queue()
    async with connect(
        gateway, "ada", on_elicit=lambda it: links.put_nowait(it.url) or True, protocol=protocol
    ) as client:
        call = asyncio.create_task(client.call_tool("wiki_whoami", timeout=5, on_progress=lambda *it: reports.put(it)))
        await page.goto(link := await links.get())
        assert "not accepted" in await enter(page, "guess")
        assert "another user than eve" in await enter(page, "eve-token")
        for _ in range(7):  # They come a second apart.
            assert "Waiting for the login" in (await reports.get())[2]
        await page.goto(link)
        assert "You are logged in" in await enter(page, "ada-token")
        assert (await call).text == "ada"


@pytest.mark.parametrize(("button", "said"), [("Allow", "You are logged in"), ("Deny", "did not allow this")])
async def test_the_clients_last_page_is_the_same_after_a_reload_though_its_port_has_closed(new_site, button, said):
    site, addresses = await new_site(), asyncio.Queue()
    async with open_page(viewport={"width": WIDTH, "height": 640}) as page:
        login = asyncio.create_task(OAuth(store=MemoryTokenStore()).login(site.url, browser=addresses.put))
        await page.goto(await addresses.get())
        await page.get_by_role("button", name=button).click()
        await asyncio.gather(login, return_exceptions=True)
        while not await page.evaluate("navigator.serviceWorker.getRegistration().then((it) => !!it?.active)"):
            await asyncio.sleep(0.05)
        assert said in (first := await read(page))
        with pytest.raises(ConnectionError):
            await asyncio.open_connection("127.0.0.1", urlsplit(page.url).port)
        for _ in range(2):
            await page.reload()
            assert await read(page) == first
