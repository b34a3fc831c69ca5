"""What stands behind the servers: a small API, an issuer of tokens, and a provider that answers like GitHub."""

import functools
import sys
import time
from urllib.parse import parse_qsl

import uvloop
from msgspec.json import decode, encode

from bench.servers import floor, tools
from bench.servers.hosting import body_of, respond, serve

BASE = f"http://127.0.0.1:{sys.argv[4]}"


@functools.cache
def items(count):
    return encode(tools.table(count))


@functools.cache
def key():
    from joserfc.jwk import RSAKey

    return RSAKey.generate_key(2048)


def sign(claims):
    from joserfc import jwt

    return jwt.encode({"alg": "RS256"}, claims, key())


async def app(scope, receive, send):
    path = scope["path"]
    if path.startswith("/items/"):
        return await respond(send, 200, items(int(path.removeprefix("/items/"))))
    if path == "/bound":  # This MCP server wants a bound token and a proof, though it does not verify them.
        headers = dict(scope["headers"])
        if headers.get(b"authorization") == b"DPoP bound" and b"dpop" in headers:
            return await floor.app(scope, receive, send)
        return await respond(send, 401, more=[(b"www-authenticate", b"DPoP")])
    body = await body_of(receive)
    form = dict(parse_qsl(body.decode()))
    if path == "/keys":
        answer = {"keys": [key().as_dict(private=False)]}
    elif path == "/sign":
        answer = list(map(sign, decode(body)))
    elif path == "/.well-known/oauth-protected-resource/bound":
        answer = {"resource": f"{BASE}/bound", "authorization_servers": [BASE]}
    elif path == "/.well-known/oauth-authorization-server":
        answer = {"issuer": BASE, "token_endpoint": f"{BASE}/token", "dpop_signing_alg_values_supported": ["ES256"]}
    elif path == "/token":
        answer = {"access_token": "bound", "token_type": "DPoP", "expires_in": 3600}
    elif path == "/introspect":
        answer = {"active": True, "sub": form["token"], "aud": tools.AUDIENCE, "exp": int(time.time()) + 3600}
    elif path == "/login/oauth/access_token":  # The code is the user's number, and so is their token.
        answer = {"access_token": form["code"], "token_type": "bearer"}
    elif path == "/api/v3/user":
        number = int(dict(scope["headers"])[b"authorization"].split()[1])
        answer = {"id": number, "login": f"user{number}"}
    else:
        return await respond(send, 404)
    await respond(send, 200, encode(answer))


uvloop.run(serve(app, sys.argv[4], lifespan="off"))
