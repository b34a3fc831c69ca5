"""Whatever a file holds, it gives a configuration or a `ConfigError`."""

import contextlib
import json
import logging
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from aifei import App, ConfigError
from aifei.app.variables import substitute
from aifei.documents import as_data, parse_data, parse_json, parse_toml, parse_yaml, toml_data, toml_edit

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck)
)


def soup(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=10).map("".join)


def nested(leaves, keys):
    return st.recursive(
        leaves, lambda it: st.lists(it, max_size=3) | st.dictionaries(keys, it, max_size=3), max_leaves=6
    )


plain = st.text("ab :-/", max_size=3)
# Each is a text with variables, and what it stands for if only SET is set.
written = st.recursive(
    plain.map(lambda text: (text, text)) | st.just(("$${x}", "${x}")),
    lambda inner: st.one_of(
        inner.map(lambda it: (f"${{UNSET:-{it[0]}}}", it[1])),
        inner.map(lambda it: (f"${{SET:-{it[0]}}}", "${}}")),
        inner.map(lambda it: (f"{{{it[0]}}}", f"{{{it[1]}}}")),
        st.tuples(inner, inner).map(lambda it: (it[0][0] + it[1][0], it[0][1] + it[1][1])),
    ),
)


@seeded
@given(written)
def test_variables_nest(case):
    values = {"": "${", "SET": "${}}"}
    assert "".join(substitute(case[0], lambda variable: values.get(variable.name))) == case[1]


@seeded
@given(soup(*"${}A ", "${", ":-", "${A:-", "${A}"))
def test_no_text_is_lost_around_variables(text):
    assert "".join(substitute(text, lambda variable: text[variable.place])) == text


@seeded
@given(nested(st.none() | st.booleans() | st.integers() | st.text(), st.text().filter(lambda key: key != "<<")))
def test_json_is_read_back(value):
    text = json.dumps(value, indent=1, ensure_ascii=False)
    assert as_data(parse_json(f"// a\n{text} /* b */", "a.json")) == value == parse_data(text.encode(), "a.json", 99)


@seeded
@given(soup(*"[]{},:\"'\\#=!|>-?\n\t \xa0\0a1", "&a ", "*a", "<<: ", "a: ", "${A}", "//", "/*", "---\n"))
def test_any_text_is_a_document_or_our_error(text):
    for parse in parse_json, parse_toml, parse_yaml, lambda text, name: parse_data(text.encode(), name, 99):
        with contextlib.suppress(ConfigError):
            parse(text, "a")


@seeded
@given(st.text(), st.lists(st.text(), max_size=2), st.dictionaries(st.text(), st.text(), min_size=1, max_size=2))
def test_an_entry_is_added_to_toml_as_it_is(name, words, env):
    entry = {"args": words, "env": env}
    text, _ = toml_edit.with_entry("model = 'm'", Path("a.toml"), "servers", name, entry)
    assert toml_data(text, "a.toml") == {"model": "m", "servers": {name: entry}}


WORDS = """
    command args env url type transport headers timeout oauth auth scopes tools allow deny enabled disabled cwd
    env_vars includeTools excludeTools bearer_token env_http_headers oauth_resource callbackPort startup execution
    path name id default action resource effect fixed servers *
"""
KEYS = st.sampled_from(WORDS.split())
texts = soup("x", " ", "'", "\0", "~", "${A}", "${file:", "${cwd:", "${user.id}", "{file:", "}", "http://h", "unix://")
values = nested(st.none() | st.booleans() | st.integers(-1, 9000) | texts, KEYS)
addresses = st.sampled_from([{"command": "x"}, {"url": "http://h"}, {}])
servers = st.builds(dict.__or__, addresses, st.dictionaries(KEYS, values, max_size=2))
beside = st.dictionaries(
    st.sampled_from(["inputs", "folders", "tools", "permission", "permissions"]), values, max_size=1
)


@pytest.mark.parametrize(
    ("name", "place"),
    [(".gemini/settings.json", "mcpServers"), ("opencode.json", "mcp"), ("a.code-workspace", "settings.mcp.servers")],
)
@seeded
@given(server=servers, others=beside)
def test_any_entry_of_a_host_fails_only_itself(write, caplog, name, place, server, others):
    caplog.set_level(logging.ERROR)
    file = write(name, json.dumps({place: {"odd": server, "good": {"command": "x"}}, **others}))
    assert App.load(file, environ={}).config.mcp.servers["good"].command == ["x"]


@seeded
@given(server=servers)
def test_any_entry_of_ours_loads_or_is_our_error(write, server):
    with contextlib.suppress(ConfigError):
        App.load(write("app.yml", yaml.safe_dump({"ai": {"mcp": {"servers": {"s": server}}}}).encode()), environ={})
