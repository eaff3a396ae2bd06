"""The rig's real kernel, with the methods of tests/agent/bench.py. It exists only inside the rig's guest."""

import contextlib
import fcntl
import logging
import multiprocessing
import os
import signal
import struct
import subprocess
from pathlib import Path

from splice.agent.drivers.nvme_cli import Controller
from splice.agent.loop import Agent
from splice.agent.machine import Linux
from tests.agent.bench import SHARED_DISK, Mortal, disk_of

PCI, MDEVS = Path("/sys/bus/pci/devices"), Path("/sys/bus/mdev/devices")


def in_rig():
    return b"splice-rig" in Linux().read("/proc/cmdline").split()


class KernelBench:
    scan_interval = 2

    def __init__(self):
        assert in_rig(), "These tests rebind and erase devices. Run them with `make test-kernel`."
        self.machine = Linux()
        if not Path("/run/namespaces").exists():  # a real drive would keep these over a reboot
            Controller(self.machine, SHARED_DISK)
            node = f"/dev/{next((PCI / SHARED_DISK / 'nvme').iterdir()).name}"
            for vf in (1, 2):
                self.machine.run("nvme", "attach-ns", node, f"--namespace-id={vf + 1}", f"--controllers={vf}")
            Path("/run/namespaces").touch()

    def wipe(self):
        for mdev in MDEVS.iterdir():
            (mdev / "remove").write_text("1")
        for count in list(PCI.glob("*/sriov_numvfs")):
            count.write_text("0")
            count.with_name("sriov_drivers_autoprobe").write_text("1")
        for function in PCI.iterdir():
            if (function / "driver_override").read_text() != "(null)\n":
                (function / "driver_override").write_text("\n")
                if (function / "driver").exists():
                    (function / "driver/unbind").write_text(function.name)
                (PCI.parent / "drivers_probe").write_text(function.name)

    @contextlib.contextmanager
    def guest(self, *parts):
        """Open the devices as QEMU does, and hand them to a process."""
        with contextlib.ExitStack() as files:
            group = ((PCI if ":" in parts[0] else MDEVS) / parts[0] / "iommu_group").readlink().name
            container, members = (files.enter_context(open(f"/dev/vfio/{n}", "r+b", 0)) for n in ("vfio", group))  # noqa: PTH123
            fcntl.ioctl(members, 0x3B68, struct.pack("i", container.fileno()))
            fcntl.ioctl(container, 0x3B66, 3)
            devices = [fcntl.ioctl(members, 0x3B6A, bytearray(f"{part}\0".encode())) for part in parts]
            for device in devices:
                files.callback(os.close, device)
            process = subprocess.Popen(["sleep", "inf"], pass_fds=[container.fileno(), members.fileno(), *devices])
        try:
            yield
        finally:
            process.kill()
            process.wait()

    @contextlib.contextmanager
    def mounted(self, address):
        disk = disk_of(self.machine, address)
        self.machine.run("busybox", "mke2fs", "-F", disk, "4096")
        self.machine.run("mount", disk, "/mnt")
        try:
            yield
        finally:
            self.machine.run("umount", "/mnt")

    @contextlib.contextmanager
    def nova(self, configuration):
        Path("/etc/nova/nova.conf").write_text(configuration)
        try:
            yield
        finally:
            Path("/etc/nova/nova.conf").unlink()

    def agent(self, config, folder, url, token, steps):
        def run():
            logging.basicConfig(level=logging.INFO, force=True)
            machine = Mortal(Linux(), steps, lambda: os.kill(os.getpid(), signal.SIGKILL))
            Agent(config, machine, folder, url, lambda: token).run()

        process = multiprocessing.get_context("fork").Process(target=run)
        process.start()
        return process.is_alive, lambda: (process.kill(), process.join())
