"""What follows from an agent's word on its tasks."""

from collections.abc import Iterable

from msgspec.structs import replace

from splice.devices import arqs, offering, programming, rollback, units
from splice.devices.lifecycle import Event, UnitState
from splice.devices.records import Unit
from splice.devices.state import State
from splice.ledger import budgets
from splice.protocol import Outcome


def record(tx: State, host: str, outcomes: Iterable[Outcome]) -> None:
    """A host speaks only of its own units, and only of their present tasks."""
    for outcome in outcomes:
        rollback.check_version(tx, outcome.epoch)
        unit = tx.units.get(str(outcome.unit))
        if unit is None or unit.host != host or unit.attempt != outcome.attempt:
            continue
        if unit.wanted and unit.state is UnitState.CLEANING and outcome.status != "done":
            programming.abandon(tx, unit, outcome.detail[:2000])
        elif outcome.status == "waiting" or unit.state is UnitState.BOUND:
            tx.units.put(replace(unit, detail=None if outcome.status == "done" else outcome.detail[:2000]))
        elif unit.state is UnitState.PREPARING:
            _prepared(tx, unit, outcome)
        elif unit.state is UnitState.CLEANING:
            _cleaned(tx, unit, outcome)


def _prepared(tx: State, unit: Unit, outcome: Outcome) -> None:
    arq = tx.arqs[unit.arq or ""]
    if outcome.status == "done" and outcome.handle:
        units.advance(tx, unit, Event.PREPARED, handle=outcome.handle, detail=None)
        arqs.follow(tx, arq)
    else:
        arqs.fail(tx, arq, f"its host could not prepare it: {outcome.detail[:2000] or 'it gave no handle'}")


def _cleaned(tx: State, unit: Unit, outcome: Outcome) -> None:
    deployable = tx.deployables[unit.deployable]
    waiting = tx.arqs.get(unit.arq or "")
    if outcome.status == "done":
        units.advance(tx, unit, Event.CLEANED)
        hold = budgets.mark(tx, deployable.provider, unit.shape, unit.slots, dirty=False)
        if waiting:
            units.take(tx, deployable, hold, waiting)
            arqs.follow(tx, waiting)
    else:
        if waiting:
            arqs.fail(tx, waiting, f"its host could not clean it: {outcome.detail[:2000]}")
        units.advance(tx, tx.units[unit.uuid], Event.FAILED, detail=outcome.detail[:2000])
    offering.refresh(tx, tx.devices[deployable.device])
