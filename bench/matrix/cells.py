"""Takes one sample of a cell: the seconds of processor time that the measured process spends on one operation."""

import asyncio
import ctypes
import dataclasses
import itertools
import json
import resource
import ssl
import sys
import time
from pathlib import Path

from bench import driver, wire
from bench.lab import LOAD, SCRIPTS, Setup, floor_child, free_port
from bench.measures import finish
from bench.work import Failed

from . import served
from .process import FEATURES


def processor_time(process):
    """Return the time of all threads of another process. psutil counts only in steps of 10 ms."""
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(process.pid, ctypes.byref(clock)):
        raise Failed("the process has ended")
    return time.clock_gettime(clock.value)


class Cell:
    """One feature at one size through one interface. A subclass knows one kind of interface."""

    def __init__(self, lab, trial, feature):
        self.lab, self.trial, self.feature, self.interface = lab, trial, feature, trial.setup.transport

    def start(self, *command):
        told = json.dumps([self.trial.setup.kit, dataclasses.asdict(self.feature)])
        command = command or (sys.executable, "-m", "bench.matrix.process", self.interface)
        self.process = self.lab.start(self.trial.who, self.trial.setup, command, variables={"BENCH_FEATURE": told})
        return self.process

    def start_aifei(self, *arguments):
        return self.start(SCRIPTS / "aifei", *arguments, *["-v"] * getattr(self.feature, "verbose", False))

    async def open(self):
        pass

    async def check_record(self):
        """Wait until the feature has written what it should. A result does not show that."""
        name, text = self.feature.record
        path = self.process.log if name == "stderr" else Path(self.feature.path(name))
        for _ in range(100):
            if path.exists() and text.encode() in path.read_bytes():
                return
            await asyncio.sleep(0.02)
        raise Failed(f"{name} lacks {text!r}")


class Repeating(Cell):
    """A process that does the work by itself."""

    async def open(self):
        self.start()
        self.process.connection = await wire.Stdio().open(self.process)

    async def sample(self, seconds):
        return json.loads(bytes(await self.process.connection.request(b"run", b"%f" % seconds)))


class Driven(Cell):
    """A server that the driver calls, as each of its users in turn."""

    async def open(self):
        feature = self.feature
        if self.interface == "app":
            self.start_aifei("serve", feature.path("app.yml"), *feature.serve_options())
        else:
            self.start()
        if self.interface == "stdio":
            connection, tokens = await wire.Stdio().open(self.process), []
        else:
            connection, tokens = await self.connect(), await feature.tokens()
        self.process.connection = await driver.greet(connection, driver.STATELESS)
        for work in feature.first():
            await driver.Driver(connection, driver.STATELESS, work).once()
        if (work := feature.work()).method == "GET":
            each = [lambda: self.get(work)]
        else:
            each = [driver.Driver(connection, driver.STATELESS, work, token=token).once for token in tokens or [None]]
        self.each = each
        if tokens:
            await driver.expect_refusal(connection.url)

    async def connect(self):
        hosting = self.feature.hosting()
        tls = ssl.create_default_context(cafile=hosting["tls"]) if "tls" in hosting else None
        await self.process.listening(hosting.get("unix_socket", self.feature.port))
        return await wire.Http().open(f"http://127.0.0.1:{self.feature.port}/mcp", tls, hosting.get("unix_socket"))

    async def get(self, work):
        work.check({"page": await self.process.connection.get(work.params["path"])})

    async def sample(self, seconds):
        for once in self.each:  # This renews what has expired since the last round.
            await once()
        turns, start = itertools.cycle(self.each), processor_time(self.process)
        count = await driver.count(lambda: next(turns)(), self.feature.in_flight, seconds)
        return (processor_time(self.process) - start) / count


class Command(Cell):
    """One run of `aifei`, from its start to its exit."""

    def command(self):
        if not isinstance(self.feature, served.Served):
            return self.feature.command()
        work, target = self.feature.work(), [self.feature.path("app.yml"), "--json"]
        target += ["--user", "user0"] * bool(self.feature.users)
        if work.method == "tools/list":
            return ["list", *target], lambda text: work.check(json.loads(text)["servers"][0])
        if work.method == "resources/read":
            arguments = ["read", *target, work.params["uri"]]
        else:
            arguments = ["call", *target, work.params["name"], json.dumps(work.params["arguments"])]
        return arguments, lambda text: work.check(json.loads(text))

    async def sample(self, seconds):
        arguments, check = self.command()
        start = resource.getrusage(resource.RUSAGE_CHILDREN)
        output = await finish(self.start_aifei(*arguments), harmless=1)  # A tool's error gives 1, and is checked.
        end = resource.getrusage(resource.RUSAGE_CHILDREN)
        check(output)
        return end.ru_utime + end.ru_stime - start.ru_utime - start.ru_stime


KINDS = dict.fromkeys(["stdio", *served.ON_HTTP], Driven) | {"command": Command}


async def prepare(lab, trial):
    """Start what stands behind the feature, and write its files."""
    setup, child = trial.setup, floor_child("tools", trial.setup.size)
    backend, upstream, model = [
        (await lab.server(who, Setup("http"), LOAD)).url for who in ("backend", "floor", "script")
    ]
    urls = backend.removesuffix("/mcp"), upstream, model.replace("/mcp", "/v1")
    folder = lab.folder / f"{setup.transport}-{setup.size}"
    feature = FEATURES[setup.kit](setup.size, str(folder), free_port(), *urls, [child["command"], *child["args"]])
    folder.mkdir(exist_ok=True)
    for name, content in feature.files().items():
        feature.write(name, content)
    if setup.transport in ("app", "file", "command"):
        feature.write("app.yml", feature.as_yaml(feature.config()))
    return feature


async def measure(lab, trial, seconds):
    """Return the microseconds for one operation. A cell that has failed is started anew for its next sample."""
    if is_new := not (cell := lab.cells.pop(trial, None)):
        cell = KINDS.get(trial.setup.transport, Repeating)(lab, trial, await prepare(lab, trial))
        await cell.open()
    figure = await cell.sample(seconds)
    if is_new and cell.feature.record:
        await cell.check_record()
    lab.cells[trial] = cell
    return figure * 1e6
