"""What people have stored stays theirs, and can be ended, when the server starts again with other settings."""

import hashlib
import re
import shutil
from pathlib import Path

import click
import pytest

from aifei import App, ConfigError
from aifei.mcp import Server
from tests.oauth.site import Browser, Site
from tests.oauth.test_account import USERS, api, ask, from_file, send, with_key
from tests.oauth.test_protected_server import status
from tests.oauth.test_upstream_logins import by_token, link_in, visit
from tests.oauth.vendors import APP, SECRET
from tests.support import free_port, serving

__all__ = ["api", "from_file"]
AUDIENCE = "https://mcp.example/mcp"


@pytest.fixture
def with_login(api, issuer):
    return {"git": {"openapi": "api.yml", "baseUrl": api.url, "auth": {"perUser": True, "issuer": issuer.url}}}


@pytest.fixture
async def sign_on(vendor):
    provider = await vendor()
    login = {"provider": provider.url, "clientId": APP, "clientSecret": SECRET, "allow": ["domain:acme.example"]}
    return Site(provider, free_port()), login


async def log_in(origin):
    await visit(link_in(await ask(origin, "ada-token", "git_me")), "ada-token")
    return await ask(origin, "ada-token", "git_me")


async def account_of(origin, user):
    browser = Browser()
    return browser, await browser.press(await browser.open(f"{origin}/account"), token=f"{user}-token")


async def block(file, user):
    async with App.load(file) as app, app.server:
        await app.server.block_user(user)


@pytest.mark.parametrize("added", ["baseUrl", "login"])
async def test_a_login_to_an_upstream_stays_in_reach(from_file, with_login, sign_on, issuer, added):
    token, (site, login) = await log_in(await from_file(with_login, auth=USERS)), sign_on
    auth = USERS | {"login": login, "keepIds": "users"} if added == "login" else USERS
    origin = await from_file(with_login, site.port, baseUrl=site.base, auth=auth)
    assert await ask(origin, "ada-token", "git_me") == token in issuer.secrets
    assert "has to log in" in await ask(origin, "eve-token", "git_me")
    assert "logged out" in await ask(origin, "ada-token", "git_logout")
    assert "has to log in" in await ask(await from_file(with_login, auth=USERS), "ada-token", "git_me")


@pytest.mark.parametrize("change", ["removed", "moved"])
async def test_a_person_ends_their_login_to_an_upstream_that_is_gone(from_file, with_login, issuer, change):
    await log_in(first := await from_file(with_login, auth=USERS))
    assert "Former" not in (await account_of(first, "ada"))[1].page
    moved = {"git": with_login["git"] | {"baseUrl": with_login["git"]["baseUrl"] + "/v2"}}
    origin = await from_file(moved if change == "moved" else {}, auth=USERS)
    browser, page = await account_of(origin, "ada")
    id = re.search(r'name="id" value="([^"]+)"', page.page)[1]
    eve, eves_page = await account_of(origin, "eve")
    assert "Former" not in eves_page.page
    assert (await eve.press(eves_page, do="end-login", id=id)).status == 400 and not issuer.revoked
    page = await browser.press(page, do="end-login", id=id)
    assert "logged out of git" in page.page and "Former" not in page.page and issuer.revoked
    assert "has to log in" in await ask(await from_file(with_login, auth=USERS), "ada-token", "git_me")


async def test_a_block_ends_a_login_to_an_upstream_that_is_gone(from_file, with_login, issuer, tmp_path):
    await log_in(await from_file(with_login, auth=USERS))
    await from_file({}, auth=USERS)
    await block(tmp_path / "app.yml", "ada")
    assert issuer.revoked


async def test_upstream_names_1():
    (folder := Path(click.get_app_dir("aifei"), "logins")).mkdir(parents=True)
    name = hashlib.sha256(b"http://localhost").hexdigest()[:32]
    shutil.copy(Path(__file__).with_name("samples") / "upstream-names-1.sqlite", folder / f"{name}.sqlite")
    server = Server(authorize=by_token, base_url="http://localhost", secret="a sample secret")
    async with serving(server.asgi()) as origin:
        page = await Browser().open(f"{origin}/account", headers={"Authorization": "Bearer ada-token"})
        assert "Log out of wiki at wiki.example" in page.page


async def test_keys_outlast_a_login_whose_secret_the_server_takes(from_file, api, sign_on):
    site, login = sign_on
    auth = USERS | {"login": login, "keepIds": "users"}
    origin, browser = await from_file(with_key(api), site.port, baseUrl=site.base, auth=auth), Browser()
    page = await browser.press(await browser.open(f"{origin}/account?with=token"), token="ada-token")
    await browser.press(page, do="save-key", name="git", value="key-of-ada")
    origin = await from_file(with_key(api), baseUrl=site.base, secret=SECRET, auth=USERS)
    assert await ask(origin, "ada-token", "git_me") == "key-of-ada"


async def test_one_way_takes_the_place_of_another(from_file, api, issuer, new_issuer):
    await send(await from_file(with_key(api), auth=USERS), "ada", "save-key", name="git", value="key-of-ada")
    for it in issuer, await new_issuer():
        origin = await from_file({}, auth={"issuer": it.url, "audience": AUDIENCE})
        assert await ask(origin, it.token(AUDIENCE, sub="bob")) == "bob"
    assert await ask(await from_file(with_key(api), auth=USERS), "ada-token", "git_me") == "key-of-ada"


async def test_a_server_that_loses_its_first_way_says_so_when_it_starts(from_file, issuer, tmp_path):
    await from_file({}, auth=USERS | {"issuer": issuer.url, "audience": AUDIENCE})
    await block(file := tmp_path / "app.yml", "token:eve")
    file.write_text("ai: {mcp: {server: {auth: {users: {ada: ada-token}}}}}")
    with pytest.raises(ValueError, match="add `keepIds: issuer` to `auth`, or `keepIds: users`"):
        await block(file, "nobody")
    assert await status(f"{await from_file({}, auth=USERS | {'keepIds': 'issuer'})}/mcp", "eve-token") == 403


@pytest.mark.parametrize("by", ["restart", "reload"])
async def test_a_namesake_stays_blocked_when_the_named_users_go(from_file, issuer, tmp_path, by):
    jwts, file = {"issuer": issuer.url, "audience": AUDIENCE}, tmp_path / "app.yml"
    await from_file({}, auth=USERS | jwts)
    await block(file, "jwt:ada")
    async with App.load(file) as app, serving(app.asgi()) as reloaded:
        restarted = await from_file({}, auth=jwts)
        await app.reload()
        origin = restarted if by == "restart" else reloaded
        assert await status(f"{origin}/mcp", issuer.token(AUDIENCE, sub="ada")) == 403
        assert await ask(restarted, issuer.token(AUDIENCE, sub="bob")) == "bob"


async def test_a_reload_that_would_change_stored_ids_is_not_half_done(from_file, issuer, tmp_path):
    jwts, file = {"issuer": issuer.url, "audience": AUDIENCE}, tmp_path / "app.yml"
    await from_file({}, auth=USERS)
    await block(file, "eve")
    await from_file({}, auth=jwts)
    async with App.load(file) as app, serving(app.asgi()) as origin:
        before = file.read_text()
        file.write_text(before.replace("auth:", "auth:\n        users: {eve: eve-token}"))
        with pytest.raises(ConfigError, match="add `keepIds: users`"):
            await app.reload()
        file.write_text(before.replace("auth:", "auth:\n        keepIds: users\n        users: {eve: eve-token}"))
        await app.reload()
        assert await status(f"{origin}/mcp", "eve-token") == 403


async def test_a_home_that_cannot_be_written_keeps_nobody_out(from_file, issuer, tmp_path, monkeypatch):
    (tmp_path / "a file").touch()  # Nothing can be made below it, even by root.
    for name in ("HOME", "XDG_CONFIG_HOME", "APPDATA"):
        monkeypatch.setenv(name, str(tmp_path / "a file"))
    assert await ask(await from_file({}, auth=USERS), "ada-token") == "ada"
    origin = await from_file({}, auth=USERS | {"issuer": issuer.url, "audience": AUDIENCE})
    assert await ask(origin, "ada-token") == "token:ada"
