"""A guest's life: each change ends done or undone, and releases only what the guest no longer has."""

import json
import queue
import re
import threading
from contextlib import suppress

import pytest

from splice.agent.libvirt import keeper
from splice.agent.machine import Fault
from splice.client import Client
from splice.model.errors import Conflict, Forbidden, Invalid, NoFit, NotFound
from splice.sim.fleet import Fleet
from splice.sim.libvirt import SimulatedLibvirt
from tests.harness import until
from tests.instances.guests import BARE, XML, Guests, disk, parts, parts_in

SHARED = XML.format(disk("/srv/vm.img"))


@pytest.fixture(autouse=True)
def impatient(gpus):
    for host in gpus:
        host.kernel.files["/srv/vm.img"] = ""
        host.config.libvirt.detach_seconds = host.config.libvirt.shutdown_seconds = 0.2


def free_gpus(server):
    return sum(host.free["PGPU"] for host in server.admin.hosts())


def rooms(server):
    return [host.room for host in server.admin.hosts()]


def agrees(gpus, instance):
    """The instance's domain is on its host and no other, with exactly its devices."""
    assert [host.name for host in gpus if instance.name in host.domains] == [instance.host]
    domain = gpus[instance.host].domains[instance.name]
    assert bool(domain.live) == (instance.state == "running")
    return parts_in(domain.config) == parts_in(domain.live or domain.config) == parts(instance)


def test_a_stopped_guest_keeps_its_devices_and_a_deleted_one_leaves_them_clean(server, gpus, guests):
    before, made = rooms(server), guests.create("vm", "pair")
    assert made.state == "stopped" and agrees(gpus, guests.act("vm", "start"))
    gpus[made.host].write(made.bindings[0].handle, "weights")
    assert agrees(gpus, guests.act("vm", "stop")) and free_gpus(server) == 14
    guests.act("vm", "start")
    guests.delete("vm")
    until(lambda: server.all_free(2))
    assert rooms(server) == before and not gpus[made.host].domains
    assert gpus[made.host].read(made.bindings[0].handle) == ""


@pytest.mark.parametrize("running", [True, False])
def test_a_profile_and_a_port_come_and_go(server, gpus, guests, running):
    made = guests.create("vm", "gpu", start=running)
    server.admin.create_port("nic", "eth", "02-00-00-AB-CD-EF", 42)
    guests.act("vm", "attach", profile="one")
    attached = guests.act("vm", "attach", port="eth")
    assert len(parts(attached)) == 3 and agrees(gpus, attached)
    assert '<mac address="02:00:00:ab:cd:ef" /><vlan><tag id="42" />' in gpus[made.host].domains["vm"].config
    with pytest.raises(Conflict, match="splice instance detach vm --port eth"):
        server.admin.delete_port("eth")
    guests.act("vm", "detach", port="eth")
    assert agrees(gpus, detached := guests.act("vm", "detach", profile="one")) and parts(detached) == parts(made)
    until(lambda: server.admin.host(made.host).free == {"PGPU": 7, "CUSTOM_NIC": 2})
    assert server.admin.port("eth").instance is None


def test_attaching_what_the_host_lacks_changes_nothing(server, guests):
    server.admin.create_port("nic", "a"), server.admin.create_port("nic", "b"), server.admin.create_port("nic", "c")
    made = guests.create("vm", "plain", ports=["a", "b"])
    with pytest.raises(NoFit, match=rf"{made.host} does not fit profile nic.\n.*has no free CUSTOM_NIC"):
        guests.act("vm", "attach", port="c")
    assert server.admin.instance("vm") == made and server.admin.port("c").instance is None


def test_a_device_that_cannot_be_prepared_fails_the_attach_and_spares_the_others(server, gpus, guests):
    host = gpus["gpu-1"]
    host.configure(keep_ready=False)
    host.reboot()
    made = guests.create("vm", "gpu", host="gpu-1", start=True)
    host.set(bind_fails=True)
    after = guests.act("vm", "attach", "could not prepare", profile="one")
    assert after.bindings == made.bindings and agrees(gpus, after)


def test_a_guest_that_does_not_let_go_keeps_its_device(server, gpus, guests):
    made = guests.create("vm", "plain", start=True)
    attached = guests.act("vm", "attach", profile="one")
    gpus[made.host].domains["vm"].deaf = True
    kept = guests.act("vm", "detach", f"did not let go of {min(parts(attached))}", profile="one")
    assert kept.bindings == attached.bindings and agrees(gpus, kept) and free_gpus(server) == 15
    guests.act("vm", "stop", "did not shut down")
    guests.act("vm", "stop", force=True)
    guests.act("vm", "detach", profile="one")
    until(lambda: server.all_free(2))


@pytest.mark.parametrize("ending", ["confirm", "revert"])
@pytest.mark.parametrize(("flavor", "host", "held"), [("plain", None, 3), ("gpu", None, 3), ("gpu", "gpu-2", 5)])
def test_both_ends_are_held_until_confirm_or_revert(server, gpus, guests, flavor, host, held, ending):
    empty = rooms(server)
    guests.create("vm", "pair", SHARED, host="gpu-1", start=True)
    before = guests.act("vm", "attach", profile="one")
    resized = guests.act("vm", "resize", flavor=flavor, host=host)
    assert (resized.flavor, resized.host, resized.unconfirmed) == (flavor, host or "gpu-1", "pair on gpu-1")
    assert resized.state == "running" and agrees(gpus, resized) and free_gpus(server) == 16 - held
    assert server.admin.host("gpu-1").room["PCPU"] == 64 - 8
    with pytest.raises(Conflict, match="confirm"):
        guests.act("vm", "attach", profile="one")
    ended = guests.act("vm", ending)
    wanted = resized if ending == "confirm" else before
    assert (ended.host, ended.flavor, ended.pins, ended.bindings) == (
        wanted.host,
        wanted.flavor,
        wanted.pins,
        wanted.bindings,
    )
    assert ended.state == "running" and agrees(gpus, ended)
    until(lambda: free_gpus(server) == 16 - len(ended.bindings))
    usage = server.http("GET", "/placement/usages?project_id=admin").body["usages"]
    assert list(usage) == ["INSTANCE"] and usage["INSTANCE"]["PGPU"] == len(ended.bindings)
    assert server.http("GET", "/v1/audit").body == []
    guests.delete("vm")
    until(lambda: server.all_free(2))
    assert rooms(server) == empty


@pytest.mark.parametrize("fault", ["local disk", "absent disk", "deaf", "device"])
def test_a_failed_move_leaves_the_guest_as_it_was(server, gpus, guests, fault):
    xml = XML.format(disk("/var/lib/vm.img")) if fault == "local disk" else SHARED
    before = guests.create("vm", "gpu", xml, host="gpu-1", start=True)
    if fault == "absent disk":
        gpus["gpu-2"].kernel.files.clear()
    if fault == "device":
        gpus["gpu-2"].configure(keep_ready=False)
        gpus["gpu-2"].reboot()
        gpus["gpu-2"].set(bind_fails=True)
    gpus["gpu-1"].domains["vm"].deaf = fault == "deaf"
    words = {
        "local": "not on shared storage",
        "absent": "gpu-2 does not have",
        "deaf": "did not shut",
        "device": "prepare",
    }
    after = guests.act("vm", "move", words[fault.split()[0]])
    assert (after.host, after.state, after.bindings, after.unconfirmed) == ("gpu-1", "running", before.bindings, None)
    assert agrees(gpus, after)
    assert server.http("GET", "/placement/usages?project_id=admin").body["usages"].keys() == {"INSTANCE"}


def test_a_passed_through_disk_stays_through_a_resize_and_forbids_a_move(server, tmp_path):
    hardware = '[libvirt]\n[[node]]\ncpus=8\nmemory_mb=65536\n[[card]]\naddress="1:0.0"\nid="144d:a80a"\nkind="nvme"\n'
    (tmp_path / "disk.toml").write_text(hardware + '[[device]]\nid="144d:a80a"\nresource_class="CUSTOM_DISK"\n')
    with Fleet(server.url, server.token, tmp_path, tmp_path / "disk.toml"):
        until(lambda: server.admin.host("disk-1").room and server.admin.host("disk-1").free["CUSTOM_DISK"])
        guests = Guests(server.admin)
        guests.flavor("small", resources__CUSTOM_DISK=1), guests.flavor("large", 8, resources__CUSTOM_DISK=1)
        made = guests.create("vm", "small")
        guests.act("vm", "resize", flavor="large")
        assert guests.act("vm", "confirm").bindings == made.bindings
        with pytest.raises(Conflict, match="cannot move"):
            guests.act("vm", "move")


def test_an_adopted_domain_is_given_back_as_it_was(server, gpus, guests):
    host, own = gpus["gpu-2"], "<name>old</name><memory unit='KiB'>4194304</memory><vcpu>4</vcpu><os>"
    with host.changing():
        host.libvirt().define(SHARED.replace("<os>", own))
        host.libvirt().start("old")
    until(lambda: server.http("POST", "/v1/instances", {"name": "old", "flavor": "pair"}).status == 202)
    assert "Shut it down first" in server.admin.finish(server.admin.instance("old")).failure
    guests.delete("old")
    made = guests.create("old", "gpu", None, host="gpu-2")
    assert made.adopted and made.state == "running" and agrees(gpus, made)
    guests.delete("old")
    until(lambda: server.all_free(2))
    left = host.domains["old"]
    assert left.live and not parts_in(left.live) and "splice" not in left.config and "<vcpu>4</vcpu>" in left.config
    with pytest.raises(Conflict, match="has a domain named old"):
        until(lambda: server.http("POST", "/v1/instances", {"name": "old", "flavor": "x", "xml": BARE}).status == 409)
        guests.create("old", "plain")


def test_an_instances_arq_cannot_be_taken_from_it(server, guests):
    made = guests.create("vm", "gpu")
    [arq] = server.http("GET", f"/accelerator/v2/accelerator_requests?instance={made.uuid}").body["arqs"]
    for method, query, body in (
        ("DELETE", f"?arqs={arq['uuid']}", None),
        ("DELETE", f"?instance={made.uuid}", None),
        ("PATCH", "", {arq["uuid"]: [{"op": "remove", "path": "/hostname"}]}),
    ):
        reply = server.http(method, f"/accelerator/v2/accelerator_requests{query}", body)
        assert reply.status == 409 and "splice instance detach vm" in reply.body["error_message"]
    assert server.http("DELETE", f"/v1/requests/{made.uuid}").status == 404


def test_start_refuses_a_guest_whose_device_is_missing(server, gpus, guests):
    made = guests.create("vm", "gpu")
    gpus[made.host].unplug(made.bindings[0].handle)
    name = f"{made.host}_{min(parts(made))}"
    until(lambda: server.admin.device(name).state == "missing")
    with pytest.raises(Conflict, match=f"its device {name} is missing"):
        guests.act("vm", "start")
    guests.act("vm", "resize", flavor="gpu")
    assert parts(guests.act("vm", "confirm")).isdisjoint(parts(made))
    assert agrees(gpus, guests.act("vm", "start"))


def test_the_audits_advice_for_a_domain_that_is_gone_works(server, gpus, guests):
    made = guests.create("vm", "gpu")
    with gpus[made.host].changing():
        del gpus[made.host].domains["vm"]
    (finding,) = until(server.admin.audit)
    assert "`splice instance delete vm`" in finding.fix
    guests.delete("vm")
    assert server.admin.audit() == []


def test_a_domain_changed_by_hand_shows_in_the_audit_and_its_devices_go_to_nobody(server, gpus, guests):
    made = guests.create("vm", "gpu", host="gpu-1")
    host, own = gpus["gpu-1"], min(parts(made))
    with host.changing():
        host.libvirt().define(host.domains["vm"].config.replace(f'bus="0x{own[5:7]}"', 'bus="0xb4"'))
    details = until(lambda: (found := [f["detail"] for f in server.http("GET", "/v1/audit").body])[1:] and found)
    assert f"lacks its device {own}" in details[0] and "has taken 0000:b4:00.0" in details[1]
    until(lambda: server.admin.host("gpu-1").free["PGPU"] == 6)
    assert agrees(gpus, guests.act("vm", "start"))
    assert server.http("GET", "/v1/audit").body == []


def test_members_run_their_projects_instances_and_cannot_bring_xml(server, guests):
    red, blue = (Guests(Client(server.url, server.admin.create_token(n, project=n).secret)) for n in ("red", "blue"))
    with pytest.raises(Forbidden):
        red.create("vm", "gpu")
    guests.create("vm", "gpu", project="red")
    assert red.act("vm", "start").state == "running" and blue.client.instances() == []
    with pytest.raises(NotFound):
        blue.act("vm", "stop")


class Gate:
    """Holds each agent just after a change that it made through libvirt, before it can report that."""

    def __init__(self, monkeypatch):
        self.reached, self.open = queue.Queue(), threading.Event()
        for verb in ("define", "undefine", "start", "destroy", "attach", "detach"):
            monkeypatch.setattr(SimulatedLibvirt, verb, self._held(verb, getattr(SimulatedLibvirt, verb)))

    def _held(self, verb, real):
        def held(libvirt, *arguments):
            before = repr(libvirt._domains)
            real(libvirt, *arguments)
            if repr(libvirt._domains) != before and not self.open.is_set():
                self.reached.put((verb, go_on := threading.Event()))
                go_on.wait(60)

        return held


@pytest.mark.parametrize("victim", ["server", "agents"])
def test_a_kill_at_each_step_of_each_operation_ends_in_done(server, gpus, guests, victim, monkeypatch):
    empty, gate, killed_in = rooms(server), Gate(monkeypatch), []

    def survive(instance):
        while (instance := server.admin.finish(instance, 0.01)) and instance.progress:
            with suppress(queue.Empty):
                verb, go_on = gate.reached.get_nowait()
                # A restart of the server is slow, so it dies once for each kind of change.
                for each in gpus if victim == "agents" else [server] * (verb not in killed_in):
                    (each.kill if victim == "server" else each.stop)()
                    each.start()
                killed_in.append(verb)
                go_on.set()
        return instance

    made = survive(server.admin.create_instances("vm", "pair", SHARED, start=True)[0])
    for action, change in (
        ("attach", {"profile": "one"}), ("move", {}), ("revert", {}), ("resize", {"flavor": "gpu"}),
        ("confirm", {}), ("detach", {"profile": "one"}),
    ):  # fmt: skip
        made = survive(server.admin.act("vm", action, **change))
        assert (made.state, made.failure) == ("running", None) and agrees(gpus, made), made
    assert survive(server.admin.delete_instance("vm")) is None
    until(lambda: server.all_free(2))
    assert rooms(server) == empty and not any(host.domains for host in gpus)
    assert len(set(killed_in)) == 6


@pytest.mark.parametrize(
    ("step", "dead"), [("undefine", "gpu-2"), ("undefine", "gpu-1"), ("start", "gpu-1"), (None, "gpu-2")]
)
def test_a_guest_outlives_either_host_of_its_move(server, gpus, guests, monkeypatch, step, dead):
    guests.create("vm", "pair", SHARED, host="gpu-1", start=True)
    gate, moving = Gate(monkeypatch), server.admin.act("vm", "move")
    while step and (held := gate.reached.get(timeout=60))[0] != step:
        held[1].set()
    gate.open.set()
    if step is None:
        while server.admin.finish(moving, 0.05).progress:
            with suppress(queue.Empty):
                gate.reached.get_nowait()[1].set()
    gpus[dead].stop()
    gpus[dead].domains.clear()
    server.admin.retire_host(dead, force=True)
    if step:
        held[1].set()
    server.admin.finish(server.admin.instance("vm"))
    rescued = guests.act("vm", "start")
    assert rescued.host != dead and agrees(gpus, rescued) and free_gpus(server) == 6


def test_a_move_that_cannot_be_undone_releases_nothing_and_can_be_reverted(server, gpus, guests, monkeypatch):
    before = guests.create("vm", "gpu", SHARED, host="gpu-1", start=True)
    gpus["gpu-1"].domains["vm"].autostart = True

    def refuse(*_):
        raise Fault("the disk is full")

    with monkeypatch.context() as broken:
        broken.setattr(SimulatedLibvirt, "define", refuse)
        guests.act("vm", "move", "could not be undone")
        assert free_gpus(server) == 14
        for action in ("confirm", "start"):
            with pytest.raises(Conflict, match="Revert it"):
                guests.act("vm", action)
        guests.act("vm", "revert", "the disk is full")
    after = guests.act("vm", "revert")
    assert (after.state, after.bindings) == ("running", before.bindings) and agrees(gpus, after)
    assert gpus["gpu-1"].domains["vm"].autostart


def test_when_one_of_a_batch_fails_the_server_undoes_the_others(server, gpus, guests, monkeypatch):
    real = SimulatedLibvirt.start

    def start(libvirt, name):
        if name == "vm-2":
            raise Fault("no memory")
        real(libvirt, name)

    monkeypatch.setattr(SimulatedLibvirt, "start", start)
    server.admin.create_instances("vm", "gpu", BARE, count=10, start=True)
    until(lambda: {each.state for each in server.admin.instances()} == {"failed"} and server.all_free(2))
    assert not any(host.domains for host in gpus)


def test_a_resize_keeps_a_device_that_hangs_on_a_node(guests):
    for name, ram in (("small", 4096), ("large", 8192)):
        guests.flavor(name, 4, ram, hw__numa_nodes=2, resources1__PGPU=2, hw__numa_devices_1="1")
    made = guests.create("vm", "small")
    resized = guests.act("vm", "resize", flavor="large")
    assert (resized.bindings, resized.nodes) == (made.bindings, made.nodes)


def test_a_guest_is_still_found_after_a_rename_and_without_its_mark(server, gpus, guests):
    host = gpus[guests.create("vm", "pair", start=True).host]
    with host.changing() as kernel:
        host.domains["other"], kernel.guests["other"] = host.domains.pop("vm"), kernel.guests.pop("vm")
        host.domains["other"].config = re.sub("<metadata>.*</metadata>", "", host.domains["other"].config)
    guests.delete("vm")
    assert not host.domains


def test_a_guest_does_not_start_with_a_device_that_it_was_not_given(server, gpus, guests):
    host, theirs = gpus["gpu-1"], guests.create("a", "gpu", host="gpu-1").bindings[0]
    guests.create("b", "plain", host="gpu-1")
    with host.changing():
        host.libvirt().define(host.domains["b"].config.replace("</devices>", f"{theirs.xml}</devices>"))
    guests.act("b", "start", f"names {theirs.handle.address}")
    server.admin.create_port("one", "odd")
    with pytest.raises(Invalid, match="A port needs a NIC"):
        guests.act("a", "attach", port="odd")


def test_the_commands_show_progress_and_keep_nothing_of_a_failed_create(server, gpus, guests, tmp_path):
    (tmp_path / "vm.xml").write_text("\ufeff<?xml version='1.0' encoding='UTF-8'?>\r\n" + BARE)
    create = "instance", "create", "vm", "--flavor", "gpu", "--xml", tmp_path / "vm.xml", "--uuid", "1" * 32
    made = server.cli(*create, "--json")
    assert json.loads(made.stdout)["state"] == "stopped" and "[1/1] defining the domain" in made.stderr
    server.admin.finish(server.admin.act("vm", "start"))
    for host in gpus:
        for domain in host.domains.values():
            domain.deaf = True
    guests.act("vm", "stop", "did not shut down")
    assert server.cli(*create).returncode == 0  # a later failure is not the create's
    (tmp_path / "vm.xml").write_text("<domain/>")
    failed = server.cli("instance", "create", "bad", "--flavor", "gpu", "--xml", tmp_path / "vm.xml", "--count", "2")
    assert failed.returncode == 5 and "Nothing was kept" in failed.stderr
    assert [each.name for each in server.admin.instances()] == ["vm"]


def test_a_guest_is_unknown_while_its_host_cannot_report(server, gpus, guests, monkeypatch):
    guests.create("vm", "plain", host="gpu-1", start=True)
    host = gpus["gpu-1"]

    def fail(_):
        raise Fault("libvirt says: connection refused")

    with monkeypatch.context() as patch:
        with host.changing():
            patch.setattr(SimulatedLibvirt, "names", fail)
        until(lambda: server.admin.instance("vm").state == "unknown")
        assert server.admin.instance("vm").detail == "gpu-1 cannot report its guests; the guest was last seen running"
    with host.changing():
        monkeypatch.setattr(keeper, "LIBVIRT_TIMEOUT_SECONDS", 0.5)
    until(lambda: server.admin.instance("vm").state == "running")
    answers, list_names = threading.Event(), SimulatedLibvirt.names
    with monkeypatch.context() as patch:
        with host.changing():
            patch.setattr(SimulatedLibvirt, "names", lambda libvirt: answers.wait(60) and list_names(libvirt))
        until(lambda: server.admin.instance("vm").state == "unknown")
        assert "libvirt has not answered" in server.admin.host("gpu-1").detail
    answers.set()
    until(lambda: server.admin.instance("vm").state == "running")
    host.stop()
    server.admin.reset_host("gpu-1")  # marks it silent without waiting for the heartbeat timeout
    assert server.admin.instance("vm").state == "unknown" and "is silent" in server.admin.instance("vm").detail
