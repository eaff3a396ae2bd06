"""Instances do not lose, leak or share what they hold. The tests use one server, and each deletes what it created."""

import asyncio
import os
import pty
import subprocess
import time
from contextlib import ExitStack, closing
from typing import NamedTuple

import pytest
from msgspec.structs import replace

from splice.client import Client
from splice.devices.state import new_uuid
from splice.instances import seats
from splice.instances.choosing import Scope
from splice.instances.state import GuestState
from splice.model.errors import Conflict, Forbidden, Invalid, NoFit
from splice.sim.fleet import Fleet
from splice.sim.libvirt import SimulatedLibvirt
from splice.store.database import Database
from splice.store.store import Store
from tests.harness import DATABASES, SPLICE, Server
from tests.harness import until as wait_until
from tests.instances.guests import BARE, XML, Guests, disk, parts, parts_in
from tests.preloaded import PreloadedServer

HOST_SPEC = """
card = [
    {address = "11:00.0", id = "10de:2330", kind = "gpu"},
    {address = "12:00.0", id = "10de:2330", kind = "gpu"},
    {address = "41:00.0", id = "144d:a826", kind = "nvme"},
    {address = "82:00.0", id = "15b3:1021", kind = "nic", max_vfs = 2},
]
device = [{id = "10de:2330"}, {id = "144d:a826"}, {id = "15b3:1021", vfs = 2, physnet = "physnet1"}]
node = [{cpus = 16, memory_mb = 65536}]
libvirt = {dedicated_cpus = "8-15", shared_storage = ["/srv"]}
"""
VGPU_CARD = """
[[card]]
address = "{0}:00.0"
id = "10de:2235"
kind = "gpu"
board = "{1}"
max_vfs = 16
[[device]]
address = "{0}:00.0"
vgpu = "equal"
vgpu_default = "{2}"
vgpu_types = "{2}"
"""
GPU, DRIVE, NIC = "0000:11:00.0", "0000:41:00.0", "0000:82:00.0"
DRIVE_NAME = f"host-1_{DRIVE}"
MAC = "52:54:00:00:00:01"
INTERFACE = f"<interface type='network'><mac address='{MAC}'/></interface>"


class Deployment(NamedTuple):
    server: Server
    fleet: Fleet
    admin: Guests
    member: Guests  # of the project bio


@pytest.fixture(scope="module")
def shared_deployment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ownership")
    (directory / "host.toml").write_text(HOST_SPEC)
    with (
        PreloadedServer(directory) as server,
        Fleet(server.url, server.token, directory, directory / "host.toml", 2) as fleet,
    ):
        wait_until(lambda: len(server.admin.devices()) == 8 and all(host.room for host in server.admin.hosts()))
        for device in server.admin.devices():
            if device.state == "quarantined":
                server.admin.clean_device(device.name)
        admin = Guests(server.admin)
        admin.flavor("plain")
        admin.flavor("gpu", resources__PGPU=1)
        admin.flavor("whole-host", ram=60000, resources__PGPU=2)
        admin.flavor("drive", resources__CUSTOM_SSD=1)
        for name, resource_class in (("ssd", "CUSTOM_SSD"), ("vf", "CUSTOM_NIC"), ("gpu", "PGPU")):
            server.admin.create_profile(name, [{f"resources:{resource_class}": 1}])
        member = Guests(Client(server.url, server.admin.create_token("carol", project="bio").secret))
        yield Deployment(server, fleet, admin, member)
        assert "Traceback" not in server.log.read_text(), server.log.read_text()


@pytest.fixture
def deployment(shared_deployment):
    server = shared_deployment.server
    wait_until(lambda: server.all_free(2))
    rooms = [host.room for host in server.admin.hosts()]
    yield shared_deployment
    for instance in server.admin.instances():
        shared_deployment.admin.delete(instance.name)
    for port in server.admin.ports():
        server.admin.delete_port(port.name)
    wait_until(lambda: server.all_free(2))
    assert [host.room for host in server.admin.hosts()] == rooms


def run_on_terminal(server, command, answer):
    controller, terminal = pty.openpty()
    try:
        os.write(controller, f"{answer}\n".encode())
        arguments = [*SPLICE, *command.split()]
        return subprocess.run(arguments, env=server.environment, stdin=terminal, capture_output=True, text=True)
    finally:
        os.close(controller)
        os.close(terminal)


def assert_asks_before_erase(server, command):
    result = run_on_terminal(server, command, "n")
    assert result.returncode == 1 and DRIVE_NAME in result.stderr and "Erase?" in result.stderr, result.stderr


def test_commands_and_advice_name_the_drive_that_they_erase(deployment):
    server, fleet, admin, _ = deployment
    admin.create("vm", "plain", host="host-1")
    [binding] = admin.act("vm", "attach", profile="ssd").bindings
    fleet["host-1"].write(DRIVE, "thesis")
    for refused_call in (
        lambda: admin.act("vm", "move"),
        lambda: admin.create("vm", "plain"),
        lambda: server.admin.retire_host("host-1"),
        lambda: server.admin.delete_profile("ssd"),
    ):
        with pytest.raises(Conflict, match=f"erases the NVMe drive {DRIVE_NAME}"):
            refused_call()
    with pytest.raises(NoFit, match=f"erases the NVMe data on {DRIVE_NAME}"):
        server.admin.create_request("ssd", "host-1")
    reply = server.http("DELETE", f"/accelerator/v2/accelerator_requests/{binding.arq}")
    assert f"erases the NVMe drive {DRIVE_NAME}" in reply.body["error_message"]
    for command in ("instance detach vm --profile ssd", "instance delete vm", f"device clean {DRIVE_NAME}"):
        assert_asks_before_erase(server, command)
    with pytest.raises(Conflict, match=f"{DRIVE_NAME} has nothing to clean"):
        server.admin.clean_device(server.admin.device(DRIVE_NAME).uuid)
    assert server.admin.instance("vm").bindings == (binding,) and "thesis" in fleet["host-1"].read(DRIVE)

    result = run_on_terminal(server, "instance detach vm --profile ssd --yes", "n")
    assert result.returncode == 0 and DRIVE_NAME in result.stderr
    wait_until(lambda: server.all_free(2))
    request = server.admin.wait(server.admin.create_request("ssd", "host-1"))
    assert_asks_before_erase(server, f"request delete {request.uuid}")
    assert run_on_terminal(server, f"request delete {request.uuid}", "y").returncode == 0


def test_only_the_end_of_a_resize_that_releases_a_drive_asks(deployment):
    server, _, admin, _ = deployment
    admin.create("vm", "plain", host="host-1")
    assert admin.act("vm", "resize", flavor="drive").erases == {"delete": (DRIVE_NAME,), "revert": (DRIVE_NAME,)}
    assert_asks_before_erase(server, "instance revert vm")
    admin.act("vm", "confirm")
    assert admin.act("vm", "resize", flavor="plain").erases == {"delete": (DRIVE_NAME,), "confirm": (DRIVE_NAME,)}
    assert_asks_before_erase(server, "instance confirm vm")
    command = [*SPLICE, "instance", "confirm", "vm"]
    script = subprocess.run(command, env=server.environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert script.returncode == 0 and DRIVE_NAME in script.stderr


@pytest.mark.parametrize(
    ("xml", "other_host", "expected"),
    [
        (XML.format(disk("/srv/a.img")), "host-2", "writes the disk /srv/a.img"),
        (XML.format(disk("/var/a.img")), "host-1", "writes the disk /var/a.img"),
        (XML.format("<disk><source protocol='rbd' name='vms/a'/></disk>"), "host-2", "writes the disk rbd:vms/a"),
        (BARE.replace("</os>", "<nvram>/srv/a.fd</nvram></os>"), "host-2", "writes the NVRAM /srv/a.fd"),
        (XML.format(INTERFACE), "host-2", f"has the MAC address {MAC}"),
    ],
    ids=["shared file", "local file", "network disk", "NVRAM", "MAC address"],
)
def test_a_second_instance_with_the_same_resource_is_refused(deployment, xml, other_host, expected):
    deployment.admin.create("first", "plain", xml, host="host-1")
    with pytest.raises(Conflict, match=f"instance first {expected}"):
        deployment.admin.create("second", "plain", xml, host=other_host)
    deployment.admin.delete("first")
    deployment.admin.create("second", "plain", xml, host=other_host)


def test_local_read_only_and_shareable_disks_do_not_conflict(deployment):
    server, _, admin, _ = deployment
    for host in ("host-1", "host-2"):
        admin.create(f"on-{host}", "plain", XML.format(disk("/var/a.img")), host=host, start=True)
    cdrom = "<disk type='file' device='cdrom'><source file='/srv/seed.iso'/></disk>"
    shareable = disk("/srv/cluster.img").replace("</disk>", "<shareable/></disk>")
    xml = XML.format(cdrom + shareable + disk("/srv/{name}.img"))
    for instance in server.admin.create_instances("vm", "plain", xml, count=2, start=True):
        assert server.admin.finish(instance).state == "running"
    with pytest.raises(Conflict, match=r"/srv/cluster\.img"):
        admin.create("exclusive", "plain", XML.format(disk("/srv/cluster.img")))
    with pytest.raises(Invalid, match=r"every guest would write to /srv/b\.img"):
        server.admin.create_instances("batch", "plain", XML.format(disk("/srv/b.img")), count=2)


def test_of_two_simultaneous_creates_on_one_shared_disk_one_fails(deployment):
    server, fleet, _, _ = deployment
    xml = XML.format(disk("/srv/a.img"))
    with fleet["host-1"].changing(), fleet["host-2"].changing():  # neither host can say yet that /srv is shared
        created = [server.admin.create_instances(host.name, "plain", xml, host.name, start=True)[0] for host in fleet]
    assert sorted(server.admin.finish(instance).state for instance in created) == ["failed", "running"]
    assert sum(len(host.domains) for host in fleet) == 1


def test_nvram_is_deleted_only_with_the_last_instance_that_has_it(deployment, monkeypatch):
    server, fleet, admin, _ = deployment
    undefine, deletions = SimulatedLibvirt.undefine, []

    def record_undefine(libvirt, name, delete_firmware_state=False):
        deletions.append(delete_firmware_state)
        undefine(libvirt, name, delete_firmware_state)

    monkeypatch.setattr(SimulatedLibvirt, "undefine", record_undefine)
    host, nvram = fleet["host-1"], "<nvram>/srv/a.fd</nvram></os>"
    admin.create("first", "plain", BARE.replace("</os>", nvram))
    admin.create("edited", "plain", host=host.name)
    with host.changing():
        host.libvirt().define(host.domains["edited"].config.replace("</os>", nvram))
    assert [finding.kind for finding in wait_until(server.admin.audit)] == ["duplicate_nvram"] * 2
    admin.delete("edited")
    admin.delete("first")
    assert deletions == [False, True]


def test_ports_and_domains_do_not_share_a_mac_address(deployment):
    server, _, admin, _ = deployment
    server.admin.create_port("vf", "eth", MAC)
    with pytest.raises(Conflict, match=f"port eth has the MAC address {MAC}"):
        admin.create("vm", "plain", XML.format(INTERFACE))
    admin.create("first", "plain", ports=["eth"], start=True)
    admin.act("first", "detach", port="eth")
    admin.create("second", "plain", ports=["eth"], start=True)
    admin.delete("second")
    server.admin.delete_port("eth")
    admin.create("vm", "plain", XML.format(INTERFACE))
    with pytest.raises(Conflict, match=f"instance vm has {MAC}"):
        server.admin.create_port("vf", "eth", MAC)


def test_adopted_and_edited_domains_do_not_write_another_instances_disk(deployment):
    server, fleet, admin, member = deployment
    host, shared_disk = fleet["host-2"], disk("/srv/a.img")
    admin.create("first", "plain", XML.format(shared_disk), host="host-1", start=True)
    with host.changing():
        host.libvirt().define(XML.format(shared_disk).replace("<os>", "<name>old</name><os>"))
    adoption = server.admin.finish(server.admin.create_instances("old", "plain", host="host-2")[0])
    assert adoption.state == "failed" and "instance first writes the disk /srv/a.img" in adoption.failure
    with host.changing():
        host.libvirt().undefine("old")

    admin.create("edited", "plain", host="host-2", project="bio")
    with host.changing():
        host.libvirt().define(host.domains["edited"].config.replace("</devices>", f"{shared_disk}</devices>"))
    assert [finding.kind for finding in wait_until(server.admin.audit)] == ["duplicate_disk"] * 2
    with pytest.raises(Conflict, match="an instance of another project writes the disk"):
        member.act("edited", "start")
    admin.act("first", "stop")
    member.act("edited", "start")
    with pytest.raises(Conflict, match="instance edited writes the disk"):
        admin.act("first", "start")


def test_a_member_gets_a_vf_only_through_a_port(deployment):
    server, _, admin, member = deployment
    admin.flavor("vf", resources__CUSTOM_NIC=1)
    admin.flavor("vf-large", 8, resources__CUSTOM_NIC=1)
    admin.flavor("vf-by-profile", accel__device_profile="vf")
    created = admin.create("vm", "plain", project="bio")
    for action, change in [
        ("attach", {"profile": "vf"}),
        *(("resize", {"flavor": f}) for f in ("vf", "vf-by-profile")),
    ]:
        with pytest.raises(Forbidden, match="CUSTOM_NIC without a port"):
            member.act("vm", action, **change)
    assert server.admin.instance("vm") == created and server.all_free(2)
    server.admin.create_port("vf", "tenant", vlan=42, project="bio")
    member.act("vm", "attach", port="tenant")
    member.act("vm", "attach", profile="gpu")
    admin.act("vm", "resize", flavor="vf")
    for action, change in [("confirm", {}), ("resize", {"flavor": "vf-large"}), ("confirm", {}), ("move", {})]:
        assert len(member.act("vm", action, **change).bindings) == 3  # the VF that an admin allowed stays allowed


def swap_card(deployment, address):
    """Replace the card at `address` of host-1, and wait until the server knows both cards."""
    host = deployment.fleet["host-1"]
    host.stop()
    host.swap(address)
    host.reboot()
    wait_until(lambda: any(device.state == "missing" for device in deployment.server.admin.devices("host-1")))
    wait_until(lambda: all(instance.state == "stopped" for instance in deployment.server.admin.instances()))


def test_a_guest_that_fills_its_host_starts_after_one_gpu_is_replaced(deployment):
    server, fleet, admin, _ = deployment
    created = admin.create("vm", "whole-host", XML.format(disk("/var/a.img")), host="host-1", start=True)
    swap_card(deployment, GPU)
    started = admin.act("vm", "start")
    assert started.state == "running" and not started.failed_devices
    assert parts_in(fleet["host-1"].domains["vm"].live) == parts(created)
    assert len(set(started.bindings) & set(created.bindings)) == 1
    assert [device.state for device in server.admin.devices("host-1") if device.kind == "gpu"] == ["used"] * 2
    assert server.admin.audit() == []


def test_guests_that_shared_a_replaced_card_all_start(deployment):
    server, fleet, admin, _ = deployment
    for name in ("first", "second"):
        server.admin.create_port("vf", name)
        admin.create(name, "plain", host="host-1", ports=[name])
    swap_card(deployment, NIC)
    for name in ("first", "second"):
        server.admin.finish(server.admin.instance(name))
        assert len(parts(started := admin.act(name, "start"))) == 1
        assert parts_in(live := fleet["host-1"].domains[name].live) == parts(started)
        assert server.admin.port(name).mac in live


def test_a_failed_gpu_is_shown_and_exchanged_on_request(deployment):
    server, fleet, admin, _ = deployment
    [address] = parts(admin.create("vm", "gpu", host="host-1", start=True))
    fleet["host-1"].set(address, dead=True)
    wait_until(lambda: server.admin.instance("vm").failed_devices)
    assert f"host-1_{address}" in server.cli("instance", "show", "vm").stdout.partition("FAILED DEVICE")[2]
    with pytest.raises(Conflict, match="Stop it first"):
        admin.act("vm", "start", replace_devices=True)
    admin.act("vm", "stop")
    assert address not in parts(admin.act("vm", "resize", flavor="gpu"))
    admin.act("vm", "revert")
    wait_until(lambda: server.admin.host("host-1").free["PGPU"] == 1)
    started = admin.act("vm", "start", replace_devices=True)
    assert len(parts(started) - {address}) == 1 and parts_in(fleet["host-1"].domains["vm"].live) == parts(started)
    fleet["host-1"].set(address, dead=False)
    wait_until(lambda: server.admin.device(f"host-1_{address}").state in ("free", "quarantined"))
    if server.admin.device(f"host-1_{address}").state == "quarantined":
        server.admin.clean_device(f"host-1_{address}")


def test_a_guest_avoids_a_host_whose_free_cpus_are_not_whole_cores(deployment):
    server, _, admin, _ = deployment
    admin.flavor("one-cpu", 1, hw__cpu_policy="dedicated")
    admin.flavor("smt", 6, hw__cpu_policy="dedicated", hw__cpu_sockets=1, hw__cpu_cores=3, hw__cpu_threads=2)
    for name in "abc":
        admin.create(name, "one-cpu", host="host-1")
    admin.delete("b")  # six CPUs are free on host-1, on only two whole cores
    admin.create("d", "one-cpu", host="host-2")
    with pytest.raises(NoFit, match="not on whole cores of 2 threads"):
        admin.create("vm", "smt", host="host-1")
    explanation = server.http("GET", "/v1/explain/flavors/smt").body
    assert (explanation["fitting"], explanation["example"]) == (1, "host-2")
    explanation = server.http("GET", "/v1/explain/flavors/smt?host=host-1").body
    assert not explanation["fitting"] and "not on whole cores of 2 threads" in explanation["text"]
    created = admin.create("vm", "smt")
    assert (created.host, created.pins) == ("host-2", ("10", "11", "12", "13", "14", "15"))


@pytest.mark.skipif(DATABASES in os.environ, reason="edits the server's SQLite file")
def test_state_of_an_older_release_gets_deadlines_and_loses_its_leaks(deployment):
    server, fleet, admin, _ = deployment
    server.admin.set_quota("bio", {"PGPU": 1})
    admin.create("overdue", "gpu", host="host-1", project="bio")
    moved = admin.act("overdue", "move")
    assert moved.confirm_at > moved.created_at
    [finding] = server.admin.audit()
    assert finding.kind == "unconfirmed_instance" and "holds 2 PGPU with it, and has a quota of 1" in finding.detail
    admin.create("with-drive", "drive", host="host-1")
    admin.act("with-drive", "resize", flavor="plain")
    admin.create("old", "plain", XML.format(disk("/srv/a.img")), host="host-1")
    admin.act("old", "resize", flavor="plain")

    def write_old_state(tx):
        for name in ("overdue", "with-drive"):
            tx.instances.put(replace(tx.instance_named(name), confirm_at=1.0))
        old = tx.instances.put(replace(tx.instance_named("old"), confirm_at=None, resources=()))
        for flavor in ("gpu", "plain"):  # an attempt that was not rolled back, with and without ARQs
            seats.take(tx, old, new_uuid(), tx.flavor(flavor), [], Scope(only=tx.host("host-1")))

    server.stop()
    with closing(Database(f"sqlite:///{server.state / 'splice.db'}")) as database:
        state = GuestState(Store(database), time.time, False, False)
        asyncio.run(state.store.write(write_old_state, state))
    server.start()
    for host in fleet:
        host.stop()
        host.start()
    wait_until(lambda: not server.admin.instance("overdue").unconfirmed and server.admin.instance("old").confirm_at)
    wait_until(lambda: server.admin.host("host-1").free["PGPU"] == 2)
    [finding] = server.admin.audit()
    assert f"not confirmed automatically, because that would erase {DRIVE_NAME}" in finding.detail
    assert server.admin.instance("old").unconfirmed and server.admin.instance("with-drive").confirm_at is None
    wait_until(lambda: server.admin.instance("old").state == "stopped")
    second = server.http(
        "POST", "/v1/instances", {"name": "b", "flavor": "plain", "xml": XML.format(disk("/srv/a.img"))}
    )
    assert "instance old writes the disk" in second.body["message"]


def test_a_resize_that_falls_back_to_another_host_leaves_nothing_on_the_first(deployment, tmp_path):
    server, _, admin, _ = deployment
    with ExitStack() as stack:
        for name, boards in (("mixed", ["A40-48Q", "A16-16Q"]), ("uniform", ["A40-48Q", "A40-48Q"])):
            cards = "".join(VGPU_CARD.format(41 + index, board[:3], board) for index, board in enumerate(boards))
            (tmp_path / "host.toml").write_text(f"[libvirt]\n[[node]]\ncpus = 16\nmemory_mb = 65536\n{cards}")
            stack.callback(server.admin.retire_host, name, force=True)
            stack.enter_context(Fleet(server.url, server.token, tmp_path, tmp_path / "host.toml", [name]))
        wait_until(lambda: server.all_free(4) and all(host.room for host in server.admin.hosts()))
        expected = server.admin.host("mixed").room
        admin.flavor("one-vgpu", resources__VGPU=1)
        admin.flavor("two-vgpus", resources__VGPU=2)
        admin.create("vm", "one-vgpu", host="mixed")
        room = server.admin.host("mixed").room
        # The second vGPU of the first host is claimed, and only then found incompatible with the one that is kept.
        server.admin.act("vm", "resize", flavor="two-vgpus")
        assert server.admin.host("mixed").room == room and server.admin.host("mixed").free["VGPU"] == 1
        assert server.admin.finish(server.admin.instance("vm")).host == "uniform"
        admin.act("vm", "confirm")
        assert server.admin.host("mixed").room == expected
