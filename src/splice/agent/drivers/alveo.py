"""Xilinx Alveo cards under XRT. The management function stays with the host, and the guest gets the user function."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from splice.agent.config import Selector
from splice.agent.drivers.fpga import Fpga
from splice.agent.drivers.reset import get_bus_id, is_responding
from splice.agent.machine import Fault, read_attribute, text
from splice.agent.naming import custom
from splice.agent.scan import PCI, Function
from splice.model.bitstream import plain
from splice.protocol import CleaningReport, DeployableReport, Task

_DUAL_FPGA_IDS = ("503c", "513c")  # the U30, whose two FPGAs share a power-on reset line


class Alveo(Fpga):
    @classmethod
    def suits(cls, card: Function, selector: Selector) -> bool:
        return card.manages_alveo and super().suits(card, selector)

    @property
    def _units(self) -> list[int]:
        return [2]

    def _addresses(self, slots: int) -> tuple[str, ...]:
        return (user,) if self.machine.exists(f"{PCI}/{(user := f'{self.card.slot}.1')}") else ()

    @property
    def _shell(self) -> str:
        roms = [f"/{name}" for name in self.machine.names(self.card.path) if name.startswith("rom.")]
        return next(filter(None, (text(self.machine, f"{self.card.path}{each}/VBNV") for each in ("", *roms))), "")

    def interfaces(self) -> tuple[str, ...]:
        """Only a shell that has no interface id goes by its name."""
        return tuple(map(plain, (text(self.machine, f"{self.card.path}/interface_uuids") or self._shell).split()))

    def traits(self, *more: str) -> tuple[str, ...]:
        return super().traits(*more, *[custom("FPGA_SHELL", shell := self._shell)] * bool(shell))

    def refusal(self) -> str | None:
        address, whole = self.card.address, 'To give a guest the whole card, use `driver = "pci"`.'
        if not self.machine.exists(f"{self.card.path}/mgmt_pf"):
            return f"{address} needs XRT's xclmgmt driver. {whole}"
        if not self._addresses(2):
            return f"{address} has no user function. Flash a shell with `xbmgmt program --base`."
        if self.bus.mates(self.card):
            return f"{address} shares its IOMMU group, so it cannot stay with the host. {whole}"
        # Reading `data_retention` fails on a shell that does not support it.
        if self._read_subdevice(self.card, "icap", "data_retention") not in ("", "0"):
            return (
                f"{address} has DDR retention enabled, which keeps one guest's data for the next. "
                f"Run `xbmgmt configure --device {address} --retention disable`."
            )
        for peer in self.reset_peers:
            if refusal := self.usage.refusal(self.bus.functions[peer]):
                return f"Cleaning {address} would also reset {peer}. {refusal}"
        return super().refusal()

    def _read_subdevice(self, manager: Function, kind: str, attribute: str) -> str:
        """An attribute of one of xclmgmt's subdevices, whose directories have names such as xmc.m.18874368."""
        names = [name for name in self.machine.names(manager.path) if name.startswith(f"{kind}.")]
        return text(self.machine, f"{manager.path}/{names[0]}/{attribute}") if names else ""

    def _is_on_same_board(self, manager: Function) -> bool:
        """XRT pairs FPGAs by the board's serial. If one is unknown, any U30 may be the other half of this one."""
        if manager.product_id != self.card.product_id:
            return False
        serials = {self._read_subdevice(function, "xmc", "serial_num") for function in (self.card, manager)}
        return self.card.product_id in _DUAL_FPGA_IDS if "" in serials else len(serials) == 1

    @cached_property
    def _reset_peers(self) -> tuple[str, ...]:
        others = [function for function in self.bus.functions.values() if function.slot != self.card.slot]
        managers = [function for function in others if function.manages_alveo and self._is_on_same_board(function)]
        bus_ids = set(map(get_bus_id, (self.card, *managers)))
        return tuple(function.address for function in others if get_bus_id(function) in bus_ids)

    @property
    def reset_peers(self) -> tuple[str, ...]:
        """`xbmgmt reset` resets the whole bus, and the board's second FPGA, whoever uses them."""
        return self._reset_peers if self.selector.reset else ()

    def describe(self, tasks: Sequence[Task]) -> tuple[DeployableReport, ...]:
        (report,) = super().describe(tasks)
        if self.reset_peers:  # with a handle, the server would bind the unit without waiting for a peer's reset to end
            report = replace(report, shapes=tuple(replace(shape, handles=()) for shape in report.shapes))
        return (report,)

    def ailment(self) -> str | None:
        if read_attribute(self.machine, f"{self.card.path}/ready") not in ("1", "0x1"):
            return f"XRT says that {self.card.address} is not ready. See `xbmgmt examine`."
        return super().ailment()

    def _xbmgmt(self, verb: str, *options: str) -> None:
        path = f"{os.environ.get('PATH', os.defpath)}:/opt/xilinx/xrt/bin"
        self.tool("xbmgmt", verb, "--device", self.card.address, *options, env={"PATH": path})

    def flash(self, file: Path, function_id: str) -> None:
        self._xbmgmt("program", "--user", str(file))

    def clean(self, task: Task) -> None:
        self.forget()  # XRT lets the user function load another xclbin
        super().clean(task)

    def reset_unit(self, slots: int) -> CleaningReport:
        guests = self.usage.afresh().guests
        for peer in self.reset_peers:
            if guest := guests.holder((peer,)):
                raise Fault(f"Resetting {self.card.address} would also reset {peer}, which {guest} holds.")
        self._xbmgmt("reset", "--force")
        if not is_responding(self.machine, user_function := f"{self.card.slot}.1"):
            raise Fault(f"{user_function} did not respond after `xbmgmt reset`. Power-cycle the host.")
        clears = "the xclbin and the shell's registers; XRT does not document that it clears DDR or HBM"
        return CleaningReport("hot reset by xbmgmt", clears)
