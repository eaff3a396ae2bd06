"""Lists the storage that a libvirt domain writes, and its MAC addresses. Used by the server and by the agent."""

import posixpath
import re
from collections.abc import Iterator
from typing import Literal
from xml.etree.ElementTree import Element

from splice.hosting import DomainResource

VOLUME_PREFIX = "volume:"  # followed by POOL/VOLUME

# udev derives these names from an identifier that is the same on every host that reaches the device.
_GLOBAL_BLOCK_DEVICE = re.compile(
    r"/dev/(disk/by-id/(wwn-|scsi-3|nvme-eui\.|nvme-uuid\.|dm-uuid-mpath-)|disk/by-path/ip-|mapper/3[0-9a-f]{16})"
)
# Any of several servers gives access to the same image, so <host> does not identify it.
_CLUSTER_PROTOCOLS = frozenset({"rbd", "gluster", "sheepdog", "iscsi"})
_DEFAULT_PORTS = frozendict(nbd="10809", ssh="22", http="80", https="443", ftp="21", ftps="990")
_LOCAL_HOSTS = frozenset({"localhost", "127.0.0.1", "::1"})


def list_resources(domain: Element) -> tuple[DomainResource, ...]:
    """Return the resources of `domain` without duplicates. Only the host knows whether a file is on shared storage."""
    return tuple(dict.fromkeys((*_list_disks(domain), *_list_nvram(domain), *_list_mac_addresses(domain))))


def normalize_path(path: str) -> str:
    return re.sub("^//", "/", posixpath.normpath(path))  # normpath keeps exactly two leading slashes


def is_global_block_device(path: str) -> bool:
    return bool(_GLOBAL_BLOCK_DEVICE.match(path))


def _list_disks(domain: Element) -> Iterator[DomainResource]:
    for memory in domain.iterfind("devices/memory[@access='shared']"):  # an NVDIMM or virtio-pmem
        if (path := memory.findtext("source/path")) and memory.find("target/readonly") is None:
            yield DomainResource("disk", normalize_path(path.strip()))
    for disk in (*domain.iterfind("devices/disk"), *domain.iterfind("devices/hostdev[@type='scsi']")):
        # libvirt makes every CD-ROM read-only, and sends the writes to a transient disk to a temporary overlay.
        if disk.get("device") == "cdrom" or disk.find("readonly") is not None or disk.find("transient") is not None:
            continue
        for source in (*disk.iterfind("source"), *disk.iterfind("source/dataStore/source")):
            yield from _parse_source("disk", source, is_shareable=disk.find("shareable") is not None)


def _list_nvram(domain: Element) -> Iterator[DomainResource]:
    for nvram in domain.iterfind("os/nvram"):
        if path := (nvram.text or "").strip():
            yield DomainResource("nvram", normalize_path(path))
        for source in nvram.iterfind("source"):
            yield from _parse_source("nvram", source, is_shareable=False)


def _list_mac_addresses(domain: Element) -> Iterator[DomainResource]:
    for mac in domain.iterfind("devices/interface/mac[@address]"):
        octets = mac.attrib["address"].lower().split(":")  # libvirt also accepts octets of one digit
        yield DomainResource("mac", ":".join(octet.zfill(2) for octet in octets), is_global=True)


def _parse_source(kind: Literal["disk", "nvram"], source: Element, is_shareable: bool) -> Iterator[DomainResource]:
    """Yield nothing for an empty drive."""
    if protocol := source.get("protocol"):
        name, is_global = _identify_network_source(protocol, source)
        yield DomainResource(kind, name, is_global, is_shareable)
    elif path := source.get("file") or source.get("dev") or source.get("path"):
        path = normalize_path(path)
        yield DomainResource(kind, path, is_global_block_device(path), is_shareable)
    elif volume := source.get("volume"):
        yield DomainResource(kind, f"{VOLUME_PREFIX}{source.get('pool')}/{volume}", False, is_shareable)
    elif (address := source.find("address")) is not None:
        yield DomainResource(kind, _identify_addressed_source(source, address), False, is_shareable)


def _identify_addressed_source(source: Element, address: Element) -> str:
    """Return the name of a SCSI LUN of a host adapter, or of a namespace of an NVMe drive that QEMU drives itself."""
    if (adapter := source.find("adapter")) is not None:
        return ":".join([adapter.get("name", ""), *(address.get(key, "0") for key in ("bus", "target", "unit"))])
    numbers = (address.get(key, "0") for key in ("domain", "bus", "slot", "function"))
    return f"nvme:{':'.join(numbers)}/{source.get('namespace')}"


def _identify_network_source(protocol: str, source: Element) -> tuple[str, bool]:
    """Return the name of a network disk, and whether it means the same disk on every host."""
    image = source.get("name", "").lstrip("/")
    if protocol == "iscsi" and "/" not in image:
        image += "/0"  # the default LUN
    if protocol in _CLUSTER_PROTOCOLS:
        return f"{protocol}:{image}", True
    host = next((host.attrib for host in source.iterfind("host")), {})
    if socket_path := host.get("socket"):
        return f"{protocol}:{normalize_path(socket_path)}:{image}", False
    hostname = host.get("name", "localhost").lower()
    port = host.get("port") or _DEFAULT_PORTS.get(protocol)
    return f"{protocol}://{hostname}{f':{port}' if port else ''}/{image}", hostname not in _LOCAL_HOSTS
