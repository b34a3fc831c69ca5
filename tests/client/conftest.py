import asyncio
import json
import os

import pytest

from tests.client.scripted import reply_to


class Peer:
    """A handshake-era server in this process, on which `on_call(peer, message)` plays each tool call."""

    def __init__(self, on_call, results=None):
        self.on_call, self.results, self.answers, self.tasks = on_call, results, asyncio.Queue(), []

    def __call__(self):
        return self

    async def open(self, receive, lost):
        self.receive, self.lost = receive, lost

    def say(self, **message):
        self.receive(json.dumps({"jsonrpc": "2.0", **message}).encode())

    async def ask(self, method, params):
        self.say(id="q", method=method, params=params)
        return await self.answers.get()

    async def send(self, data):
        message = json.loads(data)
        if "method" not in message:
            self.answers.put_nowait(message)
        elif message["method"] == "tools/call":
            self.tasks.append(asyncio.create_task(self.on_call(self, message)))
        elif reply := reply_to(message, self.results):
            self.say(**reply)

    async def close(self):
        await asyncio.gather(*self.tasks)


@pytest.fixture
def peer():
    return Peer


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
