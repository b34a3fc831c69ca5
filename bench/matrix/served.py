"""The features of a server. Each says how to set it up in Python and in `app.yml`, and which request to time."""

import logging
import os
import re
import time

from aifei.mcp import Client, Context, Depends, ImageContent, Server, User
from bench import work
from bench.servers import real, tools

from .feature import Feature

INTERFACES = {
    "http": "`run_http`",
    "asgi": "`asgi()`",
    "stdio": "stdio",
    "app": "`app.yml`",
    "local": "`Client.local`",
    "sync": "`SyncClient`",
    "provider": "`Provider`",
    "agent": "`Agent`",
    "command": "Command",
}
ON_HTTP = ("http", "asgi", "app")
NEVER_REACHED = "100000000/minute"


def all_but(*interfaces):
    return tuple(name for name in INTERFACES if name not in interfaces)


class Served(Feature):
    """By default, this is a server with one tool that returns its argument."""

    interfaces = tuple(INTERFACES)
    verbose = False

    def tools(self):
        return [tools.echo]

    def options(self):
        """Return the keywords of `Server`."""
        return {}

    def add_to(self, server):
        """Give the server what is neither a tool nor an option."""

    def settings(self):
        """Return the keys of `ai.mcp.server`. Most are the options in camel case."""
        return {re.sub("_(.)", lambda found: found[1].upper(), name): value for name, value in self.options().items()}

    def upstreams(self):
        """Return the entries of `ai.mcp.servers`."""
        return {}

    def work(self):
        return work.echo()

    def first(self):
        """Return the requests to make once, before any is timed."""
        return []

    def hosting(self):
        """Return the keywords of `run_http`."""
        return {"port": self.port}

    def serve_options(self):
        """Return the same for `aifei serve`."""
        return ["--port", str(self.port)]

    async def tokens(self):
        return [f"token-{number}" for number in range(self.users)]

    def server(self):
        known = {f"Bearer token-{number}": User(f"user{number}") for number in range(self.users)}
        guard = {"authorize": lambda request: known.get(request.headers.get("authorization"))} if known else {}
        server = Server("bench", **guard | self.options())
        for function in self.tools():
            server.tool(function)
        self.add_to(server)
        return server

    def config(self):
        upstreams = {name: {"prefix": "", **entry} for name, entry in self.upstreams().items()}
        users = {f"user{number}": {"token": f"token-{number}"} for number in range(self.users)}
        functions = [f"bench.matrix.imported:{function.__name__}" for function in self.tools()]
        server = {"expose": list(upstreams), "functions": functions} | ({"auth": {"users": users}} if users else {})
        return {"mcp": {"servers": upstreams, "server": server | self.settings()}}


class ManyTools(Served):
    def tools(self):
        return list(tools.many_tools(self.size))

    def work(self):
        return work.echo(0, f"tool_{self.size - 1}")


class ManyUsers(Served):
    small = 10
    interfaces = all_but("stdio", "command")  # These have one caller.
    users = property(lambda self: self.size)


async def rows(count: int) -> dict:
    return tools.table(count)


class Rows(Served):
    small = 100

    def tools(self):
        return [rows]

    def work(self):
        return work.rows(self.size)


class Plain(Served):
    title, small = "No feature, for comparison; characters", 100

    def work(self):
        return work.echo(self.size)


class Limits(ManyTools):
    title, small = "Timeout, concurrency and rate limit; tools", 50

    def options(self):
        return {"timeout": 30, "max_concurrency": 4, "rate_limit": NEVER_REACHED}


class Shares(ManyUsers):
    title = "The same with each user's share; users"
    options = Limits.options


class ResultCap(Rows):
    title = "`max_result`; rows"

    def options(self):
        return {"max_result": 200_000}

    def first(self):
        return [work.failure("rows", {"count": 5000}, "max_result")]


def is_visible(user, entry):
    return entry.name[-1] in "02468"


class Visible(ManyTools):
    title, small, users = "A listing with `visible`; tools", 100, 1
    interfaces = all_but("agent")
    in_flight = 1  # A `Provider` would make one request for several listings.

    def options(self):
        return {"visible": is_visible}

    def settings(self):
        return {"visible": f"{__name__}:is_visible"}

    def work(self):
        return work.names([f"tool_{number}" for number in range(0, self.size, 2)])


class ShowErrors(Served):
    title, small = "`show_errors`; characters", 100

    def tools(self):
        async def fail(text: str) -> str:
            raise ValueError(text)

        return [fail]

    def options(self):
        return {"show_errors": True}

    def work(self):
        return work.failure("fail", {"text": "x" * self.size}, "x" * self.size)


class Audit(Plain):
    title, record = "Audit log with arguments and results; characters", ("audit.jsonl", "0123456789")

    def options(self):
        return {"audit": self.path("audit.jsonl"), "audit_details": ["arguments", "result"]}


class Metrics(ManyTools):
    title, small = "Metrics; tools", 20

    def options(self):
        return {"metrics": True}


class MetricsPage(Metrics):
    title, interfaces = "Reading `/metrics`; tools", ON_HTTP

    def first(self):
        return [work.echo(0, f"tool_{number}") for number in range(self.size)]

    def work(self):
        return work.page("/metrics", f'name="tool_{self.size - 1}"')


class WireTrace(Rows):
    title, record, verbose = "Wire trace; rows", ("stderr", "tools/call"), True

    def add_to(self, server):
        logging.basicConfig()
        logging.getLogger("aifei.wire").setLevel(logging.DEBUG)


class Dependencies(Served):
    title, small = "A chain of `Depends`; links", 2

    def tools(self):
        async def last() -> int:
            return 1

        def following(earlier):
            async def step(before: int = Depends(earlier)) -> int:
                return before + 1

            return step

        for _ in range(self.size - 1):
            last = following(last)

        async def links(count: int = Depends(last)) -> str:
            return str(count)

        return [links]

    def work(self):
        return work.call("links", {}, str(self.size))


class UnknownArguments(Served):
    title, small = "`unknown_arguments`; arguments", 10
    interfaces = all_but("command")  # It refuses them by itself.

    def options(self):
        return {"unknown_arguments": "ignore"}

    def work(self):
        return work.call("echo", {"text": "hello"} | {f"extra{number}": number for number in range(self.size)}, "hello")


class Frames(Rows):
    title = "A pandas result; rows"

    def tools(self):
        import pandas

        frame = pandas.DataFrame(tools.table(self.size)["rows"])

        async def rows(count: int) -> dict:
            return {"rows": frame}

        return [rows]


class State(Served):
    title, small, users = "`ctx.state`, set and get; list items", 100, 1

    def tools(self):
        value = [f"item {number}" for number in range(self.size)]

        async def remember(ctx: Context) -> str:
            await ctx.state.set("list", value)
            return (await ctx.state.get("list"))[-1]

        return [remember]

    def work(self):
        return work.call("remember", {}, f"item {self.size - 1}")


class FileContent(Served):
    title, small = "An image from a file; kB", 10
    interfaces = all_but("agent")  # The scripted model reads only text.

    def files(self):
        return {"image.png": tools.binary(1000 * self.size)}

    def tools(self):
        async def image(count: int) -> ImageContent:
            return ImageContent.from_file(self.path("image.png"))

        return [image]

    def work(self):
        return work.image(1000 * self.size)


class Folder(Served):
    title, small = "A read from `add_files`; files", 100
    interfaces = all_but("provider", "agent")  # These offer only tools.

    def files(self):
        return {f"manuals/{number}.md": f"Page {number}" for number in range(self.size)}

    def add_to(self, server):
        server.add_files(self.path("manuals"), uri="manual://")

    def settings(self):
        return {"files": {"manual://": "manuals"}}

    def work(self):
        return work.read(f"manual://{self.size - 1}.md", f"Page {self.size - 1}")


class AppPage(Served):
    title, small, interfaces = "An MCP App's page; kB", 10, Folder.interfaces

    def files(self):
        return {"page.html": "<p>row</p>" * 100 * self.size}

    def add_to(self, server):
        server.add_ui("ui://bench/page", self.path("page.html"))

    def settings(self):
        return {"ui": {"ui://bench/page": "page.html"}}

    def work(self):
        return work.read("ui://bench/page", self.files()["page.html"])


class Search(ManyTools):
    title, small = "Search; tools", 200

    def options(self):
        return {"search": True}

    def work(self):
        return work.search(self.size)


class Api(Served):
    title, small = "A tool from OpenAPI; rows", 100

    def files(self):
        return {"api.json": real.DOCUMENT}

    def add_to(self, server):
        server.add_api(self.path("api.json"), base_url=self.backend)

    def upstreams(self):
        return {"api": {"openapi": "api.json", "baseUrl": self.backend}}

    def work(self):
        return work.items(self.size)


class FastApi(Api):
    title = "A tool from a FastAPI app; rows"

    def add_to(self, server):
        from .api import app

        server.add_api(app)

    def upstreams(self):
        return {"api": {"fastapi": "bench.matrix.api:app"}}


class Overrides(Served):
    title, small = "Gateway, overrides; tools", 50

    def overrides(self):
        return {f"tool_{number}": {"name": f"new_{number}", "fixed": {"text": "fixed"}} for number in range(self.size)}

    def add_to(self, server):
        from aifei.mcp import Override

        changes = {name: Override(**fields) for name, fields in self.overrides().items()}
        server.mount(Client.stdio(*self.child), tools=changes)

    def upstreams(self):
        return {"child": {"command": self.child, "cwd": os.getcwd(), "tools": self.overrides()}}

    def work(self):
        return work.call(f"new_{self.size - 1}", {}, "fixed")


class OwnChildren(ManyUsers):
    """A handshake-era upstream may keep state, so each user gets a process of their own."""

    title, small = "Gateway, a child for each user; users", 1

    def add_to(self, server):
        server.mount(Client.stdio(*self.child, protocol="2025-11-25"))

    def upstreams(self):
        return {"child": {"command": self.child, "cwd": os.getcwd(), "protocol": "2025-11-25"}}

    def work(self):
        return work.echo(0, "tool_0")


class OwnCredentials(ManyUsers):
    title = "Gateway, a credential for each user; users"

    def tools(self):
        return []

    def add_to(self, server):
        server.mount(Client.http(self.upstream), headers=lambda user: {"Authorization": f"Bearer {user.id}"})

    def upstreams(self):
        return {"remote": {"url": self.upstream, "headers": {"Authorization": "Bearer ${user.id}"}}}


class Jwt(ManyUsers):
    title, interfaces = "`JwtAuth`; tokens", ON_HTTP

    def options(self):
        from aifei.mcp import JwtAuth

        return {"authorize": JwtAuth(self.backend, tools.AUDIENCE, jwks_url=f"{self.backend}/keys")}

    def settings(self):
        return {"auth": {"issuer": self.backend, "audience": tools.AUDIENCE, "jwksUrl": f"{self.backend}/keys"}}

    async def tokens(self):
        from bench import login

        claims = {"iss": self.backend, "aud": tools.AUDIENCE, "exp": int(time.time()) + 3600}
        return await login.signed(self.backend, [claims | {"sub": f"user{number}"} for number in range(self.size)])


class Opaque(ManyUsers):
    title, interfaces = "`Introspection`; tokens", ON_HTTP

    def options(self):
        return {"authorize": real.introspection(self.backend)}

    def settings(self):
        endpoint = {"url": f"{self.backend}/introspect", "clientId": "bench", "clientSecret": real.SECRET}
        return {"auth": {"introspection": endpoint, "audience": tools.AUDIENCE}}


def admit(account):
    return True


class LoginProxy(ManyUsers):
    title, interfaces = "`OAuthProxy`; tokens", ON_HTTP

    def options(self):
        return {"authorize": real.login_proxy(self.backend, self.port, self.path("logins.sqlite"))}

    def settings(self):
        login = {"provider": "github", "issuer": self.backend, "clientId": "bench", "clientSecret": real.SECRET}
        login |= {"admit": f"{__name__}:admit", "store": self.path("logins.sqlite")}
        return {"baseUrl": f"http://127.0.0.1:{self.port}", "auth": {"login": login}}

    async def tokens(self):
        from bench import login

        return await login.tokens(f"http://127.0.0.1:{self.port}", self.size)


class Routes(Served):
    title, small, interfaces = "Plain routes; routes", 10, ("http", "asgi")

    def add_to(self, server):
        async def item(request):
            return {"text": request.params["key"]}

        for number in range(self.size):
            server.route(f"/shelf{number}/items/{{key}}")(item)

    def work(self):
        return work.page(f"/shelf{self.size - 1}/items/hello", work.ECHOED)


class Tls(Plain):
    title, small, interfaces = "TLS; characters", 1000, ("http", "app")

    def files(self):
        from bench import login

        return {"tls.pem": login.certificate()}

    def hosting(self):
        return {"port": self.port, "tls": self.path("tls.pem")}

    def serve_options(self):
        return ["--port", str(self.port), "--tls-cert", self.path("tls.pem")]


class UnixSocket(Plain):
    title, small, interfaces = "A Unix socket; characters", 1000, Tls.interfaces

    def hosting(self):
        return {"unix_socket": self.path("socket")}

    def serve_options(self):
        return ["--unix-socket", self.path("socket")]


FEATURES = {
    "plain": Plain,
    "limits": Limits,
    "shares": Shares,
    "result-cap": ResultCap,
    "visible": Visible,
    "show-errors": ShowErrors,
    "audit": Audit,
    "metrics": Metrics,
    "metrics-page": MetricsPage,
    "wire-trace": WireTrace,
    "dependencies": Dependencies,
    "unknown-arguments": UnknownArguments,
    "pandas": Frames,
    "user-state": State,
    "file-content": FileContent,
    "folder": Folder,
    "app-page": AppPage,
    "tool-search": Search,
    "openapi": Api,
    "fastapi": FastApi,
    "overrides": Overrides,
    "own-children": OwnChildren,
    "own-credentials": OwnCredentials,
    "jwt": Jwt,
    "introspection": Opaque,
    "login-proxy": LoginProxy,
    "plain-routes": Routes,
    "tls": Tls,
    "unix-socket": UnixSocket,
}
