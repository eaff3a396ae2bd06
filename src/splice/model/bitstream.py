"""What a bitstream file says of itself: Intel's GBS and Xilinx's xclbin."""

import re
import struct
from collections.abc import Iterable

import msgspec
from msgspec import Struct

from splice.model.errors import Invalid

GBS, XCLBIN = b"XeonFPGA\xb7GBSv001", b"xclbin2\0"
_HEAD = 2**18  # bytes, which hold any header
# As in XRT's xclbin.h: magic, length, interface, platform, uuid, sections; and a section's kind, offset and size.
AXLF, SECTION, PARTITION_METADATA = struct.Struct("<8s296xQ24x16s64s16s16xI4x"), struct.Struct("<I20xQQ"), 20


class Header(Struct, frozen=True):
    interfaces: tuple[str, ...]  # it fits a region that has one of these
    function_id: str
    function_name: str | None = None


class _Cluster(Struct):
    uuid: str = msgspec.field(name="accelerator-type-uuid")
    name: str | None = None


class _Image(Struct, rename="kebab"):
    interface_uuid: str
    accelerator_clusters: list[_Cluster]


class _Gbs(Struct, rename="kebab"):
    afu_image: _Image


def plain(identifier: str) -> str:
    """Files write ids with dashes, and sysfs without."""
    return identifier.strip().replace("-", "").lower()


class Reader:
    """Takes a file in pieces, and keeps only those that describe it."""

    def __init__(self, pieces: Iterable[bytes] = ()) -> None:
        self.size, self._head, self._partition, self._span = 0, b"", b"", (0, 0)
        for piece in pieces:
            self.feed(piece)

    def feed(self, piece: bytes) -> None:
        if len(self._head) < _HEAD:
            self._head += piece[: _HEAD - len(self._head)]
            self._span = _partition_span(self._head)
        start, end = (max(0, each - self.size) for each in self._span)
        self._partition += piece[start:end]
        self.size += len(piece)

    def header(self) -> Header:
        return read_header(self._head, self.size, self._partition)


def read_header(head: bytes, size: int, partition: bytes = b"") -> Header:
    """From the start of a file of this size, and for an xclbin its section PARTITION_METADATA."""
    if head.startswith(GBS):
        end = 20 + int.from_bytes(head[16:20], "little")
        try:
            image = msgspec.json.decode(head[20:end].rstrip(b"\0"), type=_Gbs).afu_image
            cluster = image.accelerator_clusters[0]
        except (ValueError, IndexError, RecursionError) as error:
            raise Invalid(f"The metadata of this GBS file cannot be read: {error}. Package it again.") from None
        if size <= end:
            raise Invalid("This GBS file ends after its metadata. Copy it again.")
        names, function = [image.interface_uuid], (plain(cluster.uuid), cluster.name)
    elif head.startswith(XCLBIN) and len(head) >= AXLF.size:
        _, length, interface, platform, uuid, _ = AXLF.unpack_from(head)
        if size < length:
            raise Invalid(f"This xclbin file has {size} of its {length} bytes. Copy it again.")
        # Before 2023 the header's field held another id. A card whose shell has no interface id shows the name.
        names = _interfaces(partition) or [interface.hex() * any(interface)]
        names, function = [*names, platform.partition(b"\0")[0].decode(errors="replace")], (uuid.hex(), None)
    else:
        raise Invalid("This is not a bitstream. Give an Intel .gbs or a Xilinx .xclbin file, not compressed.")
    if not (interfaces := tuple(filter(None, map(plain, names)))):
        raise Invalid("This bitstream does not say which interface or platform it is built for. Build it again.")
    return Header(interfaces, *function)


def _partition_span(head: bytes) -> tuple[int, int]:
    if head.startswith(XCLBIN) and len(head) >= AXLF.size:
        count = min(AXLF.unpack_from(head)[-1], (len(head) - AXLF.size) // SECTION.size)
        for kind, offset, size in SECTION.iter_unpack(head[AXLF.size : AXLF.size + count * SECTION.size]):
            if kind == PARTITION_METADATA:
                return offset, offset + min(size, _HEAD)
    return 0, 0


def _interfaces(tree: bytes) -> list[str]:
    """The values of interface_uuid in a flattened device tree. A property is 3, a length and a name's offset."""
    names = tree[int.from_bytes(tree[12:16], "big") :]
    offsets = {found.start().to_bytes(4, "big") for found in re.finditer(b"interface_uuid\0", names)}
    properties = re.findall(rb"\0\0\0\x03\0\0\0.(....)([-0-9a-fA-F]{32,36})\0", tree, re.DOTALL)
    return [value.decode() for offset, value in properties if offset in offsets]
