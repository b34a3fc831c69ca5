"""list, call, read, prompt and check, as real processes."""

import json
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.cli.conftest import COMMAND, aifei, expect, on_terminal, started
from tests.support import free_port, node_peer

SERVERS = {
    "one": {"command": COMMAND, "deny": ["about"]},
    "two": {"command": COMMAND, "allow": ["add"]},
    "off": {"command": "x", "disabled": True},
}


def configure(name="app.yml", **more):
    Path(name).write_text(json.dumps({"mcpServers": SERVERS | more}))


def test_help_imports_no_http_or_model_library():
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "aifei", "--help"], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "click" in imported and "Call a tool" in done.stdout
    assert not imported & {"aiohttp", "httpx2", "uvicorn", "httptools", "pydantic_ai", "pydantic", "openai", "rich"}


@pytest.mark.parametrize(
    ("target", "tool"),
    [
        ("peer.py", "add"),
        ("peer:server", "add"),
        (COMMAND, "add"),
        ("two", "add"),
        ("app.yml:two", "add"),
        ("app.yml", "two_add"),
    ],
)
def test_every_kind_of_target(target, tool):
    configure()
    done = aifei("call", target, tool, "a=1", "b=2")
    assert (done.code, done.out) == (0, "3\n")


def test_another_programs_app_yml_is_not_in_the_way():
    Path("app.yaml").write_text("runtime: python312")
    assert aifei("call", "peer:server", "add", "a=1").out == "1\n"


def test_json_in_and_out():
    done = aifei("call", "peer.py", "add", "-", "b=5", "--json", stdin='{"a": 1}')
    content = [{"type": "text", "text": "6"}]
    assert json.loads(done.out) == {"content": content, "structuredContent": {"result": 6}, "isError": False}


def test_arguments_as_windows_saves_them():
    assert aifei("call", "peer.py", "add", "-", stdin='\ufeff{"a": 1}\r\n').out == "1\n"


@pytest.mark.isolated
def test_a_misspelled_tool_of_a_server_that_says_so_in_a_result():
    done = aifei("call", shlex.join([*node_peer("server-filesystem"), "."]), "read_txt_file", "path=peer.py")
    assert (done.code, done.err) == (2, "error: no tool is named 'read_txt_file'; did you mean 'read_text_file'?\n")


def test_a_task_is_an_ordinary_call():
    Path("jobs.py").write_text(
        "from aifei.mcp import Server\nserver = Server()\nserver.tool(lambda: 'built', name='build', task='required')"
    )
    assert aifei("call", "jobs.py", "build").out == "built\n"


def test_a_gateway_waits_for_the_servers_that_the_command_needs():
    servers = {
        "slow": {"command": [sys.executable, "-c", "import time; time.sleep(0.3); import peer"]},
        "stuck": {"command": [sys.executable, "-c", "import sys; sys.stdin.read()"]},
    }
    own = {"expose": list(servers), "limits": {"mountWait": 0.1}}
    Path("app.yml").write_text(json.dumps({"ai": {"mcp": {"servers": servers, "server": own}}}))
    done = aifei("call", "app.yml", "slow_about", "variable=1")  # as text, which only the schema can tell
    assert (done.code, json.loads(done.out)["value"]) == (0, None)
    done = aifei("list", "app.yml", "--timeout", "4")
    assert "slow_add" in done.out and "warning: stuck: " in done.err


def test_a_command_gets_only_the_variables_that_are_named(monkeypatch):
    monkeypatch.setenv("KEY", "ours")
    ways = [COMMAND], [COMMAND, "-e", "KEY"], [f"KEY=given {COMMAND}"]
    values = [json.loads(aifei("call", *way, "about", "variable=KEY").out)["value"] for way in ways]
    assert values == [None, "ours", "given"]


def test_python_gets_a_variable():
    assert json.loads(aifei("call", "peer.py", "-e", "K=1", "about", "variable=K").out)["value"] == "1"


def test_a_file_in_a_package():
    Path("src/pkg").mkdir(parents=True)
    Path("src/pkg/__init__.py").write_text("from .ab import server")
    Path("src/pkg/n.py").write_text("N = 2")
    Path("src/pkg/ab.py").write_text(
        "import pkg.n\nfrom .n import N\nfrom aifei.mcp import Server\n"
        "server = Server()\nserver.tool(lambda: N + pkg.n.N, name='sum')"
    )
    assert aifei("call", "src/pkg/ab.py", "sum").out == "4\n"


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["call", "two", "ad"], 2, "no tool is named 'ad'; did you mean 'add'?"),
        (["call", "one", "about"], 2, "no tool is named 'about'"),
        (["call", "app.yml", "add"], 2, "one_add or two_add"),
        (["call", "peer.py"], 2, "Missing argument 'TOOL'. (see aifei call --help)"),
        (["list", "npx", "-y", "some-server"], 2, "goes in quotes"),
        (["lsit"], 2, "did you mean 'list'?"),
        (["list", "onr"], 2, "did you mean 'one'?"),
        (["list", "off"], 2, "turned off"),
        (["list", "pear.py"], 2, "no such file; did you mean 'peer.py'?"),
        (["list", "broken.py"], 2, "broken.py:2: ZeroDivisionError"),
        (["list", "lifespan.py"], 2, "lifespan.py:2: ZeroDivisionError"),
        (["list", "one", "--timeout", "nan"], 2, "expected a number of seconds"),
        (["call", "two", "add", "a=\udcff"], 2, "a: not valid UTF-8"),
        (["list", "json:server"], 2, "holds no aifei.mcp.Server"),
        (["list", "json:loads"], 2, "json:loads is a function that needs arguments"),
        (["list", "pkg.ab"], 2, "pkg.ab:NAME"),
        (["check", "peer.py", "--offline"], 2, "are for a configuration"),
        (["call", "peer.py", "add", "--a", "1"], 2, "a=VALUE"),
        (["list", "localhost:8000/mcp"], 2, "http://localhost:8000/mcp"),
        (["list", "one", "-H", "A: b"], 2, "--header needs"),
        (["read", "one", "memo://gone"], 1, "memo://gone"),
        (["list", f"http://127.0.0.1:{free_port()}/mcp"], 3, "127.0.0.1"),
    ],
)
def test_a_mistake_gets_one_line_and_its_exit_code(words, code, message):
    configure()
    Path("broken.py").write_text("\n1 / 0")
    Path("lifespan.py").write_text("from aifei.mcp import Server\nserver = Server(lifespan=lambda server: 1 / 0)")
    done = aifei(*words)
    assert (done.code, done.out) == (code, "")
    assert re.fullmatch(f"error: .*{re.escape(message)}.*\n", done.err)


def test_a_failed_tool_exits_with_1_and_reports_on_stderr():
    done = aifei("call", COMMAND, "noisy", "fail=yes")
    assert (done.code, done.out) == (1, "")
    assert all(part in done.err for part in ("warning: logged", "progress: halfway", "error: it broke", "-v shows"))
    assert "-v shows" not in aifei("call", "peer.py", "noisy", "fail=yes").err


@pytest.mark.parametrize("words", [["list"], ["list", "--json"], ["call", "noisy"], ["call", "noisy", "fail=y"]])
async def test_a_servers_text_stays_text_on_a_terminal(words):
    async with on_terminal(words[0], "peer.py", *words[1:]) as (process, screen, _):
        shown = (await expect(screen, r"(?s)(greet|(it broke |\n|\[K)\\u001b.*u202e\S*\r\n)")).string
        await process.wait()
    assert "\\u001b]0;title" in shown and "[bold]x[/bold]" in shown
    assert not re.search("\x1b]|\x1b\\[2J|\x07|\x9b|\u202e", shown)


def test_a_pipe_gets_the_exact_data():
    assert aifei("read", "peer.py", "memo://notes").out == "one\r\ntwo"
    assert aifei("call", "peer.py", "noisy").out.startswith("\x1b]0;title\x07")
    assert aifei("prompt", "peer.py", "greet", "name=张三").out == "Greet 张三.\n"


def test_list():
    shown = aifei("list", "peer.py").out
    assert shown.startswith("peer 1.2  MCP 2026-07-28\nFor tests.\n")
    assert "  add  read-only\n    Add two numbers.\n    a: integer  The first one.\n    b: integer = 0\n" in shown
    assert all(part in shown for part in ("  memo://notes", "  bin://files/{name}", "  greet\n    name: string\n"))


def test_list_of_a_file_goes_on_past_a_dead_server():
    configure("mcp.json", dead={"command": "no-such-program"})
    done = aifei("list", "mcp.json", "--json")
    tools = {server["name"]: [tool["name"] for tool in server["tools"]] for server in json.loads(done.out)["servers"]}
    assert tools["two"] == ["two_add"] and "one_add" in tools["one"] and "one_about" not in tools["one"]
    assert done.code == 3 and done.err.startswith("error: dead: ")


def test_binary_content_is_saved_and_replaces_nothing():
    Path("picture.png").write_text("mine")
    assert "picture-2.png" in aifei("call", "peer.py", "picture").err
    assert (Path("picture.png").read_text(), Path("picture-2.png").read_bytes()) == ("mine", b"\x89PNG")
    aifei("read", "peer.py", "bin://files/conftest.py", "-o", "saved")
    assert {file.name: file.read_bytes() for file in Path("saved").iterdir()} == {"conftest.bin": b"\x00\x01"}


@pytest.mark.parametrize(
    ("typed", "answer"),
    [("huge\nlarge\nx\n3\ny\n", "Order(size='large', count=3)"), ("small\n\nno\n", "None"), ("", "None")],
)
def test_questions_are_asked_until_the_answer_fits(typed, answer):
    done = aifei("call", COMMAND, "order", stdin=typed)
    assert done.out == answer + "\n"
    assert "What would you like?" in done.err and "size (small/large)" in done.err
    assert ("the input ended" in done.err) == (not typed)


def test_a_date_is_asked_for_again():
    Path("plan.py").write_text("""
import datetime, pydantic
from aifei.mcp import Context, Server
server = Server()

class When(pydantic.BaseModel):
    first_day: datetime.date
    at: datetime.datetime = pydantic.Field(title="The start")

@server.tool
async def plan(ctx: Context) -> str:
    return str((await ctx.elicit("When?", When)).first_day)
""")
    done = aifei("call", "plan.py", "plan", stdin="tomorrow\n2030-02-30\n2030-02-03\nnoon\n2030-02-03T12:00:00Z\ny\n")
    assert (done.out, done.err.count("again: ")) == ("2030-02-03\n", 3)
    assert "such as 2027-01-31" in done.err and "The start" in done.err and "First Day" not in done.err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_an_interrupt_leaves_no_child(number):
    async with started("call", COMMAND, "wait") as process:
        child = int((await expect(process.stderr, r"pid (\d+) waits"))[1])
        process.send_signal(number)
        assert (await process.wait(), (await process.stderr.read()).strip()) == (130, b"")
    assert not psutil.pid_exists(child)


def test_check_gives_each_server_a_row():
    dies = {"command": sys.executable, "args": ["-c", "import sys; sys.exit('API_KEY missing')"]}
    configure(dies=dies, unset={"command": "${NOT_SET}"})
    done = aifei("check")
    rows = dict(line.split(maxsplit=1) for line in done.out.splitlines())
    assert re.fullmatch(r"ok +2026-07-28 +1 tool +\d+\.\d\d s", rows["two"])
    assert rows["off"] == "disabled" and "API_KEY missing" in rows["dies"] and "NOT_SET is not set" in rows["unset"]
    assert done.code == 3


def test_check_offline_finds_missing_variables():
    Path("app.yml").write_text("ai: {models: {m: {model: m, apiKey: '${NOT_SET}'}}, mcp: {servers: {s: {command: x}}}}")
    done = aifei("check", "--offline", "--json")
    report = json.loads(done.out)
    assert report["problems"] == ["app.yml:1: ai.models.m.apiKey: the variable NOT_SET is not set"]
    assert (done.code, report["servers"]) == (2, [{"name": "s", "status": "ok"}])


def test_a_rule_may_use_the_shown_name_and_check_reports_one_that_matches_nothing():
    Path("app.yml").write_text(json.dumps({"mcpServers": {"p": {"command": COMMAND, "deny": ["p_add", "ad"]}}}))
    assert aifei("call", "app.yml", "p_add", "a=1").code == aifei("call", "p", "add", "a=1").code == 2
    done = aifei("check")
    assert done.code == 0 and "warning: p has no tool that ad in allow or deny" in done.err


def test_without_the_ai_extra(monkeypatch):
    Path("sitecustomize.py").write_text("import sys\nsys.modules['pydantic_ai'] = None")
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    model = {"model": "m", "apiUrl": f"http://127.0.0.1:{free_port()}/v1"}
    config = {"models": {"m": model}, "agents": {"helper": {"role": "x"}}, "mcp": {"server": {"expose": ["helper"]}}}
    Path("app.yml").write_text(json.dumps({"ai": config}))
    for done, code in (aifei("check"), 2), (aifei("call", "app.yml", "helper", "prompt=hi"), 1):
        assert done.code == code and 'error: Models need the "ai" extra' in done.err
