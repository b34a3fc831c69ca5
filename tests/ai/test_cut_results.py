"""A result that has to be cut keeps both of its ends, and the model can read the rest."""

import re

import pytest

from aifei.ai import Agent, Conversation, ModelError
from tests.ai.vendors import Calls


@pytest.mark.parametrize("filler", ["x", "語"])
async def test_results_that_overflow_together_keep_their_last_lines(vendor, filler):
    def get_log() -> str:
        return "START" + "x" * 3000 + filler * 2500 + "FATAL"

    vendor.script(Calls(*[("get_log", {})] * 3), "Done")
    await Agent(vendor.model(context_length=4000), tools=[get_log]).ask("Why?")
    results = vendor.seen[1].results
    assert len(results) == 3 and sum(len(text.encode()) for text in results) < 12_000
    assert all(text.startswith("START") and "[Cut: " in text and text.endswith("FATAL") for text in results)


def page(number: int) -> str:
    return "line\n" * 500 + f"FATAL {number}\n" + "line\n" * 500


def reading_of(shown):
    name, id = re.search(r'call (\w+) with id="(.*?)"', shown).groups()
    return Calls((name, {"id": id, "find": "fatal"}))


async def test_what_a_request_cuts_can_be_read_also_after_saving(vendor, dialect):
    agent, conversation = Agent(vendor.model(dialect, context_length=4000), tools=[page]), Conversation()
    vendor.script(Calls(*[("page", {"number": number}) for number in range(3)]), "Seen")
    await agent.ask("Look", conversation=conversation)
    first, second = vendor.seen
    assert "read_result" not in first.tools and "read_result" in second.tools and "FATAL" not in second.results[1]
    vendor.script(reading_of(second.results[1]), "Done")
    await agent.ask("Why?", conversation=Conversation.from_json(conversation.to_json()))
    assert vendor.seen[-1].results[-1] == "Matches: 1\n[500]: FATAL 1"


async def test_a_result_of_an_interrupted_turn_can_be_read(vendor):
    agent, conversation = Agent(vendor.model(), tools=[page]), Conversation()
    vendor.script(Calls(("page", {"number": 7})), 400, "Seen")
    with pytest.raises(ModelError):
        await agent.ask("Look", conversation=conversation)
    await agent.ask("Go on", conversation=conversation)
    vendor.script(reading_of(vendor.seen[-1].results[0]), "Done")
    await agent.ask("Why?", conversation=conversation)
    assert vendor.seen[-1].results[-1] == "Matches: 1\n[500]: FATAL 7"
