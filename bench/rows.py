"""What is measured, and the goal of each row. The trials of one group take turns, so their figures can be compared."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from bench import measures as m
from bench.driver import HANDSHAKE
from bench.lab import Setup
from bench.servers.company import UPSTREAMS

MB = 1_000_000
NAMES = {
    "typescript": "TypeScript SDK",
    "mcp-proxy": "PyPI mcp-proxy",
    "npm-mcp-proxy": "npm mcp-proxy",
    "floor": "a bare protocol",
    "aiohttp": "bare aiohttp",
}


@dataclass(frozen=True)
class Trial:
    """One contestant doing one kind of work. Each round takes one sample of it."""

    setup: Setup
    work: tuple = ("echo",)  # A function of `bench.work`, and its arguments.
    in_flight: int = 1
    measure: Callable = m.calls
    unit: str = "/s"
    job: str = ""  # A function of `bench.clients.*`.
    who: str = "aifei"
    name: str = "aifei"  # It is unique in its group.

    def by(self, *contestants):
        """Return the same trial for other contestants."""
        return tuple(replace(self, who=who, name=NAMES.get(who, who)) for who in contestants)


@dataclass(frozen=True)
class Row:
    """One line of a table. The ratio and the goal are over the best of `rivals`, and `beside` is only shown."""

    title: str
    ours: Trial
    rivals: tuple[Trial, ...]
    goal: float | None = None
    beside: tuple[Trial, ...] = ()

    @property
    def is_share(self):
        """Whether its rival is a limit, of which it is to reach a share."""
        return self.goal is not None and self.goal < 1

    @property
    def trials(self):
        return (self.ours, *self.rivals, *self.beside)


def stdio(kit="echo", size=0, **era):
    return Setup("stdio", kit, size, **era)


def http(kit="echo", size=0, **era):
    return Setup("http", kit, size, **era)


def wrk(setup, *work, **options):
    return Trial(setup, work or ("echo",), 32, **{"measure": m.wrk_calls} | options)


def piped(setup, *work, in_flight=32, **options):
    return Trial(setup, work or ("echo",), in_flight, **options)


def library(setup, *work, job="client", in_flight=16, **options):
    return Trial(setup, work or ("echo",), in_flight, m.library, job=job, **options)


def versus(title, ours, goal=None, rivals=("mcp",), beside=()):
    return Row(title, ours, ours.by(*rivals), goal, ours.by(*beside))


def http_rows():
    plain = wrk(http())
    peers, asgi = plain.by("mcp", "fastmcp"), wrk(http("asgi"), name="asgi")
    bare_asgi = replace(asgi, who="floor", name="a bare ASGI app")
    return [
        Row("`run_http`, stateless", plain, peers, 12, plain.by("typescript")),
        Row("`run_http`, with all policies on", wrk(http("policies"), name="policies"), peers, 8),
        Row("`asgi()` on uvicorn", asgi, (bare_asgi,), 0.75),
    ]


def gateway_rows():
    ours, guarded = wrk(http("gateway", **OLD)), wrk(http("guards", **OLD), name="guards")
    peers = ours.by("mcp-proxy", "fastmcp")
    return [
        Row("Gateway with policy on", ours, peers, 10),
        Row("Gateway with all guards on", guarded, peers, 8),
        Row("The same, against policy alone", guarded, (ours,), 0.8),
    ]


def company_rows():
    def row(title, work):
        crowd = wrk(http("company", 200), work, UPSTREAMS, name=f"{work} of 200 users")
        return Row(title, crowd, (replace(crowd, setup=http("company", 1), name=f"{work} of one user"),), 0.8)

    return [
        row(f"Gateway with 200 users, {UPSTREAMS} upstreams and search", "calls"),
        row("The same, searching", "searches"),
    ]


def token_rows():
    unguarded = wrk(http(), name="aifei with no token")
    return [
        Row(f"HTTP, 10 repeated `{name}` tokens", wrk(http(kit, 10), name=name), (unguarded,), 0.85)
        for name, kit in [("OAuthProxy", "proxy"), ("Introspection", "introspection")]
    ]


def unentered_rows():
    return [
        Row(
            f"{name} client with no `async with`",
            library(setup, job="unentered", name=name),
            (library(setup, name=f"the {name} client with it"),),
        )
        for name, setup in [("HTTP", http()), ("stdio", stdio())]
    ]


def workers(count):
    return wrk(http("workers", count), "echo", 0, "compute", name=f"aifei with {count} worker{'s' * (count > 1)}")


OLD = {"era": HANDSHAKE}
BOTH, FAST, NODE, FULL = ("mcp", "fastmcp"), ("fastmcp",), ("typescript",), stdio("full")

# fmt: off
HEADLINE = {
    "http": http_rows(),
    "session": [versus("`run_http`, in a session", wrk(http(**OLD)), 15, beside=FAST)],
    "stdio": [versus("stdio, 32 in flight", piped(stdio()), 48, beside=FAST + NODE)],
    "start": [versus("stdio, from process start to first result", Trial(stdio(), measure=m.first_result, unit="ms"), 7,
                     beside=FAST + NODE)],
    "client": [versus("Client over HTTP, 16 in flight", library(http()), 0.9, ["aiohttp"], BOTH)],
    "gateway": gateway_rows(),
    "company": company_rows(),
}

EXTRA = {
    "real-work": [versus("A tool that reads Redis and calls an HTTP API", wrk(http("real"), "echo", 0, "look_up"),
                         beside=FAST)],
    "api": [versus("A tool from an OpenAPI document", wrk(http("api"), "items", 10), rivals=["fastmcp"])],
    "agent": [versus("An agent's turn with 5 tools", library(stdio("tools", 5), job="agent", in_flight=1, unit="ms"), 2,
                     ["pydantic-ai"])],
    "npm-gateways": [versus("Gateway with policy on, against npm gateways", wrk(http("gateway", **OLD)), 2,
                            ["npm-mcp-proxy", "supergateway"])],
    "protocol": [versus("`run_http`, against httptools alone", wrk(http()), rivals=["floor"])],
    "workers": [Row("2 workers, with a tool that computes", workers(2), (workers(1),))],
    "tokens": token_rows(),
    "unentered": unentered_rows(),
    "latency": [versus("HTTP, 99th percentile of latency", wrk(http(), measure=m.wrk_p99, unit="ms"), 2)],
    "memory": [versus("stdio, resident memory", Trial(stdio(), measure=m.memory, unit="MB"), 2.5)],
    "one-at-a-time": [versus("stdio, one call at a time", Trial(stdio()), 4)],
    "listing": [versus("stdio, a listing of 500 tools", piped(stdio("tools", 500), "listing", 500, in_flight=4), 30)],
    "threads": [versus("HTTP, a plain `def`", wrk(http("full"), "echo", 0, "plain"), 2)],
    "waiting": [versus("HTTP, 200 calls that wait 50 ms", Trial(http("full"), ("echo", 0, "wait"), 200), 2)],
    "arguments": [versus("stdio, an argument of 1,000 pydantic models", piped(FULL, "total", 1000, in_flight=4), 2)],
    # Large replies overlap, or the time that the driver takes to read one would count as the server's.
    "image": [versus("stdio, an image of 1 MB", piped(FULL, "image", MB, in_flight=2), 2)],
    "results": [versus("stdio, a result of 10,000 rows", piped(FULL, "rows", 10_000, in_flight=2), 2)],
    "progress": [versus("HTTP, 100 progress reports", Trial(http("streams"), ("steps", 100)), 2)],
    "questions": [versus("HTTP, a stateless elicitation", Trial(http("full"), ("ask",), 16), 2)],
    "tasks": [versus("HTTP, a task polled to its end", Trial(http("tasks"), in_flight=16), 2, ["fastmcp"])],
    "sse": [versus("Legacy SSE, 16 in flight", Trial(Setup("sse", **OLD), in_flight=16), 2)],
    "redis": [Row("HTTP, a session on Redis", wrk(http("redis", **OLD)), (wrk(http(**OLD), name="in memory"),), 0.7)],
    "stdio-client": [versus("Client over stdio, 16 in flight", library(stdio()), 6)],
    "sync-client": [versus("`SyncClient` over HTTP", library(http(), job="blocking", in_flight=1), 2)],
    "command": [versus("`aifei call`, from start to exit", Trial(stdio(), measure=m.command_line, unit="ms"), 4,
                       ["fastmcp"])],
    "many-tools": [versus("An agent's turn with 500 tools",
                          library(stdio("tools", 500), job="agent", in_flight=1, unit="ms"), 2, ["pydantic-ai"])],
}
# fmt: on

SETS = {"headline": HEADLINE, "extra": EXTRA}
GROUPS = HEADLINE | EXTRA
