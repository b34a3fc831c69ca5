"""Whatever an upstream lists or answers, a gateway's caller gets a reply, and the gateway itself does not fail."""

import asyncio
import contextlib
import logging

from hypothesis import given, settings
from hypothesis import strategies as st

from aifei.mcp import Client, RpcError, Server
from aifei.mcp.protocol.versions import SUPPORTED_VERSIONS
from tests.gateway.scripted import Scripted
from tests.properties.test_parsers import seeded

few = settings(seeded, max_examples=120)
versions = st.sampled_from(sorted(SUPPORTED_VERSIONS))
URIS = st.sampled_from(["a://b", "a://{x}", "a://{", "a://}{x", "ui://p", "~", "", "a://~up/b", "http://a/{?b}{c*}"])
ODD = st.sampled_from([None, True, -1, 1.5, 10**30, "", "x", [], [None], [{}], {}, {"x": None}])


def shaped(**members):
    """An object whose members are mostly what they should be, and at times odd or missing."""
    whole = st.fixed_dictionaries(members)
    return whole | st.builds(
        lambda given, name, odd, drop: {key: odd if key == name else given[key] for key in given if key != drop},
        whole,
        st.sampled_from(list(members)),
        ODD,
        st.sampled_from([None, *members]),
    )


TEXT = st.just("text")
META = shaped(ui=shaped(resourceUri=URIS, visibility=st.just(["app"])), fastmcp=shaped(tags=st.just(["a"])))
NOTES = shaped(priority=st.just(0.5))
CONTENTS = shaped(uri=URIS, text=TEXT)
BLOCK = (
    shaped(type=TEXT, text=TEXT, annotations=NOTES)
    | shaped(type=st.sampled_from(["image", "audio", "video"]), data=st.just("AAAA"), mimeType=TEXT)
    | shaped(type=st.just("resource_link"), uri=URIS, name=TEXT)
    | shaped(type=st.just("resource"), resource=CONTENTS)
)
EXTRAS = st.fixed_dictionaries(
    {}, optional={"_meta": META | ODD, **dict.fromkeys(["structuredContent", "isError", "ttlMs", "cacheScope"], ODD)}
)
SCHEMA = shaped(type=st.just("object"), properties=shaped(a=shaped(type=TEXT)), required=st.just(["a"]))


def several(item):
    return st.lists(item, max_size=3)


def result(**members):
    return st.builds(dict.__or__, shaped(**members), EXTRAS)


class Failures(logging.Handler):
    """Collects the exceptions that the gateway did not expect."""

    def __init__(self):
        super().__init__()
        self.found = []

    def emit(self, record):
        if record.exc_info:
            self.found.append(record.exc_info[1])


def through_a_gateway(script, version, *uses):
    """Make each use of a client of a gateway that has the script twice, so that its URIs collide."""

    async def run():
        gateway = Server()
        gateway.tool(lambda: "own", name="own")
        gateway.mount(Client(script), name="up")
        gateway.mount(Client(script), prefix="other")
        async with gateway, Client.local(gateway, protocol=version) as client:
            assert await gateway.wait_for_upstreams() == {}
            assert "own" in [tool.name for tool in await client.list_tools()]
            for use in uses:
                with contextlib.suppress(RpcError):
                    await use(client)

    logging.getLogger("aifei").addHandler(failures := Failures())
    try:
        asyncio.run(run())
    finally:
        logging.getLogger("aifei").removeHandler(failures)
    for error in failures.found:
        raise error


@few
@given(
    result(content=several(BLOCK)),
    result(contents=several(CONTENTS)),
    result(messages=several(shaped(role=st.just("user"), content=BLOCK))),
    result(completion=shaped(values=several(TEXT))),
    versions,
)
def test_any_result_is_passed_on_or_refused(called, read, prompt, completion, version):
    script = Scripted(
        lambda peer, params: asyncio.sleep(0, called),
        resources_list={"resources": [{"uri": "a://b", "name": "b"}]},
        prompts_list={"prompts": [{"name": "p"}]},
        resources_read=read,
        prompts_get=prompt,
        completion_complete=completion,
    )
    requests = {
        "tools/call": {"name": "t"},
        "resources/read": {"uri": "a://b"},
        "prompts/get": {"name": "p"},
        "completion/complete": {"ref": {"type": "ref/prompt", "name": "p"}, "argument": {"name": "a", "value": ""}},
    }
    through_a_gateway(script, version, *[lambda client, it=it: client.request(*it) for it in requests.items()])


@few
@given(
    several(shaped(name=TEXT, inputSchema=SCHEMA, outputSchema=SCHEMA, annotations=shaped(x=TEXT), _meta=META)),
    several(shaped(uri=URIS, name=URIS, annotations=NOTES, _meta=META)),
    several(shaped(uriTemplate=URIS, name=URIS)),
    versions,
)
def test_any_listing_spoils_no_other(tools, resources, templates, version):
    script = Scripted(
        None,
        tools_list={"tools": tools},
        resources_list={"resources": resources},
        resources_templates_list={"resourceTemplates": templates},
    )
    uses = Client.list_resources, Client.list_resource_templates, lambda client: client.read_resource("a://b")
    through_a_gateway(script, version, *uses)
