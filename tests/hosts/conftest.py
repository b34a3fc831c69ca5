"""The hosts would reach out to their makers, so they never run outside a namespace."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.isolation import INSIDE
from tests.support import NODE, need


@pytest.fixture(autouse=True)
def requirements():
    need(INSIDE in os.environ, "needs `unshare` and the right to make namespaces")
    need(NODE and (Path(__file__).parent / "node_modules" / ".done").exists(), "needs the hosts: run `make peers`")
    version = subprocess.run([NODE, "--version"], capture_output=True, text=True, check=True).stdout
    need(int(version[1:].split(".")[0]) >= 22, "the hosts need Node 22 or later")
