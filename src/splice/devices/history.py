"""Who held which device when.

What still lasts is read from the units in memory. A span is logged when it ends, so a bind writes nothing.
"""

import heapq
from collections.abc import AsyncIterator, Callable, Iterable
from datetime import UTC, datetime
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from splice.chronicle import Instant, Lasting, Span
from splice.devices import health
from splice.devices.lifecycle import UnitState
from splice.devices.records import Device, Host, Unit
from splice.devices.state import State, same_host
from splice.model.errors import Invalid, NotFound
from splice.store.table import Table

WHAT: dict[UnitState, Lasting] = {
    UnitState.PREPARING: "held",
    UnitState.BOUND: "held",
    UnitState.CLEANING: "cleaning",
    UnitState.QUARANTINED: "quarantined",
}
_LASTING = "now"  # begins the markers of the spans that still last
ENDED = _LASTING + "0"  # the marker after all of those
_BATCH = 500


def began(unit: Unit) -> float:
    return unit.since or unit.created


def handle(unit: Unit) -> str | None:
    return str(unit.handle.uuid or unit.handle.address or "") or None if unit.handle else None


def ended(old: Unit | None, new: Unit | None) -> bool:
    return old is not None and (new is None or WHAT[old.state] != WHAT[new.state])


def keep(tx: State) -> None:
    """From now on, log each span in the transaction that ends it."""

    def units(changes: list[tuple[Unit | None, Unit | None]]) -> None:
        for old, new in changes:
            if old and ended(old, new):
                span = _span(tx, old, Table.before, now := tx.clock())
                if new and new.state is UnitState.QUARANTINED:
                    span = replace(span, detail="it failed")
                tx.spans.append(old.host, span.project, now, span)

    def devices(changes: list[tuple[Device | None, Device | None]]) -> None:
        for old, new in changes:
            for what in _events(old, new) if (device := new or old) else ():
                assert device
                at, name = _at(now := tx.clock()), tx.name_of(device)
                serial = f"serial {device.report.serial}" if device.report.serial and not (old and new) else None
                tx.spans.append(device.host, None, now, Span(what, at, at, name, device.uuid, detail=serial))

    def hosts(changes: list[tuple[Host | None, Host | None]]) -> None:
        for old, new in changes:
            if old and new and old.drained != new.drained:
                at = _at(now := tx.clock())
                tx.spans.append(new.uuid, None, now, Span("drained" if new.drained else "resumed", at, at, new.name))

    def record_failure(device: Device, old: health.Failure | None, new: health.Failure | None) -> None:
        if (failure := new or old) and failure.cause != "missing":  # that has its own events
            at, name = _at(now := tx.clock()), tx.name_of(device)
            span = Span("failed" if new else "recovered", at, at, name, device.uuid, detail=new.reason if new else None)
            tx.spans.append(device.host, None, now, span)

    tx.hosts.rules.append(hosts)
    tx.units.rules.append(units)
    tx.devices.rules.append(devices)
    health.watch_failures(tx, record_failure)


def _events(old: Device | None, new: Device | None) -> Iterable[Instant]:
    if old and new:
        if old.disabled != new.disabled:
            yield "disabled" if new.disabled else "enabled"
        if old.missing != new.missing:
            yield "missing" if new.missing else "returned"
    else:
        yield "added" if new else "removed"


def _span(state: State, unit: Unit, get: Callable[[Table[Any], str], Any], end: float | None) -> Span:
    device, what = get(state.devices, get(state.deployables, unit.deployable).device), WHAT[unit.state]
    where = state.name_of(device), device.uuid, unit.shape, unit.uuid
    arq = get(state.arqs, unit.arq) if unit.arq and what == "held" else None
    who = (arq.project, arq.user, arq.instance, arq.guest) if arq else ()
    return Span(what, _at(began(unit)), None if end is None else _at(end), *where, handle(unit), unit.detail, *who)


def _at(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


class Filter(Struct, frozen=True):
    hosts: tuple[str, ...] | None = None
    address: str | None = None
    project: str | None = None
    since: float | None = None
    until: float | None = None


def place(state: State, host: str | None, device: str | None) -> tuple[tuple[str, ...] | None, str | None]:
    """The hosts and the address that names mean. History outlasts both a retired host and a card that has gone."""
    if host and device:
        there, address = place(state, None, device)
        if set(there or ()) != set(place(state, host, None)[0] or ()):
            raise Invalid(f"{device} is not on the host {host}. Give only one of the two.")
        return there, address
    address = None
    if device:
        try:
            found = state.device(device)
            host, address = found.host, found.report.address
        except NotFound:
            host, _, address = device.lower().rpartition("_")
            if not (host and ":" in address):
                raise
    if not host:
        return None, None
    retired = [each.uuid for each in state.hosts.rows.values() if each.retired]
    try:
        present = [state.host(host)]
    except NotFound:
        if not (present := [state.hosts[u] for u in retired if u == host or same_host(host, state.hosts[u].name)]):
            raise
    return tuple({present[0].uuid, *(u for u in retired if state.hosts[u].name == present[0].name)}), address


async def spans(state: State, only: Filter, marker: str | None, limit: int) -> list[tuple[str, Span]]:
    """With their markers: first those that last, the newest first, and then the rest by their ends."""
    found = _lasting(state, only, marker, limit) if not marker or marker.startswith(_LASTING) else []
    after, past = None if not marker or marker.startswith(_LASTING) else marker, list[tuple[str, Span]]()
    for host in (only.hosts or (None,)) if len(found) < limit else ():
        enough = len(past) + limit - len(found)
        async for each, span in logged(state, host, only.project, only.since, None, after, min(limit, _BATCH)):
            if _at_address(span.device, only) and (only.until is None or span.since.timestamp() <= only.until):
                past.append((each, span))
                if len(past) == enough:
                    break
    past.sort(key=lambda each: each[1].until or each[1].since, reverse=True)
    return (found + past)[:limit]


async def logged(
    state: State,
    host: str | None,
    project: str | None,
    since: float | None,
    until: float | None = None,
    marker: str | None = None,
    size: int = _BATCH,
) -> AsyncIterator[tuple[str, Span]]:
    """The spans that ended between two times. Other requests are served between the reads."""
    while entries := await state.spans.read(host, project, since, until, marker, size):
        for entry in entries:
            yield entry.marker, entry.body
        if len(entries) < size:
            return
        marker, size = entries[-1].marker, _BATCH


def lasting_units(state: State, hosts: Iterable[str] | None, project: str | None) -> list[Unit]:
    if project is not None:
        units = [unit for arq in state.arqs_of_project(project) for unit in state.units_of(arq.uuid)]
        return [u for u in units if WHAT[u.state] == "held" and (hosts is None or u.host in hosts)]
    return state.units.all() if hosts is None else [unit for host in hosts for unit in state.units_on(host)]


def _lasting(state: State, only: Filter, marker: str | None, limit: int) -> list[tuple[str, Span]]:
    units = lasting_units(state, only.hosts, only.project) if (only.since or 0) <= state.clock() else []
    if only.address:
        cards = {unit.uuid: state.devices[state.deployables[unit.deployable].device] for unit in units}
        units = [unit for unit in units if cards[unit.uuid].report.address.lower() == only.address.lower()]
    keys = [(round(began(u) * 1e6), u.uuid) for u in units if only.until is None or began(u) <= only.until]
    if marker:
        time, _, uuid = marker.removeprefix(_LASTING).partition("_")
        last = int(time[:20]) if time.isdecimal() else 0, uuid
        keys = [key for key in keys if key < last]
    return [
        (f"{_LASTING}{time}_{uuid}", _span(state, state.units[uuid], Table.__getitem__, None))
        for time, uuid in heapq.nlargest(limit, keys)
    ]


def _at_address(name: str, only: Filter) -> bool:
    return only.address is None or name.lower().endswith("_" + only.address.lower())
