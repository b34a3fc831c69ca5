"""The cookies of one caller."""

from collections.abc import Sequence

import aiohttp
from yarl import URL

_MOST = 100


class Cookies:
    """Keeps what servers set, and gives it back by the rules of domain, path and expiry. It starts empty."""

    def __init__(self) -> None:
        self.in_use = False  # A server has set a cookie.
        self._jar: aiohttp.CookieJar | None = None

    def header(self, url: URL) -> str:
        """Return the Cookie header for a request, or an empty text."""
        if self._jar is None:
            return ""
        return "; ".join(f"{name}={cookie.coded_value}" for name, cookie in self._jar.filter_cookies(url).items())

    def keep(self, url: URL, set_cookies: Sequence[str]) -> None:
        """Take the Set-Cookie headers of a response. A jar that a server has overfilled starts again."""
        if self._jar is None or len(self._jar) > _MOST:
            self._jar = aiohttp.CookieJar(unsafe=True, quote_cookie=False)  # `unsafe` admits hosts that are addresses.
        self.in_use = True
        self._jar.update_cookies_from_headers(set_cookies[:_MOST], url)
