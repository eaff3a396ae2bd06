"""A simulated FPGA region, and files that it accepts as bitstreams."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from uuid import NAMESPACE_OID, UUID, uuid5

from splice.agent.machine import Fault
from splice.model.bitstream import AXLF, GBS, XCLBIN, Reader
from splice.model.errors import Invalid

FACTORY = "f7df405cbd7acf7222f144b0b93acd18"  # the function that a region has after power-on


@dataclass
class Region:
    interface: str
    function_id: str = FACTORY
    sha256: str | None = None
    port_released: bool = False
    programmings: int = 0
    can_clear_memory: bool = True  # of an Intel card: false from revision 1 of its EMIF feature
    retains_memory: bool = False  # of an Alveo: DDR retention is enabled
    # What can be made to go wrong.
    clear_fails: bool = False
    program_fails: bool = False
    program_seconds: float = 0

    def wipe(self) -> None:
        self.function_id, self.sha256 = FACTORY, None

    def program(self, file: str, magic: bytes) -> None:
        content = Path(file).read_bytes()
        try:
            header = Reader([content]).header()
        except Invalid as error:
            raise Fault(str(error)) from None
        if not content.startswith(magic) or self.interface not in header.interfaces:
            raise Fault("No suitable slots found.")
        self.function_id, self.sha256 = "0" * 32, None
        if self.program_fails:
            raise Fault("Error writing bitstream to FPGA: reconfiguration error")
        self.function_id, self.sha256 = header.function_id, hashlib.sha256(content).hexdigest()
        self.programmings += 1


def gbs(interface: str, function: str, payload: bytes = b"simulated") -> bytes:
    cluster = {"name": function, "accelerator-type-uuid": str(uuid5(NAMESPACE_OID, function))}
    image = {"interface-uuid": str(UUID(interface)), "accelerator-clusters": [cluster]}
    metadata = json.dumps({"version": 1, "afu-image": image}).encode()
    return GBS + len(metadata).to_bytes(4, "little") + metadata + payload


def xclbin(interface: str, function: str, payload: bytes = b"simulated") -> bytes:
    ids = UUID(interface).bytes, b"xilinx_simulated", uuid5(NAMESPACE_OID, function).bytes
    return AXLF.pack(XCLBIN, AXLF.size + len(payload), *ids, 0) + payload
