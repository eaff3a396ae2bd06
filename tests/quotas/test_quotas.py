"""Quotas, through every way of getting a device."""

import json
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import pytest

from splice.model.errors import Forbidden, Invalid, NotFound, OverQuota
from splice.sim.fleet import Fleet
from tests.harness import Server, until
from tests.instances.guests import BARE
from tests.openstack.cloud import ARQS, binding


class Nova:
    """Claims as Nova makes them, at its microversion."""

    def __init__(self, server):
        self.server, self.id = server, f"req-{uuid4()}"

    def post(self, **held):
        body = {}
        for consumer, providers in held.items():
            generation = self.server.http("GET", f"/placement/allocations/{consumer}").body.get("consumer_generation")
            allocations = {uuid: {"resources": {"PGPU": 1}} for uuid in providers}
            body[consumer] = {
                "allocations": allocations,
                "project_id": "p",
                "user_id": "u",
                "consumer_generation": generation,
            }
        headers = {"OpenStack-API-Version": "placement 1.36", "X-OpenStack-Request-Id": self.id}
        return self.server.http("POST", "/placement/allocations", body, headers=headers)

    def claim(self, consumer, providers):
        return self.post(**{consumer: providers})


def test_racing_requests_through_two_workers_get_exactly_the_limit(tmp_path):
    with (
        Server(tmp_path, "--workers", "2") as server,
        Fleet(server.url, server.token, tmp_path / "hosts", "gpu", 2),
    ):
        until(lambda: server.all_free(2))
        server.admin.create_profile("one", [{"resources:PGPU": 1}])
        server.admin.set_quota("admin", {"PGPU": 5})

        def ask(_):
            return server.http("POST", "/v1/requests", {"profile": "one"})

        with ThreadPoolExecutor(12) as pool:
            replies = list(pool.map(ask, range(24)))
        assert sorted(reply.body.get("code", "") for reply in replies) == [""] * 5 + ["over_quota"] * 19
        server.stop()
        server.start()
        assert server.admin.quota().used == {"PGPU": 5} and ask(0).status == 409
        server.stop()


def test_a_refusal_says_why_holds_nothing_and_ends_with_a_release(site):
    member, two = site.member("team"), site.gpus(2)
    assert site.server.cli("quota", "set", "team", "PGPU = 3").returncode == 0
    first = member.create_request(two)
    with pytest.raises(OverQuota, match=r"Project team may have 3 PGPU\. It has 2, and this needs 2 more"):
        member.create_request(two)
    assert sum(host.free["PGPU"] for host in site.admin.hosts()) == 22
    found = member.explain_profile(two)
    assert found.fitting == 3 and not found.fits and "may have 3 PGPU" in found.text
    assert json.loads(site.server.cli("quota", "show", "team", "--json").stdout)["used"] == {"PGPU": 2}
    site.member("other").create_request(two)
    member.delete_request(first.uuid)
    member.create_request(two)


def test_a_project_over_a_lowered_limit_keeps_what_it_has_and_may_take_other_classes(site):
    member = site.member("team")
    made = [member.create_request(site.gpus(2)) for _ in range(2)]
    assert "has 4 PGPU already" in site.admin.set_quota("team", {"PGPU": 1}).warnings[0]
    member.create_request(site.profile({"resources:CUSTOM_NIC": 1}))
    member.delete_request(made[0].uuid)
    assert member.quota().used == {"PGPU": 2, "CUSTOM_NIC": 1}


def test_the_default_applies_until_a_project_has_its_own(site):
    member, one = site.member("team"), site.gpus(1)
    site.admin.set_quota("*", {"PGPU": 0})
    with pytest.raises(OverQuota):
        member.create_request(one)
    site.admin.set_quota("team", {"PGPU": None})
    member.create_request(one)
    assert site.admin.set_quota("team", {}, ["PGPU"]).defaults == {"PGPU": 0}
    with pytest.raises(OverQuota):
        member.create_request(one)


def test_flavors_attached_profiles_and_ports_all_count(site):
    site.admin.set_quota("admin", {"PGPU": 1, "CUSTOM_NIC": 0, "VCPU": 8})
    gpu, nic = site.flavor(resources__PGPU=1), site.profile({"resources:CUSTOM_NIC": 1})
    port = site.admin.create_port(nic).name
    with pytest.raises(OverQuota, match="It has 0, and this needs 2 more"):
        site.admin.create_instances("vm", gpu, BARE, count=2)
    with pytest.raises(OverQuota, match="CUSTOM_NIC"):
        site.admin.create_instances("vm", gpu, BARE, ports=[port])
    with pytest.raises(OverQuota, match="VCPU"):
        site.admin.create_instances("vm", site.flavor(9), BARE)
    with pytest.raises(OverQuota, match="VCPU"):
        site.admin.create_instances("vm", site.flavor(9, hw__cpu_policy="dedicated"), BARE)
    site.admin.set_quota("admin", {"MEMORY_MB": 4096})
    with pytest.raises(OverQuota, match="MEMORY_MB"):
        site.admin.create_instances("vm", site.flavor(2, 8192, hw__mem_page_size="large"), BARE)
    site.guests.create("vm", gpu)
    for change in ({"profile": site.gpus(1)}, {"port": port}):
        with pytest.raises(OverQuota):
            site.admin.act("vm", "attach", **change)
    assert [each.name for each in site.admin.instances()] == ["vm"]


def test_a_guest_at_the_limit_can_move_and_shrink_but_not_grow(site):
    site.admin.set_quota("admin", {"PGPU": 2, "VCPU": 4})
    site.guests.create("vm", site.flavor(resources__PGPU=2))
    for action, change, ending in (
        ("move", {}, "revert"),
        ("move", {}, "confirm"),
        ("resize", {"flavor": site.flavor(2, resources__PGPU=1)}, "revert"),
    ):
        site.guests.act("vm", action, **change)
        assert site.admin.quota().used == {"PGPU": 2, "VCPU": 4, "MEMORY_MB": 4096}
        site.guests.act("vm", ending)
    for bigger in (site.flavor(resources__PGPU=3), site.flavor(5, resources__PGPU=2)):
        with pytest.raises(OverQuota):
            site.admin.act("vm", "resize", flavor=bigger)


def test_a_bind_that_makes_its_own_claim_counts(site):
    site.admin.set_quota("admin", {"PGPU": 0})
    path = "/accelerator/v2" + ARQS
    arq = site.server.http("POST", path, {"device_profile_name": site.gpus(1)}).body["arqs"][0]["uuid"]
    reply = site.server.http("PATCH", path, {arq: binding("gpu-1", site.providers("gpu-1")[0], str(uuid4()))})
    assert reply.status == 409 and "may have 0 PGPU" in reply.body["error_message"]
    assert site.server.http("GET", f"{path}/{arq}").body["state"] == "Initial"


def test_novas_evacuations_and_migrations_count_once_and_a_second_guest_gets_a_conflict_that_is_not_retried(site):
    nova, (guest, migration, second) = Nova(site.server), (str(uuid4()) for _ in range(3))
    here, there, elsewhere = (site.providers(host)[:2] for host in ("gpu-1", "gpu-2", "gpu-3"))
    site.admin.set_quota("p", {"PGPU": 2})
    steps = [
        {guest: here},
        {guest: here + there},  # an evacuation
        {guest: there},
        {guest: [], migration: there},
        {guest: here},
        {migration: [], guest: there},  # reverted
        {guest: [], migration: there},
        {guest: here},
    ]
    for step in steps:
        assert nova.post(**step).status == 204, step
        assert site.admin.quota("p").used == {"PGPU": 2}
        refused = nova.claim(second, elsewhere[:1])
        assert (refused.status, refused.body["errors"][0]["code"]) == (409, "placement.undefined_code")
    assert nova.claim(guest, here + elsewhere + site.providers("gpu-1")[2:3]).status == 409
    assert "Project p may have 2 PGPU" in site.admin.explain_request(nova.id).text
    assert nova.post(**{guest: [], migration: []}).status == 204
    assert nova.claim(migration, here).status == 204 and nova.claim(guest, there).status == 409
    nova.claim(migration, [])


def test_every_type_of_vgpu_counts_as_vgpu_too(server, tmp_path):
    with Fleet(server.url, server.token, tmp_path / "hosts", "vgpu"):
        until(lambda: server.admin.hosts() and server.admin.hosts()[0].total)
        server.admin.create_profile("slice", [{"resources:A40-4C": 1}])
        assert server.admin.set_quota("admin", {"VGPU": 1, "A40-4C": 5}).limits == {"CUSTOM_VGPU_A40_4C": 5, "VGPU": 1}
        server.admin.create_request("slice")
        with pytest.raises(OverQuota, match="may have 1 VGPU"):
            server.admin.create_request("slice")


def test_a_function_counts_as_the_device_that_serves_it(server, tmp_path):
    with Fleet(server.url, server.token, tmp_path / "hosts", "fpga"):
        until(lambda: server.all_free(1) and server.admin.hosts()[0].room)
        server.admin.create_function("gzip", [{"resources:CUSTOM_QAT": 1}], ["gzip-d5005"])
        server.admin.create_profile("gzip", [{"resources:CUSTOM_GZIP": 1}])
        server.admin.set_quota("admin", {"FPGA": 0})
        for _ in range(2):
            server.admin.create_request("gzip")
        assert server.admin.quota().used == {"CUSTOM_GZIP": 2, "CUSTOM_QAT": 2}
        with pytest.raises(OverQuota, match="may have 0 FPGA"):
            server.admin.create_request("gzip")
        server.admin.delete_request(server.admin.requests()[0].uuid)
        until(lambda: server.admin.hosts()[0].free.get("CUSTOM_QAT"))
        server.admin.set_quota("admin", {"FPGA": 1, "CUSTOM_QAT": 1})
        assert server.admin.explain_profile("gzip").fits
        server.admin.create_request("gzip")
        assert server.admin.quota().used == {"CUSTOM_GZIP": 2, "CUSTOM_QAT": 1, "FPGA": 1}
        server.admin.create_profile("blank", [{"resources:FPGA": 4}])
        found = server.admin.explain_profile("blank")
        assert [each.resources for each in found.misses[0].holders] == [{"CUSTOM_GZIP": 1}] and found.over_quota


def test_only_an_admin_sets_limits_or_sees_another_projects_and_mistakes_are_named(site):
    member = site.member("team")
    site.admin.set_quota("rivals", {"PGPU": 1}), site.admin.set_quota("team", {"PGPU": 2})
    assert [each.project for each in member.quotas()] == ["team"]
    for ask in (
        lambda: member.quota("rivals"),
        lambda: member.set_quota("team", {}),
        lambda: member.delete_quota("team"),
    ):
        with pytest.raises(Forbidden):
            ask()
    with pytest.raises(Invalid, match="Did you mean PGPU"):
        site.admin.set_quota("team", {"pgpu": 1})
    with pytest.raises(NotFound, match="no limit of its own on VCPU"):
        site.admin.set_quota("team", {}, ["VCPU"])
    warnings = site.admin.set_quota("taem", {"CUSTOM_NICC": 1}).warnings
    assert "the project taem" in warnings[0] and "Did you mean CUSTOM_NIC" in warnings[1]
