"""Durable operations: steps that hosts carry out one at a time, and what is released when they end."""

from collections.abc import Iterable

from msgspec.structs import replace

from splice.devices import erasure, hosts, rollback
from splice.devices.lifecycle import ArqState
from splice.devices.state import new_uuid
from splice.hosting import NO_DOMAIN, GuestReport, GuestStatus, GuestTask, Order
from splice.instances import exclusivity, hypervisors, lost_domains, seats
from splice.instances.records import Instance, Operation, Seat, Step
from splice.instances.state import GuestState
from splice.model.errors import Conflict

_NEED_DEVICES = ("adopt", "define", "start", "plug")
_UNCONFIRMED = ("resize", "move")
_MAX_OVERRIDES = 64


def begin(tx: GuestState, instance: Instance, kind: str, steps: Iterable[Step], xml: str | None = None) -> Instance:
    lost_domains.check_single_copy(tx, instance, kind)
    operation = Operation(new_uuid(), kind, tuple(steps), xml=xml)
    if kind in _UNCONFIRMED:
        instance = replace(instance, overrides=())
    if instance.stranded and (shift := instance.shift):
        first = () if instance.unconfirmed else (Step("define"),)
        operation = replace(shift, uuid=operation.uuid, kind=kind, steps=first + operation.steps, done=0, error=None)
    return _go_on(tx, replace(instance, failure=None, batch=instance.batch if kind == "create" else None), operation)


def pending(instance: Instance) -> tuple[Step, Seat] | None:
    """The step that is due, and the seat on whose host."""
    if not (operation := instance.operation):
        return None
    step = operation.steps[operation.done]
    seat = instance.new if step.new else instance.seat
    assert seat
    return step, seat


def tasks(state: GuestState, host: str) -> tuple[GuestTask, ...]:
    found = []
    for instance in sorted(state.instances_on(host), key=lambda each: each.uuid):
        seat, order = instance.home, None
        if (due := pending(instance)) and (operation := instance.operation):
            step, seat = due
            if _needs_devices(step) and not operation.error and unready(state, seat):
                continue
            xml = instance.original if step.verb == "give_back" else operation.xml
            barred = sorted(seats.managed_parts(state, state.hosts[host])) if step.verb in ("survey", "start") else ()
            orphan = lost_domains.find_orphaned_mark(state, host, instance.name) if step.verb == "survey" else None
            reset = _resets_firmware(operation, step) and not exclusivity.shares_nvram(state, instance)
            order = Order(_serial(operation), step.verb, xml, operation.autostart, tuple(barred), orphan, reset)
        if seat and seat.host == host:
            found.append(
                GuestTask(
                    instance.uuid, instance.name, instance.domain or instance.uuid, seats.layout(state, seat), order
                )
            )
    return tuple(found)


def unready(state: GuestState, seat: Seat) -> list[str]:
    return [uuid for uuid in seat.arqs if state.arqs[uuid].state is not ArqState.BOUND]


def take_report(tx: GuestState, host: str, report: GuestReport) -> None:
    """A host speaks only of the guests that it has, and answers only the step that is due."""
    rollback.check_version(tx, report.epoch)
    hosts.keep_order(tx, host, "guests", report.sent)
    hypervisors.take_report(tx, host, report.compute)
    for status in report.statuses:
        if (instance := tx.instances.get(status.uuid)) is None:
            continue
        seen = replace(instance, running=status.running, drift=status.drift, foreign=status.foreign)
        seen = replace(seen, paused=status.paused, resources=exclusivity.get_reported_resources(tx, instance, status))
        if (due := pending(instance)) and instance.operation:
            if due[1].host == host and status.serial == _serial(instance.operation):
                _answered(tx, instance if due[0].verb == "expect" else seen, instance.operation, status)
        elif instance.home and instance.home.host == host and not status.serial:
            tx.instances.put(seen)


def needs_tending(state: GuestState) -> bool:
    return any(_lost_device(state, instance) for instance in state.busy(True))


def tend(tx: GuestState) -> None:
    """Fail the operations whose devices could not be prepared."""
    for instance in tx.busy(True):
        if (reason := _lost_device(tx, instance)) and instance.operation:
            _fail(tx, instance, instance.operation, reason, started=False)


def settle(tx: GuestState, instance: Instance, keep_new: bool) -> Instance:
    """End a change on one of its two seats, and release the other."""
    kept, dropped = (instance.new, instance.seat) if keep_new else (instance.seat, instance.new)
    seats.give_up(tx, dropped, but=kept)
    kept = kept and seats.adopt(tx, instance, kept)
    shift = instance.shift if instance.stranded else None
    instance = tx.instances.put(replace(instance, seat=kept, new=None, unconfirmed=False, confirm_at=None, shift=shift))
    if dropped:
        hypervisors.recount_after_release(tx, dropped)
    return instance


def discard(tx: GuestState, instance: Instance) -> None:
    for seat in instance.seats:
        seats.give_up(tx, seat, but=None)
    tx.instances.drop(instance)
    for seat in instance.seats:
        hypervisors.recount_after_release(tx, seat)


def _resets_firmware(operation: Operation, step: Step) -> bool:
    """UEFI variables end with their instance, and a new instance must not find another's. A move keeps its own."""
    if step.verb == "define":
        return operation.kind == "create" and not operation.error
    return operation.kind == "delete"


def _needs_devices(step: Step) -> bool:
    return step.waits_for_devices and step.verb in _NEED_DEVICES


def _serial(operation: Operation) -> str:
    return f"{operation.uuid}/{operation.done}"


def _lost_device(state: GuestState, instance: Instance) -> str | None:
    due = pending(instance)
    if not due or not _needs_devices(due[0]) or (instance.operation and instance.operation.error):
        return None
    failures = (state.arqs[uuid].failure for uuid in due[1].arqs)
    return next((f"a device is not to be had, because {failure}" for failure in failures if failure), None)


def _answered(tx: GuestState, instance: Instance, operation: Operation, status: GuestStatus) -> None:
    verb = operation.steps[operation.done].verb
    error = status.error and status.error[:2000]
    if error and status.drift == NO_DOMAIN and instance.seat and not instance.new:  # the agent advises a delete
        error += erasure.format_erase_warning(tx, instance.seat.arqs, "A delete")
    if operation.kind == "create" and verb != "start" and not (error or operation.error):
        error = exclusivity.find_creation_error(tx, instance)  # only its host knows which paths are shared
    if error:
        _fail(tx, instance, operation, error, started=True)
        return
    overrides = dict.fromkeys([*instance.overrides, *(text[:500] for text in status.overrides)])
    instance = replace(instance, overrides=tuple(overrides)[-_MAX_OVERRIDES:])
    if verb == "survey":
        instance = replace(instance, original=status.xml, domain=status.domain)
    elif verb == "define":
        instance = replace(instance, stranded=False)
    elif verb in ("inspect", "export"):
        operation = replace(operation, was_running=status.running, xml=status.xml, autostart=status.autostart)
    _go_on(tx, instance, replace(operation, done=operation.done + 1))


def _fail(tx: GuestState, instance: Instance, operation: Operation, reason: str, started: bool) -> None:
    reason = reason.rstrip(".")
    if not operation.error:
        undo = tuple(step.undo for step in reversed(operation.steps[: operation.done + started]) if step.undo)
        _go_on(tx, instance, replace(operation, uuid=new_uuid(), steps=undo, done=0, error=reason))
    elif operation.steps[operation.done].verb == "start":  # all else is as it was
        error = f"{operation.error}. Then the guest could not be started again: {reason}"
        _go_on(tx, instance, replace(operation, done=operation.done + 1, error=error))
    else:  # the domain may have anything of either seat, so nothing is released
        failure = f"The {operation.kind} failed: {operation.error}. It could not be undone: {reason}."
        stuck = replace(instance, operation=None, failure=failure)
        if operation.kind == "attach":
            settle(tx, stuck, keep_new=True)
        elif operation.kind == "detach":
            settle(tx, stuck, keep_new=False)
        else:
            both = bool(instance.seat and instance.new)
            tx.instances.put(replace(stuck, unconfirmed=both, stranded=both, shift=operation if both else None))


def _go_on(tx: GuestState, instance: Instance, operation: Operation) -> Instance:
    while operation.done < len(operation.steps):
        if operation.was_running or not operation.steps[operation.done].if_running:
            return tx.instances.put(replace(instance, operation=operation))
        operation = replace(operation, done=operation.done + 1)
    kind, failed = operation.kind, operation.error is not None
    failure = f"The {kind} failed: {operation.error}." if failed else None
    instance = tx.instances.put(replace(instance, operation=None, failure=failure))
    if kind == "delete" and not failed:
        discard(tx, instance)
    elif kind in _UNCONFIRMED and not failed:
        confirm_at = tx.clock() + tx.confirm_after
        return tx.instances.put(replace(instance, unconfirmed=True, shift=operation, confirm_at=confirm_at))
    elif kind == "create":
        return _created(tx, instance, operation.error)
    elif kind in ("attach", "detach", *_UNCONFIRMED):
        return settle(tx, instance, keep_new=not failed)
    elif kind == "revert" and not failed:
        return settle(tx, instance, keep_new=False)
    return instance


def _created(tx: GuestState, instance: Instance, error: str | None) -> Instance:
    """Those that were asked for together are undone together."""
    if error is None and instance.doomed:
        undoing = Operation(new_uuid(), "create", (Step("remove", new=True),), error=instance.doomed)
        return _go_on(tx, replace(instance, seat=None, new=instance.home), undoing)
    instance = settle(tx, instance, keep_new=error is None)
    for other in tx.batch(instance.batch) if error and not instance.doomed else ():
        if other.seats and not other.doomed:
            other = tx.instances.put(replace(other, doomed=f"it was asked for with {instance.name}, which failed"))
            if not other.operation:
                _created(tx, other, None)
    return instance


def retire_host(tx: GuestState, name: str, force: bool) -> None:
    """Forced, its instances are forgotten, but for one that has a seat on another host: that is defined there."""
    host = tx.host(name)
    if (instances := tx.instances_on(host.uuid)) and not force:
        names = ", ".join(instance.name for instance in instances)
        arq_uuids = (uuid for instance in instances for seat in instance.seats for uuid in seat.arqs)
        raise Conflict(
            f"{host.name} has the instances {names}. Move or delete them, or use --force if it is gone."
            + erasure.format_erase_warning(tx, arq_uuids, "Deleting them")
        )
    for instance in instances:
        other = next((seat for seat in instance.seats if seat.host != host.uuid), None)
        shift = next((each for each in (instance.operation, instance.shift) if each and each.xml), None)
        if other and (shift or other is instance.seat):
            left = replace(instance, operation=None, shift=shift, stranded=bool(shift))
            begin(tx, settle(tx, left, keep_new=other is instance.new), "rescue", [])
        else:
            discard(tx, instance)
    hosts.retire(tx, name, force)
    if hypervisor := tx.hypervisors.get(host.uuid):
        tx.hypervisors.drop(hypervisor)
