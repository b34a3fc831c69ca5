"""The checks that come before the pipeline: the era, the revision, mirrored headers and parameters."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from ...protocol import headers, messages
from ...protocol.errors import INVALID_PARAMS, INVALID_REQUEST, METHOD_NOT_FOUND, RpcError, unsupported_version
from ...protocol.versions import HANDSHAKE_HEADERS, HANDSHAKE_VERSIONS
from .exchange import Exchange
from .identity import Request
from .methods import ANY_OTHER, Method
from .params import Params

_decode_params = msgspec.json.Decoder(Params).decode
_NAMED_BY = {method: "task_id" if field == "taskId" else field for method, field in headers.NAMED_BY.items()}


class Admission:
    """Decides which method and which revision a request is for. This is the one place that tells the eras apart."""

    def __init__(self, methods: Mapping[str, Method], versions: Sequence[str]) -> None:
        self._methods, self._versions = methods, versions
        # Each stateless revision, with the form that it has in a header.
        self._stateless = {version: version.encode() for version in versions if version not in HANDSHAKE_VERSIONS}

    def admit(self, exchange: Exchange) -> Method:
        """Fill in the exchange's parameters and revision, and return its method. Raises `RpcError`."""
        method, invalid = self._methods.get(exchange.method) or self._methods.get(ANY_OTHER), None
        try:
            try:
                params = exchange.params = (method.decode if method else _decode_params)(exchange.raw)
            except msgspec.ValidationError as error:  # Reported last, since it may not even be a method of this era.
                params, invalid = _decode_params(exchange.raw), str(error)
        except messages.UNREADABLE as error:
            raise RpcError(INVALID_PARAMS, f"Invalid params: {error}") from None

        session = exchange.channel.session
        sent = None if exchange.channel.persistent else exchange.request  # Only streamable HTTP mirrors into headers.
        if params.meta:
            exchange.meta = params.meta
        if (version := exchange.meta.version) is not None:
            stateless = version != (session.version if session else "")
        else:
            announced = sent and sent.raw.get(b"mcp-protocol-version")
            stateless = bool(announced) and announced not in HANDSHAKE_HEADERS and exchange.method != "initialize"

        if stateless and self._stateless:
            self._check_stateless(exchange, sent, params)
            served = method and method.stateless
        else:
            if session and session.version:
                exchange.version, exchange.session = session.version, session
                if session.version not in self._versions:
                    raise unsupported_version(session.version, self._versions)
            else:
                self._check_before_handshake(exchange, method)
            served = method and method.handshake
        if not (method and served):
            raise RpcError(METHOD_NOT_FOUND, f"Method not found: {exchange.method[:200]}")
        if invalid:
            raise RpcError(INVALID_PARAMS, f"Invalid params: {invalid}")
        return method

    def _check_stateless(self, exchange: Exchange, sent: Request | None, params: Any) -> None:
        """Check `_meta`, and the headers that mirror the body. A header that is equal byte for byte is not decoded."""
        version = exchange.meta.version
        if version is None or exchange.meta.capabilities is None:
            missing = messages.VERSION_KEY if version is None else messages.CAPABILITIES_KEY
            raise RpcError(INVALID_PARAMS, f"Invalid params: _meta lacks {missing}")
        known = self._stateless.get(version)
        if sent and sent.raw.get(b"mcp-protocol-version", b"") != known:
            headers.check(sent.headers, "mcp-protocol-version", version)
        if known is None:
            raise unsupported_version(version, self._versions)
        if sent:
            if sent.raw.get(b"mcp-method") != exchange.method.encode():
                headers.check(sent.headers, "mcp-method", exchange.method)
            name = getattr(params, field, None) if (field := _NAMED_BY.get(exchange.method)) else None
            if name is not None and not (
                sent.raw.get(b"mcp-name") == name.encode() and name.isascii() and name.isidentifier()
            ):
                headers.check(sent.headers, "mcp-name", name)
            exchange.mirrored = True
        exchange.stateless, exchange.version = True, version

    def _check_before_handshake(self, exchange: Exchange, method: Method | None) -> None:
        name = exchange.method
        if name != "initialize" and not exchange.channel.persistent:
            raise RpcError(INVALID_REQUEST, "Bad request: no Mcp-Session-Id header. Send initialize first.")
        if name not in ("initialize", "ping") and method and (method.handshake or self._stateless):
            raise RpcError(INVALID_PARAMS, f"Send initialize first, or put {messages.VERSION_KEY} in _meta.")


def check_mirrored_arguments(exchange: Exchange, mirrors: headers.Mirrors) -> None:
    """Raise `RpcError` unless the headers of a tool call repeat the arguments that its schema marks."""
    if exchange.request and exchange.mirrored:
        for name, value in headers.mirrored(mirrors, msgspec.json.decode(exchange.params.arguments)):
            headers.check(exchange.request.headers, name, value)
