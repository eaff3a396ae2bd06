"""Schemathesis on the native API: no 500, and every answer is as the OpenAPI document says."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
# What removes things comes last, and tokens apart, since the run may delete its own.
PARTS = {
    "agents": ["--include-path-regex", "/agent/(?!enrol)"],
    "keeping": ["--exclude-path-regex", "/agent/(?!enrol)|/tokens|/reset", "--exclude-method", "DELETE"],
    "removing": ["--include-name-regex", "^(DELETE|GET) /(?!tokens|agent)|/reset"],
    "tokens": ["--include-path-regex", "/tokens"],
}


@pytest.mark.parametrize("part", PARTS)
def test_generated_requests_get_documented_answers(world, part, tmp_path):
    token = world.permitted("/agent/") if part == "agents" else world.token("admin", "red")
    known = ["one", "nic", "gpu", "gpu-2", "red", world.port.name, world.instance.name, world.device.name]
    fields = ["path.name", "path.uuid", *(f"body.{name}" for name in ("profile", "flavor", "host", "port"))]
    (tmp_path / "schemathesis.toml").write_text(
        f"[dictionaries.known]\nvalues = {json.dumps([*known, world.request.uuid])}\n[parameters]\n"
        + "".join(f'"{field}" = {{ dictionary = "known", probability = 0.7 }}\n' for field in fields)
    )
    command = [
        Path(sys.executable).with_name("schemathesis"),
        "run",
        f"{world.server.url}/v1/openapi.json",
        *PARTS[part],
    ]
    command += ["-H", f"X-Auth-Token: {token}", "--checks", CHECKS, "--seed", os.environ.get("SEED", "1")]
    command += ["--max-examples", os.environ.get("EXAMPLES", "100"), "--suppress-health-check", "all"]
    command += ["--phases", os.environ.get("PHASES", "coverage,fuzzing,stateful"), "--generation-database", "none"]
    assert subprocess.run(command, cwd=tmp_path).returncode == 0, world.server.log.read_text()[-5000:]
