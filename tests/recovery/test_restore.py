"""The database is rolled back while the hardware has moved on."""

import shutil

import msgspec
import pytest

from splice.agent.link import Link
from splice.agent.state import Record
from splice.hosting import Compute, GuestReport
from splice.model.errors import Conflict
from splice.protocol import Report
from splice.sim.fleet import Fleet
from tests.harness import until
from tests.instances.guests import Guests
from tests.recovery.cards import DRIVE, FIRST, GPU, MDEV_PARENT, SECOND


def test_restore_does_not_return_a_unit_to_a_former_holder(deployment):
    admin = deployment.admin
    gpu_host = deployment.start_host("gpu", {FIRST: GPU})
    drive_host = deployment.start_host("drive", {FIRST: DRIVE}, runs_instances=True)
    unchanged_host = deployment.start_host("unchanged", {FIRST: GPU, SECOND: DRIVE})
    former_request = deployment.bind_request("PGPU", "gpu")
    kept_request = deployment.bind_request("PGPU", "unchanged")
    unchanged_host.write(FIRST, "weights")
    guests = Guests(admin)
    guests.flavor("small", 1, 512)
    admin.create_profile("disk", [{"resources:CUSTOM_SSD": 1}])
    guests.create("former", "small", host="drive")
    guests.act("former", "attach", profile="disk")
    deployment.back_up()

    admin.delete_request(former_request.uuid)
    deployment.bind_request("PGPU", "gpu")
    gpu_host.hold(FIRST, guest="later")
    gpu_host.write(FIRST, "later weights")
    guests.act("former", "detach", profile="disk")
    deployment.bind_request("CUSTOM_SSD", "drive")
    drive_host.write(FIRST, "later files")
    deployment.restore()
    deployment.wait_for_hosts()

    assert admin.request(former_request.uuid).state == "failed"
    deployment.wait_for_detail(f"gpu_{FIRST}", "later still holds it")
    assert gpu_host.read(FIRST) == "later weights"
    with pytest.raises(Conflict, match="released after the backup"):
        guests.act("former", "start")
    assert admin.device(f"drive_{FIRST}").state == "quarantined"
    assert drive_host.read(FIRST) == "later files"
    assert deployment.list_finding_kinds().count("binding_superseded") == 2
    assert admin.request(kept_request.uuid).state == "bound"
    assert unchanged_host.read(FIRST) == "weights"
    assert admin.device(f"unchanged_{SECOND}").state == "free"

    gpu_host.let_go("later")
    admin.clean_device(f"drive_{FIRST}")
    for host in (gpu_host, drive_host):
        deployment.wait_for_state(f"{host.name}_{FIRST}", "free")
        assert host.read(FIRST) == ""
    admin.delete_request(former_request.uuid)
    guests.act("former", "detach", profile="disk")
    assert guests.act("former", "start").state == "running"
    assert deployment.list_finding_kinds() == []


@pytest.mark.parametrize("first_backup", ["without-bindings.db", "without-hosts.db"])
def test_restore_of_the_wrong_backup_does_not_affect_the_next_restore(deployment, first_backup):
    admin = deployment.admin
    deployment.back_up("without-hosts.db")
    host = deployment.start_host("h1", {FIRST: GPU, SECOND: DRIVE})
    deployment.back_up("without-bindings.db")
    kept_request = deployment.bind_request("PGPU", "h1")
    host.hold(FIRST)
    host.write(FIRST, "weights")
    former_request = deployment.bind_request("CUSTOM_SSD", "h1")
    deployment.back_up()
    admin.delete_request(former_request.uuid)
    deployment.bind_request("CUSTOM_SSD", "h1")
    host.write(SECOND, "later files")

    for file_name in (first_backup, "backup.db"):
        deployment.restore(file_name)
        until(admin.hosts)
        deployment.wait_for_hosts()
        until(admin.devices)

    assert [admin.request(request.uuid).state for request in (kept_request, former_request)] == ["bound", "failed"]
    assert admin.device(f"h1_{SECOND}").state == "quarantined"
    assert [host.read(FIRST), host.read(SECOND)] == ["weights", "later files"]


def test_restore_frees_a_parent_that_forgotten_mdevs_fill(deployment):
    host = deployment.start_host("h1", {FIRST: MDEV_PARENT | {"mdev_pool": 1}}, selector={"mdev_types": "t"})
    deployment.back_up()
    handle = deployment.bind_request("CUSTOM_MDEV_T", "h1").bindings[0].handle
    deployment.restore()
    until(lambda: str(handle.uuid) not in host.kernel.mdevs)
    deployment.bind_request("CUSTOM_MDEV_T", "h1")


def test_mig_gpu_recovers_from_a_restore_and_from_lost_agent_state(deployment, tmp_path):
    admin = deployment.admin
    with Fleet(deployment.server.url, deployment.server.token, tmp_path, "mig") as fleet:
        host = fleet["mig-1"]
        until(lambda: deployment.server.all_free(1))
        former_request = deployment.bind_request("VGPU", host.name)
        deployment.back_up()
        admin.delete_request(former_request.uuid)
        until(lambda: deployment.server.all_free(1))
        handle = deployment.bind_request("VGPU", host.name).bindings[0].handle  # on the same slots
        host.hold(handle)
        deployment.restore()
        until(lambda: any(str(handle.uuid) in (device.detail or "") for device in admin.devices()))
        assert "quarantined" not in [device.state for device in admin.devices()]
        host.let_go()
        until(lambda: deployment.server.all_free(1))

        request = deployment.bind_request("VGPU", host.name)
        host.stop()
        shutil.rmtree(host.folder)
        admin.reset_host(host.name)
        host.start()
        assert admin.request(request.uuid).detail is None
        admin.delete_request(request.uuid)
        until(lambda: deployment.server.all_free(1))


def test_restored_cleaning_task_does_not_erase_a_later_holders_drive(deployment):
    host = deployment.start_host("h1", {FIRST: DRIVE})
    request = deployment.bind_request("CUSTOM_SSD", "h1")
    host.hold(FIRST)
    deployment.admin.delete_request(request.uuid)
    deployment.back_up()
    host.let_go()
    deployment.bind_request("CUSTOM_SSD", "h1")
    host.write(FIRST, "later files")
    deployment.restore()
    deployment.wait_for_state(f"h1_{FIRST}", "quarantined")
    assert host.read(FIRST) == "later files"


def test_restore_does_not_offer_units_that_were_used_after_the_backup(deployment):
    admin = deployment.admin
    quarantined = deployment.start_host("quarantined", {FIRST: GPU, SECOND: DRIVE})
    offline = deployment.start_host("offline", {FIRST: GPU, SECOND: DRIVE})
    mdev_host = deployment.start_host("mdev", {FIRST: MDEV_PARENT}, selector={"mdev_types": "t"})
    deployment.back_up()
    offline.stop()  # its agent never hears of these bindings
    for host in (quarantined, offline):
        requests = [deployment.bind_request(name, host.name) for name in ("PGPU", "CUSTOM_SSD")]
        host.write(FIRST, "weights")
        host.write(SECOND, "files")
        if host is quarantined:
            host.set(FIRST, reset_fails=True)
            host.set(SECOND, erase_fails=True)
            for request in requests:
                admin.delete_request(request.uuid)
    for address in (FIRST, SECOND):
        deployment.wait_for_state(f"quarantined_{address}", "quarantined")
    mdev_host.hold(deployment.bind_request("CUSTOM_MDEV_T", "mdev").bindings[0].handle)
    deployment.restore()
    offline.start()
    deployment.wait_for_hosts()

    for host in (quarantined, offline):
        deployment.assert_not_offered("CUSTOM_SSD", host.name)
        assert "splice device clean" in admin.device(f"{host.name}_{SECOND}").detail
        assert "files" in host.read(SECOND)
    deployment.assert_not_offered("PGPU", "quarantined")
    deployment.bind_request("PGPU", "offline")
    assert offline.read(FIRST) == ""
    deployment.assert_not_offered("CUSTOM_MDEV_T", "mdev")
    mdev_host.let_go()
    until(lambda: not mdev_host.kernel.mdevs)
    deployment.bind_request("CUSTOM_MDEV_T", "mdev")


def test_report_based_on_tasks_from_before_the_restore_is_refused(deployment):
    host = deployment.start_host("h1", {FIRST: GPU}, runs_instances=True)
    deployment.back_up()
    agent_id = host._running[0]._state.agent_id
    host.stop()
    deployment.restore()
    record = msgspec.json.decode((host.folder / "agent.json").read_bytes(), type=Record)
    link = Link(deployment.server.url, record.secret, lambda: None, agent_id=agent_id)
    with pytest.raises(Conflict, match="restored"):
        link.report(Report("h1", (), epoch=record.epoch, revision=record.revision))
    assert deployment.admin.host("h1").state == "silent"

    link.report(Report("h1", (), epoch=link.work().epoch))
    assert "have not been reported since the database was restored" in deployment.admin.host("h1").detail
    with pytest.raises(Conflict, match="restored"):
        link.guests(GuestReport(Compute((), 1, 0, ()), (), epoch=record.epoch))


def test_rollback_by_a_storage_snapshot_is_detected_although_the_epoch_is_unchanged(deployment, tmp_path):
    host = deployment.start_host("h1", {FIRST: DRIVE})
    former_request = deployment.bind_request("CUSTOM_SSD", "h1")
    deployment.copy_database_file(deployment.database_file, tmp_path / "snapshot.db")
    deployment.admin.delete_request(former_request.uuid)
    deployment.bind_request("CUSTOM_SSD", "h1")
    host.write(FIRST, "later files")
    host.stop()
    deployment.server.stop()
    deployment.copy_database_file(tmp_path / "snapshot.db", deployment.database_file)
    deployment.server.start()
    for index in range(30):  # the revision passes the one that the agent remembers
        deployment.admin.create_profile(f"profile-{index}", [{"resources:PGPU": 1}])
    host.start()
    assert deployment.admin.request(former_request.uuid).state == "failed"
    assert deployment.admin.device(f"h1_{FIRST}").state == "quarantined"
    assert host.read(FIRST) == "later files"
