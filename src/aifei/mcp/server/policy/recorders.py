"""Turns a server's audit log and metrics on and off, at its start and at each reload."""

import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..auth.access import Access
from ..catalog.catalog import Catalog
from ..core.identity import Request
from ..core.lifecycle import Loop, Service
from ..core.observer import FinishedCall, Observer
from ..routes import Response, Route

if TYPE_CHECKING:
    from .audit import Audit
    from .metrics import Metrics

_log = logging.getLogger("aifei.mcp")


class Recorders(Service):
    """The audit log and the metrics that the latest options ask for. Until one is on, no call passes through here."""

    def __init__(self, name: str, observer: Observer, access: Access, catalog: Catalog, routes: list[Route]) -> None:
        self._name, self._observer, self._access, self._catalog, self._routes = name, observer, access, catalog, routes
        self._audit: Audit | None = None
        self._audit_settings: tuple[Any, Any] = None, ()
        self._audits: list[Audit] = []  # One that was replaced may still have lines to write.
        self._metrics: Metrics | None = None  # It keeps its counts while it is off.
        self._has_metrics = False
        access.on_refused.append(self._record_http)

    def use(self, options: Mapping[str, Any]) -> None:
        """Follow a server's options. Raises OSError if the audit log cannot be written, and ImportError."""
        self._use_audit(options)
        self._use_metrics(options)

    def reload(self, options: Mapping[str, Any]) -> None:
        """Follow other options. What cannot be changed is logged, because the rest of a reload may take rights away."""
        for name, use in ("audit", self._use_audit), ("metrics", self._use_metrics):
            try:
                use(options)
            except (OSError, ImportError) as error:
                _log.error("`%s` stays as it was: %s", name, error)

    def _use_audit(self, options: Mapping[str, Any]) -> None:
        where, details = settings = options.get("audit") or None, options.get("audit_details", ())
        if settings == self._audit_settings:
            return
        audit = None
        if where:
            from .audit import Audit

            self._audits.append(audit := Audit(None if where is True else where, details))
        self._observer.use_log(audit)
        if self._audit and where != self._audit_settings[0]:  # A log that stops says so.
            self._audit.record_event("audit", None, None, "ended", {})
        self._audit, self._audit_settings = audit, settings

    def _use_metrics(self, options: Mapping[str, Any]) -> None:
        if options.get("metrics") and self._metrics is None:
            from .metrics import Metrics

            self._metrics = Metrics(self._name, self._catalog)
            self._routes.append(Route("/metrics", self._page, ["GET"]))
            self._observer.watch(self._count)
        self._has_metrics = bool(options.get("metrics"))

    def _page(self, request: Request) -> Response:
        return self._metrics.page(request) if self._metrics and self._has_metrics else Response("Not found", 404)

    def _count(self, calls: Sequence[FinishedCall]) -> None:
        if self._metrics and self._has_metrics:
            self._metrics.record(calls)

    def _record_http(self, request: Request, status: int, reason: str) -> None:
        if self._audit:
            self._audit.record_http(request, status, reason)
        if self._metrics and self._has_metrics:
            self._metrics.record_http(request, status, reason)

    async def close(self) -> None:
        """Write what each audit log still has."""
        self._observer.flush()
        for audit in self._audits:
            await audit.close()

    def leave(self, loop: Loop) -> None:
        """Record the calls of a loop that may not run again."""
        self._observer.flush()

    def reopen(self) -> None:
        """Let audit lines wait for the disk again."""
        for audit in self._audits:
            audit.reopen()

    def has_lost_data(self) -> bool:
        """Tell whether any audit line was lost."""
        self._observer.flush()
        return any(audit.has_lost_data() for audit in self._audits)
