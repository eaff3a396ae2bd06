"""What follows when an agent has seen a later state than the database has, as after a restore."""

import logging
from collections.abc import Mapping
from uuid import UUID

from msgspec.structs import replace

from splice.devices import arqs, offering, units
from splice.devices.lifecycle import ArqState
from splice.devices.records import Unit
from splice.devices.state import State
from splice.model.errors import Conflict

log = logging.getLogger(__name__)
SUPERSEDED = "it was released after the backup that was restored, and may have had another holder since"
_ERASE_ADVICE = (
    "It may hold the data of a holder that the restored backup lacks. Run `splice device clean` to erase it."
)


def check_version(tx: State, epoch: str | None, revision: int = 0) -> None:
    """Refuse an agent's message that is based on tasks of `epoch` and `revision`, if the database was rolled back."""
    position = tx.store.position
    if epoch is not None and position and (epoch != position.epoch or revision > position.revision):
        raise Conflict("The database was restored since the agent read its tasks. Read them again.", "stale_tasks")


def end_superseded_units(tx: State, host_uuid: str, superseded: Mapping[UUID, int]) -> None:
    """End the bindings in `superseded`, which maps each unit to its `revision`. They had already ended once."""
    for unit_uuid, revision in superseded.items():
        unit = tx.units.get(str(unit_uuid))
        if not unit or unit.host != host_uuid or unit.revision != revision:
            continue
        device = tx.devices[tx.deployables[unit.deployable].device]
        if arq := tx.arqs.get(unit.arq or ""):
            log.warning("The binding of %s to %s has ended: %s.", tx.name_of(device), arq.instance, SUPERSEDED)
            arqs.fail(tx, tx.arqs.put(replace(arq, superseded=True)), SUPERSEDED)
        unit = tx.units[unit.uuid]
        # The new revision tells the agent that the task is current, and the new attempt voids earlier outcomes.
        unit = tx.units.put(replace(unit, revision=tx.get_next_revision(), attempt=unit.attempt + 1))
        if device.holds_data:
            quarantine_unit(tx, unit, _ERASE_ADVICE)
            offering.refresh(tx, device)


def quarantine_unit(tx: State, unit: Unit, reason: str) -> None:
    """Stop the cleaning of `unit`, and fail the ARQ that waits for it."""
    if (arq := tx.arqs.get(unit.arq or "")) and arq.state is ArqState.BIND_STARTED:
        arqs.fail(tx, arq, f"its device is quarantined: {reason}")
    units.quarantine(tx, tx.units[unit.uuid], reason)
