"""Child processes, and serving on standard input and output."""

import asyncio
import json
import os
import subprocess
import sys
import textwrap

import psutil
import pytest

from aifei.mcp import Client, RequestTimeout, TransportError
from aifei.mcp.client.transports import stdio
from tests.client import scripted
from tests.http.wire import request
from tests.server import sample
from tests.support import until


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def script(tmp_path):
    def write(body, name="server.py"):
        head = "import os, signal, subprocess, sys, time\nfrom aifei.mcp import *\n"
        (tmp_path / name).write_text(head + textwrap.dedent(body), encoding="utf-8")
        return str(tmp_path / name)

    return write


async def test_a_command_that_cannot_start():
    with pytest.raises(TransportError, match=r"`no-such-program`.*not found"):
        await Client.stdio("no-such-program").__aenter__()
    code = "import os, sys; sys.exit('API_KEY missing, not ' + os.environ['OTHER'])"
    with pytest.raises(TransportError, match=r"(?s)python.*code 1.*API_KEY missing") as raised:
        await Client.stdio(sys.executable, "-c", code, "--token", "hunter2", env={"OTHER": "swordfish"}).__aenter__()
    assert "hunter2" not in str(raised.value) and "swordfish" not in str(raised.value)
    assert not raised.value.maybe_executed


async def test_a_command_that_never_answers():
    pids = []
    client = Client.stdio("sh", "-c", "echo $$ >&2; exec sleep 60", on_stderr=pids.append, start_timeout=0.5)
    with pytest.raises(RequestTimeout, match=r"`sh.*start_timeout"):
        await client.list_tools()
    assert gone(int(pids[0]))
    await client.close()


STUBBORN = """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    server = Server()
    server.tool(lambda: [os.getpid(), os.getppid()], name="pids")
    server.run()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(60)
"""


@pytest.mark.parametrize("ending", ["client.close()", "", "asyncio"])
async def test_a_launcher_and_its_stubborn_child_both_end(script, ending):
    launch = f"'sh', '-c', '\"$0\" \"$1\"; true', sys.executable, {script(STUBBORN)!r}"
    body = f"client = SyncClient.stdio({launch})\nprint(client.call_tool('pids').text)\n{ending}"
    if ending == "asyncio":
        body = f"import asyncio\nprint(asyncio.run(Client.stdio({launch}).call_tool('pids')).text)"
    run = subprocess.run([sys.executable, script(body, "client.py")], capture_output=True, text=True, check=True)
    assert run.stderr == ""
    await until(lambda: all(map(gone, json.loads(run.stdout))))


async def test_the_server_leaves_when_its_client_is_killed(script):
    body = f"""
        client = SyncClient.stdio(sys.executable, {sample.__file__!r})
        import threading
        threading.Thread(target=client.call_tool, args=("block", {{"seconds": 600}})).start()
        while client.call_tool("count", {{"name": "block started"}}).text == "0":
            pass
        print(client.call_tool("pid").text, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    pid = int(subprocess.run([sys.executable, script(body)], capture_output=True, check=False).stdout)
    await until(lambda: gone(pid))


def test_stdout_carries_only_protocol(script, tmp_path):
    body = """
        server = Server()
        @server.tool
        def noisy():
            print("printed")
            os.write(1, b"written\\n")
            subprocess.run(["sh", "-c", "cat; echo child"])
            return "quiet"
        server.run()
    """
    line = json.dumps(request("tools/call", name="noisy")).encode()
    (tmp_path / "in").write_bytes(line)
    command = [sys.executable, script(body)]
    piped = subprocess.run(command, input=line, capture_output=True, check=True)
    assert json.loads(piped.stdout)["result"]["content"][0]["text"] == "quiet"
    assert piped.stderr.split() == [b"printed", b"written", b"child"]
    with (
        (tmp_path / "in").open() as source,
        (tmp_path / "out").open("w") as sink,
    ):  # files, like Windows pipes, cannot be polled
        subprocess.run(command, stdin=source, stdout=sink, stderr=subprocess.DEVNULL, check=True)
    assert (tmp_path / "out").read_bytes() == piped.stdout


async def test_noise_on_stdout_is_logged_and_skipped(caplog):
    lines = []
    async with Client.stdio(sys.executable, scripted.__file__, "noisy", on_stderr=lines.append) as client:
        assert (await client.call_tool("x")).text == "ok"
    assert "Welcome!" in caplog.text and "\\xff" in caplog.text
    assert lines == ["x" * 1_000_000]


async def test_the_environment_of_a_child(script, monkeypatch, tmp_path):
    monkeypatch.setenv("PARENT_SECRET", "hunter2")
    server = script("s = Server(); s.tool(lambda: {**os.environ, 'cwd': os.getcwd()}, name='env'); s.run()")
    async with Client.stdio(sys.executable, server, env={"GIVEN": "1"}, cwd=tmp_path) as client:
        env = (await client.call_tool("env")).structured
    assert (env["GIVEN"], env["PATH"], env["cwd"]) == ("1", os.environ["PATH"], str(tmp_path))
    assert "PARENT_SECRET" not in env


async def test_a_batch_file_on_simulated_windows(monkeypatch, tmp_path):
    async def cmd_exe(factory, line, **options):
        lines.append(line)
        raise OSError("simulated")

    lines, npx = [], tmp_path / "Program Files" / "npx.CMD"
    monkeypatch.setattr(stdio.orphans, "on_windows", lambda: True)
    monkeypatch.setattr(
        stdio.shutil, "which", lambda name, path: str(npx) if (name, path) == ("npx", "given") else None
    )
    monkeypatch.setattr(asyncio.get_running_loop(), "subprocess_shell", cmd_exe)
    with pytest.raises(TransportError, match="simulated"):
        await Client.stdio("npx", "a & b", 'say "hi"', "%PATH%", "C:\\dir\\", "", env={"PATH": "given"}).__aenter__()
    assert lines == [f'"{npx}" "a & b" "say ""hi""" "%%cd:~,%PATH%%cd:~,%" "C:\\dir\\\\" ""']
    with pytest.raises(TransportError, match="line breaks"):
        await Client.stdio("npx", "a\nb", env={"PATH": "given"}).__aenter__()


def test_bad_lines_get_errors_and_the_connection_lives_on(script):
    server = script("s = Server(limits=Limits(max_message=300_000)); s.tool(lambda: 'ok', name='t'); s.run()")
    lines = [
        b"{broken",
        b"[" * 100_000,
        b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":' + b"[" * 100_000,
        b'{"jsonrpc":"2.0","id":2,"method":5}',
        b'{"jsonrpc":"2.0","id":null,"method":"ping"}',
        b'{"jsonrpc":"2.0","id":3,"method":"ping","params":{"a":"' + b"x" * 400_000 + b'"}}',
        b'{"jsonrpc":"2.0","id":4,"method":"tools/list"}',
        b'{"method":"ping","params":{"a":"' + b"x" * 400_000 + b'"},"jsonrpc":"2.0","id":9}',
        b'{"result":{"a":"' + b"x" * 400_000 + b'"},"jsonrpc":"2.0","id":8}',
        b"[]",
        b"\r",
        json.dumps(request("no/such", id=5)).encode(),
        json.dumps(request("tools/call", id=6, name=5)).encode(),
        json.dumps(request("tools/call", id=7, name="t", arguments=[])).encode(),
        json.dumps(request("tools/call", id=8, name="t")).encode() + b"\r",
    ]
    run = subprocess.run([sys.executable, server], input=b"\n".join(lines), capture_output=True, check=True)
    replies = [json.loads(line) for line in run.stdout.splitlines()]
    codes = sorted((reply.get("id", 0), reply.get("error", {}).get("code", 0)) for reply in replies)
    nameless = [(0, -32700), (0, -32700), (0, -32600), (0, -32600), (0, -32600)]
    named = [(1, -32700), (2, -32600), (3, -32600), (4, -32602), (5, -32601), (6, -32602), (7, -32602), (8, 0)]
    assert (codes, run.stderr) == ([*nameless, *named, (9, -32600)], b"")


def test_importing_configures_no_logging_and_starts_no_thread():
    code = """
        import logging, sys, threading
        import aifei
        from aifei.mcp import Client, Server, SyncClient
        Server().tool(lambda a: a, name="t"), SyncClient.http("http://127.0.0.1:9")
        assert threading.active_count() == 1
        assert not logging.root.handlers and not logging.getLogger("aifei").handlers
        assert not {"aiohttp", "uvicorn", "pydantic", "jsonschema_rs", "yaml", "opentelemetry"} & set(sys.modules)
    """
    assert subprocess.run([sys.executable, "-c", textwrap.dedent(code)], check=False).returncode == 0
