"""vGPUs under real Nova. For these tests cn1 gets an A40 with mdevs, and cn2 one whose VFs Nova cannot attach."""

import json
from uuid import uuid4
from xml.etree import ElementTree

import pytest
from msgspec.structs import replace

from splice.agent.config import Selector
from splice.sim.spec import Card
from tests.harness import until
from tests.openstack import stack
from tests.openstack.deployment import AGENTS, delete_servers, given

A40 = "0000:c1:00.0"
LARGE, SMALL = "CUSTOM_VGPU_A40_24C", "CUSTOM_VGPU_A40_12C"


@pytest.fixture
def a40s(site):
    admin, before = site.server.admin, site.agent("cn1").config
    for host in AGENTS:
        agent = site.agent(host)
        agent.stop()
        agent.plug(Card(A40, "10de:2235", "gpu", max_vfs=4, board="A40", vendor_vfio=host == "cn2"))
        agent.config = replace(before, selectors=(*before.selectors, Selector(A40, vgpu="mixed", vgpu_default=SMALL)))
        agent.start()
    until(lambda: site.cloud.offered(site.provider("cn1", A40), SMALL) == 4)
    yield
    delete_servers(site.cloud)
    until(lambda: not admin.device(site.provider("cn1", A40)).units)
    for host in AGENTS:
        agent, name = site.agent(host), site.provider(host, A40)
        agent.stop()
        agent.unplug(A40)
        agent.config = before
        agent.start()
        admin.forget_device(name)
        until(lambda: site.cloud.provider(name) is None)  # noqa: B023


def refused(cloud, flavor):
    return "No valid host" in cloud.settled(cloud.launch(flavor)).get("fault", {}).get("message", "")


@pytest.mark.only("whole")
@pytest.mark.brief
def test_a_server_boots_with_two_vgpus_of_different_sizes(site, cloud, a40s, tmp_path):
    flavor = cloud.flavor("two-sizes", {"resources:A40-24C": "1"}, {"resources:A40-12C": "1"})
    uuid, agent = cloud.boot(flavor), site.agent("cn1")
    cut = {name: each.type.name for name, each in agent.function(A40).gpu.vgpus.items()}
    assert sorted(cut.values()) == ["NVIDIA A40-12C", "NVIDIA A40-24C"]
    assert [cloud.offered(site.provider("cn1", A40), name) for name in (LARGE, SMALL)] == [0, 1]

    mdevs = {name: (mdev.parent, mdev.type) for name, mdev in agent.kernel.mdevs.items()}
    variables = {"ARQS": json.dumps(given(cloud, uuid)), "MDEVS": json.dumps(mdevs), "RESULT": tmp_path / "domain.xml"}
    stack.run("python", "-m", "unittest", "vgpu_domain.Boot", PYTHONPATH=stack.HERE / "peer", MDEV="", **variables)
    sources = ElementTree.parse(variables["RESULT"]).iterfind("devices/hostdev[@type='mdev']/source/address")
    assert sorted(each.get("uuid") for each in sources) == sorted(cut)

    assert refused(cloud, flavor)  # cn2 has room, but only in VFs that Nova would take from their driver
    cloud.delete(uuid)
    until(lambda: cloud.offered(site.provider("cn1", A40), "CUSTOM_VGPU_A40_48Q") == 1)


@pytest.mark.only("whole")
def test_neither_sides_plain_vgpu_request_lands_on_the_others_gpu(site, cloud, a40s):
    ours, name = site.provider("cn1", A40), "cn2_pci_0000_84_00_0"
    body = {"uuid": str(uuid4()), "name": name, "parent_provider_uuid": cloud.provider("cn2")["uuid"]}
    cloud.call("placement", "POST", "/resource_providers", body)  # as Nova's libvirt driver reports a GPU
    try:
        until(lambda: cloud.set_part(name, "inventories", {"VGPU": {"total": 1}}).status == 200)
        until(lambda: cloud.set_part(name, "traits", ["OWNER_NOVA"]).status == 200)
        profile = cloud.flavor("our-vgpu", {"resources:VGPU": "1"})
        servers = [cloud.boot(profile) for _ in range(4)]
        assert cloud.part(ours, "usages")["VGPU"] == 4 and refused(cloud, profile)
        cloud.delete(servers[0])
        until(lambda: cloud.offered(ours, "VGPU") == 1)
        bare = cloud.flavor("novas-vgpu", **{"resources:VGPU": "1"})
        assert body["uuid"] in cloud.allocations(cloud.boot(bare)) and refused(cloud, bare)
    finally:
        delete_servers(cloud)
        until(lambda: cloud.attempt("placement", "DELETE", f"/resource_providers/{body['uuid']}").status == 204)


@pytest.mark.only("beside")
def test_beside_a_stock_placement_a_gpu_has_its_default_type_only(site, cloud, a40s):
    assert list(cloud.part(site.provider("cn1", A40), "inventories")) == [SMALL]
    assert until(lambda: cloud.inventory(site.provider("cn2", A40), SMALL))["reserved"] == 4
    cloud.boot(cloud.flavor("two-fixed", {f"resources:{SMALL}": "2"}))
    assert [each.type.name for each in site.agent("cn1").function(A40).gpu.vgpus.values()] == ["NVIDIA A40-12C"] * 2
    assert refused(cloud, cloud.flavor("novas-vgpu", **{"resources:VGPU": "1"}))
