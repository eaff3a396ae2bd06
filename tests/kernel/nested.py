"""Instances with real host devices, in guests that the rig's own libvirt runs."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from msgspec.structs import replace

from splice.agent import config
from splice.agent.scan import PCI
from tests.agent.bench import NIC
from tests.harness import until
from tests.instances.guests import Guests, parts, parts_in

CONSOLE = Path("/run/nested.log")
VF, MDEV = "8086:10ca", "4348:3253"
# Without cx16: the nested kernel has panicked in emulated cmpxchg16b.
DOMAIN = """<domain type='qemu'>
  <os><type arch='x86_64' machine='q35'>hvm</type>{boot}</os><features><acpi/></features>
  <cpu mode='custom'><model>qemu64</model><feature policy='disable' name='cx16'/></cpu>
  <devices>
    <controller type='usb' model='none'/><memballoon model='none'/>
    <serial type='file'><source path='/run/nested.log'/></serial>
  </devices>
</domain>"""
LINUX = """<kernel>{0}/vmlinux</kernel><initrd>{0}/initrd</initrd><cmdline>console=ttyS0 quiet mitigations=off
  cryptomgr.notests no_timer_check lpj=1000000 tsc=reliable maxcpus=1</cmdline>"""


@pytest.fixture
def guests(site, libvirtd):
    """With the profiles `vf` and `mdev`."""
    site.config = replace(site.config, libvirt=config.Guests(reserved_memory_mb=512, detach_seconds=15))
    site.start({"address": NIC, "vfs": 2, "resource_class": "CUSTOM_VF"}, {"parent": "mtty", "mdev_types": "mtty-2"})
    site.ready(NIC), site.ready("mtty")
    until(lambda: site.admin.host(site.name).room, 120, 0.5)
    for name, resource_class in (("vf", "CUSTOM_VF"), ("mdev", "CUSTOM_MDEV_MTTY_2")):
        if name not in (profile.name for profile in site.admin.profiles()):
            site.admin.create_profile(name, [{f"resources:{resource_class}": 1}])
    return Guests(site.admin)


def live(name):
    return subprocess.run(["virsh", "dumpxml", name], check=True, capture_output=True, text=True).stdout


def test_a_guest_that_never_lets_go_keeps_its_device(site, guests):
    guests.flavor("tiny", 1, 64)
    guests.create("deaf", "tiny", DOMAIN.format(boot=""), host=site.name, start=True)
    attached = guests.act("deaf", "attach", profile="vf")
    kept = guests.act("deaf", "detach", "did not let go", profile="vf")
    assert parts(kept) == parts(attached) == parts_in(live("deaf"))
    assert [unit.state for unit in site.device(NIC).units] == ["bound"]
    guests.delete("deaf")
    site.until(NIC, "free")


def test_a_nested_linux_sees_a_vf_and_an_mdev_arrive_and_leave(site, guests):
    def sees(*wanted):
        def listed():
            lists = re.findall("PCI(.*) END", CONSOLE.read_text(errors="replace"))
            return lists and [sorted(each for each in lists[-1].split() if each.startswith((VF, MDEV)))]

        until(lambda: listed() == [sorted(wanted)], 900, 1)

    guests.flavor("two-nodes", 2, 384, hw__numa_nodes=2, resources__CUSTOM_VF=1)
    boot = LINUX.format(os.environ["SPLICE_NESTED"])
    made = guests.create("linux", "two-nodes", DOMAIN.format(boot=boot), host=site.name, start=True)
    vf = f"{VF}@{made.nodes.index(site.device(NIC).numa_node)}"
    sees(vf)
    subprocess.run(["ip", "link", "set", *os.listdir(f"{PCI}/{NIC}/net"), "up"], check=True)  # noqa: PTH208
    site.admin.create_port("vf", "eth", "02:00:00:00:00:42", 42)
    guests.act("linux", "attach", port="eth")
    sees(vf, vf)
    assert "02:00:00:00:00:42" in (links := subprocess.check_output(["ip", "link"], text=True)) and "vlan 42" in links
    guests.act("linux", "attach", profile="mdev")
    sees(vf, vf, f"{MDEV}@-1")
    guests.act("linux", "detach", port="eth")
    guests.act("linux", "detach", profile="mdev")
    sees(vf)
    site.until("mtty", "free")
    guests.delete("linux")
    site.until(NIC, "free")
