"""Attributes of deployables: those that follow from the report, and an operator's own."""

import uuid
from functools import lru_cache

from splice.devices.records import Attribute, Deployable
from splice.devices.state import State, new_uuid
from splice.model.errors import Conflict, Invalid, NotFound


def pairs(state: State, deployable: Deployable) -> list[tuple[str, str]]:
    stored = state.attributes_of(deployable.uuid)
    return _reported(deployable, stored) + [(each.key, each.value) for each in stored]


def of(state: State, deployable: Deployable) -> list[Attribute]:
    stored, facts = state.attributes_of(deployable.uuid), (deployable.created, deployable.uuid)
    reported = _reported(deployable, stored)
    return [Attribute(f"{_stem(*pair)}-{deployable.number:012x}", *facts, *pair) for pair in reported] + stored


def _reported(deployable: Deployable, stored: list[Attribute]) -> list[tuple[str, str]]:
    imported = {each.value for each in stored if each.key.startswith(("rc", "trait"))}  # they keep their uuids
    found = [("rc", shape.resource_class) for shape in deployable.report.shapes]
    found += [(f"trait{number}", trait) for number, trait in enumerate(deployable.report.traits)]
    return [pair for pair in found if pair[1] not in imported]


@lru_cache(4096)
def _stem(key: str, value: str) -> str:
    """All of a reported attribute's uuid but its end, which is its deployable's number, so that it can be found."""
    return str(uuid.uuid5(uuid.NAMESPACE_OID, f"{key}={value}"))[:23]


def find(state: State, wanted: str) -> Attribute:
    deployable = state.deployable_numbered(int(wanted[-12:], 16))
    reported = (each for each in (of(state, deployable) if deployable else ()) if each.uuid == wanted)
    if attribute := state.attributes.get(wanted) or next(reported, None):
        return attribute
    raise NotFound(f"There is no attribute {wanted}.")


def create(tx: State, number: int, key: str, value: str) -> Attribute:
    if (deployable := tx.deployable_numbered(number)) is None:
        raise Invalid(f"deployable_id: no deployable has the id {number}. `GET /v2/deployables` shows them.")
    return tx.attributes.put(Attribute(new_uuid(), tx.clock(), deployable.uuid, key, value))


def delete(tx: State, wanted: str) -> None:
    attribute = find(tx, wanted)
    if not tx.attributes.get(wanted):
        raise Conflict(
            f"The attribute {attribute.key} is reported by its host. Change it in the agent's configuration."
        )
    tx.attributes.drop(attribute)
