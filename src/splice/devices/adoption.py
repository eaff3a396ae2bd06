"""Recognising imported devices in a host's report, and moving their bindings to the units that they really hold."""

import logging
from collections.abc import Sequence

from msgspec.structs import replace

from splice.devices import hosts, offering, units
from splice.devices.records import Deployable, Device, Host
from splice.devices.state import State
from splice.ledger import providers
from splice.ledger.budgets import budget_of
from splice.model.budget import union
from splice.model.provider import in_order
from splice.protocol import DeployableReport, DeviceReport, Report

log = logging.getLogger(__name__)
Moves = dict[int, int]  # from the slots that a hold was imported with to its real ones


def adopt(tx: State, host: Host, report: Report) -> Report:
    """Return the report without the cards whose holders cannot be placed. Those are neither offered nor touched."""
    cards = []
    for card in report.devices:
        old = [device for device in tx.devices_of(host.uuid) if device.imported and _is(tx, device, card)]
        if old and (problem := _adopt(tx, old, card)):
            for device in old:
                tx.devices.put(replace(device, report=replace(device.report, address=card.address, problem=problem)))
        else:
            cards.append(card)
    return replace(report, devices=tuple(cards))


def spared(state: State, host: str) -> tuple[str, ...]:
    """The addresses of the cards that may have holders under another record, or that `adopt` has left out."""
    addresses = {
        device.report.address
        for device in state.devices_of(host)
        if device.duplicate_of or (device.imported and device.report.problem and offering.holders(state, device))
    }
    return tuple(sorted(addresses))


def _is(tx: State, device: Device, card: DeviceReport) -> bool:
    """By address or name, because Cyborg's ids are spelt differently by each of its drivers, or are missing."""
    parts = tx.deployables_of(device.uuid)
    old = {device.report.address, *(part.report.key for part in parts)}
    old |= {str(unit.handle.address) for part in parts for unit in tx.units_on(part.uuid) if unit.handle}
    return card.address in old or any(old & {part.key, *_located(part)} for part in card.deployables)


def _located(part: DeployableReport) -> dict[str, int]:
    """By PCI address, the slots of the units that are prepared or that a guest holds."""
    prepared = [pair for shape in part.shapes for pair in zip(shape.handles, shape.placements, strict=False)]
    held = {obstacle.address: obstacle.slots for obstacle in part.obstacles if obstacle.address}
    return {handle.address: slots for handle, slots in prepared if handle and handle.address} | held


def _adopt(tx: State, devices: Sequence[Device], card: DeviceReport) -> str | None:
    """Return why not, if the card cannot be adopted now."""
    left = [each for device in devices for each in tx.deployables_of(device.uuid)]
    pairs = []
    for part in card.deployables:
        left.sort(key=lambda each: (not budget_of(tx, each.provider).holds, each.report.key != part.key))
        for each in left:
            if (moves := _place(tx, each, card, part)) is not None:
                pairs.append((each, part, moves))
                left.remove(each)
                break
    if stuck := [each for each in left if budget_of(tx, each.provider).holds]:
        return card.problem or (
            f"guests hold it as {stuck[0].report.shapes[0].resource_class} of {tx.providers[stuck[0].provider].name}, "
            "which its agent does not offer; select it with that `resource_class`, or release them"
        )
    if left and not pairs:
        return card.problem or "its agent offers no part of it"
    device = tx.devices[pairs[0][0].device] if pairs else devices[0]
    tx.devices.put(replace(device, report=replace(card, deployables=()), imported=False))
    for each, part, moves in pairs:
        _move(tx, replace(each, device=device.uuid), part, moves)
    for each in left:
        _inherit(tx, pairs[0][0].provider, each.provider)
        hosts.remove_deployable(tx, each)
    for other in devices:
        if other.uuid != device.uuid:
            hosts.remove_device(tx, other)
    return None


def _inherit(tx: State, heir: str, merged: str) -> None:
    """Cyborg had a provider for each VF of some cards. The one that stays takes their traits and aggregates."""
    kept, gone = tx.providers[heir], tx.providers[merged]
    traits, aggregates = in_order({*kept.traits, *gone.traits}), tuple(sorted({*kept.aggregates, *gone.aggregates}))
    providers.revise(tx, kept, traits=traits, aggregates=aggregates)


def _place(tx: State, old: Deployable, card: DeviceReport, part: DeployableReport) -> Moves | None:
    handles = {unit.slots: unit.handle for unit in tx.units_on(old.uuid)}
    shapes, located = {shape.resource_class: shape.placements for shape in part.shapes}, _located(part)
    moves: Moves = {}
    for hold in sorted(budget_of(tx, old.provider).holds, key=lambda hold: hold.slots not in handles):
        options, handle = shapes.get(hold.shape, ()), handles.get(hold.slots)
        if handle and handle.type != "MDEV":  # mdevs of one type are alike, and so are claims that are not bound
            whole = handle.address == card.address and len(options) == 1 and options[0] not in located.values()
            options = options if whole else tuple(s for s in options if s == located.get(str(handle.address)))
        if not (free := [slots for slots in options if not slots & union(moves.values())]):
            return None
        moves[hold.slots] = free[0]
    return moves


def _move(tx: State, deployable: Deployable, part: DeployableReport, moves: Moves) -> None:
    if (old := deployable.report.shapes[0].resource_class) not in {shape.resource_class for shape in part.shapes}:
        name = tx.providers[deployable.provider].name
        log.warning("%s was imported as %s, and its agent gives it another `resource_class`.", name, old)
    doubt = "It was disabled when it was imported. Run `splice device clean` to wipe it."
    confirm = part.confirm or (doubt if tx.devices[deployable.device].disabled else None)
    deployable = tx.deployables.put(replace(deployable, report=replace(part, intake=(), confirm=None)))
    budget = budget_of(tx, deployable.provider)
    holds = tuple(replace(hold, slots=moves[hold.slots]) for hold in budget.holds)
    tx.providers.put(replace(tx.providers[deployable.provider], budget=replace(budget, holds=holds)))
    for unit in tx.units_on(deployable.uuid):
        tx.units.put(replace(unit, slots=moves[unit.slots], revision=tx.get_next_revision()))
    taken = union(unit.slots for unit in tx.units_on(deployable.uuid))
    for each in part.intake:  # Cyborg never cleaned the free ones
        if not each.slots & taken:
            units.take_in(tx, deployable, each.resource_class, each.slots, confirm)
