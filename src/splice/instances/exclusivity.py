"""Keeps two instances from writing one disk or NVRAM file, and from having one MAC address."""

from collections.abc import Iterator
from typing import NamedTuple
from xml.etree import ElementTree

from splice.devices.tokens import Caller
from splice.domain_resources import list_resources
from splice.hosting import DomainResource, GuestStatus
from splice.instances.records import Instance
from splice.instances.state import GuestState
from splice.model.errors import Conflict

_DISK_ADVICE = "Give each its own, or add <shareable/> to the disk in both if they use a cluster file system."
_ADVICE = frozendict(disk=_DISK_ADVICE, nvram="Give each its own <nvram>.", mac="Change or remove the <mac> of one.")
_PREDICATES = frozendict(disk="writes the disk", nvram="writes the NVRAM", mac="has the MAC address")


class ResourceConflict(NamedTuple):
    resource: DomainResource
    other: Instance | None  # None if the MAC address is that of the port `port_name`, and that is not attached
    port_name: str | None = None

    def format_message(self, caller: Caller | None = None) -> str:
        """Say who else has the resource. `caller` does not learn the names of other projects' objects."""
        if caller and self.other and not caller.owns(self.other.project):
            subject = "an instance of another project"
        elif self.other and not self.port_name:
            subject = f"instance {self.other.name}"
        else:
            subject = f"port {self.port_name}"
        return f"{subject} {_PREDICATES[self.resource.kind]} {self.resource.name} too"

    @property
    def advice(self) -> str:
        return _ADVICE[self.resource.kind]


def list_conflicts(state: GuestState, instance: Instance) -> Iterator[ResourceConflict]:
    """Yield each resource of `instance`, including its ports' MAC addresses, that another instance or port has."""
    port_uuids = {grant.port for assignment in instance.seats for grant in assignment.grants if grant.port}
    port_macs = [DomainResource("mac", state.ports[uuid].mac, is_global=True) for uuid in port_uuids]
    scopes = (None, *dict.fromkeys(assignment.host for assignment in instance.seats))
    for resource in (*instance.resources, *port_macs) if instance.seats else ():
        others = {each.uuid: each for scope in scopes for each in state.instances_with_resource((scope, resource.name))}
        for other in others.values():
            is_shareable = all(each.is_shareable for each in (resource, *other.resources) if each.name == resource.name)
            if other.uuid != instance.uuid and not is_shareable:
                yield ResourceConflict(resource, other)
        if (port := state.port_with_mac(resource.name)) and port.uuid not in port_uuids:
            yield ResourceConflict(resource, next(iter(state.instances_with(port.uuid)), None), port.name)


def find_creation_error(state: GuestState, instance: Instance) -> str | None:
    conflict = next(list_conflicts(state, instance), None)
    return conflict and f"{conflict.format_message()}. {conflict.advice}"


def shares_nvram(state: GuestState, instance: Instance) -> bool:
    """Return whether another instance has the NVRAM file of `instance`, which must then outlast `instance`."""
    return any(conflict.resource.kind == "nvram" for conflict in list_conflicts(state, instance))


def check_start(state: GuestState, instance: Instance, caller: Caller) -> None:
    """Instances that came to share a resource, such as by an edit of a domain, may only run one at a time."""
    for conflict in list_conflicts(state, instance):
        if (other := conflict.other) and (other.running or other.operation or state.get_unknown_reason(other)):
            raise Conflict(
                f"{instance.name} cannot start: {conflict.format_message(caller)}, and may be running. "
                f"Stop that, or ask an admin to edit the domains. {conflict.advice}"
            )


def get_reported_resources(state: GuestState, instance: Instance, status: GuestStatus) -> tuple[DomainResource, ...]:
    """Return the resources of `instance` after `status`. Some statuses have only the domain's XML, or neither."""
    if status.resources is not None:
        resources = status.resources
    elif status.xml:
        resources = list_resources(ElementTree.fromstring(status.xml))
    else:
        return instance.resources
    # A port's address goes with the port, so it must not stay recorded for the instance after a detach.
    port_macs = {
        state.ports[grant.port].mac for assignment in instance.seats for grant in assignment.grants if grant.port
    }
    return tuple(resource for resource in resources if resource.name not in port_macs)
