"""What stands behind the servers: a small API, a judge of tokens, and a provider that answers like GitHub."""

import functools
import sys
import time
from urllib.parse import parse_qsl

import uvloop
from msgspec.json import encode

from bench.servers import tools
from bench.servers.hosting import body_of, respond, serve


@functools.cache
def items(count):
    return encode(tools.table(count))


async def app(scope, receive, send):
    path = scope["path"]
    if path.startswith("/items/"):
        return await respond(send, 200, items(int(path.removeprefix("/items/"))))
    body = await body_of(receive)
    form = dict(parse_qsl(body.decode()))
    if path == "/introspect":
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
