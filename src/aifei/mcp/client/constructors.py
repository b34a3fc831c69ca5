"""The ways to say where a server is."""

import itertools
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, Unpack

from ...options import read_options
from ..protocol.exchange import Servable, Transport
from .address import Address, Auth, Headers, as_text
from .options import ClientOptions
from .transports.child import Child

# Jedi does not follow `Self` here, and would show no method of the new client.
C = TypeVar("C", bound="Constructors")


class Constructors:
    """The ways to name a server, for the async client and the blocking one."""

    def __init__(self, make_transport: Callable[[], Transport] | Address, /, **options: Unpack[ClientOptions]) -> None:
        raise NotImplementedError

    @classmethod
    def stdio(
        cls: type[C],
        command: str | os.PathLike[str],
        /,
        *args: str | os.PathLike[str],
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        on_stderr: Callable[[str], Any] | None = None,
        **options: Unpack[ClientOptions],
    ) -> C:
        """Make a client of a server that runs as a child process.

        The child gets `env` and a few harmless variables of yours. `on_stderr` gets each line of its stderr.

        On Linux and macOS, one small `/bin/sh` process ends the children if your program is killed. Raises TypeError
        for a value in `env` that is None or bytes.
        """
        words = [os.fspath(word) for word in (command, *args)]
        limit = read_options(ClientOptions, options)["max_message"]
        return cls(Child(words, as_variables(env), cwd, on_stderr, limit, options.get("name")), **options)

    @classmethod
    def http(
        cls: type[C],
        url: str,
        *,
        headers: Headers | None = None,
        auth: Auth | None = None,
        unix_socket: str | os.PathLike[str] | None = None,
        **options: Unpack[ClientOptions],
    ) -> C:
        """Make a client of the server at a URL. If it speaks only legacy SSE, that is found out.

        `headers` is a dict, or a function that returns one and is called for each operation, where the caller is.
        `auth` is an `OAuth` or a `ClientCredentials`. With `unix_socket`, requests go to the socket at that path.
        Raises ValueError for a URL that is not HTTP.

        The URL of a Unix socket gives only the `Host` header and the path. A header's value that is None or bytes
        raises TypeError. After a 401 or 403, the headers function may be called again, with the caller's context
        variables.

        Of the redirects that it follows, the client remembers only a 308. One user gets at most three quarters of the
        file descriptors that calls may take, and users who wait take turns. A response's header may have up to 256 KiB.
        Sloppy replies are accepted where the meaning is plain: an id as text, a wrong media type, a byte order mark,
        `[]` or `true` for a capability, or an SSE endpoint that lacks a proxy's path prefix.
        """
        return cls(Address(url, headers, auth, legacy=False, unix_socket=unix_socket), **options)

    @classmethod
    def sse(
        cls: type[C],
        url: str,
        *,
        headers: Headers | None = None,
        auth: Auth | None = None,
        unix_socket: str | os.PathLike[str] | None = None,
        **options: Unpack[ClientOptions],
    ) -> C:
        """Make a client of a server that speaks legacy SSE. The arguments are as for `http`."""
        return cls(Address(url, headers, auth, legacy=True, unix_socket=unix_socket), **options)

    @classmethod
    def local(cls: type[C], server: Servable, *, user: Any = None, **options: Unpack[ClientOptions]) -> C:
        """Make a client of a server in this process. Its handlers see `user`, a `User` or an id, as `ctx.user`.

        A server with no host runs on the main thread's loop, or on the background loop for a client in any other
        thread. This client, like one with a transport of your own, has one connection for each loop. A call from
        another thread raises `TransportError` if the loop that holds the connection stands still for a second.
        """
        # Only a new client opens a closed server. One that merely reconnects must find it closed.
        connections = itertools.count()
        return cls(lambda: server.transport(user, reopen=next(connections) == 0), **options)


def as_variables(env: Mapping[str, Any] | None) -> dict[str, str]:
    """Return the variables of a child process, with each value as text. Raises TypeError for None or bytes."""
    return {name: as_text(value, "variable", name) for name, value in (env or {}).items()}
