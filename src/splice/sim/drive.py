"""A simulated NVMe drive, and what nvme-cli gets from it.

Controller 0 is the PF. A new drive has namespace N + 1 attached to controller N, and no unallocated capacity.
The data structures are encoded here independently of the agent's decoder.
"""

import struct
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from splice.agent.machine import BLOCK, Fault
from splice.sim.spec import Card

BLOCKS = 16384  # in each namespace of a new drive
LBA_FORMATS = ((512, 0), (4096, 0), (4096, 64))  # block size and metadata size
_SANITIZE = {"4": ("crypto-sanitize", 1), "2": ("block-sanitize", 2), "3": ("overwrite-sanitize", 4)}
_SUCCEEDED, _RUNNING, _FAILED = 1, 2, 3


@dataclass
class Namespace:
    size_bytes: int = BLOCKS * BLOCK
    flbas: int = 0
    dps: int = 0
    nmic: int = 0
    write_protection: int = 0  # 1 can be cleared, 2 lasts until a power cycle, 3 is permanent


class _Blocks(dict[int, bytes]):
    """The written blocks of one namespace. Counts writes, as the drive does."""

    def __init__(self, drive: Drive, nsid: int) -> None:
        self._drive, self._nsid = drive, nsid

    def __setitem__(self, number: int, data: bytes) -> None:
        if self._drive.layout[self._nsid].write_protection:
            raise Fault("NVMe status: Namespace is Write Protected")
        self._drive.write_count += 1
        self._drive.is_global_data_erased = False
        super().__setitem__(number, data)


def _build_page(*fields: tuple[Any, ...], size: int = 4096) -> bytes:
    """Each field is an offset, a `struct` format and its values."""
    page = bytearray(size)
    for offset, layout, *values in fields:
        struct.pack_into(f"<{layout}", page, offset, *values)
    return bytes(page)


class Drive:
    def __init__(self, card: Card) -> None:
        self.card = card
        self.attached = {nsid: {nsid - 1} for nsid in range(1, card.max_vfs + 2)}
        self.layout = defaultdict[int, Namespace](Namespace)
        self.blocks: dict[int, dict[int, bytes]] = {nsid: _Blocks(self, nsid) for nsid in self.attached}
        self.unallocated_data: list[bytes] = []  # deleting a namespace erases nothing
        self.capacity_bytes = len(self.attached) * BLOCKS * BLOCK
        self.firmware_revision = "1.0"
        self.firmware_slots = ["1.0", ""]
        self.next_firmware_slot = 0
        self.write_count = 0
        self.is_global_data_erased = True
        self.online: set[int] = set()
        self.erasures: list[str] = []
        self.mounted_on = card.mounted_on
        self.has_namespace_management = True
        self.format_affects_all_namespaces = False
        # What can be made to go wrong.
        self.erase_seconds = card.erase_seconds
        self.erase_fails = False
        self.erase_lies = False  # it reports success, and keeps the data
        self.critical_warning = 0
        self.is_verifying_media = False  # a sanitize then lasts until the host ends this state
        self._resources: dict[tuple[int, str], int] = {}
        self._sanitize, self._started = 0, 0.0
        if card.data:
            self.blocks[1][0] = card.data.encode()

    def take_vfs_offline(self) -> None:
        self.online, self._resources = set(), {}

    def namespaces(self, controller: int) -> list[int]:
        return sorted(nsid for nsid, controllers in self.attached.items() if controller in controllers)

    def get_sector_count(self, nsid: int) -> int:
        """Return the size that Linux gives the disk: 0 if metadata is interleaved with the data."""
        namespace = self.layout[nsid]
        return 0 if namespace.flbas & 16 and LBA_FORMATS[namespace.flbas & 15][1] else namespace.size_bytes // 512

    @property
    def unallocated_bytes(self) -> int:
        return max(0, self.capacity_bytes - sum(self.layout[nsid].size_bytes for nsid in self.attached))

    def create_namespace(self, namespace: Namespace) -> int:
        """Return its id. If it takes all unallocated capacity, it has the data of deleted namespaces."""
        if not 0 < namespace.size_bytes <= self.unallocated_bytes:
            raise Fault("NVMe status: Namespace Insufficient Capacity")
        nsid = min(set(range(1, len(self.attached) + 2)) - self.attached.keys())
        self.attached[nsid], self.layout[nsid], self.blocks[nsid] = set(), namespace, _Blocks(self, nsid)
        if not self.unallocated_bytes:
            self.blocks[nsid].update(enumerate(self.unallocated_data, 1000))
            self.unallocated_data = []
        return nsid

    def delete_namespace(self, nsid: int) -> None:
        self._require_writable(nsid)
        self.unallocated_data += self.blocks.pop(nsid, {}).values()
        del self.attached[nsid], self.layout[nsid]

    def _require_writable(self, *nsids: int) -> None:
        if any(self.layout[nsid].write_protection for nsid in nsids):
            raise Fault("NVMe status: Namespace is Write Protected")

    @property
    def sanitize_status(self) -> int:
        if self.is_verifying_media:
            return _RUNNING
        if self._sanitize == _RUNNING and time.monotonic() >= self._started + self.erase_seconds:
            self._sanitize = _FAILED if self.erase_fails else _SUCCEEDED
            if not self.erase_fails:
                self._erase(*self.blocks)
                self.unallocated_data = self.unallocated_data if self.erase_lies else []
                self.is_global_data_erased = True
        return self._sanitize

    def _require_no_sanitize(self) -> None:
        if self.sanitize_status in (_RUNNING, _FAILED):
            raise Fault(f"NVMe status: Sanitize {'Failed' if self._sanitize == _FAILED else 'In Progress'}")

    def _erase(self, *namespaces: int) -> None:
        for nsid in () if self.erase_lies else namespaces:
            self.blocks[nsid].clear()

    def zero(self, nsid: int, method: str) -> None:
        self._require_writable(nsid)
        if self.erase_fails:
            raise Fault("NVMe status: Internal Error")
        self.erasures.append(method)
        self._erase(nsid)

    def command(self, controller: int, nsid: int, verb: str, options: Mapping[str, str]) -> bytes:
        """Run a command that both nvme-cli 2 and 3 have without deprecation. `nsid` is that of the device node."""
        match verb:
            case "get-log":
                return self._read_log(int(options["log-id"]))
            case "admin-passthru":
                return self._run_admin_command(controller, options)
            case "sanitize":
                self._start_sanitize(_SANITIZE[options["sanact"]][0])
            case "format":
                lbaf, ms, pi, pil, ses = (int(options.get(name, 0)) for name in ("lbaf", "ms", "pi", "pil", "ses"))
                self._format_namespace(nsid, lbaf | ms << 4, pi | pil << 3, ses)
            case "virt-mgmt":
                self._manage(int(options["cntlid"]), options)
            case "ns-rescan":
                pass
            case _:
                raise Fault(f"nvme: invalid sub-command {verb}")
        return b""

    def _run_admin_command(self, controller: int, options: Mapping[str, str]) -> bytes:
        opcode, nsid, cdw10 = (int(options.get(name, 0)) for name in ("opcode", "namespace-id", "cdw10"))
        data = Path(options["input-file"]).read_bytes() if "input-file" in options else b""
        if opcode == 0x06:
            return self._run_identify(controller, cdw10 & 0xFF, nsid, cdw10 >> 16)
        if (opcode, cdw10) == (0x84, 5):
            self.is_verifying_media = False
            return b""
        self._require_no_sanitize()
        if opcode in (0x0D, 0x15) and (controller or not self.has_namespace_management):
            raise Fault("NVMe status: Invalid Command Opcode")
        match opcode, cdw10:
            case 0x0D, 0:
                size_bytes = int.from_bytes(data[:8], "little") * LBA_FORMATS[data[26] & 15][0]
                self.create_namespace(Namespace(size_bytes, data[26], data[29], data[30]))
            case 0x0D, 1:
                self.delete_namespace(nsid)
            case 0x15, _:
                self._set_attachment(nsid, int.from_bytes(data[2:4], "little"), is_attached=cdw10 == 0)
            case 0x09, 0x84 if self.layout[nsid].write_protection > 1:
                raise Fault("NVMe status: Feature Not Changeable")
            case 0x09, 0x84:
                self.layout[nsid].write_protection = int(options.get("cdw11", 0))
            case 0x80, _:
                self._format_namespace(nsid, cdw10 & 31, cdw10 >> 5 & 15, cdw10 >> 9 & 7)
            case _:
                raise Fault("NVMe status: Invalid Command Opcode")
        return b""

    def _set_attachment(self, nsid: int, controller: int, *, is_attached: bool) -> None:
        if (controller in self.attached[nsid]) == is_attached:
            raise Fault(f"NVMe status: Namespace {'Already' if is_attached else 'Not'} Attached")
        if is_attached and self.attached[nsid] and not self.layout[nsid].nmic:
            raise Fault("NVMe status: Namespace Is Private")
        self.attached[nsid] ^= {controller}

    def _start_sanitize(self, method: str) -> None:
        if method not in self.card.erase or self.sanitize_status == _RUNNING:
            raise Fault("NVMe status: Invalid Field in Command")
        self._require_writable(*self.attached)
        self._sanitize, self._started = _RUNNING, time.monotonic()
        self.erasures.append(method)

    def _format_namespace(self, nsid: int, flbas: int, dps: int, ses: int) -> None:
        """Without a secure erase that the drive supports, the command succeeds and the data stays."""
        if not self._has_format:
            raise Fault("NVMe status: Invalid Command Opcode")
        self._require_no_sanitize()
        for affected_id in list(self.attached) if self.format_affects_all_namespaces else [nsid]:
            self._require_writable(affected_id)
            self.layout[affected_id].flbas, self.layout[affected_id].dps = flbas, dps
            if ses == 1 or (ses == 2 and "crypto-format" in self.card.erase):
                self.zero(affected_id, "crypto-format" if ses == 2 else "format")

    @property
    def _has_format(self) -> bool:
        return bool({"format", "crypto-format"} & set(self.card.erase))

    @property
    def _sanicap(self) -> int:
        return sum(bit for method, bit in _SANITIZE.values() if method in self.card.erase)

    def _manage(self, secondary: int, options: Mapping[str, str]) -> None:
        if options["act"] == "8" and secondary not in self.online and int(options["nr"]) <= 2:
            self._resources[secondary, options["rt"]] = int(options["nr"])
        elif options["act"] == "9" and all(self._resources.get((secondary, kind)) for kind in "01"):
            self.online.add(secondary)
        else:
            raise Fault("NVMe status: Invalid Secondary Controller State")

    def _read_log(self, log_id: int) -> bytes:
        if log_id == 0x02:
            return _build_page((0, "B", self.critical_warning), (80, "Q", self.write_count), size=512)
        if log_id == 0x03:
            self._require_no_sanitize()
            slots = ((8 * slot, "8s", revision.encode()) for slot, revision in enumerate(self.firmware_slots, 1))
            return _build_page((0, "B", 1 | self.next_firmware_slot << 4), *slots, size=512)
        if log_id == 0x81 and self._sanicap:
            sstat = self.sanitize_status | self.is_global_data_erased << 8
            return _build_page((2, "H", sstat), (36, "B", 5 * self.is_verifying_media), size=512)
        raise Fault("NVMe status: Invalid Log Page")

    def _run_identify(self, controller: int, cns: int, nsid: int, first_controller: int) -> bytes:
        vf_count = self.card.max_vfs
        match cns:
            case 0x00:
                return self._identify_namespace(controller, nsid)
            case 0x01:
                return self._identify_controller(controller)
            case 0x02 | 0x10 if cns == 0x02 or self.has_namespace_management:
                listed = self.namespaces(controller) if cns == 0x02 else sorted(self.attached)
                nsids = [listed_id for listed_id in listed if listed_id > nsid][:1024]
                return _build_page((0, f"{len(nsids)}I", *nsids))
            case 0x12 if self.has_namespace_management:
                controllers = sorted(self.attached[nsid])
                return _build_page((0, f"H{len(controllers)}H", len(controllers), *controllers))
            case 0x14 if vf_count:
                return _build_page((4, "B", 3), (32, "I8xH", 2 * vf_count, 2), (64, "I8xH", vf_count, 1))
            case 0x15 if vf_count:
                scids = range(max(first_controller, 1), vf_count + 1)[:127]
                entries = ((32 * n, "H2xB3xH", scid, scid in self.online, scid) for n, scid in enumerate(scids, 1))
                return _build_page((0, "B", len(scids)), *entries)
        raise Fault("NVMe status: Invalid Field in Command")

    def _identify_controller(self, controller: int) -> bytes:
        is_managed = self.has_namespace_management
        return _build_page(
            (64, "8s", self.firmware_revision.encode().ljust(8)),
            (78, "H", controller),
            (256, "H", 2 * self._has_format | 8 * is_managed | 128 * bool(self.card.max_vfs)),
            (280, "Q8xQ", self.capacity_bytes * is_managed, self.unallocated_bytes * is_managed),
            (328, "I", self._sanicap),
            (524, "B", 3 * self.format_affects_all_namespaces | 4 * ("crypto-format" in self.card.erase)),
        )

    def _identify_namespace(self, controller: int, nsid: int) -> bytes:
        formats = [
            (128 + 4 * index, "HB", metadata_size, block_size.bit_length() - 1)
            for index, (block_size, metadata_size) in enumerate(LBA_FORMATS)
        ]
        if nsid == 0xFFFFFFFF:
            return _build_page((25, "B", len(LBA_FORMATS) - 1), *formats)
        if controller not in self.attached.get(nsid, ()):
            return _build_page()
        namespace = self.layout[nsid]
        block_count = namespace.size_bytes // LBA_FORMATS[namespace.flbas & 15][0]
        return _build_page(
            (0, "QQ", block_count, block_count),
            (25, "BB2xBB", len(LBA_FORMATS) - 1, namespace.flbas, namespace.dps, namespace.nmic),
            (99, "B", bool(namespace.write_protection)),
            *formats,
        )
