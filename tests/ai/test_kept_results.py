"""An agent keeps large results in its conversation, and its model reads them with `read_result`."""

import pytest

from aifei.ai import Agent, Conversation, FunctionTool, ToolError
from tests.ai.vendors import Calls

LOG = "".join(f"ERROR {n}\n" if n == 4000 else f"INFO step {n} is done\n" for n in range(9000)) + "FATAL disk full"


def log() -> str:
    return LOG


def read(id="r1", name="read_result", **how):
    return Calls((name, {"id": id, **how}))


@pytest.mark.parametrize("search", [False, True])
async def test_the_model_sees_both_ends_and_reads_the_middle(vendor, dialect, search):
    vendor.script(Calls(("log", {})), read(find="error"), "Done")
    await Agent(vendor.model(dialect), tools=[log], search=search).ask("Why did it fail?")
    first, second, third = vendor.seen
    assert "read_result" not in first.tools and "read_result" in second.tools
    assert len(second.results[0]) < 3000 and second.results[0].endswith("FATAL disk full")
    assert third.results[-1] == "Matches: 1\n[4000]: ERROR 4000"


async def test_a_saved_conversation_keeps_them_and_reading_needs_no_approval(vendor):
    agent, conversation = Agent(vendor.model(), tools=[log], needs_approval=lambda call, prompt: True), Conversation()
    vendor.script(Calls(("log", {})), "Seen", read(query="[4000]"), read("r9"), "Done")
    [call] = (await agent.ask("Look", conversation=conversation)).pending
    await agent.resume(conversation, {call.id: True})
    reply = await agent.ask("Again", conversation=Conversation.from_json(conversation.to_json()))
    found, missing = vendor.seen[-1].results[-2:]
    assert reply.text == "Done" and found == "ERROR 4000" and missing.startswith("Error: no result is kept")


async def test_another_conversation_cannot_read_them(vendor):
    agent = Agent(vendor.model(), tools=[log], search=True)
    vendor.script(Calls(("log", {})), "Seen", read(find="error"), "Done")
    await agent.ask("Look")
    await agent.ask("Read")
    assert "read_result" not in vendor.seen[2].tools and "no tool named" in vendor.seen[3].results[-1]


async def test_a_result_that_would_fill_a_small_context_is_kept(vendor):
    def tail() -> str:
        raise ToolError(LOG[-20_000:])

    vendor.script(Calls(("tail", {})), "Done")
    await Agent(vendor.model(context_length=4000), tools=[tail]).ask("Why?")
    [shown] = vendor.seen[1].results
    assert shown.startswith("Error: ") and shown.endswith("FATAL disk full")


async def test_the_outline_names_the_reader_when_a_tool_has_its_name(vendor):
    def read_result(id: str) -> str:
        return "another"

    vendor.script(Calls(("log", {})), read(name="read_result_", query="[-1]"), "Done")
    await Agent(vendor.model(), tools=[log, read_result]).ask("Why?")
    outline, line = vendor.seen[2].results
    assert "call read_result_ with" in outline and line == "FATAL disk full"


@pytest.mark.parametrize("pinned", [False, True])
async def test_tools_that_fill_every_place_leave_one_for_reading(vendor, pinned):
    others = [FunctionTool.from_function(lambda: 1, name=f"other{n}", pinned=pinned) for n in range(3)]
    vendor.script(Calls(("log", {})), read(find="error"), "Done")
    await Agent(vendor.model(max_tools=4), tools=[log, *others]).ask("Why did it fail?")
    assert all(len(request.tools) <= 4 for request in vendor.seen) and "read_result" in vendor.seen[1].tools
    assert vendor.seen[2].results[-1] == "Matches: 1\n[4000]: ERROR 4000"


async def test_an_agent_that_sends_more_than_max_tools_can_read_too(vendor):
    others = [FunctionTool.from_function(lambda: 1, name=f"other{n}") for n in range(3)]
    vendor.script(Calls(("log", {})), read(find="error"), "Done")
    await Agent(vendor.model(max_tools=3), tools=[log, *others], search=False).ask("Why did it fail?")
    assert vendor.seen[2].results[-1] == "Matches: 1\n[4000]: ERROR 4000"


@pytest.mark.parametrize("search", [None, True])
async def test_reading_never_takes_the_last_place_of_a_real_tool(vendor, search):
    vendor.script(Calls(("log", {})), "Done")
    await Agent(vendor.model(max_tools=2), tools=[log, lambda: 1], search=search).ask("Why did it fail?")
    assert "log" in vendor.seen[1].tools and vendor.seen[1].results[0].endswith("FATAL disk full")
