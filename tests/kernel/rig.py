"""Boots a real kernel under QEMU, twice, and runs the tests inside it against a server out here.

Usage: python -m tests.kernel.rig FOLDER [PYTEST ARGUMENTS], after setup.sh has filled FOLDER.
tests/agent/rig.toml describes the same machine to the simulator.
"""

import os
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.harness import Server

FIRST_BOOT = [
    "tests/agent/test_contract.py",
    "tests/agent/test_stories.py",
    "tests/kernel/nvme.py",
    "tests/kernel/first_boot.py",
    "tests/kernel/nested.py",
    "tests/kernel/before_reboot.py",
]
SECOND_BOOT = ["tests/kernel/second_boot.py"]
DISKS = ("plain", "pf", "vf0", "vf1")
# On a busy machine an emulated CPU can lose a one-shot timer interrupt, and then never gets another.
CLOCKS = "nohz=off highres=off tsc=reliable no_timer_check"
BOOT_SECONDS, BOOTS = 120, 3
DEVICES = [
    "intel-iommu,intremap=on,caching-mode=on",  # it must come first
    "VGA,bus=pcie.0,addr=0xf",
    "virtio-net-pci,netdev=uplink,bus=pcie.0,addr=0x10,romfile=",
    *(f"pxb-pcie,id=node{n},bus_nr={0x40 * (n + 1)},numa_node={n},bus=pcie.0" for n in range(2)),
    *(f"pcie-root-port,id=port{n},bus=node{n // 3},chassis={n + 1},addr={n % 3}" for n in range(6)),
    "edu,bus=port0",
    "nvme,bus=port1,serial=PLAIN0,drive=plain",
    "bochs-display,bus=port2,addr=0.0,multifunction=on,romfile=",
    "intel-hda,bus=port2,addr=0.1",
    "nvme-subsys,id=subsystem",
    "nvme,id=pf,bus=port3,serial=SRIOV0,subsys=subsystem,max_ioqpairs=12,msix_qsize=12,"
    "sriov_max_vfs=4,sriov_vq_flexible=8,sriov_vi_flexible=4",
    "nvme-ns,bus=pf,drive=pf,nsid=1,shared=false",
    "nvme-ns,bus=pf,drive=vf0,nsid=2,detached=true",
    "nvme-ns,bus=pf,drive=vf1,nsid=3,detached=true",
    "igb,bus=port4,netdev=nowhere,romfile=",
    "x3130-upstream,id=switch,bus=port5",
    "xio3130-downstream,id=downstream,bus=switch,chassis=9",
    "edu,bus=downstream",
]


def qemu(folder):
    out, version, newer = folder / "out", (folder / "version").read_text().strip(), folder / "qemu/usr"
    command = ["qemu-system-x86_64"]
    if newer.exists():
        command = [newer / "bin/qemu-system-x86_64", "-L", newer / "share/qemu", "-L", newer / "share/seabios"]
    # Software emulation: /dev/kvm can open and still not work, and the tests are small.
    command += shlex.split("-accel tcg -cpu max -M q35 -smp 2,sockets=2 -m 3G -nodefaults -display none -no-reboot")
    command += shlex.split("-serial stdio -netdev user,id=uplink,ipv6=off -netdev user,id=nowhere,restrict=on,ipv6=off")
    for n in range(2):
        command += ["-object", f"memory-backend-ram,id=m{n},size=1536M", "-numa", f"node,cpus={n},memdev=m{n}"]
    for disk in DISKS:
        command += ["-drive", f"if=none,id={disk},format=raw,file={out / disk}.img"]
    for device in DEVICES:
        command += ["-device", device]
    for tag, path in {"root": "/", "modules": folder / "linux/lib/modules", "out": out}.items():
        options = f"security_model=none,multidevs=remap,readonly={'off' if tag == 'out' else 'on'}"
        command += ["-fsdev", f"local,id={tag},path={path},{options}"]
        command += ["-device", f"virtio-9p-pci,fsdev={tag},mount_tag={tag},bus=pcie.0"]
    kernel = ["-kernel", folder / f"linux/boot/vmlinuz-{version}", "-initrd", folder / "initrd"]
    options = f"console=ttyS0 loglevel=2 panic=-1 intel_iommu=on mitigations=off {CLOCKS} splice-rig"
    return [*command, *kernel, "-append", options]


def boot(folder, job):
    """Run a shell script in the guest, and return its status. Only a guest that never began it is booted again."""
    status, begun = folder / "out/status", folder / "out/begun"
    for file in (status, begun):
        file.unlink(missing_ok=True)
    (folder / "out/job").write_text(job)
    environment = os.environ | {"QEMU_MODULE_DIR": str(folder / "qemu/usr/lib/x86_64-linux-gnu/qemu")}
    for _ in range(BOOTS):
        with subprocess.Popen(qemu(folder), stdin=subprocess.DEVNULL, env=environment) as guest:
            with suppress(subprocess.TimeoutExpired):
                guest.wait(BOOT_SECONDS)
            with suppress(subprocess.TimeoutExpired):
                guest.wait(1800 if begun.exists() else 0)
            guest.kill()
        if begun.exists():
            return int(status.read_text()) if status.exists() else "The guest hung or stopped before its job ended."
        print("The guest did not boot.", flush=True)
    return f"The guest did not boot in {BOOTS} tries."


def make_disks(folder):
    shutil.rmtree(folder / "out", ignore_errors=True)
    (folder / "out").mkdir()
    for disk in DISKS:
        with (folder / f"out/{disk}.img").open("wb") as image:
            image.truncate(64 << 20)


def main(folder, arguments):
    make_disks(folder)
    with Server(folder / "out/server") as server:
        variables = {
            "SPLICE_URL": f"http://10.0.2.2:{server.port}",  # QEMU's name for this machine's loopback
            "SPLICE_TOKEN": server.token,
            "SPLICE_NESTED": str(folder / "nested"),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }
        pytest = [sys.executable, "-m", "pytest", "-v", "--tb=short", "--color=no", "--basetemp=/run/tests"]
        pytest.append("--exitfirst")  # a failed test may leave a guest running, whose devices the next would wait for

        def run(*tests):
            command = ["env", *map("=".join, variables.items()), *pytest, *tests]
            return boot(folder, f"cd {shlex.quote(str(Path.cwd()))} && {shlex.join(command)}")

        status = run(*FIRST_BOOT, *arguments)
        return status or ((folder / "out/reboot.json").exists() and run(*SECOND_BOOT)) or 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), sys.argv[2:]))
