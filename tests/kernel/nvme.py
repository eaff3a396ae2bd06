"""What QEMU's NVMe drives can show with the real nvme-cli. They cannot sanitize, or create and delete namespaces."""

import pytest
from msgspec.structs import replace

from splice.agent import work
from splice.agent.drivers import nvme_baseline, nvme_structures, vfio
from splice.agent.drivers.nvme_cli import Controller
from splice.agent.machine import BLOCK, Fault
from tests.agent.bench import DISK, MARKER, SHARED_DISK, disk_of
from tests.agent.test_contract import Card

UNSAMPLED_BLOCK = 1000


@pytest.fixture
def card(bench):
    """A drive that has just been erased, and is with the host's driver."""
    card = Card(bench, address=DISK, keep_ready=False)
    work.clean(card.driver, card.task())
    return card


def test_structures_agree_with_what_the_kernel_reads(bench):
    controller = Controller(bench.machine, DISK)
    ((namespace, disk),) = controller.wait_for_disks().items()
    assert namespace.size_bytes == controller.get_disk_size(disk) == 64 << 20
    firmware = controller.read_firmware()
    assert firmware.active == bench.machine.read(f"/sys/class/block/{disk}/device/firmware_rev").decode().strip()
    assert firmware.slots[0] and not any(firmware.slots[1:])
    assert {512, 4096} == set(nvme_structures.decode_plain_formats(controller.read_namespace_page(1)).values())


def test_data_between_the_samples_needs_confirmation(bench, card):
    assert Card(bench, address=DISK).driver.describe(())[0].confirm is None
    bench.machine.write_block(disk_of(bench.machine, DISK), UNSAMPLED_BLOCK, MARKER)
    assert "may hold data" in Card(bench, address=DISK).driver.describe(())[0].confirm
    with pytest.raises(Fault, match="written to since it was erased"):
        work.prepare(card.driver, card.task())


@pytest.mark.parametrize(
    ("flbas", "dps"), [(4, 0), (16 | 7, 0), (1, 1)], ids=["4096", "extended-metadata", "protected"]
)
def test_format_that_a_tenant_chose_is_undone(bench, card, flbas, dps):
    controller = Controller(bench.machine, DISK)
    (expected,) = controller.read_namespaces()
    controller.set_format(replace(expected, flbas=flbas, dps=dps))
    assert [(namespace.flbas, namespace.dps) for namespace in controller.read_namespaces()] == [(flbas, dps)]
    task = card.task()
    vfio.bind(bench.machine, DISK)
    work.clean(card.driver, task)
    assert list(Controller(bench.machine, DISK).wait_for_disks()) == [expected]


def test_detached_namespace_is_attached_again(bench):
    """The PF's own namespace is private, and those of the VFs are left alone."""
    controller = Controller(bench.machine, SHARED_DISK)
    bench.machine.write_block(disk_of(bench.machine, SHARED_DISK), UNSAMPLED_BLOCK, MARKER)
    configuration = nvme_baseline.read_configuration(controller, controller)
    controller.detach_namespace(1, controller.identity.controller_id)
    controller.rescan_namespaces()
    assert (controller.disks(), controller.list_allocated_ids()) == ({}, [1, 2, 3])
    controller.attach_namespace(1)
    controller.rescan_namespaces()
    assert nvme_baseline.read_configuration(controller, controller) == configuration
    blocks = bench.machine.read_block(disk_of(bench.machine, SHARED_DISK), UNSAMPLED_BLOCK - 1, 2)
    assert blocks == bytes(BLOCK) + MARKER
