"""Keeps an API's health from the way in which its calls end."""

import logging

from ...protocol.errors import ToolError
from ...protocol.reasons import CallError, Reason
from ..catalog.health import Health
from ..core.identity import User

_log = logging.getLogger("aifei.mcp.outages")
_DOWN = (502, 503, 504)  # The API, or a proxy in front of it, says that it cannot serve.


class Unreachable(CallError):
    """A request got no answer. Its `cause` names the API's address, and `risk` says whether the API may have acted."""

    def __init__(self, cause: str, risk: str) -> None:
        super().__init__(f"{cause.rstrip('.')}. {risk}".rstrip(), Reason.UPSTREAM_DOWN)
        self.risk = risk


def as_shown_to(user: User | None, error: ToolError) -> str:
    """Return the text of a failed request. A server's users do not learn the API's address, which its log has."""
    return f"The API is unavailable. {error.risk}".rstrip() if user and isinstance(error, Unreachable) else str(error)


class Outages:
    """Logs the start and the end of each outage of one API, however many calls fail in between."""

    def __init__(self, name: str, health: Health) -> None:
        self._name, self._health = name, health

    def failed(self, text: str, reason: Reason) -> CallError:
        """Take note of a request that got no usable answer, and return its error."""
        if reason is Reason.CREDENTIAL_NEEDED:  # That says nothing of the API's health.
            return CallError(text, reason)
        if reason is not Reason.UPSTREAM_DOWN:
            self._health.note_error(text)
        elif self._health.failed(text):
            _log.warning("The API %r is unavailable: %s", self._name, text)
        return CallError(text, reason)

    def answered(self, status: int) -> Reason:
        """Take note of an answer. Return the call's reason, should it end as an error."""
        if status in _DOWN:
            return self.failed(f"It answered HTTP {status}.", Reason.UPSTREAM_DOWN).reason
        if self._health.answered():
            _log.warning("The API %r answers again.", self._name)
        if status >= 500:
            self._health.note_error(f"It answered HTTP {status}.")
        return Reason.BAD_ARGUMENTS if status in (400, 422) else Reason.UPSTREAM_ERROR
