"""One cleaning of a whole NVMe drive or of one VF: check, compare with the baseline, restore and erase."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from splice.agent.drive_record import DriveConfiguration, DriveRecord, ReportedChange
from splice.agent.drivers import nvme_baseline, nvme_erase
from splice.agent.drivers.nvme_cli import Controller
from splice.agent.machine import Fault
from splice.protocol import CleaningReport, Task


@dataclass
class DriveCleaning:
    """Every step can be repeated after a crash, because the baseline is stored before the drive is changed."""

    task: Task
    primary: Controller
    controller: Controller  # `primary` for a whole drive, or else the VF's
    record: DriveRecord
    save_record: Callable[[], None]
    require_unused: Callable[[], None]  # raises if the host uses one of the disks

    @property
    def _is_whole_drive(self) -> bool:
        return self.controller is self.primary

    def run(self) -> CleaningReport:
        controller = self.controller
        method = nvme_erase.choose_method(controller, is_whole_drive=self._is_whole_drive)
        self._require_exclusive_namespaces()
        controller.wait_for_scan()
        self.require_unused()  # udev may just have assembled a volume that the guest left
        nvme_erase.finish_earlier_sanitize(controller, method)
        baseline = self._load_baseline(method)
        self._restore_in_place(baseline)
        if self._is_whole_drive and controller.identity.has_namespace_management:
            self._erase_and_recreate(baseline, method)
        else:
            if controller.read_namespaces() != baseline.namespaces:
                self._require_layout_acceptance(baseline)
            self._erase_namespaces(method)
        self._store_baseline(replace(baseline, namespaces=controller.read_namespaces()))
        self.record.reported_changes.pop(self.task.slots, None)
        return nvme_erase.describe_method(method, is_whole_drive=self._is_whole_drive)

    def _require_exclusive_namespaces(self) -> None:
        """Refuse to erase a namespace that another VF, or a second host on a dual-port drive, may be using."""
        primary, controller = self.primary, self.controller
        is_restorable = self._is_whole_drive and self.task.slots in self.record.baselines
        for nsid in primary.list_allocated_ids() if self._is_whole_drive else controller.list_attached_ids():
            other_ids = primary.list_controller_ids(nsid) - {controller.identity.controller_id}
            if other_ids and is_restorable and primary.identity.has_virtualization:  # the tenant made VFs of its own
                other_ids -= {secondary.controller_id for secondary in primary.list_secondary_controllers()}
            if other_ids:
                raise Fault(
                    f"Namespace {nsid} of {primary.address} is attached to controller {min(other_ids)}, "
                    f"so it is not {controller.address}'s alone. Detach it with nvme-cli."
                )

    def _load_baseline(self, method: nvme_erase.EraseMethod) -> DriveConfiguration:
        """Return the configuration to restore. A unit that has none is recorded as it is."""
        current = nvme_baseline.read_configuration(self.primary, self.controller)
        baseline = self.record.baselines.get(self.task.slots)
        if baseline and (changes := "; ".join(nvme_baseline.describe_drive_changes(baseline, current))):
            self._require_acceptance(changes)
            is_same_capacity = current.capacity_bytes == baseline.capacity_bytes
            baseline = replace(baseline, firmware=current.firmware) if is_same_capacity else None
        if not baseline:
            self._require_namespace()
            detached_ids = set(self.primary.list_allocated_ids()) - {namespace.nsid for namespace in current.namespaces}
            if self._is_whole_drive and detached_ids and not method.sanitize_action:
                raise Fault(
                    f"Namespace {min(detached_ids)} of {self.primary.address} is detached. Attach it, or delete it."
                )
            self.controller.wait_for_disks()  # a format that the kernel cannot use must not become the baseline
            baseline = current
        self._store_baseline(baseline)
        return baseline

    def _store_baseline(self, baseline: DriveConfiguration) -> None:
        self.record.baselines[self.task.slots] = baseline
        self.save_record()

    def _require_namespace(self) -> None:
        if not self.controller.list_attached_ids():
            controller_id = self.controller.identity.controller_id
            raise Fault(
                f"{self.controller.address} has no namespace. Attach one to controller {controller_id} with nvme-cli."
            )

    def _require_acceptance(self, description: str) -> None:
        """Fail, unless the operator has requested this cleaning after an earlier one failed with `description`."""
        task, reported = self.task, self.record.reported_changes.get(self.task.slots)
        is_retry = reported and reported.unit == task.unit and reported.attempt < task.attempt
        if reported and is_retry and reported.description == description:
            return
        self.record.reported_changes[task.slots] = ReportedChange(task.unit, task.attempt, description)
        self.save_record()
        raise Fault(
            f"{self.controller.address} has changed since it was last cleaned: {description}. It may still hold data. "
            "`splice device clean` accepts this change and erases the drive, so first undo it if it is not yours."
        )

    def _require_layout_acceptance(self, baseline: DriveConfiguration) -> None:
        old, new = map(nvme_baseline.describe_namespaces, (baseline.namespaces, self.controller.read_namespaces()))
        self._require_acceptance(f"its namespaces are {new}, not {old}")

    def _restore_in_place(self, baseline: DriveConfiguration) -> None:
        """Undo what needs no new namespace: attachments, write protection and formats."""
        controller, identity = self.controller, self.controller.identity
        if self._is_whole_drive:
            nvme_baseline.attach_all_namespaces(controller)
        for nsid in controller.list_attached_ids():
            controller.clear_write_protection(nsid)
        if identity.has_format and (self._is_whole_drive or not identity.format_affects_all_namespaces):
            nvme_baseline.restore_formats(controller, baseline.namespaces)
        controller.rescan_namespaces()

    def _erase_and_recreate(self, baseline: DriveConfiguration, method: nvme_erase.EraseMethod) -> None:
        """A sanitize covers the whole capacity. Other methods reach only the blocks that some namespace has."""
        controller = self.controller
        if method.sanitize_action:
            self._restore_layout(baseline)
        elif controller.read_identity().unallocated_bytes or not self._has_layout(baseline):
            nvme_baseline.allocate_whole_capacity(controller)
        self._erase_namespaces(method)
        self._restore_layout(baseline)

    def _has_layout(self, baseline: DriveConfiguration) -> bool:
        return nvme_baseline.is_same_layout(self.controller.read_namespaces(), baseline.namespaces)

    def _restore_layout(self, baseline: DriveConfiguration) -> None:
        if self._has_layout(baseline):
            return
        nvme_baseline.replace_namespaces(self.controller, baseline.namespaces)
        if not self._has_layout(baseline):
            self._require_layout_acceptance(baseline)
        self.controller.wait_for_disks()

    def _erase_namespaces(self, method: nvme_erase.EraseMethod) -> None:
        self._require_namespace()
        self.controller.wait_for_disks()
        self.require_unused()
        nvme_erase.erase_and_verify(self.controller, method)
