"""A unit's way from one holder to the next, and the tasks that this gives its host."""

from typing import Any, Literal
from uuid import UUID

from msgspec.structs import replace

from splice.devices import bitstreams, offering, serving
from splice.devices.lifecycle import UNIT, Event, UnitState
from splice.devices.records import Arq, Deployable, Device, Unit
from splice.devices.state import State, new_uuid
from splice.ledger import budgets
from splice.model.budget import Hold
from splice.model.errors import Conflict
from splice.protocol import Handle, Load, Task

_GOALS: dict[UnitState, Literal["prepare", "clean", "quarantine"]] = {
    UnitState.PREPARING: "prepare",
    UnitState.BOUND: "prepare",
    UnitState.CLEANING: "clean",
    UnitState.QUARANTINED: "quarantine",
}


def advance(tx: State, unit: Unit, event: Event, **changes: Any) -> Unit:
    unit = _after(tx, unit, event, **changes)
    tx.units.drop(unit) if unit.state is UnitState.FREE else tx.units.put(unit)
    return unit


def _after(state: State, unit: Unit, event: Event, **changes: Any) -> Unit:
    """A change of goal is a new attempt, which makes outcomes of the old one void."""
    reached = UNIT[unit.state, event]
    if _GOALS.get(reached) != _GOALS.get(unit.state):
        changes = {"attempt": unit.attempt + 1, "detail": None, "since": state.clock(), "moved_from": None} | changes
    return replace(unit, state=reached, **changes)


def take(tx: State, deployable: Deployable, hold: Hold, arq: Arq) -> Unit:
    """Give an ARQ the unit that the ledger chose. It is bound at once if its host has it prepared."""
    holder = {"arq": arq.uuid, "aside": hold.shape != arq.resource_class}
    if hold.dirty:
        return advance(tx, next(u for u in tx.units_on(deployable.uuid) if u.slots == hold.slots), Event.BIND, **holder)
    unit = _free(tx, deployable, hold.shape, hold.slots)
    region, base = deployable.report.region, unit.base or unit.shape
    unit = _to_program(tx, unit, arq.wanted if region and region.slots == hold.slots else ())
    unit = _after(tx, unit, Event.BIND, detail=unit.detail, **holder)
    ready = not unit.wanted or (region and unit.bitstream and tx.bitstreams[unit.bitstream].sha256 == region.loaded)
    handle = ready and resting_handle(deployable, base, hold.slots)
    return advance(tx, unit, Event.PREPARED, handle=handle) if handle else tx.units.put(unit)


def _to_program(tx: State, unit: Unit, wanted: tuple[str, ...]) -> Unit:
    if not wanted:
        return unit
    bitstreams.ask_glance(tx, wanted)
    if bitstream := bitstreams.fitting(tx, wanted, tx.deployables[unit.deployable]):
        return replace(unit, wanted=wanted, bitstream=bitstream.id)
    return replace(unit, wanted=wanted, detail="It waits for its bitstream from Glance.")


def release(tx: State, unit: Unit, with_claim: bool) -> None:
    """Take a unit back. It stays withheld until its host has cleaned it."""
    unloading = {} if unit.state is UnitState.CLEANING else {"wanted": (), "bitstream": None}
    advance(tx, unit, Event.RELEASE, arq=None, **unloading)
    budgets.vacate(tx, tx.deployables[unit.deployable].provider, unit.slots, with_claim)


def quarantine(tx: State, unit: Unit, reason: str) -> Unit:
    """Withhold `unit`, which has no holder, until an operator runs `splice device clean`."""
    if unit.state is UnitState.QUARANTINED:
        return tx.units.put(replace(unit, detail=reason))
    return advance(tx, unit, Event.FAILED, detail=reason, wanted=(), bitstream=None)


def take_in(
    tx: State, deployable: Deployable, shape: str, slots: int, doubt: str | None = None, wanted: tuple[str, ...] = ()
) -> Unit:
    """Have a free unit cleaned, and then programmed if that is wanted. With a doubt, that waits for an operator."""
    budgets.mark(tx, deployable.provider, shape, slots, dirty=True)
    handle = resting_handle(deployable, shape, slots)
    unit = advance(tx, _to_program(tx, _free(tx, deployable, shape, slots), wanted), Event.CLEAN, handle=handle)
    return advance(tx, unit, Event.FAILED, detail=doubt) if doubt else unit


def clean(tx: State, name: str) -> Device:
    """Clean the quarantined units of a device, and those that its host says were used without Splice."""
    device = tx.device(name)
    if reason := offering.describe_duplicate(tx, device):
        raise Conflict(f"{tx.name_of(device)} cannot be cleaned: {reason}.")
    for each in tx.deployables_of(device.uuid):
        for obstacle in each.report.obstacles:
            if obstacle.dirty and not any(
                hold.slots & obstacle.slots for hold in budgets.budget_of(tx, each.provider).holds
            ):
                take_in(tx, each, obstacle.dirty, obstacle.slots)
    units = [unit for each in tx.deployables_of(device.uuid) for unit in tx.units_on(each.uuid)]
    if not any(unit.state in (UnitState.QUARANTINED, UnitState.CLEANING) for unit in units):
        raise Conflict(
            f"{tx.name_of(device)} has nothing to clean: no unit is quarantined, and each is cleaned when released."
        )
    for unit in units:
        if unit.state is UnitState.QUARANTINED:
            advance(tx, unit, Event.CLEAN)
    offering.refresh(tx, device)
    return device


def resting_handle(deployable: Deployable, name: str, slots: int) -> Handle | None:
    for shape in deployable.report.shapes:
        if shape.resource_class == name:
            return dict(zip(shape.placements, shape.handles, strict=False)).get(slots)
    return None


def tasks(state: State, host: str) -> tuple[Task, ...]:
    found = []
    for unit in sorted(state.units_on(host), key=lambda unit: unit.uuid):
        deployable = state.deployables[unit.deployable]
        card = state.devices[deployable.device].report
        if state.devices[deployable.device].imported and not (unit.handle and unit.handle.uuid):
            continue  # its slots are a guess; only an mdev is known without them
        where = card.address, card.vendor_id, card.product_id, card.serial, deployable.report.key
        bitstream, lead = state.bitstreams.get(unit.bitstream or ""), state.units.get(unit.lead or "")
        goal = "quarantine" if unit.wanted and not bitstream else _GOALS[unit.state]
        load = Load(bitstream.id, bitstream.sha256) if bitstream else None
        beside = (str(lead.handle.uuid or lead.handle.address),) if lead and lead.handle else ()
        what = unit.base or unit.shape, unit.slots, unit.handle, load, beside
        found.append(Task(UUID(unit.uuid), goal, unit.attempt, *where, *what, unit.revision))
    return tuple(found)


def _free(tx: State, deployable: Deployable, shape: str, slots: int) -> Unit:
    host, base = tx.devices[deployable.device].host, serving.base(tx, deployable, shape)
    unit = Unit(
        new_uuid(), tx.clock(), host, deployable.uuid, shape, slots, UnitState.FREE, revision=tx.get_next_revision()
    )
    return unit if base == shape else replace(unit, base=base)
