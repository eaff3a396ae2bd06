"""Finding and releasing the ARQs that Nova has forgotten. Only a definite answer releases anything."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence

from splice.devices import arqs
from splice.devices.erasure import list_drive_names
from splice.devices.records import Arq
from splice.devices.state import State, same_host
from splice.ledger import allocations
from splice.ledger.allocations import Claim
from splice.model import profile as specs
from splice.model.errors import Unavailable
from splice.model.provider import Amounts
from splice.openstack import folding
from splice.openstack.cloud import Cloud, Server

log = logging.getLogger(__name__)


def by_instance(found: Iterable[Arq]) -> dict[str, list[Arq]]:
    grouped: dict[str, list[Arq]] = {}
    for arq in found:
        if arq.instance:
            grouped.setdefault(arq.instance, []).append(arq)
    return grouped


def flavor_units(state: State, server: Server) -> int:
    profile = state.profile_named(server.profile)
    return sum(sum(specs.amounts(spec).values()) for spec in profile.groups) if profile else 0


class PortsUnknown(Unavailable):
    """Neutron did not answer."""


async def among(state: State, cloud: Cloud | None, held: Sequence[Arq], server: Server | None) -> dict[Arq, str]:
    """The orphans among one instance's ARQs, each with the reason. They must have been read before the server was.

    Without a cloud, those that a port may ask for are left out.
    """
    if server is None or server.status == "DELETED":
        return dict.fromkeys(held, "its server does not exist")
    if not server.settled:
        return {}
    if server.node is None:
        return dict.fromkeys(held, f"its server is {server.status} and has no host")
    if server.status == "ERROR" and (left := [a for a in held if not same_host(str(a.hostname), str(server.node))]):
        return dict.fromkeys(left, f"its server failed to move, and is on {server.node}")
    # Nova creates the flavor's ARQs before those of the ports. Cyborg made more for some flavors, so those all stay.
    flavors = sorted((arq for arq in held if arq.profile == server.profile), key=lambda arq: arq.created)
    if not any(arq.handle_uuid for arq in flavors):
        flavors = flavors[: flavor_units(state, server)]
    if not (cloud and (others := [arq for arq in held if arq not in flavors])):
        return {}
    wanted = await _named_by_ports(cloud, device_id=server.id)
    if any(arq.uuid not in wanted for arq in others):  # a port's owner may edit its device_id
        wanted = await _named_by_ports(cloud)
    if any(arq.uuid in wanted for arq in flavors):  # then which one is the flavor's is not known
        others = [arq for arq in others if arq.profile != server.profile]
    return {arq: "neither its server's flavor nor a port asks for it" for arq in others if arq.uuid not in wanted}


async def _named_by_ports(cloud: Cloud, **filters: str) -> set[str]:
    try:
        return {port.binding["arq_uuid"] for port in await cloud.accelerator_ports(**filters)}
    except Unavailable as error:
        raise PortsUnknown(str(error)) from None


async def release_arq(state: State, cloud: Cloud, arq: Arq, reason: str) -> None:
    """End the binding of `arq` and its claim, unless the record has changed since it was read."""
    if state.foreign_placement and state.arqs.get(arq.uuid) == arq:
        await _unclaim_foreign(state, cloud, arq)
    drives = "".join(f" NVMe drive {name} will be erased." for name in list_drive_names(state, [arq.uuid]))
    if await state.store.write(_release, state, arq):
        log.warning("Released accelerator request %s of instance %s: %s.%s", arq.uuid, arq.instance, reason, drives)


def _release(tx: State, arq: Arq) -> bool:
    if tx.arqs.get(arq.uuid) != arq:
        return False
    arqs.remove(tx, arq)
    if (old := tx.consumers.get(str(arq.instance))) and (kept := _without(tx, arq, old.allocations)) != old.allocations:
        allocations.allocate(tx, [Claim(old.uuid, old.project, old.user, kept)])
    return True


async def _unclaim_foreign(state: State, cloud: Cloud, arq: Arq) -> None:
    old = await cloud.placement.call("GET", f"/allocations/{arq.instance}")
    held = {uuid: each["resources"] for uuid, each in old["allocations"].items()}
    if (kept := _without(state, arq, held)) != held:
        new = old | {"allocations": {uuid: {"resources": amounts} for uuid, amounts in kept.items()}}
        await cloud.placement.call("PUT", f"/allocations/{arq.instance}", new)


def _without(state: State, arq: Arq, held: dict[str, Amounts]) -> dict[str, Amounts]:
    """An instance's allocations, with no more of this ARQ's card than its other ARQs use. Safe to repeat."""
    kept = dict(held)
    others = [
        u for each in state.arqs_of_instance(arq.instance) if each.uuid != arq.uuid for u in state.units_of(each.uuid)
    ]
    for uuid in kept.keys() & folding.card(state, str(arq.provider)):
        parts = [each.uuid for each in folding.members(state, uuid)] if state.foreign_placement else [uuid]
        used = Counter(unit.shape for unit in others if state.deployables[unit.deployable].provider in parts)
        kept[uuid] = dict(Counter(kept[uuid]) & used)
    return {uuid: amounts for uuid, amounts in kept.items() if amounts}
