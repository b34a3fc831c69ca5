"""The one place where the parts of a server are made and connected. `server.py` has what users call."""

import asyncio
import functools
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any

from ... import concurrency
from ..protocol import messages, types
from .auth.access import Access
from .calls.entrance import Entrance
from .calls.forwarding import serve_forwarded
from .calls.parking import Parking
from .calls.replay import Replay
from .catalog.catalog import Catalog
from .catalog.following import Following
from .catalog.invoker import Invoker
from .catalog.methods import Listings, Uses
from .context import Contexts
from .core.admission import Admission
from .core.budgets import Budgets
from .core.dispatcher import Dispatcher
from .core.exchange import Exchange, Result
from .core.lifecycle import Lifecycle
from .core.methods import Method
from .core.pipeline import Phase, Pipeline
from .limits import Limits
from .options import Deployment
from .policy.install import add_policies, add_recorders, hiding_on_failure
from .policy.middleware import Middleware, MiddlewareStage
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
    from ...search import Embedder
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
        limits: Limits,
        lifespan: Callable[[], AbstractAsyncContextManager[Any]] | None,
        options: dict[str, Any],
        parts_of: Callable[[Any], "Parts"],
    ) -> None:
        self.profile, self.limits, self.name, self._parts_of = profile, limits, profile.info.name, parts_of
        self.lifespan = Lifespan(lifespan, limits.drain)
        self._make_parts()
        self._fill_pipeline(options.get("show_errors", False))
        self._add_policies(options)

    def _make_parts(self) -> None:
        profile, limits = self.profile, self.limits
        self.access = Access()
        self.routes: list[Route] = []
        self.apps_behind: list[App | None] = []  # The host of `asgi()` runs their lifespans.
        self.catalog = catalog = Catalog(limits.mount_wait)
        self.budgets = budgets = Budgets(limits)
        self.cluster = cluster = Cluster(limits)
        self.sessions = sessions = Sessions(cluster, limits, budgets)
        self.notifier = notifier = Notifier(cluster, profile.changing, limits, budgets)
        self.following = following = Following(catalog)
        notifier.admitted, notifier.may_hear = following.admitted, following.may_hear
        notifier.on_follow = following.follow
        states = States(cluster, sessions, limits, budgets)
        self.contexts = Contexts(
            self.lifespan, states, limits, lambda: self.access.authorize, logs="logging" in profile.capabilities
        )
        self.replay, parking = Replay(cluster, self.name, limits.answer_timeout), Parking(cluster, limits, budgets)
        self.entrance = Entrance(cluster, sessions, parking, self.replay)
        self.pipeline = Pipeline(profile.capabilities)
        admission = Admission(self.pipeline.methods, profile.versions)
        self.dispatcher = Dispatcher(admission, sessions.notice, profile.info, limits, budgets)
        self.lifecycle = Lifecycle(self.dispatcher, [self.lifespan, cluster, catalog, sessions, notifier, parking])
        self.lifecycle.services.insert(0, self.access)
        self.lifecycle.services.append(states)
        self.connector = Connector(self.dispatcher, notifier, cluster, limits)
        self.middleware = MiddlewareStage(self.contexts)
        self.gateways: list[Parts] = []  # The servers that this one is mounted in.
        catalog.notify = notifier.deliver
        catalog.on_change.append(lambda kind: notifier.announce(kind, self.lifecycle.loop))
        cluster.topics["exchange"] = functools.partial(serve_forwarded, self.dispatcher)

    def _fill_pipeline(self, show_errors: Any) -> None:
        pipeline, catalog, profile, limits = self.pipeline, self.catalog, self.profile, self.limits
        pipeline.add_stage(Phase.START, self.lifespan.stage)
        pipeline.add_stage(Phase.RESUME, self.entrance.stage)
        pipeline.add_stage(Phase.OBSERVE, trace_requests)
        self._invoker = Invoker(pipeline, self.entrance, self.contexts, show_errors)
        uses = Uses(catalog, self._invoker, self.contexts)
        # Middleware may ask questions of its own, and may change which entry a request names.
        self.entrance.foresee = lambda exchange: None if self.middleware.functions else uses.foresee(exchange)
        self.listen = Listen(
            self.notifier,
            self.sessions,
            self.cluster,
            limits,
            self.dispatcher,
            serves_resources=bool(profile.capabilities.get("resources", {}).get("subscribe")),
        )
        pipeline.add_methods(
            *Introduction(profile, self.sessions, self.cluster, self._describe_upstreams).methods(),
            *SessionSettings(self.sessions, self.notifier, limits).methods(),
            *self.listen.methods(),
            *Listings(catalog, limits.page_size, profile.cache_hints).methods(),
            *uses.methods(),
        )

    def _add_policies(self, options: dict[str, Any]) -> None:
        add_policies(self.pipeline, options, self.cluster, self.limits)
        services, routes = add_recorders(self.pipeline, self.dispatcher, self.access.on_refused, self.name, options)
        self.lifecycle.services[:0] = services  # They close last, so that they record everything.
        self.routes += routes
        if "visible" in options:
            self.catalog.visible = hiding_on_failure(options["visible"])

    def enable_search(self, embedder: "Embedder | None") -> None:
        """List only `search_tools`, `call_tool` and the pinned tools."""
        from .extensions.search import Search

        search = Search(self.catalog, embedder)
        self.catalog.arrange([search, *self.catalog.sources])
        self.catalog.narrow = search.narrow
        self.pipeline.add_stage(Phase.UNWRAP, search.stage)
        self.pipeline.add_policy(search.policy)

    def enable_tasks(self) -> None:
        """Turn the Tasks extension on, here and in the gateways that this server is mounted in."""
        if self.entrance.tasks is None:
            from .calls.tasks import Tasks

            self.entrance.tasks = tasks = Tasks(self.cluster, self.sessions, self.limits, self.budgets)
            self.listen.check_tasks = tasks.require
            self.lifecycle.services.append(tasks)
            self.pipeline.add_methods(*tasks.methods())
            self.profile.extensions[messages.TASKS_EXTENSION] = {}
            for gateway in self.gateways:
                gateway.enable_tasks()

    def configure(self, given: Deployment) -> None:
        """Apply the options of `Server.configure`."""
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
            exchange.ran = True
            caller, ctx = self.contexts.open(exchange)
            with caller:
                return dict(messages.plain(await concurrency.call(function, ctx)) or {})

        self.pipeline.add_methods(Method(name, handler, cacheable=cacheable))

    def add_middleware(self, function: Middleware) -> None:
        """Add a middleware inside those that are there."""
        if not self.middleware.functions:
            self.pipeline.add_stage(Phase.MIDDLEWARE, self.middleware)
        self.middleware.functions.append(function)

    @functools.cached_property
    def skills(self) -> "Skills":
        """The source of the server's own skills. The first use turns the Skills extension on."""
        from ..protocol.skills import EXTENSION
        from .extensions.skills import Skills

        if "resources" not in self.profile.capabilities:
            raise ValueError("Skills are read as resources, which this server's `capabilities` leave out.")
        skills = Skills(self.catalog, self._invoker.limited, self.limits.page_size, self.profile.cache_hints)
        self.catalog.arrange([skills, *self.catalog.sources])  # First, so that no template can shadow a skill.
        self.pipeline.add_methods(*self.mounts.skill_methods(skills.methods()) if self.is_gateway else skills.methods())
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
        from .gateway.mounts import Mounts

        def outer() -> list[Mounts]:
            return [gateway.mounts for gateway in self.gateways]

        mounts = Mounts(
            self.catalog,
            self.contexts,
            self.notifier,
            self.profile,
            self.limits,
            self._nest,
            outer,
            self._invoker.limited,
        )
        self.lifecycle.services.append(mounts)
        self.pipeline.add_stage(Phase.UNWRAP, mounts.page_calls.stage)
        self.pipeline.add_methods(mounts.bridge.method())
        self.pipeline.add_methods(*mounts.skill_methods(self.skills.methods() if "skills" in vars(self) else ()))
        return mounts

    def _nest(self, server: Any) -> "Inner":
        from .gateway.nested import Inner

        inner = self._parts_of(server)
        if self not in inner.gateways:
            inner.gateways.append(self)
        if inner.entrance.tasks:
            self.enable_tasks()
        parts = inner.access, inner.catalog, inner.cluster, inner.following, inner.lifecycle, inner.notifier
        opener = functools.partial(inner._open_inside, self)
        return Inner(*parts, inner.pipeline, inner.profile, inner.end_upstream_sessions, opener)

    def _open_inside(self, gateway: "Parts", key: str) -> None:
        """Serve as a mount. A server that has never served by itself shares state as the gateway's workers do."""
        if self.lifecycle.loop is None and self._redis is None:
            self.sessions.enabled &= gateway.sessions.enabled
            self._use_redis(gateway._redis, f"{gateway._namespace}/{key}/{self.name}")
        self.lifecycle.serve_here(reopen=True)

    async def _describe_upstreams(self, exchange: Exchange) -> str | None:
        if not self.is_gateway:
            return None
        instructions = await self.mounts.describe(exchange)
        self.dispatcher.introduce(self.profile.info)
        return instructions

    @functools.cached_property
    def http(self) -> "HttpService":
        """What serves HTTP."""
        from .transports.http.service import HttpService

        return HttpService(
            access=self.access,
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

    async def wait_for_calls(self) -> None:
        """Wait until the calls, reads and prompts that are running now have ended."""
        running = self.dispatcher.running
        calls = [exchange for exchange in running if exchange.method in types.ASKING_METHODS]
        while calls := [exchange for exchange in calls if exchange in running]:
            await asyncio.sleep(0.05)

    def count_sessions(self) -> int:
        """Count the handshake-era sessions that this worker knows, on all transports."""
        connected = [listener.session for listener in list(self.notifier.listeners) if listener.lasting]
        return len(self.sessions.known) + sum(bool(session and session.version) for session in connected)
