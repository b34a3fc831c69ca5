"""Files that version 0.1.0 opened still open, and a token that is gone admits nobody however it was written."""

import pytest

from aifei import App, ConfigError
from aifei.mcp import Client, McpError
from tests.support import serving


def test_a_model_that_names_two_vendors_fails_only_itself(write):
    text = """
        ai:
          models:
            mixed: {model: x, provider: deepseek, standard: openai}
            local: {model: y, provider: ollama}
    """
    app = App.load(write("app.yml", text))
    assert app.model("local")
    with pytest.raises(ConfigError, match="needs an API URL"):
        app.model("mixed")


@pytest.mark.parametrize("folder", [".devcontainer", ".gemini", ".codex", ".zed"])
def test_paths_start_at_our_own_file_also_in_the_folder_of_a_host(write, folder):
    write(f"project/{folder}/key", "beside the file")
    file = write(f"project/{folder}/app.yml", "ai: {models: {m: {model: '${file:key}', provider: ollama}}}")
    assert App.load(file).config.models["m"].model == "beside the file"


def test_an_empty_token_beside_an_issuer_says_nothing(write):
    auth = "{token: '${NO_SUCH_TOKEN:-}', issuer: 'https://issuer.example', audience: 'https://mcp.example/mcp'}"
    assert App.load(write("app.yml", f"ai: {{mcp: {{server: {{auth: {auth}}}}}}}")).config.mcp.server.auth.token is None


async def test_a_token_with_an_empty_default_is_withdrawn_with_its_file(write):
    token = write("token", "s3cret")
    app = App.load(write("app.yml", "ai: {mcp: {server: {auth: {token: '${file:token:-}'}}}}"))
    async with serving(app.asgi()) as url:
        async with Client.http(f"{url}/mcp", headers={"Authorization": "Bearer s3cret"}) as client:
            assert await client.list_tools() == []
        token.unlink()
        await app.reload()
        for header in ("Bearer s3cret", "Bearer"):
            with pytest.raises(McpError, match="401"):
                await Client.http(f"{url}/mcp", headers={"Authorization": header}).list_tools()
