"""An API as a source of the catalog."""

import logging
from collections.abc import Callable
from typing import Any

from ....documents import ConfigError
from ....options import options_among, read_options
from ..catalog.entry import Entry
from ..catalog.health import Health
from ..catalog.overrides import SourceRules
from ..catalog.source import NO_GUARDS, Guards, Source
from ..core.budgets import Budgets
from ..core.exchange import Exchange
from ..core.spool import Disk
from ..limits import Limits
from ..lock.file import Locked
from ..lock.holding import HeldBack
from ..source_options import ApiOptions, SourceOptions
from .arguments import Arguments
from .credentials import Signer
from .document import Broken, Document, as_dict, as_text
from .loading import is_app, load
from .locked import blank_secrets_in, hold, refusal_of
from .operations import Operation, find_operations
from .outages import Outages
from .paths import Paths, split_template
from .schemas import Schemas
from .sending import Sender
from .servers import Servers
from .tool import OperationTool

_log = logging.getLogger("aifei.mcp")


class Api(Source):
    """The operations of an OpenAPI document or a FastAPI app, as tools. `Server.add_api` describes the options.

    `left_out` has the reason for each operation that cannot be used, under a label such as "GET /pets". `is_hosted`
    tells whether an app is served behind this server's own ASGI app, whose host then runs its lifespan.
    `health` is that of a source which outlasts this one. `disk` bounds an app's answers that wait on disk.

    Raises:
        ValueError: If the document cannot be read, or an option does not fit it.
        TypeError: If an option is unknown, or `api` is of no kind that can be read.
    """

    def __init__(
        self,
        api: Any,
        options: ApiOptions,
        limits: Limits,
        is_hosted: Callable[[Any], bool] = lambda app: False,
        health: Health | None = None,
        disk: Disk | None = None,
    ) -> None:
        super().__init__()
        self.health = health or self.health
        given = read_options(ApiOptions, options)
        document = load(api, given.get("base_url"), given.get("headers", {}))
        self.left_out: dict[str, str] = {}
        operations = find_operations(document, self.left_out)
        title = as_text(as_dict(document.root.get("info")).get("title"))[:60] or "api"
        shared: Any = options_among(SourceOptions, given)
        rules = SourceRules(**shared if "name" in shared or "prefix" in shared else shared | {"name": title})
        self.upstream, self.rules = rules.name, rules
        self._sender: Sender
        if is_app(api):
            from .in_process import InProcess

            own_host, managed = "base_url" in given, given.get("lifespan", True)
            self._sender = InProcess(
                api, limits, disk or Budgets(limits).disk, lambda: not managed or is_hosted(api), own_host
            )
            given.setdefault("base_url", "http://localhost")
        else:
            from .remote import Remote

            paths = Paths((operation.method, split_template(operation.path)[0]) for operation in operations)
            self._sender = Remote(paths, limits)
        tools = self._make_tools(document, operations, given)
        for label, reason in self.left_out.items():
            _log.warning("%s: %r is left out: %s", document.name, label, reason)
        if not tools and self.left_out:
            label, reason = next(iter(self.left_out.items()))
            raise ConfigError(f"{document.name}: no operation can be used. {label}: {reason}")
        if not tools:
            _log.warning("%s has no operations", document.name)
        if mistakes := rules.mistakes(tools):
            if not self.left_out:
                raise ValueError(f"{document.name} {mistakes[0]}")
            for mistake in mistakes:  # A rule may mean an operation that was left out, and that stops no other.
                _log.warning("%s %s", document.name, mistake)
        blank_secrets_in(tools)
        self.tools = self._fitting = tools  # As the document has them, and as the lock leaves them.
        self._operations = [operation.name for operation in operations]
        self._locked: Locked | None = None
        self._held_back: list[HeldBack] = []
        self._guards = NO_GUARDS
        self._serve()

    def _serve(self) -> None:
        if suspects := self.rules.unguarded(self._fitting, self._operations, self._guards):
            cause = "may have renamed an operation that an override guards"
            _log.warning("The API %r %s, so %d tools are left out", self.upstream, cause, len(suspects))
        self.tables["tools"].replace(self.rules.apply(tool for tool in self._fitting if tool.name not in suspects))

    def use_guards(self, guards: Guards) -> None:
        """Serve the operations that cannot have escaped one of these."""
        if guards != self._guards:
            self._guards = guards
            self._serve()

    def follow(self, earlier: SourceRules, guards: Guards) -> None:
        """Take over from an earlier document: its limits go on counting, and what it had listed stays known."""
        self.rules.shared.key, self._guards = earlier.shared.key, guards
        self.rules.listed_beside = earlier.listed_beside
        self._serve()

    def use_lock(self, locked: Locked | None) -> None:
        """Serve the locked definition of each operation that still fits it."""
        if locked != self._locked:
            self._locked = locked
            self._fitting, self._held_back = hold(self.rules.name, self.tools, locked) if locked else (self.tools, [])
            self._serve()

    async def unlisted(self, kind: str, name: str, exchange: Exchange) -> Entry | None:
        """Tell a caller that a tool is held back, if the rules would have served it as it was locked."""
        if kind != "tools" or not (self._locked and self._held_back):
            return None
        return refusal_of(name, self._locked, self._held_back, self.rules)

    def held_back(self) -> list[HeldBack]:
        """Return the operations that are new, or have a breaking or safety change."""
        return self._held_back

    def _make_tools(
        self, document: Document, operations: list[Operation], given: dict[str, Any]
    ) -> list[OperationTool]:
        servers = Servers(document, operations, given.get("base_url"), given.get("variables", {}))
        signer = Signer(document, operations, str(self.upstream), given.get("headers", {}), given.get("auth", {}))
        outages = Outages(self.rules.name, self.health)
        schemas, tools, homeless = Schemas(document), [], False
        for operation in operations:
            base_url, requirements = servers.base_url(operation), signer.requirements(operation)
            homeless = homeless or base_url is None
            operation.own_body = self.rules.body_of(operation.name)
            try:
                arguments = Arguments(document, schemas, operation, signer.supplied(requirements))
                tools.append(OperationTool(operation, arguments, base_url, requirements, signer, self._sender, outages))
            except (Broken, UnicodeError) as error:
                self.left_out[operation.label] = str(error)
            except RecursionError:
                self.left_out[operation.label] = "its schemas are nested too deeply"
        if homeless:
            _log.warning("%s names no server that can be called. Give `base_url`, or --base-url.", document.name)
        self._flows: list[Any] = []
        if signer.login and (base_url := next(filter(None, map(servers.base_url, operations)), None)):
            from .flows import flows_in

            self._flows = flows = flows_in(signer.schemes.values(), base_url.rstrip("/"))
            if flows and hasattr(signer.login, "_flows"):  # People's own logins ask `login_flows`.
                signer.login._flows = lambda: flows
        return tools

    def login_flows(self, prefix: str) -> list[Any]:
        """Return the OAuth endpoints that the document names, if the API has this prefix."""
        return self._flows if self.rules.shown("") == f"{prefix}_" else []

    def shown_name(self, own_name: str) -> str:
        """Return a tool's name with the prefix."""
        return self.rules.shown(own_name)

    async def close(self) -> None:
        """Close the connections to the API, or stop the app."""
        await self._sender.close()
