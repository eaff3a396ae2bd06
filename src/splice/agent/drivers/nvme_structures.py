"""Encoding and decoding of NVMe data structures. Offsets and field names are those of the NVMe Base Specification."""

import struct
from typing import NamedTuple

from splice.agent.drive_record import Firmware, Namespace

PAGE_SIZE = 4096
MAX_NAMESPACE_IDS, MAX_SECONDARY_CONTROLLERS = 1024, 127  # in one page
SANITIZE_SUCCEEDED, SANITIZE_RUNNING, SANITIZE_FAILED = (1, 4), 2, 3


class ControllerIdentity(NamedTuple):
    controller_id: int
    firmware_revision: str
    has_format: bool
    has_namespace_management: bool
    has_virtualization: bool
    capacity_bytes: int
    unallocated_bytes: int
    sanicap: int
    format_affects_all_namespaces: bool
    has_crypto_format: bool
    has_write_zeroes: bool

    def list_traits(self) -> tuple[str, ...]:
        """The standard traits by which a profile requires an erase capability."""
        flags = {"HW_NVME_CES": self.sanicap & 1, "HW_NVME_BES": self.sanicap & 2, "HW_NVME_WZS": self.has_write_zeroes}
        return tuple(trait for trait, is_supported in flags.items() if is_supported)


class SanitizeStatus(NamedTuple):
    status: int
    is_global_data_erased: bool  # no user data was written since manufacture or the last sanitize
    is_verifying_media: bool


class Health(NamedTuple):
    critical_warning: int
    write_count: int


class SecondaryController(NamedTuple):
    controller_id: int
    is_online: bool
    vf_number: int


class FlexibleResource(NamedTuple):
    """Queues or interrupts that the primary controller can assign."""

    resource_type: int
    assignable_count: int
    max_per_controller: int


def _read_integer(page: bytes, offset: int, size: int) -> int:
    return int.from_bytes(page[offset : offset + size], "little")


def _read_revision(page: bytes, offset: int) -> str:
    return page[offset : offset + 8].rstrip(b"\0 ").decode("ascii", "backslashreplace")


def decode_controller(page: bytes) -> ControllerIdentity:
    oacs, fna = _read_integer(page, 256, 2), page[524]
    return ControllerIdentity(
        controller_id=_read_integer(page, 78, 2),
        firmware_revision=_read_revision(page, 64),
        has_format=bool(oacs & 2),
        has_namespace_management=bool(oacs & 8),
        has_virtualization=bool(oacs & 128),
        capacity_bytes=_read_integer(page, 280, 16),
        unallocated_bytes=_read_integer(page, 296, 16),
        sanicap=_read_integer(page, 328, 4),
        format_affects_all_namespaces=bool(fna & 3),
        has_crypto_format=bool(fna & 4),
        has_write_zeroes=bool(_read_integer(page, 520, 2) & 8),
    )


def get_format_index(flbas: int) -> int:
    return flbas & 15 | flbas >> 1 & 48


def decode_namespace(nsid: int, page: bytes) -> Namespace:
    nsze, ncap = struct.unpack_from("<QQ", page)
    block_size = 1 << page[130 + 4 * get_format_index(page[26])]
    return Namespace(nsid, nsze, ncap, flbas=page[26], dps=page[29], nmic=page[30] & 1, block_size=block_size)


def encode_namespace(namespace: Namespace) -> bytes:
    """Return the data of a Namespace Management command that creates `namespace`."""
    fields = namespace.nsze, namespace.ncap, namespace.flbas, namespace.dps, namespace.nmic
    return struct.pack("<QQ10xB2xBB", *fields).ljust(PAGE_SIZE, b"\0")


def decode_write_protection(page: bytes) -> bool:
    return bool(page[99] & 1)


def decode_deallocated_byte(page: bytes) -> bytes:
    """Return the byte that a deallocated block reads as, by the namespace's DLFEAT."""
    return b"\xff" if page[33] & 7 == 2 else b"\0"


def decode_plain_formats(page: bytes) -> dict[int, int]:
    """Return the block size, by FLBAS value, of each LBA format that has no metadata and that Linux can use."""
    formats = enumerate(struct.iter_unpack("<HBx", page[128 : 132 + 4 * min(page[25], 15)]))
    return {index: 1 << shift for index, (metadata_size, shift) in formats if not metadata_size and 9 <= shift <= 12}


def decode_namespace_ids(page: bytes) -> list[int]:
    return [nsid for (nsid,) in struct.iter_unpack("<I", page) if nsid]


def decode_controller_ids(page: bytes) -> set[int]:
    return set(struct.unpack_from(f"<{min(_read_integer(page, 0, 2), 2047)}H", page, 2))


def encode_controller_id(controller_id: int) -> bytes:
    """Return a Controller List with one entry."""
    return struct.pack("<HH", 1, controller_id).ljust(PAGE_SIZE, b"\0")


def decode_secondary_controllers(page: bytes) -> list[SecondaryController]:
    entries = struct.iter_unpack("<H2xB3xH22x", page[32 : 32 + 32 * page[0]])
    return [SecondaryController(scid, bool(state & 1), vf_number) for scid, state, vf_number in entries]


def decode_flexible_resources(page: bytes) -> list[FlexibleResource]:
    resources = []
    for resource_type in (0, 1):
        if page[4] >> resource_type & 1:
            total, primary_count, max_count = struct.unpack_from("<I4xH2xH", page, 32 + 32 * resource_type)
            resources.append(FlexibleResource(resource_type, total - primary_count, max_count))
    return resources


def decode_firmware(active_revision: str, page: bytes) -> Firmware:
    """Decode the Firmware Slot Information log."""
    slots = tuple(_read_revision(page, 8 * slot) for slot in range(1, 8))
    next_slot = page[0] >> 4 & 7
    return Firmware(active_revision, slots[next_slot - 1] if next_slot else active_revision, slots)


def decode_health(page: bytes) -> Health:
    return Health(critical_warning=page[0], write_count=_read_integer(page, 80, 16))


def decode_sanitize_status(page: bytes) -> SanitizeStatus:
    return SanitizeStatus(page[2] & 7, bool(page[3] & 1), is_verifying_media=page[36] & 15 == 5)
