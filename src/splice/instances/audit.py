"""Audit findings about instances: domains that were changed outside Splice, and resources held twice or by nobody."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from splice.hosting import NO_DOMAIN
from splice.instances import confirmation, erasure, exclusivity, leaks, lost_domains
from splice.instances.records import Instance
from splice.instances.seats import managed_parts
from splice.instances.state import GuestState
from splice.protocol import Finding


def findings(state: GuestState) -> Iterator[Finding]:
    for instance in state.instances.all():
        if not instance.operation:
            yield from _check_instance(state, instance)
    yield from lost_domains.list_findings(state)
    yield from _check_unconfirmed(state)
    for consumer in leaks.list_orphaned_consumers(state):
        detail = f"The migration {consumer.uuid} holds resources of a host, and belongs to no instance."
        fix = f"Unless a Placement client made it, run `openstack resource provider allocation delete {consumer.uuid}`."
        yield Finding("orphaned_migration", consumer.uuid, detail, fix)


def _check_instance(state: GuestState, instance: Instance) -> Iterator[Finding]:
    if not (assignment := instance.home):
        return
    name, host = instance.name, state.hosts[assignment.host]
    if instance.drift and not lost_domains.find_other_copy(state, instance):
        fix = f"Its devices stay its own. To put the domain right, stop it and run `splice instance start {name}`."
        if instance.drift == NO_DOMAIN:
            fix = f"Its devices stay its own. To release them, run `splice instance delete {name}`."
            fix += erasure.format_warning(state, instance, "delete")
        yield Finding("domain_changed", instance.uuid, f"On {host.name}, {name} {instance.drift}.", fix)
    for part in managed_parts(state, host).intersection(instance.foreign) if instance.foreign else ():
        fix = "It is not offered meanwhile. Remove it from the domain, and use `splice instance attach`."
        yield Finding("domain_changed", instance.uuid, f"On {host.name}, {name} has taken {part} for itself.", fix)
    if not state.consumers.get(assignment.consumer):
        fix = "Resize it to its own flavor, and confirm."
        yield Finding("instance_without_allocation", instance.uuid, f"The allocation of {name} was deleted.", fix)
    for conflict in exclusivity.list_conflicts(state, instance):
        detail = f"{name} has a conflict: {conflict.format_message()}."
        yield Finding(f"duplicate_{conflict.resource.kind}", instance.uuid, detail, conflict.advice)


def _check_unconfirmed(state: GuestState) -> Iterator[Finding]:
    """Report a resize or move that will not end by itself, or with which its project holds more than its quota."""
    instances = [instance for instance in state.unconfirmed_instances(True) if not instance.operation]
    uncharged = {instance.uuid: _compute_uncharged(state, instance) for instance in instances}
    project_uncharged = defaultdict[str, Counter[str]](Counter)
    for instance in instances:
        project_uncharged[instance.project] += uncharged[instance.uuid]
    for instance in instances:
        project, name = instance.project, instance.name
        held = state.quotas.used(project) + project_uncharged[project]
        problems = [
            f"Project {project} holds {held[resource_class]} {resource_class} with it, and has a quota of {limit}."
            for resource_class, limit in state.quotas.limits(project).items()
            if uncharged[instance.uuid][resource_class] and held[resource_class] > limit
        ]
        if reason := confirmation.get_blocking_reason(state, instance):
            problems.append(f"It is not confirmed automatically, because {reason}.")
        if problems:
            fix = f"Run `splice instance revert {name}`{'' if instance.stranded else ' or `confirm`'}."
            fix += "".join(erasure.format_warning(state, instance, action) for action in ("revert", "confirm"))
            detail = " ".join([f"{name} holds both ends of a resize or move.", *problems])
            yield Finding("unconfirmed_instance", instance.uuid, detail, fix)


def _compute_uncharged(state: GuestState, instance: Instance) -> Counter[str]:
    """Return what `instance` holds beyond its quota charge, which counts only the larger end of each class."""
    consumers = [consumer for assignment in instance.seats if (consumer := state.consumers.get(assignment.consumer))]
    held = sum((state.quotas.charge([consumer]) for consumer in consumers), Counter[str]())
    return held - state.quotas.charge(consumers)
