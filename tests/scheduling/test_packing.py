"""Which host a request gets, under each policy."""

import random
from collections import Counter

import pytest

from benchmarks import packing
from splice.ledger import allocations, inventories, names, providers
from splice.model.provider import OWNER, Inventory
from splice.model.request import Group, Request
from splice.sim.fleet import Fleet
from splice.solver.candidates import solve
from tests.harness import until
from tests.instances.guests import BARE
from tests.preloaded import PreloadedServer


@pytest.mark.parametrize(("config", "counts"), [("", [6]), ('scheduling = "spread"', [2, 2, 2])])
def test_the_policy_drives_requests_instances_and_candidates(tmp_path, config, counts):
    with (
        PreloadedServer(tmp_path, config=config) as server,
        Fleet(server.url, server.token, tmp_path / "hosts", "gpu", 3),
    ):
        admin = server.admin
        until(lambda: server.all_free(3) and all(host.room for host in admin.hosts()))
        admin.create_profile("one", [{"resources:PGPU": 1}])
        admin.create_flavor("gpu", 2, 2048, 0, {"resources:PGPU": 1, "hw:numa_nodes": 1})
        taken = Counter([admin.create_request("one", "gpu-3").host, admin.create_request("one").host])
        answer = server.http("GET", "/placement/allocation_candidates?resources=PGPU:1&limit=3").body
        hosts = {each.providers[0]: each.host for each in admin.devices()}
        order = [taken[hosts[uuid]] for each in answer["allocation_requests"] for uuid in each["allocations"]]
        assert order == ([0, 1, 1] if config else [2, 0, 0])
        taken.update(each.host for each in admin.create_instances("vm", "gpu", BARE, count=4))
        assert list(taken.values()) == counts


def test_a_guest_without_devices_does_not_take_the_memory_that_free_gpus_need(server, gpus):
    admin = server.admin
    admin.create_flavor("gpu", 2, 100_000, 0, {"resources:PGPU": 1})
    admin.create_flavor("plain", 2, 400_000)
    admin.create_request("eight", "gpu-2")
    admin.create_instances("first", "gpu", BARE, count=3)
    assert [each.host for each in admin.create_instances("plain", "plain", BARE, count=2)] == ["gpu-2"] * 2
    assert len(admin.create_instances("rest", "gpu", BARE, count=5)) == 5


@pytest.mark.parametrize("hosts", [3, 40], ids=["few hosts", "many alike"])
def test_hosts_are_offered_fullest_first_and_follow_releases(hosts):
    def run(ledger):
        names.ensure(ledger, ledger.traits, OWNER)
        for host in range(hosts):
            providers.create(ledger, f"{host}", f"{host}")
            providers.set_traits(ledger, f"{host}", [OWNER])
            inventories.replace_all(ledger, f"{host}", {"VGPU": Inventory(4)})

        def order():
            answer = solve(ledger.forest, Request((Group("", {"VGPU": 1}),)), None)
            return [int(tree.providers[0].uuid) for tree, _ in answer.candidates]

        for consumer, host in enumerate((2, 2, 1)):
            packing.claim(ledger, f"{consumer}", {f"{host}": {"VGPU": 1}})
        assert order() == [2, 1, 0, *range(3, hosts)]
        for consumer in "01":
            allocations.deallocate(ledger, consumer)
        assert order() == [1, 0, *range(2, hosts)]

    packing.in_ledger(run)


def test_pack_allocates_more_than_best_fit_of_a_mix_unlike_the_public_trace():
    rng = random.Random(0)
    nodes = [(64, 512, 8), (48, 512, 4), (96, 256, 2)] * 12
    kinds = [(4, 16, 1, 300), (6, 16, 1, 400), (2, 32, 1, 700), (16, 64, 1, 1000), (4, 32, 1, 1000), (20, 16, 0, 0)]
    pods = rng.choices([*kinds, (24, 128, 4, 1000)], [6] * 6 + [1], k=200)
    best_fit, pack = (
        sum(packing.in_ledger(packing.replay, nodes, pods, policy, seed)[0][130] for seed in range(3)) / 3
        for policy in ("best fit", "pack")
    )
    assert pack > best_fit + 2
