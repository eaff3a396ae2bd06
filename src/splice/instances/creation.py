"""Creating instances from a domain's XML, and adopting domains that exist."""

from functools import lru_cache
from uuid import UUID, uuid5
from xml.etree import ElementTree

from msgspec.structs import replace

from splice import hostdev
from splice.devices import explaining
from splice.devices.state import new_uuid
from splice.devices.tokens import Caller
from splice.domain_resources import list_resources
from splice.hosting import DomainResource, InstanceSpec
from splice.instances import actions, erasure, exclusivity, flavor_access, hypervisors, lost_domains, operations, seats
from splice.instances.choosing import Scope
from splice.instances.records import Instance, Step
from splice.instances.state import GuestState
from splice.model.errors import Conflict, Invalid, NoFit

PLACEHOLDER = "{name}"


def create(tx: GuestState, spec: InstanceSpec, caller: Caller) -> list[Instance]:
    """All or none. With the uuid of an earlier call that succeeded, return what that made."""
    first, several = str(spec.uuid or new_uuid()), spec.count > 1
    names = {first: spec.name}
    if several:
        names = {str(uuid5(UUID(first), str(n))): f"{spec.name}-{n + 1}" for n in range(spec.count)}
    made = [each for uuid in names if (each := tx.instances.get(uuid)) and caller.owns(each.project)]
    if [each.name for each in made] == list(names.values()):
        return made
    if several and (spec.xml is None or spec.ports):
        raise Invalid("count: several instances need XML, and cannot share ports. Attach the ports afterwards.")
    if spec.count * len(spec.xml or "") > 2**25:
        raise Invalid("count: the XML of all these instances would be over 32 MiB. Create them in smaller batches.")
    wanted, resources = ([], ()) if spec.xml is None else _check_domain(spec.xml, several)
    made, project = [], caller.acting_for(spec.project)
    for uuid, name in names.items():
        instance = Instance(uuid, tx.clock(), name, project, caller.user, batch=first if several else None)
        own_resources = tuple(replace(each, name=each.name.replace(PLACEHOLDER, name)) for each in resources)
        try:
            made.append(_one(tx, spec, replace(instance, resources=own_resources), caller))
        except NoFit as refusal:
            raise explaining.of_batch(refusal, len(made), spec.count) from None
        for seat in made[-1].seats if wanted else ():
            if clash := seats.managed_parts(tx, tx.hosts[seat.host]).intersection(wanted):
                raise Invalid(f"xml: {min(clash)} is a device of Splice's. Remove it, and ask for it in the flavor.")
    return made


def _one(tx: GuestState, spec: InstanceSpec, instance: Instance, caller: Caller) -> Instance:
    name = instance.name
    if existing := tx.instance_named(name):
        warning = erasure.format_warning(tx, existing, "delete") if caller.owns(existing.project) else ""
        raise Conflict(f"There is already an instance {name}. Choose another name, or delete that one.{warning}")
    if tx.instances.get(instance.uuid) or tx.consumers.get(instance.uuid) or tx.arqs_of_instance(instance.uuid):
        raise Conflict(f"uuid: {instance.uuid} is in use for something else. Leave it out to get a new one.")
    host = None if spec.host is None else tx.host(spec.host)
    having = [tx.hosts[each.uuid] for each in tx.hypervisors_with(name) if host is None or each.uuid == host.uuid]
    if spec.xml is not None:
        lost_domains.check_name(tx, name)
        if having:
            raise Conflict(
                f"{having[0].name} has a domain named {name}. Adopt it by giving no XML, or use another name."
            )
        steps = [Step("define", new=True, undo=Step("remove", new=True))]
    else:
        if not (host or len(having) == 1):
            where = " and ".join(each.name for each in having) or "no host"
            raise Invalid(f"A domain named {name} is on {where}. Name the host that has it, or give XML for a new one.")
        host = host or having[0]
        steps = [Step("survey", new=True), Step("adopt", new=True, undo=Step("give_back", new=True))]
    grants = dict.fromkeys(actions.port_grant(tx, port, instance.project, caller) for port in spec.ports)
    flavor = flavor_access.get_usable(tx, spec.flavor, instance.project, caller)
    with hypervisors.offer_domain_resources(tx, host, name):
        seat = seats.take(tx, instance, instance.uuid, flavor, list(grants), Scope(only=host))
    steps += [Step("start", new=True)] * spec.start
    xml = spec.xml and spec.xml.replace(PLACEHOLDER, name)
    instance = replace(instance, new=seat)
    if error := exclusivity.find_creation_error(tx, instance):
        raise Conflict(f"{name} cannot be created: {error}")
    return operations.begin(tx, instance, "create", steps, xml)


@lru_cache(1)  # guests come in runs from one template
def _check_domain(xml: str, several: bool) -> tuple[list[str], tuple[DomainResource, ...]]:
    """Return the host devices that `xml` names, and its disks and MAC addresses."""
    if "<!DOCTYPE" in xml:
        raise Invalid("xml: a domain has no <!DOCTYPE>. Remove it.")
    try:
        domain = ElementTree.fromstring(xml)
        parts = list(hostdev.parts(domain))
    except (ElementTree.ParseError, ValueError) as error:
        raise Invalid(f"xml: it cannot be read: {error}.") from None
    if domain.tag != "domain":
        raise Invalid(f"xml: it holds a <{domain.tag}>. Give a <domain>, as `virsh dumpxml` prints it.")
    if domain.find("/".join("*" * 32)) is not None:
        raise Invalid("xml: it is nested more than 32 levels deep.")
    resources = list_resources(domain)
    if several:
        for resource in resources:
            if resource.kind == "mac":
                raise Invalid("xml: every guest would have the same MAC address. Remove <mac>.")
            if PLACEHOLDER not in resource.name and not resource.is_shareable:
                raise Invalid(f"xml: every guest would write to {resource.name}. Put {PLACEHOLDER} into its path.")
    return parts, resources
