"""Whatever a server or an issuer sends, the client's parsers give a value or our own error."""

import contextlib
import json
from urllib.parse import urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aifei.mcp.client.transports import lenience
from aifei.mcp.client.transports.peer import own_url
from aifei.mcp.oauth.discovery import Issuer, Resource
from aifei.mcp.oauth.documents import canonical, parse_challenges, secure_url, shaped
from aifei.mcp.oauth.errors import OAuthError
from aifei.mcp.oauth.tokens import Registration
from aifei.mcp.protocol.messages import BadMessage
from aifei.network import is_loopback
from aifei.web import URL
from tests.properties.test_parsers import documents, seeded, soup

AUTHORITY = ("a.example", "b.example", "localhost", "127.1", "xn--", "[::1]", "443", "99999", *":@.[]\\/%#? \t\0é")
urls = st.builds(str.__add__, st.sampled_from(["http://", "https://", "https://a.example", "//", ""]), soup(*AUTHORITY))
odd_values = st.sampled_from([None, True, 1, 1e300, "", "a b", "true", [], ["a", None, 1, ["b"], {}], {"a": 1}])
names = st.text("abc_", min_size=1, max_size=4)


@seeded
@given(soup("Bearer", "DPoP", "scope", *' ,="\\'), st.dictionaries(names, st.text('a ,="\\é', max_size=8), max_size=4))
def test_challenges(noise, parameters):
    assert all(name == name.lower() for name in parse_challenges(noise))
    escaped = {name: value.replace("\\", "\\\\").replace('"', '\\"') for name, value in parameters.items()}
    header = 'Basic realm="x", Bearer ' + ", ".join(f'{name}="{value}"' for name, value in escaped.items())
    assert parse_challenges(header) == {"basic": {"realm": "x"}, "bearer": parameters}


@seeded
@given(urls)
def test_a_url_of_an_issuer(text):
    with contextlib.suppress(OAuthError):
        assert canonical(name := canonical(text)) == name
        url = secure_url(text)
        assert url.scheme == "https" or is_loopback(URL(str(url)).host)


@seeded
@given(urls)
def test_a_url_that_a_server_names_stays_on_its_origin(reference):
    if (url := own_url("https://ada:pw@a.example/mcp", reference)) is not None:
        assert urlsplit(url)[:2] == ("https", "ada:pw@a.example")


@pytest.mark.parametrize("kind", [Issuer, Resource, Registration])
@seeded
@given(st.data())
def test_metadata_of_any_shape(kind, data):
    required = dict.fromkeys(("issuer", "token_endpoint", "resource", "client_id"), "x")
    document = required | data.draw(st.dictionaries(st.sampled_from(kind.__struct_fields__), odd_values))
    with contextlib.suppress(OAuthError):
        found = shaped(document, kind, "The document")
        lists = [value for name in kind.__struct_fields__ if isinstance(value := getattr(found, name), tuple)]
        assert all(isinstance(word, str) for words in lists for word in words)


MEMBERS = ("jsonrpc", "id", "method", "result", "error")
values = documents("2.0", "1", "code", "message") | st.sampled_from([1, 1.0, 1e300, {"code": 1e300}, {"code": "NaN"}])
envelopes = st.dictionaries(st.sampled_from(MEMBERS), values).map(lambda members: {"jsonrpc": "2.0"} | members)


@seeded
@given(envelopes | st.lists(envelopes, max_size=2), st.sampled_from([b"", b"\xef\xbb\xbf"]))
def test_a_sloppy_message_and_the_short_way_agree(envelope, start):
    data = start + json.dumps(envelope).encode()
    try:
        decoded = lenience.decode(data)
    except BadMessage:
        decoded = []
    if (usual := lenience.usual_reply(data)) is not None:
        assert decoded == [usual]
