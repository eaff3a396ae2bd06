"""Reading what is on an NVMe drive: samples that detect data, and the proofs that there is none."""

import hashlib
from collections.abc import Iterator

from splice.agent.drivers.nvme_cli import Controller
from splice.agent.drivers.nvme_structures import decode_deallocated_byte
from splice.agent.machine import BLOCK, Fault

_EDGE_BLOCK_COUNT = 256  # partition tables and volume labels are in the first and last MiB
_BLOCKS_PER_READ = 1024


def choose_sample_blocks(size_bytes: int, edge_block_count: int) -> list[int]:
    """Return `edge_block_count` block numbers at each end of a disk, and 32 spread between them."""
    count = size_bytes // BLOCK
    edges = {*range(edge_block_count), *range(count - edge_block_count, count)}
    return sorted(block for block in edges | {count * step // 32 for step in range(32)} if 0 <= block < count)


def _read_samples(controller: Controller, disk: str) -> Iterator[bytes]:
    if not (size_bytes := controller.get_disk_size(disk)):
        raise Fault(f"/dev/{disk} has a format that the kernel cannot use. Change it with `nvme format`.")
    for block in choose_sample_blocks(size_bytes, _EDGE_BLOCK_COUNT):
        yield controller.machine.read_block(f"/dev/{disk}", block)


def compute_fingerprint(controller: Controller) -> str:
    """Hash the samples, which change when the drive is partitioned or filled. An erased drive need not read as 0."""
    disks = [disk for _, disk in sorted(controller.disks().items())]
    return hashlib.sha256(b"".join(block for disk in disks for block in _read_samples(controller, disk))).hexdigest()


def has_sign_of_data(controller: Controller) -> bool:
    """Return whether a sample has data or a namespace cannot be read. False does not prove the drive blank."""
    disks = controller.disks()
    if disks.keys() != set(controller.list_allocated_ids()):
        return True
    for nsid, disk in disks.items():
        blank_byte = decode_deallocated_byte(controller.read_namespace_page(nsid))
        if not all(_is_blank(block, blank_byte) for block in _read_samples(controller, disk)):
            return True
    return False


def reports_no_writes(controller: Controller) -> bool:
    """Return whether the drive states that no user data was written since manufacture or its last sanitize.

    NUSE and the SMART counters are no such proof: a drive may report 0 for a value that it does not track.
    """
    return bool(controller.identity.sanicap & 7) and controller.read_sanitize_status().is_global_data_erased


def is_every_block_blank(controller: Controller) -> bool:
    """Read the attached namespaces up to their end, or to the first block that has data."""
    for namespace, disk in controller.wait_for_disks().items():
        blank_byte = decode_deallocated_byte(controller.read_namespace_page(namespace.nsid))
        for offset in range(0, namespace.size_bytes, _BLOCKS_PER_READ * BLOCK):
            size = min(_BLOCKS_PER_READ * BLOCK, namespace.size_bytes - offset)
            data = controller.machine.read_block(f"/dev/{disk}", offset // BLOCK, -(-size // BLOCK))
            if len(data) < size or not _is_blank(data, blank_byte):
                return False
    return True


def _is_blank(data: bytes, blank_byte: bytes) -> bool:
    return data == bytes(len(data)) or data == blank_byte * len(data)
