"""A command's target may be a function that makes a server, or a FastAPI app."""

import shlex
import subprocess
import sys

import pytest

SOURCE = """
import asyncio
from fastapi import FastAPI
from aifei.mcp import Server

app = FastAPI()

@app.get("/double/{n}", operation_id="double")
def double(n: int) -> dict[str, int]:
    return {"twice": 2 * n}

def make(word="made"):
    print("This is no part of the result.")
    server = Server()
    server.tool(lambda: word, name="say")
    return server

def make_app():
    return app

def forgets():
    make().run()

def fails():
    raise KeyError("setting")

async def later():
    loop, server = asyncio.get_running_loop(), Server()

    @server.tool
    async def say() -> str:
        return "one loop" if asyncio.get_running_loop() is loop else "two loops"

    return server

async def serves():
    await make().serve_stdio()
"""


@pytest.fixture
def aifei(tmp_path):
    (tmp_path / "shop.py").write_text(SOURCE)
    command = [sys.executable, "-m", "aifei"]
    return lambda *words: subprocess.run([*command, *words], cwd=tmp_path, capture_output=True, text=True, check=False)


def test_a_factory_is_called(aifei):
    assert aifei("call", "shop.py:make", "say").stdout == "made\n"


@pytest.mark.parametrize("target", ["shop.py:later", f"{shlex.quote(sys.executable)} -m aifei serve shop.py:later"])
def test_an_async_factory_runs_on_the_loop_that_serves(aifei, target):
    assert aifei("call", target, "say").stdout == "one loop\n"


@pytest.mark.parametrize("target", ["shop.py", "shop:app", "shop.py:make_app"])
def test_a_fastapi_app_is_served_as_tools(aifei, target):
    assert "".join(aifei("call", target, "double", "n=21").stdout.split()) == '{"twice":42}'


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("forgets", "shop.py:forgets returned a NoneType"),
        ("fails", "KeyError: 'setting'"),
        ("serves", "shop.py:serves returned a NoneType"),
        ("double", "needs arguments"),
    ],
)
def test_a_function_that_makes_no_server_is_explained(aifei, name, reason):
    run = aifei("list", f"shop.py:{name}")
    assert run.returncode == 2 and reason in run.stderr
