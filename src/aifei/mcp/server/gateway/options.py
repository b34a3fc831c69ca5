"""A mount as a value: an upstream and its options."""

from typing import Any, Unpack

from ....options import options_among, read_options
from ...protocol.exchange import upstream_of
from ..catalog.overrides import SourceRules
from ..source_options import ConnectionOptions, MountOptions, SourceOptions


class Mount:
    """An upstream with the options of `Server.mount`, for `Server.replace_mounts`.

    docs/gateway.md describes mounts. These are the finer rules, which hold for `Server.mount` too.

    A mounted `Server` runs on the gateway's event loop, so it cannot serve on another one meanwhile. It may be a
    gateway itself, but a circle of mounts raises ValueError. Where it sets no `show_errors`, `unknown_arguments` or
    lifespan, and no `max_concurrency` for its threads, it inherits the gateway's. If it has no `redis` and has not
    served by itself, it keeps its `ctx.state`, rates and resources' updates in the gateway's, under the mount's name.

    Rules match the names, URIs and templates that the upstream lists. A tool's tags are those that a mounted `Server`
    gave it, or that FastMCP lists in `_meta`.

    The digest in `_meta["aifei/caller"]` depends on the gateway's name. If a caller names users of its own there,
    `_meta["aifei/account"]` makes them count as that caller. While Redis is away, only the worker that holds a user's
    session takes that user's calls.

    A function for `headers`, `env` or `auth` that asks a question has to look at `ctx.method`, because a stateless
    client can be asked only during a call, a read or a prompt.

    A stateless upstream gets the client's extensions with each request, and a user's own session declares those of the
    client that opened it. Every session declares MCP Apps, and the common one nothing else. An extension's notification
    goes to the user whose connection it came on, and is dropped if several have used that. `roots=False` passes no
    roots. Otherwise a session has a caller's roots before it gets their call.

    Metrics count the call of a tool that an upstream's search has left unlisted as `call_tool`. Of several such
    upstreams with no prefix, the first is asked. An unlisted URI starts no child. An incomplete listing is not
    cacheable. A tool's `execution` field is left out, since it offers only the tasks of 2025-11-25.

    Raises:
        TypeError: If the upstream is no `Client` or `Server`, or an option is unknown or does not fit it.
        ValueError: If a limit is invalid.
    """

    exposed = True

    def __init__(self, upstream: Any, /, **options: Unpack[MountOptions]) -> None:
        for name in ("headers", "env", "auth"):
            if (hook := options.get(name)) is not None and not callable(hook):
                raise TypeError(f"mount's `{name}` is a function of the user. Give what all users share to the Client.")
        given = read_options(MountOptions, options)
        self.upstream = upstream
        self.served, self.connection = options_among(SourceOptions, given), options_among(ConnectionOptions, given)
        self.hooks: dict[str, Any] = {name: given[name] for name in ("headers", "env", "auth") if name in given}
        self.rules = SourceRules(**self.served)
        self.remote = remote = upstream_of(upstream)
        if remote is None and not hasattr(upstream, "replace_mounts"):
            raise TypeError("mount takes a Server or a Client, such as Client.http(url).")
        for name in self.hooks:
            if not (remote and (remote.is_child if name == "env" else remote.is_http)):
                needed = "Client.stdio" if name == "env" else "Client.http or Client.sse"
                raise TypeError(f"mount's `{name}` needs an upstream made with {needed}.")


class HiddenMount(Mount):
    """A mount that clients do not get. Only a caller in this process that asks for it by its name does."""

    exposed = False
