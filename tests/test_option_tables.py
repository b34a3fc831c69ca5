"""The manual's tables of options say what the declarations say."""

import pytest

from aifei.app import schema
from aifei.app.sections import fields_of
from aifei.mcp import Limits
from manual.tables import MARKED, PAGES, TABLES, filled


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_table_is_stale(page):
    text = page.read_text("utf-8")
    assert text == filled(text), "Edit the declaration, not the table, and run `make docs`."


def test_each_table_stands_once():
    assert sorted(found[2] for page in PAGES for found in MARKED.finditer(page.read_text("utf-8"))) == sorted(TABLES)


@pytest.mark.parametrize("section", [schema.AgentConfig, schema.LoginConfig, schema.RemoteConfig, schema.ServerConfig])
def test_each_key_of_a_section_is_in_a_table(section):
    tables = [table for table in TABLES.values() if table.section is section]
    shown = {table.key_of(name) for table in tables for row in table.rows for name in row.names}
    shown |= {table.key_of(row.names[0]) for table in tables if table.taken for row in TABLES["call"].rows}
    assert set(fields_of(section)) - shown == set()


def test_each_limit_is_in_its_table():
    assert [name for row in TABLES["limits"].rows for name in row.names] == list(Limits.__struct_fields__)
