"""Where a guest is put, and what its domain then says."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from uuid import uuid4
from xml.etree import ElementTree

import pytest

from splice import cpus
from splice.model.errors import Conflict, Invalid, NoFit
from tests.harness import until
from tests.instances.guests import BARE, XML, disk, node_of_each_device, parts, parts_in


def numa_of(server, instance):
    return {part: server.admin.device(f"{instance.host}_{part}").numa_node for part in parts(instance)}


def test_a_guest_sees_each_device_on_the_node_that_has_it(server, gpus, guests):
    guests.flavor(
        "big", 8, 8192, hw__numa_nodes=2, hw__cpu_policy="dedicated", hw__mem_page_size="1GB", resources1__PGPU=1,
        resources2__PGPU=3, resources__CUSTOM_NIC=2, hw__numa_devices_0="1", hw__numa_devices_1="2",
    )  # fmt: skip
    made = guests.create("vm", "big", start=True)
    xml = gpus[made.host].domains["vm"].live
    seen = node_of_each_device(xml)
    assert {part: made.nodes[node] for part, node in seen.items()} == numa_of(server, made)
    assert sorted(seen[each.handle.address] for each in made.bindings if each.resource_class == "PGPU") == [0, 1, 1, 1]
    root = ElementTree.fromstring(xml)
    for pin in root.iterfind("cputune/vcpupin"):
        node = made.nodes[int(pin.get("vcpu")) // 4]
        assert int(pin.get("cpuset")) in range(48 * node + 16, 48 * node + 48)
    assert [page.get("size") for page in root.iterfind("memoryBacking/hugepages/page")] == ["1048576"] * 2
    assert root.find("cpu/topology").attrib == {"sockets": "2", "cores": "4", "threads": "1"}
    assert server.admin.host(made.host).room["CUSTOM_HUGE_MB_IN_KIB_1048576"] == 131072 - 8192


def test_a_flavor_without_numa_fits_across_nodes_and_keeps_off_dedicated_cpus(gpus, guests):
    guests.flavor("wide", 32, 800_000, resources__PGPU=8)
    made = guests.create("vm", "wide")
    root = ElementTree.fromstring(gpus[made.host].domains["vm"].config)
    assert root.find("vcpu").get("cpuset") == "0-15,48-63" and root.find("cpu/numa") is None
    assert len(parts(made)) == 8


def test_a_flavor_follows_a_trait_that_a_device_gains(server, guests):
    assert server.http("PUT", "/placement/traits/CUSTOM_GOLD").status == 201
    guests.flavor("gold", resources__PGPU=1, trait__CUSTOM_GOLD="required")
    with pytest.raises(NoFit):
        guests.create("vm", "gold")
    providers = server.http("GET", "/placement/resource_providers?resources=PGPU:1").body["resource_providers"]
    path = f"/placement/resource_providers/{providers[-1]['uuid']}/traits"
    traits = server.http("GET", path).body
    assert server.http("PUT", path, traits | {"traits": [*traits["traits"], "CUSTOM_GOLD"]}).status == 200
    made = guests.create("vm", "gold")
    assert providers[-1]["name"] == f"{made.host}_{made.bindings[0].handle.address}"


def test_no_host_cpu_is_pinned_twice_under_a_race(server, guests):
    guests.flavor("mixed", 8, resources__VCPU=2, resources__PCPU=6)

    def ask(number):
        with suppress(NoFit):
            return server.admin.create_instances(f"vm{number}", "mixed", BARE)[0]

    with ThreadPoolExecutor(8) as pool:
        made = list(filter(None, pool.map(ask, range(30))))
    pinned = [(each.host, int(pin)) for each in made for pin in each.pins[2:]]
    assert len(made) == 4 * (32 // 6) and len(pinned) == len(set(pinned))
    assert all(len(cpus.parse(pin)) == 16 for each in made for pin in each.pins[:2])


def test_affinity_decides_whether_devices_may_be_on_another_node(server, guests):
    guests.flavor("near", hw__numa_nodes=1, resources__PGPU=4)
    guests.flavor("five", hw__numa_nodes=1, resources__PGPU=5)
    guests.flavor("any", hw__numa_nodes=1, resources__PGPU=5, hw__pci_numa_affinity_policy="preferred")
    first, second = guests.create("a", "near"), guests.create("b", "near")
    assert first.host == second.host
    assert [set(numa_of(server, each).values()) for each in (first, second)] == [{*first.nodes}, {*second.nodes}]
    with pytest.raises(NoFit, match="would fit with hw:pci_numa_affinity_policy=preferred"):
        guests.create("c", "five")
    assert len(parts(guests.create("c", "any"))) == 5


def test_traits_go_to_the_device_or_the_host_that_can_have_them(server, guests):
    path = f"/placement/resource_providers/{server.admin.host('gpu-2').provider}/traits"
    old = server.http("GET", path).body
    server.http("PUT", path, old | {"traits": [*old["traits"], "HW_CPU_X86_XOP"]})
    guests.flavor("f", resources__PGPU=1, trait__CUSTOM_GPU_NVIDIA="required", trait__HW_CPU_X86_XOP="required")
    assert guests.create("vm", "f").host == "gpu-2"


def test_disk_may_come_from_a_sharing_provider(server, guests):
    pool = server.http("POST", "/placement/resource_providers", {"name": "pool"}).body["uuid"]
    for uuid, part, value in (
        (pool, "inventories", {"DISK_GB": {"total": 10_000}}),
        (pool, "traits", ["MISC_SHARES_VIA_AGGREGATE"]),
        (pool, "aggregates", [pool]),
        (server.admin.host("gpu-2").provider, "aggregates", [pool]),
    ):
        path = f"/placement/resource_providers/{uuid}/{part}"
        assert server.http("PUT", path, server.http("GET", path).body | {part: value}).status == 200
    guests.flavor("f", disk=5000)
    made = guests.create("vm", "f", host="gpu-2")
    assert server.http("GET", f"/placement/allocations/{made.uuid}").body["allocations"][pool]["resources"] == {
        "DISK_GB": 5000
    }
    with pytest.raises(NoFit, match="It has fewer than 5000 free DISK_GB"):
        guests.create("other", "f", host="gpu-1")


def test_count_places_all_or_none_and_can_be_repeated(server, gpus, guests):
    xml = XML.format(disk("/srv/{name}.img"))
    with pytest.raises(NoFit, match=r"Only 16 of 17 fit.*\n.*have no free PGPU\nIt would fit with --count 16\.$"):
        server.admin.create_instances("vm", "gpu", xml, count=17)
    with pytest.raises(Invalid, match="every guest would write to /srv/one"):
        server.admin.create_instances("vm", "gpu", XML.format(disk("/srv/one")), count=2)
    assert server.admin.instances() == [] and server.all_free(2)
    made, again = (server.admin.create_instances("vm", "gpu", xml, count=16, uuid=uuid) for uuid in [uuid4()] * 2)
    assert [each.uuid for each in made] == [each.uuid for each in again]
    for each in map(server.admin.finish, made):
        config = gpus[each.host].domains[each.name].config
        assert f"/srv/{each.name}.img" in config and parts_in(config) == parts(each)


def test_bad_xml_is_refused_or_fails_and_holds_nothing(server, guests):
    stolen = "<hostdev><source><address bus='0x13' slot='0' function='0'/></source></hostdev>"
    for xml, words in (("<domain", "line 1"), ("<disk/>", "holds a <disk>"), (XML.format(stolen), "0000:13:00.0")):
        with pytest.raises(Invalid, match=words):
            guests.create("vm", "gpu", xml)
    room = [host.room for host in server.admin.hosts()]
    failed = server.admin.finish(server.admin.create_instances("vm", "pair", "<domain/>")[0])
    assert failed.state == "failed" and "libvirt says" in failed.failure
    until(lambda: server.all_free(2))
    assert [host.room for host in server.admin.hosts()] == room
    guests.delete("vm")


def test_a_drained_host_takes_no_guest_and_one_with_guests_is_not_retired(server, guests):
    server.admin.drain_host("gpu-1")
    assert guests.create("vm", "plain").host == "gpu-2"
    with pytest.raises(Conflict, match="has the instances vm"):
        server.admin.retire_host("gpu-2")
    server.admin.retire_host("gpu-2", force=True)
    assert server.admin.instances() == []
    assert len(server.http("GET", "/placement/resource_providers").body["resource_providers"]) == 13
