"""Includes, profiles, the root prefix, and overrides from variables."""

import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from aifei import App, ConfigError

BASE = """
ai:
  default: my-model
  models:
    my-model: {model: big, apiKey: first, headers: {X-Team: a}}
  mcp:
    servers:
      fs: {command: [a, b], allow: [x, y], env: {A: 1, http_proxy: p}}
"""
seeded = settings(derandomize=True, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck))


@pytest.mark.parametrize("choice", [{"AIFEI_ENV": "prod"}, {"AIFEI_PROFILE": "prod"}, {"profile": "prod"}])
def test_maps_merge_and_lists_replace_and_variables_win(load, write, choice):
    write(
        "app-prod.yml",
        "ai: {models: {my-model: {api_key: second, model: mid}}, mcp: {servers: {fs: {allow: [z], env: {B: 2}}}}}",
    )
    config = load(BASE, AIFEI_AI_MODELS_MY_MODEL_MODEL="small", **choice).config
    assert (config.models["my-model"].api_key, config.models["my-model"].model) == ("second", "small")
    assert (config.mcp.servers["fs"].allow, config.mcp.servers["fs"].command) == (["z"], ["a", "b"])
    assert config.mcp.servers["fs"].env == {"A": "1", "http_proxy": "p", "B": "2"}


def test_null_removes_what_a_lower_layer_set(load, write):
    write("app-prod.yml", "ai: {mcp: {servers: {fs: {command: null, url: 'https://h.example', allow: }}}}")
    entry = load(BASE, profile="prod").config.mcp.servers["fs"]
    assert (entry.command, entry.url, entry.allow) == (None, "https://h.example", ["x", "y"])


def test_only_a_profile_that_was_asked_for_in_code_must_exist(load):
    assert load(BASE, AIFEI_ENV="prod").model().model == "big"
    with pytest.raises(ConfigError, match=r"app-prod\.yml: No such file"):
        load(BASE, profile="prod")


def test_the_file_refines_an_included_server_but_includes_do_not_mix(load, write, tmp_path):
    write("conf/a.json", '{"mcpServers": {"r": {"url": "https://a.example", "headers": {"Key": "for a"}}}}')
    write("conf/sub/b.json", '{"servers": {"r": {"url": "https://b.example"}, "c": {"command": "run"}}}')
    app = load("ai: {mcp: {include: [a.json, sub/b.json], servers: {r: {deny: [x]}}}}", "conf/app.yml")
    remote, command = app.config.mcp.servers.values()
    assert (remote.url, remote.headers, remote.deny) == ("https://b.example", None, ["x"])
    assert command.cwd == tmp_path / "conf" / "sub"


def test_another_root(load):
    text = "ai: 1\nacme: {llm: {models: {m: {model: a}}}}"
    app = load(text, prefix="acme.llm", AIFEI_ACME_LLM_MODELS_M_MODEL="b", AIFEI_AI_DEFAULT="other")
    assert app.model().model == "b"


def test_overrides_reach_every_kind_of_key(load):
    config = load(
        BASE,
        AIFEI_AI_DEFAULT="mini",
        AIFEI_AI_MODELS_MINI_MODEL="gpt-4o-mini",
        AIFEI_AI_MODELS_MINI_API_KEY="{${as}: is",
        AIFEI_AI_MODELS_MY_MODEL_APIKEY="other",
        AIFEI_AI_MODELS_MY_MODEL_MODEL="",
        AIFEI_AI_MODELS_MY_MODEL_HEADERS_X_TEAM="b",
        AIFEI_AI_MODELS_MY_MODEL_HEADERS_X_API_KEY="c",
        AIFEI_AI_MCP_SERVERS_FS_COMMAND='run "two words"',
        AIFEI_AI_MCP_SERVERS_FS_ALLOW="read_*, list",
        AIFEI_AI_MCP_SERVERS_FS_DENY='["a,b"]',
        AIFEI_AI_MCP_SERVERS_FS_ENV_HTTP_PROXY="q",
        AIFEI_AI_MCP_SERVERS_FS_ENV_API_KEY="k",
        AIFEI_AI_MCP_SERVERS='{"My-New": {"url": "https://h.example"}}',
        AIFEI_AI_MCP_SERVERS_MY_NEW_REQUEST_TIMEOUT="5",
        AIFEI_AI_MCP_SERVERS_MY_NEW_AUTH="oauth",
        AIFEI_AI_MCP_SERVER_LIMITS_MAX_CALLS="7",
        AIFEI_OTHER="not ours",
    ).config
    assert (config.default, config.models["mini"].api_key) == ("mini", "{${as}: is")
    assert config.models["my-model"].given() == {
        "model": "big",
        "api_key": "other",
        "headers": {"X-Team": "b", "X-API-KEY": "c"},
    }
    fs, new = config.mcp.servers["fs"], config.mcp.servers["My-New"]
    assert (fs.command, fs.allow, fs.deny) == (["run", "two words"], ["read_*", "list"], ["a,b"])
    assert fs.env == {"A": "1", "http_proxy": "q", "API_KEY": "k"}
    assert (new.request_timeout, new.auth.type, config.mcp.server.limits.max_calls) == (5, "oauth", 7)


def test_an_override_can_include_a_file(load, write):
    write("more.json", '{"mcpServers": {"more": {"command": "x"}}}')
    assert load(BASE, AIFEI_AI_MCP_INCLUDE="more.json").provider_names == ["more", "fs"]


def test_another_hosts_file_ignores_overrides_of_models(load):
    app = load('{"mcpServers": {"s": {"command": "x"}}}', "mcp.json", AIFEI_AI_DEFAULT="mini")
    assert app.provider_names == ["s"]


@pytest.mark.parametrize(
    ("variable", "message"),
    [
        ("AIFEI_AI_MODELS_MY_MODEL_APIKYE", "names no key; did you mean 'AIFEI_AI_MODELS_MY_MODEL_API_KEY'"),
        ("AIFEI_AI_MODELS_MINNI_API_KEY", "AIFEI_AI_MODELS_MINNI_API_KEY: ai.models.minni: needs `model`"),
        ("AIFEI_AI_MODELS_MY_MODEL_TIMEOUT", "AIFEI_AI_MODELS_MY_MODEL_TIMEOUT: .*expected a number"),
    ],
)
def test_a_wrong_override_is_named(load, variable, message):
    with pytest.raises(ConfigError, match=message) as caught:
        load(BASE, **{variable: "SECRET"})
    assert "SECRET" not in str(caught.value)


def test_an_empty_token_does_not_open_the_server(load):
    with pytest.raises(ConfigError, match=r"auth\.token: is empty"):
        load(BASE, AIFEI_AI_MCP_SERVER_AUTH_TOKEN="")
    with pytest.raises(ConfigError, match=r"auth\.token: is empty"):
        load("ai: {mcp: {server: {auth: {token: '${TOKEN}'}}}}", TOKEN="")


def test_an_override_that_fits_two_entries_is_refused(load):
    with pytest.raises(ConfigError, match=r"could mean ai.models.a-b.model or ai.models.a_b.model"):
        load("ai: {models: {a-b: {model: m}, a_b: {model: m}}}", AIFEI_AI_MODELS_A_B_MODEL="x")


WORDS = [
    "MODELS",
    "MCP",
    "SERVERS",
    "SERVER",
    "FS",
    "MY",
    "MODEL",
    "API",
    "KEY",
    "ENV",
    "AUTH",
    "INCLUDE",
    "COMMAND",
    "",
]
WORDS += ["AGENTS", "OUTPUT", "SCHEMA", "EMBEDDING", "DEFAULT", "HEADERS", "TIMEOUT", "LIMITS", "CWD", "EXPOSE", "助"]
TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1, max_size=12)
STARTS = ["", "MODELS_MY_MODEL_", "MCP_", "MCP_SERVERS_FS_", "MCP_SERVER_", "AGENTS_A_"]


@seeded
@given(
    name=st.lists(st.sampled_from(["model", "api", "key", "url", "Mini", "4o", "助"]), min_size=1, max_size=4),
    joint=st.sampled_from("-_. "),
    field=st.sampled_from(["api_key", "user_agent", "description", "model"]),
    value=TEXTS,
)
def test_an_override_sets_its_own_key_and_nothing_else(load, name, joint, field, value):
    name = joint.join(name)
    variable = f"AIFEI_AI_MODELS_{re.sub('[-. ]', '_', name)}_{field}".upper()
    models = load(f"ai: {{models: {{'{name}': {{model: m}}, other: {{model: m}}}}}}", **{variable: value}).config.models
    assert {name: model.given() for name, model in models.items()} == {
        name: {"model": "m", field: value},
        "other": {"model": "m"},
    }


@settings(seeded, max_examples=500)
@given(
    st.dictionaries(
        st.builds(lambda a, b: a + "_".join(b), st.sampled_from(STARTS), st.lists(st.sampled_from(WORDS), max_size=2)),
        TEXTS
        | st.sampled_from(["[]", "{}", "[a]", "[[a]]", "{fs: null}", "{servers: ~}", "{a: {b: 1}}", "[", "1", " "]),
        max_size=2,
    )
)
def test_any_override_gives_an_app_or_our_own_error(write, overrides):
    try:
        app = App.load(write("app.yml", BASE), environ={f"AIFEI_AI_{name}": value for name, value in overrides.items()})
    except ConfigError as error:
        assert str(error)
    else:
        assert all(bool(entry.command) != bool(entry.url) for entry in app.config.mcp.servers.values())
