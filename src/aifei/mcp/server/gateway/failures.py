"""What an upstream's failures mean for its health, and what a caller is told of them."""

import logging
from collections.abc import Callable

from ...protocol import errors
from ...protocol.errors import ToolError, TransportError
from ...protocol.framing import TooLarge
from ...protocol.reasons import CallError, Reason
from ..catalog.health import Health

_log = logging.getLogger("aifei.mcp")


class UpstreamFailure(CallError):
    """The upstream could not be asked, for a reason that is not the caller's."""


def _outcome(may_have_run: bool) -> str:
    return "The call may have run." if may_have_run else "The call did not run."


class Failures:
    """Keeps one upstream's `health`. With `is_per_user`, each user has a credential of their own there."""

    def __init__(self, label: Callable[[], str], health: Health, *, is_per_user: bool) -> None:
        self._label, self._health, self._is_per_user = label, health, is_per_user

    def note_fetch(self, failure: Exception | None) -> None:
        """Take note of how a fetch of the lists has ended."""
        if failure is None:
            self.note_answer()
        elif not self._refuses_user(failure):
            self._health.failed(failure)

    def note_answer(self) -> None:
        """Take note that the upstream has answered."""
        if self._health.answered():
            logging.getLogger("aifei.mcp.outages").warning("%s answers again.", self._label())

    def note_failed_call(self, error: Exception) -> None:
        """Log why a call got no result. One slow or large answer is no outage, and nor is one user's bad credential."""
        _log.warning("%s failed: %s", self._label(), error)
        if isinstance(error, errors.RequestTimeout | TooLarge):
            self._health.note_error(error)
        elif not self._refuses_user(error):
            self._health.failed(error)

    def _refuses_user(self, error: Exception) -> bool:
        """Tell whether the upstream has refused a credential that is one user's own."""
        return self._is_per_user and isinstance(error, TransportError) and error.status in (401, 403)

    def explain_disconnection(self, *, may_have_run: bool) -> ToolError:
        """Return the error of a call whose user's own connection was closed under it."""
        text = f"{self._label()} was disconnected, because your credential, your access or your session has ended."
        return CallError(f"{text} {_outcome(may_have_run)}", Reason.FORBIDDEN)

    def explain(self, error: Exception, *, may_have_run: bool) -> ToolError:
        """Return what a caller may know of a failure. Its own text can hold a command line or a child's stderr."""
        outcome = _outcome(may_have_run)
        if self._refuses_user(error):
            return CallError(f"{self._label()} refused your credential. {outcome}", Reason.CREDENTIAL_NEEDED)
        what, reason = "is unavailable", Reason.UPSTREAM_DOWN
        if isinstance(error, errors.RequestTimeout):
            what, reason = "timed out", Reason.UPSTREAM_TIMEOUT
        elif isinstance(error, TooLarge):
            what, reason = "sent a reply that is too large (max_message)", Reason.UPSTREAM_ERROR
        elif isinstance(error, TransportError) and error.status in (401, 403):
            what, reason = "refused the credential of the gateway", Reason.UPSTREAM_REFUSED
        return UpstreamFailure(f"{self._label()} {what}. {outcome}", reason)
