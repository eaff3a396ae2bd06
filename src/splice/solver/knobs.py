"""A request taken apart: the steps by which it rules hosts out, and the knobs by which it can be loosened."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from splice.model.provider import DISABLED, OWNER, Amounts
from splice.model.request import Group, Request
from splice.model.wiring import AFFINITIES

Ways = Sequence[Request]  # any one of them will do
NOT_ALLOWED = "have room only for a set that is not allowed"
_OF_HOSTS = ("VCPU", "PCPU", "MEMORY_MB", "DISK_GB")
_LINKS = {"nvlink": "joined by NVLink", "switch": "under one PCIe switch", "numa": "on one NUMA node"}
# Nova or Splice adds these to a request, so whoever asked cannot leave them out.
_IMPOSED = {
    OWNER: "but none that Nova can attach",
    "OWNER_NOVA": "are not Nova's",
    "COMPUTE_ACCELERATORS": "have a nova-compute that attaches no accelerators",
    "CUSTOM_SPLICE_HYPERVISOR": "have no agent with a [libvirt] table, which running guests takes",
    DISABLED: "are disabled",
}


class Variant(Struct, frozen=True):
    """Something else to ask for, at each of some levels. The last is the nearest to what was asked."""

    words: Callable[[int], str]
    ways: Callable[[int], Ways]
    levels: range = range(1)


def variant(words: str, ways: Ways) -> Variant:
    return Variant(lambda _: words, lambda _: ways)


class Question(Struct, frozen=True):
    subject: str
    ways: Ways  # they have the same groups, but for a class or a group that some lack
    near: Ways | None = None  # the same under a NUMA policy; if given, it is one of these that must fit
    nodes: Mapping[str, str] = {}  # what the groups that stand for a guest's NUMA nodes need, by suffix
    sized: bool = True  # whether an amount of the group without a suffix can change by itself
    variants: Iterable[Variant] = ()
    notes: Sequence[str] = ()  # to be shown if nothing fits
    # For a constraint that the solver lacks: given a root provider's uuid, returns why that tree does not fit.
    find_rejection: Callable[[str], str | None] | None = None


class Knob(Struct, frozen=True, eq=False):
    """One thing that could be asked for less. At `top` it is as asked."""

    turn: Callable[[Request, int], Request]
    words: Callable[[int], str]
    top: int = 1
    low: int = 0
    quantity: bool = False


class Step(Struct, frozen=True):
    """A condition that any host that fits must meet. A host that reaches only a lower level is a nearer miss."""

    reason: str  # begins with "have" or "are"
    ways: Callable[[int], Ways]
    top: int = 1
    own: Knob | None = None  # what takes just this condition away
    others: Sequence[Knob] = ()  # what else bears on it


def spell(amounts: Amounts, free: str = "") -> str:
    return " and ".join(f"{amount} {free}{name}" for name, amount in amounts.items())


def demand(request: Request) -> Counter[str]:
    total = Counter[str]()
    for group in request.groups:
        for name, amount in group.resources.items():
            total[name] += amount
    return total


class Dissection:
    """The last of the steps is the question itself."""

    def __init__(self, question: Question, choosy: bool) -> None:
        """`choosy`: whether any of its classes has a rule for one consumer."""
        self.question, self.knobs = question, list[Knob]()
        self._far = Knob(lambda way, _: way, lambda _: "with hw:pci_numa_affinity_policy=preferred")
        self._ways = [replace(way, companies=False) for way in question.ways]
        wishes: dict[str, list[Group]] = {}
        for group in question.ways[-1].groups:
            kind = question.nodes.get(group.suffix, "group" * bool(group.suffix))
            wishes.setdefault(repr(replace(group, suffix=kind)), []).append(group)
        self.wishes = sorted(wishes.values(), key=lambda each: (not each[0].ours, each[0].suffix in question.nodes))
        self.steps = [*self._of_root()]
        for copies in self.wishes:
            self.steps += self._of_node(copies) if copies[0].suffix in question.nodes else self._of_wish(copies)
        self.steps += self._of_all()
        if choosy:
            self.steps.append(Step(NOT_ALLOWED, lambda _: self.turned({}), others=self.knobs))

    def turned(self, levels: Mapping[Knob, int]) -> Ways:
        """The question with some knobs turned down."""
        ways = self.question.ways if self.question.near is None or self._far in levels else self.question.near
        for knob, level in levels.items():
            ways = [knob.turn(way, level) for way in ways]
        return ways

    def one_by_one(self) -> Iterator[Variant]:
        """The question with each unit of a group of devices free to come from another device."""
        for copies in self.wishes:
            first, suffixes = copies[0], {group.suffix for group in copies}
            apart = {name: n for name, n in first.resources.items() if name not in _OF_HOSTS}
            several = sum(apart.values()) > 1 if first.suffix else max(apart.values(), default=0) > 1
            if several and sum(apart.values()) * len(copies) <= 64 and first.suffix not in self.question.nodes:
                words = f"with each of the {spell(apart)} in a group of its own"
                yield variant(words, [_regrouped(way, suffixes, _units) for way in self.turned({})])

    def _knob(self, *fields: Any, **more: Any) -> Knob:
        self.knobs.append(knob := Knob(*fields, **more))
        return knob

    def _switch(self, words: str, turn: Callable[[Request], Request]) -> Knob:
        return self._knob(lambda way, _: turn(way), lambda _: words)

    def _of_root(self) -> Iterator[Step]:
        for field, has, kind in (("root_required", "not", ""), ("root_forbidden", "", "forbidden ")):
            for trait in sorted(frozenset.intersection(*[getattr(way, field) for way in self._ways])):
                alone = replace(Request((Group("root"),)), **{field: frozenset([trait])})
                words = f"without the {kind}host trait {trait}"
                knob = None if trait in _IMPOSED else self._switch(words, partial(_less, field, trait))
                reason = f"are without the trait {trait}" if has else f"have the forbidden trait {trait}"
                yield Step(_IMPOSED.get(trait, reason), _just(alone), own=knob)

    def _of_node(self, copies: list[Group]) -> Iterator[Step]:
        def ways(count: int) -> Ways:
            suffixes = {group.suffix for group in copies[:count]}
            return [Request(tuple(group for group in way.groups if group.suffix in suffixes)) for way in self._ways]

        some = f"fewer than {len(copies)} NUMA nodes" if copies[1:] else "no NUMA node"
        yield Step(f"have {some} with {self.question.nodes[copies[0].suffix]}", ways, len(copies))

    def _of_wish(self, copies: list[Group]) -> Iterator[Step]:
        """The steps of some equal groups by themselves: each class, all classes, all groups, then each trait."""
        first, count, suffixes = copies[0], len(copies), [group.suffix for group in copies]
        everywhere = [next((g.resources for g in way.groups if g.suffix == first.suffix), {}) for way in self._ways]
        amounts = {name: n for name, n in first.resources.items() if all(name in each for each in everywhere)}
        if not (amounts or first.suffix):
            return
        bare, mine = Group(first.suffix, amounts, ours=first.ours), list[Knob]()
        single = len(amounts) == 1 and amounts == _unit(first)
        total = {name: amount * count for name, amount in amounts.items()}

        def several(group: Group) -> Callable[[int], Ways]:
            return lambda n: [Request(tuple(replace(group, suffix=s) for s in suffixes[:n]), companies=False)]

        def fewer(n: int) -> str:
            what = spell({name: amount * n for name, amount in amounts.items()})
            return f"with {what} instead of {count if single else spell(total)}" if n else f"without the {spell(total)}"

        if amounts and first.suffix and (count > 1 or len(self.wishes) > 1):
            low = 0 if any(each[0].ours and each is not copies for each in self.wishes) else 1
            cut = self._knob(lambda way, n: _regrouped(way, suffixes[n:], lambda _: ()), fewer, count, low, True)
            mine.append(cut)
        # Unlike any other trait, the owner's also opens providers to a group that is not from a profile.
        owned = (frozenset([OWNER]),) * (not first.ours and {OWNER} in first.required)
        for name, amount in amounts.items():
            resized, knob = partial(_resized, set(suffixes), name), None
            if amount > 1 and (first.suffix or self.question.sized):
                each = " in each group" * (count > 1)
                mine.append(
                    knob := self._knob(resized, f"with {{}} {name}{each} instead of {amount}".format, amount, 1, True)
                )
            if not (single and count > 1):
                groups = [replace(bare, resources={name: amount}, required=each) for each in {(), owned}]
                alone = [Request((group,), companies=False) for group in groups]
                place = " on one device" if first.ours else " on one provider"
                if not first.suffix and name in _OF_HOSTS:  # a guest is not overcommitted to itself
                    place = " for one guest" * (name == "VCPU")
                reason = f"have fewer than {amount} free {name}{place}" if amount > 1 else f"have no free {name}"
                yield Step(reason, partial(_all_turned, resized, alone), amount, knob, mine)
        bare = replace(bare, required=owned)
        if first.suffix and len(amounts) > 1:
            yield Step(f"have no one device with {spell(amounts, 'free ')}", several(bare), others=mine)
        if count > 1:
            sets = f"free {next(iter(amounts))}" if single else f"free sets of {spell(amounts)}"
            yield Step(f"have fewer than {count} {sets}", several(bare), count, mine[0] if mine else None, mine)
        had = f"have {spell(total, 'free ') or 'providers'}," if first.suffix else "have room,"
        for field, item, lack, words in _filters(first):
            bare = replace(bare, **{field: _with(getattr(bare, field), item)})
            less, knob = partial(_less, field, item), None
            if field == "required" and item == {OWNER}:
                lack = _IMPOSED[OWNER] if first.ours else lack
            elif field == "required" and not all(map(str.isupper, item)):  # a hint, which is worded to be shown
                lack = f"but not {' or '.join(sorted(item))}"
            else:
                edit = partial(_regrouped, suffixes=set(suffixes), change=partial(_only, less))
                mine.append(knob := self._switch(words, edit))
            yield Step(f"{had} {lack}", several(bare), count, knob, mine)

    def _of_all(self) -> Iterator[Step]:
        """The steps that tie the groups together, each on top of those before."""
        asked, rules = self._ways[-1], list[tuple[str, Knob]]()
        if not asked.nested:
            words = "at microversion 1.29 or later, which may use several providers of a host"
            rules.append(("have room, but not on one provider", self._switch(words, partial(replace, nested=True))))
        used = {group.affinity for group in asked.groups}
        for affinity in sorted(used - {""}):
            link, looser = _LINKS[kind := affinity.partition(":")[0]], [""]
            for wider in reversed(AFFINITIES[AFFINITIES.index(kind) + 1 :]):  # a value in use would tie other groups in
                values = (wider + affinity.removeprefix(kind), *(f"{wider}:{n + 1}" for n in range(len(used) + 1)))
                used.add(value := next(each for each in values if each not in used))
                looser.append(value)
            changes = [f"without accel:affinity={affinity}"]
            changes += [f"with accel:affinity={each} instead of {affinity}" for each in looser[1:]]
            knob = self._knob(partial(_relinked, affinity, looser), changes.__getitem__, len(looser))
            tied = demand(Request(tuple(group for group in asked.groups if group.affinity == affinity)))
            rules.append((f"have {spell(tied, 'free ')}, but not {link}", knob))
        if asked.isolate:
            knob = self._switch("with group_policy=none", partial(replace, isolate=False))
            rules.append(("have room, but not on a separate provider for each group", knob))
        if asked.subtrees:
            key = "hw:numa_devices.N" if self.question.nodes else "same_subtree"
            knob = self._switch(f"without {key}", partial(replace, subtrees=()))
            rules.append((f"have room, but not where {key} asks", knob))
        if self.question.near is not None:
            self.knobs.insert(0, self._far)
            devices = sum((demand(Request(tuple(each))) for each in self.wishes if each[0].ours), Counter[str]())
            where = "one NUMA node" if len(self.question.nodes) == 1 else "the guest's NUMA nodes"
            rules.append((f"have {spell(devices, 'free ') or 'room'}, but not on {where}", self._far))

        def without(later: Sequence[tuple[str, Knob]]) -> Callable[[int], Ways]:
            return lambda _: [replace(way, companies=False) for way in self.turned({knob: 0 for _, knob in later})]

        if len(self.wishes) > 1 or len(self._ways) > 1 or not rules:
            yield Step("have room for each part, but not for all of them at once", without(rules), others=self.knobs)
        for number, (reason, knob) in enumerate(rules, 1):
            yield Step(reason, without(rules[number:]), own=knob, others=self.knobs)


def _filters(group: Group) -> Iterator[tuple[str, Any, str, str]]:
    """Each demand on a group's provider: its field and value, and the words for failing it and for dropping it."""
    if group.in_tree:
        yield "in_tree", group.in_tree, f"but not in the tree of {group.in_tree}", f"without in_tree{group.suffix}"
    for wanted, barred, noun, way in (
        ("required", "forbidden", "trait", "with"),
        ("member_of", "not_member_of", "aggregate", "in"),
    ):
        for names in sorted(dict.fromkeys(getattr(group, wanted)), key=lambda names: names != {OWNER}):
            what = f"the {noun} {' or '.join(sorted(names))}"
            yield wanted, names, f"but not {way} {what}", f"without {what}"
        for name in sorted(getattr(group, barred)):
            yield barred, name, f"but only {way} the forbidden {noun} {name}", f"without forbidding the {noun} {name}"


def _just(request: Request) -> Callable[[int], Ways]:
    return lambda _: [request]


def _all_turned(turn: Callable[[Request, int], Request], ways: Ways, level: int) -> Ways:
    return [turn(way, level) for way in ways]


def _only(change: Callable[[Group], Group], group: Group) -> list[Group]:
    return [change(group)]


def _unit(group: Group) -> Amounts:
    return dict.fromkeys(list(group.resources)[:1], 1)


def _units(group: Group) -> list[Group]:
    """The traits of a group without a suffix stay with what the host gives."""
    rest = {name: n for name, n in group.resources.items() if name in _OF_HOSTS}
    unit = replace(group, required=()) if rest and not group.suffix else group
    names = enumerate((Counter(group.resources) - Counter(rest)).elements())
    units = [replace(unit, suffix=f"{group.suffix}.{number}", resources={name: 1}) for number, name in names]
    return [replace(group, resources=rest), *units] if rest else units


def _with(value: Any, item: Any) -> Any:
    return item if value is None else (*value, item) if isinstance(value, tuple) else value | {item}


def _less(field: str, item: Any, record: Any) -> Any:
    value = getattr(record, field)
    rest = None if value == item else type(value)(each for each in value if each != item)
    return replace(record, **{field: rest})


def _resized(suffixes: Collection[str], name: str, way: Request, amount: int) -> Request:
    def change(group: Group) -> list[Group]:
        return [replace(group, resources={each: amount if each == name else n for each, n in group.resources.items()})]

    return _regrouped(way, suffixes, change)


def _relinked(affinity: str, looser: Sequence[str], way: Request, level: int) -> Request:
    new = looser[level]
    return replace(way, groups=tuple(replace(g, affinity=new) if g.affinity == affinity else g for g in way.groups))


def _regrouped(way: Request, suffixes: Collection[str], change: Callable[[Group], Sequence[Group]]) -> Request:
    """With other groups, or none, in the place of each of these."""
    new = {group.suffix: change(group) if group.suffix in suffixes else [group] for group in way.groups}
    subtrees = [frozenset(group.suffix for suffix in each for group in new[suffix]) for each in way.subtrees]
    groups = tuple(group for each in new.values() for group in each)
    return replace(way, groups=groups, subtrees=tuple(filter(None, subtrees)))
