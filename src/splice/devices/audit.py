"""Audit findings about hosts, identities and restores."""

from collections.abc import Iterator
from datetime import UTC, datetime

from splice.devices import offering
from splice.devices.erasure import format_erase_warning
from splice.devices.records import Device, Host
from splice.devices.state import State
from splice.protocol import Finding


def list_findings(state: State) -> Iterator[Finding]:
    for host in state.hosts.all():
        if not host.retired:
            yield from _list_host_findings(host)
    for device in state.duplicate_devices(True):
        if original := state.devices.get(device.duplicate_of or ""):
            yield _describe_duplicate(state, device, original)
    for arq in state.arqs.all():
        if arq.superseded and arq.failure and arq.instance:
            detail = f"Its {arq.resource_class} on {arq.hostname} is no longer bound: {arq.failure}."
            arq_uuids = [other.uuid for other in state.arqs_of_instance(arq.instance)]
            if arq.guest:
                fix = f"Stop it, and run `splice instance start {arq.guest} --replace-devices` to get another device."
            elif arq.native:
                fix = f"Run `splice request delete {arq.instance}`, and request a device again if it is still needed."
                fix += format_erase_warning(state, arq_uuids, "The delete")
            else:
                fix = "If Nova still has this server, shelve and unshelve it."
                fix += format_erase_warning(state, arq_uuids, "Shelving")
            yield Finding("binding_superseded", arq.instance, detail, fix)
    for unit in state.units.all():
        if unit.moved_from and unit.arq and (arq := state.arqs[unit.arq]).instance and not arq.guest:
            name = state.name_of(state.devices[state.deployables[unit.deployable].device])
            detail = f"Its device {name} was at {unit.moved_from} when it was bound."
            fix = "Hard reboot its server." if arq.by_nova else "Put the request's new <hostdev> XML into its domain."
            yield Finding("device_moved", arq.instance, detail, fix)


def _list_host_findings(host: Host) -> Iterator[Finding]:
    if host.problem:
        fix = "Nothing of the host is offered until its agent can report again. The agent's log has the details."
        yield Finding("agent_cannot_report", host.name, host.problem, fix)
    if host.duplicate_agent_at:
        refused_at = datetime.fromtimestamp(host.duplicate_agent_at, UTC).isoformat(timespec="seconds")
        fix = (
            "Stop the agent on the other machine, or give it another name: it would take this host over at the reset. "
            "Remove the agent's state directory from the image or copy that it started from. "
            f"Then run `splice host reset {host.name}` while its own agent is running and has an enrolment token."
        )
        yield Finding("duplicate_agent", host.name, f"A second agent used its credential at {refused_at}.", fix)


def _describe_duplicate(state: State, device: Device, original: Device) -> Finding:
    old_host, new_host = state.hosts[original.host].name, state.hosts[device.host].name
    detail = f"The same card is on record as {state.name_of(original)}, so it is not offered."
    fix = f"If both hosts can reach the device, select it on only one. If {new_host} is {old_host} under a new name, "
    fix += f"stop its agent, run `splice host retire {new_host}` and `splice host reset {old_host}`, and start the "
    fix += f"agent as {old_host} with an empty state directory."
    if holders := offering.holders(state, original):
        fix += f" If the card was moved, release {', '.join(sorted(holders))}."
    if device.holds_data:
        fix += " The drive is erased before its next use."
    return Finding("duplicate_serial", state.name_of(device), detail, fix)
