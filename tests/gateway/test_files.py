"""A folder's files as resources."""

import pytest

from aifei.mcp import Client, RpcError, Server


@pytest.mark.parametrize(
    "path", ["a/secret.md", "./a/secret.md", "a//secret.md", "a/secret.md/", "a%2Fsecret.md", "a/%73ecret.md", ""]
)
async def test_a_hidden_file_has_no_other_spelling(tmp_path, path):
    (tmp_path / "a").mkdir()
    for name in ("open.md", "secret.md"):
        (tmp_path / "a" / name).write_text(name)
    server = Server(visible=lambda user, entry: "secret" not in entry.name)
    server.add_files(tmp_path, uri="docs://")
    async with Client.local(server) as client:
        assert (await client.read_resource("docs://a/open.md")).text == "open.md"
        with pytest.raises(RpcError):
            await client.read_resource(f"docs://{path or tmp_path / 'a/secret.md'}")
