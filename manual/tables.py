"""Fills the manual's tables of options from their declarations. Run it with `make docs`.

A table stands between the lines `<!--options:NAME-->` and `<!--end-->`, where NAME is a key of `TABLES`.
"""

import inspect
import re
from pathlib import Path
from typing import Any, NamedTuple

from aifei.ai import Agent, settings
from aifei.ai.budget import LimitOptions
from aifei.app import schema
from aifei.app.sections import camel, fields_of
from aifei.bridge import Provider
from aifei.mcp import JwtAuth, Limits, OAuth, OAuthProxy, Server
from aifei.mcp.client.options import ClientOptions
from aifei.mcp.server import options as server
from aifei.mcp.server import source_options as source
from manual.declarations import Row, of_arguments, of_fields, of_options

PAGES = sorted((Path(__file__).parent.parent / "docs").glob("*.md"))
MARKED = re.compile(r"^(<!--options:(\S+)-->\n).*?^(<!--end-->)$", re.DOTALL | re.MULTILINE)
UNITS = {"GiB": 1024**3, "MiB": 1024**2, "days": 86400}


class Table(NamedTuple):
    """The rows of a table, and the section of `app.yml` that has their keys.

    `taken` is the set of options as which the section takes them. With `keys_only`, Python has no such keywords.
    """

    rows: list[Row]
    section: Any = None
    taken: Any = None
    keys_only: bool = False
    columns: str = "Meaning"

    def key_of(self, name: str) -> str | None:
        """Return the key that stands for a keyword in `app.yml`, or None if there is none."""
        if self.section is None:
            return name
        key = self.section.takes().get(self.taken, {}).get(name) or name
        return key if key in fields_of(self.section) else None


def options(taken: Any, section: Any, *but: Any) -> Table:
    """Make the table of a set of options, without those of the sets in `but`, which have tables of their own."""
    return Table(of_options(taken, *but), section, taken)


def keys(section: Any) -> Table:
    """Make the table of the keys that only `app.yml` has."""
    return Table(of_fields(section), section, keys_only=True)


TABLES = {
    "agent": Table(of_arguments(Agent, "model", "limits") + of_options(LimitOptions), schema.AgentConfig),
    "agent-keys": keys(schema.AgentConfig),
    "api": options(source.ApiOptions, schema.RemoteConfig, source.SourceOptions),
    "call": Table(of_options(source.CallOptions)),
    "client": options(ClientOptions, schema.RemoteConfig),
    "entry-keys": keys(schema.RemoteConfig),
    "jwt": Table(of_arguments(JwtAuth)),
    "limits": Table(of_fields(Limits), columns="What it bounds | What happens past it"),
    "login-keys": keys(schema.LoginConfig),
    "login-proxy": Table(
        of_arguments(OAuthProxy, "provider", "client_id", "client_secret", "allow", "tenant", "issuer")
    ),
    "model": Table(of_options(settings.ChatOptions) + of_options(settings.EmbeddingOptions, settings.ModelOptions)),
    "mount": options(source.MountOptions, schema.RemoteConfig, source.CallOptions),
    "oauth": Table(of_arguments(OAuth, "browser")),
    "override": Table(of_options(source.OverrideOptions, source.CallOptions, source.AccessOptions)),
    "policy": options(server.PolicyOptions, schema.ServerConfig, source.CallOptions),
    "provider": Table(of_arguments(Provider, "client")),
    "run-http": Table(of_arguments(Server.run_http, "self")),
    "server": options(server.ServerOptions, schema.ServerConfig, server.PolicyOptions),
    "server-keys": keys(schema.ServerConfig),
    "tool": Table(of_options(server.ToolOptions, source.CallOptions)),
}


def label(table: Table, name: str) -> str:
    """Return an option's name, with its key where that is not the name in camel case."""
    if table.keys_only:
        return f"`{camel(name)}`"
    key = table.key_of(name)
    return f"`{name}`" + ("" if key == name else f" (`{camel(key)}`)" if key else " (Python only)")


def shown(default: Any) -> str:
    """Return a default as the manual writes it. One that means "none" or "off" is left out, and so is a list."""
    if default is inspect.Parameter.empty:
        return "required"
    if default is True:
        return "true"
    if isinstance(default, str):
        return default and f"`{default}`"
    if default is False or not isinstance(default, int | float):
        return ""
    for unit, size in UNITS.items():
        if default and default % size == 0:
            return f"{default // size} {unit}"
    return f"{default:,}" if default > 9999 else str(default)


def defaults_of(table: Table, row: Row) -> str:
    """Return the defaults of a row's options. A key's default is part of its meaning."""
    defaults = [] if table.keys_only else list(map(shown, row.defaults))
    return ", ".join(default or "none" for default in defaults) if any(defaults) else ""


def render(table: Table) -> str:
    """Return a table as Markdown. Defaults have a column if most rows have one, and else follow the meaning."""
    has_column = sum(bool(defaults_of(table, row)) for row in table.rows) > len(table.rows) / 2
    lines = [["Key" if table.keys_only else "Option", *["Default"] * has_column, table.columns]]
    for row in table.rows:
        names, default = ", ".join(label(table, name) for name in row.names), defaults_of(table, row)
        meaning = " ".join(row.meaning.split()).replace(". Past it: ", " | ")  # `Limits` has a further column.
        note = "Required." if default == "required" else default and f"Default: {default}."
        lines.append([names, default, meaning] if has_column else [names, f"{meaning} {note}".strip()])
    head, *body = ("|" + "".join(f" {cell} |" if cell else " |" for cell in cells) for cells in lines)
    return "\n".join([head, "|---" * (head.count("|") - 1) + "|", *body])


def filled(text: str) -> str:
    """Return a page's text with each marked table written anew."""
    return MARKED.sub(lambda found: f"{found[1]}{render(TABLES[found[2]])}\n{found[3]}", text)


if __name__ == "__main__":
    for page in PAGES:
        if (new := filled(old := page.read_text("utf-8"))) != old:
            page.write_text(new, "utf-8")
            print(f"Wrote docs/{page.name}")
