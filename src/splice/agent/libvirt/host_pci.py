"""What a domain's PCI layout must know about the host's functions, read from sysfs."""

from dataclasses import dataclass

from splice.agent.libvirt.traits import read_address_bits
from splice.agent.machine import ADDRESS, Machine, text
from splice.agent.scan import PCI

_BAR_COUNT = 6  # the later lines of `resource` are the ROM, the VFs' BARs and bridge windows
_IORESOURCE_MEM_64 = 0x100000  # linux/ioport.h


@dataclass(frozen=True)
class HostPci:
    bar_bytes: dict[str, int]  # by PCI address: the sum of the function's 64-bit BARs
    switches: dict[str, tuple[str, ...]]  # by PCI address: the upstream ports above the function, outermost first
    address_bits: int | None = None  # the physical address width of the host's CPUs


def read_host_pci(machine: Machine) -> HostPci:
    addresses = [address for address in machine.names(PCI) if ADDRESS.fullmatch(address)]
    return HostPci(
        {address: _read_bar_bytes(machine, address) for address in addresses},
        {address: _read_switches(machine, address) for address in addresses},
        read_address_bits(machine),
    )


def _read_bar_bytes(machine: Machine, address: str) -> int:
    lines = text(machine, f"{PCI}/{address}/resource").splitlines()[:_BAR_COUNT]
    resources = [[int(field, 16) for field in line.split()] for line in lines]
    return sum(end - start + 1 for start, end, flags in resources if flags & _IORESOURCE_MEM_64)


def _read_switches(machine: Machine, address: str) -> tuple[str, ...]:
    """Below the root port, each switch is two bridges: its upstream port and a downstream port."""
    bridges = [name for name in machine.link(f"{PCI}/{address}").split("/")[:-1] if ADDRESS.fullmatch(name)]
    return tuple(bridges[1:-1:2])
