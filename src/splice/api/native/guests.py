"""Flavors, instances and ports, and how they are shown."""

from functools import partial
from typing import Any

from msgspec.structs import replace

from splice import cpus
from splice.api.auth.policy import ADMIN
from splice.api.native import paging, views
from splice.api.routing import Call
from splice.devices import health
from splice.devices.erasure import list_drive_names
from splice.hosting import (
    Attachment,
    CellView,
    Change,
    FlavorSpec,
    FlavorView,
    GroupView,
    InstanceSpec,
    InstanceView,
    PortSpec,
    PortView,
    Progress,
)
from splice.instances import (
    actions,
    confirmation,
    creation,
    erasure,
    flavor_access,
    flavor_warnings,
    flavors,
    operations,
    ports,
    seats,
    specs,
    untagged_nics,
)
from splice.instances.records import Flavor, Grant, Instance, Port
from splice.instances.state import GuestState
from splice.instances.translation import translate
from splice.model.errors import Forbidden, Invalid
from splice.model.page import Page

PORT_UPDATE = ("splice:port:update", ADMIN)  # a MAC address and a VLAN decide whose traffic a guest gets
_NO_CHANGE = Change()
_STEPS = {
    "survey": "looking at the domain",
    "adopt": "adopting the domain",
    "give_back": "giving the domain back",
    "inspect": "looking at the domain",
    "export": "checking its disks",
    "expect": "checking its disks",
    "define": "defining the domain",
    "remove": "removing the domain",
    "start": "starting the guest",
    "stop": "waiting for the guest to shut down",
    "kill": "powering the guest off",
    "plug": "changing the guest's devices",
}


async def list_flavors(call: Call) -> Page[FlavorView]:
    is_visible = partial(flavor_access.is_visible, caller=call.caller)
    return paging.page(call, call.state.flavors, paging.by_name, partial(_build_flavor_view, call), is_visible)


async def get_flavor(call: Call, name: str) -> FlavorView:
    return _build_flavor_view(call, flavor_access.get_visible(call.state, name, call.caller))


async def create_flavor(call: Call, body: FlavorSpec) -> FlavorView:
    flavor = await call.write(flavors.create, body)
    warnings = (
        *flavor_warnings.list_input_warnings(call.state, body, flavor),
        *flavor_warnings.list_fleet_warnings(call.state, flavor),
    )
    return replace(_build_flavor_view(call, flavor), warnings=warnings)


def _build_flavor_view(call: Call, flavor: Flavor) -> FlavorView:
    projects = flavor.projects and tuple(filter(call.caller.owns, flavor.projects))
    view = _flavor(call.state, flavor)
    return replace(view, description=flavor.description, projects=projects, disabled=flavor.disabled)


async def delete_flavor(call: Call, name: str) -> None:
    await call.write(flavors.delete, name)


async def list_ports(call: Call) -> Page[PortView]:
    view = partial(_port, call.state)
    return paging.page(call, call.state.ports, paging.by_name, view, lambda port: call.caller.owns(port.project))


async def get_port(call: Call, name: str) -> PortView:
    return _port(call.state, call.state.port(name, call.caller))


async def create_port(call: Call, body: PortSpec) -> PortView:
    return _port(call.state, await call.write(ports.create, body, call.caller))


async def delete_port(call: Call, name: str) -> None:
    await call.write(ports.delete, name, call.caller)


async def list_instances(call: Call) -> Page[InstanceView]:
    view = partial(_instance, call.state)
    return paging.page(
        call, call.state.instances, paging.by_name, view, lambda each: call.caller.may_access(each.project, each.user)
    )


async def get_instance(call: Call, name: str) -> InstanceView:
    return _instance(call.state, call.state.instance(name, call.caller))


async def create_instances(call: Call, body: InstanceSpec) -> list[InstanceView]:
    """Places all or none."""
    return await call.write(lambda tx: [_instance(tx, each) for each in creation.create(tx, body, call.caller)])


async def delete_instance(call: Call, name: str) -> InstanceView:
    return await call.write(lambda tx: _instance(tx, actions.delete(tx, tx.instance(name, call.caller))))


async def act_on_instance(call: Call, name: str, body: Change = _NO_CHANGE) -> InstanceView:
    """Begins the action that is the path's last word. Read the instance until `progress` is null."""
    action = actions.ACTIONS[call.request.path.rpartition("/")[2]]

    def run_action(tx: GuestState) -> InstanceView:
        old = tx.instance(name, call.caller)
        instance = action(tx, old, body, call.caller)
        if instance.new and not old.new:
            _check_untagged_nics(call, instance)
        return _instance(tx, instance)

    return await call.write(run_action)


def _check_untagged_nics(call: Call, instance: Instance) -> None:
    """Without a port a guest chooses its own MAC address and VLAN, so that needs the right to create ports."""
    classes = untagged_nics.list_added_classes(call.state, instance)
    if classes and not call.services.policy.allows(PORT_UPDATE[0], call.caller, instance.project):
        raise Forbidden(
            f"This would give {instance.name} a {classes[0]} without a port, and so access to every VLAN. "
            f"That needs the policy rule {PORT_UPDATE[0]}. Ask an admin for a port, and use `attach --port`."
        )


def _flavor(state: GuestState, flavor: Flavor) -> FlavorView:
    facts = flavor.name, flavor.vcpus, flavor.ram, flavor.disk, flavor.properties
    try:
        wish = translate(flavor, state)
    except Invalid:  # it names a group of devices that no host has any more; creating an instance says so
        return FlavorView(*facts, (), (), (flavor.vcpus, 1, 1), None, False)
    page = specs.page_kib(wish.pages)
    nodes = {f"node.{n}": n for n in range(len(wish.cells))} | {want.group.suffix: want.cell for want in wish.wants}
    groups = tuple(
        GroupView(
            group.suffix.partition("#")[0],
            group.resources,
            tuple(sorted(frozenset[str]().union(*group.required))),
            tuple(sorted(group.forbidden)),
            nodes.get(group.suffix),
        )
        for group in wish.request(page if page > 4 else 0, frozenset(), frozenset()).groups
    )
    cells = tuple(CellView(cpus.spell(each.cpus), cpus.spell(each.dedicated), each.memory_mb) for each in wish.cells)
    return FlavorView(*facts, groups, cells, wish.topology, wish.affinity, wish.isolate)


def _port(state: GuestState, port: Port) -> PortView:
    holder = next((instance.name for instance in state.instances_with(port.uuid)), None)
    return PortView(port.uuid, port.name, port.project, port.profile, port.mac, port.vlan, holder)


def _instance(state: GuestState, record: Instance) -> InstanceView:
    seat, old = record.home, record.seat if record.unconfirmed else None
    unknown_reason = state.get_unknown_reason(record) if record.seat and not record.operation else None
    power_state = "paused" if record.paused else "running" if record.running else "stopped"
    idle_state = "unknown" if unknown_reason else power_state if record.seat else "failed"
    status: Any = "busy" if record.operation else idle_state
    confirms = record.unconfirmed and not confirmation.get_blocking_reason(state, record)
    grants = seat.grants[1:] if seat else ()
    return InstanceView(
        uuid=record.uuid,
        name=record.name,
        project=record.project,
        flavor=seat.flavor.name if seat else "",
        host=state.hosts[seat.host].name if seat else None,
        state=status if state.instances.get(record.uuid) else "deleted",
        progress=_progress(state, record),
        failure=record.failure,
        drift=None if record.operation or not seat else record.drift,
        adopted=record.original is not None,
        unconfirmed=f"{old.flavor.name} on {state.hosts[old.host].name}" if old else None,
        pins=seats.layout(state, seat).pins if seat and seat.cells else (),
        nodes=tuple(cell.node for cell in seat.cells) if seat else (),
        attachments=tuple(_build_attachment(state, grant) for grant in grants),
        bindings=tuple(views.binding(arq) for uuid in (seat.arqs if seat else ()) if (arq := state.arqs.get(uuid))),
        created_at=views.when(record.created),
        failed_devices=health.list_failed_devices(state, seat.arqs if seat else ()),
        detail=unknown_reason and f"{unknown_reason}; the guest was last seen {power_state}",
        confirm_at=views.when(record.confirm_at) if confirms and record.confirm_at else None,
        overrides=record.overrides,
        erases=erasure.list_erased_drives(state, record),
    )


def _build_attachment(state: GuestState, grant: Grant) -> Attachment:
    port_name = state.ports[grant.port].name if grant.port else None
    return Attachment(grant.profile or "", port_name, tuple(list_drive_names(state, grant.arqs)))


def _progress(state: GuestState, record: Instance) -> Progress | None:
    if not ((due := operations.pending(record)) and (operation := record.operation)):
        return None
    host = state.hosts[due[1].host]
    is_waiting = due[0].waits_for_devices and operations.unready(state, due[1])
    doing = "preparing its devices" if is_waiting else _STEPS[due[0].verb]
    obstacle = "its agent is silent" if host.silent else host.ailing
    step = f"{'undoing: ' * bool(operation.error)}{doing} on {host.name}" + (f" ({obstacle})" if obstacle else "")
    return Progress(operation.kind, step, operation.done, len(operation.steps))
