"""The server leg of the official conformance suite. It exits 0 when it skips, so its result files are judged."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support import conformance_suite, free_port, process_on

pytestmark = pytest.mark.isolated

# The first needs an event log to resume from, which we do not keep. The suite always skips the second.
NOT_JUDGED = {"server-sse-polling", "tasks-status-notifications"}


@pytest.mark.timeout(240)
@pytest.mark.parametrize(("revision", "required"), [("2025-11-25", 30), ("2026-07-28", 37)])
def test_required_unscored_and_task_scenarios(revision, required, tmp_path):
    suite, port = conformance_suite(), free_port()
    listed = yaml.safe_load((Path(suite[1]).parent.parent / "requirements" / f"{revision}.yaml").read_bytes())
    assert len(listed["server"]) == required
    with process_on(port, sys.executable, Path(__file__).with_name("server.py"), port):
        options = ["--url", f"http://127.0.0.1:{port}/mcp", "--requirements", revision, "--output-dir", str(tmp_path)]
        run = subprocess.run([*suite, "server", *options], capture_output=True, text=True, check=False)
    unscored = {row["scenario"] for row in listed["not_scored"] if row["leg"] == "server"}
    for scenario in sorted({*listed["server"], *unscored} - NOT_JUDGED):
        [results] = tmp_path.glob(f"server-{scenario}-????-??-??T*/checks.json")
        checks = [check for check in json.loads(results.read_bytes()) if check["status"] != "INFO"]
        assert checks and [check for check in checks if check["status"] != "SUCCESS"] == [], scenario
    assert run.returncode == 0, run.stdout
