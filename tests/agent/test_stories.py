"""The agent under the real server. `make test` runs this on the simulator, and `make test-kernel` on Linux."""

import itertools

import pytest

from splice.agent.drivers import vfio
from splice.agent.guests import MDEVS
from splice.agent.scan import MDEV_PARENTS
from splice.model.errors import NoFit
from tests.agent.bench import DISK, MARKER, NIC, PLAIN, SHARED_DISK, as_guest_sees
from tests.harness import until

VFS, MTTY = {"address": NIC, "vfs": 2}, {"parent": "mtty", "mdev_types": ["mtty-1", "mtty-2"]}


def mark(site, address):
    """Write the marker as a guest would, and say whether it was there already."""
    site.stop()
    machine = site.bench.machine
    with as_guest_sees(machine, address) as disk:
        found = machine.read_block(disk, 1000) == MARKER
        machine.write_block(disk, 1000, MARKER)
    return found


def survives(site, steps, finished):
    """Run an agent that is killed after this many changes to the host, and then one that is not."""
    site.start(steps=steps)
    until(lambda: not site.alive() or finished(), 120, site.pause)
    if not (survived := site.alive()):
        site.start()
        until(finished, 120, site.pause)
    return survived


def is_free(site, address):
    device = site.device(address)
    assert not device or device.state != "quarantined", device
    return device and device.state == "free" and not device.units


def test_the_next_holder_cannot_read_the_disk(site):
    site.start({"address": DISK})
    site.ready(DISK)
    request, handle = site.take("CUSTOM_SSD")
    mark(site, handle.address)
    assert mark(site, handle.address)
    site.release(request)
    with pytest.raises(NoFit):  # the agent is away, so nothing is erased
        site.ask("CUSTOM_SSD")
    site.start()
    site.until(DISK, "free")
    assert not mark(site, site.take("CUSTOM_SSD")[1].address)


def test_a_released_vf_and_mdev_wait_for_their_guests(site):
    site.start(VFS, MTTY)
    site.ready(NIC)
    for address, resource_class in ((NIC, "CUSTOM_NIC"), ("mtty", "CUSTOM_MDEV_MTTY_2")):
        request, handle = site.take(resource_class)
        with site.bench.guest(str(handle.uuid or handle.address)):
            site.release(request)
            device = site.until(address, lambda device: "still holds it" in (device.units[0].detail or ""))
            assert device.free[resource_class] == device.total[resource_class] - 1
        assert site.until(address, "free").free[resource_class] == device.total[resource_class]
    assert site.bench.machine.names(MDEVS) == []


def test_a_unit_that_an_unknown_guest_holds_is_withheld_and_then_cleaned(site):
    site.start({"address": PLAIN})
    site.ready(PLAIN)
    with site.bench.guest(PLAIN):
        assert "which Splice does not know" in site.until(PLAIN, "unavailable").detail
    site.until(PLAIN, "free")


def test_wiped_vfs_and_mdevs_come_back_the_same(site):
    machine = site.bench.machine
    site.start(VFS, MTTY)
    site.ready(NIC)
    (_, vf), (_, mdev) = site.take("CUSTOM_NIC"), site.take("CUSTOM_MDEV_MTTY_2")
    site.stop()
    site.bench.wipe()
    assert machine.names(MDEVS) == [] and not vfio.is_bound(machine, vf.address)
    site.url = "http://127.0.0.1:1"  # it needs no server for this
    site.start()
    until(lambda: machine.names(f"{MDEV_PARENTS}/mtty/mdev_supported_types/mtty-2/devices") == [str(mdev.uuid)])
    until(lambda: vfio.is_bound(machine, vf.address))


@pytest.mark.parametrize("selector", [{"address": DISK}, {"address": SHARED_DISK, "vfs": 1}], ids=["whole", "vf"])
def test_killed_at_each_step_of_an_erase_the_agent_finishes_it(site, selector):
    address = selector["address"]
    site.start(selector)
    site.ready(address)
    for steps in itertools.count(1):
        request, handle = site.take("CUSTOM_SSD")
        assert not mark(site, handle.address)
        site.release(request)
        if survives(site, steps, lambda: is_free(site, address)):
            break
    assert not mark(site, handle.address)
    assert steps > 8


def test_killed_at_each_step_of_enabling_vfs_the_agent_finishes_it(site):
    site.start(VFS)
    site.ready(NIC)
    request, _ = site.take("CUSTOM_NIC")
    vfs = ("0000:82:10.0", "0000:82:10.2")
    for steps in itertools.count(1):
        site.stop()
        site.bench.wipe()
        if survives(site, steps, lambda: all(vfio.is_bound(site.bench.machine, vf) for vf in vfs)):
            break
    assert steps > 5
    site.release(request)
    survives(site, 1, lambda: is_free(site, NIC))


def test_killed_after_making_or_removing_an_mdev_the_agent_finishes_it(site):
    site.start(MTTY)
    site.ready("mtty")
    site.stop()
    request = site.ask("CUSTOM_MDEV_MTTY_1")
    assert not survives(site, 1, lambda: site.admin.request(request.uuid).state == "bound")
    assert site.bench.machine.names(MDEVS) == [str(site.admin.request(request.uuid).bindings[0].handle.uuid)]
    site.stop()
    site.release(request)
    assert not survives(site, 1, lambda: is_free(site, "mtty"))
    assert site.bench.machine.names(MDEVS) == []
