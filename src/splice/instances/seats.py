"""Taking, handing over and giving up all that a guest holds on a host."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import cast

from msgspec.structs import replace

from splice import cpus
from splice.devices import arqs, cards, health, offering, wishes
from splice.devices.records import Arq, Device, Host, Unit
from splice.devices.state import new_uuid
from splice.hosting import Cell, GuestDevice, Layout
from splice.instances import choosing, hypervisors, pinning, specs
from splice.instances.choosing import Choice, Scope
from splice.instances.records import Claims, Flavor, Grant, Instance, Seat
from splice.instances.state import GuestState
from splice.instances.translation import ON_NO_NODE, ON_NODE, Translation, Want, of_profile, translate
from splice.ledger import allocations, budgets
from splice.ledger.allocations import Claim
from splice.model import profile
from splice.model.company import clash
from splice.model.errors import Invalid, NoFit
from splice.model.provider import Amounts, Provider, summed
from splice.model.request import Group
from splice.store.store import Rehearsed

type Share = tuple[str, Provider, Amounts]  # the suffix of a group, and what one provider gives it
type Pinning = tuple[tuple[Cell, ...], dict[int, int]]  # the cells, and the host CPU of each dedicated vCPU


def take(
    tx: GuestState, owner: Instance, consumer: str, flavor: Flavor, attached: Sequence[Grant], scope: Scope
) -> Seat:
    """Choose, claim and bind. On the host that the guest is on, it keeps the devices that it can."""
    wish = translate(flavor, tx)
    grants, wants = [Grant(()), *(replace(grant, arqs=()) for grant in attached)], list(wish.wants)
    if owner.seat and scope.only and owner.seat.host == scope.only.uuid:
        ties: dict[int, str] = {}
        grants = [Grant(match_arqs(tx, _list_reusable_arqs(tx, owner.seat), wants, ties)), *attached]
        wish = replace(wish, ties=ties)
        scope = replace(scope, kept=tuple(tx.providers[tx.arqs[u].provider or ""] for g in grants for u in g.arqs))
    else:
        wants += [want for n, grant in enumerate(attached, 1) for want in of_profile(grant.profile or "", tx, n)]
    new_to = "" if owner.seat else owner.project
    wish = replace(wish, wants=tuple(wants))
    choose = partial(choosing.choose, tx, wish, scope, f"flavor {flavor.name}", flavor, new_to)
    choice = choose()
    if isinstance(pinned := _pin(tx, wish, choice), Provider):
        choice, pinned = _choose_whole_cores(tx, wish, choose, pinned)
    cells, pins = pinned
    claims: Claims = {}
    for _, provider, amounts in choice.shares:
        if not provider.budget:
            claims[provider.uuid] = summed(claims.get(provider.uuid, {}), amounts)
    kind = "INSTANCE" if consumer == owner.uuid else "MIGRATION"
    allocations.allocate(tx, [Claim(consumer, owner.project, owner.user, claims, None, kind)])
    tx.quotas.pair(consumer, owner.uuid)
    for number, made in _bind(tx, owner, consumer, choice.host, choice.shares, wants):
        grants[number] = replace(grants[number], arqs=(*grants[number].arqs, made))
    if scope.kept:  # these are under another consumer than the new ones, so the ledger has not seen them together
        _check_company(tx, [tx.arqs[uuid] for grant in grants for uuid in grant.arqs])
    seat = Seat(consumer, choice.host.uuid, flavor, wish.topology, tuple(grants), cells, pins, choice.memory_nodes)
    return _with_sound_ports(tx, seat)


def widened(tx: GuestState, owner: Instance, seat: Seat, grant: Grant) -> Seat:
    """The seat with the devices of one more profile, as near to the guest as its flavor asks."""
    wants = of_profile(grant.profile or "", tx, len(seat.grants))
    return add_devices(tx, owner, replace(seat, grants=(*seat.grants, grant)), wants, f"profile {grant.profile}")


def add_devices(tx: GuestState, owner: Instance, seat: Seat, wants: Sequence[Want], subject: str) -> Seat:
    """Choose and bind devices for `wants` on the host of `seat`. `subject` names them in a refusal."""
    affinity = seat.flavor.properties.get(specs.AFFINITY, "legacy") if seat.cells else None
    wish = Translation(Group(), (), tuple(wants), seat.topology, "small", affinity, False)
    kept = tuple(tx.providers[tx.arqs[uuid].provider or ""] for each in seat.grants for uuid in each.arqs)
    scope = Scope(only=tx.hosts[seat.host], kept=kept, nodes=tuple(cell.node for cell in seat.cells))
    choice = choosing.choose(tx, wish, scope, subject, project=owner.project)
    return bind_shares(tx, owner, seat, choice.shares, wants)


def bind_shares(tx: GuestState, owner: Instance, seat: Seat, shares: Sequence[Share], wants: Sequence[Want]) -> Seat:
    """Return `seat` with a new ARQ for each unit of `shares`, in the grant that its element of `wants` names."""
    grants = list(seat.grants)
    for index, uuid in _bind(tx, owner, seat.consumer, tx.hosts[seat.host], shares, wants):
        grants[index] = replace(grants[index], arqs=(*grants[index].arqs, uuid))
    return _with_sound_ports(tx, replace(seat, grants=tuple(grants)))


def give_up(tx: GuestState, seat: Seat | None, but: Seat | None) -> None:
    """Release what one seat has and the other has not. Its domain no longer has any of it."""
    if seat is None:
        return
    for uuid in set(seat.arqs).difference(but.arqs if but else ()):
        if arq := tx.arqs.get(uuid):
            arqs.remove(tx, arq)
    if (not but or but.consumer != seat.consumer) and (consumer := tx.consumers.get(seat.consumer)):
        devices = {uuid: each for uuid, each in consumer.allocations.items() if but and tx.providers[uuid].budget}
        allocations.allocate(tx, [Claim(consumer.uuid, consumer.project, consumer.user, devices)])


def adopt(tx: GuestState, owner: Instance, seat: Seat) -> Seat:
    """Put a seat's claims and bindings under the instance's own uuid."""
    if seat.consumer != owner.uuid:
        budgets.transfer(tx, seat.consumer, owner.uuid, "INSTANCE")
        for arq in tx.arqs_of_instance(seat.consumer):
            tx.arqs.put(replace(arq, instance=owner.uuid))
    return replace(seat, consumer=owner.uuid)


def devices_of(state: GuestState, seat: Seat) -> list[tuple[Arq, Device]]:
    units = [unit for uuid in seat.arqs if (unit := state.unit_with_arq(uuid))]
    return [(state.arqs[u.arq or ""], state.devices[state.deployables[u.deployable].device]) for u in units]


def managed_parts(state: GuestState, host: Host) -> set[str]:
    """The PCI addresses and mdev UUIDs of a host that only Splice may put into a domain."""
    handles = [
        h for each in offering.deployables_of(state, host) for shape in each.report.shapes for h in shape.handles
    ]
    handles += [unit.handle for unit in state.units_on(host.uuid)]
    found = {str(part) for h in handles if h for part in (h.uuid or h.address, *h.companions)}
    return found | {device.report.address for device in state.devices_of(host.uuid)}


def layout(state: GuestState, seat: Seat) -> Layout:
    """With the devices that are Bound."""
    taken, nodes = hypervisors.pinned(state, seat.host), state.hypervisors[seat.host].report.nodes
    shared = {node.number: set(node.shared) - taken for node in nodes}
    places = {
        vcpu: {seat.pins[vcpu]} if vcpu in seat.pins else shared.get(cell.node, set())
        for cell in seat.cells
        for vcpu in cell.cpus
    }
    ports = {uuid: state.ports[grant.port] for grant in seat.grants if grant.port for uuid in grant.arqs}
    cell_on = {cell.node: number for number, cell in enumerate(seat.cells)}
    devices = []
    for arq, device in devices_of(state, seat):
        if arq.handle:
            port, cell = ports.get(arq.uuid), cell_on.get(-1 if (n := device.report.numa_node) is None else n)
            devices.append(GuestDevice(arq.handle, cell, *((port.mac, port.vlan) if port else ())))
    everywhere = cpus.spell(set[int]().union(*(places or shared).values()))
    pins = tuple(cpus.spell(places[vcpu]) for vcpu in sorted(places))
    flavor, memory_nodes = seat.flavor, hypervisors.list_memory_nodes(state, seat)
    return Layout(flavor.vcpus, flavor.ram, seat.topology, everywhere, pins, seat.cells, tuple(devices), memory_nodes)


def is_network_function(state: GuestState, unit: Unit) -> bool:
    return (unit.base or unit.shape) in cards.nic_classes(state, state.deployables[unit.deployable])


def _with_sound_ports(state: GuestState, seat: Seat) -> Seat:
    if ported := {uuid for grant in seat.grants if grant.port for uuid in grant.arqs}:
        for arq, device in devices_of(state, seat):
            if arq.uuid in ported and not is_network_function(state, state.units_of(arq.uuid)[0]):
                raise Invalid(f"A port needs a NIC, and its profile {arq.profile} gives a {device.report.kind} device.")
    return seat


def _check_company(state: GuestState, held: list[Arq]) -> None:
    terms = [(arq.resource_class, budgets.budget_of(state, arq.provider or "").terms) for arq in held]
    if reason := clash(Counter((shape, company) for shape, each in terms if (company := each.company(shape)))):
        raise NoFit(f"The new devices cannot join those that the guest keeps: {reason}.")


def _list_reusable_arqs(state: GuestState, seat: Seat) -> list[str]:
    """Return the flavor's ARQs that a resize may keep. A failed drive is kept for its data, unless it is missing."""
    return [
        arq.uuid
        for arq, device in devices_of(state, seat)
        if arq.uuid in seat.grants[0].arqs and not device.missing
        if device.report.kind == "nvme" or not health.list_failed_devices(state, [arq.uuid])
    ]


def match_arqs(tx: GuestState, arq_uuids: Iterable[str], wants: list[Want], ties: dict[int, str]) -> tuple[str, ...]:
    """Remove from `wants` those that the units of `arq_uuids` can serve, and return those units' ARQs.

    A cell that such a unit hangs on is tied to the unit's node, in `ties`.
    """
    spare = [tx.arqs[uuid] for uuid in arq_uuids]
    kept = list[str]()
    for want in sorted(wants, key=lambda want: want.cell is None):
        group, wanted = profile.as_group(want.spec, ""), profile.wanted(want.spec)
        for card in dict.fromkeys(_card(tx, arq) for arq in spare):
            here = [arq for arq in spare if _card(tx, arq) == card and wanted in ((), arq.wanted)]
            found = [
                a for name, n in group.resources.items() for a in [a for a in here if a.resource_class == name][:n]
            ]
            traits = {trait for arq in found for trait in tx.providers[arq.provider or ""].traits}
            suits = group.forbidden.isdisjoint(traits) and not any(each.isdisjoint(traits) for each in group.required)
            node = next((trait for trait in traits if trait.startswith(ON_NODE)), ON_NO_NODE)
            if want.cell is not None:  # the cell is on that node already, or both are still unmatched
                free = want.cell not in ties and node not in (*ties.values(), ON_NO_NODE)
                suits = suits and (free or ties.get(want.cell) == node)
            if suits and len(found) == sum(group.resources.values()):
                spare = [arq for arq in spare if arq not in found]
                kept += [arq.uuid for arq in found]
                wants.remove(want)
                ties |= {} if want.cell is None else {want.cell: node}
                break
    return tuple(kept)


def _card(state: GuestState, arq: Arq) -> str:
    deployable = state.deployables[state.units_of(arq.uuid)[0].deployable]
    return deployable.parent or deployable.uuid


def _bind(
    tx: GuestState, owner: Instance, consumer: str, host: Host, shares: Sequence[Share], wants: Sequence[Want]
) -> list[tuple[int, str]]:
    """An ARQ for each unit of our devices, with the number of its grant."""
    by_suffix, made = {want.group.suffix: want for want in wants}, []
    asked = {suffix: profile.amounts(want.spec) for suffix, want in by_suffix.items()}
    for suffix, name, deployable, among in wishes.units(tx, shares, asked):
        want = by_suffix.get(suffix) or Want("", Group(), {})
        about = want.profile, want.number, name, owner.project, owner.user
        arq = Arq(new_uuid(), tx.clock(), *about, native=True, guest=owner.name)
        arqs.hold(tx, arq, deployable, host.name, consumer, want.spec, among)
        made.append((want.grant, arq.uuid))
    return made


def _choose_whole_cores(
    tx: GuestState, wish: Translation, choose: Callable[[], Choice], fragmented_node: Provider
) -> tuple[Choice, Pinning]:
    """Repeat `choose` without the nodes whose free CPUs are not on enough whole cores. The solver counts only CPUs."""
    node_name = fragmented_node.name
    try:
        with tx.store.savepoint():
            while True:
                # One CPU at a time, because a smaller cell of the same guest may still fit on the node.
                inventory = fragmented_node.inventories["PCPU"]
                inventories = fragmented_node.inventories | {
                    "PCPU": replace(inventory, reserved=inventory.reserved + 1)
                }
                tx.providers.put(replace(fragmented_node, inventories=inventories))
                if not isinstance(pinned := _pin(tx, wish, choice := choose()), Provider):
                    raise Rehearsed((choice, pinned))
                fragmented_node = pinned
    except Rehearsed as rollback:
        return cast("tuple[Choice, Pinning]", rollback.result)
    except NoFit as refusal:
        raise refusal.reworded(
            f"{refusal}\n{node_name} has enough free dedicated CPUs, but not on whole cores of "
            f"{wish.topology[2]} threads. It would fit with hw:cpu_threads=1."
        ) from None


def _pin(tx: GuestState, wish: Translation, choice: Choice) -> Pinning | Provider:
    """Return the cells and pins, or else the provider of a node whose free CPUs are on too few whole cores."""
    host, cells, pins = choice.host, [], dict[int, int]()
    taken = hypervisors.pinned(tx, host.uuid) if wish.cells else set()
    nodes = {host.places[node.number].provider: node for node in tx.hypervisors[host.uuid].report.nodes}
    at = {suffix: provider.uuid for suffix, provider, _ in choice.shares}
    for number, cell in enumerate(wish.cells):
        node = nodes[at[f"node.{number}"]]
        if len(set(node.dedicated) - taken) < len(cell.dedicated):
            raise NoFit(
                f"{host.name} has fewer free CPUs than Placement shows. `splice audit` says whose claim is lost."
            )
        if (cell_pins := pinning.pin_vcpus(node, taken, cell.dedicated, wish.topology[2])) is None:
            return tx.providers[at[f"node.{number}"]]
        pins |= cell_pins
        cells.append(Cell(node.number, cell.cpus, cell.memory_mb, choice.page_kib))
    return tuple(cells), pins
