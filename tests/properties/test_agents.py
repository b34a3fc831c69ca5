"""Any saved text, answer or query gives a value or our own error, and shortcuts change no result."""

import asyncio
import contextlib
import copy
import json
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from aifei.ai import Agent, AgentError, Conversation, ModelError, Talent, event_from_json, event_to_json
from aifei.bridge import export_talent
from aifei.mcp import Client, Server
from aifei.search import Document
from aifei.search.lexical import WordScores, best_in, rarities_in, weigh
from tests.ai.test_irregular_replies import chunk
from tests.ai.test_vendors import OK, Script, call, chat, chunks
from tests.properties.test_parsers import seeded

SAVED = json.loads((Path(__file__).parents[1] / "ai/conversation_v1.json").read_text("utf-8"))
ODD = [None, True, 0, -1, 1.5, "", "x", "tool", [], [None], ["x"], {}, {"id": 1}]
slow = settings(seeded, max_examples=150)


def places(value):
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(child, dict | list):
            yield from places(child)


@st.composite
def damaged(draw, whole):
    """A copy of a document in which one part is missing, or is something else."""
    whole = copy.deepcopy(whole)
    found = list(places(whole))
    holder, key = found[draw(st.integers(0, len(found) - 1))]
    if draw(st.booleans()):
        holder[key] = draw(st.sampled_from(ODD))
    else:
        del holder[key]
    return whole


@slow
@given(damaged(SAVED))
def test_a_damaged_conversation_is_refused_or_goes_on(saved):
    try:
        conversation = Conversation.from_json(json.dumps(saved))
    except ValueError:
        return
    assert Conversation.from_json(conversation.to_json()) == conversation
    assert Agent(Script(OK).model).ask_sync("And now?", conversation=conversation).text == "Ok"


@seeded
@given(
    damaged(
        {"type": "tool_result", "call": call() | {"name": "a", "arguments": {}}, "content": ["a"]}
        | {"structured": None, "is_error": False}
    )
)
def test_a_damaged_event_is_refused_or_read(data):
    try:
        event = event_from_json(json.dumps(data))
    except ValueError:
        return
    assert event_from_json(event_to_json(event)) == event


CALL = call('{"path": "a"}', index=0)


def streamed(call):
    return [chunk(content="Hm", tool_calls=[call]), chunk("tool_calls")]


@slow
@given(damaged(chat("tool_calls", content="Hm", tool_calls=[CALL]) | {"usage": {"prompt_tokens": 1}}))
def test_a_damaged_answer_is_a_model_error_or_runs_its_call_at_most_once(answer):
    script = Script(answer, OK, max_retries=1)
    with contextlib.suppress(ModelError, AgentError):
        Conversation.from_json(Conversation(asyncio.run(script.ask()).messages).to_json())
    assert len(script.ran) <= 1


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
@slow
@given(damaged(streamed(CALL)))
@example(streamed(CALL | {"id": 7}))
@example(streamed(CALL | {"function": {"name": 7}}))
def test_a_damaged_stream_is_a_model_error_or_runs_its_call_at_most_once(events):
    script = Script(
        "".join(f"data: {json.dumps(each)}\n\n" for each in events), chunks({"content": "Ok"}), max_retries=1
    )
    with contextlib.suppress(ModelError, AgentError):
        for event in asyncio.run(script.stream()):
            event_from_json(event_to_json(event))
    assert len(script.ran) <= 1


@slow
@given(damaged({"messages": [{"role": "user", "content": [{"text": "tea"}, "milk"]}], "attrs": {"team": 1}}))
def test_a_damaged_prompt_for_a_talent_is_answered_or_named(prompt):
    async def ask():
        export_talent(server := Server(), Talent("tea", when=lambda prompt: "tea" in prompt.text), skill=False)
        async with Client.local(server) as client:
            return (await client.call_tool("isSupportedMcp", {"promptJson": json.dumps(prompt)})).text

    assert asyncio.run(ask()).startswith(("true", "false", "promptJson is not a prompt"))


texts = st.lists(st.sampled_from([*["list"] * 9, *["files"] * 5, "issue", *"klnopquvwxz", "文件"]), max_size=6).map(
    " ".join
)


@seeded
@given(st.lists(st.lists(texts, max_size=40), max_size=4), texts | st.text(max_size=9), st.integers(1, 8))
def test_the_best_tools_are_those_with_the_highest_scores(lists, query, limit):
    indexes = [WordScores([weigh(Document("tool", text).fields()) for text in each]) for each in lists]
    rarities = rarities_in(query, indexes)
    scores = {(part, at): score for part, index in enumerate(indexes) for at, score in index.of(rarities).items()}
    assert [scores[it] for it in best_in(indexes, rarities, limit)] == sorted(scores.values(), reverse=True)[:limit]
