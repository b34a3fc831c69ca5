"""A rule that is taken out of `allow` ends the access that it gave, without waiting for a refresh."""

from aifei.mcp import Client, Context
from tests.oauth.site import Browser

DOMAIN, PERSON = "domain:acme.example", "user:ada@acme.example"


async def test_a_token_ends_with_the_last_rule_that_admitted_its_person(new_site):
    site = await new_site(allow=[DOMAIN, PERSON])
    tokens = await site.log_in()
    await site.start(allow=[PERSON, "user:bob@acme.example"])
    assert await site.status(tokens) == 200
    await site.start(allow=["user:bob@acme.example"])
    assert await site.status(tokens) == 401


async def test_a_refresh_finds_a_rule_that_has_taken_the_place_of_the_old_one(new_site):
    site = await new_site(allow=[DOMAIN])
    tokens = await site.log_in()
    await site.start(allow=[PERSON])
    assert await site.status(tokens) == 401
    assert await site.status(await site.refresh(tokens)) == 200


async def test_a_token_loses_the_scopes_that_its_rules_have_lost(new_site):
    async def scopes():
        site.server.tool(my_scopes)
        headers = {"Authorization": f"Bearer {tokens['access_token']}"}
        async with Client.http(site.url, headers=headers) as client:
            return (await client.call_tool("my_scopes")).text

    def my_scopes(ctx: Context) -> str:
        return " ".join(sorted(ctx.user.scopes))

    site = await new_site(allow={DOMAIN: ["read"], PERSON: ["pay"]})
    tokens = await site.log_in()
    assert await scopes() == "pay read"
    await site.start(allow={DOMAIN: ["read", "fire"]})
    assert await scopes() == "read"


async def test_a_browser_that_is_signed_in_loses_what_its_rules_have_lost(new_site):
    site, browser = await new_site(allow={DOMAIN: [], PERSON: ["aifei:admin"]}), Browser()
    assert (await browser.open(f"{site.base}/admin")).status == 200
    await site.start(allow=[DOMAIN])
    assert (await browser.open(f"{site.base}/admin")).status == 403
    assert (await browser.open(f"{site.base}/account")).status == 200
    await site.start(allow=["user:bob@acme.example"])
    assert "is not allowed" in (await browser.open(f"{site.base}/account")).page
