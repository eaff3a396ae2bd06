"""A failure shows everywhere, whether the device is free, held, disabled or drained."""

import re

from splice.client import Client
from splice.sim.fleet import Fleet
from tests.harness import until
from tests.operations.wire import fetch, scrape


def get_failure_counts(server):
    """Return the non-zero samples of splice_failed_devices by (cause, held, kind)."""
    return {key[1:]: count for key, count in scrape(server).items() if key[0] == "splice_failed_devices" and count}


def get_broken_count(server, query=""):
    return int(re.search(r"Broken</span> <b[^>]*>(\d+)", fetch(server, "/" + query).data.decode())[1])


def list_health_events(server, device_name):
    events = [span.what for span in server.admin.history(device=device_name)]
    return [event for event in reversed(events) if event in ("failed", "recovered", "missing", "returned")]


def test_a_gpu_that_dies_under_its_holder_shows_in_every_view_and_so_does_its_recovery(server, gpus, tmp_path):
    admin, host = server.admin, gpus["gpu-1"]
    member = Client(server.url, admin.create_token("ann", ["member"], "vision").secret)
    request, other_request = (member.wait(member.create_request("one", "gpu-1")) for _ in range(2))
    address = request.bindings[0].handle.address
    name = f"gpu-1_{address}"
    assert (get_failure_counts(server), get_broken_count(server)) == ({}, 0)

    host.set(address, dead=True)
    reason = until(lambda: admin.device(name).failure)
    assert "does not answer on the PCI bus" in reason
    assert (admin.device(name).state, member.request(request.uuid).state) == ("used", "bound")
    for view in (member.request(request.uuid), admin.host("gpu-1")):
        assert [(device.name, device.reason) for device in view.failed_devices] == [(name, reason)]
    assert not member.request(other_request.uuid).failed_devices and not admin.host("gpu-2").failed_devices
    assert reason in member.request(request.uuid).detail
    assert re.search(rf"{name} .*used, failed .*PCI bus", server.cli("device", "list", "--host", "gpu-1").stdout)
    assert re.search(rf"{name} .*PCI bus", server.cli("host", "show", "gpu-1").stdout)
    assert re.search(
        rf"ERROR A device has failed.*address={address} .*consumers={request.uuid}", server.log.read_text()
    )

    for hide in (lambda: None, lambda: admin.disable_device(name), lambda: admin.drain_host("gpu-1")):
        hide()
        assert (get_failure_counts(server), get_broken_count(server)) == ({("problem", "true", "gpu"): 1}, 1)
        assert admin.device(name).detail == reason
    assert "<b>Failed:</b>" in fetch(server, f"/devices/{name}").data.decode()

    host.set(address, dead=False)
    until(lambda: not admin.device(name).failure)
    assert (get_failure_counts(server), get_broken_count(server)) == ({}, 0)
    assert not member.request(request.uuid).failed_devices
    assert list_health_events(server, name) == ["failed", "recovered"]

    host.unplug(address)
    until(lambda: get_failure_counts(server) == {("missing", "true", "gpu"): 1})
    assert [device.name for device in member.request(request.uuid).failed_devices] == [name]
    assert list_health_events(server, name) == ["failed", "recovered", "missing"]

    late_fleet = Fleet(server.url, server.token, tmp_path / "late", "gpu", ["gpu-3"])
    late_fleet["gpu-3"].set(address, dead=True)
    with late_fleet:
        until(lambda: get_failure_counts(server).get(("problem", "false", "gpu")) == 1)
    assert (get_broken_count(server, "?of=PGPU"), get_broken_count(server, "?of=CUSTOM_NIC")) == (2, 0)
    assert list_health_events(server, f"gpu-3_{address}") == ["failed"]


def test_a_bound_unit_that_does_not_come_back_after_a_reboot_is_a_failure(server, gpus):
    admin, host = server.admin, gpus["gpu-1"]
    host.configure(keep_ready=False)
    until(lambda: server.all_free(2))
    request = admin.wait(admin.create_request("one", "gpu-1"))
    name = f"gpu-1_{request.bindings[0].handle.address}"
    manager = Client(server.url, admin.create_token("manager", ["manager"], "other").secret)

    host.set(request.bindings[0].handle, bind_fails=True)
    host.reboot(wait=False)
    until(lambda: get_failure_counts(server) == {("bound_unit", "true", "gpu"): 1})
    unit_detail = admin.device(name).units[0].detail
    assert unit_detail in admin.request(request.uuid).failed_devices[0].reason
    assert manager.device(name).failure and unit_detail not in repr((manager.device(name), manager.host("gpu-1")))
    assert get_broken_count(server) == 1

    host.set(request.bindings[0].handle, bind_fails=False)
    host.reboot(wait=False)
    until(lambda: not get_failure_counts(server))
    assert list_health_events(server, name) == ["failed", "recovered"]


def test_a_host_whose_hypervisor_is_down_is_not_shown_as_healthy(server):
    secret = "a" * 40
    server.http("POST", "/v1/agent/enrol", {"name": "h1", "secret": secret})
    server.http("PUT", "/v1/agent/report", {"name": "h1", "devices": []}, secret)
    for problem, failed_count in (("libvirt does not respond", 1), (None, 0)):
        compute = {"nodes": [], "cpu_ratio": 1, "disk_gb": 0, "strangers": [], "problem": problem}
        report = {"compute": compute, "statuses": []}
        assert server.http("PUT", "/v1/agent/guests", report, secret).status == 204
        assert (scrape(server)[("splice_failed_hosts",)], server.admin.host("h1").detail) == (failed_count, problem)
        assert fetch(server, "/").data.decode().count("<em>failed</em>") == failed_count
    assert re.findall(r"A host has (\w+)", server.log.read_text()) == ["failed", "recovered"]
