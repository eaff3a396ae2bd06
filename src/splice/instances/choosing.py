"""Choosing a host, its nodes and its devices for a guest, or saying why there is none."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations

from msgspec import Struct
from msgspec.structs import replace

from splice.devices import explaining, limits, wishes
from splice.devices.records import Host
from splice.instances import hypervisors, node_memory, pinning, specs
from splice.instances import translation as words
from splice.instances.records import Flavor
from splice.instances.state import GuestState
from splice.instances.translation import Translation
from splice.model.errors import Invalid
from splice.model.provider import Amounts, Provider
from splice.model.request import Group, Request
from splice.solver.candidates import merit, solve
from splice.solver.knobs import Question, Variant, variant
from splice.solver.policy import Rank

Nearness = tuple[frozenset[str], frozenset[str]]  # traits for the cells and for the devices; one of each is needed
_ANYWHERE: Nearness = frozenset(), frozenset()
_USUAL_PAGE = 2048  # stands for "large" where no host has a size that suits


class Scope(Struct, frozen=True):
    only: Host | None = None
    avoid: Host | None = None
    kept: tuple[Provider, ...] = ()  # devices that the guest has already, and must stay near
    nodes: tuple[int, ...] = ()  # the host nodes that its cells are on already


_FLEET = Scope()


class Choice(Struct, frozen=True):
    host: Host
    page_kib: int
    shares: list[tuple[str, Provider, Amounts]]  # with the suffix of each one's group
    merit: Callable[[], Rank]
    memory_nodes: tuple[int, ...] = ()  # the host nodes that a guest without cells is charged to


def choose(
    state: GuestState, wish: Translation, scope: Scope, what: str, flavor: Flavor | None = None, project: str = ""
) -> Choice:
    """`project` is the one that these devices are new to."""
    if groups := limits.steered(state, [want.group for want in wish.wants], project):
        wants = tuple(replace(want, group=group) for want, group in zip(wish.wants, groups, strict=True))
        if choice := _first(state, replace(wish, wants=wants), scope):
            return choice
    if choice := _first(state, wish, scope):
        return choice
    raise explaining.refusal(state, question(state, wish, scope, what, flavor), scope.only, scope.avoid)


def ways(state: GuestState, wish: Translation, scope: Scope = _FLEET) -> list[Request]:
    """A host fits if one of these does."""
    tiers = list(_tiers(state, wish, scope))
    places = [near for tier in (tiers if wish.affinity == "socket" else tiers[-1:]) for near in tier]
    places = [near for near in places if _suits(near, scope)]
    return [wish.request(page, *near) for page in _pages(state, wish) or [_USUAL_PAGE] for near in places]


def question(state: GuestState, wish: Translation, scope: Scope, what: str, flavor: Flavor | None) -> Question:
    anywhere, near = ways(state, replace(wish, affinity=None), scope), ways(state, wish, scope)
    pages, nodes = f" in {wish.pages} pages" * (wish.pages not in ("small", "any")), {}
    for number, cell in enumerate(wish.cells):
        cpus = {"dedicated": len(cell.dedicated), "shared": len(cell.cpus) - len(cell.dedicated)}
        spelt = ", ".join(f"{count} {kind}" for kind, count in cpus.items() if count)
        nodes[f"node.{number}"] = f"{spelt} CPUs and {cell.memory_mb} MB{pages} free"
    others = _variants(state, wish, scope, flavor) if flavor and wish.cells else ()
    notes = wishes.lacks(state, [want.spec for want in wish.wants])
    if not wish.cells and (plain := _solve(state, anywhere[-1], scope)) and not _charge_nodes(state, plain):
        memory_mb = _sum_memory(plain)
        note = "A guest without NUMA nodes takes its memory in equal shares from one or more of a host's nodes."
        requests = _list_even_requests(state, anywhere[-1], memory_mb)
        return Question(what, requests, None, {"node.0": f"{memory_mb} MB free"}, False, (), [*notes, note])
    needs_cores = wish.topology[2] > 1 and any(cell.dedicated for cell in wish.cells)
    check = partial(_find_core_shortage, state, wish, near) if needs_cores else None
    return Question(what, anywhere, None if near == anywhere else near, nodes, not wish.cells, others, notes, check)


def _find_core_shortage(state: GuestState, wish: Translation, requests: list[Request], root: str) -> str | None:
    """Return a reason if none of `requests` fits the host `root` without the nodes that lack whole free cores."""
    if not ((host := state.host_with_root(root)) and (hypervisor := state.hypervisors.get(host.uuid))):
        return None
    used_cpus, threads_per_core = hypervisors.pinned(state, host.uuid), wish.topology[2]
    forbidden_traits = {
        f"node.{index}": {
            f"{words.ON_NODE}{node.number}"
            for node in hypervisor.report.nodes
            if pinning.pin_vcpus(node, used_cpus, cell.dedicated, threads_per_core) is None
        }
        for index, cell in enumerate(wish.cells)
    }
    for request in requests:
        groups = tuple(
            replace(group, forbidden=group.forbidden.union(forbidden_traits.get(group.suffix, ())))
            for group in request.groups
        )
        if _solve(state, replace(request, groups=groups), Scope(only=host)):
            return None
    return f"have enough free dedicated CPUs, but not on whole cores of {threads_per_core} threads"


def _variants(state: GuestState, wish: Translation, scope: Scope, flavor: Flavor) -> Iterator[Variant]:
    """For a guest with NUMA nodes, whose groups cannot change one at a time."""

    def changed(field: str, value: object) -> list[Request]:
        try:
            new = words.translate(replace(flavor, **{field: value}), state)
        except Invalid:
            return []
        return ways(state, replace(new, wants=wish.wants, ties=wish.ties), scope)

    cells = len(wish.cells)
    changes = [(specs.NODES, str(count)) for count in range(cells + 1, len(+state.node_numbers) + 1)]
    changes += [(specs.PAGES, "small")] * (wish.pages != "small")
    changes += [(specs.POLICY, "shared")] * any(cell.dedicated for cell in wish.cells)
    for key, value in changes:
        yield variant(f"with {key}={value}", changed("properties", flavor.properties | {key: value}))
    for field, unit, step in (("vcpus", "CPUs", cells), ("ram", "MB", 1024 * cells), ("disk", "GB of disk", 1)):
        asked = getattr(flavor, field)
        yield Variant(f"with {{}} {unit} instead of {asked}".format, partial(changed, field), range(step, asked, step))


def _suits(near: Nearness, scope: Scope) -> bool:
    return all(not near[1] or near[1] & set(each.traits) for each in scope.kept)


def _first(state: GuestState, wish: Translation, scope: Scope) -> Choice | None:
    choice = _solve_tiers(state, wish, scope)
    if not choice or wish.cells:
        return choice
    if charged := _charge_nodes(state, choice):
        return charged
    # The best host has the memory only in uneven parts. This slower search is for the hosts that have even ones.
    for request in _list_even_requests(state, wish.request(0, *_ANYWHERE), _sum_memory(choice)):
        if other := _solve(state, request, scope):
            shares = [share for share in other.shares if words.CELL not in share[2]]
            return _charge_nodes(state, replace(other, shares=shares))
    return None


def _sum_memory(choice: Choice) -> int:
    return sum(each.get("MEMORY_MB", 0) for _, provider, each in choice.shares if provider.uuid == choice.host.root)


def _list_even_requests(state: GuestState, request: Request, memory_mb: int) -> list[Request]:
    counts = range(len(+state.node_numbers), 0, -1)
    return [replace(request, groups=request.groups + node_memory.build_groups(memory_mb, count)) for count in counts]


def _charge_nodes(state: GuestState, choice: Choice) -> Choice | None:
    """Add the shares of the host's nodes to the `choice` for a guest without cells. Return None if they do not fit."""
    if (split := node_memory.split_memory(state, choice.host, _sum_memory(choice))) is None:
        return None
    shares = [
        (f"memory.{number}", state.providers[choice.host.places[number].provider], {words.NODE_MEMORY: size_mb})
        for number, size_mb in split.items()
    ]
    return replace(choice, shares=choice.shares + shares, memory_nodes=tuple(sorted(split)))


def _solve_tiers(state: GuestState, wish: Translation, scope: Scope) -> Choice | None:
    for tier in _tiers(state, wish, scope):
        tier = [near for near in tier if _suits(near, scope)]
        for page in _pages(state, wish):
            found = [each for near in tier if (each := _solve(state, wish.request(page, *near), scope, page))]
            if found:
                return min(found, key=lambda choice: choice.merit()) if found[1:] else found[0]
    return None


def _solve(state: GuestState, request: Request, scope: Scope, page: int = 0) -> Choice | None:
    if scope.only:
        if not scope.only.root:
            return None
        # Only the last group is tied to the tree, because the first may take its disk from a sharing provider.
        anchor = Group("host", required=(frozenset([words.HYPERVISOR]),), in_tree=scope.only.root)
        request = replace(request, groups=(*request.groups, anchor))
    request = replace(request, ranked=True, beside=frozenset(each.uuid for each in scope.kept))
    answer = solve(state.forest, request, 2 if scope.avoid else 1)
    for candidate in answer.candidates:
        host = state.host_with_root(candidate[0].providers[0].uuid)
        if host and host.uuid in state.hypervisors.rows and host != scope.avoid:
            shares = [share for share in answer.allocations(candidate) if share[2]]
            return Choice(host, page, shares, partial(merit, state.forest, answer, candidate))
    return None


def _tiers(state: GuestState, wish: Translation, scope: Scope) -> Iterator[list[Nearness]]:
    """The ways to meet the affinity policy, the best first. A device may be on any node that the guest is on."""
    if wish.affinity and (scope.kept or any(want.group.ours for want in wish.wants)):
        numbers = [scope.nodes] if scope.nodes else combinations(sorted(+state.node_numbers), len(wish.cells))
        sets = [frozenset(f"{words.ON_NODE}{number}" for number in each) for each in numbers]
        yield [(each, each) for each in sets]
        if wish.affinity in ("legacy", "preferred"):
            yield [(each, each | {words.ON_NO_NODE}) for each in sets]
        if wish.affinity == "socket":
            sockets = set(+state.sockets)
            if scope.nodes and scope.only:
                sockets = {n.socket for n in state.hypervisors[scope.only.uuid].report.nodes if n.number in scope.nodes}
            yield [(each, each) for each in (frozenset([f"{words.ON_SOCKET}{number}"]) for number in sorted(sockets))]
        if wish.affinity != "preferred":
            return
    yield [_ANYWHERE]


def _pages(state: GuestState, wish: Translation) -> list[int]:
    """The page sizes to try, in KiB. 0 is small."""
    huge = [s for s in sorted(+state.page_sizes, reverse=True) if not any(c.memory_mb * 1024 % s for c in wish.cells)]
    exact = specs.page_kib(wish.pages)
    return {"large": huge, "any": [*huge, 0]}.get(wish.pages, [exact if exact > 4 else 0])
