"""A host's CPUs and memory as providers, and which of its CPUs are pinned."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from splice.devices import offering
from splice.devices.records import Host, Place
from splice.devices.state import new_uuid
from splice.hosting import Compute, NodeReport, UnmanagedDomain
from splice.instances import translation as words
from splice.instances.records import Hypervisor, Seat
from splice.instances.state import GuestState
from splice.ledger import inventories, names, providers
from splice.model.provider import DISABLED, MAX_INT, Inventory

_HOST_TRAIT_PREFIXES = ("HW_CPU_", "HW_ARCH_", "COMPUTE_")

type NodeMemory = Counter[tuple[int, int]]  # MB by node number and page size in KiB, which is 0 for small pages


def pinned(state: GuestState, host: str) -> set[int]:
    """Return the CPUs that instances have to themselves, and the dedicated CPUs that unmanaged domains run on."""
    taken = {cpu for seat in _list_seats(state, host) for cpu in seat.pins.values()}
    if unmanaged_cpus := {cpu for domain in _list_unmanaged(state, host) for cpu in domain.pinned_cpus}:
        nodes = state.hypervisors[host].report.nodes
        taken |= unmanaged_cpus.intersection(cpu for node in nodes for cpu in node.dedicated)
    return taken


def list_memory_nodes(state: GuestState, seat: Seat) -> tuple[int, ...]:
    """Return the host nodes that a guest without cells interleaves its memory over."""
    if _is_uncharged(state, seat):
        return tuple(node.number for node in state.hypervisors[seat.host].report.nodes if node.memory_mb)
    return seat.memory_nodes


def recount_after_release(tx: GuestState, seat: Seat) -> None:
    """Restate the host of the released `seat` if its inventories depended on it."""
    report = tx.hypervisors[seat.host].report
    unconfigured_cpus = set(seat.pins.values()).difference(*(node.dedicated for node in report.nodes))
    if unconfigured_cpus or report.unmanaged or _is_uncharged(tx, seat):
        restate(tx, tx.hosts[seat.host])


@contextmanager
def offer_domain_resources(tx: GuestState, host: Host | None, name: str) -> Iterator[None]:
    """Free what the unmanaged domain `name` takes, so that the block can claim it for the instance that adopts it."""
    hypervisor = host and tx.hypervisors.get(host.uuid)
    if not (host and hypervisor and any(domain.name == name for domain in hypervisor.report.unmanaged)):
        yield
        return
    others = tuple(domain for domain in hypervisor.report.unmanaged if domain.name != name)
    tx.hypervisors.put(replace(hypervisor, report=replace(hypervisor.report, unmanaged=others)))
    restate(tx, host)
    yield
    tx.hypervisors.put(hypervisor)  # it counts again if the adoption fails


def _list_seats(state: GuestState, host: str) -> list[Seat]:
    return [seat for instance in state.instances_on(host) for seat in instance.seats if seat.host == host]


def _list_unmanaged(state: GuestState, host: str) -> list[UnmanagedDomain]:
    """An agent also lists an instance's domain for which it has no task just now, and one that is being adopted."""
    if not (domains := state.hypervisors[host].report.unmanaged):
        return []
    instances = state.instances_on(host)
    uuids = {instance.domain or instance.uuid for instance in instances}
    names = {instance.name for instance in instances if not instance.seat}
    return [domain for domain in domains if domain.uuid not in uuids and domain.name not in names]


def _is_uncharged(state: GuestState, seat: Seat) -> bool:
    """Whether `seat` claims memory of no node on a host that has several, as those of older versions do."""
    return not (seat.cells or seat.memory_nodes) and len(state.hypervisors[seat.host].report.nodes) > 1


def _sum_memory(report: Compute, domains: list[UnmanagedDomain]) -> NodeMemory:
    memory: NodeMemory = Counter()
    for cell in (cell for domain in domains for cell in domain.memory):
        memory += _spread_memory(report, cell.memory_mb, cell.page_kib, cell.node)
    return memory


def _spread_memory(report: Compute, memory_mb: int, page_kib: int = 0, node_number: int = -1) -> NodeMemory:
    """Memory that is not on the node `node_number` counts evenly against the nodes that have its page size."""
    nodes = [node for node in report.nodes if (node.huge_mb.get(page_kib) if page_kib else node.memory_mb)]
    nodes = [node for node in nodes if node.number == node_number] or nodes
    return Counter({(node.number, page_kib): -(-memory_mb // len(nodes)) for node in nodes})


def _build_inventory(total: int, reserved: int) -> Inventory:
    return Inventory(total, min(reserved, total))


def _filter_host_traits(tx: GuestState, report: Compute) -> set[str]:
    """A newer agent may know standard traits that this server does not."""
    return {name for name in report.traits if name.startswith(_HOST_TRAIT_PREFIXES) and name in tx.traits} - {DISABLED}


def take_report(tx: GuestState, uuid: str, report: Compute) -> None:
    """A host under a root of Nova's has its guests from Nova, so it never becomes a hypervisor of ours."""
    host = tx.hosts[uuid]
    if not (host.own_root and tx.visible(host.root or "")) or tx.foreign_placement:
        return
    known = tx.hypervisors.get(uuid)
    if known and report.problem:  # it may not have been able to look
        report = replace(known.report, problem=report.problem)
    tx.hypervisors.put(Hypervisor(uuid, report))
    if known and (lost_traits := _filter_host_traits(tx, known.report).difference(report.traits)):
        root = tx.providers[host.root or ""]
        providers.set_traits(tx, root.uuid, [trait for trait in root.traits if trait not in lost_traits])
    if not known or replace(known.report, strangers=report.strangers) != report:
        restate(tx, host)


def distrust_reports(tx: GuestState) -> None:
    """After a restore, place no guest on a host until it has reported the guests that the backup lacks."""
    problem = "its guests have not been reported since the database was restored"
    for hypervisor in tx.hypervisors.all():
        tx.hypervisors.put(replace(hypervisor, report=replace(hypervisor.report, problem=problem)))
        tx.hosts.put(replace(tx.hosts[hypervisor.uuid], ailing=problem))


def restate(tx: GuestState, host: Host) -> None:
    """Bring the providers into line with the report and with the CPUs that guests still have."""
    report, root, taken = tx.hypervisors[host.uuid].report, host.root or "", pinned(tx, host.uuid)
    unmanaged = _list_unmanaged(tx, host.uuid)
    node_reserved_mb = _sum_memory(report, unmanaged)
    reserved_mb = sum(size_mb for (_, page_kib), size_mb in node_reserved_mb.items() if not page_kib)
    for seat in _list_seats(tx, host.uuid):
        if _is_uncharged(tx, seat) and (consumer := tx.consumers.get(seat.consumer)):
            node_reserved_mb += _spread_memory(report, consumer.allocations.get(root, {}).get("MEMORY_MB", 0))
    places = {}
    for node in report.nodes:
        old = host.places.get(node.number)
        provider = old and tx.visible(old.provider)
        provider = provider or providers.create(tx, new_uuid(), f"{host.name}_numa{node.number}", root)
        places[node.number] = Place(provider.uuid, (f"{words.ON_NODE}{node.number}", f"{words.ON_SOCKET}{node.socket}"))
        _offer(
            tx,
            provider.uuid,
            _stock(tx, provider.uuid, node, report, taken, node_reserved_mb),
            "HW_NUMA_ROOT",
            *places[node.number].traits,
        )
    for number, old in host.places.items():
        if number >= 0 and number not in places and tx.visible(old.provider):
            _offer(tx, old.provider, dict.fromkeys(tx.providers[old.provider].inventories, Inventory(0)))
            places[number] = old
    only = [places[node.number] for node in report.nodes] if len(report.nodes) == 1 else []
    places[-1] = only[0] if only else Place(root, (words.ON_NO_NODE,))  # for devices that name no node
    shared = {cpu for node in report.nodes for cpu in node.shared} - taken
    unmanaged_vcpus = sum(domain.vcpus for domain in unmanaged if not taken.issuperset(domain.pinned_cpus or [-1]))
    totals = {
        "VCPU": _build_inventory(len(shared), int(unmanaged_vcpus / report.cpu_ratio)),
        "MEMORY_MB": _build_inventory(sum(node.memory_mb for node in report.nodes), reserved_mb),
        "DISK_GB": Inventory(report.disk_gb),
    }
    # A guest is not overcommitted to itself.
    totals["VCPU"] = replace(totals["VCPU"], max_unit=len(shared), allocation_ratio=report.cpu_ratio)
    if not report.disk_gb:  # an operator may have set it
        del totals["DISK_GB"]
    _offer(tx, root, totals, words.HYPERVISOR, *_filter_host_traits(tx, report))
    offering.refresh_host(tx, host := tx.hosts.put(replace(host, places=places, ailing=report.problem)))
    offering.attach(tx, host)


def _stock(
    tx: GuestState, uuid: str, node: NodeReport, report: Compute, taken: set[int], reserved_mb: NodeMemory
) -> dict[str, Inventory]:
    shared, used = len(set(node.shared) - taken), tx.forest.used.get(uuid, {})
    return {name: Inventory(0) for name in tx.providers[uuid].inventories if name.startswith(words.PAGES)} | {
        words.CELL: Inventory(MAX_INT, max_unit=1),
        words.NODE_VCPU: Inventory(shared, max_unit=shared, allocation_ratio=report.cpu_ratio),
        "PCPU": Inventory(used.get("PCPU", 0) + len(set(node.dedicated) - taken)),
        words.NODE_MEMORY: _build_inventory(node.memory_mb, reserved_mb[node.number, 0]),
        **{
            f"{words.PAGES}{size}": _build_inventory(total, reserved_mb[node.number, size])
            for size, total in node.huge_mb.items()
        },
    }


def _offer(tx: GuestState, uuid: str, wanted: dict[str, Inventory], *traits: str) -> None:
    """What an operator added stays. A class that is gone but still in use is kept, all reserved."""
    present, used = tx.providers[uuid].inventories, tx.forest.used.get(uuid, {})
    merged = {name: each for name, each in (present | wanted).items() if each.total > 0}
    merged |= {name: Inventory(n, n) for name, n in used.items() if n and name not in merged}
    for vocabulary, listed in ((tx.classes, merged), (tx.traits, traits)):
        for name in listed:
            names.ensure(tx, vocabulary, name)
    if merged != present:
        inventories.replace_all(tx, uuid, merged)
    kept = [trait for trait in tx.providers[uuid].traits if not trait.startswith(words.ON_SOCKET)]
    providers.set_traits(tx, uuid, [*kept, *traits])


def room(state: GuestState, host: Host) -> dict[str, int]:
    """What is free for guests, without the classes that only say where."""
    free = Counter[str]()
    for uuid in (host.root or "", *{place.provider for place in host.places.values()} - {host.root}):
        provider, used = state.visible(uuid), state.forest.used.get(uuid, {})
        for name, inventory in provider.inventories.items() if provider and host.places else ():
            if name not in (words.CELL, words.NODE_VCPU, words.NODE_MEMORY):
                free[name] += inventory.capacity - used.get(name, 0)
    return dict(free)
