"""What a command must leave as it was: the temporary folder, the host's folder, and an agent's own rules."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from tests.ai.vendors import Calls
from tests.cli.conftest import aifei, expect, started
from tests.cli.test_init_help_and_chats import chat, vendor  # noqa: F401


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.parametrize(("name", "when"), [("SIGTERM", "importing"), ("SIGHUP", "(?s)Serving.*Serving")])
async def test_workers_leave_no_folder_behind(name, when):
    wait = "import sys\nprint('importing', file=sys.stderr)\nsys.stdin.read()\n" * (when == "importing")
    Path("slow.py").write_text(wait + "from aifei.mcp import Server\nserver = Server('s')\n")
    async with started("serve", "slow.py", "--port", "0", "--workers", "2") as process:
        await expect(process.stderr, when)
        assert os.listdir(os.environ["TMPDIR"]) != []
        process.send_signal(getattr(signal, name))
        await process.wait()
    assert os.listdir(os.environ["TMPDIR"]) == []


def test_a_servers_variable_does_not_move_the_hosts_file():
    assert aifei("install", "peer.py", "--into", "cursor", "-e", "HOME=data", "-e", "USERPROFILE=data").code == 0
    assert json.loads(Path("home/.cursor/mcp.json").read_text())["mcpServers"]["peer"]["env"]["HOME"] == "data"


@pytest.mark.parametrize("words", [[], ["--yes"]])
async def test_chat_keeps_the_agents_own_approval(vendor, words):  # noqa: F811
    Path("rules.py").write_text("def small(tool, arguments):\n    return arguments['a'] < 10\n")
    config = json.loads(Path("app.yml").read_text())
    config["ai"]["agents"] = {"a": {"tools": ["shop"], "approve": "rules.py:small"}}
    Path("app.yml").write_text(json.dumps(config))
    vendor.script(Calls(("add", {"a": 1}), ("add", {"a": 99})), "Done.")
    assert (await chat(*words, "-m", "Add")).code == 0
    allowed, refused = vendor.seen[-1].results
    assert allowed == "1" and "99" not in refused


def test_a_user_without_a_token_is_reported():
    Path("app.yml").write_text("ai: {mcp: {server: {functions: ['os:getcwd'], auth: {users: {a: a, b: '${file:b}'}}}}}")
    for words in ["check"], ["list", "app.yml", "--user", "b"]:
        done = aifei(*words)
        assert done.code == 2 and "error: app.yml:1: ai.mcp.server.auth.users.b.token" in done.err
    assert aifei("list", "app.yml", "--user", "a").code == 0


def test_install_writes_no_entry_where_vs_code_would_not_find_it():
    done = aifei("install", "peer.py", "--into", "vscode", "--file", "a.code-workspace")
    assert done.code == 2 and ".vscode/mcp.json" in done.err and not Path("a.code-workspace").exists()
