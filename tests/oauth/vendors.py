"""Stand-ins for GitHub, Google, Cognito, Entra and plain OpenID issuers, written from the vendors' documentation."""

import base64
import hashlib
import secrets
import time
from urllib.parse import unquote_plus, urlencode

from aiohttp import web
from joserfc import jwk, jwt

from tests.oauth.issuer import refuse

APP, SECRET = "the-app", "a secret that the provider made"
TENANT, OTHER_TENANT = "aaaabbbb-0000-cccc-1111-dddd2222eeee", "bbbbcccc-1111-dddd-2222-eeee3333ffff"
KEY = jwk.RSAKey.generate_key(2048, {"kid": "one"})


def signed(claims, key=KEY):
    return jwt.encode({"alg": "RS256", "kid": "one"}, {k: v for k, v in claims.items() if v is not None}, key)


class OpenId:
    """Logs `person` in at once. Its refresh tokens work once."""

    name = None
    offers = ("openid", "email", "profile", "groups", "offline_access")

    def __init__(self):
        self.url = None
        self.person = {"sub": "ada", "email": "ada@acme.example", "email_verified": True, "groups": ["dev"]}
        self.lifetime, self.down, self.id_token, self.back = 3600, False, {}, {}
        self.logins, self.codes, self.refresh_tokens, self.access_tokens, self.grants = [], {}, {}, [], []

    @property
    def issuer(self):
        return self.url

    def options(self):
        return {"provider": self.name, "issuer": self.issuer} if self.name else {"provider": self.issuer}

    async def __call__(self, request):
        if self.down:
            return web.Response(status=503)
        last = request.path.rpartition("/")[2]
        if request.path.endswith("/.well-known/openid-configuration"):
            return web.json_response(self.describe(request.path.split("/")[1]))
        if last == "keys":
            return web.json_response({"keys": [KEY.as_dict(private=False) | self.about_key()]})
        if last == "authorize":
            return self.authorize(request.query)
        if last in ("token", "access_token"):
            return self.token(await request.post(), request.headers)
        if request.headers.get("Authorization", "").removeprefix("Bearer ") not in self.access_tokens:
            return web.json_response(
                {"message": "Bad credentials"}, status=401 if "well-known" not in request.path else 404
            )
        return self.api(request)

    def describe(self, first_segment):
        paths = {
            "authorization_endpoint": "authorize",
            "token_endpoint": "token",
            "userinfo_endpoint": "me",
            "jwks_uri": "keys",
        }
        return {name: f"{self.url}/{path}" for name, path in paths.items()} | {
            "issuer": self.issuer,
            "scopes_supported": self.offers,
            "code_challenge_methods_supported": ["S256"],
        }

    def about_key(self):
        return {}

    def objection(self, query):
        return "invalid_scope" if not set(query.get("scope", "").split()) <= set(self.offers) else None

    def authorize(self, query):
        self.logins.append(query)
        self.codes[code := secrets.token_hex()] = query
        answer = {"error": error} if (error := self.objection(query)) else {"code": code}
        location = f"{query['redirect_uri']}?{urlencode(answer | {'state': query['state']} | self.back)}"
        return web.Response(status=302, headers={"Location": location})

    def refuse(self, error):
        return refuse(error)

    def token(self, form, headers):
        self.grants.append(form["grant_type"])
        client = form.get("client_id"), form.get("client_secret")
        if "Authorization" in headers:
            client = tuple(map(unquote_plus, base64.b64decode(headers["Authorization"][6:]).decode().split(":")))
        if client not in ((APP, SECRET), ("public", None)):
            return self.refuse("invalid_client")
        if "resource" in form:
            return self.refuse("invalid_target")
        is_code = form["grant_type"] == "authorization_code"
        asked = self.codes.pop(form["code"], None) if is_code else self.refresh_tokens.pop(form["refresh_token"], None)
        if asked is None:
            return self.refuse("invalid_grant")
        if is_code:
            proof = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest()).decode()
            assert (asked["code_challenge"], asked["redirect_uri"]) == (proof.rstrip("="), form["redirect_uri"])
        self.access_tokens.append(token := self.access_token(asked))
        answer = {"access_token": token, "token_type": "bearer", "expires_in": self.lifetime}
        if self.gives_refresh_token(asked):
            self.refresh_tokens[answer.setdefault("refresh_token", f"provider-refresh-{secrets.token_hex()}")] = asked
        if "openid" in asked.get("scope", ""):
            claims = {"iss": self.named_in_tokens(), "aud": APP, "exp": int(time.time()) + 600, **self.person}
            answer["id_token"] = signed(claims | {"nonce": asked.get("nonce") if is_code else None} | self.id_token)
        return web.json_response(answer)

    def access_token(self, asked):
        return f"provider-access-{secrets.token_hex()}"

    def gives_refresh_token(self, asked):
        return "offline_access" in asked["scope"] and asked.get("prompt") == "consent"

    def named_in_tokens(self):
        return self.issuer

    def api(self, request):
        return web.json_response(self.person)


class Google(OpenId):
    """It has no `offline_access`, and may leave the scheme out of `iss`."""

    name = "google"
    offers = ("openid", "email", "profile")

    def __init__(self):
        super().__init__()
        self.person = {"sub": "1076", "email": "ada@acme.example", "email_verified": True, "hd": "acme.example"}

    def gives_refresh_token(self, asked):
        return (asked.get("access_type"), asked.get("prompt")) == ("offline", "consent")

    def named_in_tokens(self):
        return self.url.partition("://")[2]


class Cognito(OpenId):
    """A new app client may ask for fewer scopes than the pool lists, and UserInfo has no groups and no booleans."""

    name = "cognito"
    offers = ("openid", "email", "phone")

    def __init__(self):
        super().__init__()
        self.person["cognito:groups"] = self.person.pop("groups")

    def describe(self, first_segment):
        described = super().describe(first_segment) | {"scopes_supported": [*self.offers, "profile"]}
        del described["code_challenge_methods_supported"]
        return described

    def gives_refresh_token(self, asked):
        return True

    def api(self, request):
        return web.json_response({"sub": self.person["sub"], "email": self.person["email"], "email_verified": "true"})


class TwoDocuments(OpenId):
    """Only UserInfo vouches for an address, and the OAuth metadata beside the OpenID one leaves that endpoint out."""

    def __init__(self):
        super().__init__()
        self.id_token = {"email_verified": None}

    async def __call__(self, request):
        if request.path == "/.well-known/oauth-authorization-server":
            return web.json_response(self.describe("") | {"userinfo_endpoint": None})
        return await super().__call__(request)


class Entra(OpenId):
    """It hides PKCE, refuses `resource`, names tenants by id, and lets only administrators consent."""

    name = "entra"
    offers = ("openid", "email", "profile", "offline_access")
    api_id = "00001111-aaaa-2222-bbbb-3333cccc4444"

    def __init__(self):
        super().__init__()
        self.tenant = TENANT
        self.person = {"sub": "HKZp", "oid": "6902", "tid": TENANT, "email": "ada@acme.example", "roles": ["Admin"]}

    @property
    def issuer(self):
        return f"{self.url}/{self.tenant}/v2.0"

    def describe(self, first_segment):
        tenant = "{tenantid}" if first_segment in ("common", "organizations") else TENANT
        described = super().describe(first_segment) | {"issuer": f"{self.url}/{tenant}/v2.0"}
        del described["code_challenge_methods_supported"]
        return described | {"token_endpoint_auth_methods_supported": ["client_secret_post", "client_secret_basic"]}

    def about_key(self):
        return {"issuer": f"{self.url}/{{tenantid}}/v2.0", "x5c": ["MIID"], "cloud_instance_name": "example"}

    def objection(self, query):
        unknown = [name for name in query["scope"].split() if name not in self.offers and self.api_id not in name]
        if "resource" in query:
            return "invalid_target"
        return "invalid_scope" if unknown else "access_denied" if query.get("prompt") == "consent" else None

    def token(self, form, headers):
        if form["grant_type"] == "refresh_token" and "scope" not in form:
            return refuse("invalid_request", "AADSTS90009: Application is requesting a token for itself.")
        return super().token(form, headers)

    def access_token(self, asked):
        scp = " ".join(name.rpartition("/")[2] for name in asked["scope"].split() if "/" in name)
        return self.issue(scp=scp, uti=secrets.token_hex())

    def issue(self, **claims):
        usual = {"iss": self.named_in_tokens(), "aud": self.api_id, "azp": "public", "exp": int(time.time()) + 600}
        return signed(usual | self.person | claims)

    def gives_refresh_token(self, asked):
        return "offline_access" in asked["scope"]

    def named_in_tokens(self):
        return f"{self.url}/{self.person['tid']}/v2.0"

    def api(self, request):
        raise AssertionError("Entra's UserInfo takes only tokens for Graph.")


class GitHub(OpenId):
    """It has no metadata and no ID token, reports errors with the status 200, and pages its lists."""

    name = "github"
    offers = ("read:org", "user:email", "repo")

    def __init__(self):
        super().__init__()
        self.person, self.lifetime, self.limited = {"id": 583231, "login": "Ada", "name": "Ada L."}, None, False
        self.lists = {
            "/user/emails": [
                {"email": "ada@victim.example", "verified": False, "primary": False},
                {"email": "ada@acme.example", "verified": True, "primary": True},
            ],
            "/user/memberships/orgs": [
                *({"state": "active", "organization": {"login": f"org{number}"}} for number in range(120)),
                {"state": "active", "role": "member", "organization": {"login": "Acme"}},
                {"state": "pending", "role": "member", "organization": {"login": "invited"}},
            ],
            "/user/teams": [{"slug": "ops", "organization": {"login": "Acme"}}],
        }

    def authorize(self, query):
        self.back = {"iss": f"{self.url}/login/oauth"}  # https://github.com/langfuse/langfuse/issues/13091
        return super().authorize(query)

    def refuse(self, error):
        return web.json_response({"error": {"invalid_grant": "bad_refresh_token"}.get(error, error)})

    def gives_refresh_token(self, asked):
        return self.lifetime is not None

    def api(self, request):
        path = request.path.removeprefix("/api/v3")
        if self.limited:
            return web.json_response({"message": "API rate limit"}, status=403, headers={"x-ratelimit-remaining": "0"})
        if path == "/user":
            return web.json_response(self.person)
        if ("user:email" if "email" in path else "read:org") not in self.logins[-1].get("scope", ""):
            return web.json_response({"message": "Not Found"}, status=404)
        size, page = int(request.query["per_page"]), int(request.query["page"])
        return web.json_response(self.lists[path][(page - 1) * size : page * size])
