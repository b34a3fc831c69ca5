"""Whatever a stranger sends to the login proxy or as a token is refused cleanly, or is as good as it was."""

import base64
import json
import random

import aiohttp
from yarl import URL

from tests.oauth.site import BACK, Browser
from tests.oauth.test_protected_server import status

ROUNDS = 100
TEXTS = [
    "",
    " ",
    "\0",
    "\r\n",
    "é漢",
    "%",
    "%ff",
    "://",
    "http://[",
    "https://",
    "a://b",
    ":99999",
    ".",
    "..",
    "@",
    "\\",
]
VALUES = [None, True, 0, -1.5, 10**30, [], [None], [[]], {}, {"a": {}}, *TEXTS]


def damaged(rng, text):
    start = rng.randrange(len(text) + 1)
    return rng.choice([text[:start], ""]) + rng.choice(TEXTS) + rng.choice([text[start + 1 :], ""])


def with_damaged_header(rng, token):
    """A JWT or a JWE whose header is valid JSON of the wrong kind."""
    head, _, rest = token.partition(".")
    name = rng.choice(["alg", "enc", "kid", "crit", "zip", "jwk", "b64", "typ", "epk"])
    header = json.loads(base64.urlsafe_b64decode(head + "==")) | {name: rng.choice([*VALUES, [name], "DEF"])}
    text = json.dumps(rng.choice([header, header, header, rng.choice(VALUES)]))
    return f"{base64.urlsafe_b64encode(text.encode()).decode().rstrip('=')}.{rest}"


async def test_damaged_tokens_are_refused(site, url, issuer):
    rng, own = random.Random(1), (await site.log_in())["access_token"]
    for address, token in (site.url, own), (url, issuer.token(url)):
        assert await status(address, token) == 200
        for _ in range(ROUNDS):
            bad = with_damaged_header(rng, token) if rng.random() < 0.7 else damaged(rng, token)
            if bad.isprintable() and bad.strip() != token:
                assert await status(address, bad) == 401, bad


async def test_damaged_registrations_and_login_requests(site):
    rng, good = random.Random(2), site.page()
    for _ in range(ROUNDS):
        name = rng.choice(["client_name", "redirect_uris", "token_endpoint_auth_method", "grant_types"])
        value = rng.choice([rng.choice(VALUES), [damaged(rng, BACK)], [rng.choice(VALUES)]])
        answer = await site.register(**{name: value})
        assert answer["status"] in (201, 400), value
        assert all(uri.lower().startswith("https://") for uri in answer.get("redirect_uris", ()))
        name = rng.choice(list(good.query))
        value = damaged(rng, good.query[name])
        if name == "client_id" and value.startswith("https://"):
            continue  # This would name a document on some other host.
        page = await Browser().open(good.update_query({name: value}), follow=False)
        assert page.status in (200, 400), (name, value)
        assert page.status == 400 or name not in ("client_id", "redirect_uri") or value in (good.query[name], "")


async def test_damaged_token_requests_end_no_login(site):
    rng, tokens = random.Random(3), await site.log_in()
    good = {"grant_type": "authorization_code", "code": (await site.answer())["code"], "client_id": site.client}
    good |= {"code_verifier": site.verifier, "redirect_uri": BACK}
    async with aiohttp.ClientSession() as http:
        for _ in range(ROUNDS):
            name = rng.choice(list(good))
            form = good | {name: damaged(rng, good[name]), "resource": rng.choice([site.url, damaged(rng, site.url)])}
            basic = base64.b64encode(damaged(rng, "id:secret").encode()).decode()
            headers = rng.choice([{}, {}, {"Authorization": f"Basic {basic[: rng.randrange(20)]}"}])
            if form[name] != good[name] and not (name == "code" and form[name].startswith(good[name])):
                answer = await site.post("token", data=form, headers=headers)
                assert answer["status"] in (400, 401) and answer["error"], form
            query = {"state": damaged(rng, "s" * 32), "code": "c"}
            assert (await http.get(URL(f"{site.base}/oauth/callback").with_query(query))).status == 400
    assert (await site.redeem(good["code"]))["status"] == 200 and await site.status(tokens) == 200
