"""Whom the login proxy admits, with which scopes, and what does and does not end their login."""

import pytest
from aiohttp import web

from aifei.mcp import OAuth, OAuthError, User
from tests.oauth.issuer import browse
from tests.oauth.site import Browser
from tests.oauth.test_login import call
from tests.oauth.vendors import OTHER_TENANT, TENANT, Entra, GitHub, OpenId
from tests.support import free_port

TROUBLES = [
    (404, {"message": "no route matched"}),
    (403, {"__type": "ForbiddenException", "message": "blocked"}),
    (401, {"error": "access_denied", "error_description": "Unauthorized"}),
]


async def is_admitted(site):
    await site.register()
    return "code" in await site.answer()


@pytest.mark.parametrize(
    ("claims", "rule", "admitted"),
    [
        ({}, f"org:{TENANT}", True),
        ({"idp": f"https://sts.windows.net/{TENANT}/"}, f"org:{TENANT}", True),
        ({"idp": f"https://sts.windows.net/{OTHER_TENANT}/"}, f"org:{TENANT}", False),
        ({"idp": "live.com"}, f"org:{TENANT}", False),
        ({"idp": "live.com"}, "group:Admin", True),
        ({"idp": "live.com", "acct": 0}, f"org:{TENANT}", True),
        ({"acct": 1}, f"org:{TENANT}", False),
        ({"xms_edov": "1"}, "domain:acme.example", True),
        ({"xms_edov": "0"}, "domain:acme.example", False),
    ],
)
async def test_entras_guests_and_addresses(new_site, claims, rule, admitted):
    site = await new_site(Entra, allow=[rule])
    site.vendor.person |= claims
    assert await is_admitted(site) == admitted


@pytest.mark.parametrize(
    ("role", "admitted"), [("member", True), ("admin", True), ("billing_manager", False), ("other", False)]
)
async def test_a_billing_manager_is_no_member(new_site, role, admitted):
    site = await new_site(GitHub, allow=["org:acme"])
    site.vendor.lists["/user/memberships/orgs"] = [{"state": "active", "role": role, "organization": {"login": "acme"}}]
    assert await is_admitted(site) == admitted


async def test_a_member_of_a_child_team_is_in_all_teams_above_it(new_site):
    site = await new_site(GitHub, allow={f"group:acme/{team}": [team] for team in ("oncall", "ops", "staff", "sales")})
    site.vendor.lists["/user/teams"] = [
        {"slug": "oncall", "parent": {"slug": "ops"}, "organization": {"login": "acme"}}
    ]
    parents, usual = {"ops": {"slug": "staff"}, "staff": None}, site.vendor.api
    site.vendor.api = lambda request: (
        web.json_response({"parent": parents[request.url.name]}) if "/acme/teams/" in request.path else usual(request)
    )
    assert (await site.log_in())["scope"] == "oncall ops staff"


async def test_a_token_never_has_a_scope_that_the_page_did_not_show(new_site, caplog):
    site = await new_site(scopes=["read"], allow=lambda account: User(account.id, ["read", "write"]))
    tokens = await site.log_in()
    assert "write" not in (await Browser().open(site.page())).page
    assert tokens["scope"] == "read" and "['write']" in caplog.text
    await site.start(scopes=["read", "write"])
    assert (await site.refresh(tokens))["scope"] == "read"
    assert (await site.log_in())["scope"] == "read write"


@pytest.mark.parametrize(
    ("kind", "endpoint", "troubles"),
    [(OpenId, "token", TROUBLES), (OpenId, "api", TROUBLES[:2]), (GitHub, "api", TROUBLES[:2])],
)
async def test_what_stands_before_the_provider_ends_no_login(new_site, kind, endpoint, troubles):
    site = await new_site(kind)
    site.vendor.id_token = {"email_verified": None}
    tokens, usual = await site.log_in(), getattr(site.vendor, endpoint)
    for status, body in troubles:
        setattr(site.vendor, endpoint, lambda *_, body=body, status=status: web.json_response(body, status=status))
        assert (await site.refresh(tokens))["status"] == 503
    setattr(site.vendor, endpoint, usual)
    assert await site.status(await site.refresh(tokens)) == 200


@pytest.mark.parametrize("groups_in_userinfo", [False, True])
async def test_a_refresh_needs_no_id_token_and_userinfo_still_counts(new_site, groups_in_userinfo):
    site = await new_site(allow=["group:dev"])
    site.vendor.id_token = {"groups": ["dev"]}
    if not groups_in_userinfo:
        del site.vendor.person["groups"]
    tokens = await site.log_in()
    for token, asked in site.vendor.refresh_tokens.items():  # Without the scope openid, it sends no ID token.
        site.vendor.refresh_tokens[token] = {**asked, "scope": "offline_access"}
    tokens = await site.refresh(await site.refresh(tokens))
    site.vendor.person.pop("groups", None)
    assert (await site.refresh(tokens))["status"] == (400 if groups_in_userinfo else 200)


async def test_a_client_with_a_mistyped_secret_keeps_its_login(protect, issuer):
    url, issuer.lifetime = await protect(), 0.001
    issuer.clients["app"] = {"client_secret": "hush", "redirect_uris": [back := f"http://127.0.0.1:{free_port()}/back"]}
    options = {"client_id": "app", "issuer": issuer.url, "redirect_uri": back}
    await OAuth(client_secret="hush", **options).login(url, browser=browse)
    with pytest.raises(OAuthError, match="invalid_client"):
        await call(url, OAuth(client_secret="typo", **options))
    issuer.lifetime = 3600
    assert await call(url, OAuth(client_secret="hush", **options)) == "ada"
