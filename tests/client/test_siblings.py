"""A client makes others of the same server, and tells its callers apart."""

import sys

import pytest

from aifei.mcp import Client, Server, SyncClient

CHILD = """
import os
from aifei.mcp import Server
server = Server()
server.tool(name="who")(lambda: f"{os.getpid()} {os.environ['TEAM']} {os.environ.get('PERSON')}")
server.run()
"""


async def test_a_sibling_has_a_child_of_its_own_with_further_variables():
    async with Client.stdio(sys.executable, "-c", CHILD, env={"TEAM": "ops"}) as first:
        async with first.sibling(env={"PERSON": "ada"}) as second:
            other, *values = (await second.call_tool("who")).text.split()
        own, *own_values = (await first.call_tool("who")).text.split()
    assert (values, own_values) == (["ops", "ada"], ["ops", "None"])
    assert own != other


@pytest.mark.parametrize("given", [{"env": {"A": "1"}}, {"headers": {"Authorization": "ada"}}])
def test_a_sibling_refuses_a_credential_that_it_could_not_send(given):
    with pytest.raises(TypeError, match=next(iter(given))):
        Client.local(Server()).sibling(**given)


def test_a_callers_key_follows_their_credential():
    client = SyncClient.http("http://127.0.0.1:1/mcp")
    ada, again, bob = (client.caller_key(headers={"Authorization": name}) for name in ("ada", "ada", "bob"))
    assert ada == again != bob
    assert SyncClient.http("http://127.0.0.1:1/mcp", headers=dict).caller_key() is None
