"""The file of samples: the result of each group of rows, with the conditions under which it was measured."""

import os
import platform
import re
import subprocess
from importlib.metadata import version
from pathlib import Path

import msgspec

from bench.lab import LOAD, MEASURED, ROOT

PUBLISHED = ROOT / "bench/samples.json"
ROUNDS, SECONDS = 5, 2.0  # The least that may be published.


class Result(msgspec.Struct, omit_defaults=True):
    """What one group gave. The dicts are by the name of a trial, and its samples are in the order of the rounds."""

    conditions: str
    seconds: float
    samples: dict[str, list[float]]
    problems: dict[str, str] = {}
    notes: dict[str, str] = {}


def load(path):
    return msgspec.json.decode(path.read_bytes(), type=dict[str, Result]) if path.exists() else {}


def save(path, results):
    """Write one line for each group. The file is replaced in one step, so a run may be stopped at any time."""
    lines = [b"%b: %b" % (msgspec.json.encode(name), msgspec.json.encode(result)) for name, result in results.items()]
    path.parent.mkdir(exist_ok=True)
    (partial := path.with_suffix(".partial")).write_bytes(b"{\n%b\n}\n" % b",\n".join(lines))
    partial.replace(path)


def output_of(*command):
    try:
        return subprocess.run(command, capture_output=True, text=True, cwd=ROOT).stdout.strip()
    except FileNotFoundError:
        return ""


def conditions():
    """Describe the machine, the versions and the commit."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    packages = ["mcp", "fastmcp", "pydantic-ai-slim", "msgspec", "uvicorn", "uvloop", "httptools", "aiohttp"]
    versions = [f"{name} {version(name)}" for name in packages]
    for file, pin, name in [
        ("proxy", "mcp-proxy==", "PyPI mcp-proxy"),
        ("tasks", "fastmcp[tasks]==", "for tasks fastmcp"),
        ("node", "mcp-proxy@", "npm mcp-proxy"),
        ("node", "supergateway@", "supergateway"),
        ("node", "@modelcontextprotocol/server@", "TypeScript SDK"),
    ]:
        versions.append(f"{name} {(ROOT / f'requirements/bench-{file}.txt').read_text().partition(pin)[2].split()[0]}")
    for name, program in {"Node": "node", "wrk": "wrk", "Redis": "redis-server"}.items():
        versions += [f"{name} {found}" for found in re.findall(r"\d+\.\d+\.\d+", output_of(program, "-v"))[:1]]
    commit = output_of("git", "rev-parse", "--short", "HEAD") or "unknown"
    if output_of("git", "status", "--porcelain", "src"):
        commit += " with changes"
    return (
        f"{cpu}, {os.cpu_count()} cores{', nothing pinned' if MEASURED == LOAD else ''}; {platform.system()}; "
        f"Python {platform.python_version()}; aifei at commit {commit}; {', '.join(versions)}."
    )
