"""Domains that are marked as instances, but that the records lack or have on another host, as after a restore."""

from collections.abc import Iterator

from msgspec.structs import replace

from splice.devices.records import Host
from splice.hosting import NO_DOMAIN, UnmanagedDomain
from splice.instances.records import Instance
from splice.instances.state import GuestState
from splice.model.errors import Conflict
from splice.protocol import Finding

_RELOCATIONS = ("resize", "move", "revert")
_UNGUARDED_OPERATIONS = ("create", "delete", "stop", "rescue")  # none of them starts an existing instance


def list_findings(state: GuestState) -> Iterator[Finding]:
    for hypervisor in state.hypervisors.all():
        host = state.hosts[hypervisor.uuid]
        for domain in hypervisor.report.unmanaged:
            if not domain.instance:
                continue
            status = "runs" if domain.running else "is defined"
            if not (instance := state.instances.get(domain.instance)):
                detail = f"On {host.name}, the domain {domain.name} {status} as an instance that has no record."
                fix = f"Its CPUs and memory are not offered. {_format_adoption(host, domain, 'FLAVOR')}"
                yield Finding("instance_without_record", domain.instance, detail, fix)
            elif instance.home and _is_misplaced(instance, host.uuid):
                detail = f"{instance.name} is recorded on {state.hosts[instance.home.host].name}, "
                detail += f"but its domain {status} on {host.name}."
                yield Finding("instance_on_other_host", instance.uuid, detail, _format_fix(instance, host, domain))


def find_other_copy(state: GuestState, instance: Instance) -> tuple[Host, UnmanagedDomain] | None:
    """Return a domain of `instance` on a host where it should not be."""
    for hypervisor in state.hypervisors_with_mark(instance.uuid):
        if _is_misplaced(instance, hypervisor.uuid):
            domain = next(domain for domain in hypervisor.report.unmanaged if domain.instance == instance.uuid)
            return state.hosts[hypervisor.uuid], domain
    return None


def check_single_copy(state: GuestState, instance: Instance, operation_kind: str) -> None:
    """Refuse an operation that could start `instance` while another host has it."""
    if operation_kind in _UNGUARDED_OPERATIONS:
        return
    if copy := find_other_copy(state, instance):
        raise Conflict(f"{instance.name} has a domain on {copy[0].name}. {_format_fix(instance, *copy)}")
    for host in state.closed_hosts(True) if instance.stranded else ():  # it would be defined from its stored XML
        if host.places and not host.reported:
            raise Conflict(
                f"{host.name} has not reported since the database was restored, and may run {instance.name}. "
                f"Start its agent, or if it is gone, run `splice host retire {host.name} --force`."
            )


def check_name(state: GuestState, name: str) -> None:
    """Refuse a new domain under the name of one whose record was lost, because both would have the same disks."""
    for hypervisor in state.hypervisors_with(name):
        for domain in hypervisor.report.unmanaged:
            if domain.name == name and domain.instance and not state.instances.get(domain.instance):
                host = state.hosts[hypervisor.uuid]
                advice = _format_adoption(host, domain, "FLAVOR")
                raise Conflict(f"{host.name} has an instance {name} whose record was lost. {advice}")


def find_orphaned_mark(state: GuestState, host_uuid: str, name: str) -> str | None:
    """Return the instance uuid that the domain `name` is marked with, if no such instance exists."""
    marks = (domain.instance for domain in state.hypervisors[host_uuid].report.unmanaged if domain.name == name)
    return next((mark for mark in marks if mark and not state.instances.get(mark)), None)


def interrupt_operations(tx: GuestState) -> None:
    """After a restore, keep stored XML from defining a guest that may be on another host by now."""
    for instance in tx.busy(True):
        if not (operation := instance.operation):
            continue
        if operation.kind in _RELOCATIONS and instance.seat and instance.new:
            if operation.xml or instance.shift:  # otherwise no step has changed the domain, and it is read again
                failure = f"The {operation.kind} was interrupted by a restore of the database. Revert it."
                shift = operation if operation.xml else instance.shift
                tx.instances.put(
                    replace(instance, operation=None, failure=failure, unconfirmed=True, stranded=True, shift=shift)
                )
        elif operation.xml:
            tx.instances.put(replace(instance, operation=replace(operation, xml=None)))


def _is_misplaced(instance: Instance, host_uuid: str) -> bool:
    """During an operation, and after one that could not be undone, the domain may be on the host of either seat."""
    seats = instance.seats if instance.operation or instance.stranded else filter(None, [instance.home])
    return all(seat.host != host_uuid for seat in seats)


def _format_fix(instance: Instance, host: Host, domain: UnmanagedDomain) -> str:
    if instance.drift != NO_DOMAIN and not instance.stranded:
        return (
            f"If {host.name} is its recorded host under a new name, this is its only domain: keep it, and enrol the "
            "agent under the old name. Otherwise it must not run twice. On the host whose copy is outdated, run "
            f"`virsh destroy {domain.name}` if that runs, and `virsh undefine --keep-nvram {domain.name}`."
        )
    commands = ["confirm"] * (instance.unconfirmed and not instance.stranded) + ["delete"]
    release = " and ".join(f"`splice instance {command} {instance.name}`" for command in commands)
    adoption = _format_adoption(host, domain, instance.home.flavor.name if instance.home else "FLAVOR")
    return f"Run {release}, which leaves the domain on {host.name} as it is. {adoption}"


def _format_adoption(host: Host, domain: UnmanagedDomain, flavor_name: str) -> str:
    command = f"`splice instance create {domain.name} --flavor {flavor_name} --host {host.name}`"
    advice = f"Adopt it with {command}, and `--project` if it is another project's."
    if domain.running and (domain.devices or any(cell.node >= 0 for cell in domain.memory)):
        condition = "" if domain.devices else " if its flavor has NUMA nodes"
        advice += f" Shut it down first{condition}, with `virsh shutdown {domain.name}`."
    if domain.devices:
        advice += (
            f" It then gets other devices than {', '.join(domain.devices)}. If the host has no others, remove those "
            f"with `virsh edit {domain.name}`. A drive among them keeps its data until `splice device clean`."
        )
    return advice
