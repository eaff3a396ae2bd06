"""One profile on both builds of smart NIC, with its bitstream in Glance."""

import hashlib
import json
from contextlib import contextmanager

import pytest

from splice.sim import fpga, sysfs
from splice.sim.spec import load_spec
from tests.harness import until
from tests.openstack import stack
from tests.openstack.deployment import given

GROUP = {
    "resources:FPGA": "1",
    "resources:CUSTOM_NIC_X": "1",
    "trait:CUSTOM_FPGA_REGION_ID_FOO": "required",
    "trait:CUSTOM_NIC_TRAIT_BAR": "required",
    "trait:CUSTOM_PHYSNET_VLAN3": "required",
    "accel:bitstream_id": "3AFE",
}
REGION = {"resources:FPGA": "1", "trait:CUSTOM_FPGA_REGION_ID_FOO": "required"}
PRESET = load_spec("smartnic")
INTERFACE = PRESET.bitstreams[0].interface
IPSEC = fpga.gbs(INTERFACE, "ipsec", bytes(3 * 2**20))
REGIONS = {"3b": "0000:3b:00.0", "8a": "0000:88:00.0"}  # by the bus of the NIC on VLAN3


@pytest.fixture
def host(site, cloud):
    with site.equipped("cn1", PRESET.cards, PRESET.selectors) as agent:
        until(lambda: all(cloud.offered(site.provider("cn1", f"0000:{bus}:00.0"), "CUSTOM_NIC_X") for bus in REGIONS))
        yield agent


@contextmanager
def image(cloud, name, content, **more):
    uuid = cloud.upload(name, content, **more)
    try:
        yield uuid
    finally:
        cloud.call("image", "DELETE", f"/v2/images/{uuid}")


def loaded(host):
    return [host.function(address).region.sha256 for address in REGIONS.values()]


def sha256(content):
    return hashlib.sha256(content).hexdigest()


@pytest.mark.brief
def test_the_profile_boots_from_a_flavor_on_both_builds(site, cloud, host):
    with image(cloud, "3AFE", IPSEC):
        flavor = cloud.flavor("my-smartnic-dp", GROUP)
        first = cloud.boot(flavor)
        until(lambda: site.findings() == [])
        servers = [first, cloud.boot(flavor)]
    buses = set()
    for uuid in servers:
        nic, region = sorted((arq["attach_handle_info"] for arq in given(cloud, uuid)), key=len, reverse=True)
        assert nic["physical_network"] == "vlan3" and nic != region
        assert REGIONS[nic["bus"]].split(":")[1] == region["bus"]
        buses.add(nic["bus"])
    assert buses == REGIONS.keys() and loaded(host) == [sha256(IPSEC)] * 2
    assert site.findings() == []
    assert "No valid host" in cloud.settled(cloud.launch(flavor))["fault"]["message"]


@pytest.mark.brief
def test_the_group_boots_as_a_function_on_a_port_on_both_builds(site, cloud, host):
    admin, buses = site.server.admin, set()
    admin.create_function("ipsec-nic", [GROUP], replace=True)
    with image(cloud, "bits", IPSEC, **{"accel:bitstream_id": "3AFE"}):
        profile = cloud.flavor("ipsec-port", {"resources:CUSTOM_IPSEC_NIC": "1"})
        query = "/allocation_candidates?resources1=CUSTOM_IPSEC_NIC:1&required1=OWNER_CYBORG"

        def offers():
            return cloud.attempt("placement", "GET", query).body.get("allocation_requests")

        for left in (2, 1):
            until(lambda left=left: len(offers() or ()) == left)
            port = cloud.port(profile, "net3")
            (arq,) = cloud.arqs(uuid := cloud.boot(cloud.flavor("plain"), port=port))
            bound = cloud.call("network", "GET", f"/v2.0/ports/{port}")["port"]["binding:profile"]
            assert (bound["arq_uuid"], bound["physical_network"]) == (arq["uuid"], "vlan3")
            buses.add(bound["pci_slot"].split(":")[1])
        assert buses == REGIONS.keys() and loaded(host) == [sha256(IPSEC)] * 2
        until(lambda: offers() == [] and admin.host(host.name).free["FPGA"] == 16)  # the fake device's
        assert site.findings() == []
        cloud.call("network", "DELETE", f"/v2.0/ports/{port}")
        until(lambda: not cloud.arqs(uuid) and len(offers()) == 1)


def test_an_image_is_found_by_its_id_or_its_function(cloud, host):
    aes = fpga.gbs(INTERFACE, "aes")
    with image(cloud, "one", IPSEC) as uuid, image(cloud, "two", aes, **{"accel:function_id": "aes"}):
        cloud.boot(cloud.flavor(f"by-{uuid}", REGION | {"accel:bitstream_id": uuid}))
        cloud.boot(cloud.flavor("by-function", REGION | {"accel:function_id": "aes"}))
    assert sorted(loaded(host)) == sorted([sha256(IPSEC), sha256(aes)])


@pytest.mark.parametrize("fault", ["private", "damaged", "misfit", "absent"])
def test_a_server_fails_cleanly_on_an_image_that_will_not_do(site, cloud, host, fault):
    content = fpga.gbs("1" * 32, "x") if fault == "misfit" else IPSEC
    owner = {"user": "demo", "visibility": "community"} if fault == "private" else {}
    with image(cloud, "other" if fault == "absent" else fault, content, **owner) as uuid:
        if fault == "damaged":
            (stack.DATA / "images" / uuid).write_bytes(content[:-1] + b"!")
        server = cloud.launch(cloud.flavor(fault, REGION | {"accel:bitstream_id": fault}))
        assert cloud.settled(server)["status"] == "ERROR"
    assert loaded(host) == [None, None]
    until(lambda: not site.server.admin.bitstreams())  # a copy goes when its image does


def test_an_audit_flags_a_nic_that_neutron_reports_too(site, host):
    device = site.provider("cn1", "0000:8a:00.0")
    (interface,) = [name for name, each in sysfs.interfaces(host.kernel).items() if each.address == "0000:8a:00.0"]
    where = "where host = 'cn1' and agent_type = 'NIC Switch agent'"
    ((before,),) = stack.sql(f"select configurations from neutron.agents {where}")
    reported = {"resource_provider_bandwidths": {interface: {"egress": 1000, "ingress": 1000}}}
    try:
        stack.sql(f"update neutron.agents set configurations = %s {where}", json.dumps(json.loads(before) | reported))
        assert site.findings() == [("nic_also_in_neutron", device)]
    finally:
        stack.sql(f"update neutron.agents set configurations = %s {where}", before)
