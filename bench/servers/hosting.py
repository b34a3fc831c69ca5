"""ASGI on uvicorn at its fastest, for every Python server but `run_http`."""


async def serve(app, port, lifespan="on"):
    import uvicorn

    quiet = {"log_level": "error", "access_log": False, "proxy_headers": False}
    bare = {"server_header": False, "date_header": False, "ws": "none"}
    config = uvicorn.Config(app, port=int(port), http="httptools", lifespan=lifespan, **quiet, **bare)
    await uvicorn.Server(config).serve()


async def body_of(receive):
    parts = [await receive()]
    while parts[-1].get("more_body"):
        parts.append(await receive())
    return b"".join([part.get("body", b"") for part in parts])


async def respond(send, status, body=b"", kind=b"application/json", more=()):
    headers = [(b"content-type", kind), (b"content-length", b"%d" % len(body)), *more]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
