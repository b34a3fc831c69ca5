"""What a new reading takes away in `ai.mcp.server.auth`, while the rest of that reading cannot be used.

As in `narrowing`, the result starts from what is served, so a key that is not named here keeps its value.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from aifei.app.schema.guard import GuardConfig, ProxyConfig, UserConfig


def narrowed_guard(old: GuardConfig, new: GuardConfig) -> GuardConfig:
    """Return `old` without the ways in, users, tokens, scopes, claims and rules that `new` lacks."""
    closed = set(old.ways).difference(new.ways)
    changes: dict[str, Any] = {}
    if old.token != new.token:
        closed.add("token")
    if old.users and new.users is not None:
        now = new.admitted_users
        changes["users"] = {name: _narrowed_user(user, now.get(name)) for name, user in old.users.items()}
    if old.login and new.login:
        changes["login"] = _narrowed_login(old.login, new.login)
        if changes["login"].allow == {}:
            closed.add("login")
    if old.tenants and new.tenants and "*" not in new.tenants:
        changes["tenants"] = new.tenants if "*" in old.tenants else _common(old.tenants, new.tenants)
        if not changes["tenants"]:
            closed.add("issuer")
    if more := _words(new.required_scopes).difference(_words(old.required_scopes)):
        changes["required_scopes"] = [*(old.required_scopes or ()), *sorted(more)]
    for key in ("groups", "implies"):
        if granted := getattr(old, key):
            changes[key] = _common_grants(granted, getattr(new, key) or {})
    if "introspection" in closed:  # Alone, its `issuer` would be another way in.
        closed.add("issuer")
    if old.main_way in closed:  # The users of the other ways must not get its ids.
        changes["keep_ids"] = old.main_way
    return old.changed(**changes | dict.fromkeys(closed))


def _narrowed_user(old: UserConfig, new: UserConfig | None) -> UserConfig:
    if new is None or new.token != old.token:
        return old if old.problem else old.changed(disabled=True)
    claims = {name: value for name, value in old.claims.items() if new.claims.get(name) == value}
    return old.changed(scopes=_common(old.scopes, new.scopes), claims=claims)


def _narrowed_login(old: ProxyConfig, new: ProxyConfig) -> ProxyConfig:
    changes: dict[str, Any] = {}
    if old.allow and new.allow:  # Whom a function admits cannot be told.
        before, now = _by_rule(old.allow), _by_rule(new.allow)
        # A scope that has moved from a rule to `scopes` is still that rule's.
        now = {rule: [*scopes, *(new.scopes or ())] for rule, scopes in now.items()}
        if (kept := _common_grants(before, now)) != before:
            changes["allow"] = kept
    if old.scopes:
        changes["scopes"] = _common(old.scopes, new.scopes)
    if old.clients:
        changes["clients"] = {id: client for id, client in old.clients.items() if id in (new.clients or {})}
    return old.changed(**changes)


def _by_rule(allow: list[str] | dict[str, list[str]]) -> dict[str, list[str]]:
    return allow if isinstance(allow, dict) else {rule: [] for rule in allow}


def _common_grants(old: Mapping[str, list[str]], new: Mapping[str, list[str]]) -> dict[str, list[str]]:
    return {name: _common(scopes, new[name]) for name, scopes in old.items() if name in new}


def _words(items: Iterable[str] | None) -> set[str]:
    return set(" ".join(items or ()).split())


def _common(old: list[str], new: Iterable[str] | None) -> list[str]:
    """Return the words of `old` that `new` has too. If it has all, that is `old` as it is written."""
    return old if _words(old) <= _words(new) else sorted(_words(old) & _words(new))
