"""GPUs are cut on demand, through a real server and agent on the simulated driver."""

import random

import pytest

from splice.agent.config import Selector
from splice.model.errors import NoFit, SpliceError
from splice.model.profile import clean_groups
from splice.model.vgpu import class_of
from splice.sim.spec import Card, Spec
from tests.agent.bench import SimulatedBench
from tests.agent.bench import Site as Mortal
from tests.harness import until
from tests.instances.guests import Guests, parts
from tests.vgpu.cards import card, handles, still_creatable

FIRST = "0000:41:00.0"
CARDS = {
    "mdevs on the card": card("V100"),
    "one type at a time": card("P40"),
    "mdevs on VFs": card("A40", vfs=6),
    "mixed sizes": card("A40", "mixed", vfs=6),
    "mixed sizes on 32 VFs": card("A40", "mixed", vfs=32),
    "vendor VFIO": card("A40", "mixed", vfs=6, vendor_vfio=True),
    "MIG": card("H100XM", "mig", vfs=7),
    "MIG with vendor VFIO": card("H100XM", "mig", vfs=5, vendor_vfio=True),
}


@pytest.mark.parametrize("name", CARDS)
def test_inventory_equals_what_the_driver_can_still_create_after_any_history(host, name):
    site, rng, held = host(CARDS[name]), random.Random(name), []
    empty, first = site.free(), site.take("VGPU")
    (default,) = (class_of(where[1]) for where in site.vgpus().values())
    site.release(first)
    for _ in range(24):
        free = site.free()
        plain = free.pop("VGPU", 0)
        assert free == still_creatable(site.kernel, FIRST)
        assert plain == free.get(default, 0)
        if held and (not free or rng.random() < 0.35):
            site.release(held.pop(rng.randrange(len(held))))
        else:
            held.append(site.take(rng.choices(list(free), free.values())[0]))
        assert len(site.vgpus()) == len(held)
    for request in held:
        site.release(request)
    assert site.free() == empty and not site.vgpus() and not site.kernel.functions[FIRST].gpu.instances


@pytest.mark.parametrize("name", ["mdevs on the card", "mixed sizes", "vendor VFIO", "MIG"])
def test_a_reboot_restores_each_vgpu_with_its_name_type_parent_and_place(host, name):
    site = host(CARDS[name])
    first, *_ = [site.take("VGPU") for _ in range(3)]
    site.release(first)
    before = site.vgpus()
    site.host.reboot()
    until(lambda: site.vgpus() == before)
    site.take("VGPU")
    assert len(before) == 2 and site.vgpus().items() > before.items()


def test_a_card_holds_its_limit_however_many_vfs_it_has(host):
    site = host(card("A40", vfs=32))
    assert (site.free()["CUSTOM_VGPU_A40_2Q"], site.free()["CUSTOM_VGPU_A40_1Q"]) == (24, 32)
    site.take(*["A40-2Q"] * 16), site.take(*["A40-2Q"] * 8)
    with pytest.raises(NoFit, match="has no free CUSTOM_VGPU_A40_2Q"):
        site.ask("A40-2Q")


def test_a_gpu_that_is_already_cut_is_filled_before_an_empty_one(host):
    site = host(card("A40", vfs=4), card("A40", vfs=4))
    first = site.take("A40-48C")
    site.take("A40-16C")
    site.release(first)
    site.take("A40-16Q")
    site.take("A40-48C")


def test_small_instances_leave_room_for_the_largest(host):
    site = host("mig")
    for _ in range(3):
        site.take("H100XM-1-10C")
    site.take("H100XM-4-40C")
    assert len({where[0] for where in site.vgpus().values()}) == 1


def test_a_guest_starts_with_two_sizes_from_one_gpu_or_two(host):
    site = host("vgpu")
    for names, cards in ((("A40-24C", "A40-12C"), 1), (("A40-48C", "A40-16C"), 2)):
        site.host.hold(*handles(request := site.take(*names)))
        assert {where[1] for where in site.vgpus().values()} == {f"NVIDIA {name}" for name in names}
        assert len({where[0] for where in site.vgpus().values()}) == cards
        site.host.let_go()
        site.release(request)


@pytest.mark.parametrize(("preset", "default"), [("vgpu", "NVIDIA A40-4Q"), ("mig", "NVIDIA H100XM-1-10C")])
def test_a_standalone_flavor_gets_plain_vgpus_of_the_default_type(host, preset, default):
    site = host(preset)
    until(lambda: next(each for each in site.admin.hosts() if each.name == site.host.name).room)
    guests = Guests(site.admin)
    guests.flavor(preset, resources__VGPU=2)
    made = guests.create(preset, preset, host=site.host.name, start=True)
    assert made.state == "running" and parts(made) == site.vgpus().keys()
    assert [where[1] for where in site.vgpus().values()] == [default] * 2
    guests.delete(preset)
    until(lambda: not site.vgpus())


def test_each_holder_gets_a_new_mdev_and_novas_definition_goes_with_it(host):
    site = host(card("A40", vfs=2))
    (old,) = handles(request := site.take("A40-48C"))
    assert site.kernel.mdevs[str(old.uuid)].type == old.mdev_type and old.address != FIRST
    site.kernel.files[f"/etc/mdevctl.d/{old.address}/{old.uuid}"] = "{}"
    site.release(request)
    assert not site.kernel.files and not site.kernel.mdevs
    assert handles(site.take("A40-48C"))[0].uuid != old.uuid


def test_a_vendor_vfio_vf_keeps_its_driver_and_its_type_while_a_guest_has_it(host):
    site = host(CARDS["vendor VFIO"])
    request = site.take("A40-48C")
    assert "managed='no'" in request.bindings[0].xml and site.host.function(*handles(request)).driver == "nvidia"
    site.host.hold(*handles(request))
    site.admin.delete_request(request.uuid)
    until(lambda: "still holds" in (site.devices()[0].detail or ""))
    assert site.vgpus() and not site.free()
    site.host.let_go()
    until(lambda: site.free() and not site.vgpus())


def test_an_operator_restricts_the_types_and_names_the_default(host):
    site = host(card("A40", vfs=8, selector='vgpu_types = ["A40-*4C", "nvidia a40-48q"]\nvgpu_default = "A40-24C"'))
    assert site.free() == {"CUSTOM_VGPU_A40_24C": 2, "CUSTOM_VGPU_A40_4C": 8, "CUSTOM_VGPU_A40_48Q": 1, "VGPU": 2}
    site.take("VGPU")
    assert [where[1] for where in site.vgpus().values()] == ["NVIDIA A40-24C"]
    assert site.free() == {"CUSTOM_VGPU_A40_24C": 1, "VGPU": 1}


def test_an_unknown_type_gets_the_nearest_real_ones(host):
    site = host(card("A40", vfs=2), card("A40", vfs=2, selector='vgpu_types = "A40-17C"'))
    nearest = "Did you mean CUSTOM_VGPU_A40_16C or CUSTOM_VGPU_A40_12C or CUSTOM_VGPU_A40_24C"
    assert nearest in site.devices()[1].detail and nearest in site.profile("A40-17C").warnings[0]
    with pytest.raises(NoFit, match=nearest):
        site.ask("A40-17C")


@pytest.mark.parametrize(
    ("typed", "hint"),
    [("A40-16", "A40-16C"), ("A40_16C", "CUSTOM_VGPU_A40_16C"), ("1g.10gb", "H100XM-1-10C"), ("nvidia-558", "A40-16C")],
)
def test_a_near_miss_of_a_types_name_is_told_the_spelling(typed, hint):
    with pytest.raises(SpliceError, match=f"vGPU type.*{hint}"):
        clean_groups([{f"resources:{typed}": 1}], ["VGPU"], [])


def test_a_change_of_mode_waits_until_the_card_is_empty(host):
    site = host(card("H100XM", vfs=4))
    request = site.take("H100XM-40C")
    site.host.configure(vgpu="mig")
    assert not site.kernel.functions[FIRST].gpu.mig and site.vgpus()
    site.release(request)
    until(lambda: "CUSTOM_VGPU_H100XM_7_80C" in site.free())
    assert site.free().keys() - {"VGPU"} == still_creatable(site.kernel, FIRST).keys()


@pytest.mark.parametrize(("mode", "words"), [("mig", "has no MIG"), ("mixed", "cannot mix sizes")])
def test_a_mode_that_the_gpu_lacks_is_explained(host, mode, words):
    site = host(card("V100", mode))
    until(lambda: words in site.devices()[0].detail)
    assert not site.free()


def test_a_vgpu_that_someone_else_made_is_left_alone_and_withholds_its_card(host):
    site, name = host(card("V100")), "c0ffee00-0000-4000-8000-000000000000"
    with site.host.changing() as kernel:
        kernel.create_mdev(FIRST, next(iter(kernel.mdev_types(FIRST))), name)
    until(lambda: not site.free())
    assert name in site.devices()[0].detail and name in site.vgpus()


def test_plain_vgpu_is_offered_only_where_nova_manages_no_mdevs(host):
    site = host(card("A40", vfs=2), card("A40", vfs=2))
    assert "VGPU" in site.free(0)
    with site.host.changing() as kernel:
        vf = kernel.functions["0000:42:00.0"].vfs[1].address
        kernel.files["/etc/nova/nova.conf"] = (
            f"[devices]\nenabled_mdev_types = nvidia-9\n[mdev_nvidia-9]\ndevice_addresses = {vf}\n"
        )
    until(lambda: not site.free(1))
    assert "Nova claims" in site.devices()[1].detail and site.free(0) and "VGPU" not in site.free(0)


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_an_agent_that_dies_while_cutting_or_cleaning_leaks_no_vgpu(shared_server, tmp_path, steps):
    selector = {"address": FIRST, "vgpu": "mixed"}
    a40 = Card(FIRST, "10de:2235", "gpu", max_vfs=4, board="A40", vendor_vfio=True)
    bench = SimulatedBench(Spec(cards=(a40,), selectors=(Selector(**selector),)))
    site = Mortal(bench, *shared_server, tmp_path, f"mortal-{steps}")
    site.start(selector, steps=steps)
    try:
        site.ready(FIRST)
        for _ in range(2):
            request = site.ask("CUSTOM_VGPU_A40_16C")
            until(lambda: site.admin.request(request.uuid).state == "bound" if site.alive() else site.start())  # noqa: B023
            assert len(bench.kernel.functions[FIRST].gpu.vgpus) == 1
            site.release(request)
            until(lambda: site.device(FIRST).state == "free" if site.alive() else site.start())
            assert not bench.kernel.functions[FIRST].gpu.vgpus
    finally:
        site.stop()
        site.admin.retire_host(site.name, force=True)  # the next case's host has the same card


def test_a_standalone_flavor_names_vgpus_as_nvidia_does_and_obeys_its_rule(host):
    admin = host("vgpu").admin
    made = admin.create_flavor("two-sizes", 2, 2048, 0, {"resources1:A40-48C": 1, "resources2:A40-16C": 1})
    assert [*made.groups[1].resources, *made.groups[2].resources] == ["CUSTOM_VGPU_A40_48C", "CUSTOM_VGPU_A40_16C"]
    with pytest.raises(SpliceError, match="NVIDIA does not allow"):
        admin.create_flavor("two-series", 2, 2048, 0, {"resources1:A40-16Q": 1, "resources2:A40-16C": 1})
