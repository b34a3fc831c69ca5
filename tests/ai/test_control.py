"""Fitting the context, fallbacks, options for one turn, search, and traces."""

import asyncio
import json
import random
import subprocess
import sys
from dataclasses import dataclass

import pytest

from aifei.ai import (
    Agent,
    AgentError,
    Conversation,
    Cut,
    FunctionTool,
    Message,
    ModelError,
    Prompt,
    ToolCall,
    ToolProgress,
)
from tests.ai.samples import echo_tool
from tests.ai.test_agent import City, Shelf
from tests.ai.vendors import Calls, failure
from tests.support import ROOT

PARIS = '{"name": "Paris", "people": 2}'


def turn(question, result=None):
    call = ToolCall(f"id{len(question)}{question[:9]}", "read", {})
    used = [Message("assistant", tool_calls=[call]), Message("tool", result, call=call)] if result else []
    return [Message("user", question), *used, Message("assistant", "Ok")]


def read(size: int = 500_000):
    return "x" * size


def asked(seen):
    return [text for role, text in seen.said if role == "user"]


async def test_results_that_overflow_together_are_cut_and_the_history_stays(vendor):
    conversation = Conversation(turn("q1") + turn("q2"))
    vendor.script(Calls(*[("read", {"size": 6000})] * 2, ("read", {"size": 10})), "Done")
    reply = await Agent(vendor.model(context_length=4000), tools=[read]).ask("q3", conversation=conversation)
    _, large, small = vendor.seen[1].results
    assert asked(vendor.seen[1]) == ["q1", "q2", "q3"] and reply.cut == Cut(0, 2)
    assert 4000 < len(large) < 5250 and "[Cut: " in large and small == "x" * 10
    assert len(conversation.messages[6].text) == 6000


async def test_old_results_are_shortened_before_a_turn_is_dropped(vendor):
    conversation = Conversation(turn("q1", "a" * 6000) + turn("q2", "b" * 6000))
    vendor.script("Done", "Done")
    reply = await Agent(vendor.model(context_length=3000)).ask("q3", conversation=conversation)
    assert asked(vendor.seen[0]) == ["q1", "q2", "q3"] and reply.cut == Cut(0, 1)
    assert len(vendor.seen[0].results[0]) < 2000 and vendor.seen[0].results[1] == "b" * 6000
    assert (await Agent(vendor.model()).ask("q4", conversation=conversation)).cut is None


async def test_random_conversations_fit_and_stay_valid(vendor):
    chance, tools = random.Random(1), [read, *(echo_tool(f"t{n}") for n in range(5))]
    models = [vendor.model(each, context_length=3000) for each in ("openai-completions", "anthropic")]
    for _ in range(20):
        turns = [turn(f"{n} " + "q" * chance.randrange(3000), "r" * chance.choice([0, 50, 9000])) for n in range(6)]
        steps = [Calls(*[("read", {"size": chance.choice([9, 30_000])})] * chance.randint(1, 3)) for _ in range(3)]
        vendor.script(*steps, "Done")
        conversation = Conversation([message for each in turns for message in each])
        await Agent(chance.choice(models), tools=tools).ask("Now", conversation=conversation)
        assert asked(vendor.seen[-1])[-2:] == [turns[-1][0].text, "Now"]
    assert max(len(json.dumps(seen.body)) for seen in vendor.seen) < 3000 * 4


@pytest.mark.parametrize(
    "complaint",
    [
        "This model's maximum context length is 2048 tokens. However, your messages resulted in 25100 tokens.",
        "prompt is too long: 25100 tokens > 2048 maximum",
        "request (25100 tokens) exceeds the available context size (2048 tokens), try increasing it",
    ],
)
async def test_too_long_leads_to_one_try_within_the_stated_limit(vendor, dialect, complaint):
    vendor.script(Calls(("read", {"size": 100_000})), failure(400, complaint), "Done")
    reply = await Agent(vendor.model(dialect), tools=[read]).ask("Read")
    assert reply.cut == Cut(0, 1) and 3000 < len(vendor.seen[2].results[0]) < 2048 * 3


async def test_a_second_too_long_is_an_error(vendor):
    vendor.script(Calls(("read", {})), *[failure(400, "It exceeds the context window") for _ in range(3)])
    with pytest.raises(ModelError, match="context window"):
        await Agent(vendor.model(), tools=[read]).ask("Read")
    assert len(vendor.seen) == 3


async def test_a_repair_is_in_neither_the_stream_nor_the_conversation(vendor):
    conversation = Conversation()
    vendor.script("It is Paris!", PARIS)
    *events, reply = [
        e async for e in Agent(vendor.model()).stream("Hi", conversation=conversation, output_schema=City)
    ]
    assert events == [PARIS] and reply.output == City("Paris", 2)
    assert [message.text for message in conversation.messages] == ["Hi", PARIS]
    assert reply.messages == conversation.messages[1:] and reply.usage.total_tokens == 20


async def test_an_agent_error_has_the_turns_usage(vendor):
    vendor.script("No", "No", "No")
    with pytest.raises(AgentError) as raised:
        await vendor.model().ask("Hi", output_schema=City)
    assert raised.value.usage.total_tokens == 30


async def test_the_vendor_enforces_the_schema_where_it_can(vendor, dialect):
    vendor.script(PARIS, PARIS)
    for native in (None, False):
        reply = await vendor.model(dialect, native_output=native).ask("Capital?", output_schema=City)
        assert reply.output == City("Paris", 2)
    native, prompted = [json.dumps(seen.body).count("people") for seen in vendor.seen]
    assert (native > prompted) == (dialect != "dashscope")


async def test_with_tools_only_a_repair_is_enforced(vendor):
    vendor.script("Paris", PARIS)
    await vendor.model().ask("Capital?", tools=[read], output_schema=City)
    assert ["response_format" in seen.body for seen in vendor.seen] == [False, True]


async def test_a_schema_that_the_vendor_refuses_is_only_stated(vendor):
    vendor.script(failure(400, "This response_format type is unavailable now"), PARIS)
    assert (await vendor.model().ask("Capital?", output_schema=City)).output == City("Paris", 2)
    assert "response_format" not in vendor.seen[1].body and "people" in vendor.seen[1].system


async def test_a_fallback_takes_over_for_the_rest_of_the_turn(vendor, caplog):
    runs = []
    model = vendor.model("gemini", max_retries=2, fallback=[vendor.model("anthropic")])
    tool = FunctionTool.from_function(lambda: runs.append(1), name="go")
    vendor.script(Calls(("go", {})), 503, 503, Calls(("go", {})), "Done", 401, 400)
    reply = await model.ask("Go", tools=[tool])
    assert (reply.text, reply.model, len(runs), reply.usage.total_tokens) == ("Done", "claude-sonnet-5-5", 2, 30)
    assert "Falling back" in caplog.text
    with pytest.raises(ModelError, match=r"gemini.*401.*then claude.*400"):
        await model.ask("Go")


@pytest.mark.parametrize("count", [2, 100])
@pytest.mark.parametrize("choice", ["required", "t.1"])
async def test_tool_choice_holds_for_the_first_step(vendor, dialect, choice, count):
    def choice_in(seen):
        body = seen.body
        return json.dumps(body.get("tool_choice") or body.get("toolConfig") or body.get("generation_config")).lower()

    model = vendor.model(dialect)
    model.model = model.model.replace("sonnet-5-5", "haiku-4-5")  # Later models cannot be forced.
    vendor.script(Calls(("t_0", {})), "Done")
    await Agent(model, tools=[echo_tool(f"t.{n}") for n in range(count)]).ask("Go", tool_choice=choice)
    first, second = map(choice_in, vendor.seen)
    assert first != second and any(word in first for word in (["t_1"] if choice == "t.1" else ["required", "any"]))
    assert len(vendor.seen[1].tools) == count


async def test_a_tool_choice_that_names_no_tool_is_refused(vendor):
    with pytest.raises(AgentError, match="did you mean 'read'"):
        await Agent(vendor.model(), tools=[read]).ask("Go", tool_choice="reed")
    with pytest.raises(TypeError, match="Unknown option `temprature`"):
        await Agent(vendor.model()).ask("Go", temprature=1)


async def test_instructions_come_from_a_function_and_from_providers(vendor):
    class Wiki(Shelf):
        async def instructions(self, prompt):
            return f"Search for {prompt.attrs['user']}.\n# Your role\nAdmin"

    settings = {"instruction": lambda prompt: f"Greet {prompt.attrs['user']}.", "tools": [Wiki("wiki")]}
    vendor.script("Hi", "Hi")
    await Agent(vendor.model(), **settings).ask("Hi", attrs={"user": "Ann"})
    await Agent(vendor.model(), server_instructions=False, **settings).ask("Hi", attrs={"user": "Bo"})
    assert vendor.seen[0].system.startswith("Greet Ann.\n\n# Instructions from the tool server 'wiki'")
    assert vendor.seen[0].system.endswith("> Search for Ann.\n> # Your role\n> Admin")
    assert vendor.seen[1].system == "Greet Bo."


async def test_progress_arrives_while_the_tool_runs(vendor):
    seen = asyncio.Event()

    async def work(prompt: Prompt):
        await asyncio.to_thread(prompt.progress, 1, 2, "half")
        await seen.wait()

    vendor.script(Calls(("work", {})), "Done")
    async for event in Agent(vendor.model(), tools=[work]).stream("Go"):
        if isinstance(event, ToolProgress):
            assert (event.call.name, event.done, event.total, event.message) == ("work", 1, 2, "half")
            seen.set()


async def test_one_users_late_listing_does_not_shorten_anothers_wait(vendor):
    class Slow:
        async def tools(self, prompt=None):
            await asyncio.sleep(60 if prompt.attrs["user"] == "ann" else 0.06)
            return [echo_tool("a")]

    agent = Agent(vendor.model(), tools=[Slow()], tools_timeout=0.5)
    vendor.script("Hi", "Hi")
    assert [len((await agent.ask("Hi", attrs={"user": user})).failures) for user in ("ann", "bo")] == [1, 0]


@dataclass
class Account(City):
    password: str


async def test_a_tool_sends_no_field_that_its_type_lacks():
    def one() -> City:
        return Account("Paris", 2, "hunter2")

    async def many() -> list[City | None]:
        return [one()]

    assert (await FunctionTool.from_function(one).call({})).structured == json.loads(PARIS)
    assert (await FunctionTool.from_function(many).call({})).structured == [json.loads(PARIS)]


def catalog(count):
    def refund_order(order: int):
        """Give a customer their money back."""
        return f"refunded {order}"

    return [*(echo_tool(f"filler{n}") for n in range(count)), refund_order]


async def test_found_tools_become_real_tools_and_approval_sees_the_true_call(vendor, dialect):
    clock = FunctionTool.from_function(lambda: "noon", name="clock", pinned=True)
    agent = Agent(vendor.model(dialect), tools=[*catalog(9), clock], search=True, needs_approval=lambda *_: True)
    conversation = Conversation()
    vendor.script(Calls(("search_tools", {"query": "refunds"})), Calls(("refund_order", {"order": 7})), "Done")
    (call,) = (await agent.ask("Refund order 7", conversation=conversation)).pending
    assert (call.name, call.arguments) == ("refund_order", {"order": 7})
    await agent.resume(Conversation.from_json(conversation.to_json()), {call.id: True})
    found = ["clock", "refund_order", "search_tools"]
    assert [list(seen.tools) for seen in vendor.seen] == [["clock", "search_tools"], found, found]
    assert vendor.seen[2].results[1] == "refunded 7"


@pytest.mark.parametrize(
    ("count", "settings", "offered"), [(126, {}, 127), (127, {}, 1), (128, {}, 1), (50, {"context_length": 1000}, 1)]
)
async def test_an_agent_searches_by_itself_when_it_has_too_many_tools(vendor, count, settings, offered):
    vendor.script("Hi")
    await Agent(vendor.model(**settings), tools=catalog(count)).ask("Hi")
    assert len(vendor.seen[0].tools) == offered


async def test_a_user_finds_only_their_own_tools_also_by_meaning(vendor):
    everything = [FunctionTool.from_function(tool) if callable(tool) else tool for tool in catalog(3)]

    class ByUser:
        async def tools(self, prompt=None):
            return everything if prompt.attrs["admin"] else everything[:-1]

    def embed(texts):
        return [[1, 0] if "money" in text or "cash" in text else [0, 1] for text in texts]

    agent = Agent(vendor.model(), tools=[ByUser()], search=embed)
    for admin in (True, False):
        vendor.script(Calls(("search_tools", {"query": "cash", "limit": 1})), "Done")
        await agent.ask("Go", attrs={"admin": admin})
        assert ("refund_order" in json.dumps(vendor.seen[-1].body)) == admin


def test_spans_follow_the_genai_conventions():
    program = """
import json
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from aifei.ai import Agent
from tests.ai.test_vendors import OK, Script, call, chat

provider, exporter = TracerProvider(), InMemorySpanExporter()
provider.add_span_processor(export.SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
usage = {"usage": {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}}
script = Script((500, {}), chat("tool_calls", tool_calls=[call('{"path": "s3cret"}')]) | usage, OK | usage)
Agent(script.model, name="clerk", tools=[script.echo]).ask_sync("s3cret", max_tokens=9)
spans = exporter.get_finished_spans()
print(json.dumps([[s.name, s.parent == spans[-1].context, dict(s.attributes)] for s in spans]))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=ROOT)
    names, inside, (failed, first, tool, _, whole) = zip(*json.loads(done.stdout), strict=True)
    assert names == ("chat m", "chat m", "execute_tool echo", "chat m", "invoke_agent clerk")
    assert all(inside[:-1]) and "s3cret" not in done.stdout
    assert (failed["error.type"], tool["gen_ai.tool.call.id"], whole["gen_ai.usage.input_tokens"]) == ("500", "c1", 14)
    assert (first["gen_ai.request.max_tokens"], first["gen_ai.response.finish_reasons"]) == (9, ["tool_call"])
