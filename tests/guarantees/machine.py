"""A real gateway with three users, driven against a small model of who may see what."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from aifei.mcp import McpError, SyncClient
from tests.gateway import notebook
from tests.guarantees import guest
from tests.support import ROOT, free_port, process_on
from tests.workers.fleet import program

NAMES = "ada", "bob", "eve"
OPEN = {"pid", "peek", "add", "ask", "touch"}
NEWS = "note://news"


def wait_until(condition, what):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline, f"{what} did not happen"
        time.sleep(0.02)


class Gateway(contextlib.ExitStack):
    """`aifei serve` processes of one file. With more than one, they are workers on one Redis."""

    def __init__(self, workers):
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.redis, self.reloads, self.ports, self.processes = {}, 0, [free_port() for _ in range(workers)], []
        if workers > 1:
            command = program("redis-server"), "--bind", "127.0.0.1", "--port", (port := free_port()), "--save", ""
            self.enter_context(process_on(port, *command, stdout=subprocess.DEVNULL))
            self.redis = {"redis": f"redis://127.0.0.1:{port}", "secret": "s" * 32}
        self._write({}, denied=[])
        for port in self.ports:
            log = self.enter_context((self.folder / f"{port}.log").open("w"))
            command = sys.executable, "-m", "aifei", "serve", self.folder / "app.yml", "--port", port
            self.processes.append(self.enter_context(process_on(port, *command, stderr=log)))

    def _write(self, scopes, denied, is_broken=False):
        entry = {"command": [*notebook.COMMAND, os.devnull], "cwd": str(ROOT), "deny": denied, "scopes": ["notes"]}
        entry["tools"] = {"audit": {"scopes": ["audit"]}}
        users = {name: {"token": name, "scopes": held} for name, held in scopes.items()}
        own = {"command": [sys.executable, "-m", guest.__name__], "cwd": str(ROOT), "scopes": ["guest"]}
        own["env"] = {"KEY": "${user.claims.key}"}
        auth = {"users": users, "function": f"{guest.__file__}:authorize", "keepIds": "users"}
        server = {"expose": ["up", "own"], "auth": auth, "limits": {"recheck": 0.25}, **self.redis}
        mcp = {"include": ["more.json"], "servers": {"up": entry, "own": own}, "server": server}
        (self.folder / "more.json").write_text("{" if is_broken else '{"mcpServers": {}}')
        (self.folder / "new").write_text(json.dumps({"ai": {"mcp": mcp}}))
        (self.folder / "new").replace(self.folder / "app.yml")

    def logs(self):
        return [(self.folder / f"{port}.log").read_text() for port in self.ports]

    def reload(self, scopes, denied, is_broken=False):
        self._write(scopes, denied, is_broken)
        self.reloads += 1
        for process in self.processes:
            process.send_signal(signal.SIGHUP)
        wait_until(
            lambda: all(len(re.findall(r"\n\S+ (?:not )?reloaded:", log)) == self.reloads for log in self.logs()),
            "the reload",
        )

    def client(self, name, way, **options):
        era, worker = way
        url = f"http://127.0.0.1:{self.ports[worker % len(self.ports)]}/mcp"
        return SyncClient.http(url, headers={"Authorization": f"Bearer {name}"}, protocol=era, timeout=20, **options)


class Guest:
    """A user with a child that holds their credential. Their right ends with no reload."""

    ENDS = {
        "expired": {"expired": True},
        "revoked": {"revoked": True},
        "scope": {"scopes": []},
        "claim": {"key": "another"},
    }

    def __init__(self, gateway):
        self.folder = Path(tempfile.mkdtemp(dir=gateway.folder))
        self._gateway = gateway
        self.describe({})

    def describe(self, changes):
        (self.folder / "new").write_text(json.dumps({"scopes": ["guest"], "key": self.folder.name} | changes))
        (self.folder / "new").replace(self.folder / "token")

    def children(self):
        """Return the processes that hold their first credential."""
        found = []
        for process in self._gateway.processes:
            for child in psutil.Process(process.pid).children():
                with contextlib.suppress(psutil.Error):
                    found += [child] * (child.environ().get("KEY") == self.folder.name)
        return found

    def call(self, client, tool):
        with contextlib.suppress(McpError):
            result = client.call_tool(f"own_{tool}", {"folder": str(self.folder)})
            return None if result.is_error else result.text


ends = st.sampled_from(list(Guest.ENDS))
users = st.sampled_from(NAMES)
ways = st.tuples(st.sampled_from(["2026-07-28", "2025-11-25"]), st.integers(0, 1))


class Model(RuleBasedStateMachine):
    """`scopes` has the users who are admitted and may use the upstream, and `notes` what each one's own child holds."""

    def __init__(self, gateway):
        super().__init__()
        self.gateway, self.scopes, self.denies_wipe = gateway, {name: [] for name in NAMES}, False
        self.notes, self.listeners = {name: [] for name in NAMES}, {}
        self.heard, self.touched = Counter(), Counter()
        self.reload()

    def reload(self, *, without=None, denied=(), is_broken=False):
        """Serve the model. The user `without` stays admitted, but lacks the upstream's scope."""
        scopes = {name: held + ["notes"] * (name != without) for name, held in self.scopes.items()}
        self.gateway.reload(scopes, [*denied, *["wipe"] * self.denies_wipe], is_broken)

    def teardown(self):
        for client in self.listeners.values():
            client.close()
        self.gateway.reload({}, denied=[])
        assert not any("Traceback" in log for log in self.gateway.logs()), self.gateway.logs()

    def tools_of(self, name):
        if name not in self.scopes:
            return set()
        return OPEN | ({"audit"} & set(self.scopes[name])) | (set() if self.denies_wipe else {"wipe"})

    def call(self, name, way, tool, on_elicit=None, **arguments):
        """Return the result's text, or None if the call was refused or has failed."""
        with contextlib.suppress(McpError), self.gateway.client(name, way, on_elicit=on_elicit) as client:
            result = client.call_tool(f"up_{tool}", arguments)
            return None if result.is_error else result.text

    @rule(name=users, way=ways)
    def lists(self, name, way):
        listed = set()
        with contextlib.suppress(McpError), self.gateway.client(name, way) as client:
            listed = {tool.name.removeprefix("up_") for tool in client.list_tools()}
        assert listed == self.tools_of(name)

    @rule(name=users, way=ways, tool=st.sampled_from(["audit", "wipe"]))
    def calls_a_guarded_tool(self, name, way, tool):
        assert (self.call(name, way, tool) is not None) == (tool in self.tools_of(name))

    @rule(name=users, way=ways)
    def adds_a_note(self, name, way):
        text = f"{name}{len(self.notes[name])}"
        self.notes[name] += [text] * (name in self.scopes)
        assert self.call(name, way, "add", text=text) == (" ".join(self.notes[name]) or None)

    @rule(name=users, way=ways)
    def is_asked(self, name, way):
        answer = self.call(name, way, "ask", lambda request: {"name": f"{request.message} {name}"}, question=name)
        assert answer == (f"{name} {name}" if name in self.scopes else None)

    @rule(name=users, way=ways)
    def subscribes(self, name, way):
        if name in self.scopes and name not in self.listeners:
            client = self.gateway.client(name, way, on_resource_updated=lambda uri: self.heard.update([name]))
            self.listeners[name] = client
            client.subscribe(NEWS)

    @rule(name=users, way=ways)
    def changes_a_resource(self, name, way):
        before = self.heard[name]

        def is_heard():  # A stream that a reload has ended is opened again, and may miss one update.
            self.touched[name] += 1
            assert (self.call(name, way, "touch") is not None) == (name in self.scopes)
            return name not in self.listeners or self.heard[name] > before

        wait_until(is_heard, "the update")

    @rule(name=users, scopes=st.sampled_from([None, [], ["audit"]]), denies_wipe=st.booleans(), is_broken=st.booleans())
    def reloads(self, name, scopes, denies_wipe, is_broken):
        if is_broken:  # A reload that fails takes rights away, and grants none.
            scopes = scopes and [scope for scope in scopes if scope in self.scopes.get(name, ())]
            scopes, denies_wipe = scopes if name in self.scopes else None, denies_wipe or self.denies_wipe
        self.scopes = {each: held for each, held in (self.scopes | {name: scopes}).items() if held is not None}
        self.denies_wipe = denies_wipe
        self.touched[name] += 1  # A client whose stream is ended reads again.
        self.reload(is_broken=is_broken)
        if scopes is None:
            self.notes[name] = []
            if name in self.listeners:
                self.listeners.pop(name).close()

    @rule(name=users, way=ways)
    def is_denied_the_tool_while_asked(self, name, way):
        def answer(request):
            self.reload(denied=["ask"])
            return {"name": name}

        assert self.call(name, way, "ask", answer, question=name) is None
        self.reload()

    @rule(name=users, way=ways)
    def loses_the_scope_for_a_while(self, name, way):
        if name in self.scopes:
            child = int(self.call(name, way, "pid"))
            if name in self.listeners:
                self.listeners.pop(name).close()
            self.reload(without=name)
            wait_until(lambda: not psutil.pid_exists(child), "the end of the child")
            assert self.call(name, way, "peek") is None
            self.notes[name] = []
            self.reload()

    @rule(name=users, way=ways)
    def loses_the_child(self, name, way):
        if name in self.scopes:
            child = psutil.Process(int(self.call(name, way, "pid")))
            self.touched[name] += 1  # Subscribers are told to read again, since they may have missed a change.
            child.kill()
            self.notes[name] = []
            wait_until(lambda: self.call(name, way, "pid") not in (None, str(child.pid)), "a new child")

    @rule(way=ways, end=ends)
    def a_right_ends_during_a_call(self, way, end):
        user, heard = Guest(self.gateway), []
        listening = {
            "on_log": lambda log: heard.append(log.data),
            "on_elicit": lambda question: heard.append(question.message),
            "on_resource_updated": lambda uri: heard.append(uri),
        }
        with self.gateway.client(user.folder, way, **listening) as client, ThreadPoolExecutor(1) as pool:
            client.call_tool("own_pid")
            client.subscribe(guest.SECRET)
            assert user.children()
            call = pool.submit(user.call, client, "work")
            try:
                wait_until(lambda: 2 in heard, "a log message")
                user.describe(Guest.ENDS[end])

                def is_cut_off():
                    last = max(it for it in heard if isinstance(it, int))
                    return call.done() or (user.folder / "count").stat().st_size > last + 50

                wait_until(is_cut_off, "the end of the log messages")
                before = len(heard)
            finally:
                (user.folder / "go").touch()
            assert call.result() == ("done" if end == "expired" else None)
            wait_until(lambda: not user.children(), "the end of the child")
        assert "secret" not in heard
        # A client that is still admitted opens a new stream, and then has its program read again.
        assert end in ("scope", "claim") or guest.SECRET not in heard[before:]

    @rule(way=ways, end=ends)
    def a_right_ends_during_a_question(self, way, end):
        def answer(question):
            user.describe(Guest.ENDS[end])
            if end == "claim":  # They may still use the tool, but not with that child.
                wait_until(lambda: not user.children(), "the end of the child")
            return True

        user = Guest(self.gateway)
        with self.gateway.client(user.folder, way, on_elicit=answer) as client:
            client.call_tool("own_pid")
            [child] = user.children()
            assert user.call(client, "ask") is None
        assert not (user.folder / "answered").exists()
        if end == "expired":  # The question stays open, since its user may bring a new token.
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        wait_until(lambda: not user.children(), "the end of the child")

    @invariant()
    def nobody_hears_of_anothers_change(self):
        assert all(self.touched[name] for name in self.heard)


def run_machine(*, workers, runs, steps, number):
    """Raise AssertionError, with the steps that led there, if the gateway departs from the model."""
    quick = settings(
        max_examples=runs,
        stateful_step_count=steps,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # Each step takes real time, so a failure is not shrunk.
        suppress_health_check=list(HealthCheck),
    )
    with Gateway(workers) as gateway:
        run_state_machine_as_test(seed(number)(lambda: Model(gateway)), settings=quick)
