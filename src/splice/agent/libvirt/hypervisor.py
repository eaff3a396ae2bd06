"""The one way in which the agent reaches libvirt, so that the same code runs on the simulator."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol
from xml.etree.ElementTree import fromstring

from splice.agent.machine import Fault
from splice.model.errors import missing_extra


class Domain(NamedTuple):
    name: str
    uuid: str
    config: str | None  # None if it is transient
    live: str | None  # None unless it runs
    autostart: bool = False
    saved: bool = False  # its next start resumes it as it was, whatever its config says
    snapshots: bool = False
    paused: bool = False  # it is live, but its vCPUs are stopped


class Volume(NamedTuple):
    pool_type: str
    path: str  # of a file or block device, or else the pool type's name for a network image


class Hypervisor(Protocol):
    """A failure is a `Fault`. `shutdown` and `detach` only ask the guest."""

    def names(self) -> list[str]: ...
    def find(self, name: str = "", uuid: str = "") -> Domain | None: ...
    def pin(self, name: str, cpus: frozenset[int]) -> None: ...
    def discard_save(self, name: str) -> None: ...
    def define(self, xml: str) -> None: ...
    def undefine(self, name: str, delete_firmware_state: bool = False) -> None: ...
    def get_capabilities(self) -> str: ...
    def find_volume(self, pool_name: str, volume_name: str) -> Volume | None: ...
    def resume(self, name: str) -> None: ...
    def set_autostart(self, name: str) -> None: ...
    def start(self, name: str) -> None: ...
    def shutdown(self, name: str) -> None: ...
    def destroy(self, name: str) -> None: ...
    def attach(self, name: str, xml: str) -> None: ...
    def detach(self, name: str, alias: str) -> None: ...


class Libvirt:
    """Connects when first used, and again after libvirtd has restarted."""

    def __init__(self, uri: str) -> None:
        try:
            import libvirt
        except ImportError:
            raise missing_extra("libvirt-python, which is built against libvirt's headers", "libvirt") from None
        libvirt.registerErrorHandler(lambda *_: None, None)  # it would print each error as well as raise it
        self._api, self._uri, self._lock = libvirt, uri, threading.Lock()
        self._connection: Any = None

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with self._lock:
                if self._connection is None or not self._connection.isAlive():
                    self._connection = self._api.open(self._uri)
            yield self._connection
        except self._api.libvirtError as error:
            raise Fault(f"libvirt says: {error}", f"libvirt.{error.get_error_code()}") from None

    def _call(self, name: str, method: str, *arguments: object) -> None:
        with self._open() as connection:
            getattr(connection.lookupByName(name), method)(*arguments)

    def names(self) -> list[str]:
        with self._open() as connection:
            return sorted(domain.name() for domain in connection.listAllDomains())

    def find(self, name: str = "", uuid: str = "") -> Domain | None:
        api = self._api
        try:
            with self._open() as connection:
                domain = connection.lookupByUUIDString(uuid) if uuid else connection.lookupByName(name)
                secure = api.VIR_DOMAIN_XML_SECURE  # or passwords would be lost
                config = domain.XMLDesc(secure | api.VIR_DOMAIN_XML_INACTIVE) if domain.isPersistent() else None
                live = domain.XMLDesc(secure) if domain.isActive() else None
                halted_states = api.VIR_DOMAIN_PAUSED, api.VIR_DOMAIN_PMSUSPENDED, api.VIR_DOMAIN_CRASHED
                is_paused = live and domain.state()[0] in halted_states
                flags = domain.autostart(), domain.hasManagedSaveImage(), domain.snapshotNum(), is_paused
                return Domain(domain.name(), domain.UUIDString(), config, live, *map(bool, flags))
        except Fault as fault:
            if fault.code == f"libvirt.{api.VIR_ERR_NO_DOMAIN}":
                return None
            raise

    def find_volume(self, pool_name: str, volume_name: str) -> Volume | None:
        """Return None if the volume does not exist or its pool is inactive. No guest can start with it then."""
        try:
            with self._open() as connection:
                pool = connection.storagePoolLookupByName(pool_name)
                if not pool.isActive():
                    return None
                return Volume(
                    fromstring(pool.XMLDesc()).attrib["type"], pool.storageVolLookupByName(volume_name).path()
                )
        except Fault as fault:
            codes = self._api.VIR_ERR_NO_STORAGE_POOL, self._api.VIR_ERR_NO_STORAGE_VOL
            if fault.code in [f"libvirt.{code}" for code in codes]:
                return None
            raise

    def define(self, xml: str) -> None:
        with self._open() as connection:
            connection.defineXML(xml)

    def get_capabilities(self) -> str:
        """Return <domainCapabilities> for the host's architecture. On a PC, only q35 has Secure Boot."""
        with self._open() as connection:
            architecture = connection.getInfo()[0]
            machine_type = {"x86_64": "q35", "aarch64": "virt"}.get(architecture)
            return str(connection.getDomainCapabilities(None, architecture, machine_type))

    def undefine(self, name: str, delete_firmware_state: bool = False) -> None:
        """The firmware state is the UEFI variables and the TPM's, even with persistent_state='yes'."""
        flags = ["SNAPSHOTS_METADATA", "CHECKPOINTS_METADATA", "NVRAM" if delete_firmware_state else "KEEP_NVRAM"]
        if delete_firmware_state and (found := self.find(name)) and "persistent_state='yes'" in (found.config or ""):
            flags.append("TPM")  # libvirt deletes any other TPM's state by default, and before 8.9 lacks this flag
        self._call(name, "undefineFlags", sum(getattr(self._api, f"VIR_DOMAIN_UNDEFINE_{flag}") for flag in flags))

    def discard_save(self, name: str) -> None:
        self._call(name, "managedSaveRemove")

    def pin(self, name: str, cpus: frozenset[int]) -> None:
        """Confine every thread of a running guest."""
        mask, live = tuple(cpu in cpus for cpu in range(max(cpus) + 1)), self._api.VIR_DOMAIN_AFFECT_LIVE
        with self._open() as connection:
            domain = connection.lookupByName(name)
            for vcpu in range(domain.vcpusFlags(live)):
                domain.pinVcpuFlags(vcpu, mask, live)
            domain.pinEmulator(mask, live)
            for thread, _ in domain.ioThreadInfo(live):
                domain.pinIOThread(thread, mask, live)

    def set_autostart(self, name: str) -> None:
        self._call(name, "setAutostart", 1)

    def start(self, name: str) -> None:
        self._call(name, "create")

    def resume(self, name: str) -> None:
        with self._open() as connection:
            domain = connection.lookupByName(name)
            state = domain.state()[0]
            if state == self._api.VIR_DOMAIN_CRASHED:
                raise Fault("The guest has crashed, and libvirt preserves it. Stop it with --force, and start it.")
            if state == self._api.VIR_DOMAIN_PMSUSPENDED:
                domain.pMWakeup()
            elif state == self._api.VIR_DOMAIN_PAUSED:
                domain.resume()

    def shutdown(self, name: str) -> None:
        self._call(name, "shutdown")

    def destroy(self, name: str) -> None:
        self._call(name, "destroy")

    def attach(self, name: str, xml: str) -> None:
        self._call(name, "attachDeviceFlags", xml, self._api.VIR_DOMAIN_AFFECT_LIVE)

    def detach(self, name: str, alias: str) -> None:
        self._call(name, "detachDeviceAlias", alias, self._api.VIR_DOMAIN_AFFECT_LIVE)
