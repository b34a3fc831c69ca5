"""Each user's own credentials for an upstream, from the functions that `Server.mount` was given."""

import logging
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from ....concurrency import resolve
from ....redaction import credentials_filled_into, credentials_in_own_header, credentials_of_user_in, looked_up
from ...protocol.errors import RpcError, ToolError
from ...protocol.reasons import CallError, Reason
from ..context import Contexts
from ..core.exchange import CallState, Exchange
from ..core.identity import User
from ..user_login import takes_context

Credentials = dict[str, Any]
"""The `headers`, `env` and `auth` of one connection, and its `secrets`, each with the function that gave it."""

_log = logging.getLogger("aifei.mcp")


class CredentialHooks:
    """Asks a mount's `headers`, `env` and `auth` functions. Each takes the user, and may need the `Context` too."""

    def __init__(self, hooks: Mapping[str, Callable[..., Any]], contexts: Contexts) -> None:
        self._hooks = [(name, hook, takes_context(hook)) for name, hook in hooks.items()]
        self._contexts = contexts
        self._known: weakref.WeakKeyDictionary[CallState, list[tuple[User | None, Credentials]]] = (
            weakref.WeakKeyDictionary()
        )

    def _of(self, exchange: Exchange) -> Credentials:
        """Return what is known in this request. A user whose claims change during it needs other credentials."""
        known = self._known.setdefault(exchange.state, [])
        for user, credentials in known:
            if user == exchange.user:
                return credentials
        known.append((exchange.user, {}))
        return known[-1][1]

    def take(self, exchange: Exchange, credentials: Credentials) -> None:
        """Use credentials that another worker has been given for this request."""
        self._of(exchange).update(credentials)

    async def ask(self, exchange: Exchange, label: str) -> Credentials:
        """Return the caller's credentials. Raises `ToolError` if they have none, or what a function raises for them.

        The functions are asked once for each request of a client, since one of them may put a question to the user.
        """
        credentials = self._of(exchange)
        for name, hook, needs_context in self._hooks:
            if credentials.get(name) is not None:
                continue
            try:
                secrets: set[str] = set()
                given = await (
                    self._ask_with_context(hook, exchange, secrets) if needs_context else resolve(hook(exchange.user))
                )
                credentials[name] = given if name == "auth" else _as_texts(given)
                if name != "auth" and credentials[name]:
                    secrets |= _secrets_in(name, given, exchange.user)
                    secrets |= credentials_of_user_in(credentials[name].values(), getattr(exchange.user, "claims", {}))
                if secrets:
                    credentials["secrets"] = credentials.get("secrets", {}) | dict.fromkeys(secrets, name)
            except Exception as error:
                if isinstance(error, ToolError) or (isinstance(error, RpcError) and not error.remote):
                    raise
                if not isinstance(error, LookupError) and not (exchange.user is None and type(error) is AttributeError):
                    _log.exception("%s: its `%s` function failed", label, name)
                    raise ToolError(f"{label} needs your credential, which could not be looked up.") from None
                credentials[name] = None
            if credentials[name] is None:
                who = f"the user {exchange.user.id!r} has none" if exchange.user else "this caller is not logged in"
                raise CallError(f"{label} needs each user's own credential, and {who}.", Reason.CREDENTIAL_NEEDED)
        return credentials

    async def _ask_with_context(self, hook: Callable[..., Any], exchange: Exchange, secrets: set[str]) -> Any:
        """Ask one function. `secrets` gets each key and token of the user's that it looks up."""
        back, ctx = self._contexts.open(exchange)
        token = looked_up.set(secrets)
        try:
            with back:
                return await resolve(hook(exchange.user, ctx))
        finally:
            looked_up.reset(token)


def _secrets_in(kind: str, given: Mapping[str, Any], user: User | None) -> set[str]:
    """Return the credentials that are known by their origin. A variable may as well be a user's folder."""
    if kind == "env":
        return {it for value in given.values() for it in credentials_filled_into(value)}
    identity = (user.id, *user.claims.values()) if user else ()
    return {it for name, value in given.items() for it in credentials_in_own_header(name, value, identity)}


def _as_texts(given: Mapping[str, Any] | None) -> dict[str, str] | None:
    """Return headers or variables as text, or None if a value is missing. The client's own must not stand in."""
    if given and not isinstance(given, Mapping):
        raise TypeError(f"The function has to return a dict of names and values, not a {type(given).__name__}.")
    if not given or any(value is None or value == "" for value in given.values()):
        return None
    return {name: str(value) for name, value in given.items()}
