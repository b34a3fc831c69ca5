"""A reload that fails changes only what is sure to take access away."""

import json
import sys
from pathlib import Path

import pytest

from aifei import App, ConfigError
from aifei.app.narrowing_guards import narrowed_guard
from aifei.app.registry import route_of
from aifei.mcp import Client
from tests.app.test_revoking import assert_refused
from tests.app.test_rights import folder  # noqa: F401
from tests.app.test_team import connect, failure, names
from tests.support import serving

UPSTREAM = """
import asyncio
from aifei.mcp import Server

server = Server("up")
server.resource("doc://plan")(lambda: "plan")

@server.tool
def echo(text: str = "", owner: str = "") -> str:
    return f"ran {text} {owner}".strip()

@server.tool
async def wait() -> None:
    await asyncio.Event().wait()

server.run()
"""
HOOKS = """
from aifei.mcp import Context

def cy(request):
    return request.headers.get("authorization") == "Bearer own" and "cy"

def anyone(request):
    return "anyone"

def whoami(ctx: Context) -> str:
    return ctx.user.id
"""


def write(entry=None, *, is_broken=False, **server):
    Path("up.py").write_text(UPSTREAM)
    Path("failed_hooks.py").write_text(HOOKS)
    Path("more.json").write_text("{" if is_broken else '{"mcpServers": {}}')
    servers = {} if entry is None else {"up": {"command": [sys.executable, "up.py"], **entry}}
    mcp = {"include": ["more.json"], "servers": servers, "server": {"expose": list(servers), **server}}
    Path("app.yml").write_text(json.dumps({"ai": {"mcp": mcp}}))


async def fail_reload(app, entry=None, **server):
    """Reload twice, as `--reload` does. The second time changes nothing."""
    write(entry, is_broken=True, **server)
    served = []
    for _ in range(2):
        with pytest.raises(ConfigError, match=r"more\.json"):
            await app.reload()
        served.append(route_of(app).gateway.served)
    assert served[0] is served[1]


def echo(**options):
    return {"tools": {"echo": options}}


def only(*texts):
    return echo(require={"text": {"enum": list(texts)}})


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"allow": ["tag:safe", "wait"]}, {"allow": ["tag:safe", "wait"], "tags": ["safe"]}),
        ({"allow": ["tag:safe", "wait"]}, {"allow": ["tag:safe", "wait"]} | echo(tags=["safe"])),
        (
            {"allow": ["hint:read-only", "wait"]},
            {"allow": ["hint:read-only", "wait"]} | echo(annotations={"readOnlyHint": True}),
        ),
        ({"allow": ["w*"]}, {"allow": ["w*"]} | echo(name="write")),
        ({"allow": ["u*", "wait"]}, {"allow": ["up_echo", "wait"]}),
        ({"allow": ["*", "wait"], "tools": {"say": {"scopes": ["ops"]}}}, echo(maxConcurrency=5)),
    ],
)
async def test_no_tool_is_gained(before, after):
    write(before)
    async with App.load() as app, Client.local(app.server, user="bob") as bob:
        await app.server.wait_for_upstreams()
        assert await names(bob) == {"up_wait"}
        await fail_reload(app, after)
        assert await names(bob) == {"up_wait"}


async def test_no_resource_is_gained_and_two_patterns_both_hold():
    write({"allow": ["*"]})
    async with App.load() as app, Client.local(app.server, user="bob") as bob:
        await app.server.wait_for_upstreams()
        await fail_reload(app, {"allow": ["e*", "resource:doc://plan"]})
        assert (await names(bob), await bob.list_resources()) == ({"up_echo"}, [])


async def test_old_and_new_requirements_both_hold_and_a_fixed_value_stays():
    write({"tools": {"ech?": {"fixed": {"owner": "acme"}}} | only("a", "b")["tools"]})
    async with App.load() as app, Client.local(app.server, user="bob") as bob:
        await fail_reload(app, only("b", "c"), overrides={"up_echo": {"fixed": {"owner": "other"}}})
        for text in "ac":
            assert "(require)" in await failure(bob, "up_echo", {"text": text})
        assert (await bob.call_tool("up_echo", {"text": "b"})).text == "ran b acme"


async def test_a_first_requirement_and_a_first_fixed_value_hold_at_once():
    write({})
    async with App.load() as app, Client.local(app.server, user="bob") as bob:
        await fail_reload(app, only("b"), overrides={"up_echo": {"fixed": {"owner": "acme"}}})
        assert "(require)" in await failure(bob, "up_echo", {"text": "a"})
        assert (await bob.call_tool("up_echo", {"text": "b"})).text == "ran b acme"


@pytest.mark.parametrize(("before", "after"), [("1/day", "9/day"), ("1/day", "1/second"), ("9/day", "1/day")])
async def test_a_rate_only_falls(before, after):
    write({}, rateLimit=before)
    async with App.load() as app, Client.local(app.server, user="bob") as bob:
        await fail_reload(app, {}, rateLimit=after)
        assert (await bob.call_tool("up_echo")).text == "ran"
        assert "1/day" in await failure(bob, "up_echo")


async def test_no_other_option_changes():
    write({}, timeout=0.1, maxResult=200, audit="audit.jsonl")
    async with App.load() as app, Client.local(app.server, user="bob") as bob:
        await app.server.wait_for_upstreams()
        before = route_of(app).gateway.served
        longer = {"tools": {"wait": {"timeout": 900}}}
        await fail_reload(app, longer, timeout=900, maxResult=9000, audit=False, showErrors=True, metrics=True)
        assert route_of(app).gateway.served is before
        assert "(timeout)" in await failure(bob, "up_wait")


async def test_no_way_in_and_no_token_is_gained():
    own = {"functions": ["failed_hooks.py:whoami"]}
    write(auth={"function": "failed_hooks.py:cy", "users": {"ada": "a", "bob": "b"}}, **own)
    async with App.load() as app, serving(app.asgi()) as url:

        async def whoami(token):
            async with connect(url, token) as client:
                return (await client.call_tool("whoami")).text

        await fail_reload(app, auth={"function": "failed_hooks.py:anyone", "users": {"ada": "a", "bob": "new"}}, **own)
        for token in ("stranger", "b", "new"):
            await assert_refused(url, token)
        assert (await whoami("own"), await whoami("a")) == ("cy", "token:ada")

        await fail_reload(app, auth={"users": {"ada": "a"}}, **own)
        await assert_refused(url, "own")
        assert await whoami("a") == "token:ada"  # A bare id could be another person's.


async def test_a_replaced_token_ends_at_once_and_the_new_one_waits():
    write({}, auth={"token": "old"})
    async with App.load() as app, serving(app.asgi()) as url:
        await fail_reload(app, {}, auth={"token": "new"})
        await assert_refused(url, "old")
        await assert_refused(url, "new")
        write({}, auth={"token": "new"})
        await app.reload()
        async with connect(url, "new") as client:
            assert (await client.call_tool("up_echo")).text == "ran"


ISSUER = {"issuer": "https://id.example", "audience": "https://mcp.example/mcp"}
LOGIN = {"provider": "github", "clientId": "id", "clientSecret": "made-up", "baseUrl": "https://mcp.example"}


def narrowed(before, after):
    guards = []
    for auth in (before, after):
        write(auth=auth)
        guards.append(App.load().config.mcp.server.auth)
    return narrowed_guard(*guards)


def test_an_issuers_settings_only_narrow():
    before = ISSUER | {"groups": {"hr": ["read", "pay"]}, "requiredScopes": ["mcp"]}
    after = {"issuer": "https://other.example", "audience": "other", "jwksUrl": "https://other.example/keys"}
    after |= {"leeway": 9000, "groups": {"hr": ["read", "fire"], "all": ["pay"]}, "requiredScopes": ["staff"]}
    expected = ISSUER | {"groups": {"hr": ["read"]}, "required_scopes": ["mcp", "staff"]}
    assert narrowed(before, after | {"users": {"eve": "e"}}).given() == expected


@pytest.mark.parametrize(
    ("before", "after", "left"),
    [
        (["org:acme", "user:bob"], ["org:acme", "user:eve"], {"org:acme": []}),
        ({"org:acme": ["read", "pay"]}, {"org:acme": ["read", "fire"]}, {"org:acme": ["read"]}),
    ],
)
async def test_a_logins_rules_only_narrow(before, after, left):
    write({}, auth={"login": LOGIN | {"allow": before}})
    async with App.load() as app:
        guard = app.server.deployment["authorize"]
        await fail_reload(app, {}, auth={"login": LOGIN | {"allow": after, "scopes": ["admin"], "tokenTtl": 9000}})
        assert app.server.deployment["authorize"] is not guard
        login = route_of(app).gateway.served.entry.auth.login
        assert (login.allow, login.scopes, login.token_ttl) == (left, None, None)


def test_a_login_whose_rules_are_all_gone_is_closed():
    before, after = ({"login": LOGIN | {"allow": [rule]}} for rule in ("user:bob", "user:eve"))
    assert narrowed(before, after).ways == []
