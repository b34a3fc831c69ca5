import asyncio
import base64
import importlib
import json
import re
import subprocess
import sys

import pytest
from aiohttp import web

from aifei.ai import ChatModel, EmbeddingModel, Message, ModelError, register_doer
from tests.ai.vendors import KEY, Calls, failure
from tests.support import ROOT

ALI = "https://dashscope.aliyuncs.com"
CHAT = "/v1/chat/completions"


def completion(text):
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": text}}
    return {"id": "c", "object": "chat.completion", "created": 1, "model": "m", "choices": [choice]}


async def request_of(**settings):
    """What a model would send. The doer stands in for the network, so no address is contacted."""
    requests = []
    async with ChatModel("m", doer=lambda request: requests.append(request) or (400, {}), **settings) as model:
        with pytest.raises(ModelError, match="HTTP 400"):
            await model.ask("Hi")
    return requests[0]


@pytest.mark.parametrize(
    ("settings", "dialect", "url"),
    [
        ({}, "openai-completions", "https://api.openai.com" + CHAT),
        ({"api_url": "http://h/chat/completions"}, "openai-completions", "http://h/chat/completions"),
        ({"api_url": "http://h/paas/v4/", "provider": "zhipu"}, "openai-completions", "http://h/paas/v4/chat/completions"),
        ({"api_url": f"http://h{CHAT}?api-version=1"}, "openai-completions", f"http://h{CHAT}?api-version=1"),
        ({"api_url": "http://h/v1/responses"}, "openai-responses", "http://h/v1/responses"),
        ({"api_url": "http://h/v1/responses", "provider": "openai"}, "openai-responses", "http://h/v1/responses"),
        ({"api_url": "http://h/v1/responses", "standard": "openai"}, "openai-completions", "http://h" + CHAT),
        ({"api_url": "http://h/x/messages"}, "anthropic", "http://h/x/messages"),
        ({"api_url": "http://h/anthropic", "provider": "Claude"}, "anthropic", "http://h/anthropic/v1/messages"),
        ({"standard": "anthropic-messages", "provider": "ollama", "api_url": "http://h"}, "anthropic", "http://h/v1/messages"),
        ({"standard": "anthropic-messages"}, "anthropic", "https://api.anthropic.com/v1/messages"),
        ({"api_url": "http://h/v1/models/m:streamGenerateContent?alt=sse"}, "gemini", "http://h/v1/models/m:generateContent"),
        ({"api_url": "http://h", "provider": "google"}, "gemini", "http://h/v1beta/models/m:generateContent"),
        ({"api_url": "http://h/v1beta/interactions"}, "google-interactions", "http://h/v1beta/interactions"),
        ({"api_url": "http://h:11434/api/chat"}, "ollama", "http://h:11434" + CHAT),
        ({"provider": "ollama"}, "ollama", "http://localhost:11434" + CHAT),
        ({"api_url": f"{ALI}/api/v1/services/aigc/x/generation"}, "dashscope", f"{ALI}/compatible-mode{CHAT}"),
    ],
)  # fmt: skip
async def test_dialect_and_address(settings, dialect, url):
    assert ChatModel("m", **settings).dialect == dialect
    assert (await request_of(**settings)).url.removesuffix("?beta=true") == url


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"standard": "antropic"}, "Unknown standard 'antropic'.*anthropic"),
        ({"provider": "deepseek"}, "needs an API URL"),
        ({"api_url": "localhost:11434"}, "http://"),
        ({"temprature": 1}, "Unknown option `temprature`"),
    ],
)
def test_bad_settings_are_refused_at_once(settings, words):
    with pytest.raises((ValueError, TypeError), match=words):
        ChatModel("m", **settings)


def test_anthropic_has_no_embeddings():
    with pytest.raises(ValueError, match="no embeddings"):
        EmbeddingModel("m", provider="anthropic")


async def test_a_vendors_key_variable_goes_only_to_that_vendor(monkeypatch):
    for variable in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "GEMINI_API_KEY"):
        monkeypatch.setenv(variable, "from-the-environment")
    for provider in ("openai", "anthropic", "gemini"):
        assert "from-the-environment" in str((await request_of(provider=provider)).headers)
        assert "from-the" not in str((await request_of(provider=provider, api_url="http://other")).headers)


async def test_a_missing_key_is_named_before_any_request(vendor, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with pytest.raises(ModelError, match="set OPENAI_API_KEY"):
        await ChatModel("m", proxy=vendor.url).ask("Hi")  # the proxy keeps a regression on loopback


async def test_secrets_in_the_url_become_headers():
    request = await request_of(api_url="http://h/v1beta/models/m:generateContent?key=secret")
    assert "secret" not in request.url and request.headers["x-goog-api-key"] == "secret"
    request = await request_of(api_url="http://me:p%40ss@h/v1")
    assert request.headers["authorization"] == "Basic " + base64.b64encode(b"me:p@ss").decode()
    assert request.url == "http://h" + CHAT


async def test_a_proxy_carries_the_request(vendor):
    vendor.script("Via proxy")
    model = vendor.model(api_url="http://127.0.0.1:9/v1", proxy=vendor.url)
    assert (await model.ask("Hi")).text == "Via proxy" and vendor.seen[0].headers["host"] == "127.0.0.1:9"


async def test_a_registered_doer_stands_in_for_http():
    model = ChatModel("m", api_url="http://127.0.0.1:9", doer="parrot")
    with pytest.raises(ModelError, match="No doer is registered as 'parrot'"):
        await model.ask("Hi")
    register_doer("parrot", lambda request: completion(request.json["messages"][-1]["content"]))
    assert (await model.ask("Polly")).text == "Polly"


async def test_options_of_a_request_win_over_the_models(vendor):
    vendor.script("Hi")
    await vendor.model("ollama", temperature=0.5, max_tokens=9).ask("Hello", system="Be kind.", max_tokens=5)
    assert (vendor.seen[0].body["temperature"], vendor.seen[0].body["max_tokens"]) == (0.5, 5)
    assert vendor.seen[0].system == "Be kind."


async def test_with_automatic_calls_off_the_caller_answers(vendor, dialect):
    def add(a: int, b: int):
        raise AssertionError("not to be run")

    model, question = vendor.model(dialect, default_auto_tool_call=False), Message("user", "Add")
    vendor.script(Calls(("add", {"a": 1, "b": 2})), "Three")
    reply = await model.ask(question, tools=[add])
    (call,) = reply.tool_calls
    assert (call.name, call.arguments) == ("add", {"a": 1, "b": 2})
    reply = await model.ask([question, *reply.messages, Message("tool", "3", call=call)], tools=[add])
    assert reply.text == "Three" and vendor.seen[1].results == ["3"]


async def test_blocking_and_async_use_of_one_model(vendor):
    model, embedder = vendor.model(), vendor.model(kind=EmbeddingModel, dimensions=2)
    vendor.script("One", "Two")
    assert (await model.ask("Hi")).text == "One"
    assert (await asyncio.to_thread(model.ask_sync, "Hi")).text == "Two"
    result = await asyncio.to_thread(embedder.embed_sync, "abc")
    assert (result.vectors, result.usage.input_tokens, vendor.seen[2].body["dimensions"]) == ([[3, 1]], 1, 2)


async def test_a_long_retry_after_is_reported_not_slept_through(vendor):
    vendor.script(failure(429, "slow down", **{"Retry-After": "3600"}))
    with pytest.raises(ModelError, match="slow down") as raised:
        await vendor.model().ask("Hi")
    assert raised.value.retry_after == 3600 and len(vendor.seen) == 1


@pytest.mark.parametrize("clean_end", [False, True])
async def test_a_stream_that_breaks_is_an_error_and_no_text_comes_twice(vendor, clean_end):
    async def half(request):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        chunk = completion("") | {"choices": [{"index": 0, "delta": {"content": "Half"}}]}
        await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
        if not clean_end:
            request.transport.close()
        return response

    vendor.script(half, "Whole")
    events = []
    with pytest.raises(ModelError):
        async for event in vendor.model().stream("Hi"):
            events.append(event)
    assert events == ["Half"]


async def test_a_call_cut_off_by_the_token_limit_is_not_run(vendor):
    async def cut_off(request):
        call = {"type": "tool_use", "id": "1", "name": "purge", "input": {}}
        usage = {"input_tokens": 1, "output_tokens": 1}
        head = {"id": "m", "type": "message", "role": "assistant", "model": "m", "usage": usage}
        return web.json_response(head | {"content": [call], "stop_reason": "max_tokens"})

    def purge(only: str = "everything"):
        return f"purged {only}"

    vendor.script(cut_off, "Sorry")
    await vendor.model("anthropic").ask("Purge the old ones", tools=[purge], max_tokens=5)
    assert vendor.seen[1].results == ["Error: the arguments are not a whole, valid JSON object"]


async def test_a_page_that_is_no_answer_is_an_error(vendor, dialect):
    async def page(request):
        return web.Response(text="<html>Sign in</html>", content_type="text/html")

    vendor.script(page, page, page)
    with pytest.raises(ModelError) as raised:
        await vendor.model(dialect).ask("Hi")
    assert KEY not in str(raised.value)


@pytest.mark.parametrize("prompt", [[], 5, ["text", Message("user", "mixed")]])
async def test_what_is_no_prompt_is_refused(vendor, prompt):
    with pytest.raises(TypeError):
        await vendor.model().ask(prompt)


def test_without_the_extra_all_but_requests_works_and_nothing_heavy_loads():
    program = """
import sys
sys.modules.update(dict.fromkeys(["pydantic", "pydantic_ai", "httpx2", "openai", "aiohttp"]))
from aifei.ai import Agent, ChatModel, tool_specs

def add(a: int, b: int): ...
print(tool_specs([add], "anthropic")[0]["name"])
Agent(ChatModel("m", api_url="http://127.0.0.1:9"), tools=[add]).ask_sync("Hi")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "add\n" and 'pip install ".[ai]"' in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("package", ["aifei.ai", "aifei.bridge", "aifei.app"])
def test_the_docs_name_every_export(package):
    words = set(re.findall(r"\w+", " ".join(page.read_text("utf-8") for page in (ROOT / "docs").glob("*.md"))))
    assert set(importlib.import_module(package).__all__) - words == set()
