"""Issuers as they really are. A link names the public report that a case comes from."""

import time
from urllib.parse import urlencode

import pytest
from aiohttp import web
from joserfc import jwk

from aifei.mcp import Client, ClientCredentials, FileTokenStore, JwtAuth, LoginRequired, OAuth, OAuthError
from tests.oauth.conftest import notes_server
from tests.oauth.issuer import answering, browse
from tests.oauth.test_login import METADATA, call, log_in_briefly
from tests.oauth.test_protected_server import bearer, status
from tests.oauth.test_protected_server import call as post_call
from tests.oauth.vendors import KEY, OTHER_TENANT, TENANT, Entra, signed
from tests.support import free_port, serving


@pytest.fixture
def guard(stack):
    """Start our server behind the JwtAuth that a function makes for its URL."""

    async def start(make):
        url = f"http://127.0.0.1:{(port := free_port())}/mcp"
        await stack.enter_async_context(serving(notes_server(make(url)).asgi(), port))
        return url

    return start


@pytest.fixture
async def entra(vendor):
    return await vendor(Entra)


def behind(entra, **options):
    return lambda url: JwtAuth(entra.issuer, entra.api_id, resource=url, provider="entra", **options)


@pytest.mark.parametrize("tenant", [TENANT, "acme.onmicrosoft.example", "organizations"])
async def test_a_login_at_entra_refreshes_and_steps_up(entra, guard, tenant):
    entra.tenant, entra.lifetime = tenant, 0.001
    url = await guard(behind(entra, scopes_supported=["read"], tenants=[TENANT] if tenant == "organizations" else ()))
    with pytest.raises(OAuthError, match='set provider="entra"'):
        await call(url, OAuth(client_id="public", browser=browse))
    with pytest.raises(LoginRequired, match="--client-id public --provider entra"):
        await call(url, OAuth(client_id="public", provider="entra"))
    await OAuth(client_id="public", provider="entra").login(url, browser=browse)
    entra.lifetime = 3600
    # The stored login knows its provider. https://github.com/modelcontextprotocol/typescript-sdk/issues/2718
    assert await call(url, OAuth()) == (f"{TENANT}:HKZp" if tenant == "organizations" else "HKZp")
    assert entra.grants == ["authorization_code", "refresh_token"]
    # A bare scope would be taken for one of Graph. https://github.com/anthropics/claude-code/issues/89438
    assert await call(url, OAuth(client_id="public", browser=browse), "erase") == "erased"
    assert entra.logins[-1]["scope"] == f"api://{entra.api_id}/read api://{entra.api_id}/write offline_access"


async def test_a_refused_resource_parameter_names_the_setting(url, issuer):
    issuer.redirect = {"error": "invalid_target"}
    with pytest.raises(OAuthError, match='provider="entra"'):
        await OAuth().login(url, browser=browse)


async def test_entras_tokens(entra, guard):
    url = await guard(behind(entra, required_scopes=["Admin"], implies={"Admin": ["write"]}))
    assert f'scope="api://{entra.api_id}/.default"' in (await post_call(url, None)).headers["WWW-Authenticate"]
    version_1 = entra.issue(iss=f"https://sts.windows.net/{TENANT}/", aud=f"api://{entra.api_id}")
    for token in entra.issue(), entra.issue(scp="read"), version_1:
        async with Client.http(url, headers=bearer(token)) as client:
            assert (await client.call_tool("erase")).text == "erased"
    assert await status(url, entra.issue(roles=None)) == 403
    for claims in (
        {"iss": f"{entra.url}/{OTHER_TENANT}/v2.0", "tid": OTHER_TENANT},
        {"iss": f"https://sts.windows.net/{OTHER_TENANT}/", "tid": OTHER_TENANT},
        {"iss": f"https://sts.windows.net/{OTHER_TENANT}/"},
        {"aud": "00000003-0000-0000-c000-000000000000"},
        {"nonce": "of an ID token", "azp": None},
    ):
        assert await status(url, entra.issue(**claims)) == 401, claims


async def test_an_entra_token_needs_a_scope_or_a_role(entra, guard):
    url = await guard(behind(entra))
    tokens = entra.issue(), entra.issue(roles=None, scp="read"), entra.issue(roles=None), entra.issue(roles=[], scp="")
    assert [await status(url, token) for token in tokens] == [200, 200, 403, 403]


@pytest.mark.parametrize(
    ("host", "empty"), [("login.microsoftonline.com", 403), ("login.microsoftonline.com.example", 200)]
)
async def test_that_holds_for_entras_issuer_even_if_the_provider_is_not_named(issuer, guard, host, empty):
    name = f"https://{host}/{TENANT}/v2.0"  # With `jwks_url`, nothing is fetched from there.
    url = await guard(lambda url: JwtAuth(name, url, jwks_url=f"{issuer.url}/keys"))
    tokens = (issuer.token(url, iss=name, **claims) for claims in ({"roles": ["Admin"]}, {"scp": "read"}, {}))
    assert [await status(url, token) for token in tokens] == [200, 200, empty]


async def test_roles_grant_nothing_at_another_issuer(url, issuer):
    assert (await post_call(url, issuer.token(url, roles=["write"]), "erase")).status == 403


async def test_a_shared_entra_issuer_admits_only_the_named_tenants(entra, guard):
    entra.tenant = "common"
    with pytest.raises(ValueError, match="tenants"):
        behind(entra)("https://server.example")
    other = {"iss": f"{entra.url}/{OTHER_TENANT}/v2.0", "tid": OTHER_TENANT}
    tokens = (
        entra.issue(),
        entra.issue(**other),
        entra.issue(tid=OTHER_TENANT),
        entra.issue(iss=f"{entra.url}/{{tenantid}}/v2.0"),
    )
    for tenants, statuses in ([TENANT], [200, 401, 401, 401]), (["*"], [200, 200, 401, 401]):
        url = await guard(behind(entra, tenants=tenants))
        assert [await status(url, token) for token in tokens] == statuses
    entra.about_key = lambda: {"issuer": other["iss"]}
    url = await guard(behind(entra, tenants=["*"]))
    assert [await status(url, token) for token in tokens[:2]] == [401, 200]


def test_a_service_at_entra_has_to_name_its_api():
    with pytest.raises(ValueError, match=r"\.default"):
        ClientCredentials("robot", "hush", issuer="https://login.example/t/v2.0", provider="entra")


async def test_cognitos_tokens(protect, issuer, guard):
    url = await guard(lambda url: JwtAuth(issuer.url, "app", resource=url, provider="cognito"))
    access = {"client_id": "app", "token_use": "access"}
    assert [await status(url, issuer.token(audience, **access)) for audience in (None, url)] == [200, 200]
    for token in (
        issuer.token("app", token_use="id"),
        issuer.token(None, **access | {"client_id": "another"}),
        issuer.token("https://another.example", **access),
    ):
        assert await status(url, token) == 401
    assert "provider='cognito'" in await (await post_call(await protect(), issuer.token(None, **access))).text()


async def test_an_issuer_that_hides_pkce_needs_its_provider_named(url, issuer):
    issuer.metadata = {"code_challenge_methods_supported": None}
    with pytest.raises(OAuthError, match='provider="cognito"'):
        await call(url, OAuth(browser=browse))
    assert await call(url, OAuth(browser=browse, provider="cognito")) == "ada"


@pytest.mark.parametrize(("configured", "own"), [("/", ""), ("", "/")])
async def test_a_final_slash_on_the_issuer_is_no_difference(issuer, guard, configured, own):
    # https://github.com/auth0/node-jwks-rsa/issues/104
    url = await guard(lambda url: JwtAuth(issuer.url + configured, url))
    issuer.metadata, issuer.redirect = {"issuer": issuer.url + own}, {"iss": issuer.url + own}
    await log_in_briefly(url, issuer)
    assert await call(url, OAuth()) == "ada"
    assert await status(url, issuer.token(url + "/", iss=issuer.url + own)) == 200


@pytest.mark.parametrize(
    ("code", "body"),
    [
        (400, {"error": "invalid_request"}),  # https://github.com/metabase/metabase/issues/80389
        (400, {"error_code": "refresh_token_not_found", "msg": "No"}),  # https://github.com/supabase/auth/issues/2829
        (200, {"ok": False, "error": "invalid_refresh_token"}),  # https://github.com/different-ai/openwork/pull/3569
        (401, {"error": "invalid_client"}),  # The issuer has dropped our registration.
        (500, {"error": "invalid_grant"}),
    ],
)
async def test_the_issuers_verdict_on_a_refresh_leads_to_a_new_login(url, issuer, code, body):
    await log_in_briefly(url, issuer)
    issuer.broken["/token"] = lambda: web.json_response(body, status=code)
    with pytest.raises(LoginRequired):
        await call(url, OAuth())
    issuer.broken.clear()
    assert await call(url, OAuth(browser=browse)) == "ada"


@pytest.mark.parametrize(
    ("code", "body"),
    [
        (429, '{"error": "too_many"}'),  # https://github.com/bayesimpact/bayes-platform/pull/710
        (408, ""),
        (404, '{"message": "no route matched"}'),
        (403, '{"error": "access_denied"}'),
        (400, '{"error": "Bad Request"}'),
        (401, ""),
        (400, '{"error": "temporarily_unavailable"}'),
        (500, '{"error": "unknown"}'),
        (403, "<html>Blocked by the firewall"),
        (200, "<html>Sign in to the hotel's network"),
    ],
)
async def test_an_outage_leads_to_no_new_login(url, issuer, code, body):
    await log_in_briefly(url, issuer)
    issuer.broken["/token"] = lambda: web.Response(text=body, status=code)
    with pytest.raises(OAuthError, match="gave no token"):
        await call(url, OAuth(browser=lambda page: pytest.fail("A person was asked.")))
    issuer.broken.clear()
    assert await call(url, OAuth()) == "ada"


@pytest.mark.parametrize(
    "odd",
    [
        {"token_type": "user"},  # https://github.com/different-ai/openwork/pull/3569
        {"expires_in": "5250"},  # https://github.com/LibreChat-AI/librechat.ai/issues/420
        {"expires_in": "3600abc"},  # https://github.com/QwenLM/qwen-code/issues/5355
        {"expires_in": {}, "token_type": 1, "refresh_token": False, "scope": ["read"]},
    ],
)
async def test_one_odd_member_does_not_spoil_a_token_response(url, issuer, odd):
    issuer.answer = odd
    assert await call(url, OAuth(browser=browse)) == "ada"
    expires = (await FileTokenStore().get(url))["expires_at"]
    assert odd.get("expires_in") != "5250" or expires == pytest.approx(time.time() + 5250, abs=60)


@pytest.mark.parametrize("shape", ["form", "nested", "marked"])
async def test_a_token_response_in_another_shape(url, issuer, shape):
    tokens = {"access_token": issuer.token(url), "token_type": "bearer"}
    issuer.broken["/token"] = {
        "form": lambda: web.Response(text=urlencode(tokens), content_type="application/x-www-form-urlencoded"),
        # https://github.com/redhat-data-and-ai/template-agent/issues/265
        "nested": lambda: web.json_response({"ok": True, "authed_user": tokens}),
        "marked": lambda: web.Response(text="\ufeff" + web.json_response(tokens).text),
    }[shape]
    assert await call(url, OAuth(browser=browse)) == "ada"


async def test_one_odd_member_does_not_spoil_metadata(url, issuer):
    issuer.metadata = {"code_challenge_methods_supported": "S256", "scopes_supported": [None, "offline_access"]}
    issuer.metadata |= {"client_id_metadata_document_supported": "maybe", "userinfo_endpoint": []}
    assert await call(url, OAuth(browser=browse)) == "ada"
    assert (issuer.logins[0]["scope"], issuer.logins[0]["prompt"]) == ("read offline_access", "consent")
    assert [client["scope"] for client in issuer.clients.values()] == ["read offline_access"]


async def test_one_odd_key_does_not_spoil_a_key_set(url, issuer):
    # https://github.com/PrefectHQ/fastmcp/issues/4515
    shared, good = jwk.OctKey.generate_key(256, {"kid": "one"}), KEY.as_dict(private=False)
    odd = [None, "key", {"kty": "AKP"}, {"kty": "RSA", "n": 5}, {"kty": "EC", "crv": "P-1", "x": "A"}, shared.as_dict()]
    twin = issuer.keys[0].as_dict(private=False) | {"kid": "one"}
    sloppy = good | {"n": good["n"] + "==", "x5c": "not a list", "key_ops": "verify", "x5u": "", "use": None}
    issuer.broken["/keys"] = lambda: web.json_response({"keys": [*odd, twin, sloppy]})
    assert await status(url, signed({"iss": issuer.url, "aud": url, "sub": 7, "exp": time.time() + 60})) == 200
    assert await status(url, issuer.token(url, header={"alg": "ES256"})) == 200
    assert await status(url, issuer.token(url, shared, {"alg": "HS256", "kid": "one"})) == 401


async def test_a_registration_that_may_name_no_scopes_is_made_without(url, issuer, stack):
    # https://github.com/Agent-Hellboy/mcp-server-fuzzer/pull/169
    async def register(request):
        asked = await request.json()
        if "scope" in asked or "refresh_token" in asked["grant_types"]:
            return web.json_response({"error": "insufficient_scope"}, status=403)
        return await issuer(request)

    endpoint = f"{await stack.enter_async_context(answering(register))}/register"
    issuer.metadata = {"registration_endpoint": endpoint, "grant_types_supported": ["authorization_code"]}
    assert await call(url, OAuth(browser=browse), "erase") == "erased"
    assert len(issuer.clients) == 1


@pytest.mark.parametrize("code", [200, 401, 500])
async def test_metadata_is_found_past_an_address_that_misbehaves(url, issuer, code):
    # https://github.com/outline/outline/issues/11572 and https://github.com/iOfficeAI/AionCore/pull/988
    issuer.broken[METADATA] = lambda: web.Response(text="<html>", status=code)
    issuer.broken["/.well-known/openid-configuration"] = lambda: web.json_response(issuer.describe())
    assert await call(url, OAuth(browser=browse)) == "ada"


@pytest.mark.parametrize("named", ["/.well-known/oauth-protected-resource", "/gone"])
async def test_sloppy_resource_metadata(issuer, named):
    async def server(request):
        if request.path == "/.well-known/oauth-protected-resource":
            names = ["https://another.example", f"{origin}/mcp"]
            return web.json_response({"resource": names, "authorization_servers": [origin + "/none", issuer.url]})
        return web.Response(status=401, headers={"WWW-Authenticate": f'Bearer resource_metadata="{named}"'})

    async with answering(server) as origin:
        await OAuth().login(f"{origin}/mcp", browser=browse)
    assert issuer.logins[0]["resource"] == f"{origin}/mcp"


async def test_logout_revokes_both_tokens(url, issuer):
    await OAuth().login(url, browser=browse)
    record = await FileTokenStore().get(url)
    assert await OAuth().logout(url)
    assert issuer.revoked == [record["refresh_token"], record["access_token"]]


async def test_logout_forgets_and_warns_when_the_issuer_is_down(url, issuer, caplog):
    await OAuth().login(url, browser=browse)
    issuer.broken["/revoke"] = lambda: web.Response(status=503)
    assert await OAuth().logout(url)
    assert await FileTokenStore().get(url) is None and "not revoked" in caplog.text


async def test_an_identity_outlasts_a_refresh_but_not_another_login(url, issuer):
    auth = OAuth()
    issuer.lifetime = 0.001
    await auth.login(url, browser=browse)
    first, before = auth.identity(url), await auth.headers(url)
    issuer.lifetime = 3600
    assert await auth.headers(url) != before and auth.identity(url) == first
    async with Client.http(url, auth=auth, protocol="2025-11-25") as client:
        assert (await client.call_tool("whoami")).text == "ada"
        issuer.user = "eve"
        await auth.login(url, browser=browse)
        assert auth.identity(url) != first
        assert (await client.call_tool("whoami")).text == "eve"
