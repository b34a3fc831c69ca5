"""Requests as they are on the wire, for tests that have to see statuses, headers and fields."""

import contextlib
import json

import aiohttp

from tests.support import serving

ACCEPT = {"accept": "application/json, text/event-stream"}


def request(method, id=1, capabilities=None, **params):
    meta = {
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": capabilities or {},
    }
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": {"_meta": meta, **params}}


def mirrors(message):
    params = message["params"]
    name = params.get("name") or params.get("uri") or params.get("taskId")
    named = {"mcp-name": name} if name else {}
    return {**ACCEPT, "mcp-protocol-version": "2026-07-28", "mcp-method": message["method"], **named}


class Wire:
    def __init__(self, http, base):
        self.http, self.base, self.url = http, base, f"{base}/mcp"

    async def post(self, message, headers, url=None):
        """The response, with `reply` set to its last message."""
        async with self.http.post(url or self.url, json=message, headers=headers, allow_redirects=False) as response:
            response.body = await response.text()
            response.reply = json.loads(response.body.rpartition("data: ")[2] or "null")
            return response

    async def stateless(self, method, headers=None, url=None, **params):
        message = request(method, **params)
        return await self.post(message, mirrors(message) | (headers or {}), url)

    async def open_session(self, version="2025-11-25", headers=None, capabilities=None):
        params = {
            "protocolVersion": version,
            "capabilities": capabilities or {},
            "clientInfo": {"name": "w", "version": "1"},
        }
        response = await self.send("initialize", ACCEPT | (headers or {}), **params)
        self.opened = response
        return ACCEPT | (headers or {}) | {"mcp-session-id": response.headers.get("mcp-session-id", "")}

    async def send(self, method, session, id=1, **params):
        message = {"jsonrpc": "2.0", "method": method, "params": params} | ({} if id is None else {"id": id})
        return await self.post(message, session)


@contextlib.asynccontextmanager
async def wired(app, **config):
    async with serving(app, **config) as base, aiohttp.ClientSession() as http:
        yield Wire(http, base)
