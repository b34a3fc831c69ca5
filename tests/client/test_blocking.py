"""The blocking client."""

import inspect
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

from aifei.mcp import Client, SyncClient
from tests.server import sample
from tests.support import ROOT


def test_it_has_every_operation():
    operations = {name for name, member in vars(Client).items() if inspect.iscoroutinefunction(member)}
    assert {name for name in operations - set(vars(SyncClient)) if name[0] != "_"} == set()


async def test_from_threads_and_inside_a_running_loop_on_one_connection():
    with SyncClient.stdio(sys.executable, sample.__file__) as client, ThreadPoolExecutor(4) as pool:
        pids = set(pool.map(lambda _: client.call_tool("pid").text, range(40)))
        assert pids == {client.call_tool("pid").text} and client.server_info.name == "sample"
        assert client.start_tool("job", {"seconds": 0}).result().text == "job done"
    assert not client.connected


def test_callbacks_may_use_the_client():
    def on_progress(progress, total, message):
        echoes.append(client.call_tool("echo", {"text": message}).text)

    echoes = []
    with SyncClient.local(sample.build(), on_elicit=lambda request: client.ping() is None) as client:
        client.call_tool("wait", {"seconds": 0, "steps": 3}, on_progress=on_progress)
        assert (echoes, client.call_tool("confirm").text) == (["step 0", "step 1", "step 2"], "true")


def python(code, **options):
    return subprocess.Popen([sys.executable, "-c", textwrap.dedent(code)], cwd=ROOT, stdout=subprocess.PIPE, **options)


def test_ctrl_c_cancels_the_call():
    code = f"""
        import signal, sys
        from aifei.mcp import SyncClient
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with SyncClient.stdio(sys.executable, {sample.__file__!r}) as client:
            try:
                client.call_tool("wait", {{"seconds": 600, "steps": 1}}, on_progress=lambda *_: print(flush=True))
            except KeyboardInterrupt:
                while client.call_tool("count", {{"name": "wait ended"}}).text != "1":
                    pass
                print("cancelled")
    """
    with python(code) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=30)[0] == b"cancelled\n"
