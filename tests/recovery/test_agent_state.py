"""An agent that has lost its state, cannot save it, or cannot report."""

import shutil

import pytest

from splice.agent import loop
from splice.sim.fleet import Fleet
from tests.harness import until
from tests.preloaded import PreloadedServer
from tests.recovery.cards import DRIVE, FIRST, GPU, SECOND

THIRD = "0000:43:00.0"


@pytest.mark.parametrize("loss", ["deleted", "replaced by an older copy"])
def test_dirty_units_stay_dirty_when_the_agents_state_is_lost(deployment, tmp_path, loss):
    host = deployment.start_host("h1", {FIRST: GPU, SECOND: DRIVE, THIRD: GPU})
    request = deployment.bind_request("PGPU", "h1")
    bound_address = request.bindings[0].handle.address
    dirty_address = FIRST if bound_address == THIRD else THIRD
    shutil.copy(host.folder / "agent.json", tmp_path / "older.json")
    host.hold(dirty_address, SECOND, guest="unmanaged")
    for address in (FIRST, SECOND, THIRD):
        host.write(address, "data")
    deployment.wait_for_state(f"h1_{dirty_address}", "unavailable")
    host.stop()
    host.let_go("unmanaged")
    if loss == "deleted":
        (host.folder / "agent.json").unlink()
        deployment.admin.reset_host("h1")
    else:
        shutil.copy(tmp_path / "older.json", host.folder / "agent.json")
    host.start()

    deployment.bind_request("PGPU", "h1")
    deployment.assert_not_offered("CUSTOM_SSD", "h1")
    assert [host.read(address) for address in (dirty_address, bound_address, SECOND)] == ["", "data", "data"]
    assert deployment.admin.request(request.uuid).state == "bound"


def test_drive_that_the_host_uses_is_not_a_failure(deployment):
    host = deployment.build_host("h1", {FIRST: DRIVE | {"mounted_on": "/"}})
    host.start()
    assert deployment.wait_for_detail(f"h1_{FIRST}", "mounted on /").failure is None
    host.set(FIRST, dead=True)
    deployment.wait_for_device(f"h1_{FIRST}", lambda device: device.failure)


def test_host_is_withheld_while_its_agent_cannot_report(deployment):
    admin = deployment.admin
    host = deployment.start_host("h1", {FIRST: GPU})
    deployment.start_host("h2", {FIRST: GPU})

    def assert_withheld(expected_text):
        until(lambda: expected_text in (admin.host("h1").detail or ""))
        assert admin.host("h1").state == "silent"
        assert "agent_cannot_report" in deployment.list_finding_kinds()
        deployment.assert_not_offered("PGPU", "h1")

    for refused_name, expected_text in (("h2", "Another machine is enrolled"), ("(none)", "name")):
        host.rename(refused_name)
        assert_withheld(expected_text)
        host.rename("h1")
        deployment.wait_for_state(f"h1_{FIRST}", "free")

    (host.folder / "agent.new").symlink_to("/dev/full")
    host.hold(FIRST)
    assert_withheld("No space left on device")
    (host.folder / "agent.new").unlink()
    host.let_go()
    deployment.wait_for_state(f"h1_{FIRST}", "free")
    assert deployment.list_finding_kinds() == []


def test_host_is_withheld_while_its_hardware_scan_is_blocked(tmp_path, monkeypatch):
    with (
        PreloadedServer(tmp_path, config="silent_after = 3") as server,
        Fleet(server.url, server.token, tmp_path, "fake") as fleet,
    ):
        until(lambda: server.all_free(1))
        monkeypatch.setattr(loop, "STALL_SECONDS", 0.2)
        host = fleet["fake-1"]
        with host.kernel.changed:  # every read of the simulated sysfs takes this lock
            host._running[0].wake()
            until(lambda: "blocked" in (server.admin.host("fake-1").detail or ""))
            monkeypatch.undo()
        until(lambda: server.all_free(1))
