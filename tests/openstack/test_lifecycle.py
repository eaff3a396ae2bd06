"""What tenants and operators do every day."""

import json

import pytest

from tests.harness import until
from tests.openstack import stack
from tests.openstack.cloud import FAKE
from tests.openstack.deployment import GPU, OPENRC, evacuate, given

SEVERAL = (FAKE | {"resources:FPGA": "2"}, GPU, GPU, {"resources:CUSTOM_MDEV_NVIDIA_11": "1"})


def attached(cloud, uuid, count):
    """Check that the hypervisor got exactly what is bound and claimed, and return the handles."""
    arqs, host = given(cloud, uuid), cloud.host(uuid)
    assert [(arq["state"], arq["hostname"]) for arq in arqs] == [("Bound", host)] * count
    assert {arq["uuid"] for arq in arqs} == {arq["uuid"] for arq in cloud.arqs(uuid)}
    claimed = cloud.allocations(uuid)
    for provider in (used := [arq["device_rp_uuid"] for arq in arqs]):
        assert sum(claimed[provider].values()) == used.count(provider)
    handles = {json.dumps(arq["attach_handle_info"], sort_keys=True) for arq in arqs}
    assert len(handles) == count and all(arq["attach_handle_type"] for arq in arqs)
    return handles


@pytest.mark.parametrize(
    ("name", "groups", "count"), [("one", (FAKE,), 1), pytest.param("several", SEVERAL, 5, marks=pytest.mark.brief)]
)
def test_a_server_has_its_accelerators_all_its_life(site, cloud, name, groups, count):
    uuid = cloud.boot(cloud.flavor(name, *groups))
    handles = attached(cloud, uuid, count)
    assert cloud.act(uuid, "os-stop") == "SHUTOFF"
    steps = [("os-start", None), ("reboot", {"type": "SOFT"}), ("reboot", {"type": "HARD"})]
    for action, argument in [*steps, ("rebuild", {"imageRef": cloud.image})]:
        assert cloud.act(uuid, action, argument) == "ACTIVE"
        assert attached(cloud, uuid, count) == handles

    assert cloud.act(uuid, "shelve") == "SHELVED_OFFLOADED"
    assert cloud.arqs(uuid) == []
    until(site.at_rest)
    assert cloud.act(uuid, "unshelve") == "ACTIVE"
    attached(cloud, uuid, count)

    assert evacuate(cloud, uuid) != cloud.host(uuid)
    attached(cloud, uuid, count)
    cloud.delete(uuid)
    assert cloud.arqs(uuid) == []


def test_a_port_gets_a_function_on_its_physical_network(cloud):
    port = cloud.port(cloud.flavor("vf", {"resources:CUSTOM_VF": "1"}))
    uuid = cloud.boot(cloud.flavor("one", FAKE), port=port)
    (arq,) = [arq for arq in cloud.arqs(uuid) if arq["device_profile_name"] == "vf"]
    address = "{domain}:{bus}:{device}.{function}".format(**arq["attach_handle_info"])
    bound = cloud.call("network", "GET", f"/v2.0/ports/{port}")["port"]["binding:profile"]
    assert bound == {"physical_network": "physnet1", "pci_slot": address, "arq_uuid": arq["uuid"]}
    cloud.delete(uuid)
    assert cloud.arqs(uuid) == []


@pytest.mark.only("whole")
def test_nova_itself_refuses_to_resize_migrate_or_attach(cloud):
    uuid = cloud.boot(cloud.flavor("one", FAKE))
    refused = [
        ("action", {"resize": {"flavorRef": cloud.flavor("plain")}}),
        ("action", {"migrate": None}),
        ("action", {"suspend": None}),
        ("action", {"os-migrateLive": {"host": None, "block_migration": "auto"}}),
        ("os-interface", {"interfaceAttachment": {"port_id": cloud.port("one")}}),
    ]
    assert [cloud.attempt("compute", "POST", f"/servers/{uuid}/{path}", body).status for path, body in refused] == [
        400
    ] * 5


def test_the_openstack_command_works_unchanged(cloud):
    def openstack(*arguments):
        return json.loads(stack.run("openstack", *arguments, "-f", "json", **OPENRC).stdout)

    assert openstack("accelerator", "device", "profile", "create", "typed", json.dumps([FAKE]))["name"] == "typed"
    flavor = cloud.flavor("typed", **{"accel:device_profile": "typed"})
    options = ("--os-compute-api-version", "2.95", "--flavor", flavor, "--image", "img", "--nic", "none")
    uuid = openstack("server", "create", *options, "guest")["id"]
    assert cloud.settled(uuid)["status"] == "ACTIVE"
    assert [(arq["state"], arq["instance_uuid"]) for arq in openstack("accelerator", "arq", "list")] == [
        ("Bound", uuid)
    ]
    assert len(openstack("accelerator", "device", "list")) == len(openstack("accelerator", "deployable", "list")) == 10
