"""`app.yml` has every setting that Python has, and each one takes effect."""

import inspect
import json
import sys
import typing
from pathlib import Path

import aiohttp
import pytest

from aifei import ConfigError, ai, bridge, mcp
from aifei.ai.settings import ChatOptions, EmbeddingOptions
from aifei.app import schema
from aifei.app.remotes import make_auth
from aifei.app.schema import guard, remotes, server
from aifei.app.sections import camel, fields_of, is_section, section_like
from aifei.mcp import Client, User
from aifei.mcp.client.options import ClientOptions
from aifei.mcp.server.extensions.apps import UiOptions
from aifei.mcp.server.options import ServerOptions
from aifei.mcp.server.source_options import ApiOptions, MountOptions, OverrideOptions
from manual.tables import TABLES
from tests.ai.vendors import KEY, Calls, Vendor
from tests.support import ROOT, serving

PEER = json.dumps([sys.executable, str(Path(__file__).parent / "peer.py")])
MODELS = "models: {m: {model: m, apiUrl: '${URL}/v1', apiKey: '${KEY}'}}"
CODE = '''
import contextlib
from dataclasses import dataclass
from aifei.mcp import Context, Server

def refund(order: int) -> str:
    """Refund an order."""
    return f"refunded {order}"

def look(item: str) -> float:
    """Give a price."""
    return {"tea": 2.5}[item]

def secret() -> str:
    """Tell a secret."""
    return "hush"

def flood() -> str:
    """Say too much."""
    return "x" * 5000

def opened(ctx: Context) -> str:
    """Say what the lifespan gave."""
    return ctx.lifespan

def visible(user, entry):
    return entry.name != "secret"

def is_large(call, prompt):
    return call.arguments.get("order", 0) > 100

def instruct(prompt):
    return f"You serve {prompt.attrs['name']}."

@contextlib.asynccontextmanager
async def lifespan(server):
    yield "open"

async def stamp(ctx, call_next):
    return await call_next(ctx) | {"_meta": {"stamped": True}}

@dataclass
class Answer:
    count: int

inner = Server("inner")
inner.tool(lambda: "inside", name="nested")
'''


def keywords(*things):
    names = set()
    for thing in things:
        if typing.is_typeddict(thing):
            names |= thing.__optional_keys__
        else:
            parameters = inspect.signature(thing).parameters.values()
            names |= {each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
    return names - {"self"}


# For each section: what Python takes, the names that the file spells otherwise, and those that no file could give.
SECTIONS = [
    (schema.ChatModelConfig, keywords(ai.ChatModel, ChatOptions), {}, set()),
    (schema.EmbeddingModelConfig, keywords(ai.EmbeddingModel, EmbeddingOptions), {}, set()),
    (schema.AgentConfig, keywords(ai.Agent), {}, {"name"}),  # The entry's name is the agent's.
    (
        schema.RemoteConfig,
        keywords(Client.stdio, Client.http, Client.sse, ClientOptions, bridge.Provider),
        {"timeout": "request_timeout", "info": "client_name"},
        {"name", "client", "raise_errors"},  # A gateway passes an error result on.
    ),
    (schema.RemoteConfig, keywords(MountOptions), {"timeout": "call_timeout", "roots": "caller_roots"}, {"name"}),
    (schema.RemoteConfig, keywords(ApiOptions), {"timeout": "call_timeout", "auth": "credentials"}, {"name"}),
    (remotes.OverrideConfig, keywords(OverrideOptions), {}, set()),
    (
        schema.LoginConfig,
        keywords(mcp.OAuth, mcp.ClientCredentials, mcp.WorkloadIdentity, mcp.EnterpriseAuth),
        {"id_token": "token"},
        {"browser", "store"},  # A file uses the logins of `aifei login`.
    ),
    (
        schema.ServerConfig,
        keywords(mcp.Server, ServerOptions, mcp.Server.asgi, mcp.Implementation),
        {"authorize": "auth", "path": "base_path"},
        {"app"},
    ),
    (server.FilesConfig, keywords(mcp.Server.add_files), {}, {"uri"}),
    (server.UiConfig, keywords(mcp.Server.add_ui, UiOptions), {}, {"uri"}),
    (section_like(mcp.Limits), set(mcp.Limits.__struct_fields__), {}, set()),
    (server.UpstreamLoginsConfig, keywords(mcp.UpstreamLogins), {}, {"server", "base_url"}),
    (schema.GuardConfig, keywords(mcp.JwtAuth), {}, set()),
    (guard.IntrospectionConfig, keywords(mcp.Introspection) - set(fields_of(schema.GuardConfig)), {}, set()),
    (guard.ProxyConfig, keywords(mcp.OAuthProxy), {}, set()),
    (guard.UserConfig, keywords(User), {}, {"id"}),
]


@pytest.mark.parametrize(("section", "python", "renamed", "left_out"), SECTIONS, ids=[s[0].__name__ for s in SECTIONS])
def test_each_keyword_in_python_is_a_key(section, python, renamed, left_out):
    assert left_out | renamed.keys() <= python
    assert {renamed.get(name, name) for name in python - left_out} - fields_of(section).keys() == set()


def test_each_key_of_each_section_is_in_the_manual():
    def sections(kind):
        yield from [kind] if is_section(kind) else ()
        for inner in fields_of(kind).values() if is_section(kind) else typing.get_args(kind):
            yield from sections(inner)

    manual = (ROOT / "docs" / "configuration.md").read_text("utf-8")
    keys = [table.key_of(name) for table in TABLES.values() for row in table.rows for name in row.names]
    manual += " ".join(f"`{camel(key)}`" for key in keys if key)
    described = set(sections(schema.Config)) - {section_like(mcp.Limits), section_like(mcp.ToolAnnotations)}
    assert guard.ProxyConfig in described
    assert {key for each in described for key in map(camel, fields_of(each)) if f"{key}`" not in manual} == set()


def test_the_saved_sample_opens_whole(load):
    app = load((Path(__file__).parent / "samples" / "app.yml").read_text("utf-8"))
    remote = app.config.mcp.servers["remote"]
    assert (app.model().model, app.model().context_length, app.model("local").model) == ("gpt-4o", 128000, "qwen3")
    assert (app.embedding().model, app.agent("helper").model) == ("text-embedding-3-small", app.model())
    assert (remote.headers, remote.request_timeout, app.provider("remote").cache_ttl) == (
        {"Authorization": "Bearer x"},
        10,
        60,
    )
    assert [app.provider("remote").allows(name) for name in ("echo", "other")] == [True, False]
    assert app.provider("fs").allows("anything") and app.server.info == mcp.Implementation("my-server", "1.0.0")


@pytest.mark.parametrize("value", ["[]", "", "''", "'${NOTHING:-}'"])
def test_an_empty_allow_names_both_readings(load, value):
    with pytest.raises(ConfigError, match=r"s\.allow: is empty, which could mean all tools or none.*remove the key"):
        load(f"ai:\n  mcp:\n    servers:\n      s:\n        command: x\n        allow: {value}\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mcp: {servers: {s: {url: 'http://h/${user.id}'}}}", r"s\.url: .* go only in a server's `headers`"),
        ("mcp: {servers: {s: {url: 'http://h', headers: {a: '${user.name}'}}}}", r"headers\.a: \$\{user\.id\} and"),
        ("mcp: {servers: {s: {url: 'http://h', headers: {a: '${user.claims.a:-b}'}}}}", "take no default"),
        ("mcp: {servers: {s: {url: 'http://h', rateLimit: often}}}", r"s\.rateLimit: is written like 10/minute"),
        ("mcp: {servers: {s: {url: 'http://h', openapi: a.yml}}}", "has both `url` and `openapi`"),
        ("mcp: {servers: {s: {openapi: a.yml, auth: {apiKey: k}}}}", "keys go under `credentials`"),
        ("mcp: {servers: {s: {command: x, unixSocket: s}}}", "unixSocket: does not go with `command`"),
        ("mcp: {servers: {s: {url: 'http://h', auth: {type: workload}}}}", "needs `issuer`"),
        ("mcp: {servers: {s: {command: x, tools: {a: {fixd: {}}}}}}", "tools.a.fixd: unknown key; .*fixed"),
        ("mcp: {server: {auth: {users: {a: t, b: t}}}}", r"users\.b\.token: is also the token of 'a'"),
        ("mcp: {server: {auth: {users: {a: {scopes: x}}}}}", r"users\.a: needs `token`"),
        ("mcp: {server: {auth: {token: t, users: {a: u}}}}", "needs either"),
        ("mcp: {server: {auth: {login: {provider: github, clientId: a, clientSecret: b}}}}", "who may log in"),
        ("mcp: {server: {search: mini}}", "no embedding model is named 'mini'"),
        ("models: {a: {model: a, fallback: b}, b: {model: b, fallback: a}}", "leads back to this model"),
    ],
)
def test_a_mistake_is_named_at_once(load, text, message):
    with pytest.raises(ConfigError, match=message):
        load(f"ai: {{{text}}}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("visible: code.py:missing", r"app\.yml:1: ai\.mcp\.server\.visible: cannot import code\.py:missing"),
        ("visible: code.py:inner", "is a Server, not a function"),
        ("showErrors: [code.py:look]", "a list of exception classes"),
        ("functions: [no_such_module:f]", "No module named 'no_such_module'"),
        ("files: {'a://': nowhere}", r"files\.a://: .*nowhere"),
    ],
)
def test_a_wrong_object_is_named_when_it_is_used(load, write, text, message):
    write("code.py", CODE)
    app = load(f"ai: {{mcp: {{server: {{{text}}}}}}}")
    with pytest.raises(ConfigError, match=message):
        _ = app.server


async def test_a_servers_settings_take_effect(load, write, tmp_path):
    write("site/code.py", CODE), write("site/manuals/a.txt", "Read me."), write("site/page.html", "<p>Hi")
    text = """
        ai:
          mcp:
            server:
              title: The shop
              functions: [code.py:look, code.py:secret, code.py:flood, code.py:opened, code.py:inner]
              lifespan: code.py:lifespan
              middleware: code.py:stamp
              visible: code.py:visible
              showErrors: [KeyError]
              unknownArguments: ignore
              maxResult: 2000
              rateLimit: 1000/minute
              audit: audit.jsonl
              auditDetails: [arguments]
              metrics: yes
              files: {"manual://": manuals}
              ui: {"ui://shop/page": {path: page.html, csp: {connectDomains: ["https://a.example"]}}}
        """
    app = load(text, "site/app.yml")
    async with app, serving(app.asgi()) as url, Client.http(f"{url}/mcp") as client, aiohttp.ClientSession() as http:
        assert {tool.name for tool in await client.list_tools()} == {"look", "flood", "opened", "nested"}
        assert client.server_info.title == "The shop"
        result = await client.call_tool("look", {"item": "tea", "added": 1})
        assert (result.text, result.meta["stamped"]) == ("2.5", True)
        assert "'coffee'" in (await client.call_tool("look", {"item": "coffee"})).text
        assert (await client.call_tool("flood")).is_error
        assert [(await client.call_tool(name)).text for name in ("opened", "nested")] == ["open", "inside"]
        assert (await client.read_resource("manual://a.txt")).text == "Read me."
        [page] = (await client.read_resource("ui://shop/page")).contents
        assert page.meta["ui"]["csp"] == {"connectDomains": ["https://a.example"]}
        assert 'name="look"' in await (await http.get(f"{url}/metrics")).text()
    first = json.loads((tmp_path / "site" / "audit.jsonl").read_text().splitlines()[0])
    assert (first["name"], first["arguments"]["item"]) == ("look", "tea")


@pytest.fixture
async def vendor():
    async with Vendor() as started:
        yield started


async def test_a_server_searches_with_a_named_embedding_model(load, write, vendor):
    write("code.py", CODE)
    text = """
        ai:
          embedding: {models: {mini: {model: e, apiUrl: '${URL}/v1', apiKey: '${KEY}'}}}
          mcp: {server: {functions: [code.py:look, code.py:refund], search: mini}}
        """
    async with load(text, URL=vendor.url, KEY=KEY) as app, Client.local(app.server) as client:
        assert [tool.name for tool in await client.list_tools()] == ["search_tools", "call_tool"]
        found = (await client.call_tool("search_tools", {"query": "refund an order"})).structured["tools"]
    assert "refund" in [tool["name"] for tool in found]
    assert vendor.seen[0].path == "/v1/embeddings"


async def test_a_models_and_an_agents_settings_take_effect(load, write, vendor):
    write("code.py", CODE)
    text = """
        ai:
          models:
            first: {model: one, apiUrl: '${URL}/v1', apiKey: '${KEY}', maxRetries: 1, fallback: [second]}
            second: {model: two, apiUrl: '${URL}/v1', apiKey: '${KEY}', seed: 7, stopSequences: [END]}
          agents:
            a: {model: first, instructionFrom: code.py:instruct, functions: [code.py:flood], maxResultChars: 500}
            typed: {model: second, outputType: code.py:Answer}
        """
    async with load(text, URL=vendor.url, KEY=KEY) as app:
        vendor.script(Calls(("flood", {})), 500, "Done.")
        assert (await app.agent("a").ask("Go", attrs={"name": "Ada"})).text == "Done."
        last = vendor.seen[-1]
        assert (last.body["model"], last.body["seed"], last.body["stop"]) == ("two", 7, ["END"])
        assert "You serve Ada." in last.system and len(last.results[0]) < 1000
        vendor.script('{"count": 3}', "Brief.")
        assert (await app.agent("typed").ask("Count")).output.count == 3
        changed = app.agent("a", model="second", instruction="Be brief.")
        assert (await changed.ask("Go")).text == "Brief." and "Be brief." in vendor.seen[-1].system
        assert changed is not app.agent("a") and changed.model is app.model("second") is not app.agent("a").model


@pytest.mark.parametrize(
    ("rule", "waiting"),
    [
        ("true", ["about", "refund", "refund"]),
        ("[p_add]", ["add"]),
        ("[ab*, code.py:is_large]", ["about", "refund"]),
        ("false", []),
    ],
)
async def test_an_approval_rule(load, write, vendor, rule, waiting):
    write("code.py", CODE)
    text = f"""
        ai:
          {MODELS}
          agents: {{a: {{tools: [p], functions: code.py:refund, toolsTimeout: 50, needsApproval: {rule}}}}}
          mcp: {{servers: {{p: {{command: {PEER}, trustHints: true}}}}}}
        """
    vendor.script(Calls(("add", {"a": 1}), ("about", {}), ("refund", {"order": 1}), ("refund", {"order": 200})), "Ok.")
    async with load(text, URL=vendor.url, KEY=KEY) as app:
        reply = await app.agent("a").ask("Go", conversation=ai.Conversation())
    assert [call.name for call in reply.pending] == waiting


async def test_an_exposed_agent_acts_as_its_caller_and_asks_them(load, write, vendor):
    upstream = mcp.Server("upstream")

    @upstream.tool
    def whose(ctx: mcp.Context) -> str:
        return ctx.headers["x-key"].upper()  # The key itself would be blanked.

    text = f"""
        ai:
          {MODELS}
          agents: {{a: {{tools: [up], needsApproval: [whose]}}}}
          mcp:
            servers: {{up: {{url: '${{UP}}/mcp', headers: {{X-Key: '${{user.claims.key}}'}}, scopes: [dev]}}}}
            server: {{expose: [a]}}
        """
    async with serving(upstream.asgi()) as url, load(text, URL=vendor.url, KEY=KEY, UP=url) as app:
        for name, agrees in ("ada", True), ("bob", True), ("eve", False):
            vendor.script(Calls(("whose", {})), "Done.")
            user = User(name, ["dev"], {"key": f"{name}-key"})
            async with Client.local(app.server, user=user, on_elicit=lambda _, agrees=agrees: agrees) as client:
                assert (await client.call_tool("a", {"prompt": "Whose?"})).text == "Done."
            assert (vendor.seen[-1].results == [f"{name}-key".upper()]) == agrees
        async with Client.local(app.server, user=User("guest")) as client:
            vendor.script(Calls(("whose", {})), "Done.")  # The agent must not lend a guest its server.
            assert (await client.call_tool("a", {"prompt": "Whose?"})).text == "Done."
            assert not vendor.seen[-1].tools and "KEY" not in vendor.seen[-1].results[0]


async def test_overrides_hold_for_an_agent_too(load):
    entry = f"{{command: {PEER}, allow: [add], tools: {{add: {{name: plus_ten, fixed: {{b: 10}}}}}}}}"
    async with load(f"ai: {{mcp: {{servers: {{p: {entry}}}}}}}") as app:
        [tool] = await app.provider("p").tools()
        assert (tool.name, list(tool.input_schema["properties"])) == ("plus_ten", ["a"])
        assert (await app.provider("p").call_tool("plus_ten", {"a": 1})).text == "11"


@pytest.mark.parametrize(
    ("auth", "kind"),
    [
        ("{type: workload, issuer: 'https://i.example', tokenFile: jwt, dpop: true}", "WorkloadIdentity"),
        (
            "{type: enterprise, idp: 'https://p.example', idpClientId: a, issuer: 'https://i.example', clientId: b, "
            "idTokenFile: jwt}",
            "EnterpriseAuth",
        ),
        ("{issuer: 'https://i.example', provider: cognito, clientName: me}", "OAuth"),
    ],
)
def test_each_type_of_login_is_built(load, auth, kind):
    entry = load(f"ai: {{mcp: {{servers: {{s: {{url: 'https://h.example', auth: {auth}}}}}}}}}").config.mcp.servers["s"]
    assert type(make_auth(entry)) is getattr(mcp, kind)
