"""Splice's Placement API before its three judges. Run with `make test-conformance`."""

import os
import re

import pytest

from tests.conformance.peers import run, upstream
from tests.harness import Server

SEEDS = os.environ.get("SEEDS", "0:200")


@pytest.fixture
def splice(tmp_path):
    with Server(tmp_path / "splice", "--auth", "headers", "--only", "placement") as server:
        yield server.url


def test_upstreams_own_suite_passes_whole():
    result = run("python", "gabbits.py", "-v", "./splice.sh {port} {dir} {profile}")
    assert result.stdout.endswith("\n1315 passed, 0 failed\n"), result.stdout + result.stderr


def test_answers_equal_upstreams(splice, tmp_path):
    with upstream(tmp_path / "upstream") as url:
        result = run("python", "differential.py", url, splice, "--seeds", SEEDS)
    assert re.search(r"\n[1-9]\d+ agreed, 0 differed\n$", result.stdout), result.stdout + result.stderr


def test_answers_equal_brute_force_also_where_upstream_is_wrong(splice):
    result = run("python", "differential.py", splice, "--hazards", "--seeds", SEEDS)
    assert re.search(r"\n[1-9]\d+ agreed, 0 differed\n$", result.stdout), result.stdout + result.stderr
