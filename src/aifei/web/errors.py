"""How an HTTP request can fail."""

import re

import aiohttp

FAILURES = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)


class HttpError(Exception):
    """No complete response came. Unless `sent` is true, the server has certainly not seen the request.

    The text names the server's origin and any proxy, but no path, query or password, since those may hold keys.
    """

    def __init__(self, message: str, *, sent: bool = False) -> None:
        super().__init__(message)
        self.sent = sent


class HttpTimeout(HttpError):
    """The time for a whole request has run out."""


class BodyTooLarge(HttpError):
    """A response has more bytes than its reader allows."""


def cause_of(error: BaseException) -> str:
    """Describe an error of aiohttp without the URL that it may quote."""
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the proxy answered HTTP {error.status}"
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return str(error.certificate_error)
    if isinstance(error, aiohttp.ClientConnectorError):
        return error.os_error.strerror or str(error.os_error) or type(error.os_error).__name__
    if isinstance(error, aiohttp.ClientPayloadError) and "not completed" in str(error):
        return "it ended in the middle of the response"
    text = error.message if isinstance(error, aiohttp.ClientResponseError) else str(error)
    return " ".join(re.sub(r"https?://\S+", "the server", text).split())[:300] or type(error).__name__
