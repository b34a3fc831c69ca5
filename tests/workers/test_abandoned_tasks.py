"""A task that nobody polls is ended, and a poll counts on whichever worker it arrives."""

import asyncio

from aifei.mcp import Client
from tests.workers.fleet import Fleet


async def test_polls_on_another_worker_keep_a_task_and_their_end_ends_it():
    with Fleet(2, limits={"session_idle": 2}) as fleet:
        async with (
            Client.http(f"{fleet.worker(0).url}/mcp") as here,
            Client.http(f"{fleet.worker(1).url}/mcp") as there,
        ):
            await there.list_tools()
            abandoned = await here.start_tool("record_task", {"id": "left", "seconds": 600})
            polled = await here.start_tool("record_task", {"id": "kept", "seconds": 5})
            assert (await there.task(polled.id).result()).text == "kept"
            [error] = await asyncio.gather(there.task(abandoned.id).result(), return_exceptions=True)
            assert "nobody polled it" in str(error)
