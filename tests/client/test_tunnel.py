"""A proxy learns where a TLS connection goes, and nothing that is meant for the server."""

import asyncio
import contextlib
import ssl
from urllib.parse import urlsplit

import trustme

from aifei.mcp import Client
from tests.client.scripted import http_server
from tests.client.test_misbehaving_servers import plainly


async def copy(reader, writer):
    with contextlib.suppress(OSError), contextlib.closing(writer):
        while data := await reader.read(65536):
            writer.write(data)


async def test_no_header_of_a_repeated_call_is_shown_to_the_proxy(monkeypatch, tmp_path):
    authority, context, heads = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), []
    authority.issue_cert("mcp.test").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")

    async def tunnel(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    async with http_server(plainly, ssl=context) as url, await asyncio.start_server(tunnel, "127.0.0.1", 0) as proxy:
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        secrets = {"Authorization": "Bearer hidden-1", "X-Api-Key": "hidden-2"}
        async with Client.http("https://mcp.test/mcp", headers=secrets) as client:
            for count in (1, 1, 4):  # Calls side by side need new tunnels.
                results = await asyncio.gather(*(client.call_tool("x") for _ in range(count)))
                assert [result.text for result in results] == ["ok"] * count
    assert len(heads) > 1 and not any(b"hidden" in head for head in heads)
