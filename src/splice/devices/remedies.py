"""What would have to happen on a host for a request to fit there, tried out on a copy of its tree."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace
from pyroaring import BitMap

from splice.devices import offering
from splice.devices.erasure import list_drive_names
from splice.devices.lifecycle import UnitState
from splice.devices.records import Host
from splice.devices.state import State
from splice.explanation import Fix, Holder, Kind
from splice.ledger import budgets
from splice.model.budget import union
from splice.model.forest import Forest
from splice.model.provider import DISABLED, Provider
from splice.model.tree import Tree
from splice.solver.knobs import Ways
from splice.solver.refusal import Inquiry

LOOKED_AT, TRIED = 2000, 6  # hosts, for each kind of remedy
MOST_REMEDIES = 16
_KINDS: tuple[Kind, ...] = ("wait", "operate", "release")  # from the least trouble to the most


class Remedy(Struct, frozen=True):
    kind: Kind
    verb: str
    subject: str  # the uuid of a unit, device, host or consumer
    name: str = ""


def fixes(state: State, inquiry: Inquiry, ways: Ways, wanted: Counter[str]) -> Iterator[Fix]:
    """By waiting alone; else by an operator's hand; else by ending guests."""
    trees = state.forest.trees
    hosts = {unit.host for unit in state.withheld_units(True)} | {each.host for each in state.disabled_devices(True)}
    hosts.update(host.uuid for host in state.closed_hosts(True))
    roots = [state.forest.by_root.get(state.hosts[uuid].root or "") for uuid in hosts]
    marked = _marked(state.forest, ways) & inquiry.trees

    size, stocks = Sizes(), [(name, amount, inquiry.free(name)) for name, amount in wanted.items()]

    def shortfall(number: int, hopeful: bool = False) -> float:
        """The share of each class that is not free, or not even withheld."""
        total = 0.0
        for name, amount, free in stocks:
            if (short := amount - free.get(number, 0)) > 0:
                if hopeful:
                    inventories = [provider.inventories.get(name) for provider in trees[number].providers]
                    short = max(0, short - sum([each.reserved for each in inventories if each]))
                total += short / amount
        return total

    @cache
    def large_enough(number: int) -> bool:
        short = (name for name, amount, free in stocks if free.get(number, 0) < amount)
        return bool(trees[number].pool.sharers) or all(size(trees[number], name) >= wanted[name] for name in short)

    hindered = BitMap([tree.number for tree in roots if tree]) & marked
    nearest = sorted(hindered, key=lambda number: (shortfall(number, True), shortfall(number)))
    for depth in range(1, len(_KINDS) + 1):
        if _KINDS[depth - 1] == "release":
            nearest = sorted(marked, key=shortfall)
        large = filter(large_enough, nearest[:LOOKED_AT])
        options = ((trees[n], _remedies(state, trees[n], wanted, _KINDS[:depth])) for n in islice(large, 8 * TRIED))
        new = (each for each in options if each[1] and each[1][-1].kind == _KINDS[depth - 1])
        best: tuple[Tree, list[Remedy]] | None = None
        for tree, remedies in islice(new, TRIED):
            needed = _fewest(state, inquiry, tree, remedies, ways, len(best[1]) if best else MOST_REMEDIES)
            if needed and (best is None or len(needed) < len(best[1])):
                best = tree, needed
            if best and (len(best[1]) == 1 or _KINDS[depth - 1] != "release"):  # only consumers differ much in size
                break
        if best:
            yield _as_fix(name_of(state, best[0]), best[1], _list_erased_drives(state, best[1]))
            return


def name_of(state: State, tree: Tree) -> str:
    return (state.host_with_root(tree.providers[0].uuid) or tree.providers[0]).name


def _marked(forest: Forest, ways: Ways) -> BitMap:
    """At least the trees that have the traits and aggregates of some way."""
    found = BitMap()
    for way in ways:
        sets = {each for group in way.groups for each in (*group.required, *group.member_of)}
        sets.update(frozenset([trait]) for trait in way.root_required)
        found |= (
            BitMap.intersection(*map(forest.reaching, sets), BitMap(forest.trees)) if sets else BitMap(forest.trees)
        )
    return found


class Sizes(dict[object, int]):
    """At least as much of a class as a tree's own providers could give if they were empty. Equal trees count once."""

    def __call__(self, tree: Tree, name: str) -> int:
        if (size := self.get(key := (tree.levels, name))) is None:
            size = self[key] = _tree_size(tree, name)
        return size


def _tree_size(tree: Tree, name: str) -> int:
    if not tree.spaces:  # no shape hides another, so the inventories say it all
        return sum([i.total if p.budget else i.capacity for p in tree.providers if (i := p.inventories.get(name))])
    return sum([_size(provider, name) for provider in tree.providers])


def _size(provider: Provider, name: str) -> int:
    if provider.budget:
        return sum([len(placements) for shape, placements in provider.budget.shapes if shape == name])
    return inventory.capacity if (inventory := provider.inventories.get(name)) else 0


def _remedies(state: State, tree: Tree, wanted: Counter[str], kinds: Sequence[Kind]) -> list[Remedy]:
    """All that bears on the wanted classes, from the least trouble to the most."""
    found, host = list[Remedy](), state.host_with_root(tree.providers[0].uuid)
    useful = [provider for provider in tree.providers if any(_size(provider, name) for name in wanted)]
    useful.sort(key=lambda provider: not provider.budget)
    for provider in useful:
        if host and (deployable := state.deployable_with_provider(provider.uuid)):
            device = state.devices[deployable.device]
            name = state.name_of(device)
            for unit in state.units_on(deployable.uuid):
                if unit.state is UnitState.CLEANING:
                    found.append(Remedy("wait", "wait", unit.uuid, unit.shape))
                elif unit.state is UnitState.QUARANTINED:
                    found.append(Remedy("operate", "clean", device.uuid, name))
            found += [Remedy("operate", "enable", device.uuid, name)] * device.disabled
        found += [Remedy("release", "release", consumer.uuid) for consumer in state.consumers_on(provider.uuid)]
    if host:
        found += [Remedy("operate", "resume", host.uuid, host.name)] * host.drained
        found += [Remedy("operate", "start", host.uuid, host.name)] * host.silent
    return [each for kind in kinds for each in dict.fromkeys(found) if each.kind == kind]


def _fewest(state: State, inquiry: Inquiry, tree: Tree, remedies: list[Remedy], ways: Ways, most: int) -> list[Remedy]:
    """Some that are enough together. If they are fewer than `most`, none of them can be spared."""

    def enough(some: Sequence[Remedy]) -> bool:
        forest = _imagined(state, tree, some)
        trees = BitMap([forest.by_root[tree.providers[0].uuid].number])
        return bool(inquiry.about(forest, trees).some(ways, trees))

    if not enough(remedies):
        return []
    needed: list[Remedy] = []
    while not (needed and enough(needed)):  # each round finds the last one of the shortest run that is enough
        last = bisect_left(range(len(remedies) - 1), True, key=lambda n: enough(needed + remedies[: n + 1]))
        needed, remedies = [remedies[last], *needed], remedies[:last]
        if len(needed) >= most or not remedies:
            return needed if enough(needed) else remedies + needed
    return needed


def _imagined(state: State, tree: Tree, remedies: Sequence[Remedy]) -> Forest:
    """The tree and those that share with it, as they would be afterwards."""
    done, root = {(each.verb, each.subject) for each in remedies}, tree.providers[0]
    providers = {p.uuid: p for uuid in tree.pool.sharers for p in state.tree(state.providers[uuid].root)}
    providers |= {provider.uuid: provider for provider in tree.providers}
    if was := state.host_with_root(root.uuid):
        drained = was.drained and ("resume", was.uuid) not in done
        host = replace(was, drained=drained, silent=was.silent and ("start", was.uuid) not in done)
        providers |= {each.uuid: _relieved(state, each, host, done) for each in tree.providers if each.budget}
        if host.places and not host.closed:
            providers[root.uuid] = replace(root, traits=tuple(trait for trait in root.traits if trait != DISABLED))
    forest = Forest(providers)
    for provider in providers.values():
        forest.provider_changed(None, provider)
        forest.used[provider.uuid] = dict(state.forest.used.get(provider.uuid, {}))
    for verb, uuid in done:
        if verb == "release":
            forest.consumer_changed(state.consumers[uuid], None)
    forest.settle()
    return forest


def _relieved(state: State, provider: Provider, host: Host, done: set[tuple[str, str]]) -> Provider:
    deployable, old = state.deployable_with_provider(provider.uuid), provider.budget
    assert deployable and old
    device = state.devices[deployable.device]
    device = replace(device, disabled=device.disabled and ("enable", device.uuid) not in done)
    hindered = bool(offering.hindrance(state, device, host))
    cleaned = union(
        unit.slots
        for unit in state.units_on(deployable.uuid)
        if ("wait", unit.uuid) in done or (unit.state is UnitState.QUARANTINED and ("clean", device.uuid) in done)
    )
    holds = [
        replace(
            hold,
            claim=None if ("release", hold.claim) in done else hold.claim,
            user=None if ("release", hold.user) in done else hold.user,
            dirty=hold.dirty and not hold.slots & cleaned,
        )
        for hold in old.holds
    ]
    offline = offering.offline(state, deployable, hindered) & ~(0 if hindered or deployable.missing else cleaned)
    budget = replace(old.amended(*holds), offline=offline)
    return provider if budget == old else replace(provider, budget=budget, inventories=budgets.inventories_of(budget))


def _list_erased_drives(state: State, remedies: list[Remedy]) -> list[str]:
    cleaned = [each for each in remedies if each.verb == "clean" and state.devices[each.subject].report.kind == "nvme"]
    released = (arq.uuid for each in remedies if each.verb == "release" for arq in state.arqs_of_instance(each.subject))
    return sorted({*(each.name for each in cleaned), *list_drive_names(state, released)})


def _as_fix(host: str, remedies: list[Remedy], erased_drives: list[str]) -> Fix:
    clauses, commands = [], list[str]()
    for name, count in Counter(each.name for each in remedies if each.verb == "wait").items():
        are = "is" if count == 1 else "are"
        clauses.append(f"{count} {name} that {are} being cleaned {are} free")
    for verb, noun, words in (
        ("clean", "device", "cleaned"),
        ("enable", "device", "enabled"),
        ("resume", "host", "resumed"),
    ):
        if names := [each.name for each in remedies if each.verb == verb]:
            commands += [f"splice {noun} {verb} {name}" for name in names]
            what = "it is" if noun == "host" else f"{len(names)} devices are" if names[1:] else f"{names[0]} is"
            clauses.append(f"{what} {words}{' out of quarantine' * (verb == 'clean')}")
    if any(each.verb == "start" for each in remedies):
        clauses.append("its silent agent is started")
    if count := sum(each.verb == "release" for each in remedies):
        clauses.append(f"{count} of its consumers {'has' if count == 1 else 'have'} ended")
    kind = max((each.kind for each in remedies), key=_KINDS.index)
    ending = tuple(Holder(each.subject, None, {}) for each in remedies if each.verb == "release")
    warning = f", which erases the NVMe data on {', '.join(erased_drives)}" * bool(erased_drives)
    return Fix(kind, f"on {host} once {' and '.join(clauses)}{warning}", host, tuple(commands), ending)
