"""Things that go wrong on hosts, through the real server. Most have happened to users of Nova or Cyborg."""

import shutil
import stat

import msgspec
import pytest

from splice.agent.link import Link
from splice.model.errors import Conflict, NoFit, SpliceError, Unauthenticated
from splice.sim.fleet import Host
from splice.sim.spec import Spec
from tests.harness import Server, until

FIRST, SECOND = "0000:41:00.0", "0000:42:00.0"
GPU, DRIVE = {"id": "10de:2330", "kind": "gpu"}, {"id": "144d:a826", "kind": "nvme"}
NIC = {"id": "15b3:1021", "kind": "nic", "max_vfs": 128}


@pytest.fixture
def build(site):
    """Starts the site's host with these cards, all selected."""
    hosts = []

    def start(*cards, name=site.name, folder=site.folder, **selector):
        cards = [card | {"address": address} for card, address in zip(cards, (FIRST, SECOND), strict=False)]
        spec = {"card": cards, "device": [{"address": [card["address"] for card in cards]} | selector]}
        hosts.append(Host(name, msgspec.convert(spec, Spec), folder, site.url, site.token))
        hosts[-1].start()
        slow = [card["address"] for card in cards if "erase_seconds" in card]
        if name == site.name:
            until(lambda: all(each.state != "cleaning" or each.address in slow for each in site.admin.devices(name)))
        for function in hosts[-1].kernel.functions.values():
            function.resets = 0  # count from after the first cleaning
        return hosts[-1]

    yield start
    for host in hosts:
        host.stop()


def assert_none_offered(site, resource_class):
    with pytest.raises(NoFit):
        site.ask(resource_class)


def waits(site, words):
    return site.until(FIRST, lambda device: any(words in (each.detail or "") for each in (device, *device.units)))


def test_a_report_never_frees_a_held_device(site, build):
    host = build(GPU)
    site.take("PGPU")
    host.configure(traits="CUSTOM_NEW")
    assert "CUSTOM_NEW" in site.device(FIRST).traits
    assert_none_offered(site, "PGPU")


def test_a_unit_is_reset_only_when_not_even_a_stopped_domain_holds_it(site, build):
    host = build(GPU)
    request, handle = site.take("PGPU")
    host.hold(handle, running=False)
    host.write(handle, "weights")
    site.release(request)
    waits(site, "domain guest still holds it")
    host.reboot()
    assert host.function(handle).resets == 0
    host.let_go()
    site.until(FIRST, "free")
    assert host.function(handle).resets == 1


def test_failed_cleaning_quarantines_over_restarts_until_the_operator_retries(site, build):
    host = build(GPU)
    request, handle = site.take("PGPU")
    host.write(handle, "weights")
    host.set(reset_fails=True)
    site.release(request)
    device = site.until(FIRST, "quarantined")
    assert "Input/output error" in device.units[0].detail
    host.set(reset_fails=False)
    host.configure()
    assert_none_offered(site, "PGPU")
    site.admin.clean_device(device.name)
    site.until(FIRST, "free")
    assert host.read(handle) == ""


def test_the_operators_command_must_succeed_too(site, build):
    host = build(GPU, clean_command="scrub --all")
    assert "`scrub --all` failed" in site.until(FIRST, "quarantined").units[0].detail
    host.configure(clean_command="true")
    site.ready(FIRST)


def test_a_long_erase_holds_up_nothing_else(site, build):
    host = build(DRIVE | {"erase_seconds": 3600}, GPU)
    site.release(site.take("PGPU")[0])
    until(lambda: host.function(SECOND).resets)
    site.until(SECOND, "free")
    assert site.device(FIRST).state == "cleaning"
    host.configure()
    host.set(FIRST, erase_seconds=0)
    site.until(FIRST, "free")


def test_a_failed_preparation_fails_the_bind_and_leaks_nothing(site, build):
    host = build(GPU, keep_ready=False)
    host.set(bind_fails=True)
    request = site.admin.wait(site.ask("PGPU"))
    assert request.state == "failed" and "did not take" in request.detail
    site.release(request)
    site.until(FIRST, "quarantined")
    host.set(bind_fails=False)
    site.ready(FIRST)
    assert host.function(FIRST).driver == "nvidia"


def test_a_device_that_vanishes_under_its_holder_stays_on_record_until_release(site, build):
    host = build(GPU, GPU | {"id": "19e5:d802", "kind": "other"})
    request, _ = site.take("PGPU")
    host.unplug(FIRST)
    site.until(FIRST, "missing")
    assert site.admin.request(request.uuid).state == "bound"
    site.release(request)
    until(lambda: not site.device(FIRST))
    assert_none_offered(site, "PGPU")


def test_a_card_that_falls_off_the_bus_is_not_offered_until_it_answers(site, build):
    host = build(GPU)
    host.set(dead=True)
    waits(site, "does not answer")
    assert_none_offered(site, "PGPU")
    host.set(dead=False)
    site.until(FIRST, "free")


def test_another_card_at_the_same_address_is_a_new_device_and_is_not_erased_unasked(site, build):
    host = build(DRIVE)
    old = site.ready(FIRST)
    request, _ = site.take("CUSTOM_SSD")
    host.stop()
    site.release(request)
    host.swap(FIRST, data="someone's files")
    host.start()
    assert site.until(FIRST, "quarantined").uuid != old.uuid
    assert host.read(FIRST) == "someone's files"


def test_a_gpu_of_the_same_model_is_told_apart_by_its_serial(site, build):
    host = build(GPU)
    old = site.device(FIRST)
    host.swap(FIRST)
    site.until(FIRST, lambda device: device.uuid != old.uuid and device.state == "free")


@pytest.mark.parametrize("user", ["guest", "host", "elsewhere"])
def test_a_drive_used_without_splice_is_neither_offered_nor_erased_until_the_operator_says(site, build, user):
    host = build(DRIVE, keep_ready=user != "host")
    device, function = site.ready(FIRST), host.function(FIRST)
    if user == "guest":
        host.hold(FIRST)
        site.until(FIRST, "unavailable")
        host.let_go()
    elif user == "host":
        host.set(mounted_on="/srv")
        site.until(FIRST, "unavailable")
        host.set(mounted_on=None)
    else:
        host.unplug(FIRST)
        site.until(FIRST, "missing")
        host.plug(function.card)
    host.write(FIRST, "files")
    waits(site, "Run `splice device clean`")
    assert_none_offered(site, "CUSTOM_SSD")
    assert host.read(FIRST) == "files"
    site.admin.clean_device(device.name)
    site.until(FIRST, "free")
    assert host.read(FIRST) == ""


def test_a_remembered_cleaning_is_not_repeated_under_the_next_holder(site, build, tmp_path):
    host = build(DRIVE)
    site.ready(FIRST)
    request, handle = site.take("CUSTOM_SSD")
    host.hold(handle)
    site.release(request)
    waits(site, "still holds it")
    shutil.copy(site.folder / "agent.json", tmp_path)
    host.let_go()
    site.until(FIRST, "free")
    host.stop()
    shutil.copy(tmp_path / "agent.json", site.folder)  # as if it had died before hearing that the task was over
    site.take("CUSTOM_SSD")
    host.write(handle, "new data")
    host.start()
    assert host.read(handle) == "new data" and len(host.function(handle).drive.erasures) == 2


def test_a_unit_that_the_server_forgot_is_cleaned_before_it_is_offered(site, build, tmp_path):
    host = build(GPU)
    site.take("PGPU")
    host.configure()
    host.stop()
    host.write(FIRST, "weights")
    with Server(tmp_path / "new") as server:
        host.url, host.token = server.url, server.token
        host.start()
        until(lambda: server.all_free(1))
        assert host.read(FIRST) == ""


def test_the_hosts_nic_is_not_taken_while_it_is_without_its_address(site, build):
    host = build(NIC | {"ip_address": "192.0.2.7"})
    waits(site, "carries the address 192.0.2.7")
    host.function(FIRST).card.ip_address = None
    host.reboot()
    waits(site, "take_over")
    assert host.function(FIRST).driver == "mlx5_core"
    host.configure(take_over=True)
    site.until(FIRST, "free")


def test_pf_and_vfs_are_never_both_given_out(site, build):
    host = build(NIC, vfs=128, pf_class="CUSTOM_PORT")
    assert site.device(FIRST).free == {"CUSTOM_NIC": 128, "CUSTOM_PORT": 1}
    request, _ = site.take("CUSTOM_NIC")
    assert_none_offered(site, "CUSTOM_PORT")
    site.release(request)
    site.until(FIRST, "free")
    request, handle = site.take("CUSTOM_PORT")
    assert (handle.address, host.function(FIRST).vfs) == (FIRST, [])
    assert_none_offered(site, "CUSTOM_NIC")
    site.release(request)
    assert site.until(FIRST, "free").free == {"CUSTOM_NIC": 128, "CUSTOM_PORT": 1}


def test_a_new_number_of_vfs_waits_for_the_last_release(site, build):
    host = build(NIC, vfs=2)
    request, handle = site.take("CUSTOM_NIC")
    vf = host.function(handle)
    host.configure(vfs=4)
    assert host.function(handle) is vf and site.device(FIRST).total == {"CUSTOM_NIC": 2}
    site.release(request)
    site.until(FIRST, lambda device: device.free == {"CUSTOM_NIC": 4})
    assert vf.resets == 1


def test_a_renamed_host_keeps_its_devices_and_bindings(site, build):
    host = build(GPU)
    (request, handle), device = site.take("PGPU"), site.device(FIRST)
    site.name += ".example.test"
    host.rename(site.name)
    assert site.until(FIRST, "used").uuid == device.uuid
    request = site.admin.request(request.uuid)
    assert (request.host, request.bindings[0].handle) == (site.name, handle)


def test_disabling_draining_and_retiring(site, build):
    host = build(GPU)
    for stop, resume, name in (
        (site.admin.disable_device, site.admin.enable_device, site.device(FIRST).name),
        (site.admin.drain_host, site.admin.resume_host, site.name),
    ):
        stop(name)
        host.configure()
        assert_none_offered(site, "PGPU")
        resume(name)
    request, _ = site.take("PGPU")
    with pytest.raises(Conflict, match=request.uuid):
        site.admin.retire_host(site.name)
    site.release(request)
    site.until(FIRST, "free")
    site.admin.retire_host(site.name)
    with pytest.raises(SpliceError, match="retired"):
        host.configure()
    assert site.device(FIRST) is None


def test_a_cloned_state_folder_does_not_make_the_same_host(site, build, tmp_path):
    build(GPU)
    assert stat.S_IMODE((site.folder / "agent.json").stat().st_mode) == 0o600
    build(GPU, GPU, name=f"{site.name}-clone", folder=shutil.copytree(site.folder, tmp_path / "clone"))
    assert [site.admin.host(name).devices for name in (site.name, f"{site.name}-clone")] == [1, 2]


def test_two_agents_share_neither_a_folder_nor_a_name(site, build, tmp_path):
    build(GPU)
    with pytest.raises(Conflict, match="Another agent is using"):
        build(GPU)
    with pytest.raises(Conflict, match="splice host reset"):
        build(GPU, folder=tmp_path / "other")


def test_a_host_needs_a_token_only_to_enrol(site, build, tmp_path):
    host = build(GPU)
    host.token = site.token = None
    host.configure()
    with pytest.raises(Unauthenticated, match="role enrol"):
        build(GPU, name="stranger", folder=tmp_path / "other")


def reselect(host, address):
    host.configure(address=address)


def test_a_card_that_was_forgotten_while_dirty_is_cleaned_when_it_returns(site, build):
    host = build(GPU)
    request, handle = site.take("PGPU")
    host.write(handle, "weights")
    host.set(reset_fails=True)
    site.release(request)
    site.until(FIRST, "quarantined")
    reselect(host, SECOND)
    site.admin.forget_device(site.until(FIRST, "missing").uuid)
    host.set(reset_fails=False)
    reselect(host, FIRST)
    site.until(FIRST, "free")
    assert host.read(handle) == ""


@pytest.mark.parametrize("hears_of_quarantine", [True, False])
def test_a_drive_that_left_before_its_erase_is_not_erased_unasked(site, build, monkeypatch, hears_of_quarantine):
    def work(link, seen="", real=Link.work):
        heard = real(link, seen)
        return work(link, heard.version) if any(task.goal == "quarantine" for task in heard.tasks) else heard

    host = build(DRIVE)
    request, handle = site.take("CUSTOM_SSD")
    host.hold(handle, running=False)
    site.release(request)
    waits(site, "still holds")
    reselect(host, SECOND)
    host.let_go()
    host.reboot()
    host.write(FIRST, "the host's files")
    if not hears_of_quarantine:  # the operator is quicker than its next poll
        monkeypatch.setattr(Link, "work", work)
    reselect(host, FIRST)
    site.until(FIRST, "quarantined")
    assert host.read(FIRST) == "the host's files"
    site.ready(FIRST)
    assert host.read(FIRST) == ""


@pytest.mark.parametrize("reinstalled", [True, False])
def test_a_free_drive_that_the_host_wrote_to_is_given_to_no_tenant(site, build, reinstalled):
    host = build(DRIVE)
    host.stop()
    host.kernel.reboot()
    host.function(FIRST).drive.blocks[1][0] = b"a partition table"
    if reinstalled:
        shutil.rmtree(site.folder)
        site.admin.reset_host(site.name)
    host.start()
    waits(site, "splice device clean")
    assert_none_offered(site, "CUSTOM_SSD")
    site.admin.clean_device(site.device(FIRST).uuid)
    site.until(FIRST, "free")
    assert "partition" not in host.read(FIRST)


def test_a_whole_port_does_not_take_the_port_whose_vfs_are_bound(site):
    ports = [NIC | {"address": address} for address in (FIRST, "0000:41:00.1")]
    spec = {"card": ports, "device": [{"address": FIRST}, {"address": "41:00.1", "vfs": 2}]}
    host = Host(site.name, msgspec.convert(spec, Spec), site.folder, site.url, site.token)
    host.start()
    waits(site, "which is cut into VFs")
    site.until("0000:41:00.1", "free")
    host.stop()


def test_guests_wait_at_boot_for_a_parent_that_comes_late(site, build):
    host = build(GPU | {"mdev_pool": 4, "mdev_types": {"t": 1}}, mdev_types="t")
    _, handle = site.take("CUSTOM_MDEV_T")
    until(lambda: b'"handle":{' in (site.folder / "agent.json").read_bytes())
    host.stop()
    host.kernel.reboot()
    parent = host.kernel.parents.pop(FIRST)
    host.start()
    restored = host._running[0].restored
    assert not restored.is_set()
    with host.changing() as kernel:
        kernel.parents[FIRST] = parent
    assert restored.wait(60) and list(host.kernel.mdevs) == [str(handle.uuid)]


def test_bound_vfs_come_back_although_a_boot_script_enabled_too_few(site, build):
    host = build(NIC, vfs=4)
    handles = [site.take("CUSTOM_NIC")[1] for _ in range(4)]
    until(lambda: (site.folder / "agent.json").read_bytes().count(b'"handle":{') == 4)
    host.hold(*handles, running=False)
    host.stop()
    host.kernel.reboot()
    with host.changing() as kernel:
        kernel.set_vfs(host.function(FIRST), 2)
    host.start()
    until(lambda: [vf.driver for vf in host.function(FIRST).vfs] == ["vfio-pci"] * 4)


def test_too_many_vfs_for_a_drive_can_be_corrected(site, build):
    host = build(DRIVE | {"max_vfs": 2}, vfs=4)
    waits(site, "at most 2 VFs")
    host.configure(vfs=2)
    assert site.ready(FIRST).free == {"CUSTOM_SSD": 2}
