"""A server refuses ways in that would change the ids under which it has stored something."""

import shutil
from pathlib import Path

import pytest

from aifei.mcp import Server
from aifei.mcp.server.admin.blocks import default_file


def staff(request):
    return False


def scripts(request):
    return False


async def test_ids_1(tmp_path, monkeypatch):
    for name in ("HOME", "XDG_CONFIG_HOME", "APPDATA"):
        monkeypatch.setenv(name, str(tmp_path))
    (file := default_file("team", Path.cwd().resolve())).parent.mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("ids-1.sqlite"), file)  # A server with only `staff` has blocked someone.
    with pytest.raises(ValueError, match="put the way 'staff' first"):
        async with Server("team", authorize=[scripts, staff]):
            pass
    async with Server("team", authorize=[staff, scripts]) as server:
        await server.block_user("scripts:ci")
        with pytest.raises(ValueError, match="put a function that admits nobody first"):
            await server.replace_authorize(scripts)
