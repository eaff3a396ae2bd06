"""What Nova's filter and weigher are told. tests/openstack has them in the real scheduler."""

from splice.sim.fleet import Fleet
from tests.harness import until


def ranking(server, profile="one", number=0, **resources):
    body = {
        "resources": resources,
        "groups": {"device_profile_0": [profile, number]},
        "hosts": ["gpu-2", "elsewhere", "gpu-1"],
    }
    return server.http("POST", "/accelerator/v2/host_ranking", body)


def ranks(server, profile="one"):
    return {each["host"]: each["rank"] for each in ranking(server, profile).body["hosts"]}


def test_equal_hosts_share_a_rank_and_a_used_one_is_filled_first(server, gpus):
    assert ranks(server) == {"gpu-1": 0, "gpu-2": 0}
    server.admin.create_request("one", "gpu-2")
    assert ranks(server) == {"gpu-2": 0, "gpu-1": 1}
    assert ranks(server, "eight") == {}  # Nova takes a group from one device
    assert [list(each["mappings"]) for each in ranking(server, VCPU=2).body["hosts"]] == [["device_profile_0"]] * 2
    assert ranking(server, VCPU=10**6).body["hosts"] == []
    assert (ranking(server, "none").status, ranking(server, number=1).status) == (404, 400)


def test_a_function_of_several_parts_must_be_asked_for_in_a_group_of_its_own(server, tmp_path):
    with Fleet(server.url, server.token, tmp_path, "smartnic"):
        until(lambda: server.all_free(1))
        server.admin.create_function("smart", [{"resources:FPGA": 1, "resources:CUSTOM_NIC_X": 1}])
        path = "/placement/allocation_candidates?resources{}=CUSTOM_SMART:1"
        assert len(server.http("GET", path.format(1)).body["allocation_requests"]) == 3
        refusal = server.http("GET", path.format(""))
        assert refusal.status == 400 and "resources1=CUSTOM_SMART:1" in refusal.body["errors"][0]["detail"]
