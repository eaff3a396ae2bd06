"""What Splice promises of candidates beyond upstream's own suite."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.preloaded import PreloadedServer


def add(server, name, parent=None, **totals):
    uuid = server.http("POST", "/placement/resource_providers", {"name": name, "parent_provider_uuid": parent}).body[
        "uuid"
    ]
    body = {"resource_provider_generation": 0, "inventories": {key: {"total": n} for key, n in totals.items()}}
    server.http("PUT", f"/placement/resource_providers/{uuid}/inventories", body)
    return uuid


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Three hosts with eight GPUs each."""
    with PreloadedServer(tmp_path_factory.mktemp("server")) as running:
        for host in "abc":
            root = add(running, host, VCPU=8)
            for number in range(8):
                add(running, f"{host}{number}", root, PGPU=1)
        yield running


def ask(server, gpus, more=""):
    groups = "".join(f"&resources{n + 1}=PGPU:1" for n in range(gpus))
    return server.http("GET", f"/placement/allocation_candidates?resources=VCPU:1{groups}&group_policy=none{more}")


def test_a_limit_spreads_over_hosts_then_device_sets_then_permutations(server):
    found = ask(server, 6, "&limit=100").body["allocation_requests"]
    hosts, sets = [each["mappings"][""][0] for each in found], [frozenset(each["allocations"]) for each in found]
    assert len(set(hosts[:3])) == 3 and set(Counter(hosts[:99]).values()) == {33}
    assert len(set(sets[:84])) == len(set(sets)) == 3 * 28
    assert len({str(each["mappings"]) for each in found}) == 100


def test_without_a_limit_every_permutation_is_returned(server):
    assert len({str(each["mappings"]) for each in ask(server, 3).body["allocation_requests"]}) == 3 * 8 * 7 * 6


def test_past_the_ceiling_the_refusal_names_limit(server):
    [error] = ask(server, 8).body["errors"]
    assert (error["status"], error["code"]) == (400, "placement.query.too_broad") and "`limit`" in error["detail"]
    assert len(ask(server, 8, "&limit=1000").body["allocation_requests"]) == 1000
    assert ask(server, 9).body == {"allocation_requests": [], "provider_summaries": {}}


def test_summaries_follow_a_claim(server):
    first = ask(server, 1, "&limit=1").body["allocation_requests"][0]
    owner = {"project_id": "p", "user_id": "u", "consumer_type": "INSTANCE", "consumer_generation": None}
    path = f"/placement/allocations/{(gpu := first['mappings']['1'][0])}"
    assert server.http("PUT", path, first | owner).status == 204
    after = ask(server, 1).body
    server.http("DELETE", path)
    assert after["provider_summaries"][gpu]["resources"] == {"PGPU": {"capacity": 1, "used": 1}}
    assert len(after["allocation_requests"]) == 23


def test_answers_at_every_microversion_equal_a_brute_force_reading_of_the_api_reference(tmp_path):
    with PreloadedServer(tmp_path, "--auth", "headers") as empty:
        script = Path(__file__).parents[2] / "conformance/differential.py"
        command = [sys.executable, script, f"{empty.url}/placement", "--hazards", "--seeds", "0:40"]
        result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout.endswith("2400 agreed, 0 differed\n"), result.stdout + result.stderr
