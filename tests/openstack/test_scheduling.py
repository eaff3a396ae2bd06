"""How Nova's scheduler, conductor and computes treat our providers."""

from contextlib import contextmanager

import pytest

from tests.harness import until
from tests.openstack import stack
from tests.openstack.cloud import FAKE
from tests.openstack.deployment import AGENTS, GPU, GPUS, evacuate, given, revive


@contextmanager
def foreign_gpu(cloud):
    """A provider such as Nova makes for a GPU of its own."""
    new = {"name": "cn1_novas_gpu", "parent_provider_uuid": cloud.provider("cn1")["uuid"]}
    uuid = cloud.call("placement", "POST", "/resource_providers", new)["uuid"]
    assert cloud.set_part(new["name"], "inventories", {"PGPU": {"total": 8}}).status == 200
    yield uuid
    assert cloud.part(new["name"], "traits") == [] and cloud.inventory(new["name"], "PGPU")["total"] == 8
    cloud.call("placement", "DELETE", f"/resource_providers/{uuid}")


@pytest.mark.brief
def test_devices_hang_under_novas_root_whether_the_agent_has_the_short_or_the_full_name(site, cloud):
    for host in AGENTS:
        assert cloud.provider(site.provider(host))["parent_provider_uuid"] == cloud.provider(host)["uuid"]
        assert sorted(cloud.part(site.provider(host), "traits")) == ["CUSTOM_FAKE_DEVICE", "OWNER_CYBORG"]
        assert "OWNER_CYBORG" not in cloud.part(host, "traits")


@pytest.mark.only("whole")
@pytest.mark.brief
def test_a_bare_resource_in_a_flavor_gets_novas_device_and_never_ours(cloud):
    flavor = cloud.flavor("bare", **{"resources:PGPU": "1"})
    assert "No valid host" in cloud.settled(cloud.launch(flavor))["fault"]["message"]
    with foreign_gpu(cloud) as novas:
        uuid = cloud.boot(flavor)
        assert cloud.allocations(uuid)[novas] == {"PGPU": 1}
        cloud.delete(uuid)
        until(lambda: not cloud.allocations(uuid))


@pytest.mark.only("beside")
def test_an_audit_finds_the_bare_resource_that_a_stock_placement_let_through(site, cloud):
    uuid = cloud.boot(cloud.flavor("bare", **{"resources:PGPU": "1"}))
    assert site.findings() == [("allocation_without_arq", uuid)]


def test_a_profile_never_gets_one_of_novas_devices(cloud):
    with foreign_gpu(cloud):
        flavor = cloud.flavor("three-gpus", GPU, GPU, GPU)
        assert "No valid host" in cloud.settled(cloud.launch(flavor))["fault"]["message"]


def test_a_profile_may_prefer_or_forbid_a_trait_that_no_device_has(site, cloud):
    wishes = {
        "trait:CUSTOM_SHINY": "preferred",
        "trait:HW_GPU_API_VULKAN": "forbidden",
        "trait:CUSTOM_OLD": "forbidden",
    }
    flavor = cloud.flavor("choosy", FAKE | wishes)
    until(lambda: cloud.attempt("placement", "GET", "/traits/CUSTOM_OLD").status == 204)
    assert len(given(cloud, cloud.boot(flavor))) == 1
    (plain,), (novas,) = (
        cloud.call("accelerator", "GET", "/device_profiles?name=choosy", service=service)["device_profiles"][0][
            "groups"
        ]
        for service in (False, True)
    )
    assert plain == FAKE | wishes
    assert sorted(novas[key] for key in novas.keys() - plain) == ["forbidden"] * (not site.beside) + ["required"]


@pytest.mark.only("whole")
def test_nova_claims_our_first_candidate_on_the_host_that_it_chooses(cloud):
    query = "resourcesdevice_profile_0=PGPU:1&in_treedevice_profile_0="
    offers = {
        h: cloud.call("placement", "GET", f"/allocation_candidates?{query}{cloud.provider(h)['uuid']}") for h in AGENTS
    }
    uuid = cloud.boot(cloud.flavor("gpu", GPU))
    first = offers[cloud.host(uuid)]["allocation_requests"][0]
    assert [arq["device_rp_uuid"] for arq in given(cloud, uuid)] == list(first["allocations"])


def test_servers_that_are_created_together_never_share_a_unit(cloud):
    cloud.launch(cloud.flavor("one", FAKE), min_count=3)
    cloud.launch(cloud.flavor("gpu", GPU), min_count=2)
    until(lambda: len(cloud.servers()) == 5)
    assert {cloud.settled(server["id"])["status"] for server in cloud.servers()} == {"ACTIVE"}
    assert len({(arq["hostname"], *arq["attach_handle_info"].values()) for arq in cloud.arqs()}) == 5


@pytest.mark.brief
def test_a_reschedule_attaches_only_the_devices_of_the_last_host(cloud):
    flavor, refusal = cloud.flavor("one", FAKE), stack.DATA / "cn1/refuse"
    ballast = cloud.boot(cloud.flavor("plain"), user="admin", host="cn2")  # so that Nova tries cn1 first
    refusal.touch()
    try:
        uuid = cloud.boot(flavor)
    finally:
        refusal.unlink()
    assert f"[instance: {uuid}]" in stack.log("nova-compute-cn1").read_text()
    assert cloud.host(uuid) == cloud.host(ballast)
    assert [arq["hostname"] for arq in given(cloud, uuid)] == [arq["hostname"] for arq in cloud.arqs(uuid)] == ["cn2"]


def test_an_evacuated_server_claims_both_hosts_until_the_old_one_returns(site, cloud):
    uuid = cloud.boot(cloud.flavor("one", FAKE))
    source = evacuate(cloud, uuid)
    old, new = (cloud.provider(site.provider(host))["uuid"] for host in (source, cloud.host(uuid)))
    assert cloud.allocations(uuid).keys() >= {old, new}
    assert [arq["device_rp_uuid"] for arq in cloud.arqs(uuid)] == [new]
    refusal = cloud.attempt("placement", "DELETE", f"/resource_providers/{old}")
    assert (refusal.status, refusal.body["errors"][0]["code"]) == (409, "placement.resource_provider.inuse")
    assert site.findings() == [("allocation_without_arq", uuid)]
    revive(cloud, source)
    assert old not in cloud.allocations(uuid) and site.findings() == []


def test_an_operators_trait_stays_and_a_restarted_compute_changes_nothing(site, cloud):
    name = site.provider("cn1")
    cloud.call("placement", "PUT", "/traits/CUSTOM_GOLD")
    before = cloud.part(name, "traits")
    assert cloud.set_part(name, "traits", ["CUSTOM_GOLD"]).status == 200
    until(lambda: sorted(cloud.part(name, "traits")) == sorted([*before, "CUSTOM_GOLD"]))
    assert cloud.host(cloud.boot(cloud.flavor("gold", FAKE | {"trait:CUSTOM_GOLD": "required"}))) == "cn1"
    generation = until(lambda: cloud.offered(name) == 15 and cloud.provider(name)["generation"])
    site.agent("cn1").configure()
    stack.restart_nova("nova-compute-cn1")
    assert cloud.provider(name)["generation"] == generation
    assert " ERROR " not in stack.log("nova-compute-cn1").read_text().rpartition("Starting compute node")[2]
    assert cloud.set_part(name, "inventories", cloud.part(name, "inventories")).status == 200
    assert cloud.set_part(name, "traits", before).status == 200


def test_devices_go_with_a_deleted_compute_service_and_come_back_with_it(site, cloud):
    name = site.provider("cn2")
    before = cloud.provider(name)
    stack.stop("nova-compute-cn2")
    with site.reconfigured("repair_interval = 2", "repair_interval = 20"):
        until(site.at_rest)
        cloud.call("compute", "DELETE", f"/os-services/{cloud.compute_services(host='cn2')[0]['id']}")
        assert cloud.provider("cn2") is None and cloud.provider(name) is None
        assert ("device_not_in_placement", name) in site.findings()
    (stack.DATA / "cn2/compute_id").unlink()
    stack.restart_nova("nova-compute-cn2", "nova-scheduler")
    until(site.at_rest)
    after = cloud.provider(name)
    assert after["uuid"] == before["uuid"] and after["parent_provider_uuid"] != before["parent_provider_uuid"]
    assert len(given(cloud, cloud.boot(cloud.flavor("one", FAKE), user="admin", host="cn2"))) == 1


def test_a_disabled_device_is_not_offered(site, cloud):
    device = site.server.admin.device(site.provider("cn1", GPUS[0])).uuid
    cloud.call("accelerator", "POST", f"/devices/{device}/disable")
    until(lambda: site.offered(GPUS[0], "PGPU") == [0, 1])
    cloud.call("accelerator", "POST", f"/devices/{device}/enable")
