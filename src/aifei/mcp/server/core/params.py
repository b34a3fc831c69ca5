"""The parameters of each core method."""

from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct, field

from ...protocol import messages, types
from ...protocol.errors import INVALID_PARAMS, RpcError


class Meta(Struct, frozen=True, gc=False):
    """The keys of a request's `_meta` that the server itself reads."""

    version: str | None = field(default=None, name=messages.VERSION_KEY)
    capabilities: dict[str, Any] | None = field(default=None, name=messages.CAPABILITIES_KEY)
    client_info: Raw = field(default=Raw(), name=messages.CLIENT_INFO_KEY)
    log_level: types.LogLevel | None = field(default=None, name=messages.LOG_LEVEL_KEY)
    progress_token: int | float | str | None = field(default=None, name="progressToken")
    caller: str | None = field(default=None, name=messages.CALLER_KEY)
    account: str | None = field(default=None, name=messages.ACCOUNT_KEY)
    traceparent: str | None = None
    tracestate: str | None = None
    baggage: str | None = None


NO_META = Meta()


class Params(Struct, rename="camel", kw_only=True, gc=False):
    """What the parameters of every method have."""

    meta: Meta | None = field(default=None, name="_meta")


class InitializeParams(Params):
    """The parameters of `initialize`."""

    protocol_version: str
    capabilities: dict[str, Any] | None = None
    client_info: Raw = Raw()


class ListParams(Params):
    """The parameters of a listing."""

    cursor: str | None = None


class Resumable(Params, kw_only=True):
    """The parameters that bring a stateless client's answers."""

    request_state: str | None = None
    input_responses: dict[str, Any] | None = None


class CallParams(Resumable):
    """The parameters of `tools/call` and `prompts/get`. The arguments stay encoded for the entry's own decoder."""

    name: str
    arguments: Raw = messages.EMPTY

    def __post_init__(self) -> None:
        if memoryview(self.arguments)[0] != 123:  # "{"
            if bytes(self.arguments) != b"null":
                raise ValueError("Expected `object` for `arguments`")
            self.arguments = messages.EMPTY


class ReadParams(Resumable):
    """The parameters of `resources/read`."""

    uri: str


class UriParams(Params):
    """The parameters of any other method that names one resource."""

    uri: str


class LevelParams(Params):
    """The parameters of `logging/setLevel`."""

    level: types.LogLevel


class _Reference(Struct):
    type: Literal["ref/prompt", "ref/resource"]
    name: str = ""
    uri: str = ""


class _Argument(Struct):
    name: str
    value: str


class _Known(Struct):
    arguments: dict[str, str] = {}


class CompleteParams(Params):
    """The parameters of `completion/complete`."""

    ref: _Reference
    argument: _Argument
    context: _Known | None = None


class _Filter(Struct, rename="camel"):
    tools_list_changed: bool = False
    prompts_list_changed: bool = False
    resources_list_changed: bool = False
    resource_subscriptions: list[str] = []
    task_ids: list[str] = []


class ListenParams(Params):
    """The parameters of `subscriptions/listen`."""

    notifications: _Filter


def check_uris(uris: list[str]) -> None:
    """Raise `RpcError` if a URI is too long to match or to keep."""
    if any(len(uri) > 8192 for uri in uris):
        raise RpcError(INVALID_PARAMS, "A URI has at most 8192 characters.")


_decode_client_info = msgspec.json.Decoder(types.Implementation).decode


def read_client_info(raw: Raw) -> types.Implementation | None:
    """Decode what a client says of itself. It is only for display, so a sloppy one gives None and is not refused."""
    try:
        return _decode_client_info(raw)
    except messages.UNREADABLE:
        return None
