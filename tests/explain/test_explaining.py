"""Explanations. Where one suggests a change, the test makes that change and asks again."""

import json
import re

import msgspec
import pytest

from splice.model.errors import Forbidden, NoFit
from tests.harness import until
from tests.instances.guests import BARE

AFFINITY = "hw__pci_numa_affinity_policy"


def falls(explanation):
    return [(fall.hosts, fall.reason) for fall in explanation.falls]


def changes(explanation):
    return [fix.change for fix in explanation.fixes]


def take_gpus(site, host, positions):
    """Leave exactly these GPUs of a host held."""
    made = [site.admin.create_request(site.gpus(1), host) for _ in range(8)]
    addresses = sorted(each.bindings[0].handle.address for each in made)
    for each in made:
        if addresses.index(each.bindings[0].handle.address) not in positions:
            site.admin.delete_request(each.uuid)
    until(lambda: site.admin.host(host).free["PGPU"] == 8 - len(positions))


def test_a_refusal_counts_the_hosts_at_each_constraint_and_is_what_explain_says(site):
    take_gpus(site, "gpu-1", range(6))
    take_gpus(site, "gpu-2", range(5))
    take_gpus(site, "gpu-3", (0, 4))
    site.guests.flavor("train", hw__numa_nodes=1, resources__PGPU=4)
    with pytest.raises(NoFit) as refusal:
        site.admin.create_instances("vm", "train", BARE)
    assert str(refusal.value).splitlines() == [
        "No host fits flavor train (3 looked at).",
        "  2  have fewer than 4 free PGPU (most: gpu-2, with 3)",
        "  1  has 4 free PGPU, but not on one NUMA node",
        "It would fit with hw:pci_numa_affinity_policy=preferred.",
        "It would fit with hw:numa_nodes=2.",
        "It would fit on gpu-3 once 1 of its consumers has ended.",
    ]
    found = site.admin.explain_flavor("train")
    assert found == refusal.value.explanation and not found.fits
    assert [(miss.host, miss.free["PGPU"]) for miss in found.misses[:2]] == [("gpu-3", 6), ("gpu-2", 3)]
    shown = site.server.cli("explain", "train")
    assert shown.returncode == 6 and shown.stdout.startswith(found.text) and "NEAREST" in shown.stdout
    for relaxed in ({"hw__numa_nodes": 1, AFFINITY: "preferred"}, {"hw__numa_nodes": 2}):
        assert site.admin.explain_flavor(site.flavor(resources__PGPU=4, **relaxed)).example == "gpu-3"
    assert site.guests.create("vm", site.flavor(hw__numa_nodes=2, resources__PGPU=4)).host == "gpu-3"


def test_what_fits_says_where_and_why_not_elsewhere(site):
    site.admin.create_request(site.gpus(2), "gpu-1")
    found = site.admin.explain_profile(name := site.gpus(7))
    assert (found.fits, found.fitting, found.fixes) == (True, 2, ())
    assert falls(found) == [(1, "has fewer than 7 free PGPU")]
    assert site.admin.explain_profile(name, "gpu-1").text.splitlines()[:2] == [
        f"gpu-1 does not fit profile {name}.",
        "  It has fewer than 7 free PGPU (it has 6)",
    ]
    shown = site.server.cli("explain", "--profile", name, "--json")
    assert shown.returncode == 0 and json.loads(shown.stdout)["fitting"] == 2


def test_it_says_to_wait_only_for_as_many_devices_as_are_needed(site):
    host, request = site.fleet["gpu-1"], site.admin.create_request(site.gpus(4), "gpu-1")
    host.hold(*(each.handle for each in request.bindings), running=False)
    site.admin.delete_request(request.uuid)
    fix = site.admin.explain_profile(six := site.gpus(6), "gpu-1").fixes[0]
    assert (fix.kind, fix.change) == ("wait", "on gpu-1 once 2 PGPU that are being cleaned are free")
    host.let_go()
    until(lambda: site.admin.explain_profile(six, "gpu-1").fits)


def test_the_commands_that_it_gives_are_enough_and_none_is_idle(site):
    request = site.admin.create_request(site.gpus(1), "gpu-1")
    broken = f"gpu-1_{request.bindings[0].handle.address}"
    site.fleet["gpu-1"].set(request.bindings[0].handle, reset_fails=True)
    site.admin.delete_request(request.uuid)
    until(lambda: site.admin.device(broken).state == "quarantined")
    site.fleet["gpu-1"].set(request.bindings[0].handle, reset_fails=False)
    gpu, nic = (
        next(each.name for each in site.admin.devices("gpu-1") if (each.kind, each.state) == (kind, "free"))
        for kind in ("gpu", "nic")
    )
    for name in (gpu, nic):
        site.admin.disable_device(name)
    site.admin.drain_host("gpu-1")
    held = [site.admin.create_request(site.gpus(1), host) for host in ("gpu-2", "gpu-3")]
    flavor = site.flavor(resources__PGPU=8)
    found = site.admin.explain_flavor(flavor)
    assert falls(found) == [(1, "is drained"), (2, "have fewer than 8 free PGPU")] and len(held) == 2
    commands = [f"splice device clean {broken}", f"splice device enable {gpu}", "splice host resume gpu-1"]
    assert (found.fixes[0].kind, list(found.fixes[0].commands)) == ("operate", commands)
    site.admin.clean_device(broken), site.admin.enable_device(gpu), site.admin.resume_host("gpu-1")
    until(lambda: site.admin.explain_flavor(flavor).example == "gpu-1")
    site.admin.enable_device(nic)


@pytest.mark.parametrize(
    ("groups", "reason", "change"),
    [
        (
            [{"resources:PGPU": 3, "accel:affinity": "switch"}],
            "have 3 free PGPU, but not under one PCIe switch",
            "with accel:affinity=numa instead of switch",
        ),
        (
            [{"resources:PGPU": 5, "accel:affinity": "numa"}],
            "have 5 free PGPU, but not on one NUMA node",
            "without accel:affinity=numa",
        ),
        ([{"resources:PGPU": 9}], "have fewer than 9 free PGPU", "with 8 PGPU instead of 9"),
        (
            [{"resources:PGPU": 2, "trait:CUSTOM_GOLD": "required"}],
            "have 2 free PGPU, but not with the trait CUSTOM_GOLD",
            "without the trait CUSTOM_GOLD",
        ),
        (
            [{"resources:PGPU": 1, "trait:CUSTOM_GPU_NVIDIA": "forbidden"}],
            "have 1 free PGPU, but only with the forbidden trait CUSTOM_GPU_NVIDIA",
            "without forbidding the trait CUSTOM_GPU_NVIDIA",
        ),
        (
            [{"resources:PGPU": 1, "resources:CUSTOM_NIC": 1}],
            "have no one device with 1 free PGPU and 1 free CUSTOM_NIC",
            "with each of the 1 PGPU and 1 CUSTOM_NIC in a group of its own",
        ),
        ([{"resources:PGPU": 1}, {"resources:FPGA": 1}], "have no free FPGA", "without the 1 FPGA"),
        (
            [{"resources:PGPU": 5}, {"resources:PGPU": 4, "trait:CUSTOM_GPU_NVIDIA": "required"}],
            "have room for each part, but not for all of them at once",
            "with 4 PGPU instead of 5",
        ),
        (
            [{"resources:PGPU": 12, "trait:CUSTOM_GOLD": "required"}, {"resources:CUSTOM_NIC": 2}],
            "have fewer than 12 free PGPU",
            "with 8 PGPU instead of 12, and without the trait CUSTOM_GOLD",
        ),
    ],
)
def test_the_smallest_change_to_a_profile(site, groups, reason, change):
    found = site.admin.explain_profile(site.profile(*groups))
    assert falls(found) == [(3, reason)] and changes(found)[0] == change


@pytest.mark.parametrize(
    ("specs", "change", "then"),
    [
        ({"vcpus": 33}, "with 32 VCPU instead of 33", {"vcpus": 32}),
        (
            {"vcpus": 33, "hw__cpu_policy": "dedicated"},
            "with 32 CPUs instead of 33",
            {"vcpus": 32, "hw__cpu_policy": "dedicated"},
        ),
        ({"disk": 5000}, "with 4000 DISK_GB instead of 5000", {"disk": 4000}),
        ({"trait__HW_CPU_X86_3DNOW": "required"}, "without the trait HW_CPU_X86_3DNOW", {}),
        ({"hw__mem_page_size": "2MB"}, "with hw:mem_page_size=small", {"hw__mem_page_size": "small"}),
        ({"ram": 512, "hw__mem_page_size": "large"}, "with hw:mem_page_size=small", {"hw__mem_page_size": "small"}),
        (
            {"vcpus": 40, "hw__cpu_policy": "dedicated"},
            "with hw:numa_nodes=2",
            {"vcpus": 40, "hw__cpu_policy": "dedicated", "hw__numa_nodes": 2},
        ),
        (
            {"hw__numa_nodes": 2, "resources__PGPU": 5, "hw__numa_devices_0": "PGPU"},
            "without hw:numa_devices.N",
            {"hw__numa_nodes": 2, "resources__PGPU": 5},
        ),
    ],
)
def test_the_smallest_change_to_a_flavor_lets_a_guest_be_created(site, specs, change, then):
    assert changes(site.admin.explain_flavor(site.flavor(**specs)))[0] == change
    site.guests.create("vm", site.flavor(**then))


def test_where_no_change_helps_it_says_what_never_will(site):
    for host in ("gpu-1", "gpu-2", "gpu-3"):
        site.admin.create_request(site.gpus(8), host)
    assert changes(site.admin.explain_profile(site.gpus(2), "gpu-2")) == ["on gpu-2 once 1 of its consumers has ended"]
    found = site.admin.explain_profile(site.profile({"resources:PGPU": 9, "trait:CUSTOM_GOLD": "required"}))
    assert found.notes == ("Even when empty, none of these hosts has more than 8 PGPU.", "No provider has CUSTOM_GOLD.")


def test_a_looser_affinity_does_not_tie_in_another_set_of_groups(site):
    three, two = {"resources:PGPU": 3}, {"resources:PGPU": 2, "accel:affinity": "numa"}
    found = site.admin.explain_profile(site.profile(three | {"accel:affinity": "switch"}, two))
    assert changes(found)[0] == "with accel:affinity=numa:1 instead of switch"
    assert site.admin.create_request(site.profile(three | {"accel:affinity": "numa:1"}, two)).state == "bound"


def test_it_names_the_fewest_consumers_that_would_have_to_end(site):
    for _ in range(6):
        site.admin.create_request(site.gpus(1), "gpu-1")
    whole = {host: site.admin.create_request(site.gpus(8), host).uuid for host in ("gpu-2", "gpu-3")}
    fix = site.admin.explain_profile(site.gpus(8)).fixes[-1]
    assert [each.name for each in fix.ending] == [whole[fix.host]]


def test_several_devices_in_one_group_of_a_query_are_split(site):
    for query in ("resources=VCPU:1,PGPU:2", "resources1=PGPU:2"):
        found = site.admin.explain_query(query)
        assert falls(found) == [(3, "have fewer than 2 free PGPU on one provider")]
        assert changes(found)[0] == "with each of the 2 PGPU in a group of its own"


def test_a_member_sees_no_name_of_another_project(site):
    mine, theirs, one = site.member("mine"), site.member("rivals"), site.gpus(1)
    own, other = mine.create_request(one, "gpu-1"), theirs.create_request(one, "gpu-1")
    guest = site.guests.create("secret-vm", site.flavor(resources__PGPU=1), host="gpu-1", project="rivals")
    with pytest.raises(NoFit) as refusal:
        mine.create_request(eight := site.gpus(8), "gpu-1")
    for found in (refusal.value.explanation, mine.explain_profile(eight, "gpu-1")):
        holders = [(each.name, each.project, each.resources) for each in found.misses[0].holders]
        assert holders == [(own.uuid, "mine", {"PGPU": 1}), (None, None, {"PGPU": 2})]
        assert not re.search(f"rivals|secret-vm|{other.uuid}|{guest.uuid}", msgspec.json.encode(found).decode())
    seen = site.admin.explain_profile(eight, "gpu-1").misses[0].holders
    assert {each.name for each in seen} == {own.uuid, other.uuid, "secret-vm"}
    for ask in (mine.disappointments, lambda: mine.explain_profile(eight, project="rivals")):
        with pytest.raises(Forbidden):
            ask()
