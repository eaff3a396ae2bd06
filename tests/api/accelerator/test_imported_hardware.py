"""Imported bindings on hardware that the stack's Cyborg does not have. Records are spelt as its drivers spell them."""

import asyncio
import json
import re
from uuid import uuid4

import pytest

from splice.devices.state import State
from splice.model.errors import Invalid
from splice.model.provider import Inventory
from splice.openstack import cyborg, importing
from splice.sim.fleet import Fleet
from splice.sim.machine import SimulatedMachine
from splice.snapshot import OldConsumer, OldProfile, OldProvider, Snapshot
from splice.store.database import Database
from splice.store.store import Store
from tests.harness import until
from tests.openstack.cloud import ARQS
from tests.preloaded import PreloadedServer

HARDWARE = """
card = [
  { address = "13:00.0", id = "10de:2330", kind = "gpu" },
  { address = "51:00.0", id = "15b3:1021", kind = "nic", max_vfs = 8 },
  { address = "61:00.0", id = "144d:a80a", kind = "nvme" },
  { address = "81:00.0", id = "10de:2235", kind = "gpu", mdev_pool = 2, mdev_types = { nvidia-11 = 1 } },
]
device = [
  { id = "10de:2330", keep_ready = false },
  { id = "15b3:1021", vfs = 4, resource_class = "CUSTOM_NIC" },
  { id = "144d:a80a", resource_class = "CUSTOM_SSD" },
  { id = "10de:2235", mdev_types = "nvidia-11", resource_class = "VGPU" },
]
"""
GPU, DISK, PARENT = "0000:13:00.0", "0000:61:00.0", "0000:81:00.0"


def cloud_with(*cards):
    """Each card is a name, a product id, a class, a total, and the addresses or mdevs that one server holds."""
    old, root, instance = Snapshot(), str(uuid4()), str(uuid4())
    lists = {kind: [] for kind in ("device_profiles", "devices", "deployables", "attributes", "arqs")}
    old.providers[root] = OldProvider("cn1", root, None, 3)
    old.consumers[instance] = OldConsumer("project", "user", None, 1)

    def add(kind, **fields):
        lists[kind].append({"uuid": str(uuid4()), "created_at": "2026-01-01T00:00:00+00:00", **fields})

    for number, (name, product, shape, total, held) in enumerate(cards):
        provider, board = str(uuid4()), json.dumps({"product_id": product})
        old.classes |= {shape} if shape.startswith("CUSTOM_") else set()
        old.providers[provider] = OldProvider(name, root, root, 5, {shape: Inventory(total)})
        old.consumers[instance].allocations[provider] = {shape: len(held)}
        add("device_profiles", name=f"p{number}", groups=[{f"resources:{shape}": "1"}])
        add("devices", id=number, hostname="cn1", type="GPU", vendor="0x10DE", model="", std_board_info=board)
        add("deployables", id=number, device_id=number, name=name, rp_uuid=provider, num_accelerators=total)
        for part in held:
            kind, address, uuid = ("PCI", part, str(uuid4())) if ":" in part else ("MDEV", PARENT, part)
            info = dict(zip(("domain", "bus", "device", "function"), re.split("[:.]", address), strict=True))
            info |= {"asked_type": "nvidia-11"} if kind == "MDEV" else {}
            handle = {"attach_handle_type": kind, "attach_handle_uuid": uuid, "attach_handle_info": info}
            where = {"hostname": "cn1", "device_rp_uuid": provider, "instance_uuid": instance, "state": "Bound"}
            add("arqs", device_profile_name=f"p{number}", device_profile_group_id=0, project_id=None, **where, **handle)
    cyborg.fill(old, lists)
    return old, instance


def delete_as_nova(server, instance):
    vouching = {"X-Service-Token": server.admin.create_token("nova", ["service"]).secret}
    assert server.http("DELETE", f"/accelerator/v2{ARQS}?instance={instance}", headers=vouching).status == 204
    assert server.http("DELETE", f"/placement/allocations/{instance}").status == 204


@pytest.fixture
def host(server, tmp_path):
    """Not yet started, with its VFs and its mdevs as Cyborg and Nova left them."""
    (tmp_path / "hardware.toml").write_text(HARDWARE)
    fleet = Fleet(server.url, server.token, tmp_path / "hosts", tmp_path / "hardware.toml", ["cn1.example.test"])
    yield next(iter(fleet))
    fleet.stop()


def test_bindings_land_on_the_units_that_guests_hold_and_nothing_held_is_touched(server, host):
    machine, mdevs = SimulatedMachine(host.kernel), [str(uuid4()), str(uuid4())]
    machine.write("/sys/bus/pci/devices/0000:51:00.0/sriov_numvfs", "4")
    vf = machine.link("/sys/bus/pci/devices/0000:51:00.0/virtfn2").rpartition("/")[2]
    for uuid in mdevs:
        machine.write(f"/sys/class/mdev_bus/{PARENT}/mdev_supported_types/nvidia-11/create", uuid)
    held = [GPU, vf, DISK, *mdevs]
    host.hold(*held, running=False)
    for part in held:
        host.write(part, "the guest's")
    old, instance = cloud_with(
        (f"cn1_{GPU}", "2330", "PGPU", 1, [GPU]),
        ("eth9-vf2", None, "CUSTOM_NIC", 1, [vf]),
        (f"cn1_{DISK}", "0xA80A", "CUSTOM_SSD", 1, [DISK]),
        (f"cn1_{PARENT}", "2235", "VGPU", 2, mdevs),
    )
    assert server.admin.import_state(old).differences == ()
    host.start()

    until(lambda: server.admin.host("cn1").free == {"PGPU": 0, "CUSTOM_NIC": 3, "CUSTOM_SSD": 0, "VGPU": 0})
    devices = server.admin.devices()
    assert {device.uuid for device in devices} == old.devices.keys()
    assert {uuid for device in devices for uuid in device.providers} == {d.provider for d in old.deployables.values()}
    assert [unit.state for device in devices for unit in device.units] == ["bound"] * 5
    server.admin.create_profile("rest", [{"resources:CUSTOM_NIC": 3}])
    others = server.admin.wait(server.admin.create_request("rest"))
    assert others.state == "bound" and vf not in {each.handle.address for each in others.bindings}
    assert [host.read(part) for part in held] == ["the guest's"] * 5
    assert server.admin.audit() == []

    host.let_go()
    server.admin.delete_request(others.uuid)
    delete_as_nova(server, instance)
    until(lambda: server.all_free(1))
    assert [host.read(part) for part in (GPU, vf, DISK)] == [""] * 3 and not host.kernel.mdevs


@pytest.mark.parametrize("remedy", ["configure", "release"])
def test_a_card_whose_holder_cannot_be_placed_is_neither_offered_nor_cleaned(server, host, remedy):
    host.write(DISK, "the guest's")
    old, instance = cloud_with((f"cn1_{DISK}", "a80a", "CUSTOM_OLD", 1, [DISK]))
    server.admin.import_state(old)
    host.start()
    device = server.admin.device(f"cn1_{DISK}")
    assert "CUSTOM_OLD" in device.detail and "resource_class" in device.detail
    assert "CUSTOM_SSD" not in server.admin.host("cn1").total and host.read(DISK) == "the guest's"
    if remedy == "configure":
        host.configure(resource_class="CUSTOM_OLD")
        until(lambda: server.admin.device(device.uuid).state == "used")
        assert host.read(DISK) == "the guest's"
    else:
        delete_as_nova(server, instance)
        until(lambda: "CUSTOM_SSD" in server.admin.host("cn1").total)


@pytest.mark.parametrize("remedy", ["configure", "release"])
def test_a_gpu_whose_holder_cannot_be_placed_is_not_reset_while_nova_redefines_its_guest(server, host, remedy):
    host.hold(GPU, running=False)
    host.write(GPU, "the guest's")
    old, instance = cloud_with((f"cn1_{GPU}", "2330", "CUSTOM_OLD", 1, [GPU]))
    server.admin.import_state(old)
    host.start()
    until(lambda: [finding.kind for finding in server.admin.audit()] == ["imported_device_unmatched"])
    host.hold(DISK, running=False)
    until(lambda: server.admin.host("cn1").free["CUSTOM_SSD"] == 0)
    host.let_go()
    until(lambda: "may have been used" in str(server.admin.device(f"cn1_{DISK}")))  # a later look than the GPU's
    if remedy == "configure":
        host.configure(resource_class="CUSTOM_OLD")
        until(lambda: server.admin.device(f"cn1_{GPU}").state == "used")
    assert (host.function(GPU).resets, host.read(GPU)) == (0, "the guest's")
    delete_as_nova(server, instance)
    until(lambda: server.admin.device(f"cn1_{GPU}").state == "free" and host.read(GPU) == "")


def test_a_disabled_card_is_wiped_only_at_an_operators_word(server, host):
    host.write(GPU, "kept")
    old, _ = cloud_with((f"cn1_{GPU}", "2330", "PGPU", 1, []))
    old.consumers.clear()
    next(iter(old.devices.values())).disabled = True
    server.admin.import_state(old)
    host.start()
    until(lambda: [unit.state for unit in server.admin.device(f"cn1_{GPU}").units] == ["quarantined"])
    assert host.read(GPU) == "kept"
    assert server.cli("device", "clean", f"cn1_{GPU}").returncode == 0
    until(lambda: host.read(GPU) == "")


def test_merged_providers_keep_their_traits_and_an_unmatched_one_is_audited(server, host):
    machine = SimulatedMachine(host.kernel)
    machine.write("/sys/bus/pci/devices/0000:51:00.0/sriov_numvfs", "4")
    vfs = [machine.link(f"/sys/bus/pci/devices/0000:51:00.0/virtfn{n}").rpartition("/")[2] for n in (0, 1)]
    old, _ = cloud_with(*((name, None, "CUSTOM_NIC", 1, []) for name in (*(f"cn1_{vf}" for vf in vfs), "eth9-vf2")))
    old.consumers.clear()
    old.traits |= {"CUSTOM_A", "CUSTOM_B"}
    for provider, trait in zip(list(old.providers.values())[1:], ("CUSTOM_A", "CUSTOM_B"), strict=False):
        provider.traits = {trait}
    server.admin.import_state(old)
    host.start()
    until(lambda: server.admin.host("cn1").free.get("CUSTOM_NIC") == 4)
    both = server.http("GET", "/placement/resource_providers?required=CUSTOM_A,CUSTOM_B&resources=CUSTOM_NIC:4")
    assert len(both.body["resource_providers"]) == 1
    assert [(f.kind, f.subject) for f in server.admin.audit()] == [("imported_device_unmatched", list(old.devices)[2])]


def test_a_source_with_nothing_to_import_is_refused(server, tmp_path):
    with pytest.raises(Invalid, match="no providers"):
        server.admin.import_state(Snapshot())
    old, _ = cloud_with()
    with (
        PreloadedServer(tmp_path / "beside", "--only", "accelerator") as beside,
        pytest.raises(Invalid, match="from Cyborg"),
    ):
        beside.admin.import_state(old)


def test_an_error_does_not_repeat_the_password_of_a_url(server):
    server.environment |= {"OS_TOKEN": "wrong", "OS_AUTH_URL": ""}
    done = server.cli("import", "--placement", server.url.replace("//", "//u:s3cret@") + "/nowhere", "--cyborg", "none")
    assert done.returncode and "/nowhere" in done.stderr and "s3cret" not in done.stderr


def test_a_unit_that_cyborg_bound_twice_stops_the_import(server):
    with pytest.raises(Invalid, match="hold the same unit"):
        server.admin.import_state(cloud_with((f"cn1_{GPU}", "2330", "PGPU", 1, [GPU, GPU]))[0])
    assert server.admin.hosts() == server.admin.profiles() == []


def test_the_read_back_sees_a_change_of_the_source(server):
    old, instance = cloud_with((f"cn1_{GPU}", "2330", "PGPU", 1, [GPU]))
    server.admin.import_state(old)
    old.consumers[instance].generation += 1
    arq, _ = old.arqs.popitem()
    assert server.admin.compare_state(old) == [
        f"ARQ {arq} is only in Splice",
        f"consumer {instance}: generation is 2 in the source, and 1 in Splice",
    ]


def test_a_placement_alone_is_imported_without_keystone(server, tmp_path):
    with PreloadedServer(tmp_path / "source") as source:
        uuid = source.http("POST", "/placement/resource_providers", {"name": "r\xe9seau '1'"}).body["uuid"]
        path = f"/placement/resource_providers/{uuid}/inventories"
        source.http("PUT", path, {"resource_provider_generation": 0, "inventories": {"VCPU": {"total": 8}}})
        server.environment |= {"OS_TOKEN": source.token, "OS_AUTH_URL": ""}
        done = server.cli("import", "--placement", f"{source.url}/placement", "--cyborg", "none")
        assert "providers 1" in done.stdout and "no differences" in done.stdout, done.stderr
        assert server.http("GET", path).body == source.http("GET", path).body


def test_an_import_asks_glance_for_its_profiles_bitstreams(tmp_path):
    store, old = Store(Database(f"sqlite:///{tmp_path}/splice.db")), Snapshot()
    state = State(store, lambda: 0.0, True)
    state.has_glance = True
    old.profiles[str(uuid4())] = OldProfile("gzip", None, ({"resources:FPGA": "1", "accel:bitstream_id": "b-1"},), 0)
    asyncio.run(store.write(importing.take_over, state, old, False))
    store.database.close()
    assert list(state.fetches.rows) == ["bitstream_id=b-1"]
