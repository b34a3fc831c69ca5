"""A program may leave its server running in a thread, and let its main thread return."""

import json
import subprocess
import sys

PROGRAM = """
import json, socket, threading, urllib.request
import aifei
from aifei.mcp import OAuthProxy, Server, SyncClient

def later():
    threading.main_thread().join()
{}

threading.Thread(target=later).start()
"""


def printed(folder, *lines):
    program = PROGRAM.format("\n".join(f"    {line}" for line in lines))
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=100, cwd=folder)
    assert "Traceback" not in done.stderr, done.stderr
    return done.stdout.strip()


def test_a_large_result_is_blanked_and_audited(tmp_path):
    shown = printed(
        tmp_path,
        "server = Server(redact=['pin-[0-9]+'], audit='audit.jsonl')",
        "server.tool(lambda: 'pin-1234' + ' ' * 200_000 + 'end', name='large')",
        "with SyncClient.local(server) as client: print(client.call_tool('large').text)",
    )
    assert shown.endswith("end")
    assert "1234" not in shown
    assert json.loads((tmp_path / "audit.jsonl").read_text().splitlines()[0])["name"] == "large"


def test_a_client_registers_with_the_login_proxy(tmp_path):
    shown = printed(
        tmp_path,
        "sock = socket.create_server(('127.0.0.1', 0))",
        "url = f'http://127.0.0.1:{sock.getsockname()[1]}'",
        "login = OAuthProxy(url, client_id='a', client_secret='s' * 32, base_url=url, allow=['id:1'], store='db')",
        "server = Server(authorize=login)",
        "threading.Thread(target=lambda: server.run_http(sock=sock), daemon=True).start()",
        "body = json.dumps({'redirect_uris': ['http://127.0.0.1/callback']}).encode()",
        "request = urllib.request.Request(url + '/oauth/register', body, {'Content-Type': 'application/json'})",
        "print(urllib.request.urlopen(request).status)",
    )
    assert shown == "201"


def test_a_configuration_is_reloaded(tmp_path):
    (tmp_path / "app.yml").write_text("ai: {mcp: {servers: {}}}")
    shown = printed(tmp_path, "import asyncio", "print(asyncio.run(aifei.App.load().reload()))")
    assert shown == "[]"
