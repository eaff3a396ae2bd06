"""What people do to instances. Each takes what it needs at once, and leaves steps for the hosts."""

from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from splice.devices import health
from splice.devices.erasure import format_erase_warning
from splice.devices.state import new_uuid
from splice.devices.tokens import Caller
from splice.hosting import Change
from splice.instances import erasure, exclusivity, flavor_access, operations, ports, replacement, seats
from splice.instances.choosing import Scope
from splice.instances.records import Flavor, Grant, Instance, Seat, Step
from splice.instances.state import GuestState
from splice.model.errors import Conflict, Invalid, NoFit


def start(tx: GuestState, instance: Instance, change: Change, caller: Caller) -> Instance:
    _home(tx, instance)
    if instance.stranded and instance.unconfirmed:
        raise _build_revert_error(tx, instance, f"{instance.name} never reached its new size or host. Revert it first.")
    steps = [Step("start", instance.unconfirmed)]
    if not instance.running:
        exclusivity.check_start(tx, instance, caller)
    if instance.running or instance.unconfirmed:
        if change.replace_devices:
            advice = _get_prerequisite(tx, instance).strip()
            raise Conflict(f"The devices of {instance.name} cannot be replaced yet. {advice}")
    elif repaired := replacement.replace_devices(tx, instance, include_failed=change.replace_devices):
        instance, steps = repaired, [replacement.DROP_OLD_DEVICES, *steps]
    _check_devices(tx, instance)
    return operations.begin(tx, instance, "start", steps)


def stop(tx: GuestState, instance: Instance, change: Change, caller: Caller) -> Instance:
    _home(tx, instance)
    return operations.begin(tx, instance, "stop", [Step("kill" if change.force else "stop", instance.unconfirmed)])


def attach(tx: GuestState, instance: Instance, change: Change, caller: Caller) -> Instance:
    seat = _confirmed(tx, instance)
    if _one_of(change) == "port":
        grant = port_grant(tx, change.port or "", instance.project, caller)
    else:
        grant = Grant((), tx.profile(change.profile or "").name)
    instance = replace(instance, new=seats.widened(tx, instance, seat, grant))
    return operations.begin(tx, instance, "attach", [Step("plug", new=True, undo=Step("plug"))])


def detach(tx: GuestState, instance: Instance, change: Change, caller: Caller) -> Instance:
    seat = _confirmed(tx, instance)
    if _one_of(change) == "port":
        port = tx.port(change.port or "", caller)
        found, what = [grant for grant in seat.grants if grant.port == port.uuid], f"Port {port.name}"
    else:
        name = tx.profile(change.profile or "").name
        found, what = [grant for grant in seat.grants if grant.profile == name and not grant.port], f"Profile {name}"
    if not found:
        warning = format_erase_warning(tx, seat.grants[0].arqs, "Confirming a resize to a flavor without it")
        raise Conflict(f"{what} is not attached to {instance.name}. To give up a flavor's devices, resize.{warning}")
    instance = replace(instance, new=replace(seat, grants=tuple(g for g in seat.grants if g is not found[-1])))
    return operations.begin(tx, instance, "detach", [Step("plug", new=True, undo=Step("plug"))])


def resize(tx: GuestState, instance: Instance, change: Change, caller: Caller) -> Instance:
    """On the same host if it has room, and otherwise as a move."""
    seat = _confirmed(tx, instance)
    if change.flavor is None:
        raise Invalid("flavor: give the flavor to resize to.")
    flavor, here = flavor_access.get_usable(tx, change.flavor, instance.project, caller), tx.hosts[seat.host]
    if change.host is not None and tx.host(change.host) != here:
        return _relocate(tx, instance, "resize", flavor, Scope(only=tx.host(change.host)), change)
    try:
        with tx.store.savepoint():
            return _relocate(tx, instance, "resize", flavor, Scope(only=here), change)
    except NoFit as refusal:
        with suppress(Conflict), tx.store.savepoint():
            if change.host is None:
                return _relocate(tx, instance, "resize", flavor, Scope(avoid=here), change)
        notes = [str(refusal), "A resize holds the old and the new size until it is confirmed."]
        if health.list_failed_devices(tx, seat.arqs):
            notes.append(_format_replace_advice(tx, instance))
        raise refusal.reworded("\n".join(notes)) from None


def move(tx: GuestState, instance: Instance, change: Change, caller: Caller) -> Instance:
    seat = _confirmed(tx, instance)
    scope = Scope(avoid=tx.hosts[seat.host]) if change.host is None else Scope(only=tx.host(change.host))
    if scope.only and scope.only.uuid == seat.host:
        raise Conflict(f"{instance.name} is on {scope.only.name} already. Name another host, or none.")
    return _relocate(tx, instance, "move", seat.flavor, scope, change)


def confirm(tx: GuestState, instance: Instance, change: Change, caller: Caller) -> Instance:
    _unconfirmed(instance)
    if instance.stranded:
        raise _build_revert_error(tx, instance, f"{instance.name} never reached its new size or host. Revert it.")
    return operations.settle(tx, replace(instance, failure=None), keep_new=True)


def revert(tx: GuestState, instance: Instance, change: Change, caller: Caller) -> Instance:
    _unconfirmed(instance)
    steps = _shift(instance, to_new=False, force=change.force)
    if instance.stranded:  # it may be on either host, or on neither
        kept = [replace(step, undo=None) for step in steps if step.verb in ("remove", "define", "start")]
        steps = [Step("kill", new=True), *kept]
    return operations.begin(tx, instance, "revert", steps)


def delete(tx: GuestState, instance: Instance) -> Instance:
    """An adopted domain is given back; any other is powered off and undefined. Disks are never touched."""
    if instance.operation and instance.operation.kind == "delete":
        return instance
    _idle(instance)
    if instance.stranded and instance.original is None:
        instance = replace(instance, stranded=False)
    elif instance.stranded and instance.unconfirmed:
        message = f"The domain of {instance.name} may be on no host, so it cannot be given back. Revert it first."
        raise _build_revert_error(tx, instance, message)
    verb = "remove" if instance.original is None else "give_back"
    on = {seat.host: seat is instance.new for seat in (*instance.seats, instance.home) if seat}
    return operations.begin(tx, instance, "delete", [Step(verb, new) for new in on.values()])  # type: ignore[arg-type]


ACTIONS: dict[str, Callable[[GuestState, Instance, Change, Caller], Instance]] = {
    action.__name__: action for action in (start, stop, attach, detach, resize, move, confirm, revert)
}


def port_grant(state: GuestState, name: str, project: str, caller: Caller) -> Grant:
    port = ports.unattached(state, name, caller)
    if port.project != project:
        raise Conflict(f"Port {port.name} belongs to project {port.project}, and the instance to {project}.")
    if state.instances_with_resource((None, port.mac)):
        raise Conflict(
            f"The domain of an instance has the MAC address {port.mac} of port {port.name}. See `splice audit`."
        )
    return Grant((), port.profile, port.uuid)


def _check_devices(state: GuestState, instance: Instance) -> None:
    """Refuse to start `instance` without one of its devices."""
    assert instance.home
    devices = (device for _, device in seats.devices_of(state, instance.home))
    problems = [f"its device {state.name_of(device)} is missing" for device in devices if device.missing]
    failures = (state.arqs[uuid].failure for uuid in instance.home.arqs)
    problems += [f"it lost a device, because {failure.rstrip('.')}" for failure in failures if failure]
    if problems:
        raise Conflict(f"{instance.name} cannot start: {problems[0]}. {_format_replace_advice(state, instance)}")


def _format_replace_advice(state: GuestState, instance: Instance) -> str:
    return (
        f"{_get_prerequisite(state, instance)}To exchange a failed device for a free one of the same host, "
        f"run `splice instance start {instance.name} --replace-devices`."
        + erasure.format_warning(state, instance, "replace_devices")
    )


def _get_prerequisite(state: GuestState, instance: Instance) -> str:
    """Return the advice that must be followed before devices can be replaced, with a trailing space, or ""."""
    if instance.unconfirmed:
        return f"{_format_confirm_advice(state, instance)} "
    return "Stop it first. " * instance.running


def _format_confirm_advice(state: GuestState, instance: Instance) -> str:
    warnings = "".join(erasure.format_warning(state, instance, action) for action in ("confirm", "revert"))
    return f"Run `splice instance confirm` or `revert` first.{warnings}"


def _build_revert_error(state: GuestState, instance: Instance, message: str) -> Conflict:
    return Conflict(message + erasure.format_warning(state, instance, "revert"))


def _relocate(tx: GuestState, instance: Instance, kind: str, flavor: Flavor, scope: Scope, change: Change) -> Instance:
    assert instance.seat
    if not (scope.only and scope.only.uuid == instance.seat.host):
        for grant in instance.seat.grants:
            release = f"detach the profile {grant.profile}" if grant.profile else "resize to a flavor without it"
            if warning := format_erase_warning(tx, grant.arqs, "That"):
                raise Conflict(f"{instance.name} has an NVMe drive, which cannot move. First {release}.{warning}")
    new = seats.take(tx, instance, new_uuid(), flavor, instance.seat.grants[1:], scope)
    instance = replace(instance, new=new)
    return operations.begin(tx, instance, kind, _shift(instance, to_new=True, force=change.force))


def _shift(instance: Instance, to_new: bool, force: bool) -> list[Step]:
    """From one of an instance's seats to the other. The domain is never defined on two hosts at once."""
    source, target = not to_new, to_new
    stop = Step("kill" if force else "stop", source, undo=Step("start", source, if_running=True))
    start = Step("start", target, if_running=True, undo=Step("kill", target))
    if len({seat.host for seat in instance.seats}) == 1:
        return [Step("inspect", source), stop, Step("define", target, undo=Step("define", source)), start]
    leave = Step("remove", source, undo=Step("define", source))
    arrive = Step("define", target, undo=Step("remove", target))
    return [Step("export", source), Step("expect", target), stop, leave, arrive, start]


def _one_of(change: Change) -> str:
    if (change.port is None) == (change.profile is None):
        raise Invalid("Give either a profile or a port.")
    return "profile" if change.port is None else "port"


def _idle(instance: Instance) -> None:
    if instance.operation:
        raise Conflict(
            f"{instance.name} is busy with its {instance.operation.kind}. `splice instance show` says how far."
        )


def _home(state: GuestState, instance: Instance) -> Seat:
    _idle(instance)
    if instance.seat is None or instance.home is None:
        raise Conflict(f"{instance.name} was never created. Delete it, and create it again.")
    if (host := state.hosts[instance.home.host]).silent:
        raise Conflict(f"The agent of {host.name} is silent. Start it, and try again.")
    return instance.home


def _confirmed(state: GuestState, instance: Instance) -> Seat:
    seat = _home(state, instance)
    if instance.unconfirmed:
        raise Conflict(f"{instance.name} was resized or moved. {_format_confirm_advice(state, instance)}")
    return seat


def _unconfirmed(instance: Instance) -> None:
    _idle(instance)
    if not instance.unconfirmed:
        raise Conflict(f"{instance.name} has no resize or move to confirm or revert.")
