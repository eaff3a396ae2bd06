"""A simulated libvirt: it keeps domains, and opens their devices in the simulated kernel as QEMU would."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from uuid import uuid4
from xml.etree.ElementTree import Element, SubElement, fromstring, tostring

from splice import hostdev
from splice.agent.libvirt.hypervisor import Domain, Volume
from splice.agent.machine import Fault
from splice.sim.kernel import Guest, Kernel

_CAPABILITIES = """<domainCapabilities><arch>x86_64</arch><devices>
  <disk><enum name='bus'><value>scsi</value><value>virtio</value><value>sata</value></enum></disk>
</devices></domainCapabilities>"""


@dataclass
class SimulatedDomain:
    uuid: str
    config: str
    live: str | None = None
    autostart: bool = False
    paused: bool = False
    deaf: bool = False  # the guest ignores requests to shut down or to let go of a device


class SimulatedLibvirt:
    """What one agent process sees of a host's domains. Once that is `killed`, its calls have no effect."""

    def __init__(self, kernel: Kernel, domains: dict[str, SimulatedDomain], killed: threading.Event) -> None:
        self._kernel, self._domains, self._killed = kernel, domains, killed

    def names(self) -> list[str]:
        with self._lock():
            return sorted(self._domains)

    def find(self, name: str = "", uuid: str = "") -> Domain | None:
        with self._lock():
            for called, each in self._domains.items():
                if called == name or each.uuid == uuid:
                    return Domain(called, each.uuid, each.config, each.live, each.autostart, paused=each.paused)
            return None

    def pin(self, name: str, cpus: frozenset[int]) -> None:
        with self._lock():
            root = fromstring(self._domains[name].live or "")
            root.findall("vcpu")[0].set("cpuset", ",".join(map(str, cpus)))
            self._run(name, root)

    def discard_save(self, name: str) -> None:
        """A simulated guest is never saved."""

    def define(self, xml: str) -> None:
        root = fromstring(xml)
        if root.find("os/type") is None:
            raise Fault("libvirt says: XML error: an os <type> must be specified")
        devices = root.find("devices")
        devices = SubElement(root, "devices") if devices is None else devices
        if devices.find("controller[@type='pci'][@index='0']") is None:
            model = "pcie-root" if "q35" in root.findall("os/type")[0].get("machine", "") else "pci-root"
            SubElement(devices, "controller", type="pci", index="0", model=model)
        name = root.findtext("name", "")
        with self._lock():
            if root.find("uuid") is None:
                SubElement(root, "uuid").text = str(uuid4())
            found = self._domains.setdefault(name, SimulatedDomain(root.findtext("uuid", ""), ""))
            if found.uuid != root.findtext("uuid"):
                raise Fault(f"libvirt says: domain '{name}' already exists with uuid {found.uuid}")
            found.config = tostring(root, "unicode")
            self._show(name)

    def find_volume(self, pool_name: str, volume_name: str) -> Volume | None:
        """A simulated host has no storage pools."""
        return None

    def get_capabilities(self) -> str:
        return _CAPABILITIES

    def resume(self, name: str) -> None:
        with self._lock():
            self._domains[name].paused = False

    def undefine(self, name: str, delete_firmware_state: bool = False) -> None:
        with self._lock():
            del self._domains[name], self._kernel.guests[name]

    def set_autostart(self, name: str) -> None:
        with self._lock():
            self._domains[name].autostart = True

    def start(self, name: str) -> None:
        with self._lock():
            self._run(name, fromstring(self._domains[name].config))

    def shutdown(self, name: str) -> None:
        if not (self._domains[name].deaf or self._domains[name].paused):
            self.destroy(name)

    def destroy(self, name: str) -> None:
        with self._lock():
            self._domains[name].live, self._domains[name].paused = None, False
            self._show(name)

    def attach(self, name: str, xml: str) -> None:
        with self._lock():
            root = fromstring(self._domains[name].live or "")
            root.findall("devices")[0].append(fromstring(xml))
            self._run(name, root)

    def detach(self, name: str, alias: str) -> None:
        with self._lock():
            if not self._domains[name].deaf:
                devices = (root := fromstring(self._domains[name].live or "")).findall("devices")[0]
                devices[:] = [each for each in devices if each.find(f"alias[@name='{alias}']") is None]
                self._run(name, root)

    @contextmanager
    def _lock(self) -> Iterator[None]:
        with self._kernel.changed:
            if self._killed.is_set():
                raise Fault("The agent was killed.")
            yield
            self._kernel.changed.notify_all()

    def _run(self, name: str, root: Element) -> None:
        try:
            self._kernel.start_guest(name, tuple(hostdev.parts(root)), defined=True)
        except OSError as error:
            raise Fault(f"libvirt says: cannot open a host device: {error.strerror}") from None
        self._domains[name].live = tostring(root, "unicode")

    def _show(self, name: str) -> None:
        """Tell the kernel what the domain holds."""
        found = self._domains[name]
        parts = tuple(hostdev.parts(fromstring(found.live or found.config)))
        self._kernel.guests[name] = Guest(parts, bool(found.live), True)
