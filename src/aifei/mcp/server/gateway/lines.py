"""JSON that passes through the gateway still encoded keeps its sender's layout, except for line breaks."""

from msgspec import Raw

_LINE_FEED, _RETURN = b"\n\r"


def on_one_line(encoded: Raw | bytes) -> bytes:
    """Return encoded JSON without line breaks. They can stand only between its tokens, so its value stays the same.

    On stdio and in an event stream, a line break ends a message. The next line of a caller's arguments would
    otherwise reach the upstream as a request of its own, which none of the gateway's rules has seen.
    """
    data = bytes(encoded)
    return data.translate(None, b"\n\r") if _LINE_FEED in data or _RETURN in data else data
