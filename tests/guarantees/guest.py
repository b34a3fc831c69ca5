"""A way in whose tokens are files, and an upstream that goes on talking after its user's right has ended."""

import asyncio
import contextlib
import json
import os
import time
from pathlib import Path

from aifei.mcp import Context, Server, Unauthorized, User

SECRET = "note://secret"
_known = {}


def authorize(request):
    """Admit the bearer of a folder's path as the user whom its file `token` describes."""
    folder = Path(request.headers.get("authorization", "").removeprefix("Bearer "))
    if not (folder.is_absolute() and (folder / "token").exists()):
        raise Unauthorized
    said = json.loads((folder / "token").read_text())
    if said.get("expired"):  # The earlier answers get an `exp` that has passed, so that no test waits for the clock.
        for user in _known.get(folder, ()):
            user.claims["exp"] = time.time()
        raise Unauthorized
    if said.get("revoked"):
        raise Unauthorized
    user = User(folder.name, said["scopes"], {"key": said["key"]})
    _known.setdefault(folder, []).append(user)
    return user


def build():
    server = Server("guest", versions=["2025-11-25"])
    server.resource(SECRET)(lambda: "secret")
    server.tool(lambda: os.getpid(), name="pid")

    @server.tool
    async def ask(folder: str, ctx: Context) -> str:
        await ctx.elicit("Sure?")
        Path(folder, "answered").touch()
        return "answered"

    @server.tool
    async def work(folder: str, ctx: Context) -> str:
        """Count aloud until the file `go` is there. Then say a secret in every way that there is."""
        count = 0
        while not Path(folder, "go").exists():
            await ctx.log("error", count := count + 1)
            with Path(folder, "count").open("a") as marks:
                marks.write(".")
            await asyncio.sleep(0.02)
        await ctx.log("error", "secret")
        await server.notify_resource_updated(SECRET)
        with contextlib.suppress(Exception):
            await ctx.elicit("secret")
        return "done"

    return server


if __name__ == "__main__":
    build().run()
