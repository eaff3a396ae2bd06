"""What the kernel does, and what every driver does on it.

`make test` runs this on the simulator and `make test-kernel` on Linux, so the simulator is known to tell the truth.
"""

import errno
import threading
from uuid import uuid4

import pytest

from splice.agent import work
from splice.agent.config import Config, Selector
from splice.agent.drivers import vfio
from splice.agent.machine import Fault, number, text
from splice.agent.scan import MDEV_PARENTS, PCI, Bus, Function, virtual_functions
from splice.agent.survey import survey
from splice.protocol import Task
from tests.agent.bench import (
    AUDIO,
    BEHIND_SWITCH,
    BOOT_DISPLAY,
    DISK,
    GPU,
    MARKER,
    NIC,
    PLAIN,
    SHARED_DISK,
    UPLINK,
    as_guest_sees,
    disk_of,
)

MBOCHS = {"parent": "mbochs", "mdev_types": ["mbochs-large", "mbochs-medium", "mbochs-small"]}


def refused(machine, path, value):
    with pytest.raises(OSError) as caught:
        machine.write(path, value)
    return errno.errorcode[caught.value.errno]


def vfs_of(machine, address):
    return virtual_functions(machine, Function(address))


class Card:
    """One selected card. Each use of `driver` is a fresh look, as in the agent's loop."""

    def __init__(self, bench, **selector):
        self.machine, self.config, self.notes = bench.machine, Config(selectors=(Selector(**selector),)), {}

    @property
    def driver(self):
        device, *_ = survey(self.machine, self.config, self.notes)[0].values()  # the rest are its companions
        return device.driver

    def settled(self):
        self.driver.settle(())
        assert self.driver.settled(())
        return self

    def shapes(self, *tasks):
        return {shape.resource_class: shape for shape in self.driver.describe(tasks)[0].shapes}

    def task(self, resource_class=None, index=0):
        shapes, driver = self.shapes(), self.driver
        shape, card = shapes[resource_class or next(iter(shapes))], driver.card
        where = (card.address, card.vendor_id, card.product_id, driver.note.serial, card.address)
        return Task(uuid4(), "prepare", 1, *where, shape.resource_class, shape.placements[index])


# The kernel.


def test_scan_finds_kinds_groups_and_topology(bench):
    bench.machine.write(f"{PCI}/{NIC}/sriov_numvfs", "2")
    bus = Bus(bench.machine)
    cards = {card.address: card for card in bus.cards()}
    assert [cards[each].kind for each in (PLAIN, DISK, GPU, NIC)] == [
        "other",
        "nvme",
        "other",
        "nic",
    ]  # GPU is emulated
    assert [cards[each].numa_node for each in (UPLINK, PLAIN, NIC)] == [None, 0, 1]
    assert (cards[PLAIN].root_port, cards[PLAIN].switch) == ("0000:40:00.0", None)
    assert (cards[BEHIND_SWITCH].root_port, cards[BEHIND_SWITCH].switch) == ("0000:80:02.0", "0000:83:00.0")
    assert [mate.address for mate in bus.mates(cards[GPU])] == [AUDIO]
    assert vfs_of(bench.machine, NIC) == ["0000:82:10.0", "0000:82:10.2"]
    assert bus.functions["0000:82:10.2"].parent == NIC and "0000:82:10.2" not in cards


def test_kernel_changes_the_number_of_vfs_only_through_zero(bench):
    machine, count = bench.machine, f"{PCI}/{NIC}/sriov_numvfs"
    assert refused(machine, count, "8") == "ERANGE"
    machine.write(count, "2")
    machine.write(count, "2")
    assert refused(machine, count, "3") == "EBUSY"
    machine.write(count, "0")
    vfio.bind(machine, NIC)
    assert refused(machine, count, "2") == "ENOENT"


def test_kernel_says_nothing_when_a_probe_fails(bench):
    bench.machine.write(f"{PCI}/{SHARED_DISK}/sriov_numvfs", "1")
    with pytest.raises(Fault, match="nvme driver did not take"):  # the VF is still offline
        vfio.move(bench.machine, vfs_of(bench.machine, SHARED_DISK)[0], "nvme")


def test_kernel_gives_a_group_to_one_guest_and_only_without_host_drivers(bench):
    vfio.bind(bench.machine, GPU)
    with pytest.raises(PermissionError), bench.guest(GPU):
        pass
    vfio.bind(bench.machine, AUDIO)
    with bench.guest(GPU), pytest.raises(OSError, match="busy"), bench.guest(AUDIO):
        pass


def test_kernel_blocks_an_unbind_until_the_guest_lets_go(bench):
    vfio.bind(bench.machine, PLAIN)
    unbinding = threading.Thread(target=bench.machine.write, args=("/sys/bus/pci/drivers/vfio-pci/unbind", PLAIN))
    with bench.guest(PLAIN):
        unbinding.start()
        unbinding.join(0.2)
        assert unbinding.is_alive()
    unbinding.join()
    assert not vfio.is_bound(bench.machine, PLAIN)


def test_kernel_cannot_reset_one_function_of_a_shared_bus(bench):
    assert refused(bench.machine, f"{PCI}/{GPU}/reset", "1") == "ENOTTY"
    bench.machine.write(f"{PCI}/{PLAIN}/reset", "1")


def test_kernel_lists_a_bus_reset_that_it_does_not_accept_for_a_function_with_a_sibling(bench):
    machine = bench.machine
    assert text(machine, f"{PCI}/{GPU}/reset_method") == "bus"
    assert refused(machine, f"{PCI}/{GPU}/reset_method", "bus") == "EINVAL"
    assert not machine.exists(f"{PCI}/{AUDIO}/reset")


def test_kernel_takes_every_mdev_type_from_one_pool(bench):
    machine, types = bench.machine, f"{MDEV_PARENTS}/mbochs/mdev_supported_types"
    first, create = str(uuid4()), f"{types}/mbochs-large/create"
    machine.write(create, first)
    assert [number(machine, f"{types}/{name}/available_instances") for name in MBOCHS["mdev_types"]] == [3, 12, 48]
    assert (refused(machine, create, first), refused(machine, create, "x" * 36)) == ("EEXIST", "EINVAL")
    for _ in range(3):
        machine.write(create, str(uuid4()))
    assert refused(machine, f"{types}/mbochs-small/create", str(uuid4())) == "ENOSPC"


# Every driver.


@pytest.mark.parametrize(
    "selector",
    [
        pytest.param({"address": PLAIN}, id="whole"),
        pytest.param({"address": GPU, "keep_ready": False}, id="group"),
        pytest.param({"address": NIC, "vfs": 2}, id="nic-vf"),
        pytest.param({"address": DISK}, id="nvme"),
        pytest.param({"address": SHARED_DISK, "vfs": 2}, id="nvme-vf"),
        pytest.param({"parent": "mtty", "mdev_types": "mtty-2"}, id="mdev"),
    ],
)
def test_a_unit_is_prepared_held_and_cleaned_and_each_step_can_be_repeated(bench, selector):
    card = Card(bench, **selector).settled()
    task = card.task()
    work.clean(card.driver, task)
    at_rest = card.shapes()
    handle = work.prepare(card.driver, task)
    assert work.prepare(card.driver, task) == handle == card.driver.handle(task)
    with bench.guest(str(handle.uuid or handle.address)):
        driver = card.driver
        assert "process" in driver.usage.guests.holder(driver.parts(task))
        assert driver.settled([task]) and not driver.refusal()
    driver = card.driver
    assert not driver.usage.guests.holder(driver.parts(task))
    work.clean(driver, task)
    assert card.shapes() == at_rest and card.driver.settled(())


@pytest.mark.parametrize(
    ("selector", "expected_method"),
    [
        pytest.param({"address": PLAIN}, "secondary bus reset", id="alone"),
        pytest.param({"address": GPU}, "secondary bus reset", id="group"),
        pytest.param({"address": NIC}, "function-level reset", id="nic"),
        pytest.param({"address": NIC, "vfs": 1}, "function-level reset", id="nic-vf"),
    ],
)
def test_cleaning_names_its_reset_method_and_restores_the_enabled_methods(bench, selector, expected_method):
    card = Card(bench, **selector).settled()
    task = card.task()
    path = f"{PCI}/{card.driver.parts(task)[0]}/reset_method"
    enabled_methods = text(bench.machine, path)
    work.clean(card.driver, task)
    assert card.driver.note.last_cleaning.method == expected_method
    assert text(bench.machine, path) == enabled_methods


def test_a_gpu_goes_with_its_audio_function_and_both_come_back(bench):
    card = Card(bench, address=GPU, keep_ready=False, resource_class="PGPU").settled()
    task = card.task("PGPU")
    assert card.shapes()["PGPU"].handles == ()
    assert work.prepare(card.driver, task).companions == (AUDIO,)
    assert vfio.driver_of(bench.machine, AUDIO) == "vfio-pci"
    work.clean(card.driver, task)
    assert vfio.driver_of(bench.machine, AUDIO) == "snd_hda_intel"


def test_half_of_a_group_is_refused_with_the_reason(bench):
    assert f"with {GPU}, which is not selected" in Card(bench, address=AUDIO).driver.refusal()


def test_the_pf_and_its_vfs_exclude_each_other(bench):
    card = Card(bench, address=NIC, vfs=2, pf_class="CUSTOM_PORT").settled()
    at_rest, whole = card.shapes(), card.task("CUSTOM_PORT")
    assert all(slots & whole.slots for slots in at_rest["CUSTOM_NIC"].placements)
    assert work.prepare(card.driver, whole).address == NIC
    assert vfs_of(bench.machine, NIC) == [] and card.driver.settled([whole])
    work.clean(card.driver, whole)
    assert card.shapes() == at_rest and all(at_rest["CUSTOM_NIC"].handles)


def test_a_vf_in_use_is_never_destroyed(bench):
    vf = Card(bench, address=NIC, vfs=2).settled().shapes()["CUSTOM_NIC"].handles[1].address
    more, whole = Card(bench, address=NIC, vfs=3), Card(bench, address=NIC)
    with bench.guest(vf):
        assert "not enabled" in more.settled().driver.describe(())[0].obstacles[0].reason
        with pytest.raises(Fault, match=f"holds the VF {vf}"):
            whole.driver.prepare(whole.task())
        assert len(vfs_of(bench.machine, NIC)) == 2
    assert len(more.settled().shapes()["CUSTOM_NIC"].handles) == len(vfs_of(bench.machine, NIC)) == 3


def test_mdev_placements_are_exactly_what_the_parent_can_hold(bench):
    card, made = Card(bench, **MBOCHS), []
    shapes = card.shapes()
    assert [len(shape.placements) for shape in shapes.values()] == [4, 16, 64]
    for size, index in (("LARGE", 0), ("LARGE", 1), ("LARGE", 2), ("MEDIUM", 12), ("MEDIUM", 13), ("SMALL", 56)):
        task = Task(
            uuid4(),
            "prepare",
            1,
            "mbochs",
            "",
            "",
            None,
            "mbochs",
            name := f"CUSTOM_MDEV_MBOCHS_{size}",
            shapes[name].placements[index],
        )
        work.prepare(card.driver, task)
        made.append(task)
    assert card.shapes(*made) == shapes
    fitting = [sum(not any(slots & t.slots for t in made) for slots in shape.placements) for shape in shapes.values()]
    types = f"{MDEV_PARENTS}/mbochs/mdev_supported_types"
    assert (
        fitting
        == [0, 1, 7]
        == [number(bench.machine, f"{types}/{n}/available_instances") for n in MBOCHS["mdev_types"]]
    )
    assert str(made[0].unit) in card.driver.describe(made[1:])[0].obstacles[0].reason


def test_erasing_one_nvme_vf_leaves_the_other_alone(bench):
    machine, card = bench.machine, Card(bench, address=SHARED_DISK, vfs=2).settled()
    vfs, found = vfs_of(machine, SHARED_DISK), []
    for vf in vfs:
        with as_guest_sees(machine, vf) as disk:
            machine.write_block(disk, 1000, MARKER)
    work.clean(card.driver, card.task(index=1))
    for vf in vfs:
        with as_guest_sees(machine, vf) as disk:
            found.append(machine.read_block(disk, 1000) == MARKER)
    assert found == [True, False]


def test_only_a_blank_drive_is_erased_without_asking(bench):
    card = Card(bench, address=DISK, keep_ready=False)
    work.clean(card.driver, card.task())
    assert Card(bench, address=DISK).driver.describe(())[0].confirm is None
    bench.machine.write_block(disk_of(bench.machine, DISK), 16, MARKER)
    unknown = Card(bench, address=DISK).settled()
    assert "may hold data" in unknown.driver.describe(())[0].confirm
    assert vfio.driver_of(bench.machine, DISK) == "nvme"


def test_another_drive_at_the_same_address_is_not_erased(bench):
    card = Card(bench, address=DISK)
    bench.machine.write_block(disk_of(bench.machine, DISK), 1000, MARKER)
    task = Task(uuid4(), "clean", 1, DISK, "1b36", "0010", "OTHER", DISK, "CUSTOM_SSD", 1)
    with pytest.raises(Fault, match="is now the drive PLAIN0"):
        work.clean(card.driver, task)
    assert bench.machine.read_block(disk_of(bench.machine, DISK), 1000) == MARKER


# What the host needs.


def assert_refused(bench, reason, **selector):
    card = Card(bench, **selector)
    address = card.driver.card.address
    before = vfio.driver_of(bench.machine, address)
    for action in (work.prepare, work.clean):
        with pytest.raises(Fault, match=reason):
            action(card.driver, card.task())
    assert vfio.driver_of(bench.machine, address) == before
    assert text(bench.machine, f"{PCI}/{address}/driver_override") == "(null)"


def test_the_boot_display_and_the_hosts_nic_are_refused(bench):
    assert_refused(bench, "boot display", address=BOOT_DISPLAY)
    assert_refused(bench, "carries the address 10.0.2.15", id="1af4:1000")


def test_a_mounted_disk_is_refused(bench):
    with bench.mounted(DISK):
        assert_refused(bench, "is mounted on /mnt", address=DISK)
    assert Card(bench, address=DISK).driver.refusal() is None


def test_a_device_that_nova_claims_is_refused(bench):
    with bench.nova('[pci]\ndevice_spec = {"address": "41:00.*"}\n[devices]\nenabled_mdev_types = mtty-1\n'):
        assert_refused(bench, "Nova claims 0000:41:00.0", address=PLAIN)
        assert "Nova claims mtty" in Card(bench, parent="mtty", mdev_types="mtty-2").driver.refusal()
        assert Card(bench, address=BEHIND_SWITCH).driver.refusal() is None
