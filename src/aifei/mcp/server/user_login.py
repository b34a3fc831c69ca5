"""What mounts and APIs share about the functions that give a user's own credential."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from ..protocol.errors import RpcError
from ..protocol.reasons import CallError
from .context import Context
from .core.identity import User


class KeyNeeded(CallError):
    """The caller has to enter a key at their account page first."""


class UserLogin:
    """The `auth=` of a mount or an API to which each user logs in as themselves.

    `find` returns the caller's login. It is also told if the request is known to be a call of that upstream.
    `renew` gets a call's error -32042. If that asks for this login, as for a further scope, it waits for the person and
    returns True. It raises `ToolError` if they do not log in.
    """

    def __init__(
        self,
        find: Callable[[Context, bool], Awaitable[Any]],
        renew: Callable[[Context, RpcError], Awaitable[bool]] | None = None,
    ) -> None:
        self.find, self.renew = find, renew

    def __call__(self, user: User | None, ctx: Context) -> Awaitable[Any]:
        """Return the caller's login. Raises `ToolError` if they have none."""
        return self.find(ctx, False)


def takes_context(function: Callable[..., Any]) -> bool:
    """Tell whether a function needs the `Context` after the user."""
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return True
    except ValueError:  # A built-in may have no signature.
        pass
    return False
