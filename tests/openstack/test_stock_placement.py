"""Splice beside a stock Placement."""

import pytest

from tests.harness import until
from tests.openstack import stack
from tests.openstack.cloud import ARQS, FAKE, binding
from tests.openstack.deployment import GPU, GPUS

pytestmark = pytest.mark.only("beside")


@pytest.mark.brief
def test_whatever_is_lost_or_changed_there_is_repaired(site, cloud):
    emptied, inflated, deleted = site.provider("cn1"), site.provider("cn2"), site.provider("cn1", GPUS[0])
    assert cloud.set_part(emptied, "inventories", {}).status == 200
    assert cloud.set_part(inflated, "inventories", {"FPGA": {"total": 99}, "VGPU": {"total": 1}}).status == 200
    cloud.call("placement", "DELETE", f"/resource_providers/{cloud.provider(deleted)['uuid']}")
    until(site.at_rest)
    assert list(cloud.part(inflated, "inventories")) == ["FPGA"]
    assert "OWNER_CYBORG" in cloud.part(deleted, "traits")


def test_a_change_arrives_although_placement_was_down_and_splice_was_killed(site, cloud):
    agent, name = site.agent("cn1"), site.provider("cn1", GPUS[1])
    card = agent.function(GPUS[1]).card
    stack.stop("placement")
    agent.unplug(GPUS[1])
    until(lambda: site.server.admin.device(name).state == "missing")
    site.server.admin.forget_device(name)
    site.server.kill()
    site.server.start()
    stack.start("placement")
    until(lambda: cloud.provider(name) is None)
    agent.plug(card)


def test_a_trait_that_the_host_no_longer_reports_is_withdrawn(site, cloud):
    name = site.provider("cn2")
    site.agent("cn2").configure(traits=("CUSTOM_PASSING",))
    until(lambda: "CUSTOM_PASSING" in cloud.part(name, "traits"))
    site.agent("cn2").configure(traits=())
    until(lambda: "CUSTOM_PASSING" not in cloud.part(name, "traits"))


def test_a_budget_publishes_one_shape_and_reserves_what_another_takes(site, cloud):
    name, small = site.provider("cn2", "0000:81:00.0"), "CUSTOM_MDEV_NVIDIA_11"
    assert {kind: each["total"] for kind, each in cloud.part(name, "inventories").items()} == {small: 4}
    request = site.server.admin.create_request(cloud.flavor("large", {"resources:CUSTOM_MDEV_NVIDIA_12": "1"}), "cn2")
    until(lambda: cloud.inventory(name, small)["reserved"] == 2)
    site.server.admin.delete_request(request.uuid)
    until(lambda: cloud.offered(name, small) == 4)


def test_a_bound_unit_is_reserved_only_while_no_allocation_covers_it(site, cloud):
    uuid = cloud.boot(cloud.flavor("one", FAKE))
    name = site.provider(cloud.host(uuid))
    until(lambda: cloud.inventory(name)["reserved"] == 0)
    cloud.call("placement", "DELETE", f"/allocations/{uuid}")
    until(lambda: cloud.inventory(name)["reserved"] == 1)


def test_a_unit_that_is_being_cleaned_is_reserved_and_a_bind_to_it_waits(site, cloud):
    first, second = cloud.boot(cloud.flavor("gpu", GPU)), cloud.boot(cloud.flavor("plain"))
    host, (arq,) = cloud.host(first), cloud.arqs(first)
    address = "{domain}:{bus}:{device}.{function}".format(**arq["attach_handle_info"])
    site.agent(host).hold(address)
    with site.reconfigured("repair_interval = 2", "repair_interval = 3600"):
        cloud.call("accelerator", "DELETE", f"{ARQS}?instance={first}", service=True)
        cloud.delete(first)  # the claim goes well after the ARQ
        until(lambda: cloud.inventory(site.provider(host, address), "PGPU")["reserved"] == 1)
    with stack.paused("nova-api"):  # or the sweep would find that nothing asks for this ARQ
        new = cloud.call("accelerator", "POST", ARQS, {"device_profile_name": "gpu"}, service=True)["arqs"][0]["uuid"]
        cloud.call("accelerator", "PATCH", ARQS, {new: binding(host, arq["device_rp_uuid"], second)}, service=True)
        assert cloud.arqs(second)[0]["state"] == "BindStarted"
        site.agent(host).let_go()
        until(lambda: cloud.arqs(second)[0]["state"] == "Bound")
