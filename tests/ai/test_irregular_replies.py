"""Replies that repeat, leave out or break off a part. A doer stands in for HTTP, so no address is contacted."""

import json

import pytest

from aifei.ai import ModelError
from tests.ai.test_vendors import (
    CLAUDE_CALL,
    CLAUDE_OK,
    GEMINI_OK,
    HEAD,
    OK,
    RESPONSES_CALL,
    Script,
    call,
    chat,
    chunks,
    claude,
    responses,
    sse,
)

STREAMED_OK = chunks({"content": "Ok"})
TEXT_OK = {"type": "output_text", "text": "Ok", "annotations": []}
SAID_OK = {"type": "message", "id": "m", "role": "assistant", "content": [TEXT_OK]}
RESPONSES_OK = responses("completed", SAID_OK)
CREATED = {"type": "response.created", "response": responses("in_progress")}
DELTA_OK = {"type": "response.output_text.delta", "delta": "Ok", "item_id": "m", "output_index": 0, "content_index": 0}
RESPONSES_STREAM = sse(
    CREATED,
    DELTA_OK,
    {"type": "response.completed", "response": RESPONSES_OK},
)
CLAUDE_START = {"type": "message_start", "message": claude(None)}
CLAUDE_STREAM = sse(
    CLAUDE_START,
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": "Ok"}},
    {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 1}},
    {"type": "message_stop"},
)
BUSY = {"type": "service_unavailable_error", "code": "server_is_overloaded", "message": "Busy"}
FAILED = responses("failed", error={"code": "server_error", "message": "The upstream left"})


def to(path, **more):
    return call(json.dumps({"path": path}), **more)


def chunk(finish=None, **delta):
    return HEAD | {
        "object": "chat.completion.chunk",
        "choices": [{"index": 0, "delta": delta, "finish_reason": finish}],
    }


@pytest.mark.parametrize(
    "calls",
    [
        pytest.param([to("a", index=0), to("b", index=1, id=None)], id="only the first has an id"),
        pytest.param([to("a", index=0), to("b", index=0)], id="one id and one index"),
        pytest.param([to("a", index=0, id=""), to("b", index=0, id="")], id="no id and one index"),
        pytest.param([to("a", index=0), to("b", index=1)], id="one id"),
    ],
)
async def test_two_streamed_calls_both_run(calls):
    script = Script(chunks(*[{"tool_calls": [each]} for each in calls], finish="tool_calls"), STREAMED_OK)
    await script.stream()
    asked, *answered = script.sent[1]["messages"][1:]
    ids = [each["id"] for each in asked["tool_calls"]]
    assert sorted(script.ran) == ["a", "b"]
    assert len(set(ids)) == 2 and ids == [each["tool_call_id"] for each in answered]


@pytest.mark.parametrize("name", [{}, {"name": "echo"}, {"name": ""}])
@pytest.mark.parametrize("pieces", [("", '{"path"', ': "a"}'), ('{"path": "a"}', ""), ('{"path": "a", "size": 1', "}")])
async def test_the_pieces_of_one_call_stay_together(name, pieces):
    first, *rest = pieces
    calls = [call(first, index=1), *[{"index": 1, "id": "c1", "function": {"arguments": p, **name}} for p in rest]]
    script = Script(chunks(*[{"tool_calls": [each]} for each in calls], finish="tool_calls"), STREAMED_OK)
    await script.stream()
    assert script.ran == ["a"]


@pytest.mark.parametrize("first", ["{}", '{"path": "a"}', '{"path": "a", "size": 2}'])
async def test_a_call_that_is_stated_again_is_an_error_result_and_not_two_calls(first):
    deltas = [{"tool_calls": [call(each, index=0)]} for each in (first, '{"path": "a", "size": 2}')]
    script = Script(chunks(*deltas, finish="tool_calls"), STREAMED_OK)
    await script.stream()
    (result,) = script.sent[1]["messages"][2:]
    assert script.ran == [] and result["content"].startswith("Error: ")


async def test_a_stream_that_finishes_twice_runs_its_call_once():
    script = Script(sse(chunk(tool_calls=[to("a", index=0)]), chunk("tool_calls"), chunk("tool_calls")), STREAMED_OK)
    await script.stream()
    assert script.ran == ["a"]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("arguments", ["", None])
async def test_empty_arguments_run_the_tool_and_go_back_as_an_object(arguments, streamed):
    if streamed:
        script = Script(chunks({"tool_calls": [call(arguments, index=0)]}, finish="tool_calls"), STREAMED_OK)
    else:
        script = Script(chat("tool_calls", tool_calls=[call(arguments)]), OK)
    await (script.stream() if streamed else script.ask())
    assert script.ran == ["everything"]
    assert script.sent[1]["messages"][1]["tool_calls"][0]["function"]["arguments"] == "{}"


@pytest.mark.parametrize(
    ("provider", "failure", "answer"),
    [
        ("openai-responses", sse(CREATED, {"type": "error", "error": BUSY}), RESPONSES_STREAM),
        ("openai-responses", sse(CREATED, {"type": "response.failed", "response": FAILED}), RESPONSES_STREAM),
        ("anthropic", sse(CLAUDE_START, {"type": "error", "error": {"type": "overloaded_error"}}), CLAUDE_STREAM),
        ("openai", sse(chunk("error") | {"error": {"code": 502, "message": "The upstream left"}}), STREAMED_OK),
        ("openrouter", sse(chunk("error") | {"error": {"code": 502, "message": "The upstream left"}}), STREAMED_OK),
        ("openai", sse(chunk(tool_calls=[to("a", index=0)]), chunk("network_error")), STREAMED_OK),
        ("openai", sse(chunk(tool_calls=[call('{"pa', index=0)])), STREAMED_OK),
    ],
    ids=["overloaded", "failed", "anthropic", "gateway", "openrouter", "network error", "no finish reason"],
)
async def test_a_stream_that_fails_after_its_status_is_asked_for_again(provider, failure, answer):
    script = Script(failure, answer, name="maker/model", provider=provider)
    assert (await script.stream())[-1].text == "Ok"
    assert script.ran == [] and script.sent[1] == script.sent[0]


@pytest.mark.parametrize(
    ("provider", "failure", "answer"),
    [
        ("openai-responses", FAILED, RESPONSES_OK),
        ("openai", chat("network_error", tool_calls=[to("a")]), OK),
        ("gemini", {"candidates": [{"content": {}, "finishReason": "MALFORMED_FUNCTION_CALL"}]}, GEMINI_OK),
    ],
)
async def test_a_failure_with_status_200_is_asked_for_again(provider, failure, answer):
    script = Script(failure, answer, provider=provider)
    assert (await script.ask()).text == "Ok"
    assert script.ran == [] and script.sent[1] == script.sent[0]


async def test_a_refusal_inside_a_stream_is_final_and_says_why():
    script = Script(sse({"error": {"code": 402, "message": "No credit is left"}}), STREAMED_OK)
    with pytest.raises(ModelError, match="No credit is left"):
        await script.stream()
    assert len(script.sent) == 1


async def test_encrypted_reasoning_without_a_summary_goes_back():
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "abc"}
    first = responses("completed", reasoning, RESPONSES_CALL | {"id": "fc_1"})
    script = Script(first, RESPONSES_OK, name="gpt-5", provider="openai-responses")
    await script.ask()
    assert script.sent[1]["input"][1] == reasoning


async def test_a_signature_without_thoughts_goes_back_and_an_empty_text_does_not():
    thinking = {"type": "thinking", "thinking": "", "signature": "abc"}
    first = claude("tool_use", thinking, {"type": "text", "text": ""}, CLAUDE_CALL)
    script = Script(first, CLAUDE_OK, provider="anthropic")
    await script.ask()
    assert script.sent[1]["messages"][1]["content"] == [thinking, CLAUDE_CALL]


@pytest.mark.parametrize(
    "output",
    [
        pytest.param([SAID_OK | {"content": [{"type": "output_text", "text": "Ok"}]}], id="no annotations"),
        pytest.param([{"type": "reasoning", "id": "rs_1", "summary": None}, SAID_OK], id="null summary"),
        pytest.param([SAID_OK | {"content": [TEXT_OK | {"text": None}, TEXT_OK]}], id="null text"),
    ],
)
async def test_a_response_that_leaves_out_what_is_empty_is_read(output):
    assert (await Script(responses("completed", *output), provider="openai-responses").ask()).text == "Ok"


async def test_a_stream_whose_last_event_has_no_output_keeps_its_text():
    stream = sse(CREATED, DELTA_OK, {"type": "response.completed", "response": RESPONSES_OK | {"output": None}})
    assert (await Script(stream, provider="openai-responses").stream())[-1].text == "Ok"
