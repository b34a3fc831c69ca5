"""Each user of a gateway logs in to an upstream as themselves."""

import asyncio
import re
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from redis import Redis

from aifei.mcp import Client, FileTokenStore, JwtAuth, McpError, OAuth, OAuthProxy, Server, UpstreamLogins
from aifei.mcp.server.core.errors import MissingScopes
from tests.oauth.conftest import notes_server
from tests.oauth.site import Browser, approve
from tests.oauth.test_protected_server import bearer
from tests.oauth.vendors import APP, SECRET, signed
from tests.support import free_port, serving, until

USERS = {"Bearer ada-token": "ada", "Bearer eve-token": "eve"}


def by_token(request):
    return USERS.get(request.headers.get("authorization"))


def link_in(text):
    return re.search(r"http://\S+link=[\w.-]+", text)[0]


async def failure(client, tool):
    try:
        result = await client.call_tool(tool)
    except McpError as error:
        return f"{error} {getattr(error, 'data', '')}"
    assert result.is_error
    return result.text


@pytest.fixture
async def url(stack, issuer):
    """The upstream. It lists `guarded` for all, as many servers do, and asks for a scope when that is called."""
    address = f"http://127.0.0.1:{(port := free_port())}/mcp"
    usual = JwtAuth(issuer.url, address, scopes_supported=["read"])

    async def authorize(request):
        user = await usual(request)
        if request.headers.get("mcp-name") == "guarded" and "write" not in user.scopes:
            raise MissingScopes(["write"])
        return user

    authorize.metadata, authorize.metadata_url = usual.metadata, usual.metadata_url
    server = notes_server(authorize)
    server.tool(lambda: "done", name="guarded")
    await stack.enter_async_context(serving(server.asgi(), port))
    return address


@pytest.fixture
def gateway(url):
    """Serve a gateway to the protected server. Every call is a restart on the same port, unless it names another."""
    port = free_port()

    @asynccontextmanager
    async def serve(authorize=by_token, port=port, redis=None, **options):
        server = Server("gateway", authorize=authorize, redis=redis)
        usual = {} if isinstance(authorize, OAuthProxy) else {"base_url": serve.base, "secret": "a long secret"}
        logins = UpstreamLogins(server, **usual | options)
        server.mount(Client.http(url), prefix="wiki", auth=logins.add("wiki", url))
        async with serving(server.asgi(), port) as origin:
            yield f"{origin}/mcp"

    serve.base = f"http://127.0.0.1:{port}"
    return serve


async def visit(link, token):
    browser = Browser()
    return await browser.press(await browser.open(link), token=token)


def connect(address, user, **options):
    return Client.http(address, headers=bearer(f"{user}-token"), **options)


@pytest.mark.parametrize("protocol", ["2025-11-25", "2026-07-28"])
async def test_users_are_asked_to_log_in_and_stay_apart_through_a_restart(gateway, issuer, protocol):
    visits = []

    async def agree(request):
        visits.append(asyncio.create_task(visit(request.url, f"{user}-token")))
        return True

    async with gateway() as address:
        for user, tool in ("ada", "wiki_whoami"), ("eve", "wiki_login"):
            issuer.user = f"{user}@wiki"
            async with connect(address, user, on_elicit=agree, protocol=protocol) as client:
                assert [tool.name for tool in await client.list_tools()] == ["wiki_login", "wiki_logout"]
                assert not (await client.call_tool(tool)).is_error
                assert "wiki_whoami" in [tool.name for tool in await client.list_tools()]
    assert [response.status for response in await asyncio.gather(*visits)] == [200, 200]
    async with gateway() as address:
        for user in "ada", "eve":
            async with connect(address, user, protocol=protocol) as client:
                assert (await client.call_tool("wiki_whoami")).text == f"{user}@wiki"
    [file] = (FileTokenStore().folder.parent / "logins").iterdir()
    assert not [secret for secret in issuer.secrets if secret.encode() in file.read_bytes()]


@pytest.mark.parametrize("protocol", ["2025-06-18", "2025-11-25", "2026-07-28"])
async def test_a_client_that_cannot_elicit_gets_the_link_in_an_error_result(gateway, protocol):
    async with gateway() as address, connect(address, "ada", protocol=protocol) as client:
        result = await client.call_tool("wiki_whoami")
        assert result.is_error
        await visit(link_in(result.text), "ada-token")
        assert (await client.call_tool("wiki_whoami")).text == "ada"


async def test_a_link_works_only_for_its_user_and_the_callback_only_in_their_browser(gateway, issuer):
    async with gateway() as address, connect(address, "eve") as eve:
        link = link_in(await failure(eve, "wiki_whoami"))
        assert (await visit(link, "ada-token")).status == 403
        assert "not accepted" in (await visit(link, "guess")).page
        assert (await Browser().open(link[:-4])).status == 400
        assert not issuer.logins
        browser = Browser()
        to_issuer = (await browser.press(await browser.open(link), follow=False, token="eve-token")).next
        assert (await Browser().open(to_issuer)).status == 400
        assert not issuer.grants and "has to log in" in await failure(eve, "wiki_whoami")


async def test_tokens_are_refreshed_and_a_revoked_login_gives_a_new_link(gateway, issuer):
    async with gateway() as address, connect(address, "ada") as client:
        issuer.lifetime = 0.001
        await visit(link_in(await failure(client, "wiki_whoami")), "ada-token")
        assert (await client.call_tool("wiki_whoami")).text == "ada"
        assert "refresh_token" in issuer.grants and len(issuer.logins) == 1
        issuer.lifetime = 3600
        issuer.refresh_tokens.clear()
        await visit(link_in(await failure(client, "wiki_whoami")), "ada-token")
        assert (await client.call_tool("wiki_whoami")).text == "ada"


async def test_logging_out_revokes_one_users_tokens(gateway, issuer):
    async with gateway() as address, connect(address, "ada") as ada, connect(address, "eve") as eve:
        for client, token in (ada, "ada-token"), (eve, "eve-token"):
            await visit(link_in(await failure(client, "wiki_login")), token)
        await ada.call_tool("wiki_logout")
        assert len(issuer.revoked) == 2 and "has to log in" in await failure(ada, "wiki_whoami")
        assert not (await eve.call_tool("wiki_whoami")).is_error


@pytest.mark.parametrize("front", ["proxy", "jwt"])
async def test_the_provider_says_whose_browser_it_is(gateway, vendor, issuer, front):
    provider = await vendor()
    options = {"client_id": APP, "client_secret": SECRET, "base_url": gateway.base, "allow": ["domain:acme.example"]}
    proxy = OAuthProxy(provider.issuer, **options)
    if front == "proxy":
        serve, credentials = gateway(proxy), {"auth": OAuth(browser=approve)}
    else:
        token = signed({"iss": provider.issuer, "aud": gateway.base, "sub": "ada", "exp": 2**32})
        serve, credentials = gateway(JwtAuth(provider.issuer, gateway.base), sign_in=proxy), {"headers": bearer(token)}
    async with serve as address, Client.http(address, **credentials) as client:
        link = link_in(await failure(client, "wiki_whoami"))
        provider.person["sub"] = "eve"
        browser = Browser()
        assert (await browser.open(link)).status == 403 and not issuer.logins
        provider.person["sub"] = "ada"  # The person has changed to their other account.
        assert "You are logged in" in (await browser.open(link)).page
        assert (await client.call_tool("wiki_whoami")).text == "ada"


def test_a_gateway_needs_users():
    with pytest.raises(ValueError, match="authorize"):
        UpstreamLogins(Server())


async def test_an_upstream_that_wants_another_scope_gets_a_link_for_it(gateway, issuer):
    async with gateway() as address, connect(address, "ada") as client:
        await visit(link_in(await failure(client, "wiki_login")), "ada-token")
        await visit(link_in(await failure(client, "wiki_guarded")), "ada-token")
        assert (await client.call_tool("wiki_guarded")).text == "done"
    assert [login["scope"] for login in issuer.logins] == ["read", "read write"]


@pytest.mark.parametrize("protocol", ["2025-11-25", "2026-07-28"])
async def test_a_call_waits_for_another_scope_and_follows_what_the_person_does(gateway, issuer, protocol):
    links, reports = asyncio.Queue(), asyncio.Queue()

    async def agree(request):
        await links.put(request.url)
        return True

    async def call_and_visit(tool):
        call = asyncio.create_task(client.call_tool(tool, on_progress=lambda *report: reports.put_nowait(report)))
        link = await links.get()
        assert "Waiting for the login" in (await reports.get())[2]
        await visit(link, "ada-token")
        result = await call
        while not reports.empty():
            reports.get_nowait()
        return result.text

    async with gateway() as address, connect(address, "ada", on_elicit=agree, protocol=protocol) as client:
        await call_and_visit("wiki_login")
        issuer.redirect = {"error": "access_denied"}
        assert "refused or cancelled" in await call_and_visit("wiki_guarded")
        assert (await client.call_tool("wiki_whoami")).text == "ada"
        issuer.redirect = {}
        assert await call_and_visit("wiki_guarded") == "done"
    assert links.empty()


@pytest.mark.parametrize("end", ["expires", "is refused"])
async def test_a_login_that_cannot_be_refreshed_is_offered_anew(gateway, issuer, end):
    issuer.answer = {"refresh_token": None} | ({"expires_in": 0.001} if end == "expires" else {"access_token": "old"})
    async with gateway() as address, connect(address, "ada") as client:
        await visit(link_in(await failure(client, "wiki_login")), "ada-token")
        assert [tool.name for tool in await client.list_tools()] == ["wiki_login", "wiki_logout"]
        issuer.answer = {}
        await visit(link_in(await failure(client, "wiki_login")), "ada-token")
        assert (await client.call_tool("wiki_whoami")).text == "ada"


@pytest.mark.parametrize("protocol", ["2025-11-25", "2026-07-28"])
async def test_a_call_stops_waiting_when_the_person_says_no_at_the_upstream(gateway, issuer, protocol):
    async def agree(request):
        await visit(request.url, "ada-token")
        return True

    issuer.redirect = {"error": "access_denied"}
    async with gateway() as address, connect(address, "ada", on_elicit=agree, protocol=protocol, timeout=5) as client:
        assert "has to log in" in await failure(client, "wiki_whoami")
        issuer.redirect = {}
        assert (await client.call_tool("wiki_whoami")).text == "ada"


async def test_an_outage_of_the_upstreams_issuer_loses_no_login(gateway, issuer):
    async with gateway() as address, connect(address, "ada") as client:
        issuer.lifetime = 0.001
        await visit(link_in(await failure(client, "wiki_login")), "ada-token")
        issuer.broken["/token"] = lambda: web.Response(status=503)
        assert "link=" not in await failure(client, "wiki_whoami")
    issuer.broken.clear()
    async with gateway() as address, connect(address, "ada") as client:
        assert (await client.call_tool("wiki_whoami")).text == "ada" and len(issuer.logins) == 1


@pytest.mark.parametrize("protocol", ["2025-11-25", "2026-07-28"])
async def test_a_login_that_ended_during_a_restart_gives_a_link_at_the_first_call(gateway, issuer, protocol):
    async with gateway() as address, connect(address, "ada") as client:
        issuer.lifetime = 0.001
        await visit(link_in(await failure(client, "wiki_login")), "ada-token")
    issuer.refresh_tokens.clear()
    async with gateway() as address, connect(address, "ada", protocol=protocol) as client:
        assert "has to log in" in await failure(client, "wiki_whoami")


@pytest.mark.parametrize("protocol", ["2025-11-25", "2026-07-28"])
async def test_workers_share_logins_refreshes_and_logouts(gateway, issuer, redis, stack, monkeypatch, protocol):
    """The browser always reaches the first worker, and the users reach both."""
    monkeypatch.setattr("aifei.mcp.server.auth.login.upstream._RECHECK", 0)
    workers = [await stack.enter_async_context(gateway(redis=redis, **port)) for port in ({}, {"port": 0})]
    clients = {
        user: [await stack.enter_async_context(connect(address, user, protocol=protocol)) for address in workers]
        for user in ("ada", "eve")
    }

    async def log_in(user, account):
        issuer.user = account
        await visit(link_in(await failure(clients[user][1], "wiki_login")), f"{user}-token")

    async def accounts(user):
        return {it.text for it in await asyncio.gather(*(it.call_tool("wiki_whoami") for it in clients[user] * 3))}

    await log_in("eve", "eve@wiki")
    issuer.lifetime = 0.001
    await log_in("ada", "ada@wiki")
    issuer.lifetime, issuer.delay = 3600, 0.05
    assert (await accounts("ada"), await accounts("eve")) == ({"ada@wiki"}, {"eve@wiki"})
    assert issuer.grants.count("refresh_token") == 1
    await clients["ada"][0].call_tool("wiki_logout")
    await log_in("ada", "second@wiki")
    assert (await accounts("ada"), await accounts("eve")) == ({"second@wiki"}, {"eve@wiki"})
    assert not (FileTokenStore().folder.parent / "logins").exists()


async def test_closing_the_gateway_closes_its_connections_to_redis(gateway, redis):
    async with gateway(store=redis) as address, connect(address, "ada") as client:
        await failure(client, "wiki_login")
    with Redis.from_url(redis) as observer:
        await until(lambda: len(observer.client_list()) == 1, 2)


async def test_a_gateway_never_passes_on_its_callers_token():
    seen = []
    upstream = Server(authorize=lambda request: seen.append(str(request.scope["headers"])) or True)
    upstream.tool(lambda: "done", name="work")
    async with serving(upstream.asgi()) as behind:
        server = Server(authorize=by_token)
        server.mount(Client.http(f"{behind}/mcp"), prefix="up")
        async with serving(server.asgi()) as origin, connect(f"{origin}/mcp", "ada") as client:
            assert (await client.call_tool("up_work")).text == "done"
    assert seen and "ada-token" not in str(seen)


@pytest.mark.parametrize(("lifetime", "status"), [(0.001, 404), (3600, 403)])
async def test_the_login_tool_says_so_when_a_login_cannot_be_refreshed(gateway, issuer, lifetime, status):
    issuer.lifetime = lifetime
    async with gateway() as address, connect(address, "ada") as client:
        await visit(link_in(await failure(client, "wiki_login")), "ada-token")
        issuer.broken["/token"] = lambda: web.Response(status=status)
        assert re.search(f"was not renewed.*HTTP {status}", await failure(client, "wiki_login"))
        issuer.broken.clear()
        assert "is logged in" in (await client.call_tool("wiki_login")).text
    assert len(issuer.logins) == 1
