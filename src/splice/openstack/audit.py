"""Whatever disagrees among ARQs, allocations, servers and ports. It changes nothing."""

from collections import Counter
from collections.abc import AsyncIterator, Iterator

from splice.devices.erasure import format_erase_warning
from splice.devices.lifecycle import ArqState
from splice.devices.records import Device
from splice.devices.state import State, same_host
from splice.ledger.turns import in_turns
from splice.model.provider import Amounts
from splice.openstack import folding, mirror, orphans
from splice.openstack.cloud import Cloud, Server
from splice.protocol import Finding


async def audit(state: State, cloud: Cloud | None) -> list[Finding]:
    """Without a cloud, only ARQs and allocations are compared. Servers that Nova is working on are left out."""
    findings: list[Finding] = []
    servers: dict[str, Server] = {}
    if cloud:
        await cloud.check_sight()
        findings = [finding async for finding in _guests(state, cloud, servers)]
        findings += _also_neutrons(state, await cloud.sriov_interfaces())
    busy = {uuid for uuid, server in servers.items() if not server.settled}
    async for uuid in in_turns([each.provider for each in state.deployables.all()]):
        claims: dict[str, Amounts] | None = {c.uuid: c.allocations[uuid] for c in state.consumers_on(uuid)}
        if cloud and state.foreign_placement:
            if not folding.members(state, uuid):
                continue
            claims = await mirror.claims_on(cloud.placement, uuid)
        findings += [finding for finding in _claims(state, uuid, claims, servers) if finding.subject not in busy]
    for device in state.devices.all():
        if device.imported and (host := state.hosts[device.host]).reported:
            detail = f"The agent of {host.name} has not taken it over: {device.report.problem or 'no card matches'}."
            fix = "Select its card. If that is offered under another name, copy its traits and remove this device."
            findings.append(Finding("imported_device_unmatched", device.uuid, detail, fix))
    return findings


def _also_neutrons(state: State, interfaces: set[tuple[str, str]]) -> Iterator[Finding]:
    """Neutron's agent must know a NIC to bind its ports. Only providers of Neutron's make it count the same VFs."""
    for name, interface in sorted(interfaces):
        for host in state.hosts_named(name):
            for device in state.devices_of(host.uuid):
                if interface in device.report.interfaces and not device.missing:
                    detail = f"Neutron's SR-IOV agent on {name} also reports it, as {interface}."
                    fix = "Take it out of that agent's resource_provider_bandwidths, or out of Splice's selection."
                    yield Finding("nic_also_in_neutron", state.name_of(device), detail, fix)


def _claims(
    state: State, uuid: str, claims: dict[str, Amounts] | None, servers: dict[str, Server]
) -> Iterator[Finding]:
    if not (deployable := state.deployable_with_provider(uuid)):
        return
    name = state.providers[uuid].name
    if claims is None or state.providers[uuid].detached:
        fix = "Check that nova-compute runs there under the agent's host name. The server's log has the cause."
        yield Finding("device_not_in_placement", name, "Placement has no provider for it.", fix)
    if not (claims or state.foreign_placement or state.units_on(deployable.uuid)):
        return
    claimed = Counter({(who, shape): n for who, amounts in (claims or {}).items() for shape, n in amounts.items()})
    held = [(state.arqs[unit.arq], unit.shape) for unit in state.units_on(deployable.uuid) if unit.arq]
    if state.foreign_placement:  # Nova claims what its ARQs name, on the provider that it binds them to
        parts = [each for provider in folding.card(state, uuid) if (each := state.deployable_with_provider(provider))]
        arqs = {state.arqs[unit.arq] for each in parts for unit in state.units_on(each.uuid) if unit.arq}
        held = [(arq, arq.resource_class) for arq in arqs if arq.provider == uuid and not arq.native]
    bound = Counter((str(arq.instance), shape) for arq, shape in held)
    for (who, shape), count in (claimed - bound).items():
        fix = _format_claim_advice(state, who, servers.get(who), state.devices[deployable.device])
        yield Finding("allocation_without_arq", who, f"It has claimed {count} {shape} of {name} with no ARQ.", fix)
    for (who, shape), count in (bound - claimed).items():
        fix = "The unit is withheld all the same. If its server runs, shelve and unshelve it."
        fix += _format_instance_warning(state, who, "Shelving")
        yield Finding("arq_without_allocation", who, f"It is bound to {count} {shape} of {name} with no claim.", fix)


def _format_claim_advice(state: State, instance: str, server: Server | None, device: Device) -> str:
    """Return the advice for a claim of `instance` on `device` that has no ARQ.

    After an evacuation Nova keeps the claim on the source host until nova-compute starts there.
    """
    source_host = state.hosts[device.host].name
    if server and server.node:
        current_hosts = {server.node}
    else:
        current_hosts = {arq.hostname for arq in state.arqs_of_instance(instance) if arq.by_nova and arq.hostname}
    if not current_hosts or any(same_host(name, source_host) for name in current_hosts):
        advice = "Shelve and unshelve its server. If it has none, delete the allocation."
        return advice + _format_instance_warning(state, instance, "Shelving")
    advice = (
        f"Its server is now on {min(current_hosts)}, as after an evacuation. "
        f"Start nova-compute on {source_host}, which removes the old guest and this claim."
    )
    if device.report.kind == "nvme":
        advice += f" The NVMe drive {state.name_of(device)} is erased as soon as no guest on {source_host} uses it."
    return advice


def _format_instance_warning(state: State, instance: str, action: str) -> str:
    """Return the erase warning for an `action` that releases every ARQ of `instance`."""
    return format_erase_warning(state, [arq.uuid for arq in state.arqs_of_instance(instance)], action)


async def _guests(state: State, cloud: Cloud, servers: dict[str, Server]) -> AsyncIterator[Finding]:
    """Fills `servers` with what Nova says."""
    held = orphans.by_instance(arq for arq in state.arqs.rows.values() if not arq.native)
    servers |= {server.id: server for server in await cloud.servers()}
    for instance, arqs in held.items():
        server = servers.get(instance) or await cloud.server(instance)  # the list omits those of a cell that is down
        lost = await orphans.among(state, cloud, arqs, server)
        for arq in [arq for arq in arqs if state.arqs.get(arq.uuid) == arq]:
            if arq in lost:
                by_hand = "Nova is not known to have bound it, so it stays. Delete it with a service token."
                fix = "Splice releases it once two sweeps have found this." if arq.by_nova else by_hand
                fix += format_erase_warning(state, [arq.uuid])
                yield Finding("orphaned_arq", arq.uuid, f"It is bound to {instance}, but {lost[arq]}.", fix)
            elif server and server.settled and not same_host(str(arq.hostname), str(server.node)):
                detail = f"It is bound on {arq.hostname}, but server {instance} is on {server.node}."
                fix = "Shelve and unshelve the server." + _format_instance_warning(state, instance, "Shelving")
                yield Finding("arq_on_another_host", arq.uuid, detail, fix)
    for server in servers.values():
        if server.profile and server.settled and server.node:
            both = {arq.uuid: arq for arq in (*held.get(server.id, ()), *state.arqs_of_instance(server.id))}.values()
            count = sum(arq.profile == server.profile and arq.state is ArqState.BOUND for arq in both)
            if count < max(1, orphans.flavor_units(state, server)):
                detail = f"Its flavor asks for profile {server.profile}, and {count} of its ARQs are bound."
                fix = "Evacuate it, or build it anew from a snapshot."
                fix += _format_instance_warning(state, server.id, "Evacuating or deleting it")
                yield Finding("server_without_arq", server.id, detail, fix)
    for port in await cloud.accelerator_ports():
        named = state.arqs.get(uuid := port.binding["arq_uuid"])
        owner = servers.get(named.instance or "") if named else None
        if named and owner and owner.settled and port.device_id != owner.id:
            detail = f"It names the ARQ {uuid} of server {owner.id}, but its device_id is {port.device_id!r}."
            fix = "Set its device_id back, or delete the port."
            fix += format_erase_warning(state, [named.uuid], "Deleting the port")
            yield Finding("port_of_another_server", port.id, detail, fix)
        elif port.device_id and not named:
            detail = f"It names the ARQ {uuid} of server {port.device_id}, which does not exist."
            fix = "Delete the port, or build its server anew."
            fix += _format_instance_warning(state, port.device_id, "Deleting the server")
            yield Finding("port_without_arq", port.id, detail, fix)
