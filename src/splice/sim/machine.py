"""A simulated kernel behind the agent's machine interface."""

import errno
import json
import threading
from collections.abc import Mapping, Sequence
from functools import partial

from splice.agent.blocking import BlockingCalls, get_write_timeout
from splice.agent.machine import BLOCK, Fault, identify_devices
from splice.agent.namespaces import ForeignInterface
from splice.model.bitstream import GBS, XCLBIN
from splice.sim import sysfs
from splice.sim.drive import Drive
from splice.sim.kernel import Function, Kernel, refuse
from splice.sim.nvml import Library
from splice.sim.spec import KINDS
from splice.sim.sysfs import Knob, Link, Node

_PCI = "/sys/bus/pci/devices/"
_BLOCKING_ATTRIBUTES = ("/unbind", "/remove", "/sriov_numvfs", "/qat/state")  # they wait for the users of a device


def _describe_interface(name: str, function: Function) -> dict[str, object]:
    """As `ip -json address` prints it. Linux gives every interface a link-local address."""
    addresses = [{"family": "inet6", "local": f"fe80::{function.instance:x}", "scope": "link"}]
    if function.card.ip_address and not function.parent:
        family = "inet6" if ":" in function.card.ip_address else "inet"
        addresses.append({"family": family, "local": function.card.ip_address, "scope": "global"})
    return {"ifindex": function.instance + 1, "ifname": name, "addr_info": addresses}


class SimulatedMachine:
    """What one agent process sees. Once that is `killed`, nothing that its threads go on to do has any effect."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._root = kernel, sysfs.root(kernel)
        self.killed = threading.Event()
        self._calls = BlockingCalls()

    def _find(self, path: str, follow: bool = True) -> Node | None:
        node: Node | None = self._root
        names = path.split("/")[1:]
        with self._kernel.changed:
            if path.startswith(_PCI) and len(names) > 5:  # most reads are here, so skip the listing
                function = self._kernel.functions.get(names[4])
                node, names = sysfs.folder(self._kernel, function) if function else None, names[5:]
            for position, name in enumerate(names, 1):
                node = node.get(name) if isinstance(node, dict) else None
                if isinstance(node, Link) and (follow or position < len(names)):
                    node = node.contents
                if callable(node):
                    node = node()
        return node

    def document(self, path: str) -> bytes:
        node = self._find(path)
        node = node.value if isinstance(node, Knob) else node
        return f"{node}\n".encode() if isinstance(node, str) else node if isinstance(node, bytes) else b""

    def read(self, path: str, offset: int = 0, size: int = 4096) -> bytes:
        return self.document(path)[offset : offset + size]

    def names(self, path: str) -> list[str]:
        node = self._find(path)
        return sorted(node) if isinstance(node, dict) else []

    def link(self, path: str) -> str:
        node = self._find(path, follow=False)
        return node.target if isinstance(node, Link) else ""

    def exists(self, path: str) -> bool:
        return self._find(path, follow=False) is not None

    def pause(self, seconds: float) -> None:
        if self.killed.wait(seconds):
            raise Fault("The agent was killed.")

    def find_blocked_call(self, device: str) -> str | None:
        return self._calls.find_blocked(device)

    def write(self, path: str, value: str, timeout: float | None = None) -> None:
        probed, reset = self._kernel.functions.get(value), self._kernel.functions.get(path[len(_PCI) : -len("/reset")])
        delay = probed.bind_seconds if probed and probed.override and path.endswith("probe") else 0
        delay += reset.reset_seconds if reset else 0
        mdev = self._kernel.mdevs.get(path.split("/")[-2])
        devices = identify_devices(path.replace("/mdev/devices/", f"/{mdev.parent}/") if mdev else path, value)
        write = partial(self._write, path, value, delay)
        # A thread for every write would slow down a fleet of thousands of hosts.
        if delay or path.endswith(_BLOCKING_ATTRIBUTES) or any(map(self.find_blocked_call, devices)):
            self._calls.run_call(write, f"Writing {value!r} to {path}", devices, timeout or get_write_timeout(path))
        else:
            write()

    def _write(self, path: str, value: str, delay: float) -> None:
        self.pause(delay)
        with self._kernel.changed:
            try:
                if not isinstance(knob := self._find(path), Knob):
                    raise refuse(errno.ENOENT if knob is None else errno.EACCES)
                knob.write(value)
            except KeyError:
                raise OSError(errno.ENODEV, "No such device", path) from None
            except OSError as error:
                raise OSError(error.errno, error.strerror, path) from None

    def reset_bus(self, groups: Sequence[int], address: str) -> None:
        self.pause(0)
        with self._kernel.changed:
            self._kernel.reset_bus(groups, address)

    def control(self, node: str, request: int, value: int) -> None:
        self.pause(0)
        with self._kernel.changed:
            found = [f for f in self._kernel.functions.values() if node == f"/dev/dfl-fme.{f.instance}"]
            if not found or value or request not in (0x4004B681, 0x4004B682):
                raise refuse(errno.EINVAL if found else errno.ENOENT)
            self._kernel.move_port(found[0], release=request == 0x4004B681)

    def _program(self, address: str, file: str, kind: str, timeout: float, needs_port: bool = False) -> None:
        function = self._kernel.functions[address]
        if not (region := function.region) or function.driver != KINDS[kind][1]:
            raise Fault(f"No device found at {address}.")
        if needs_port and region.port_released:
            raise Fault("Accelerator in use or not found")
        self.pause(min(region.program_seconds, timeout))
        if region.program_seconds > timeout:
            raise Fault(f"Programming {address} did not finish in {timeout:g} s.")
        with self._kernel.changed:
            region.program(file, GBS if kind == "dfl" else XCLBIN)

    def opened(self) -> Mapping[str, Sequence[str]]:
        with self._kernel.changed:
            running = ((name, guest) for name, guest in self._kernel.guests.items() if guest.running)
            return {
                f"/dev/vfio/{self._kernel.group_of(p)}": [f"process {name}"] for name, g in running for p in g.parts
            }

    def get_device_number(self, path: str) -> str:
        """A simulated node has one path, which therefore serves as its number."""
        return path if path.startswith("/dev/") else ""

    def list_foreign_interfaces(self) -> list[ForeignInterface]:
        return []

    def is_capture(self) -> bool:
        return False

    def nvml(self) -> Library:
        return Library(self._kernel, self.pause)

    def claimed(self, disk: str) -> bool:
        return self.exists(disk) and bool(self._disk(disk)[0].mounted_on) and self._disk(disk)[1] == 1

    def _disk(self, node: str) -> tuple[Drive, int]:
        with self._kernel.changed:
            function, nsid = sysfs.disks(self._kernel).get(node.removeprefix("/dev/"), (None, 0))
        if not function or not function.drive:
            raise refuse(errno.ENOENT)
        return function.drive, nsid

    def _blocks(self, disk: str) -> dict[int, bytes]:
        self.pause(0)
        drive, nsid = self._disk(disk)
        if drive.sanitize_status in (2, 3):
            raise refuse(errno.EIO)
        return drive.blocks[nsid]

    def read_block(self, disk: str, number: int, count: int = 1) -> bytes:
        blocks = self._blocks(disk)
        return b"".join(blocks.get(index, b"").ljust(BLOCK, b"\0") for index in range(number, number + count))

    def write_block(self, disk: str, number: int, data: bytes) -> None:
        self._blocks(disk)[number] = data

    def run(self, *command: str, timeout: float = 60, env: Mapping[str, str] | None = None) -> bytes:
        kernel, command = self._kernel, command[2:] if command[0] == "flock" else command
        self.pause(0)
        if command[0] == "blkdiscard" or command[:2] == ("nvme", "format"):
            self.pause(self._disk(command[2])[0].erase_seconds)
        match command:
            case ["fpgaconf", *options, address, file]:
                self._program(address, file, "dfl", timeout, needs_port="--force" not in options)
                return b""
            case ["xbmgmt", "program", "--device", address, "--user", file]:
                self._program(address, file, "alveo", timeout)
                return b""
        with kernel.changed:
            match command:
                case ["xbmgmt", "reset", "--device", address, "--force"]:
                    kernel.reset_alveo(kernel.functions[address])
                case ["modprobe", "--resolve-alias", alias]:
                    function = kernel.functions[alias.removeprefix("vfio_pci:")]
                    return f"vfio_pci\n{(function.parent and function.card.variant_driver) or ''}".encode()
                case ["modprobe", module]:
                    kernel.modules.add(module)
                case ["ip", "-json", "route", *_]:
                    return json.dumps([{"dst": "fe80::/64", "dev": name} for name in sysfs.interfaces(kernel)]).encode()
                case ["ip", "-json", "address"]:
                    return json.dumps(
                        [_describe_interface(*item) for item in sysfs.interfaces(kernel).items()]
                    ).encode()
                case ["blkdiscard", "--zeroout", node]:
                    drive, nsid = self._disk(node)
                    drive.zero(nsid, "zeroes")
                case ["nvme", verb, node, *options]:
                    return self._nvme(verb, node, dict(option[2:].partition("=")[::2] for option in options))
                case ["/usr/lib/nvidia/sriov-manage", "-e" | "-d" as verb, address]:
                    if kernel.nvml_clients:
                        raise Fault(f"Cannot obtain unbindLock for {address}")
                    function = kernel.functions[address]
                    kernel.set_vfs(function, function.card.max_vfs if verb == "-e" else 0, by_vendor=True)
                    if function.gpu:
                        function.gpu.mixed = False
                case ["mdevctl", "undefine", "--uuid", name]:
                    kernel.files = {path: text for path, text in kernel.files.items() if not path.endswith(name)}
                case ["true", *_]:
                    pass
                case _:
                    raise Fault(f"`{' '.join(command)}` failed: a simulated host has no {command[0]}.")
        return b""

    def _nvme(self, verb: str, node: str, options: dict[str, str]) -> bytes:
        nodes = {f"nvme{f.instance}": (f, 0) for f in self._kernel.functions.values() if f.driver == "nvme"}
        function, nsid = (nodes | sysfs.disks(self._kernel)).get(node.removeprefix("/dev/"), (None, 0))
        if not function or not function.drive:
            raise Fault(f"{node}: No such file or directory")
        return function.drive.command(function.index, nsid, verb, options)
