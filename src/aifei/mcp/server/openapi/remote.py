"""Reaching an API over the network."""

from urllib.parse import urlsplit

from ....network import Zone, is_loopback, require_zones, resolve
from ....web import BodyTooLarge, HttpClient, HttpError, proxy_for
from ..core.identity import Request
from ..limits import Limits
from .answers import ApiAnswer
from .outages import Unreachable
from .paths import Paths
from .sending import SAFE_METHODS, too_large


async def _public_addresses(host: str, port: int) -> list[str]:
    require_zones(host, addresses := await resolve(host, port), [Zone.PUBLIC])
    return addresses


class Remote:
    """Sends requests over HTTP. It keeps no cookie, and passes on nothing of the caller's own request."""

    def __init__(self, paths: Paths, limits: Limits) -> None:
        self.reaches, self.has_other, self._most = paths.reaches, paths.has_other, limits.max_message
        self._http, self._public = HttpClient(), HttpClient(guard=_public_addresses)

    async def send(
        self, method: str, url: str, headers: dict[str, str], body: bytes | None, caller: Request | None
    ) -> ApiAnswer:
        """Send one request. Raises `ToolError`, which says whether the API may have acted on it."""
        try:
            return await self._exchange(self._http, method, url, headers, body)
        except HttpError as error:
            risk = "The request may have been carried out." if error.sent else "Nothing was sent."
            raise Unreachable(str(error), "" if method in SAFE_METHODS else risk) from None

    async def _exchange(
        self, http: HttpClient, method: str, url: str, headers: dict[str, str], body: bytes | None
    ) -> ApiAnswer:
        with await http.send(method, url, headers, body) as response:
            if response.status >= 300:  # Only the start of an error is shown.
                return ApiAnswer(response.status, response.headers, await response.start(64 * 1024))
            try:
                return ApiAnswer(response.status, response.headers, await response.read(self._most))
            except BodyTooLarge:
                raise too_large(self._most, method) from None

    async def fetch_elsewhere(self, method: str, url: str, origin: str) -> ApiAnswer | None:
        """Follow a redirect to the API's own host, or to a public address. None means that it was not followed."""
        host = urlsplit(url).hostname
        own = host == urlsplit(origin).hostname or (is_loopback(host) and is_loopback(urlsplit(origin).hostname))
        if not own and proxy_for(url):  # A proxy resolves the name itself, so the address cannot be checked.
            return None
        try:
            return await self._exchange(self._http if own else self._public, method, url, {}, None)
        except HttpError:
            return None

    async def close(self) -> None:
        """End all connections."""
        await self._http.close()
        await self._public.close()
