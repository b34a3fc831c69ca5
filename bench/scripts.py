"""Time a script of 11 calls, from an in-process client: in `run_code`, and in FastMCP's code mode.

Usage: python -m bench.scripts [ROUNDS], with the Python of .peers/bench. No two scripts have the same text.
They are timed after a pause, as a model sends them, and also back to back.
"""

import asyncio
import json
import statistics
import sys
import time
from typing import Any

OURS = """# {round}
orders = await list_orders(status="open")
[(await get_customer(id=order["customer"]))["name"] for order in orders]
"""
THEIRS = """# {round}
orders = (await call_tool("list_orders", {{"status": "open"}}))["result"]
[(await call_tool("get_customer", {{"id": order["customer"]}}))["name"] for order in orders]
"""
NAMES = [f"customer {number}" for number in range(10)]
WARM_UP = 5


async def list_orders(status: str) -> list[dict[str, Any]]:
    """List the orders."""
    return [{"id": number, "customer": number, "status": status} for number in range(10)]


async def get_customer(id: int) -> dict[str, Any]:
    """Get a customer."""
    return {"id": id, "name": NAMES[id]}


async def timed(client: Any, tool: str, code: str, pause: float) -> float:
    await asyncio.sleep(pause)
    started = time.perf_counter()
    result = await client.call_tool(tool, {"code": code})
    seconds = time.perf_counter() - started
    assert json.loads(result.content[0].text) == NAMES, result
    return seconds


async def main(rounds: int) -> None:
    import fastmcp
    from fastmcp.experimental.transforms.code_mode import CodeMode

    from aifei.mcp import Client, Server

    ours, theirs = Server("shop", code=True), fastmcp.FastMCP("shop", transforms=[CodeMode()])
    for tool in (list_orders, get_customer):
        ours.tool(tool)
        theirs.tool(tool)
    async with ours, Client.local(ours) as our_client, fastmcp.Client(theirs) as their_client:
        contestants = {"aifei": (our_client, "run_code", OURS), "FastMCP": (their_client, "execute", THEIRS)}
        for pause in (0.05, 0):
            for name, (client, tool, code) in contestants.items():
                times = [await timed(client, tool, code.format(round=n), pause) for n in range(WARM_UP + rounds)]
                low, median, high = (1000 * each for each in statistics.quantiles(times[WARM_UP:], n=4))
                print(f"{name}, pauses of {pause} s: {median:.1f} ms (quartiles {low:.1f} and {high:.1f})")


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if len(sys.argv) > 1 else 50))
