"""Every scenario of the Skills extension. The suite exits 0 when it skips, so each check must say SUCCESS."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.skills.samples import write_shelf
from tests.support import conformance_suite, free_port, process_on

pytestmark = pytest.mark.isolated

HERE = Path(__file__).parent
SERVER_CHECKS = {"sep-2640-skills-directory": 6, "sep-2640-skills-enumeration": 31, "sep-2640-skills-manifest": 5}
# A client that merely crashed would pass the last three, so it has to stop for the right reason.
CLIENT_SAYS = {
    "sep-2640-client-no-prefetch": "done",
    "sep-2640-client-verify-digest": "The digest of",
    "sep-2640-client-verify-size": "The size of",
    "sep-2640-client-verify-frontmatter": "The front matter of",
}


def run(*words):
    done = subprocess.run([*conformance_suite(), *map(str, words)], capture_output=True, encoding="utf-8", check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def passed_checks(folder):
    [results] = folder.rglob("checks.json")
    checks = [check for check in json.loads(results.read_bytes()) if check["id"].startswith("sep-2640")]
    assert [check for check in checks if check["status"] != "SUCCESS"] == []
    return {check["id"] for check in checks}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    port, folder = free_port(), write_shelf(tmp_path_factory.mktemp("skills"))
    with process_on(port, sys.executable, HERE / "skills_server.py", port, folder):
        yield f"http://127.0.0.1:{port}/mcp"


def test_no_scenario_is_missed():
    assert set(re.findall(r"sep-2640[\w-]+", run("list"))) == {*SERVER_CHECKS, *CLIENT_SAYS}


@pytest.mark.parametrize("scenario", SERVER_CHECKS)
def test_server(scenario, url, tmp_path):
    run("server", "--url", url, "--scenario", scenario, "--output-dir", tmp_path)
    assert len(passed_checks(tmp_path)) == SERVER_CHECKS[scenario]


@pytest.mark.parametrize("scenario", CLIENT_SAYS)
def test_client(scenario, tmp_path):
    command = shlex.join([sys.executable, str(HERE / "skills_client.py")])
    run("client", "--command", command, "--scenario", scenario, "--output-dir", tmp_path)
    assert len(passed_checks(tmp_path)) == 1
    [said] = tmp_path.rglob("stdout.txt")
    assert said.read_text(encoding="utf-8").startswith(CLIENT_SAYS[scenario])
