"""Exchanges a stopped instance's missing or failed devices, while it keeps its CPUs, memory and other devices."""

from collections.abc import Collection, Sequence
from contextlib import suppress

from msgspec.structs import replace

from splice.devices import arqs, cards, health, hosts, offering
from splice.devices.records import Deployable, Device
from splice.instances import operations, seats
from splice.instances.records import Instance, Seat, Step
from splice.instances.state import GuestState
from splice.instances.translation import ON_NODE, Want, of_profile, translate
from splice.ledger.budgets import budget_of
from splice.model.errors import Conflict, Invalid

# A new card is cleaned only once no domain names its address, so the domain first drops the old card.
DROP_OLD_DEVICES = Step("define", waits_for_devices=False)


def replace_devices(tx: GuestState, instance: Instance, include_failed: bool) -> Instance | None:
    """Bind replacements for `instance`, and return it with the new assignment. Return None if it needs none.

    A missing card is replaced if another card has taken its address, unless it is an NVMe drive: that may return with
    its data. With `include_failed`, every missing or failed device is replaced, by any that suits on the same host.
    """
    assert instance.seat
    old_devices = {device.uuid: device for _, device in seats.devices_of(tx, instance.seat) if device.missing}
    successors = {uuid: new for uuid, device in old_devices.items() if (new := _find_successor(tx, device))}
    swapped = {uuid for uuid in successors if old_devices[uuid].report.kind != "nvme"}
    arq_uuids = {instance.uuid: _list_arqs_to_replace(tx, instance.seat, swapped, include_failed)}
    if not arq_uuids[instance.uuid]:
        return None
    # The new card is offered only after every holder of the old one has released it, so they change together.
    peers = [
        peer
        for uuid in sorted({holder for uuid in swapped for holder in offering.holders(tx, old_devices[uuid])})
        if (peer := tx.instances.get(uuid)) and uuid != instance.uuid
        if not (peer.running or peer.operation or peer.unconfirmed or peer.stranded)
    ]
    arq_uuids |= {peer.uuid: _list_arqs_to_replace(tx, peer.seats[0], swapped, include_failed=False) for peer in peers}
    for uuid in set[str]().union(*arq_uuids.values()):
        arqs.remove(tx, tx.arqs[uuid])
    hosts.reap(tx)
    candidates = [each for device in successors.values() for each in tx.deployables_of(device.uuid)]
    for peer in peers:
        repaired = _bind_replacements(tx, peer, arq_uuids[peer.uuid], candidates)
        operations.begin(tx, repaired, "repair", [DROP_OLD_DEVICES, Step("define")])
    return _bind_replacements(tx, instance, arq_uuids[instance.uuid], candidates)


def _find_successor(state: GuestState, old: Device) -> Device | None:
    same_address = (each for each in state.devices_of(old.host) if each.report.address == old.report.address)
    return next((device for device in same_address if not device.missing), None)


def _list_arqs_to_replace(
    state: GuestState, assignment: Seat, swapped: Collection[str], include_failed: bool
) -> set[str]:
    return {
        uuid
        for uuid in assignment.arqs
        if any(state.deployables[unit.deployable].device in swapped for unit in state.units_of(uuid))
        or (include_failed and (state.arqs[uuid].failure or health.list_failed_devices(state, [uuid])))
    }


def _bind_replacements(
    tx: GuestState, instance: Instance, released: set[str], candidates: Sequence[Deployable]
) -> Instance:
    """Return `instance` with new ARQs for the `released` ones, on `candidates` where those suit."""
    assert instance.seat
    grants = [replace(grant, arqs=tuple(u for u in grant.arqs if u not in released)) for grant in instance.seat.grants]
    assignment = replace(instance.seat, grants=tuple(grants))
    wants = [
        want
        for index, grant in enumerate(grants)
        if grant != instance.seat.grants[index]
        for want in _list_unserved_groups(tx, instance, assignment, index)
    ]
    remaining = []
    for want in wants:
        if bound := _bind_to_candidate(tx, instance, assignment, want, candidates):
            assignment = bound
        else:
            remaining.append(_restrict_to_node(want, assignment))
    if remaining:
        assignment = seats.add_devices(
            tx, instance, assignment, remaining, f"the devices to replace in {instance.name}"
        )
    return replace(instance, seat=assignment)


def _list_unserved_groups(state: GuestState, instance: Instance, assignment: Seat, grant_index: int) -> list[Want]:
    grant = assignment.grants[grant_index]
    wants = (
        of_profile(grant.profile, state, grant_index) if grant.profile else [*translate(assignment.flavor, state).wants]
    )
    ties = {index: f"{ON_NODE}{cell.node}" for index, cell in enumerate(assignment.cells)}
    if len(seats.match_arqs(state, grant.arqs, wants, ties)) < len(grant.arqs):
        source = f"profile {grant.profile}" if grant.profile else f"flavor {assignment.flavor.name}"
        raise Conflict(
            f"The remaining devices of {instance.name} no longer match its {source}, so Splice cannot tell what to "
            "replace. Restore their traits, or resize the instance."
        )
    return [want for want in wants if want.group.ours]


def _bind_to_candidate(
    tx: GuestState, instance: Instance, assignment: Seat, want: Want, candidates: Sequence[Deployable]
) -> Seat | None:
    """Bind `want` without the solver, which does not offer a card that waits for its initial cleaning."""
    for candidate in candidates:
        node_trait = None if want.cell is None else f"{ON_NODE}{assignment.cells[want.cell].node}"
        providers = {
            resource_class: tx.providers[component.provider]
            for component in (*cards.components(tx, candidate), candidate)
            for resource_class, _ in budget_of(tx, component.provider).shapes
        }
        traits = {trait for provider in providers.values() for trait in provider.traits}
        if want.group.resources.keys() <= providers.keys() and node_trait in (None, *traits):
            shares = [(want.group.suffix, providers[name], {name: n}) for name, n in want.group.resources.items()]
            with suppress(Conflict, Invalid), tx.store.savepoint():  # it is full, or lacks a trait
                return seats.bind_shares(tx, instance, assignment, shares, [want])
    return None


def _restrict_to_node(want: Want, assignment: Seat) -> Want:
    if want.cell is None:
        return want
    required = (*want.group.required, frozenset([f"{ON_NODE}{assignment.cells[want.cell].node}"]))
    return replace(want, group=replace(want.group, required=required), cell=None)
