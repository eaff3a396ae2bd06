"""How the host uses the disks of a storage controller."""

import re
from collections.abc import Iterator
from functools import cached_property

from splice.agent.device_nodes import DeviceNode, DeviceNodes, index_by_function, read_device_node
from splice.agent.guests import Guests
from splice.agent.machine import Fault, Machine
from splice.agent.open_files import is_device_path

BLOCK_DEVICES = "/sys/class/block"
ERASING_PROCESSES = ("(nvme)", "(blkdiscard)")
_CONFIGFS = "/sys/kernel/config"
# Kernel users that open a device without claiming it: the module, the attribute that names the device, the use.
_KERNEL_USERS = (
    ("nvmet", f"{_CONFIGFS}/nvmet/subsystems/*/namespaces/*/device_path", "is exported by nvmet"),
    ("nvmet", f"{_CONFIGFS}/nvmet/subsystems/*/passthru/device_path", "is exported by nvmet"),
    ("target_core_mod", f"{_CONFIGFS}/target/core/*/*/udev_path", "is exported by the SCSI target"),
    ("loop", f"{BLOCK_DEVICES}/*/loop/backing_file", "backs a loop device"),
)


class DiskUse:
    """One scan. Raises `Fault` or `OSError` if a check cannot run."""

    def __init__(self, machine: Machine, nodes: DeviceNodes, guests: Guests) -> None:
        self._machine, self._nodes, self._guests = machine, nodes, guests

    def is_erasing(self, address: str) -> bool:
        processes = (process for node in self._list_disks(address) for process in self._nodes.list_processes(node))
        return any(process.endswith(ERASING_PROCESSES) for process in processes)

    def list_volume_uses(self, address: str) -> Iterator[str]:
        for node in self._list_disks(address):
            if mount_point := self._mount_points.get(node.number):
                yield f"{node.path} is mounted on {mount_point}"
            holders = self._machine.names(f"{BLOCK_DEVICES}/{node.path.removeprefix('/dev/')}/holders")
            yield from (f"{node.path} is part of {holder}" for holder in holders)

    def list_exports(self, address: str) -> Iterator[str]:
        for node in self.list_nodes(address):
            yield from (f"{node.path} {use}" for use in self._match_node(node, self._kernel_uses))

    def list_domain_uses(self, address: str) -> Iterator[str]:
        for node in self.list_nodes(address):
            yield from (f"{node.path} is a disk of {domain}" for domain in self._match_node(node, self._domains))

    def list_claims(self, address: str) -> Iterator[str]:
        for node in self._list_disks(address):
            # blkdiscard claims the whole of a disk with its partitions, and can do so only if nothing else has.
            if self._machine.claimed(node.path) and not self._is_zeroing(re.sub(r"p\d+$", "", node.path)):
                yield f"{node.path} is swap, or belongs to a file system or pool"

    def list_nodes(self, address: str) -> list[DeviceNode]:
        """The disks and partitions, with the character devices of NVMe namespaces and controllers."""
        disks = self._list_disks(address)
        names = [match[1] for node in disks if (match := re.fullmatch(r"/dev/nvme(\d+n\d+)", node.path))]
        directories = {f"ng{name}": "/sys/class/nvme-generic" for name in names}
        controllers = f"/sys/bus/pci/devices/{address}/nvme"
        directories |= dict.fromkeys(self._machine.names(controllers), controllers)
        return disks + [read_device_node(self._machine, f"/dev/{n}", f"{d}/{n}") for n, d in directories.items()]

    def _list_disks(self, address: str) -> list[DeviceNode]:
        names = []
        for disk in map(head_of, self._disks[address]):
            if not self._machine.exists(f"{BLOCK_DEVICES}/{disk}"):  # a multipath head appears after its first path
                continue
            names += [disk, *(name for name in self._machine.names(f"{BLOCK_DEVICES}/{disk}") if name.startswith(disk))]
        return [
            read_device_node(self._machine, f"/dev/{name}", f"{BLOCK_DEVICES}/{name}", "block")
            for name in dict.fromkeys(names)
        ]

    def _is_zeroing(self, path: str) -> bool:
        return any(process.endswith("(blkdiscard)") for process in self._nodes.list_processes(DeviceNode(path, "")))

    def _match_node(self, node: DeviceNode, users: dict[str, str]) -> list[str]:
        """`users` has the keys of `_identify_path`."""
        return [users[key] for key in (node.path, *self._nodes.get_numbers(node)) if key in users] if users else []

    def _identify_path(self, path: str) -> str:
        try:
            return self._machine.get_device_number(path) or path
        except PermissionError:
            if is_device_path(path):
                raise
            return path

    def _expand_pattern(self, pattern: str) -> list[str]:
        directory, wildcard, remainder = pattern.partition("/*")
        if not wildcard:
            return [pattern]
        return [p for n in self._machine.names(directory) for p in self._expand_pattern(f"{directory}/{n}{remainder}")]

    @cached_property
    def _kernel_uses(self) -> dict[str, str]:
        machine, uses = self._machine, {}
        for module, pattern, use in _KERNEL_USERS:
            if (
                pattern.startswith(_CONFIGFS)
                and machine.exists(f"/sys/module/{module}")
                and not machine.names(_CONFIGFS)
            ):
                raise Fault(f"The {module} module is loaded and its exports are hidden. Mount configfs on {_CONFIGFS}.")
            for attribute in self._expand_pattern(pattern):
                if (path := machine.document(attribute).decode(errors="replace").strip()).startswith("/"):
                    uses[self._identify_path(path)] = f"{use} ({attribute})"
        return uses

    @cached_property
    def _domains(self) -> dict[str, str]:
        return {self._identify_path(path): name for path, name in self._guests.defined.items() if path.startswith("/")}

    @cached_property
    def _disks(self) -> dict[str, list[str]]:
        return index_by_function(self._machine, BLOCK_DEVICES)

    @cached_property
    def _mount_points(self) -> dict[str, str]:
        lines = self._machine.document("/proc/self/mountinfo").decode(errors="replace").splitlines()
        return {f"block/{fields[2]}": fields[4] for fields in map(str.split, reversed(lines))}


def head_of(disk: str) -> str:
    """The block device behind an NVMe path: with multipath, nvme1c2n1 is controller 2's hidden way to nvme1n1."""
    return re.sub(r"^(nvme\d+)c\d+", r"\1", disk)
