"""Enrolling and cleaning NVMe drives, on the simulator. tests/kernel/nvme.py has what QEMU's drive can show."""

import struct
from copy import copy

import msgspec
import pytest
from msgspec.structs import replace

from splice.agent import work
from splice.agent.drive_record import Namespace as NamespaceRecord
from splice.agent.drivers import nvme, nvme_structures, vfio
from splice.agent.machine import BLOCK, Fault
from splice.agent.state import Note
from splice.sim.drive import BLOCKS, Namespace
from splice.sim.spec import Spec
from tests.agent.bench import SimulatedBench
from tests.agent.test_contract import Card
from tests.agent.test_faults import build  # noqa: F401

ADDRESS = "0000:41:00.0"
CAPACITY = BLOCKS * BLOCK
UNSAMPLED_BLOCK = 1000
SECRET = b"the last tenant's data"
ERASE_METHODS = pytest.mark.parametrize("erase", [["crypto-sanitize"], ["crypto-format"], ["format"], []], ids=str)


def create_drive(selector=None, **fields):
    """Return a selected card and its simulated drive."""
    cards = [{"address": ADDRESS, "id": "144d:a826", "kind": "nvme"} | fields]
    bench = SimulatedBench(msgspec.convert({"card": cards, "device": [{"address": ADDRESS}]}, Spec))
    return Card(bench, address=ADDRESS, **selector or {}), bench.kernel.functions[ADDRESS].drive


def bind_drive(card):
    """Run the first cleaning, prepare the unit for a tenant, and return the task that cleans it afterwards."""
    work.clean(card.settled().driver, card.task())
    task = card.task()
    work.prepare(card.driver, task)
    return replace(task, goal="clean")


def retry_cleaning(card, task):
    """Run what `splice device clean` requests: the same unit, in a later attempt."""
    work.clean(card.driver, replace(task, attempt=task.attempt + 2))


def get_confirmation_reason(card):
    return card.driver.describe(())[0].confirm


def get_layout(drive):
    return [(set(drive.attached[nsid]), copy(drive.layout[nsid])) for nsid in sorted(drive.attached)]


def get_all_data(drive):
    return [*drive.unallocated_data, *(data for blocks in drive.blocks.values() for data in blocks.values())]


def split_drive(drive, *sizes):
    """Replace the namespace with attached ones of these sizes in bytes."""
    drive.delete_namespace(1)
    for size in sizes:
        drive.attached[drive.create_namespace(Namespace(size))] = {0}


# First enrolment.


@ERASE_METHODS
def test_new_drive_is_erased_without_confirmation(erase):
    assert get_confirmation_reason(create_drive(erase=erase)[0]) is None


@ERASE_METHODS
@pytest.mark.parametrize("block", [UNSAMPLED_BLOCK, BLOCKS - 257])
def test_data_between_the_samples_needs_confirmation(erase, block):
    card, drive = create_drive(erase=erase)
    drive.blocks[1][block] = SECRET
    assert "may hold data" in get_confirmation_reason(card)


def test_counters_that_report_no_writes_do_not_prove_a_drive_blank():
    card, drive = create_drive(erase=["format"])
    drive.blocks[1][UNSAMPLED_BLOCK], drive.write_count = SECRET, 0
    assert "may hold data" in get_confirmation_reason(card)


def test_global_data_erased_is_not_trusted_against_a_partition_table():
    card, drive = create_drive(data="a partition table")
    drive.is_global_data_erased = True
    assert "may hold data" in get_confirmation_reason(card)


def test_detached_namespace_needs_confirmation():
    card, drive = create_drive(erase=["format"])
    split_drive(drive, CAPACITY // 2, CAPACITY // 2)
    drive.attached[2] = set()
    assert "may hold data" in get_confirmation_reason(card)


@pytest.mark.parametrize("has_data", [False, True])
def test_large_drive_is_not_reported_until_it_has_been_read(monkeypatch, has_data):
    monkeypatch.setattr(nvme, "_MAX_INLINE_READ_BYTES", CAPACITY - 1)
    card, drive = create_drive(erase=["format"])
    if has_data:
        drive.blocks[1][UNSAMPLED_BLOCK] = SECRET
    with pytest.raises(Fault, match="being read"):
        get_confirmation_reason(card)
    assert not card.driver.settled(())
    assert bool(get_confirmation_reason(card.settled())) == has_data


def test_large_drive_that_reports_global_data_erased_is_not_read(monkeypatch):
    monkeypatch.setattr(nvme, "_MAX_INLINE_READ_BYTES", 0)
    assert get_confirmation_reason(create_drive()[0]) is None


def test_write_after_the_proof_stops_the_first_erase():
    card, drive = create_drive()
    task = card.task()
    drive.blocks[1][UNSAMPLED_BLOCK] = SECRET
    with pytest.raises(Fault, match="written to after it was found blank"):
        work.clean(card.driver, task)
    assert get_all_data(drive) == [SECRET] and card.driver.note.strayed


def test_host_write_between_the_samples_of_a_free_drive_is_detected():
    card, drive = create_drive({"keep_ready": False})
    work.clean(card.driver, card.task())
    drive.blocks[1][UNSAMPLED_BLOCK] = SECRET
    with pytest.raises(Fault, match="written to since it was erased"):
        work.prepare(card.driver, card.task())


# Namespaces.


def hide_data_in_deleted_namespace(drive):
    split_drive(drive, CAPACITY // 2, CAPACITY // 2)
    drive.blocks[2][UNSAMPLED_BLOCK] = SECRET
    drive.delete_namespace(2)


def hide_data_in_detached_namespace(drive):
    split_drive(drive, CAPACITY // 2, CAPACITY // 2)
    drive.blocks[2][UNSAMPLED_BLOCK], drive.attached[2] = SECRET, set()


def delete_every_namespace(drive):
    drive.delete_namespace(1)


def detach_only_namespace(drive):
    drive.attached[1] = set()


def change_block_size(drive):
    drive.layout[1].flbas = 1


def choose_format_that_linux_cannot_use(drive):
    drive.layout[1].flbas, drive.layout[1].dps = 16 | 2, 1


def set_write_protection(drive):
    drive.layout[1].write_protection = 1


@ERASE_METHODS
@pytest.mark.parametrize(
    "tenant_action",
    [
        hide_data_in_deleted_namespace,
        hide_data_in_detached_namespace,
        delete_every_namespace,
        detach_only_namespace,
        change_block_size,
        choose_format_that_linux_cannot_use,
        set_write_protection,
    ],
)
def test_layout_is_restored_and_the_whole_capacity_is_erased(erase, tenant_action):
    card, drive = create_drive(erase=erase)
    expected_layout, task = get_layout(drive), bind_drive(card)
    drive.blocks[1][UNSAMPLED_BLOCK] = SECRET
    tenant_action(drive)
    work.clean(card.driver, task)
    assert (get_layout(drive), get_all_data(drive)) == (expected_layout, [])


@ERASE_METHODS
def test_capacity_that_the_operator_left_unallocated_is_erased(erase):
    card, drive = create_drive(erase=erase)
    split_drive(drive, CAPACITY // 4, CAPACITY // 2)
    expected_layout, task = get_layout(drive), bind_drive(card)
    drive.unallocated_data.append(SECRET)  # from a namespace that the tenant created and deleted
    work.clean(card.driver, task)
    assert (get_layout(drive), get_all_data(drive)) == (expected_layout, [])


def test_cleaning_that_fails_between_two_layouts_still_restores_the_baseline():
    card, drive = create_drive(erase=["format"])
    split_drive(drive, CAPACITY // 2)
    expected_layout, task = get_layout(drive), bind_drive(card)
    drive.erase_fails = True
    with pytest.raises(Fault, match="Internal Error"):
        work.clean(card.driver, task)
    assert get_layout(drive) != expected_layout
    drive.erase_fails = False
    card.notes[ADDRESS] = msgspec.json.decode(msgspec.json.encode(card.notes[ADDRESS]), type=Note)
    work.clean(card.driver, task)
    assert get_layout(drive) == expected_layout


def test_format_is_restored_without_namespace_management():
    card, drive = create_drive(erase=["format"])
    drive.has_namespace_management = False
    expected_layout, task = get_layout(drive), bind_drive(card)
    choose_format_that_linux_cannot_use(drive)
    work.clean(card.driver, task)
    assert get_layout(drive) == expected_layout


def test_namespace_on_the_tenants_own_vf_is_erased_but_not_one_on_another_port():
    card, drive = create_drive(erase=["format"], max_vfs=1)
    drive.delete_namespace(2)
    expected_layout, task = get_layout(drive), bind_drive(card)
    nsid = drive.create_namespace(Namespace())
    drive.blocks[nsid][UNSAMPLED_BLOCK], drive.attached[nsid] = SECRET, {65}
    with pytest.raises(Fault, match="attached to controller 65"):
        work.clean(card.driver, task)
    assert get_all_data(drive) == [SECRET]
    drive.attached[nsid] = {1}
    work.clean(card.driver, task)
    assert (get_layout(drive), get_all_data(drive)) == (expected_layout, [])


def test_permanent_write_protection_fails_the_cleaning():
    card, drive = create_drive()
    task = bind_drive(card)
    drive.layout[1].write_protection = 3
    with pytest.raises(Fault, match="write protection of namespace 1"):
        work.clean(card.driver, task)


def test_sanitize_that_the_tenant_left_in_media_verification_is_ended():
    card, drive = create_drive()
    task = bind_drive(card)
    drive.is_verifying_media = True
    work.clean(card.driver, task)
    assert drive.erasures == ["crypto-sanitize"] * 2


def test_vf_is_zeroed_if_a_format_would_affect_every_namespace():
    card, drive = create_drive({"vfs": 2}, erase=["format"], max_vfs=2, data="the host's")
    drive.format_affects_all_namespaces = True
    work.clean(card.settled().driver, card.task())
    assert (drive.erasures, get_all_data(drive)) == (["zeroes"], [b"the host's"])


def test_vf_gets_its_format_back():
    card, drive = create_drive({"vfs": 1}, max_vfs=1)
    task = bind_drive(card)
    drive.layout[2].flbas = 1
    work.clean(card.driver, task)
    assert drive.layout[2].flbas == 0


def test_vf_with_another_namespace_is_not_erased():
    card, drive = create_drive({"vfs": 1}, max_vfs=2)
    task = bind_drive(card)
    drive.attached[2], drive.attached[3], drive.blocks[3][0] = set(), {1}, SECRET
    with pytest.raises(Fault, match=r"namespaces are \[3: .*, not \[2: "):
        work.clean(card.driver, task)
    assert get_all_data(drive) == [SECRET]


# Firmware and capacity.


@pytest.mark.parametrize("selector", [{}, {"vfs": 1}], ids=str)
@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("firmware_revision", "6.6", "firmware is '6.6', not '1.0'"),
        ("firmware_slots", ["1.0", "6.6"], "slot 2 holds '6.6', not '0.9'"),
        ("next_firmware_slot", 2, "next reset activates firmware '0.9', not '1.0'"),
        ("capacity_bytes", 3 * CAPACITY, f"capacity is {3 * CAPACITY} bytes"),
    ],
)
def test_changed_drive_fails_cleaning_until_the_operator_accepts_it(selector, attribute, value, message):
    card, drive = create_drive(selector, max_vfs=len(selector))
    drive.firmware_slots = ["1.0", "0.9"]
    task = bind_drive(card)
    setattr(drive, attribute, value)
    for _ in range(2):  # an agent that restarts repeats the attempt, which is no confirmation
        with pytest.raises(Fault, match=message):
            work.clean(card.driver, task)
    retry_cleaning(card, task)
    work.clean(card.driver, card.task())
    assert len(drive.erasures) == 3


def test_confirmation_accepts_only_the_change_that_was_reported():
    card, drive = create_drive()
    task = bind_drive(card)
    drive.firmware_revision = "6.6"
    with pytest.raises(Fault, match=r"'6\.6'"):
        work.clean(card.driver, task)
    drive.firmware_revision = "7.7"
    with pytest.raises(Fault, match=r"'7\.7'"):
        retry_cleaning(card, task)


def test_smaller_namespace_is_reported_without_namespace_management():
    card, drive = create_drive(erase=["format"])
    drive.has_namespace_management = False
    task = bind_drive(card)
    drive.layout[1].size_bytes //= 2
    with pytest.raises(Fault, match=r"65536 blocks of 512 bytes\], not \[1: 131072"):
        work.clean(card.driver, task)


def test_changes_to_a_free_drive_become_its_baseline():
    card, drive = create_drive({"keep_ready": False})
    work.clean(card.driver, card.task())
    drive.firmware_revision, drive.layout[1].flbas = "2.0", 1
    task = card.task()
    work.prepare(card.driver, task)
    work.clean(card.driver, task)
    assert drive.layout[1].flbas == 1


def test_free_drive_of_an_earlier_agent_gets_a_baseline_before_its_next_tenant():
    card, drive = create_drive()
    work.clean(card.driver, card.task())
    card.notes[ADDRESS].drive = None
    card.driver.settle(())
    assert card.shapes()["CUSTOM_SSD"].handles == () and not card.driver.settled(())
    assert vfio.is_bound(card.settled().machine, ADDRESS)
    drive.firmware_revision = "6.6"
    with pytest.raises(Fault, match=r"firmware is '6\.6'"):
        work.clean(card.driver, card.task())


# Reporting.


@pytest.mark.parametrize(
    ("erase", "method", "clears"),
    [
        (["block-sanitize"], "NVMe sanitize (block erase)", "whole capacity, its spare blocks, caches"),
        (["crypto-format"], "NVMe format (cryptographic erase)", "but not the controller's memory buffers"),
        ([], "zeroes written to every block", "but not old copies in spare blocks"),
    ],
)
def test_last_cleaning_names_the_method_until_one_fails(erase, method, clears):
    card, drive = create_drive(erase=erase)
    task = bind_drive(card)
    report = card.driver.note.last_cleaning
    assert report.method == method and clears in report.clears
    drive.erase_lies = True
    with pytest.raises(Fault, match="still holds its data"):
        work.clean(card.driver, task)
    assert card.driver.note.last_cleaning is None


def test_drive_without_power_backup_is_withheld():
    card, drive = create_drive()
    drive.critical_warning = 16
    with pytest.raises(Fault, match="power backup"):
        work.clean(card.driver, card.task())


def test_vf_beyond_the_first_page_of_secondary_controllers_is_cleaned():
    card, drive = create_drive({"vfs": 128}, max_vfs=128)
    card.driver.set_vfs(128)
    work.clean(card.driver, card.task(index=127))
    assert drive.online == {128}


def test_namespace_fields_have_the_offsets_of_the_specification():
    page = bytearray(4096)
    struct.pack_into("<QQ", page, 0, 1000, 900)
    page[26], page[29], page[30], page[128 + 4 * 17 + 2] = 0b0011_0001, 9, 1, 12  # LBA format 17, extended metadata
    namespace = nvme_structures.decode_namespace(7, bytes(page))
    assert namespace == NamespaceRecord(7, 1000, 900, flbas=0b0011_0001, dps=9, nmic=1, block_size=4096)
    assert nvme_structures.encode_namespace(namespace) == page[:128].ljust(4096, b"\0")


def test_drive_with_other_firmware_is_quarantined_until_device_clean(site, build):  # noqa: F811
    host = build({"id": "144d:a826", "kind": "nvme"})
    request, handle = site.take("CUSTOM_SSD")
    host.write(handle, "data")
    host.set(ADDRESS, firmware_revision="6.6")
    site.release(request)
    device = site.until(ADDRESS, "quarantined")
    assert "its firmware is '6.6', not '1.0'" in device.units[0].detail
    site.admin.clean_device(device.name)
    device = site.until(ADDRESS, lambda device: device.state == "free" and device.last_cleaning)
    assert (device.last_cleaning.method, host.read(ADDRESS)) == ("NVMe sanitize (crypto erase)", "")
