"""A card is identified by its serial, and a host's credential belongs to one running agent."""

import re
import shutil

import pytest

from splice.model.errors import Conflict
from tests.harness import until
from tests.instances.guests import Guests, parts_in
from tests.recovery.cards import DRIVE, FIRST, GPU, NIC, SECOND

NEW_FIRST = "0001:61:00.0"


def reboot_with_addresses(host, new_addresses):
    """Move each card to the address that `new_addresses` maps it to. It keeps its serial and its data."""
    host.stop()
    functions = {address: host.function(address) for address in new_addresses}
    for address in new_addresses:
        host.unplug(address)
    for address, function in functions.items():
        host.plug(function.card, address=new_addresses[address], serial=function.serial)
        host.function(new_addresses[address]).drive = function.drive
    host.reboot()


def test_bound_cards_keep_their_holders_at_new_addresses(deployment):
    admin = deployment.admin
    cases = {"PGPU": (GPU, {}), "CUSTOM_SSD": (DRIVE, {}), "CUSTOM_NIC": (NIC, {"vfs": 1})}
    for resource_class, (card, selector) in cases.items():
        host = deployment.start_host(card["kind"], {FIRST: card}, selector=selector)
        request = deployment.bind_request(resource_class, host.name)
        device = admin.device(f"{host.name}_{FIRST}")
        host.write(FIRST, "data")
        reboot_with_addresses(host, {FIRST: NEW_FIRST})

        assert [(each.uuid, each.address) for each in admin.devices(host.name)] == [(device.uuid, NEW_FIRST)]
        deployment.assert_not_offered(resource_class, host.name)
        with pytest.raises(Conflict, match="nothing to clean"):
            admin.clean_device(device.uuid)
        moved_request = admin.request(request.uuid)
        assert moved_request.state == "bound"
        assert FIRST in moved_request.detail
        handle = moved_request.bindings[0].handle
        until(lambda host=host, handle=handle: host.kernel.functions.get(handle.address))
        until(lambda host=host, handle=handle: host.function(handle).on_vfio)
        assert handle.address.startswith("0001:61:")
        assert card is not DRIVE or host.read(handle) == "data"
        assert deployment.list_finding_kinds() == ["device_moved"]
        admin.delete_request(request.uuid)
        deployment.wait_for_state(f"{host.name}_{NEW_FIRST}", "free")
        assert host.read(handle) == ""


def test_instances_keep_their_own_drives_when_the_addresses_are_exchanged(deployment):
    host = deployment.start_host("h1", {FIRST: DRIVE, SECOND: DRIVE}, runs_instances=True)
    guests = Guests(deployment.admin)
    guests.flavor("disk", 1, 512, resources__CUSTOM_SSD=1)
    for name in ("a", "b"):
        host.write(guests.create(name, "disk").bindings[0].handle, f"files of {name}")
    reboot_with_addresses(host, {FIRST: SECOND, SECOND: FIRST})

    guests.act("a", "start", fails="domain b")
    for name in ("b", "a"):
        guests.act(name, "start")
        [address] = parts_in(host.libvirt().find(name).live)
        assert host.read(address) == f"files of {name}"
    providers = deployment.server.http("GET", "/placement/resource_providers").body["resource_providers"]
    provider_names = {provider["uuid"]: provider["name"] for provider in providers}
    assert all(provider_names[device.providers[0]] == device.name for device in deployment.admin.devices())


def test_instance_starts_at_the_address_of_another_instances_removed_card(deployment):
    host = deployment.start_host("h1", {FIRST: GPU, SECOND: GPU}, runs_instances=True)
    guests = Guests(deployment.admin)
    guests.flavor("gpu", 1, 512, resources__PGPU=1)
    holders = {guests.create(name, "gpu").bindings[0].handle.address: name for name in ("a", "b")}
    host.stop()
    host.unplug(FIRST)
    reboot_with_addresses(host, {SECOND: FIRST})

    guests.act(holders[SECOND], "start", fails=f"virsh edit {holders[FIRST]}")
    xml = host.libvirt().find(holders[FIRST]).config
    host.libvirt().define(re.sub(r"(?s)<hostdev.*?</hostdev>", "", xml))
    guests.act(holders[SECOND], "start")
    assert list(parts_in(host.libvirt().find(holders[SECOND]).live)) == [FIRST]


def test_an_instance_starts_only_once_its_moved_card_is_prepared(deployment):
    host = deployment.start_host("h1", {FIRST: GPU}, selector={"keep_ready": False}, runs_instances=True)
    guests = Guests(deployment.admin)
    guests.flavor("gpu", 1, 512, resources__PGPU=1)
    guests.create("a", "gpu")
    host.stop()
    function = host.function(FIRST)
    host.unplug(FIRST)
    host.plug(function.card, address=SECOND, serial=function.serial)
    host.set(SECOND, bind_seconds=1)
    host.reboot()

    guests.act("a", "start")
    assert list(parts_in(host.libvirt().find("a").live)) == [SECOND]


def test_bound_drive_is_neither_offered_nor_erased_under_a_new_host_name(deployment):
    admin = deployment.admin
    host = deployment.start_host("old", {FIRST: DRIVE, SECOND: GPU})
    request = deployment.bind_request("CUSTOM_SSD", "old")
    host.write(FIRST, "files")
    host.stop()
    shutil.rmtree(host.folder)
    host.rename("new")
    host.start()

    for resource_class in ("CUSTOM_SSD", "PGPU"):
        deployment.assert_not_offered(resource_class, "new")
    with pytest.raises(Conflict, match=f"old_{FIRST}, which is still allocated"):
        admin.clean_device(f"new_{FIRST}")
    assert deployment.list_finding_kinds() == ["duplicate_serial"] * 2
    admin.reset_host("old")  # which makes it silent at once
    deployment.bind_request("PGPU", "new")
    assert [device.address for device in admin.devices("old")] == [FIRST]
    admin.delete_request(request.uuid)
    deployment.wait_for_state(f"new_{FIRST}", "quarantined")
    assert host.read(FIRST) == "files"


def test_drive_whose_serial_was_unreadable_is_erased_only_if_no_other_host_has_it(deployment):
    admin = deployment.admin
    host = deployment.start_host("old", {FIRST: DRIVE, SECOND: DRIVE})
    for _ in range(2):
        host.write(deployment.bind_request("CUSTOM_SSD", "old").bindings[0].handle, "files")
    host.hold(FIRST, SECOND)
    host.stop()
    shutil.rmtree(host.folder)
    host.rename("new")
    host.kernel.machine_id = "another machine"  # so that only the serial can match
    host.start()  # VFIO has both drives
    host.let_go()

    admin.clean_device(f"new_{FIRST}")
    deployment.wait_for_detail(f"new_{FIRST}", "still allocated")
    assert host.read(FIRST) == "files"
    admin.retire_host("old", force=True)
    deployment.wait_for_state(f"new_{FIRST}", "quarantined")
    assert host.read(FIRST) == "files"
    admin.clean_device(f"new_{SECOND}")
    deployment.wait_for_state(f"new_{SECOND}", "free")
    assert host.read(SECOND) == ""


def test_card_without_a_serial_is_not_bound_twice_under_a_new_host_name(deployment, monkeypatch):
    monkeypatch.setattr("splice.agent.drivers.pcie_serial", lambda machine, card: None)
    host = deployment.start_host("old", {FIRST: GPU})
    request = deployment.bind_request("PGPU", "old")
    host.stop()
    shutil.rmtree(host.folder)
    host.rename("new")
    host.reboot()
    deployment.assert_not_offered("PGPU", "new")
    deployment.admin.delete_request(request.uuid)
    deployment.admin.retire_host("old")
    deployment.bind_request("PGPU", "new")


def test_card_that_is_moved_to_another_host_waits_for_its_holder(deployment):
    source = deployment.start_host("source", {FIRST: GPU})
    destination = deployment.start_host("destination", {FIRST: GPU})
    request = deployment.bind_request("PGPU", "source")
    function = source.function(FIRST)
    source.unplug(FIRST)
    destination.plug(function.card, address=SECOND, serial=function.serial)
    deployment.wait_for_detail(f"destination_{SECOND}", "still allocated")
    deployment.admin.delete_request(request.uuid)
    deployment.wait_for_state(f"destination_{SECOND}", "free")
    assert deployment.admin.devices("source") == []


def test_cards_with_one_serial_in_running_hosts_are_all_offered(deployment):
    card = GPU | {"serial": "00000000000000aa"}
    for name in ("h1", "h2", "h3"):
        deployment.start_host(name, {FIRST: card, SECOND: card})
        deployment.bind_request("PGPU", name)
    assert deployment.list_finding_kinds() == []


def test_failed_card_is_not_confused_with_another_that_has_its_serial(deployment):
    card = GPU | {"serial": "00000000000000aa"}
    host = deployment.start_host("h1", {FIRST: card, SECOND: card})
    request = deployment.bind_request("PGPU", "h1")
    handle = request.bindings[0].handle
    host.unplug(handle)
    deployment.wait_for_detail(f"h1_{handle.address}", "no longer reports")
    host.reboot()
    assert deployment.admin.request(request.uuid).bindings[0].handle == handle
    assert deployment.bind_request("PGPU", "h1").bindings[0].handle != handle


def test_clone_with_the_same_credential_cannot_act_for_the_host(deployment):
    admin = deployment.admin
    host = deployment.start_host("h1", {FIRST: GPU})
    request = deployment.bind_request("PGPU", "h1")
    host.hold(FIRST)
    admin.delete_request(request.uuid)
    deployment.wait_for_detail(f"h1_{FIRST}", "still holds it")
    clone = deployment.build_host("h1", {FIRST: GPU}, directory_name="clone")  # the same machine id
    shutil.copytree(host.folder, clone.folder, ignore=shutil.ignore_patterns("*.new"))
    with pytest.raises(Conflict, match="Another machine is enrolled as h1"):
        clone.start()
    assert admin.device(f"h1_{FIRST}").state == "cleaning"
    assert deployment.list_finding_kinds() == ["duplicate_agent"]

    host.stop()  # the clone has given up the credential, so it cannot take over now either
    clone.stop()
    with pytest.raises(Conflict, match="Another machine is enrolled as h1"):
        clone.start()
    host.reboot()
    assert admin.device(f"h1_{FIRST}").state == "cleaning"
