"""Accelerator requests: creating, binding, unbinding and deleting them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from splice.devices import bitstreams, cards, erasure, offering, serving, units
from splice.devices.cards import Places
from splice.devices.lifecycle import ARQ, ArqState, Event, UnitState
from splice.devices.records import Arq, Deployable
from splice.devices.state import State, new_uuid, same_host
from splice.devices.tokens import Caller
from splice.ledger import budgets
from splice.model import profile as specs
from splice.model.budget import Hold
from splice.model.errors import Conflict, Forbidden, Invalid, NoFit, NotFound, OverQuota
from splice.model.profile import Profile, Spec
from splice.model.provider import beyond_nova

MAX_UNBOUND_PER_PROJECT = 10_000  # hardware and quotas limit only the ARQs that are bound
NEEDS_SERVICE = (
    "This operation requires a service token, because the guest would keep the device. Use the Compute API: "
    "deleting or shelving a server releases its accelerators. If Nova itself gets this answer, set "
    "[service_user] send_service_user_token = true in its configuration."
)


class Target(Struct, frozen=True):
    hostname: str
    provider: str
    instance: str
    project: str | None = None


def find(state: State, uuid: str, caller: Caller) -> Arq:
    """Nova acts with the token of whoever asked it, who need not be the owner, so a service sees every ARQ."""
    arq = state.arqs.get(uuid)
    if arq is None or not (caller.service or caller.owns(arq.project)):
        raise NotFound(f"There is no accelerator request {uuid}.")
    if not caller.service:
        caller.check_creator(arq.user, f"accelerator request {uuid}")
    return arq


def of_instance(state: State, instance: str, caller: Caller) -> list[Arq]:
    return [arq for arq in state.arqs_of_instance(instance) if caller.service or caller.owns(arq.project)]


def create(tx: State, name: str, caller: Caller) -> list[Arq]:
    """One for each unit of each group."""
    profile = tx.profile(name)
    return [
        tx.arqs.put(blank(tx, profile, number, resource_class, caller))
        for number, spec in enumerate(profile.groups)
        for resource_class, amount in specs.amounts(spec).items()
        for _ in range(amount)
    ]


def blank(tx: State, profile: Profile, group: int, resource_class: str, caller: Caller) -> Arq:
    owner = caller.project or "", caller.user
    if tx.unbound_arq_counts[owner[0]] >= MAX_UNBOUND_PER_PROJECT and not caller.admin:
        raise OverQuota(
            f"Project {owner[0]} may have {MAX_UNBOUND_PER_PROJECT:,} accelerator requests that hold no device. "
            "Delete unused ones (`openstack accelerator arq list`) and failed requests (`splice request list`)."
        )
    return Arq(new_uuid(), tx.clock(), profile.name, group, resource_class, *owner, by_nova=caller.service)


def bind(tx: State, targets: Mapping[str, Target], caller: Caller) -> None:
    """All or none. Repeating a bind that succeeded changes nothing."""
    wanted = []
    for uuid, target in targets.items():
        arq, deployable = find(tx, uuid, caller), _deployable(tx, target)
        if (arq.state, Event.BIND) in ARQ and not arq.native:
            wanted.append((arq, deployable, target))
        elif arq.native or (arq.provider, arq.instance) != (target.provider, target.instance):
            message = f"Accelerator request {uuid} is {arq.state} for instance {arq.instance}. Unbind it first."
            raise Conflict(message + erasure.format_erase_warning(tx, [uuid]))
    for _, deployable, target in wanted:
        _make_way(tx, target.instance, tx.devices[deployable.device].host, targets, caller)
    # On a card of several components, an ARQ must not take a claim that is another's only way.
    due = [
        (target.instance, _places(tx, each, arq.profile, arq.group, arq.resource_class)) for arq, each, target in wanted
    ]
    for number, (arq, deployable, target) in enumerate(wanted, 1):
        rest = [unit for instance, places in due[number:] if instance == target.instance for unit in places]
        later = [rest, rest + _yet_to_come(tx, arq, deployable, target.instance, targets)] if due[number - 1][1] else []
        consumer = tx.consumers.get(target.instance)
        project = target.project or (consumer.project if consumer else arq.project)
        arq = replace(arq, project=project, by_nova=caller.service)
        hold(tx, arq, deployable, target.hostname, target.instance, later=later)


def _places(state: State, named: Deployable, profile: str, group: int, resource_class: str) -> list[Places]:
    if not cards.components(state, named)[1:]:
        return []
    return cards.places(state, named, *serving.demand(state, state.profile(profile).groups[group], resource_class))


def _yet_to_come(state: State, arq: Arq, named: Deployable, instance: str, binding: Collection[str]) -> list[Places]:
    """The units of the groups of an ARQ's profile that a later call may bind on this card."""
    known = [*state.arqs_of_instance(instance), *(state.arqs[uuid] for uuid in binding)]
    seen, top = {each.group for each in known if each.profile == arq.profile}, state.deployables.get(named.parent or "")
    return [
        unit
        for number, spec in enumerate(state.profile(arq.profile).groups)
        if number not in seen
        for name, amount in specs.amounts(spec).items()
        for unit in _places(state, top or named, arq.profile, number, name) * amount
    ]


def hold(
    tx: State,
    arq: Arq,
    named: Deployable,
    hostname: str,
    instance: str,
    spec: Spec | None = None,
    among: Sequence[Deployable] = (),
    later: Sequence[Sequence[Places]] = (),
) -> None:
    """Bind one ARQ to a unit of a deployable, or of its card, with all that its function needs besides.

    `spec` is its group, where that is not from a profile. `among` and `later` are as in `cards.choose`.
    """
    spec = tx.profile(arq.profile).groups[arq.group] if spec is None else spec
    spec, taking = serving.demand(tx, spec, arq.resource_class)
    # A stock Placement chose the device, and may know of a trait that an operator has only just set.
    lax = arq.by_nova and tx.foreign_placement
    chosen = cards.choose(tx, named, among or cards.components(tx, named), spec, taking, instance, lax, later)
    name = arq.resource_class
    if tx.function_for(name) and serving.base(tx, chosen[name], name) == name:
        raise Conflict(f"{tx.providers[named.provider].name} no longer serves the function {name}. Choose again.")
    wanted = serving.wanted(tx, chosen[name], name) or specs.wanted(spec)
    if wanted:
        _check_region(tx, named, chosen, wanted)
    taken = {name: _occupy(tx, arq, chosen[name], name, instance) for name in taking}
    own = [name for name, (_, new) in taken.items() if new]
    claims = {"own_claim": arq.resource_class in own, "own_asides": tuple(n for n in own if n != arq.resource_class)}
    where = {"hostname": hostname, "provider": named.provider, "instance": instance}
    arq = _after(tx, arq, Event.BIND, failure=None, superseded=False, announce=False, wanted=wanted, **claims, **where)
    for name, (slots, _) in taken.items():
        units.take(tx, chosen[name], slots, arq)
    follow(tx, arq)


def _check_region(state: State, named: Deployable, chosen: Mapping[str, Deployable], wanted: Sequence[str]) -> None:
    regions = [each for name, each in chosen.items() if serving.is_region(each, serving.base(state, each, name))]
    if not regions:
        name = state.providers[named.provider].name
        raise Conflict(f"The {' and '.join(chosen)} of {name} cannot be programmed with {bitstreams.spelt(wanted)}.")
    if not (bitstreams.fitting(state, wanted, regions[0]) or bitstreams.may_come(state, wanted)):
        raise Conflict(f"Nothing was bound: {bitstreams.misfit(state, wanted, regions[0])}.")


def _occupy(tx: State, arq: Arq, deployable: Deployable, resource_class: str, instance: str) -> tuple[Hold, bool]:
    provider = tx.providers[deployable.provider]
    root_traits = tx.providers[provider.root].traits if provider.guarded else None
    if arq.by_nova and (reason := beyond_nova(provider.traits, root_traits)):
        raise Conflict(f"{provider.name} cannot be bound for Nova: {reason}.")
    if taken := budgets.occupy(tx, provider.uuid, resource_class, instance, arq.project, arq.user):
        return taken
    reason = offering.hindrance(tx, tx.devices[deployable.device]) or "`splice device show` says who holds it"
    raise NoFit(f"{provider.name} has no free {resource_class}: {reason}.")


def follow(tx: State, arq: Arq) -> None:
    """Store an ARQ, as Bound if all its units are."""
    lead, *aside = held = tx.units_of(arq.uuid)
    if all(unit.state is UnitState.BOUND for unit in held):
        _advance(tx, arq, Event.PREPARED, handle=lead.handle, announce=arq.by_nova)
        for unit in aside:
            tx.units.put(replace(unit, lead=lead.uuid))
    else:
        tx.arqs.put(arq)


def fail(tx: State, arq: Arq, reason: str) -> None:
    """A failed bind holds no device. A request of our own fails as a whole."""
    for each in tx.arqs_of_instance(arq.instance) if arq.native and not arq.guest else [arq]:
        if (each.state, Event.FAILED) in ARQ:
            _let_go(tx, each)
            _advance(tx, each, Event.FAILED, handle=None, own_claim=False, failure=reason, announce=each.by_nova)


def unbind(tx: State, uuids: Sequence[str], caller: Caller) -> None:
    for arq in [find(tx, uuid, caller) for uuid in uuids]:
        _check_release(tx, arq, caller)
        _let_go(tx, arq)
        cleared = dict.fromkeys(("hostname", "provider", "instance", "handle", "handle_uuid", "failure"))
        _advance(tx, arq, Event.RELEASE, own_claim=False, announce=False, **cleared)


def delete(tx: State, uuids: Sequence[str], caller: Caller) -> list[str]:
    """Return the uuids that were not found. The others are deleted all the same, because Nova never asks twice."""
    unknown = []
    for uuid in dict.fromkeys(uuids):
        try:
            arq = find(tx, uuid, caller)
        except NotFound:
            unknown.append(uuid)
            continue
        _check_release(tx, arq, caller)
        remove(tx, arq)
    return unknown


def delete_of_instance(tx: State, instance: str, caller: Caller) -> None:
    delete(tx, [arq.uuid for arq in of_instance(tx, instance, caller)], caller)


def remove(tx: State, arq: Arq) -> None:
    """The ARQ vanishes at once. Cleaning belongs to the unit."""
    _let_go(tx, arq)
    tx.arqs.drop(arq)


def _advance(tx: State, arq: Arq, event: Event, **changes: Any) -> Arq:
    return tx.arqs.put(_after(tx, arq, event, **changes))


def _after(state: State, arq: Arq, event: Event, **changes: Any) -> Arq:
    return replace(arq, state=ARQ[arq.state, event], updated=state.clock(), **changes)


def _let_go(tx: State, arq: Arq) -> None:
    for unit in tx.units_of(arq.uuid):
        units.release(tx, unit, unit.shape in arq.own_asides if unit.aside else arq.own_claim)


def _format_erase_warning(state: State, instance: str | None) -> str:
    arq_uuids = (arq.uuid for arq in state.arqs_of_instance(instance))
    return erasure.format_erase_warning(state, arq_uuids, "Releasing its devices")


def _check_release(state: State, arq: Arq, caller: Caller) -> None:
    if arq.guest:
        raise Conflict(
            f"{arq.uuid} is a device of instance {arq.guest}, which would keep it. "
            f"Use `splice instance detach {arq.guest}`, or `resize` or `delete`."
            + _format_erase_warning(state, arq.instance)
        )
    if arq.native:
        message = f"{arq.uuid} is part of a request. Release all of it: `splice request delete {arq.instance}`."
        raise Conflict(message + _format_erase_warning(state, arq.instance))
    if arq.instance and not caller.service and (arq.by_nova or caller.keystone):
        raise Forbidden(NEEDS_SERVICE + _format_erase_warning(state, arq.instance))


def _deployable(tx: State, target: Target) -> Deployable:
    deployable = tx.deployable_with_provider(target.provider)
    if deployable is None or not tx.visible(target.provider):
        raise Invalid(
            f"device_rp_uuid: no device has the provider {target.provider}. "
            "Use one from `splice device show`, or a uuid from `openstack accelerator deployable list`."
        )
    host, provider = tx.hosts[tx.devices[deployable.device].host], tx.providers[target.provider]
    if not (same_host(target.hostname, host.name) or target.hostname == tx.providers[host.root or provider.root].name):
        raise Invalid(f"hostname: {provider.name} is on {host.name}, not on {target.hostname}. Correct one of them.")
    return deployable


def _make_way(tx: State, instance: str, host: str, binding: Mapping[str, Target], caller: Caller) -> None:
    """Deal with what the instance already has. Nova attaches every ARQ listed, and reschedules without deleting."""
    earlier = [arq for arq in tx.arqs_of_instance(instance) if arq.uuid not in binding]
    consumer = tx.consumers.get(instance)
    if not caller.service:
        if not all(caller.owns(each.project) for each in (*earlier, consumer) if each):
            raise Forbidden(f"instance_uuid: {instance} belongs to another project.")
        if any(arq.by_nova for arq in earlier):
            raise Forbidden(NEEDS_SERVICE + _format_erase_warning(tx, instance))
    for arq in earlier:
        unit = tx.unit_with_arq(arq.uuid)
        if caller.service and arq.by_nova and (unit is None or unit.host != host):
            remove(tx, arq)
        elif caller.service or arq.native or (unit and unit.host != host):
            raise Conflict(
                f"Instance {instance} already has accelerator requests on {arq.hostname}. Delete them first."
                + _format_erase_warning(tx, instance)
            )


def shown_state(arq: Arq, caller: Caller) -> ArqState:
    """Nova takes BindFailed for finished and would boot without the device. It learns of a failure by event."""
    hidden = arq.state is ArqState.BIND_FAILED and arq.by_nova and caller.service
    return ArqState.BIND_STARTED if hidden else arq.state
