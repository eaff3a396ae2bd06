"""An NVMe drive, whole or as VFs. It goes back to the host's driver to be erased."""

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from splice.agent.config import Selector
from splice.agent.drive_record import BlankCheck, DriveRecord
from splice.agent.drivers import nvme_contents, vfio
from splice.agent.drivers.nvme_baseline import read_configuration
from splice.agent.drivers.nvme_cleaning import DriveCleaning
from splice.agent.drivers.nvme_cli import Controller, attribute
from splice.agent.drivers.pci import PF, Pci
from splice.agent.drivers.reset import reset_functions
from splice.agent.machine import Deferred, Fault, Machine, boot_id, wait
from splice.agent.scan import Function
from splice.agent.state import Stain
from splice.protocol import DeployableReport, Task

_MAX_INLINE_READ_BYTES = 2**28  # a larger drive is read in `settle`, which does not block the agent's loop


class Nvme(Pci):
    rank = 1
    holds_data = True

    @classmethod
    def suits(cls, card: Function, selector: Selector) -> bool:
        return card.kind == "nvme" and super().suits(card, selector)

    @classmethod
    def serial(cls, machine: Machine, card: Function) -> str | None:
        return attribute(machine, card.address, "serial") or None

    @property
    def keeps_ready(self) -> bool:
        # A drive stays with the host until it has been erased, and in each boot until its serial has been read.
        known = self.note.erased and self.note.serial_boot == boot_id(self.machine) and not self._lacks_baseline
        return self.selector.keep_ready and bool(known or self.selector.vfs)

    @property
    def _lacks_baseline(self) -> bool:
        """Whether the drive is clean and its configuration was not recorded, as after an upgrade of the agent."""
        note = self.note
        is_clean = note.erased and note.fingerprint and not note.stains
        return bool(is_clean and not self.selector.vfs and PF not in self._record.baselines)

    def refusal(self) -> str | None:
        if self.selector.pf_class:
            return "Whoever has an NVMe drive whole can rearrange the namespaces of its VFs. Remove `pf_class`."
        return super().refusal()

    def ailment(self) -> str | None:
        if attribute(self.machine, self.card.address, "state") == "dead":
            return f"The kernel has given up on the NVMe controller {self.card.address}. Its log says why."
        return super().ailment()

    @property
    def _record(self) -> DriveRecord:
        self.note.drive = self.note.drive or DriveRecord()
        return self.note.drive

    @property
    def _live(self) -> bool:
        return attribute(self.machine, self.card.address, "state") == "live"

    def traits(self, *more: str) -> tuple[str, ...]:
        return super().traits(*more, *self._record.traits)

    def describe(self, tasks: Sequence[Task]) -> tuple[DeployableReport, ...]:
        if any(task.goal == "quarantine" for task in tasks):  # the next erase will be on the operator's confirmation
            self._record.blank_check = None
        is_blank = self._is_unexamined(tasks) and not self.refusal() and self._check_blank()
        confirm = None if is_blank else "The drive may hold data, and is erased before its first use."
        return tuple(replace(deployable, confirm=confirm) for deployable in super().describe(tasks))

    def _is_unexamined(self, tasks: Sequence[Task]) -> bool:
        """Return whether this is a new, readable drive on which no data has been found."""
        return not (tasks or self.note.erased or self.note.had_data or self.selector.vfs) and self._live

    def _check_blank(self) -> bool:
        """Return whether the drive is proved blank. Raise `Fault` while the proof is pending."""
        record = self._record
        try:
            controller = Controller(self.machine, self.card.address)
            write_count = controller.read_write_count()
            if nvme_contents.has_sign_of_data(controller):
                self._record_data()
            elif nvme_contents.reports_no_writes(controller):
                record.blank_check = BlankCheck(write_count, is_complete=True)
            elif not record.blank_check or record.blank_check.write_count != write_count:
                record.blank_check = BlankCheck(write_count, is_complete=False)
                if sum(namespace.size_bytes for namespace in controller.read_namespaces()) <= _MAX_INLINE_READ_BYTES:
                    self._read_whole_drive()
        except Fault, OSError:
            self._record_data()  # so that an unreadable drive delays only one scan
            raise
        if record.blank_check and not record.blank_check.is_complete:
            raise Fault(f"Every block of {self.card.address} is being read, to prove that it is blank.")
        return not self.note.had_data

    def _read_whole_drive(self) -> None:
        controller = Controller(self.machine, self.card.address)
        write_count = controller.read_write_count()
        try:
            is_blank = nvme_contents.is_every_block_blank(controller)
        except OSError:  # an unreadable block may hold data
            is_blank = False
        if is_blank:
            self._record.blank_check = BlankCheck(write_count, is_complete=True)
        else:
            self._record_data()

    def _record_data(self) -> None:
        self.note.had_data, self._record.blank_check = True, None

    def _is_read_pending(self, tasks: Sequence[Task]) -> bool:
        check = self._record.blank_check
        return bool(check and not check.is_complete and self._is_unexamined(tasks))

    def settled(self, tasks: Sequence[Task]) -> bool:
        is_baseline_pending = not tasks and self._lacks_baseline and self._live
        return not (is_baseline_pending or self._is_read_pending(tasks)) and super().settled(tasks)

    def settle(self, tasks: Sequence[Task]) -> None:
        if self._is_read_pending(tasks):
            self._read_whole_drive()
        if not tasks:
            self._detect_host_writes()
        super().settle(tasks)

    def prepare(self, task: Task) -> None:
        if not task.handle and self._detect_host_writes():
            raise Fault(f"{task.address} has been written to since it was erased.")
        self._record.blank_check = None
        super().prepare(task)

    def _detect_host_writes(self) -> bool:
        """A free drive is the host's after each boot. If it was written to, it waits for `splice device clean`."""
        note, record = self.note, self._record
        if not (note.fingerprint and self._live) or self.selector.vfs:
            return False
        controller = Controller(self.machine, self.card.address)
        record.traits = controller.identity.list_traits()
        has_new_writes = record.write_count is not None and controller.read_write_count() > record.write_count
        is_changed = has_new_writes or nvme_contents.compute_fingerprint(controller) != note.fingerprint
        if note.erased and not (has_new_writes or note.stains) and controller.list_attached_ids():
            # No tenant has had the drive since its erase, so new firmware or namespaces are the operator's.
            record.baselines[PF] = read_configuration(controller, controller)
        if is_changed:
            note.stains |= {Stain(self.card.address, self._class, PF)}
            note.erased, note.had_data = False, True
        return is_changed

    def _take(self, slots: int) -> None:
        if not slots & PF and not self._obstacle(slots):
            self._bring_online(slots)
        super()._take(slots)

    def _bring_online(self, slots: int) -> None:
        primary = Controller(self.machine, self.card.address)
        secondary = primary.get_secondary_controller(slots.bit_length() - 2)
        if not secondary.is_online:
            primary.assign_resources(secondary.controller_id, self.selector.vfs)
            reset_functions(self.machine, self.functions(slots))
            primary.set_online(secondary.controller_id)

    def clean(self, task: Task) -> None:
        machine, note, record = self.machine, self.note, self._record
        is_whole_drive = bool(task.slots & PF)
        is_identified = bool(task.serial or note.serial)  # the serial cannot be read while VFIO has the drive
        self._clear_way(task.slots)
        if not is_whole_drive:
            self._bring_online(task.slots)
        controller = self._bind_to_host(self.parts(task)[0])
        primary = controller if is_whole_drive else Controller(machine, self.card.address)
        serial = self.serial(machine, self.card)
        if task.serial not in (None, serial):
            raise Fault(f"{self.card.address} is now the drive {serial}, not {task.serial}. Nothing was erased.")
        if serial and not is_identified:
            raise Deferred(f"Its serial {serial} is reported first, in case another host has a holder for it.")
        self._consume_blank_check(primary)
        # Changing between whole and VFs needs other namespaces, so the other mode's baselines are obsolete.
        for slots in [slots for slots in list(record.baselines) if bool(slots & PF) != is_whole_drive]:
            record.baselines.pop(slots, None)
        note.last_cleaning = None
        require_unused = partial(self.usage.require_free, controller.address)
        report = DriveCleaning(task, primary, controller, record, note.save, require_unused).run()
        if warning := primary.read_critical_warning():
            raise Fault(warning)
        note.erased, record.traits = True, primary.identity.list_traits()
        note.fingerprint = nvme_contents.compute_fingerprint(controller) if is_whole_drive else None
        record.write_count = primary.read_write_count()
        if serial == note.serial:
            note.serial_boot = boot_id(machine)
        super().clean(task)
        note.last_cleaning = report

    def _bind_to_host(self, address: str) -> Controller:
        machine, timeout = self.machine, self.selector.clean_timeout
        if not machine.exists("/sys/bus/pci/drivers/nvme"):
            machine.run("modprobe", "nvme")
        vfio.move(machine, address, "nvme")
        if not wait(machine, lambda: not self.usage.afresh().erasing(address), timeout):
            raise Fault(f"An earlier erase of {address} is still running.")
        return Controller(machine, address, timeout)

    def _consume_blank_check(self, primary: Controller) -> None:
        """Refuse an erase that the server requested on the strength of a proof which a later write has voided."""
        check, self._record.blank_check = self._record.blank_check, None
        if check and check.is_complete and primary.read_write_count() != check.write_count:
            self.note.had_data = self.note.strayed = True
            raise Fault(
                f"{primary.address} was written to after it was found blank. Run `splice device clean` to erase it."
            )
