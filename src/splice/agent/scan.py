"""What is on the PCI bus. Any attribute may be missing, and one odd function never stops the scan."""

import re
from collections import defaultdict

from msgspec import Struct

from splice.agent.machine import ADDRESS as ADDRESS
from splice.agent.machine import Machine, describe_error, number, target
from splice.protocol import Kind

PCI = "/sys/bus/pci/devices"
MDEV_PARENTS = "/sys/class/mdev_bus"

_INTEL_FPGAS = {"bcbd", "bcc0", "09c4", "0b2b", "0b30", "bcce"}
_ALVEO_MANAGERS = {"5000", "5004", "500c", "5020"}
_INTEL_QATS = {"0435", "19e2", "37c8", "6f54", "18a0", "4940", "4942", "4944", "4946", "4948"}
# Display adapters that are not GPUs, by vendor or by vendor and product.
_CONSOLES = {
    *("1a03", "102b", "19e5", "1bd4", "18ca", "126f"),  # BMCs: ASPEED, Matrox, Huawei, Inspur, XGI, Silicon Motion
    *("1002:4752", "1002:5159", "1002:515e"),  # ATI's Rage XL, Radeon 7000 and ES1000, on older server boards
    *("1013", "1234", "1af4", "1b36", "1002:5046"),  # QEMU: Cirrus, standard VGA, virtio, QXL, ati-vga
    *("15ad", "80ee", "1414", "1ab8", "1d0f", "1ae0"),  # VMware, VirtualBox, Hyper-V, Parallels, Amazon, Google
}


class Function(Struct, frozen=True):
    """A PCI function, or a device of another bus that a driver knows."""

    address: str
    vendor_id: str = ""
    product_id: str = ""
    pci_class: str = ""
    numa_node: int | None = None
    group: int | None = None
    kernel_driver: str = ""
    parent: str = ""  # the physical function of a VF
    bridges: tuple[str, ...] = ()  # from the root port down

    @property
    def path(self) -> str:
        return f"{PCI}/{self.address}"

    @property
    def slot(self) -> str:
        return self.address.rpartition(".")[0]

    @property
    def root_port(self) -> str | None:
        return self.bridges[0] if self.bridges else None

    @property
    def switch(self) -> str | None:
        """The upstream port of the nearest switch. A switch is two bridges, upstream and downstream."""
        return self.bridges[-2] if len(self.bridges) >= 3 else None

    @property
    def is_bridge(self) -> bool:
        """Subclass 80, "other bridge", is an assignable endpoint, such as an NVSwitch or a non-transparent bridge."""
        return self.pci_class.startswith("06") and not self.pci_class.startswith("0680")

    @property
    def is_on_vfio(self) -> bool:
        return "vfio" in self.kernel_driver

    @property
    def is_dfl(self) -> bool:
        return self.vendor_id == "8086" and self.product_id in _INTEL_FPGAS

    @property
    def manages_alveo(self) -> bool:
        return self.vendor_id == "10ee" and (self.product_id in _ALVEO_MANAGERS or self.kernel_driver == "xclmgmt")

    @property
    def kind(self) -> Kind:
        vendor, product, code = self.vendor_id, self.product_id, self.pci_class
        if vendor == "8086" and product in _INTEL_QATS:
            return "qat"
        if code.startswith("02") and not self.is_dfl:
            return "nic"
        if self.is_dfl or vendor == "10ee" or (vendor, product) == ("1bd4", "a115"):
            return "fpga"
        is_console = vendor in _CONSOLES or f"{vendor}:{product}" in _CONSOLES
        if (code.startswith("03") and not is_console) or (vendor == "1002" and code.startswith("12")):
            return "gpu"
        return "nvme" if code == "010802" else "other"


class Bus:
    """One look at every function."""

    def __init__(self, machine: Machine) -> None:
        self.functions: dict[str, Function] = {}
        self.skipped: dict[str, str] = {}
        self._groups: dict[int | None, list[Function]] = defaultdict(list)
        self._slots: dict[str, list[Function]] = defaultdict(list)
        for address in machine.names(PCI):
            if not ADDRESS.fullmatch(address):
                self.skipped[address] = "Its name is not a PCI address."
                continue
            try:
                function = read_function(machine, address)
            except OSError as error:
                self.skipped[address] = describe_error(error)
                continue
            self._groups[function.group].append(function)
            if not function.parent:
                self._slots[function.slot].append(function)
            if function.vendor_id not in ("", "0000", "ffff") and function.product_id:
                self.functions[address] = function
            else:
                self.skipped[address] = "Its vendor and device ids cannot be read."

    def cards(self) -> list[Function]:
        """The physical functions that are not bridges."""
        return [f for f in self.functions.values() if not f.parent and not f.is_bridge]

    def manager(self, card: Function) -> Function:
        """The function by which a card is known: for an Alveo's user function, its management function."""
        first = self.functions.get(f"{card.slot}.0")
        return first if first and first.manages_alveo else card

    def mates(self, function: Function) -> list[Function]:
        """The other endpoints in its IOMMU group."""
        return [peer for peer in self.list_group_peers(function) if not peer.is_bridge]

    def list_slot_peers(self, function: Function) -> list[Function]:
        """The other physical functions in the slot of a physical function."""
        members = () if function.parent else self._slots.get(function.slot, ())
        return [member for member in members if member.address != function.address]

    def list_group_peers(self, function: Function) -> list[Function]:
        """The other members of its IOMMU group, including bridges."""
        members = [] if function.group is None else self._groups[function.group]
        return [member for member in members if member.address != function.address]


def read_function(machine: Machine, address: str, folder: str = PCI) -> Function:
    path = f"{folder}/{address}"
    group = target(machine, f"{path}/iommu_group")
    return Function(
        address,
        vendor_id=_hex(machine.document(f"{path}/vendor"), 4),
        product_id=_hex(machine.document(f"{path}/device"), 4),
        pci_class=_hex(machine.document(f"{path}/class"), 6),
        numa_node=number(machine, f"{path}/numa_node"),
        group=int(group) if group.isdecimal() else None,
        kernel_driver=target(machine, f"{path}/driver"),
        parent=target(machine, f"{path}/physfn"),
        bridges=tuple(filter(ADDRESS.fullmatch, machine.link(path).split("/")[:-1])),
    )


def virtual_functions(machine: Machine, card: Function) -> list[str]:
    """The addresses of its VFs, in the kernel's order."""
    found: list[str] = []
    while address := target(machine, f"{card.path}/virtfn{len(found)}"):
        found.append(address)
    return found


def pcie_serial(machine: Machine, card: Function) -> str | None:
    """The Device Serial Number capability, which can be read whatever driver has the function."""
    offset = 0x100
    for _ in range(64):  # a broken list may loop
        header = int.from_bytes(machine.read(f"{card.path}/config", offset, 4), "little")
        if header & 0xFFFF == 3:
            serial = machine.read(f"{card.path}/config", offset + 4, 8)
            return serial[::-1].hex("-") if serial.strip(b"\0\xff") else None
        if (offset := header >> 20) < 0x100 or header == 0xFFFFFFFF:
            break
    return None


def vpd_serial(machine: Machine, card: Function) -> str | None:
    """The board's serial, which all functions of one card share. The file may be absent or malformed."""
    data = machine.read(f"{card.path}/vpd")
    while data[:1] == b"\x82":  # its name
        data = data[3 + int.from_bytes(data[1:3], "little") :]
    fields = data[3 : 3 + int.from_bytes(data[1:3], "little")] if data[:1] == b"\x90" else b""
    while len(fields) > 2:
        key, value, fields = fields[:2], fields[3 : 3 + fields[2]], fields[3 + fields[2] :]
        if key == b"SN":
            return value.strip(b" \0\xff").decode(errors="replace") or None
    return None


def dfl_parts(machine: Machine, card: Function, kind: str) -> list[str]:
    """The folders of an Intel FPGA's management engines (fme) or ports."""
    regions = [f"{card.path}/fpga_region/{name}" for name in machine.names(f"{card.path}/fpga_region")]
    return [
        f"{region}/{name}" for region in regions for name in machine.names(region) if name.startswith(f"dfl-{kind}.")
    ]


def _hex(content: bytes, digits: int) -> str:
    value = content.decode(errors="replace").strip().lower().removeprefix("0x")
    return value if re.fullmatch(r"[0-9a-f]+", value) and len(value) == digits else ""
