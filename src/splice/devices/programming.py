"""Adding and removing bitstreams, programming a free region, and ending programming that cannot succeed."""

import asyncio
from collections.abc import Sequence

from msgspec.structs import replace

from splice.devices import arqs, bitstreams, offering, units
from splice.devices.lifecycle import UnitState
from splice.devices.records import Bitstream, Unit
from splice.devices.state import State
from splice.ledger.budgets import budget_of
from splice.model import profile as specs
from splice.model.errors import Conflict

_WITHDRAWN = "withdrawn"  # as the only answer of a copy, keeps it from being found


def add(tx: State, new: Bitstream) -> Bitstream:
    """An id always means the same content, so uploading that again changes nothing."""
    if (old := tx.bitstreams.get(new.id)) and old.sha256 != new.sha256:
        raise Conflict(f"There is already a bitstream {new.id}, with other content. Choose another id, or delete it.")
    stored = tx.bitstreams.put(replace(new, uuid=old.uuid, created=old.created) if old else new)
    _restate(tx, [*stored.names, *(old.names if old else ())])
    return stored


def delete(tx: State, name: str) -> Bitstream:
    bitstream = bitstreams.find(tx, name)
    if tx.units_loading(name):
        raise Conflict(f"Bitstream {name} is in a region that is held, and needed after a reboot. Release that first.")
    groups = [(function, specs.wanted(group)) for function in tx.functions.all() for group in function.groups]
    before = [bitstreams.by_interface(tx, wanted).keys() for _, wanted in groups]
    tx.bitstreams.drop(bitstream)
    for (function, wanted), served in zip(groups, before, strict=True):
        if f"bitstream_id={name}" in wanted or served - bitstreams.by_interface(tx, wanted).keys():
            raise Conflict(f"Bitstream {name} is in use by function {function.name}. Replace or delete that first.")
    _restate(tx, bitstream.names)
    return bitstream


def fetched(tx: State, wanted: str, found: Sequence[Bitstream], error: str | None = None) -> None:
    """Take in Glance's answer: all its usable images for `wanted`, and why any other is not."""
    before = tx.bitstreams_for(specs.canonical(wanted))
    for old in before:
        if old.answers and old.id not in {each.id for each in found}:
            answers = tuple(each for each in old.answers if specs.canonical(each) != specs.canonical(wanted))
            if answers or tx.units_loading(old.id):  # its holder needs it after a reboot
                tx.bitstreams.put(replace(old, answers=answers or (_WITHDRAWN,)))
            else:
                tx.bitstreams.drop(old)
    for each in found:
        if (stored := tx.bitstreams.get(each.id)) is None or stored.answers:
            stored = stored or each
            tx.bitstreams.put(replace(stored, answers=tuple(sorted({*stored.answers, wanted} - {_WITHDRAWN}))))
    if fetch := tx.fetches.get(wanted):
        tx.fetches.drop(fetch)
    if before != tx.bitstreams_for(specs.canonical(wanted)):
        _restate(tx, [specs.canonical(wanted)])
    for uuid in [unit.uuid for unit in tx.programming(True) if wanted in unit.wanted and not unit.bitstream]:
        if (unit := tx.units[uuid]).wanted:
            deployable = tx.deployables[unit.deployable]
            if bitstream := bitstreams.fitting(tx, unit.wanted, deployable):
                tx.units.put(replace(unit, bitstream=bitstream.id, detail=None))
            elif not any(map(tx.fetches.get, unit.wanted)):
                absent = None if found else f"neither Splice nor Glance has {bitstreams.spelt(unit.wanted)}"
                abandon(tx, unit, error or absent or bitstreams.misfit(tx, unit.wanted, deployable))


def _restate(tx: State, names: Sequence[str]) -> None:
    """Which regions serve a function follows from the bitstreams that it wants."""
    groups = [group for function in tx.functions.all() for group in function.groups]
    if any(specs.canonical(each) in names for group in groups for each in specs.wanted(group)):
        for deployable in tx.regions(True):
            offering.refresh_card(tx, deployable)


async def load(state: State, uuid: str, name: str) -> None:
    """Program the free region of a deployable, and wait for its host."""
    started = await state.store.write(_start, state, uuid, name)
    while started and (unit := state.units.get(started)) and unit.wanted:
        await asyncio.sleep(0.05)
    if started and (deployable := state.deployables.get(uuid)) and deployable.failure:
        raise Conflict(f"{state.providers[deployable.provider].name} was not programmed: {deployable.failure}")


def _start(tx: State, uuid: str, name: str) -> str | None:
    deployable, wanted = tx.deployables[uuid], (f"bitstream_id={name}",)
    region, device = deployable.report.region, tx.devices[deployable.device]
    bitstream, title = bitstreams.fitting(tx, wanted, deployable), tx.providers[deployable.provider].name
    if not region or not (bitstream or bitstreams.may_come(tx, wanted)):
        raise Conflict(f"Nothing was programmed: {bitstreams.misfit(tx, wanted, deployable)}.")
    if bitstream and bitstream.sha256 == region.loaded and not any(unit.wanted for unit in tx.units_on(uuid)):
        return None
    for hold in budget_of(tx, deployable.provider).holds:
        if hold.slots & region.slots:
            why = f"{who} holds it. Release that first" if (who := hold.user or hold.claim) else "it is not clean yet"
            raise Conflict(f"{title} cannot be programmed now: {why}.")
    # Draining and disabling are how an operator makes room for this.
    host = replace(tx.hosts[device.host], drained=False)
    obstacles = [each.reason for each in deployable.report.obstacles if each.slots & region.slots]
    if reason := offering.hindrance(tx, replace(device, disabled=False), host) or next(iter(obstacles), None):
        raise Conflict(f"{title} cannot be programmed now: {reason.rstrip('.')}.")
    deployable = tx.deployables.put(replace(deployable, failure=None))
    return units.take_in(tx, deployable, region.resource_class, region.slots, wanted=wanted).uuid


def abandon(tx: State, unit: Unit, reason: str) -> None:
    """Give up programming a unit. It is cleaned, and then free."""
    if unit.state is UnitState.PREPARING:
        arqs.fail(tx, tx.arqs[unit.arq or ""], f"it was not programmed: {reason}")
    else:
        tx.deployables.put(replace(tx.deployables[unit.deployable], failure=reason))
        tx.units.put(replace(unit, attempt=unit.attempt + 1, wanted=(), bitstream=None, detail=None))


def overdue(state: State) -> list[Unit]:
    # If the clock was set back, `since` is in the future, and the timeout would be delayed by as much.
    return [unit for unit in state.programming(True) if abs(state.clock() - unit.since) > _allowed(state, unit)]


def withdrawn(state: State) -> list[Bitstream]:
    """Copies of images that Glance no longer has, and that no holder needs any more."""
    return [each for each in state.bitstreams_for(_WITHDRAWN) if not state.units_loading(each.id)]


def expire(tx: State) -> None:
    for bitstream in withdrawn(tx):
        tx.bitstreams.drop(bitstream)
    while late := overdue(tx):
        unit = late[0]
        party = "its host did not finish" if unit.bitstream else f"Glance did not give {bitstreams.spelt(unit.wanted)}"
        abandon(tx, unit, f"{party} within {_allowed(tx, unit):g} s")


def _allowed(state: State, unit: Unit) -> float:
    return region.timeout if (region := state.deployables[unit.deployable].report.region) else 0
