"""A host's identity, and what operators do to hosts and devices."""

from collections.abc import Mapping

from msgspec.structs import replace

from splice.devices import arqs, erasure, offering, tokens
from splice.devices.records import Deployable, Device, Host
from splice.devices.state import State, new_uuid, same_host, short
from splice.ledger import allocations, budgets, providers
from splice.ledger.allocations import Claim
from splice.model.errors import Conflict
from splice.model.tree import lineage


def enrol(tx: State, name: str, secret: str) -> None:
    """The secret becomes the host's identity. A host that has no credential is taken over, with all that it holds."""
    if caller := tokens.identify(tx, secret):
        if caller.host:
            return
        raise Conflict("That secret is already a token. A host needs one of its own.")
    named = [host for host in tx.hosts_named(name) if host.name == name or not host.credential]
    if len(named) > 1:
        raise Conflict(f"{name} could be {' or '.join(host.name for host in named)}. Give the agent the full name.")
    if named and named[0].credential:
        raise _name_taken(name)
    host = named[0] if named else Host(new_uuid(), tx.clock(), name)
    tx.hosts.put(replace(host, credential=tokens.digest(secret), reported=False, sent={}, agent_id=""))


def reset(tx: State, name: str) -> Host:
    """Revoke a host's credential, so that the next agent with its name takes its place."""
    return _update(tx, replace(tx.host(name), credential=None, silent=True, problem=None, duplicate_agent_at=None))


def set_problem(tx: State, host_uuid: str, problem: str) -> None:
    """Withhold a host whose agent cannot report, until a report is accepted."""
    _update(tx, replace(tx.hosts[host_uuid], problem=problem, silent=True, reported=False))


def keep_order(tx: State, uuid: str, kind: str, sent: float) -> None:
    """A server that was stalled may take in a report after another server has taken a newer one."""
    host = tx.hosts[uuid]
    if sent < host.sent.get(kind, 0):
        raise Conflict(f"A newer report of {host.name} has come already. Send the present one.", "late_report")
    tx.hosts.put(replace(host, sent=host.sent | {kind: sent}))


def rename(tx: State, host: Host, name: str) -> Host:
    if name == host.name:
        return host
    if any(other.uuid != host.uuid and same_host(name, other.name) for other in tx.hosts_like(short(name))):
        raise _name_taken(name)
    if host.own_root and host.root and tx.visible(host.root):
        providers.update(tx, host.root, name)
        for number, place in host.places.items():
            if number >= 0 and tx.visible(place.provider):
                providers.update(tx, place.provider, f"{name}_numa{number}")
    return tx.hosts.put(replace(host, name=name))


def name_providers(tx: State, host: Host) -> None:
    """Name each provider HOST_KEY. A card that has been replaced gives its name up."""
    parts = offering.deployables_of(tx, host)
    present = {each.report.key for each in parts if not (each.missing or tx.devices[each.device].missing)}
    wanted = {}
    for each in parts:
        replaced = each.report.key in present and (each.missing or tx.devices[each.device].missing)
        wanted[each.provider] = f"{host.name}_{each.report.key}" + f"_old{each.number}" * replaced
    renames = {uuid: name for uuid, name in wanted.items() if tx.providers[uuid].name != name}
    while blocked := [u for u, name in renames.items() if (o := tx.provider_named(name)) and o.uuid not in renames]:
        del renames[blocked[0]]
    for uuid in renames:  # names are unique, and two cards may have exchanged theirs
        tx.providers.put(replace(tx.providers[uuid], name=uuid))
    for uuid, name in renames.items():
        tx.providers.put(replace(tx.providers[uuid], name=name))


def set_drained(tx: State, name: str, drained: bool) -> Host:
    return _update(tx, replace(tx.host(name), drained=drained))


def set_silent(tx: State, silent: Mapping[str, bool]) -> None:
    for uuid, value in silent.items():
        _update(tx, replace(tx.hosts[uuid], silent=value))


def retire(tx: State, name: str, force: bool) -> None:
    """Remove a host. Forced, it ends the bindings and allocations on this host, and on no other."""
    host = tx.host(name)
    here = {each.provider for each in offering.deployables_of(tx, host)}
    blockers = {who for device in tx.devices_of(host.uuid) for who in offering.holders(tx, device)}
    if blockers and not force:
        raise Conflict(
            f"{host.name} has devices held by {', '.join(sorted(blockers))}. "
            "Release them, or use --force if the host is gone for good."
            + erasure.format_erase_warning(tx, (u.arq for u in tx.units_on(host.uuid) if u.arq), "Releasing them")
        )
    for unit in tx.units_on(host.uuid):
        if unit.arq:
            arqs.fail(tx, tx.arqs[unit.arq], f"its host {host.name} was retired")
    if force and (root := tx.visible(host.root or "")):
        here.update(p.uuid for p in tx.tree(root.root) if root.uuid in lineage(p, tx.providers.rows))
    for each in {c.uuid: c for uuid in here for c in tx.consumers_on(uuid)}.values():
        elsewhere = {uuid: amounts for uuid, amounts in each.allocations.items() if uuid not in here}
        allocations.allocate(tx, [Claim(each.uuid, each.project, each.user, elsewhere)])
    for device in tx.devices_of(host.uuid):
        remove_device(tx, device)
    for uuid in {place.provider for place in host.places.values()} - {host.root}:
        if tx.visible(uuid):
            providers.delete(tx, uuid)
    if host.own_root and host.root and len(tx.tree(host.root)) == 1 and host.root not in tx.forest.used:
        providers.delete(tx, host.root)
    tx.hosts.put(replace(host, retired=True, root=None))  # the record stays, so that its agent is told why


def set_disabled(tx: State, name: str, disabled: bool) -> Device:
    device = tx.devices.put(replace(tx.device(name), disabled=disabled, updated=tx.clock()))
    offering.refresh(tx, device)
    return device


def forget(tx: State, name: str) -> None:
    device = tx.device(name)
    if not device.missing:
        raise Conflict(f"{name} is still reported. Take it out of its agent's configuration first.")
    if holders := offering.holders(tx, device):
        raise Conflict(f"{name} is held by {', '.join(sorted(holders))}. It goes by itself when that is released.")
    remove_device(tx, device)


def reap(tx: State) -> None:
    """Remove the devices that went missing under a holder who has now let go."""
    for device in tx.leaving(True):
        if not offering.holders(tx, device):
            _adopt_anew(tx, device) if device.imported else remove_device(tx, device)
            offering.refresh_host(tx, tx.hosts[device.host])


def _adopt_anew(tx: State, device: Device) -> None:
    """Its units were a guess. The next report takes the card in as a free one, and so has it cleaned."""
    for deployable in tx.deployables_of(device.uuid):
        for unit in tx.units_on(deployable.uuid):
            tx.units.drop(unit)
        budget = budgets.budget_of(tx, deployable.provider)
        budgets.store(tx, tx.providers[deployable.provider], replace(budget, holds=()))
    tx.devices.put(replace(device, leaving=False))
    tx.hosts.put(replace(tx.hosts[device.host], reported=False))


def remove_device(tx: State, device: Device) -> None:
    """Should it come back, it is new, and so is cleaned before use."""
    for deployable in tx.deployables_of(device.uuid):
        remove_deployable(tx, deployable)
    tx.devices.drop(device)


def remove_deployable(tx: State, deployable: Deployable) -> None:
    for unit in tx.units_on(deployable.uuid):
        tx.units.drop(unit)
    for attribute in tx.attributes_of(deployable.uuid):
        tx.attributes.drop(attribute)
    provider = tx.providers[deployable.provider]
    for child in [each for each in tx.tree(provider.root) if each.parent == provider.uuid]:
        providers.update(tx, child.uuid, child.name, provider.parent)
    tx.providers.drop(provider)
    tx.deployables.drop(deployable)


def _update(tx: State, host: Host) -> Host:
    offering.refresh_host(tx, tx.hosts.put(host))
    return host


def _name_taken(name: str) -> Conflict:
    return Conflict(
        f"Another machine is enrolled as {name}. If this is the same machine with a new state directory, run "
        f"`splice host reset {name}`, which keeps its bindings. Otherwise give this one another name."
    )
