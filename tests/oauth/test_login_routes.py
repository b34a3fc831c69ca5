"""Logins over legacy SSE, behind reverse proxies, and with clients that the server's owner names."""

import re

import aiohttp
import pytest
from aiohttp import web

from aifei.mcp import Client, JwtAuth, MemoryTokenStore, OAuth, OAuthProxy, RpcError, Server, UpstreamLogins, User
from tests.oauth.conftest import notes_server
from tests.oauth.issuer import answering, browse
from tests.oauth.site import BACK, Browser, Site, approve, notes
from tests.oauth.test_protected_server import call as post_call
from tests.oauth.test_upstream_logins import by_token, connect, failure, link_in
from tests.support import free_port, serving


def reverse_proxy(port, prefix):
    """Strips a prefix, and sends its own Host."""

    async def relay(request):
        headers = {name: value for name, value in request.headers.items() if name.lower() != "host"}
        address = f"http://127.0.0.1:{port}{request.path_qs.removeprefix(prefix)}"
        async with aiohttp.ClientSession() as http:
            sent = {"headers": headers, "data": await request.read() or None, "allow_redirects": False}
            answer = await http.request(request.method, address, **sent)
            kept = [pair for pair in answer.headers.items() if pair[0].lower() != "transfer-encoding"]
            return web.Response(status=answer.status, headers=kept, body=await answer.read())

    return answering(relay)


@pytest.mark.parametrize("front", ["proxy", "jwt"])
async def test_a_client_logs_in_over_legacy_sse(vendor, issuer, front):
    site = Site(await vendor())
    authorize = OAuthProxy(**site.options) if front == "proxy" else JwtAuth(issuer.url, site.url)
    auth = OAuth(browser=approve if front == "proxy" else browse)
    async with serving(notes(authorize).asgi(sse_path="/sse"), site.port):
        for client in Client.sse(f"{site.base}/sse", auth=auth), Client.http(site.url, auth=auth):
            async with client:
                assert (await client.call_tool("whoami")).text == "ada"


@pytest.mark.parametrize("connecting", [Client.sse, Client.http])
async def test_over_legacy_sse_a_missing_scope_is_named_and_a_login_can_ask_for_it(issuer, connecting):
    base = f"http://127.0.0.1:{(port := free_port())}"
    server = notes_server(JwtAuth(issuer.url, f"{base}/mcp", scopes_supported=["read"]))
    async with serving(server.asgi(sse_path="/sse"), port):
        async with connecting(f"{base}/sse", auth=OAuth(browser=browse)) as client:
            assert (await client.call_tool("whoami")).text == "ada"
            with pytest.raises(RpcError, match="needs the scopes: write"):
                await client.call_tool("erase")
        auth = OAuth(browser=browse, scopes=["write"], store=MemoryTokenStore())
        async with connecting(f"{base}/sse", auth=auth) as client:
            assert (await client.call_tool("erase")).text == "erased"


async def test_legacy_sse_adds_no_audience_to_a_server_that_names_its_own(issuer):
    base = f"http://127.0.0.1:{(port := free_port())}"
    server = notes_server(JwtAuth(issuer.url, "notes-api", resource=f"{base}/mcp"))
    async with serving(server.asgi(sse_path="/sse"), port):
        for audience, status in ("notes-api", 200), (f"{base}/sse", 401):
            assert (await post_call(f"{base}/mcp", issuer.token(audience))).status == status


async def test_resource_may_be_repeated_and_each_has_to_be_ours(site):
    for other, status in (site.url, 200), (site.base, 200), ("https://other.example/mcp", 400):
        for resources in [site.url, other], [other, site.url]:
            assert (await Browser().open(site.page(resource=resources))).status == status
            assert (await site.redeem((await site.answer())["code"], resource=resources))["status"] == status


async def test_both_kinds_of_login_work_behind_a_proxy_that_strips_a_prefix(vendor, url):
    site = Site(await vendor())
    async with reverse_proxy(site.port, "/notes") as front:
        server = notes(OAuthProxy(**site.options | {"base_url": f"{front}/notes"}))
        server.mount(Client.http(url), prefix="wiki", auth=UpstreamLogins(server).add("wiki", url))
        client = Client.http(f"{front}/notes/mcp", auth=OAuth(browser=approve))
        async with serving(server.asgi(), site.port), client:
            assert "You are logged in" in (await Browser().open(link_in(await failure(client, "wiki_login")))).page
            assert (await client.call_tool("wiki_whoami")).text == "ada"


async def test_the_token_form_works_behind_a_proxy_and_only_from_our_page(url):
    async with reverse_proxy(port := free_port(), "") as front:
        server = Server(authorize=by_token)
        logins = UpstreamLogins(server, base_url=front, secret="a long secret")
        server.mount(Client.http(url), prefix="wiki", auth=logins.add("wiki", url))
        async with serving(server.asgi(), port), connect(f"{front}/mcp", "ada") as client:
            browser = Browser()
            form = await browser.open(link_in(await failure(client, "wiki_login")))
            for origin, status in ("https://other.example", 400), (front, 303):
                assert (
                    await browser.press(form, token="ada-token", follow=False, headers={"Origin": origin})
                ).status == status


async def test_a_server_without_internet_takes_fixed_clients_and_no_documents(new_site):
    document = "https://127.0.0.1/client.json"
    clients = {"ci": {"redirect_uris": [BACK], "secret": "hush"}, document: {"redirect_uris": [BACK], "name": "Editor"}}
    site = await new_site(client_documents=False, clients=clients)
    metadata = await (await Browser().open(f"{site.base}/.well-known/oauth-authorization-server")).json()
    assert metadata["client_id_metadata_document_supported"] is False
    assert "takes no client ID documents" in (await Browser().open(site_page(site, f"{document}x"))).page
    assert "whoever runs this server" in (await Browser().open(site_page(site, document))).page
    assert await site.status(await site.redeem((await site.answer())["code"])) == 200
    site.client = "ci"
    code = (await site.answer())["code"]
    assert [(await site.redeem(code, client_secret=secret))["status"] for secret in ("", "hush")] == [401, 200]


def site_page(site, client):
    site.client = client
    return site.page()


@pytest.mark.parametrize(
    "about",
    [
        {},
        {"redirect_uris": ["http://a.example"]},
        {"redirect_uris": [BACK], "secret": ""},
        {"redirect_uris": [BACK], "secrit": "s"},
    ],
)
async def test_a_faulty_fixed_client_is_named(vendor, about):
    with pytest.raises(ValueError, match="The client 'ci'"):
        OAuthProxy(**Site(await vendor(), clients={"ci": about}).options)


async def test_a_document_that_cannot_be_fetched_is_logged(site, caplog):
    document = f"https://127.0.0.1:{free_port()}/client.json"
    assert (await Browser().open(site_page(site, document))).status == 400
    assert document in caplog.text and "client_documents=False" in caplog.text


async def test_without_an_issuer_a_missing_scope_is_no_challenge():
    async with serving(notes_server(lambda request: User("ada")).asgi()) as origin:
        response = await post_call(f"{origin}/mcp", "any", "erase")
        assert response.status == 403 and "WWW-Authenticate" not in response.headers
        assert "needs the scopes: write" in await response.text()


@pytest.mark.parametrize(
    ("name", "shown"),
    [("Team\u00a0Notes\n2", "Team Notes 2"), ("a\u200cb\u202ec", "a\u200cbc"), ("x" * 150, "x" * 99 + "…")],
)
async def test_a_clients_name_keeps_its_words_apart_and_shows_a_cut(site, name, shown):
    await site.register(client_name=name)
    assert re.search("<bdi>(.*)</bdi>", (await Browser().open(site.page())).page)[1] == shown
