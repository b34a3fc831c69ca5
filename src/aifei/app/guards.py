"""From `ai.mcp.server.auth` to the `authorize` of a server."""

import functools
import hashlib
import logging
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from aifei.app.changes import fingerprint
from aifei.app.schema import GuardConfig, ServerConfig
from aifei.app.schema.guard import ProxyConfig

if TYPE_CHECKING:
    from aifei.mcp import OAuthProxy, User

_log = logging.getLogger("aifei.app")

_NEEDS_TOKEN = "This server needs its bearer token."
_CLOSED = "This server does not accept this token now."

Authorize = Callable[[Any], Any]


def make_guard(server: ServerConfig, guard: GuardConfig) -> Authorize:
    """Return the `authorize` that `guard` describes. A token that is missing admits nobody, and is logged.

    Raises `ConfigError` if any other setting is missing, or is refused.
    """
    from aifei.mcp.server.auth.several import SeveralWays

    if guard.token is not None and guard.problem:
        _log.warning("nobody is admitted: %s", guard.problem)
        return _Bearers({}, _NEEDS_TOKEN, names_users=False)
    guard.require_variables()
    for name, user in guard.enabled_users.items():
        if user.problem:
            _log.warning("the user %r is not admitted: %s", name, user.problem)
    with guard.blamed():
        if guard.token:
            return token_guard(guard.token)
        ways = _ways(server, guard)
    ways.setdefault(guard.main_way, _Closed(guard.main_way))
    # Unless the file says whose the bare ids are, those of `users` may have records from before another way came.
    main, reserved = ways[guard.main_way], () if guard.keep_ids else guard.users or ()
    if len(ways) == 1 and not guard.keep_ids:
        return main
    return SeveralWays(list(ways.values()), main, reserved, is_chosen=bool(guard.keep_ids))


def _ways(server: ServerConfig, guard: GuardConfig) -> dict[str, Authorize]:
    """Return each way in that names users, by its key. Those that need no other server come first."""
    from aifei import mcp

    ways: dict[str, Authorize] = {}
    if guard.users is not None:
        tokens = {user.token or "": _own_user(guard, name) for name, user in guard.admitted_users.items()}
        ways["users"] = _Bearers(tokens, "This server needs the bearer token of one of its users.")
    if guard.login:
        ways["login"] = make_proxy(server, guard.login)
    for_tokens = guard.given(but=("users", "login", "function", "introspection", "keep_ids"))
    if guard.introspection:
        ways["introspection"] = mcp.Introspection(**guard.introspection.given(), **for_tokens)
    elif guard.issuer:
        ways["issuer"] = mcp.JwtAuth(**for_tokens)
    if guard.function:
        ways["function"] = guard.function.function()
    return ways


def make_proxy(server: ServerConfig, login: ProxyConfig) -> "OAuthProxy":
    """Return the login proxy that `login` describes, by default at the server's own URL and path."""
    from aifei.mcp import OAuthProxy

    if not (login.base_url or server.base_url):
        raise login.error("", "needs `baseUrl`, the URL at which browsers reach this server")
    settings: dict[str, Any] = {"base_url": server.base_url, "path": server.base_path}
    settings |= login.given(but=("admit",))
    if login.admit:
        settings["allow"] = login.admit.function()
    settings["clients"] = {id: client.given() for id, client in (login.clients or {}).items()}
    with login.blamed():
        return OAuthProxy(**settings)


def named_user(guard: GuardConfig, name: str) -> "User":
    """Return one of the named users, as handlers see them."""
    return replace(_own_user(guard, name), id=_id_of(guard, name))


def _id_of(guard: GuardConfig, name: str) -> str:
    return name if guard.main_way == "users" else f"token:{name}"


def _own_user(guard: GuardConfig, name: str) -> "User":
    from aifei.mcp import User

    entry = (guard.users or {})[name]
    return User(name, frozenset(scope for item in entry.scopes for scope in item.split()), entry.claims)


def token_guard(token: str) -> Authorize:
    """Return an `authorize` that admits the bearers of one token, and names no user."""
    return _Bearers({token: True}, _NEEDS_TOKEN, names_users=False)


class _Bearers:
    """An `authorize` that has a verdict for each of some fixed tokens."""

    _way = "token"

    def __init__(self, verdicts: Mapping[str, Any], refusal: str, *, names_users: bool = True) -> None:
        from aifei.mcp import Unauthorized

        self._refusal, self._names_users = functools.partial(Unauthorized, refusal), names_users
        # Tokens are looked up by their hashes, so the time that it takes tells nothing about them.
        self._known = {hashlib.sha256(token.strip().encode()).digest(): it for token, it in verdicts.items()}

    def __call__(self, request: Any) -> Any:
        scheme, _, given = request.raw.get(b"authorization", b"").partition(b" ")
        verdict = self._known.get(hashlib.sha256(given.strip()).digest())
        if verdict is None or scheme.lower() != b"bearer":
            raise self._refusal()
        return verdict


class _Closed(_Bearers):
    """Stands for a way that the file no longer has, or that a failed reload has closed. Others keep their prefixes."""

    def __init__(self, key: str) -> None:
        super().__init__({}, _CLOSED)
        self._way = {"users": "token", "issuer": "jwt", "introspection": "opaque"}.get(key, key)


def lost_access(old: GuardConfig | None, new: GuardConfig | None) -> list[str]:
    """Return the named users who were removed or disabled, or whose token was replaced or is gone."""
    before, after = old.admitted_users if old else {}, new.admitted_users if new else {}
    lost = [name for name, user in before.items() if name not in after or after[name].token != user.token]
    return [_id_of(old, name) for name in lost] if old else []


def check_ids_stay(old: GuardConfig | None, new: GuardConfig) -> None:
    """Raise `ConfigError` if adding or removing a way would change the ids of users, unless the file says so."""
    if not old or new.keep_ids or (way := old.main_way) == new.main_way:
        return
    if way in new.ways or new.main_way in old.ways:
        loss = "would give users new ids, without their keys, state and blocks"
        raise new.error("", f"{loss}; add `keepIds: {way}`")


def rights_changed(old: GuardConfig | None, new: GuardConfig | None) -> bool:
    """Tell whether a caller who is still admitted may now have other scopes or claims."""
    if not (old and new) or old.users is None or new.users is None:
        return bool(fingerprint(old) != fingerprint(new))
    if fingerprint(old.given(but=("users",))) != fingerprint(new.given(but=("users",))):
        return True
    staying = old.admitted_users.keys() & new.admitted_users.keys()
    return any(named_user(old, name) != named_user(new, name) for name in staying)
