"""What a host offers to guests: its traits, and the CPUs and memory that other domains and guests leave."""

import re
from collections import Counter
from xml.etree import ElementTree

import pytest
from msgspec.structs import replace

from splice import cpus
from splice.hosting import NO_DOMAIN
from splice.model.errors import Conflict, NoFit
from tests.harness import until
from tests.instances.guests import XML

NODE_MB = 524288 - 65536 - 1024  # of the preset `gpu`, without huge pages and the host's reserve
HUGE_MB = "CUSTOM_HUGE_MB_IN_KIB_1048576"
NETWORK_DISK = XML.format("<disk type='network'><source protocol='rbd' name='vms/{name}'/><target dev='vda'/></disk>")


def define_unmanaged(host, name, memory_mb, extra_xml="", start=True):
    size = f"<memory unit='MiB'>{memory_mb}</memory><vcpu>2</vcpu>"
    with host.changing():
        host.libvirt().define(f"<domain><name>{name}</name>{size}<os><type>hvm</type></os>{extra_xml}</domain>")
        if start:
            host.libvirt().start(name)


def sum_node_memory(host):
    """Return the MB that the host's domains put on each node, according to their XML."""
    memory_mb = Counter()
    for domain in host.domains.values():
        root = ElementTree.fromstring(domain.config)
        nodes = cpus.parse(root.find("numatune/memory").get("nodeset"))
        memory_mb.update(dict.fromkeys(nodes, int(root.findtext("memory")) // 1024 // len(nodes)))
    return memory_mb


def test_unmanaged_domains_keep_their_resources_until_they_stop_or_are_adopted(server, gpus, guests):
    def get_room():
        return server.admin.host("gpu-1").room

    host, initial = gpus["gpu-1"], get_room()
    pinned = """<cputune><vcpupin vcpu='0' cpuset='16'/><vcpupin vcpu='1' cpuset='0,17'/></cputune>
        <memoryBacking><hugepages><page size='1' unit='G'/></hugepages></memoryBacking>
        <numatune><memory mode='strict' nodeset='0'/></numatune>"""
    define_unmanaged(host, "template", 100_000, start=False)
    define_unmanaged(host, "large", 600_000)
    define_unmanaged(host, "pinned", 8192, pinned)
    until(lambda: get_room()["PCPU"] == initial["PCPU"] - 2)
    assert get_room()["MEMORY_MB"] == initial["MEMORY_MB"] - 600_000
    assert get_room()[HUGE_MB] == initial[HUGE_MB] - 8192

    guests.flavor("large", 2, 600_000)
    guests.flavor("dedicated", 60, hw__cpu_policy="dedicated", hw__numa_nodes=2)
    with pytest.raises(NoFit):
        guests.create("second", "large", host="gpu-1")
    assert {"16", "17"}.isdisjoint(guests.create("dedicated", "dedicated", host="gpu-1").pins)
    guests.delete("dedicated")

    guests.flavor("other-size", 2, 500_000)
    failed = server.admin.finish(server.admin.create_instances("large", "other-size", None)[0])
    assert "Shut it down first" in failed.failure
    assert get_room()["MEMORY_MB"] == initial["MEMORY_MB"] - 600_000
    guests.delete("large")
    guests.create("large", "large", None, host="gpu-1")  # the agent may not have listed its name again yet
    assert get_room()["MEMORY_MB"] == initial["MEMORY_MB"] - 600_000  # once, not twice
    guests.delete("large")
    with host.changing():
        host.libvirt().destroy("large")
        host.libvirt().destroy("pinned")
    until(lambda: get_room() == initial)


def test_floating_guests_and_numa_guests_never_overcommit_a_node(gpus, guests):
    guests.flavor("floating-800", 4, 800_000)
    guests.flavor("floating-500", 4, 500_000)
    guests.flavor("floating-400", 4, 400_000)
    guests.flavor("node-100", 4, 100_000, hw__numa_nodes=1)
    guests.flavor("node-400", 4, 400_000, hw__numa_nodes=1)
    guests.create("wide", "floating-800", host="gpu-1")
    with pytest.raises(NoFit):  # the host has 115,456 MB free, but half of that on each node
        guests.create("node", "node-100", host="gpu-1")
    guests.delete("wide")

    guests.create("node", "node-400", host="gpu-1")
    with pytest.raises(NoFit, match="equal shares"):  # it would take 250,000 MB of a node that has 57,728
        guests.create("uneven", "floating-500", host="gpu-1")
    assert guests.create("elsewhere", "floating-500").host == "gpu-2"
    guests.create("beside", "floating-400", host="gpu-1")
    assert sum_node_memory(gpus["gpu-1"]) == {0: 400_000, 1: 400_000}
    assert max(sum_node_memory(gpus["gpu-2"]).values()) <= NODE_MB


def test_a_floating_guest_can_fill_a_host_whose_nodes_differ_in_size(server, gpus, guests):
    host = gpus["gpu-1"]
    with host.changing() as kernel:
        kernel.nodes = (replace(kernel.nodes[0], memory_mb=131072), kernel.nodes[1])
    host.reboot()
    memory_mb = NODE_MB + 131072 - 65536 - 1024
    until(lambda: server.admin.host("gpu-1").room["MEMORY_MB"] == memory_mb)
    guests.flavor("all", 4, memory_mb)
    assert guests.create("vm", "all", host="gpu-1").state == "stopped"


def test_a_flavor_for_nova_finds_the_hosts_cpu_traits_and_the_guest_gets_the_features(server, gpus, guests):
    traits = ("HW_CPU_X86_AVX512VNNI", "HW_CPU_X86_SSE42", "HW_CPU_HYPERTHREADING", "HW_ARCH_X86_64")
    guests.flavor("avx512", resources__PGPU=1, **{f"trait__{trait}": "required" for trait in traits})
    guests.flavor("no-smt", trait__HW_CPU_HYPERTHREADING="forbidden")
    instance = guests.create("vm", "avx512")
    assert ElementTree.fromstring(gpus[instance.host].domains["vm"].config).find("cpu").get("mode") == "host-model"
    with pytest.raises(NoFit):
        guests.create("other", "no-smt")


def test_a_paused_guest_is_shown_resumed_and_shut_down(server, gpus, guests):
    host = gpus[guests.create("vm", "gpu", start=True).host]
    for action, expected_state in (("start", "running"), ("stop", "stopped")):
        with host.changing():
            host.domains["vm"].paused = True
        until(lambda: server.admin.instance("vm").state == "paused")
        assert guests.act("vm", action).state == expected_state
        assert not host.domains["vm"].paused


def test_create_reports_the_settings_that_the_flavor_overrides(server, guests, tmp_path):
    tuning = "<memoryBacking><hugepages/></memoryBacking><cputune><vcpupin vcpu='0' cpuset='4'/></cputune>"
    (tmp_path / "guest.xml").write_text(XML.format("").replace("<os>", f"{tuning}<os>"))
    result = server.cli("instance", "create", "vm", "--flavor", "gpu", "--xml", tmp_path / "guest.xml", "--start")
    assert re.findall(r"Overridden.*<(\w+)>", result.stderr) == ["vcpupin", "hugepages"]
    assert guests.act("vm", "resize", flavor="pair").overrides == ()  # Splice's own settings are not reported


def test_guests_created_or_moved_since_a_backup_are_found_and_adopted_again(server, gpus, guests, tmp_path):
    def list_findings():
        findings = server.admin.audit()
        return {finding.kind: finding for finding in findings if finding.kind.startswith("instance_")}

    def follow_advice(finding):
        for command in re.findall(r"`splice (instance [^`]*)`", finding.fix):
            result = server.cli(*command.replace("FLAVOR", "large").split())
            assert result.returncode == 0, result.stderr

    guests.flavor("large", 8, 600_000)
    guests.create("moved", "gpu", NETWORK_DISK, host="gpu-1", start=True)
    backup, state = tmp_path / "backup.db", ("--state", server.state)
    assert server.cli("database", "backup", backup, *state).returncode == 0
    guests.create("newer", "large", NETWORK_DISK, host="gpu-1", start=True)
    guests.act("moved", "move", host="gpu-2")
    guests.act("moved", "confirm")
    assert server.cli("database", "restore", backup, *state, "--replace").returncode == 0
    until(lambda: len(list_findings()) == 2 and server.admin.instance("moved").drift == NO_DOMAIN)
    until(lambda: all(host.state == "up" for host in server.admin.hosts()))

    with pytest.raises(NoFit):
        guests.create("second", "large", host="gpu-1")
    with pytest.raises(Conflict, match="gpu-1 has an instance newer whose record was lost"):
        guests.create("newer", "large", NETWORK_DISK, host="gpu-2")
    with pytest.raises(Conflict, match="moved has a domain on gpu-2"):
        guests.act("moved", "resize", flavor="plain")

    findings = list_findings()
    follow_advice(findings["instance_without_record"])
    assert "`virsh shutdown moved`" in findings["instance_on_other_host"].fix
    with gpus["gpu-2"].changing():
        gpus["gpu-2"].libvirt().shutdown("moved")
    until(lambda: server.admin.host("gpu-2").free.get("PGPU"))
    follow_advice(findings["instance_on_other_host"])
    assert guests.act("moved", "start").host == "gpu-2"
    assert server.admin.instance("newer").state == "running" and list_findings() == {}
    assert list(gpus["gpu-1"].domains) == ["newer"]


def test_a_creation_that_a_backup_interrupted_does_not_define_a_second_copy(server, gpus, guests, tmp_path):
    gpus["gpu-1"].stop()
    instance = server.admin.create_instances("vm", "plain", NETWORK_DISK, host="gpu-1", start=True)[0]
    backup, state = tmp_path / "backup.db", ("--state", server.state)
    assert server.cli("database", "backup", backup, *state).returncode == 0
    gpus["gpu-1"].start()
    server.admin.finish(instance)
    guests.act("vm", "move", host="gpu-2")
    guests.act("vm", "confirm")
    assert server.cli("database", "restore", backup, *state, "--replace").returncode == 0
    until(lambda: server.admin.instance("vm").state == "failed")
    assert not gpus["gpu-1"].domains and gpus["gpu-2"].domains["vm"].live
