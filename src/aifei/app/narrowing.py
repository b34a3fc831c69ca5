"""What a new reading takes away from the served tools, while the rest of that reading cannot be used.

It grants nothing, since the part that cannot be read may be the one that limits the grant. So each function starts
from what is served, and changes only an option for which it has a rule that cannot widen access. Any other option,
such as one that is added later, keeps its value. A reading that is applied again changes nothing more.
"""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from aifei.app import remotes
from aifei.app.offering import Offering, checked_policies
from aifei.app.schema import Config, ServerConfig
from aifei.documents import ConfigError
from aifei.mcp import Override
from aifei.mcp.server.catalog.overrides import NarrowedAllow, Served, SourceRules
from aifei.mcp.server.catalog.source import Source
from aifei.mcp.server.limits import parse_rate
from aifei.mcp.server.source_options import as_patterns, as_words, strictest_approval

Options = Mapping[str, Any]
Rule = Callable[[Any, Any], Any]
"""Gets an option's served value and its new one, each None if there is none, and returns the value to serve."""


def narrowed_offering(old: Offering, config: Config, sources: Iterable[Source]) -> Offering:
    """Return `old` without what `config` takes away from its tools. `sources` are all that the server has."""
    entry = config.mcp.server or ServerConfig()
    rules: list[SourceRules] = [found for source in sources if (found := getattr(source, "rules", None))]
    narrowing = _Narrowing([old.policies.get("overrides"), *(each.options.get("tools") for each in rules)])
    new = replace(old, exposed=old.exposed.intersection(entry.expose), mounts={}, apis={})
    if not entry.problem:
        with contextlib.suppress(ConfigError):  # The reload reports it.
            new.policies = narrowing.options(old.policies, checked_policies(entry))
    for name, (client, options) in old.mounts.items():
        if changed := narrowing.source(name, options, config):
            new.mounts[name] = client, changed
    for name, api in old.apis.items():
        options = api.rules.options  # type: ignore[attr-defined]
        if changed := narrowing.source(name, options, config):
            new.apis[name] = api if changed == options else NarrowedApi(api, changed)
    prefixes = {remote.prefix_for(name) for name, remote in new.entries.items()}
    new.logins = {prefix: login for prefix, login in old.logins.items() if prefix in prefixes}
    new.agents = {
        name: replace(tool, scopes=tool.scopes | as_words(" ".join(config.agents[name].scopes)))
        for name, tool in old.agents.items()
        if name in new.exposed and not _has_lost_tools(name, new, config)
    }
    new.skills = {folder: read for folder, read in old.skills.items() if folder in entry.skills}
    return new


def _has_lost_tools(name: str, served: Offering, config: Config) -> bool:
    """Tell whether an agent, or one that it calls, is gone or may no longer use something that is still served."""
    old, new = served.parts.config.agents[name], config.agents.get(name)
    if new is None or any(it not in new.agents or _has_lost_tools(it, served, config) for it in old.agents):
        return True
    lost = {*old.tools, *old.talents}.difference(new.tools, new.talents)
    return any(served.has(it) or served.has(it.rpartition("/")[0]) for it in lost)


class _Narrowing:
    """Adds a new reading's restrictions to options. `served` has each map of overrides that holds now."""

    def __init__(self, served: Iterable[Mapping[str, Override] | None]) -> None:
        overrides = [override for by_selector in served for override in (by_selector or {}).values()]
        self._fixed = [pair for override in overrides for pair in override.options.get("fixed", {}).items()]
        self._rules: dict[str, Rule] = {
            "deny": _both_lists(as_patterns),
            "redact": _both_lists(as_patterns),
            "scopes": _both_lists(as_words),
            "approve": _stricter_approval,
            "require": _both_requirements,
            "fixed": self._more_fixed,
            "visible": _visible_to_both,
            "tools": self._both_overrides,
            "overrides": self._both_overrides,
            "max_concurrency": _lower,
            "max_result": _lower,
            "rate_limit": _lower_rate,
            "timeout": lambda old, new: old and _lower(old, new),  # A first one would replace a wider, shorter one.
        }

    def options(self, old: Options, new: Options) -> dict[str, Any]:
        """Return the options of a server, a source or an override, with the restrictions that `new` adds."""
        values = {**old, **{key: rule(old.get(key), new.get(key)) for key, rule in self._rules.items()}}
        return {key: value for key, value in values.items() if value is not None or key in old}

    def source(self, name: str, old: Options, config: Config) -> dict[str, Any] | None:
        """Return a source's options with the restrictions that `config` adds, or None if it may not be served."""
        entry = config.mcp.servers.get(name)
        if entry is None or entry.disabled:
            return None
        try:
            with entry.blamed():
                new = SourceRules(**remotes.source_options(name, entry)).options
        except ConfigError:
            return None
        changed = self.options(old, new)
        allow = NarrowedAllow.of(old)
        if (narrower := allow.within(new.get("allow"))) != allow or changed != old:
            changed["allow"] = narrower
        return None if entry.problem and changed != old else changed  # A rule may lack its variable.

    def _both_overrides(self, old: Options | None, new: Options | None) -> Options | None:
        before, now, both = old or {}, new or {}, {}
        for key in {**before, **now}:
            given: list[Options] = [side[key].options if key in side else {} for side in (before, now)]
            if (options := self.options(*given)) or key in before:
                both[key] = Override(**options)
        return both or old

    def _more_fixed(self, old: Options | None, new: Options | None) -> Options | None:
        """Add a value only where no override has another for that argument, which it might replace."""
        added = {
            name: value
            for name, value in (new or {}).items()
            if all(other == value for taken, other in self._fixed if taken == name)
        }
        return {**added, **(old or {})} or old


def _both_lists(read: Callable[[Any], Iterable[str]]) -> Rule:
    def both(old: Any, new: Any) -> Any:
        before, now = set(read(old or ())), set(read(new or ()))
        return old if now <= before else sorted(before | now)

    return both


def _lower(old: float | None, new: float | None) -> float | None:
    return min(old, new) if old and new else old or new


def _lower_rate(old: str | None, new: str | None) -> str | None:
    """Of two rates with different periods, each allows something that the other does not."""
    before, now = parse_rate(old or ""), parse_rate(new or "")
    return new if now and (before is None or (now[1] == before[1] and now[0] < before[0])) else old


def _stricter_approval(old: bool | str | None, new: bool | str | None) -> bool | str | None:
    """False is the widest value, because it sets aside the `approve` of the source and the server."""
    if old is False or not (old or new is False):
        return new
    return strictest_approval(old, new) if old and new else old


def _both_requirements(old: Options | None, new: Options | None) -> Options | None:
    both = dict(old or {})
    for name, rule in (new or {}).items():
        before = both.setdefault(name, rule)
        parts = before["allOf"] if before.keys() == {"allOf"} else [before]
        if rule != before and rule not in parts:
            both[name] = {"allOf": [*parts, rule]}
    return both or old


@dataclass(frozen=True)
class _VisibleToAll:
    """Shows what each of several `visible` functions shows."""

    functions: frozenset[Callable[..., bool]]

    def __call__(self, user: Any, entry: Any) -> bool:
        return all(function(user, entry) for function in self.functions)


def _visible_to_both(old: Callable[..., bool] | None, new: Callable[..., bool] | None) -> Callable[..., bool] | None:
    if old is None or new is None or old == new:
        return old or new
    return _VisibleToAll((old.functions if isinstance(old, _VisibleToAll) else frozenset([old])) | {new})


class NarrowedApi(Source):
    """Serves the tools that an API has now under other options. That API is closed by whoever has made it."""

    def __init__(self, api: Source, options: dict[str, Any]) -> None:
        super().__init__()
        self.rules, self.upstream = SourceRules(**options), api.upstream
        tools = [entry.inner for entry in api.table("tools").entries.values() if isinstance(entry, Served)]
        self.tables["tools"].replace(self.rules.apply(tools))

    def shown_name(self, own_name: str) -> str:
        """Return a tool's name with the prefix."""
        return self.rules.shown(own_name)
