"""What is measured, and the goal of each row. The trials of one group take turns, so their figures can be compared."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from bench import measures as m
from bench.driver import HANDSHAKE
from bench.lab import Setup
from bench.matrix import cells
from bench.matrix.process import FEATURES as MATRIX

MB = 1_000_000
NAMES = {
    "typescript": "TypeScript SDK",
    "mcp-proxy": "PyPI mcp-proxy",
    "npm-mcp-proxy": "npm mcp-proxy",
    "floor": "a bare protocol",
    "released": "aifei 0.1.0",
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
    is_minor: bool = False  # The page leaves it out of its first table.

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


def cells_of(name):
    """Return a row for each interface of a feature. Its one rival is the same work at a tenth of the size."""
    feature = MATRIX[name]

    def trial(interface, size):
        return Trial(Setup(interface, name, size), measure=cells.measure, unit="µs", name=f"{interface} {size}")

    return [Row(each, trial(each, 10 * feature.small), (trial(each, feature.small),)) for each in feature.interfaces]


def http_rows():
    plain = wrk(http())
    peers, asgi = plain.by("mcp", "fastmcp"), wrk(http("asgi"), name="asgi")
    bare_asgi = replace(asgi, who="floor", name="a bare ASGI app")
    return [
        Row("`run_http`, stateless", plain, peers, 12, plain.by("typescript", "floor")),
        Row("`run_http`, against version 0.1.0", plain, plain.by("released"), 1.5, is_minor=True),
        Row("`run_http`, with all policies on; the peers with none", wrk(http("policies"), name="policies"), peers, 8),
        Row("`asgi()` on uvicorn", asgi, peers, 7, (bare_asgi,)),
    ]


def gateway_rows():
    ours = wrk(http("gateway", **OLD))
    return [
        versus("Gateway with policy on, against Python gateways", ours, 10, ("mcp-proxy", "fastmcp")),
        versus("Gateway with policy on, against npm gateways", ours, 2, ("npm-mcp-proxy", "supergateway")),
    ]


def client_rows():
    ours = library(http())
    return [
        versus("Client over HTTP, 16 in flight", ours, 12, BOTH, ["aiohttp"]),
        # A call may take 10% longer than one of aiohttp alone.
        Row("Client over HTTP, against aiohttp alone", ours, ours.by("aiohttp"), 0.91, is_minor=True),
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
BOTH, NODE, FULL = ("mcp", "fastmcp"), ("typescript",), stdio("full")

# fmt: off
HEADLINE = {
    "http": http_rows(),
    "session": [versus("`run_http`, in a session", wrk(http(**OLD)), 15, beside=NODE)],
    "gateway": gateway_rows(),
    "client": client_rows(),
    "real-work": [versus("A tool that reads Redis and calls an HTTP API", wrk(http("real"), "echo", 0, "look_up"))],
    "api": [versus("A tool from an OpenAPI document", wrk(http("api"), "items", 10), rivals=["fastmcp"])],
    "stdio": [versus("stdio, 32 in flight", piped(stdio()), 20, beside=NODE)],
    "start": [versus("stdio, from process start to first result", Trial(stdio(), measure=m.first_result, unit="ms"), 7,
                     beside=NODE)],
    "agent": [versus("An agent's turn with 5 tools", library(stdio("tools", 5), job="agent", in_flight=1, unit="ms"), 2,
                     ["pydantic-ai"])],
}

EXTRA = {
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

FEATURES = {name: cells_of(name) for name in MATRIX}
SETS = {"headline": HEADLINE, "features": FEATURES, "extra": EXTRA}
GROUPS = HEADLINE | FEATURES | EXTRA
