"""A server never starts without a device that it asked for, at whichever moment its bind fails."""

import pytest

from tests.harness import until
from tests.openstack import stack
from tests.openstack.cloud import FAKE
from tests.openstack.deployment import GPU, GPUS, evacuate, given


def set_gpus(site, **knobs):
    for host in site.fleet:
        for address in GPUS:
            host.set(address, **knobs)


def states(cloud, uuid):
    return sorted(arq["state"] for arq in cloud.arqs(uuid))


def never_started(uuid):
    return not list(stack.DATA.glob(f"*/{uuid}.json"))


def nova_waits(cloud, uuid):
    """Until a compute has begun to build a server whose bind has not ended."""
    until(lambda: cloud.host(uuid) and "BindStarted" in states(cloud, uuid))


def test_a_bind_that_is_refused_leaves_no_request(site, cloud):
    uuid = cloud.launch(cloud.flavor("programmed", FAKE | {"accel:bitstream_id": "a"}))
    fault = cloud.settled(uuid)["fault"]["message"]
    assert ("No valid host" in fault) != site.beside, fault  # our own solver offers no device that cannot be programmed
    assert never_started(uuid) and cloud.arqs() == []


@pytest.mark.brief
def test_a_failure_before_nova_looks_stops_the_boot(site, cloud):
    set_gpus(site, bind_fails=True)
    with stack.paused(*stack.COMPUTES):
        uuid = cloud.launch(cloud.flavor("mixed", FAKE, GPU))
        until(lambda: states(cloud, uuid) == ["BindFailed", "Bound"])
    assert "accelerator" in cloud.settled(uuid)["fault"]["message"]
    assert never_started(uuid) and cloud.arqs(uuid) == []


def test_a_failure_while_nova_waits_stops_the_boot(site, cloud):
    set_gpus(site, bind_fails=True, bind_seconds=4)
    uuid = cloud.launch(cloud.flavor("gpu", GPU))
    nova_waits(cloud, uuid)
    assert "accelerator" in cloud.settled(uuid)["fault"]["message"]
    assert never_started(uuid)


@pytest.mark.only("whole")
@pytest.mark.parametrize(("fails", "outcome", "status"), [(True, "BindFailed", "ERROR"), (False, "Bound", "ACTIVE")])
def test_an_outcome_reaches_nova_although_it_was_away_and_splice_was_killed(site, cloud, fails, outcome, status):
    set_gpus(site, bind_fails=fails, bind_seconds=6)
    uuid = cloud.launch(cloud.flavor("gpu", GPU))
    nova_waits(cloud, uuid)
    stack.stop("nova-api")
    try:
        until(lambda: states(cloud, uuid) == [outcome])
        site.server.kill()
        site.server.start()
    finally:
        stack.start("nova-api")
    assert cloud.settled(uuid)["status"] == status
    assert never_started(uuid) == fails


def test_an_unshelve_waits_for_a_slow_device_and_stops_for_a_failed_one(site, cloud):
    uuid = cloud.boot(cloud.flavor("mixed", FAKE, GPU))
    given(cloud, uuid)
    cloud.act(uuid, "shelve")
    until(site.at_rest)
    set_gpus(site, bind_seconds=3)
    assert cloud.act(uuid, "unshelve") == "ACTIVE"
    assert [arq["state"] for arq in given(cloud, uuid)] == ["Bound", "Bound"]

    set_gpus(site, bind_seconds=0)
    cloud.act(uuid, "shelve")
    until(site.at_rest)
    set_gpus(site, bind_seconds=2, bind_fails=True)
    assert cloud.act(uuid, "unshelve") == "SHELVED_OFFLOADED"
    assert never_started(uuid)
    assert cloud.arqs(uuid) == []


@pytest.mark.only("whole")
def test_a_failure_during_an_evacuation_stops_it(site, cloud):
    uuid = cloud.boot(cloud.flavor("mixed", FAKE, GPU))
    given(cloud, uuid)
    (other,) = set(stack.HOSTS) - {cloud.host(uuid)}
    for address in GPUS:
        site.agent(other).set(address, bind_fails=True, bind_seconds=2)
    evacuate(cloud, uuid)
    assert cloud.server(uuid)["status"] == "ERROR"
    assert never_started(uuid)
    until(lambda: not cloud.arqs(uuid))  # they name devices of a host that the server never reached
