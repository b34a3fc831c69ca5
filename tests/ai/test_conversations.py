"""Saving a conversation, approval across requests, and interrupted turns."""

import asyncio
import json
import pickle
import sys
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path

import pytest

from aifei.ai import (
    Agent,
    AgentError,
    Conversation,
    FunctionTool,
    Media,
    ModelError,
    Prompt,
    Reply,
    ToolCall,
    ToolResult,
    event_from_json,
    event_to_json,
)
from tests.ai.samples import PNG
from tests.ai.test_agent import Shelf
from tests.ai.vendors import KEY, PATHS, SIGNATURE, Calls

SAMPLE = Path(__file__).with_name("conversation_v1.json")


@dataclass
class Refund:
    order: int


class Shop:
    def __init__(self):
        self.ran = []

    def refund(self, order: int):
        self.ran.append(order)
        return f"refunded {order}"

    def look(self):
        self.ran.append("look")
        return ["A dot", Media(PNG, "image/png")]

    def agent(self, model, **settings):
        settings.setdefault("needs_approval", lambda call, prompt: call.name == "refund")
        return Agent(model, tools=[self.refund, self.look], **settings)


def reloaded(conversation):
    return Conversation.from_json(conversation.to_json())


@pytest.mark.parametrize("copy", [reloaded, lambda conversation: pickle.loads(pickle.dumps(conversation))])
async def test_a_saved_conversation_sends_what_the_live_one_does(vendor, dialect, copy):
    agent, conversation = Shop().agent(vendor.model(dialect), output_key="last"), Conversation()
    vendor.script(Calls(("look", {})), "点", "Live", "Saved")
    await agent.ask(["Like this", Media(PNG, "image/png")], conversation=conversation, attrs={"token": "s3cret"})
    saved = copy(conversation)
    assert saved == conversation and KEY not in saved.to_json() and "s3cret" not in saved.to_json()
    for each in (conversation, saved):
        await agent.ask("Again", conversation=each)
    assert vendor.seen[2].body == vendor.seen[3].body and vendor.seen[3].images == 2


@pytest.mark.parametrize(("suffix", "read"), [(".json", Conversation.from_json), (".pickle", pickle.loads)])
async def test_a_conversation_saved_in_format_1_goes_on(vendor, suffix, read):
    shop, conversation = Shop(), read(SAMPLE.with_suffix(suffix).read_bytes())
    assert conversation.state == {"cart": ["tea"]} and reloaded(conversation) == conversation
    (call,) = conversation.pending
    vendor.script('{"order": 7}')
    reply = await shop.agent(vendor.model("gemini")).resume(conversation, {call.id: True})
    assert (reply.output, shop.ran, vendor.seen[0].images) == (Refund(7), [7], 1)
    assert SIGNATURE in str(vendor.seen[0].body) and vendor.seen[0].body["generationConfig"]["maxOutputTokens"] == 99


def test_a_reply_saved_in_format_1_opens():
    reply = Reply.from_json(SAMPLE.with_name("reply_v1.json").read_bytes())
    assert (reply.text, reply.usage.input_tokens) == ("点", 14)
    assert [message.role for message in reply.messages] == ["assistant", "tool", "assistant"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "Expecting value"),
        ("[]", "Cannot read this conversation"),
        ("{}", "no 'version'"),
        ('{"version": 3}', "version 3"),
        ('{"version": 1, "messages": [{"role": "king", "content": ""}]}', "role 'king'"),
    ],
)
def test_what_is_no_saved_conversation_is_refused(text, words):
    with pytest.raises(ValueError, match=words):
        Conversation.from_json(text)


async def test_every_event_has_a_json_form_and_can_be_pickled(vendor):
    async def down():
        raise OSError("password=hunter2")

    def work(prompt: Prompt):
        prompt.progress(1, 2, "half")
        return Media(PNG, "image/png")

    agent = Agent(vendor.model(), tools=[work, Shelf("shelf", before=down)])
    vendor.script(Calls(("work", {})), "Done")
    events = [event async for event in agent.stream("Go")]
    lines = [event_to_json(event) for event in events]
    kinds = [json.loads(line)["type"] for line in lines]
    assert kinds == ["failure", "tool_call", "tool_progress", "tool_result", "text", "reply"]
    assert [event_from_json(line) for line in lines[1:-1]] == events[1:-1] and "hunter2" not in str(lines)
    assert [event_to_json(event_from_json(line)) for line in lines] == lines
    assert [event_to_json(event) for event in pickle.loads(pickle.dumps(events))] == lines
    assert Reply.from_json(events[-1].to_json()).messages == events[-1].messages


async def test_a_turn_waits_for_approval_and_goes_on_from_its_saved_form(vendor, dialect):
    shop, conversation, asked = Shop(), Conversation(), []

    async def needs_approval(call, prompt):
        asked.append((call.tool.name, prompt.attrs["user"]))
        return call.name == "refund"

    agent = shop.agent(vendor.model(dialect), needs_approval=needs_approval)
    vendor.script(Calls(("refund", {"order": 7}), ("look", {}), ("refund", {"order": 8})), "Done")
    reply = await agent.ask("Refund", conversation=conversation, attrs={"user": "ann"})
    seven, eight = reply.pending
    assert (shop.ran, asked) == (["look"], [("refund", "ann"), ("look", "ann"), ("refund", "ann")])
    seven.arguments["order"] = 666
    conversation = reloaded(conversation)
    reply = await agent.resume(conversation, {eight.id: "too old"})
    assert [call.id for call in reply.pending] == [seven.id] and len(vendor.seen) == 1
    conversation = reloaded(conversation)
    events = [event async for event in agent.resume_stream(conversation, {seven.id: True})]
    assert [type(event) for event in events] == [ToolCall, ToolResult, str, Reply]
    assert shop.ran == ["look", 7] and conversation.open_turn is None and not conversation.pending
    assert vendor.seen[1].results[::2] == ["refunded 7", "Error: the user declined this call: too old"]
    assert [message.role for message in conversation.messages] == ["user", "assistant", *["tool"] * 3, "assistant"]


async def test_another_process_resumes_with_the_turns_options(vendor):
    conversation = Conversation()
    vendor.script(Calls(("refund", {"order": 7})), '{"order": 7}')
    await Shop().agent(vendor.model()).ask("Refund", conversation=conversation, output_schema=Refund, temperature=0.25)
    program = f"""
import sys
from aifei.ai import ChatModel, Conversation
from tests.ai.test_conversations import Shop
conversation = Conversation.from_json(sys.stdin.read())
agent = Shop().agent(ChatModel("some-model", api_url="{vendor.url}{PATHS["openai-completions"]}", api_key="{KEY}"))
print(agent.resume_sync(conversation, {{conversation.pending[0].id: True}}).output)
"""
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-c", program, stdin=pipe, stdout=pipe, cwd=Path(__file__).parents[2]
    )
    output, _ = await child.communicate(conversation.to_json().encode())
    assert output.strip() == b"Refund(order=7)"
    assert (vendor.seen[1].results, vendor.seen[1].body["temperature"]) == (["refunded 7"], 0.25)


async def test_only_one_explicit_yes_runs_a_call(vendor):
    shop, conversation = Shop(), Conversation()
    agent = shop.agent(vendor.model())
    vendor.script(Calls(("refund", {"order": 7})), "Done")
    (call,) = (await agent.ask("Refund", conversation=conversation)).pending
    with pytest.raises(TypeError, match="True, False or the reason"):
        await agent.resume(conversation, {call.id: 1})
    with pytest.raises(AgentError, match="No call with the id 'other'"):
        await agent.resume(conversation, {"other": True})
    assert (await agent.resume(conversation)).pending == [call] and not shop.ran
    clicks = [agent.resume(conversation, {call.id: True}) for _ in range(2)]
    first, second = await asyncio.gather(*clicks, return_exceptions=True)
    assert (first.text, type(second), shop.ran) == ("Done", AgentError, [7])
    with pytest.raises(AgentError, match="no turn to resume"):
        await agent.resume(conversation, {call.id: True})


async def test_an_approval_holds_only_for_the_tool_that_was_shown(vendor):
    ran, conversation = [], Conversation()

    def agent_with(source, **shelf):
        tool = FunctionTool.from_function(lambda: ran.append(source), name="purge")
        tool.source = source
        return Agent(vendor.model(), tools=[Shelf(source, tool, **shelf)], needs_approval=lambda call, prompt: True)

    async def down():
        raise OSError("no route")

    vendor.script(Calls(("purge", {})), "Gone")
    (call,) = (await agent_with("staging").ask("Purge", conversation=conversation)).pending
    with pytest.raises(AgentError, match="cannot be reached now"):
        await agent_with("staging", before=down).resume(conversation, {call.id: True})
    await agent_with("production").resume(conversation, {call.id: True})
    assert not ran and vendor.seen[1].results[0].startswith("Error: there is no tool")


async def test_a_new_question_abandons_the_pending_calls(vendor, dialect):
    shop, conversation = Shop(), Conversation()
    agent = shop.agent(vendor.model(dialect))
    vendor.script(Calls(("refund", {"order": 7}), ("look", {})), "Fine")
    await agent.ask("Refund", conversation=conversation)
    await agent.ask("Never mind", conversation=conversation)
    assert vendor.seen[1].results[0] == "Error: interrupted; the tool did not run"
    assert shop.ran == ["look"] and conversation.open_turn is None


async def test_a_failed_turn_is_resumed_without_running_its_tool_again(vendor):
    shop, conversation = Shop(), Conversation()
    agent = shop.agent(vendor.model(), needs_approval=None)
    vendor.script(Calls(("refund", {"order": 7})), 400, "Done")
    with pytest.raises(ModelError) as raised:
        await agent.ask("Refund", conversation=conversation)
    assert raised.value.usage.total_tokens == 10
    assert (await agent.resume(reloaded(conversation))).text == "Done"
    assert shop.ran == [7] and vendor.seen[2].body == vendor.seen[1].body


async def test_a_copy_saved_at_any_event_never_runs_a_call_twice(vendor):
    shop, conversation, copies = Shop(), Conversation(), []
    agent = shop.agent(vendor.model(), needs_approval=None)
    vendor.script(Calls(("refund", {"order": 7})), *["Done"] * 3)
    async for event in agent.stream("Refund", conversation=conversation):
        if isinstance(event, ToolCall | ToolResult):
            copies.append(reloaded(conversation))
    for copy in copies:
        await agent.resume(copy)
    assert shop.ran == [7]
    assert [seen.results for seen in vendor.seen[2:]] == [["Error: interrupted; the tool may have run"], ["refunded 7"]]


async def test_a_call_that_never_started_runs_on_resume(vendor):
    shop, conversation = Shop(), Conversation()
    agent = shop.agent(vendor.model(), needs_approval=None)
    vendor.script(Calls(("refund", {"order": 7})), "Done")
    async with aclosing(agent.stream("Refund", conversation=conversation)) as events:
        await anext(events)
    assert not shop.ran
    assert (await agent.resume(conversation)).text == "Done" and shop.ran == [7]
