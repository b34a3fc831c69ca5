"""Several ways in, each person's own credentials, and the account page."""

import asyncio
import hashlib
import re
import shutil
import sys
from pathlib import Path

import aiohttp
import click
import pytest
import yaml
from aiohttp import web

from aifei import App, ConfigError
from aifei.mcp import Client, ClientCredentials, Context, JwtAuth, Server, UpstreamLogins
from tests.oauth.issuer import answering
from tests.oauth.site import Browser, Site, notes
from tests.oauth.test_protected_server import bearer, status
from tests.oauth.test_upstream_logins import by_token, connect, failure, link_in, visit
from tests.oauth.vendors import APP, SECRET
from tests.support import free_port, serving

DOCUMENT = {
    "openapi": "3.0.0",
    "info": {"title": "Git", "version": "1"},
    "components": {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    "paths": {"/me": {"get": {"operationId": "me", "responses": {"200": {"description": "The token"}}}}},
}


def spaced(token):
    """Return a token in a form that the gateway does not take for a leaked credential."""
    return "~".join(token)


class EchoApi:
    """Answers with the token that it got, unless that is among `refused`."""

    def __init__(self):
        self.refused = set()

    async def __call__(self, request):
        if request.path != "/me":
            return web.Response(status=404)
        token = request.headers["Authorization"].removeprefix("Bearer ")
        return web.Response(text=spaced(token), status=401 if token in self.refused else 200)


@pytest.fixture
async def api(stack):
    api = EchoApi()
    api.url = await stack.enter_async_context(answering(api))
    return api


@pytest.fixture
def from_file(stack, tmp_path):
    """Serve a file with these entries and this `server` section, and give its origin."""

    async def start(servers, port=0, **server):
        (tmp_path / "api.yml").write_text(yaml.safe_dump(DOCUMENT))
        content = {"ai": {"mcp": {"servers": servers, "server": {"expose": list(servers), **server}}}}
        (tmp_path / "app.yml").write_text(yaml.safe_dump(content))
        app = await stack.enter_async_context(App.load(tmp_path / "app.yml"))

        @app.server.tool
        def whoami(ctx: Context) -> str:
            return " ".join([ctx.user.id, *sorted(ctx.user.scopes)])

        return await stack.enter_async_context(serving(app.server.asgi(), port))

    return start


USERS = {"users": {"ada": "ada-token", "eve": "eve-token"}}


async def ask(origin, token, tool="whoami"):
    async with Client.http(f"{origin}/mcp", headers=bearer(token)) as client:
        return (await client.call_tool(tool)).text.replace("~", "")


async def send(origin, user, do, **fields):
    browser = Browser()
    page = await browser.press(await browser.open(f"{origin}/account"), token=f"{user}-token")
    return await browser.press(page, do=do, **fields)


async def test_no_id_comes_from_two_ways_and_groups_give_scopes(from_file, issuer):
    audience = "https://mcp.example/mcp"
    origin = await from_file({}, auth=USERS | {"issuer": issuer.url, "audience": audience, "groups": {"ops": ["w"]}})
    assert await ask(origin, "ada-token") == "token:ada"
    for claims, expected in (
        ({"sub": "bob", "groups": ["ops", "w"]}, "bob w"),
        ({"sub": "bob", "realm_access": {"roles": ["ops"]}}, "bob w"),
        ({"sub": "bob", "groups": ["w", {}], "roles": 3}, "bob"),
        ({"sub": "ada"}, "jwt:ada"),
        ({"sub": "token:ada"}, "jwt:token:ada"),
        ({"sub": "jwt:ada"}, "jwt:jwt:ada"),
    ):
        assert await ask(origin, issuer.token(audience, **claims)) == expected
    async with aiohttp.ClientSession() as http, http.post(f"{origin}/mcp", json={}) as response:
        assert (response.status, "resource_metadata" in response.headers["WWW-Authenticate"]) == (401, True)


async def test_a_list_of_ways_admits_a_fixed_token_while_the_issuer_is_down(issuer):
    issuer.broken["/keys"] = lambda: web.Response(status=500)
    audience = "https://mcp.example/mcp"
    async with serving(notes([JwtAuth(issuer.url, audience), by_token]).asgi()) as origin:
        assert await ask(origin, "ada-token") == "by_token:ada"
        assert await status(f"{origin}/mcp", issuer.token(audience)) == 503


@pytest.mark.parametrize("protocol", ["2025-11-25", "2026-07-28"])
@pytest.mark.parametrize("kind", ["api", "mcp"])
async def test_a_call_waits_for_a_key_that_is_only_its_users(from_file, stack, api, tmp_path, protocol, kind):
    upstream = Server(authorize=lambda request: request.headers["authorization"].removeprefix("Bearer "))

    @upstream.tool
    def me(ctx: Context) -> str:
        return spaced(ctx.user.id)

    address = await stack.enter_async_context(serving(upstream.asgi()))
    entries = {
        "api": {"openapi": "api.yml", "baseUrl": api.url, "credentials": {"token": "${user.secrets.git}"}},
        "mcp": {"url": f"{address}/mcp", "headers": {"Authorization": "Bearer ${user.secrets.git}"}},
    }
    origin, pages = await from_file({"git": entries[kind]}, auth=USERS), []

    async def agree(request):
        assert request.url == f"{origin}/account"
        pages.append(asyncio.create_task(send(origin, "ada", "save-key", name="git", value="key-of-ada")))
        return True

    async with connect(f"{origin}/mcp", "ada", on_elicit=agree, protocol=protocol) as client:
        assert (await client.call_tool("git_me")).text == spaced("key-of-ada")
    [page] = await asyncio.gather(*pages)
    assert "is saved" in page.page and "key-of-ada" not in page.page
    assert not [file for file in tmp_path.rglob("*.sqlite") if b"key-of-ada" in file.read_bytes()]
    async with connect(f"{origin}/mcp", "eve", protocol=protocol) as client:
        assert f"{origin}/account" in await failure(client, "git_me")
    await send(origin, "ada", "remove-key", name="git")
    async with connect(f"{origin}/mcp", "ada", protocol=protocol) as client:
        assert f"{origin}/account" in await failure(client, "git_me")


async def test_workers_share_a_key_and_all_drop_it_at_once(stack, api, redis):
    origins = []
    for _ in range(2):
        server = Server("team", authorize=by_token, redis=redis)
        server.add_api(DOCUMENT, base_url=api.url, auth={"token": server.add_secret("git")})
        origins.append(await stack.enter_async_context(serving(server.asgi())))
    one, other = origins
    await send(one, "ada", "save-key", name="git", value="key-of-ada")
    assert await ask(other, "ada-token", "me") == "key-of-ada"
    await send(one, "ada", "remove-key", name="git")
    assert "/account" in await ask(other, "ada-token", "me")


async def test_keys_1(api):
    folder = Path(click.get_app_dir("aifei"), "logins")
    folder.mkdir(parents=True)
    name = hashlib.sha256(b"https://mcp.example").hexdigest()[:32]
    shutil.copy(Path(__file__).with_name("samples") / "keys-1.sqlite", folder / f"{name}.sqlite")
    server = Server(authorize=by_token, base_url="https://mcp.example", secret="a sample secret")
    server.add_api(DOCUMENT, base_url=api.url, auth={"token": server.add_secret("git")})
    async with serving(server.asgi()) as origin:
        assert await ask(origin, "ada-token", "me") == "sample-key"
        assert "https://mcp.example/account" in await ask(origin, "eve-token", "me")


async def test_a_form_needs_its_persons_ticket_and_a_server_needs_users(from_file):
    server = Server(authorize=by_token)
    server.add_secret("git")
    async with serving(server.asgi()) as origin:
        browser, form = Browser(), {"do": "save-key", "name": "git", "value": "x"}
        page = await browser.press(await browser.open(f"{origin}/account"), token="ada-token")
        assert (await browser.open(f"{origin}/account", form)).status == 400
        assert (await browser.press(page, headers={"Origin": "https://other.example"}, **form)).status == 403
        eve = Browser()
        await eve.press(await eve.open(f"{origin}/account"), token="eve-token")
        assert (await eve.press(page, **form)).status == 400
        assert "Not entered" in (await browser.open(f"{origin}/account")).page
    async with serving(Server().asgi()) as origin:
        assert (await Browser().open(f"{origin}/account")).status == 404
    origin = await from_file({}, auth={"token": "one"})
    assert (await Browser().open(f"{origin}/account")).status == 404


async def test_an_api_takes_client_credentials_and_a_refused_token_is_replaced(from_file, api, issuer):
    issuer.clients["bot"] = {"client_secret": "a secret"}
    auth = {"type": "client-credentials", "clientId": "bot", "clientSecret": "a secret", "issuer": issuer.url}
    origin = await from_file({"git": {"openapi": "api.yml", "baseUrl": api.url, "auth": auth}}, auth=USERS)
    first = await ask(origin, "ada-token", "git_me")
    assert first == await ask(origin, "eve-token", "git_me") == issuer.secrets[0]
    api.refused.add(first)
    assert await ask(origin, "ada-token", "git_me") == issuer.secrets[-1] != first
    server = Server()
    server.add_api(DOCUMENT, base_url=api.url, auth=ClientCredentials("bot", "mistyped", issuer=issuer.url))
    async with Client.local(server) as client:
        assert "its login failed" in await failure(client, "me")


@pytest.mark.parametrize("source", ["file", "python"])
async def test_each_person_logs_in_to_an_api_with_no_set_up(from_file, stack, api, issuer, source):
    if source == "file":
        entry = {"openapi": "api.yml", "baseUrl": api.url, "auth": {"perUser": True, "issuer": issuer.url}}
        origin = await from_file({"git": entry}, auth=USERS)
    else:
        server = Server(authorize=by_token)
        auth = UpstreamLogins(server).add("git", api.url, issuer=issuer.url)
        server.add_api(DOCUMENT, base_url=api.url, prefix="git", auth=auth)
        origin = await stack.enter_async_context(serving(server.asgi()))
    await visit(link_in(await ask(origin, "ada-token", "git_me")), "ada-token")
    first = await ask(origin, "ada-token", "git_me")
    assert first in issuer.secrets
    api.refused.add(first)
    assert await ask(origin, "ada-token", "git_me") in set(issuer.secrets) - {first}
    assert "has to log in" in await ask(origin, "eve-token", "git_me")
    assert "Logged in" in (await send(origin, "eve", "log-in", name="git")).page
    await send(origin, "ada", "log-out", name="git")
    assert "has to log in" in await ask(origin, "ada-token", "git_me")
    assert await ask(origin, "eve-token", "git_me") in issuer.secrets


@pytest.mark.parametrize("protocol", ["2025-11-25", "2026-07-28"])
async def test_a_call_of_an_api_waits_for_the_scope_that_it_asks_for(from_file, tmp_path, stack, issuer, protocol):
    done, challenge = [], {"WWW-Authenticate": 'Bearer error="insufficient_scope", scope="write"'}

    async def api(request):
        if request.path == "/change" and "write" in issuer.logins[-1].get("scope", ""):
            done.append(request.method)
            return web.Response(status=303, headers={"Location": "/result"})
        if request.path == "/result":
            return web.Response(status=403, headers={name: it.replace("write", "x") for name, it in challenge.items()})
        return web.Response(status=403, headers=challenge) if request.path == "/change" else web.Response(status=404)

    async def person(request):
        await visit(request.url, "ada-token")
        return True

    url = await stack.enter_async_context(answering(api))
    auth = {"perUser": True, "issuer": issuer.url, "scopes": ["read"]}
    paths = {"/change": {"post": {"operationId": "change"}}}
    (tmp_path / "change.yml").write_text(yaml.safe_dump(DOCUMENT | {"paths": paths}))
    origin = await from_file({"git": {"openapi": "change.yml", "baseUrl": url, "auth": auth}}, auth=USERS)
    async with connect(f"{origin}/mcp", "ada", on_elicit=person, protocol=protocol) as client:
        await client.call_tool("git_login")
        # Nobody is asked once the write is done, since the call might then be repeated.
        assert "The POST was carried out" in await failure(client, "git_change")
    assert done == ["POST"]
    assert [login["scope"] for login in issuer.logins] == ["read", "read write"]


async def test_a_person_under_sign_on_lends_the_providers_token_and_ends_an_application(from_file, api, vendor):
    site = Site(provider := await vendor(), free_port())
    login = {"provider": provider.url, "clientId": APP, "clientSecret": SECRET, "allow": ["domain:acme.example"]}
    entry = {"openapi": "api.yml", "baseUrl": api.url, "credentials": {"token": "${user.providerToken}"}}
    origin = await from_file({"git": entry}, site.port, baseUrl=site.base, auth={"login": login, "users": {"ci": "c"}})
    token = (await site.log_in())["access_token"]
    lent = await ask(origin, token, "git_me")
    assert lent not in (token, "[hidden]") and " " not in lent
    assert "did not log in with a provider" in await ask(origin, "c", "git_me")
    browser = Browser()
    page = await browser.open(f"{origin}/account")
    id = re.search(r'name="id" value="([^"]+)"', page.page)[1]
    assert "is disconnected" in (await browser.press(page, do="disconnect", id=id)).page
    assert await status(f"{origin}/mcp", token) == 401


def with_key(api):
    return {"git": {"openapi": "api.yml", "baseUrl": api.url, "credentials": {"token": "${user.secrets.git}"}}}


async def test_a_server_that_gains_a_way_in_keeps_the_ids_and_keys_that_it_has(from_file, api, issuer):
    audience = "https://mcp.example/mcp"
    await send(await from_file(with_key(api), auth=USERS), "ada", "save-key", name="git", value="key-of-ada")
    both = USERS | {"issuer": issuer.url, "audience": audience}
    origin = await from_file(with_key(api), auth=both | {"keepIds": "users"})
    assert (await ask(origin, "ada-token"), await ask(origin, "ada-token", "git_me")) == ("ada", "key-of-ada")
    assert await ask(origin, namesake := issuer.token(audience, sub="ada")) == "jwt:ada"
    assert "/account" in await ask(origin, namesake, "git_me")

    origin = await from_file({}, auth=both | {"keepIds": "issuer"})
    assert (await ask(origin, namesake), await ask(origin, "ada-token")) == ("ada", "token:ada")
    origin = await from_file({}, auth=USERS | {"keepIds": "issuer"})
    assert await ask(origin, "ada-token") == "token:ada"


async def test_a_restart_with_a_login_lifts_no_block_and_loses_no_key(from_file, api, vendor, tmp_path):
    await send(await from_file(with_key(api), auth=USERS), "ada", "save-key", name="git", value="key-of-ada")
    async with App.load(tmp_path / "app.yml") as app:
        await app.server.block_user("eve")
    site = Site(provider := await vendor(), free_port())
    login = {"provider": provider.url, "clientId": APP, "clientSecret": SECRET, "allow": ["domain:acme.example"]}
    file = yaml.safe_load((tmp_path / "app.yml").read_text())
    file["ai"]["mcp"]["server"] |= {"baseUrl": site.base, "auth": USERS | {"login": login}}
    (tmp_path / "app.yml").write_text(yaml.safe_dump(file))
    with pytest.raises(ValueError, match="add `keepIds: users`"):
        async with App.load(tmp_path / "app.yml") as app, app.server:
            pass
    auth = USERS | {"login": login, "keepIds": "users"}
    origin = await from_file(with_key(api), site.port, baseUrl=site.base, auth=auth)
    assert await ask(origin, "ada-token", "git_me") == "key-of-ada"
    assert await status(f"{origin}/mcp", "eve-token") == 403


@pytest.mark.parametrize("is_locked", [False, True])
async def test_a_person_without_a_key_is_listed_a_tool_that_asks_for_it(from_file, stack, tmp_path, is_locked):
    upstream = Server("notes")
    upstream.tool(lambda: "read", name="read")
    url = await stack.enter_async_context(serving(upstream.asgi()))
    entry = {"url": f"{url}/mcp"}
    if is_locked:
        await from_file({"notes": entry})
        locking = await asyncio.create_subprocess_exec(sys.executable, "-m", "aifei", "lock", tmp_path / "app.yml")
        assert await locking.wait() == 0
    origin = await from_file({"notes": entry | {"headers": {"X-Key": "${user.secrets.notes}"}}}, auth=USERS)

    async def names():
        async with Client.http(f"{origin}/mcp", headers=bearer("ada-token")) as client:
            return {tool.name for tool in await client.list_tools()} - {"whoami"}

    tool = "notes_read" if is_locked else "notes_enter_key"
    assert await names() == {tool}
    assert f"{origin}/account" in await ask(origin, "ada-token", tool)
    await send(origin, "ada", "save-key", name="notes", value="key-of-ada")
    assert await ask(origin, "ada-token", tool) in ("read", "The user has entered their key. List the tools again.")
    assert await names() == {"notes_read"}


async def test_a_key_that_the_server_no_longer_uses_can_be_removed(from_file, api):
    await send(await from_file(with_key(api), auth=USERS), "ada", "save-key", name="git", value="key-of-ada")
    origin, browser = await from_file({}, auth=USERS), Browser()
    page = await browser.press(await browser.open(f"{origin}/account"), token="ada-token")
    assert "no longer uses it" in page.page and "key-of-ada" not in page.page and "save-key" not in page.page
    page = await browser.press(page, do="remove-key", name="git")
    assert "is removed" in page.page and "no longer uses it" not in page.page
    assert "/account" in await ask(await from_file(with_key(api), auth=USERS), "ada-token", "git_me")


@pytest.mark.parametrize("gap", ["user.secrets.git", "user.providerToken"])
async def test_a_credential_among_fixed_arguments_is_refused_when_the_file_is_read(from_file, gap):
    with pytest.raises(ConfigError, match=rf"fixed.*cannot have \$\{{{gap}\}}"):
        await from_file({}, auth=USERS, overrides={"*": {"fixed": {"keys": [{"git": f"Bearer ${{{gap}}}"}]}}})
