"""Devices stay with their servers, and come back when those are gone."""

import json
from contextlib import contextmanager
from uuid import uuid4

import pytest

from tests.harness import until
from tests.openstack import stack
from tests.openstack.cloud import ARQS, FAKE, UNBIND, binding
from tests.openstack.deployment import evacuate, given, revive


def bind_as_nova(site, instance):
    cloud = site.cloud
    asked = {"device_profile_name": cloud.flavor("one", FAKE)}
    arq = cloud.call("accelerator", "POST", ARQS, asked, service=True)["arqs"][0]["uuid"]
    patch = {arq: binding("cn1", cloud.provider(site.provider("cn1"))["uuid"], instance)}
    assert cloud.attempt("accelerator", "PATCH", ARQS, patch, service=True).status == 202
    return arq


def complaints(site, words):
    return site.server.log.read_text().count(words)


@contextmanager
def after_the_last_sweep(site):
    """There is one at each start. It is over when it has released the newest ARQ."""
    cloud = site.cloud
    port = cloud.port(cloud.flavor("one", FAKE))
    newest = cloud.boot(cloud.flavor("plain"), port=port)
    site.server.stop()
    cloud.call("network", "DELETE", f"/v2.0/ports/{port}")
    with site.reconfigured("sweep_interval = 2", "sweep_interval = 3600"):
        until(lambda: not cloud.arqs(newest))
        yield


def test_nobody_takes_a_device_from_a_running_server(cloud):
    uuid = cloud.boot(cloud.flavor("one", FAKE))
    arq = cloud.arqs(uuid)[0]["uuid"]
    tries = [("PATCH", ARQS, {arq: UNBIND}), ("DELETE", f"{ARQS}?arqs={arq}"), ("DELETE", f"{ARQS}?instance={uuid}")]
    for user in ("demo", "admin", "nova"):
        for each in tries:
            reply = cloud.attempt("accelerator", *each, user=user)
            assert reply.status == 403 and "deleting or shelving a server" in reply.body["error_message"]
    assert cloud.arqs(uuid, user="alt") == []
    assert cloud.attempt("accelerator", "GET", f"{ARQS}/{arq}", user="alt").status == 404
    assert (cloud.act(uuid, "os-stop"), cloud.act(uuid, "os-start")) == ("SHUTOFF", "ACTIVE")
    assert [each["uuid"] for each in given(cloud, uuid)] == [arq]


@pytest.mark.parametrize("move", [pytest.param("unshelve", marks=pytest.mark.brief), "evacuate"])
def test_the_owner_keeps_control_after_an_admin_has_moved_the_server(cloud, move):
    uuid = cloud.boot(cloud.flavor("one", FAKE))
    if move == "evacuate":
        evacuate(cloud, uuid)
    else:
        cloud.act(uuid, "shelve", user="admin")
        cloud.act(uuid, "unshelve", user="admin")
    if cloud.server(uuid)["status"] == "ACTIVE":  # an evacuated one is stopped already
        cloud.act(uuid, "os-stop")
    given(cloud, uuid)
    assert cloud.act(uuid, "os-start") == "ACTIVE"
    assert [arq["state"] for arq in given(cloud, uuid)] == ["Bound"]
    until(lambda: cloud.arqs(uuid, user="demo"))
    cloud.delete(uuid)
    assert cloud.arqs(uuid) == []


@pytest.mark.brief
def test_the_advice_after_an_evacuation_resolves_the_finding(site, cloud):
    uuid = cloud.boot(cloud.flavor("one", FAKE))
    source_host = evacuate(cloud, uuid)
    arqs = cloud.arqs(uuid)
    (finding,) = until(site.server.admin.audit, pause=0.25)
    assert (finding.kind, finding.subject) == ("allocation_without_arq", uuid)
    assert f"Start nova-compute on {source_host}" in finding.fix
    revive(cloud, source_host)
    assert site.findings() == []
    assert cloud.arqs(uuid) == arqs, f"the ARQs were {arqs}"


@pytest.mark.only("beside")
@pytest.mark.brief
def test_a_server_that_was_deleted_during_an_outage_gives_its_device_back(site, cloud):
    lost, kept = (cloud.boot(cloud.flavor("one", FAKE)) for _ in range(2))
    site.server.kill()
    try:
        cloud.delete(lost)
    finally:
        site.server.start()
    until(lambda: not cloud.arqs(lost) and sum(site.offered()) == 31)
    assert complaints(site, f"of instance {lost}: its server does not exist") == 1
    assert len(cloud.arqs(kept)) == 1


@pytest.mark.only("whole")
def test_a_delete_that_nova_could_not_finish_without_placement_can_be_repeated(site, cloud):
    uuid = cloud.boot(cloud.flavor("one", FAKE))
    site.server.kill()
    try:
        cloud.call("compute", "DELETE", f"/servers/{uuid}")
        until(lambda: cloud.server(uuid)["status"] == "ERROR", 120, 0.25)  # it is DELETED for a moment first
    finally:
        site.server.start()
    cloud.delete(uuid)
    until(site.at_rest)


@pytest.mark.only("whole")
def test_a_device_comes_back_although_novas_one_call_to_release_it_failed(site, cloud, tmp_path):
    uuid = cloud.boot(cloud.flavor("one", FAKE))
    (tmp_path / "policy.yaml").write_text('"cyborg:arq:delete": "!"')
    with site.reconfigured("[keystone]", f'policy = "{tmp_path}/policy.yaml"\n[keystone]'):
        cloud.delete(uuid)
        until(site.at_rest)
    assert complaints(site, f"of instance {uuid}: its server does not exist") == 1


@pytest.mark.parametrize("flavor_groups", [(), (FAKE,)], ids=["alone", "with_the_same_profile_in_the_flavor"])
def test_a_port_that_was_deleted_in_neutron_gives_its_device_back(site, cloud, flavor_groups):
    port = cloud.port(cloud.flavor("one", FAKE))
    uuid = cloud.boot(cloud.flavor("one" if flavor_groups else "plain", *flavor_groups), port=port)
    ports = cloud.call("network", "GET", f"/v2.0/ports/{port}")["port"]["binding:profile"]["arq_uuid"]
    flavors = [arq["uuid"] for arq in cloud.arqs(uuid) if arq["uuid"] != ports]
    assert site.findings() == []
    cloud.call("network", "DELETE", f"/v2.0/ports/{port}")
    until(lambda: sum(site.offered()) == 32 - len(flavor_groups))
    assert [arq["uuid"] for arq in cloud.arqs(uuid)] == flavors
    assert any("VCPU" in amounts for amounts in cloud.allocations(uuid).values())


@pytest.mark.brief
def test_a_member_cannot_free_a_device_by_disowning_its_port(site, cloud):
    port = cloud.port(cloud.flavor("one", FAKE))
    uuid = cloud.boot(cloud.flavor("plain"), port=port)
    cloud.call("network", "PUT", f"/v2.0/ports/{port}", {"port": {"device_id": ""}}, user="demo")
    with after_the_last_sweep(site):
        assert len(cloud.arqs(uuid)) == 1
        findings = json.loads(site.server.cli("audit", "--json").stdout)
    assert [(each["kind"], each["subject"]) for each in findings] == [("port_of_another_server", port)]
    cloud.call("network", "DELETE", f"/v2.0/ports/{port}")


def test_a_shelved_server_keeps_no_device(site, cloud):
    uuid = cloud.boot(cloud.flavor("one", FAKE))
    cloud.act(uuid, "shelve")
    bind_as_nova(site, uuid)  # as an unshelve does that then fails
    until(lambda: complaints(site, f"of instance {uuid}: its server is SHELVED_OFFLOADED"))
    assert cloud.act(uuid, "unshelve") == "ACTIVE"


@pytest.mark.only("whole")
def test_a_404_that_comes_of_lacking_rights_releases_nothing(site, cloud):
    uuid = cloud.boot(cloud.flavor("one", FAKE))
    assert cloud.attempt("compute", "GET", f"/servers/{uuid}", user="humble").status == 404
    error_count = complaints(site, "Nova answered 403")
    with site.reconfigured('username = "splice"', 'username = "humble"'):
        unknown = bind_as_nova(site, str(uuid4()))
        until(
            lambda: complaints(site, "Nova answered 403") >= error_count + 2, 120
        )  # two sweeps; one is logged a minute
        assert {arq["uuid"] for arq in cloud.arqs()} == {unknown, cloud.arqs(uuid)[0]["uuid"]}


@pytest.mark.only("whole")
def test_a_bind_never_waits_for_nova_and_its_silence_releases_nothing(site, cloud):
    instance, before = str(uuid4()), complaints(site, "timed out")
    cloud.flavor("one", FAKE)
    with site.reconfigured("[nova]", "timeout = 2\n[nova]"):
        with stack.paused("nova-api"):
            asked = cloud.call("accelerator", "POST", ARQS, {"device_profile_name": "one"}, service=True)["arqs"][0]
            patch = {asked["uuid"]: binding("cn1", cloud.provider(site.provider("cn1"))["uuid"], instance)}
            assert cloud.attempt("accelerator", "PATCH", ARQS, patch, service=True).status == 202
            until(lambda: complaints(site, "timed out") >= before + 2)
            assert [arq["state"] for arq in cloud.arqs(instance)] == ["Bound"]
        until(lambda: not cloud.arqs(instance))


def test_a_bind_for_an_unknown_instance_is_released_but_one_made_without_nova_is_not(site, cloud):
    own = site.server.admin.create_request(cloud.flavor("one", FAKE))
    with after_the_last_sweep(site):
        instance = str(uuid4())
        bind_as_nova(site, instance)
        until(lambda: not cloud.arqs(instance))
    assert site.server.admin.request(own.uuid).state == "bound"
    site.server.admin.delete_request(own.uuid)


@pytest.mark.brief
def test_a_host_whose_agent_is_dead_is_not_offered(site, cloud):
    site.agent("cn1").stop()
    try:
        until(lambda: site.offered() == [0, 16])
        assert {cloud.host(cloud.boot(cloud.flavor("one", FAKE))) for _ in range(2)} == {"cn2"}
    finally:
        site.agent("cn1").start()
    until(lambda: site.offered() == [16, 14])


def test_an_audit_lists_what_disagrees(site, cloud):
    stripped, unclaimed = (cloud.boot(cloud.flavor("one", FAKE)) for _ in range(2))
    port, doomed = cloud.port("one"), cloud.port("one")
    ported, portless = (cloud.boot(cloud.flavor("plain"), port=each) for each in (port, doomed))
    assert site.server.cli("audit").returncode == 0
    with after_the_last_sweep(site):
        for uuid in (stripped, ported):
            cloud.call("accelerator", "DELETE", f"{ARQS}?instance={uuid}", service=True)
        cloud.call("placement", "DELETE", f"/allocations/{unclaimed}")
        orphan = cloud.arqs(portless)[0]["uuid"]
        cloud.call("network", "DELETE", f"/v2.0/ports/{doomed}")
        done = site.server.cli("audit", "--json")
    assert done.returncode == 3
    assert {(each["kind"], each["subject"]) for each in json.loads(done.stdout)} == {
        ("server_without_arq", stripped),
        ("allocation_without_arq", stripped),
        ("port_without_arq", port),
        ("allocation_without_arq", ported),
        ("arq_without_allocation", unclaimed),
        ("orphaned_arq", orphan),
    }
