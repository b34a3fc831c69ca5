"""A company's gateway as `app.yml`: named users in teams, HTTP upstreams, policies and search."""

TEAMS = 10
UPSTREAMS, TOOLS = 20, 50  # The size of the headline rows' gateway; each upstream has so many tools.


def user(number):
    scopes, claims = ["staff", f"team{number % TEAMS}"], {"key": f"made-up-key-{number}"}
    return {"token": f"token-{number}", "scopes": scopes, "claims": claims}


def upstream(number, url):
    """Every second upstream gets each user's own credential. Each has one tool that only one team may use."""
    credential = "${user.claims.key}" if number % 2 else "made-up-common-key"
    return {
        "url": url,
        "headers": {"Authorization": f"Bearer {credential}"},
        "scopes": ["staff"],
        "tools": {"tool_0": {"scopes": [f"team{number % TEAMS}"]}},
    }


def configuration(users, upstreams, url):
    """Return what stands under `ai.mcp`. One server at `url` plays all upstreams."""
    servers = {f"shop{number}": upstream(number, url) for number in range(upstreams)}
    policies = {"timeout": 30, "rateLimit": "100000000/minute", "audit": "audit.jsonl", "metrics": True}
    auth = {"users": {f"user{number}": user(number) for number in range(users)}}
    return {"servers": servers, "server": {"expose": list(servers), "search": True, "auth": auth, **policies}}
