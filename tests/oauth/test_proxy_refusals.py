"""Each MUST that the specification's authorization and security pages put on an authorization server or a proxy.

Those on the client are in test_login.py and test_guard.py, and those on a protected server in test_protected_server.py.
"""

import base64
import time

import aiohttp
import pytest
from aiohttp import web
from joserfc import jwk

from aifei.mcp import Client, MemoryTokenStore, OAuth
from tests.oauth.site import BACK, Browser, approve
from tests.oauth.test_protected_server import status
from tests.oauth.vendors import signed


async def test_the_consent_page_comes_first_and_says_who_gets_what(new_site):
    site = await new_site(scopes=["read"], provider_scopes=["groups"])
    await site.register()
    response = await Browser().open(site.page())
    for shown in (
        "Editor",
        ">app.example<",
        BACK,
        "read",
        "openid, email, profile, groups, offline_access",
        "not verified",
    ):
        assert shown in response.page
    assert "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]
    assert (response.headers["X-Frame-Options"], response.headers["Cache-Control"]) == ("DENY", "no-store")
    assert len(response.cookies) == 1 and not site.vendor.logins


async def test_a_yes_to_one_client_is_no_yes_to_another_or_to_a_later_login(site):
    browser = Browser()
    await browser.log_in(site.page())
    for _ in range(2):
        assert "Allow" in (await browser.open(site.page())).page
        await site.register(client_name="Another")
    assert len(site.vendor.logins) == 1


@pytest.mark.parametrize("answer", ["deny", "", "yes"])
async def test_only_a_yes_reaches_the_provider(site, answer):
    browser = Browser()
    back = (await browser.press(await browser.open(site.page()), answer)).next
    assert (back.query["error"], back.query["state"], back.query["iss"]) == ("access_denied", "s &1", site.base)
    assert not site.vendor.logins and len(browser.cookies) == 1


async def test_the_form_works_only_in_the_browser_that_was_shown_it_and_from_our_page(site):
    mine, theirs = Browser(), Browser()
    form = await mine.open(site.page())
    assert (await theirs.press(form)).status == 400
    await theirs.open(site.page())
    assert (await theirs.press(form)).status == 400
    assert (await mine.press(form, headers={"Origin": "https://evil.example"})).status == 400
    assert (await mine.press(form, ticket="")).status == 400
    assert not site.vendor.logins
    assert "code" in (await mine.press(form, headers={"Origin": site.base})).next.query


async def test_the_callback_needs_the_browser_that_consented_and_its_state_once(site):
    mine, victim = Browser(), Browser()
    to_provider = (await mine.press(await mine.open(site.page()), follow=False)).next
    assert (await victim.open(to_provider)).status == 400
    callback, cookies = (await mine.open(to_provider, follow=False)).next, dict(mine.cookies)
    state = callback.query["state"]
    for wrong in "", "other", state[:-1] + "é", state[:8]:
        assert (await mine.open(callback.update_query(state=wrong))).status == 400
    assert site.vendor.grants == []
    assert "code" in (await mine.open(callback)).next.query
    mine.cookies = cookies
    assert (await mine.open(to_provider)).status == 400
    assert site.vendor.grants == ["authorization_code"]


async def test_a_consent_page_expires(site, monkeypatch):
    browser = Browser()
    form = await browser.open(site.page())
    later = time.time() + 601
    monkeypatch.setattr(time, "time", lambda: later)
    assert (await browser.press(form)).status == 400 and not site.vendor.logins


async def test_a_state_expires(site, monkeypatch):
    browser = Browser()
    to_provider = (await browser.press(await browser.open(site.page()), follow=False)).next
    later = time.time() + 601
    monkeypatch.setattr(time, "time", lambda: later)
    assert (await browser.open(to_provider)).status == 400


async def test_cookies_of_an_https_server_are_locked_to_it(new_site):
    site = await new_site(base_url="https://mcp.example")
    await site.register()
    browser = Browser()
    form = await browser.open(site.page(resource=None), headers={"Host": "mcp.example"})
    form.page = form.page.replace("https://mcp.example", site.base)
    for response in form, await browser.press(form, follow=False):
        cookie = response.headers["Set-Cookie"]
        assert cookie.startswith("__Host-") and cookie.endswith("; Max-Age=600; Path=/; HttpOnly; SameSite=Lax; Secure")


async def test_what_a_client_sends_stays_text(site):
    uri = "https://app.example/back?a='onclick=alert(1)&b"
    await site.register(client_name='<script>alert(1)</script>"\u202egro.x', redirect_uris=[uri])
    page = (await Browser().open(site.page(redirect_uri=uri, scope="<img>", state='"><img>'))).page
    assert "&lt;script&gt;" in page and not [raw for raw in ("<script", "<img", "\u202e", "'onclick") if raw in page]
    assert "<img" not in (await Browser().open(f"{site.base}/oauth/authorize?%3Cimg%3E=1&%3Cimg%3E=2")).page


@pytest.mark.parametrize(
    "uri",
    [
        *("http://app.example/back", "javascript:alert(1)", "data:text/html,x", "cursor://app/back", "https:///back"),
        *("https://app.example/#x", "https://*.example/", "https://good.example@evil.example/", "/back", 7),
        *("https://evil.example\\.good.example/", "http://127.0.0.1.evil.example/", "https://аpp.example/"),
    ],
)
async def test_a_redirect_uri_is_https_or_loopback(site, uri):
    assert (await site.register(redirect_uris=[uri]))["error"] == "invalid_redirect_uri"
    assert (await site.register(redirect_uris=[uri, BACK]))["redirect_uris"] == [BACK]


async def test_an_app_scheme_has_to_be_allowed(new_site):
    site = await new_site(redirect_schemes=["cursor"])
    await site.register(redirect_uris=["cursor://app/back"])
    assert "code" in await site.answer(redirect_uri="cursor://app/back")


async def test_a_person_whose_app_needs_a_scheme_is_told_the_setting(site):
    await site.register(redirect_uris=["cursor://app/back", BACK])
    response = await Browser().open(site.page(redirect_uri="cursor://app/back"))
    assert (response.status, response.next) == (400, None) and "redirect_schemes" in response.page


@pytest.mark.parametrize(
    ("registered", "used"),
    [
        ("http://localhost/callback", "http://localhost:3118/callback"),
        ("http://127.0.0.1:33418/", "http://127.0.0.1:60005/"),
        ("http://[::1]:33418/", "http://[::1]:60005/"),
    ],
)
async def test_a_program_on_this_device_may_take_any_port(site, registered, used):
    await site.register(redirect_uris=[registered])
    browser = Browser()
    to_provider = (await browser.press(await browser.open(site.page(redirect_uri=used)), follow=False)).next
    back = (await browser.open((await browser.open(to_provider, follow=False)).next, follow=False)).next
    assert str(back.with_query(None)) == used
    assert (await site.redeem(back.query["code"], redirect_uri=registered))["error"] == "invalid_grant"
    assert (await site.redeem(back.query["code"], redirect_uri=used))["status"] == 200


async def test_redirects_match_exactly(site):
    await site.register(redirect_uris=[BACK, "http://localhost/any", "http://localhost:4000/one"])
    near = [f"{BACK}/", f"{BACK}?x=1", f"{BACK}/../x", BACK.upper(), "https://app.example:444/back", None]
    near += ["http://127.0.0.1:4000/one", "https://localhost:4000/one", "http://localhost:99999/one"]
    for uri in *near, "http://localhost:1@evil.example/any", "http://localhost:1/other":
        response = await Browser().open(site.page(redirect_uri=uri), follow=False)
        assert (response.status, response.next) == (400, None), uri
    assert (
        "Any program on this device" in (await Browser().open(site.page(redirect_uri="http://localhost:51/any"))).page
    )


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"code_challenge": None}, "invalid_request"),
        ({"code_challenge_method": "plain"}, "invalid_request"),
        ({"code_challenge_method": None}, "invalid_request"),
        ({"response_type": "token"}, "unsupported_response_type"),
        ({"resource": "https://other.example/mcp"}, "invalid_target"),
        ({"state": "x" * 1501}, "invalid_request"),
    ],
)
async def test_a_bad_request_is_refused_and_is_no_open_redirect(site, changes, error):
    await site.register(redirect_uris=[BACK, "http://localhost:4000/"])
    response = await Browser().open(site.page(**changes))
    assert (response.status, response.next) == (400, None)
    local = await Browser().open(site.page(redirect_uri="http://localhost:4000/", **changes))
    assert (local.next.query["error"], local.next.query["iss"]) == (error, site.base)


async def test_a_long_state_comes_back_whole(site):
    assert (await site.answer(state="x" * 1500))["state"] == "x" * 1500


async def test_a_code_is_bound_to_its_client_verifier_redirect_and_resource(site):
    code, mine = (await site.answer())["code"], site.client
    other = (await site.register())["client_id"]
    site.client = mine
    for changes in (
        {"code_verifier": "x" * 43},
        {"code_verifier": None},
        {"client_id": other},
        {"redirect_uri": BACK + "2"},
    ):
        assert (await site.redeem(code, **changes))["error"] == "invalid_grant", changes
    assert (await site.redeem(code, resource="https://other.example"))["error"] == "invalid_target"
    assert (await site.redeem(code, grant_type="password"))["error"] == "unsupported_grant_type"
    tokens = await site.redeem(code)
    assert (await site.refresh(tokens, client_id=other))["error"] == "invalid_grant"
    assert (await site.post("revoke", data={"token": tokens["access_token"], "client_id": other}))["status"] == 400
    assert await site.status(tokens) == 200


async def test_a_code_works_once_and_briefly(site, monkeypatch):
    code, late = (await site.answer())["code"], (await site.answer())["code"]
    tokens = await site.redeem(code)
    assert await site.status(tokens) == 200
    assert ((await site.redeem(code))["error"], await site.status(tokens)) == ("invalid_grant", 401)
    later = time.time() + 121
    monkeypatch.setattr(time, "time", lambda: later)
    assert (await site.redeem(late))["error"] == "invalid_grant"


async def test_a_client_that_got_a_secret_has_to_send_it(site):
    secret = (await site.register(token_endpoint_auth_method=None))["client_secret"]
    code = (await site.answer())["code"]
    for wrong in None, "wröng":
        assert (await site.redeem(code, client_secret=wrong))["status"] == 401
    basic = {"Authorization": "Basic " + base64.b64encode(f"{site.client}:{secret}".encode()).decode()}
    tokens = await site.redeem(code, auth=basic, client_id=None)
    assert [(await site.refresh(tokens, client_secret=sent))["status"] for sent in ("", secret)] == [401, 200]


async def test_only_this_servers_access_tokens_are_admitted(site, new_site, tmp_path):
    code = (await site.answer())["code"]
    assert await status(site.url, code) == 401
    tokens = await site.redeem(code)
    twin = await new_site(site.vendor, store=site.proxy.vault.records.path)
    foreign = (await twin.log_in())["access_token"]
    for token in (
        foreign,
        tokens["refresh_token"],
        site.vendor.access_tokens[0],
        tokens["access_token"][:-9],
        "....",
        "é",
    ):
        assert await status(site.url, token) == 401
    assert (await site.refresh({"refresh_token": tokens["access_token"]}))["error"] == "invalid_grant"
    assert await status(f"{site.url}?access_token={tokens['access_token']}", None) == 401


@pytest.mark.parametrize(
    "claims",
    [
        {"aud": "another-app"},
        {"azp": "another-app"},
        {"nonce": "old"},
        {"nonce": None},
        {"iss": "x"},
        {"exp": 1},
        {"sub": "eve"},
    ],
)
async def test_an_id_token_from_elsewhere_logs_nobody_in(site, claims):
    site.vendor.id_token = claims
    assert (await site.answer())["error"] == "access_denied"


async def test_an_id_token_with_a_foreign_signature_logs_nobody_in(site, monkeypatch):
    key = jwk.RSAKey.generate_key(2048)
    monkeypatch.setattr("tests.oauth.vendors.signed", lambda claims: signed(claims, key))
    assert (await site.answer())["error"] == "access_denied"


async def test_a_code_from_another_issuer_is_not_redeemed(site):
    site.vendor.back = {"iss": "https://other.example"}
    assert "code" not in await site.answer() and site.vendor.grants == []


@pytest.mark.parametrize(
    "body",
    ["[]", "{cut", '{"redirect_uris": "x"}', '{"token_endpoint_auth_method": {}}', " " * 70000 + "{}"],
    ids=range(5),
)
async def test_a_registration_that_makes_no_sense_gets_an_oauth_error(site, body):
    answer = await site.post("register", data=body, headers={"Content-Type": "application/json"})
    assert answer["status"] == 400 and answer["error"].startswith("invalid_")


async def test_web_clients_can_read_the_metadata(site):
    async with aiohttp.ClientSession(headers={"Origin": "https://app.example"}) as http:
        response = await http.get(f"{site.base}/.well-known/oauth-authorization-server")
        metadata = await response.json()
    assert response.headers["Access-Control-Allow-Origin"] == "*"
    assert (metadata["issuer"], metadata["code_challenge_methods_supported"]) == (site.base, ["S256"])
    assert metadata["authorization_response_iss_parameter_supported"] is True


@pytest.fixture
async def documents(https):
    """An HTTPS site on loopback that serves a client's metadata document."""

    class Documents:
        asked, changes, response = 0, {}, None

        async def __call__(self, request):
            self.asked += 1
            document = {
                "client_id": self.url,
                "client_name": "Described",
                "redirect_uris": [BACK, "http://127.0.0.1/callback"],
            }
            return self.response or web.json_response(document | self.changes)

    served = Documents()
    served.url = f"{await https(served, '127.0.0.1')}/client.json"
    return served


async def test_a_client_logs_in_with_its_metadata_document(site, documents):
    auth = OAuth(browser=approve, client_metadata_url=documents.url, store=MemoryTokenStore())
    async with Client.http(site.url, auth=auth) as client:
        assert (await client.call_tool("whoami")).text == "ada"
    assert (await auth.store.get(site.url))["client"]["client_id"] == documents.url
    assert "given by <strong>127.0.0.1" in (await Browser().open(site.page(client_id=documents.url))).page
    assert (await Browser().open(site.page(client_id=documents.url, redirect_uri=BACK + "2"))).status == 400
    assert documents.asked == 1


async def test_an_unfit_metadata_document_is_refused(site, documents):
    async def opens(client_id=documents.url):
        return (await Browser().open(site.page(client_id=client_id))).status == 200

    for url in (
        documents.url.replace("https", "http"),
        documents.url.removesuffix("client.json"),
        documents.url + "/../x",
    ):
        assert not await opens(url)
    assert documents.asked == 0
    for changes in (
        {"client_id": documents.url + "2"},
        {"client_name": None},
        {"redirect_uris": None},
        {"client_secret": "shared"},
        {"token_endpoint_auth_method": "private_key_jwt"},
        {"padding": "x" * 70000},
    ):
        documents.changes = changes
        assert not await opens(), changes
    documents.changes = {}
    for response in web.Response(text="<html>"), web.Response(status=302, headers={"Location": "/moved"}):
        documents.response = response
        assert not await opens()
    documents.response = None
    assert await opens() and documents.asked == 9


async def test_a_public_server_fetches_no_document_from_its_own_machine(new_site, documents):
    site = await new_site(base_url="https://mcp.example")
    site.client = documents.url
    response = await Browser().open(site.page(resource=None))
    assert (response.status, documents.asked) == (400, 0)
