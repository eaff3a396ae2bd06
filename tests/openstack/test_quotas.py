"""Quotas and explanations, for the servers that Nova schedules."""

import pytest

from tests.openstack.cloud import FAKE
from tests.openstack.deployment import GPU, evacuate

pytestmark = pytest.mark.only("whole")


def explained(site, uuid):
    """Why a server failed, by the id of the request that created it."""
    assert "No valid host" in site.cloud.settled(uuid)["fault"]["message"]
    (action,) = site.cloud.call("compute", "GET", f"/servers/{uuid}/os-instance-actions")["instanceActions"]
    return site.server.admin.explain_request(action["request_id"]).text


@pytest.mark.brief
def test_an_operator_can_ask_why_nova_found_no_host(site, cloud):
    text = explained(site, cloud.launch(cloud.flavor("three-gpus", GPU, GPU, GPU)))
    assert "fewer than 3 free" in text, text


def test_a_quota_stops_a_second_server_but_not_an_evacuation(site, cloud):
    site.server.admin.set_quota("demo", {"FPGA": 1})
    try:
        first = cloud.boot(cloud.flavor("one", FAKE))
        assert "may have 1 FPGA" in explained(site, cloud.launch("one"))
        source = evacuate(cloud, first)
        assert cloud.server(first)["status"] == "SHUTOFF" and cloud.host(first) != source
    finally:
        site.server.admin.delete_quota("demo")
