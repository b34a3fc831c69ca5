"""The audit log's thread, its backlog, and what becomes of lines that cannot be written."""

import asyncio
import json
import subprocess
import sys
import threading

import pytest

from aifei.mcp import Client, Server
from tests.http.wire import request
from tests.support import free_port, process_on, until


def audited(path):
    server = Server(audit=path, audit_details=["arguments"])

    @server.tool
    async def note(text: str) -> str:
        return "noted"

    return server


async def test_a_closed_server_leaves_no_thread(tmp_path):
    before = set(threading.enumerate())
    async with audited(tmp_path / "audit") as server, Client.local(server) as client:
        await client.call_tool("note", {"text": "a"})
    assert [thread for thread in set(threading.enumerate()) - before if thread.name == "aifei-audit"] == []
    assert json.loads((tmp_path / "audit").read_text())["arguments"] == {"text": "a"}


async def test_the_backlog_is_bounded_in_bytes_and_every_line_is_written_or_counted(tmp_path):
    async with audited(path := tmp_path / "audit") as server, Client.local(server) as client:
        path.unlink()
        path.mkdir()
        for _ in range(3000):
            await client.call_tool("note", {"text": "a" * 16_000})
            await asyncio.sleep(0)
        path.rmdir()
        await until(path.exists)
    *lines, last = map(json.loads, path.read_text().splitlines())
    assert last["outcome"] == "dropped" and len(lines) + last["lines"] == 3000
    assert path.stat().st_size < 41 << 20  # This is the backlog, and the one batch that failed.


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
@pytest.mark.parametrize(("room", "status"), [(0, 4), (1000, 0)])
def test_the_exit_status_says_whether_lines_were_lost(tmp_path, room, status):
    code = f"""
import resource
from tests.policies.test_audit_backlog import audited
resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))
audited({str(tmp_path / "audit")!r}).run()
"""
    call = json.dumps(request("tools/call", name="note", arguments={"text": "a"}))
    ended = subprocess.run([sys.executable, "-Bc", code], input=call, capture_output=True, text=True)
    assert (ended.returncode, "1 lines are lost" in ended.stderr) == (status, bool(status))
    assert "noted" in ended.stdout


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
@pytest.mark.parametrize("workers", ["1", "2"])
@pytest.mark.parametrize("status", [0, 4])
async def test_the_exit_status_says_so_over_http_too(tmp_path, workers, status):
    audit, port = tmp_path / "audit", free_port()
    code = f"""
import resource
from aifei.mcp import Server
server = Server(audit={str(audit)!r})

@server.tool
def note() -> str:
    if {status}:
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    return "noted"
"""
    (file := tmp_path / "notes.py").write_text(code)
    line = sys.executable, "-Bm", "aifei", "serve", str(file), "--port", str(port), "--workers", workers
    with process_on(port, *line) as process:
        async with Client.http(f"http://127.0.0.1:{port}/mcp") as client:
            assert (await client.call_tool("note")).text == "noted"
        process.terminate()
        assert await asyncio.to_thread(process.wait, 60) == status
