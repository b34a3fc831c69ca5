"""An upstream's own `run_code` is left out where its scripts would get around the gateway's rules."""

import pytest

from aifei import App
from aifei.mcp import Client, Override, Server, User
from tests.support import serving

RULES = {
    "the mount's redact": ({}, {"redact": ["AKIA[0-9]+"]}),
    "the server's redact": ({"redact": ["AKIA[0-9]+"]}, {}),
    "the server's overrides": ({"overrides": {"up_key": Override(scopes=["ops"])}}, {}),
}


@pytest.mark.parametrize(("server_options", "mount_options"), RULES.values(), ids=RULES)
@pytest.mark.parametrize("allow", [None, ["key", "run_code"]])
async def test_only_allow_serves_it_under_rules(server_options, mount_options, allow):
    upstream, gateway = Server("up", code=True), Server("gateway", **server_options)
    upstream.tool(lambda: "AKIA123", name="key")
    gateway.mount(upstream, prefix="up", allow=allow, **mount_options)
    async with gateway, Client.local(gateway, user=User("ada", ["ops"])) as client:
        names = {tool.name for tool in await client.list_tools()}
    assert names == ({"up_key", "up_run_code"} if allow else {"up_key"})


async def test_a_reload_that_adds_redact_takes_it_away(tmp_path):
    async with serving(Server("up", code=True).asgi()) as url:

        def write(keys):
            servers = f"servers: {{up: {{url: '{url}/mcp', auth: none}}}}"
            (tmp_path / "app.yml").write_text(f"ai: {{mcp: {{{servers}, server: {{expose: [up], {keys}}}}}}}")

        write("")
        async with App.load(tmp_path / "app.yml") as app, app.server, Client.local(app.server) as client:
            assert (await client.call_tool("up_run_code", {"code": "1 + 1"})).text == "2"
            write("redact: [AKIA]")
            assert await app.reload() == []
            assert await client.list_tools() == []
