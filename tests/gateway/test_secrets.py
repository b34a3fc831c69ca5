"""Credentials that a gateway has given an upstream, and the patterns of `redact`, do not reach its callers."""

import base64
import json
import random
import sys

import pytest

from aifei import App
from aifei.mcp import Client, RpcError, Server, User
from aifei.redaction import Secrets, credentials_among, credentials_in_command, without_link_secrets
from aifei.redaction.patterns import Patterns
from tests.gateway import echoing_upstream
from tests.support import ROOT, serving

ERAS = pytest.mark.parametrize("era", ["2025-11-25", "2026-07-28"])


async def all_that_is_said(gateway, era, user="ada"):
    """Return one text for each way in which the echoing server can say something."""
    said = []

    def hear(*values):
        said.append(repr(values))

    def answer(question):
        hear(question)
        return {}

    async with Client.local(gateway, user=user, protocol=era, on_log=hear, on_elicit=answer) as client:
        shown = await client.call_tool("show")
        assert json.loads(shown.text) == shown.structured
        said += [shown.text, (await client.call_tool("talk", on_progress=hear)).text]
        with pytest.raises(RpcError) as refusal:
            await client.call_tool("refuse")
        said += [refusal.value.message, str(refusal.value.data), repr(await client.get_prompt("words"))]
        said += [repr(await client.read_resource(uri)) for uri in ("echo://text", "echo://bytes")]
    assert len(said) == 10
    return said


def child(*arguments, **options):
    return Client.stdio(sys.executable, "-m", echoing_upstream.__name__, *arguments, cwd=ROOT, **options)


@ERAS
async def test_a_childs_credentials_are_blanked_and_its_other_values_are_not(era):
    env = {"SHOP_TOKEN": 'é/"s3cr3t\\1', "DATABASE": "postgres://app:s3cr3t%402@db/shop", "FOLDER": "/srv/shared"}
    upstream = child("--api-key", "s3cr3t-3", "--password=s3cr3t-4", env=env, protocol=era)
    async with Server("gateway") as gateway:
        gateway.mount(upstream, env=lambda user: {"OWN_KEY": f"s3cr3t-of-{user.id}"})
        for text in await all_that_is_said(gateway, era):
            assert "s3cr3t" not in text and text.count("[hidden]") >= 5
            assert "/srv/shared" in text and "@db/shop" in text


@ERAS
async def test_headers_and_each_new_token_of_a_login_are_blanked(era):
    class Rotating:
        count = 0

        def identity(self, url):
            return "gateway"

        async def headers(self, url):
            self.count += 1
            return {"Authorization": f"Bearer s3cr3t-{self.count:04}", "X-Shop": "s3cr3t-of-login"}

    async with serving(echoing_upstream.echoing_server().asgi()) as url, Server("gateway") as gateway:
        headers = {"X-Api-Key": "s3cr3t-key", "X-Tenant": "acme-corp", "X-Copy": "in s3cr3t-url"}
        gateway.mount(Client.http(f"{url}/mcp?token=s3cr3t-url", headers=headers, auth=Rotating(), protocol=era))
        for text in await all_that_is_said(gateway, era):
            assert "s3cr3t" not in text and "Bearer [hidden]" in text and "acme-corp" in text


async def test_a_plain_client_gets_its_own_credential_back():
    async with child(env={"SHOP_TOKEN": "s3cr3t-1"}) as client:
        assert "s3cr3t-1" in (await client.call_tool("show")).text


async def test_what_is_kept_is_blanked():
    async with Server("gateway", keep_results=50) as gateway, Client.local(gateway) as client:
        gateway.mount(child(env={"SHOP_TOKEN": "s3cr3t-1"}))
        id = (await client.call_tool("show")).meta["aifei/result"]
        read = await client.call_tool("read_result", {"id": id, "query": "env.SHOP_TOKEN"})
        assert "[hidden]" in read.text and "s3cr3t" not in read.text


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("GITHUB_PERSONAL_ACCESS_TOKEN", "abcdefgh", {"abcdefgh"}),
        ("DB_PASS", "swordfish", {"swordfish"}),
        ("Authorization", "Bearer abcdefgh", {"abcdefgh"}),
        ("OPENAPI_HEADERS", '{"Authorization": "Bearer abcdefgh", "Version": "2022-06-28"}', {"abcdefgh"}),
        ("CONNECTION", "Server=localhost;Password=abcdefgh;Database=orders", {"abcdefgh"}),
        ("ANYTHING", "ghp_a1B2c3D4e5F6g7H8i9J0k1", {"ghp_a1B2c3D4e5F6g7H8i9J0k1"}),
        ("", "https://example.com/s/a1B2c3D4e5F6g7H8i9J0k1/mcp?region=europe", {"a1B2c3D4e5F6g7H8i9J0k1"}),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/etc/google/account.json", set()),
        ("TOKEN_URL", "https://example.com/token", set()),
        ("OAUTH_CLIENT_ID", "my-gateway", set()),
        ("JIRA_PROJECT_KEY", "PLATFORM", set()),
        ("MAX_TOKENS", "1000000", set()),
        ("GIT_AUTHOR", "Ada Lovelace", set()),
        ("USE_AUTH", "true", set()),
        ("PIN_CODE_SECRET", "4711", {"4711"}),
        ("Cookie", "theme=dark; session=abcdefgh", {"theme=dark; session=abcdefgh", "abcdefgh"}),
    ],
)
def test_what_is_a_credential(name, value, expected):
    assert credentials_among([(name, value)]) == expected


@pytest.mark.parametrize(
    ("secret", "said", "expected"),
    [
        ("k3y9", "bad key k3y9.", "bad key [hidden]."),
        ("k3y9", "u=a%3Dk3y9&k3y9x k3y9_list", "u=a%3D[hidden]&k3y9x k3y9_list"),
        ("4711", {"pin": 4711, "price": 4711.5, "n": 14711}, {"pin": 0, "price": 4711.5, "n": 14711}),
        ("a", {"SHOP_TOKEN": "a", "grade": "a"}, {"SHOP_TOKEN": "[hidden]", "grade": "a"}),
        ("a", "a Bearer a, x=a, API_KEY=a", "a Bearer [hidden], x=a, API_KEY=[hidden]"),
        ("42", '{"token": 42, "key": "42"}', '{"token": 42, "key": "[hidden]"}'),
        ("postgres", "postgres://postgres:postgres@db", "postgres://postgres:[hidden]@db"),
    ],
)
def test_a_short_or_ordinary_credential_is_blanked_and_the_data_around_it_is_not(secret, said, expected):
    assert Secrets([secret]).in_value(said) == expected


async def test_a_credential_is_known_by_its_origin_under_any_name(monkeypatch):
    monkeypatch.setenv("OUR_SHOP_TOKEN", "quiet-words")
    upstream = child(env={"SHOP": "at quiet-words", "PIN_SECRET": "k3y9", "REGION": "far-north"})
    ada = User("ada", claims={"shop_token": "other-words", "team": "blue-team"})
    async with Server("gateway") as gateway, Client.local(gateway, user=ada) as client:
        gateway.mount(upstream, env=lambda user: {"OWN": user.claims["shop_token"], "TEAM": user.claims["team"]})
        env = (await client.call_tool("show")).structured["env"]
    assert [env[name] for name in ("SHOP", "PIN_SECRET", "OWN")] == ["at [hidden]", "[hidden]", "[hidden]"]
    assert (env["REGION"], env["TEAM"]) == ("far-north", "blue-team")


def test_a_link_in_a_log_loses_its_secret_parts():
    text = "See https://ada:pw@example.com/in?link=abc and http://example.com/account#approval-1 now."
    assert without_link_secrets(text) == "See https://example.com/in and http://example.com/account now."


def test_a_header_in_a_command_is_read():
    words = ["mcp-remote", "--auth", "--verbose", "--header", "X-Api-Key: abcdefgh", "--root", "/srv/shared"]
    assert credentials_in_command(words) == {"abcdefgh"}


def test_a_secret_is_found_in_any_escaping_and_json_stays_json():
    chance = random.Random(1)

    def spelled(text):
        def one(letter):
            units = letter.encode("utf-16-be").hex(" ", 2).split()
            ways = [json.dumps(letter)[1:-1], json.dumps(letter, ensure_ascii=False)[1:-1].replace("/", "\\/")]
            return chance.choice([*ways, "".join(f"\\u{chance.choice([it, it.upper()])}" for it in units)])

        return f'"{"".join(map(one, text))}"'

    for _ in range(300):
        secret = "".join(chance.choices('aZ09-/"\\\n é😀+%&', k=8))
        inner = "[" + spelled(f"<{secret}>") + "]"
        data = f'{{"n":1.10,"text":{spelled(inner)},"list":[{spelled(secret)}]}}'
        blanked = Secrets([secret]).in_json(data.encode())
        value = json.loads(blanked)
        assert (json.loads(value["text"]), value["list"]) == (["<[hidden]>"], ["[hidden]"]), secret
        assert b"1.10" in blanked


def test_a_number_stays_a_number_and_binary_data_stays_whole():
    blob = base64.b64encode(b"\xff\xfe12345678").decode()
    assert Secrets(["12345678"]).in_value({"pin": 12345678, "blob": blob}) == {"pin": 0, "blob": blob}


@ERAS
async def test_patterns_are_blanked_in_all_that_a_call_says(era):
    async with Server("gateway", redact=[r"\bAKIA\w+"]) as gateway:
        gateway.mount(child(env={"A": "é\tAKIA0123", "B": "card-4242"}, protocol=era), redact=r"card-\d+")
        for text in await all_that_is_said(gateway, era):
            assert "AKIA" not in text and "card-4242" not in text and text.count("[hidden]") >= 2


async def test_a_pattern_that_would_backtrack_ends_and_an_anchor_holds_for_each_string():
    server = Server("own")
    server.tool(lambda: {"slow": "a" * 50_000 + "!", "found": "aaa"}, name="it", redact=["^(a+)+$"])
    async with Client.local(server) as client:
        assert (await client.call_tool("it")).structured == {"slow": "a" * 50_000 + "!", "found": "[hidden]"}


@pytest.mark.parametrize("pattern", ["(", r"(a)\1", "a*"])
def test_an_unusable_pattern_is_refused_at_once(pattern):
    with pytest.raises(ValueError, match="redact cannot use the pattern"):
        Server("own", redact=[pattern])


async def test_a_users_own_header_is_blanked_whatever_its_name():
    async with serving(echoing_upstream.echoing_server().asgi()) as url, Server("gateway") as gateway:
        own = {"X-Shop": "plain-words", "X-Who": "ada-lovelace", "X-Api-Version": "2024-01-01"}
        gateway.mount(Client.http(f"{url}/mcp"), headers=lambda user: own)
        for text in await all_that_is_said(gateway, "2025-11-25", "ada-lovelace"):
            assert "plain-words" not in text and "ada-lovelace" in text and "2024-01-01" in text


@pytest.mark.parametrize("padding", range(0, 70, 3))
def test_a_match_is_blanked_and_a_field_is_heeded_wherever_they_stand_in_a_long_result(padding):
    key = "AKIA0123456789ABCDEF"

    def result(word):
        inner = json.dumps({"é": f"tab\t{word} C:\\", "deeper": json.dumps([f"\n{word}"])})
        blob = base64.b64encode(word.encode()).decode()
        return {"a": ["é/\\"] * padding, "blob": blob, "b": ["x"] * 70, "type": [*["x"] * 70, "image"], "text": inner}

    data = json.dumps(result(key)).replace("AKIA", "\\u0041KIA").encode()
    blanked, expected = json.loads(Patterns([r"\bAKIA[0-9A-Z]{16}", "image"]).in_json(data)), result("[hidden]")
    assert json.loads(blanked.pop("text")) == json.loads(expected.pop("text"))
    assert blanked == expected


async def test_a_large_result_is_blanked():
    server = Server("logs", redact=["key-[0-9]+"])
    server.tool(lambda: {"lines": [f"é key-{number}" for number in range(10_000)]}, name="log")
    async with Client.local(server) as client:
        assert (await client.call_tool("log")).structured == {"lines": ["é [hidden]"] * 10_000}


async def test_a_word_from_a_file_is_a_credential_unless_a_name_says_otherwise(tmp_path):
    for name, word in {"shop": "s3cr3t-on-disk", "region": "north-1", "box": "mail.example"}.items():
        (tmp_path / name).write_text(f"{word}\n")
    env = {"SHOP": "${file:shop}", "WHERE": "${file:region}", "MAIL_HOST": "${file:box}"}
    entry = {"command": [sys.executable, "-m", echoing_upstream.__name__], "cwd": str(ROOT), "env": env}
    config = {"ai": {"mcp": {"servers": {"shop": entry}, "server": {"expose": ["shop"]}}}}
    (tmp_path / "app.yml").write_text(json.dumps(config))
    async with App.load(tmp_path / "app.yml") as app, Client.local(app.server) as client:
        text = (await client.call_tool("shop_show")).text
    assert "s3cr3t" not in text and "north-1" in text and "mail.example" in text


async def test_an_api_whose_document_repeats_our_key_is_listed_without_it():
    key = {"name": "q", "in": "query", "schema": {"type": "string", "default": "s3cr3t-key"}}
    paths = {"/a": {"get": {"operationId": "a", "summary": "Send s3cr3t-key.", "parameters": [key]}}}
    gateway = Server()
    gateway.add_api({"openapi": "3.1.0", "paths": paths}, base_url="http://127.0.0.1", headers={"X-Key": "s3cr3t-key"})
    async with gateway, Client.local(gateway) as client:
        [tool] = await client.list_tools()
    assert tool.description == "Send [hidden]." and "s3cr3t" not in repr(tool)
