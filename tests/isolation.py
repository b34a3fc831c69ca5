"""Runs each test that is marked `isolated` in a second pytest, in namespaces that have only loopback.

The test gets an empty environment and `HOME`. Where no namespace can be made, it runs like any other.
"""

import functools
import os
import re
import subprocess
import sys
import tempfile

import pytest

from tests.support import ROOT

INSIDE = "AIFEI_TEST_ISOLATED"
# When the first process of a PID namespace ends, so does whatever a test has left running.
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


@functools.cache
def can_isolate():
    try:
        return subprocess.run([*UNSHARE, "true"], capture_output=True, check=False).returncode == 0
    except FileNotFoundError:
        return False


def run_inside(item):
    with tempfile.TemporaryDirectory() as home:
        options = ["-q", "-p", "no:cacheprovider", "--timeout=0", f"--basetemp={home}/tmp"]
        plugins = ["-p", "pytest_asyncio.plugin", "-p", "pytest_timeout"]
        env = {name: os.environ[name] for name in ("PATH", "CI", "FASTMCP_CHECK_FOR_UPDATES") if name in os.environ}
        env |= {"HOME": home, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", INSIDE: "1"}
        command = [*UNSHARE, sys.executable, "-m", "pytest", *plugins, *options, item.nodeid]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "encoding": "utf-8", "errors": "replace"}
        done = subprocess.run(command, cwd=ROOT, env=env, check=False, **pipes)
    if done.returncode:
        pytest.fail(f"It failed in its namespace:\n{done.stdout}", pytrace=False)
    if skipped := re.search(r"^SKIPPED \S+ \S+ (.*)", done.stdout, re.MULTILINE):
        pytest.skip(skipped[1])


def pytest_collection_modifyitems(items):
    if INSIDE in os.environ:
        from bench.ported import raise_loopback

        raise_loopback()
        return
    for item in items:
        if item.get_closest_marker("isolated") and can_isolate():
            item.setup = lambda: None  # Its fixtures start programs too, so they run only inside.
            item.runtest = functools.partial(run_inside, item)
