"""An API whose issuer has no metadata is logged in to at the endpoints that its document names."""

import pytest
from aiohttp import web

from aifei.mcp import ClientCredentials, Server, UpstreamLogins
from tests.oauth.issuer import answering
from tests.oauth.test_account import DOCUMENT, ask, spaced
from tests.oauth.test_upstream_logins import by_token, link_in, visit
from tests.support import serving


async def site(request):
    if request.path == "/sign-in":
        raise web.HTTPFound(f"{request.query['redirect_uri']}?code=a-code&state={request.query['state']}")
    if request.path == "/get-token":
        return web.json_response({"access_token": (await request.post())["grant_type"], "token_type": "Bearer"})
    if request.path == "/me":
        return web.Response(text=spaced(request.headers["Authorization"].removeprefix("Bearer ")))
    return web.Response(status=404)


@pytest.mark.parametrize("grant", ["client_credentials", "authorization_code", "another issuer"])
async def test_the_documents_own_endpoints_do(stack, grant):
    url, other = await stack.enter_async_context(answering(site)), await stack.enter_async_context(answering(site))
    flows = {
        "clientCredentials": {"tokenUrl": f"{url}/get-token"},
        "authorizationCode": {"authorizationUrl": "/sign-in", "tokenUrl": "/get-token"},
    }
    document = DOCUMENT | {"components": {"securitySchemes": {"oauth": {"type": "oauth2", "flows": flows}}}}
    server = Server(authorize=by_token)
    if grant == "authorization_code":
        auth = UpstreamLogins(server).add("git", url, client_id="app")
    else:
        auth = ClientCredentials("bot", "a secret", issuer=other if grant == "another issuer" else url)
    server.add_api(document, base_url=url, prefix="git", auth=auth)
    origin = await stack.enter_async_context(serving(server.asgi()))
    if grant == "authorization_code":
        page = await visit(link_in(await ask(origin, "ada-token", "git_me")), "ada-token")
        assert "You are logged in" in page.page
    expected = "Found no OAuth metadata" if grant == "another issuer" else grant
    assert expected in await ask(origin, "ada-token", "git_me")
