"""An ARQ is released only after two separate sweeps have had Nova's or Neutron's own response."""

import asyncio
import re
from uuid import uuid4

import pytest

from splice.model.errors import Unavailable
from splice.openstack import settings
from splice.openstack.cloud import Cloud
from splice.openstack.not_found import call_provider
from tests.harness import until
from tests.openstack_mock.cloud import (
    PROXY_NOT_FOUND,
    MockCloud,
    Response,
    create_not_found_response,
    create_server_response,
)
from tests.openstack_mock.deployment import start_deployment


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with start_deployment(tmp_path_factory.mktemp("orphans"), "sweep_interval = 0.1") as deployment:
        yield deployment


def test_only_two_consecutive_responses_of_nova_or_neutron_release_an_arq(deployment):
    cloud, instances = deployment.cloud, {}

    def add_case(name, create_responses, **device):
        instance = instances[name] = str(uuid4())
        cloud.responses[f"/nova/servers/{instance}"] = [create_server_response(instance, status="BUILD")]
        deployment.bind_arq(instance, **device)
        pending_responses[f"/nova/servers/{instance}"] = create_responses(instance)

    pending_responses, running, missing = {}, create_server_response, create_not_found_response
    add_case("proxy's 404", lambda uuid: [PROXY_NOT_FOUND])
    add_case("gateway's JSON 404", lambda uuid: [Response(404, {"message": f"No route for /servers/{uuid}"})])
    add_case("Nova's 404 for a route", lambda uuid: [Response(404, {"itemNotFound": {"message": "Not found."}})])
    add_case("Nova's 404 once", lambda uuid: [missing(uuid), running(uuid)])
    add_case("Nova's 404 twice, apart", lambda uuid: [missing(uuid), running(uuid), missing(uuid), running(uuid)])
    add_case("Nova's 404, then a proxy's", lambda uuid: [missing(uuid), PROXY_NOT_FOUND])
    add_case("no host once", lambda uuid: [running(uuid, host=None), running(uuid)])
    add_case("no port once", lambda uuid: [running(uuid, profile=None), running(uuid)])
    add_case("deleted", lambda uuid: [missing(uuid)], device_name="cn1_0000:01:00.0", profile="disk")
    add_case("no host", lambda uuid: [running(uuid, host=None)])
    add_case("no port", lambda uuid: [running(uuid, profile=None)])
    cloud.request_counts.clear()
    cloud.responses |= pending_responses
    longest_case = instances["Nova's 404 twice, apart"]
    until(
        lambda: (
            cloud.request_counts[f"/nova/servers/{longest_case}"] >= 5 or not deployment.list_arq_uuids(longest_case)
        ),
        pause=0.2,
    )

    released = {name for name, instance in instances.items() if not deployment.list_arq_uuids(instance)}
    assert released == {"deleted", "no host", "no port"}
    log = deployment.server.log.read_text()
    assert "That is not Nova's own response" in log
    assert "The release erases the NVMe drive cn1_0000:01:00.0" in log
    assert "NVMe drive cn1_0000:01:00.0 will be erased" in log


def test_a_404_for_an_event_releases_nothing_while_nova_has_the_server(deployment):
    cloud, instance = deployment.cloud, str(uuid4())
    cloud.event_codes[instance] = 404
    cloud.responses[f"/nova/servers/{instance}"] = [create_server_response(instance)]
    arq_uuid = deployment.bind_arq(instance)
    cloud.request_counts.clear()
    until(lambda: cloud.request_counts["/nova/os-server-external-events"] >= 2)
    assert deployment.list_arq_uuids(instance) == [arq_uuid]
    del cloud.event_codes[instance]


def test_a_proxys_404_for_an_image_download_is_retried(deployment):
    cloud, image_id = deployment.cloud, str(uuid4())
    image = {"id": image_id, "visibility": "public", "owner": None, "checksum": "0" * 32}
    cloud.responses["/glance/v2/images"] = [Response(200, {"images": [image]})]
    deployment.server.admin.create_profile("image", [{"resources:FPGA": 1, "accel:bitstream_id": image_id}])
    until(lambda: cloud.request_counts[f"/glance/v2/images/{image_id}/file"] >= 2)
    log_lines = until(lambda: re.findall(f"{image_id}/file.*", deployment.server.log.read_text()))
    assert all(line.endswith("It will be tried again.") for line in log_lines)
    cloud.responses["/glance/v2/images"] = [Response(200, {"images": []})]


@pytest.fixture(scope="module")
def mock_and_client():
    with MockCloud() as mock:
        keystone = settings.Keystone(f"{mock.url}/v3", "user", "password")
        yield mock, Cloud(keystone, settings.Nova(), settings.Endpoint(), f"{mock.url}/placement")


@pytest.mark.parametrize(
    "response",
    [
        PROXY_NOT_FOUND,
        Response(404, b""),
        Response(404, b"\xff"),
        Response(200, b""),
        Response(200, b"<html>Maintenance</html>"),
        Response(200, None),
        Response(200, {}),
        Response(200, []),
        Response(200, {"server": None, "servers": None, "ports": None}),
        Response(204, b""),
        Response(304, b""),
    ],
    ids=lambda response: f"{response.status} {response.body}",
)
def test_a_proxys_response_is_an_error_and_not_an_absence(mock_and_client, response):
    (mock, client), uuid = mock_and_client, str(uuid4())
    for path, call in {
        f"/nova/servers/{uuid}": lambda: client.server(uuid),
        "/nova/servers": client.check_sight,
        "/nova/servers/detail": client.servers,
        "/neutron/v2.0/ports": client.accelerator_ports,
    }.items():
        mock.responses[path] = [response]
        with pytest.raises(Unavailable):
            asyncio.run(call())
        assert mock.request_counts.pop(path) == 1


def test_a_provider_is_missing_only_if_placement_names_it(mock_and_client):
    (mock, client), uuid = mock_and_client, str(uuid4())
    details = ("The resource could not be found.", f"No resource provider with uuid {uuid} found for delete")
    responses = [Response(404, {"errors": [{"status": 404, "detail": detail}]}) for detail in details]
    mock.responses[f"/placement/resource_providers/{uuid}"] = [PROXY_NOT_FOUND, *responses]
    for _ in range(2):
        with pytest.raises(Unavailable, match="not Placement's own response"):
            asyncio.run(call_provider(client.placement, "DELETE", uuid))
    assert asyncio.run(call_provider(client.placement, "DELETE", uuid)) is None
