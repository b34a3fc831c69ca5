"""How a failure is told to a person, and the cookies that tie the steps of a login to that one browser."""

import hmac
import logging
import secrets
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from ....oauth.errors import OAuthError, Refused
from ....protocol.errors import UNAVAILABLE, RpcError
from ...pages import Header, notice
from ...routes import Response, RouteRequest
from .errors import GrantError
from .vault import Vault

T = TypeVar("T")
Endpoint = Callable[[RouteRequest], Awaitable[Response]]

_log = logging.getLogger("aifei.mcp")
STEP_TTL = 600
FAILED = "The login cannot go on"
_OUTCOME_TTL = 86400  # For so long the last page of a login can be reloaded.
_LARGEST_COOKIE = 4000
_MOST_MARKS = 50
_START_AGAIN = "This page has expired, or was begun in another browser. Start again from your application."


@contextmanager
def as_grant_errors() -> Iterator[None]:
    """Turn any failure into what a stranger may be told. Only a no from the person or the provider is a refusal."""
    try:
        yield
    except GrantError:
        raise
    except OAuthError as error:
        _log.warning("A login cannot go on. %s", error)
        if isinstance(error, Refused) and error.error == "access_denied":
            raise GrantError("access_denied", "The login was refused or cancelled.") from None
        message = "The server could not complete the login with its login service. Its log has the cause."
        raise GrantError("server_error" if isinstance(error, Refused) else "temporarily_unavailable", message) from None
    except RpcError as error:
        raise GrantError(
            "temporarily_unavailable" if error.code == UNAVAILABLE else "invalid_request", error.message
        ) from None
    except Exception:
        _log.exception("A login failed")
        raise GrantError("server_error", "The server failed during the login. Its log has the cause.") from None


def for_people(endpoint: Endpoint, title: str = FAILED) -> Endpoint:
    """Make an endpoint show its refusals as pages with this title."""

    async def show(request: RouteRequest) -> Response:
        try:
            with as_grant_errors():
                return await endpoint(request)
        except GrantError as error:
            return notice(title, str(error), 400 if error.status == 401 else error.status)

    return show


class Browsers:
    """Keeps the state of a login in encrypted cookies, so a stranger who begins many costs the server nothing."""

    def __init__(self, vault: Vault, base_url: str) -> None:
        self._vault, self._origin = vault, "/".join(base_url.split("/")[:3])
        # Plain HTTP is allowed only on loopback, where some browsers would drop a Secure cookie.
        self._secure = base_url.startswith("https:")
        # Servers on one host share their cookies, whatever their ports and paths.
        self._prefix = f"{'__Host-' if self._secure else ''}aifei-{vault.derive('cookie names')[:8]}-"

    def _cookie(self, name: str, text: str, ttl: int) -> Header:
        attributes = f"Max-Age={ttl}; Path=/; HttpOnly; SameSite=Lax{'; Secure' if self._secure else ''}"
        return "set-cookie", f"{self._prefix}{name}={text}; {attributes}"

    def remember(self, name: str, value: Any) -> Header:
        """Return the header that makes a browser hold a value for one step. Raises `GrantError` if it is too large."""
        text = self._vault.seal(f"cookie {name}", value, STEP_TTL)
        if len(text) > _LARGEST_COOKIE:
            raise GrantError("invalid_request", "The application's request is too long.")
        return self._cookie(name, text, STEP_TTL)

    def forget(self, name: str) -> Header:
        """Return the header that makes a browser drop a value."""
        return self._cookie(name, "", 0)

    def recall(self, request: RouteRequest, name: str, kind: type[T]) -> T | None:
        """Return a value that this browser holds, or None."""
        return self._vault.unseal(f"cookie {name}", request.cookies.get(self._prefix + name, ""), kind)

    def _marks(self, request: RouteRequest) -> list[str]:
        """Return the random names that we gave this browser. Tabs that load at the same time each bring one."""
        names = [name.removeprefix(self._prefix) for name in request.cookies if name.startswith(f"{self._prefix}mark-")]
        return [mark for name in names[-_MOST_MARKS:] if (mark := self.recall(request, name, str))]

    def ticket(self, request: RouteRequest, purpose: str, value: Any) -> tuple[str, Header]:
        """Return the hidden field of a form that only this browser can send, and the cookie that goes with it."""
        mark = next(iter(self._marks(request)), None) or secrets.token_urlsafe(24)
        return self._vault.seal(f"{purpose} {mark}", value, STEP_TTL), self.remember(f"mark-{mark[:8]}", mark)

    def read_ticket(self, request: RouteRequest, purpose: str, kind: type[T]) -> T:
        """Return the value of a form's ticket. Raises `GrantError` if another browser or another site sent it."""
        if request.headers.get("origin", self._origin) == self._origin:
            for mark in self._marks(request):
                if (value := self._vault.unseal(f"{purpose} {mark}", request.form.get("ticket", ""), kind)) is not None:
                    return value
        raise GrantError("invalid_request", _START_AGAIN)

    def with_outcome(self, url: str, code: str, message: str) -> str:
        """Return a URL of ours that also says how a login ended, so that its page is the same after a reload."""
        return f"{url}{'&' if '?' in url else '?'}outcome={self._vault.seal('outcome', (code, message), _OUTCOME_TTL)}"

    def outcome(self, request: RouteRequest) -> str | None:
        """Return the message of `with_outcome` if there is one. Raises it as a `GrantError` if it came with a code."""
        code, message = self._vault.unseal("outcome", request.query.get("outcome", ""), tuple[str, str]) or ("", None)
        if code:
            raise GrantError(code, message or "")
        return message

    def depart(self, value: Any) -> tuple[str, Header]:
        """Return the `state` of a visit to an issuer, and the cookie that holds `value` until the browser is back."""
        state = secrets.token_urlsafe(24)
        return state, self.remember(f"login-{state[:8]}", (state, value))

    async def arrive(self, request: RouteRequest, kind: type[T]) -> tuple[str, T, Header]:
        """Return the `state` that a browser is back with, its value, and the header that removes its cookie.

        Raises `GrantError` unless this browser departed with that state, and `spend` has not been called with it.
        """
        state = request.query.get("state", "")
        name = f"login-{state[:8]}"
        held = self.recall(request, name, tuple[str, kind])  # type: ignore[valid-type]
        if held is None or not hmac.compare_digest(held[0].encode(), state.encode()):
            raise GrantError("invalid_request", _START_AGAIN)
        if await self._vault.renew(("state", state), STEP_TTL):
            raise GrantError("invalid_request", _START_AGAIN)
        return state, held[1], self.forget(name)

    async def spend(self, state: str) -> None:
        """Mark a state as used. Call this once the issuer has taken the code, so that strangers can store nothing."""
        if await self._vault.count(("state", state), STEP_TTL) > 1:
            raise GrantError("invalid_request", _START_AGAIN)

    def verifier(self, state: str) -> str:
        """Return the PKCE verifier of the visit with this state."""
        return self._vault.derive("verifier", state)

    def nonce(self, state: str) -> str:
        """Return the OpenID nonce of the visit with this state."""
        return self._vault.derive("nonce", state)
