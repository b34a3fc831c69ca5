"""Tool calls in three agent frameworks: through aifei's adapter, and through the framework's own MCP support.

    bash bench/setup.sh && .peers/bench/bin/python -m bench.adapters

Both sides call `echo` on the same stdio server, one call at a time, each in a process of its own. They take turns,
round by round, so that a change in the machine's load affects both. The figure is that process's CPU time, so the
server's work is not in it. A "call" is the framework's tool object, invoked as its agent loop does.
A "turn" is a whole run of its agent, with a model in the same process that asks for ten calls in one step.
"""

import argparse
import asyncio
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time

SERVER = [sys.executable, "-m", "bench.servers.aifei", "stdio", "echo", "1"]
ARGUMENTS = {"text": "hello"}
CALLS_IN_A_TURN = 10


def provider():
    from aifei.bridge import Provider
    from aifei.mcp import Client

    return Provider(Client.stdio(*SERVER))


def fastmcp_transport():
    from fastmcp.client.transports import StdioTransport

    return StdioTransport(SERVER[0], SERVER[1:], keep_alive=False)


async def pydantic_ai(ours, stack):
    from pydantic_ai import Agent, ModelResponse, RunContext, RunUsage, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    if ours:
        from aifei.bridge import for_pydantic_ai

        toolset = for_pydantic_ai(await stack.enter_async_context(provider()))
    else:
        from pydantic_ai.mcp import MCPToolset

        toolset = await stack.enter_async_context(MCPToolset(fastmcp_transport()))

    async def answer(messages, info):
        if len(messages) == 1:
            return ModelResponse([ToolCallPart("echo", ARGUMENTS) for _ in range(CALLS_IN_A_TURN)])
        return ModelResponse([TextPart(" ".join(str(part.content) for part in messages[-1].parts))])

    agent = Agent(FunctionModel(answer), toolsets=[toolset])
    context = RunContext(deps=None, model=agent.model, usage=RunUsage())
    tool = (await toolset.get_tools(context))["echo"]

    async def call():
        return await toolset.call_tool("echo", ARGUMENTS, context, tool)

    async def turn():
        return (await agent.run("Go.")).output

    return call, turn


async def langchain(ours, stack):
    from langchain.agents import create_agent
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage
    from langchain_core.outputs import ChatGeneration, ChatResult

    calls = [{"type": "tool_call", "id": str(n), "name": "echo", "args": ARGUMENTS} for n in range(CALLS_IN_A_TURN)]

    class Model(BaseChatModel):
        _llm_type = property(lambda self: "scripted")

        def bind_tools(self, tools, **options):
            return self

        def _generate(self, messages, *more, **options):
            text = " ".join(message.text for message in messages[2:])
            return ChatResult(generations=[ChatGeneration(message=AIMessage(text, tool_calls=[] if text else calls))])

    if ours:
        from aifei.bridge import for_langchain

        middleware = for_langchain(await stack.enter_async_context(provider()))
        tools, agent = await middleware.list_tools(), create_agent(Model(), middleware=[middleware])
    else:
        from fastmcp import Client
        from langchain.mcp import MCPAdapter

        tools = await (await stack.enter_async_context(MCPAdapter(Client(fastmcp_transport())))).list_tools()
        agent = create_agent(Model(), tools)

    async def call():
        return (await tools[0].ainvoke(calls[0])).text

    async def turn():
        return (await agent.ainvoke({"messages": "Go."}))["messages"][-1].text

    return call, turn


async def openai_agents(ours, stack):
    from agents import Agent, Model, ModelResponse, RunContextWrapper, Runner, Usage, set_tracing_disabled
    from agents.tool_context import ToolContext
    from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage

    set_tracing_disabled(True)
    arguments = json.dumps(ARGUMENTS)

    class Scripted(Model):
        stream_response = None

        async def get_response(self, system_instructions, input, *more, **options):
            if results := [str(item["output"]) for item in input if "output" in item]:
                content = [{"type": "output_text", "text": " ".join(results), "annotations": []}]
                output = [
                    ResponseOutputMessage(id="m", type="message", role="assistant", status="completed", content=content)
                ]
            else:
                call = {"type": "function_call", "name": "echo", "arguments": arguments}
                output = [ResponseFunctionToolCall(call_id=str(n), **call) for n in range(CALLS_IN_A_TURN)]
            return ModelResponse(output, Usage(), None)

    if ours:
        from aifei.bridge import for_openai_agents

        server = for_openai_agents(await stack.enter_async_context(provider()))
    else:
        from agents.mcp import MCPServerStdio

        command = {"command": SERVER[0], "args": SERVER[1:]}
        server = await stack.enter_async_context(MCPServerStdio(command, cache_tools_list=True))
    agent = Agent("bench", model=Scripted(), mcp_servers=[server])
    [tool] = await agent.get_all_tools(RunContextWrapper(None))
    context = ToolContext(None, tool_name="echo", tool_call_id="1", tool_arguments=arguments)

    async def call():
        return await tool.on_invoke_tool(context, arguments)

    async def turn():
        return (await Runner.run(agent, "Go.")).final_output

    return call, turn


FRAMEWORKS = {each.__name__: each for each in (pydantic_ai, langchain, openai_agents)}


async def cpu_time(work, echoes, seconds):
    """Return the microseconds of CPU that one piece of work takes. Every result is checked."""
    started, count = time.process_time(), 0
    while (used := time.process_time() - started) < seconds:
        result = await work()
        assert str(result).count(ARGUMENTS["text"]) == echoes, result
        count += 1
    return used / count * 1e6


async def serve_rounds(framework, ours):
    """Time one round for each line of input, which names the work and the seconds."""
    async with contextlib.AsyncExitStack() as stack:
        call, turn = await FRAMEWORKS[framework](ours, stack)
        works = {"call": (call, 1), "turn": (turn, CALLS_IN_A_TURN)}
        for name, seconds in map(str.split, sys.stdin):
            print(await cpu_time(*works[name], float(seconds)), flush=True)


def start_side(framework, side):
    command = [sys.executable, "-m", "bench.adapters", f"--framework={framework}", f"--side={side}"]
    environment = os.environ | {"FASTMCP_CHECK_FOR_UPDATES": "off", "LANGSMITH_TRACING": "false"}
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def one_round(side, work, seconds):
    print(work, seconds, file=side.stdin, flush=True)
    if not (figure := side.stdout.readline()):
        raise SystemExit(f"This has failed: {' '.join(side.args)}")
    return float(figure)


def spread(values):
    """Return the median and the range, with two digits."""
    middle, low, high = (float(f"{pick(values):.2g}") for pick in (statistics.median, min, max))
    return "{:,.{n}f} ({:,.{n}f}–{:,.{n}f})".format(middle, low, high, n=int(low < 10))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--framework", action="append", choices=FRAMEWORKS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2, help="the CPU time of each round")
    parser.add_argument("--side", choices=("ours", "theirs"), help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.side:
        return asyncio.run(serve_rounds(given.framework[0], given.side == "ours"))
    print("| Framework | Work | Its own MCP, µs of CPU | aifei, µs of CPU | Times as fast |\n|---|---|---|---|---|")
    for framework in given.framework or FRAMEWORKS:
        with start_side(framework, "theirs") as theirs, start_side(framework, "ours") as ours:
            for work in "call", "turn":
                _warm_up, *rounds = (
                    [one_round(side, work, given.seconds) for side in (theirs, ours)] for _ in range(1 + given.rounds)
                )
                columns = [*zip(*rounds, strict=True), [slow / fast for slow, fast in rounds]]
                print(f"| {framework} | {work} | {' | '.join(map(spread, columns))} |", flush=True)


if __name__ == "__main__":
    main()
