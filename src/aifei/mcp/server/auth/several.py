"""Several ways in at once, such as a login for people, fixed tokens for scripts and JWTs for services."""

import functools
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from ....concurrency import resolve
from ...protocol.errors import ToolError
from ..core.errors import MissingScopes, Refusal
from ..core.identity import Request, User
from ..core.observer import AuditEvent
from .unauthorized import Unauthorized

Way = Callable[[Request], Any]


class SeveralWays:
    """An `authorize` that admits whomever one of `ways` admits. They are asked in their order.

    The users of `main`, by default the first way, keep their ids, so adding a way loses nothing that they have stored.
    All others get their way's name and a colon in front. So does an id of `main` that begins like that, or is among
    `reserved`, which is why no id can come from two ways. `is_chosen` says that `main` was named on purpose, and so
    holds even if records have other ids. Raises TypeError if there is no way, or one is no function.
    """

    def __init__(
        self, ways: Sequence[Way], main: Way | None = None, reserved: Collection[str] = (), is_chosen: bool = False
    ) -> None:
        if not ways or not all(map(callable, ways)):
            raise TypeError("authorize must be a function, or a list of one or more of them.")
        self.ways, self.is_chosen = list(ways), is_chosen
        self._main, self.reserved = main or ways[0], frozenset(reserved)
        self._prefixes = _prefixes(ways)
        # An issuer that is asked about a token gets to see it, so it is not shown those that another way admits.
        self._asked = sorted(ways, key=lambda way: getattr(way, "_sends_tokens", False))
        described: list[Any] = [way for way in (self._main, *ways) if getattr(way, "metadata", None)]
        self._advertised: Any = described[0] if described else None
        self.metadata_url = getattr(self._advertised, "metadata_url", None)
        self.metadata = None
        if described:
            issuers = [url for way in described for url in way.metadata.get("authorization_servers", ())]
            self.metadata = described[0].metadata | {"authorization_servers": list(dict.fromkeys(issuers))}
        self.hosts = [host for way in ways for host in getattr(way, "hosts", ())]
        self.routes = [route for way in ways for route in getattr(way, "routes", ())]
        self._base_path = next(filter(None, (getattr(way, "_base_path", "") for way in ways)), "")

    async def __call__(self, request: Request) -> User | bool:
        """Return the verdict of the first way that admits a request. Otherwise raise the most telling refusal."""
        doubt: Exception | None = None
        challenge: Unauthorized | None = None
        for way in self._asked:
            try:
                verdict = await resolve(way(request))
            except Unauthorized as error:
                challenge = error if challenge is None or way is self._advertised else challenge
            except (Refusal, MissingScopes) as error:  # It knows the token, or cannot tell now.
                doubt = doubt or error
            else:
                if verdict is True:
                    return True
                if isinstance(verdict, User) or (isinstance(verdict, str) and verdict):
                    return self.named(way, User(verdict) if isinstance(verdict, str) else verdict)
        if refusal := doubt or challenge:
            raise refusal
        return False

    def names(self) -> list[str]:
        """Return the name of each way, that of `main` first."""
        names = [prefix.removesuffix(":") for prefix in self._prefixes]
        return [names.pop(self.ways.index(self._main)), *names]

    def named(self, way: Way, user: User) -> User:
        """Return a user of one way under the id that they have on this server."""
        if way is self._main and user.id not in self.reserved and not user.id.startswith(self._prefixes):
            return user
        return replace(user, id=self._prefixes[self.ways.index(way)] + user.id)

    def at_way(self, way: Way, user: User) -> User | None:
        """Undo `named`. Return None for a user who came in by another way."""
        prefix = self._prefixes[self.ways.index(way)]
        if user.id.startswith(prefix):
            return replace(user, id=user.id.removeprefix(prefix))
        return user if way is self._main and not user.id.startswith(self._prefixes) else None

    async def provider_token(self, user: User) -> str:
        """Return a user's token at the provider that they logged in with. Raises `ToolError` if they have none."""
        for way in self.ways:
            if (find := getattr(way, "provider_token", None)) and (own := self.at_way(way, user)):
                return str(await find(own))
        raise ToolError(f"The user {user.id!r} did not log in with a provider, and so has no token there.")

    def _each(self, method: str) -> list[Callable[..., Any]]:
        return [getattr(way, method) for way in self.ways if hasattr(way, method)]

    def _use_redis(self, url: str | None) -> None:
        for use in self._each("_use_redis"):
            use(url)

    def _use_audit(self, audit: AuditEvent) -> None:
        def audit_for(way: Way, event: str, user: User | None, *more: Any, **notes: Any) -> None:
            audit(event, self.named(way, user) if user else None, *more, **notes)

        for way in self.ways:
            if use := getattr(way, "_use_audit", None):
                use(functools.partial(audit_for, way))

    def _also_serve(self, resource: str) -> None:
        for serve in self._each("_also_serve"):
            serve(resource)

    def _scopes_to_ask(self, scopes: Iterable[str]) -> tuple[str, ...]:
        return tuple(getattr(self._advertised, "_scopes_to_ask", tuple)(scopes))

    async def close(self) -> None:
        """Close each way."""
        for close in self._each("close"):
            await resolve(close())


def _prefixes(ways: Sequence[Way]) -> tuple[str, ...]:
    """Name each way by its kind or its function. A name that is taken gets a number."""
    prefixes: list[str] = []
    for way in ways:
        given = getattr(way, "_way", None) or getattr(way, "__name__", type(way).__name__)
        name, number = re.sub(r"\W", "", given), 1
        while (prefix := f"{name}{number if number > 1 else ''}:") in prefixes:
            number += 1
        prefixes.append(prefix)
    return tuple(prefixes)
