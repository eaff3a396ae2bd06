"""Operators, Nova and other guests change a GPU too. Their work is left alone, and offers follow it."""

import json

import pytest

from splice.agent.drivers.nvidia import SRIOV_MANAGE
from splice.sim.boards import BOARDS, TYPES
from splice.sim.machine import SimulatedMachine
from splice.sim.vgpu import Gpu, Instance
from tests.harness import until
from tests.vgpu.cards import card, handles

FIRST = "0000:41:00.0"
PROFILES = {profile.id: profile for profile in BOARDS["H100XM"].profiles}


def gpu(site):
    return site.kernel.functions[FIRST].gpu


def detail(site):
    return site.devices()[0].detail or ""


def fails(site, name):
    asked = site.ask(name)
    request = until(lambda: (now := site.admin.request(asked.uuid)).state != "preparing" and now)
    site.admin.delete_request(asked.uuid)
    return request.state != "bound"


def give_to_nova(site, address):
    with site.host.changing() as kernel:
        kernel.files["/etc/nova/nova.conf"] = (
            f"[devices]\nenabled_mdev_types = nvidia-9\n[mdev_nvidia-9]\ndevice_addresses = {address}\n"
        )


@pytest.mark.parametrize(("profile", "asked"), [(0, "H100XM-1-10C"), (0, "H100XM-7-80C"), (9, "H100XM-4-40C")])
def test_an_operators_mig_instance_is_neither_adopted_nor_destroyed(host, profile, asked):
    site, theirs = host(card("H100XM", "mig", vfs=7)), Instance(PROFILES[profile], 0, [0])
    with site.host.changing():
        gpu(site).instances[2**30] = theirs
    assert fails(site, asked)
    until(lambda: not site.devices()[0].units and "MIG instances of no request" in detail(site))
    assert not site.free() and not site.vgpus()
    assert list(gpu(site).instances.values()) == [theirs] and theirs.engines == [0]
    gpu(site).instances.clear()
    site.host.configure()
    until(site.free)
    site.take(asked)


def test_a_bound_vgpu_outlives_a_failed_bind_beside_it(host):
    site = host(card("H100XM", "mig", vfs=7, vendor_vfio=True))
    request, before = site.take("H100XM-4-40C"), site.vgpus()
    with site.host.changing():
        gpu(site).instances[2**30] = Instance(PROFILES[9], 4)
    assert fails(site, "H100XM-3-40C")
    until(lambda: len(site.devices()[0].units) == 1 and "no request" in detail(site))
    assert site.vgpus() == before and site.admin.request(request.uuid).state == "bound"
    site.release(request)
    assert list(gpu(site).instances) == [2**30]


def test_the_vf_and_the_instance_are_on_disk_before_they_are_used(host, monkeypatch):
    site, seen, can_cut = host(card("H100XM", "mig", vfs=2, vendor_vfio=True)), [], Gpu.can_cut

    def watched(*arguments):
        seen.append(json.loads((site.host.folder / "agent.json").read_text())["notes"][FIRST])
        return can_cut(*arguments)

    monkeypatch.setattr(Gpu, "can_cut", watched)
    (handle,) = handles(site.take("H100XM-7-80C"))
    assert seen[0]["instances"] == {"255": 0} and list(seen[0]["vfs"].values()) == [handle.address]


def test_an_operators_vendor_vfio_vgpu_is_not_taken_for_a_cancelled_request(host):
    site = host(card("A40", vfs=4, vendor_vfio=True))
    site.host.stop()
    request, vf = site.ask("A40-16C"), site.kernel.functions[FIRST].vfs[3]
    site.kernel.set_vgpu_type(gpu(site), vf, next(t.id for t in TYPES.values() if t.name == "NVIDIA A40-16C"))
    site.admin.delete_request(request.uuid)
    site.host.start()
    until(lambda: not site.devices()[0].units and "belongs to no request" in detail(site))
    assert list(site.vgpus()) == [vf.address]


@pytest.mark.parametrize("index", [0, 3])
def test_novas_gpu_is_not_touched_before_its_vfs_exist(host, index):
    site = host(card("H100XM", vfs=4))
    site.host.stop()
    give_to_nova(site, vf := site.kernel.functions[FIRST].vfs[index].address)
    site.kernel.reboot()
    gpu(site).mig = True
    site.host.start()
    until(lambda: f"Nova claims {vf}" in detail(site))
    assert gpu(site).mig and not site.kernel.functions[FIRST].vfs


def test_a_card_that_lost_mig_mode_is_set_up_again(host):
    site = host(card("H100XM", "mig", vfs=7))
    gpu(site).mig = False
    assert fails(site, "H100XM-1-10C")
    until(lambda: gpu(site).mig and site.free())
    site.take("H100XM-1-10C")


def test_a_card_with_a_plain_vgpu_stays_in_use_when_nova_gets_mdevs(host):
    site = host(card("A40", vfs=8))
    request = site.take("VGPU")
    give_to_nova(site, "0000:99:00.4")
    until(lambda: "VGPU" not in site.free())
    site.take("A40-1Q")
    site.release(request)
    assert site.free()["CUSTOM_VGPU_A40_1Q"] == 7 and "VGPU" not in site.free()


@pytest.mark.parametrize("vendor_vfio", [False, True])
def test_a_vf_that_another_guest_holds_is_not_counted(host, vendor_vfio):
    site = host(card("A40", vfs=3, vendor_vfio=vendor_vfio))
    site.host.hold(*handles(site.take("A40-4C")), guest="ours")
    for left, vf in ((1, 1), (0, 2)):
        site.host.hold(site.kernel.functions[FIRST].vfs[vf].address, guest=f"other-{vf}", running=False)
        until(lambda left=left: site.free().get("CUSTOM_VGPU_A40_4C", 0) == left)


def test_a_card_that_a_guest_holds_whole_is_withheld(host):
    site = host(card("A40", vfs=2))
    site.host.hold(FIRST, running=False)
    until(lambda: not site.free())
    assert "whole" in detail(site)
    site.host.let_go()
    until(site.free)


@pytest.mark.parametrize("running", [False, True])
def test_mixed_sizes_are_restored_after_an_mdev_started_by_itself_unless_it_is_in_use(host, running):
    site = host(card("A40", "mixed", vfs=8))
    (early,), _ = handles(site.take("A40-4C")), site.take("A40-24C")
    before = site.vgpus()
    site.host.stop()
    site.kernel.reboot()
    SimulatedMachine(site.kernel).run(SRIOV_MANAGE, "-e", FIRST)
    site.kernel.create_mdev(early.address, early.mdev_type, str(early.uuid))
    site.kernel.files[f"/etc/mdevctl.d/{early.address}/{early.uuid}"] = "{}"
    if running:
        site.host.hold(early)
    site.host.start()
    if running:
        until(lambda: "cannot change" in detail(site))
        assert list(site.vgpus()) == [str(early.uuid)]
    else:
        until(lambda: site.vgpus() == before)
    assert not site.kernel.files


@pytest.mark.parametrize("vendor_vfio", [False, True])
def test_a_type_that_the_empty_card_would_not_create_is_not_offered(host, vendor_vfio):
    site = host(card("A40", vfs=2, vendor_vfio=vendor_vfio))
    everything = site.free().keys()
    site.host.stop()
    site.kernel.reboot()
    gpu(site).barred = frozenset({"NVIDIA A40-16C"})
    site.host.start()
    until(lambda: site.free().keys() == everything - {"CUSTOM_VGPU_A40_16C"})
