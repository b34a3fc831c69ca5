"""A model in OpenAI's chat dialect that follows a script: the prompt is a JSON list of steps, each a list of calls.

After the last step it reports how many messages and tools it was sent, and the results of that step.
"""

import itertools
import sys

import uvloop
from msgspec.json import decode, encode

from bench.servers.hosting import body_of, respond, serve

USAGE = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
ids = itertools.count()


def answer(chat):
    messages = chat["messages"]
    turn = list(itertools.takewhile(lambda message: message["role"] != "user", reversed(messages)))
    steps, taken = decode(messages[-1 - len(turn)]["content"]), sum(message["role"] != "tool" for message in turn)
    if taken < len(steps):
        functions = [{"name": call["name"], "arguments": encode(call["arguments"]).decode()} for call in steps[taken]]
        calls = [
            {"index": index, "id": f"call_{next(ids)}", "type": "function", "function": function}
            for index, function in enumerate(functions)
        ]
        return "tool_calls", {"role": "assistant", "content": None, "tool_calls": calls}
    results = [message["content"] for message in itertools.takewhile(lambda message: message["role"] == "tool", turn)]
    report = {"messages": len(messages), "tools": len(chat.get("tools", ())), "results": results}
    return "stop", {"role": "assistant", "content": encode(report).decode()}


async def app(scope, receive, send):
    chat = decode(await body_of(receive))
    if scope["path"].startswith("/v1/down"):
        return await respond(send, 503, b'{"error":{"message":"This model is down."}}')
    reason, message = answer(chat)
    reply = {"id": "1", "created": 1, "model": "scripted", "usage": USAGE}
    if not chat.get("stream"):
        choice = {"index": 0, "finish_reason": reason, "message": message}
        return await respond(send, 200, encode(reply | {"object": "chat.completion", "choices": [choice]}))
    choice = {"index": 0, "finish_reason": reason, "delta": message}
    chunk = encode(reply | {"object": "chat.completion.chunk", "choices": [choice]})
    await respond(send, 200, b"data: %b\n\ndata: [DONE]\n\n" % chunk, b"text/event-stream")


uvloop.run(serve(app, sys.argv[4], lifespan="off"))
