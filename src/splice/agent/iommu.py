"""Whether the platform can assign a function to a guest and isolate it. A group number alone proves neither."""

from functools import cached_property

from splice.agent.machine import Machine, text
from splice.agent.scan import Function

_GROUPS = "/sys/kernel/iommu_groups"
_IRQS = "/sys/kernel/irq"
# vfio-pci does not probe these Intel devices, which have errata: three QAT families with their VFs, DSA and IAA.
_DENYLIST = frozenset({"0435", "0443", "19e2", "19e3", "37c8", "37c9", "0b25", "0cfe"})
_INTEL_ECAP_INTERRUPT_REMAPPING = 1 << 3
_OVERRIDE = "or set `allow_unsafe_isolation = true` if all guests are trusted."


class Iommu:
    """One scan of the host's IOMMU. Raises `OSError` if a file exists and cannot be read."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def find_isolation_error(self, function: Function, allow_unsafe: bool) -> str | None:
        """Why no guest can be confined to `function` or to its VFs."""
        address = function.address
        # In no-IOMMU mode, VFIO creates a group for a function that has none.
        if function.group is None or self._read_group_file(function, "name") == "vfio-noiommu":
            mode = "" if function.group is None else ", only one that VFIO's no-IOMMU mode has created"
            return f"{address} has no IOMMU group{mode}. Enable the IOMMU in firmware and on the kernel's command line."
        if self._remaps_interrupts is False and not self._allows_unsafe_interrupts:
            return (
                f"VFIO refuses {address}, because the host has no interrupt remapping. "
                "Enable it in firmware, and remove `intremap=off` from the kernel's command line."
            )
        if allow_unsafe:
            return None
        if self._allows_unsafe_interrupts and not self._remaps_interrupts:
            return (
                f"A guest with {address} could inject interrupts into the host: `allow_unsafe_interrupts` is set and "
                f"no interrupt remapping was found. Enable interrupt remapping in firmware, {_OVERRIDE}"
            )
        if self._overrides_acs:
            return (
                f"IOMMU group {function.group} may not isolate {address}, because the kernel's command line has "
                f"`pcie_acs_override`. Remove that parameter, {_OVERRIDE}"
            )
        return None

    def find_attach_error(self, function: Function) -> str | None:
        """Why VFIO would refuse `function` itself, which does not matter while only its VFs are assigned."""
        for region in self._read_group_file(function, "reserved_regions").splitlines():
            if region.endswith(" direct"):  # the kernel drops a "direct-relaxable" region on assignment
                return (
                    f"The firmware requires a 1:1 mapping (RMRR, IVMD or RMR) at {region.split()[0]} for IOMMU group "
                    f"{function.group}, so the kernel refuses to attach {function.address} to a guest. "
                    "Disable the firmware feature that reserves it, update the firmware, or use another slot."
                )
        is_denied = function.vendor_id == "8086" and function.product_id in _DENYLIST and not function.is_on_vfio
        if is_denied and not self._is_parameter_set("vfio_pci", "disable_denylist"):
            return (
                f"vfio-pci refuses {function.address} because of a hardware erratum. "
                "If all guests are trusted, load vfio-pci at boot with disable_denylist=1."
            )
        return None

    def _read_group_file(self, function: Function, name: str) -> str:
        return self._machine.document(f"{_GROUPS}/{function.group}/{name}").decode(errors="replace").strip()

    def _is_parameter_set(self, module: str, name: str) -> bool:
        return self._machine.document(f"/sys/module/{module}/parameters/{name}").startswith(b"Y")

    @cached_property
    def _allows_unsafe_interrupts(self) -> bool:
        modules = ("vfio_iommu_type1", "iommufd")
        return any(self._is_parameter_set(module, "allow_unsafe_interrupts") for module in modules)

    @cached_property
    def _overrides_acs(self) -> bool:
        return any(word.startswith(b"pcie_acs_override=") for word in self._machine.document("/proc/cmdline").split())

    @cached_property
    def _remaps_interrupts(self) -> bool | None:
        """None if sysfs does not tell. x86 prefixes remapped interrupt chips with "IR-", and Arm remaps in the ITS."""
        machine, has_x86_chip = self._machine, False
        for unit in machine.names("/sys/class/iommu"):
            capabilities = text(machine, f"/sys/class/iommu/{unit}/intel-iommu/ecap")
            if capabilities and not int(capabilities, 16) & _INTEL_ECAP_INTERRUPT_REMAPPING:
                return False
        for irq in machine.names(_IRQS):
            chip = text(machine, f"{_IRQS}/{irq}/chip_name")
            if chip.startswith(("IR-", "ITS-")):
                return True
            has_x86_chip |= chip == "IO-APIC"
        return False if has_x86_chip else None
