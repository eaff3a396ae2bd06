"""Stock nova-scheduler with Splice's filter and weigher."""

from contextlib import contextmanager

import pytest
from msgspec.structs import replace

from tests.harness import until
from tests.openstack import stack
from tests.openstack.deployment import AGENTS, GPU, GPUS, given

SHINY = GPU | {"trait:CUSTOM_SHINY": "preferred"}


@pytest.fixture(scope="module")
def advised(deployment):
    with stack.advised():
        yield


@contextmanager
def shiny(site, host, address):
    name, cloud = site.provider(host, address), site.cloud
    before = cloud.part(name, "traits")
    cloud.call("placement", "PUT", "/traits/CUSTOM_SHINY")
    assert cloud.set_part(name, "traits", [*before, "CUSTOM_SHINY"]).status == 200
    until(lambda: "CUSTOM_SHINY" in site.server.admin.device(name).traits)
    try:
        yield cloud.provider(name)["uuid"]
    finally:
        until(lambda: cloud.set_part(name, "traits", before).status == 200)
        until(lambda: "CUSTOM_SHINY" not in site.server.admin.device(name).traits)


@pytest.mark.brief
def test_eight_guests_of_one_call_fit_one_host_with_eight_gpus(advised, site, cloud):
    card = site.agent("cn1").function(GPUS[0]).card
    more = [replace(card, address=f"0000:c{number}:00.0") for number in range(6)]
    with site.equipped("cn1", more):
        site.server.admin.drain_host("cn2")
        try:
            until(lambda: sum(cloud.offered(site.provider("cn1", each.address), "PGPU") for each in more) == 6)
            until(lambda: all(site.offered(address, "PGPU") == [1, 0] for address in GPUS))
            cloud.launch(cloud.flavor("gpu", GPU), min_count=8)
            servers = until(lambda: len(found := cloud.servers()) == 8 and found)
            assert {cloud.settled(server["id"])["status"] for server in servers} == {"ACTIVE"}
            assert len({(arq["hostname"], arq["attach_handle_info"]["bus"]) for arq in cloud.arqs()}) == 8
        finally:
            site.server.admin.resume_host("cn2")


@pytest.mark.parametrize("host", AGENTS)
def test_a_preferred_device_beats_novas_own_weighers_and_excludes_none(advised, site, cloud, host):
    cloud.boot(cloud.flavor("plain"), user="admin", host=host)  # so that Nova alone would take the other
    with shiny(site, host, GPUS[1]) as wanted:
        flavor = cloud.flavor("shiny", SHINY)
        assert [arq["device_rp_uuid"] for arq in given(cloud, cloud.boot(flavor))] == [wanted]
        assert len(given(cloud, cloud.boot(flavor))) == 1


@pytest.mark.only("beside")
def test_scheduling_goes_on_while_splice_does_not_answer(advised, site, cloud):
    """Nova needs Splice before and after it schedules, so Splice is away for just that step."""
    flavor, log = cloud.flavor("gpu", GPU), stack.log("nova-scheduler-advised")
    seen = len(log.read_text())
    with stack.paused("nova-conductor"):
        uuid = cloud.launch(flavor)
        site.pause(True)
    try:
        until(lambda: cloud.allocations(uuid), pause=0.25)
    finally:
        site.pause(False)
    assert "Scheduling without Splice's advice" in log.read_text()[seen:]
    assert cloud.settled(uuid)["status"] == "ACTIVE"
