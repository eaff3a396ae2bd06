"""What the rig has no hardware for, on the simulator alone."""

import msgspec
import pytest

from splice.agent import work
from splice.agent.drivers import vfio
from splice.agent.machine import Fault
from splice.sim.spec import Spec
from tests.agent.bench import SimulatedBench
from tests.agent.test_contract import Card

FIRST, SECOND = "0000:41:00.0", "0000:42:00.0"


def build(*cards, **selector):
    """The first card, selected, and its simulated function."""
    cards = [{"address": FIRST, "id": "10de:2330"} | card for card in cards]
    bench = SimulatedBench(msgspec.convert({"card": cards, "device": [{"address": FIRST}]}, Spec))
    return Card(bench, **{"address": FIRST} | selector), bench.kernel.functions[FIRST]


def drive(**fields):
    card, function = build({"kind": "nvme", "data": "secret"} | fields)
    return card, function.drive


@pytest.mark.parametrize(
    ("abilities", "chosen"),
    [
        (["format", "overwrite-sanitize", "block-sanitize", "crypto-sanitize"], "crypto-sanitize"),
        (["crypto-format", "overwrite-sanitize", "block-sanitize"], "block-sanitize"),
        (["crypto-format", "overwrite-sanitize"], "overwrite-sanitize"),
        (["format", "crypto-format"], "crypto-format"),
        (["format"], "format"),
        ([], "zeroes"),
    ],
)
def test_a_drive_gets_the_strongest_erase_that_it_has(abilities, chosen):
    card, disk = drive(erase=abilities, erase_seconds=0.03)
    work.clean(card.driver, card.task())
    assert (disk.erasures, disk.blocks[1]) == ([chosen], {})


@pytest.mark.parametrize("abilities", [["block-sanitize"], ["format"], []])
def test_a_drive_that_only_says_that_it_erased_is_caught(abilities):
    card, disk = drive(erase=abilities)
    disk.erase_lies = True
    with pytest.raises(Fault, match="still holds its data"):
        work.clean(card.driver, card.task())


def test_a_failed_sanitize_is_not_replaced_by_something_weaker_and_can_be_retried():
    card, disk = drive()
    task, disk.erase_fails = card.task(), True
    with pytest.raises(Fault, match="sanitizing failed"):
        work.clean(card.driver, task)
    disk.erase_fails = False
    work.clean(card.driver, task)
    assert (set(disk.erasures), disk.blocks[1]) == ({"crypto-sanitize"}, {})


def test_a_vf_is_never_erased_by_sanitizing_the_drive():
    card, function = build({"kind": "nvme", "max_vfs": 2, "data": "the host's"}, vfs=2)
    work.clean(card.settled().driver, card.task())
    assert function.drive.erasures == ["format"] and function.drive.blocks[1]


@pytest.mark.parametrize(
    ("attached", "message"),
    [
        ({1: {0}, 2: set()}, "Namespace 2 .* is detached"),
        ({1: {0, 9}}, "attached to controller 9"),
        ({}, "no namespace"),
    ],
)
def test_namespaces_that_an_erase_would_miss_or_harm_stop_it(attached, message):
    card, disk = drive(erase=["format"])
    disk.attached = attached
    with pytest.raises(Fault, match=message):
        work.clean(card.driver, card.task())
    assert disk.erasures == []


def test_a_worn_out_drive_is_erased_and_then_kept_back():
    card, disk = drive()
    disk.critical_warning = 4
    with pytest.raises(Fault, match="no longer reliable"):
        work.clean(card.driver, card.task())
    assert disk.blocks[1] == {}


def test_a_vf_gets_its_variant_driver_and_libvirt_is_told_to_leave_it():
    card, _ = build({"kind": "nic", "max_vfs": 2, "variant_driver": "mlx5_vfio_pci"}, vfs=1)
    (handle,) = card.settled().shapes()["CUSTOM_NIC"].handles
    assert (vfio.driver_of(card.machine, handle.address), handle.managed) == ("mlx5_vfio_pci", False)


def test_qat_gets_its_services_and_offers_only_the_configured_vfs():
    card, function = build({"kind": "qat", "id": "8086:4940", "max_vfs": 16}, vfs=4, qat_services="dc")
    (deployable,) = card.settled().driver.describe(())
    assert (function.qat, len(function.vfs)) == ({"state": "up", "cfg_services": "dc"}, 16)
    assert len(deployable.shapes[0].handles) == 4 and all(deployable.shapes[0].handles)
    assert deployable.shapes[0].resource_class == "CUSTOM_QAT" and "CUSTOM_QAT_DC" in deployable.traits


@pytest.mark.parametrize(
    ("cards", "selector", "reason"),
    [
        ([{"iommu": False}], {}, "no IOMMU group"),
        ([{"group": "a"}, {"address": SECOND, "group": "a"}], {}, f"with {SECOND}, which is another device"),
        ([{"kind": "nic"}, {"address": "41:00.1", "kind": "nic"}], {}, "Select both"),
        ([{"kind": "gpu"}, {"address": "41:00.1", "boot_display": True, "kind": "display"}], {}, "boot display"),
        ([{"kind": "nic", "max_vfs": 2}], {"vfs": 3}, "at most 2 VFs"),
        ([{"kind": "qat", "id": "8086:37c8"}], {}, "disable_denylist=1"),
    ],
)
def test_a_card_that_cannot_be_assigned_says_why(cards, selector, reason):
    assert reason in build(*cards, **selector)[0].driver.refusal()


def test_a_card_with_no_reset_needs_the_operators_command():
    card, _ = build({"reset": "none"})
    with pytest.raises(Fault, match="`reset = false` and a `clean_command`"):
        work.clean(card.driver, card.task())
    card, _ = build({"reset": "none"}, reset=False, clean_command="true")
    work.clean(card.driver, card.task())
    assert card.shapes()["CUSTOM_PCI"].handles[0].address == FIRST


def test_a_mistyped_mdev_type_gets_the_nearest():
    card, _ = build({"kind": "gpu", "mdev_pool": 4, "mdev_types": {"nvidia-222": 1}}, mdev_types="nvidia222")
    with pytest.raises(Fault, match="Did you mean nvidia-222"):
        card.shapes()


@pytest.mark.parametrize("sizes", [(1, 2, 4), (2, 3), (3, 5, 7), (4, 12)])
def test_any_set_of_mdev_placements_that_share_no_slot_can_be_made(sizes):
    types = {f"t{size}": size for size in sizes}
    card, _ = build({"kind": "gpu", "mdev_pool": 12, "mdev_types": types}, mdev_types=list(types))
    shapes = card.shapes().values()
    assert [len(shape.placements) for shape in shapes] == [12 // size for size in sizes]
    units = [(slots, size) for shape, size in zip(shapes, sizes, strict=True) for slots in shape.placements]
    fullest = {0: 0}  # by the slots taken, the most of the pool that any such set needs
    for slots, size in units:
        for taken, used in [entry for entry in fullest.items() if not entry[0] & slots]:
            fullest[taken | slots] = max(fullest.get(taken | slots, 0), used + size)
    assert max(fullest.values()) <= 12
