"""Candidates queries: explained as typed, and found again by their request id."""

import random
from contextlib import closing
from uuid import uuid4

import pytest

from splice.ledger.disappointments import BURST
from splice.model.errors import Invalid, NotFound
from splice.sim.fleet import Fleet
from splice.store.database import Database
from tests.harness import until
from tests.preloaded import PreloadedServer

CANDIDATES = "/placement/allocation_candidates?"
TRAITS = ["HW_CPU_X86_AVX", "HW_CPU_X86_SSE", "STORAGE_DISK_SSD"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with PreloadedServer(tmp_path_factory.mktemp("queries")) as running:
        yield running
        assert "Traceback" not in running.log.read_text(), running.log.read_text()


def provider(server, name, totals, traits=(), parent=None):
    made = server.http("POST", "/placement/resource_providers", {"name": name, "parent_provider_uuid": parent})
    path, inventories = (
        f"/placement/resource_providers/{made.body['uuid']}",
        {k: {"total": n} for k, n in totals.items()},
    )
    assert (
        server.http(
            "PUT", f"{path}/inventories", {"resource_provider_generation": 0, "inventories": inventories}
        ).status
        == 200
    )
    assert (
        server.http("PUT", f"{path}/traits", {"resource_provider_generation": 1, "traits": list(traits)}).status == 200
    )
    return made.body["uuid"]


def hosts_offered(server, query):
    summaries = server.http("GET", CANDIDATES + query).body["provider_summaries"]
    return {each["root_provider_uuid"] for each in summaries.values()}


def spelt(groups, policy):
    parts = [f"resources{suffix}={name}:{amount}" for suffix, name, amount, _ in groups]
    parts += [f"required{suffix}={','.join(traits)}" for suffix, _, _, traits in groups if traits]
    return "&".join([*parts, f"group_policy={policy}"])


def test_on_random_fleets_the_counts_agree_with_placement_and_each_suggestion_finds_a_host(server):
    chance, tried = random.Random(9), 0
    for n in range(12):
        root = provider(server, f"h{n}", {"VCPU": chance.randint(1, 8)}, chance.sample(TRAITS, 1))
        for child in range(chance.randint(0, 3)):
            provider(server, f"h{n}_{child}", {"VGPU": chance.randint(1, 4)}, chance.sample(TRAITS, 2), root)
    for _ in range(120):
        groups = [["", "VCPU", chance.randint(1, 9), chance.sample(TRAITS, chance.randint(0, 1))]]
        groups += [
            [f"_{n}", "VGPU", 2 + n + chance.randint(0, 1) * n, [TRAITS[n + 1]]] for n in range(chance.randint(0, 2))
        ]
        policy = chance.choice(["none", "isolate"])
        found = server.admin.explain_query(query := spelt(groups, policy))
        assert found.fitting == len(hosts_offered(server, query)), query
        assert found.looked_at == 12 == found.fitting + sum(fall.hosts for fall in found.falls)
        assert found.fitting or found.fixes, query
        for fix in found.fixes:
            changed, rule = [[*group[:3], list(group[3])] for group in groups], policy
            for words in (each.split() for each in fix.change.split(", and ")):
                if words[-1] == "group_policy=none":
                    rule = "none"
                for group in changed:
                    if words[0] == "without":
                        group[3] = [trait for trait in group[3] if trait != words[-1]]
                    elif words[2:] == [group[1], "instead", "of", str(group[2])]:
                        group[2] = int(words[1])
            assert hosts_offered(server, spelt(changed, rule)), (query, fix)
            tried += 1
    assert tried > 30


def test_novas_request_id_finds_an_empty_query_through_another_server_and_the_ledger_is_untouched(server, tmp_path):
    url = server.arguments[-1] if "--database" in server.arguments else f"sqlite:///{server.state}/splice.db"

    def revision():
        with closing(Database(url)) as database:
            return database.position().revision

    provider(server, "small", {"DISK_GB": 10})
    nova, before = f"req-{uuid4()}", revision()
    reply = server.http("GET", CANDIDATES + "resources=DISK_GB%3A11", headers={"X-OpenStack-Request-Id": nova})
    found = server.admin.explain_request(reply.headers["x-openstack-request-id"])
    assert "this found nothing: resources=DISK_GB:11" in found.text and revision() == before
    assert found.fixes[0].change == "with 10 DISK_GB instead of 11"
    with PreloadedServer(tmp_path, "--database", url) as other:
        shown = other.cli("explain", nova.upper(), token=server.token)
        assert shown.returncode == 6 and shown.stdout.startswith(found.text)
    provider(server, "large", {"DISK_GB": 20})
    assert server.admin.explain_request(nova).example == "large"
    answered = server.http("GET", CANDIDATES + "resources=DISK_GB:11").headers["x-openstack-request-id"]
    with pytest.raises(NotFound, match="filters"):
        server.admin.explain_request(answered)


def test_a_query_that_was_refused_is_kept_too(server):
    nova = f"req-{uuid4()}"
    query = "resources=VCPU:1&required=CUSTOM_TYPO"
    assert server.http("GET", CANDIDATES + query, headers={"X-OpenStack-Request-Id": nova}).status == 400
    assert "CUSTOM_TYPO" in server.admin.explain_request(nova).text
    assert server.admin.disappointments()[0].global_request_id == nova
    with pytest.raises(Invalid, match="CUSTOM_TYPO"):
        server.admin.explain_query(f"{server.url}{CANDIDATES}{query}")


def test_a_nova_flavor_that_asks_for_our_devices_without_a_profile_is_told_so(server, tmp_path):
    provider(server, "cn1", {"MEMORY_MB": 8})
    with Fleet(server.url, server.token, tmp_path, "fake", ["cn1"]):
        until(lambda: server.all_free(1))
        found = server.admin.explain_query("resources=MEMORY_MB:1,FPGA:1")
        assert server.admin.explain_query("resources=MEMORY_MB:1,FPGA:1&required=OWNER_CYBORG").example == "cn1"
    assert found.fixes[0].change == "with FPGA asked for by accel:device_profile"
    assert "only through a device profile" in found.text


def test_a_flood_of_empty_queries_is_not_all_kept(server):
    ids = [
        server.http("GET", CANDIDATES + "resources=FPGA:99").headers["x-openstack-request-id"]
        for _ in range(BURST + 300)
    ]
    assert 0 < len({each.request_id for each in server.admin.disappointments(1000)} & set(ids)) < len(ids)
