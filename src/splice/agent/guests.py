"""Which functions and mdevs guests hold: those open in a process, and those named by a libvirt domain or network."""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from xml.etree import ElementTree

from splice import hostdev
from splice.agent.config import pci_address
from splice.agent.device_nodes import DeviceNodes, read_device_node
from splice.agent.machine import Fault, Machine, describe_error, target
from splice.agent.scan import ADDRESS, PCI
from splice.agent.service_paths import ServicePaths

MDEVS = "/sys/bus/mdev/devices"
_QEMU_ARGUMENTS = "{*}commandline/{*}arg"


class Guests:
    """One scan. Domains are read from libvirt's own files, so the result is the same while libvirt is down.

    Raises `Fault` if a guest may be hidden.
    """

    def __init__(self, machine: Machine, paths: ServicePaths, nodes: DeviceNodes) -> None:
        self._machine, self._paths, self._nodes = machine, paths, nodes

    @cached_property
    def defined(self) -> dict[str, str]:
        """By PCI address, mdev UUID, interface name or path of a disk, the domain or network that names it."""
        users: dict[str, str] = {}
        try:
            for directory in self._paths.libvirt_directories:
                for parent in (directory, f"{directory}/networks"):
                    for name in self._machine.names(parent):
                        users |= self._read_definition(f"{parent}/{name}") if name.endswith(".xml") else {}
        except OSError as error:
            raise Fault(f"Cannot tell which devices libvirt's domains use. {describe_error(error)}") from None
        return users

    @cached_property
    def may_hold_devices(self) -> bool:
        """False if `holder` is certain to find nothing."""
        return bool(self.defined or self._nodes.may_be_open)

    def running(self, parts: Iterable[str]) -> str | None:
        """A process that has one of these functions or mdevs open."""
        machine = self._machine
        for part in parts if self._nodes.may_be_open else ():
            path = f"{PCI if ADDRESS.fullmatch(part) else MDEVS}/{part}"
            try:
                group = target(machine, f"{path}/iommu_group")
                directories = {name: f"/sys/class/vfio/{name}" for name in (group, f"noiommu-{group}") if group}
                directories |= {f"devices/{n}": f"{path}/vfio-dev/{n}" for n in machine.names(f"{path}/vfio-dev")}
                for name, directory in directories.items():
                    if processes := self._nodes.list_processes(
                        read_device_node(machine, f"/dev/vfio/{name}", directory)
                    ):
                        return processes[0]
            except OSError as error:
                raise Fault(f"Cannot tell whether a guest holds {part}. {describe_error(error)}") from None
        return None

    def holder(self, parts: tuple[str, ...]) -> str | None:
        """A guest, running or not, that holds one of them."""
        return next((self.defined[part] for part in parts if part in self.defined), None) or self.running(parts)

    def _read_definition(self, path: str) -> dict[str, str]:
        users: dict[str, str] = {}
        try:
            root = ElementTree.fromstring(self._machine.document(path) or b"<gone/>")
            for domain in root.iter("domain"):  # the file of a running domain wraps it in its status
                users |= dict.fromkeys(_list_sources(domain), f"domain {domain.findtext('name')}")
            for forward in root.iterfind("forward"):
                users |= dict.fromkeys(_list_pool(forward), f"the libvirt network {root.findtext('name')}")
        except (ValueError, ElementTree.ParseError) as error:
            raise Fault(f"Cannot tell which devices {path} uses: {error}. Repair or remove it.") from None
        return users


def _list_sources(domain: ElementTree.Element) -> Iterator[str]:
    for source in domain.iterfind("devices/*//source"):
        if name := source.get("dev") or source.get("file"):
            yield name
    yield from hostdev.parts(domain)
    for argument in (element.get("value", "") for element in domain.iterfind(_QEMU_ARGUMENTS)):
        if "vfio-pci" in argument:
            yield from map(
                pci_address, re.findall(r"(?i)(?:\b[0-9a-f]{4,}:)?\b[0-9a-f]{1,2}:[0-9a-f]{1,2}\.\d", argument)
            )
            yield from re.findall(rf"{MDEVS}/([\w-]+)", argument)


def _list_pool(forward: ElementTree.Element) -> Iterator[str]:
    """The interfaces and VFs that a libvirt network hands to guests, or forwards their traffic to."""
    yield from filter(None, (element.get("dev") for element in forward.iter()))
    for address in forward.iterfind("address[@type='pci']"):
        yield "{:04x}:{:02x}:{:02x}.{:x}".format(*(int(address.get(name, "0"), 0) for name in hostdev.FIELDS))
