"""`splice audit` gives the right advice after an evacuation, and names each drive that its advice erases."""

from uuid import uuid4

import pytest

from tests.harness import until
from tests.openstack.cloud import ARQS, UNBIND
from tests.openstack_mock.cloud import Response, create_not_found_response, create_server_response
from tests.openstack_mock.deployment import start_deployment


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with start_deployment(tmp_path_factory.mktemp("audit"), "sweep_interval = 3600") as deployment:
        yield deployment


def get_advice(deployment, servers, ports=()):
    """Return the advice by kind of finding, while Nova lists `servers` and Neutron lists `ports`."""
    responses = deployment.cloud.responses
    responses["/nova/servers/detail"] = [Response(200, {"servers": [server.body["server"] for server in servers]})]
    responses["/neutron/v2.0/ports"] = [Response(200, {"ports": list(ports)})]
    return {finding.kind: finding.fix for finding in deployment.server.admin.audit()}


@pytest.fixture
def instance(deployment):
    uuid = str(uuid4())
    deployment.cloud.responses[f"/nova/servers/{uuid}"] = [create_not_found_response(uuid)]
    # The audit skips an ARQ that changes during it, as it does when Nova accepts its event.
    deployment.cloud.event_codes[uuid] = 400
    yield uuid
    deployment.claim_devices(uuid, {})
    deployment.call_as_nova("DELETE", f"/accelerator/v2/accelerator_requests?instance={uuid}")
    until(lambda: deployment.server.all_free(2))


@pytest.mark.parametrize(
    ("key", "resource_class", "profile"), [("FakeDevice", "FPGA", "one"), ("0000:01:00.0", "CUSTOM_DISK", "disk")]
)
def test_after_an_evacuation_the_advice_is_to_start_nova_compute(deployment, instance, key, resource_class, profile):
    deployment.claim_devices(instance, {f"cn1_{key}": resource_class, f"cn2_{key}": resource_class})
    deployment.bind_arq(instance, f"cn2_{key}", profile)
    ((kind, advice),) = get_advice(deployment, [create_server_response(instance, "cn2", profile)]).items()
    assert kind == "allocation_without_arq"
    assert "Start nova-compute on cn1" in advice and "helve" not in advice
    assert (f"NVMe drive cn1_{key} is erased" in advice) == (profile == "disk")


def test_all_advice_that_erases_a_drive_names_it(deployment, instance):
    drive = "cn1_0000:02:00.0"
    deployment.claim_devices(instance, {drive: "CUSTOM_DISK"})
    arq_uuid = deployment.bind_arq(instance, drive, "disk")
    advice = get_advice(deployment, [])
    advice |= get_advice(deployment, [create_server_response(instance, "cn2", "disk")])
    ports = [
        {"id": "reassigned", "device_id": "", "binding:profile": {"arq_uuid": arq_uuid}},
        {"id": "unbound", "device_id": instance, "binding:profile": {"arq_uuid": str(uuid4())}},
    ]
    deployment.claim_devices(instance, {"cn1_FakeDevice": "FPGA"})
    advice |= get_advice(deployment, [create_server_response(instance, "cn1", "one")], ports)
    assert {kind for kind, text in advice.items() if f"erases the NVMe drive {drive}" in text} == {
        "allocation_without_arq",
        "arq_on_another_host",
        "arq_without_allocation",
        "orphaned_arq",
        "port_of_another_server",
        "port_without_arq",
        "server_without_arq",
    }


def test_advice_mentions_no_erase_without_a_drive(deployment, instance):
    deployment.claim_devices(instance, {"cn1_FakeDevice": "FPGA"})
    deployment.bind_arq(instance)
    advice = get_advice(deployment, [create_server_response(instance, "cn2")])
    assert advice == {"arq_on_another_host": "Shelve and unshelve the server."}


def test_the_advice_to_a_caller_without_a_service_token_names_the_drive(deployment, instance):
    drive, path = "cn1_0000:02:00.0", f"/accelerator/v2{ARQS}"
    deployment.claim_devices(instance, {drive: "CUSTOM_DISK"})
    arq_uuid = deployment.bind_arq(instance, drive, "disk")
    for method, query, body in (
        ("PATCH", "", {arq_uuid: UNBIND}),
        ("DELETE", f"?instance={instance}", None),
        ("DELETE", f"?arqs={arq_uuid}", None),
    ):
        reply = deployment.server.http(method, path + query, body, "token")
        assert reply.status == 403 and f"erases the NVMe drive {drive}" in reply.body["error_message"]
