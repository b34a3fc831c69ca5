"""The benchmark's processes: started when first needed, pinned to a core, and kept until their group ends."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from bench import driver, login, wire
from bench.servers.company import TOOLS
from bench.work import Failed

ROOT = Path(__file__).parent.parent
PEERS = ROOT / ".peers"
SCRIPTS = Path(sys.executable).parent
# Where cores cannot be chosen, nothing is pinned.
CORES = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [0]
MEASURED, LOAD = CORES[0], CORES[-1]
ENVIRONMENT = {name: os.environ[name] for name in ("PATH", "HOME", "LANG") if name in os.environ} | {
    # The `aifei` command has to find the benchmark's modules.
    "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "FASTMCP_LOG_LEVEL": "ERROR",
    "FASTMCP_MCP_CAMELCASE_COMPAT": "false",
    "FASTMCP_TELEMETRY_MODE": "off",
    "NODE_ENV": "production",
    "NODE_PATH": str(PEERS / "bench-node/node_modules"),
}
NODE_PROGRAMS = {"typescript": "typescript.cjs", "npm-mcp-proxy": "gateways.cjs", "supergateway": "gateways.cjs"}

OWN_PYTHONS = {("mcp-proxy", "gateway"): "bench-proxy", ("fastmcp", "tasks"): "bench-tasks"}


class Skipped(Exception):
    """A program is missing."""


@dataclass(frozen=True)
class Setup:
    """A server as it is started, and the era in which it is called."""

    transport: str  # stdio, http or sse.
    kit: str = "echo"  # What is served. See `servers/aifei.py` and `servers/features.py`.
    size: int = 0  # How many tools, users, workers or the like the kit has.
    era: str = driver.STATELESS

    @property
    def shared(self):
        """An HTTP server speaks both eras; a pipe stays with its first."""
        return self if self.transport == "stdio" else replace(self, era="")


def pin(core):
    """Keep this process on one core, or with None let it use all."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, CORES if core is None else {core})


def program(name):
    if not (path := shutil.which(name)):
        raise Skipped(f"{name} is not installed")
    return path


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def server_command(who, setup, *addresses):
    arguments = [setup.transport, setup.kit, *map(str, [setup.size, *addresses])]
    if who in NODE_PROGRAMS:
        return [program("node"), f"bench/servers/{NODE_PROGRAMS[who]}", *arguments, *[who] * (setup.kit == "gateway")]
    python = [sys.executable]
    if own := OWN_PYTHONS.get((who, setup.kit)):  # With -E, no PYTHONPATH can bring in another version.
        python = [program(str(PEERS / own / "bin/python")), "-E"]
    return [*python, "-m", f"bench.servers.{who.replace('-', '_')}", *arguments]


def floor_child(kit="echo", size=0):
    """The stdio server behind a gateway or a client. It moves itself to the load's core."""
    command, *args = server_command("floor", Setup("stdio", kit, size), LOAD)
    return {"command": command, "args": args, "cwd": str(ROOT)}


class Process(subprocess.Popen):
    """A child in a process group of its own. A server has a `url` or a `connection`, and may ask for `tokens`."""

    url = connection = None
    tokens = ()

    def __init__(self, command, log, core, variables):
        self.log = log
        with log.open("wb") as errors:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
            env = ENVIRONMENT | variables
            super().__init__(command, cwd=ROOT, env=env, process_group=0, preexec_fn=lambda: pin(core), **pipes)

    def last_words(self):
        return " ".join(self.log.read_text(errors="replace").split())[-300:]

    async def listening(self, place):
        """Wait until the process accepts connections at a port, or at the path of a Unix socket."""
        family, address = (socket.AF_UNIX, place) if isinstance(place, str) else (socket.AF_INET, ("127.0.0.1", place))
        while self.poll() is None:
            with socket.socket(family) as probe:
                if not probe.connect_ex(address):
                    return
            await asyncio.sleep(0.02)
        raise Failed(f"exit status {self.returncode}")

    def end(self):
        if self.connection:
            self.connection.close()
        if self.poll() is None:
            os.killpg(self.pid, signal.SIGKILL)
        self.wait()


class Lab:
    """The processes of one group, which end with its `with` block. A measure may leave `notes` on its figures."""

    def __init__(self, folder, notes):
        self.folder, self.notes, self.running = folder, notes, {}
        self.repeated = set()  # The trials that have failed once.
        self.checked = set()  # The requests for wrk whose reply has been checked in full.

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.end()

    def start(self, who, setup, command, core=MEASURED, variables=None):
        if earlier := self.find(who, setup, core):
            earlier.end()
        log = self.folder / f"{who}-{setup.transport}-{setup.kit}-{setup.size}-{setup.era}-{core}.log"
        # Workers are measured on all cores, and so is the one worker that they are compared with.
        process = Process(command, log, None if setup.kit == "workers" else core, variables or {})
        self.running[who, setup.shared, core] = process
        return process

    def end(self):
        while self.running:
            self.running.popitem()[1].end()

    def find(self, who, setup, core=MEASURED):
        return self.running.get((who, setup.shared, core))

    def last_words(self, trial):
        """Return the end of what a trial's process wrote to stderr."""
        own = [process for (who, *_), process in self.running.items() if who == trial.who]
        process = self.find(trial.who, trial.setup) or (own and own[-1])
        return process.last_words() if process else ""

    async def server(self, who, setup, core=MEASURED):
        """Return a server, and start it if need be."""
        if process := self.find(who, setup, core):
            return process
        variables = await self.surroundings(setup)
        if setup.transport == "stdio":
            process = self.start(who, setup, server_command(who, setup), core, variables)
            process.connection = await wire.Stdio().open(process)
            await driver.greet(process.connection, setup.era)
            return process
        port = free_port()
        process = self.start(who, setup, server_command(who, setup, port), core, variables)
        process.url = f"http://127.0.0.1:{port}/{'sse' if setup.transport == 'sse' else 'mcp'}"
        await process.listening(port)
        if setup.kit == "proxy":
            process.tokens = await login.tokens(process.url.removesuffix("/mcp"), setup.size)
        elif setup.kit in ("policies", "gateway", "guards", "company", "introspection"):
            process.tokens = [f"token-{number}" for number in range(setup.size or 1)]
        if process.tokens and who == "aifei":
            await driver.expect_refusal(process.url)
        return process

    async def surroundings(self, setup):
        """Start what stands behind a server, and return the variables that tell the server of it."""
        child = floor_child("pair" if setup.kit == "guards" else "echo")
        variables = {"BENCH_FOLDER": str(self.folder), "BENCH_CHILD": json.dumps([child["command"], *child["args"]])}
        variables["XDG_CONFIG_HOME"] = str(self.folder)  # A server with users keeps a file there.
        if setup.kit == "company":
            variables["BENCH_UPSTREAM"] = (await self.server("floor", Setup("http", "tools", TOOLS), LOAD)).url
        if setup.kit in ("real", "redis"):
            variables["BENCH_REDIS"] = await self.redis()
        if setup.kit in ("real", "api", "proxy", "introspection"):
            variables["BENCH_BACKEND"] = (await self.server("backend", Setup("http"), LOAD)).url.removesuffix("/mcp")
        return variables

    async def redis(self):
        if not (process := self.find("redis", Setup("http"), LOAD)):
            port = free_port()
            options = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", self.folder]
            process = self.start("redis", Setup("http"), [program("redis-server"), *options], LOAD)
            process.url = f"redis://127.0.0.1:{port}"
            await process.listening(port)
        return process.url

    @contextlib.asynccontextmanager
    async def connect(self, who, setup):
        process = await self.server(who, setup)
        if process.connection:
            yield process.connection
            return
        with contextlib.closing(await wire.Http().open(process.url)) as connection:
            if process.tokens:
                connection.set_header("Authorization", f"Bearer {process.tokens[0]}")
            yield await driver.greet(connection, setup.era)
