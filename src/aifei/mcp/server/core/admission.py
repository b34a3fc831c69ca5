"""The checks that come before the pipeline: the era, the revision, mirrored headers and parameters."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Raw

from ...protocol import headers, messages
from ...protocol.errors import INVALID_PARAMS, INVALID_REQUEST, METHOD_NOT_FOUND, RpcError, unsupported_version
from ...protocol.versions import HANDSHAKE_HEADERS, HANDSHAKE_VERSIONS
from .exchange import CallState, Exchange, replace
from .identity import Request
from .methods import ANY_OTHER, Method
from .params import NO_META, Meta, Params
from .selection import selection_in
from .session import Session

_decode_params = msgspec.json.Decoder(Params).decode
_NAMED_BY = {method: "task_id" if field == "taskId" else field for method, field in headers.NAMED_BY.items()}


class Admission:
    """Decides which method and which revision a request is for. This is the one place that tells the eras apart."""

    def __init__(self, methods: Mapping[str, Method], versions: Sequence[str]) -> None:
        self._methods, self._versions = methods, versions
        # Each stateless revision, with the form that it has in a header.
        self._stateless = {version: version.encode() for version in versions if version not in HANDSHAKE_VERSIONS}

    def admit(self, state: CallState, raw: Raw) -> tuple[Method, Exchange]:
        """Return a request's method, and the request with its parameters and its revision. Raises `RpcError`."""
        name, channel, request = state.method, state.channel, state.request
        method, invalid = self._methods.get(name) or self._methods.get(ANY_OTHER), None
        try:
            try:
                params = (method.decode if method else _decode_params)(raw)
            except msgspec.ValidationError as error:  # Reported last, since it may not even be a method of this era.
                params, invalid = _decode_params(raw), str(error)
        except messages.UNREADABLE as error:
            raise RpcError(INVALID_PARAMS, f"Invalid params: {error}") from None

        meta, session = params.meta or NO_META, channel.session
        source = session.source if session else None
        sent = None if channel.persistent else request  # Only streamable HTTP mirrors into headers.
        if (version := meta.version) is not None:
            stateless = version != (session.version if session else "")
        else:
            announced = sent and sent.raw.get(b"mcp-protocol-version")
            stateless = bool(announced) and announced not in HANDSHAKE_HEADERS and name != "initialize"

        if stateless and self._stateless:
            state.version = self._check_stateless(name, meta, sent, params)
            state.stateless, session, served = True, None, method and method.stateless
        else:
            session, sent, served = self._session_of(state, method), None, method and method.handshake
        if not (method and served):
            raise RpcError(METHOD_NOT_FOUND, f"Method not found: {name[:200]}")
        if invalid:
            raise RpcError(INVALID_PARAMS, f"Invalid params: {invalid}")
        return method, Exchange(
            state,
            state.record,
            name,
            raw,
            params,
            meta,
            state.version,
            state.stateless,
            session,
            request,
            state.user,
            sent is not None,
            source,
            selection_in(request._query) if request and request._query else None,
        )

    def refused(self, state: CallState, raw: Raw) -> Exchange:
        """Return what can be read of a request that was not admitted, for those who record it."""
        exchange = Exchange.on_behalf_of(state)
        with contextlib.suppress(*messages.UNREADABLE, KeyError):
            return replace(exchange, params=self._methods[state.method].decode(raw))
        return exchange

    def _check_stateless(self, method: str, meta: Meta, sent: Request | None, params: Any) -> str:
        """Check `_meta`, and the headers that mirror the body, and return the revision.

        A header that is equal byte for byte is not decoded.
        """
        version = meta.version
        if version is None or meta.capabilities is None:
            missing = messages.VERSION_KEY if version is None else messages.CAPABILITIES_KEY
            raise RpcError(INVALID_PARAMS, f"Invalid params: _meta lacks {missing}")
        known = self._stateless.get(version)
        if sent and sent.raw.get(b"mcp-protocol-version", b"") != known:
            headers.check(sent.headers, "mcp-protocol-version", version)
        if known is None:
            raise unsupported_version(version, self._versions)
        if sent:
            if sent.raw.get(b"mcp-method") != method.encode():
                headers.check(sent.headers, "mcp-method", method)
            name = getattr(params, field, None) if (field := _NAMED_BY.get(method)) else None
            if name is not None and not (
                sent.raw.get(b"mcp-name") == name.encode() and name.isascii() and name.isidentifier()
            ):
                headers.check(sent.headers, "mcp-name", name)
        return version

    def _session_of(self, state: CallState, method: Method | None) -> Session | None:
        """Return the session of a handshake-era request, or None if that may come before the handshake."""
        name, session = state.method, state.channel.session
        if session and session.version:
            state.version = session.version
            if session.version not in self._versions:
                raise unsupported_version(session.version, self._versions)
            return session
        if name != "initialize" and not state.channel.persistent:
            raise RpcError(INVALID_REQUEST, "Bad request: no Mcp-Session-Id header. Send initialize first.")
        if name not in ("initialize", "ping") and method and (method.handshake or self._stateless):
            raise RpcError(INVALID_PARAMS, f"Send initialize first, or put {messages.VERSION_KEY} in _meta.")
        return None


def check_mirrored_arguments(exchange: Exchange, mirrors: headers.Mirrors) -> None:
    """Raise `RpcError` unless the headers of a tool call repeat the arguments that its schema marks."""
    if exchange.request and exchange.mirrored:
        for name, value in headers.mirrored(mirrors, msgspec.json.decode(exchange.params.arguments)):
            headers.check(exchange.request.headers, name, value)
