"""Gets the tokens of an `OAuthProxy` for the driver. `servers/backend.py` plays the provider."""

import base64
import hashlib
import re
from html import unescape

import aiohttp
from yarl import URL

from bench.work import Failed

REDIRECT = "http://127.0.0.1/unused"  # The code is read from the redirect, which is not followed.
VERIFIER = "v" * 43
CHALLENGE = base64.urlsafe_b64encode(hashlib.sha256(VERIFIER.encode()).digest()).decode().rstrip("=")


async def tokens(base, count):
    """Log this many users in to an `OAuthProxy` as their clients would, and return their access tokens."""
    async with aiohttp.ClientSession(cookie_jar=aiohttp.CookieJar(unsafe=True), headers={"Origin": base}) as browser:

        async def visit(method, path, **options):
            async with browser.request(method, f"{base}/oauth/{path}", allow_redirects=False, **options) as response:
                text = await response.text()
            if response.status >= 400:
                raise Failed(f"HTTP {response.status} from /oauth/{path}: {text[-300:]}")
            return response

        async def log_in(user):
            asked = {"response_type": "code", "code_challenge": CHALLENGE, "code_challenge_method": "S256"}
            page = await (await visit("GET", "authorize", params=client | asked)).text()
            ticket = unescape(re.search(r'name="ticket" value="([^"]+)"', page)[1])
            departure = await visit("POST", "consent", data={"ticket": ticket, "answer": "allow"})
            state = URL(departure.headers["location"]).query["state"]
            arrival = await visit("GET", "callback", params={"state": state, "code": user})
            grant = {"grant_type": "authorization_code", "code": URL(arrival.headers["location"]).query["code"]}
            issued = await visit("POST", "token", data=client | grant | {"code_verifier": VERIFIER})
            return (await issued.json())["access_token"]

        metadata = {"redirect_uris": [REDIRECT], "token_endpoint_auth_method": "none"}
        registered = await (await visit("POST", "register", json=metadata)).json()
        client = {"client_id": registered["client_id"], "redirect_uri": REDIRECT}
        return [await log_in(str(user)) for user in range(1, count + 1)]
