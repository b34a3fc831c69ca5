"""The client leg of the official conformance suite. Its result files are judged here, not only its exit code."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support import conformance_suite

pytestmark = pytest.mark.isolated

# The suite starts all its clients at once and times one of them, so the others give way to that one.
GIVE_WAY = 'nice -n $([ "$MCP_CONFORMANCE_SCENARIO" = sse-retry ] && echo 0 || echo 19) ' if os.name == "posix" else ""
FIXTURE = GIVE_WAY + shlex.join([sys.executable, str(Path(__file__).with_name("client.py"))])
SUPPORTED_EXTENSIONS = [
    "auth/client-credentials-basic",
    "auth/client-credentials-jwt",
    "auth/enterprise-managed-authorization",
    "auth/dpop",
    "auth/dpop-nonce",
    "auth/wif-jwt-bearer",
]
# A client that merely crashed would pass these, so it has to stop for the right reason.
REFUSALS = {
    "auth/scope-retry-limit": "HTTP 403",
    "auth/resource-mismatch": "a token for another resource",
    "auth/metadata-issuer-mismatch": "claims to be that of",
    "auth/iss-supported-missing": "as its issuer",
    "auth/iss-wrong-issuer": "as its issuer",
    "auth/iss-unexpected": "as its issuer",
    "auth/iss-normalized": "as its issuer",
}


def faults_of(scenario, folder):
    [results] = folder.glob(f"{scenario}-????-??-??T*")
    checks = json.loads((results / "checks.json").read_text(encoding="utf-8"))
    faults = [
        f"{check['id']}: {check.get('errorMessage') or check['description']}"
        for check in checks
        if check["status"] in ("FAILURE", "WARNING")
    ]
    if not any(check["status"] == "SUCCESS" for check in checks):
        faults.append("no check passed")
    said, complained = ((results / name).read_text(encoding="utf-8").strip() for name in ("stdout.txt", "stderr.txt"))
    if not (REFUSALS[scenario] in said if scenario in REFUSALS else said == "done") or "Traceback" in complained:
        faults.append(f"the client said: {said} {complained}")
    return faults


def run(selection, scenarios, folder):
    options = ["--command", FIXTURE, "--timeout", "200000", "--output-dir", str(folder)]
    suite = subprocess.run([*conformance_suite(), "client", *selection, *options], capture_output=True, check=False)
    assert {scenario: faults for scenario in scenarios if (faults := faults_of(scenario, folder))} == {}
    assert suite.returncode == 0, suite.stdout.decode()


@pytest.mark.timeout(240)
@pytest.mark.parametrize(("revision", "required"), [("2025-11-25", 18), ("2026-07-28", 32)])
def test_required_and_unscored_scenarios_and_auth_extensions(revision, required, tmp_path):
    package = Path(conformance_suite()[1]).parent.parent
    listed = yaml.safe_load((package / "requirements" / f"{revision}.yaml").read_bytes())
    unscored = [
        row["scenario"] for row in listed["not_scored"] if row["leg"] == "client" and row["reason"] != "extension"
    ]
    assert len(listed["client"]) == required and unscored
    run(["--requirements", revision], listed["client"] + unscored + SUPPORTED_EXTENSIONS, tmp_path)


def test_servers_of_2025_03_26(tmp_path):
    scenarios = ["auth/2025-03-26-oauth-metadata-backcompat", "auth/2025-03-26-oauth-endpoint-fallback"]
    run(["--suite", "backcompat"], scenarios, tmp_path)
