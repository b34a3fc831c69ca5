"""A small HTTP server, for the one page that a person's browser comes back to."""

import asyncio
import html
import json
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress

_WAIT_FOR_COPY = 2  # A browser that runs no scripts never asks for the worker.
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>Login</title><p style="font-family: sans-serif; white-space: pre-wrap; overflow-wrap: anywhere">{text}</p>
"""
# The port is closed by the time of a reload, so a service worker answers it. Its scope is one random path, which keeps
# it away from whatever uses the port next.
_KEEP = """<script>navigator.serviceWorker?.register("{path}.js", {{scope: "{path}"}});
history.replaceState(null, "", "{path}")</script>
"""
_WORKER = 'onfetch = (event) => event.respondWith(new Response({page}, {{headers: {{"Content-Type": "text/html"}}}}));'


@asynccontextmanager
async def answering_queries(
    listener: socket.socket, answer: Callable[[Mapping[str, str]], Awaitable[tuple[int, str]]]
) -> AsyncIterator[None]:
    """Answer each request on a socket with the status and the text that `answer` gives for its query.

    A browser keeps a page with the status 200, and shows it again on a reload, even after this process has ended.
    No request is logged, since a query may be secret.
    """
    from aiohttp import web

    path, kept = f"/outcome-{secrets.token_hex(16)}", ""
    is_awaited, copied = False, asyncio.Event()

    async def receive(request: web.BaseRequest) -> web.Response:
        nonlocal kept, is_awaited
        if kept and request.path == f"{path}.js":
            copied.set()
            return web.Response(text=_WORKER.format(page=json.dumps(kept)), content_type="text/javascript")
        if kept and request.path == path:
            return web.Response(text=kept + _KEEP.format(path=path), content_type="text/html")
        is_browser = request.headers.get("Sec-Fetch-Dest") == "document"
        is_awaited = is_awaited or is_browser
        status, text = await answer(request.query)
        if status != 200 or not is_browser:
            return web.Response(status=status, text=text)
        kept = _PAGE.format(text=html.escape(text))
        return web.Response(text=kept + _KEEP.format(path=path), content_type="text/html")

    runner = web.ServerRunner(web.Server(receive, access_log=None), shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        yield
    finally:
        try:
            if is_awaited and not ((task := asyncio.current_task()) and task.cancelling()):
                with suppress(TimeoutError):
                    await asyncio.wait_for(copied.wait(), _WAIT_FOR_COPY)
        finally:
            await runner.cleanup()
