"""The tools that a server's options add: those of search, `read_result` and `run_code`."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ..catalog.catalog import Catalog
from ..catalog.source import Source
from ..catalog.view import View
from ..core.budgets import Budgets
from ..core.exchange import Exchange
from ..core.lifecycle import Lifecycle
from ..core.methods import Handler, Method
from ..core.pipeline import Phase, Pipeline
from ..core.rights import Rights
from ..limits import Limits
from ..state.cluster import Cluster

if TYPE_CHECKING:  # These are imported on first use, so that a server which does without them starts faster.
    from ..state.kept import KeptResults
    from .kept import Keeping
    from .scripts.tool import Scripts
    from .search import Search

_OPTIONS = "search", "keep_results", "code"


class OwnTools:
    """Keeps the sources of these tools, and their stages, in step with the server's options.

    `has_sessions` tells whether the server keeps sessions.
    """

    def __init__(
        self,
        catalog: Catalog,
        pipeline: Pipeline,
        lifecycle: Lifecycle,
        rights: Rights,
        cluster: Cluster,
        budgets: Budgets,
        limits: Limits,
        has_sessions: Callable[[], bool],
    ) -> None:
        self._catalog, self._pipeline, self._lifecycle, self._rights = catalog, pipeline, lifecycle, rights
        self._cluster, self._budgets, self._limits, self._has_sessions = cluster, budgets, limits, has_sessions
        self.search: Search | None = None
        self._keeping: Keeping | None = None
        self._scripts: Scripts | None = None
        self._given: dict[str, Any] = dict.fromkeys(_OPTIONS)
        pipeline.add_stage(Phase.UNWRAP, self._unwrap)
        pipeline.add_stage(Phase.KEEP, self._keep)

    def use(self, options: Mapping[str, Any]) -> None:
        """Serve the tools that the options ask for, and no others. Kept results and running scripts go on."""
        given = {name: None if options.get(name) is False else options.get(name) for name in _OPTIONS}
        if given == self._given:
            return
        old = self._sources()
        self._scripts = self._all_scripts if given["code"] else None  # First, since it may lack its package.
        before, self._given = self._given, given
        if (given["search"], given["code"]) != (before["search"], before["code"]):
            self.search = None if given["search"] is None else self._make_search(given["search"])
        if given["keep_results"] != before["keep_results"]:
            self._keeping = None if given["keep_results"] is None else self._make_keeping(given["keep_results"])
        self._pipeline.compose_all()
        self._catalog.arrange([*self._sources(), *(it for it in self._catalog.all_sources if it not in old)])

    def narrow(self, view: View) -> View:
        """Return what a listing shows of a view."""
        for part in self.search, self._keeping:
            view = part.narrow(view) if part else view
        return view

    def _sources(self) -> list[Source]:
        return [source for source in (self._scripts, self._keeping, self.search) if source]

    def _unwrap(self, method: Method, rest: Handler) -> Handler:
        return self.search.stage(method, rest) if self.search else rest

    def _keep(self, method: Method, rest: Handler) -> Handler:
        return self._keeping.stage(method, rest) if self._keeping else rest

    def _make_search(self, ranks_with: Any) -> "Search":
        from .search import Search

        search = Search(self._catalog, None if ranks_with is True else ranks_with)
        if self._scripts:
            from .scripts.tool import with_signature

            search.show_with(with_signature)
        return search

    def _make_keeping(self, limit: int) -> "Keeping":
        from .kept import Keeping

        def can_return(exchange: Exchange) -> bool:
            return exchange.channel.persistent or self._has_sessions() or self._cluster.shared

        return Keeping(self._catalog, self._kept_results, limit, can_return)

    @functools.cached_property
    def _kept_results(self) -> "KeptResults":
        from ..state.kept import KeptResults

        self._lifecycle.services.append(records := KeptResults(self._cluster, self._limits, self._budgets))
        return records

    @functools.cached_property
    def _all_scripts(self) -> "Scripts":
        from .scripts.tool import Scripts

        scripts = Scripts(self._catalog, self._pipeline, self._rights, self._budgets, self._limits)
        self._lifecycle.services.append(scripts.sandbox)
        return scripts
