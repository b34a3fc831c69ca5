"""Real clients, a real browser and the conformance suite log in through the proxy to a real issuer."""

import asyncio
import functools
import json
import subprocess
from pathlib import Path
from types import SimpleNamespace

import httpx2
import mcp
import pytest
from mcp.client.oauth import BrowserAuth
from mcp.client.streamable_http import streamable_http_client

from aifei.mcp import Client, OAuth, OAuthError
from tests.browser.chromium import open_page
from tests.oauth.site import Browser, Site
from tests.oauth.vendors import APP, SECRET
from tests.support import NODE, PEERS, conformance_suite, free_port, need, process_on

pytestmark = pytest.mark.isolated

HERE = Path(__file__).parent
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}


@pytest.fixture(scope="module")
def real_issuer():
    need(NODE and (HERE / "node_modules" / "oidc-provider").exists(), "needs Node and oidc-provider: run `make peers`")
    port, site_port = free_port(), free_port()
    callback = f"http://127.0.0.1:{site_port}/oauth/callback"
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with process_on(port, NODE, HERE / "provider.js", port, APP, SECRET, callback, **quiet):
        yield SimpleNamespace(options=lambda: {"provider": f"http://127.0.0.1:{port}"}), site_port


@pytest.fixture
async def site(real_issuer, stack):
    site = Site(*real_issuer)
    stack.push_async_callback(site.stack.aclose)
    return await site.start()


@pytest.fixture
def run(stack):
    async def start(*command):
        child = await asyncio.create_subprocess_exec(*map(str, command), **PIPES)
        stack.callback(lambda: child.returncode is None and child.kill())
        return child

    return start


async def sign_in(page, name="ada"):
    """Say yes to the proxy, log in at the issuer, say yes there, and give the address that this ends at, if any."""
    browser = Browser()
    response = await browser.log_in(page)
    for form in {"prompt": "login", "login": name, "password": "any"}, {"prompt": "consent"}:
        assert response.status == 200, response.page[-700:]
        response = await browser.open(response.url, form)
    return response.next and str(response.next)


async def test_our_client_in_chromium_on_a_phone(site):
    async with open_page() as page:
        await page.set_viewport_size({"width": 360, "height": 640})

        async def click_through(address):
            await page.goto(address)
            assert await page.inner_text("h1") == f"Let “{name[:99]}…” use 127.0.0.1:{site.port} as you?"
            assert await page.evaluate("document.documentElement.scrollWidth") <= 360
            await page.get_by_role("button", name="Allow").click()
            await page.fill("[name=login]", "ada")
            await page.fill("[name=password]", "any")
            await page.get_by_role("button", name="Sign-in").click()
            await page.get_by_role("button", name="Continue").click()
            await page.get_by_text("You can close this tab").wait_for()

        name = "<b>Editor</b>" + "w" * 200
        auth = OAuth(client_name=name)
        visits = asyncio.Queue()

        async def show(address):
            visits.put_nowait(address)

        login = asyncio.create_task(auth.login(site.url, browser=show))
        await click_through(await visits.get())
        await login
    for _ in range(2):  # The issuer's refresh tokens work once, too.
        await auth.store.set(site.url, await auth.store.get(site.url) | {"renew_at": 1})
        async with Client.http(site.url, auth=OAuth()) as client:
            assert (await client.call_tool("whoami")).text == "ada"


async def test_an_unverified_address_is_turned_away(site):
    with pytest.raises(OAuthError, match="not allowed"):
        await OAuth().login(site.url, browser=functools.partial(sign_in, name="eve"))


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_official_python_client(site, mode):
    visits = []

    async def open_url(page):
        visits.append(asyncio.create_task(sign_in(page)))

    async with (
        httpx2.AsyncClient(auth=BrowserAuth("official", open_url=open_url)) as http,
        mcp.Client(streamable_http_client(site.url, http_client=http), mode=mode) as client,
    ):
        assert (await client.call_tool("whoami")).content[0].text == "ada"
    assert len(await asyncio.gather(*visits)) == 1


async def test_the_official_typescript_client(site, run):
    child = await run(NODE, HERE / "client.js", site.url)
    ended = await sign_in((await child.stdout.readline()).decode().strip())
    output, _ = await child.communicate(f"{ended}\n".encode())
    assert output.split() == [b"ada", b"ada", b"refreshed"]


async def test_the_conformance_suites_authorization_server_scenarios(site, run, tmp_path):
    node, suite = conformance_suite()
    port = free_port()
    await site.register(redirect_uris=[f"http://127.0.0.1:{port}/callback"])
    options = ["--url", site.base, f"--client-id={site.client}", "--resource", site.url, "--port", port, "-o", tmp_path]
    child = await run(node, "--require", PEERS / "loopback.cjs", suite, "authorization", *options)
    async for line in child.stdout:
        if line.startswith(f"{site.base}/oauth/authorize?".encode()):
            await sign_in(line.decode().strip())
    checks = [check for file in tmp_path.rglob("checks.json") for check in json.loads(file.read_bytes())]
    assert {check["status"] for check in checks} == {"SUCCESS"}, checks
    assert {"authorization-server-metadata", "authorization-code-grant"} <= {check["id"] for check in checks}
    assert await child.wait() == 0
