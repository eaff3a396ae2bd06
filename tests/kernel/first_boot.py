"""What only the real kernel can show: real libvirt, the host's own uses of devices, and the `splice agent` command."""

import contextlib
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest

from splice.agent import work
from splice.agent.drivers import nvme_erase
from splice.agent.drivers.nvme_cli import Controller
from splice.agent.machine import Fault
from splice.agent.scan import PCI
from tests.agent.bench import DISK, GPU, NIC, disk_of
from tests.agent.test_contract import MARKER, Card
from tests.harness import SPLICE

REBOOT = Path("/out/reboot.json")


def sh(command):
    return subprocess.run(command, shell=True, check=True, stdout=subprocess.PIPE, text=True).stdout


def partition(disk):
    sh(f"printf 'o\\nn\\np\\n1\\n\\n\\nw' | busybox fdisk {disk}")


@contextlib.contextmanager
def during(do, undo):
    sh(do)
    try:
        yield
    finally:
        sh(undo)


@contextlib.contextmanager
def agent_service(url):
    """`splice agent` as systemd would run it, once it has said that guests may start."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind("\0systemd")
        systemd.settimeout(180)
        environment = os.environ | {"NOTIFY_SOCKET": "@systemd", "STATE_DIRECTORY": "/out/agent", "SPLICE_URL": url}
        with subprocess.Popen([*SPLICE, "agent", "--config", "/out/agent.toml"], env=environment) as process:
            try:
                assert systemd.recv(64) == b"READY=1"
                yield
            finally:
                process.terminate()
    assert process.returncode == 0


def test_every_use_of_a_disk_by_the_host_is_seen(bench):
    disk, card = disk_of(bench.machine, DISK), Card(bench, address=DISK)
    with during(f"mkswap -q {disk} && swapon {disk}", f"swapoff {disk}"):
        assert "is swap" in card.driver.refusal()
    with open(disk, "rb") as file, subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[file.fileno()]):  # noqa: PTH123
        assert "(cat)" in card.driver.refusal()
    partition(disk)
    with during(f"busybox mke2fs {disk}p1 4096 && mount {disk}p1 /mnt", "umount /mnt"):
        assert f"{disk}p1 is mounted on /mnt" in card.driver.refusal()
    assert card.driver.refusal() is None


def test_a_disk_that_the_kernel_uses_without_claiming_it_is_refused(bench):
    disk, card = disk_of(bench.machine, DISK), Card(bench, address=DISK)
    subsystem = "/sys/kernel/config/nvmet/subsystems/test"
    sh("modprobe -a loop nvmet")
    with pytest.raises(Fault, match="Mount configfs"):
        card.driver.refusal()
    sh(f"mount -t configfs none /sys/kernel/config && mkdir -p {subsystem}/namespaces/1")
    export = f"cd {subsystem}/namespaces/1 && printf {disk} > device_path && echo 1 > enable"
    with during(export, f"rmdir {subsystem}/namespaces/1 {subsystem}"):
        assert f"{disk} is exported by nvmet" in card.driver.refusal()
    with during(f"losetup /dev/loop0 {disk}", "losetup -d /dev/loop0"):
        assert f"{disk} backs a loop device" in card.driver.refusal()
    assert card.driver.refusal() is None


def test_an_erase_that_outlived_its_agent_is_waited_for(bench):
    card = Card(bench, address=DISK)
    partition(disk_of(bench.machine, DISK))
    task, disk = card.task(), os.open(disk_of(bench.machine, DISK), os.O_RDWR | os.O_EXCL)
    with subprocess.Popen([shutil.copy("/bin/sleep", "/run/blkdiscard"), "6"], pass_fds=[disk]) as orphan:
        os.close(disk)
        work.clean(card.driver, task)
        assert orphan.poll() == 0


def test_a_drive_with_no_format_command_is_zeroed(bench):
    machine, controller = bench.machine, Controller(bench.machine, DISK)
    machine.write_block(disk_of(machine, DISK), 1000, MARKER)
    nvme_erase.erase_and_verify(controller, nvme_erase.WRITE_ZEROES)
    assert not any(machine.read_block(disk_of(machine, DISK), 1000))


def test_every_use_of_a_nic_by_the_host_is_seen(bench):
    (name,), card = bench.machine.names(f"{PCI}/{NIC}/net"), Card(bench, address=NIC, vfs=2)
    with during(f"modprobe bridge && ip link add br0 type bridge && ip link set {name} master br0", "ip link del br0"):
        assert "is part of br0" in card.driver.refusal()
    with during(f"ip link set {name} up && ip route add default dev {name}", f"ip link set {name} down"):
        assert "carries a default route" in card.driver.refusal()
    with during(f"ip netns add away && ip link set {name} netns away", f"ip -n away link set {name} netns 1"):
        assert "another network namespace" in card.driver.refusal()
    assert "take_over" in card.driver.refusal()
    assert Card(bench, address=NIC, vfs=2).driver.refusal() is None


def test_a_command_that_overruns_is_ended_with_its_children(bench):
    with pytest.raises(Fault, match="did not finish"):
        bench.machine.run("sh", "-c", "(sleep 2; touch /run/late) & wait", timeout=0.5)
    time.sleep(2.5)
    assert not Path("/run/late").exists()


def test_libvirt_takes_the_handles_and_a_stopped_domain_still_holds_them(site, libvirtd):
    hook = ["sh", "-c", 'echo "$SPLICE_DEVICE $SPLICE_RESOURCE_CLASS" >> /run/cleaned']
    site.start(
        {"address": NIC, "vfs": 1},
        {"address": GPU, "resource_class": "PGPU"},
        {"parent": "mtty", "mdev_types": "mtty-2", "clean_command": hook},
    )
    addresses = (NIC, GPU, "mtty")
    for address in addresses:
        site.ready(address)
    requests = [site.take(name)[0] for name in ("CUSTOM_NIC", "PGPU", "CUSTOM_MDEV_MTTY_2")]
    Path("/run/guest.xml").write_text(f"""
        <domain type='qemu'><name>guest</name><memory unit='MiB'>32</memory><os><type machine='pc'>hvm</type></os>
        <devices><controller type='usb' model='none'/><memballoon model='none'/>
        {"".join(request.bindings[0].xml for request in requests)}</devices></domain>""")

    def assert_held():
        for address in addresses:
            site.until(address, lambda device: device.units[0].detail == "domain guest still holds it.")

    sh("virsh define /run/guest.xml && virsh start --paused guest")
    for request in requests:
        site.release(request)
    assert_held()
    sh("virsh destroy guest")
    site.start()
    time.sleep(2 * site.bench.scan_interval)
    assert_held()
    sh("virsh undefine guest")
    for address in addresses:
        site.until(address, "free")
    assert Path("/run/cleaned").read_text() == "mtty CUSTOM_MDEV_MTTY_2\n"
