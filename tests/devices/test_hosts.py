"""Host identity, health, and what a report may and may not change."""

import secrets

import msgspec
import pytest

from splice.model.errors import Conflict, NoFit
from splice.protocol import Outcome, Work
from splice.sim.fleet import Fleet
from tests.harness import until
from tests.preloaded import PreloadedServer


def enrol(server, name):
    secret = secrets.token_hex(20)
    return secret, server.http("POST", "/v1/agent/enrol", {"name": name, "secret": secret})


def test_a_report_never_frees_a_held_device(server, gpus):
    request = server.admin.create_request("eight", "gpu-1")
    gpus["gpu-1"].reboot()
    with pytest.raises(NoFit):
        server.admin.create_request("one", "gpu-1")
    card = gpus["gpu-1"].function(request.bindings[0].handle).card
    gpus["gpu-1"].unplug(card.address)
    until(lambda: server.admin.device(f"gpu-1_{card.address}").state == "missing")
    gpus["gpu-1"].plug(card)
    until(lambda: server.admin.device(f"gpu-1_{card.address}").state == "used")
    with pytest.raises(NoFit):
        server.admin.create_request("one", "gpu-1")
    assert server.admin.request(request.uuid).bindings == request.bindings


def test_a_device_that_vanishes_under_a_holder_goes_after_release(server, gpus):
    request = server.admin.create_request("one", "gpu-1")
    gpus["gpu-1"].unplug(request.bindings[0].handle)
    until(lambda: server.admin.request(request.uuid).detail == "one of its devices has gone missing")
    server.admin.delete_request(request.uuid)
    until(lambda: server.admin.host("gpu-1").total["PGPU"] == 7 and server.all_free(2))


def test_an_idle_device_that_vanishes_stays_listed_until_forgotten(server, gpus):
    device = server.admin.devices("gpu-1")[0]
    with pytest.raises(Conflict, match="still reported"):
        server.admin.forget_device(device.name)
    gpus["gpu-1"].unplug(device.address)
    until(lambda: server.admin.device(device.name).state == "missing")
    assert server.admin.host("gpu-1").free["PGPU"] == 7
    server.admin.forget_device(device.name)
    assert server.all_free(2)


def test_another_card_at_a_held_address_is_new_and_waits_for_the_old_holder(server, gpus):
    request = server.admin.create_request("one", "gpu-1")
    old = server.admin.device(name := f"gpu-1_{request.bindings[0].handle.address}")
    gpus["gpu-1"].swap(old.address)
    new = until(lambda: (found := server.admin.device(name)).uuid != old.uuid and found)
    assert server.admin.device(old.uuid).state == "missing"
    assert not any(new.free.values()) and "still holds" in new.detail
    server.admin.delete_request(request.uuid)
    until(lambda: server.admin.device(name).state == "free" and len(server.admin.devices("gpu-1")) == 10)


def test_a_renamed_host_keeps_its_devices_and_bindings(server, gpus):
    request, before = server.admin.create_request("one", "gpu-1"), server.admin.devices("gpu-1")
    gpus["gpu-1"].rename("rack4.example.test")
    until(lambda: server.admin.request(request.uuid).host == "rack4.example.test")
    assert [(d.uuid, d.providers) for d in server.admin.devices("rack4")] == [(d.uuid, d.providers) for d in before]
    names = [each["name"] for each in server.http("GET", "/placement/resource_providers").body["resource_providers"]]
    assert sum(name.startswith("rack4.example.test") for name in names) == 13


def test_a_second_machine_cannot_take_a_name_until_the_first_is_reset(server, gpus, tmp_path):
    request = server.admin.create_request("one", "gpu-1")
    _, reply = enrol(server, "gpu-1")
    assert reply.status == 409 and "splice host reset gpu-1" in reply.body["message"]
    gpus["gpu-1"].stop()
    server.admin.reset_host("gpu-1")
    with Fleet(server.url, server.token, tmp_path / "reinstalled", "gpu", 1):
        until(lambda: server.admin.host("gpu-1").free["PGPU"] == 7)
        assert server.admin.request(request.uuid).bindings == request.bindings


def test_a_host_cannot_speak_for_the_units_of_another(server, gpus):
    request = server.admin.create_request("one", "gpu-1")
    gpus["gpu-1"].stop()
    server.admin.delete_request(request.uuid)
    stranger, _ = enrol(server, "stranger")
    server.admin.reset_host("gpu-1")
    owner, _ = enrol(server, "gpu-1")
    [task] = msgspec.convert(server.http("GET", "/v1/agent/work", token=owner).body, Work).tasks
    name = f"gpu-1_{task.address}"
    for token, attempt, state in ((stranger, 0, "cleaning"), (owner, -1, "cleaning"), (owner, 0, "unavailable")):
        outcome = msgspec.json.encode([Outcome(task.unit, task.attempt + attempt, "done")])
        assert server.http("POST", "/v1/agent/outcomes", outcome, token).status == 204
        assert server.admin.device(name).state == state


def test_disabled_devices_and_drained_hosts_keep_their_holders_and_offer_nothing(server, gpus):
    request = server.admin.create_request("one", "gpu-1")
    server.admin.drain_host("gpu-1")
    device = server.admin.disable_device(server.admin.devices("gpu-2")[0].name)
    with pytest.raises(NoFit, match="drained"):
        server.admin.create_request("one", "gpu-1")
    with pytest.raises(NoFit, match="splice device enable"):
        server.admin.create_request("eight", "gpu-2")
    assert server.admin.request(request.uuid) == request
    server.admin.enable_device(device.name)
    assert server.admin.create_request("eight").host == "gpu-2"
    assert server.admin.resume_host("gpu-1").free["PGPU"] == 7


def test_retiring_a_host_ends_only_its_part_of_an_allocation(server, gpus):
    here, there = (server.admin.devices(host)[0].providers[0] for host in ("gpu-1", "gpu-2"))
    request, consumer = server.admin.create_request("eight", "gpu-1"), "/placement/allocations/" + here
    with pytest.raises(Conflict, match=request.uuid):
        server.admin.retire_host("gpu-1")
    server.admin.delete_request(request.uuid)
    until(lambda: server.all_free(2))
    body = {"project_id": "p", "user_id": "u", "consumer_type": "INSTANCE", "consumer_generation": None}
    server.http("PUT", consumer, body | {"allocations": {each: {"resources": {"PGPU": 1}} for each in (here, there)}})
    request = server.admin.create_request("one", "gpu-1")
    server.admin.retire_host("gpu-1", force=True)
    assert list(server.http("GET", consumer).body["allocations"]) == [there]
    assert server.admin.request(request.uuid).state == "failed"
    assert [host.name for host in server.admin.hosts()] == ["gpu-2"]
    assert len(server.http("GET", "/placement/resource_providers").body["resource_providers"]) == 13


def test_a_silent_host_is_not_offered_until_it_is_back(tmp_path):
    with (
        PreloadedServer(tmp_path, config="silent_after = 2") as server,
        Fleet(server.url, server.token, tmp_path, "gpu") as fleet,
    ):
        server.admin.create_profile("one", [{"resources:PGPU": 1}])
        until(lambda: server.all_free(1))
        fleet["gpu-1"].stop()
        until(lambda: server.admin.host("gpu-1").state == "silent")
        with pytest.raises(NoFit, match="has a silent agent"):
            server.admin.create_request("one")
        fleet["gpu-1"].start()
        until(lambda: server.all_free(1))
