"""Prompts, settings and answers that are slightly or wholly wrong."""

import asyncio
import json

import pytest

from aifei.ai import Agent, ChatModel, Conversation, Message, ToolCall, ToolProgress, ToolResult, event_to_json
from tests.ai.test_vendors import OK, Script, call, chat


async def test_a_message_as_a_dict_is_refused_and_not_sent_as_its_keys():
    script = Script(OK)
    with pytest.raises(TypeError, match="list of Message"):
        await script.model.ask({"role": "user", "content": "Hi"})


@pytest.mark.parametrize("provider", ["deepseek", "ollama", "dashscope", "anthropic"])
def test_a_standard_does_not_send_one_providers_key_to_anothers_host(provider):
    with pytest.raises(ValueError, match="needs an API URL"):
        ChatModel("m", standard="openai", provider=provider, api_key="theirs")
    assert "localhost" in repr(ChatModel("m", standard="openai", provider=provider, api_url="http://localhost/v1"))


def test_a_standard_picks_among_its_own_vendors_dialects():
    assert ChatModel("m", standard="openai-responses", provider="OpenAI").dialect == "openai-responses"
    assert ChatModel("m", provider="OpenAI", api_url="http://localhost/v1/responses").dialect == "openai-responses"


async def test_half_an_emoji_anywhere_in_a_request_does_not_fail_it():
    script, half = Script(OK), "\ud83d"
    broken = ToolCall("1", "echo", half)
    earlier = [Message("user", half), Message("assistant", half, [broken]), Message("tool", half, call=broken)]
    conversation = Conversation([*earlier, Message("assistant", half)])
    await Agent(script.model, instruction=half).ask([Message("user", [half, half])], conversation=conversation)
    assert [message["content"] for message in script.sent[0]["messages"]] == [*"?????", "?\n?"]


@pytest.mark.parametrize("depth", [150, 600, 5000])
async def test_arguments_that_are_nested_without_end_fail_only_their_call(depth):
    script = Script(chat("tool_calls", tool_calls=[call('{"path":' + "[" * depth + "]" * depth + "}")]), OK)
    reply = await script.ask()
    assert (reply.text, script.ran) == ("Ok", [])
    assert reply.messages[1].text == "Error: the arguments are not a whole, valid JSON object"


@pytest.mark.parametrize(
    "form",
    ["%s", "```json\r\n%s\r\n```", "```json %s```", "```%s```", "Here:\n```JSON \n%s\n```\nDone.", " ```\n %s\n ```"],
)
async def test_a_structured_answer_is_found_in_any_fence(form):
    value = {"code": "```python\npass\n```"}
    script = Script(chat(content=form % json.dumps(value)))
    assert (await script.model.ask("Go", output_schema={"type": "object"})).output == value


def test_an_event_is_json_that_a_browser_reads():
    progress = json.loads(event_to_json(ToolProgress(ToolCall("1", "NaN", {}), 1, float("inf"))))
    assert (progress["call"]["name"], progress["done"], progress["total"]) == ("NaN", 1, None)
    assert json.loads(event_to_json(ToolResult(["a"], {"mean": float("nan")})))["structured"] == {"mean": None}


def test_an_approval_that_is_no_function_is_refused_at_once():
    with pytest.raises(TypeError, match="`approve` is a function"):
        Agent(Script().model, approve=True)


async def test_first_requests_that_arrive_together_share_one_pool_of_connections(vendor, monkeypatch):
    from aifei.ai import http

    opened, transport = [], http.httpx2.AsyncHTTPTransport
    monkeypatch.setattr(http.httpx2, "AsyncHTTPTransport", lambda **given: opened.append(1) or transport(**given))
    vendor.script(*["Hello"] * 10)
    model = vendor.model()
    assert [reply.text for reply in await asyncio.gather(*(model.ask("Hi") for _ in range(10)))] == ["Hello"] * 10
    assert len(opened) == 1
