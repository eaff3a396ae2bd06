"""Real libvirtd and QEMU under the agents of simulated hosts.

Each libvirtd runs without privileges, and no guest with a host device is started, so this machine's devices are safe.
tests/kernel/nested.py starts such guests, inside the rig.
"""

import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import pytest

from splice.agent.libvirt.hypervisor import Libvirt
from splice.sim.fleet import Fleet
from tests.harness import until
from tests.instances.guests import Guests, disk, node_of_each_device, parts, parts_in

LIBVIRTD = shutil.which("libvirtd", path=f"{os.environ['PATH']}:/usr/sbin")
pytestmark = pytest.mark.skipif(
    not (os.environ.get("CI") or (LIBVIRTD and shutil.which("qemu-system-x86_64") and find_spec("libvirt"))),
    reason="needs libvirtd, QEMU and libvirt-python; `make test-kernel` installs them",
)
DOMAIN = """<domain type='qemu' xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'>
  <name>old</name><title>a &amp; b</title><memory unit='MiB'>128</memory><vcpu>1</vcpu>
  <metadata><mine:note xmlns:mine='urn:mine'>kept</mine:note></metadata>
  <os><type arch='x86_64' machine='MACHINE'>hvm</type></os><features><acpi/></features>
  <cputune><shares>100</shares></cputune>
  <devices>DISK<rng model='virtio'><backend model='random'>/dev/urandom</backend></rng></devices>
  <qemu:commandline><qemu:env name='KEPT' value='1'/></qemu:commandline>
</domain>"""
UEFI = """<loader readonly='yes' type='pflash'>/usr/share/OVMF/OVMF_CODE_4M.fd</loader>
  <nvram template='/usr/share/OVMF/OVMF_VARS_4M.fd'/>"""
SMALL = """
libvirt = { shutdown_seconds = 0.5 }
node = [{ cpus = 1, memory_mb = 4096 }]
device = [{ id = "0001:0001" }]
"""


@contextmanager
def libvirtd(folder):
    folder.mkdir()
    user = "nobody" if os.geteuid() == 0 else None
    if user:
        shutil.chown(folder, user)
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "XDG_RUNTIME_DIR": str(folder)}
    socket = folder / "libvirt/libvirt-sock"
    with subprocess.Popen([LIBVIRTD], env=environment, user=user, cwd=folder, stderr=subprocess.DEVNULL) as daemon:
        try:
            until(socket.exists)
            yield (hypervisor := Libvirt(f"qemu+unix:///session?socket={socket}"))
        finally:
            for name in hypervisor.names():
                if hypervisor.find(name).live:
                    hypervisor.destroy(name)
            daemon.terminate()


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(prefix="lv") as path:  # short, because sockets go in it
        Path(path).chmod(0o755)
        yield Path(path)


@contextmanager
def site(server, folder, source, count):
    fleet = Fleet(server.url, server.token, folder / "agents", source, count)
    with ExitStack() as stack:
        real = {host.name: stack.enter_context(libvirtd(folder / host.name)) for host in fleet}
        for host in fleet:
            host.libvirt = lambda _=None, name=host.name: real[name]
        with fleet:
            until(lambda: all(host.room and host.free == host.total for host in server.admin.hosts()))
            yield fleet, real, Guests(server.admin)


@pytest.mark.parametrize("machine", ["q35", "pc"])
def test_libvirt_accepts_the_domain_and_the_rest_of_it_is_kept(server, folder, machine):
    with site(server, folder, "gpu", 1) as (_, real, guests):
        guests.flavor(
            "big", 8, 8192, hw__numa_nodes=2, resources__VCPU=2, resources__PCPU=6, hw__mem_page_size="large",
            resources__PGPU=6,
        )  # fmt: skip
        server.admin.create_profile("nic", [{"resources:CUSTOM_NIC": 1}])
        server.admin.create_port("nic", "eth", vlan=42)
        guests.create("vm", "big", DOMAIN.replace("MACHINE", machine).replace("DISK", disk("/srv/vm.img")))
        before = ElementTree.fromstring(real["gpu-1"].find("vm").config)
        made = guests.act("vm", "attach", port="eth")
        xml = real["gpu-1"].find("vm").config
        numa = {part: server.admin.device(f"gpu-1_{part}").numa_node for part in parts(made)}
        assert {part: made.nodes[node] for part, node in node_of_each_device(xml).items()} == numa
        assert made.drift is None and "<tag id='42'/>" in xml
        for words in ("a &amp; b", "kept</mine:note>", 'xmlns:mine="urn:mine"', "<shares>100", "<qemu:env name='KEPT'"):
            assert words in xml
        guests.flavor("none", 2, 256)
        guests.act("vm", "detach", port="eth")
        guests.act("vm", "resize", flavor="none")
        after = ElementTree.fromstring(xml := real["gpu-1"].find("vm").config)
        assert not parts_in(xml) and "expander" not in xml
        assert [policy.attrib for policy in after.find("numatune")] == [{"mode": "interleave", "nodeset": "0-1"}]
        for path in ("devices/disk/address", "devices/rng/address"):  # the guest's own devices never move
            assert before.find(path).attrib == after.find(path).attrib


def test_a_real_guest_is_adopted_resized_moved_and_given_back(server, folder):
    (folder / "host.toml").write_text(SMALL)
    with site(server, folder, folder / "host.toml", 2) as (fleet, real, guests):
        plain = (
            DOMAIN.replace("MACHINE", "q35").replace("DISK", "").replace("<cputune><shares>100</shares></cputune>", "")
        )
        with fleet["host-1"].changing():
            real["host-1"].define(plain)
            real["host-1"].set_autostart("old")
        original = ElementTree.fromstring(real["host-1"].find("old").config)
        guests.flavor("small", 1, 192), guests.flavor("large", 1, 256, hw__numa_nodes=1)
        assert guests.create("old", "small", None, host="host-1", start=True).state == "running"
        guests.act("old", "resize", "did not shut down", flavor="large")  # it has no operating system
        assert "<memory unit='KiB'>196608<" in real["host-1"].find("old").live
        assert guests.act("old", "resize", flavor="large", force=True).drift is None
        assert "<memory unit='KiB'>262144<" in real["host-1"].find("old").live
        guests.act("old", "revert", force=True)
        assert guests.act("old", "move", force=True).host == "host-2"
        guests.act("old", "confirm")
        assert real["host-1"].names() == [] and real["host-2"].find("old").autostart
        guests.delete("old")
        left = real["host-2"].find("old")
        assert left.live and "splice" not in left.config
        for tag in ("uuid", "memory", "title"):
            assert ElementTree.fromstring(left.config).findtext(tag) == original.findtext(tag)
        with fleet["host-2"].changing():
            real["host-2"].destroy("old"), real["host-2"].start("old")
        guests.flavor("same", 1, 128)
        assert guests.create("old", "same", None, host="host-2").drift is None  # while it runs
        guests.create("new", "small", plain, host="host-1", start=True)
        real["host-1"]._call("new", "managedSave")
        guests.act("new", "resize", "has saved it", flavor="large", host="host-1")
        guests.delete("new")
        assert real["host-1"].names() == []
