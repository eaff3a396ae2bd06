"""The device nodes of a PCI function, and the processes that have them open. Nodes are matched by device number."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from splice.agent.machine import Machine
from splice.agent.scan import ADDRESS, Function, dfl_parts

# By a function's sysfs subdirectory, where devtmpfs puts the nodes through which workloads use the function.
_WORKLOAD_CLASSES = frozendict(
    drm="/dev/dri",
    accel="/dev/accel",
    graphics="/dev",
    uio="/dev",
    uacce="/dev",
    infiniband_verbs="/dev/infiniband",
    infiniband_mad="/dev/infiniband",
    nvme="/dev",
)
_NVIDIA_MAJOR, _NVIDIA_GPU_MINORS = 195, range(248)  # the higher minors are control nodes
_UDEV_PROCESSES = ("(systemd-udevd)", "((udev-worker))", "(udevd)")  # they only probe a new device


class DeviceNode(NamedTuple):
    path: str
    number: str  # from sysfs, such as "char/226:128"; empty if it is not there


def read_device_node(machine: Machine, path: str, sysfs_directory: str, node_type: str = "char") -> DeviceNode:
    number = machine.document(f"{sysfs_directory}/dev").decode(errors="replace").strip()
    return DeviceNode(path, number and f"{node_type}/{number}")


def index_by_function(machine: Machine, directory: str) -> dict[str, list[str]]:
    """The entries of a sysfs directory of links, by the address of each PCI function above their target."""
    entries = defaultdict(list)
    for name in machine.names(directory):
        for address in ADDRESS.findall(machine.link(f"{directory}/{name}")):
            entries[address].append(name)
    return entries


class DeviceNodes:
    """One scan. Raises `OSError` if a process may be hidden."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    @cached_property
    def open_files(self) -> Mapping[str, Sequence[str]]:
        return self._machine.opened()

    @cached_property
    def may_be_open(self) -> bool:
        """False if it is certain that no process has any device open."""
        try:
            return bool(self.open_files)
        except OSError:  # raised again by the first look-up that needs the result
            return True

    def get_numbers(self, node: DeviceNode) -> set[str]:
        return {node.number, self._machine.get_device_number(node.path)} - {""}

    def list_processes(self, node: DeviceNode) -> list[str]:
        """The processes other than udev that have `node` open."""
        processes = [process for number in self.get_numbers(node) for process in self.open_files.get(number, ())]
        return [process for process in processes if not process.endswith(_UDEV_PROCESSES)]

    def list_workload_nodes(self, function: Function) -> Iterator[DeviceNode]:
        machine, path = self._machine, function.path
        directories = {
            f"{path}/{subdirectory}/{name}": f"{parent}/{name}"
            for subdirectory, parent in _WORKLOAD_CLASSES.items()
            for name in machine.names(f"{path}/{subdirectory}")
        }
        directories |= {port: f"/dev/{posixpath.basename(port)}" for port in dfl_parts(machine, function, "port")}
        return (read_device_node(machine, node_path, directory) for directory, node_path in directories.items())

    def list_all_nodes(self, function: Function) -> Iterator[DeviceNode]:
        """Every character device that unbinding the driver removes: sound cards, clocks, management interfaces."""
        for number in self._character_devices[function.address]:
            link = self._machine.link(f"/sys/dev/char/{number}")
            # A guest's mdev is no use by the host, and acpid opens the jack sensor of every sound card.
            if not re.search("/vfio-dev/|/sound/.*/input", link):
                event = self._machine.document(f"/sys/dev/char/{number}/uevent").decode(errors="replace")
                name = match[1] if (match := re.search("DEVNAME=(.*)", event)) else posixpath.basename(link)
                yield DeviceNode(f"/dev/{name}", f"char/{number}")

    def list_nvidia_nodes(self, function: Function) -> list[DeviceNode]:
        """NVIDIA's nodes are not in sysfs. If the driver does not say which is this function's, any of them may be."""
        if function.kernel_driver == "nvidia-nvswitch":
            names = (name for name in self._machine.names("/dev") if name.startswith("nvidia-nvswitch"))
            return [DeviceNode(f"/dev/{name}", "") for name in names]
        information = self._machine.document(f"/proc/driver/nvidia/gpus/{function.address}/information")
        minors = [int(minor) for minor in re.findall(rb"Device Minor:\s*(\d+)", information)]
        if not minors and function.kernel_driver == "nvidia" and not function.parent:
            minors = [minor for minor in _NVIDIA_GPU_MINORS if f"char/{_NVIDIA_MAJOR}:{minor}" in self.open_files]
        return [DeviceNode(f"/dev/nvidia{minor}", f"char/{_NVIDIA_MAJOR}:{minor}") for minor in minors]

    @cached_property
    def _character_devices(self) -> dict[str, list[str]]:
        return index_by_function(self._machine, "/sys/dev/char")
