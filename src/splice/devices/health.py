"""Whether a device works. This is independent of whether it is allocated, disabled or on a drained host."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

from splice.devices.lifecycle import UnitState
from splice.devices.records import Deployable, Device, Host, Unit
from splice.devices.state import State
from splice.protocol import RECONFIGURING, FailedDevice
from splice.store.table import Table

Cause = Literal["missing", "problem", "bound_unit"]
type RecordGetter = Callable[[Table[Any], str], Any]


class Failure(NamedTuple):
    cause: Cause
    reason: str  # never the detail of a unit, which may name another project's guest


_MISSING = Failure("missing", "its host no longer reports it")
_MISSING_DEPLOYABLE = Failure("bound_unit", "its host no longer reports the deployable of a bound unit")
_UNRESTORED_UNIT = Failure("bound_unit", "its host could not restore a bound unit")


def get_failure(state: State, device: Device) -> Failure | None:
    """Return why `device` does not work, or None if it is healthy."""
    return _compute_failure(state, device, Table.__getitem__)


def get_host_failure(host: Host) -> str | None:
    """Return why `host` does not work although its agent is alive. This is independent of its state."""
    return host.ailing


def list_failed_devices(state: State, arq_uuids: Iterable[str]) -> tuple[FailedDevice, ...]:
    """Return the devices whose failure affects the ARQs `arq_uuids`, in terms that their owner may read."""
    failed_devices: dict[str, FailedDevice] = {}
    for unit in (unit for uuid in arq_uuids for unit in state.units_of(uuid)):
        deployable = state.deployables[unit.deployable]
        device = state.devices[deployable.device]
        # Another consumer's failed unit on a shared device does not affect this one.
        if failure := _get_reported_failure(device) or _get_unit_failure(unit, deployable):
            reason = f"{failure.reason}: {unit.detail}" if failure is _UNRESTORED_UNIT else failure.reason
            failed_devices.setdefault(device.uuid, FailedDevice(state.name_of(device), reason))
    return tuple(failed_devices.values())


def watch_failures(state: State, on_change: Callable[[Device, Failure | None, Failure | None], None]) -> None:
    """Call `on_change(device, old, new)` inside each operation that changes the cause of a device's failure."""

    def compare_health(device: Device) -> None:
        old_device = state.devices.before(device.uuid)
        old = _compute_failure(state, old_device, Table.before) if old_device else None
        new = get_failure(state, device)
        if (old and old.cause) != (new and new.cause):
            on_change(device, old, new)

    def compare_parent_devices(deployable_uuids: Iterable[str]) -> None:
        for uuid in {each.device for each in map(state.deployables.get, deployable_uuids) if each}:
            if (device := state.devices[uuid]) is state.devices.before(uuid):  # otherwise `check_devices` does it
                compare_health(device)

    def check_devices(changes: list[tuple[Device | None, Device | None]]) -> None:
        for _, new in changes:
            if new:
                compare_health(new)

    def check_deployables(changes: list[tuple[Deployable | None, Deployable | None]]) -> None:
        compare_parent_devices(new.uuid for old, new in changes if old and new and old.missing != new.missing)

    def check_units(changes: list[tuple[Unit | None, Unit | None]]) -> None:
        if uuids := [unit.deployable for change in changes for unit in change if unit and has_failed(unit)]:
            compare_parent_devices(uuids)

    def has_failed(unit: Unit) -> bool:
        deployable = state.deployables.get(unit.deployable)
        return bool(deployable and _get_unit_failure(unit, deployable))

    state.devices.rules.append(check_devices)
    state.deployables.rules.append(check_deployables)
    state.units.rules.append(check_units)


def _compute_failure(state: State, device: Device, get_record: RecordGetter) -> Failure | None:
    if failure := _get_reported_failure(device):
        return failure
    for deployable in state.deployables_of(device.uuid):
        for unit in state.units_on(deployable.uuid):
            records = get_record(state.units, unit.uuid), get_record(state.deployables, deployable.uuid)
            if all(records) and (failure := _get_unit_failure(*records)):
                return failure
    return None


def _get_reported_failure(device: Device) -> Failure | None:
    if device.missing:
        # An imported device is also missing while the card that its host reports cannot be matched with it.
        return Failure("missing", device.report.problem) if device.imported and device.report.problem else _MISSING
    if (problem := device.report.problem) and problem != RECONFIGURING and not device.report.is_refused:
        return Failure("problem", problem)
    return None


def _get_unit_failure(unit: Unit, deployable: Deployable) -> Failure | None:
    """A bound unit has a `detail` only while its agent reports that preparing it again fails."""
    if unit.state is not UnitState.BOUND:
        return None
    return _UNRESTORED_UNIT if unit.detail else _MISSING_DEPLOYABLE if deployable.missing else None
