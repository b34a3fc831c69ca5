"""Reading messages of servers that are sloppy in ways that leave the meaning plain."""

import contextlib
from typing import Any

import msgspec
from msgspec import Raw

from ...protocol import messages
from ...protocol.errors import INTERNAL_ERROR
from ...protocol.messages import Message

_decode_message = msgspec.json.Decoder(Message).decode


def decode(data: bytes) -> list[Message]:
    """Return the message in these bytes, or those of a batch. Raises `BadMessage`."""
    decoded = _one(data)
    if isinstance(decoded, Message):
        return [decoded]
    return [message for member in decoded if isinstance(message := _one(member), Message)]


def usual_reply(data: bytes) -> Message | None:
    """Return the one proper reply that these bytes hold, as nearly all do. Anything else is left to `decode`."""
    try:
        reply = _decode_message(data)
    except messages.UNREADABLE:
        return None
    return reply if reply.method is None and type(reply.id) is int and reply.result else None


def our_id(id: Any) -> Any:
    """Return the id of one of our requests as we sent it. Some servers turn 1 into "1" or 1.0."""
    if type(id) is str and id.isascii() and id.isdecimal() and len(id) < 19:
        return int(id)
    return int(id) if type(id) is float and id.is_integer() else id


def _one(data: bytes | Raw) -> Message | list[Raw]:
    try:
        message = messages.decode(data)
    except messages.BadMessage as error:
        try:
            message = messages.decode(_mended(bytes(data)))
        except (messages.BadMessage, *messages.UNREADABLE):
            raise error from None
    if type(message) is Message and not message.method:
        message.method = None  # A Go struct without `omitempty` has an empty method in each response.
        if type(message.id) is str:
            message.id = our_id(message.id)
    return message


def _mended(data: bytes) -> bytes:
    members: dict[str, Any] = {**messages.members(data.removeprefix(b"\xef\xbb\xbf"))}
    if (id := our_id(msgspec.json.decode(members.pop("id", b"null")))) is not None:
        members["id"] = id
        if "result" in members or "error" in members:
            members["jsonrpc"] = "2.0"
    error = msgspec.json.decode(members.get("error", b"null"))
    if error and isinstance(error, (str, dict)):
        error = {"message": error} if isinstance(error, str) else error
        code = INTERNAL_ERROR
        with contextlib.suppress(TypeError, ValueError):
            code = int(error["code"]) if "code" in error else code
        members["error"] = {"code": code, "message": str(error.get("message") or ""), "data": error.get("data")}
    return msgspec.json.encode(members)


def capabilities(declared: Any) -> dict[str, Any]:
    """Return a server's capabilities as objects. PHP writes an empty one as `[]`, and some servers write `true`."""
    found = declared.items() if isinstance(declared, dict) else ()
    return {name: value if isinstance(value, dict) else {} for name, value in found if value not in (None, False)}


def log_level(level: Any) -> str:
    """Return the protocol's name for a level that is spelled as a logging library has it."""
    name = str(level or "info").lower()
    return {"warn": "warning", "fatal": "critical", "trace": "debug"}.get(name, name)
