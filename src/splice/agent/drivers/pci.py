"""A PCI card of any vendor: whole, with its companion functions, or as SR-IOV virtual functions.

Slot 0 is the physical function and slot N + 1 is VF N. A card that is offered both ways takes every slot when whole.
"""

from collections.abc import Sequence
from functools import cached_property

from splice.agent import naming
from splice.agent.companions import find_assignment_error, list_companions
from splice.agent.config import Selector
from splice.agent.drivers import Driver, vfio
from splice.agent.drivers.reset import reset_functions
from splice.agent.machine import Fault, number
from splice.agent.scan import ADDRESS, MDEV_PARENTS, Function, read_function, virtual_functions
from splice.protocol import CleaningReport, DeployableReport, Handle, Obstacle, Shape, Task, Unit

PF = 1


class Pci(Driver):
    has_nic_vfs = False  # whether it reads `nic_class`

    @classmethod
    def suits(cls, card: Function, selector: Selector) -> bool:
        return not (selector.mdev_types or selector.vgpu) and bool(ADDRESS.fullmatch(card.address))

    # Looking.

    @property
    def keeps_ready(self) -> bool:
        return self.selector.keep_ready

    def refusal(self) -> str | None:
        card, wanted = self.card, self.selector.vfs
        if wanted and wanted > (total := number(self.machine, f"{card.path}/sriov_totalvfs") or 0):
            return f"{card.address} has at most {total} VFs, not {wanted}. Lower `vfs`, or enable SR-IOV in firmware."
        if self.selector.pf_class and self.selector.pf_class == self._class:
            return f"`pf_class` must differ from the class of the VFs, {self._class}."
        if self.selector.nic_class and not self.has_nic_vfs:
            return "`nic_class` is for the dfl driver, on an FPGA that is also a NIC. Others take `resource_class`."
        whole = not wanted or self.selector.pf_class
        group = self._whole_card if whole else [card]
        return next(filter(None, map(self._needed, group)), None) or self._unassignable(card, bool(whole))

    def _needed(self, function: Function) -> str | None:
        types = f"{MDEV_PARENTS}/{function.address}/mdev_supported_types"
        if any(self.machine.names(f"{types}/{name}/devices") for name in self.machine.names(types)):
            return f"{function.address} has mediated devices. Remove them, or select it with `mdev_types`."
        if refusal := self.usage.refusal(function):
            if function.kind == "nic" and self.usage.is_uplink(function):
                self.note.uplinks |= {function.address}
            return refusal
        # Its address may be gone only for a moment, while a lease runs out or the network restarts.
        if function.address in self.note.uplinks and not self.selector.take_over:
            return f"The host has used {function.address} for its network. If that is over, set `take_over = true`."
        return None

    def _unassignable(self, function: Function, whole: bool = True) -> str | None:
        return find_assignment_error(self.machine, self.bus, self.usage, function, self.selected, whole)

    @cached_property
    def _whole_card(self) -> list[Function]:
        """The functions that go to a guest with the whole card, its own first."""
        return [self.card, *list_companions(self.bus, self.card, self.selected)]

    @property
    def _class(self) -> str:
        return self.selector.resource_class or naming.default_class(self.card)

    @property
    def _units(self) -> list[int]:
        return [2 << index for index in range(self.selector.vfs)] or [PF]

    def functions(self, slots: int) -> list[Function]:
        """The functions of a unit as they are now, its own first. A VF that is not enabled has none."""
        if slots & PF:
            return [read_function(self.machine, f.address) for f in self._whole_card]
        return [read_function(self.machine, address) for address in self._addresses(slots)]

    def _addresses(self, slots: int) -> tuple[str, ...]:
        if slots & PF:
            return tuple(function.address for function in self._whole_card)
        address = self.machine.link(f"{self.card.path}/virtfn{slots.bit_length() - 2}").rpartition("/")[2]
        return (address,) if address else ()

    def parts(self, task: Task) -> tuple[str, ...]:
        own = self._addresses(task.slots)
        if task.slots & PF:
            return (*own, *virtual_functions(self.machine, self.card))
        return own or ((task.handle.address,) if task.handle and task.handle.address else ())

    def handle(self, task: Task) -> Handle | None:
        return self._handle(task.slots)

    def _handle(self, slots: int) -> Handle | None:
        addresses = self._addresses(slots)
        if not addresses or not all(vfio.is_bound(self.machine, address) for address in addresses):
            return None
        # In managed mode, libvirt before 10.0 would move a function from its variant driver to vfio-pci.
        plain = all(vfio.driver_of(self.machine, address) == "vfio-pci" for address in addresses)
        physnet = self.selector.physnet
        return Handle("PCI", addresses[0], companions=addresses[1:], managed=plain, physical_network=physnet)

    def _obstacle(self, slots: int) -> str | None:
        """Why a unit cannot be offered, although nothing is wrong with its card."""
        if slots & PF:
            return self._vf_user()
        if not (addresses := self._addresses(slots)):
            return "The VF is not enabled. The number of VFs changes only while none is in use."
        function = self.bus.functions.get(addresses[0]) or read_function(self.machine, addresses[0])
        return self._needed(function) or self._unassignable(function)

    def describe(self, tasks: Sequence[Task]) -> tuple[DeployableReport, ...]:
        selector, units = self.selector, self._units
        handles = tuple(map(self._handle, units)) if self.keeps_ready else ()
        shapes = [Shape(self._class, tuple(units), handles)]
        if selector.pf_class:
            shapes.append(Shape(selector.pf_class, (PF + sum(units),)))
        role = ["CUSTOM_VF" if selector.vfs else "CUSTOM_PF"] if self.kind == "nic" and not selector.pf_class else []
        obstacles = tuple(Obstacle(slots, why) for slots in self._free(tasks) if (why := self._obstacle(slots)))
        intake = tuple(Unit(self._class, slots) for slots in units)  # nobody knows who had a new card last
        return (DeployableReport(self.card.address, tuple(shapes), self.traits(*role), obstacles, intake),)

    def _free(self, tasks: Sequence[Task]) -> list[int]:
        return [slots for slots in self._units if not any(task.slots & slots for task in tasks)]

    def _restless(self, tasks: Sequence[Task]) -> list[int]:
        """Free units that are not at rest, and that nobody else is using."""
        at_rest = vfio.is_bound if self.keeps_ready else vfio.is_with_host
        return [
            slots
            for slots in self._free(tasks)
            if not all(at_rest(self.machine, address) for address in self._addresses(slots))
            and not self._obstacle(slots)
            and not self.usage.guests.holder(self._addresses(slots))
        ]

    def _may_renumber(self, tasks: Sequence[Task]) -> bool:
        """Whether the number of VFs is wrong, and can be put right without taking anything from anyone."""
        enabled = virtual_functions(self.machine, self.card)
        if self.numbered(len(enabled)) or any(task.slots & PF for task in tasks):
            return False
        if self.usage.guests.holder((self.card.address,)):
            return False
        if enabled and tasks:  # only after a boot, at which something else set the VFs up, and before any guest starts
            restoring = any(task.goal == "prepare" and task.handle and not self.handle(task) for task in tasks)
            return restoring and not self._vf_user(stopped=False)
        return not (enabled and self._vf_user())

    def numbered(self, enabled: int) -> bool:
        return enabled == self.selector.vfs

    def _vf_user(self, stopped: bool = True) -> str | None:
        guests = self.usage.guests
        for address in virtual_functions(self.machine, self.card):
            if guest := (guests.holder if stopped else guests.running)((address,)):
                return f"{guest} holds the VF {address}."
            if need := self._needed(read_function(self.machine, address)):
                return need
        return None

    def settled(self, tasks: Sequence[Task]) -> bool:
        return not self._may_renumber(tasks) and not self._restless(tasks)

    # Changing.

    def settle(self, tasks: Sequence[Task]) -> None:
        if self._may_renumber(tasks):
            self.set_vfs(self.selector.vfs, restoring=bool(tasks))
        for slots in self._restless(tasks):
            self._rest(slots)

    def set_vfs(self, count: int, restoring: bool = False) -> None:
        machine, card = self.machine, self.card
        if virtual_functions(machine, card):
            if user := self._vf_user(stopped=not restoring):
                raise Fault(f"The VFs of {card.address} cannot be removed. {user}")
            machine.write(f"{card.path}/sriov_numvfs", "0")
        if count:
            for address in self._addresses(PF) if self.selector.pf_class else (card.address,):
                vfio.release(machine, address)
            if not vfio.driver_of(machine, card.address):
                vfio.move(machine, card.address)
            if not vfio.driver_of(machine, card.address):
                raise Fault(f"{card.address} needs its host driver to make VFs. Load that driver.")
            self.before_vfs()
            machine.write(f"{card.path}/sriov_drivers_autoprobe", "0")
            machine.write(f"{card.path}/sriov_numvfs", str(count))
            if not self.numbered(enabled := len(virtual_functions(machine, card))):
                raise Fault(f"The driver of {card.address} enabled {enabled} VFs, not {count}. Set `vfs = {enabled}`.")

    def before_vfs(self) -> None:
        """Set up a physical function that has its host driver and no VFs."""

    def prepare(self, task: Task) -> None:
        self._take(task.slots)

    def _clear_way(self, slots: int) -> None:
        if obstacle := self._obstacle(slots):
            raise Fault(obstacle)
        if slots & PF:
            self.set_vfs(0)  # vfio-pci refuses a PF that has any

    def _take(self, slots: int) -> None:
        self._clear_way(slots)
        for address in self._addresses(slots):
            vfio.bind(self.machine, address)

    def clean(self, task: Task) -> None:
        self._take(task.slots)
        self.note.last_cleaning = self.reset_unit(task.slots) if self.selector.reset else None

    def reset_unit(self, slots: int) -> CleaningReport:
        """Reset a unit that VFIO has, and clear as much of its memory as the hardware can."""
        return reset_functions(self.machine, self.functions(slots))

    def rest(self, task: Task) -> None:
        if task.slots & PF and self.selector.vfs:
            self.set_vfs(self.selector.vfs)
            self.settle(())
        else:
            self._rest(task.slots)

    def _rest(self, slots: int) -> None:
        if self.keeps_ready:
            self._take(slots)
        else:
            for address in self._addresses(slots):
                vfio.release(self.machine, address)
