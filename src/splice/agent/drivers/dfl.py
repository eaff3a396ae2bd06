"""Intel FPGAs under Linux's DFL driver. The guest gets the port as a VF, so only the host can program the region.

On a card that is also a NIC, the VFs after the first are its network functions.
"""

import errno
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from splice.agent.config import Selector
from splice.agent.drivers.dfl_memory import clear_memory
from splice.agent.drivers.fpga import Fpga
from splice.agent.machine import Fault, number, read_attribute, text
from splice.agent.naming import custom
from splice.agent.scan import Function, dfl_parts, virtual_functions
from splice.protocol import CleaningReport, DeployableReport, Handle, Shape, Task, Unit

PORT_RELEASE, PORT_ASSIGN = 0x4004B681, 0x4004B682  # linux/fpga-dfl.h


class Dfl(Fpga):
    has_nic_vfs = True

    @classmethod
    def suits(cls, card: Function, selector: Selector) -> bool:
        return card.is_dfl and super().suits(card, selector)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.note.function_id = self.function_id() or self.note.function_id
        self.selector = replace(self.selector, vfs=self.selector.vfs or 1)

    def _inside(self, folder: str, prefix: str = "") -> list[str]:
        return [f"{folder}/{name}" for name in self.machine.names(folder) if name.startswith(prefix)]

    def _part(self, name: str) -> str | None:
        return next(iter(dfl_parts(self.machine, self.card, name)), None)

    def interfaces(self) -> tuple[str, ...]:
        holders = self._inside(engine, "dfl-fme-region.") if (engine := self._part("fme")) else []
        regions = [region for holder in holders for region in self._inside(f"{holder}/fpga_region")]
        return tuple(filter(None, (text(self.machine, f"{region}/compat_id") for region in regions[:1])))

    def function_id(self) -> str:
        return text(self.machine, f"{port}/afu_id") if (port := self._part("port")) else ""

    def traits(self, *more: str) -> tuple[str, ...]:
        """With Cyborg's."""
        function = loaded.function_id if (loaded := self.loaded) else self.note.function_id
        more += tuple(custom("FPGA_REGION_INTEL", each) for each in self.note.interfaces)
        return super().traits(*more, *[custom("FPGA_FUNCTION_ID_INTEL", function)] * bool(function))

    def refusal(self) -> str | None:
        if self.selector.pf_class or not number(self.machine, f"{self.card.path}/sriov_totalvfs"):
            return (
                "A guest with the whole card could leave logic of its own in it. Enable SR-IOV and give no `pf_class`, "
                'or use `driver = "pci"` with a `clean_command` that restores the card.'
            )
        if self.selector.vfs > 1 and not self.selector.nic_class:
            return "Its one region goes to one guest. Remove `vfs`, or give `nic_class` if the other VFs are NICs."
        return super().refusal()

    def describe(self, tasks: Sequence[Task]) -> tuple[DeployableReport, ...]:
        (report,), nic = super().describe(tasks), self.selector.nic_class
        if nic:
            (shape,) = report.shapes
            cuts = (shape.resource_class, slice(1)), (nic, slice(1, None))
            shapes = tuple(Shape(name, shape.placements[cut], shape.handles[cut]) for name, cut in cuts)
            intake = tuple(Unit(each.resource_class, slots) for each in shapes for slots in each.placements)
            report = replace(report, shapes=shapes, intake=intake, nic_class=nic)
        return (report,)

    def _handle(self, slots: int) -> Handle | None:
        handle, region = super()._handle(slots), slots == self._units[0]
        return replace(handle, physical_network=None) if handle and region and self.selector.nic_class else handle

    def set_vfs(self, count: int, restoring: bool = False) -> None:
        try:
            super().set_vfs(count, restoring)
        except OSError as error:
            if error.errno == errno.EINVAL and count > 1:
                fix = "Mainline Linux makes one VF for each port; NIC VFs need Intel's OFS driver"
                raise Fault(f"The kernel refused {count} VFs on {self.card.address}. {fix}.") from None
            raise

    def reset_unit(self, slots: int) -> CleaningReport:
        report = super().reset_unit(slots)
        if slots != self._units[0]:  # a NIC VF: the card's memory belongs to the region's guest
            return report
        if clear_memory(self.machine, self.card):
            clears = "the VF's registers and the card's DRAM; not the bitstream or its on-chip RAM"
            return CleaningReport(f"{report.method} and dfl-emif memory clear", clears)
        return replace(report, clears="the VF's registers; not the card's DRAM, the bitstream or its on-chip RAM")

    def before_vfs(self) -> None:
        if self._part("port"):
            self._move_port(PORT_RELEASE)

    def _move_port(self, request: int) -> None:
        if not (engine := self._part("fme")):
            raise Fault(f"{self.card.address} shows no management engine. Load the dfl-fme driver.")
        self.machine.control(f"/dev/{engine.rpartition('/')[2]}", request, 0)

    def flash(self, file: Path, function_id: str) -> None:
        address = self.card.address
        if self.selector.nic_class and virtual_functions(self.machine, self.card):
            # Other guests' VFs must stay, so the port cannot return to the host, where fpgaconf would look for it.
            return self.tool("fpgaconf", "--force", "--skip-usrclk", address, str(file))
        try:
            self.set_vfs(0)
            if not self._part("port"):
                self._move_port(PORT_ASSIGN)
            self.tool("fpgaconf", address, str(file))
            if not (port := self._part("port")):
                raise Fault(f"After programming, {address} has no port. Check the kernel's log.")
            if (actual_id := read_attribute(self.machine, f"{port}/afu_id")) not in ("", function_id):
                raise Fault(f"After programming, {address} has function {actual_id}, not {function_id}.")
        finally:
            if not virtual_functions(self.machine, self.card):
                self.set_vfs(self.selector.vfs)
