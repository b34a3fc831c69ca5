"""What a call may still do when its token has only expired."""

import asyncio
import time

import pytest

from aifei.mcp import Client, Context, Limits, Server, ToolError, User
from tests.app.test_rights import ERAS, Tokens
from tests.support import serving, until


def ada():
    return User("ada", claims={"exp": time.time() + 600})


async def expire(server, tokens):
    tokens["old"].claims["exp"] = time.time()
    await server.replace_authorize(tokens)


def connect(url, token, **options):
    return Client.http(f"{url}/mcp", headers=lambda: {"Authorization": f"Bearer {token[0]}"}, **options)


@pytest.mark.parametrize("era", ERAS)
async def test_an_open_question_is_withdrawn_and_a_new_token_still_gets_the_outcome(era):
    tokens, token, withdrawn = Tokens(old=ada(), new=ada()), ["old"], asyncio.Event()
    upstream, server = Server(limits=Limits(answer_timeout=8, recheck=0.05)), Server(authorize=tokens)

    @upstream.tool
    async def ask(ctx: Context) -> str:
        try:
            return str(await ctx.elicit("Sure?"))
        except ToolError as error:
            return f"Half was done. {error}"
        finally:
            withdrawn.set()

    async def answer(question):
        await expire(server, tokens)
        await withdrawn.wait()
        token[0] = "new"
        return True

    server.mount(upstream)
    async with serving(server.asgi()) as url, connect(url, token, protocol=era, on_elicit=answer) as client:
        text = (await client.call_tool("ask")).text
    assert text.startswith("Half was done.") and "has expired" in text


@pytest.mark.parametrize("era", ERAS)
async def test_progress_goes_on_as_a_bare_count(era):
    tokens, heard = Tokens(old=ada()), []
    server = Server(authorize=tokens)

    @server.tool
    async def work(ctx: Context) -> str:
        await ctx.progress(1, 9, "open")
        await expire(server, tokens)
        await ctx.progress(2, 9, "secret")
        return "done"

    async with serving(server.asgi()) as url, connect(url, ["old"], protocol=era) as client:
        assert (await client.call_tool("work", on_progress=lambda *report: heard.append(report))).text == "done"
    assert len(heard) == 2 and "open" in repr(heard) and "secret" not in repr(heard)


async def test_an_approval_that_comes_after_the_expiry_is_left_to_the_repeated_call():
    tokens, token, requests = Tokens(old=ada(), new=ada(), olga=User("olga", ["ops"])), ["old"], []
    server = Server(authorize=tokens, on_approval=requests.append)
    server.tool(lambda: "dropped", name="drop", approve="ops")
    async with serving(server.asgi()) as url, connect(url, token) as client, connect(url, ["olga"]) as olga:
        call = asyncio.create_task(client.call_tool("drop"))
        await until(lambda: requests)
        await expire(server, tokens)
        await olga.request("aifei/admin", {"command": "approve", "arguments": {"id": requests[0].id}})
        assert "token expired while it waited" in (await call).text
        token[0] = "new"
        assert (await client.call_tool("drop")).text == "dropped" and len(requests) == 1
