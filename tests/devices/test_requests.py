"""The main job, through the client, against the real server and agents."""

from uuid import uuid4
from xml.etree import ElementTree

import pytest

from splice.client import Client
from splice.model.errors import Conflict, Forbidden, NoFit, NotFound
from tests.harness import until


def device_of(server, request):
    return server.admin.device(f"{request.host}_{request.bindings[0].handle.address}")


def test_a_request_gets_distinct_devices_of_one_host_with_their_xml(server, gpus):
    server.admin.create_profile("mixed", [{"resources:PGPU": 2}, {"resources:CUSTOM_NIC": 1}])
    request = server.admin.create_request("mixed")
    assert request.state == "bound"
    assert [(each.group, each.resource_class) for each in request.bindings] == [
        (0, "PGPU"),
        (0, "PGPU"),
        (1, "CUSTOM_NIC"),
    ]
    assert len({each.handle.address for each in request.bindings}) == 3
    for binding in request.bindings:
        assert gpus[request.host].function(binding.handle).driver == "vfio-pci"
        at = {key: value[2:] for key, value in ElementTree.fromstring(binding.xml).find("source/address").items()}
        assert "{domain}:{bus}:{slot}.{function}".format(**at) == binding.handle.address
    assert server.admin.requests() == [request] == [server.admin.request(request.uuid)]
    held = server.http("GET", f"/placement/allocations/{request.uuid}").body["allocations"]
    assert sorted(name for each in held.values() for name in each["resources"]) == ["CUSTOM_NIC", "PGPU", "PGPU"]


def test_a_released_gpu_is_not_offered_until_its_guest_is_gone_and_it_is_reset(server, gpus):
    host, request = gpus["gpu-1"], server.admin.create_request("eight", "gpu-1")
    handle = request.bindings[0].handle
    host.hold(handle, running=False)
    host.write(handle, "weights")
    server.admin.delete_request(request.uuid)
    until(lambda: server.admin.host("gpu-1").free["PGPU"] == 7 and "guest" in (device_of(server, request).detail or ""))
    with pytest.raises(NoFit, match="once 1 PGPU that is being cleaned is free"):
        server.admin.create_request("eight", "gpu-1")
    provider = device_of(server, request).providers[0]
    assert server.http("GET", f"/placement/resource_providers/{provider}/inventories/PGPU").body["reserved"] == 1
    host.let_go()
    until(lambda: server.all_free(2))
    assert host.read(handle) == ""


def test_a_failed_reset_quarantines_across_a_restart_until_an_operator_cleans(server, gpus):
    request = server.admin.create_request("one", "gpu-1")
    gpus["gpu-1"].set(request.bindings[0].handle, reset_fails=True)
    server.admin.delete_request(request.uuid)
    until(lambda: device_of(server, request).state == "quarantined")
    server.kill()
    server.start()
    gpus["gpu-1"].set(request.bindings[0].handle, reset_fails=False)
    with pytest.raises(NoFit, match="quarantine"):
        server.admin.create_request("eight", "gpu-1")
    assert server.cli("device", "clean", device_of(server, request).name).returncode == 0
    assert server.admin.create_request("eight", "gpu-1").state == "bound"


def test_a_request_waits_for_a_host_that_must_prepare_and_fails_as_a_whole(server, gpus):
    host = gpus["gpu-1"]
    host.configure(keep_ready=False)
    host.stop()
    request = server.admin.create_request("eight", "gpu-1")
    assert request.state == "preparing" and not any(each.handle for each in request.bindings)
    host.reboot()
    request = server.admin.wait(request)
    assert request.state == "bound"
    server.admin.delete_request(request.uuid)
    until(lambda: server.all_free(2))
    host.reboot()
    host.set(request.bindings[-1].handle, bind_fails=True)
    failed = server.admin.wait(server.admin.create_request("eight", "gpu-1"))
    assert failed.state == "failed" and "could not prepare" in failed.detail
    assert server.http("GET", f"/placement/allocations/{failed.uuid}").body == {"allocations": {}}


def test_asking_again_with_the_same_uuid_gets_the_same_devices(server, gpus):
    first = server.admin.create_request("one", uuid=(uuid := uuid4()))
    assert server.admin.create_request("one", uuid=uuid) == first
    with pytest.raises(Conflict, match="in use"):
        server.admin.create_request("eight", uuid=uuid)


def test_a_preferred_trait_is_honoured_and_never_excludes(server, gpus):
    liked = server.admin.devices("gpu-2")[3]
    server.admin.create_profile("liking", [{"resources:PGPU": 1, "trait:CUSTOM_GOLD": "preferred"}])
    path = f"/placement/resource_providers/{liked.providers[0]}/traits"
    assert server.http("PUT", path, server.http("GET", path).body | {"traits": ["CUSTOM_GOLD"]}).status == 200
    assert device_of(server, server.admin.create_request("liking")).uuid == liked.uuid
    assert server.admin.create_request("liking").state == "bound"


def test_projects_do_not_see_or_release_each_others_requests(server, gpus):
    red, blue = (Client(server.url, server.admin.create_token(name, project=name).secret) for name in ("red", "blue"))
    request = red.create_request("one")
    assert blue.requests() == []
    for attempt in (blue.request, blue.delete_request):
        with pytest.raises(NotFound):
            attempt(request.uuid)
    with pytest.raises(Forbidden):
        Client(server.url, server.admin.create_token("eye", ["reader"], "red").secret).delete_request(request.uuid)
    assert red.requests() == server.admin.requests() == [request]


def test_a_profile_in_use_cannot_be_deleted(server, gpus):
    request = server.admin.create_request("one")
    with pytest.raises(Conflict, match="in use"):
        server.admin.delete_profile("one")
    server.admin.delete_request(request.uuid)
    server.admin.delete_profile("one")
    assert [profile.name for profile in server.admin.profiles()] == ["eight"]


def test_a_request_cannot_lose_one_device_or_change_its_host(server, gpus):
    request = server.admin.create_request("eight", "gpu-1")
    reply = server.http("DELETE", f"/accelerator/v2/accelerator_requests/{request.bindings[0].arq}")
    assert reply.status == 409 and "splice request delete" in reply.body["error_message"]
    with pytest.raises(Conflict, match="in use"):
        server.admin.create_request("eight", "gpu-2", request.uuid)
    with pytest.raises(NotFound, match="no host ''"):
        server.admin.create_request("one", "")
    assert server.admin.requests() == [request]


def test_a_device_marked_as_shared_is_not_given_to_a_guest_on_another_host(server, gpus):
    nic = next(device for device in server.admin.devices("gpu-2") if device.kind == "nic").providers[0]
    for uuid, part, value in (
        (nic, "traits", "MISC_SHARES_VIA_AGGREGATE"),
        (nic, "aggregates", nic),
        (server.admin.host("gpu-1").provider, "aggregates", nic),
    ):
        path = f"/placement/resource_providers/{uuid}/{part}"
        assert server.http("PUT", path, server.http("GET", path).body | {part: [value]}).status == 200
    server.admin.create_profile("nics", [{"resources:CUSTOM_NIC": 3}])
    with pytest.raises(NoFit):
        server.admin.create_request("nics")


def test_a_trait_that_a_profile_names_cannot_be_deleted(server):
    server.admin.create_profile("p", [{"resources:PGPU": 1, "trait:CUSTOM_OLD": "forbidden"}])
    assert server.http("DELETE", "/placement/traits/CUSTOM_OLD").status == 409


def test_novas_query_without_a_limit_gets_every_host_and_no_refusal(server, gpus):
    marker = "!CUSTOM_SPLICE_PROFILE_0"
    groups = "".join(f"&resourcesdevice_profile_{n}=PGPU:1&requireddevice_profile_{n}={marker}" for n in range(8))
    answer = server.http("GET", f"/placement/allocation_candidates?group_policy=none{groups}").body
    assert len({each["root_provider_uuid"] for each in answer["provider_summaries"].values()}) == 2
