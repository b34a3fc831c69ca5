"""Reading a configuration as people write it. Nothing here is started or contacted."""

import json
from pathlib import Path

import pytest

from aifei import App, ConfigError

SAMPLE = (Path(__file__).parent / "samples" / "app.yml").read_text("utf-8")


def values(section):
    """A section as plain data, without the places that it came from."""
    if hasattr(section, "given"):
        section = section.given()
    return {key: values(value) for key, value in section.items()} if isinstance(section, dict) else section


def server(app, name="s"):
    return app.config.mcp.servers[name]


def test_the_go_systems_file_loads_unchanged(load):
    app = load(SAMPLE)
    assert (app.model_names, app.embedding_names) == (["gpt4o", "local"], ["emb"])
    assert (app.agent_names, app.provider_names) == (["helper"], ["fs", "remote"])
    assert app.model() is app.model("gpt4o") is app.agent("helper").model
    assert (app.model().model, app.model().timeout, app.model().context_length) == ("gpt-4o", 30, 128000)
    assert (app.model("local").dialect, app.embedding().model) == ("ollama", "text-embedding-3-small")
    assert (app.agent("helper").role, app.agent("helper").instruction) == ("助手", "有问必答")
    assert server(app, "fs").command == ["npx", "-y", "@modelcontextprotocol/server-filesystem", "/tmp"]
    assert app.provider("remote").allows("echo") and not app.provider("remote").allows("other")
    assert app.provider("fs").allows("anything")
    assert (app.server.info.name, app.server.info.version, app.server_path) == ("my-server", "1.0.0", "/mcp")


COMMAND = '"command": "npx", "args": ["-y", "pkg"], "env": {"A": "1"}'


@pytest.mark.parametrize(
    "text",
    [
        '{"mcpServers": {"s": {%s}}, "globalShortcut": "Ctrl+Space", "preferences": {"x": [1, {"y": null}]}}',
        '{"inputs": [], "servers": {"s": {"type": "stdio", %s, "dev": {"watch": "*"}, "gallery": true}}}',
        '{"editor.fontSize": 12, "mcp": {"servers": {"s": {%s}}}}',
        '{"mcpServers": {"s": {%s, "transportType": "stdio", "autoApprove": [], "disabled": false}}}',
        '{"mcpServers": {"s": {%s, "transport": "stdio", "alwaysAllow": ["x"], "disabledTools": []}}}',
        '{\n\xa0\xa0"mcpServers":\xa0{"s": {%s}}}',
        '// mine\n{"mcpServers": { /* "t": {}, */ "s": {%s, }, // last, ]\n}, }',
    ],
)
@pytest.mark.parametrize("included", [False, True])
def test_a_command_pasted_from_any_host_is_the_same_server(load, write, text, included):
    write("mcp.json", text % COMMAND)
    entry = server(load("ai: {mcp: {include: [mcp.json]}}") if included else App.load("mcp.json"))
    assert ([*entry.command, *entry.args], entry.env) == (["npx", "-y", "pkg"], {"A": "1"})
    assert not (entry.disabled or entry.allow or entry.deny)


@pytest.mark.parametrize(
    ("entry", "is_legacy"),
    [
        ({"url": "https://h.example//mcp"}, False),
        ({"serverUrl": "https://h.example//mcp"}, False),
        ({"type": "http", "url": "https://h.example//mcp"}, False),
        ({"type": "streamableHttp", "url": "https://h.example//mcp"}, False),
        ({"transport": "streamable-http", "url": "https://h.example//mcp"}, False),
        ({"type": "sse", "url": "https://h.example//mcp"}, True),
    ],
)
def test_a_url_pasted_from_any_host_is_the_same_server(load, entry, is_legacy):
    for app in load(json.dumps({"servers": {"s": entry}}), "a.json"), load(f"ai: {{mcp: {{servers: {{s: {entry}}}}}}}"):
        assert server(app).url == "https://h.example//mcp"
        assert (server(app).transport == "sse") is is_legacy


def test_other_hosts_ways_to_turn_things_off_hold(load):
    servers = {
        "off": {"command": "x", "disabled": True},
        "s": {"command": "x", "disabledTools": ["erase"]},
        "boxed": {"command": "x", "sandboxEnabled": True, "sandbox": {"network": {}}},
    }
    app = load(json.dumps({"mcpServers": servers}), "mcp.json")
    assert app.provider_names == ["s", "boxed"]
    assert not app.provider("s").allows("erase")
    with pytest.raises(ConfigError, match=r"off\.disabled: this server is turned off"):
        app.provider("off")
    with pytest.raises(ConfigError, match="no sandbox"):
        app.provider("boxed")


@pytest.mark.parametrize("login", [{"auth": {"CLIENT_ID": "me"}}, {"oauth": {"clientId": "me"}}])
def test_an_editors_oauth_client(load, login):
    entry = server(load(json.dumps({"servers": {"s": {"url": "https://h.example", **login}}}), "mcp.json"))
    assert (entry.auth.type, entry.auth.client_id) == ("oauth", "me")


def test_an_editors_variables_and_folder(load, tmp_path):
    entry = {"command": "x", "args": ["${workspaceFolder}${/}a", "${userHome}", "${input:api-key}"]}
    found = server(load(json.dumps({"servers": {"s": entry}}), "project/.vscode/mcp.json", API_KEY="k"))
    assert found.args == [str(tmp_path / "project" / "a"), str(tmp_path / "home"), "k"]
    assert found.cwd == tmp_path / "project"


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("npx -y 'two words' ${VALUE}", ["npx", "-y", "two words", "a 'b"]),
        ("my tools/run", ["my tools/run"]),
        ("not here/run\n        args: [x]", ["not here/run"]),
    ],
)
def test_a_command_as_one_line(load, write, command, words):
    write("my tools/run", "")
    assert (
        server(load(f"ai:\n  mcp:\n    servers:\n      s:\n        command: {command}", VALUE="a 'b")).command == words
    )


def test_variables_are_filled_in_after_parsing(load):
    secret = 'a: b # c ${OTHER} "\n'
    app = load(
        """
        mcpServers:
          s:
            command: [run, ${KEY}, "${env:KEY}", ${UNSET:-two words}, "${EMPTY:-x}", "${EMPTY}", $${KEY}, $KEY, "${1}"]
            requestTimeout: ${SECONDS}
            disabled: ${UNSET:-no}
        """,
        KEY=secret,
        EMPTY="",
        SECONDS="2.5",
    )
    assert server(app).command == ["run", secret, secret, "two words", "x", "", "${KEY}", "$KEY", "${1}"]
    assert (server(app).request_timeout, server(app).disabled) == (2.5, False)


def test_a_missing_variable_fails_only_the_entry_that_is_used(load):
    app = load("""
        ai:
          models:
            good: {model: m}
            bad: {model: m, apiUrl: "${URL}", apiKey: "${KEY}", timeout: "${SECONDS}"}
          mcp:
            servers:
              s: {url: "https://h.example", headers: {Authorization: "Bearer ${TOKEN}"}}
            server: {auth: {token: "${TOKEN}"}}
        """)
    assert app.model("good").model == "m"
    with pytest.raises(ConfigError, match=r"app.yml:5: ai.models.bad.apiKey: the variable KEY is not set"):
        app.model("bad")
    with pytest.raises(ConfigError, match=r"ai.mcp.servers.s.headers.Authorization: the variable TOKEN"):
        app.provider("s")
    with pytest.raises(ConfigError, match=r"ai.mcp.server.auth.token: the variable TOKEN"):
        app.asgi()


def test_values_stay_the_text_as_typed(load):
    app = load("""
        ai:
          mcp:
            server: {version: 1.10}
            servers:
              007:
                command: [chmod, 0755, 1e3, no, ~, null, 12:30, 2024-01-01]
                env: {PORT: 8080, DEBUG: no, on: 1_000, BLANK: , GONE: null}
        """)
    assert app.server.info.version == "1.10"
    assert server(app, "007").command == ["chmod", "0755", "1e3", "no", "~", "null", "12:30", "2024-01-01"]
    assert server(app, "007").env == {"PORT": "8080", "DEBUG": "no", "on": "1_000", "BLANK": ""}
    pasted = load('{"mcpServers": {"s": {"command": "x", "args": [1.10, true, "\\ud83d\\ude00"]}}}', "mcp.json")
    assert server(pasted).args == ["1.10", "true", "😀"]


@pytest.mark.parametrize(
    "schema",
    [
        "{type: integer, minimum: 1, enum: [1, '1', true]}",
        """'{"type": "integer", "minimum": 1, "enum": [1, "1", true]}'""",
    ],
)
def test_an_output_schema_keeps_its_json_types(load, schema):
    app = load(f"ai: {{models: {{m: {{model: m}}}}, agents: {{a: {{outputSchema: {schema}}}}}}}")
    assert (
        json.dumps(app.config.agents["a"].output_schema) == '{"type": "integer", "minimum": 1, "enum": [1, "1", true]}'
    )


@pytest.mark.parametrize(
    "data",
    [
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.encode("utf-16"),
        SAMPLE.replace("\n  ", "\n\xa0\xa0").replace("default: ", "default:\xa0").encode(),
        SAMPLE.replace("\n", "\r\n").encode(),
        SAMPLE.replace("apiKey", "api_key").replace("apiUrl", "api-url").encode(),
        f"---\nserver: {{port: 80}}\nservers: [a, b]\n{SAMPLE}...\n".encode(),
        SAMPLE.replace("  mcp:\n", "  mcp:\n    include:\n").encode(),
        b"base: &base {provider: other, api_key: sk-xxx}\n"
        + SAMPLE.replace("apiKey: sk-xxx,", "<<: [*base],").encode(),
    ],
    ids=["bom", "utf-16", "no-break spaces", "crlf", "spelling", "other keys", "empty", "anchors"],
)
def test_a_file_as_people_save_it_equals_a_clean_one(load, data):
    assert values(load(data).config) == values(load(SAMPLE).config)


@pytest.mark.parametrize("text", ["", "# nothing\n", "ai:", "ai:\n  models:\n  agents: ~\n  mcp:\n    servers: []\n"])
def test_empty_sections(load, text):
    app = load(text)
    assert (app.model_names, app.agent_names, app.provider_names, app.server, app.server_path) == (
        [],
        [],
        [],
        None,
        None,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "ai:\n  models:\n    m:\n      apikye: SECRET",
            r"app.yml:4: ai.models.m.apikye: unknown key; did you mean 'apiKey'",
        ),
        ("ai:\n  default: a\n  default: b", r"app.yml:3: ai.default: given twice"),
        ("ai: {}\nai: {}", r"app.yml:2: ai: given twice"),
        ("ai: {models: {m: {apiKey: SECRET, api_key: SECRET}}}", r"m.api_key: given twice \(first as 'apiKey'\)"),
        ("mcpServers: {s: {command: x, url: 'http://h'}}", r"app.yml:1: .*servers.s: has both `command` and `url`"),
        ("mcpServers: {s: }", "needs `command` or `url`"),
        ("mcpServers: {s: {url: h.example/SECRET}}", "s.url: must start with http"),
        ("mcpServers: {s: {command: x, type: sse}}", "sse does not go with `command`"),
        ("mcpServers: {s: {command: x, disabled: maybe}}", "disabled: expected true or false"),
        ("mcpServers: {s: {command: x, requestTimeout: 10s}}", "requestTimeout: expected a number"),
        ("mcpServers: {s: {command: x, requestTimeout: 0}}", "requestTimeout: must be more than 0"),
        ("mcpServers: {s: {command: x, protocol: 2020}}", "protocol: must be one of 2024-11-05"),
        ("mcpServers: {s: {command: [x, a: SECRET]}}", "command: expected a list of texts"),
        ("mcpServers: {s: {command: x, env: [A=SECRET]}}", "env: expected a map"),
        ("mcpServers: {s: {command: x, env: {A:SECRET}}}", "env.A: put a space after the colon"),
        ("mcpServers: {s: {url: 'http://h', auth: client-credentials}}", "auth: needs `clientId` and `issuer`"),
        ("ai: {models: {m: {apiKey=SECRET}}}", "apiKey: unknown key"),
        ('ai: {models: {m: {apiKey: "SECRET}}}', r"app.yml:\d:\d+: not valid YAML"),
        ("ai: {models: {m: {apiKey: *SECRET}}}", "needs an anchor above it, or quotes"),
        ("ai: {models: {m: {apiKey: !SECRET x}}}", "needs quotes"),
        ("```yaml\nai:\n```", "remove the Markdown fence"),
        ("ai: {models: {m: {},\xa0n:\xa0{}}}", "no-break space"),
        ("ai: {default: a,\n  models: b\nmore: 1", "in what starts on line 1"),
        ("mcpServers: {s: {url: 'http://h', headers: {A: 'Bearer\xa0SECRET'}}}", "'A' holds .* an invisible character"),
        ("ai:\n\tdefault: a", "spaces, not tabs"),
        ("ai:\n  default: a\n\t'models': {}", "app.yml:3:.*indented with a tab"),
        ("ai:\r  mcp:\r  \tinclude: []", "app.yml:3:.*indented with a tab"),
        ("ai: {models: {m: {apiKey: SECRET}}}", "ai.models.m: needs `model`"),
        ("ai: {models: {m: {model: m, standard: opnai}}}", "ai.models.m: Unknown standard"),
        ("ai: {default: gtp, models: {gpt: {model: m}}}", "ai.default: no model is named 'gtp'; did you mean 'gpt'"),
        ("ai: {embedding: {default: e}}", "no embedding model is named 'e'; there are none"),
        ("ai: {agents: {a: {}}}", "ai.agents.a: needs `model`"),
        ("ai: {models: {m: {model: m}}, agents: {a: {tools: [fs]}}}", "a.tools: no server is named 'fs'"),
        ("ai: {agents: {a: {outputSchema: {type: text}}}}", "ai.agents.a: Invalid JSON Schema"),
        ("ai: {mcp: {server: {expose: [x]}}}", "expose: no server or agent is named 'x'"),
        ("ai: {mcp: {server: {auth: {}}}}", "auth: needs either `token`"),
        ("ai: {mcp: {server: {auth: {token: ' '}}}}", "auth.token: is empty"),
        ("ai:\n  mcp:\n    server:\n      auth:\n        token:\n", "auth.token: is empty"),
        ("ai: {mcp: {server: {limits: {maxCals: 1}}}}", "did you mean 'maxCalls'"),
        ("ai: {mcp: {include: [gone.json]}}", "gone.json: No such file"),
        ("ia: {default: a}", "has neither `ai` nor `mcpServers` at the top, only: ia"),
        ("ai: {}\n---\nai: {}", "2 YAML documents"),
        ("ai: {agents: {a: {role: 助手}}}".encode("gbk"), "app.yml:1: not UTF-8"),
        pytest.param("ai: " + "[" * 100_000, "nested too deeply|nesting depth", id="deep"),
        pytest.param(
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
            "more than 200000 values",
            id="laughs",
        ),
    ],
)
def test_a_mistake_is_named_and_no_secret_is(load, text, message):
    with pytest.raises(ConfigError, match=message) as caught:
        load(text)
    assert "SECRET" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"mcpServers": {"s": {"command": "a"}, "s": {"command": "b"}}}', "mcp.json: .*servers.s: given twice"),
        ('{/* a\nb */ "mcpServers": {"s": {"command": "C:\\Users"}}}', r"mcp.json:2:\d+: .*write \\\\ or /"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_mistake_in_json(load, text, message):
    with pytest.raises(ConfigError, match=message):
        load(text, "mcp.json").client("s")


@pytest.mark.parametrize("text", ["", "\n", "# nothing\n"])
def test_an_empty_file_is_called_empty(load, text, caplog):
    load(text)
    assert caplog.messages == ["app.yml: the file is empty"]


def test_no_repr_holds_a_secret(load):
    app = load(SAMPLE)
    shown = [app, app.config, app.config.models, app.config.mcp.servers, app.model(), app.provider("remote")]
    assert "sk-xxx" not in repr(shown) and "Bearer" not in repr(shown)


@pytest.mark.parametrize(
    "file", sorted((Path(__file__).parents[2] / "examples").glob("app*.yml")), ids=lambda f: f.name
)
def test_the_examples_load(file):
    assert App.load(file).server is not None
