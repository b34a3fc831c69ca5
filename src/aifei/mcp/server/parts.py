"""Where the parts of a server are made and connected. `server.py` has what users call."""

import asyncio
import functools
import os
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any

from msgspec import structs

from ... import concurrency
from ...options import declared
from ..protocol import messages, types
from ..protocol.errors import ToolError
from .auth.access import Access
from .calls.entrance import Entrance
from .calls.forwarding import serve_forwarded
from .calls.large_results import Burst
from .calls.parking import Parking
from .calls.replay import Replay
from .catalog.catalog import Catalog
from .catalog.entry import Entry, Policy
from .catalog.following import Following
from .catalog.functions import Conventions
from .catalog.health import Health, health_by_name
from .catalog.invoker import Invoker, exception_types
from .catalog.methods import Listings, Uses, foresee
from .catalog.source import Source
from .catalog.standing import as_served_now, lost_tool
from .context import Contexts
from .core.admission import Admission
from .core.budgets import Budgets
from .core.dispatcher import Dispatcher
from .core.exchange import Exchange, Inherited, Result
from .core.identity import User
from .core.lifecycle import Lifecycle, Service
from .core.methods import Handler, Method
from .core.observer import Observer
from .core.pipeline import Phase, Pipeline
from .core.rights import Rights, Standing
from .extensions.own_tools import OwnTools
from .limits import Limits
from .options import FIXED_LIMITS, Deployment, PolicyOptions
from .people_parts import PeopleParts
from .policy.approval import Approval, approver_scopes
from .policy.install import policies_for, report_calls, rules_in
from .policy.middleware import Middleware, MiddlewareStage
from .policy.recorders import Recorders
from .policy.redaction import blanker_for
from .policy.tracing import trace_requests
from .routes import Route
from .state.cluster import Cluster
from .state.introduction import Introduction, Profile
from .state.lifespan import Lifespan
from .state.notifications import Notifier
from .state.sessions import Sessions
from .state.subscriptions import Listen, SessionSettings
from .state.user_state import States
from .transports.connection import Connector

if TYPE_CHECKING:  # These are imported on first use, so that a server which does without them starts faster.
    from .calls.tasks import Tasks
    from .extensions.skills import Skills
    from .gateway.mounts import Mounts
    from .gateway.nested import Inner
    from .transports.http.asgi import App
    from .transports.http.service import HttpService


class Parts:
    """The parts of one server. Those that only some servers need are imported and made on first use.

    `options` are those of `Server`. `parts_of` returns the parts of another `Server`, so that it can be mounted.
    """

    def __init__(
        self,
        profile: Profile,
        lifespan: Callable[[], AbstractAsyncContextManager[Any]] | None,
        options: dict[str, Any],
        parts_of: Callable[[Any], "Parts"],
    ) -> None:
        self.profile, self.name, self._parts_of = profile, profile.info.name, parts_of
        self._own_info = profile.info  # A bridge later completes `profile.info` with its upstream's.
        self.limits: Limits = structs.replace(options.get("limits") or Limits())  # A reload changes this copy.
        self.lifespan = Lifespan(lifespan, self.limits)
        self.conventions = Conventions(options.get("unknown_arguments"), options.get("schema_hook"))
        self.tasks: Tasks | None = None
        self.folder = os.curdir  # Tells apart the stored records of servers that have one name.
        self._serves_single_sources = False
        self.gateways: list[Parts] = []  # The servers that this one is mounted in.
        self.options = options
        self.for_people = PeopleParts(self)
        self._make_state(options)
        self._make_pipeline(options)
        self._add_methods()

    def _make_state(self, options: dict[str, Any]) -> None:
        limits = self.limits
        self.access = access = Access()
        identify = functools.partial(access.identify, again=True)
        self.rights = Rights(
            identify, lambda: access.authorize is not None, lambda: bool(self.gateways), limits.recheck
        )
        access.on_admitted = self.rights.admitted
        access.screen = self.for_people.screen_first_user
        access.pages = lambda: self.for_people.people.routes() if access.authorize is not None else []
        self.deployment: Deployment = {}
        self.routes: list[Route] = []
        self.apps_behind: list[App | None] = []  # The host of `asgi()` runs their lifespans.
        self.catalog = catalog = Catalog(limits, *rules_in(options))
        catalog.redacts = bool(options.get("redact"))
        self.budgets = budgets = Budgets(limits)
        self.cluster = cluster = Cluster(limits, budgets.disk)
        self.sessions = sessions = Sessions(cluster, limits, budgets)
        self.following = Following(catalog)
        self.notifier = notifier = Notifier(cluster, self.following, self.profile.changing, limits, budgets)
        states, logs = States(cluster, sessions, limits, budgets), "logging" in self.profile.capabilities
        self.contexts = Contexts(
            self.lifespan, states, limits, lambda: self.access.authorize, lambda: self.for_people.account, logs=logs
        )
        self.replay, parking = Replay(cluster, self.name, limits), Parking(cluster, limits, budgets)
        burst = Burst(limits, budgets.disk)
        self.entrance = Entrance(cluster, sessions, parking, self.replay, self._foresee, lambda: self.tasks, burst)
        self.pipeline = Pipeline(self.profile.capabilities)
        admission = Admission(self.pipeline.methods, self.profile.versions)
        self.dispatcher = Dispatcher(admission, sessions.notice, self.profile.info, limits, budgets)
        services = [self.access, self.lifespan, cluster, catalog, sessions, notifier, parking, states, self.rights]
        self.lifecycle = Lifecycle(self.dispatcher, [*services, self.for_people], limits)
        self.connector = Connector(self.dispatcher, notifier, cluster, limits, self.rights)
        catalog.on_change.append(self._announce)
        cluster.topics["account"] = lambda payload, emit: self.for_people.account.hear(payload, emit)
        cluster.topics["exchange"] = functools.partial(serve_forwarded, self.dispatcher)
        cluster.topics["admin"] = lambda search, emit: self.for_people.admin.hear(search)
        cluster.on_joined.append(
            lambda: self.for_people.admin.blocks.refresh_soon() if access.authorize is not None else None
        )

    def _announce(self, source: Source | None, kind: str) -> None:
        if source is None:
            self.rights.review_soon()
        if source is None or source.exposed:
            self.notifier.announce(kind, self.lifecycle.home)
        else:
            self.notifier.tell(kind, lambda listener: listener.source == source.upstream)

    def _foresee(self, exchange: Exchange) -> Entry | None:
        # Middleware may ask questions of its own, and may change which entry a request names.
        entry = None if self.middleware.functions else foresee(self.catalog, exchange)
        return entry if entry and approver_scopes(entry, self.options.get("approve")) is None else None

    def _make_pipeline(self, options: dict[str, Any]) -> None:
        pipeline = self.pipeline
        pipeline.add_stage(Phase.START, self.lifespan.stage)
        pipeline.add_stage(Phase.START, self._screen_local_users)
        pipeline.add_stage(Phase.RESUME, self.entrance.stage)
        pipeline.add_stage(Phase.OBSERVE, trace_requests)
        parts = self.catalog, pipeline, self.lifecycle, self.rights, self.cluster, self.budgets, self.limits
        self.own_tools = OwnTools(*parts, lambda: self.sessions.enabled)
        self.own_tools.use(options)
        self.middleware = MiddlewareStage(self.contexts)
        self._approval = Approval(
            lambda *call: self.for_people.approvals.guard(*call),
            lambda entry, exchange: as_served_now(self.catalog, entry, exchange)[0],
        )
        self._invoker = Invoker(
            self.catalog,
            self.rights,
            self._policies(options),
            self.entrance,
            self.contexts,
            exception_types(options.get("show_errors")),
        )
        self.observer = Observer(functools.partial(report_calls, pipeline, self.dispatcher))
        self.access.audit = self.observer.audit
        self._recorders = Recorders(self.name, self.observer, self.access, self.catalog, self.routes)
        self._recorders.use(options)
        self.lifecycle.services.insert(0, self._recorders)  # They close last, so that they record everything.

    def _screen_local_users(self, method: Method, rest: Handler) -> Handler:
        """Hold a user who is named in this process, and so has not passed `authorize`, to the stored blocks."""

        async def screened(user: User, exchange: Exchange) -> Result:
            if screen := self.access.screen:
                await screen(user, False)
            return await rest(exchange)

        def run(exchange: Exchange) -> Awaitable[Result]:
            if (user := exchange.user) and exchange.request is None and self.access.authorize is not None:
                return screened(user, exchange)
            return rest(exchange)

        return run

    def _policies(self, options: dict[str, Any]) -> list[Policy]:
        policies = policies_for(options, self.cluster, self.limits, self.budgets, self._approval)
        # What search refuses counts against no limit, and nobody is asked about it.
        return [self.own_tools.search.policy, *policies] if self.own_tools.search else policies

    def replace_policies(self, given: dict[str, Any]) -> None:
        """Serve under other `PolicyOptions`, `search` and `code`. Running calls keep their limits."""
        before, kept = self.options, self.options.keys() - declared(PolicyOptions)
        self.options = options = {name: before[name] for name in kept} | given
        self.own_tools.use(options)
        self._invoker.use(self._policies(options), exception_types(options.get("show_errors")))
        self._recorders.reload(options)
        if any(options.get(name) != before.get(name) for name in ("visible", "overrides", "redact")):
            self.catalog.redacts = bool(options.get("redact"))
            self.catalog.use_rules(*rules_in(options))

    def replace_limits(self, limits: Limits) -> None:
        """Take these limits, except the `FIXED_LIMITS`. All parts share one object, and read it when they need it."""
        before = structs.replace(self.limits)
        for name in set(limits.__struct_fields__).difference(FIXED_LIMITS):
            structs.force_setattr(self.limits, name, getattr(limits, name))
        self.budgets.resize(self.limits)
        if limits.session_idle != before.session_idle:
            self.sessions.use_idle_time(limits.session_idle)
        if limits.recheck != before.recheck:
            self.rights.use_interval(limits.recheck)

    def _add_methods(self) -> None:
        catalog, profile, limits = self.catalog, self.profile, self.limits
        listen = Listen(
            self.notifier,
            self.sessions,
            self.cluster,
            limits,
            self.dispatcher,
            self.entrance.require_tasks,
            serves_resources=bool(profile.capabilities.get("resources", {}).get("subscribe")),
        )
        self.pipeline.add_methods(
            *Introduction(profile, self.sessions, self.cluster, self._describe_upstreams).methods(),
            *SessionSettings(self.sessions, self.notifier, limits).methods(),
            *listen.methods(),
            *Listings(catalog, limits.page_size, profile.cache_hints, self.own_tools.narrow).methods(),
            *Uses(catalog, self._invoker, self.contexts).methods(),
            Method("aifei/admin", self.for_people.serve_admin),
        )

    def serve_single_sources(self) -> None:
        """Let callers in this process ask for one source, and use it under its own names."""
        if not self._serves_single_sources:
            from .catalog.own_names import OwnNames

            self._serves_single_sources = True
            self.pipeline.add_stage(Phase.RESUME, OwnNames(self.catalog))

    def add_entry(self, entry: Entry) -> None:
        """Serve one of the server's own functions, in place of any that has its name. Any thread may call this."""

        def add() -> None:
            if entry.task:
                self.enable_tasks()
            self.catalog.local.put(entry)

        self.lifecycle.at_home(add)

    def add_service(self, service: Service) -> None:
        """Start and close something with the server. It closes after the server's own parts, which may use it."""
        self.lifecycle.at_home(lambda: self.lifecycle.services.insert(0, service))

    def enable_tasks(self) -> None:
        """Turn the Tasks extension on, here and in the gateways that this server is mounted in."""
        if self.tasks is None:
            from .calls.tasks import Tasks

            lost = functools.partial(lost_tool, self.catalog)
            self.tasks = tasks = Tasks(self.cluster, self.sessions, self.limits, self.budgets, lost)
            self.lifecycle.services.append(tasks)
            self.pipeline.add_methods(*tasks.methods())
            self.profile.extensions[messages.TASKS_EXTENSION] = {}
            for gateway in self.gateways:
                gateway.enable_tasks()

    def configure(self, given: Deployment) -> None:
        """Apply the options of `Server.configure`."""
        self.deployment = given
        self.access.configure(given.get("authorize"), given.get("allowed_origins", ()), given.get("allowed_hosts", ()))
        self.sessions.enabled = given.get("sessions", True)
        self._use_redis(given.get("redis"), self.name)
        self.access.use_redis(given.get("redis"))
        self.replay.sign_with(given.get("secret"))

    def _use_redis(self, url: str | None, namespace: str) -> None:
        self._redis, self._namespace = url, namespace
        self.cluster.use(url, namespace)

    def add_method(self, name: str, function: Callable[..., Any], *, cacheable: bool) -> None:
        """Serve a method whose function takes the `Context`, and returns the result."""

        async def handler(exchange: Exchange) -> Result:
            exchange.record.ran = True
            back, ctx = self.contexts.open(exchange)
            with back:
                return dict(messages.plain(await concurrency.call(function, ctx)) or {})

        self.pipeline.add_methods(
            Method(name, self.rights.guarding(lambda exchange, user: Standing.ALLOWED, handler), cacheable=cacheable)
        )

    def add_middleware(self, function: Middleware) -> None:
        """Add a middleware inside those that are there."""
        self.replace_middleware([*self.middleware.functions, function])

    def replace_middleware(self, functions: list[Middleware]) -> None:
        """Run these around each new request, the first one outermost."""
        if functions and not self.pipeline.has(Phase.MIDDLEWARE):
            self.pipeline.add_stage(Phase.MIDDLEWARE, self.middleware)
        self.middleware.functions = functions

    @functools.cached_property
    def skills(self) -> "Skills":
        """The source of the server's own skills. The first use turns the Skills extension on."""
        from ..protocol.skills import EXTENSION
        from .extensions.skills import Skills

        if "resources" not in self.profile.capabilities:
            raise ValueError("Skills are read as resources, which this server's `capabilities` leave out.")
        skills = Skills(self.catalog, self._invoker.limited, self.limits.page_size, self.profile.cache_hints)
        self.catalog.arrange([skills, *self.catalog.all_sources])  # First, so that no template can shadow a skill.
        if not self.is_gateway:  # Otherwise the mounts' methods serve these first.
            self.pipeline.add_methods(*skills.methods())
        self.profile.extensions[EXTENSION] = {"directoryRead": True}
        return skills

    async def end_upstream_sessions(self, user: str | None) -> None:
        """End one user's own sessions with all upstreams."""
        if self.is_gateway:
            await self.mounts.end_sessions(user)

    @property
    def is_gateway(self) -> bool:
        """Whether anything has ever been mounted."""
        return "mounts" in vars(self)

    @functools.cached_property
    def mounts(self) -> "Mounts":
        """The mounted servers."""
        from .gateway.mounts import MountingServer, Mounts
        from .policy.fetching import Fetching

        server = MountingServer(
            self.catalog,
            self.cluster,
            self.contexts,
            self.lifecycle,
            self.budgets,
            self.limits,
            self.notifier,
            self.profile,
            paced=Fetching(self.budgets, self.limits).paced,
            has_search=lambda: self.own_tools.search is not None,
            inner_of=self._nest,
            gateways=lambda: [gateway.mounts for gateway in self.gateways],
            inherited=self._passed_down,
            limited=self._invoker.limited,
            blanker_with=lambda own: blanker_for(self.options.get("redact"), own),
            own_skills=lambda: self.skills.methods() if "skills" in vars(self) else [],
        )
        mounts = Mounts(server)
        self.lifecycle.services += mounts, mounts.workers
        self.rights.holders.insert(
            0, lambda: [check for it in mounts.sources for check in it.checks(self.rights.user_now)]
        )
        self.pipeline.add_stage(Phase.UNWRAP, mounts.page_calls.stage)
        self.pipeline.add_methods(mounts.bridge.method(self.rights), *mounts.skills.methods())
        return mounts

    def _passed_down(self, exchange: Exchange) -> Inherited:
        """Return the settings that hold for this server in a request, for a server that is mounted in it."""
        ignores_unknown = self.conventions.ignores_unknown(exchange)
        outer, entry = exchange.inherited, exchange.record.entry
        return Inherited(
            self._invoker.shown_errors(exchange),
            ignores_unknown,
            self.lifespan.value_for(exchange),
            outer.approvals or (lambda: self.for_people.approvals),
            outer.fixed_names | entry.fixed_names if isinstance(entry, Entry) else outer.fixed_names,
        )

    def _nest(self, server: Any) -> "Inner":
        from .gateway.nested import Inner

        inner = self._parts_of(server)
        if self not in inner.gateways:
            inner.gateways.append(self)
        if inner.tasks:
            self.enable_tasks()
        parts = inner.access, inner.catalog, inner.cluster, inner.following, inner.lifecycle, inner.notifier
        opener = functools.partial(inner._open_inside, self)
        return Inner(
            *parts,
            inner.pipeline,
            inner.profile,
            inner.own_tools.search is not None,
            inner.end_upstream_sessions,
            opener,
        )

    def _open_inside(self, gateway: "Parts", key: str) -> None:
        """Serve as a mount. A server that has never served by itself shares state as the gateway's workers do."""
        if not self.lifecycle.has_served and self._redis is None:
            self.sessions.enabled &= gateway.sessions.enabled
            self._use_redis(gateway._redis, f"{gateway._namespace}/{key}/{self.name}")
        if self.lifecycle.open_here(hosts=False, reopen=True) is not asyncio.get_running_loop():
            raise ToolError(f"The mounted server {self.name!r} is being served on another event loop than its gateway.")

    async def _describe_upstreams(self, exchange: Exchange) -> str | None:
        if not self.is_gateway:
            return None
        instructions = await self.mounts.describe(exchange)
        self.dispatcher.introduce(self.profile.info)
        return instructions

    @functools.cached_property
    def http(self) -> "HttpService":
        """What serves HTTP."""
        from .transports.http.card import Card
        from .transports.http.service import HttpService

        return HttpService(
            card=Card(self._own_info, self.profile.versions, self.access, lambda: self.deployment),
            access=self.access,
            rights=self.rights,
            routes=self.routes,
            dispatcher=self.dispatcher,
            connector=self.connector,
            sessions=self.sessions,
            notifier=self.notifier,
            cluster=self.cluster,
            lifespan=self.lifespan,
            lifecycle=self.lifecycle,
            limits=self.limits,
        )

    async def disconnect_user(self, id: str) -> None:
        """End all that a user has on this worker."""
        for service in self.lifecycle.services:
            service.disconnect(id)
        await self.http.disconnect_user(id)
        await self.end_upstream_sessions(id)
        if self.access.authorize is not None:
            await self.for_people.approvals.end_requests_of(id)

    async def wait_for_calls(self) -> None:
        """Wait until the calls, reads and prompts that are running now have ended."""
        running = self.dispatcher.running
        calls = [call for call in running if call.method in types.ASKING_METHODS]
        while calls := [call for call in calls if call in running]:
            await asyncio.sleep(0.05)

    def upstream_health(self) -> dict[str, Health]:
        """Return the health of each mount and API by its name, as this worker has last seen it."""
        return health_by_name((it.upstream, it.health) for it in self.catalog.all_sources if it.upstream is not None)

    def count_sessions(self) -> int:
        """Count the handshake-era sessions that this worker knows, on all transports."""
        connected = [listener.session for listener in list(self.notifier.listeners) if listener.lasting]
        return len(self.sessions.known) + sum(bool(session and session.version) for session in connected)
