import re
from importlib.resources import files
from uuid import uuid4

import pytest

from splice.agent.discover import describe, discover
from splice.model.errors import NoFit
from splice.model.provider import COMPOSITE
from splice.sim.machine import SimulatedMachine
from tests.fpga.place import ARQS
from tests.harness import until
from tests.instances.guests import Guests
from tests.openstack.cloud import binding

GROUP = {
    "resources:FPGA": "1", "resources:CUSTOM_NIC_X": "1",
    "trait:CUSTOM_FPGA_REGION_ID_FOO": "required", "trait:CUSTOM_NIC_TRAIT_BAR": "required",
    "trait:CUSTOM_PHYSNET_VLAN3": "required", "accel:bitstream_id": "3AFE",
}  # fmt: skip
ONE, FPGA, VLAN4, VLAN3 = (f"0000:{bus}:00.0" for bus in ("3b", "88", "89", "8a"))
SMART = {"resources:CUSTOM_SMART": 1}
PRESET = (files("splice.sim") / "presets/smartnic.toml").read_text()


@pytest.fixture(params=["one device", "components"])
def card(request, nics):
    """The addresses of the FPGA and of the NIC on vlan3, with the other card disabled."""
    single = request.param == "one device"
    nics.admin.disable_device(nics.device(FPGA if single else ONE).name)
    return (ONE, ONE) if single else (FPGA, VLAN3)


def function_of(site, arq):
    return site.host.function("{domain}:{bus}:{device}.{function}".format(**arq["attach_handle_info"]))


def edited(site, tmp_path, old, new, settled=True):
    assert old in PRESET
    (spec := tmp_path / "edited.toml").write_text(PRESET.replace(old, new))
    return site.start(spec, settled)


def test_components_hang_under_a_top_that_has_their_traits_and_no_resources(nics):
    deployables = {
        each["name"].partition("_")[2]: each
        for each in nics.server.http("GET", "/accelerator/v2/deployables").body["deployables"]
    }
    top = deployables.pop(f"card_{FPGA}")
    assert {key: each["parent_id"] for key, each in deployables.items()} == {ONE: None} | dict.fromkeys(
        (FPGA, VLAN4, VLAN3), top["id"]
    )
    path = "/placement/resource_providers"
    assert nics.server.http("GET", f"{path}/{top['rp_uuid']}/inventories").body["inventories"] == {}
    assert nics.server.http("GET", f"{path}/{nics.provider(VLAN3)}").body["parent_provider_uuid"] == top["rp_uuid"]
    combined = {trait for address in (FPGA, VLAN4, VLAN3) for trait in nics.device(address).traits}
    assert set(nics.server.http("GET", f"{path}/{top['rp_uuid']}/traits").body["traits"]) == {COMPOSITE, *combined}
    assert nics.device(ONE).total == {"FPGA": 1, "CUSTOM_NIC_X": 4}


def test_one_profile_binds_as_nova_does_on_both_builds(nics, card):
    (candidate,) = nics.candidates(GROUP)
    instance, (provider,) = nics.claim(candidate), candidate["mappings"]["_g"]
    claimed = nics.allocations(instance)
    assert nics.bind(nics.profile(GROUP), provider, instance).status == 202
    fpga, nic = nics.resolved(instance)
    assert [function_of(nics, arq).parent.address for arq in (fpga, nic)] == list(card)
    assert [arq["attach_handle_info"].get("physical_network") for arq in (fpga, nic)] == [None, "vlan3"]
    assert {fpga["device_rp_uuid"], nic["device_rp_uuid"]} == {provider} and nics.allocations(instance) == claimed
    assert function_of(nics, fpga) is not function_of(nics, nic) and nics.device(card[0]).bitstream == "3AFE"


def test_the_group_as_a_function_is_one_arq_with_the_fpga_held_beside_it(nics, card):
    nics.admin.create_function("smart", [GROUP])
    (candidate,) = nics.candidates(SMART)
    instance = nics.claim(candidate)
    assert nics.bind(nics.profile(SMART), candidate["mappings"]["_g"][0], instance).status == 202
    (arq,) = nics.resolved(instance)
    assert (arq["state"], arq["attach_handle_info"]["physical_network"]) == ("Bound", "vlan3")
    assert function_of(nics, arq).parent.address == card[1] and nics.device(card[0]).bitstream == "3AFE"
    nics.host.hold(function_of(nics, arq).address)
    nics.server.http("DELETE", f"{ARQS}?instance={instance}")
    nics.server.http("DELETE", f"/placement/allocations/{instance}")
    until(lambda: any("still holds" in str(u.detail) for u in nics.device(card[0]).units if u.resource_class == "FPGA"))
    assert not nics.candidates({"resources:FPGA": 1})
    nics.host.let_go()
    until(lambda: nics.candidates(SMART))


@pytest.mark.parametrize("group", [GROUP, {key: each for key, each in GROUP.items() if "PHYSNET" not in key}])
def test_the_function_counts_as_free_only_as_far_as_the_fpgas_are(nics, group):
    def free():
        text = nics.server.http("GET", "/metrics").body
        return float(re.search(r'splice_units{resource_class="CUSTOM_SMART",state="free"} (.*)', text)[1])

    nics.admin.create_function("smart", [group])
    profile = nics.profile(SMART)
    for left in (2, 1):
        assert free() == nics.admin.hosts()[0].free["CUSTOM_SMART"] == left
        nics.admin.create_request(profile)
    assert free() == nics.admin.explain_profile(profile).misses[0].free["CUSTOM_SMART"] == 0


def test_the_function_boots_on_a_standalone_port(nics, card):
    guests = Guests(nics.admin)
    nics.admin.create_function("smart", [GROUP])
    guests.flavor("plain")
    port = nics.admin.create_port(nics.profile(SMART))
    (binding,) = guests.create("guest", "plain", ports=[port.name], start=True).bindings
    assert nics.host.function(binding.handle).parent.address == card[1]
    assert (nics.device(card[0]).free["FPGA"], nics.device(card[0]).bitstream) == (0, "3AFE")
    guests.delete("guest")
    until(lambda: nics.device(card[0]).free["FPGA"])


def test_a_guest_with_numa_keeps_the_card_through_a_resize(nics, card):
    guests = Guests(nics.admin)
    nics.admin.create_function("smart", [GROUP])
    for specs in ({"accel__device_profile": nics.profile(GROUP)}, {"resources__CUSTOM_SMART": 1}):
        small, large = (
            guests.flavor(nics.name(), n, hw__numa_nodes=1, group_policy="isolate", **specs) for n in (2, 4)
        )
        made = guests.create("guest", small.name)
        assert guests.act("guest", "resize", flavor=large.name).bindings == made.bindings
        guests.act("guest", "confirm")
        assert nics.allocations(made.uuid)[nics.provider(card[0])]["FPGA"] == 1
        guests.delete("guest")
        until(lambda: all(nics.device(address).state == "free" for address in card))


def test_a_card_that_could_not_be_programmed_for_a_group_is_not_offered(nics):
    nics.upload("other")
    nics.admin.create_function("smart", [GROUP | {"accel:bitstream_id": "other"}])
    assert not nics.candidates(SMART)
    assert nics.admin.create_function("smart", [GROUP], replace=True).devices == 2  # not the port on vlan4
    assert nics.admin.host(nics.host.name).free["CUSTOM_SMART"] == 2
    with pytest.raises(NoFit):
        nics.request({"resources:CUSTOM_NIC_X": 1, "accel:bitstream_id": "3AFE"})


def test_discovery_names_the_region_and_the_components_of_a_card(nics):
    text = "\n".join(describe(discover(SimulatedMachine(nics.host.kernel))))
    assert f"{FPGA} is one card with {VLAN4} and {VLAN3}" in text and f"region of {ONE} takes bitstreams" in text


def test_a_failure_to_program_lets_go_of_the_vf_too(nics, card):
    nics.admin.create_function("smart", [GROUP])
    nics.host.set(card[0], program_fails=True)
    assert not nics.allocations(nics.request(SMART, state="failed").uuid)
    until(lambda: all(nics.device(address).state == "free" for address in card))


def test_programming_leaves_the_vfs_of_other_guests_alone(nics, card):
    nics.admin.disable_device(nics.device(VLAN3 if card[0] == ONE else ONE).name)
    handle = nics.request({"resources:CUSTOM_NIC_X": 1, "trait:CUSTOM_PHYSNET_VLAN3": "required"}).bindings[0].handle
    nics.host.hold(handle)
    before = nics.host.function(handle)
    assert nics.card_of(nics.request(GROUP), 1) == card[1] and nics.host.function(handle) is before


def test_the_vf_comes_from_the_physnet_that_is_asked_for(nics):
    other = {key.replace("VLAN3", "VLAN4"): value for key, value in GROUP.items()}
    request = nics.request(other)
    assert (nics.card_of(request, 1), request.bindings[1].handle.physical_network) == (VLAN4, "vlan4")
    nics.release(request)
    with pytest.raises(NoFit):
        nics.request(GROUP | other)
    nics.admin.disable_device(nics.device(VLAN3).name)
    for address in (FPGA, VLAN4):
        assert nics.bind(nics.profile(GROUP), nics.provider(address), str(uuid4())).status in (400, 409)
    instance = str(uuid4())  # a bind without a claim, and with a component, as beside a stock Placement
    assert nics.bind(nics.profile(other), nics.provider(VLAN4), instance).status == 202
    assert nics.allocations(instance) == {nics.provider(FPGA): {"FPGA": 1}, nics.provider(VLAN4): {"CUSTOM_NIC_X": 1}}


@pytest.mark.parametrize("physnet", ["VLAN3", "VLAN4"])
@pytest.mark.parametrize("calls", [1, 2])
def test_a_group_does_not_take_the_claim_that_another_on_its_card_needs(nics, physnet, calls):
    nics.admin.disable_device(nics.device(ONE).name)
    lax, strict = {"resources:FPGA": 1, "resources:CUSTOM_NIC_X": 1}, {"resources:CUSTOM_NIC_X": 1}
    profile = nics.profile(lax, strict | {f"trait:CUSTOM_PHYSNET_{physnet}": "required"})
    found = nics.candidates(
        lax, resources_h="CUSTOM_NIC_X:1", required_h=f"CUSTOM_PHYSNET_{physnet}", group_policy="none"
    )
    candidate = next(each for each in found if len(each["allocations"]) == 3)
    claimed = nics.allocations(instance := nics.claim(candidate))
    patches = [{}, {}]
    for arq in nics.server.http("POST", ARQS, {"device_profile_name": profile}).body["arqs"]:
        (provider,) = candidate["mappings"][("_g", "_h")[group := arq["device_profile_group_id"]]]
        patches[group % calls][arq["uuid"]] = binding(nics.host.name, provider, instance)
    assert {nics.server.http("PATCH", ARQS, each).status for each in patches[:calls]} == {202}
    assert nics.allocations(instance) == claimed


def test_a_card_label_that_joins_nothing_is_remarked_on(site, tmp_path, caplog):
    edited(site, tmp_path, 'physnet = "vlan4"', 'card = "lfet"')
    until(lambda: f"{VLAN4} is offered alone: the card 'lfet'" in caplog.text)


def test_a_nic_profile_without_a_physnet_gets_a_warning(nics):
    loose = {key: value for key, value in GROUP.items() if "PHYSNET" not in key}
    assert not nics.admin.create_profile("tight", [GROUP]).warnings
    assert "names no physnet" in nics.admin.create_profile("loose", [loose]).warnings[0]
    assert "names no physnet" in nics.admin.create_function("smart", [loose]).warnings[0]
    assert "names no physnet" in nics.admin.create_profile("port", [SMART]).warnings[0]
    tight = SMART | {"trait:CUSTOM_PHYSNET_VLAN4": "required"}
    assert not nics.admin.create_profile("on-4", [tight]).warnings
    assert nics.request(tight).bindings[0].handle.physical_network == "vlan4"


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("CUSTOM_NIC_TRAIT_BAR", "CUSTOM_FPGA_REGION_ID_FOO", "CUSTOM_FPGA_REGION_ID_FOO"),
        ("CUSTOM_NIC_X", "FPGA", "have FPGA"),
    ],
)
def test_a_card_whose_parts_overlap_is_refused_with_the_overlap_named(site, tmp_path, old, new, named):
    devices = edited(site, tmp_path, old, new, settled=False).admin.devices()
    assert len(devices) == 4 and all(named in device.detail and not device.total for device in devices)
    assert not any(function.vfs for function in site.host.kernel.functions.values())


def test_without_a_serial_the_operator_says_which_functions_are_one_card(site, tmp_path):
    edited(site, tmp_path, 'vpd_serial = "SN3000"', "")
    request = site.request({"resources:CUSTOM_NIC_X": 1, "trait:CUSTOM_PHYSNET_VLAN4": "required"})
    assert [device.card for device in site.admin.devices()] == [None] * 4
    for selector in site.host.config.selectors[1:]:
        selector.card = "left"
    site.host.configure()
    assert [device.card for device in site.admin.devices()] == [None] + [f"{site.host.name}_card_{FPGA}"] * 3
    assert len(site.candidates(GROUP)) == 2 and site.admin.request(request.uuid) == request
    site.host.unplug(FPGA)
    until(lambda: site.device(VLAN4).card is None)
    assert len(site.candidates(GROUP)) == 1 and site.device(VLAN4).free == {"CUSTOM_NIC_X": 3}
