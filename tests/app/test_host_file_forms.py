"""Server lists in the forms that people write them. They are loaded, and no server is started."""

import json

import pytest

from aifei import ConfigError

URL = "https://h.example/mcp"
LOCAL = {"type": "local", "command": ["x"]}


@pytest.mark.parametrize(
    ("settings", "own", "seconds"),
    [
        ({}, {"timeout": 120000}, 120),
        ({}, {"timeout": 600}, 600),
        ({"context_server_timeout": 120}, {}, 120),
        ({"context_server_timeout": 120}, {"timeout": 30}, 30),
        ({"context_server_timeout": None}, {}, None),
        ({"context_server_timeout": 0}, {}, None),
    ],
)
def test_zeds_timeouts(load, settings, own, seconds):
    text = json.dumps({**settings, "context_servers": {"s": {"command": "x", "env": None, **own}}})
    entry = load(text, ".zed/settings.json").config.mcp.servers["s"]
    assert (entry.command, entry.request_timeout) == (["x"], seconds)


def test_opencodes_default_timeout_is_for_requests(load):
    document = {"experimental": {"mcp_timeout": 90000}, "mcp": {"a": LOCAL, "b": {**LOCAL, "timeout": 5000}}}
    servers = load(json.dumps(document), "opencode.json").config.mcp.servers
    assert [(each.request_timeout, each.start_timeout) for each in servers.values()] == [(90, None), (5, 5)]


@pytest.mark.parametrize(
    ("name", "settings", "allowed"),
    [
        ("my.files", {"tools": {"my_files_*": False}}, []),
        ("my files", {"tools": {"my_files_write": False}}, ["read"]),
        ("my.files", {"tools": {"my.files_write": False}}, ["read"]),
        ("my.files", {"tools": {"other_*": False}}, ["read", "write"]),
        ("files", {"permission": {"files_*": {"*": "deny"}}}, []),
        ("files", {"permission": {"*": "deny", "files_read": {"*": "allow"}}}, ["read"]),
        ("files", {"permission": {"bash": {"*": "deny", "git *": "allow"}}}, ["read", "write"]),
    ],
)
def test_tools_that_opencode_turns_off_stay_off(load, name, settings, allowed):
    server = load(json.dumps({**settings, "mcp": {name: LOCAL}}), "opencode.json").provider(name)
    assert [tool for tool in ("read", "write") if server.allows(tool)] == allowed


@pytest.mark.parametrize("variable", ["workspaceFolder", "workspaceRoot"])
def test_both_names_of_the_workspace(load, tmp_path, variable):
    text = json.dumps({"servers": {"s": {"command": "x", "args": [f"${{{variable}}}"]}}})
    assert load(text, "project/.vscode/mcp.json").config.mcp.servers["s"].args == [str(tmp_path / "project")]


@pytest.mark.parametrize(
    ("name", "entry", "field", "value"),
    [
        ("mcp.json", {"command": "x", "env": {"A": 80, "B": True, "C": None}}, "env", {"A": "80", "B": "true"}),
        ("mcp.json", {"command": "x", "env": []}, "command", ["x"]),
        (".cursor/mcp.json", {"command": "npx -y pkg"}, "command", ["npx", "-y", "pkg"]),
        (".mcp.json", {"url": "${BASE:-https://h.example}/mcp", "_description": "mine"}, "url", URL),
        ("cline_mcp_settings.json", {"type": "streamableHttp", "url": URL}, "transport", "streamable-http"),
    ],
)
def test_loose_entries_load_without_a_warning(load, caplog, name, entry, field, value):
    found = load(json.dumps({"mcpServers": {"s": entry}}), name).config.mcp.servers["s"]
    assert (getattr(found, field), caplog.records) == (value, [])


@pytest.mark.parametrize(
    ("written", "environ", "filled"),
    [
        ("${A:-${B}}", {"A": "a"}, "a"),
        ("${A:-${B}}", {"B": "${C}"}, "${C}"),
        ("${A:-${B}/x/${C:-c}}!", {"B": "b"}, "b/x/c!"),
        ("${A:-${B:-${C:-${D}}}}/${A:-x}", {"D": "d"}, "d/x"),
        ("${A:-${B:-${C}}}!", {"B": "}"}, "}!"),
        ('${A:-{"a": {"b": "${B}"}}}', {"B": "b"}, '{"a": {"b": "b"}}'),
        ('${A:-{"a": 1}}!', {"A": "a"}, "a!"),
        ("${A:-$${B}}", {"B": "b"}, "${B}"),
        pytest.param("${A:-" * 20000 + "x" + "}" * 20000, {}, "x", id="deep"),
    ],
)
def test_a_default_may_hold_a_variable(load, written, environ, filled):
    text = json.dumps({"mcpServers": {"s": {"command": "x", "env": {"V": written}}}})
    entry = load(text, ".mcp.json", **environ).config.mcp.servers["s"]
    entry.require_variables()
    assert entry.env == {"V": filled}


@pytest.mark.parametrize(("written", "cause"), [("${A:-${B}}", "B is not set"), ("${A:-${B:-${D}}}", "D is not set")])
def test_a_default_is_never_half_filled_in(load, written, cause):
    text = json.dumps({"mcpServers": {"s": {"command": "x", "env": {"V": written}}}})
    with pytest.raises(ConfigError, match=cause):
        load(text, ".mcp.json", C="c").provider("s")


def test_a_command_is_not_split_inside_a_variable(load, write):
    write("my keys/key", "k")
    app = load("ai: {mcp: {servers: {s: {command: 'run ${A:-two words} ${file:my keys/key} \"$${B} c\"'}}}}")
    assert app.config.mcp.servers["s"].command == ["run", "two words", "k", "${B} c"]


VSCODE = {
    "servers": {"s": {"command": "x", "args": ["${cwd}", "${workspaceFolder:project}", "${input:a}"]}},
    "inputs": [{"id": "a", "default": "b"}],
}
FLAT = {f"mcp.{key}": value for key, value in VSCODE.items()}


@pytest.mark.parametrize(
    ("name", "document"),
    [
        ("project/.vscode/mcp.json", VSCODE),
        ("project/.vscode/settings.json", {"mcp": {"other": True}, "editor.tabSize": 2, **FLAT}),
        ("project/.devcontainer/devcontainer.json", {"image": "i", "customizations": {"vscode": {"mcp": VSCODE}}}),
        ("project/.devcontainer/web/devcontainer.json", {"customizations": {"vscode": {"settings": FLAT}}}),
        ("elsewhere/a.code-workspace", {"folders": [{"path": "../project"}], "settings": {"mcp": VSCODE}}),
    ],
)
def test_each_file_of_vs_code(load, tmp_path, name, document):
    entry = load("// A comment.\n" + json.dumps(document), name).config.mcp.servers["s"]
    assert entry.args == [str(tmp_path / "project"), str(tmp_path / "project"), "b"]


def test_one_of_several_folders_needs_its_name(load, tmp_path):
    words = {"a": "${workspaceFolder:API}", "b": "${workspaceFolderBasename:web}", "c": "${workspaceFolder}"}
    servers = {name: {"command": "x", "args": [word]} for name, word in words.items()}
    document = {"folders": [{"path": "api", "name": "API"}, {"path": "web"}], "settings": {"mcp.servers": servers}}
    app = load(json.dumps(document), "a.code-workspace")
    assert [app.config.mcp.servers[name].args for name in "ab"] == [[str(tmp_path / "api")], ["web"]]
    with pytest.raises(ConfigError, match=r"names no single folder; known: \$\{workspaceFolder:API\}, "):
        app.client("c")


def test_a_dev_containers_variables(load, tmp_path):
    entry = {"command": "x", "args": ["${localEnv:A}", "${containerEnv:A}", "${containerWorkspaceFolder}"]}
    text = json.dumps({"customizations": {"vscode": {"mcp": {"servers": {"s": entry}}}}})
    assert load(text, ".devcontainer.json", A="a").config.mcp.servers["s"].args == ["a", "a", str(tmp_path)]


@pytest.mark.parametrize("name", ["servers", "mcp", "timeout"])
@pytest.mark.parametrize("file", ["opencode.json", "plugin/.mcp.json"])
def test_a_server_may_be_named_as_a_list_is(load, file, name):
    servers = {name: {**LOCAL, "env": {"A": "a"}}, "other": LOCAL}
    app = load(json.dumps({"mcp": servers} if file == "opencode.json" else servers), file)
    assert {key: entry.command for key, entry in app.config.mcp.servers.items()} == {name: ["x"], "other": ["x"]}


@pytest.mark.parametrize("file", ["opencode.json", "copy.json"])
def test_the_layout_of_opencode_2(load, caplog, file):
    new = {**LOCAL, "environment": {"A": "{env:A}"}, "codemode": False, "timeout": {"startup": 5000, "execution": 7000}}
    mcp = {"timeout": {"execution": 90000}, "old": LOCAL, "new": {**LOCAL, "enabled": False}, "servers": {"new": new}}
    rules = [{"action": "new_write", "resource": "*", "effect": "deny"}]
    app = load(json.dumps({"mcp": mcp, "permissions": rules}), file, A="a")
    old, new = (app.config.mcp.servers[name] for name in app.provider_names)
    assert (old.request_timeout, new.request_timeout, new.start_timeout, new.env) == (90, 7, 5, {"A": "a"})
    assert (old.deny, new.deny, caplog.records) == ([], ["write"], [])


@pytest.mark.parametrize(("resource", "warnings"), [(f"{URL}/", 0), ("api://other", 1)])
def test_codexs_resource_is_reported_if_it_is_not_the_url(load, caplog, resource, warnings):
    assert load(f'[mcp_servers.s]\nurl = "{URL}"\noauth_resource = "{resource}"', "config.toml").client("s")
    assert ["oauth_resource: is not used" in each for each in caplog.messages] == [True] * warnings


def test_an_empty_command_is_none(load):
    servers = {"a": {"command": "", "args": ["x"]}, "b": {"command": "", "args": [], "url": URL}}
    app = load(json.dumps({"mcpServers": servers}), "mcp.json")
    assert app.client("b")
    with pytest.raises(ConfigError, match="needs `command`"):
        app.client("a")
