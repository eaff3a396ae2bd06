"""Which units of a device are offered, and in which tree."""

from collections.abc import Collection

from msgspec.structs import replace

from splice.devices import cards, serving
from splice.devices.lifecycle import UnitState
from splice.devices.records import Deployable, Device, Host, Place
from splice.devices.state import State, best_named, new_uuid, short
from splice.ledger import budgets, providers
from splice.model.budget import union
from splice.model.provider import DISABLED, Provider
from splice.model.wiring import link_hints

# Nova deletes a host's providers from the leaves up. One that came straight back would stop it deleting the root.
REATTACH_AFTER = 15.0


def holders(state: State, device: Device) -> set[str]:
    """The consumers that have claimed or bound any of a device."""
    holds = [h for each in state.deployables_of(device.uuid) for h in budgets.budget_of(state, each.provider).holds]
    return {consumer for hold in holds for consumer in (hold.claim, hold.user) if consumer}


def hindrance(state: State, device: Device, host: Host | None = None) -> str | None:
    """Why nothing of a device is offered, and what would change that."""
    host = host or state.hosts[device.host]
    if device.imported:
        return device.report.problem or f"it was imported, and no agent on {host.name} has reported it yet"
    if device.missing:
        return "its host no longer reports it"
    if device.duplicate_of:
        return describe_duplicate(state, device)
    if device.disabled:
        return "it is disabled; `splice device enable` offers it again"
    if device.report.problem:
        return device.report.problem
    if host.problem:
        return f"the agent of {host.name} cannot report; `splice host show {host.name}` gives the reason"
    if host.silent:
        return f"the agent of {host.name} is silent; start it"
    if host.drained:
        return f"{host.name} is drained; `splice host resume` offers it again"
    if any(old.host == host.uuid and old.report.address == device.report.address for old in state.leaving(True)):
        return "a guest still holds the card that was at this address; start its instance, or release its request"
    return None


def describe_duplicate(state: State, device: Device) -> str | None:
    """Say why `device` is withheld for another record of the same card, and what would end that."""
    if not device.duplicate_of:
        return None
    if not (original := state.devices.get(device.duplicate_of)):
        return "it was recorded on another host, and is offered after its agent's next report"
    name = state.name_of(original)
    prefix = f"the same card is on record as {name}"
    if holders(state, original):
        return f"{prefix}, which is still allocated; `splice audit` says how to resolve this"
    return f"{prefix}; it is offered once that host is silent or no longer reports the card"


def offline(state: State, deployable: Deployable, hindered: bool) -> int:
    """The slots that are not offered."""
    report, units = deployable.report, state.units_on(deployable.uuid)
    slots = union(obstacle.slots for obstacle in report.obstacles) & ~union(unit.slots for unit in units)
    slots |= union(unit.slots for unit in units if unit.state is UnitState.QUARANTINED)
    if hindered or deployable.missing:
        slots |= union(each for shape in report.shapes for each in shape.placements)
    return slots


def refresh(tx: State, device: Device) -> None:
    """Restate a device's budgets, after any change that bears on what is offered."""
    hindered, place = hindrance(tx, device), _place(tx.hosts[device.host], device)
    card = device.report
    links = link_hints(card.kind, card.numa_node, card.root_port, card.switch, card.nvlinks)
    for deployable in tx.deployables_of(device.uuid):
        report, withheld = deployable.report, offline(tx, deployable, bool(hindered))
        traits = report.traits + (place.traits if place else ())
        shapes, terms, hints = serving.offer(tx, deployable, traits)
        budgets.describe(tx, deployable.provider, shapes, traits, withheld, terms, (*hints, *links))


def refresh_card(tx: State, deployable: Deployable) -> None:
    for each in cards.components(tx, deployable):
        refresh(tx, tx.devices[each.device])


def refresh_classes(tx: State, classes: Collection[str]) -> None:
    for deployable in tx.deployables.all():
        if any(shape.resource_class in classes for shape in deployable.report.shapes):
            refresh(tx, tx.devices[deployable.device])


def follow_traits(tx: State, changes: list[tuple[Provider | None, Provider | None]]) -> None:
    """A trait that an operator gives a device may decide whether it serves a function."""
    for old, new in changes if tx.functions.rows else ():
        if old and new and old.traits != new.traits and (deployable := tx.deployable_with_provider(new.uuid)):
            refresh_card(tx, deployable)


def refresh_host(tx: State, host: Host) -> None:
    for device in tx.devices_of(host.uuid):
        refresh(tx, device)
    if host.places and (root := tx.visible(host.root or "")):
        closed = [DISABLED] * host.closed
        providers.set_traits(tx, root.uuid, [*(trait for trait in root.traits if trait != DISABLED), *closed])


def _place(host: Host, device: Device) -> Place | None:
    return host.places.get(-1 if device.report.numa_node is None else device.report.numa_node, host.places.get(-1))


def deployables_of(state: State, host: Host) -> list[Deployable]:
    return [each for device in state.devices_of(host.uuid) for each in state.deployables_of(device.uuid)]


def attach(tx: State, host: Host) -> None:
    """Hang a host's providers under its root, or record what they wait for."""
    known = tx.visible(host.root) if host.root else None
    root, waiting = (known, None) if known else _find_root(tx, host)
    own = host.own_root if known else bool(root is None and waiting is None)
    if root is None and waiting is None:
        root = providers.create(tx, new_uuid(), host.name)
    for deployable in sorted(deployables_of(tx, host), key=lambda each: bool(each.parent)):
        if not root:
            break
        provider = tx.providers[deployable.provider]
        place = _place(host, tx.devices[deployable.device])
        parent = place.provider if place and tx.visible(place.provider) else root.uuid
        if (top := tx.deployables.get(deployable.parent or "")) and not tx.visible(parent := top.provider):
            continue
        if not provider.detached:
            ours = top or provider.parent == root.uuid or tx.deployable_with_provider(provider.parent)
            if ours and provider.parent != parent:
                providers.update(tx, provider.uuid, provider.name, parent)
            continue
        if known and provider.root == root.root and abs(tx.clock() - provider.updated) < REATTACH_AFTER:
            continue
        if tx.provider_named(provider.name):
            waiting = f"another provider is named {provider.name}, so Nova or Cyborg may be offering that device"
        else:
            providers.revise(tx, provider, detached=False, parent=parent, root=root.root, guarded=not own)
    tx.hosts.put(replace(host, root=root.uuid if root else None, own_root=own, waiting=waiting))


def _find_root(tx: State, host: Host) -> tuple[Provider | None, str | None]:
    """The root, or why the host must wait. Neither means that Splice may make one."""
    unclaimed = [root for root in tx.roots_like(short(host.name)) if not tx.host_with_root(root.uuid)]
    found = best_named(host.name, unclaimed, lambda root: root.name)
    if len(found) == 1:
        return found[0], None
    if found:
        return None, f"its root could be {' or '.join(root.name for root in found)}; give the agent the full name"
    if tx.nova_roots:
        return None, f"Nova has not created a root provider named {host.name} (or use --only accelerator)"
    return None, f"the provider named {host.name} is not a free root" if tx.provider_named(host.name) else None
